"""Reductions over the sources in a ball around each target.

The sources come in an order that keeps nearby ones together, and are cut into short runs. Each target visits only the
runs whose bounding boxes meet its ball. Tiles that all their targets share would visit several times as many pairs.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgnnlimit._pytree import PyTree
from jgnnlimit._reductions.edges import Edges, PairFunction
from jgnnlimit._reductions.tiles import map_tiles, split, take

State = TypeVar("State")
_RUN = 32
_TARGETS_AT_ONCE = 32
_PROBES, _PASSES = 16, 3  # Each pass tries so many radii, and narrows the range of the true one as many times.


def winners(edges: Edges, centres: Array, radii: Array, function: PairFunction, own: PyTree, others: Array) -> Array:
    """As `edges.pair_winners`, for edges that join no source outside a target's ball."""
    edges, centres, radii, own, others = lax.stop_gradient((edges, centres, radii, own, others))
    runs, masses = split((edges.sources, others), _RUN), split(edges.masses, _RUN, fill="constant")
    (points, *_), _ = runs
    low, high = _boxes(points, masses)

    def of_target(target: PyTree, own: PyTree, centre: Array, radius: Array) -> Array:
        def on_edge(source: PyTree, other: Array) -> tuple[Array, Array]:
            weight, presence = edges.pair(target, source)
            return function(own, other, jnp.where(presence, weight, 1)), presence

        def visit(state: tuple[Array, Array], run: Array) -> tuple[Array, Array]:
            values, presence = jax.vmap(on_edge)(*take(runs, run))
            values = jnp.where(jnp.isnan(values), jnp.inf, values)  # NaN wins.
            wins = (presence * masses[run] != 0)[:, None] & ((values > state[0]) | (state[1] < 0))
            return jnp.where(wins, values, state[0]), jnp.where(wins, run, state[1])

        # Each place in a run keeps its own best, so that the loop reduces over no axis.
        like = jax.eval_shape(jax.vmap(on_edge), *take(runs, 0))[0]
        start = jnp.full(like.shape, -jnp.inf, like.dtype), jnp.full(like.shape, -1, "int32")
        is_far = _nearest(low, high, centre) > 1.001 * radius**2  # The factor allows for rounding.
        best, run = _fold(visit, start, ~is_far)
        is_top, index = (best == best.max(0)) & (run >= 0), run * _RUN + jnp.arange(_RUN)[:, None]
        return jnp.where(is_top.any(0), jnp.where(is_top, index, len(others)).min(0), -1)

    return map_tiles(lambda rows: jax.vmap(of_target)(*rows), (edges.targets, own, centres, radii), _TARGETS_AT_ONCE)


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
