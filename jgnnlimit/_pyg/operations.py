"""PyTorch's operations in JAX, under PyTorch's names and with its arguments. An axis is always called `dim`.

At a kink, each has the derivative that PyTorch gives it. Kinks are written without comparisons, which the limit would
take for possible jumps unless they are under ZERO_GUARD. A factor of 1.0 turns integers and truth values into floats.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jgnnlimit._core.traced import ZERO_GUARD
from jgnnlimit._numerics import look_up

Dims = int | Sequence[int] | None
Operation = Callable[..., Any]


class Slice(NamedTuple):
    """A slice that can be hashed, as Python's own cannot be before 3.12."""

    start: int | None
    stop: int | None
    step: int | None


def _unary(function: Operation) -> Operation:
    return lambda input: function(input)


def _binary(function: Operation) -> Operation:
    return lambda input, other: function(input, other)


def _reduction(function: Operation) -> Operation:
    return lambda input, dim=None, keepdim=False: function(input, axis=dim, keepdims=keepdim)


def _var(
    input: Array, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, correction: int | None = None
) -> Array:
    return jnp.var(input, dim, ddof=int(unbiased) if correction is None else correction, keepdims=keepdim)


def _std(
    input: Array, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, correction: int | None = None
) -> Array:
    variance = _var(input, dim, unbiased, keepdim, correction)
    with jax.named_scope(ZERO_GUARD):
        is_zero = variance == 0
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, variance)))


@jax.custom_jvp
def _larger(first: Array, second: Array) -> Array:
    """The maximum. At a tie it has the derivative of `first`, where JAX's has the mean of both."""
    return jnp.maximum(first, second)


