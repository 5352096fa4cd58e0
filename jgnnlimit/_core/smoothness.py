"""How smooth a traced function is where one of its operations changes from one branch to another.

The name of an operation does not tell. A `where` jumps in a threshold, has a kink in `leaky_relu`, and the `max` in
`softplus` leaves no trace at all. So the function is run along random lines through the space of its inputs. Bisection
finds where the operation changes its branch, and the function's values and derivatives are compared on the two sides.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jgnnlimit._core.traced import ZERO_GUARD, Code
from jgnnlimit._jaxpr import evaluate, inner_jaxprs, interpret, is_float

JUMP, KINK, SMOOTH = 0, 1, math.inf  # How many derivatives of an integral are those of the sum over fixed nodes.
# What an operation may cause, and is taken to cause if no line finds it changing its branch.
_WORST: dict[str, float] = {"eq": SMOOTH, "ne": SMOOTH, "sqrt": SMOOTH}  # These mostly concern a single point.
_WORST |= dict.fromkeys(["argmax", "argmin", "ge", "gt", "le", "lt"], JUMP)
_WORST |= dict.fromkeys(["ceil", "convert_element_type", "floor", "rem", "round", "sign"], JUMP)
_WORST |= dict.fromkeys(["abs", "clamp", "max", "min", "cummax", "cummin", "reduce_max", "reduce_min", "top_k"], KINK)
_WORST |= {"sort": KINK}
# Which branch an operation is on, from its operands. For the others their result tells that, unless they are kinks.
_BRANCH: dict[str, Callable[..., Array]] = {
    "abs": lambda x: x > 0,
    "max": jnp.greater,
    "min": jnp.greater,
    "rem": jnp.floor_divide,
    "sqrt": lambda x: x == 0,
}
_LINES, _HALVINGS = 64, 24
_TOLERANCES = 1e-4, 1e-3, 1e-2  # For the value and two derivatives, relative to their sizes along the line.


def branches(equation: JaxprEqn) -> Iterator[str]:
    """The operations on floats in this equation, or in its body, that have more than one formula."""
    if ZERO_GUARD in str(equation.source_info.name_stack):
        return
    for body in inner_jaxprs(equation):
        for inner in getattr(body, "jaxpr", body).eqns:
            yield from branches(inner)
    name = equation.primitive.name
    is_float_cast = name == "convert_element_type" and is_float(equation.outvars[0])
    if name in _WORST and any(map(is_float, equation.invars)) and not is_float_cast:
        yield name


def least_order(code: Code, names: Sequence[str]) -> float:
    """An order that these `branches` have without a trial. A quotient such as x / |x| turns a kink into a jump."""
    is_continuous = all(_WORST[name] == KINK or name == "sqrt" for name in names)
    return KINK if is_continuous and "div" not in code.operations else JUMP


def has_kink(code: Code) -> bool:
    """Whether the function is continuous somewhere that its slope is not."""
    found, varying = [], (True,) * len(code.jaxpr.invars)

    def note(equation: JaxprEqn, inputs: list[Any]) -> list[None]:
        if names := tuple(branches(equation)):
            found.append(names)
        return [None] * len(equation.outvars)

    interpret(code.jaxpr, varying, note)
    return any(order(code, position, names, varying) == KINK for position, names in enumerate(found))


@functools.lru_cache(1024)
def order(code: Code, position: int, names: tuple[str, ...], varying: tuple[bool, ...]) -> float:
    """JUMP, KINK, 2 or SMOOTH, for the equation at this `position` among those with `branches`, which are its `names`.

    `varying` says which inputs depend on the point that is integrated over.
    """
    rng, variables = np.random.default_rng(0), code.jaxpr.invars
    sizes = 10 ** rng.uniform(-1.5, 2, _LINES)

    def random_point(aval: Any) -> np.ndarray:
        """Every other line has only positive numbers, for a logarithm or a root."""
        values = rng.uniform(-1, 1, (*aval.shape, _LINES)) * sizes
        return np.moveaxis(np.where(np.arange(_LINES) % 2, values, abs(values)), -1, 0).astype(aval.dtype)

    starts, ends = ([random_point(each.aval) for each in variables if is_float(each)] for _ in range(2))

    def at(
        t: np.ndarray, starts: list[np.ndarray] = starts, ends: list[np.ndarray] = ends
    ) -> tuple[np.ndarray, np.ndarray]:
        with jax.core.eval_context():
            derivatives, states = jax.device_get(_along_lines(code, t.astype("float32"), starts, ends))
        return derivatives, states[position]

    low, high = np.zeros(_LINES), np.ones(_LINES)
    (at_start, first), (at_end, last) = at(low), at(high)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        has_changed = (at(middle)[1] != first).any(1)
        low, high = np.where(has_changed, low, middle), np.where(has_changed, middle, high)
    before, after = at(low)[0], at(high)[0]  # Their axes are the line, the derivative and the output.
    is_finite = np.isfinite(before + after + at_start + at_end).all(1)
    changes = (first != last).any(1)[:, None] & is_finite
    found = min(_WORST[name] for name in names)
    if changes.any() and all(name in _BRANCH or _WORST[name] != KINK for name in names):
        gaps, scales = abs(after - before), abs(before) + abs(after) + abs(at_start) + abs(at_end)
        differs = [
            (changes & (gaps[:, k] > _TOLERANCES[k] * scales[:, k:].sum(1) + 1e-30)).any() for k in range(gaps.shape[1])
        ]
        found = differs.index(True) if any(differs) else SMOOTH if len(differs) == len(_TOLERANCES) else KINK
    if names != ("sqrt",):
        return found
    # A distance has a cusp where the points meet, which no random line hits, and a guard may hide it from the root.
    flags = [flag for flag, variable in zip(varying, variables, strict=True) if is_float(variable)]
    mirrored = [-start if flag else start for start, flag in zip(starts, flags, strict=True)]
    (before, _), (_, is_zero), (after, _) = (at(np.full(_LINES, 0.5 + h), starts, mirrored) for h in (-1e-5, 0, 1e-5))
    gaps, scales = abs(after - before), (abs(before) + abs(after)).sum(1, keepdims=True)
    has_cusp = is_zero.all() or (gaps[:, 1:2] > _TOLERANCES[1] * scales + 1e-30).any()
    return min(found, KINK) if has_cusp else found


@jax.jit
def _along_lines(code: Code, t: Array, starts: list[Array], ends: list[Array]) -> tuple[Array, list[Array]]:
    """On each line: the outputs with two of their derivatives in t, and the branches that each equation is on."""

    def run(t: Array, starts: list[Array], ends: list[Array]) -> tuple[Array, list[Array]]:
        floats = (start + t.astype(start.dtype) * (end - start) for start, end in zip(starts, ends, strict=True))
        inputs = [next(floats) if is_float(each) else _stand_in(each.aval) for each in code.jaxpr.invars]
        states: list[Array] = []
        outputs = interpret(code.jaxpr, inputs, functools.partial(_noting, states))
        return _joined(outputs), states

    def with_derivatives(t: Array, starts: list[Array], ends: list[Array]) -> tuple[Array, list[Array]]:
        def with_slope(t: Array) -> tuple[Array, Array]:
            return jax.jvp(lambda t: run(t, starts, ends)[0], (t,), (jnp.ones_like(t),))

        values, states = run(t, starts, ends)
        if "custom_vjp_call" in code.operations:  # It has no forward derivative.
            return values[None], states
        return jnp.stack([values, *jax.jvp(with_slope, (t,), (jnp.ones_like(t),))[1]]), states

    return jax.vmap(with_derivatives)(t, starts, ends)


def _noting(states: list[Array], equation: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
    """Evaluate an equation, and if it has `branches`, append to `states` which of them it is on."""
    outputs, name = evaluate(equation, inputs), equation.primitive.name
    if not any(branches(equation)):
        return outputs
    inner: list[Array] = []
    if name in ("custom_jvp_call", "custom_vjp_call"):
        interpret(equation.params["call_jaxpr"], inputs, functools.partial(_noting, inner))
    elif name in _BRANCH or _WORST.get(name, KINK) != KINK:
        inner = [_BRANCH[name](*inputs)] if name in _BRANCH else list(outputs)
    states.append(_joined(inner))
    return outputs


def _joined(arrays: Sequence[Any]) -> Array:
    return jnp.concatenate([jnp.zeros(0), *(jnp.ravel(array).astype(float) for array in arrays)])


def _stand_in(aval: Any) -> Array:
    is_key = jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)
    return jnp.broadcast_to(jax.random.key(0), aval.shape) if is_key else jnp.zeros(aval.shape, aval.dtype)
