"""Trace a network once, and cut its jaxpr into the steps of a `Program`.

While the layers are traced, each aggregation is a primitive without an implementation. The jaxpr is then cut at the
operands of these primitives and at the end of each layer. What lies between two cuts is a function of one node.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, Primitive
from jax.interpreters import ad, batching

from jgnnlimit._core.aggregation import AggregationOp
from jgnnlimit._core.program import FEATURES, Program, Step
from jgnnlimit._core.traced import Code, constants_of, to_jaxpr
from jgnnlimit._jaxpr import computing, evaluate, inner_jaxprs, interpret
from jgnnlimit._pytree import PyTree


class NoFixedSteps(ValueError):
    """A layer's aggregations cannot be listed one after another."""


def _refuse(*_: object, **__: object) -> NoReturn:
    raise NoFixedSteps(
        "a layer aggregates inside a while_loop, a custom derivative or a gradient of its own, which has no limit "
        "here. Use a loop of a fixed length, and take derivatives inside the function that pair_mean is given"
    )


def _result_shape(sent: Any, *_: Any, aggregation: AggregationOp, layer: int) -> Any:
    return jax.core.ShapedArray((1 if aggregation.is_pooling else sent.shape[0], aggregation.width), aggregation.dtype)


def _one_by_one(operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> tuple[Array, int]:
    """Under a layer's own `vmap`, each member of the batch is an aggregation by itself."""
    pairs = list(zip(operands, axes, strict=True))
    size = next(operand.shape[axis] for operand, axis in pairs if axis is not None)
    members = [[x if axis is None else lax.index_in_dim(x, k, axis, False) for x, axis in pairs] for k in range(size)]
    return jnp.stack([_aggregate_p.bind(*member, **params) for member in members]), 0


_aggregate_p = Primitive("aggregate")
_aggregate_p.def_abstract_eval(_result_shape)
batching.primitive_batchers[_aggregate_p] = _one_by_one
ad.primitive_jvps[_aggregate_p] = _refuse


def record(layer: int, aggregation: AggregationOp, *operands: Array) -> Array:
    """What a `Neighborhood` aggregates with while it is traced."""
    return _aggregate_p.bind(*operands, aggregation=aggregation, layer=layer)


def trace_program(
    forward: Callable[[PyTree, Sequence[Any]], list[Array]],
    trainables: PyTree,
    inputs: Sequence[Any],
    *,
    one_node: bool,
) -> Program:
    """Trace `forward(trainables, inputs)`, which returns the features at each depth.

    `inputs` are the shapes of the latents, the noise and the features, or None. With `one_node` they have a single row,
    and the program then serves any number of nodes.
    """
    closed, _ = to_jaxpr(forward, trainables, inputs)
    if any(map(_hides_aggregation, closed.jaxpr.eqns)):
        with jax.disable_jit():  # This writes loops of a fixed length out in full.
            nested, _ = to_jaxpr(forward, trainables, inputs)
        closed, _ = to_jaxpr(lambda *args: interpret(nested, jax.tree.leaves(args), _inline), trainables, inputs)
    jaxpr, parameters = closed.jaxpr, jax.tree.leaves(trainables)
    given = [index for index, shape in enumerate(inputs) if shape is not None]  # Of LATENTS, NOISE and FEATURES.
    shared = [*jaxpr.constvars, *jaxpr.invars[: len(parameters)]]
    numbers = {variable: index for index, variable in enumerate(shared, FEATURES + 1)}
    numbers |= dict(zip(jaxpr.invars[len(parameters) :], given, strict=True))
    cutter = _Cutter(jaxpr, numbers, FEATURES + 1 + len(shared), set(given) if one_node else None)
    outputs, widths = cutter.cut_all(), tuple(variable.aval.shape[1] for variable in jaxpr.outvars)
    per_node = frozenset(cutter.per_node or ())
    return Program(tuple(constants_of(closed)), tuple(parameters), tuple(cutter.steps), outputs, widths, per_node)


def _hides_aggregation(equation: JaxprEqn) -> bool:
    """Whether an aggregation lies inside this equation's body, where the jaxpr cannot be cut."""
    nested = [inner for body in inner_jaxprs(equation) for inner in getattr(body, "jaxpr", body).eqns]
    return any(inner.primitive is _aggregate_p or _hides_aggregation(inner) for inner in nested)


def _inline(equation: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
    """Evaluate an equation so that any aggregations in its body come out to the top level."""
    if not _hides_aggregation(equation):
        return evaluate(equation, inputs)
    if equation.primitive.name == "cond":  # As under vmap, all branches are computed.
        chosen, *operands = inputs
        results = [interpret(branch, operands, _inline) for branch in equation.params["branches"]]
        return [lax.select_n(chosen, *cases) for cases in zip(*results, strict=True)]
    if equation.primitive.name.startswith(("remat", "checkpoint")):
        return interpret(equation.params["jaxpr"], inputs, _inline)
    _refuse()


class _Cutter:
    """Goes through a jaxpr's equations in order, and groups them into steps.

    `numbers` maps each variable that is a value of the program so far to its number, and the steps' outputs are
    numbered from `first`. `per_node` holds the numbers of the values that differ between nodes, or is None if the
    jaxpr was traced on all rows of a graph at once.
    """

    def __init__(self, jaxpr: Any, numbers: dict[Any, int], first: int, per_node: set[int] | None) -> None:
        self.jaxpr, self.numbers, self.first, self.per_node = jaxpr, numbers, first, per_node
        self.steps: list[Step] = []
        self.equations: list[JaxprEqn] = []  # The equations so far, other than aggregations.

    def cut_all(self) -> tuple[int, ...]:
        """Write the steps, and return the numbers of the outputs."""
        outputs = self.jaxpr.outvars
        for equation in self.jaxpr.eqns:
            if equation.primitive is _aggregate_p:
                self._add_aggregation(equation)
                continue
            self.equations.append(equation)
            for variable in equation.outvars:
                if variable in outputs:  # Output 0 is the signal's, which counts as layer -1.
                    self._value_of(variable, outputs.index(variable) - 1)
        return tuple(self.numbers[variable] for variable in outputs)

    def _add_aggregation(self, equation: JaxprEqn) -> None:
        aggregation, layer = equation.params["aggregation"], equation.params["layer"]
        inputs = tuple(self._value_of(variable, layer) for variable in equation.invars)
        if self.per_node is not None:  # Data flow says which operands vary, whether they were passed or closed over.
            aggregation = dataclasses.replace(aggregation, own=tuple(index in self.per_node for index in inputs[1:]))
        self.numbers[equation.outvars[0]] = self._add(aggregation, inputs, layer, varies=not aggregation.is_pooling)

    def _value_of(self, variable: Any, layer: int) -> int:
        """The number of a variable, which gets a step of its own if it has none."""
        if not isinstance(variable, Literal) and variable in self.numbers:
            return self.numbers[variable]
        equations, read = computing(self.equations, [variable], self.numbers)
        # This step has taken the equations without results, such as prints, and no later step may repeat them.
        self.equations = [equation for equation in self.equations if equation.outvars]
        jaxpr = self.jaxpr.replace(constvars=[], invars=read, outvars=[variable], eqns=equations)
        inputs = tuple(self.numbers[variable] for variable in read)
        varies = self.per_node is not None and not self.per_node.isdisjoint(inputs)
        single_array = jax.tree.structure(0)
        number = self._add(Code(jaxpr, single_array), inputs, layer, varies=varies)
        if not isinstance(variable, Literal):
            self.numbers[variable] = number
        return number

    def _add(self, operation: Code | AggregationOp, inputs: tuple[int, ...], layer: int, *, varies: bool) -> int:
        number = self.first + len(self.steps)
        self.steps.append(Step(number, operation, inputs, layer))
        if varies and self.per_node is not None:
            self.per_node.add(number)
        return number
