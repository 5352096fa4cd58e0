"""What the traced code of a weight tells, and no sample of its values can.

A spike on a handful of pairs escapes any sample. But it has to be written down somehow: with a jump, a pole, a high
power, or a function that is flat on the sample, such as exp(-u) or max(1 - u, 0), and is fed with something steep.
Jumps and powers show in the code, and poles in the range of a denominator, on the sample and at distance 0. To see a
steep argument, each such function is made to leak: a small share of its argument is added to its result. That changes
an ordinary weight little, and a spike's by far.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jgnnlimit._jaxpr import REARRANGEMENTS, evaluate, interpret
from jgnnlimit._pytree import PyTree
from jgnnlimit._reductions.tiles import take

_NEVER_FLAT = REARRANGEMENTS.union(
    """acos acosh add add_any and asin asinh atanh convert_element_type cos cosh cumsum div dot_general integer_pow log
    log1p mul neg not or pad reduce_prod reduce_sum rsqrt sin sinh sqrt square stop_gradient sub xor""".split()  # noqa: SIM905
)
_FLAT_TAILS = {"atan", "erf", "erfc", "exp", "exp2", "expm1", "logistic", "tanh"}
_MAY_BE_FLAT = _FLAT_TAILS | {"abs", "max", "min", "pow"}
_COMPARISONS = {"ge", "gt", "le", "lt"}
_KEEP_ROOT = _COMPARISONS | {"broadcast_in_dim", "convert_element_type", "expm1", "max", "min", "mul", "select_n"}
_TAIL = 16  # From this argument on, a tail is lost in the rounding of float32.
_STEEPEST = 4096  # A Gaussian as steep as this has too high a rank anyway, unless it is in one dimension.
_LARGEST_TABLE = 1024  # A sample reaches every row and column of a table with so many entries.


class _Value(NamedTuple):
    array: Any
    sides: frozenset[int]  # 0 if it reads the target, and 1 if it reads the source.
    root: object  # Values share this token if they reach 0 together, as u and 0.2 u do. It is None for the constant 0.


def _constant(array: Any) -> _Value:
    is_zero = not (isinstance(array, Array) or np.nan_to_num(array).any())  # A NaN that marks bad input counts as 0.
    return _Value(array, frozenset(), None if is_zero else object())


def _roots(values: list[_Value]) -> set[object]:
    return {each.root for each in values} - {None}


def _root(name: str, inputs: list[_Value]) -> object:
    """The root of the result of this primitive. A factor that reads at most one node does not change it."""
    inputs = [each for each in inputs if name != "mul" or len(each.sides) == 2]
    roots = _roots(inputs)
    return next(iter(roots), None) if inputs and name in _KEEP_ROOT and len(roots) <= 1 else object()


def _follow(weight: Callable[..., PyTree], pair: PyTree, on_pair: Callable[..., Any]) -> list[Any]:
    """Run the weight. `on_pair(equation, inputs, result)` sees each step that reads both nodes, and may change it."""

    def apply(equation: JaxprEqn, inputs: list[Any]) -> list[_Value]:
        if equation.primitive.name == "custom_jvp_call":
            return interpret(equation.params["call_jaxpr"], inputs, apply)
        inputs = [each if isinstance(each, _Value) else _constant(each) for each in inputs]
        sides = frozenset().union(*(each.sides for each in inputs))
        results = evaluate(equation, [each.array for each in inputs])
        results = [on_pair(equation, inputs, result) if len(sides) == 2 else result for result in results]
        return [_Value(result, sides, _root(equation.primitive.name, inputs)) for result in results]

    nodes = [_Value(leaf, frozenset({side}), object()) for side in range(2) for leaf in jax.tree.leaves(pair[side])]
    closed = jax.make_jaxpr(lambda *pair: weight(*pair))(*pair)
    return [each.array if isinstance(each, _Value) else each for each in interpret(closed, nodes, apply)]


def may_jump(weight: Callable[..., PyTree], targets: PyTree, sources: PyTree) -> bool:
    """Whether the weight may jump along a curve of pairs. A step in one node alone, or a kink, is no such jump."""
    signs, jumps = [], []

    def note(equation: JaxprEqn, inputs: list[_Value], result: Any) -> Any:
        name, (first, *others) = equation.primitive.name, [each.array for each in inputs]
        if name in _COMPARISONS and inputs[1].root is None:
            signs.append(result)
            is_continuous = True
        elif any(sign is each.array for sign in signs for each in inputs):
            # The sign of u may only choose among values that are 0 where u is, as in a leaky ReLU, or wrap an index.
            is_index = name == "select_n" and not _is_float(result) and inputs[1].root is inputs[0].root
            is_continuous = is_index or (name == "select_n" and len(_roots(inputs)) == 1)
        elif name in ("eq", "ne"):  # A test for NaN compares a value with itself.
            is_continuous = first is others[0] or jnp.issubdtype(jnp.result_type(first), bool)
        elif name in ("gather", "dynamic_slice"):
            is_continuous = jnp.size(first) <= _LARGEST_TABLE
        else:
            is_rounding = _is_float(first) and not _is_float(result)
            is_continuous = name in (*_NEVER_FLAT, *_MAY_BE_FLAT, "select_n") and not is_rounding
        jumps.append(not is_continuous or jnp.iscomplexobj(result))  # Only real values are followed.
        return result

    jax.eval_shape(lambda pair: _follow(weight, take(pair, 0), note), (targets, sources))
    return any(jumps)


def is_steep(weight: Callable[..., Array], targets: PyTree, sources: PyTree) -> Array:
    """Whether the weight, as these targets and sources show it, could rise to a spike between other ones."""

    def on_all(function: Callable[..., PyTree]) -> Any:
        return jax.vmap(jax.vmap(function, (None, 0)), (0, None))(targets, sources)

    weights = on_all(weight)
    leaky, powers = on_all(lambda *pair: _with_powers(weight, pair, _leaking()))
    _, at_contact = on_all(lambda *pair: _with_powers(weight, pair, _at_contact()))
    largest = weights.max(1, keepdims=True)  # A target that is far from all others is held to the others' weights.
    checks = [jnp.abs(leaky - weights) <= jnp.maximum(largest, jnp.median(largest))]
    for (values, exponent, is_log), (closest, *_) in zip(powers, at_contact, strict=True):
        least = values.min((0, 1))
        # A wide range is no sign of a pole if all rows and columns reach the same floor, as those of 1 + exp(u) do.
        has_floor = (jnp.vstack([values.min(0), values.min(1)]) / least <= 4).all()
        checks.append(has_floor | is_log | (values / least <= _STEEPEST))
        checks += [(closest / least) ** exponent <= _STEEPEST, jnp.abs(exponent) <= _STEEPEST]
    return ~jnp.stack([check.all() for check in checks]).all()


def _with_powers(weight: Callable[..., Array], pair: PyTree, change: Callable[..., Any]) -> tuple[Array, list[Any]]:
    """The changed weight, and each power's denominator (or 1), its exponent, and whether it is a logarithm.

    A division is the power -1. So is a logarithm, as exp(-ln u) is 1 / u, though ln w may well have a wide range.
    """
    powers = []

    def note(equation: JaxprEqn, inputs: list[_Value], result: Any) -> Any:
        name = equation.primitive.name
        base = inputs[1] if name == "div" else inputs[0]
        if name in ("div", "integer_pow", "log", "log1p", "pow", "rsqrt") and len(base.sides) == 2:
            exponent = inputs[1].array if name == "pow" else equation.params.get("y", -0.5 if name == "rsqrt" else -1.0)
            denominator = jnp.where(exponent < 0, jnp.abs(base.array + (name == "log1p")), 1)
            powers.append(jnp.broadcast_arrays(denominator, exponent, name.startswith("log")))
        return change(equation, inputs, result)

    return _follow(weight, pair, note)[0], powers


def _leaking() -> Callable[..., Any]:
    """A change that adds a small share of its argument to each function that may be flat."""
    count = itertools.count(1)

    def change(equation: JaxprEqn, inputs: list[_Value], result: Any) -> Any:
        name = equation.primitive.name
        is_kink = name == "select_n" and len(inputs[0].sides) == 2
        if not ((is_kink or name in _MAY_BE_FLAT) and _is_float(result)):
            return result
        arguments = inputs[1:] if name == "pow" else inputs  # A power can be flat only in its exponent.
        size = sum(jnp.abs(each.array) for each in arguments if len(each.sides) == 2 and _is_float(each.array))
        leak = jnp.maximum(size - _TAIL, 0) if name in _FLAT_TAILS else size
        # Each leak has another share, so that those of two terms do not cancel.
        return result + leak * (0.5 + 1 / next(count)) / _STEEPEST

    return change


def _at_contact() -> Callable[..., Any]:
    """A change that sets distances to 0, which no sampled pair comes close to in many dimensions.

    A distance starts as a square or an absolute value. Later ones, as in (1 + |x - y|²)², are left alone.
    """
    reached: list[Any] = []

    def change(equation: JaxprEqn, inputs: list[_Value], result: Any) -> Any:
        name = equation.primitive.name
        is_square = inputs[0] is inputs[-1] if name in ("dot_general", "mul") else equation.params.get("y") == 2
        if any(value is each.array for value in reached for each in inputs):
            reached.append(result)
        elif is_square or name in ("abs", "square"):
            reached.append(result := jnp.zeros_like(result))
        return result

    return change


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
