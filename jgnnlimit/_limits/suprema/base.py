"""What the methods for ess sup_y W(x, y) g(y) share. Each has a pool of points, which covers the support of P."""

import functools
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jgnnlimit._core.aggregation import over_own_loop, reduce_over
from jgnnlimit._core.blocks import in_blocks
from jgnnlimit._core.program import Program, Step, with_rows
from jgnnlimit._core.traced import stays_bounded
from jgnnlimit._distributions.base import Distribution
from jgnnlimit._limits.points import Connectivity, Points
from jgnnlimit._limits.solution import Method, Nodes, Query, Solution, Table
from jgnnlimit._limits.status.causes import Status, overall, worst
from jgnnlimit._limits.status.marks import Marks, marked
from jgnnlimit._limits.suprema import kinks
from jgnnlimit._limits.suprema.below import Below, MaxTable, is_max, nested
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._numerics import nan_max, with_late_derivative
from jgnnlimit._pytree import PyTreeObject
from jgnnlimit._reductions.offers import Positive, offers

_FEWEST_POINTS = 4


class Supremum(Method):
    """A method for maxima. By default the pool's best point wins. Points without mass are ignored."""

    nesting = 0  # How many max layers this method lets climb inside one another.
    # How many do so to find what the pool's points send. These are many, and the error at each counts less.
    nesting_at_pool = 1

    @classmethod
    def fitting(cls, model: RandomGraphModel, program: Program, factor: float) -> Self | None:
        """This method with `factor` times its default number of points, or None if it does not serve here."""
        raise NotImplementedError

    def is_slow(self, program: Program) -> bool:
        """Whether the climbs take far longer than the pool."""
        return (
            self.nesting > 1 and len({step.layer for step in program.aggregations if step.operation.kind == "max"}) > 1
        )

    def for_targets(self, solution: Solution, wanted: Sequence[int], *, quickly: bool = False) -> Solution:
        """The solution as it finds these values at the points that a user asks for."""
        return nested(solution, wanted, min(self.nesting - 1, 1) if quickly else self.nesting, follows_kinks=True)

    def for_sources(self, solution: Solution, step: Step) -> Solution:
        """The solution as it finds what an aggregation's own points send."""
        nesting = min(self.nesting, self.nesting_at_pool if is_max(step) else 2)
        # A maximum over another one takes no derivative from its pool.
        return nested(solution, step.inputs, nesting, follows_kinks=not is_max(step))

    def tabulate(self, solution: Solution, step: Step, sources: Nodes) -> Table:
        sent, *operands = solution.run(sources, step.inputs)
        query = solution.query(step, sources.points.latents, operands)
        below = Below.of(solution, step.inputs[0], min(self.nesting, 1))
        pool, at_sources = self.pool(sources.points, sent, query, below)
        marks, doubt = None, None
        if sources.with_status:
            inherited = solution.status(sources, step.inputs[0])
            marks = self.marks(solution, step, sources.points, inherited)
            doubt = worst([self.doubt(solution, step), overall(inherited) if marks is None else None])
        table = _Maximum(pool, step.inputs[0], marks, doubt)
        if at_sources is not None and not step.operation.is_pooling:
            sources.values[step.output], sources.statuses[step.output] = at_sources, table.status(query)
        return table

    def pool(self, points: Points, sent: Array, query: Query, below: Below) -> tuple["Pool", Array | None]:
        """The pool, and the maxima at its own points if they come for free. `query` is at those."""
        return Pool(points, with_rows(sent, len(points.latents))), None

    def marks(self, solution: Solution, step: Step, points: Points, inherited: Status) -> Marks | None:
        """What finds the targets that see too few points of the pool, or unresolved ones, if they differ in that."""
        model, weights = solution.model, Connectivity(solution.model, step.operation).weights
        if weights == "everyone" or (weights == "drawn" and offers(model.kernel, Positive)):
            return None
        fewest = self.fewest_points(model, solution.program, step)
        if not fewest and inherited is None:
            return None
        return marked(points, np.full(len(points.masses), fewest), inherited)

    def fewest_points(self, model: RandomGraphModel, program: Program, step: Step) -> float:
        """How many of the pool's points a target must see for the replicates to show the error."""
        return _FEWEST_POINTS

    def doubt(self, solution: Solution, step: Step) -> Status:
        """A cause that holds at all targets."""
        return None

    def error(self, distances: Array, rounding: Array, model: RandomGraphModel, program: Program) -> Array:
        # A mean averages roundings out. A maximum keeps the luckiest along each axis, and so do its replicates.
        return distances.max() + (1 + model.distribution.dim / 2) * rounding

    def where_to_compare(self, model: RandomGraphModel, points: Points) -> Points:
        """The points at which the limit's distance to its replicates shows its error at `points`."""
        return points

    def highest(self, solution: Solution) -> Array:
        """The supremum over the support of each channel of the output."""
        pool, output = self.points(solution.model), Below.of(solution, solution.program.outputs[-1], self.nesting)
        values = jnp.where(pool.masses[:, None] > 0, output.sent_at(pool, nesting=self.nesting), -jnp.inf)
        return with_late_derivative(nan_max(values, 0), kinks.refused, output)

    def within(self, margin: float) -> Self | None:
        """The same method, kept `margin` from the faces of the support's cube, or None if it uses no such cube."""
        return None

    def short_of_edge(self, model: RandomGraphModel, program: Program) -> list[Self]:
        """This method stopped far from the edge of the support, and near to it, if a value may keep growing there."""
        if model.is_bounded() and stays_bounded(program.codes):
            return []
        eps = float(np.finfo(jnp.result_type(float)).eps)
        return list(filter(None, (self.within(eps**power) for power in (1 / 3, 2 / 3))))

    def cost(self, model: RandomGraphModel, program: Program, targets: float) -> float:
        return self.size(model) ** 2


