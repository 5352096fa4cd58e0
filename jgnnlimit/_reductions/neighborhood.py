"""What a layer sees of a graph or of a limit."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jgnnlimit import _checks
from jgnnlimit._pytree import PyTree
from jgnnlimit._reductions.edges import Edges, PairFunction
from jgnnlimit._reductions.sparse import SparseEdges
from jgnnlimit._reductions.tiles import divide, length, map_tiles, take

Message = Callable[[Array], Array]


class Neighborhood:
    """The neighbours of all nodes at once: the other nodes on a graph, the measure P in the limit.

    Every method returns one row for each node, and 0 for a node without neighbours. `psi` maps one feature vector to
    one message, and `fn(z_i, z_j, w_ij)` maps one edge to a vector. A NaN in a message makes that whole channel NaN.
    """

    def __init__(self, edges: Edges, own: Array, others: Array) -> None:
        self._edges, self._own, self._others = edges, own, others

    @property
    def own(self) -> Array:
        """The nodes' own features z_i, of shape (nodes, width)."""
        return self._own

    def mean(self, psi: Message) -> Array:
        """mean_j w_ij ψ(z_j)."""
        return reduce_messages(self._edges.mean, psi, self._others)

    def max(self, psi: Message) -> Array:
        """max_j w_ij ψ(z_j), channel by channel."""
        return reduce_messages(self._edges.max, psi, self._others)

    def average(self, psi: Message) -> Array:
        """Σ_j w_ij ψ(z_j) / Σ_j w_ij."""
        return reduce_messages(self._edges.average, psi, self._others)

    def symmetric_average(self, psi: Message) -> Array:
        """Σ_j w_ij ψ(z_j) / sqrt(d_i d_j), with d_i = Σ_j w_ij."""
        own, others = (divide(jnp.ones_like(d), jnp.sqrt(jnp.where(d == 0, 1, d)) * (d != 0)) for d in self._degrees())
        return own * reduce_messages(lambda messages: self._edges.sums(others * messages), psi, self._others)

    def pair_mean(self, fn: PairFunction, *, own: PyTree = None) -> Array:
        """mean_j fn(z_i, z_j, w_ij). `own`, any arrays with one row for each node, takes the place of z_i."""
        return self._edges.pair_mean(as_vector(fn, "fn"), self.own if own is None else own, self._others)

    def pair_max(self, fn: PairFunction, *, own: PyTree = None) -> Array:
        """max_j fn(z_i, z_j, w_ij), channel by channel. `own` is as in `pair_mean`."""
        return self._edges.pair_max(as_vector(fn, "fn"), self.own if own is None else own, self._others)

    def attend(self, psi: Message, *, c: PairFunction | None = None, logits: PairFunction | None = None) -> Array:
        """Σ_j a_ij ψ(z_j) / Σ_j a_ij, with a = c · exp(logits). With H values of a, each weighs its H-th of ψ."""
        if c is None and logits is None:
            raise ValueError("attend needs c, logits or both")

        def terms(*edge: Array) -> tuple[Any, Any]:
            factor = None if c is None else as_vector(c, "c")(*edge)
            exponent = None if logits is None else as_vector(logits, "logits")(*edge)
            return None if factor is None else jnp.where(factor < 0, jnp.nan, factor), exponent

        def attend(messages: Array) -> Array:
            shapes = jax.eval_shape(terms, self.own[0], self._others[0], messages[0, 0])
            (heads,) = jnp.broadcast_shapes(*(term.shape for term in jax.tree.leaves(shapes)))
            if messages.shape[1] % heads:
                raise ValueError(
                    f"c or logits must return a scalar, or one value for each head; its {heads} values do not divide "
                    f"psi's width, {messages.shape[1]}"
                )
            out = self._edges.attend(terms, self.own, self._others, messages.reshape(len(messages), heads, -1))
            return out.reshape(len(out), -1)

        return reduce_messages(attend, psi, self._others)

    def apply(self, function: Callable[..., Array], *, masked: bool = False) -> Array:
        """function(z_i, neighbours' features, weights) on whole neighbourhoods; see `Aggregation`."""
        return apply_to_multisets(function, masked, self._edges, self.own, self._others)

    def _degrees(self) -> tuple[Array, Array]:
        degrees = self._edges.sums(jnp.ones_like(self._others[:, :1]))
        return degrees, degrees


def reduce_messages(reduce: Callable[[Array], Array], psi: Message, features: Array) -> Array:
    messages = _checks.on_rows(psi, features, "psi")
    return jnp.where(jnp.isnan(messages).any(0), jnp.nan, reduce(messages))


def as_vector(function: Callable[..., Any], name: str) -> Callable[..., Array]:
    def vector(*args: Any, **kwargs: Any) -> Array:
        out = jnp.atleast_1d(_checks.floating(function(*args, **kwargs)))
        if out.ndim != 1:
            raise ValueError(f"{name} must return a scalar or a vector, got shape {out.shape}")
        return out

    return vector


def apply_to_multisets(function: Callable[..., Array], masked: bool, edges: Edges, own: Array, others: Array) -> Array:
    if isinstance(edges, SparseEdges):
        raise ValueError("an Aggregation cannot run on a sparse graph; use graph.to_dense(), or means and maxima")
    if not (masked or edges.complete):
        raise ValueError("nodes here have different numbers of neighbours, so F needs a `mask` argument")
    function, count = as_vector(function, "F"), length(edges.sources)

    def node(target: PyTree, feature: Array, index: Array) -> Array:
        neighbors = jnp.arange(count - 1) + (jnp.arange(count - 1) >= index) if edges.skip_self else jnp.arange(count)
        weights, presence = jax.vmap(edges.pair, (None, 0))(target, take(edges.sources, neighbors))
        if not masked:
            return function(feature, others[neighbors], weights)
        # Handing a lone node a full mask keeps the discarded result, and so the gradient, finite.
        lone = ~presence.any()
        return jnp.where(lone, 0, function(feature, others[neighbors], weights, mask=presence.astype(bool) | lone))

    nodes = (edges.targets, own, jnp.arange(len(own)))
    return map_tiles(jax.checkpoint(lambda rows: jax.vmap(node)(*rows)), nodes, max((1 << 18) // count, 1), edges.mesh)
