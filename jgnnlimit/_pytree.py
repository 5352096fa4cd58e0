"""Turn objects and plain functions into pytrees."""

import inspect
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Self

import jax
import numpy as np

PyTree = Any


def is_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray)


class PyTreeObject:
    """A pytree whose array-holding attributes are traced, while Python numbers, strings and flags are static.

    A subclass keeps each argument of its constructor under the argument's name, which lets `replace` call it again.
    """

    _left_out: tuple[str, ...] = ()  # Attributes that are no part of the pytree, and that a rebuilt object lacks.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)

    def _flatten(self) -> tuple[list[tuple[Any, PyTree]], Hashable]:
        fields = {name: value for name, value in vars(self).items() if name not in self._left_out}
        # JAX may put any placeholder in an array's place. `_slots` names the attributes that stay traced even then.
        slots = fields.pop("_slots", ())
        traced = tuple(name for name in sorted(fields) if name in slots or _is_traced(fields[name]))
        static = tuple((name, fields[name]) for name in sorted(fields) if name not in traced)
        return [(jax.tree_util.GetAttrKey(name), fields[name]) for name in traced], (traced, static)

    @classmethod
    def _unflatten(cls, structure: Any, children: Iterable[PyTree]) -> Self:
        traced, static = structure
        node = object.__new__(cls)  # A constructor would reject the placeholders.
        vars(node).update(static, **dict(zip(traced, children, strict=True)), _slots=traced)
        return node

    def _argument_names(self) -> list[str]:
        return list(inspect.signature(type(self).__init__).parameters)[1:]

    def _argument(self, name: str) -> object:
        return getattr(self, name)

    def replace(self, **changes: Any) -> Self:
        """Build the object anew, with some of its constructor's arguments changed."""
        names = self._argument_names()
        if unknown := sorted(set(changes) - set(names)):
            raise TypeError(f"cannot replace {', '.join(unknown)}: a {type(self).__name__} has {', '.join(names)}")
        return type(self)(**{name: changes[name] if name in changes else self._argument(name) for name in names})

    def with_fields(self, **fields: Any) -> Self:
        """A copy with other attributes, which the constructor does not check."""
        node = object.__new__(type(self))
        vars(node).update({name: value for name, value in vars(self).items() if name not in self._left_out}, **fields)
        return node

    def __repr__(self) -> str:
        shown = {
            name: f"<array {value.shape}>" if is_array(value) else repr(value)
            for name, value in sorted(vars(self).items())
            if not name.startswith("_") and value is not None
        }
        return f"{type(self).__name__}({', '.join(f'{name}={text}' for name, text in shown.items())})"


def _is_traced(value: object) -> bool:
    return is_array(value) or (value is not None and not jax.tree_util.all_leaves([value]))


@jax.tree_util.register_static
class Function:
    """A plain function as a pytree without leaves."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __hash__(self) -> int:
        return hash(type(self.function))  # A callable object need not be hashable.

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Function):
            return False
        # Each look-up of a method makes a new object.
        return self.function == other.function if inspect.ismethod(self.function) else self.function is other.function

    def __repr__(self) -> str:
        return "<function>"


def copied(tree: PyTree) -> PyTree:
    """A copy of a pytree, which later updates in place by flax or NumPy do not reach."""
    return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, tree)


def as_pytree(function: Any, name: str) -> Any:
    """Return a callable that can cross `jax.jit`: plain functions are wrapped, also inside a pytree."""
    if not callable(function):
        raise TypeError(f"{name} must be a function or a callable module, got {type(function).__name__}")
    if isinstance(function, type) and function.__module__.startswith("jgnnlimit."):
        raise TypeError(f"{name} must be an instance, such as {function.__name__}(...), and not the class itself")
    if not any(map(callable, jax.tree.leaves(function))):
        return function
    return jax.tree.map(lambda leaf: Function(leaf) if callable(leaf) else leaf, function)
