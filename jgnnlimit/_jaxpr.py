"""Run a traced function with another meaning for its primitives, or only a part of it."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

# The primitives that only move the entries of their operands.
REARRANGEMENTS = {"broadcast_in_dim", "concatenate", "copy", "reshape", "rev", "slice", "split", "squeeze", "stack"}
REARRANGEMENTS |= {"tile", "transpose", "unstack"}


def interpret(closed: Any, args: Sequence[Any], apply: Callable[[JaxprEqn, list[Any]], Sequence[Any]]) -> list[Any]:
    """Evaluate a closed jaxpr, with nested `jit` calls inlined and `apply` in charge of every other equation."""
    jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))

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
    given = {v: x for v, x in zip(equation.invars, inputs, strict=True) if not isinstance(v, Literal)}
    # A dummy jaxpr with as many inputs and outputs supplies the other fields, such as the debug information.
    template = jax.make_jaxpr(lambda *_: [0.0] * len(equation.outvars))(*[0.0] * len(given)).jaxpr
    single = template.replace(invars=list(given), outvars=equation.outvars, eqns=[equation], effects=equation.effects)
    return jax.core.eval_jaxpr(single, [], *given.values())


def is_float(variable: Any) -> bool:
    return bool(jnp.issubdtype(variable.aval.dtype, jnp.floating))


def inner_jaxprs(equation: JaxprEqn) -> list[Any]:
    """The bodies of a call, a loop or a branch."""
    parts = [part for value in equation.params.values() for part in (value if isinstance(value, tuple) else [value])]
    return [part for part in parts if isinstance(part, Jaxpr | ClosedJaxpr)]


def computing(
    equations: Sequence[JaxprEqn], results: Sequence[Any], given: Container[Any]
) -> tuple[list[JaxprEqn], list[Any]]:
    """The equations that lead from the `given` variables to the `results`, and the given ones that they read.

    An equation without results, such as `jax.debug.print`, is there for its effect, and is kept too.
    """
    wanted = dict.fromkeys(variable for variable in results if not isinstance(variable, Literal))
    kept = []
    for equation in reversed(equations):
        if not equation.outvars or any(variable in wanted and variable not in given for variable in equation.outvars):
            kept.append(equation)
            wanted.update(dict.fromkeys(v for v in equation.invars if not isinstance(v, Literal)))
    made = {variable for equation in kept for variable in equation.outvars}
    return kept[::-1], [variable for variable in wanted if variable in given and variable not in made]
