"""The operations of ATen, PyTorch's primitives, in JAX: under ATen's names and with its arguments.

A pointwise operation that jax.numpy has under the same name needs no entry.

At a kink, each has the derivative that PyTorch gives it. Kinks are written without comparisons, which the limit would
take for possible jumps unless they are under ZERO_GUARD. A factor of 1.0 turns integers and truth values into floats.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jgnnlimit._core.traced import ZERO_GUARD
from jgnnlimit._numerics import look_up

Dims = int | Sequence[int] | None
Operation = Callable[..., Any]


class Slice(NamedTuple):
    """A slice that can be hashed, as Python's own cannot be before 3.12."""

    start: int | None
    stop: int | None
    step: int | None


def _reduction(function: Operation) -> Operation:
    return lambda input, dim=None, keepdim=False: function(input, axis=None if dim == () else dim, keepdims=keepdim)


def _var(input: Array, dim: Dims = None, correction: int | None = None, keepdim: bool = False) -> Array:
    return jnp.var(input, dim, ddof=1 if correction is None else correction, keepdims=keepdim)


def _std(input: Array, dim: Dims = None, correction: int | None = None, keepdim: bool = False) -> Array:
    variance = _var(input, dim, correction, keepdim)
    with jax.named_scope(ZERO_GUARD):
        is_zero = variance == 0
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, variance)))


def _larger(first: Array, second: Array) -> Array:
    """The maximum. At a tie it has the derivative of `first`, where JAX's has the mean of both."""
    with jax.named_scope(ZERO_GUARD):
        is_tie = first == second
    return jnp.where(is_tie, first, jnp.maximum(first, second))


def _clamp(input: Array, min: Any = None, max: Any = None) -> Array:
    input = input if min is None else _larger(input * 1.0, min * 1.0)
    return input if max is None else -_larger(-1.0 * input, -1.0 * max)


def _hardtanh(input: Array, min_val: Any = -1.0, max_val: Any = 1.0) -> Array:
    """Like `_clamp`, but the bounds win a tie, so that the derivative is 0 there and not 1."""
    return -_larger(-1.0 * max_val, -_larger(min_val * 1.0, input))


def _abs(input: Array) -> Array:
    return jax.nn.relu(input) + jax.nn.relu(-input)


def _max(input: Array, dim: int | None = None, keepdim: bool = False, *, sign: float = 1.0) -> Any:
    """Along a `dim` it comes with the index of the first entry that attains it, which gets the whole derivative."""
    if dim is None:
        return sign * jnp.max(sign * input)
    with jax.named_scope(ZERO_GUARD):
        is_first = jax.nn.one_hot(jnp.argmax(sign * input, dim), input.shape[dim], axis=dim, dtype=bool)
    largest = jnp.where(is_first, sign * input, -jnp.inf).max(dim, keepdims=keepdim)
    return sign * largest, jnp.argmax(sign * input, dim, keepdims=keepdim)


def exp_below(logits: Array, largest: Array) -> Array:
    """exp(logits − largest). A pair that is no edge may lie far above `largest`, and must not overflow either."""
    cap = np.log(np.finfo(np.float32).max) / 2  # Half the range of exponents is left for later products and sums.
    with jax.named_scope(ZERO_GUARD):
        return jnp.exp(jnp.minimum(logits - largest, cap))


def _inverse_root(input: Array) -> Array:
    with jax.named_scope(ZERO_GUARD):
        return jnp.where(input == 0, 0, jax.lax.rsqrt(jnp.where(input == 0, 1, input)))


def _atan2(input: Array, other: Array) -> Array:
    """At the origin, as for the angle of a loop, PyTorch takes the gradient to be 0, where JAX's is NaN."""
    with jax.named_scope(ZERO_GUARD):
        is_origin = (input == 0) & (other == 0)
    angle = jnp.atan2(input, jnp.where(is_origin, 1, other))
    return jnp.where(is_origin, jnp.atan2(*jax.lax.stop_gradient((input, other))), angle)


def _overwritten(old: Array, new: Array) -> Array:
    """A change in place under `no_grad` gives the new value, and leaves the old derivative."""
    with jax.named_scope(ZERO_GUARD):
        return jax.lax.stop_gradient(new) + jnp.where(jnp.isfinite(old), old - jax.lax.stop_gradient(old), 0)


def _refuse_derivative(*_: object, name: str) -> NoReturn:
    raise ValueError(
        f"the backward of the autograd Function {name} is not converted, so the network has no derivative; write it in "
        "PyTorch's own operations, with detach() where the gradient differs from that of the forward"
    )


# The identity on an argument of an autograd Function. It is a primitive, as `scan` may drop a custom derivative rule.
_without_backward = Primitive("without_backward")
_without_backward.def_impl(lambda input, name: input)
_without_backward.def_abstract_eval(lambda input, name: input)
mlir.register_lowering(_without_backward, lambda context, input, name: [input])
batching.defvectorized(_without_backward)
ad.primitive_jvps[_without_backward] = _refuse_derivative


