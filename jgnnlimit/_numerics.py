"""Arithmetic that keeps NaN, keeps derivatives finite, or serves NumPy and JAX alike."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

from jgnnlimit._checks import is_concrete
from jgnnlimit._pytree import PyTree


def namespace(*trees: PyTree) -> Any:
    """NumPy, which compiles nothing, unless there is a tracer among the leaves."""
    return np if is_concrete(trees) else jnp


def on_host(tree: PyTree) -> PyTree:
    """The same arrays as NumPy's, unless one is a tracer."""
    return jax.device_get(tree) if is_concrete(tree) else tree


def constant(tree: PyTree) -> PyTree:
    """As `on_host`, and without a derivative."""
    return jax.device_get(tree) if is_concrete(tree) else jax.lax.stop_gradient(jax.tree.map(jnp.asarray, tree))


def largest(values: Any, count: int) -> tuple[Any, Any]:
    """The largest values along the last axis, from the top down, and their indices."""
    count = min(count, values.shape[-1])
    if not isinstance(values, np.ndarray):
        return jax.lax.top_k(jax.lax.optimization_barrier(values), count)  # Or XLA would sort as it compiles.
    index = np.argpartition(-values, count - 1)[..., :count]
    index = np.take_along_axis(index, np.argsort(-np.take_along_axis(values, index, -1)), -1)
    return np.take_along_axis(values, index, -1), index


def look_up(table: ArrayLike, *index: Array) -> Array:
    """`table[index]`, and NaN for an index outside the table, which JAX would move to the nearest entry."""
    return jnp.asarray(table).at[index].get(mode="fill", wrap_negative_indices=False)


def divide(numerator: Array, denominator: Array) -> Array:
    """The quotient, or 0 with a finite gradient where the denominator is 0."""
    empty = denominator == 0
    dtype = jnp.result_type(numerator, denominator, 1.0)
    return jnp.where(empty, 0, _quotient(jnp.asarray(numerator, dtype), jnp.where(empty, 1, denominator).astype(dtype)))


# JAX's own rule squares the denominator, which underflows for the total weight of a node far from all others.
_quotient = jax.custom_jvp(lambda numerator, denominator: numerator / denominator)
_quotient.defjvps(
    lambda tangent, quotient, _, denominator: jnp.broadcast_to(tangent / denominator, quotient.shape),
    lambda tangent, quotient, _, denominator: -quotient * (tangent / denominator),
)


def nan_max(values: Array, axis: int | None = None) -> Array:
    """`max` that keeps a NaN, which some XLA reductions drop. Its gradient goes to the first winner."""
    values = values.ravel() if axis is None else jnp.moveaxis(values, axis, 0)
    return jnp.take_along_axis(values, jnp.argmax(values, 0, keepdims=True), 0)[0]


def as_ranks(values: Array) -> Array:
    """Positive integers in the order of these floats, with NaN on top. XLA's maximum of floats may drop a NaN."""
    values = jnp.where(jnp.isnan(values), jnp.nan, jnp.where(values == 0, 0, values))  # One NaN, and one 0.
    bits = jax.lax.stop_gradient(values).view(f"uint{8 * values.dtype.itemsize}")
    return jnp.where(bits >= _sign_bit(bits), ~bits, bits | _sign_bit(bits))


def from_ranks(ranks: Array, empty: float = 0) -> Array:
    """The floats of these ranks, and `empty` for the rank 0, which no float has."""
    bits = jnp.where(ranks >= _sign_bit(ranks), ranks ^ _sign_bit(ranks), ~ranks)
    return jnp.where(ranks == 0, empty, bits.view(f"float{8 * ranks.dtype.itemsize}"))


def _sign_bit(bits: Array) -> Any:
    return bits.dtype.type(1 << (8 * bits.dtype.itemsize - 1))


@jax.jit
def largest_difference(first: Array, second: Array) -> Array:
    return nan_max(jnp.abs(first - second))


