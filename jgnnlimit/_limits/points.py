"""Weighted points that stand for P, and the edges from them to any other points."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgnnlimit._core.aggregation import AggregationOp
from jgnnlimit._core.program import LATENTS, NOISE, Values
from jgnnlimit._graphs.nearest import ShareKernel
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._models.point_clouds import is_pointwise
from jgnnlimit._pytree import PyTreeObject
from jgnnlimit._reductions.edges import Edges
from jgnnlimit._reductions.everyone import EveryoneEdges
from jgnnlimit._reductions.latent import BernoulliEdges, ExpectedEdges, KernelEdges
from jgnnlimit._reductions.offers import Local, Positive, offers
from jgnnlimit._reductions.tiles import take

MANY_POINTS = 20_000  # Among more, it pays to put nearby points together and to visit only those in reach.


class Points(NamedTuple):
    """Latent points, each with the same number of draws of the noise, which follow each other in `noise`.

    There is a mass for each draw at each point. Points at which the limit is only asked for have none.
    """

    latents: Array
    noise: Array | None = None
    masses: Array = None  # type: ignore[assignment]

    def as_inputs(self) -> Values:
        return {LATENTS: self.latents, NOISE: self.noise}

    def latent_masses(self) -> Array:
        """The mass of each latent point, over all its draws."""
        count = len(self.latents)
        return self.masses if len(self.masses) == count else self.masses.reshape(count, -1).sum(1)


def as_targets(model: RandomGraphModel, latents: Array) -> Array:
    """Latent points as the kernel takes them on the receiving end. Under `share=`, each also carries its radius."""
    return model.kernel.with_radii(latents) if isinstance(model.kernel, ShareKernel) else latents


@jax.jit
def nearby_first(latents: Array) -> Array:
    """An order in which nearby points come together: the Morton order (Z-order) of their first three coordinates."""
    latents = lax.stop_gradient(latents[:, :3])
    dim, low = latents.shape[1], latents.min(0)
    bits = 30 // dim
    cells = ((latents - low) / (latents - low).max() * (2**bits - 1)).astype("uint32")[..., None]
    digits = (cells >> np.arange(bits, dtype="uint32")) & 1
    places = (np.arange(bits) * dim + np.arange(dim)[:, None]).astype("uint32")  # The axes' bits are interleaved.
    return jnp.argsort((digits << places).sum((1, 2), dtype="uint32"))


def arranged(points: Points) -> Points:
    """Many points with one row each, reordered so that a local kernel can skip whole tiles of them."""
    return take(points, nearby_first(points.latents)) if len(points.latents) > MANY_POINTS else points


class Connectivity(PyTreeObject):
    """How a model joins points under an aggregation's view. It holds no more than that, so that models share code.

    `weights` is "kernel" if W is the weight of an edge, "drawn" if it is the chance of one, and "everyone" if all pairs
    are joined with weight 1.
    """

    weights: Literal["kernel", "drawn", "everyone"]
    # A loop has no mass, so it changes the limit only if it brings a neighbour that the kernel would not. A drawn loop
    # is there whatever W(x, x) is, and so is one that PyTorch Geometric adds with weight 1.
    has_loop: bool

    def __init__(self, model: RandomGraphModel, aggregation: AggregationOp) -> None:
        view, drawn = aggregation.view, model.edges is not None
        everyone = view == "everyone" or aggregation.is_pooling or not (aggregation.weighted or drawn)
        self.weights = "everyone" if everyone else "drawn" if drawn else "kernel"
        self.kernel, self.side, self.has_tails = model.kernel, model.side, not model.distribution.is_bounded()
        loops = (model.self_loops if view is None else view != "no_loops") and not everyone
        may_be_isolated = not offers(model.kernel, Positive)
        self.is_pointwise = is_pointwise(model) and not everyone
        if self.is_pointwise:  # All neighbours are like loops.
            self.has_loop = True
        elif drawn:
            self.has_loop = loops and may_be_isolated and aggregation.reduce != "all_pairs"
        else:
            is_sum = aggregation.reduce in ("sum", "relative_sum")
            loop_matters = aggregation.kind != "mean" or (is_sum and may_be_isolated)
            self.has_loop = loops and view == "unit_loops" and not model.self_loops and loop_matters

    def to_measure(self, targets: Array, sources: Array, masses: Array) -> Edges:
        """Edges to weighted points. Under Bernoulli edges, a share W of each point is present."""
        if self.weights == "everyone":
            return EveryoneEdges(len(targets), masses)
        kind = KernelEdges if self.weights == "kernel" else ExpectedEdges
        skips_far = offers(self.kernel, Local) and len(sources) > MANY_POINTS
        return kind(self.kernel, targets, sources, masses, side=self.side, skips_far=skips_far)

    def to_sample(self, targets: Array, sources: Array, tags: Array) -> Edges:
        """Edges to a finite sample of neighbours. Under Bernoulli edges, its random `tags` decide which are there."""
        masses = jnp.ones(len(sources), sources.dtype)
        if self.weights != "drawn":
            return self.to_measure(targets, sources, masses)
        # The targets get the number -1, so that none is taken for one of the sources.
        outsiders = targets, jnp.full(len(targets), -1, "int32"), jnp.zeros((len(targets), 2), "uint32")
        numbered = sources, jnp.arange(len(sources), dtype="int32"), tags
        return BernoulliEdges(self.kernel, outsiders, numbered, masses, 1.0)
