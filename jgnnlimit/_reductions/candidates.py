"""Lists of the sources that may win max_j exp(-|x - y_j|² · rate) m_j somewhere in a box of targets x.

Up to a term that all sources share, ln|w_j m_j| is affine in x. So one source beats another on a whole box if it does
so at the worst corner.

Shapes are static, so all lists lie in one array, and are read in blocks of a fixed size, in the order of the sources. A
lane is a position within a block.
"""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

BLOCK = 256
_RUN = 16  # This many sources are compared with the targets in one unrolled step.


class Store(NamedTuple):
    """Room for many lists."""

    table: Array  # (dim + 2, slots): a source's coordinates, ln|m| or NaN if it cannot win, and m.
    numbers: Array  # (slots,): which source it is.

    def read(self, start: Array, size: int) -> "Store":
        slices = (lax.dynamic_slice_in_dim(array, start, size, -1, allow_negative_indices=False) for array in self)
        return Store(*slices)

    def write(self, start: Array | int, part: "Store") -> "Store":
        update = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=-1)
        return Store(update(self.table, part.table), update(self.numbers, part.numbers))


class Span(NamedTuple):
    """Where a list lies in the store."""

    start: Array
    length: Array


class _Scores(NamedTuple):
    """How good some sources are on one box. Lengths are in units of the kernel's scale."""

    offsets: list[Array]  # The sources' coordinates, relative to the box's centre.
    score: Array  # ln|w m| at the centre, with the sign for which larger is better.
    slack: Array  # How far rounding and underflow may move the score within the box.


def all_sources(points: Array, messages: Array) -> tuple[Store, Array]:
    """The list of all sources, and the sign of the maxima.

    If all messages are negative, so is the sign, and the smallest |w m| wins.
    """
    sign = jnp.where((messages >= 0).any(), 1, -1).astype(messages.dtype)
    logs = jnp.where(sign * messages > 0, jnp.log(jnp.abs(messages)), jnp.nan)
    return Store(jnp.vstack([points.T, logs, messages]), jnp.arange(len(points), dtype="int32")), sign


