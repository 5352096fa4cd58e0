"""The kinds of `LatentGraph` that a model draws. The model has checked their parts."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from jgnnlimit._graphs.graphs import Graph, LatentGraph
from jgnnlimit._reductions.dense import DenseEdges
from jgnnlimit._reductions.edges import Edges
from jgnnlimit._reductions.latent import BernoulliEdges, BlockEdges
from jgnnlimit._reductions.offers import Kernel
from jgnnlimit._reductions.unroll import on_all_pairs


@dataclasses.dataclass(eq=False, repr=False)
class WeightedGraph(LatentGraph):
    """The complete graph with weights W. `side` is the expected extent of the latents along an axis, or None."""

    kernel: Kernel
    latents: Array
    self_loops: bool
    side: float | None = None
    noise: Array | None = None
    count: Array | None = None
    mesh: Mesh | None = None


class BlockGraph(LatentGraph):
    """A complete graph whose node i sits on `atoms[labels[i]]`."""

    def __init__(
        self,
        kernel: Kernel,
        atoms: Array,
        labels: Array,
        *,
        self_loops: bool,
        noise: Array | None,
        count: Array | None,
        mesh: Mesh | None = None,
    ) -> None:
        self.kernel, self.atoms, self.labels, self.latents = kernel, atoms, labels, atoms[labels]
        self.self_loops, self.noise, self.count, self.mesh = self_loops, noise, count, mesh

    def as_edges(self, loops: bool | None = None) -> Edges:
        options = self._edge_options(loops)
        return BlockEdges(self.kernel, self.atoms, self.labels, self.node_mask, **options)

    def _reorder(self, order: Array) -> Self:
        return self.replace(labels=self.labels[order], noise=None if self.noise is None else self.noise[order])


class MergedBlocks(Graph):
    """A `BlockGraph` with each block merged into one node, which is exact for features that are constant on blocks."""

    def __init__(self, blocks: BlockGraph) -> None:
        self.blocks, self.latents, self.self_loops = blocks, blocks.atoms, blocks.self_loops

    def as_edges(self, loops: bool | None = None) -> Edges:
        weights = on_all_pairs(self.blocks.kernel, self.latents, self.latents).astype(self.dtype)
        counts = jax.ops.segment_sum(self.blocks.node_mask.astype("int32"), self.blocks.labels, self.size)
        # Entry [a, b] is the number of neighbours that a node of block a has in block b.
        neighbors = jnp.maximum(counts - (0 if self.self_loops else jnp.eye(self.size, dtype="int32")), 0)
        return DenseEdges(weights, jnp.broadcast_to(neighbors, weights.shape).astype(weights.dtype))


@dataclasses.dataclass(eq=False, repr=False)
class BernoulliGraph(LatentGraph):
    """A graph that stores no edges. A pair's coin is a hash of its two nodes' `tags`, each two random 32-bit words."""

    kernel: Kernel
    latents: Array
    tags: Array
    self_loops: bool
    sparsity: Array | None = None
    noise: Array | None = None
    count: Array | None = None
    mesh: Mesh | None = None

    def as_edges(self, loops: bool | None = None) -> Edges:
        nodes = self.latents, jnp.arange(self.size, dtype="int32"), self.tags
        return BernoulliEdges(self.kernel, nodes, nodes, self.node_mask, self.sparsity, **self._edge_options(loops))

    def _pairs(self) -> tuple[Array, Array | None]:
        edges = self.as_edges()
        weights, presence = on_all_pairs(edges.pair, edges.targets, edges.sources)
        return (weights * presence).T, presence.T

    def _reorder(self, order: Array) -> Self:
        return super()._reorder(order).replace(tags=self.tags[order])
