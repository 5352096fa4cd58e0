"""What the traced code of a weight tells, and no sample of its values can.

A spike on a handful of pairs escapes any sample. But it has to be written down somehow: with a jump, with a pole, or
with a function that is flat on the sample, such as exp(-u) or max(1 - u, 0), and is fed with something steep. Jumps
show in the code, and poles in the range of a denominator. To see a steep argument, each such function is made to leak:
a small share of its argument is added to its result. That changes an ordinary weight little, and a spike's by far.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Literal

from jgnnlimit._jaxpr import REARRANGEMENTS, evaluate, interpret
from jgnnlimit._pytree import PyTree
from jgnnlimit._reductions.tiles import take

_NEVER_FLAT = REARRANGEMENTS.union(
    """abs add add_any and convert_element_type div dot_general integer_pow log log1p mul neg not or pad reduce_prod
    reduce_sum rsqrt sqrt square stop_gradient sub xor""".split()  # noqa: SIM905
)
_MAY_BE_FLAT = {"atan", "cos", "erf", "erfc", "exp", "exp2", "expm1", "logistic", "max", "min", "pow", "sin", "tanh"}
_STEEPEST = 4096  # A Gaussian as steep as this has too high a rank anyway, unless it is in one dimension.
_LARGEST_TABLE = 1024  # A sample reaches every row and column of a table with so many entries.


class _Value(NamedTuple):
    array: Any
    sides: frozenset[int] = frozenset()  # 0 if it reads the target, and 1 if it reads the source.


def _follow(weight: Callable[..., PyTree], pair: PyTree, on_pair: Callable[..., Any]) -> list[Any]:
    """Run the weight. `on_pair(equation, inputs, result)` sees each step that reads both nodes, and may change it."""

    def apply(equation: JaxprEqn, inputs: list[Any]) -> list[_Value]:
        if equation.primitive.name == "custom_jvp_call":
            return interpret(equation.params["call_jaxpr"], inputs, apply)
        inputs = [each if isinstance(each, _Value) else _Value(each) for each in inputs]
        sides = frozenset().union(*(each.sides for each in inputs))
        results = evaluate(equation, [each.array for each in inputs])
        return [_Value(on_pair(equation, inputs, result) if len(sides) == 2 else result, sides) for result in results]

    nodes = [_Value(leaf, frozenset({side})) for side in range(2) for leaf in jax.tree.leaves(pair[side])]
    closed = jax.make_jaxpr(lambda *pair: weight(*pair))(*pair)
    return [each.array if isinstance(each, _Value) else each for each in interpret(closed, nodes, apply)]


def may_jump(weight: Callable[..., PyTree], targets: PyTree, sources: PyTree) -> bool:
    """Whether the weight may jump along a curve of pairs. A step in one node alone, or a kink, is no such jump."""
    signs, jumps = [], []

    def note(equation: JaxprEqn, inputs: list[_Value], result: Any) -> Any:
        name, (first, *others), last = equation.primitive.name, [each.array for each in inputs], equation.invars[-1]
        tested = [value for sign, value in signs if any(sign is each.array for each in inputs)]
        if name in ("ge", "gt", "le", "lt") and isinstance(last, Literal) and last.val == 0:
            signs.append((result, first))
            is_continuous = True
        elif tested:  # The sign of u may only choose between u and something else, as in a leaky ReLU.
            is_continuous = name == "select_n" and any(case is tested[0] for case in others)
        elif name in ("eq", "ne"):  # A test for NaN compares a value with itself.
            is_continuous = first is others[0] or jnp.issubdtype(jnp.result_type(first), bool)
        elif name in ("gather", "dynamic_slice"):
            is_continuous = jnp.size(first) <= _LARGEST_TABLE
        else:
            is_rounding = _is_float(first) and not _is_float(result)
            is_continuous = name in (*_NEVER_FLAT, *_MAY_BE_FLAT, "select_n") and not is_rounding
        jumps.append(not is_continuous)
        return result

    jax.eval_shape(lambda pair: _follow(weight, take(pair, 0), note), (targets, sources))
    return any(jumps)


def is_steep(weight: Callable[..., Array], targets: PyTree, sources: PyTree) -> Array:
    """Whether the weight, as these targets and sources show it, could rise to a spike between other ones."""

    def on_one(*pair: PyTree) -> tuple[Array, list[Array]]:
        leaks, denominators = [], []

        def leak(equation: JaxprEqn, inputs: list[_Value], result: Any) -> Any:
            name, divisor = equation.primitive.name, inputs[equation.primitive.name == "div"]
            if name in ("div", "integer_pow", "pow", "rsqrt") and len(divisor.sides) == 2:
                power = inputs[1].array if name == "pow" else equation.params.get("y", -1)
                denominators.append(jnp.where(power < 0, jnp.abs(divisor.array), 1))
            is_kink = name == "select_n" and len(inputs[0].sides) == 2
            if not ((is_kink or name in _MAY_BE_FLAT) and _is_float(result)):
                return result
            leaks.append(sum(jnp.abs(each.array) for each in inputs if len(each.sides) == 2 and _is_float(each.array)))
            # Each leak has another size, so that those of two terms do not cancel.
            return result + leaks[-1] * (0.5 + 1 / len(leaks)) / _STEEPEST

        return _follow(weight, pair, leak)[0], denominators

    def on_all(function: Callable[..., PyTree]) -> Any:
        return jax.vmap(jax.vmap(function, (None, 0)), (0, None))(targets, sources)

    weights, (leaky, denominators) = on_all(weight), on_all(on_one)
    largest = weights.max(1, keepdims=True)  # A target that is far from all others is held to the others' weights.
    checks = [jnp.abs(leaky - weights) <= jnp.maximum(largest, jnp.median(largest))]
    checks += [values <= _STEEPEST * values.min((0, 1)) for values in denominators]
    return ~jnp.stack([check.all() for check in checks]).all()


def attributes(weight: Callable[..., Array], targets: PyTree, sources: PyTree, side: int) -> list[Array]:
    """The last values that the weight computes from a target alone (side 0), or from a source alone (side 1).

    Nodes that agree in these have the same weights. So a group that the weight sets apart, however small, shows here.
    """
    first = take((targets, sources), 0)

    def of_node(node: PyTree) -> list[Array]:
        found = {}

        def note(_: JaxprEqn, inputs: list[_Value], result: Any) -> Any:
            found.update({id(each.array): each.array for each in inputs if each.sides == {side}})
            return result

        _follow(weight, (*first[:side], node, *first[side + 1 :]), note)
        return sorted(found.values(), key=jnp.size)

    return jax.vmap(of_node)((targets, sources)[side])  # type: ignore[no-any-return]


def _is_float(value: Any) -> bool:
    return bool(jnp.issubdtype(jnp.result_type(value), jnp.floating))