def prune(
    store: Store, span: Span, destination: Array, low: Array, high: Array, rate: Array, sign: Array
) -> tuple[Store, Array]:
    """Copy a list without the sources that cannot win on the box, and count the rest.

    A source goes when two of the best at the centre both beat it everywhere. One would not do, because a target
    may not use itself as a source.
    """
    centre, stretch = (low + high) / 2, jnp.sqrt(rate)
    half_sides = jnp.maximum(high - centre, centre - low) * stretch
    blocks, lanes = (span.length + BLOCK - 1) // BLOCK, jnp.arange(BLOCK, dtype="int32")

    def scores_of(sources: Store) -> _Scores:
        *coordinates, logs, _ = sources.table
        offsets = [(y - centre[k]) * stretch for k, y in enumerate(coordinates)]
        farthest = _total([(jnp.abs(offset) + half_sides[k]) ** 2 for k, offset in enumerate(offsets)])
        limits = jnp.finfo(logs.dtype)
        # A weight that underflows cancels its message, however large, so such a message counts as at most 1.
        underflow = jnp.where(farthest > -float(np.log(limits.tiny)) - 1, jnp.maximum(logs, 0), 0)
        rounding = 6 * float(limits.eps) * (1 + farthest + jnp.abs(logs))
        return _Scores(offsets, sign * (logs - _total([offset**2 for offset in offsets])), rounding + underflow)

    def best_in_each_lane(block: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Update each lane's best score so far, and the place in the list where it was found."""
        score, places = scores_of(store.read(span.start + block * BLOCK, BLOCK)).score, block * BLOCK + lanes
        best = lax.optimization_barrier(jnp.where((score > state[0]) & (places < span.length), score, state[0]))
        return best, jnp.where(best > state[0], places, state[1])

    scores, places = lax.fori_loop(0, blocks, best_in_each_lane, (jnp.full(BLOCK, -jnp.inf, low.dtype), lanes))
    # The two leaders come from different lanes. They need not be the best two of all: any two prune correctly.
    leaders = []
    for _ in range(2):
        lane = jnp.argmax(scores)
        leader = scores_of(store.read(span.start + places[lane], 1))
        leaders.append((leader.offsets, jnp.where(scores[lane] > -jnp.inf, leader.score - leader.slack, -jnp.inf)))
        scores = jnp.where(lanes == lane, -jnp.inf, scores)

    def copy_survivors(block: Array, state: tuple[Store, Array]) -> tuple[Store, Array]:
        """Append those sources of one block that at least one leader does not beat on the whole box."""
        store, count = state
        sources = lax.optimization_barrier(store.read(span.start + block * BLOCK, BLOCK))
        offsets, score, slack = scores_of(sources)
        survives = jnp.zeros(BLOCK, bool)
        for rival, least_score in leaders:
            # This is the most that a source can gain on the leader between the centre and a corner.
            gain = 2 * _total([jnp.abs(offset - rival[k]) * half_sides[k] for k, offset in enumerate(offsets)])
            survives |= score + slack + jnp.where(least_score > -jnp.inf, gain, 0) >= least_score
        order, added = _true_lanes(survives & (block * BLOCK + lanes < span.length))
        kept = Store(jnp.stack([_gather(row, order) for row in sources.table]), _gather(sources.numbers, order))
        return store.write(destination + count, lax.optimization_barrier(kept)), count + added

    return lax.fori_loop(0, blocks, copy_survivors, (store, jnp.int32(0)))


def compare(
    store: Store,
    span: Span,
    targets: Array,
    selves: Array,
    rate: Array,
    state: tuple[Array, Array],
    unsettled: Callable[[Array], Array],
) -> tuple[tuple[Array, Array], Array]:
    """Improve the (maxima, winners) of `state` with a list, while `unsettled(maxima)`, and count the sources read.

    `targets` has shape (dim, nodes), and `selves` holds the source that each may not use.
    """

    def step(loop: tuple[tuple[Array, Array], Array]) -> tuple[tuple[Array, Array], Array]:
        (best, winners), done = loop
        table, numbers = (array[..., None] for array in store.read(span.start + done, _RUN))
        listed = done + jnp.arange(_RUN, dtype="int32")[:, None] < span.length
        # NaN marks what is absent, as it never wins.
        messages = lax.optimization_barrier(jnp.where(listed, table[-1], jnp.nan))
        weights = jnp.exp(-_total([(x - table[k]) ** 2 for k, x in enumerate(targets)]) * rate)
        products = lax.optimization_barrier(jnp.where(numbers != selves, weights * messages, jnp.nan))
        for j in range(_RUN):
            better = products[j] > best
            best, winners = jnp.where(better, products[j], best), jnp.where(better, numbers[j], winners)
        return (best, winners), done + _RUN

    def goes_on(loop: tuple[tuple[Array, Array], Array]) -> Array:
        (best, _), done = loop
        return (done < span.length) & unsettled(best)

    return lax.while_loop(goes_on, step, (state, jnp.int32(0)))


def _true_lanes(flags: Array) -> tuple[Array, Array]:
    """`flatnonzero` of a block, and the count. Counting bits in words is several times faster than a `cumsum`."""
    bits = jnp.uint32(1) << jnp.arange(32, dtype="uint32")
    words = jnp.where(flags.reshape(-1, 32), bits, 0).sum(1, dtype="uint32")
    sizes = lax.population_count(words)
    ends = (jnp.tri(len(words), dtype="uint32") * sizes).sum(1, dtype="uint32")
    # A lane's rank is the number of true lanes before it: those of earlier words, and the lower bits of its own.
    ranks = ((ends - sizes)[:, None] + lax.population_count(words[:, None] & (bits - 1))).ravel()
    lanes = jnp.arange(BLOCK, dtype="int32")  # Of the lanes of one rank, the true one is the last.
    return jnp.zeros_like(lanes).at[ranks].max(lanes, mode="promise_in_bounds"), ends[-1].astype("int32")


def _gather(row: Array, lanes: Array) -> Array:
    return row.at[lanes].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _total(terms: list[Array]) -> Array:
    return functools.reduce(operator.add, terms)
