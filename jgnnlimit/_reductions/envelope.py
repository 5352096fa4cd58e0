"""Exact maxima under the Gaussian kernel, in far less than n² time, by a walk through a k-d tree of the targets.

The function x ↦ max_j W(x, y_j) m_j is the upper envelope of one bump for each source, and within a small box only a
few sources are ever on top. So, one channel at a time, the tree is walked depth first with a list of candidate sources.
Each cell takes its parent's list and drops the sources that cannot win anywhere in its box, as `candidates` explains.
The targets in a leaf are then compared with what is left.

On some inputs little can be dropped, so the walk has a budget of work. The budget starts at a quarter of what the walk
may spend in all, grows by its share with each finished leaf, and falls by the work done. If it runs out, the walk gives
up, and the caller uses tiles. A hopeless walk therefore wastes only a small part of the time that tiles take.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgnnlimit._reductions import candidates, kd_tree
from jgnnlimit._reductions.candidates import Span, Store

SMALLEST_PROBLEM = 8192**2  # Up to this many pairs, tiles take less time than compiling the walk.
_SHORT = 64  # A list of this length is not worth pruning.
# Pruning costs this much for each source. The unit is one comparison at a leaf, about a nanosecond.
_PRUNING_COST = 12


class Maxima(NamedTuple):
    values: Array  # A target without a neighbour gets -inf.
    winners: Array
    complete: Array  # This is False if the walk gave up. The other fields then mean nothing.


class _Leaves(NamedTuple):
    points: Array  # (leaves, dim, points in a leaf)
    selves: Array  # The source that each target may not use.


class _Walk(NamedTuple):
    leaf: Array  # The first leaf of the cell to visit.
    level: Array  # That cell's level, and the number of its parent's list.
    counts: Array  # The lengths of the lists, from the root down.
    store: Store
    found: tuple[Array, Array]  # Maxima and winners, leaf by leaf.
    budget: Array  # The work that may still be spent.


def is_promising(targets: Array, sources: Array, width: int) -> bool:
    """Whether the walk is likely to beat tiles. Its many small steps suit only a CPU."""
    (count, dim), large = sources.shape, len(targets) * len(sources) > SMALLEST_PROBLEM
    precise = jnp.result_type(targets, sources).itemsize >= 4
    # This estimates the work for one target and channel: a part that doubles with each dimension above 3, and the
    # target's share of pruning the long lists near the root.
    typical_cost = 750 * 2 ** max(dim - 3, 0) + 100 * count / len(targets)
    fits = max(count, len(targets)) <= 1 << 26  # Places in the store are 32-bit integers.
    cheaper = dim <= 5 and typical_cost < count * _tile_cost(width)
    return large and fits and precise and cheaper and jax.default_backend() == "cpu"


def _tile_cost(width: int) -> float:
    """Return what the walk may spend on one pair and channel, which is about three quarters of what tiles spend."""
    return 0.6 / width + 0.04


@jax.jit
def maxima(targets: Array, selves: Array, sources: Array, present: Array, messages: Array, rate: Array) -> Maxima:
    """max_j exp(-|x_i - y_j|² · rate) m_j over the j ≠ selves_i that are `present`, and the first j to attain it."""
    dtype = jnp.result_type(targets, sources, messages)
    targets, sources, messages, rate = (jnp.asarray(array, dtype) for array in (targets, sources, messages, rate))
    messages = jnp.where(present[:, None], messages, jnp.nan)
    tree = kd_tree.build(targets)
    leaves = _Leaves(targets[tree.leaves].mT, selves[tree.leaves])

    budget_per_leaf = present.sum(dtype="float32") * tree.leaves.shape[1] * _tile_cost(messages.shape[1])
    first_budget = budget_per_leaf * (len(tree.leaves) * messages.shape[1] / 4)
    # Pruning is valid only while all scores are finite. Otherwise a negative budget ends the walk at once.
    extent = jnp.ptp(jnp.vstack([targets, sources]), 0)
    finite = jnp.isfinite(16 * (extent @ extent) * rate) & ~jnp.isinf(messages).any()
    finite &= jnp.isfinite(targets).all() & jnp.isfinite(sources).all()

    def channel(state: tuple[Store, Array], messages: Array) -> tuple[tuple[Store, Array], tuple[Array, Array]]:
        root, sign = candidates.all_sources(sources, messages)
        walk = _walk(tree, leaves, state[0].write(0, root), len(sources), rate, sign, state[1], budget_per_leaf)
        return (walk.store, walk.budget), walk.found

    slots = (len(tree.levels) + 1) * (len(sources) + candidates.BLOCK)
    store = Store(jnp.zeros((sources.shape[1] + 2, slots), dtype), jnp.zeros(slots, "int32"))
    (_, budget), found = lax.scan(channel, (store, jnp.where(finite, first_budget, -1)), messages.T)
    # The results are in the order of the leaves, and go back to that of the targets.
    places = jnp.zeros(len(targets), "int32").at[tree.leaves.ravel()].set(jnp.arange(tree.leaves.size, dtype="int32"))
    values, winners = (array.reshape(len(array), -1).T[places] for array in found)
    return Maxima(values, winners, budget >= 0)


def _walk(
    tree: kd_tree.Tree,
    leaves: _Leaves,
    store: Store,
    count: int,
    rate: Array,
    sign: Array,
    budget: Array,
    budget_per_leaf: Array,
) -> _Walk:
    """Visit the cells depth first, with one list for each level, until the leaves or the budget run out."""
    (leaf_count, size), room = tree.leaves.shape, count + candidates.BLOCK  # Each list has `room` slots of the store.
    cells = np.array([len(level.low) for level in tree.levels], "int32")
    first_cells = jnp.asarray(cells.cumsum() - cells, "int32")
    leaves_per_cell = jnp.asarray(leaf_count // cells, "int32")
    lows, highs = (jnp.concatenate(corners) for corners in zip(*tree.levels, strict=True))

    def visit(walk: _Walk) -> _Walk:
        """Prune the parent's list for one cell. Then descend, or if the list is short, finish the cell's leaves."""
        level, cell = walk.level, first_cells[walk.level] + walk.leaf // leaves_per_cell[walk.level]
        inherited, start = Span(level * room, walk.counts[level]), (level + 1) * room
        store, kept = candidates.prune(walk.store, inherited, start, lows[cell], highs[cell], rate, sign)
        descend = (level < len(cells) - 1) & (kept > _SHORT)
        end = jnp.where(descend, walk.leaf, walk.leaf + leaves_per_cell[level])

        def finish(state: tuple[Array, tuple[Array, Array], Array]) -> tuple[Array, tuple[Array, Array], Array]:
            leaf, (values, winners), budget = state
            points, selves = lax.optimization_barrier((leaves.points[leaf], leaves.selves[leaf]))
            (best, first), read = _leaf_maxima(store, Span(start, kept), count, points, selves, rate)
            budget += budget_per_leaf - size * read.astype("float32")
            return leaf + 1, (values.at[leaf].set(best), winners.at[leaf].set(first)), budget

        state = walk.leaf, walk.found, walk.budget - _PRUNING_COST * inherited.length.astype("float32")
        _, found, budget = lax.while_loop(lambda state: (state[0] < end) & (state[2] >= 0), finish, state)
        # Without a descent, the next cell is the largest one that starts at the leaf `end`.
        following = jnp.where(descend, level + 1, (end % leaves_per_cell != 0).sum(dtype="int32"))
        return _Walk(end, following, walk.counts.at[level + 1].set(kept), store, found, budget)

    found = jnp.zeros((leaf_count, size), rate.dtype), jnp.zeros((leaf_count, size), "int32")
    walk = _Walk(jnp.int32(0), jnp.int32(0), jnp.full(len(cells) + 1, count, "int32"), store, found, budget)
    return lax.while_loop(lambda walk: (walk.leaf < leaf_count) & (walk.budget >= 0), visit, walk)


def _leaf_maxima(
    store: Store, span: Span, count: int, points: Array, selves: Array, rate: Array
) -> tuple[tuple[Array, Array], Array]:
    """One leaf's maxima and winners, and the number of sources read."""
    nothing = jnp.full(len(selves), -jnp.inf, rate.dtype), jnp.full_like(selves, -1)
    (best, winners), read = candidates.compare(store, span, points, selves, rate, nothing, lambda _: jnp.bool(True))
    # Lists leave out messages that are zero, of the wrong sign, or lost to underflow. A target whose list gave it
    # nothing better than 0 has a maximum of at most 0, and reads all sources in order until one attains that.
    state, whole = (jnp.where(best == 0, -jnp.inf, best), winners), Span(jnp.int32(0), jnp.int32(count))
    unsure = state[0] == -jnp.inf
    state, more = candidates.compare(store, whole, points, selves, rate, state, lambda top: (unsure & (top < 0)).any())
    return state, read + more