class _Maximum(MaxTable):
    """A pool of what the value `sent` is at its points."""

    def __init__(self, pool: "Pool", sent: int, marks: Marks | None, doubt: Status) -> None:
        self.pool, self.sent, self.marks, self.doubt = pool, sent, marks, doubt
        self.nesting, self.in_climb, self.follows_kinks = 0, False, False  # `nested` sets these.

    @property
    def has_status(self) -> bool:
        return self.marks is not None or self.doubt is not None

    def tries_own_point(self) -> bool:
        return self.pool.tries_own_point(self.nesting)

    def answer(self, query: Query, solution: Solution, *, with_status: bool) -> tuple[Array, Status]:
        below = Below.of(solution, self.sent, self.nesting, self.in_climb)
        reduce = functools.partial(self.pool.reduce, below=below, follows_kinks=self.follows_kinks)
        is_cheap = self.pool.is_cheap(self.nesting, query.connectivity)
        values = query.in_blocks(reduce, self.pool, below.model) if is_cheap else reduce(query)
        return values, self.status(query) if with_status else None

    def status(self, query: Query) -> Status:
        if self.marks is None:
            return self.doubt
        pool = Points(self.pool.points.latents, None, self.pool.points.masses)
        in_reach = in_blocks(_status_in_reach, query.targets, query.connectivity, pool, self.marks, most=np.inf)
        return worst([in_reach, self.doubt])


@jax.jit
def _status_in_reach(targets: Array, connectivity: Connectivity, pool: Points, marks: Marks) -> Array:
    """This evaluates only the kernel. The peaks that a search has added to the pool do not count."""
    count = len(marks.channels)
    edges = lax.stop_gradient(connectivity.to_measure(targets, pool.latents[:count], pool.masses[:count]))
    with jax.default_matmul_precision("highest"):
        return marks.status(edges.sums_and_squares(marks.channels)[:, None], edges)


