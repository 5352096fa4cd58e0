"""Neighbour sampling: each node of one graph keeps a few of its incoming edges.

A node's edges lie side by side in the list. The first k steps of a Fisher–Yates shuffle put a uniform sample of k of
them in front. Only nodes with more than k edges are shuffled, so all steps together are fewer than the edges. The
shapes do not depend on k, and with one key the sample for a larger k contains that for a smaller one.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PRNGKeyArray

from jgnnlimit import _checks
from jgnnlimit._graphs.graphs import Graph
from jgnnlimit._graphs.sparse_graph import LayeredGraph, SparseGraph
from jgnnlimit._models.subgraphs import WholeGraphModel


class NeighborSampling(WholeGraphModel):
    """One graph, in which each node keeps at most k of its incoming edges, drawn uniformly without replacement.

    The size of this model is the fan-out k: a study's `sizes` are fan-outs, and `required_size` returns one. The limit
    is the network on the whole graph. A kept edge keeps its weight, so `Conv` is unbiased, and a sum is too small.

    Args:
        graph: The whole graph, as `as_graph` returns or accepts it. The model keeps it as `graph`.

    Examples:
        >>> model = jg.NeighborSampling(1 - np.eye(5))
        >>> model.sample(jax.random.key(0), 3).to_scipy().sum(1).tolist()
        [3.0, 3.0, 3.0, 3.0, 3.0]
    """

    size_symbol = "k"

    def __init__(self, graph: object) -> None:
        super().__init__(graph)
        degrees = np.diff(self._starts)
        self.full_size = int(degrees.max())
        self._by_degree = jnp.asarray(np.argsort(-degrees, kind="stable"), "int32")

    def sample(self, key: PRNGKeyArray, k: int | Sequence[int]) -> Graph:  # type: ignore[override]
        """Draw the edges, in time linear in their number.

        Args:
            key: Decides the edges.
            k: With one fan-out, all layers run on the same sampled graph. With a list, which has the first layer's
                fan-out first, each layer has a sample of its own, and the result holds those in `layers`. A
                fan-out of -1 keeps all edges, as in PyTorch Geometric and DGL.
        """
        if not isinstance(k, Sequence) and np.ndim(k) == 0:
            return _keep(self, key, self.checked_size(k)).with_fields(nodes=self.graph.nodes)
        if not (fanouts := [self.checked_size(each) for each in k]):  # type: ignore[union-attr]
            raise ValueError("k must be a fan-out, or a list with one for each layer, got an empty list")
        return self.draw_layers(key, jnp.asarray(fanouts))

    def checked_size(self, n: int) -> int:
        if np.ndim(n) == 0 and _checks.is_concrete(n) and n == -1:
            return max(self.full_size, 1)
        return _checks.integer(n, "the fan-out", minimum=1, maximum=2**31 - 1)

    def smallest_size(self) -> int:
        return 1

    def node_count(self, n: int) -> int:
        return self.graph.size

    def draw_layers(self, key: Array, fanouts: Array) -> LayeredGraph:
        return LayeredGraph([_keep(self, jax.random.fold_in(key, layer), k) for layer, k in enumerate(fanouts)])

    def draw(self, key: Array, size: int, count: Array | None, sparsity: float | Array | None) -> SparseGraph:
        """Here `count` is the fan-out, and `size` is not used. Of the two, only `count` may be traced."""
        return _keep(self, key, count)


@jax.jit
def _keep(model: NeighborSampling, key: Array, fanout: Array) -> SparseGraph:
    """The graph in which each node keeps at most `fanout` of its incoming edges. The others become padding."""
    graph, starts = model.graph, model._starts
    total = len(graph.senders)
    places = jnp.arange(total, dtype="int32")
    # Each place in the list draws in advance the place to swap with: a later one of the same node, or itself.
    ends = starts.at[graph.receivers + 1].get(mode="clip")
    partners = jax.random.randint(key, (total,), places, ends, "int32")

    # By falling degree, the nodes that drop edges come first. The others start past the end, where nothing is written.
    drops_edges = jnp.diff(starts)[model._by_degree] > fanout
    firsts = jnp.where(drops_edges, starts[model._by_degree], total)
    # Small groups let a CPU skip the other nodes. On a GPU each step has a fixed cost, so all nodes take it together.
    together = 256 if jax.default_backend() == "cpu" else len(firsts)
    groups = jnp.pad(firsts, (0, -len(firsts) % together), constant_values=total)
    groups = groups.reshape(-1, together)

    def shuffle(group: Array, order: Array) -> Array:
        def swap(step: Array, order: Array) -> Array:
            here = groups[group] + step
            there = partners.at[here].get(mode="fill", fill_value=total)
            return order.at[jnp.append(here, there)].set(order[jnp.append(there, here)], mode="drop")

        return lax.fori_loop(jnp.int32(0), jnp.int32(fanout), swap, order)

    groups_to_shuffle = -(-drops_edges.sum() // together)
    order = lax.fori_loop(0, groups_to_shuffle, shuffle, places)
    receivers = jnp.where(places - starts[graph.receivers] < fanout, graph.receivers, graph.size)
    return graph.replace(senders=graph.senders[order], receivers=receivers, weights=graph.weights[order])
