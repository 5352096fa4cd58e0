"""Edges of a list."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgnnlimit._pytree import PyTree
from jgnnlimit._reductions.edges import Edges, PairFunction
from jgnnlimit._reductions.tiles import divide, take, with_derivative_of


def segment_sums(values: Array, segments: Array, count: int) -> Array:
    """`segment_sum`, corrected by two more passes: a running sum over a large segment loses digits."""
    sums = jax.ops.segment_sum(values, segments, count)
    sizes = jax.ops.segment_sum(jnp.ones(len(values), "int32"), segments, count).reshape(-1, *[1] * (values.ndim - 1))
    corrected = lax.stop_gradient(sums)
    for _ in range(2):
        share = corrected / jnp.maximum(sizes, 1)
        residuals = jax.ops.segment_sum(lax.stop_gradient(values) - share[segments], segments, count)
        # The barrier stops XLA from adding the small residuals, one by one, to the large total.
        corrected = lax.optimization_barrier(residuals) + share * sizes
    return with_derivative_of(jnp.where(jnp.isinf(sums), sums, corrected), sums)


def segment_winners(values: Array, segments: Array, count: int) -> Array:
    """The first row that attains each segment's maximum, channel by channel; len(values) if it has none. NaN wins."""
    values = lax.optimization_barrier(lax.stop_gradient(jnp.where(jnp.isnan(values), jnp.inf, values)))
    best = jax.ops.segment_max(values, segments, count)
    rows = jnp.where(values == best[segments], jnp.arange(len(values))[:, None], len(values))
    return jnp.minimum(jax.ops.segment_min(rows, segments, count), len(values))


class SparseEdges(Edges):
    """Edge e runs from `senders[e]` to `receivers[e]`. A receiver equal to `size` marks padding."""

    def __init__(self, senders: Array, receivers: Array, weights: Array, size: int) -> None:
        self.senders, self.receivers, self.weights, self.size = senders, receivers, weights, size

    def sums(self, messages: Array) -> Array:
        return self._sums(self.weights[:, None] * messages[self.senders])

    def mean(self, messages: Array) -> Array:
        return self._mean(self.weights[:, None] * messages[self.senders])

    def max(self, messages: Array) -> Array:
        return self._max(self.weights[:, None] * messages[self.senders])

    def pair_mean(self, function: PairFunction, own: PyTree, others: Array) -> Array:
        return self._mean(self._values(function, own, others))

    def pair_max(self, function: PairFunction, own: PyTree, others: Array) -> Array:
        return self._max(self._values(function, own, others))

    def attend(self, function: PairFunction, own: Array, others: Array, messages: Array) -> Array:
        c, logits = self._values(function, own, others)
        weights = jnp.where(self.receivers[:, None] < self.size, 1 if c is None else c, 0).astype(messages.dtype)
        if logits is not None:
            logits = jnp.where(weights == 0, -jnp.inf, logits)
            shift = jnp.maximum(lax.stop_gradient(self._max(logits)), jnp.finfo(logits.dtype).min)
            weights = weights * jnp.exp(logits - shift[self.receivers])
        return divide(self._sums(weights[..., None] * messages[self.senders]), self._sums(weights[..., None]))

    def _values(self, function: PairFunction, own: PyTree, others: Array) -> Array:
        return jax.vmap(function)(take(own, self.receivers), others[self.senders], self.weights)

    def _sums(self, values: Array) -> Array:
        return segment_sums(values, self.receivers, self.size)

    def _mean(self, values: Array) -> Array:
        return divide(self._sums(values), jax.ops.segment_sum(jnp.ones_like(values[:, :1]), self.receivers, self.size))

    def _max(self, values: Array) -> Array:
        winners = segment_winners(values, self.receivers, self.size)
        return jnp.take_along_axis(values, winners, 0, mode="fill", fill_value=0)
