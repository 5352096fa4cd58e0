"""Graphs: a kernel on latent points, a matrix, or a list of edges."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jgnnlimit import _checks
from jgnnlimit._graphs.kernels import as_kernel
from jgnnlimit._pytree import Node
from jgnnlimit._reductions.dense import DenseEdges
from jgnnlimit._reductions.edges import Edges
from jgnnlimit._reductions.latent import BernoulliEdges, BlockEdges, KernelEdges
from jgnnlimit._reductions.sparse import SparseEdges
from jgnnlimit._reductions.tiles import take
from jgnnlimit._reductions.unroll import on_all_pairs

LARGEST_DENSE = 32768


class Graph(Node):
    latents: Any
    self_loops: bool
    _mesh: Mesh | None = None

    @property
    def size(self) -> int:
        """The number of nodes."""
        return len(self.latents)

    def to_dense(self) -> "DenseGraph":
        """The same graph as a matrix, for up to 32,768 nodes."""
        if self.size > LARGEST_DENSE:
            raise ValueError(
                f"to_dense needs {4e-9 * self.size**2:,.0f} GB for n = {self.size}, and stops at n = {LARGEST_DENSE}; "
                f"run the network on the {type(self).__name__} itself, which stores no matrix"
            )
        weights, mask = self._matrix()
        dense = object.__new__(DenseGraph)
        return dense.replace(weights=weights, mask=mask, latents=self.latents, self_loops=self.self_loops)

    def relabel(self, permutation: ArrayLike) -> Self:
        """The graph in which node i is called `permutation[i]`. Features follow as `z[argsort(permutation)]`."""
        permutation = jnp.asarray(permutation)
        wrong = _checks.is_concrete(permutation) and not np.array_equal(np.sort(permutation), np.arange(self.size))
        if wrong or permutation.shape != (self.size,):
            raise ValueError(f"permutation must hold each of 0 to {self.size - 1} once")
        return self._reorder(jnp.argsort(permutation))

    def shard(self, devices: Sequence[Any] | None = None) -> Self:
        """The same graph, with the rows of its n² work shared among `devices`, by default all of them."""
        return self.replace(_mesh=Mesh(np.array(jax.devices() if devices is None else devices), ("rows",)))

    def _edges(self) -> Edges:
        raise NotImplementedError

    def _matrix(self) -> tuple[Array, Array | None]:
        raise NotImplementedError

    def _reorder(self, order: Array) -> Self:
        raise NotImplementedError


class LatentGraph(Graph):
    """The complete graph with weights `kernel(latents[i], latents[j])`, which are never stored.

    `latents` has shape (n, dim). `quadratic=True` evaluates every pair even where a linear-time path exists.
    """

    _side: float | None = 1.0  # The extent of the box that the low-rank path is prepared for.
    _count: Array | None = None  # Nodes from here on are padding.
    _tags: Array | None = None  # Random words that decide Bernoulli edges.
    _sparsity: Array | None = None
    _labels: Array | None = None  # Which of `_atoms` each node sits on.
    _atoms: Array | None = None

    def __init__(
        self,
        kernel: Callable[[Array, Array], Array],
        latents: ArrayLike,
        *,
        self_loops: bool = False,
        quadratic: bool = False,
    ) -> None:
        self.latents = _checks.matrix(latents, "latents", "(n, dim)")
        _checks.integer(self.size, "n, the number of latents,", minimum=2)
        self.kernel, self.self_loops = as_kernel(kernel, lambda: self.latents[:64]), bool(self_loops)
        self._side = None if quadratic else 1.0

    def _masses(self) -> Array:
        return jnp.ones(self.size, bool) if self._count is None else jnp.arange(self.size) < self._count

    def _edges(self) -> Edges:
        kind = BernoulliEdges if self._tags is not None else KernelEdges if self._labels is None else BlockEdges
        points = self.latents, self.latents
        edges = kind(self.kernel, *points, self._masses(), skip_self=not self.self_loops, side=self._side)
        if self._tags is not None:
            nodes = (*edges.targets, self._tags)
            edges = edges.replace(targets=nodes, sources=nodes, sparsity=self._sparsity)
        return edges.replace(active=self._count, mesh=self._mesh, atoms=self._atoms, labels=self._labels)

    def _block_edges(self) -> Edges:
        """The graph with each block merged into one node, which is exact for features that are constant on blocks."""
        assert self._atoms is not None and self._labels is not None
        weights = on_all_pairs(self.kernel, self._atoms, self._atoms).astype(self._atoms.dtype)
        counts = jax.ops.segment_sum(self._masses().astype("int32"), self._labels, len(weights))
        neighbors = jnp.maximum(counts - (0 if self.self_loops else jnp.eye(len(weights), dtype="int32")), 0)
        return DenseEdges(weights, jnp.broadcast_to(neighbors, weights.shape).astype(weights.dtype))

    @jax.jit
    def _matrix(self) -> tuple[Array, Array | None]:
        edges = self._edges()
        if self._tags is None:
            edges = edges.replace(skip_self=not (self.self_loops or hasattr(self.kernel, "profile")))
        weights, presence = on_all_pairs(edges.pair, edges.targets, edges.sources)
        return (weights.T, None) if self._tags is None else ((weights * presence).T, presence.T)

    def _reorder(self, order: Array) -> Self:
        latents, tags, labels = take((self.latents, self._tags, self._labels), order)
        return self.replace(latents=latents, _tags=tags, _labels=labels)


class DenseGraph(Graph):
    """A graph given by a symmetric (n, n) matrix of weights in [0, 1].

    `mask[i, j]` says that j is a neighbour of i; without a mask a zero weight is still a neighbour. The diagonal
    counts only with `self_loops=True`. `latents`, of shape (n, dim), are needed by `mae` alone.
    """

    def __init__(
        self,
        weights: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        latents: ArrayLike | None = None,
        self_loops: bool = False,
    ) -> None:
        self.weights = _checks.floating(weights)
        if self.weights.ndim != 2 or self.weights.shape[0] != self.weights.shape[1]:
            raise ValueError(f"weights must have shape (n, n), got {self.weights.shape}")
        _checks.integer(self.size, "n, the size of weights,", minimum=2)
        self.mask = None if mask is None else jnp.asarray(mask).astype(bool)
        if self.mask is not None and self.mask.shape != self.weights.shape:
            raise ValueError(f"mask must have the shape of weights, {self.weights.shape}, got {self.mask.shape}")
        self.latents = None if latents is None else _checks.matrix(latents, "latents", "(n, dim)")
        if self.latents is not None and len(self.latents) != self.size:
            raise ValueError(f"latents must have {self.size} rows, one for each node, got {len(self.latents)}")
        self.self_loops = bool(self_loops)
        used = self.weights if self.mask is None else jnp.where(self.mask | self.mask.T, self.weights, 0)
        _checks.weights(used, "weights")

    @property
    def size(self) -> int:
        """The number of nodes."""
        return len(self.weights)

    def _presence(self) -> Array:
        allowed = ~jnp.eye(self.size, dtype=bool) | self.self_loops
        return allowed if self.mask is None else allowed & self.mask

    def _edges(self) -> Edges:
        edges = DenseEdges(self.weights, self._presence(), self._mesh)
        return edges.replace(skip_self=not self.self_loops, complete=self.mask is None)

    def _matrix(self) -> tuple[Array, Array | None]:
        return self.weights, self.mask

    def _reorder(self, order: Array) -> Self:
        weights, mask = jax.tree.map(lambda matrix: matrix[order][:, order], (self.weights, self.mask))
        return self.replace(weights=weights, mask=mask, latents=take(self.latents, order))


class SparseGraph(Graph):
    """A graph as a list of edges. Build one with `as_graph`.

    Edge e makes `senders[e]` a neighbour of `receivers[e]`, with weight `weights[e]`; a receiver equal to `size` marks
    an unused slot. `latents`, of shape (n, 1), holds each node's number in the graph that it came from.
    """

    senders: Array
    receivers: Array
    weights: Array

    def shard(self, devices: Sequence[Any] | None = None) -> Self:
        """Refused: a sparse graph has no n² work to share."""
        raise ValueError("a SparseGraph runs on one device; only LatentGraph and DenseGraph can be sharded")

    def _edges(self) -> Edges:
        return SparseEdges(self.senders, self.receivers, self.weights, self.size)

    def _matrix(self) -> tuple[Array, Array | None]:
        empty = jnp.zeros((self.size, self.size), self.weights.dtype)
        slots = self.receivers, self.senders
        return empty.at[slots].set(self.weights, mode="drop"), empty.astype(bool).at[slots].set(True, mode="drop")

    def _reorder(self, order: Array) -> Self:
        names = jnp.append(jnp.argsort(order), self.size)
        senders, receivers = names[self.senders], names[self.receivers]
        senders, receivers, weights = take((senders, receivers, self.weights), jnp.lexsort((senders, receivers)))
        return self.replace(senders=senders, receivers=receivers, weights=weights, latents=self.latents[order])
