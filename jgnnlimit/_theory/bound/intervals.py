"""Interval arithmetic on traced functions, with Lipschitz bounds carried channel by channel.

A function is traced, and each primitive is replaced by a rule on `Interval`s. An interval describes two runs of the
function at once: it bounds their values, and the gap between them. If the inputs' gap is the error of a graph's
features, the output's gap is the error that it leads to. If the inputs' gap is 1, it is a Lipschitz constant.

Only continuous primitives have rules, so whatever this returns is proved, up to the rounding of float64.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn
from numpy.typing import ArrayLike
from scipy.special import expit

from jgnnlimit._jaxpr import REARRANGEMENTS, evaluate, interpret


class Interval(NamedTuple):
    """Two arrays lie in [low, high], and differ by at most `gap`."""

    low: np.ndarray
    high: np.ndarray
    gap: np.ndarray

    @property
    def magnitude(self) -> np.ndarray:
        """The largest absolute value."""
        return np.maximum(np.abs(self.low), np.abs(self.high))

    @property
    def least(self) -> np.ndarray:
        """The smallest absolute value."""
        return np.maximum(np.maximum(self.low, -self.high), 0)


def between(low: float, high: float) -> Interval:
    """Enclose a number that is the same in both runs."""
    return Interval(np.asarray(low, float), np.asarray(high, float), np.zeros(()))


def hull(parts: Sequence[Interval], gap: float) -> Interval:
    """The smallest interval that holds all the parts, with the given gap."""
    low, high = np.min([x.low for x in parts], 0), np.max([x.high for x in parts], 0)
    return Interval(low, high, np.full_like(low, gap))


class Unsupported(Exception):
    """A function uses a primitive that has no rule."""


def enclose(function: Callable[..., Array], *inputs: Interval) -> Interval:
    """Enclose a function's output over the given inputs."""
    closed = jax.make_jaxpr(lambda *args: function(*args))(*[np.zeros(np.shape(x.low)) for x in inputs])
    with np.errstate(all="ignore"):
        return _lift(interpret(closed, inputs, _apply)[0])


def times(a: ArrayLike, b: ArrayLike) -> np.ndarray:
    """A product in which 0 · inf is 0, as inf stands for a finite value with no known bound."""
    with np.errstate(invalid="ignore"):
        return np.where(np.equal(a, 0) | np.equal(b, 0), 0.0, np.multiply(a, b))


def _lift(value: Interval | ArrayLike) -> Interval:
    if isinstance(value, Interval):
        return value
    array = np.asarray(value, float)
    return Interval(array, array, np.zeros_like(array))


def multiply(a: Interval, b: Interval) -> Interval:
    corners = np.array([times(x, y) for x in (a.low, a.high) for y in (b.low, b.high)])
    return Interval(corners.min(0), corners.max(0), times(a.gap, b.magnitude) + times(a.magnitude, b.gap))


def add(a: Interval, b: Interval) -> Interval:
    return Interval(a.low + b.low, a.high + b.high, a.gap + b.gap)


def _negate(a: Interval) -> Interval:
    return Interval(-a.high, -a.low, a.gap)


def _increasing(
    function: Callable[[np.ndarray], np.ndarray], slope: Callable[[Interval], np.ndarray]
) -> Callable[[Interval], Interval]:
    """The rule for an increasing function, whose derivative on an interval is at most `slope` of that interval."""
    # The absolute value is for a slope at -0.0, which is -inf.
    return lambda a: Interval(function(a.low), function(a.high), times(np.abs(slope(a)), a.gap))


def _absolute(a: Interval) -> Interval:
    return Interval(a.least, a.magnitude, a.gap)


def _reciprocal(a: Interval) -> Interval:
    if (a.least == 0).any():
        raise Unsupported("a division by something that may be 0")
    return Interval(1 / a.high, 1 / a.low, a.gap / a.least**2)


def _power(a: Interval, exponent: int) -> Interval:
    if exponent < 0:
        return _reciprocal(_power(a, -exponent))
    rule = _increasing(lambda x: x**exponent, lambda base: exponent * base.magnitude ** max(exponent - 1, 0))
    return rule(a if exponent % 2 else _absolute(a))  # An even power increases with the absolute value.


