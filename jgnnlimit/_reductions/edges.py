"""Reductions over the edges from sources to targets, one tile at a time.

A tile is a block of the n × n matrix of weights. It is computed when it is needed, reduced over its sources, and
dropped. The backward pass computes it again, so the memory is linear in n with gradients too.

A maximum scans the sources in short runs, and keeps the best value so far. Only a gradient needs the winner. The scan
then also notes the run that holds it, and that run alone is searched afterwards.

A softmax subtracts the largest logit of each tile, and rescales the tiles' sums to a common shift when it merges them.
This is the online softmax of Milakov and Gimelshein (2018).
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jgnnlimit._numerics import (
    as_ranks,
    divide,
    from_ranks,
    nan_max,
    unless_differentiated,
    with_derivative_of,
)
from jgnnlimit._pytree import PyTree, PyTreeObject
from jgnnlimit._reductions import tiles
from jgnnlimit._reductions.tiles import length, map_tiles, split, take
from jgnnlimit._reductions.unroll import LONGEST_VECTOR, on_all_pairs

PairFunction = Callable[[Any, Array, Array], Any]  # It takes a target's `own` row, a source's row of `others`, and w.
# An array of more values than this is taken to hold parameters, which all pairs share.
_WIDEST = 1024


class Edges(PyTreeObject):
    """A matrix of weights that is never stored. A subclass defines `pair`, and may replace any reduction.

    Source j counts for target i with mass `masses[j] * presence(i, j)`, and is a neighbour when that is positive.
    Sources from `active` onwards have no mass, so loops stop there.
    """

    targets: PyTree
    sources: PyTree
    masses: Array
    active: Array | None = None
    mesh: Mesh | None = None
    skip_self = False  # Targets and sources are the same nodes, and i = j is no edge.
    complete = True  # Every other pair is an edge.

    def pair(self, target: PyTree, source: PyTree) -> tuple[Array, Array]:
        """The weight and the presence of one edge."""
        raise NotImplementedError

    def mean(self, messages: Array) -> Array:
        """The mean over neighbours of w_ij m_j."""
        raise NotImplementedError

    def joins_own_place(self) -> Array:
        """Whether each target would have a neighbour of positive weight in a source at its own place."""
        return jnp.ones(length(self.targets), bool)

    def tile_shape(self, width: int = 1) -> tuple[int, int]:
        """The targets and sources of a tile that holds `width` values for each pair."""
        sizes = tiles.tile_sizes()
        sources = min(sizes.sources, len(self.masses))
        return min(sizes.targets, max(tiles.LARGEST_TILE // (sources * width), 1)), sources

    def _max_height(self) -> int:
        """The number of targets in a tile of `scan_max`."""
        return tiles.tile_sizes().max_targets if self.active is None else self.tile_shape()[0]

    def _out_of_reach(self, targets: PyTree, span: int, *, skip_zero_weights: bool) -> Array | None:
        """Which runs of `span` sources add nothing to any of these targets, or None if none is known not to.

        With `skip_zero_weights` it is enough that their weights are 0. Otherwise they must be no neighbours.
        """
        return None if self.active is None else span * jnp.arange(-(-len(self.masses) // span)) >= self.active

    def _active_targets(self, targets: PyTree) -> Array | None:
        """The number of targets that are not padding, or None if all count.

        Only a graph has padding. Its targets are its sources, unless some have been picked out.
        """
        return self.active if length(targets) == len(self.masses) else None

    def _reader(self, targets: PyTree) -> Callable[[PyTree], tuple[Array, Array]]:
        """A function from sources to the weights and presence of their edges to `targets`."""
        return lambda sources: on_all_pairs(self.pair, targets, sources)

    def sums(self, messages: Array) -> Array:
        """The sum over neighbours of mass_ij w_ij m_j."""
        return self._tiled_sums(self.targets, messages)

    def sums_and_squares(self, messages: Array) -> Array:
        """As `sums`, but the last channel is summed under the squares of mass_ij w_ij, and has no derivative."""
        return self._weighted_sums(self.targets, messages, squares=True)

    def _tiled_sums(self, targets: PyTree, messages: Array) -> Array:
        return self._weighted_sums(targets, messages, squares=False)

    def _weighted_sums(self, targets: PyTree, messages: Array, squares: bool) -> Array:
        def tile(targets: PyTree, sources: PyTree, masses: Array) -> Array:
            weight, presence = on_all_pairs(self.pair, targets, sources[0])
            weights = jnp.where(presence, weight if presence.dtype == bool else weight * presence, 0)
            return _weighted(sources[1], masses, weights, squares)

        return self._reduce(tile, _total, targets, (self.sources, messages), skip_zero_weights=True)

    def average(self, messages: Array) -> Array:
        """The mean of the messages under the weights: Σ w_ij m_j / Σ w_ij."""
        sums = self.sums(with_ones(messages))
        return divide(sums[:, :-1], sums[:, -1:])

    def max(self, messages: Array) -> Array:
        """The maximum over neighbours of w_ij m_j. Its gradient goes to the first winner."""
        # Both scans are traced, but only one is compiled: the cheaper first one, unless a derivative is taken.
        value, _ = lax.stop_gradient(self).scan_max(lax.stop_gradient(messages), locate=False)
        best, winners = self._locate(messages)
        differentiable = with_derivative_of(best, self.products_at(winners, messages).astype(best.dtype))
        return unless_differentiated(value, differentiable)

    def scan_max(self, messages: Array, *, locate: bool) -> tuple[Array, Array]:
        """The maxima, and if asked the index of the run of sources that holds each. Without a neighbour: 0 and -1."""
        run = self.run_length()
        # NaN marks absent edges, as it never wins. So a NaN weight enters as +inf, and a channel of ones detects it.
        runs, masses = split((self.sources, with_ones(messages)), run), split(self.masses, run, fill="constant")
        steps = len(masses) if self.active is None else -(-self.active // run)

        def rows(targets: PyTree) -> tuple[Array, Array]:
            read = self._reader(targets)
            skips = self._out_of_reach(targets, run, skip_zero_weights=False) if self.active is None else None

            def step(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
                sources, sent = take(runs, index)
                weight, presence = read(sources)
                weight = jnp.where(jnp.isnan(weight + presence), jnp.inf, weight)
                weight = lax.optimization_barrier(jnp.where(presence * masses[index][:, None], weight, jnp.nan))
                best = state[0]
                for j in range(run):
                    product = sent[j][:, None] * weight[j]
                    best = jnp.where(product > best, product, best)
                return best, jnp.where(best > state[0], jnp.int32(index), state[1]) if locate else state[1]

            shape, dtype = (messages.shape[1] + 1, length(targets)), jnp.result_type(messages, self.masses)
            start = jnp.full(shape, -jnp.inf, dtype), jnp.zeros(shape, "int32")
            if skips is None:
                best, best_run = lax.fori_loop(0, steps, step, start)
            else:
                (visited,) = jnp.nonzero(~skips, size=len(skips))
                best, best_run = lax.fori_loop(0, (~skips).sum(), lambda k, state: step(visited[k], state), start)
            has_nan_weight, is_isolated = best[-1] == jnp.inf, best[-1] == -jnp.inf
            maxima = jnp.where(has_nan_weight, jnp.nan, jnp.where(is_isolated, 0, best[:-1]))
            return maxima.T, jnp.where(is_isolated, -1, best_run[:-1]).T

        return map_tiles(rows, self.targets, self._max_height(), self.mesh, self._active_targets(self.targets))

    def run_length(self) -> int:
        """The number of consecutive sources that `scan_max` reads in one unrolled step."""
        return min(tiles.tile_sizes().max_sources // (1 if len(self.masses) > 4096 else 2), len(self.masses))

    def winners(self, messages: Array) -> Array:
        """For each target and channel, the first source that attains the maximum, or -1 without a neighbour."""
        return self._locate(messages)[1]

    def _locate(self, messages: Array) -> tuple[Array, Array]:
        """The maxima and their winners. The scan finds each winner's run, and an argmax finds it in that run."""
        edges, messages = lax.stop_gradient((self, messages))
        run = edges.run_length()
        best, best_run = edges.scan_max(messages, locate=True)
        runs, masses = split((edges.sources, messages), run), split(edges.masses, run, fill="constant")

        def within_run(target: PyTree, index: Array, channel: Array) -> Array:
            weight, presence = jax.vmap(edges.pair, (None, 0))(target, take(runs[0], index))
            products = jnp.where(presence * masses[index], weight * runs[1][index, :, channel], -jnp.inf)
            return index * run + jnp.argmax(products)

        per_target = jax.vmap(lambda target, row: jax.vmap(within_run, (None, 0, 0))(target, row, jnp.arange(len(row))))
        index = map_tiles(lambda rows: per_target(*rows), (edges.targets, best_run), edges.tile_shape()[0], edges.mesh)
        return best, jnp.where((best_run < 0) | (best == -jnp.inf), -1, index)

    def products_at(self, winners: Array, messages: Array) -> Array:
        """Return w_ij m_j at each target's winners j. It equals the maximum, and has its derivative."""
        pairs = jax.vmap(jax.vmap(self.pair, (None, 0)))
        weight, _ = pairs(self.targets, take(self.sources, winners))
        return jnp.where(winners < 0, 0, weight) * jnp.take_along_axis(messages, winners, 0)

    def pair_mean(self, function: PairFunction, own: PyTree, others: Array) -> Array:
        """The mean over neighbours of function(own_i, others_j, w_ij)."""
        sums = self._pair_sums_and_masses(function, own, others)
        return divide(sums[:, :-1], sums[:, -1:])

    def pair_sums(self, function: PairFunction, own: PyTree, others: Array) -> Array:
        """The sum over neighbours of mass_ij function(own_i, others_j, w_ij)."""
        return self._pair_sums_and_masses(function, own, others)[:, :-1]

    def _pair_sums_and_masses(self, function: PairFunction, own: PyTree, others: Array) -> Array:
        def tile(targets: PyTree, sources: PyTree, masses: Array) -> Array:
            values, presence = self._pair_values(function, targets, sources)
            mass = masses[:, None] * presence
            sums = _by_channel(lambda channel: (jnp.where(mass, channel, 0) * mass).sum(0), values)
            return jnp.vstack([sums, mass.sum(0)])

        width = self._width(function, own, others)
        return self._reduce(tile, _total, (self.targets, own), (self.sources, others), width)

    def pair_sums_and_squares(
        self, function: PairFunction, own: PyTree, others: Array, by_size: Array, by_weight: Array
    ) -> Array:
        """Three sums from one pass: `pair_sums`, `by_size` times the size of its terms, and `sums_and_squares`."""

        def tile(targets: PyTree, sources: PyTree, masses: Array) -> Array:
            (values, weight), presence = self._pair_values(
                lambda *edge: (function(*edge), edge[2]), targets, sources[:2]
            )
            mass = masses[:, None] * presence

            def sum_and_sizes(channel: Array) -> tuple[Array, Array]:
                terms = jnp.where(mass, channel, 0) * mass
                return terms.sum(0), sources[2].T @ jnp.abs(lax.stop_gradient(terms))

            sums, sizes = _by_channel(sum_and_sizes, values)
            return jnp.vstack([sums, sizes.sum(0), _weighted(sources[3], masses, weight * presence, squares=True)])

        sources = self.sources, others, by_size, by_weight
        return self._reduce(tile, _total, (self.targets, own), sources, self._width(function, own, others))

    def pair_winners(self, function: PairFunction, own: PyTree, others: Array) -> Array:
        """As `winners`, for function(own_i, others_j, w_ij)."""

        def tile(targets: PyTree, sources: PyTree, masses: Array) -> tuple[Array, Array, Array]:
            values, presence = self._pair_values(function, targets, sources[:2])
            mass = masses[:, None] * presence

            def best(channel: Array) -> tuple[Array, Array]:
                # A neighbour must beat those that are none, even with a message of -inf.
                channel = jnp.where(mass, jnp.maximum(channel, jnp.finfo(channel.dtype).min), -jnp.inf)
                return nan_max(channel, 0), sources[2][jnp.argmax(channel, 0)]

            maxima, winners = _by_channel(best, values)
            return maxima, winners, mass.any(0)[None]

        def merge(parts: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            values, index, occupied = parts
            first = jnp.argmax(jnp.where(occupied, values, -jnp.inf), 0, keepdims=True)
            return jnp.take_along_axis(values, first, 0)[0], jnp.take_along_axis(index, first, 0)[0], occupied.any(0)

        sources = (self.sources, others, jnp.arange(len(others)))
        targets, sources = lax.stop_gradient(((self.targets, own), sources))
        _, winners, occupied = self._reduce(tile, merge, targets, sources, self._width(function, own, others))
        return jnp.where(occupied, winners, -1)

    def pair_max(self, function: PairFunction, own: PyTree, others: Array) -> Array:
        """The maximum over neighbours of function(own_i, others_j, w_ij)."""
        return self.pair_max_or(function, own, others, 0)

    def pair_max_or(self, function: PairFunction, own: PyTree, others: Array, empty: float) -> Array:
        """As `pair_max`, with the value `empty` for a target without neighbours."""

        def one(target: PyTree, own: PyTree, winner: Array, channel: Array) -> Array:
            weight, _ = self.pair(target, take(self.sources, winner))
            return jnp.where(
                winner < 0, empty, function(own, others[winner], jnp.where(winner < 0, 1, weight))[channel]
            )

        winners = self.pair_winners(function, own, others)
        per_target = jax.vmap(jax.vmap(one, (None, None, 0, 0)), (0, 0, 0, None))
        channels = jnp.arange(winners.shape[1])
        tile = jax.checkpoint(lambda rows: per_target(rows[0], rows[1], rows[2], channels))
        at_winners = map_tiles(tile, (self.targets, own, winners), 4096)
        return unless_differentiated(
            from_ranks(self._highest_ranks(function, own, others), empty).astype(at_winners.dtype), at_winners
        )

    def _highest_ranks(self, function: PairFunction, own: PyTree, others: Array) -> Array:
        """The same maxima without their winners, which only a derivative needs."""

        def tile(targets: PyTree, sources: PyTree, masses: Array) -> Array:
            values, presence = self._pair_values(function, targets, sources)
            is_neighbor = masses[:, None] * presence != 0
            return _by_channel(lambda channel: jnp.where(is_neighbor, as_ranks(channel), 0).max(0), values)

        targets, sources = lax.stop_gradient(((self.targets, own), (self.sources, others)))
        return self._reduce(tile, lambda parts: parts.max(0), targets, sources, self._width(function, own, others))

    def neighbor_lists(self, count: int) -> Callable[[PyTree, Array], tuple[Array, Array, Array]]:
        """A function from a target and its number to `count` sources, their weights, and which are its neighbours."""

        def of(target: PyTree, index: Array) -> tuple[Array, Array, Array]:
            neighbors = jnp.arange(count)
            if self.skip_self:
                neighbors += neighbors >= index  # This steps over the node itself.
            weights, presence = jax.vmap(self.pair, (None, 0))(target, take(self.sources, neighbors))
            return neighbors, weights, presence.astype(bool)

        return of

    def attend(self, function: PairFunction, own: PyTree, others: Array, messages: Array) -> Array:
        """The mean of messages of shape (sources, heads, width), under each head's weights c exp(logits).

        `function` returns a pair's factors c and its logits, one for each head. Either may be None.
        """
        return self._attend(function, own, others, messages, squares=False)

    def attend_and_squares(self, function: PairFunction, own: PyTree, others: Array, messages: Array) -> Array:
        """As `attend`, but the last channel is summed under the squares of the normalised weights."""
        return self._attend(function, own, others, messages, squares=True)

    def _attend(self, function: PairFunction, own: PyTree, others: Array, messages: Array, squares: bool) -> Array:
        heads = messages.shape[1]

        def by_head(*edge: Any) -> list[Any]:
            """Each head's c and logit. Stacked in one array, they would keep XLA from vectorising the loop."""
            terms = function(*edge)
            return [[None if term is None else term[head % len(term)] for term in terms] for head in range(heads)]

        def terms(targets: PyTree, sources: PyTree, masses: Array) -> Iterator[tuple[Array, Any, Array]]:
            """For each head, a tile's c and logits, which are 0 and -inf where there is no edge, and its messages."""
            scores, presence = self._pair_values(by_head, targets[:2], sources[:2])
            presence = lax.optimization_barrier(presence) if heads > 1 else presence  # The heads share it.
            for (c, logits), sent in zip(scores, jnp.unstack(sources[2], axis=1), strict=True):
                is_edge = masses[:, None] * presence
                c = jnp.where(is_edge, presence * (1 if c is None else c), 0).astype(messages.dtype)
                yield c, None if logits is None else jnp.where(is_edge, logits, -jnp.inf), sent

        def own_shift(targets: PyTree, sources: PyTree, masses: Array) -> tuple[Array, Array]:
            """A tile's sums under its own largest logit as the shift, and that shift."""
            sums, shifts = [], []
            for c, logits, sent in terms(targets, sources, masses):
                logits = jnp.where(c == 0, -jnp.inf, logits)
                shifts.append(jnp.maximum(logits.max(0, keepdims=True), jnp.finfo(logits.dtype).min))
                sums.append(_weighted(sent, masses, c * jnp.exp(logits - shifts[-1]), squares))
            return jnp.stack(sums), jnp.stack(shifts)

        def merge(parts: tuple[Array, Array]) -> tuple[Array, Array]:
            sums, shifts = parts  # A tile whose total weight, in the first channel, is 0 must not set the shift.
            shifts = jnp.where(sums[..., :1, :] == 0, jnp.finfo(shifts.dtype).min, shifts)
            factors = jnp.exp(shifts - shifts.max(0))
            return (sums * jnp.where(is_squared[:, None], factors**2, factors)).sum(0), shifts.max(0)

        def known_shift(targets: PyTree, sources: PyTree, masses: Array) -> Array:
            """A tile's sums under the shift that comes with its targets, if there are logits."""
            sums = []
            for head, (c, logits, sent) in enumerate(terms(targets, sources, masses)):
                weights = c if logits is None else times_exp(c, logits, targets[2][:, head, 0])
                sums.append(_weighted(sent, masses, weights, squares))
            return jnp.stack(sums)

        sent = jnp.concatenate([jnp.ones_like(messages[..., :1]), messages], -1)
        is_squared = np.append(np.zeros(messages.shape[-1], bool), squares)
        targets, sources = (self.targets, own), (self.sources, others, sent)
        reduce = functools.partial(self._reduce, width=self._width(function, own, others))
        if jax.eval_shape(function, take(own, 0), others[0], self.masses[0])[1] is None:
            sums = reduce(known_shift, _total, targets, sources)
        else:  # One pass finds the value and the shift. Given the shift, tiles just add up, so gradients stay in O(n).
            sums, shift = lax.stop_gradient(reduce(own_shift, merge, *lax.stop_gradient((targets, sources))))
            sums = with_derivative_of(sums, reduce(known_shift, _total, (*targets, shift), sources))
        return normalized(sums, squares)

    def _pair_values(self, function: PairFunction, targets: PyTree, sources: PyTree) -> tuple[Array, Array]:
        """The function's value and the presence for all pairs. Each node is (what `pair` takes, its features).

        An absent edge is given the weight 1, at which a function such as ln w and its derivative are finite.
        """

        def one(target: PyTree, source: PyTree) -> tuple[Array, Array]:
            weight, presence = self.pair(target[0], source[0])
            return function(target[1], source[1], jnp.where(presence, weight, 1)), presence

        return on_all_pairs(one, targets, sources)

    def _width(self, function: PairFunction, own: PyTree, others: Array) -> int:
        """The size of the largest array that `function` makes for one pair, such as a hidden layer."""
        pair = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), (own, others, self.masses))
        steps = jax.make_jaxpr(lambda *edge: function(*edge))(*pair).eqns
        sizes = [math.prod(getattr(result.aval, "shape", ())) for step in steps for result in step.outvars]
        return min(max([1, *sizes]), _WIDEST)

    def _reduce(
        self,
        tile: Callable[..., PyTree],
        merge: Callable[..., PyTree],
        targets: PyTree,
        sources: Any,
        width: int = 1,
        skip_zero_weights: bool = False,
    ) -> Any:
        """Merge tile(targets, sources, masses) over tiles of sources. Both functions put targets on the last axis.

        `merge` takes the results of several tiles, stacked, and returns what one tile of all their sources would.
        """
        height, span = self.tile_shape(width)
        masses, columns = split(self.masses, span, fill="constant"), split(sources, span)

        def rows(targets: PyTree) -> PyTree:
            @jax.checkpoint
            def column(part: PyTree) -> PyTree:
                *contents, skip = part
                return (
                    tile(targets, *contents) if skip is None else tiles.unless_skipped(skip, tile, targets, *contents)
                )

            skips = self._out_of_reach(targets, span, skip_zero_weights=skip_zero_weights) if len(masses) > 1 else None
            # Tiles are summed as a tree afterwards: a running sum loses digits over a million nodes.
            return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), merge(lax.map(column, (columns, masses, skips))))

        return map_tiles(rows, targets, height, self.mesh, self._active_targets(targets))


