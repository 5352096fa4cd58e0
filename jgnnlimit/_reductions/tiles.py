"""Loops over tiles of nodes, and the arithmetic that all reductions share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jgnnlimit._pytree import PyTree
from jgnnlimit._reductions import devices

LARGEST_TILE = 1 << 26  # Values in one array of a tile, whatever the width.


class TileSizes(NamedTuple):
    """The sides of a tile: the first two for sums, and the last two for the scan that finds maxima."""

    targets: int
    sources: int
    max_targets: int
    max_sources: int


def tile_sizes() -> TileSizes:
    # On a CPU a tile stays in cache, and rows whose length is a power of two would compete for the same cache lines.
    return TileSizes(528, 256, 8208, 32) if jax.default_backend() == "cpu" else TileSizes(4096, 4096, 1 << 16, 32)


def length(nodes: PyTree) -> int:
    return len(jax.tree.leaves(nodes)[0])


def balanced(count: int, largest: int) -> int:
    """The size of the fewest equal tiles of about `largest` nodes at most that cover `count` nodes.

    A large size is rounded up to an odd multiple of 16, which suits vector instructions and is no power of two.
    """
    size = -(-count // -(-count // largest))
    return size if size < 256 else (-(-size // 16) | 1) * 16


def split(nodes: PyTree, size: int, *, fill: str = "edge") -> PyTree:
    """Reshape (n, ...) arrays to (tiles, size, ...). Padding repeats the last node, so user code meets real values."""

    def one(array: Array) -> Array:
        padding = [(0, -len(array) % size)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding, mode=fill).reshape(-1, size, *array.shape[1:])

    return jax.tree.map(one, nodes)


def map_tiles(
    function: Callable[[PyTree], PyTree],
    nodes: PyTree,
    size: int,
    mesh: Mesh | None = None,
    active: Array | None = None,
) -> PyTree:
    """Apply a function to `size` nodes at a time and join its per-node results. A mesh shares the tiles out.

    Tiles past the first `active` nodes are skipped, and give 0. So one compiled loop serves graphs of many sizes.
    """
    count = length(nodes)
    if mesh is not None:
        shared = devices.current(mesh)
        padded = take(split(nodes, count + -count % shared.size), 0)  # One tile, which the devices divide evenly.
        results = devices.share(lambda share: map_tiles(function, share, size), padded, shared)
        return jax.tree.map(lambda a: a[:count], results)
    if count < min(size, 256):
        return function(nodes)
    height = balanced(count, size)
    if active is None:
        results = lax.map(function, split(nodes, height))
    else:
        starts = jnp.arange(0, count, height)
        results = lax.map(
            lambda tile: unless_skipped(tile[1] >= active, function, tile[0]), (split(nodes, height), starts)
        )
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[:count], results)


def unless_skipped(skip: Array, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """`function(*arguments)`, or zeros of the same shapes."""
    traced_once = jax.jit(function)
    zeros = jax.tree.map(jnp.zeros_like, traced_once.eval_shape(*arguments))
    return lax.cond(skip, lambda *_: zeros, traced_once, *arguments)


def take(nodes: PyTree, index: ArrayLike | tuple[ArrayLike, ...]) -> PyTree:
    return jax.tree.map(lambda array: array[index], nodes)


def look_up(table: ArrayLike, *index: Array) -> Array:
    """`table[index]`, and NaN for an index outside the table, which JAX would move to the nearest entry."""
    return jnp.asarray(table).at[index].get(mode="fill", wrap_negative_indices=False)


def divide(numerator: Array, denominator: Array) -> Array:
    """The quotient, or 0 with a finite gradient where the denominator is 0."""
    empty = denominator == 0
    return jnp.where(empty, 0, numerator / jnp.where(empty, 1, denominator))


def nan_max(values: Array, axis: int | None = None) -> Array:
    """`max` that keeps a NaN, which some XLA reductions drop. Its gradient goes to the first winner."""
    values = values.ravel() if axis is None else jnp.moveaxis(values, axis, 0)
    return jnp.take_along_axis(values, jnp.argmax(values, 0, keepdims=True), 0)[0]


@jax.jit
def largest_difference(first: Array, second: Array) -> Array:
    return nan_max(jnp.abs(first - second))


@jax.custom_jvp
def with_derivative_of(value: Any, expression: Any) -> Any:
    """Return `value` with the derivatives of an equal `expression`, which is computed only for them."""
    return value


with_derivative_of.defjvp(lambda primals, tangents: (with_derivative_of(*primals), tangents[1]))


@jax.custom_jvp
def unless_differentiated(value: Array, expression: Array) -> Array:
    """Return `value`, or under differentiation the equal `expression`. Only one of the two is ever computed."""
    return value


unless_differentiated.defjvp(lambda primals, tangents: (primals[1], tangents[1]))
