"""Suprema over a ball, which may be too small to hold any point of a pool.

Each target climbs from the pool's best point in its ball, or from the nearest one outside. The climb is a projected
gradient ascent on the cube that the support is laid out on: a step that leaves the ball is pulled back to its edge by
Newton's method, so the climb can follow that edge. A layer of balls has no derivative in the target. So only the first
layer climbs, and those above it take the best of a larger pool.
"""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgnnlimit._core.program import Program, Step, with_rows
from jgnnlimit._core.traced import is_analytic
from jgnnlimit._distributions.base import Boxed, Distribution, part_of
from jgnnlimit._distributions.distributions import Sphere
from jgnnlimit._distributions.mixtures import Normal
from jgnnlimit._limits.points import Connectivity, Points, reordered
from jgnnlimit._limits.solution import Query
from jgnnlimit._limits.suprema.base import Pool
from jgnnlimit._limits.suprema.below import Below, messages_at
from jgnnlimit._limits.suprema.cutting_planes import around
from jgnnlimit._limits.suprema.search import Search, SearchedPool, Variant, best_start, keeping_nan
from jgnnlimit._limits.suprema.support import place, search_dim
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._pytree import PyTree
from jgnnlimit._reductions.balls import nearby_order
from jgnnlimit._reductions.latent import ExpectedEdges
from jgnnlimit._reductions.offers import Local, is_ball, offers
from jgnnlimit._reductions.tiles import map_tiles, take

_STEPS, _NEWTON_STEPS = 48, 4
_LANDMARKS = 1024  # Points of the pool among which the nearest one is sought.
_CLIMBS_AT_ONCE = 1 << 14


class Ball(Search):
    """The search for a kernel that is 1 on a ball and 0 outside it."""

    def _placed(self, model: RandomGraphModel) -> tuple[Points, Array]:
        points, units = super()._placed(model)
        return reordered((points, units), nearby_order(points.latents))  # type: ignore[no-any-return]

    @classmethod
    def fitting(cls, model: RandomGraphModel, program: Program, factor: float) -> Self | None:  # type: ignore[override]
        maxima = [step for step in program.aggregations if step.operation.kind == "max"]
        over_balls = [step for step in maxima if step.operation.view != "everyone"]
        if not (is_ball(model.kernel) and over_balls and search_dim(model)):
            return None
        count = 1 << 14 if all(program.precedes_neighbors(step.inputs[0]) for step in over_balls) else 1 << 16
        width = max(step.operation.width for step in maxima)
        count = max(int(count * factor), 64)
        return cls(count, nesting=0, steps=12, starts=1, width=width, smooth_kernel=False, variant=Variant())

    def pool(self, points: Points, sent: Array, query: Query, below: Below) -> tuple[Pool, Array | None]:
        if query.connectivity.weights == "everyone":
            return super().pool(points, sent, query, below)
        kind = _ClimbedInBalls if below.solution.program.precedes_neighbors(below.sent) else SearchedPool
        return kind(points, with_rows(sent, self.count), self.units(below.model), self), None

    def fewest_points(self, model: RandomGraphModel, program: Program, step: Step) -> float:
        # A climb finds the maximum of a smooth message from any start, but not past a jump or a flat part.
        is_found = program.precedes_neighbors(step.inputs[0]) and is_analytic(program.codes)
        is_found = is_found and all(map(_is_flat, (model.distribution, model.noise)))
        return 0 if is_found else super().fewest_points(model, program, step)


def _is_flat(distribution: Distribution | None) -> bool:
    """Whether the cube maps onto each part of the support without a seam, a pole or a gap."""
    return distribution is None or all(offers(part, Boxed) or offers(part, Normal) for part in distribution.pieces)


