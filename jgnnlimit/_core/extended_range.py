"""Rewrite a program so that the values that follow a sum cannot overflow.

In the limit a sum has about 2³⁶ terms, so two sums and a square already leave float32. From the first sum on, each
value is therefore held as a mantissa and a power of two, and the traced operations are carried out on those. Scaling by
a power of two is exact, and the exponents are constants to a derivative, so the program still computes the same.

An aggregation is linear in its messages, or a maximum of them. So it takes their mantissas at their largest exponent,
which one more aggregation finds.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jgnnlimit._core.aggregation import AggregationOp
from jgnnlimit._core.neighborhood import trace_message
from jgnnlimit._core.program import FEATURES, Program, Step
from jgnnlimit._core.traced import ZERO_GUARD, Code, fitted
from jgnnlimit._core.tracing import record, trace_program
from jgnnlimit._jaxpr import REARRANGEMENTS, evaluate, interpret, is_float

_MOVING = REARRANGEMENTS | {"dynamic_slice", "dynamic_update_slice", "gather", "pad", "select_n", "stop_gradient"}
# Scaling all operands of these alike scales a result that is a number, and leaves a truth value or an index as it is.
_HOMOGENEOUS = frozenset(
    """abs add add_any argmax argmin clamp eq ge gt is_finite le lt max min ne neg reduce_max reduce_min reduce_sum
    sub""".split()  # noqa: SIM905
)
_POWERS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5, "cbrt": 1 / 3}
_SATURATING = frozenset({"atan", "erf", "erfc", "exp", "exp2", "expm1", "logistic", "sign", "tanh"})
_LARGEST = 60  # A plain float has at most this exponent, so that its square fits.
_ZERO_RANK = 2.0**14  # Zeros rank so much lower, so they set a common exponent only if there is nothing else.


class _Scaled(NamedTuple):
    """The numbers mantissa · 2^exponent."""

    mantissa: Array
    exponent: Array

    def at(self, exponent: Array | float) -> Array:
        """The mantissas of the same numbers at another exponent."""
        return self.mantissa * _power_of_two(self.exponent - exponent)

    def plain(self) -> Array:
        """The numbers as floats, and NaN where they are too large."""
        with jax.named_scope(ZERO_GUARD):
            return self.at(0) * jnp.where(self.rank() > _LARGEST, jnp.nan, 1)

    def rank(self) -> Array:
        with jax.named_scope(ZERO_GUARD):
            return self.exponent - jnp.where(self.mantissa == 0, _ZERO_RANK, 0)

    def packed(self) -> Array:
        return jnp.concatenate(self, -1)


@jax.named_scope(ZERO_GUARD)
def _power_of_two(exponent: Array) -> Array:
    """It is put together from bits, as `exp2` rounds."""
    info = jnp.finfo(exponent.dtype)
    biased = jnp.clip(exponent, info.minexp, _LARGEST) + (1 - info.minexp)
    return (biased.astype(f"int{info.bits}") << info.nmant).view(exponent.dtype)


@jax.named_scope(ZERO_GUARD)
def _scaled(values: Any, exponent: Any = 0) -> _Scaled:
    """values · 2^exponent, with mantissas near 1."""
    if isinstance(values, _Scaled):
        return values
    own = jnp.frexp(lax.stop_gradient(values))[1].astype(jnp.result_type(values))
    half = _power_of_two(-(own // 2))  # One factor could not undo an exponent below -_LARGEST.
    return _Scaled(values * half * half, lax.stop_gradient(2 * (own // 2) + exponent))


@jax.named_scope(ZERO_GUARD)
def _exponent_of(rank: Array) -> Array:
    return jnp.where(rank < -_ZERO_RANK / 2, rank + _ZERO_RANK, rank)


def _plain(value: Any) -> Any:
    return value.plain() if isinstance(value, _Scaled) else value


def _as_scaled(value: Any, variable: Any) -> Any:
    """Integers and truth values stay as they are."""
    is_plain_float = is_float(variable) and not isinstance(value, _Scaled)
    return _scaled(jnp.asarray(value, variable.aval.dtype)) if is_plain_float else value


def _apply(equation: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
    """Carry out one operation. One that has no rule here gets plain floats."""
    name, params = equation.primitive.name, equation.params
    if not any(isinstance(value, _Scaled) for value in inputs):
        return evaluate(equation, inputs)
    if name == "custom_jvp_call":
        return interpret(params["call_jaxpr"], inputs, _apply)

    def run(*operands: Any) -> Any:
        with jax.named_scope(str(equation.source_info.name_stack) or name):
            return equation.primitive.bind(*operands, **params)

    numbers = list(map(_as_scaled, inputs, equation.invars))
    first, last = numbers[0], numbers[-1]
    if name in _MOVING or (name == "convert_element_type" and is_float(equation.outvars[0])):
        parts = (run(*(x[part] if isinstance(x, _Scaled) else x for x in numbers)) for part in (0, 1))
        return list(map(_Scaled, *parts)) if equation.primitive.multiple_results else [_Scaled(*parts)]
    if name in _HOMOGENEOUS:
        axes = params.get("axes", ())
        top = _exponent_of(functools.reduce(jnp.maximum, (x.rank() for x in numbers)).max(axes, keepdims=True))
        result = run(*(x.at(top) for x in numbers))
        return [_scaled(result, top.squeeze(axes)) if is_float(equation.outvars[0]) else result]
    if name in ("mul", "div"):
        exponent = first.exponent + (last.exponent if name == "mul" else -last.exponent)
        return [_scaled(run(first.mantissa, last.mantissa), exponent)]
    if name == "dot_general":
        contracted, _ = params["dimension_numbers"]
        left, right = (
            _exponent_of(x.rank().max(axes, keepdims=True)) for x, axes in zip(numbers, contracted, strict=True)
        )
        exponent = run(left, jnp.ones_like(right)) + run(jnp.ones_like(left), right)
        return [_scaled(run(first.at(left), last.at(right)), exponent)]
    if name in _POWERS or name in ("integer_pow", "pow"):
        powers = list(map(_plain, inputs[1:]))
        exponent = first.exponent * (powers[0] if powers else (params["y"] if name == "integer_pow" else _POWERS[name]))
        with jax.named_scope(ZERO_GUARD):
            whole = lax.stop_gradient(jnp.round(exponent))
        return [_scaled(run(first.mantissa, *powers) * jnp.exp2(exponent - whole), whole)]
    if name in ("log", "log1p"):  # What the plain float cannot hold is added to its logarithm.
        excess = first.exponent - jnp.clip(first.exponent, -_LARGEST if name == "log" else None, _LARGEST)
        return [run(first.at(excess)) + np.log(2) * excess * (first.mantissa != 0)]
    return evaluate(equation, [first.at(0)] if name in _SATURATING else list(map(_plain, inputs)))


def _call(code: Code, *arguments: Any) -> Any:
    pairs = zip(arguments, code.jaxpr.invars, strict=True)
    arguments = tuple(jax.tree.map(functools.partial(fitted, expected=v.aval), value) for value, v in pairs)
    return jax.tree.unflatten(code.structure, interpret(code.jaxpr, arguments, _apply))


def _aggregate(step: Step, sent: Any, *operands: Any) -> Any:
    aggregation: AggregationOp = step.operation

    def reduced(sent: Array, *operands: Array, **changes: Any) -> Array:
        return record(step.layer, dataclasses.replace(aggregation, **changes), sent, *operands)

    def at_largest(values: _Scaled) -> tuple[Array, Array]:
        top = _exponent_of(lax.stop_gradient(reduced(values.rank(), reduce="largest", message=None, own=())))
        return values.at(top), top

    if aggregation.reduce in ("apply", "eigenvectors") or not any(isinstance(x, _Scaled) for x in (sent, *operands)):
        result = reduced(*map(_plain, (sent, *operands)))
        return _scaled(result) if aggregation.reduce == "sum" else result
    if aggregation.message is None:
        mantissas, top = at_largest(sent)
        return _scaled(reduced(mantissas), top)
    sent, width = _scaled(sent), aggregation.width
    if aggregation.reduce == "softmax":
        keys = _Scaled(sent.mantissa[:, :-width], sent.exponent[:, :-width])
        mantissas, top = at_largest(_Scaled(sent.mantissa[:, -width:], sent.exponent[:, -width:]))
        return _scaled(reduced(jnp.hstack([keys.plain(), mantissas]), *map(_plain, operands)), top)

    assert aggregation.message is not None
    message, packed = aggregation.message, sent.packed()
    weight: Any = message.jaxpr.invars[1].aval
    edge = jax.ShapeDtypeStruct(packed.shape[1:], packed.dtype), jax.ShapeDtypeStruct((), weight.dtype)

    def of_messages(part: Callable[[_Scaled], Array], **changes: Any) -> Array:
        def on_edge(_: Any, packed: Array, weight: Array) -> Array:
            return part(_scaled(_call(message, _Scaled(*jnp.split(packed, 2)), weight, *operands)))

        code, read, own = trace_message(on_edge, (), edge)
        return reduced(packed, *read, message=code, own=own, **changes)

    top = _exponent_of(lax.stop_gradient(of_messages(_Scaled.rank, reduce="largest")))
    return _scaled(of_messages(lambda values: values.at(top[0])), top)


def in_extended_range(program: Program, node_shapes: Sequence[Any]) -> Program:
    """The same program of one node, whose latent point and noise have these shapes. Too large an output is NaN."""

    def forward(shared: Sequence[Any], inputs: Sequence[Any]) -> list[Array]:
        values, cuts = dict(enumerate(inputs)) | dict(enumerate(shared, FEATURES + 1)), []
        for step in program.steps:
            read = [values[index] for index in step.inputs]
            value = _call(step.operation, *read) if isinstance(step.operation, Code) else _aggregate(step, *read)
            if isinstance(value, _Scaled) and step.output in program.outputs:
                cuts.append(value.packed())  # The next layer starts from this, and does not compute it again.
                value = _Scaled(*jnp.split(cuts[-1], 2, -1))
            values[step.output] = value
        return [_plain(values[index]) for index in program.outputs] + cuts

    extended = trace_program(forward, (*program.constants, *program.parameters), (*node_shapes, None), one_node=True)
    return extended.replace(outputs=extended.outputs[: program.depth + 1], widths=program.widths)