def _embedding(weight: Array, indices: Array, padding_idx: int = -1, *_: bool) -> Array:
    if padding_idx >= 0:  # That row is never trained.
        weight = jnp.asarray(weight).at[padding_idx].set(jax.lax.stop_gradient(weight[padding_idx]))
    return look_up(weight, indices.astype(int))


def _layer_norm(input: Array, shape: Sequence[int], weight: Array | None, bias: Array | None, eps: float) -> Any:
    """The result, the mean and the inverse standard deviation."""
    axes = tuple(range(-len(shape), 0))
    mean, scale = input.mean(axes, keepdims=True), 1 / jnp.sqrt(input.var(axes, keepdims=True) + eps)
    return _affine((input - mean) * scale, weight, bias), mean, scale


def _group_norm(input: Array, weight: Array | None, bias: Array | None, *options: Any) -> Any:
    rows, _, _, groups, eps = options
    out, mean, scale = _layer_norm(input.reshape(rows, groups, -1), (-1,), None, None, eps)
    return _affine(out.reshape(input.shape).swapaxes(1, -1), weight, bias).swapaxes(1, -1), mean[..., 0], scale[..., 0]


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _norm(input: Array, ord: float = 2, dim: Dims = None, keepdim: bool = False) -> Array:
    # At 0 PyTorch takes the gradient to be 0, where JAX's is NaN.
    zero = (input == 0).all(dim, keepdims=True)
    entries = _abs(input) if ord == 1 else input  # `_abs` has PyTorch's derivative at an entry that is 0.
    size = jnp.where(zero, 0, jnp.linalg.vector_norm(jnp.where(zero, 1, entries), axis=dim, keepdims=True, ord=ord))  # type: ignore[arg-type]
    return size if keepdim else size.squeeze(dim)


def _softplus(input: Array, beta: float = 1.0, threshold: float = 20.0) -> Array:
    return jnp.where(beta * input > threshold, input, jax.nn.softplus(beta * input) / beta)


def _leaky_relu(input: Array, negative_slope: Any = 0.01) -> Array:
    rectified = jax.nn.relu(input)  # It shows the limit that this is a kink, and no jump.
    with jax.named_scope(ZERO_GUARD):
        is_positive = rectified > 0
    return jnp.where(is_positive, rectified, negative_slope * input)


def _as_index(index: tuple[Any, ...]) -> tuple[Any, ...]:
    parts = (slice(*part) if isinstance(part, Slice) else part for part in index)
    return tuple(part.astype(int) if isinstance(part, Array) else part for part in parts)


def _setitem(input: Array, index: tuple[Any, ...], value: Any) -> Array:
    return input.astype(jnp.result_type(input, value)).at[_as_index(index)].set(value)


def _strided(input: Array, shape: Sequence[int], strides: Sequence[int], offset: int) -> Array:
    """Any view, from its layout in the memory of a contiguous tensor."""
    steps = np.ix_(*(stride * np.arange(length) for length, stride in zip(shape, strides, strict=True)))
    return input.ravel()[sum(steps, offset)]


def _sort(input: Array, dim: int = -1, descending: bool = False, stable: bool = True) -> tuple[Array, Array]:
    order = jnp.argsort(input, dim, descending=descending)
    return jnp.take_along_axis(input, order, dim), order


def _topk(input: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Array]:
    return [jax.lax.slice_in_dim(part, 0, k, axis=dim) for part in _sort(input, dim, largest)]


def _convolution(input: Array, weight: Array, bias: Array | None, *options: Any) -> Array:
    stride, padding, dilation, transposed, _, groups = options
    if transposed:
        raise ValueError("a transposed convolution is not covered")
    input, weight = (array.astype(jnp.result_type(input, weight)) for array in (input, weight))
    sides = [(width, width) for width in padding]
    out = jax.lax.conv_general_dilated(input, weight, stride, sides, None, dilation, feature_group_count=groups)
    return out if bias is None else out + bias.reshape(-1, *[1] * len(stride))


