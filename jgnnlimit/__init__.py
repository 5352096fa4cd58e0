"""What message-passing networks converge to on large random graphs, and how fast.

Start with `RandomGraphModel`, which samples graphs, and `MPGNN`, a network of layers. `limit` computes the function
that the network converges to, `mae` its largest error on one graph, and `convergence_study` that error over many sizes.
"""

from jgnnlimit import theory
from jgnnlimit._core.neighborhood import Neighborhood
from jgnnlimit._distributions.distributions import Box, Density, Discrete, PushForward, Sphere, Uniform
from jgnnlimit._distributions.mixtures import Mixture, Normal
from jgnnlimit._distributions.surface import Surface
from jgnnlimit._graphs.as_graph import as_graph
from jgnnlimit._graphs.graphs import DenseGraph, EdgeList, LatentGraph
from jgnnlimit._graphs.kernels import GaussianKernel, LaplaceKernel, RadiusKernel
from jgnnlimit._graphs.sparse_graph import SparseGraph
from jgnnlimit._layers.layers import (
    Aggregation,
    Attention,
    CentralMoment,
    Conv,
    MaxConv,
    NormalizedConv,
    PairConv,
    PowerMean,
    SumConv,
    SymmetricConv,
)
from jgnnlimit._layers.modules import MLP, GATScore, GATv2Score
from jgnnlimit._layers.network import MPGNN, Layer
from jgnnlimit._layers.spectral import Eigenvectors, GraphFilter
from jgnnlimit._layers.wrappers import Join, Update, View
from jgnnlimit._limits.distances import agreement, mae, pooled_error
from jgnnlimit._limits.limit import Limit, limit
from jgnnlimit._limits.local_limit import LocalLimit, local_limit
from jgnnlimit._limits.means.rules import GaussLegendre, MonteCarlo, Quadrature, Sobol
from jgnnlimit._limits.solver import Expectation
from jgnnlimit._models.models import Bernoulli, RandomGraphModel, block_model
from jgnnlimit._models.neighbor_sampling import NeighborSampling
from jgnnlimit._models.point_clouds import point_cloud
from jgnnlimit._models.subgraphs import SubgraphModel
from jgnnlimit._pyg.convert import from_pyg
from jgnnlimit._sizing.fanouts import Fanouts, required_fanout
from jgnnlimit._study.plot_limit import plot_limit
from jgnnlimit._study.result import Study, plot_studies
from jgnnlimit._study.run import convergence_study, load_study
from jgnnlimit._theory.counterpart import Counterpart, counterpart
from jgnnlimit._theory.isomorphism import Equivariance, Pushed, check_equivariance, push_forward
from jgnnlimit._training.loop import NonFiniteLoss, Training, train
from jgnnlimit._training.weights import load_weights, save_weights

__version__ = "0.4.0"
__all__ = [
    "Aggregation",
    "Attention",
    "Bernoulli",
    "Box",
    "CentralMoment",
    "Conv",
    "Counterpart",
    "DenseGraph",
    "Density",
    "Discrete",
    "EdgeList",
    "Eigenvectors",
    "Equivariance",
    "Expectation",
    "Fanouts",
    "GATScore",
    "GATv2Score",
    "GaussLegendre",
    "GaussianKernel",
    "GraphFilter",
    "Join",
    "LaplaceKernel",
    "LatentGraph",
    "Layer",
    "Limit",
    "LocalLimit",
    "MLP",
    "MPGNN",
    "MaxConv",
    "Mixture",
    "MonteCarlo",
    "NeighborSampling",
    "Neighborhood",
    "NonFiniteLoss",
    "Normal",
    "NormalizedConv",
    "PairConv",
    "PowerMean",
    "PushForward",
    "Pushed",
    "Quadrature",
    "RadiusKernel",
    "RandomGraphModel",
    "Sobol",
    "SparseGraph",
    "Sphere",
    "Study",
    "SubgraphModel",
    "SumConv",
    "Surface",
    "SymmetricConv",
    "Training",
    "Uniform",
    "Update",
    "View",
    "agreement",
    "as_graph",
    "block_model",
    "check_equivariance",
    "convergence_study",
    "counterpart",
    "from_pyg",
    "limit",
    "load_study",
    "load_weights",
    "local_limit",
    "mae",
    "plot_limit",
    "plot_studies",
    "point_cloud",
    "pooled_error",
    "push_forward",
    "required_fanout",
    "save_weights",
    "theory",
    "train",
]
