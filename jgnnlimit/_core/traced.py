"""A user's function as JAX traced it, so that its Python never has to run again.

JAX knows a function by its identity. It reuses compiled code after a value that the function reads has changed, and
compiles a new `lambda` although its body is an old one. So no compiled code here takes a user's function. It takes the
function's `Code`, which is equal to any other that computes the same, and takes the arrays that it reads as arguments.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jgnnlimit._jaxpr import REARRANGEMENTS, evaluate, inner_jaxprs, interpret
from jgnnlimit._pytree import PyTree, PyTreeObject

# The name of a scope in which the package only guards a smooth formula against 0 / 0.
ZERO_GUARD = "zero_guard"
# Operations that put no jump, kink or infinite slope into a function.
_ANALYTIC = REARRANGEMENTS.union(
    """add add_any closed_call cos cosh custom_jvp_call div dot_general erf erfc exp exp2 expm1 integer_pow iota jit log
    log1p logistic mul neg reduce_prod reduce_sum reshard sin sinh square stop_gradient sub tanh""".split()  # noqa: SIM905
)
_JUMPS = frozenset({"argmax", "argmin", "ceil", "convert_element_type", "eq", "floor", "ge", "gt", "le", "lt", "ne"})
_JUMPS |= {"rem", "round", "sign"}
# Operations that cannot turn bounded values into unbounded ones.
_BOUNDED = (_ANALYTIC - {"div", "log", "log1p"}) | _JUMPS
_BOUNDED |= frozenset(
    """abs and clamp custom_vjp_call dynamic_slice gather max min not or pad reduce_and reduce_max reduce_min reduce_or
    select_n sort sqrt""".split()  # noqa: SIM905
)
_CUSTOM_DERIVATIVES = "custom_jvp_call", "custom_vjp_call"


@jax.tree_util.register_static
class Code:
    """A jaxpr without constants, which returns the pytree `structure`.

    Two are equal if they compute the same. `formula` describes the operations alone, and leaves out what can be
    compared only by identity, such as a callback.
    """

    def __init__(self, jaxpr: Jaxpr, structure: Any) -> None:
        self.jaxpr, self.structure = jaxpr, structure
        self.formula = tuple(_describe(jaxpr, _formula_part))
        self._identity = self.formula, tuple(_describe(jaxpr, _opaque_part)), structure
        self._hash = hash(self._identity)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Code) and self._identity == other._identity)

    def __call__(self, *arguments: Any) -> PyTree:
        cast = [fitted(value, variable.aval) for value, variable in zip(arguments, self.jaxpr.invars, strict=True)]
        return jax.tree.unflatten(self.structure, jax.core.eval_jaxpr(self.jaxpr, [], *cast))

    @functools.cached_property
    def operations(self) -> frozenset[str]:
        return frozenset(_operations(self.jaxpr))

    @functools.cached_property
    def with_true_slope(self) -> "Code":
        """The same function without `stop_gradient`, which would halt a climb towards a supremum."""
        if "stop_gradient" not in self.operations:
            return self

        def apply(equation: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
            return inputs if equation.primitive.name == "stop_gradient" else evaluate(equation, inputs)

        shapes = [jax.ShapeDtypeStruct(variable.aval.shape, variable.aval.dtype) for variable in self.jaxpr.invars]  # type: ignore[attr-defined]
        return Code(to_jaxpr(lambda *inputs: interpret(self.jaxpr, inputs, apply), *shapes)[0].jaxpr, self.structure)


def is_analytic(codes: Iterable[Code]) -> bool:
    """Whether the functions are certain to have derivatives of all orders wherever they are finite."""
    return all(code.operations <= _ANALYTIC for code in codes)


def stays_bounded(codes: Iterable[Code]) -> bool:
    """Whether the functions are certain to be bounded on bounded arguments."""
    return all(code.operations <= _BOUNDED for code in codes)


def may_jump(codes: Iterable[Code]) -> bool:
    """Whether one of the functions has an operation that can be discontinuous."""
    return any(code.operations & _JUMPS for code in codes)


class Traced(PyTreeObject):
    """A function of arrays of fixed shapes. `parameters` are its leaves, and `constants` the arrays it closed over."""

    def __init__(self, code: Code, constants: Sequence[Any], parameters: Sequence[Any]) -> None:
        self.code, self.constants, self.parameters = code, tuple(constants), tuple(parameters)

    def __call__(self, *arguments: Any) -> PyTree:
        return self.code(*self.constants, *self.parameters, *arguments)


def trace(function: PyTree, *arguments: Any) -> Traced:
    """Trace a callable pytree on arrays of the shapes of `arguments`."""
    closed, structure = to_jaxpr(lambda function, *arguments: function(*arguments), function, *arguments)
    inputs = [*closed.jaxpr.constvars, *closed.jaxpr.invars]
    code = Code(closed.jaxpr.replace(constvars=[], invars=inputs), structure)
    return Traced(code, constants_of(closed), jax.tree.leaves(function))


def to_jaxpr(function: Callable[..., PyTree], *arguments: PyTree) -> tuple[Any, Any]:
    """The closed jaxpr of a function as it computes now, and the structure of its result."""
    # On a GPU the default precision rounds products to ten bits, more than the errors being measured.
    with jax.default_matmul_precision("highest"):
        # For a function that it has seen, JAX would return the trace that it made before.
        closed, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*arguments)
    return closed, jax.tree.structure(shapes)


def constants_of(closed: Any) -> list[Any]:
    """The arrays that a function closed over. NumPy's are copied, as their owner may change them in place."""
    return [value if isinstance(value, jax.Array) else np.array(value) for value in closed.consts]


