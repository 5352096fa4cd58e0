"""What all graphs share, and the two that users build: a kernel on latent points, and a matrix."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.sharding import Mesh
from jaxtyping import ArrayLike, Bool, Float, Int

from jgnnlimit import _checks
from jgnnlimit._graphs.kernels import RadialKernel, as_kernel, traced_kernel
from jgnnlimit._pytree import PyTreeObject
from jgnnlimit._reductions.dense import DenseEdges
from jgnnlimit._reductions.edges import Edges
from jgnnlimit._reductions.latent import KernelEdges
from jgnnlimit._reductions.offers import BuiltIn, Kernel, offers
from jgnnlimit._reductions.tiles import take
from jgnnlimit._reductions.unroll import on_all_pairs

LARGEST_DENSE = 32768
_MOST_EDGES = 1 << 28


@dataclasses.dataclass(frozen=True)
class EdgeList:
    """Edge e sends from `edge_index[0, e]` to `edge_index[1, e]` with `edge_weight[e]`. Both are NumPy arrays."""

    edge_index: np.ndarray
    edge_weight: np.ndarray


class Graph(PyTreeObject):
    """What all graphs offer. A subclass says how its edges are stored or computed, by `as_edges`."""

    latents: Any  # None for a DenseGraph that was given none.
    self_loops: bool
    noise: Array | None = None
    mesh: Mesh | None = None
    count: Array | None = None  # Nodes from here on are padding. A count above the size marks a failed draw.
    # In a user's own graph that has latent points, this holds the nodes' numbers, with shape (n, 1).
    numbers: Array | None = None
    sparsity: Array | None = None  # α, if the edges were drawn with probability α W.

    @property
    def size(self) -> int:
        """The number of nodes, with any padding."""
        return len(self.latents)

    @property
    def node_mask(self) -> Bool[Array, " n"]:
        """True at the real nodes, and False at the padding of `sample(key, n, pad_to=...)`."""
        return jnp.ones(self.size, bool) if self.count is None else jnp.arange(self.size) < self.count

    def to_dense(self) -> "DenseGraph":
        """The same graph as a matrix, for up to 32,768 nodes."""
        self.check_unpadded("to_dense")
        if self.size > LARGEST_DENSE:
            raise ValueError(
                f"to_dense needs {4e-9 * self.size**2:,.0f} GB for n = {self.size}, and stops at n = {LARGEST_DENSE}; "
                f"run the network on the {type(self).__name__} itself, which stores no matrix"
            )
        weights, mask = self._matrix()
        return _Matrix(weights, mask, self.latents, self.self_loops, self.noise, self.sparsity, self.numbers)

    def to_scipy(self) -> "scipy.sparse.csr_array":
        """The weights as a sparse matrix, whose row i holds node i's neighbours. A weight of 0 is left out."""
        self.check_unpadded("to_scipy")
        matrix = self._entries()
        matrix.eliminate_zeros()
        return matrix

    def to_edge_index(self) -> EdgeList:
        """The edges as PyTorch Geometric takes them. A neighbour of weight 0 is listed, as it counts in a mean."""
        self.check_unpadded("to_edge_index")
        entries = self._entries().tocoo()
        return EdgeList(np.stack([entries.col, entries.row]).astype(np.int64), entries.data)

    def _entries(self) -> "scipy.sparse.csr_array":
        """All edges as a sparse matrix, which stores those of weight 0 too."""
        graph, blocks = self.traced(), []
        height = min(max((1 << 22) // self.size, 1), self.size)  # A block of rows holds about 2^22 pairs.
        # One block of evenly spread rows tells the number of edges before any is stored.
        degree = np.sum(jax.device_get(_rows(graph, np.linspace(0, self.size - 1, height, dtype=int))[1])) / height
        if degree * self.size > _MOST_EDGES:
            raise ValueError(
                f"the graph has about {degree * self.size:.2g} edges, and a list of them stops at 2^28; run the "
                "network on the graph itself"
            )
        # The last row is repeated to fill the last block, so that only one shape is compiled.
        padded = np.minimum(np.arange(self.size + -self.size % height), self.size - 1)
        for rows in np.split(padded, range(height, self.size, height)):
            weights, presence = jax.device_get(_rows(graph, rows))
            i, j = np.nonzero(presence)
            blocks.append(scipy.sparse.csr_array((np.asarray(weights[i, j]), (i, j)), shape=weights.shape))
        return scipy.sparse.vstack(blocks, format="csr")[: self.size]

    def relabel(self, permutation: Int[ArrayLike, " n"]) -> Self:
        """The graph in which node i is called `permutation[i]`. Features follow as `z[argsort(permutation)]`."""
        self.check_unpadded("relabel")
        permutation = jnp.asarray(permutation)
        wrong = _checks.is_concrete(permutation) and not np.array_equal(np.sort(permutation), np.arange(self.size))
        if wrong or permutation.shape != (self.size,):
            raise ValueError(f"permutation must hold each of 0 to {self.size - 1} once")
        return self._reorder(jnp.argsort(permutation))

    def shard(self, devices: Sequence[jax.Device] | None = None) -> Self:
        """The same graph, with the rows of its n² work shared among `devices`, by default all of them."""
        return self.replace(mesh=Mesh(np.array(jax.devices() if devices is None else devices), ("rows",)))

    def filled(self, rows: Array) -> Array:
        """These rows of the nodes, with node 0's in place of the padding's, where a function might give NaN."""
        if self.count is None:
            return rows
        return jnp.where(self.node_mask[:, None], rows, rows[:1]) * jnp.where(self.count > self.size, jnp.nan, 1)

    def check_unpadded(self, task: str) -> None:
        if self.count is not None:
            raise ValueError(f"{task} would take the padding for nodes; sample the graph without pad_to")

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the weights."""
        return self.latents.dtype

    def traced(self) -> Self:
        """The same graph with a user's kernel traced, as compiled code takes it."""
        return self

    def for_layers(self, count: int) -> Sequence["Graph"]:
        """The graph that each of `count` layers of message passing runs on."""
        return [self] * count

    def as_edges(self, loops: bool | None = None) -> Edges:
        """The edges to reduce over. `loops` adds or removes the self loops, and None leaves them as they are."""
        raise NotImplementedError

    def _matrix(self) -> tuple[Array, Array | None]:
        """The (n, n) weights, and the mask of the edges or None if all pairs are joined."""
        raise NotImplementedError

    def _reorder(self, order: Array) -> Self:
        """The graph whose node i is this one's node `order[i]`."""
        raise NotImplementedError


@jax.jit
def _rows(graph: Graph, rows: Array) -> tuple[Array, Array]:
    edges = graph.as_edges()
    pairs = jax.vmap(jax.vmap(edges.pair, (None, 0)), (0, None))
    with jax.default_matmul_precision("highest"):
        weights, presence = pairs(take(edges.targets, rows), edges.sources)
    return weights, presence != 0


def per_node(values: ArrayLike | None, name: str, size: int) -> Array | None:
    array = None if values is None else _checks.matrix(values, name, "(n, dim)")
    if array is not None and len(array) != size:
        raise ValueError(f"{name} must have {size} rows, one for each node, got {len(array)}")
    return array


class LatentGraph(Graph):
    """The complete graph with weights `kernel(latents[i], latents[j])`, which are never stored.

    `latents` has shape (n, dim). `quadratic=True` evaluates every pair even where a faster path exists. `noise` is
    needed only by `mae`, for a model with noise, and `mesh` is set by `shard`.
    """

    side: float | None = None  # The extent along an axis that the low-rank path expects. None rules out fast paths.

    def __init__(
        self,
        kernel: Kernel,
        latents: Float[ArrayLike, "n dim"],
        *,
        self_loops: bool = False,
        quadratic: bool = False,
        noise: Float[ArrayLike, "n noise"] | None = None,
        mesh: Mesh | None = None,
    ) -> None:
        self.latents = _checks.matrix(latents, "latents", "(n, dim)")
        _checks.integer(self.size, "n, the number of latents,", minimum=2)
        self.kernel, self.self_loops = as_kernel(kernel, lambda: self.latents), bool(self_loops)
        if isinstance(kernel, RadialKernel) and _checks.is_concrete(kernel):
            _checks.resolvable(latents, "latents", float(kernel.scale))
        self.side, self.noise, self.mesh = None if quadratic else 1.0, per_node(noise, "noise", self.size), mesh

    @property
    def quadratic(self) -> bool:
        return self.side is None

    def traced(self) -> Self:
        return self.with_fields(kernel=traced_kernel(self.kernel, self.latents.shape[1], self.dtype))

    def as_edges(self, loops: bool | None = None) -> Edges:
        points = self.latents, self.latents
        return KernelEdges(self.kernel, *points, self.node_mask, side=self.side, **self._edge_options(loops))

    def _edge_options(self, loops: bool | None) -> dict[str, Any]:
        return {"skip_self": not (self.self_loops if loops is None else loops), "active": self.count, "mesh": self.mesh}

    def _matrix(self) -> tuple[Array, Array | None]:
        return _all_pairs(self.traced())

    def _pairs(self) -> tuple[Array, Array | None]:
        # The diagonal holds W(x, x) either way. Leaving out the loops only blocks a user's NaN derivative at x = y.
        edges = self.as_edges(self.self_loops or offers(self.kernel, BuiltIn))
        return on_all_pairs(edges.pair, edges.targets, edges.sources)[0].T, None

    def _reorder(self, order: Array) -> Self:
        latents, noise = take((self.latents, self.noise), order)
        return self.replace(latents=latents, noise=noise)


@jax.jit
def _all_pairs(graph: LatentGraph) -> tuple[Array, Array | None]:
    with jax.default_matmul_precision("highest"):
        return graph._pairs()


class DenseGraph(Graph):
    """A graph given by a symmetric (n, n) matrix of weights in [0, 1].

    `mask[i, j]` says that j is a neighbour of i; without a mask a zero weight is still a neighbour. The diagonal
    counts only with `self_loops=True`. `latents` and `noise` are needed by `mae` alone, and `mesh` is set by `shard`.
    """

    def __init__(
        self,
        weights: Float[ArrayLike, "n n"],
        *,
        mask: Bool[ArrayLike, "n n"] | None = None,
        latents: Float[ArrayLike, "n dim"] | None = None,
        self_loops: bool = False,
        noise: Float[ArrayLike, "n noise"] | None = None,
        mesh: Mesh | None = None,
    ) -> None:
        self.weights = _checks.floating(weights)
        if self.weights.ndim != 2 or self.weights.shape[0] != self.weights.shape[1]:
            raise ValueError(f"weights must have shape (n, n), got {self.weights.shape}")
        _checks.integer(self.size, "n, the size of weights,", minimum=2)
        self.mask = None if mask is None else jnp.asarray(mask).astype(bool)
        if self.mask is not None and self.mask.shape != self.weights.shape:
            raise ValueError(f"mask must have the shape of weights, {self.weights.shape}, got {self.mask.shape}")
        self.latents, self.noise = per_node(latents, "latents", self.size), per_node(noise, "noise", self.size)
        self.self_loops, self.mesh = bool(self_loops), mesh
        used = self.weights if self.mask is None else jnp.where(self.mask | self.mask.T, self.weights, 0)
        _checks.weights(used, "weights")

    @property
    def size(self) -> int:
        """The number of nodes."""
        return len(self.weights)

    @property
    def dtype(self) -> np.dtype:
        return self.weights.dtype

    def as_edges(self, loops: bool | None = None) -> Edges:
        masked, skip_self = self.mask is not None, not (self.self_loops if loops is None else loops)
        options = {"skip_self": skip_self, "complete": not masked, "add_loops": masked and bool(loops)}
        return DenseEdges(self.weights, self.mask, mesh=self.mesh, **options)

    def _matrix(self) -> tuple[Array, Array | None]:
        return self.weights, self.mask

    def _reorder(self, order: Array) -> Self:
        weights, mask = jax.tree.map(lambda matrix: matrix[order][:, order], (self.weights, self.mask))
        latents, noise = take((self.latents, self.noise), order)
        return self.replace(weights=weights, mask=mask, latents=latents, noise=noise)


@dataclasses.dataclass(eq=False, repr=False)
class _Matrix(DenseGraph):
    """What `to_dense` returns. It skips the checks, as the source may be directed, or have weights above 1."""

    weights: Array
    mask: Array | None
    latents: Array | None
    self_loops: bool
    noise: Array | None = None
    sparsity: Array | None = None
    numbers: Array | None = None
    mesh: Mesh | None = None

    def _reorder(self, order: Array) -> Self:
        return super()._reorder(order).replace(numbers=take(self.numbers, order))