class _ClimbedInBalls(SearchedPool):
    def is_cheap(self, nesting: int, connectivity: Connectivity) -> bool:
        return False

    def best(self, query: Query, below: Below) -> Array:
        return _climbed(self, query, below)[0]

    def around_peaks(self, query: Query, below: Below) -> Array:
        table, query, below = lax.stop_gradient((self, query, below))
        peaks, own = _climbed(table, query, below)[1], query.aggregation.own_rows(query.operands)
        # The corners lie close together, as the chords between them stand for the edge of the ball.
        corners = jnp.clip(around(peaks, 0.1 * self.search.count ** (-1 / peaks.shape[-1])), 0, 1)

        def pulled_in(start: Array) -> Array:
            units = _climb(table, query, below, query.targets, own, start.reshape(-1, start.shape[-1]), steps=1)
            return units.reshape(start.shape)

        return jax.vmap(pulled_in, 2, 2)(corners)


@jax.jit
def _climbed(table: SearchedPool, query: Query, below: Below) -> tuple[Array, Array]:
    """The maxima, and the places on the cube of the best points in the balls."""
    query = query.with_equal_rows()
    aggregation, connectivity, targets, operands, _ = query
    pool, own = table.points, aggregation.own_rows(operands)
    # Within a ball every weight is 1, under both kinds of edges.
    inside = query._replace(connectivity=connectivity.with_fields(weights="drawn"))
    winners = table.winners(inside)

    def tile(rows: tuple[Array, PyTree, Array]) -> tuple[Array, Array]:
        x, own, winners = rows

        def climbed(starts: Array) -> tuple[Array, Array]:
            units = _climb(table, *lax.stop_gradient((inside, below, x, own)), table.units[starts.ravel()])
            points = place(below.model, units, table.search.variant.margin)
            values = messages_at(inside, x, own, points, below.sent_at(points, nesting=0))
            return values.reshape(starts.shape), units.reshape(*starts.shape, -1)

        # A climb cannot leave a part of a mixture, and a ball may hold only a sliver of one. So each part has a start.
        nearest = jnp.stack([_nearest(pool, part, x) for part in _parts(table, below.model)])[..., None]
        starts = jnp.where(winners < 0, nearest[0], winners)
        if len(nearest) == 1:
            return climbed(starts)
        # Adding 0 * winners repeats the nearest points for each channel.
        values, units = lax.map(climbed, jnp.vstack([starts[None], nearest + 0 * winners]))
        return best_start(values, units, axis=0)

    best, peaks = map_tiles(tile, (targets, own, winners), max(_CLIMBS_AT_ONCE // aggregation.width, 1))
    if connectivity.weights == "kernel":  # The points outside the ball offer what the message gives for a weight of 0.
        outside = ExpectedEdges(
            jax.tree_util.Partial(_complement, connectivity.kernel), targets, pool.latents, pool.masses
        )
        if aggregation.message is None:
            from_outside = jnp.zeros_like(best)
        else:
            from_outside = outside.pair_max(
                lambda own, sent, w: aggregation.on_edge(operands)(own, sent, 0 * w), own, table.sent
            )
        any_outside = outside.sums(jnp.ones_like(table.sent[:, :1])) > 0
        best = jnp.where(any_outside & (from_outside > best), from_outside, best)
    return keeping_nan(table, query, jnp.where(best == -jnp.inf, 0, best)), peaks


def _complement(kernel: PyTree, x: Array, y: Array) -> Array:
    return 1 - kernel(x, y)


def _parts(table: SearchedPool, model: RandomGraphModel) -> list[Array]:
    """For each part of P, which points of the pool it holds."""
    in_support, count = table.points.masses > 0, len(model.distribution.pieces)
    return [in_support & (part_of(table.units, count) == index) for index in range(count)]


def _nearest(pool: Points, allowed: Array, x: Array) -> Array:
    """For each x, the index of a near point of the pool, found among a few of those that are `allowed`."""
    index = jnp.arange(0, len(pool.latents), max(len(pool.latents) // _LANDMARKS, 1))
    latents, allowed = take((pool.latents, allowed), index)
    squared = sum((x[:, k, None] - latents[:, k]) ** 2 for k in range(latents.shape[1]))
    return index[jnp.argmin(jnp.where(allowed, squared, jnp.inf), 1)]


def _climb(
    table: SearchedPool, query: Query, below: Below, x: Array, own: PyTree, start: Array, steps: int = _STEPS
) -> Array:
    """The best places on the cube. There is one row for each target and channel."""
    query = query._replace(aggregation=query.aggregation.with_true_slope)
    model, variant, channels = below.model, lax.stop_gradient(table.search.variant), len(start) // len(x)
    centres = jnp.repeat(x[:, : model.distribution.dim], channels, 0)
    assert offers(query.connectivity.kernel, Local)
    radii = jnp.repeat(jnp.broadcast_to(query.connectivity.kernel.reach(x), len(x)), channels)
    # The climb aims a few roundings inside the edge, and a replicate further, which shows what that costs.
    aims = radii - 4 * jnp.finfo(x.dtype).eps * (radii + jnp.abs(centres).max(1)) / variant.share

    has_longitude = offers(model.distribution, Sphere) and model.distribution.dim <= 3
    is_angle = (jnp.arange(start.shape[1]) == 0) & has_longitude  # That coordinate wraps around, so it has no faces.

    def on_cube(units: Array) -> Array:
        return jnp.where(is_angle, units % 1, jnp.clip(units, 0, 1))

    def distances(units: Array) -> Array:
        return jnp.sqrt(((place(model, units, variant.margin).latents - centres) ** 2).sum(1) + 1e-30)

    def values_at(units: Array) -> Array:
        points = place(model, units, variant.margin)
        return messages_at(query, x, own, points, below.sent_at(points, nesting=0, in_climb=True))

    def pulled_in(units: Array, free: Array) -> Array:
        """Move points outside the ball onto its edge, along the `free` coordinates."""

        def newton_step(_: Array, units: Array) -> Array:
            distance, slope = _with_slope(distances, units)
            slope = slope * free
            length = jnp.maximum(distance - aims, 0) / (slope**2).sum(1)
            return on_cube(units - jnp.nan_to_num(length[:, None] * slope, posinf=0, neginf=0))

        return lax.fori_loop(0, _NEWTON_STEPS, newton_step, units)

    def along_edge(units: Array, direction: Array) -> Array:
        """On the ball's edge, the direction less its outward part, which a face of the cube might cut short."""
        distance, normal = _with_slope(distances, units)
        outwards = jnp.maximum((direction * normal).sum(1), 0) / (normal**2).sum(1) * (distance > 0.999 * aims)
        return jnp.nan_to_num(direction - outwards[:, None] * normal)

    def step(index: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        units, value, direction, length = state
        moved = units + length[:, None] * jnp.where(index % 2 == 0, along_edge(units, direction), direction)
        # The best point may lie where the ball's edge meets a face of the cube, or just off that face. So in every
        # other step, a coordinate that has run into a face stays on it while the others are pulled in.
        trial = pulled_in(on_cube(moved), ((moved > 0) & (moved < 1)) | is_angle | (index % 2 == 0))
        trial_value, slope = _with_slope(values_at, trial)
        leaves_cube = (((trial <= 0) & (slope < 0)) | ((trial >= 1) & (slope > 0))) & ~is_angle
        slope = jnp.where(leaves_cube, 0, slope)
        slope = slope / jnp.abs(slope).max(1, keepdims=True)  # Otherwise its square might underflow in the norm.
        better = (trial_value > value) | (value == -jnp.inf)
        direction = jnp.where(
            better[:, None], jnp.nan_to_num(slope / jnp.linalg.norm(slope, axis=1, keepdims=True)), direction
        )
        length = jnp.minimum(jnp.where(better, 2 * length, 0.5 * length), 1)
        units = jnp.where(better[:, None], trial, units)
        return units, jnp.where(better, trial_value, value).astype(value.dtype), direction, length

    # The first step has no direction, and only pulls the start into the ball.
    spacing = len(table.units) ** (-1 / (search_dim(model) or 1))
    state = start, jnp.full(len(start), -jnp.inf, start.dtype), 0 * start, jnp.full(len(start), spacing, start.dtype)
    count = jnp.maximum(jnp.int32(steps * variant.share**0.25), 1)
    return lax.stop_gradient(lax.fori_loop(0, count, step, lax.stop_gradient(state))[0])


def _with_slope(function: PyTree, units: Array) -> tuple[Array, Array]:
    """The values of a function of rows, and the gradient of each in its own row."""
    values, pullback = jax.vjp(function, units)
    return values, pullback(jnp.ones_like(values))[0]