def digest(value: Any) -> Hashable:
    """A hashable summary of an array's contents, or None for a tracer."""
    if isinstance(value, jax.core.Tracer):
        return None
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        with jax.core.eval_context():
            value = jax.random.key_data(value)
    array = np.asarray(value)
    return array.shape, array.dtype, hash(array.tobytes())


def fitted(value: Any, expected: Any) -> Any:
    """Cast and reshape a value to the type that a jaxpr was traced for, as it takes no other."""
    value = value if jnp.result_type(value) == expected.dtype else jnp.asarray(value, expected.dtype)
    return value if jnp.shape(value) == expected.shape else jnp.reshape(value, expected.shape)


def _operations(jaxpr: Jaxpr) -> Iterator[str]:
    """The names of a jaxpr's primitives, without those that do not affect its smoothness."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        is_float_cast = name == "convert_element_type" and np.dtype(equation.params["new_dtype"]).kind == "f"
        if not (is_float_cast or ZERO_GUARD in str(equation.source_info.name_stack)):
            yield _plain_name(equation)
            for inner in inner_jaxprs(equation):
                yield from _operations(getattr(inner, "jaxpr", inner))


def _plain_name(equation: JaxprEqn) -> str:
    """A division by a number is a product, and a negative power is a division."""
    name = equation.primitive.name
    if name == "div" and isinstance(equation.invars[1], Literal):
        return "mul"
    return "div" if name == "integer_pow" and equation.params["y"] < 0 else name


def _describe(closed: Any, part: Callable[[JaxprEqn, Callable[[Any], Hashable]], Hashable]) -> Iterator[Hashable]:
    """A jaxpr as a sequence of hashable values, with its variables numbered, and `part` for each equation."""
    jaxpr = getattr(closed, "jaxpr", closed)
    numbers: dict[Any, int] = {}

    def name(variable: Any) -> Hashable:
        if isinstance(variable, Literal):
            return digest(variable.val)
        return numbers.setdefault(variable, len(numbers)), variable.aval.str_short()

    yield *map(digest, getattr(closed, "consts", ())), *map(name, [*jaxpr.constvars, *jaxpr.invars])
    for equation in jaxpr.eqns:
        yield part(equation, name)
        for inner in inner_jaxprs(equation):
            yield tuple(_describe(inner, part))
    yield tuple(map(name, jaxpr.outvars))


def _formula_part(equation: JaxprEqn, name: Callable[[Any], Hashable]) -> Hashable:
    """The operation, its operands and its plain parameters, such as axes and exponents."""
    plain = [value for value in jax.tree.leaves(equation.params) if isinstance(value, int | float | np.generic)]
    return equation.primitive.name, *map(name, [*equation.invars, *equation.outvars]), repr(plain)


def _opaque_part(equation: JaxprEqn, name: Callable[[Any], Hashable]) -> Hashable:
    """All other parameters. Among them are callbacks, which are equal only if they are the same object."""
    if equation.primitive.name in _CUSTOM_DERIVATIVES:
        return _derivative(equation)
    bodies = set(map(id, inner_jaxprs(equation)))
    values, structure = jax.tree.flatten(equation.params)
    return structure, *(
        value if isinstance(value, Hashable) else id(value) for value in values if id(value) not in bodies
    )


def _derivative(equation: JaxprEqn) -> Hashable:
    """A custom derivative is a new object at each trace, so it too is known by what it computes."""

    def pullback(*inputs: Any) -> PyTree:
        outputs, backwards = jax.vjp(lambda *inputs: evaluate(equation, inputs), *inputs)
        return backwards(outputs)

    try:
        shapes = [jax.ShapeDtypeStruct(variable.aval.shape, variable.aval.dtype) for variable in equation.invars]  # type: ignore[attr-defined]
        return tuple(_describe(jax.make_jaxpr(pullback)(*shapes), _formula_part))
    except Exception:  # The rule may fail only when it is used. Then this code is equal to no other.
        return object()
