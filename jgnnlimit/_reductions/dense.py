"""Edges of a stored matrix."""

import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from jgnnlimit._pytree import PyTree
from jgnnlimit._reductions import tiles
from jgnnlimit._reductions.edges import Edges


class DenseEdges(Edges):
    """`presence` is a mask, or the number of times that each edge counts."""

    def __init__(self, weights: Array, presence: Array, mesh: Mesh | None = None) -> None:
        self.targets = (jnp.where(presence, weights, 0), presence)
        self.sources = jnp.arange(weights.shape[1])
        self.masses = jnp.ones(weights.shape[1], weights.dtype)
        self.mesh = mesh

    def pair(self, target: PyTree, source: PyTree) -> tuple[Array, Array]:
        return target[0][source], target[1][source]

    def tile_shape(self) -> tuple[int, int]:
        # Whole rows: the gradient in W would otherwise be accumulated once for each tile of sources.
        sizes = tiles.tile_sizes()
        return max(sizes.targets * sizes.sources // len(self.masses), min(sizes.targets, 32)), len(self.masses)

    def sums(self, messages: Array) -> Array:
        return tiles.map_tiles(lambda rows: (rows[0] * rows[1]) @ messages, self.targets, 1 << 30, self.mesh)

    def mean(self, messages: Array) -> Array:
        return tiles.divide(self.sums(messages), self.targets[1].sum(1, self.masses.dtype, keepdims=True))
