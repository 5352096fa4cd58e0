"""Warn of a second derivative of a supremum, which leaves out how the maximiser moves.

By the envelope theorem, the first derivative of a supremum is that of the message at a fixed maximiser. All methods
differentiate it so. The second derivative has one more term, unless the maximiser stays put, as it does on an atom.
"""

import warnings

import jax
import jax.numpy as jnp
from jax import Array

from jgnnlimit._models.distribution_base import Atomic
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._reductions.offers import offers


def warning_of_second_derivative(supremum: Array, model: RandomGraphModel) -> Array:
    """The same values, which warn if they are differentiated twice."""
    on_atoms = offers(model.distribution, Atomic) and (model.noise is None or offers(model.noise, Atomic))
    return supremum if on_atoms else _identity(supremum)


@jax.custom_jvp
def _identity(values: Array) -> Array:
    return values


@jax.custom_jvp
def _slope(values: Array) -> Array:
    """The derivative of `_identity`. Only a second derivative asks for this function's own."""
    return jnp.ones_like(values)


_identity.defjvps(lambda tangent, _, values: tangent * _slope(values))


@_slope.defjvp
def _warn(values: tuple[Array], _: tuple[Array]) -> tuple[Array, Array]:
    warnings.warn(
        "a second derivative of the limit of a maximum holds its maximiser fixed, and is wrong if that moves; take "
        "finite differences of the gradient instead",
        stacklevel=2,
    )
    return _slope(*values), jnp.zeros_like(values[0])
