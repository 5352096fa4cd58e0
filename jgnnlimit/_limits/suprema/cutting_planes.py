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


def within(corners: Array, is_inside: Callable[[Array], Array]) -> Array:
    """Move the corners that lie outside a set onto its edge, by bisection from the mean of those inside."""
    are_inside, fixed = jax.vmap(is_inside, 1, 1), lax.stop_gradient(corners)
    inside = are_inside(fixed)[..., None]

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        moves = are_inside(middle)[..., None]
        return jnp.where(moves, middle, ends[0]), jnp.where(moves, ends[1], middle)

    centre = jnp.broadcast_to(fixed.mean(1, where=inside, keepdims=True), fixed.shape)
    return jnp.where(inside | ~inside[:, :1], corners, lax.fori_loop(0, 8, halve, (centre, fixed))[0])


def mixture(
    objective: Callable[[PyTree, Array, bool], Array], inputs: PyTree, corners: Array, *, is_rough: bool
) -> tuple[Array, Array]:
    """The value at each peak, and the mixture of the pieces that meet there, which has the supremum's derivative.

    `objective(inputs, points, in_climb)` maps (rows, dim) points to a value for each row. In a climb, only its slope in
    the points is needed. `corners` has the shape (rows, corners, dim), and its first corner is the peak.

    If the objective `is_rough` in a climb, it has its kinks slightly elsewhere. The model peaks right on them, so each
    trial then steps aside, or it might be found on one piece and differentiated on another.
    """
    fixed_inputs, fixed_corners = lax.stop_gradient((inputs, corners))
    with jax.default_matmul_precision("highest"):
        found = _pieces(lambda points: objective(fixed_inputs, points, True), fixed_corners, 0.05 * is_rough)
        at_peak, weights, multipliers = lax.stop_gradient(found)
        points = corners[:, 0] + jnp.einsum("rpc,rcd->prd", weights, corners - corners[:, :1])
    values = lax.map(jax.checkpoint(lambda points: objective(inputs, points, False)), points)
    return at_peak, jnp.where(multipliers > 0, multipliers * values.T, 0).sum(1)


def _pieces(objective: Callable[[Array], Array], corners: Array, blur: float) -> tuple[Array, Array, Array]:
    """The peak's value; a point of each of the dim + 1 heaviest pieces, in the corners' offsets; its multiplier."""
    rows, count, dim = corners.shape
    rounds, offsets = 3 * (dim + 1), corners - corners[:, :1]

    def add_plane(index: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        peak_value, size, trial, trials, slacks, rises, _ = state
        value, pullback = jax.vjp(objective, corners[:, 0] + jnp.einsum("rc,rcd->rd", trial, offsets))
        rise = jnp.einsum("rd,rcd->rc", pullback(jnp.ones_like(value))[0], offsets)
        value = value[:, None].astype(corners.dtype)
        peak_value = jnp.where(index == 0, value, peak_value)
        drop = peak_value - value
        slack = -drop - (trial * rise).sum(1, keepdims=True)
        # Past the foot of a narrow peak, the slope explains little of the drop. The polytope is then too large.
        is_far = ~jnp.isfinite(slack) | ((drop > 1e-4 * jnp.abs(peak_value)) & (-slack > drop / 4))
        size = jnp.where(is_far, size / 4, size)
        # The places of later rounds hold copies of the newest plane.
        is_set = ((jnp.arange(rounds) >= index) & ~is_far)[..., None]
        trials, slacks, rises = jax.tree.map(
            lambda new, old: jnp.where(is_set, new[:, None], old), (trial, slack, rise), (trials, slacks, rises)
        )
        # A plane that passes below the peak comes from a convex part, and counts as if it passed as far above.
        multipliers, trial = jax.vmap(_solve_game)(jnp.abs(slacks) + size[..., None] * rises)
        trial += blur * (jax.nn.one_hot(1 + index % (count - 1), count, dtype=trial.dtype) - trial)
        return peak_value, size, size * trial, trials, slacks, rises, multipliers

    zeros = jnp.zeros((rows, rounds, count), corners.dtype)
    start = zeros[:, 0, :1], zeros[:, 0, :1] + 1, zeros[:, 0], zeros, zeros[..., :1], zeros, zeros[..., 0]
    peak_value, _, _, trials, _, _, multipliers = lax.fori_loop(0, rounds, add_plane, start)
    multipliers, index = lax.top_k(multipliers, dim + 1)
    trials = jnp.take_along_axis(trials, index[..., None], 1)
    return peak_value[:, 0], trials, multipliers / multipliers.sum(1, keepdims=True)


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
