"""A graph stored as a list of edges."""

import dataclasses
from collections.abc import Sequence
from typing import NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from jgnnlimit import _checks
from jgnnlimit._graphs.graphs import Graph
from jgnnlimit._reductions.edges import Edges
from jgnnlimit._reductions.sparse import SparseEdges
from jgnnlimit._reductions.tiles import take


@dataclasses.dataclass(eq=False, repr=False)
class SparseGraph(Graph):
    """A graph as a list of edges. Build one with `as_graph`.

    Edge e makes `senders[e]` a neighbour of `receivers[e]`, with weight `weights[e]`; a receiver equal to `size` marks
    an unused slot. `latents`, of shape (n, 1), holds each node's number in the graph that it came from. It holds the
    latent points instead if `as_graph` was given any, in a point cloud, and in a draw with Bernoulli edges.

    `nodes` is a NumPy array of the nodes' labels, if they had any. It stays on the host: inside `jit` and other
    transformations, and in a graph that they return, it is None.
    """

    senders: Array
    receivers: Array
    weights: Array
    latents: Array
    self_loops: bool
    noise: Array | None = None
    count: Array | None = None
    sparsity: Array | None = None
    nodes: np.ndarray | None = None
    numbers: Array | None = None

    _left_out = ("nodes",)  # As a static field, labels would be compared at each call, and compiled for anew.

    @property
    def dtype(self) -> np.dtype:
        return self.weights.dtype

    def shard(self, devices: Sequence[jax.Device] | None = None) -> Self:
        """The graph itself: a list of edges has no n² work to share, and runs on one device."""
        return self

    def as_edges(self, loops: bool | None = None) -> Edges:
        if loops is None:
            return SparseEdges(self.senders, self.receivers, self.weights, self.size)
        is_loop = self.senders == self.receivers
        if not loops:
            return SparseEdges(self.senders, jnp.where(is_loop, self.size, self.receivers), self.weights, self.size)
        # Every node gets a slot for a new loop, which stays unused if the node has a loop already.
        nodes = jnp.arange(self.size, dtype=self.senders.dtype)
        lacking = nodes.at[jnp.where(is_loop, self.receivers, self.size)].set(self.size, mode="drop")
        weights = jnp.append(self.weights, jnp.ones(self.size, self.weights.dtype))
        return SparseEdges(jnp.append(self.senders, nodes), jnp.append(self.receivers, lacking), weights, self.size)

    def _entries(self) -> "scipy.sparse.csr_array":
        senders, receivers, weights = jax.device_get((self.senders, self.receivers, self.weights))
        used = receivers < self.size
        return scipy.sparse.csr_array((weights[used], (receivers[used], senders[used])), shape=(self.size, self.size))

    def _matrix(self) -> tuple[Array, Array | None]:
        empty = jnp.zeros((self.size, self.size), self.weights.dtype)
        slots = self.receivers, self.senders
        return empty.at[slots].set(self.weights, mode="drop"), empty.astype(bool).at[slots].set(True, mode="drop")

    def _reorder(self, order: Array) -> Self:
        new_numbers = jnp.append(jnp.argsort(order), self.size)  # The last entry keeps an unused slot unused.
        senders, receivers = new_numbers[self.senders], new_numbers[self.receivers]
        senders, receivers, weights = take((senders, receivers, self.weights), jnp.lexsort((senders, receivers)))
        latents, noise, numbers = take((self.latents, self.noise, self.numbers), order)
        nodes = self.nodes[np.asarray(order)] if self.nodes is not None and _checks.is_concrete(order) else None
        edges = {"senders": senders, "receivers": receivers, "weights": weights}
        return self.replace(**edges, latents=latents, noise=noise, nodes=nodes, numbers=numbers)


class LayeredGraph(Graph):
    """The same nodes with other edges in each layer. `layers` has a graph for each layer that hears neighbours."""

    def __init__(self, layers: Sequence[SparseGraph]) -> None:
        self.layers, self.latents, self.self_loops = tuple(layers), layers[0].latents, layers[0].self_loops

    @property
    def dtype(self) -> np.dtype:
        return self.layers[0].dtype

    def for_layers(self, count: int) -> Sequence[Graph]:
        if count != len(self.layers):
            raise ValueError(
                f"the network has {count} layers that hear neighbours, but got {len(self.layers)} fan-outs"
            )
        return self.layers

    def _refuse(self, *_: object) -> NoReturn:
        raise ValueError("each layer has its own edges here; take one layer's graph from graph.layers")

    as_edges = shard = _matrix = _reorder = _refuse  # type: ignore[assignment]
