"""Connectivity kernels W."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jgnnlimit import _checks
from jgnnlimit._core.traced import Code, Traced, trace
from jgnnlimit._numerics import look_up
from jgnnlimit._pytree import PyTreeObject, as_pytree
from jgnnlimit._reductions.offers import BuiltIn, Fused, Gaussian, Kernel, Local, Positive, Radius, offers

_CHECKED_POINTS = 64
_FEW_BLOCKS = 16


class RadialKernel(PyTreeObject):
    """A function of |x - y|₂ / scale. A Python float `scale` is static; an array is traced, and can be trained."""

    scale: float | Array

    def __call__(self, x: Array, y: Array) -> Array:
        # Subtracting first keeps the digits that |x|² + |y|² - 2 x·y loses far from the origin.
        return self.profile(jnp.sum((x - y) ** 2, -1) * (1 / self.scale**2))

    @staticmethod
    def profile(squared: Array) -> Array:
        """W as a function of |x - y|² / scale²."""
        raise NotImplementedError


class GaussianKernel(RadialKernel, Gaussian, Positive, BuiltIn, Local, Fused):
    r"""The paper's kernel, $W(x, y) = \exp(-\|x - y\|_2^2 / \text{scale}^2)$.

    Args:
        scale: A Python float is static, and allows the fastest paths. An array is traced, and can be trained.

    Examples:
        >>> round(float(jg.GaussianKernel(scale=2.0)(jnp.zeros(1), jnp.array([2.0]))), 4)
        0.3679
    """

    def __init__(self, scale: ArrayLike = 1.0) -> None:
        self.scale = _checks.positive(scale, "scale")

    @staticmethod
    def profile(squared: Array) -> Array:
        return jnp.exp(-squared)

    def reach(self, targets: Array) -> float | Array:
        return self.scale * float(-np.log(jnp.finfo(targets.dtype).tiny)) ** 0.5

    def fused_profile(self) -> tuple[float | Array, Callable[[Array], Array]]:
        return float(np.log2(np.e)) ** 0.5 / self.scale, lambda squared: jnp.exp2(-squared)


class LaplaceKernel(RadialKernel, Positive, BuiltIn, Fused):
    """W(x, y) = exp(-|x - y|₂ / scale). Its derivative at x = y is taken to be 0."""

    def __init__(self, scale: ArrayLike = 1.0) -> None:
        self.scale = _checks.positive(scale, "scale")

    @staticmethod
    def profile(squared: Array) -> Array:
        return jnp.where(squared == 0, 1, jnp.exp(-jnp.sqrt(jnp.where(squared == 0, 1, squared))))

    def fused_profile(self) -> tuple[float | Array, Callable[[Array], Array]]:
        return float(np.log2(np.e)) / self.scale, lambda squared: jnp.exp2(-squared * jax.lax.rsqrt(squared + 1e-30))


class RadiusKernel(RadialKernel, Radius, BuiltIn, Local):
    """W(x, y) = 1 if |x - y|₂ ≤ radius, else 0: the random geometric graph."""

    def __init__(self, radius: ArrayLike) -> None:
        self.scale = _checks.positive(radius, "radius")

    @property
    def radius(self) -> float | Array:
        return self.scale

    @staticmethod
    def profile(squared: Array) -> Array:
        return jnp.where(jnp.isnan(squared), squared, squared <= RadiusKernel.edge(squared.dtype))

    @staticmethod
    def edge(dtype: DTypeLike) -> float:
        """Where the profile ends. A pair at exactly the radius, as on a lattice, is joined however it is rounded."""
        return 1 + 16 * float(jnp.finfo(dtype).eps)

    def reach(self, targets: Array) -> float | Array:
        return self.scale


class BlockKernel(PyTreeObject, BuiltIn):
    """W(a, b) = table[a, b], for latent points that hold a block's number."""

    def __init__(self, table: Array) -> None:
        self.table = table

    def __call__(self, x: Array, y: Array) -> Array:
        a, b = x[0].astype(int), y[0].astype(int)
        if len(self.table) > _FEW_BLOCKS:
            return look_up(self.table, a, b)
        # Two look-ups for each node, and a short product for each pair, are far faster than a look-up for each pair.
        return jnp.sum(look_up(self.table, a) * look_up(jnp.eye(len(self.table), dtype=self.table.dtype), b))


class _PositiveTraced(Traced, Positive):
    """A traced kernel that is known never to be 0."""


def traced_kernel(kernel: Kernel, dim: int, dtype: DTypeLike) -> Kernel:
    """A kernel as compiled code takes it. The package's own formulas read nothing that could change."""
    if offers(kernel, BuiltIn) or isinstance(kernel, Traced):
        return kernel
    point = jax.ShapeDtypeStruct((dim,), dtype)
    traced = trace(kernel, point, point)
    return _PositiveTraced(traced.code, traced.constants, traced.parameters) if offers(kernel, Positive) else traced


def kernel_code(kernel: Kernel, dim: int) -> Code:
    """The formula of a traced kernel, or of one of the package's."""
    if isinstance(kernel, Traced):
        return kernel.code
    leaves, structure = jax.tree.flatten(kernel)
    shapes = tuple(jax.ShapeDtypeStruct(jnp.shape(leaf), jnp.result_type(leaf)) for leaf in leaves)
    return _built_in_code(structure, shapes, jax.ShapeDtypeStruct((dim,), jnp.result_type(float)))


@functools.lru_cache(64)
def _built_in_code(structure: Any, shapes: tuple[jax.ShapeDtypeStruct, ...], point: jax.ShapeDtypeStruct) -> Code:
    return trace(jax.tree.unflatten(structure, shapes), point, point).code


def as_kernel(kernel: Kernel, points: Callable[[], ArrayLike]) -> Kernel:
    """Wrap a user's kernel, and check it on all pairs of a few of `points()`. A built-in kernel needs no check."""
    kernel = as_pytree(kernel, "kernel")
    if offers(kernel, BuiltIn):
        return kernel
    all_points = _checks.floating(points())
    checked = all_points[:: -(-len(all_points) // _CHECKED_POINTS)]
    try:
        values = gram(traced_kernel(kernel, checked.shape[1], checked.dtype), checked, checked)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise ValueError(
            "kernel is traced by JAX: use jax.numpy for NumPy, also for tables, and jnp.where for `if`"
        ) from error
    if values.ndim != 2:
        raise ValueError(f"kernel must return a scalar for two points, got shape {values.shape[2:]}")
    _checks.weights(values, "the kernel's values")
    return kernel


@jax.jit
def gram(kernel: Kernel, targets: Array, sources: Array) -> Array:
    """W between each target and each source."""
    return _checks.floating(jax.vmap(jax.vmap(lambda x, y: kernel(x, y), (None, 0)), (0, None))(targets, sources))
