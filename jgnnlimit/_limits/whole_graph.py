"""The limit on parts of one graph, which is the network on the whole of it."""

from collections.abc import Sequence

import jax
from jax import Array
from jax.typing import ArrayLike

from jgnnlimit import _checks
from jgnnlimit._core.program import LATENTS, Program
from jgnnlimit._core.traced import Traced
from jgnnlimit._graphs.on_graph import explain_nan, run_on_graph
from jgnnlimit._layers.forward import Signal
from jgnnlimit._limits.points import Points
from jgnnlimit._limits.solver import Expectation, Readout, Solver, pool, rounding
from jgnnlimit._models.subgraphs import WholeGraphModel
from jgnnlimit._numerics import look_up
from jgnnlimit._pytree import PyTreeObject


class _NodeFeatures(PyTreeObject):
    """The signal that looks a node's features up by its number."""

    def __init__(self, features: Array) -> None:
        self.features = features

    def __call__(self, node: Array) -> Array:
        return self.features[node[0]]


def as_signal(signal: Signal | ArrayLike, model: WholeGraphModel) -> Signal:
    if callable(signal):
        return signal
    features = _checks.matrix(signal, "signal", "(nodes, width)")
    if len(features) != model.graph.size:
        raise ValueError(f"features must have {model.graph.size} rows, one for each node, got shape {features.shape}")
    return _NodeFeatures(features)


class WholeGraphSolver(Solver):
    def __init__(self, program: Program, model: WholeGraphModel) -> None:
        self.model, self.is_concrete, inputs = (
            model,
            _checks.is_concrete(program, model),
            {LATENTS: model.graph.latents},
        )
        self.features = run_on_graph(program, model.graph, dict(inputs), program.outputs)  # At each depth.
        explain_nan(self.features[-1], program, model.graph, inputs)

    def outputs(self, points: Points, depths: Sequence[int] = (-1,), *, quickly: bool = False) -> list[Array]:
        return [look_up(self.features[depth], points.latents[:, 0]) for depth in depths]

    def readout(self, kind: Readout) -> tuple[Array, None]:
        return pool(self.features[-1], kind, self.model.graph.node_mask), None

    def mean_of(self, function: Traced) -> tuple[Expectation, None]:
        values = jax.vmap(function)(self.model.graph.latents, self.features[-1])[:, 0]
        return Expectation(values.mean(0), jax.vmap(rounding, 1)(values)), None
