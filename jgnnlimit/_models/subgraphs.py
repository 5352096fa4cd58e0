"""Random induced subgraphs of one large graph."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgnnlimit._graphs.as_graph import as_graph
from jgnnlimit._graphs.sparse_graph import SparseGraph
from jgnnlimit._models.models import Model
from jgnnlimit._reductions.tiles import take


class WholeGraphModel(Model):
    """The base of models that draw parts of one `graph`. Their limit is the network on the whole graph.

    The edges are kept sorted by receiver, so those into node i are the range `_starts[i] : _starts[i + 1]`.
    """

    full_size: int

    def __init__(self, graph: object) -> None:
        graph = graph if isinstance(graph, SparseGraph) else as_graph(graph)
        graph.check_unpadded(type(self).__name__)
        receivers = np.asarray(graph.receivers)
        edges = {"senders": graph.senders, "receivers": graph.receivers, "weights": graph.weights}
        if (np.diff(receivers) < 0).any():
            edges = take(edges, jnp.asarray(np.argsort(receivers, kind="stable")))
        numbers = jnp.arange(graph.size, dtype="int32")[:, None]
        # The nodes' numbers become the latent points, so the field that keeps them beside other latents is cleared.
        self.graph = graph.replace(latents=numbers, numbers=None, sparsity=None, **edges)
        degrees = np.bincount(receivers, minlength=graph.size)[: graph.size]  # Padding has the receiver `size`.
        self._starts = jnp.asarray(np.append(0, degrees.cumsum()), "int32")

    @property
    def self_loops(self) -> bool:
        return self.graph.self_loops

    def check_points(self, x: np.ndarray) -> None:
        if not np.isin(x, np.arange(self.graph.size)).all():
            raise ValueError(f"x must hold node numbers from 0 to {self.graph.size - 1}")


class SubgraphModel(WholeGraphModel):
    """Random induced subgraphs of one large graph.

    Nodes are drawn uniformly without replacement, so none repeats. A node's latent point is `[its number]`, the signal
    may be the array of all nodes' features, and the limit is the network on the whole graph.

    Args:
        graph: The whole graph, as `as_graph` returns or accepts it. The model keeps it as `graph`, with the nodes'
            numbers in place of any latent points.

    Examples:
        >>> model = jg.SubgraphModel(1 - np.eye(5))
        >>> int(model.sample(jax.random.key(0), 3).to_dense().mask.sum())
        6
    """

    def __init__(self, graph: object) -> None:
        super().__init__(graph)
        self.full_size, self._degree_sums = self.graph.size, _DegreeSums.of(np.diff(self._starts))

    def checked_size(self, n: int) -> int:
        if super().checked_size(n) > self.graph.size:
            raise ValueError(f"n must be at most the graph's {self.graph.size} nodes, got {n}")
        return int(n)

    def draw(self, key: Array, size: int, count: Array | None, sparsity: float | Array | None) -> SparseGraph:
        """Draw `size` nodes, of which all after the first `count` are padding. `sparsity` does not apply here."""
        whole = self.graph
        nodes = _choose(key, whole.size, size)
        position = jnp.arange(size, dtype="int32")
        position = position if count is None else jnp.where(position < count, position, size)
        # A node that is not drawn gets the number `size`, which marks its edges as padding. So does the extra last
        # entry, which the padding in `arriving` reads.
        new_numbers = jnp.full(whole.size + 1, size, "int32").at[nodes].set(position)

        arriving = self._edges_into(nodes)
        senders = new_numbers[whole.senders.at[arriving].get(mode="fill", fill_value=whole.size)]
        receivers = new_numbers[whole.receivers.at[arriving].get(mode="fill", fill_value=whole.size)]
        inside = (senders < size) & (receivers < size)
        (kept,) = jnp.nonzero(inside, size=min(len(arriving), size * size), fill_value=len(arriving))
        return SparseGraph(
            senders=senders.at[kept].get(mode="fill", fill_value=0),
            receivers=receivers.at[kept].get(mode="fill", fill_value=size),
            weights=whole.weights[arriving].at[kept].get(mode="fill", fill_value=1),
            latents=nodes[:, None],
            self_loops=whole.self_loops,
            count=count,
        )

    def _edges_into(self, nodes: Array) -> Array:
        """The increasing indices of the edges into these nodes, padded to a static length with an invalid index."""
        total, room = len(self.graph.senders), self._degree_sums.most_edges(len(nodes))
        if 2 * room >= total:  # Selecting would save little, so take all edges. `draw` drops the others.
            return jnp.arange(total, dtype="int32")
        nodes = jnp.sort(nodes)
        degrees = self._starts[nodes + 1] - self._starts[nodes]
        slots = jnp.arange(room, dtype="int32")
        # Lay the nodes' ranges of edges end to end. A slot's shift leads from there to its index in the whole list.
        shifts = jnp.repeat(self._starts[nodes + 1] - jnp.cumsum(degrees), degrees, total_repeat_length=room)
        return jnp.where(slots < degrees.sum(), slots + shifts, total)


def _choose(key: Array, total: int, count: int) -> Array:
    """The first `count` steps of a Fisher–Yates shuffle of `total` nodes. A longer draw starts with a shorter one."""
    steps = jnp.arange(count, dtype="int32")
    swaps = jnp.stack([steps, jax.random.randint(key, (count,), steps, total, "int32")], 1)

    def swap(order: Array, pair: Array) -> tuple[Array, None]:
        return order.at[pair].set(order[pair[::-1]]), None

    return lax.scan(swap, jnp.arange(total, dtype="int32"), swaps)[0][:count]


@dataclasses.dataclass(frozen=True)
class _DegreeSums:
    """`sums[k]` is the sum of the 2^k largest degrees. These Python integers fix a subgraph's shapes under `jit`."""

    sums: tuple[int, ...]

    @classmethod
    def of(cls, degrees: np.ndarray) -> "_DegreeSums":
        running = np.sort(degrees)[::-1].cumsum()
        counts = np.minimum(2 ** np.arange(len(degrees).bit_length() + 1), len(degrees))
        return cls(tuple(running[counts - 1].tolist()))

    def most_edges(self, nodes: int) -> int:
        """A bound on the edges that end at any set of this many nodes."""
        power = nodes.bit_length() - 1
        # The mean of the largest degrees falls as more are taken, so scaling up `sums[power]` also gives a bound.
        return max(1, min(self.sums[power + 1], math.ceil(self.sums[power] * nodes / 2**power)))
