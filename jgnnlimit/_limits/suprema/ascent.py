"""Climb many functions on the unit cube at once.

A maximum over neighbours has kinks, so the layer above it peaks on ridges, where plain gradient steps stall. This is a
proximal bundle method on the logarithm: each step blends the newest slope with the earlier ones, and the blend of the
slopes on the two sides of a ridge points along it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

_LONGEST_STEP = 0.5


class Climb(NamedTuple):
    """One row for each function."""

    units: Array  # The best point so far.
    value: Array
    extra: Array  # The objective's auxiliary output there.
    slope: Array  # The logarithm is modelled as lying under a plane of this slope,
    slack: Array  # which passes this far above the best point.
    size: Array  # The step is the slope times this.


def _step(units: Array, slope: Array, size: Array) -> Array:
    return jnp.clip(units + jnp.clip(size * slope, -_LONGEST_STEP, _LONGEST_STEP), 0, 1) - units


def _dot(a: Array, b: Array) -> Array:
    return (a * b).sum(1, keepdims=True)


def _blend(units: Array, size: Array, old: tuple[Array, Array], new: tuple[Array, Array]) -> tuple[Array, Array]:
    """The convex combination of two planes (slope, slack) whose step gains the same under both.

    This is the aggregation step of the bundle method. Its share is found by two steps of regula falsi.
    """

    def imbalance(share: Array | float) -> Array:
        """How much more the step gains under the new plane than under the old one, if the new one has this share."""
        return _dot(new[0] - old[0], _step(units, old[0] + share * (new[0] - old[0]), size)) + new[1] - old[1]

    def root(low: Array | float, at_low: Array, high: Array | float, at_high: Array) -> Array:
        return low + (high - low) * jnp.clip(jnp.nan_to_num(at_low / (at_low - at_high)), 0, 1)

    at_zero, at_one = imbalance(0.0), imbalance(1.0)
    guess = root(0.0, at_zero, 1.0, at_one)
    at_guess = imbalance(guess)
    share = jnp.where(at_guess > 0, root(0.0, at_zero, guess, at_guess), root(guess, at_guess, 1.0, at_one))
    share = jnp.where(at_one <= 0, 1, jnp.where(at_zero >= 0, 0, share))
    return old[0] + share * (new[0] - old[0]), old[1] + share * (new[1] - old[1])


def ascend(
    objective: Callable[[Array], tuple[Array, Array]], start: Array, extra: Array, size: Array, steps: ArrayLike
) -> Climb:
    """Maximise `objective(units) -> (values, extra)` row by row, in `steps` evaluations, from the step size `size`."""

    def advance(index: Array, old: Climb) -> Climb:
        move = _step(old.units, old.slope, old.size)
        value, pullback, extra = jax.vjp(objective, old.units + move, has_aux=True)
        gradient, value = pullback(jnp.ones_like(value))[0], value[:, None].astype(move.dtype)
        slope = jnp.nan_to_num(gradient / jnp.abs(value), posinf=0, neginf=0)
        better = (value > old.value) | (index == 0)
        # Off a cliff, or across a change of sign, the two logarithms cannot be compared.
        comparable = jnp.isfinite(value) & jnp.isfinite(old.value) & (jnp.sign(value) * jnp.sign(old.value) > 0)
        gain = jnp.where(comparable, jnp.sign(value) * jnp.log(value / old.value), 0)
        predicted_gain = _dot(old.slope, move) + old.slack
        achieved = jnp.nan_to_num(gain / predicted_gain, nan=0.5)
        # On a parabola, the best step is 0.5 / (1 - achieved) times as long as the one just taken.
        factor = jnp.where(comparable, jnp.clip(0.5 / jnp.maximum(1 - achieved, 0), 0.4, 4), jnp.where(better, 1, 0.3))
        units = jnp.where(better, old.units + move, old.units)
        earlier = old.slope, jnp.where(better, jnp.abs(predicted_gain - gain), old.slack)
        newest = slope, jnp.where(better, 0, jnp.abs(gain - _dot(slope, move)))
        blended = _blend(units, old.size * factor, earlier, newest)
        slope, slack = (
            jnp.where(comparable, both, jnp.where(better, new, former))
            for both, new, former in zip(blended, newest, earlier, strict=True)
        )
        value, extra = jnp.where(better, value, old.value), jnp.where(better, extra.astype(old.extra.dtype), old.extra)
        return Climb(units, value, extra, slope, slack, jnp.minimum(old.size * factor, 1e6))

    # The first step only evaluates the start, so that the objective is traced once.
    zeros = jnp.zeros_like(start[:, :1])
    return lax.fori_loop(0, steps, advance, Climb(start, zeros - jnp.inf, extra, 0 * start, zeros, zeros + size))
