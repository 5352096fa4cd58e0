"""The one operation through which nodes meet: a reduction over the neighbours j of message(own_i, sent_j, w_ij)."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from jgnnlimit._core.traced import Code
from jgnnlimit._pytree import PyTree
from jgnnlimit._reductions.edges import Edges, PairFunction
from jgnnlimit._reductions.tiles import length, map_tiles

Reduction = Literal["sum", "relative_sum", "mean", "all_pairs", "softmax", "largest", "max", "apply", "eigenvectors"]
Kind = Literal["mean", "max", "apply"]
# "everyone" joins all nodes with weight 1. The others add or remove self loops; "unit_loops" adds them with weight 1.
EdgeView = Literal["everyone", "loops", "unit_loops", "no_loops"]


def has_loops(view: EdgeView | None, self_loops: bool) -> bool:
    return self_loops if view is None else view != "no_loops"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class AggregationOp:
    """What is reduced, and how. Its operands are what each node sends, and then whatever else the message reads.

    | `reduce` | result at node i |
    |---|---|
    | "sum", "mean", "max" | the sum, the mean or the maximum of the messages over the neighbours |
    | "relative_sum" | their sum up to a factor that all nodes share, for formulas in which that cancels |
    | "all_pairs" | their sum divided by α n, where α is the sparsity: the graphon shift |
    | "softmax" | the mean of the last `width` sent values, under the weights c · exp(logits) that the message returns |
    | "largest" | a scale that need not be exact: the largest message, or without one, the largest value sent at all |
    | "apply" | the message itself, which takes all the neighbours at once |
    | "eigenvectors" | for a sent (s, z): the leading eigenvectors of s_i w_ij s_j over s_i, with their signs from z |
    """

    reduce: Reduction
    width: int
    dtype: Any
    view: EdgeView | None = None  # None leaves the edges as they are.
    weighted: bool = True  # Otherwise every edge has weight 1.
    message: Code | None = None  # None stands for w_ij · sent_j, which has the fast paths.
    own: tuple[bool, ...] = ()  # For each further operand, whether it has a row for each node.
    reverse: bool = False  # Whether messages flow against the edges, which matters only on a directed graph.

    @property
    def kind(self) -> Kind:
        """What its limit is: an integral, a supremum, or a function of a large sample."""
        return self.reduce if self.reduce in ("max", "apply") else "mean"  # type: ignore[return-value]

    @property
    def is_pooling(self) -> bool:
        """Whether all nodes get the same result."""
        of_all_nodes = self.reduce == "largest" and self.message is None
        return of_all_nodes or (self.view == "everyone" and not any(self.own))

    @property
    def with_true_slope(self) -> "AggregationOp":
        """The same operation, with no `stop_gradient` in its message."""
        return dataclasses.replace(self, message=self.message and self.message.with_true_slope)

    @property
    def heads(self) -> int:
        """The number of attention heads of a softmax, whose message returns c or logits with a value for each."""
        assert self.message is not None
        return max(term.aval.shape[0] for term in self.message.jaxpr.outvars)  # type: ignore[attr-defined]

    def own_rows(self, operands: Sequence[Array]) -> tuple[Array, ...]:
        """Those of the further operands that have a row for each node."""
        return tuple(operand for operand, own in zip(operands, self.own, strict=True) if own)

    def on_edge(self, operands: Sequence[Array]) -> PairFunction:
        """The message as a function of one node's `own_rows`, of what a neighbour sends, and of the weight."""

        def message(own_row: Sequence[Array], *neighbor: Array) -> PyTree:
            if self.message is None:
                sent, weight = neighbor
                return weight * sent
            remaining = iter(own_row)
            rest = [next(remaining) if own else operand for operand, own in zip(operands, self.own, strict=True)]
            return self.message(*neighbor, *rest)

        return message


def reduce_over(
    edges: Edges, aggregation: AggregationOp, sent: Array, operands: Sequence[Array], has_tails: bool = False
) -> Array:
    """The aggregation at the edges' targets. `sent` has a row for each source. "all_pairs" is left undivided."""
    reduce, own, message = aggregation.reduce, aggregation.own_rows(operands), aggregation.on_edge(operands)
    if reduce == "eigenvectors":
        raise ValueError("eigenvectors depend on the whole graph, and are no function of one node's neighbours")
    if reduce == "largest" and aggregation.message is None:
        result = jnp.broadcast_to(sent.max(0), (length(edges.targets), aggregation.width))
    elif reduce == "apply":
        result = apply_to_multisets(edges, aggregation, sent, operands)
    elif reduce == "softmax":
        result, _ = softmax_mean(edges, aggregation, operands, sent, has_tails)
    elif aggregation.message is not None:  # With a message, "largest" is computed as "max" is.
        reduce_pairs = {"sum": edges.pair_sums, "mean": edges.pair_mean}.get(reduce, edges.pair_max)
        result = reduce_pairs(message, own, sent)
    else:
        result = keep_nan(sent, {"mean": edges.mean, "max": edges.max}.get(reduce, edges.sums)(sent))
    return result.astype(aggregation.dtype)


