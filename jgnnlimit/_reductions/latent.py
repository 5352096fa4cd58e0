"""Edges that a kernel defines between latent points, and the choice of path for them.

Large sums and softmax means try a `skeleton`. Under the Gaussian kernel, sums have the faster expansion in `low_rank`,
and maxima the tree in `envelope`. The rest takes n² time, in the tiles of `Edges` or in the fused kernel of `gpu`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from jgnnlimit._numerics import divide, unless_differentiated, with_derivative_of
from jgnnlimit._pytree import PyTree
from jgnnlimit._reductions import balls, envelope, gpu, low_rank, skeleton, weight_code
from jgnnlimit._reductions.edges import Edges, PairFunction, normalized
from jgnnlimit._reductions.offers import BuiltIn, Gaussian, Kernel, Local, Positive, offers
from jgnnlimit._reductions.repair import repair
from jgnnlimit._reductions.sparse import segment_sums, segment_winners
from jgnnlimit._reductions.tiles import length, split, take
from jgnnlimit._reductions.unroll import on_all_pairs

_SUMMED_AT_ONCE = 1 << 16


class KernelEdges(Edges):
    """w_ij = kernel(x_i, y_j). Targets and sources are stored as (points, numbers).

    `side` is the expected extent of the points along an axis; None rules out the paths below n². With `skips_far`,
    tiles whose points are all out of a local kernel's reach are skipped, which pays if nearby points come together.
    """

    def __init__(
        self,
        kernel: Kernel,
        targets: Array,
        sources: Array,
        masses: Array,
        *,
        skip_self: bool = False,
        side: float | None = None,
        active: Array | None = None,
        mesh: Mesh | None = None,
        skips_far: bool = False,
    ) -> None:
        self.skips_far = skips_far
        self.kernel, self.skip_self, self.side, self.active, self.mesh = kernel, skip_self, side, active, mesh
        self.targets = (targets, jnp.arange(len(targets), dtype="int32"))
        self.sources = (sources, jnp.arange(len(sources), dtype="int32"))
        self.masses = masses.astype(jnp.result_type(targets, sources))

    def pair(self, target: PyTree, source: PyTree) -> tuple[Array, Array]:
        presence = target[1] != source[1] if self.skip_self else jnp.bool(True)
        points = [target[0], source[0]]
        if self.skip_self and not offers(self.kernel, BuiltIn):
            # A kernel such as exp(-|x - y|) has a NaN derivative at x = y, which must not reach the points.
            points = [jnp.where(presence, point, lax.stop_gradient(point)) for point in points]
        return jnp.asarray(self.kernel(*points), self.masses.dtype), presence

    def _out_of_reach(self, targets: PyTree, span: int, *, skip_zero_weights: bool) -> Array | None:
        if not (self.skips_far and (skip_zero_weights or self._are_absent_when_far())):
            return super()._out_of_reach(targets, span, skip_zero_weights=skip_zero_weights)
        assert offers(self.kernel, Local)
        x, runs, kernel = lax.stop_gradient((jax.tree.leaves(targets)[0], split(self.sources[0], span), self.kernel))
        # The factor allows for rounding. The slice drops the radius that a target may carry as a last coordinate.
        reach, x = 1.001 * jnp.max(kernel.reach(x)), x[:, : runs.shape[2]]
        gaps = jnp.maximum(jnp.maximum(runs.min(1) - x.max(0), x.min(0) - runs.max(1)), 0)  # Between bounding boxes.
        return ((gaps**2).sum(1) > reach**2) & ~jnp.isnan(x).any()

    def _reduce(
        self,
        tile: Callable[..., PyTree],
        merge: Callable[..., PyTree],
        targets: PyTree,
        sources: Any,
        width: int = 1,
        skip_zero_weights: bool = False,
    ) -> Any:
        tiled = super()._reduce(tile, merge, targets, sources, width, skip_zero_weights)
        if not (self.skips_far and (skip_zero_weights or self._are_absent_when_far())):
            return tiled
        assert offers(self.kernel, Local)
        x, points = jax.tree.leaves(targets)[0], self.sources[0]
        ball = x[:, : points.shape[1]], jnp.broadcast_to(self.kernel.reach(x), len(x))
        operands = lax.stop_gradient((targets, sources, self.masses, points, *ball))
        # The lists of pairs have no fixed length, and so no reverse derivative.
        return unless_differentiated(
            lax.stop_gradient(balls.reduce_in_reach(tile, merge, *operands, is_costly=width > 1)), tiled
        )

    def joins_own_place(self) -> Array:
        dim = self.sources[0].shape[1]  # A target may carry its radius as a further column.
        weight, presence = jax.vmap(lambda x: self.pair((x, None), (x[:dim], None)))(self.targets[0])
        return weight * presence > 0

    def _are_absent_when_far(self) -> bool:
        """Whether a source out of the kernel's reach is no neighbour, as opposed to a neighbour of weight 0."""
        return False

    def tile_shape(self, width: int = 1) -> tuple[int, int]:
        height, span = super().tile_shape(width)
        return -(-height // 2) if self.skips_far else height, span  # A smaller tile has fewer others in reach.

    def _max_height(self) -> int:
        return self.tile_shape()[0] if self.skips_far and self._are_absent_when_far() else super()._max_height()

    def mean(self, messages: Array) -> Array:
        counts = self.masses.sum() - (self.masses[:, None] if self.skip_self else 0)
        return divide(self.sums(messages), counts)

    def sums(self, messages: Array) -> Array:
        basis = low_rank.basis_for(self.kernel, self.side, self.targets[0], self.sources[0])
        if basis is None:
            return self._fused_sums(messages) if self._is_fused(messages) else self._general_sums(messages, False)
        terms = self.masses[:, None] * messages
        found = low_rank.sums(basis, self.targets[0], self.sources[0], terms, skip_self=self.skip_self)
        return self._repaired(*found, lambda rows: self._tiled_sums(take(self.targets, rows), messages))

    def sums_and_squares(self, messages: Array) -> Array:
        if low_rank.basis_for(self.kernel, self.side, self.targets[0], self.sources[0]) is None:
            return self._general_sums(messages, squares=True)
        kernel: Any = self.kernel  # The square of a Gaussian is a narrower one.
        squared = self.with_fields(kernel=kernel.replace(scale=kernel.scale / 2**0.5), masses=self.masses**2)
        return jnp.hstack([self.sums(messages[:, :-1]), lax.stop_gradient(squared.sums(messages[:, -1:]))])

    def _general_sums(self, messages: Array, squares: bool) -> Array:
        """The sums under any kernel: by a skeleton if the graph is large, and else by tiles."""

        def weight(target: PyTree, source: PyTree) -> Array:
            return jnp.multiply(*self.with_fields(skip_self=False).pair(target, source))

        if not (rank := self._largest_rank(weight, self.targets, self.sources, cost=1)):
            return self._weighted_sums(self.targets, messages, squares)
        found = self._by_skeleton(weight, self.targets, self.sources, messages, rank, squares)
        return self._repaired(*found, lambda rows: self._weighted_sums(take(self.targets, rows), messages, squares))

    def _attend(self, function: PairFunction, own: PyTree, others: Array, messages: Array, squares: bool) -> Array:
        def scores(target: PyTree, source: PyTree) -> tuple[PyTree, Array]:
            weight, presence = self.with_fields(skip_self=False).pair(target[0], source[0])
            return function(target[1], source[1], weight), presence.astype(weight.dtype)

        targets, sources = (self.targets, own), (self.sources, others)
        # On tiles, a pair costs several times as much here as in a plain sum.
        if not (rank := self._largest_rank(scores, targets, sources, cost=4)):
            return super()._attend(function, own, others, messages, squares)

        def one_head(head: Array) -> tuple[Array, Array]:
            def c_and_logit(target: PyTree, source: PyTree) -> tuple[Array, Array]:
                by_head, presence = scores(target, source)
                c, logit = (None if a is None else lax.select_n(head % len(a), *jnp.unstack(a)) for a in by_head)
                return presence * (1 if c is None else c), jnp.zeros_like(presence) if logit is None else logit

            def weight(target: PyTree, source: PyTree) -> Array:
                c, logit = c_and_logit(target, source)
                return c * jnp.exp(logit - target[2])

            # Any one of a row's logits serves as its shift. Should the weights still overflow, the row is in doubt.
            _, shifts = lax.stop_gradient(jax.vmap(c_and_logit, (0, None))(targets, take(sources, 0)))
            sent = jnp.hstack([jnp.ones_like(messages[:, 0, :1]), messages[:, head]])
            sums, doubted = self._by_skeleton(weight, (*targets, shifts), sources, sent, rank, squares)
            return normalized(jnp.where(doubted[:, None], 0, sums), squares), doubted

        def exact(rows: Array) -> Array:
            some = self.with_fields(targets=take(self.targets, rows))
            return Edges._attend(some, function, take(own, rows), others, messages, squares).reshape(len(rows), -1)

        means, doubted = lax.map(one_head, jnp.arange(messages.shape[1]))
        return self._repaired(jnp.hstack(means), doubted.any(0), exact).reshape(-1, *messages.shape[1:])

    def _largest_rank(self, weight: Callable[..., PyTree], targets: PyTree, sources: PyTree, cost: int) -> int:
        rank = 0 if self.side is None else skeleton.largest_rank(length(targets), length(sources), cost)
        return 0 if rank and weight_code.may_jump(weight, targets, sources) else rank

    def _by_skeleton(
        self, weight: Callable[..., Array], targets: PyTree, sources: PyTree, messages: Array, rank: int, squares: bool
    ) -> tuple[Array, Array]:
        """As `_weighted_sums` under this weight, which must take a node and itself too, and the targets in doubt."""

        def under_power(power: int, messages: Array, tolerance: float) -> tuple[Array, Array]:
            terms = self.masses[:, None] ** power * messages
            matrix = skeleton.Matrix(lambda *pair: weight(*pair).astype(terms.dtype) ** power, targets, sources, pays)
            return skeleton.sums(matrix, terms, skeleton.Settings(rank, tolerance, self.skip_self))

        pays = jnp.bool(True) if self.active is None else 4 * self.active > len(self.masses)  # Tiles skip padding.
        tolerance = 1e-4 if self.masses.dtype == "float32" else 1e-11
        if not squares:
            return under_power(1, messages, tolerance)
        sums, doubted = under_power(1, messages[:, :-1], tolerance)
        last, doubted_too = lax.stop_gradient(under_power(2, messages[:, -1:], 0.01))  # It only counts points roughly.
        return jnp.hstack([sums, last]), doubted | doubted_too

    def _repaired(self, values: Array, doubted: Array, exact: Callable[[Array], Array]) -> Array:
        if self.active is not None:
            is_real = jnp.arange(len(values)) < self.active
            values, doubted = jnp.where(is_real[:, None], values, 0), doubted & is_real
        return repair(values, doubted, exact, self.tile_shape()[0] * (1 if self.mesh is None else self.mesh.size))

    def _fused_sums(self, messages: Array) -> Array:
        """The GPU kernel has no derivative, so that of the tiles serves for it."""
        value = lax.platform_dependent(*lax.stop_gradient((self, messages)), cuda=gpu.sums, default=Edges.sums)
        return with_derivative_of(value, Edges.sums(self, messages))

    def scan_max(self, messages: Array, *, locate: bool) -> tuple[Array, Array]:
        promising = self.side is not None and envelope.is_promising(self.targets[0], self.sources[0], messages.shape[1])
        if not (promising and offers(self.kernel, Gaussian)):
            return self._quadratic_max(messages, locate=locate)

        @jax.custom_batching.sequential_vmap  # Each graph takes its own walk, and its own choice of path.
        def pruned(edges: KernelEdges, messages: Array, rate: Array) -> tuple[Array, Array]:
            selves = edges.targets[1] if edges.skip_self else jnp.full_like(edges.targets[1], -1)
            found = envelope.maxima(edges.targets[0], selves, edges.sources[0], edges.masses != 0, messages, rate)
            result = found.values, found.winners // edges.run_length()
            return lax.cond(found.complete, lambda: result, lambda: edges._quadratic_max(messages, locate=locate))

        return pruned(self, messages, jnp.asarray(1 / self.kernel.scale**2))

    def _quadratic_max(self, messages: Array, *, locate: bool) -> tuple[Array, Array]:
        tiled = functools.partial(Edges.scan_max, locate=locate)
        if not self._is_fused(messages):
            return tiled(self, messages)
        return lax.platform_dependent(
            self, messages, cuda=functools.partial(gpu.scan_max, locate=locate), default=tiled
        )

    def _is_fused(self, messages: Array) -> bool:
        return self.mesh is None and gpu.applies(self.kernel, self.targets[0], self.sources[0], messages)


class BlockEdges(KernelEdges):
    """A graph whose nodes sit on a few atoms: sums and maxima go block by block, in linear time."""

    def __init__(self, kernel: Kernel, atoms: Array, labels: Array, masses: Array, **options: Any) -> None:
        super().__init__(kernel, atoms[labels], atoms[labels], masses, **options)
        self.atoms, self.labels = atoms, labels

    def _table(self) -> Array:
        """The weights between blocks. A block is all the nodes on one atom."""
        return on_all_pairs(self.kernel, self.atoms, self.atoms).astype(self.masses.dtype)

    def _block_sums(self, terms: Array) -> Array:
        blocks = len(self.atoms)
        runs = jnp.arange(len(terms)) // _SUMMED_AT_ONCE  # Short runs keep the digits at any n.
        parts = segment_sums(terms, runs * blocks + self.labels, -(-len(terms) // _SUMMED_AT_ONCE) * blocks)
        return parts.reshape(-1, blocks, terms.shape[1]).sum(0)

    def sums(self, messages: Array) -> Array:
        table, terms = self._table(), self.masses[:, None] * messages
        if self.skip_self:
            # A node takes its own term out of its block's total. The largest term is kept apart, as subtracting it
            # could cancel the digits of the others.
            largest = segment_winners(jnp.abs(terms), self.labels, len(table))
            apart = jnp.take_along_axis(terms, largest, 0, mode="fill", fill_value=0)
            is_apart = largest[self.labels] == jnp.arange(len(terms))[:, None]
            rest = self._block_sums(jnp.where(is_apart, 0, terms))
            totals = rest + apart
            within = jnp.where(is_apart, rest[self.labels], totals[self.labels] - terms)
        else:
            totals = self._block_sums(terms)
            within = totals[self.labels]
        across = (table * (1 - jnp.eye(len(table), dtype=table.dtype))) @ totals
        return across[self.labels] + jnp.diag(table)[self.labels, None] * within

    def winners(self, messages: Array) -> Array:
        """The winner within a block is the same for all targets, so each block compares one leader of each block."""
        table, messages = lax.stop_gradient((self._table(), messages))
        blocks, count = len(table), len(messages)
        nodes, labels = jnp.arange(count)[:, None], jnp.where(self.masses > 0, self.labels, blocks)

        def leaders(values: Array) -> tuple[Array, Array]:
            """Each block's first winner, and the next best for that winner itself. `count` stands for none."""
            first = segment_winners(values, labels, blocks)
            second = segment_winners(jnp.where(nodes == first[labels], -jnp.inf, values), labels, blocks)
            return first, jnp.where(second == first, count, second)

        # A weight of zero ties all of a block's nodes.
        first, second = (
            jnp.where(table[:, :, None] > 0, best, tied)
            for best, tied in zip(leaders(messages), leaders(jnp.zeros_like(messages)), strict=True)
        )

        def pick(index: Array) -> Array:
            """For each node, the first of the blocks' candidates in `index` that attains the maximum."""
            terms = table[:, :, None] * messages[index, jnp.arange(messages.shape[1])]
            terms = lax.optimization_barrier(jnp.where(index < count, terms, -jnp.inf))
            return jnp.where(terms >= terms.max(1, keepdims=True), index, count).min(1)[self.labels]

        winners = pick(first)
        if self.skip_self:
            winners = jnp.where(winners == nodes, pick(jnp.where(jnp.eye(blocks)[:, :, None], second, first)), winners)
        return jnp.where(winners < count, winners, -1)

    def max(self, messages: Array) -> Array:
        # The last term is 0 unless a weight is NaN, which then reaches the result.
        return self.products_at(self.winners(messages), messages) + 0 * self._table().sum()


class BernoulliEdges(KernelEdges):
    """Each pair is an edge of weight 1 with probability sparsity * kernel, decided by the two nodes' random tags.

    Targets and sources are (points, numbers, tags). Two nodes of one number are the same node, and are always joined.
    """

    complete = False

    def __init__(
        self, kernel: Kernel, targets: PyTree, sources: PyTree, masses: Array, sparsity: Any, **options: Any
    ) -> None:
        super().__init__(kernel, targets[0], sources[0], masses, **options)
        self.targets, self.sources, self.sparsity = targets, sources, sparsity

    def pair(self, target: PyTree, source: PyTree) -> tuple[Array, Array]:
        chance, distinct = super().pair(target, source)
        chance = lax.stop_gradient(self.sparsity * _probability(chance))
        # A NaN probability gives an edge, so that its NaN weight reaches the result.
        joined = ~(_coin(target[2], source[2]) > chance) | (target[1] == source[1])
        return jnp.where(jnp.isnan(chance), jnp.nan, jnp.ones((), self.masses.dtype)), joined & distinct

    def mean(self, messages: Array) -> Array:
        return self.average(messages)

    # The fast paths of `KernelEdges` would take the kernel's value for the weight.
    sums, scan_max = Edges.sums, Edges.scan_max


class ExpectedEdges(KernelEdges):
    """The limit of Bernoulli edges: every weight is 1, and the kernel says how much of a source is present."""

    complete = False

    def pair(self, target: PyTree, source: PyTree) -> tuple[Array, Array]:
        chance = _probability(super().pair(target, source)[0])
        if offers(self.kernel, Positive):  # Underflow must not remove a neighbour from a maximum.
            chance = jnp.maximum(chance, jnp.finfo(chance.dtype).tiny ** 0.75)
        return jnp.ones_like(chance), chance

    def _are_absent_when_far(self) -> bool:
        return not offers(self.kernel, Positive)

    def mean(self, messages: Array) -> Array:
        return self.average(messages)

    scan_max = Edges.scan_max  # The fast paths of `KernelEdges` would take the kernel's value for the weight.


def _probability(weight: Array) -> Array:
    """W within [0, 1], which a kernel may leave where no check has looked. `clip` would halve the slope at 0 and 1."""
    # `weight_code` knows a kink by its comparison with 0. Up to 2, subtracting the excess gives exactly 1.
    weight = jnp.minimum(weight, 2)
    excess = weight - 1
    return jnp.where(weight < 0, 0, weight) - jnp.where(excess > 0, excess, 0)


def _coin(first: Array, second: Array) -> Array:
    """A uniform number in (0, 1], symmetric in two tags of two random words each."""

    def mix(word: Array) -> Array:  # The finaliser of MurmurHash3.
        word = (word ^ word >> 16) * jnp.uint32(0x85EBCA6B)
        word = (word ^ word >> 13) * jnp.uint32(0xC2B2AE35)
        return word ^ word >> 16

    word = mix(mix(first[0] + second[0]) + (first[1] ^ second[1]))
    return ((word >> 1).astype("int32").astype("float32") + 0.5) * 2.0**-31  # A signed integer converts faster.
