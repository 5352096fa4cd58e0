"""Suprema for any kernel and any built-in distribution, by search on the cube that its support is laid out on.

The pool covers the cube and its boundary, and gains the peaks that climbs from it reach. In low dimension its best
point is the answer. Otherwise each x climbs on from there, and every trial point solves the layers below afresh. Their
maximisers are held fixed in the derivative (Danskin's theorem), so nothing is differentiated through a loop.
"""

import collections
import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jgnnlimit._core.aggregation import keep_nan
from jgnnlimit._core.program import Program, Step, with_rows
from jgnnlimit._core.traced import is_analytic
from jgnnlimit._graphs.kernels import kernel_code
from jgnnlimit._limits.points import MANY_POINTS, Connectivity, Points
from jgnnlimit._limits.solution import Query, Solution
from jgnnlimit._limits.suprema import kinks
from jgnnlimit._limits.suprema.ascent import ascend
from jgnnlimit._limits.suprema.base import Pool, Supremum, replicate_margin
from jgnnlimit._limits.suprema.below import Below, messages_at
from jgnnlimit._limits.suprema.cutting_planes import around, mixture, within
from jgnnlimit._limits.suprema.support import corner_count, cover, place, search_dim
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._numerics import nan_max, with_derivative_of, with_late_derivative
from jgnnlimit._pytree import PyTree
from jgnnlimit._reductions.edges import Edges
from jgnnlimit._reductions.offers import Gaussian, Radius, offers
from jgnnlimit._reductions.tiles import length, map_tiles, split, take
from jgnnlimit._reductions.unroll import on_all_pairs

# Each message is also climbed by itself from so many starts, to find a small region where it is positive.
_MESSAGE_CLIMBS = 8
_CLIMBS_AT_ONCE = 1 << 14
# As the answer of `fewest_points`, any number between 0 and 1 asks only that a target have a neighbour in the pool.
_ANY_POINT = 0.1
_RUN = 4  # Sources that one turn of the inner loop compares.


class Variant(NamedTuple):
    """How a replicate differs from the search itself. These are traced, so it needs no compilation."""

    shift: ArrayLike = np.float32(0)  # Moves the pool.
    share: ArrayLike = np.float32(1)  # The share of the pool in use. Its fourth root scales the number of steps.
    margin: ArrayLike = np.float32(0)  # How far the search stays from the faces of the cube.
    counts_own_point: ArrayLike = np.array(True)