def _by_channel(reduce: Callable[[Array], PyTree], values: Array) -> PyTree:
    """Reduce each channel of a tile. A few go one by one, as XLA does not vectorise a loop that first stacks them."""
    if len(values) > LONGEST_VECTOR:
        return jax.vmap(reduce)(values)
    return jax.tree.map(lambda *channels: jnp.stack(channels), *map(reduce, values))


def _weighted(messages: Array, masses: Array, weights: Array, squares: bool) -> Array:
    """A tile's sums, with shape (channels, targets). With `squares` the last is under the squares of the weights."""
    sent = masses * messages.T
    if not squares:
        return sent @ weights
    factors, constants = lax.stop_gradient((masses * sent[-1], weights))
    return jnp.vstack([sent[:-1] @ weights, (factors[:, None] * constants**2).sum(0)])


def normalized(sums: Array, squares: bool) -> Array:
    """Divide by the total weight, which is the first channel. With `squares` the last is divided by its square."""
    means = divide(sums[..., 1:], sums[..., :1])
    return means.at[..., -1].set(lax.stop_gradient(divide(means[..., -1], sums[..., 0]))) if squares else means


def times_exp(c: Array, logits: Array, shift: Array) -> Array:
    """c exp(logits - shift). An edge with c = 0 has a slope in c too. It sets no shift, so its exponent is capped."""
    cap = math.log(jnp.finfo(logits.dtype).max) / 2
    return c * jnp.exp(logits - lax.stop_gradient(jnp.maximum(shift, logits - cap)))


def _total(parts: Array) -> Array:
    return parts.sum(0)


def with_ones(messages: Array) -> Array:
    """Append a channel of ones, whose weighted sum is the total weight."""
    return jnp.concatenate([messages, jnp.ones_like(messages[..., :1])], -1)
