"""Checks on arguments that several modules share."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def is_concrete(*trees: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def integer(value: Any, name: str, *, minimum: int) -> int:
    if not is_concrete(value):
        raise TypeError(f"{name} sets a shape, so it must be a Python integer, not a traced value")
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return operator.index(value)


def positive(value: Any, name: str) -> Any:
    """Return a positive scalar: a Python float, which is static, or an array, which is traced."""
    if np.ndim(value) != 0:
        raise ValueError(f"{name} must be a scalar, got shape {np.shape(value)}")
    if is_concrete(value) and not 0 < float(value) < np.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return floating(value) if isinstance(value, jax.Array | np.ndarray) else float(value)


def probability(value: float, name: str) -> float:
    if not 0 < value < 1:
        raise ValueError(f"{name} must lie strictly between 0 and 1, got {value}")
    return float(value)


def floating(values: Any) -> Array:
    """Return an array of at least single precision: integers would overflow and half precision would stall a sum."""
    array = jnp.asarray(values)
    if jnp.iscomplexobj(array):
        raise TypeError("expected real numbers, got complex ones")
    return array.astype(jnp.promote_types(array.dtype, "float32") if array.dtype.kind in "fV" else float)


def matrix(values: Any, name: str, shape: str) -> Array:
    array = floating(values)
    if array.ndim != 2 or not array.size:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    if is_concrete(array) and not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, but row {np.argwhere(~np.isfinite(array))[0, 0]} holds NaN or inf")
    return array


def masses(values: Any, count: int, name: str) -> Array:
    """Return non-negative masses, scaled to sum to one."""
    array = floating(values)
    if array.shape != (count,):
        raise ValueError(f"{name} must have shape ({count},), one for each point, got {array.shape}")
    if is_concrete(array) and not (np.isfinite(array).all() and np.min(array) >= 0 and np.max(array) > 0):
        raise ValueError(f"{name} must be finite, non-negative and not all zero")
    return array / array.sum()


def weights(values: Any, name: str) -> None:
    """Check that a concrete square matrix is symmetric with entries in [0, 1]."""
    if not is_concrete(values):
        return
    array, slack = np.asarray(values), 1e-5
    if not (array.min() >= -slack and array.max() <= 1 + slack):
        raise ValueError(f"{name} must lie in [0, 1], got values from {array.min():.4g} to {array.max():.4g}")
    if (gap := np.abs(array - array.T).max()) > slack:
        raise ValueError(f"{name} must be symmetric, but W(x, y) and W(y, x) differ by up to {gap:.3g}")


def on_rows(function: Callable[[Array], Any], rows: Array, name: str) -> Array:
    """Apply a function from one vector to one vector to every row."""
    try:
        out = floating(jax.vmap(lambda row: jnp.asarray(function(row)))(rows))
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise ValueError(f"{name} is traced by JAX: use jax.numpy for NumPy, and jnp.where for `if`") from error
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(f"{name} cannot take a vector of width {rows.shape[1]}: {error}") from error
    if out.ndim != 2:
        raise ValueError(f"{name} must return one vector of shape (width,), got shape {out.shape[1:]}")
    return out