class Search(Supremum):
    """A pool of `count` points, from which each of up to `width` channels climbs `starts` times.

    A climb takes `steps` steps inside another climb, and twice as many otherwise.
    """

    def __init__(
        self, count: int, nesting: int, steps: int, starts: int, width: int, smooth_kernel: bool, variant: Variant
    ) -> None:
        self.count, self.nesting, self.steps, self.starts = count, nesting, steps, starts
        self.width, self.smooth_kernel, self.variant = width, smooth_kernel, variant

    @classmethod
    def fitting(cls, model: RandomGraphModel, program: Program, factor: float) -> Self:
        dim, widths = search_dim(model) or 0, _maxima_by_layer(program)
        width, smooth = max(widths, default=1), is_analytic([kernel_code(model.kernel, model.distribution.dim)])
        if dim < 3 or (dim == 3 and offers(model.kernel, Radius)):  # A large pool is dense enough by itself.
            count = max(int(16384 * factor), 64)
            return cls(count, nesting=0, steps=12, starts=1, width=width, smooth_kernel=smooth, variant=Variant())
        # Each nested climb multiplies the work at a point by the width times the steps.
        nesting = 3 if width <= 6 else 2 if width <= 16 else 1
        steps = max(round(6 * factor**0.25), 4)
        nested_layers = min(nesting, len(widths))
        starts = max(round((8, 4, 2)[nested_layers - 1] * factor**0.5), 1)
        count = 2048 if dim > 8 else 1024  # Up to half of these are corners.
        return cls(max(int(count * factor), 64), nesting, steps, starts, width, smooth, Variant())

    def points(self, model: RandomGraphModel) -> Points:
        return self._placed(model)[0]

    def units(self, model: RandomGraphModel) -> Array:
        """The places of the pool's points on the cube."""
        return self._placed(model)[1]

    def _placed(self, model: RandomGraphModel) -> tuple[Points, Array]:
        return _pool(model, self.count, self.variant)  # type: ignore[no-any-return]

    def pool(self, points: Points, sent: Array, query: Query, below: Below) -> tuple[Pool, Array | None]:
        sent = with_rows(sent, self.count)
        table, maxima = _add_peaks(SearchedPool(points, sent, self.units(below.model), self), query, below)
        if maxima is not None and (query.connectivity.has_loop or table.tries_own_point(below.nesting)):
            maxima = table.with_own_point(maxima, query._replace(own_sent=sent), below.model.distribution)
        return table, maxima

    def replicates(self, model: RandomGraphModel, program: Program) -> list[Self]:
        share, margin = np.float32(0.25), np.float32(replicate_margin())
        own_point_may_be_exact = np.array(not self.smooth_kernel)
        return [self.replace(variant=Variant(np.float32(k), share, margin, own_point_may_be_exact)) for k in (1, 2)]

    def highest(self, solution: Solution) -> Array:
        return climb_to_highest(Below.of(solution, solution.program.outputs[-1], self.nesting), self.variant)

    def within(self, margin: float) -> Self:
        return self.replace(variant=self.variant._replace(margin=np.float32(margin)))

    def fewest_points(self, model: RandomGraphModel, program: Program, step: Step) -> float:
        # A climb needs only a point to start from, unless the kernel has no slope to follow.
        if self.nesting and self.smooth_kernel:
            return 0 if offers(model.kernel, Gaussian) else _ANY_POINT
        return super().fewest_points(model, program, step)

    def size(self, model: RandomGraphModel) -> float:
        return self.count * (self.width * self.steps) ** min(self.nesting, 1)

    def cost(self, model: RandomGraphModel, program: Program, targets: float) -> float:
        needed_at_pool = self.nesting or len(_maxima_by_layer(program)) > 1
        return self.count * (self.size(model) if needed_at_pool else min(self.count, 4096)) * self.width


def _maxima_by_layer(program: Program) -> list[int]:
    """For each layer that has maxima, how many channels they have together."""
    widths = collections.Counter[int]()
    for step in program.aggregations:
        widths[step.layer] += step.operation.width * (step.operation.kind == "max")
    return [width for width in widths.values() if width]


@functools.partial(jax.jit, static_argnames="count")
def _pool(model: RandomGraphModel, count: int, variant: Variant) -> tuple[Points, Array]:
    dim = search_dim(model) or 0
    units, first_corner = cover(dim, count, variant.shift), count - corner_count(dim, count)
    points = place(model, units, variant.margin)
    used = (jnp.arange(count) < variant.share * first_corner) | (jnp.arange(count) >= first_corner)
    return points._replace(masses=points.masses * used), units


class SearchedPool(Pool):
    """`units` holds the places of the points on the cube."""

    def __init__(self, points: Points, sent: Array, units: Array, search: Search) -> None:
        self.points, self.sent, self.units, self.search = points, sent, units, search
        self.counts_own_point = search.variant.counts_own_point

    def tries_own_point(self, nesting: int) -> bool:
        return not (nesting and self.search.smooth_kernel)  # A climb is slow to reach a kernel's cusp.

    def is_cheap(self, nesting: int, connectivity: Connectivity) -> bool:
        return not nesting and super().is_cheap(nesting, connectivity)

    def best(self, query: Query, below: Below) -> Array:
        return _climbed(self, query, below)[0] if _climbs(query, below) else _best_of_pool(self, query)

    def around_peaks(self, query: Query, below: Below) -> Array:
        table, query, below = lax.stop_gradient((self, query, below))
        peaks = _climbed(table, query, below)[1] if _climbs(query, below) else table.units[table.winners(query)]
        return jnp.clip(around(peaks, self.search.count ** (-1 / peaks.shape[-1])), 0, 1)

    def at(self, model: RandomGraphModel, places: Array) -> Points:
        return place(model, places, self.search.variant.margin)


