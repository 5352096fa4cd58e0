"""Turn objects and plain functions into pytrees."""

import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Iterator
from types import ModuleType
from typing import Any, Self

import jax
import numpy as np

PyTree = Any
_LIBRARIES = ("jax.", "jaxlib.", "flax.", "numpy", "scipy.", "jgnnlimit.")


def is_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray)


class Node:
    """A pytree whose array-holding attributes are traced, while Python numbers, strings and flags are static."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)

    def _flatten(self) -> tuple[list[tuple[Any, Any]], Hashable]:
        fields = dict(vars(self))
        # JAX rebuilds trees around placeholders, which must stay in the slots that the arrays had.
        slots = fields.pop("_slots", ())
        traced = tuple(name for name in sorted(fields) if name in slots or _is_traced(fields[name]))
        static = tuple((name, fields[name]) for name in sorted(fields) if name not in traced)
        return [(jax.tree_util.GetAttrKey(name), fields[name]) for name in traced], (traced, static)

    @classmethod
    def _unflatten(cls, structure: Any, children: Any) -> Self:
        traced, static = structure
        node = object.__new__(cls)
        vars(node).update(static, **dict(zip(traced, children, strict=True)), _slots=traced)
        return node

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some attributes changed."""
        node = copy.copy(self)
        vars(node).update(changes, _slots=tuple(set(vars(self).get("_slots", ())) - set(changes)))
        return node

    def __repr__(self) -> str:
        shown = {
            name: f"<array {value.shape}>" if is_array(value) else repr(value)
            for name, value in sorted(vars(self).items())
            if not name.startswith("_") and value is not None
        }
        return f"{type(self).__name__}({', '.join(f'{name}={text}' for name, text in shown.items())})"


def _is_leaf(value: object) -> bool:
    return jax.tree_util.all_leaves([value])


def _is_traced(value: object) -> bool:
    return is_array(value) or (value is not None and not _is_leaf(value))


@jax.tree_util.register_static
class Function:
    """A plain function as a pytree without leaves.

    Equality covers the values that the function can read, so changing one is not hidden by JAX's compilation cache.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.captured = _captured(function)
        self._reached = list(_reach(function, 4))  # Held, so that no id is reused.
        self._identity = (function, *map(_state, self._reached))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __hash__(self) -> int:
        return hash(self._identity[1:])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Function) and self._identity == other._identity

    def __repr__(self) -> str:
        return "<function>"


def _captured(function: Callable[..., Any]) -> tuple[Any, ...]:
    if isinstance(function, functools.partial):
        return (function.func, *function.args, *function.keywords.values())
    if inspect.ismethod(function):
        return (function.__self__,)
    if not inspect.isfunction(function):
        return ()
    variables = inspect.getclosurevars(function)
    return (*variables.nonlocals.values(), *variables.globals.values(), *(function.__defaults__ or ()))


def _reach(value: Any, depth: int) -> Iterator[Any]:
    """What a function reads through its variables, and through the user's own helpers, containers and objects."""
    if isinstance(value, dict | list | tuple):
        parts = tuple(itertools.islice(value.values() if isinstance(value, dict) else value, 256))
    elif isinstance(value, type | ModuleType) or str(getattr(value, "__module__", "")).startswith(_LIBRARIES):
        parts = ()
    else:
        parts = (*_captured(value), *getattr(value, "__dict__", {}).values())
    for part in parts if depth else ():
        yield part
        yield from _reach(part, depth - 1)


def _state(value: Any) -> object:
    return (type(value), value) if isinstance(value, int | float | str) else id(value)


def as_pytree(function: Any, name: str) -> Any:
    """Return a callable that can cross `jax.jit`: a callable pytree as it is, a plain function wrapped."""
    if not callable(function):
        raise TypeError(f"{name} must be a function or a callable module, got {type(function).__name__}")
    return Function(function) if _is_leaf(function) else function
