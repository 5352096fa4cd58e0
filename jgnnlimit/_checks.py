"""Checks on arguments that several modules share."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array


def is_concrete(*trees: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def integer(value: Any, name: str, *, minimum: int, maximum: int | None = None) -> int:
    if not is_concrete(value):
        raise TypeError(f"{name} sets a shape, so it must be a Python integer, not a traced value")
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    if maximum is not None and value > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, got {value:,}")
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


def share(value: float, name: str) -> float:
    if not 0 < value <= 1:
        raise ValueError(f"{name} is a share, and must lie in (0, 1], got {value}")
    return float(value)


def one_key(key: Array) -> Array:
    """A typed key, also from the two integers of `jax.random.PRNGKey`."""
    if not isinstance(key, jax.Array | np.ndarray) or (data := jax.random.key_data(key)).ndim != 1:
        raise TypeError(f"key must be one key, such as jax.random.key(0), got {key!r}")
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(key))


def plain(values: Any) -> Any:
    """A scipy.sparse matrix, a pandas table or a torch tensor as a NumPy array. A masked entry becomes NaN."""
    if scipy.sparse.issparse(values):
        return values.toarray()  # type: ignore[attr-defined]
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        return np.ma.filled(values.astype(object), np.nan)
    if hasattr(values, "detach"):
        tensor = values.detach().cpu().to_dense()
        is_short_float = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy has no bfloat16.
        return (tensor.float() if is_short_float else tensor).numpy()
    return values.to_numpy() if hasattr(values, "to_numpy") else values


def floating(values: Any) -> Array:
    """Return an array of at least single precision: integers would overflow and half precision would stall a sum."""
    values = plain(values)
    if isinstance(values, np.ndarray) and values.dtype.kind in "iuO":
        values = values.astype(float)  # Without x64, JAX would first wrap large integers around to 32 bits.
    array = jnp.asarray(values)
    if jnp.iscomplexobj(array):
        raise TypeError("expected real numbers, got complex ones")
    is_float = array.dtype.kind in "fV"  # NumPy gives bfloat16 the kind "V".
    return array.astype(jnp.promote_types(array.dtype, "float32") if is_float else float)


def matrix(values: Any, name: str, shape: str) -> Array:
    array = floating(values)
    if array.ndim != 2 or not array.size:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    if is_concrete(array) and not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, but row {np.argwhere(~np.isfinite(array))[0, 0]} holds NaN or inf")
    resolvable(values, name)
    return array


def resolvable(values: Any, name: str, scale: float = np.inf) -> None:
    """Refuse rows of numbers that float32 would blur, next to their spread or to the `scale` on which they matter."""
    if isinstance(values, jax.Array) or not is_concrete(values) or jax.config.values["jax_enable_x64"]:
        return
    exact = np.asarray(plain(values), float)
    rounded = exact.astype("float32")
    lost, spread = np.abs(exact - rounded).max(0), np.ptp(exact, 0)
    varies = spread > 1e-12 * np.abs(exact).max(0)  # A smaller spread is the rounding of a constant in float64.
    blurred = varies & (lost > 1e-3 * np.minimum(spread, scale))
    for column in np.flatnonzero(lost >= 1):  # Whole numbers may be IDs, of which no two may become equal.
        if (exact[:, column] % 1 == 0).all():
            blurred[column] |= len(np.unique(rounded[:, column])) < len(np.unique(exact[:, column]))
    if blurred.any():
        raise ValueError(
            f"float32 rounds {name} by up to {lost[blurred].max():.3g}, which blurs their differences; subtract their "
            "mean, or set JAX_ENABLE_X64=1 for float64. If those differences do not matter, cast them to float32"
        )


def masses(values: Any, count: int, name: str) -> Array:
    """Return non-negative masses, scaled to sum to one."""
    array = floating(values)
    if array.shape != (count,):
        raise ValueError(f"{name} must have shape ({count},), one for each point, got {array.shape}")
    if is_concrete(array) and not (np.isfinite(array).all() and np.min(array) >= 0 and np.max(array) > 0):
        raise ValueError(f"{name} must be finite, non-negative and not all zero")
    scaled = array / array.sum()
    if is_concrete(values) and not isinstance(values, jax.Array):  # A mass that underflows still counts in a maximum.
        return jnp.where(np.asarray(plain(values)) > 0, jnp.maximum(scaled, jnp.finfo(scaled.dtype).tiny ** 0.5), 0)
    return scaled


def _is_in_range(values: Any) -> Any:
    return (values.min() >= -1e-5 * abs(values.max())) & (values.max() <= 1 + 1e-5)


def are_weights(values: Any) -> Any:
    """Whether a square matrix is symmetric with entries in [0, 1], up to rounding."""
    gap = abs(values - values.T)
    return _is_in_range(values) & ((gap <= 1e-5) & (gap <= 1e-3 * values + 1e-6 * values.max())).all()


def weights(values: Any, name: str) -> None:
    if not is_concrete(values) or are_weights(array := np.asarray(values)):
        return
    if not _is_in_range(array):
        raise ValueError(f"{name} must lie in [0, 1], got values from {array.min():.4g} to {array.max():.4g}")
    raise ValueError(
        f"{name} must be symmetric, but W(x, y) and W(y, x) differ by up to {abs(array - array.T).max():.3g}"
    )


def on_rows(function: Callable[..., Any], rows: Array, name: str, *more: Array) -> Array:
    """Map a function from vector to vector over the rows. `more` is the noise, for a signal that takes it too."""
    try:
        # On a GPU the default precision rounds products to ten bits, more than the errors being measured.
        with jax.default_matmul_precision("highest"):
            out = floating(jax.vmap(lambda *row: jnp.asarray(function(*row)))(rows, *more))
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise ValueError(
            f"{name} is traced by JAX: use jax.numpy for NumPy, also for tables, and jnp.where for `if`"
        ) from error
    except (TypeError, ValueError, IndexError) as error:
        noise = f" and noise of width {more[0].shape[1]}" if more else ""
        raise ValueError(f"{name} cannot take a vector of width {rows.shape[1]}{noise}: {error}") from error
    if out.ndim != 2:
        raise ValueError(f"{name} must return one vector of shape (width,), got shape {out.shape[1:]}")
    return out