def _climbs(query: Query, below: Below) -> bool:
    """Without weights, all targets have the same maximum, which is among the pool's peaks."""
    return below.nesting > 0 and not (query.connectivity.weights == "everyone" and query.aggregation.message is None)


@jax.jit
def _best_of_pool(table: SearchedPool, query: Query) -> Array:
    aggregation, connectivity, targets, operands, _ = query = query.with_equal_rows()
    edges = connectivity.to_measure(targets, table.points.latents, table.points.masses)
    if aggregation.message is not None:
        best = edges.pair_max(aggregation.on_edge(operands), aggregation.own_rows(operands), table.sent)
    else:
        best = edges.products_at(_winners(query, *lax.stop_gradient((edges, (), table.sent))), table.sent)
    return keeping_nan(table, query, best)


@jax.jit
def _climbed(table: SearchedPool, query: Query, below: Below) -> tuple[Array, Array]:
    """The maxima, and their places on the cube."""
    query, search = query.with_equal_rows(), table.search
    starts = 1 if below.in_climb else search.starts

    def tile(rows: tuple[Array, PyTree]) -> tuple[Array, Array]:
        index = _starts(table, query, *rows, starts)
        x, own = jax.tree.map(lambda array: jnp.repeat(array, starts, 0), rows)
        found = _climb(table, query, below, x, own, index, None)
        return _attained(table, query, below, *rows, found.reshape(-1, starts, *found.shape[1:]))

    rows = query.targets, query.aggregation.own_rows(query.operands)
    at_once = _CLIMBS_AT_ONCE // search.width**below.nesting
    best, peaks = tile(rows) if below.in_climb else map_tiles(tile, rows, max(at_once // starts, 1))
    return keeping_nan(table, query, best), peaks


@jax.jit
def _add_peaks(table: SearchedPool, query: Query, below: Below) -> tuple[SearchedPool, Array | None]:
    """Climb with the pool's points as targets, and add the maximisers of the first `kept` targets to the pool.

    Also return the maxima at the pool's points if all of them had to climb, and otherwise None.
    """
    query, search, climbs = query.with_equal_rows(), table.search, _climbs(query, below)
    kept = min(max(min(search.count // (4 if search.nesting else 2), 2048) // search.width, 4), search.count)
    targets = search.count if climbs else kept
    x, own = jax.tree.map(lambda rows: rows[:targets], (query.targets, query.aggregation.own_rows(query.operands)))
    message_starts = _highest_points(table.sent, table.points.masses) if query.aggregation.message is None else None
    found = _climb(table, query, below.replace(nesting=1), x, own, _starts(table, query, x, own, 1), message_starts)
    maxima = None
    if climbs:
        maxima = keeping_nan(table, query, _attained(table, query, below, x, own, found[:targets, None])[0])

    # The rows after the targets' are the climbs from `message_starts`.
    peaks = jnp.concatenate([found[:kept], found[targets:]]).reshape(-1, found.shape[-1])
    units, sent = jnp.split(peaks, [table.units.shape[1]], 1)
    points = place(below.model, units, search.variant.margin)
    sent = with_derivative_of(sent, below.sent_at(points, nesting=0).astype(sent.dtype))
    parts = (table.points, table.sent, table.units), (points, sent, units)
    points, sent, units = jax.tree.map(lambda *rows: jnp.concatenate(rows), *parts)
    return SearchedPool(points, sent, units, search), maxima


def keeping_nan(table: SearchedPool, query: Query, best: Array) -> Array:
    """The maxima, with NaN wherever a message or the target is NaN, as a comparison would drop it."""
    if query.aggregation.message is None:
        best = keep_nan(table.sent, jnp.where(jnp.isnan(query.targets).any(1, keepdims=True), jnp.nan, best))
    return best.astype(query.aggregation.dtype)


def _highest_points(messages: Array, masses: Array) -> Array:
    """The pool's highest points for each channel, with shape (starts, channels)."""
    return lax.top_k(jnp.where(masses > 0, lax.stop_gradient(messages.T), -jnp.inf), _MESSAGE_CLIMBS)[1].T


def _winners(query: Query, edges: Edges, own: PyTree, sent: Array) -> Array:
    """As `edges.winners`, in a short loop: a search holds many copies of it, and each must be compiled."""
    if query.aggregation.message is not None:
        return edges.pair_winners(query.aggregation.on_edge(lax.stop_gradient(query.operands)), own, sent)
    if query.connectivity.weights == "everyone" or len(sent) > MANY_POINTS:
        return edges.winners(sent)
    runs = split((edges.sources, edges.masses, sent, jnp.arange(len(sent), dtype="int32")), _RUN)

    def tile(targets: PyTree) -> Array:
        def step(state: tuple[Array, Array], run: PyTree) -> tuple[tuple[Array, Array], None]:
            (best, index), (sources, masses, messages, numbers) = state, run
            weights, presence = on_all_pairs(edges.pair, targets, sources)
            weights = lax.optimization_barrier(jnp.where((presence != 0) & (masses[:, None] > 0), weights, jnp.nan))
            for j in range(_RUN):
                product = (messages[j][:, None] * weights[j]).astype(best.dtype)
                best, index = jnp.where(product > best, product, best), jnp.where(product > best, numbers[j], index)
            return (best, index), None

        shape = sent.shape[1], length(targets)
        (_, winners), _ = lax.scan(step, (jnp.full(shape, -jnp.inf, sent.dtype), jnp.full(shape, -1, "int32")), runs)
        return winners.T

    return tile(edges.targets) if length(edges.targets) <= _CLIMBS_AT_ONCE else map_tiles(tile, edges.targets, 4096)


def _starts(table: SearchedPool, query: Query, x: Array, own: PyTree, count: int) -> Array:
    """For each target and channel, the best point in each of `count` parts of the pool.

    The corners and the peaks come last, so a start from an earlier part may reach another local maximum than they do.
    """
    pool = table.points.latents, table.points.masses, table.sent, jnp.arange(len(table.sent))
    x, own, parts, query = lax.stop_gradient((x, own, split(pool, -(-len(table.sent) // count)), query))

    def best(part: PyTree) -> Array:
        latents, masses, sent, numbers = part
        return numbers[_winners(query, query.connectivity.to_measure(x, latents, masses), own, sent)]

    index = best(take(parts, 0))[None] if count == 1 else lax.map(best, parts)
    return index.swapaxes(0, 1).reshape(len(x) * count, -1)


def _climb(
    table: SearchedPool, query: Query, below: Below, x: Array, own: PyTree, index: Array, message_starts: Array | None
) -> Array:
    """Climb from the pool's points `index[target, channel]`. The result's last axis holds units, then what is sent.

    `message_starts` appends targets to which every point has weight 1, so that they climb the message alone.
    """
    table, query, x, own, model = lax.stop_gradient((table, query, x, own, below.model))
    query = query._replace(aggregation=query.aggregation.with_true_slope)
    variant = table.search.variant
    unweighted = jnp.arange(len(x) + (0 if message_starts is None else _MESSAGE_CLIMBS)) >= len(x)
    if message_starts is not None:
        x = jnp.vstack([x, jnp.broadcast_to(x[0], (_MESSAGE_CLIMBS, x.shape[1]))])
        index = jnp.vstack([index, message_starts])

    def objective(units: Array) -> tuple[Array, Array]:
        points = place(model, units, variant.margin)
        sent = below.sent_at(points, nesting=below.nesting - 1, in_climb=True)
        return messages_at(query, x, own, points, sent, unweighted), sent

    units, sent = take((table.units, table.sent), index.ravel())
    steps = jnp.int32(table.search.steps * (1 if below.in_climb else 2) * variant.share**0.25)
    top = ascend(objective, units, sent, _first_step(table, query, model), steps)
    return lax.stop_gradient(jnp.column_stack([top.units, top.extra]).reshape(*index.shape, -1))


def _attained(
    table: SearchedPool, query: Query, below: Below, x: Array, own: PyTree, found: Array
) -> tuple[Array, Array]:
    """The largest message from the points `found[target, start, channel]`, with its derivatives, and its place."""
    units, sent = jnp.split(found.reshape(-1, found.shape[-1]), [table.units.shape[1]], 1)
    points = place(below.model, units, table.search.variant.margin)
    if not below.in_climb:
        sent = with_derivative_of(sent, below.sent_at(points, nesting=below.nesting - 1).astype(sent.dtype))
    x, own = jax.tree.map(lambda array: jnp.repeat(array, found.shape[1], 0), (x, own))
    best, peak = best_start(messages_at(query, x, own, points, sent).reshape(found.shape[:3]), units, axis=1)
    return jnp.where(best == -jnp.inf, 0, best), peak


def best_start(values: Array, units: Array, axis: int) -> tuple[Array, Array]:
    """The largest of the `values` that climbs from several starts have reached, and its place among their `units`."""
    best = jnp.argmax(values, axis, keepdims=True)[..., None]
    return nan_max(values, axis), jnp.take_along_axis(units.reshape(*values.shape, -1), best, axis).squeeze(axis)


def _first_step(table: SearchedPool, query: Query, model: RandomGraphModel) -> Array:
    """0.8 over the curvature of -ln W on the cube, which is about the best step size where the message is flat."""
    units, spacing = table.units[:1], 0.02
    here, near = (place(model, u).latents for u in (units, units + spacing / units.shape[1] ** 0.5))
    pair = query.connectivity.to_measure(here, near, jnp.ones(1)).pair
    drop = jnp.log(pair((here[0], None), (here[0], None))[0] / pair((here[0], None), (near[0], None))[0])
    return jnp.clip(jnp.nan_to_num(0.4 * spacing**2 / jnp.abs(drop), nan=1), 1e-3, 1)


@jax.jit
def climb_to_highest(output: Below, variant: Variant) -> Array:
    """Screen a pool with quick values of the output, and climb from its best points with exact ones."""
    model = output.model
    units = cover(search_dim(model) or 0, 4096, variant.shift)
    points = place(model, units, variant.margin)
    index = _highest_points(output.sent_at(points, nesting=0), points.masses)
    rows, channels = jnp.arange(index.size), jnp.arange(index.size) % index.shape[1]

    def objective(units: Array, climbing: bool = True) -> tuple[Array, Array]:
        points = place(model, units, variant.margin)
        values = output.sent_at(points, nesting=output.nesting, in_climb=climbing)
        return jnp.where(points.masses > 0, values[rows, channels], -jnp.inf), units

    start = units[index.ravel()]
    top = lax.stop_gradient(ascend(objective, start, start, jnp.asarray(0.4), jnp.int32(32 * variant.share**0.25)))
    values = with_derivative_of(top.value[:, 0], objective(top.units, False)[0])
    highest, peaks = best_start(values.reshape(index.shape), top.units, axis=0)
    return with_late_derivative(highest, _highest_on_kinks, output, variant, peaks)


def _highest_on_kinks(highest: Array, output: Below, variant: Variant, peaks: Array) -> Array:
    def objective(output: Below, units: Array, in_climb: bool) -> Array:
        points = place(output.model, units, variant.margin)
        return output.sent_at(points, nesting=output.nesting, in_climb=in_climb, follows_kinks=not in_climb).diagonal()

    if not kinks.has_kinks(output):
        return highest
    corners = within(jnp.clip(around(peaks, 0.01), 0, 1), lambda units: place(output.model, units).masses > 0)
    return mixture(objective, output, corners, is_rough=output.has_maxima)[1].astype(highest.dtype)
