"""Reductions over a list of edges, by scatters from one chunk of edges at a time.

A scatter adds its terms one after another, which loses digits at a node of high degree. Such sums are therefore taken
again in fixed-point integers, which add up exactly. Maxima are taken on the bits of the floats, which keeps NaN.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgnnlimit._numerics import as_ranks, divide, from_ranks, with_derivative_of
from jgnnlimit._pytree import PyTree
from jgnnlimit._reductions.edges import Edges, PairFunction, times_exp, with_ones
from jgnnlimit._reductions.tiles import take

State = TypeVar("State")
_CHUNK = 1 << 15
_SHORT_SUM = 128  # Terms that a running sum can take without a correction.


def segment_sums(values: Array, segments: Array, count: int) -> Array:
    """`segment_sum`, with more passes: a running sum over a large segment loses digits."""
    sums, constants = jax.ops.segment_sum(values, segments, count), lax.stop_gradient(values)
    sizes = jax.ops.segment_sum(jnp.ones(len(values), "int32"), segments, count)
    accurate = _fixed_point_sums(
        lax.stop_gradient(sums), sizes, lambda f: jax.ops.segment_sum(f(constants, segments), segments, count)
    )
    return with_derivative_of(accurate, sums)


def _fixed_point_sums(sums: Array, sizes: Array, add_up: Callable[[Callable[[Array, Array], Array]], Array]) -> Array:
    """More exact `sums` of segments of these `sizes`. `add_up(f)` sums f(terms, their segments) by segment.

    Each term is written as two integers, a whole number of units and a fraction of one, which add up exactly.
    """
    dtype = jnp.promote_types(sums.dtype, "float32")
    integer = jnp.dtype(f"int{8 * dtype.itemsize}")
    bound = add_up(lambda terms, _: jnp.abs(terms).astype(dtype))
    # Masking with the bits of inf keeps only the exponent. The unit is then so large that no sum of integers overflows.
    power_of_two = (bound.view(integer) & jnp.array(jnp.inf, dtype).view(integer)).view(dtype)
    unit = jnp.maximum(power_of_two * 2.0 ** (4 - 8 * dtype.itemsize), jnp.finfo(dtype).tiny)
    # A fraction counts in steps of 1 / parts, which are coarse enough that a segment's fractions cannot overflow.
    parts = 2.0 ** (8 * dtype.itemsize - 1) / jnp.maximum(sizes, 1).astype(dtype).reshape(-1, *[1] * (sums.ndim - 1))

    def digits(terms: Array, at: Array) -> Array:
        whole = jnp.round(terms / unit[at])
        return jnp.stack([whole, jnp.round((terms / unit[at] - whole) * parts[at])], -1).astype(integer)

    whole, fraction = jnp.unstack(add_up(digits).astype(dtype), axis=-1)
    return jnp.where(jnp.isfinite(bound), (whole + fraction / parts) * unit, sums).astype(sums.dtype)


def segment_winners(values: Array, segments: Array, count: int) -> Array:
    """The first row that attains each segment's maximum, channel by channel; len(values) if it has none. NaN wins."""
    values = lax.optimization_barrier(lax.stop_gradient(jnp.where(jnp.isnan(values), jnp.inf, values)))
    best = jax.ops.segment_max(values, segments, count)
    rows = jnp.where(values == best[segments], jnp.arange(len(values))[:, None], len(values))
    return jnp.minimum(jax.ops.segment_min(rows, segments, count), len(values))


class _EdgeChunk(NamedTuple):
    senders: Array
    receivers: Array
    weights: Array
    places: Array  # The edges' indices in the whole list.


Terms = Callable[[_EdgeChunk], Array]  # One row for each edge of a chunk.


