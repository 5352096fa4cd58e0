"""A balanced k-d tree whose shape depends only on the number of points, so that it can be built under `jit`.

Each cell is split at the median of its widest axis, and one sort splits all cells at once. Coordinates are rounded for
that sort. The rounding can only make the boxes less tight, as they are computed afterwards from the points themselves.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

_BRANCHES = 4  # A cell has this many children, so a level of the tree is two halvings.
_LEAF = 64  # A leaf holds at most this many points.


class Boxes(NamedTuple):
    """The bounding boxes of the cells at one level of the tree."""

    low: Array  # (cells, dim)
    high: Array


class Tree(NamedTuple):
    leaves: Array  # (leaves, points in a leaf): the points' indices. Some repeat, to fill the leaves.
    levels: list[Boxes]  # From the coarsest to the leaves. A level's cells are equal runs of leaves.


def build(points: Array) -> Tree:
    leaves = _leaves(points)
    levels = [Boxes(points[leaves].min(1), points[leaves].max(1))]
    while len(levels[0].low) >= _BRANCHES:
        low, high = (corners.reshape(-1, _BRANCHES, points.shape[1]) for corners in levels[0])
        levels.insert(0, Boxes(low.min(1), high.max(1)))
    return Tree(leaves, levels)


def _leaves(points: Array) -> Array:
    """Halve the points along their widest axis, again and again."""
    halvings = ((len(points) - 1) // _LEAF).bit_length()
    # There are `count` leaves of `size` points each, rounded up to a multiple of 8.
    count, size = 1 << halvings, -(-len(points) // (8 << halvings)) * 8
    slots = jnp.arange(count * size, dtype="uint32").reshape(count, size)
    bins = (1 << 31) // slots.size  # A coordinate is rounded to so many values, so that the keys below fit 31 bits.

    def halve(step: Array, order: Array) -> Array:
        cell, coordinates = jnp.arange(count) >> (halvings - step), points[order]  # Each has a row for each leaf.
        low = jax.ops.segment_min(coordinates.min(1), cell, count)[cell]
        sides = jax.ops.segment_max(coordinates.max(1), cell, count)[cell] - low
        widest = jnp.arange(count), jnp.argmax(sides, 1)
        along = (points[order, widest[1][:, None]] - low[widest][:, None]) / sides[widest][:, None]
        bin_number = jnp.minimum((along * bins).astype("uint32"), bins - 1)
        # One integer holds the cell, the rounded coordinate and the place in the cell: one array sorts fastest.
        cell_size = jnp.uint32(slots.size) >> step.astype("uint32")
        cell_start = cell.astype("uint32")[:, None] * cell_size
        keys = lax.sort((cell_start * bins + bin_number * cell_size + slots - cell_start).ravel(), is_stable=False)
        return order.ravel()[cell_start + keys.reshape(count, size) % cell_size]

    return lax.fori_loop(jnp.int32(0), jnp.int32(halvings), halve, (slots % len(points)).astype("int32"))
