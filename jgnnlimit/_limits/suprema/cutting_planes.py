"""The derivative of a supremum that is attained on a kink.

Danskin's theorem holds the maximiser fixed, and so differentiates only one of the smooth pieces that meet there. The
derivative is that of a mixture of the pieces, whose weights are Lagrange multipliers: they make the slopes cancel along
every direction in which the maximiser may move. For min(y, b - y) they are 1/2 and 1/2.

Kelley's cutting-plane method finds the pieces within a small polytope around the maximiser. The least of the tangent
planes so far is a model of the function, and each round adds the plane at that model's peak. The peak and the
multipliers are the two strategies of one matrix game, between the polytope's corners and the planes.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgnnlimit._pytree import PyTree

_WIDEST = 0.2
_NEGLIGIBLE = 1e-5  # For the simplex method, whose payoffs lie between 1 and 2.


def around(peaks: Array, spacing: float | Array) -> Array:
    """Each peak, and on a new second-last axis the points a few times a pool's `spacing` from it along each axis."""
    axes = jnp.eye(peaks.shape[-1], dtype=peaks.dtype)
    return peaks[..., None, :] + jnp.vstack([0 * axes[0], axes, -axes]) * jnp.minimum(3 * spacing, _WIDEST)


def mixture(objective: Callable[[PyTree, Array, bool], Array], inputs: PyTree, corners: Array) -> tuple[Array, Array]:
    """The value at each peak, and the mixture of the pieces that meet there, which has the supremum's derivative.

    `objective(inputs, points, in_climb)` maps (rows, dim) points to a value for each row. In a climb, only its slope in
    the points is needed. `corners` has the shape (rows, corners, dim), and its first corner is the peak.
    """
    fixed_inputs, fixed_corners = lax.stop_gradient((inputs, corners))
    with jax.default_matmul_precision("highest"):
        found = _pieces(lambda points: objective(fixed_inputs, points, True), fixed_corners)
        at_peak, weights, multipliers = lax.stop_gradient(found)
        points = corners[:, 0] + jnp.einsum("rpc,rcd->prd", weights, corners - corners[:, :1])
    values = lax.map(jax.checkpoint(lambda points: objective(inputs, points, False)), points)
    return at_peak, jnp.where(multipliers > 0, multipliers * values.T, 0).sum(1)


def _pieces(objective: Callable[[Array], Array], corners: Array) -> tuple[Array, Array, Array]:
    """The peak's value; a point of each of the dim + 1 heaviest pieces, as weights of the corners; its multiplier."""
    rows, count, dim = corners.shape
    rounds, offsets = 3 * (dim + 1), corners - corners[:, :1]

    def add_plane(index: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        peak_value, trial, trials, planes, _ = state
        offset = jnp.einsum("rc,rcd->rd", trial, offsets)
        value, pullback = jax.vjp(objective, corners[:, 0] + offset)
        (slope,) = pullback(jnp.ones_like(value))
        peak_value = jnp.where(index == 0, value, peak_value).astype(corners.dtype)
        # A plane that passes below the peak comes from a convex part, and counts as if it passed as far above.
        slack = jnp.abs(value - (slope * offset).sum(1) - peak_value)
        plane = (slack[:, None] + jnp.einsum("rd,rcd->rc", slope, offsets)).astype(corners.dtype)
        # The places of later rounds hold copies of the newest plane.
        is_set = ((jnp.arange(rounds) >= index) & jnp.isfinite(plane).all(1, keepdims=True))[..., None]
        planes, trials = jnp.where(is_set, plane[:, None], planes), jnp.where(is_set, trial[:, None], trials)
        multipliers, trial = jax.vmap(_solve_game)(planes)
        return peak_value, trial, trials, planes, multipliers

    at_peak = jnp.zeros((rows, rounds, count), corners.dtype).at[..., 0].set(1)
    start = at_peak[:, 0, 0], at_peak[:, 0], at_peak, 0 * at_peak, at_peak[..., 0]
    peak_value, _, trials, _, multipliers = lax.fori_loop(0, rounds, add_plane, start)
    multipliers, index = lax.top_k(multipliers, dim + 1)
    trials = jnp.take_along_axis(trials, index[..., None], 1)
    return peak_value, trials, multipliers / multipliers.sum(1, keepdims=True)


def _solve_game(payoffs: Array) -> tuple[Array, Array]:
    """The best mixtures of the rows, which minimise, and of the columns, by the simplex method."""
    rows, columns = payoffs.shape
    payoffs = 1 + jnp.nan_to_num((payoffs - payoffs.min()) / jnp.ptp(payoffs))
    # The linear programme maximises the sum of p >= 0 under payoffs.T @ p <= 1. Its dual gives the columns' mixture.
    constraints = jnp.hstack([payoffs.T, jnp.eye(columns), jnp.ones((columns, 1))])
    tableau = jnp.vstack([constraints, jnp.append(-jnp.ones(rows), jnp.zeros(columns + 1))]).astype(payoffs.dtype)

    def pivot(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        tableau, basis = state
        column = jnp.argmin(tableau[-1, :-1])
        entries = tableau[:, column]
        row = jnp.argmin(jnp.where(entries[:-1] > _NEGLIGIBLE, tableau[:-1, -1] / entries[:-1], jnp.inf))
        scaled = tableau[row] / entries[row]
        gains = (entries[-1] < -_NEGLIGIBLE) & (entries[row] > _NEGLIGIBLE)
        exchanged = (tableau - jnp.outer(entries, scaled)).at[row].set(scaled)
        return jnp.where(gains, exchanged, tableau), jnp.where(gains, basis.at[row].set(column), basis)

    tableau, basis = lax.fori_loop(0, 2 * columns, pivot, (tableau, rows + jnp.arange(columns)))
    of_rows, of_columns = jax.nn.one_hot(basis, rows, dtype=tableau.dtype).T @ tableau[:-1, -1], tableau[-1, rows:-1]
    return of_rows / of_rows.sum(), of_columns / of_columns.sum()
