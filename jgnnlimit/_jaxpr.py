"""Run a traced function with another meaning for its primitives."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal


def interpret(closed: Any, args: Sequence[Any], apply: Callable[[JaxprEqn, list[Any]], Sequence[Any]]) -> list[Any]:
    """Evaluate a closed jaxpr, with nested `jit` calls inlined and `apply` in charge of every other equation."""
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args], strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, Literal) else values[variable]

    for equation in jaxpr.eqns:
        inputs = [read(variable) for variable in equation.invars]
        nested = equation.primitive.name == "jit"
        outputs = interpret(equation.params["jaxpr"], inputs, apply) if nested else apply(equation, inputs)
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def evaluate(equation: JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    """Evaluate one equation as JAX would, custom derivatives included."""
    named = {v: x for v, x in zip(equation.invars, inputs, strict=True) if not isinstance(v, Literal)}
    template = jax.make_jaxpr(lambda *_: [0.0] * len(equation.outvars))(*[0.0] * len(named)).jaxpr
    single = template.replace(invars=list(named), outvars=equation.outvars, eqns=[equation], effects=equation.effects)
    return jax.core.eval_jaxpr(single, [], *named.values())
