"""Evaluate a function of two nodes on a tile of pairs, coordinate by coordinate.

Mapped over a tile, `sum((x - y) ** 2)` stores a (sources, targets, dim) array and reduces it. With short vectors held
as lists of scalars it is one fused loop over contiguous targets, which is about ten times faster on a CPU.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jgnnlimit._jaxpr import evaluate, inner_jaxprs, interpret
from jgnnlimit._pytree import PyTree

# A vector of up to this length is held as a list of scalars.
LONGEST_VECTOR, _MOST_HEADS = 32, 8
_REDUCERS = {"reduce_sum": jnp.add, "reduce_prod": jnp.multiply}
_ELEMENTWISE = frozenset(
    """abs add convert_element_type cos div eq exp ge gt integer_pow le log logistic lt max min mul ne neg pow select_n
    sin sqrt square stop_gradient sub tanh""".split()  # noqa: SIM905
)


def on_all_pairs(function: Callable[..., PyTree], targets: PyTree, sources: PyTree, *tables: Array) -> PyTree:
    """Evaluate function(target, source, *entries of tables). Tables and results end in the axes (sources, targets)."""
    one_pair = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), (targets, sources))
    entries = [jax.ShapeDtypeStruct((), table.dtype) for table in tables]
    closed, shapes = jax.make_jaxpr(lambda *pair: function(*pair), return_shape=True)(*one_pair, *entries)
    columns = [
        [_columns(a.reshape(len(a), -1)) if _is_short(a.shape[1:]) else a for a in jax.tree.leaves(nodes)]
        for nodes in (targets, sources)
    ]
    over_targets = jax.vmap(lambda *parts: interpret(closed, [*itertools.chain(*parts)], _apply), (0, None, 0), -1)
    outputs = jax.vmap(over_targets, (None, 0, 0), -2)(*columns, tables)
    leaves, structure = jax.tree.flatten(shapes)
    return jax.tree.unflatten(structure, list(map(_joined, outputs, leaves)))


def _is_short(shape: tuple[int, ...]) -> bool:
    """Whether this is a short vector, or a very short one with further axes of length 1, such as a score by head."""
    size = math.prod(shape)
    return size in shape and 0 < size <= (LONGEST_VECTOR if len(shape) == 1 else _MOST_HEADS)


def _columns(array: Any) -> list[Array]:
    # The barrier stores each column, where XLA would otherwise read them with a stride inside the loop over pairs.
    return [lax.optimization_barrier(column) for column in jnp.unstack(jnp.asarray(array), axis=-1)]


def _joined(value: Any, like: Any) -> Any:
    return jnp.stack(value).reshape(like.shape + jnp.shape(value[0])) if isinstance(value, list) else value


def _is_elementwise(equation: JaxprEqn) -> bool:
    if equation.primitive.name in ("jit", "custom_jvp_call"):
        return len(equation.outvars) == 1 and all(
            _is_elementwise(inner) for body in inner_jaxprs(equation) for inner in getattr(body, "jaxpr", body).eqns
        )
    return equation.primitive.name in _ELEMENTWISE


def _apply(equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
    """Apply one equation to vectors held as lists. If there is no rule for it, they are stacked into arrays."""
    name, params = equation.primitive.name, equation.params
    avals: list[Any] = [variable.aval for variable in equation.invars]
    shapes = [getattr(aval, "shape", ()) for aval in avals]
    shape: Any = getattr(equation.outvars[0].aval, "shape", ()) if equation.outvars else ()
    size = math.prod(shape)

    def coordinates(value: Any) -> list[Any]:
        return value if isinstance(value, list) else _columns(jnp.ravel(value)) if jnp.ndim(value) else [value]

    def on_scalars(*scalars: Any) -> Any:
        if name in _ELEMENTWISE:
            return equation.primitive.bind(*scalars, **params)
        # A custom derivative takes only the shapes that it was traced for. XLA drops the copies.
        return evaluate(equation, list(map(jnp.broadcast_to, scalars, shapes)))[0].ravel()[0]

    if _is_short(shape) and (name in _ELEMENTWISE or (size <= _MOST_HEADS and _is_elementwise(equation))):
        # A scalar is a list of one, and is repeated to the length of the result.
        vectors = [vector * (size // len(vector)) for vector in map(coordinates, inputs)]
        return [list(map(on_scalars, *vectors))]
    if (
        _is_short(shape)
        and name in ("broadcast_in_dim", "reshape", "squeeze")
        and (shapes[0] == () or _is_short(shapes[0]))
    ):
        return [coordinates(inputs[0]) * (size // math.prod(shapes[0]))]
    if inputs and all(len(each) == 1 and _is_short(each) for each in shapes):
        if name in _REDUCERS and params["axes"]:
            return [functools.reduce(_REDUCERS[name], coordinates(inputs[0]))]
        if name == "dot_general" and params["dimension_numbers"][0][0]:  # An axis is contracted: an inner product.
            return [functools.reduce(jnp.add, map(jnp.multiply, *map(coordinates, inputs)))]
        if name == "slice" and shape != (0,):
            (start,), (stop,), (step,) = params["start_indices"], params["limit_indices"], params["strides"] or (1,)
            return [coordinates(inputs[0])[start:stop:step]]
        if name == "squeeze" and not shape:
            return coordinates(inputs[0])
        if name == "concatenate" and _is_short(shape):
            return [[scalar for value in inputs for scalar in coordinates(value)]]
    if name == "stack" and len(shape) == 1 and _is_short(shape):
        return [inputs]
    return evaluate(equation, list(map(_joined, inputs, avals)))