def _pad(input: Array, pad: Sequence[int], value: float = 0) -> Array:
    """`pad` lists the widths before and after each axis, from the last axis backwards."""
    widths = [(0, 0)] * (input.ndim - len(pad) // 2) + list(zip(pad[-2::-2], pad[::-2], strict=True))
    return jnp.pad(input, widths, constant_values=value)


def _split(input: Array, sizes: int | Sequence[int], dim: int = 0) -> list[Array]:
    cuts = np.arange(sizes, input.shape[dim], sizes) if isinstance(sizes, int) else np.cumsum(sizes)[:-1]
    return jnp.split(input, cuts, dim)


OPERATIONS: dict[str, Operation] = {
    # Arithmetic
    "abs": _abs,
    "add": lambda input, other, alpha=1: input + (other if alpha == 1 else alpha * other),
    "addmm": lambda input, mat1, mat2, beta=1, alpha=1: beta * input + alpha * mat1 @ mat2,
    "atan2": _atan2,
    "convolution": _convolution,
    "copysign": lambda input, other: _abs(input) * jnp.copysign(1.0, other),
    "div": lambda input, other: input / other,
    "mul": operator.mul,
    "nan_to_num": lambda input, nan=None, posinf=None, neginf=None: jnp.nan_to_num(
        input, nan=nan or 0.0, posinf=posinf, neginf=neginf
    ),
    "neg": operator.neg,
    "rsqrt": lambda input: jax.lax.rsqrt(input),
    "rsub": lambda input, other, alpha=1: other - alpha * input,
    "sub": lambda input, other, alpha=1: input - (other if alpha == 1 else alpha * other),
    **dict.fromkeys(["bmm", "dot", "mm", "mv"], operator.matmul),
    **{name: getattr(operator, name) for name in ("eq", "ge", "gt", "le", "lt", "ne")},
    # Activations
    "celu": jax.nn.celu,
    "clamp": _clamp,
    "clamp_max": lambda input, max: _clamp(input, max=max),
    "clamp_min": _clamp,
    "elu": lambda input, alpha=1.0, scale=1.0: scale * jax.nn.elu(input, alpha),
    "fmax": lambda input, other: jnp.where((input >= other) | jnp.isnan(other), input, other),
    "fmin": lambda input, other: jnp.where((input <= other) | jnp.isnan(other), input, other),
    "gelu": lambda input, approximate="none": jax.nn.gelu(input, approximate == "tanh"),
    "hardsigmoid": jax.nn.hard_sigmoid,
    "hardswish": jax.nn.hard_swish,
    "hardtanh": _hardtanh,
    "leaky_relu": _leaky_relu,
    "log_sigmoid_forward": lambda input: [jax.nn.log_sigmoid(input)] * 2,  # The second serves only the backward.
    "log_softmax": lambda input, dim, half_to_float: jax.nn.log_softmax(input, dim),
    "masked_fill": lambda input, mask, value: jnp.where(mask, value, input),
    "prelu_kernel": _leaky_relu,
    "softmax": lambda input, dim, half_to_float: jax.nn.softmax(input, dim),
    "softplus": _softplus,
    "where": lambda condition, input, other: jnp.where(condition, input, other),
    **{name: getattr(jax.nn, name) for name in ("mish", "relu", "sigmoid", "silu")},
    # Along an axis
    "cumprod": lambda input, dim: jnp.cumprod(input, dim),
    "cumsum": lambda input, dim: jnp.cumsum(input, dim),
    "linalg_vector_norm": _norm,
    "logsumexp": _reduction(jax.nn.logsumexp),
    "max": _max,
    "min": functools.partial(_max, sign=-1.0),
    "native_group_norm": _group_norm,
    "native_layer_norm": _layer_norm,
    "sort": _sort,
    "std": _std,
    "topk": _topk,
    "var": _var,
    **{name: _reduction(getattr(jnp, name)) for name in ("amax", "amin", "argmax", "argmin", "mean", "prod", "sum")},
    # Moving entries
    "cat": lambda tensors, dim=0: jnp.concatenate(tensors, dim),
    "clone": lambda input: jnp.asarray(input),
    "constant_pad_nd": _pad,
    "copy": lambda input, src, non_blocking=False: jnp.broadcast_to(src, input.shape),
    "detach": jax.lax.stop_gradient,
    "embedding": _embedding,
    "expand": lambda input, size: jnp.broadcast_to(input, np.broadcast_shapes(input.shape, np.abs(size))),
    "flip": jnp.flip,
    "gather": lambda input, dim, index: jnp.take_along_axis(input, index.astype(int), dim),
    "index_select": lambda input, dim, index: jnp.take(input, index.astype(int), dim),
    "permute": jnp.transpose,
    "repeat": jnp.tile,
    "split": _split,
    "split_with_sizes": _split,
    "stack": lambda tensors, dim=0: jnp.stack(tensors, dim),
    "t": jnp.transpose,
    "transpose": jnp.swapaxes,
    "unbind": lambda input, dim=0: jnp.unstack(input, axis=dim),
    # What the recorder writes in place of some of PyTorch's
    "as_bool": lambda input: input != 0,
    "as_float": lambda input: input * 1.0,
    "as_integer": jnp.trunc,
    "as_shape": lambda input, shape: input.reshape(shape),
    "broadcast": jnp.broadcast_to,
    "edge_attr": lambda function, source, target, shape: jnp.reshape(function(source[0], target[0]), shape),
    "exp_below": exp_below,
    "getitem": lambda input, index: input[_as_index(index)],
    "inner": functools.partial(jnp.einsum, "...c,...c->..."),
    "inverse_root": _inverse_root,
    "overwritten": _overwritten,
    "part": operator.getitem,
    "pointwise": lambda function, *inputs: function(*inputs),
    "setitem": _setitem,
    "strided": _strided,
    "without_backward": lambda name, input: _without_backward.bind(input, name=name),
}