@_larger.defjvp
def _larger_jvp(values: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    larger = _larger(*values)
    return larger, jnp.where(values[0] >= values[1], *tangents).astype(larger.dtype)


def _clamp(input: Array, min: Any = None, max: Any = None) -> Array:
    input = input if min is None else _larger(input * 1.0, min * 1.0)
    return input if max is None else -_larger(-1.0 * input, -1.0 * max)


def _hardtanh(input: Array, min_val: Any = -1.0, max_val: Any = 1.0) -> Array:
    """Like `_clamp`, but the bounds win a tie, so that the derivative is 0 there and not 1."""
    return -_larger(-1.0 * max_val, -_larger(min_val * 1.0, input))


def _abs(input: Array) -> Array:
    return jax.nn.relu(input) + jax.nn.relu(-input)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _max_along(input: Array, dim: int) -> Array:
    """The maximum, with the derivative of the first entry that attains it."""
    return input.max(dim, keepdims=True)


@_max_along.defjvp
def _max_along_jvp(dim: int, values: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _max_along(values[0], dim), jnp.take_along_axis(tangents[0], values[0].argmax(dim, keepdims=True), dim)


def _max(input: Array, dim: int, keepdim: bool = False) -> Array:
    largest = _max_along(input * 1.0, dim)
    return largest if keepdim else largest.squeeze(dim)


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


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _without_backward(name: str, input: Array) -> Array:
    """An argument of the autograd Function `name`."""
    return input


@_without_backward.defjvp
def _without_backward_jvp(name: str, values: tuple[Array], tangents: tuple[Array]) -> NoReturn:
    raise ValueError(
        f"the backward of the autograd Function {name} is not converted, so the network has no derivative; write it in "
        "PyTorch's own operations, with detach() where the gradient differs from that of the forward"
    )


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _linear(input: Array, weight: Array, bias: Array | None = None) -> Array:
    return _affine(input @ weight.T, None, bias)


def _embedding(input: Array, weight: Array, padding_idx: int | None = None) -> Array:
    if padding_idx is not None:  # That row is never trained.
        weight = jnp.asarray(weight).at[padding_idx].set(jax.lax.stop_gradient(weight[padding_idx]))
    return look_up(weight, input.astype(int))


def _layer_norm(
    input: Array, shape: Sequence[int], weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
) -> Array:
    axes = tuple(range(-len(shape), 0))
    normalised = (input - input.mean(axes, keepdims=True)) / jnp.sqrt(input.var(axes, keepdims=True) + eps)
    return _affine(normalised, weight, bias)


def _group_norm(
    input: Array, num_groups: int, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
) -> Array:
    groups = input.reshape(len(input), num_groups, -1)
    normalised = _layer_norm(groups, groups.shape[-1:], eps=eps).reshape(input.shape)
    return _affine(normalised.swapaxes(1, -1), weight, bias).swapaxes(1, -1)


def _norm(
    input: Array, p: float | str = 2, dim: Dims = None, keepdim: bool = False, out: None = None, dtype: None = None
) -> Array:
    # At 0 PyTorch takes the gradient to be 0, where JAX's is NaN.
    zero = (input == 0).all(dim, keepdims=True)
    entries = _abs(input) if p == 1 else input  # `_abs` has PyTorch's derivative at an entry that is 0.
    size = jnp.linalg.vector_norm(jnp.where(zero, 1, entries), axis=dim, keepdims=True, ord=2 if p == "fro" else p)  # type: ignore[arg-type]
    size = jnp.where(zero, 0, size)
    return size if keepdim else size.squeeze(dim)


def _normalize(input: Array, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: None = None) -> Array:
    return input / jnp.maximum(_norm(input, p, dim, True), eps)


def _softplus(input: Array, beta: float = 1.0, threshold: float = 20.0) -> Array:
    return jnp.where(beta * input > threshold, input, jax.nn.softplus(beta * input) / beta)


def _leaky_relu(input: Array, negative_slope: Any = 0.01) -> Array:
    return jax.nn.relu(input) + negative_slope * _clamp(input, max=0)


def _prelu(input: Array, weight: Array) -> Array:
    return _leaky_relu(input, weight.reshape(-1, *[1] * (input.ndim - 2)))


def _with_slices(index: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(slice(*part) if isinstance(part, Slice) else part for part in index)


def _setitem(input: Array, index: tuple[Any, ...], value: Any) -> Array:
    return input.astype(jnp.result_type(input, value)).at[_with_slices(index)].set(value)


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


def _split(input: Array, split_size_or_sections: int | Sequence[int], dim: int = 0) -> list[Array]:
    sizes = split_size_or_sections
    cuts = np.arange(sizes, input.shape[dim], sizes) if isinstance(sizes, int) else np.cumsum(sizes)[:-1]
    return jnp.split(input, cuts, dim)


_UNARY: dict[str, Operation] = {
    "abs": _abs,
    "clone": jnp.asarray,
    "contiguous": jnp.asarray,
    "cos": jnp.cos,
    "detach": jax.lax.stop_gradient,
    "erf": jax.lax.erf,
    "exp": jnp.exp,
    "hardsigmoid": jax.nn.hard_sigmoid,
    "hardswish": jax.nn.hard_swish,
    "log": jnp.log,
    "log1p": jnp.log1p,
    "log_sigmoid": jax.nn.log_sigmoid,
    "mish": jax.nn.mish,
    "neg": jnp.negative,
    "reciprocal": jnp.reciprocal,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "rsqrt": jax.lax.rsqrt,
    "selu": jax.nn.selu,
    "sigmoid": jax.nn.sigmoid,
    "sign": jnp.sign,
    "silu": jax.nn.silu,
    "sin": jnp.sin,
    "softsign": jax.nn.soft_sign,
    "sqrt": jnp.sqrt,
    "square": jnp.square,
    "tanh": jnp.tanh,
}
_BINARY: dict[str, Operation] = {
    "bmm": jnp.matmul,
    "div": jnp.divide,
    "eq": jnp.equal,
    "ge": jnp.greater_equal,
    "gt": jnp.greater,
    "le": jnp.less_equal,
    "lt": jnp.less,
    "matmul": jnp.matmul,
    "maximum": jnp.maximum,
    "minimum": jnp.minimum,
    "mm": jnp.matmul,
    "mul": jnp.multiply,
    "ne": jnp.not_equal,
    "pow": jnp.power,
    "rdiv": lambda a, b: b / a,
    "rpow": lambda a, b: b**a,
    "rsub": lambda a, b: b - a,
}
_REDUCTIONS: dict[str, Operation] = {
    "amax": jnp.max,
    "amin": jnp.min,
    "logsumexp": jax.nn.logsumexp,
    "mean": jnp.mean,
    "sum": jnp.sum,
}

# These serve only `decomposition`. They take the arguments of the operations of core ATen, PyTorch's primitives.
_CORE: dict[str, Operation] = {
    "argmax": _reduction(jnp.argmax),
    "argmin": _reduction(jnp.argmin),
    "atan2": _atan2,
    "constant_pad_nd": _pad,
    "convolution": _convolution,
    "copy": lambda input, src, non_blocking=False: jnp.broadcast_to(src, input.shape),
    "copysign": lambda input, other: _abs(input) * jnp.copysign(1.0, other),
    "cumprod": lambda input, dim: jnp.cumprod(input, dim),
    "cumsum": lambda input, dim: jnp.cumsum(input, dim),
    "flip": lambda input, dims: jnp.flip(input, dims),
    "fmax": lambda input, other: jnp.where((input >= other) | jnp.isnan(other), input, other),
    "fmin": lambda input, other: jnp.where((input <= other) | jnp.isnan(other), input, other),
    "gather": lambda input, dim, index: jnp.take_along_axis(input, index.astype(int), dim),
    "index_select": lambda input, dim, index: jnp.take(input, index.astype(int), dim),
    "nan_to_num": lambda input, nan=None, posinf=None, neginf=None: jnp.nan_to_num(
        input, nan=nan or 0.0, posinf=posinf, neginf=neginf
    ),
    "permute": lambda input, dims: jnp.transpose(input, dims),
    "prod": _reduction(jnp.prod),
    "repeat": lambda input, repeats: jnp.tile(input, repeats),
    "sort": _sort,
    "topk": _topk,
}

OPERATIONS: dict[str, Operation] = {
    **{f"aten.{name}": function for name, function in _CORE.items()},
    **{name: _unary(function) for name, function in _UNARY.items()},
    **{name: _binary(function) for name, function in _BINARY.items()},
    **{name: _reduction(function) for name, function in _REDUCTIONS.items()},
    "add": lambda input, other, alpha=1: input + (other if alpha == 1 else alpha * other),
    "sub": lambda input, other, alpha=1: input - (other if alpha == 1 else alpha * other),
    "addmm": lambda input, mat1, mat2, beta=1, alpha=1: beta * input + alpha * mat1 @ mat2,
    "linear": _linear,
    "embedding": _embedding,
    # Activations
    "celu": lambda input, alpha=1.0: jax.nn.celu(input, alpha),
    "clamp": _clamp,
    "clamp_max": lambda input, max: _clamp(input, max=max),
    "clamp_min": lambda input, min: _clamp(input, min),
    "elu": lambda input, alpha=1.0: jax.nn.elu(input, alpha),
    "gelu": lambda input, approximate="none": jax.nn.gelu(input, approximate == "tanh"),
    "hardtanh": _hardtanh,
    "leaky_relu": _leaky_relu,
    "log_softmax": lambda input, dim=None, _stacklevel=3, dtype=None: jax.nn.log_softmax(input, dim),
    "masked_fill": lambda input, mask, value: jnp.where(mask, value, input),
    "prelu": _prelu,
    "softmax": lambda input, dim=None, _stacklevel=3, dtype=None: jax.nn.softmax(input, dim),
    "softplus": _softplus,
    "where": lambda condition, input, other: jnp.where(condition, input, other),
    # Norms
    "group_norm": _group_norm,
    "layer_norm": _layer_norm,
    "linalg_vector_norm": lambda x, ord=2, dim=None, keepdim=False: _norm(x, ord, dim, keepdim),
    "norm": _norm,
    "normalize": _normalize,
    "max": _max,
    "min": lambda input, dim, keepdim=False: -_max(-1.0 * input, dim, keepdim),
    "std": _std,
    "var": _var,
    # Shapes
    "cat": lambda tensors, dim=0: jnp.concatenate(tensors, dim),
    "chunk": lambda input, chunks, dim=0: _split(input, -(-input.shape[dim] // chunks), dim),
    "getitem": lambda input, index: input[_with_slices(index)],
    "setitem": _setitem,
    "split": _split,
    "stack": lambda tensors, dim=0: jnp.stack(tensors, dim),
    "t": lambda input: input.T,
    "transpose": lambda input, dim0, dim1: jnp.swapaxes(input, dim0, dim1),
    "unbind": lambda input, dim=0: jnp.unstack(input, axis=dim),
    # What the recorder writes in place of some of PyTorch's
    "as_bool": lambda input: input != 0,
    "as_float": lambda input: input * 1.0,
    "as_integer": lambda input: jnp.trunc(input),
    "as_shape": lambda input, shape: input.reshape(shape),
    "broadcast": lambda input, shape: jnp.broadcast_to(input, shape),
    "edge_attr": lambda function, source, target, shape: jnp.reshape(function(source[0], target[0]), shape),
    "exp_below": exp_below,
    "inverse_root": _inverse_root,
    "overwritten": _overwritten,
    "pointwise": lambda function, *inputs: function(*inputs),
    "strided": _strided,
    "without_backward": _without_backward,
    "inner": functools.partial(jnp.einsum, "...c,...c->..."),
    "part": lambda parts, index: parts[index],
}