def _sine(a: Interval) -> Interval:
    def reaches(phase: float) -> np.ndarray:
        return np.ceil((a.low - phase) / (2 * np.pi)) <= np.floor((a.high - phase) / (2 * np.pi))

    ends = np.sin([a.low, a.high])  # An infinite end reaches both extremes.
    return Interval(np.where(reaches(-np.pi / 2), -1, ends.min(0)), np.where(reaches(np.pi / 2), 1, ends.max(0)), a.gap)


def _maximum(a: Interval, b: Interval) -> Interval:
    """An argument that is always the smaller one does not pass on its gap."""
    gap = np.maximum(np.where(a.high < b.low, 0, a.gap), np.where(b.high < a.low, 0, b.gap))
    return Interval(np.maximum(a.low, b.low), np.maximum(a.high, b.high), gap)


def _dot(a: Interval, b: Interval, dimension_numbers: jax.lax.DotDimensionNumbers) -> Interval:
    """Multiply all pairs of entries by broadcasting, with the contracted axis first, and sum over that axis."""
    (left, right), (batch, _) = dimension_numbers
    if batch or len(left) != 1:
        raise Unsupported("a batched matrix product")
    for_axes_of_a, for_axes_of_b = [None] * (a.low.ndim - 1), [None] * (b.low.ndim - 1)
    a = Interval(*(np.moveaxis(x, left[0], 0)[(..., *for_axes_of_b)] for x in a))
    b = Interval(*(np.moveaxis(x, right[0], 0)[(slice(None), *for_axes_of_a)] for x in b))
    return Interval(*(x.sum(0) for x in multiply(a, b)))


_RULES: dict[str, Callable[..., Interval]] = {
    "abs": _absolute,
    "add": add,
    "cos": lambda a: _sine(add(a, _lift(np.pi / 2))),
    "div": lambda a, b: multiply(a, _reciprocal(b)),
    "exp": _increasing(np.exp, lambda a: np.exp(a.high)),
    "log": _increasing(np.log, lambda a: 1 / a.low),
    "logistic": _increasing(expit, lambda a: expit(a.least) * expit(-a.least)),
    "max": _maximum,
    "min": lambda a, b: _negate(_maximum(_negate(a), _negate(b))),
    "mul": multiply,
    "neg": _negate,
    "sin": _sine,
    "sqrt": _increasing(np.sqrt, lambda a: 0.5 / np.sqrt(a.low)),
    "square": lambda a: _power(a, 2),
    "sub": lambda a, b: add(a, _negate(b)),
    "tanh": _increasing(np.tanh, lambda a: 1 / np.cosh(a.least) ** 2),
}


def _apply(equation: JaxprEqn, inputs: list[Interval | Array]) -> Sequence[Interval | Array]:
    """Apply one equation of a jaxpr. It runs as usual if none of its inputs is an interval."""
    name, params = equation.primitive.name, equation.params
    if not any(isinstance(x, Interval) for x in inputs):
        return evaluate(equation, inputs)
    if name == "custom_jvp_call":
        return interpret(params["call_jaxpr"], inputs, _apply)
    args = [_lift(x) for x in inputs]
    if name in REARRANGEMENTS:
        # JAX could round the bounds to float32, so it rearranges their indices instead.
        starts = np.cumsum([0, *(x.low.size for x in args)])
        indices = [np.arange(starts[k], starts[k + 1], dtype="int32").reshape(x.low.shape) for k, x in enumerate(args)]
        moved = equation.primitive.bind(*indices, **params)
        results = moved if isinstance(moved, list | tuple) else [moved]
        flat_fields = [np.concatenate([np.ravel(x) for x in field]) for field in zip(*args, strict=True)]
        return [Interval(*(field[np.asarray(index)] for field in flat_fields)) for index in results]
    if name == "convert_element_type" and params["new_dtype"] in (np.float32, np.float64):
        out = args[0]
    elif name == "dot_general":
        out = _dot(args[0], args[1], params["dimension_numbers"])
    elif name == "reduce_sum":
        out = Interval(*(x.sum(tuple(params["axes"])) for x in args[0]))
    elif name == "integer_pow":
        out = _power(args[0], params["y"])
    elif name in _RULES:
        out = _RULES[name](*args)
    else:
        raise Unsupported(f"the operation '{name}'")
    if np.isnan(out).any():
        raise Unsupported(f"'{name}' where it may be undefined")
    return [Interval(*(np.broadcast_to(x, equation.outvars[0].aval.shape) for x in out))]  # type: ignore[attr-defined]
