"""The user's functions and modules inside a layer: what they may not hide or do."""

import contextlib
import functools
import inspect
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from flax import nnx

from jgnnlimit._pytree import Function, PyTree, as_pytree

HIDDEN_WEIGHTS = (
    "{} is a plain function that closes over a flax module, whose weights are hidden from training, gradients and "
    "saving; pass the module itself, or jax.tree_util.Partial(function, module)"
)


def hides_weights(function: object, *, steps: int = 5) -> bool:
    """Whether a plain function reaches a flax module within `steps` references, through the names in its code."""
    reached, names = [function.function if isinstance(function, Function) else function], set[str]()
    for _ in range(steps):
        reached = list({id(part): part for value in reached for part in _parts(value, names)}.values())
        if any(isinstance(value, nnx.Module | nnx.Variable) for value in reached):
            return True
    return False


def _parts(value: Any, names: set[str]) -> Iterator[object]:
    """The objects that `value` refers to. Only attributes in `names` count, to which each function adds its own."""
    if isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif inspect.ismethod(value):
        yield from (value.__self__, value.__func__)
    elif inspect.isfunction(value) and str(value.__module__).partition(".")[0] not in ("jax", "flax", "jgnnlimit"):
        used = set(_names_in(value.__code__))
        names.update(used)
        yield from (value.__globals__[name] for name in used & value.__globals__.keys())
        yield from value.__defaults__ or ()
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable may be assigned only later.
                yield cell.cell_contents
    elif isinstance(value, list | tuple | Mapping):
        yield from (value.values() if isinstance(value, Mapping) else value) if len(value) <= 1024 else ()
    elif not inspect.ismodule(value):
        attributes = getattr(value, "__dict__", {})
        yield from (attributes[name] for name in {"__wrapped__", *names} & attributes.keys())
        if callable(value) and not inspect.isclass(value):
            yield type(value).__call__


def _names_in(code: types.CodeType) -> Iterator[str]:
    """The names of the globals and attributes that a function's code uses, also in its inner functions."""
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_in(inner)


def attach(function: Any, name: str) -> Any:
    """Prepare a function or a callable pytree to be a module's attribute."""
    return nnx.data(as_pytree(function, name))


def outermost(tree: PyTree, kind: Any) -> list[Any]:
    """The nodes of this kind inside a tree, without those inside them."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: node is not tree and isinstance(node, kind))
    return [node for node in nodes if node is not tree and isinstance(node, kind)]


def modules_in(tree: PyTree) -> list[Any]:
    """The flax modules in a tree, at any depth."""
    return [module for root in outermost([tree], nnx.Module) for _, module in nnx.iter_modules(root)]


def check_not_training(tree: PyTree, name: str, remedy: str) -> None:
    """Refuse dropout and batch normalisation in training mode. `remedy` is the call that the error suggests."""
    for module in modules_in(tree):
        if isinstance(module, nnx.Dropout) and module.rate and not module.deterministic:
            raise ValueError(f"dropout makes {name} random, and a limit needs a fixed function; call {remedy} first")
        if isinstance(module, nnx.BatchNorm) and not module.use_running_average:
            raise ValueError(f"{name} sees one node at a time, so BatchNorm has no batch; call {remedy} first")
