"""The arrays of a network: their names, which are trained, and which are one array in two places."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jgnnlimit._pytree import PyTree

Net = TypeVar("Net")


class Leaf(NamedTuple):
    name: str
    value: Array
    trained: bool
    first: int  # The index in `describe` of this array's first appearance. A shared flax variable has several.


def is_numeric(value: object) -> bool:
    """False for the functions and strings that some pytrees have among their leaves."""
    return isinstance(value, (Array, np.ndarray, np.generic, int, float, complex))


def _is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)


def describe(tree: PyTree) -> list[Leaf]:
    """The leaves in JAX's order. A name is the path up to a flax variable, whose insides vary by flax release."""
    leaves: list[Leaf] = []
    starts: dict[int, int] = {}  # For each variable's id, the index of its first leaf.
    names: Counter[str] = Counter()
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=_is_variable):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        start = starts.setdefault(id(node), len(leaves)) if _is_variable(node) else len(leaves)
        # Running statistics are not trained. In nnx they are not `Param`s, and linen keeps them under "batch_stats".
        is_weight = isinstance(node, nnx.Param) if _is_variable(node) else "batch_stats" not in name.split(".")
        for offset, value in enumerate(jax.tree.leaves(node)):
            trained = is_weight and is_numeric(value) and jnp.issubdtype(jnp.result_type(value), jnp.floating)
            # An optimiser may keep several arrays in one variable. They are named `name`, `name#1`, and so on.
            leaves.append(Leaf(f"{name}#{names[name]}" if names[name] else name, value, trained, start + offset))
            names[name] += 1
    return leaves


def rebuild(like: Net, values: Sequence[Array]) -> Net:
    """A copy of `like` with these leaves. A variable that appears twice stays one, if both get the same arrays."""
    nodes, structure = jax.tree.flatten(like, is_leaf=_is_variable)
    remaining, built, rebuilt = iter(values), {}, []
    for node in nodes:
        old, inner = jax.tree.flatten(node)
        arrays = [next(remaining) for _ in old]
        identity = id(node), *map(id, arrays)
        if identity not in built:
            built[identity] = jax.tree.unflatten(inner, arrays)
        rebuilt.append(built[identity])
    return jax.tree.unflatten(structure, rebuilt)


def parameters(net: PyTree) -> PyTree:
    """What an optimiser sees: `net` with each trained array once, and None in place of all other leaves."""
    values = [
        jnp.asarray(leaf.value) if leaf.trained and leaf.first == index else None
        for index, leaf in enumerate(describe(net))
    ]
    return jax.tree.unflatten(jax.tree.structure(net), values)


def with_parameters(net: Net, params: PyTree) -> Net:
    """A copy of `net` whose trained arrays come from `params`, as `parameters` returns them."""
    new, old = iter(jax.tree.leaves(params)), describe(net)
    values = [next(new) if leaf.trained and leaf.first == index else leaf.value for index, leaf in enumerate(old)]
    return rebuild(net, [values[leaf.first] for leaf in old])
