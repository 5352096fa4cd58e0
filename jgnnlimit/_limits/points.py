"""Weighted points that stand for P, and the edges from them to any other points."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jgnnlimit._core.aggregation import AggregationOp, has_loops
from jgnnlimit._core.program import LATENTS, NOISE, Values
from jgnnlimit._graphs.nearest import ShareKernel
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._numerics import namespace
from jgnnlimit._pytree import PyTree, PyTreeObject
from jgnnlimit._reductions.balls import nearby_order
from jgnnlimit._reductions.edges import Edges
from jgnnlimit._reductions.everyone import EveryoneEdges
from jgnnlimit._reductions.latent import BernoulliEdges, ExpectedEdges, KernelEdges
from jgnnlimit._reductions.offers import Kernel, Local, Positive, is_ball, offers

MANY_POINTS = 20_000  # A block of targets takes some tens of milliseconds among so many.
_MANY_IN_BALLS = 4096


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


def with_measured_balls(model: RandomGraphModel, nodes: Callable[[RandomGraphModel], Points]) -> RandomGraphModel:
    """Let a `ShareKernel` find its radii from the rule's `nodes`, so that replicates show their error."""
    if not isinstance(model.kernel, ShareKernel):
        return model
    points, _, masses = nearby_together(nodes(model))
    return model.with_fields(kernel=model.kernel.replace(points=points, masses=masses))


def visits_only_reach(kernel: Kernel, count: int) -> bool:
    """Whether it pays, among so many points, to put nearby ones together and to visit only those in reach."""
    return offers(kernel, Local) and count > (_MANY_IN_BALLS if is_ball(kernel) else MANY_POINTS)


def reordered(rows: PyTree, order: Any) -> PyTree:
    xp = namespace(rows, order)
    return jax.tree.map(lambda array: jax.device_put(xp.asarray(array)[order]), rows)


def nearby_together(points: Points) -> Points:
    return reordered(points, nearby_order(points.latents))  # type: ignore[no-any-return]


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
        self.is_pooling = aggregation.is_pooling
        loops = has_loops(view, model.self_loops) and not everyone
        may_be_isolated = not offers(model.kernel, Positive)
        self.is_pointwise = model.is_pointwise and not everyone
        if self.is_pointwise:  # All neighbours are like loops.
            self.has_loop = True
        elif drawn:
            self.has_loop = loops and may_be_isolated and aggregation.reduce not in ("all_pairs", "eigenvectors")
        else:
            is_sum = aggregation.reduce in ("sum", "relative_sum")
            loop_matters = aggregation.kind != "mean" or (is_sum and may_be_isolated)
            self.has_loop = loops and view == "unit_loops" and not model.self_loops and loop_matters

    def is_cheap(self, sources: int) -> bool:
        """Whether a whole block of targets costs less than a compilation."""
        return not self.is_pooling and (sources <= MANY_POINTS or is_ball(self.kernel))

    def to_measure(self, targets: Array, sources: Array, masses: Array) -> Edges:
        """Edges to weighted points. Under Bernoulli edges, a share W of each point is present."""
        if self.weights == "everyone":
            return EveryoneEdges(len(targets), masses)
        kind = KernelEdges if self.weights == "kernel" else ExpectedEdges
        skips_far = visits_only_reach(self.kernel, len(sources))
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
