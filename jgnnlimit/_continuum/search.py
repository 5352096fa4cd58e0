"""Suprema for any kernel and any continuous distribution, by search on the distribution's unit cube.

Candidates cover the cube and its boundary, and ascents add the maximisers at kinks. In higher dimension no set of
candidates is dense enough, so each winner is then polished by a Newton step. Every value is attained at some point.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jgnnlimit._continuum.rules import sobol
from jgnnlimit._graphs.distributions import Continuous

_SPACING = 1 / 32
_ASCENT_STEPS = 24


class Candidates(NamedTuple):
    points: Array
    masses: Array  # Zero outside the support.
    features: Array
    units: Array | None = None  # The points on the cube.
    stencil: Array | None = None  # The features at `stencil(units)`, for polishing.


def cover(dim: int, size: int, seed: int, shift: ArrayLike = 0) -> Array:
    """Points of the closed cube: its centre and corners, and Sobol points stretched so that many land on faces.

    Each `shift` moves the Sobol points to other places. Unlike a new seed, it costs no compilation.
    """
    stretch, direction = min(0.25, size ** (-1 / dim)), np.random.default_rng(seed).random(dim)
    points = (jnp.asarray(sobol(dim, size, seed)) + shift * jnp.asarray(direction)) % 1
    points = jnp.clip(points * (1 + 2 * stretch) - stretch, 0, 1)
    every_corner = 2**dim <= size // 2
    corners = jnp.array(list(itertools.product((0, 1), repeat=dim))) if every_corner else points[size // 2 :].round()
    return lax.optimization_barrier(jnp.vstack([jnp.full(dim, 0.5, float), points[: size - len(corners) - 1], corners]))


def in_support(distribution: Continuous, units: Array) -> Array:
    # A step inwards keeps the boundary points at which a density falls to zero.
    return distribution.density(lax.stop_gradient(units) * (1 - 2e-6) + 1e-6) > 0


def ascend(objective: Callable[[Array], Array], start: Array) -> Array:
    """Maximise many functions on the cube at once, and return the best points met.

    Each coordinate has its own step, halved when its slope changes sign (Rprop), so kinks are found too.
    """

    def step(state: tuple[Array, ...], _: None) -> tuple[tuple[Array, ...], None]:
        units, sizes, previous, best, top = state
        values, pullback = jax.vjp(objective, units)
        signs = jnp.sign(jnp.nan_to_num(pullback(jnp.ones_like(values))[0]))
        best, top = jnp.where((values > top)[:, None], units, best), jnp.fmax(values, top)
        # Off a cliff there is no slope to follow: go back, with a shorter step.
        lost = ((values < top) & ~signs.any(1))[:, None]
        sizes = jnp.where(lost | (signs * previous < 0), sizes / 2, jnp.minimum(1.2 * sizes, 0.25))
        signs = jnp.where(lost, previous, signs)
        return (jnp.clip(jnp.where(lost, best, units) + sizes * signs, 0, 1), sizes, signs, best, top), None

    lowest = jnp.full(len(start), -jnp.inf, jax.eval_shape(objective, start).dtype)
    state: tuple[Array, ...] = start, jnp.full_like(start, 1 / 32), jnp.zeros_like(start), start, lowest
    return lax.scan(step, state, length=_ASCENT_STEPS)[0][3]


def _offsets(units: Array) -> Array:
    """Two steps along each axis that stay in the cube, with shape (..., 2, dim)."""
    first = jnp.where(units < _SPACING, 2, -1)
    second = jnp.where(units > 1 - _SPACING, -2, 1)
    return (jnp.stack([first, second], -2) * _SPACING).astype(units.dtype)


def stencil(units: Array) -> Array:
    """The neighbours of points along each axis, with shape (..., 2, dim, dim)."""
    return units[..., None, None, :] + _offsets(units)[..., None] * jnp.eye(units.shape[-1], dtype=units.dtype)


def newton_step(units: Array, centre: Array, around: Array) -> Array:
    """Move to the top of a parabola along each axis, given the values at `units` and at their stencil."""
    centre, offsets = centre[..., None, None], _offsets(units)
    ratio = around / centre
    # A Gaussian is a parabola in logarithms.
    rise = jnp.where((ratio > 0).all(-2, keepdims=True), jnp.sign(centre) * jnp.log(ratio), around - centre)
    first, second = jnp.moveaxis(rise / offsets, -2, 0)
    curvature = (second - first) / (offsets[..., 1, :] - offsets[..., 0, :])
    slope = first - curvature * offsets[..., 0, :]
    move = jnp.where(curvature < 0, jnp.clip(-slope / (2 * curvature), -0.5, 0.5), jnp.sign(slope) / 4)
    # Rounding makes the point locally constant in the weights, so the gradient of the value is exact.
    return jnp.clip(units + jnp.round(jnp.nan_to_num(move) * 2048) / 2048, 0, 1)