class SparseEdges(Edges):
    """Edge e runs from `senders[e]` to `receivers[e]`. A receiver equal to `size` marks padding.

    The list is read in chunks, so no array holds a message for every edge.
    """

    complete = False

    def __init__(self, senders: Array, receivers: Array, weights: Array, size: int) -> None:
        self.senders, self.receivers, self.weights, self.size = senders, receivers, weights, size
        self.targets = self.sources = jnp.arange(size, dtype="int32")

    def sums(self, messages: Array) -> Array:
        return self._sums(_products(messages))

    def mean(self, messages: Array) -> Array:
        return self._mean(_products(messages))

    def max(self, messages: Array) -> Array:
        return self._max(_products(messages))

    def pair_mean(self, function: PairFunction, own: PyTree, others: Array) -> Array:
        return self._mean(_pair_values(function, own, others))

    def pair_sums(self, function: PairFunction, own: PyTree, others: Array) -> Array:
        return self._sums(_pair_values(function, own, others))

    def pair_max(self, function: PairFunction, own: PyTree, others: Array) -> Array:
        return self._max(_pair_values(function, own, others))

    def neighbor_lists(self, count: int) -> Callable[[PyTree, Array], tuple[Array, Array, Array]]:
        receivers, order = lax.sort_key_val(self.receivers, jnp.arange(len(self.receivers)))
        starts = jnp.searchsorted(receivers, jnp.arange(self.size + 1))
        senders, weights = (jnp.pad(array[order], (0, count), "edge") for array in (self.senders, self.weights))

        def of(target: PyTree, index: Array) -> tuple[Array, Array, Array]:
            # The slice runs on into the edges of later nodes, which the mask leaves out.
            from_start = functools.partial(lax.dynamic_slice_in_dim, start_index=starts[index], slice_size=count)
            return from_start(senders), from_start(weights), jnp.arange(count) < starts[index + 1] - starts[index]

        return of

    def attend(self, function: PairFunction, own: PyTree, others: Array, messages: Array) -> Array:
        def scores(chunk: _EdgeChunk) -> tuple[Array, PyTree]:
            c, logits = _pair_values(function, own, others)(chunk)
            is_edge = chunk.receivers[:, None] < self.size
            c = jnp.where(is_edge, 1 if c is None else c, 0).astype(messages.dtype)
            return c, None if logits is None else jnp.where(is_edge, logits, -jnp.inf)

        def logits_that_count(chunk: _EdgeChunk) -> Array:
            c, logits = scores(chunk)
            return jnp.where(c == 0, -jnp.inf, logits)

        shift = None
        if self._shape_of(scores)[1] is not None:
            shift, _ = self._winners(logits_that_count)
            shift = jnp.maximum(shift, jnp.finfo(shift.dtype).min)
        sent = with_ones(messages)

        def terms(chunk: _EdgeChunk) -> Array:
            c, logits = scores(chunk)
            weights = c if shift is None else times_exp(c, logits, shift[chunk.receivers])
            return weights[..., None] * sent[chunk.senders]

        sums = self._sums(terms)
        return divide(sums[..., :-1], sums[..., -1:])

    def _chunk(self, index: Array | int) -> _EdgeChunk:
        # With at least as many edges as nodes in a chunk, work on whole arrays of nodes adds only a constant factor.
        length = min(len(self.senders), max(_CHUNK, self.size))
        start = jnp.minimum(index * length, len(self.senders) - length)
        lists = self.senders, self.receivers, self.weights
        senders, receivers, weights = (lax.dynamic_slice_in_dim(array, start, length) for array in lists)
        places = (start + jnp.arange(length)).astype("int32")
        # The last chunk overlaps the one before it, so the edges that it repeats become padding.
        return _EdgeChunk(senders, jnp.where(places < index * length, self.size, receivers), weights, places)

    def _fold(self, step: Callable[[State, _EdgeChunk], State], state: State) -> State:
        """Run `step` over all chunks, without keeping any chunk's values for the backward pass."""
        count = -(-len(self.senders) // max(_CHUNK, self.size))
        if count == 1:
            return step(state, self._chunk(0))
        body = jax.checkpoint(lambda state, index: (step(state, self._chunk(index)), None), prevent_cse=False)
        return lax.scan(body, state, jnp.arange(count, dtype="int32"))[0]

    def _shape_of(self, terms: Callable[[_EdgeChunk], PyTree]) -> PyTree:
        return jax.eval_shape(lambda: terms(self._chunk(0)))

    def _add_up(self, terms: Terms) -> Array:
        like = self._shape_of(terms)
        zeros = jnp.zeros((self.size, *like.shape[1:]), like.dtype)
        return self._fold(lambda sums, chunk: sums.at[chunk.receivers].add(terms(chunk), mode="drop"), zeros)

    def _degrees(self) -> Array:
        return jax.ops.segment_sum(jnp.ones(len(self.receivers), "int32"), self.receivers, self.size)

    def _sums(self, terms: Terms) -> Array:
        sums, degrees = self._add_up(terms), self._degrees()

        def redo(index: Array, sums: Array) -> Array:
            # The terms must depend on the index, or XLA would move them out of the loop and always compute them.
            def constants(chunk: _EdgeChunk) -> Array:
                return jnp.where(index == 0, lax.stop_gradient(terms(chunk)), 0)

            return _fixed_point_sums(
                sums, degrees, lambda f: self._add_up(lambda chunk: f(constants(chunk), chunk.receivers))
            )

        # A loop of one turn or none: unlike `cond`, it is also skipped under vmap.
        corrected = lax.fori_loop(0, jnp.where(degrees.max() > _SHORT_SUM, 1, 0), redo, lax.stop_gradient(sums))
        return with_derivative_of(corrected, sums)

    def _mean(self, terms: Terms) -> Array:
        sums = self._sums(terms)
        return divide(sums, self._degrees()[:, None].astype(sums.dtype))

    def _winners(self, terms: Terms) -> tuple[Array, Array]:
        """Each node's maximum, or 0 without an edge, and the place of the first edge that attains it. NaN wins."""
        like, nowhere = self._shape_of(terms), len(self.senders)

        def step(state: tuple[Array, Array], chunk: _EdgeChunk) -> tuple[Array, Array]:
            ranks = lax.optimization_barrier(as_ranks(terms(chunk)))
            best = state[0].at[chunk.receivers].max(ranks, mode="drop")
            places = jnp.where(ranks == best[chunk.receivers], chunk.places[:, None], nowhere)
            return best, jnp.where(best > state[0], nowhere, state[1]).at[chunk.receivers].min(places, mode="drop")

        shape, integer = (self.size, like.shape[1]), f"uint{8 * like.dtype.itemsize}"
        best, winners = self._fold(step, (jnp.zeros(shape, integer), jnp.full(shape, nowhere, "int32")))
        return from_ranks(best), winners

    def _max(self, terms: Terms) -> Array:
        best, winners = self._winners(terms)
        # Only the winning edge adds to this sum, so it equals the maximum and has its derivative.
        won = self._add_up(lambda chunk: jnp.where(winners[chunk.receivers] == chunk.places[:, None], terms(chunk), 0))
        return with_derivative_of(best, won)


def _products(messages: Array) -> Terms:
    return lambda chunk: chunk.weights[:, None] * messages[chunk.senders]


def _pair_values(function: PairFunction, own: PyTree, others: Array) -> Callable[[_EdgeChunk], PyTree]:
    return lambda chunk: jax.vmap(function)(take(own, chunk.receivers), others[chunk.senders], chunk.weights)
