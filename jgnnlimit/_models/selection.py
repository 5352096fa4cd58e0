"""The start of a random permutation, without sorting the rest of it.

`jax.random.permutation` sorts by random 32-bit words, in a few rounds. Followed backwards from the last round, each
round needs only the entries at a few ranks. Uniform words show by their leading bits roughly which rank they have, so
only the few that may hold a wanted rank are sorted. In the rare case that they overflow their array, all are.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

_BLOCK = 16  # `_locate` first finds the block of so many bins, and then the bin within it.


def choose(key: Array, total: int, count: int) -> Array:
    """Return exactly `jax.random.permutation(key, total)[:count]`."""
    if total < max(4096, 32 * count):
        return jax.random.permutation(key, total)[:count].astype("int32")
    rounds = []
    # This is JAX's own number of rounds, and its own use of the key.
    for _ in range(math.ceil(3 * math.log(total) / math.log(2**32 - 1))):
        key, round_key = jax.random.split(key)
        rounds.append(lax.optimization_barrier(jax.random.bits(round_key, (total,), "uint32")))
    chosen = smallest(rounds.pop(), count)
    for words in reversed(rounds):
        chosen = at_ranks(words, chosen)
    return chosen


def smallest(words: Array, count: int) -> Array:
    """`argsort(words)[:count]`. Of uniform words, only those under a threshold are sorted."""
    expected = 2 * count + 64  # So many fall under the threshold on average, so fewer than `count` almost never do.
    marked = words < jnp.uint32(min(2**32 * expected // len(words), 2**32 - 1))
    _, members, found = _sort_marked(words, marked, 2 * expected)
    return _or_sort(members[:count], (found < count) | (found > len(members)), words, jnp.arange(count))


def at_ranks(words: Array, ranks: Array) -> Array:
    """`argsort(words)[ranks]`. Of uniform words, only the small buckets that hold those ranks are sorted."""
    bits = len(words).bit_length() - 2  # A bucket holds two to four words on average.
    buckets = (words >> (32 - bits)).astype("int32")
    bucket_sizes = jnp.zeros(1 << bits, "int32").at[buckets].add(1)
    wanted, rank_within = _locate(bucket_sizes, ranks)
    marked = jnp.zeros(1 << bits, bool).at[wanted].set(True)[buckets]
    # The bucket of a given word holds that word and two to four others on average, so six for each leave room to spare.
    member_words, members, found = _sort_marked(words, marked, 6 * len(ranks) + 128)
    starts = jnp.searchsorted(member_words, wanted.astype("uint32") << (32 - bits))
    return _or_sort(members[starts + rank_within], found > len(members), words, ranks)


def _sort_marked(words: Array, marked: Array, room: int) -> tuple[Array, Array, Array]:
    """The first `room` marked words in order of size, their places, and how many are marked in all."""
    slots, found = jnp.arange(room, dtype="int32"), marked.sum(dtype="int32")
    places, _ = _locate(marked, slots)  # As bins of size 0 or 1, the marks give the place of each marked word.
    return *lax.sort_key_val(jnp.where(slots < found, words[places], jnp.uint32(2**32 - 1)), places), found


def _or_sort(selected: Array, failed: Array, words: Array, ranks: Array) -> Array:
    """Sort all words after all, if the selection failed. Unlike `cond`, a loop is also skipped under vmap."""

    def sort_all(state: tuple[Array, Array]) -> tuple[Array, Array]:
        pending = jnp.where(state[0], words, 0)  # Depending on the state keeps the sort inside the loop.
        return jnp.bool(False), jnp.argsort(pending)[ranks].astype("int32")

    return lax.while_loop(lambda state: state[0], sort_all, (failed, selected))[1]


def _locate(sizes: Array, ranks: Array) -> tuple[Array, Array]:
    """Items lie in bins of these sizes. Return the bin of the item at each rank, and its rank within that bin."""
    blocks = jnp.pad(sizes, (0, -len(sizes) % _BLOCK)).reshape(-1, _BLOCK)  # A running sum of all bins is slow.
    totals = blocks.sum(1, dtype="int32")
    ends = jnp.cumsum(totals)
    block = jnp.minimum(jnp.searchsorted(ends, ranks, side="right"), len(ends) - 1)
    ranks = ranks - (ends - totals)[block]
    passed = jnp.cumsum(blocks[block], 1, dtype="int32") <= ranks[:, None]
    bins = block * _BLOCK + passed.sum(1, dtype="int32")
    return bins.astype("int32"), ranks - jnp.where(passed, blocks[block], 0).sum(1, dtype="int32")
