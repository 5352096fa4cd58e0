"""Rewrite a function of short vectors as a function of their coordinates.

Mapped over a tile of pairs, `sum((x - y) ** 2)` stores a (sources, targets, dim) array and reduces it. Written
coordinate by coordinate it is one fused loop, several times faster.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jgnnlimit._jaxpr import evaluate, interpret

_LONGEST = 32
_REDUCERS = {"reduce_sum": jnp.add, "reduce_prod": jnp.multiply}
_ELEMENTWISE = {
    *("abs", "add", "convert_element_type", "cos", "div", "exp", "ge", "gt", "integer_pow", "le", "log", "logistic"),
    *("lt", "max", "min", "mul", "neg", "pow", "select_n", "sin", "sqrt", "square", "sub", "tanh"),
}


def unrolled(function: Callable[..., Any]) -> Callable[..., Any]:
    def rewritten(*args: Any) -> Any:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        outputs = interpret(closed, jax.tree.leaves(args), _apply)
        return jax.tree.unflatten(jax.tree.structure(shapes), [jnp.asarray(output) for output in outputs])

    return rewritten


def _is_short(variable: Any) -> bool:
    return len(variable.aval.shape) == 1 and 0 < variable.aval.shape[0] <= _LONGEST


def _coordinate(value: Any, k: int) -> Any:
    return value[min(k, len(value) - 1)] if isinstance(value, list) or jnp.ndim(value) else value


def _apply(equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
    """A short vector is held as a list of scalars for as long as the primitives allow."""
    name, params, output = equation.primitive.name, equation.params, equation.outvars[0] if equation.outvars else None
    if name in _ELEMENTWISE and _is_short(output):
        coordinates = range(output.aval.shape[0])  # type: ignore[union-attr]
        return [[equation.primitive.bind(*[_coordinate(x, k) for x in inputs], **params) for k in coordinates]]
    if inputs and all(map(_is_short, equation.invars)):
        if name in _REDUCERS and params["axes"]:
            return [functools.reduce(_REDUCERS[name], inputs[0])]
        if name == "dot_general" and params["dimension_numbers"][0][0]:
            return [functools.reduce(jnp.add, map(jnp.multiply, *inputs))]
    return evaluate(equation, [jnp.stack(x) if isinstance(x, list) else x for x in inputs])
