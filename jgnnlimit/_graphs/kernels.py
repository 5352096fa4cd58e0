"""Connectivity kernels W."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jgnnlimit import _checks
from jgnnlimit._pytree import Node, as_pytree


class RadialKernel(Node):
    """A function of |x - y|₂ / scale. A Python float `scale` is static; an array is traced, and can be trained."""

    positive = True
    scale: Any

    def __call__(self, x: Array, y: Array) -> Array:
        # Subtracting first keeps the digits that |x|² + |y|² - 2 x·y loses far from the origin.
        return self.profile(jnp.sum((x - y) ** 2, -1) * (1 / self.scale**2))

    @staticmethod
    def profile(squared: Array) -> Array:
        raise NotImplementedError


class GaussianKernel(RadialKernel):
    """W(x, y) = exp(-|x - y|₂² / scale²). A Python float `scale` is static; an array is traced, and can be trained."""

    def __init__(self, scale: ArrayLike = 1.0) -> None:
        self.scale = _checks.positive(scale, "scale")

    @staticmethod
    def profile(squared: Array) -> Array:
        return jnp.exp(-squared)

    @property
    def gaussian_scale(self) -> Any:
        """Tells the fast paths that the kernel factors over axes."""
        return self.scale

    def fused_profile(self) -> tuple[Any, Callable[[Array], Array]]:
        """A factor for the points, and the profile that goes with it in the GPU kernel."""
        return float(np.log2(np.e)) ** 0.5 / self.scale, lambda squared: jnp.exp2(-squared)


class LaplaceKernel(RadialKernel):
    """W(x, y) = exp(-|x - y|₂ / scale). Its derivative at x = y is taken to be 0."""

    def __init__(self, scale: ArrayLike = 1.0) -> None:
        self.scale = _checks.positive(scale, "scale")

    @staticmethod
    def profile(squared: Array) -> Array:
        return jnp.where(squared == 0, 1, jnp.exp(-jnp.sqrt(jnp.where(squared == 0, 1, squared))))

    def fused_profile(self) -> tuple[Any, Callable[[Array], Array]]:
        """A factor for the points, and the profile that goes with it in the GPU kernel."""
        return float(np.log2(np.e)) / self.scale, lambda squared: jnp.exp2(-squared * jax.lax.rsqrt(squared + 1e-30))


class RadiusKernel(RadialKernel):
    """W(x, y) = 1 if |x - y|₂ ≤ radius, else 0: the random geometric graph."""

    positive = False

    def __init__(self, radius: ArrayLike) -> None:
        self.scale = _checks.positive(radius, "radius")

    @staticmethod
    def profile(squared: Array) -> Array:
        return jnp.where(jnp.isnan(squared), squared, squared <= 1)


class BlockKernel(Node):
    """W(a, b) = table[a, b], for latent points that hold a block's number."""

    def __init__(self, table: Array) -> None:
        self.table = table

    def __call__(self, x: Array, y: Array) -> Array:
        return self.table[x[0].astype(int), y[0].astype(int)]


def as_kernel(kernel: Any, points: Callable[[], Array]) -> Any:
    """Wrap a user's kernel, and check it on a few points."""
    kernel = as_pytree(kernel, "kernel")
    if not isinstance(kernel, RadialKernel | BlockKernel):
        try:
            values = _gram(kernel, points())
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise ValueError("kernel is traced by JAX: use jax.numpy for NumPy, and jnp.where for `if`") from error
        if values.ndim != 2:
            raise ValueError(f"kernel must return a scalar for two points, got shape {values.shape[2:]}")
        _checks.weights(values, "the kernel's values")
    return kernel


@jax.jit
def _gram(kernel: Any, points: Array) -> Array:
    return _checks.floating(jax.vmap(jax.vmap(lambda x, y: kernel(x, y), (None, 0)), (0, None))(points, points))