def over_own_loop(aggregation: AggregationOp, sent: Array, operands: Sequence[Array], weights: Array) -> Array:
    """The aggregation at nodes whose only neighbour is the node itself. For "apply", what is sent stands in for it."""
    if aggregation.reduce in ("softmax", "apply"):
        return sent[:, -aggregation.width :]
    return jax.vmap(aggregation.on_edge(operands))(aggregation.own_rows(operands), sent, weights)


def keep_nan(messages: Array, result: Array) -> Array:
    """A NaN in one message makes that channel NaN at every node, whichever path the reduction took."""
    return jnp.where(jnp.isnan(messages).any(0), jnp.nan, result)


def softmax_mean(
    edges: Edges,
    aggregation: AggregationOp,
    operands: Sequence[Array],
    sent: Array,
    has_tails: bool,
    marks: Array | None = None,
) -> tuple[Array, Array]:
    """The mean of the messages under the attention weights, head by head, and each head's mean of the `marks`.

    The last of the marks is taken under the squares of the weights.

    Far out in a tail of P, a tiny mass may meet a huge weight. With `has_tails`, the logarithm of the mass is therefore
    added to the logits, so that neither factor leaves the range of floats.
    """
    features, messages = jnp.split(sent, [sent.shape[1] - aggregation.width], 1)
    if has_tails:
        present = edges.masses > 0
        features = jnp.column_stack([features, jnp.log(jnp.where(present, edges.masses, 1))])
        edges = edges.with_fields(masses=present.astype(edges.masses.dtype))

    def scores(own: PyTree, other: Array, weight: Array) -> tuple[Array | None, Array | None]:
        c, logits = aggregation.on_edge(operands)(own, other[:-1] if has_tails else other, weight)
        if has_tails:
            logits = other[-1:] + (jnp.zeros_like(c) if logits is None else logits)
        return None if c is None else jnp.where(c < 0, jnp.nan, c), logits  # A negative c is no weight of a mean.

    by_head = messages.reshape(len(messages), aggregation.heads, -1)
    width, own = by_head.shape[2], aggregation.own_rows(operands)
    if marks is None:
        means = edges.attend(scores, own, features, by_head)
    else:
        by_head = jnp.concatenate([by_head, jnp.repeat(marks[:, None], aggregation.heads, 1).astype(sent.dtype)], 2)
        means = edges.attend_and_squares(scores, own, features, by_head)
    return keep_nan(messages, means[..., :width].reshape(len(means), -1)), means[..., width:]


def apply_to_multisets(
    edges: Edges, aggregation: AggregationOp, sent: Array, operands: Sequence[Array], loops: Array | None = None
) -> Array:
    """Hand the message all of a node's neighbours. `loops`, what each node sends itself, replaces the last of them."""
    function, count = aggregation.on_edge(operands), length(edges.sources)
    assert aggregation.message is not None
    # Besides the operands, the message takes the neighbours' features and weights, and perhaps a mask.
    masked = len(aggregation.message.jaxpr.invars) - len(operands) == 3
    if not (masked or edges.complete):
        raise ValueError("nodes here have different numbers of neighbours, so F needs a `mask` argument")
    neighbors_of = edges.neighbor_lists(aggregation.message.jaxpr.invars[0].aval.shape[0])  # type: ignore[attr-defined]

    def node(target: PyTree, own: PyTree, loop: Array | None, index: Array) -> Array:
        neighbors, weights, mask = neighbors_of(target, index)
        features = sent[neighbors]
        if loop is not None:
            features, weights, mask = features.at[-1].set(loop), weights.at[-1].set(1), mask.at[-1].set(True)
        if not masked:
            return function(own, features, weights)
        # Handing a lone node a full mask keeps the discarded result, and so the gradient, finite.
        lone = ~mask.any()
        return jnp.where(lone, 0, function(own, features, weights, mask | lone))  # type: ignore[call-arg]

    nodes = edges.targets, aggregation.own_rows(operands), loops, jnp.arange(length(edges.targets))
    tile_size = max((1 << 18) // count, 1)  # A tile holds about 2¹⁸ pairs.
    return map_tiles(jax.checkpoint(lambda rows: jax.vmap(node)(*rows)), nodes, tile_size, edges.mesh)
