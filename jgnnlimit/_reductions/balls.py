"""Reductions over the sources in a ball around each target.

Sources and targets come in an order that keeps nearby ones together, and the sources are cut into short runs. A few
targets at a time list the runs whose bounding boxes meet their balls, and visit only those. So the time follows the
number of pairs in reach.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgnnlimit._numerics import constant, namespace
from jgnnlimit._pytree import PyTree
from jgnnlimit._reductions.tiles import map_tiles, split

State = TypeVar("State")
_RUN = 32
_LEAF = 16
_RUNS_AT_ONCE = 16
_TARGETS_AT_ONCE = 32
_PROBES, _PASSES = 16, 3  # Each pass tries so many radii, and narrows the range of the true one as many times.


def nearby_order(points: Any) -> Any:
    """The order of a k-d tree's leaves, in which any aligned run of points has a small bounding box."""
    points = constant(points)
    xp, count = namespace(points), len(points)
    if xp is not np:  # Or XLA would sort a rule's constant points while it compiles, which takes seconds.
        points = lax.optimization_barrier(points)
    # The padding up to a power of two is NaN, which every sort puts last.
    order = xp.arange(max(1 << (count - 1).bit_length(), _LEAF))[None]
    points = xp.pad(xp.nan_to_num(points), ((0, order.size - count), (0, 0)), constant_values=np.nan).T
    while order.shape[1] > _LEAF:
        cells = points[:, order]
        sides = xp.nan_to_num(cells, nan=-np.inf).max(2) / 2 - xp.nan_to_num(cells, nan=np.inf).min(2) / 2
        widest = cells[sides.argmax(0), xp.arange(len(order))]
        order = xp.take_along_axis(order, xp.argsort(widest, 1, stable=True), 1).reshape(2 * len(order), -1)
    return order.ravel()[:count]


def reduce_in_reach(
    tile: Callable[..., PyTree],
    merge: Callable[..., PyTree],
    targets: PyTree,
    sources: PyTree,
    masses: Array,
    points: Array,
    centres: Array,
    radii: Array,
    *,
    is_costly: bool,
) -> PyTree:
    """As `Edges._reduce`, if a source adds nothing to a target unless its point lies in the target's ball."""
    run = _LEAF if is_costly else 2 * _LEAF  # Shorter runs hold fewer pairs out of reach, and take more steps.
    runs, masses = split(sources, run), split(masses, run, fill="constant")
    low, high = _boxes(split(points, run), masses)

    def of_nearby(rows: tuple[PyTree, Array, Array]) -> PyTree:
        targets, centres, radii = rows
        gaps = jnp.maximum(jnp.maximum(low - centres.max(0)[:, None], centres.min(0)[:, None] - high), 0)
        is_near = ~((gaps**2).sum(0) > 1.001 * radii.max() ** 2)  # The factor allows for rounding.
        (listed,) = jnp.nonzero(is_near, size=len(masses) + _RUNS_AT_ONCE, fill_value=len(masses))

        def part(step: Array | int) -> PyTree:
            index = lax.dynamic_slice_in_dim(listed, step * _RUNS_AT_ONCE, _RUNS_AT_ONCE)
            nearby = jax.tree.map(lambda rows: lax.collapse(rows[index], 0, 2), runs)
            return tile(targets, nearby, masses.at[index].get(mode="fill", fill_value=0).ravel())

        def visit(step: Array, state: PyTree) -> PyTree:
            found = part(step)
            merged = merge(jax.tree.map(lambda *both: jnp.stack(both), state, found))
            return jax.tree.map(lambda first, later: jnp.where(step == 0, first, later), found, merged)

        steps = jnp.maximum(-(-is_near.sum() // _RUNS_AT_ONCE), 1)
        result = lax.fori_loop(0, steps, visit, jax.tree.map(jnp.zeros_like, jax.eval_shape(part, 0)))
        return jax.tree.map(lambda array: jnp.moveaxis(array, -1, 0), result)

    return map_tiles(of_nearby, (targets, centres, radii), 2 * run)


def radii_holding(share: float, centres: Array, points: Array, masses: Array) -> Array:
    """The smallest radius around each centre within which the points' masses add up to `share`.

    Whole runs give a first range for it. Only the runs that reach into that range are then looked at point by point.
    """
    runs, masses = split(points, _RUN), split(masses, _RUN, fill="constant")
    (low, high), run_masses = _boxes(runs, masses), masses.sum(1)
    runs = runs.swapaxes(1, 2)

    def of_target(centre: Array) -> Array:
        near, far = _nearest(low, high, centre), _furthest(low, high, centre)
        bounds = _bisect(near, run_masses, share)[0], _bisect(far, run_masses, share)[1]

        def narrow(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            probes = jnp.linspace(*bounds, _PROBES + 1)

            def visit(held: Array, run: Array) -> Array:
                squared = sum((runs[run, axis] - centre[axis]) ** 2 for axis in range(len(centre)))
                return held + jnp.where(squared <= probes[1:, None], masses[run], 0)

            is_inside = far <= bounds[0]
            held = _fold(visit, jnp.zeros((_PROBES, _RUN), masses.dtype), ~is_inside & (near <= bounds[1]))
            too_small = (held.sum(1) + run_masses.sum(where=is_inside) < share)[:-1].sum()
            return probes[too_small], probes[too_small + 1]

        return jnp.sqrt(lax.fori_loop(0, _PASSES, narrow, bounds)[1])

    return map_tiles(jax.vmap(of_target), centres, _TARGETS_AT_ONCE)


def _bisect(squared: Array, masses: Array, share: float) -> tuple[Array, Array]:
    """Bounds, a few percent apart, on the squared distance within which the masses reach `share`."""

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = jnp.sqrt(bounds[0]) * jnp.sqrt(bounds[1])
        suffices = masses.sum(where=squared <= middle) >= share
        return jnp.where(suffices, bounds[0], middle), jnp.where(suffices, middle, bounds[1])

    # The bounds start a factor of 2^46 apart, and nine halvings of its logarithm leave 1.06.
    largest = squared.max(where=masses > 0, initial=0)
    return lax.fori_loop(0, 9, halve, (largest * jnp.finfo("float32").eps ** 2, largest))


def _fold(visit: Callable[[State, Array], State], state: State, wanted: Array) -> State:
    """Call `visit` on the index of each run that is `wanted`, in order, and on no other."""
    counts = jnp.cumsum(wanted, dtype="int32")

    def step(k: Array, state: State) -> State:
        return visit(state, jnp.searchsorted(counts, k + 1).astype("int32"))

    return lax.fori_loop(0, counts[-1], step, state)


def _boxes(runs: Array, masses: Array) -> tuple[Array, Array]:
    """The corners of the boxes around the points that have mass, with shape (dim, runs). An empty box is far away."""
    has_mass = masses[..., None] > 0
    return runs.min(1, where=has_mass, initial=jnp.inf).T, runs.max(1, where=has_mass, initial=-jnp.inf).T


def _nearest(low: Array, high: Array, centre: Array) -> Array:
    """The squared distance to the nearest point of each box."""
    return (jnp.maximum(jnp.maximum(low - centre[:, None], centre[:, None] - high), 0) ** 2).sum(0)


def _furthest(low: Array, high: Array, centre: Array) -> Array:
    return (jnp.maximum(centre[:, None] - low, high - centre[:, None]) ** 2).sum(0)
