"""What the methods for ess sup_y W(x, y) g(y) share. Each has a pool of points, which covers the support of P."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jgnnlimit._core.aggregation import over_own_loop, reduce_over
from jgnnlimit._core.program import Program, Step, with_rows
from jgnnlimit._limits import effective_points
from jgnnlimit._limits.method import Below, Method, Query, Senders, Table
from jgnnlimit._limits.points import Connectivity, Points
from jgnnlimit._limits.support import contains
from jgnnlimit._models.distribution_base import Distribution
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._reductions.offers import Positive, offers
from jgnnlimit._reductions.tiles import nan_max

_FEWEST_POINTS = 4


class Supremum(Method):
    """A method for maxima. By default the pool's best point wins. Points without mass are ignored."""

    nesting_below = 1

    @property
    def is_slow(self) -> bool:
        """Whether even a single layer's climbs take far longer than its pool."""
        return False

    @classmethod
    def fitting(cls, model: RandomGraphModel, program: Program, factor: float) -> Self | None:
        """This method with `factor` times its default number of points, or None if it does not serve here."""
        raise NotImplementedError

    def tabulate(self, points: Points, sent: Array, query: Query, below: Below) -> tuple[Table, Array | None]:
        return Pool(points, with_rows(sent, len(points.latents))), None

    def error(self, distances: Array, rounding: Array, model: RandomGraphModel, program: Program) -> Array:
        # A mean averages roundings out. A maximum keeps the luckiest along each axis, and so do its replicates.
        return distances.max() + (1 + model.distribution.dim / 2) * rounding

    def where_to_compare(self, model: RandomGraphModel, points: Points) -> Points:
        """The points at which the limit's distance to its replicates shows its error at `points`."""
        return points

    def highest(self, model: RandomGraphModel, values: Callable[[Points, bool], Array]) -> Array:
        """The supremum over the support of each channel of `values(points, exactly)`, which may climb if `exactly`."""
        pool = self.points(model)
        return nan_max(jnp.where(pool.masses[:, None] > 0, values(pool, True), -jnp.inf), 0)

    def within(self, margin: float) -> Self | None:
        """The same method, kept `margin` from the faces of the support's cube, or None if it uses no such cube."""
        return None

    def checks(
        self, model: RandomGraphModel, program: Program, step: Step, senders: Senders, inherited: Any
    ) -> list[Table]:
        weights = Connectivity(model, step.operation).weights
        sees_all = weights == "everyone" or (weights == "drawn" and offers(model.kernel, Positive))
        fewest = 0 if sees_all else self.fewest_points(model, program, step)
        if not fewest and (sees_all or inherited is None):
            return super().checks(model, program, step, senders, inherited)
        points = self.points(model)
        without_message = dataclasses.replace(step.operation, message=None)  # The check needs only the edges.
        signs = effective_points.random_signs(np.full(len(points.masses), fewest), 0)
        return [effective_points.marked(without_message, points, points.latents, signs, inherited)]

    def fewest_points(self, model: RandomGraphModel, program: Program, step: Step) -> float:
        """How many of the pool's points a target must see for the replicates to show the error."""
        return _FEWEST_POINTS

    def cost(self, model: RandomGraphModel, program: Program, targets: float) -> float:
        return self.size(model) ** 2


def replicate_margin() -> float:
    """How far a replicate stays from the edge of the support.

    The limit itself stays one rounding away. Under a steep kernel that changes a maximum by many roundings, and a
    replicate that stays twice as far away shows by how many.
    """
    return 2 * float(np.finfo(jnp.result_type(float)).eps)


class Pool(Table):
    """The table that answers with the best of its points.

    A method may also try y = x, which is near the maximiser wherever a positive message is flatter than the kernel's
    peak. Under a smooth kernel it is near but not exact. A replicate then turns `counts_own_point` off, as y = x would
    win there too, and so hide the error.
    """

    counts_own_point: ArrayLike = True

    def __init__(self, points: Points, sent: Array) -> None:
        self.points, self.sent = points, sent

    def reduce(self, query: Query, below: Below) -> Array:
        best = self.best(query._replace(own_sent=None), below)
        return best if query.own_sent is None else self.with_own_point(best, query, below.model.distribution)

    def best(self, query: Query, below: Below) -> Array:
        return _best_of(self.points, self.sent, query)

    def with_own_point(self, best: Array, query: Query, distribution: Distribution) -> Array:
        return _with_own_point(best, self.points, query, distribution, self.counts_own_point)


@jax.jit
def _best_of(pool: Points, sent: Array, query: Query) -> Array:
    aggregation, connectivity, targets, operands, _ = query.with_equal_rows()
    return reduce_over(connectivity.to_measure(targets, pool.latents, pool.masses), aggregation, sent, operands)


@jax.jit
def _with_own_point(best: Array, pool: Points, query: Query, distribution: Distribution, counts: ArrayLike) -> Array:
    """The maxima with the target's own message: through its loop, or as the point y = x if that `counts`."""
    aggregation, connectivity, x, operands, own_sent = query.with_equal_rows()
    assert own_sent is not None
    if connectivity.weights == "everyone":
        return best
    best, pair = with_rows(best, len(x)), connectivity.to_measure(x, x, jnp.ones_like(x[:, 0])).pair
    weights, presence = jax.vmap(lambda x: pair((x, None), (x, None)))(x)
    own_message = over_own_loop(
        aggregation, own_sent, operands, jnp.ones_like(weights) if connectivity.has_loop else weights
    )
    if connectivity.has_loop:  # Where the loop is the only neighbour, `best` is the 0 of an empty maximum.
        edges = connectivity.to_measure(x, pool.latents, pool.masses)
        isolated = edges.winners(jnp.ones_like(pool.masses[:, None])) < 0
        # A climb may have found neighbours where the pool has none.
        return jnp.where((isolated & (best == 0)) | ~(own_message <= best), own_message, best).astype(best.dtype)
    is_candidate = contains(distribution, x[:, : distribution.dim]) & (presence != 0) & counts
    return jnp.where(is_candidate[:, None] & (own_message > best), own_message, best).astype(best.dtype)