def with_derivative_of(value: PyTree, expression: PyTree) -> PyTree:
    """Return `value` with the derivatives of an equal `expression`, which is computed only for them."""
    return jax.tree.map(functools.partial(_stand_in.bind, keeps_value=True), value, expression)


def unless_differentiated(value: PyTree, expression: PyTree) -> PyTree:
    """Return `value`, or under differentiation the equal `expression`. Only one of the two is ever computed."""
    return jax.tree.map(functools.partial(_stand_in.bind, keeps_value=False), value, expression)


def _stand_in_jvp(primals: Any, tangents: Any, *, keeps_value: bool) -> tuple[Array, Any]:
    return _stand_in.bind(*primals, keeps_value=True) if keeps_value else primals[1], tangents[1]


def _stand_in_batched(operands: Any, axes: Any, *, keeps_value: bool) -> tuple[Array, int]:
    stacked = jax.vmap(lambda *pair: pair, tuple(axes))(*operands)
    return _stand_in.bind(*stacked, keeps_value=keeps_value), 0


# A `custom_jvp` would not do. Differentiating a `scan` erases the custom rules in its body, even of values that have no
# tangent yet, so a second derivative would be that of `value`, which is 0. A primitive keeps its rule.
_stand_in = Primitive("stand_in")
_stand_in.def_impl(lambda value, expression, keeps_value: value)
_stand_in.def_abstract_eval(lambda value, expression, keeps_value: value)
mlir.register_lowering(_stand_in, lambda context, value, expression, keeps_value: [value])
ad.primitive_jvps[_stand_in] = _stand_in_jvp
batching.primitive_batchers[_stand_in] = _stand_in_batched


def with_late_derivative(value: Array, function: Callable[..., Array], *arguments: PyTree) -> Array:
    """Return `value` with the derivatives of `function(value, *arguments)`, which is traced only if it has any."""
    leaves, structure = jax.tree.flatten(arguments)

    def of_leaves(value: Array, *leaves: Any) -> Array:
        return function(value, *jax.tree.unflatten(structure, leaves))

    return value if is_concrete(value) else _late.bind(value, *leaves, function=of_leaves)


def jvp_in_moving(function: Callable[[PyTree], PyTree], inputs: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
    """`jax.jvp` in the leaves that have a tangent. A tangent of zeros would turn an infinite slope into NaN."""
    leaves, structure = jax.tree.flatten(inputs)
    tangents = jax.tree.leaves(tangents, is_leaf=lambda node: isinstance(node, ad.Zero))
    moving = {k: tangent for k, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero | ad.Zero)}

    def of_moving(values: dict[int, Array]) -> PyTree:
        return function(jax.tree.unflatten(structure, [values.get(k, leaf) for k, leaf in enumerate(leaves)]))

    return jax.jvp(of_moving, ({k: leaves[k] for k in moving},), (moving,))  # type: ignore[no-any-return]


def _late_jvp(primals: Any, tangents: Any, *, function: Callable[..., Array]) -> tuple[Array, Any]:
    tangent = tangents[0]
    if not isinstance(tangent, ad.Zero):
        _, tangent = jvp_in_moving(lambda inputs: function(*inputs), list(primals), list(tangents))
    return _late.bind(*primals, function=function), tangent


def _late_batched(operands: Any, axes: Any, *, function: Callable[..., Array]) -> tuple[Array, int]:
    values = jax.vmap(lambda value, *_: value, tuple(axes))(*operands)
    return _late.bind(values, *operands[1:], function=jax.vmap(function, (0, *axes[1:]))), 0


_late = Primitive("late_derivative")
_late.def_impl(lambda value, *leaves, function: value)
_late.def_abstract_eval(lambda value, *leaves, function: value)
mlir.register_lowering(_late, lambda context, value, *leaves, function: [value])
ad.primitive_jvps[_late] = _late_jvp
batching.primitive_batchers[_late] = _late_batched