def replicate_margin() -> float:
    """How far a replicate stays from the edge of the support.

    The limit itself stays one rounding away. Under a steep kernel that changes a maximum by many roundings, and a
    replicate that stays twice as far away shows by how many.
    """
    return 2 * float(np.finfo(jnp.result_type(float)).eps)


class Pool(PyTreeObject):
    """Points and what they send. It answers with the best of them.

    A method may also try y = x, which is near the maximiser wherever a positive message is flatter than the kernel's
    peak. Under a smooth kernel it is near but not exact. A replicate then turns `counts_own_point` off, as y = x would
    win there too, and so hide the error.
    """

    counts_own_point: ArrayLike = True

    def __init__(self, points: Points, sent: Array) -> None:
        self.points, self.sent = points, sent

    def is_cheap(self, nesting: int, connectivity: Connectivity) -> bool:
        """Whether a whole block of targets costs less than a compilation."""
        return connectivity.is_cheap(len(self.sent))

    def tries_own_point(self, nesting: int) -> bool:
        """Whether `reduce` would like `own_sent`, to try y = x."""
        return False

    def reduce(self, query: Query, below: Below, follows_kinks: bool) -> Array:
        if with_loop := type(self) is Pool and query.own_sent is not None and query.aggregation.message is not None:
            best = _best_with_loop(self.points, self.sent, query)
        else:
            best = self.best(query._replace(own_sent=None), below)
        if follows_kinks:
            best = with_late_derivative(best, kinks.of_maxima, self, query._replace(own_sent=None), below)
        if query.own_sent is None or with_loop:
            return best
        return self.with_own_point(best, query, below.model.distribution)

    def winners(self, query: Query) -> Array:
        """The best point for each target and channel, or -1 without a neighbour."""
        aggregation, connectivity, targets, operands, _ = lax.stop_gradient(query)
        edges = lax.stop_gradient(connectivity.to_measure(targets, self.points.latents, self.points.masses))
        if aggregation.message is None:
            return edges.winners(self.sent)
        return edges.pair_winners(aggregation.on_edge(operands), aggregation.own_rows(operands), self.sent)

    def around_peaks(self, query: Query, below: Below) -> Array:
        """For each target and channel, the places of the maximiser and of points `around` it within the support."""
        raise kinks.unknown_derivative()

    def at(self, model: RandomGraphModel, places: Array) -> Points:
        """The points at such places."""
        return Points(places, None, jnp.ones(len(places)))

    def best(self, query: Query, below: Below) -> Array:
        return _best_of(self.points, self.sent, query)

    def with_own_point(self, best: Array, query: Query, distribution: Distribution) -> Array:
        return _with_own_point(best, self.points, query, distribution, self.counts_own_point)


@jax.jit
def _best_of(pool: Points, sent: Array, query: Query) -> Array:
    aggregation, connectivity, targets, operands, _ = query.with_equal_rows()
    return reduce_over(connectivity.to_measure(targets, pool.latents, pool.masses), aggregation, sent, operands)


@jax.jit
def _best_with_loop(pool: Points, sent: Array, query: Query) -> Array:
    """The best message of pairs or of the loop."""
    aggregation, connectivity, x, operands, own_sent = query.with_equal_rows()
    message, own = aggregation.on_edge(operands), aggregation.own_rows(operands)
    edges = connectivity.to_measure(x, pool.latents, pool.masses)
    best = edges.pair_max_or(message, own, sent, -np.inf)
    loop = over_own_loop(aggregation, own_sent, operands, jnp.ones(len(x), best.dtype))  # type: ignore[arg-type]
    return jnp.maximum(best, loop).astype(aggregation.dtype)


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
    is_candidate = distribution.contains(x[:, : distribution.dim]) & (presence != 0) & counts
    return jnp.where(is_candidate[:, None] & (own_message > best), own_message, best).astype(best.dtype)
