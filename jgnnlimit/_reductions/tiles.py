"""Loops over tiles of nodes."""

from collections.abc import Callable
from typing import NamedTuple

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
        return jnp.pad(array, padding, mode=fill).reshape(-(-len(array) // size), size, *array.shape[1:])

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


def take(nodes: PyTree, index: ArrayLike | slice | tuple[ArrayLike, ...]) -> PyTree:
    return jax.tree.map(lambda array: array[index], nodes)
