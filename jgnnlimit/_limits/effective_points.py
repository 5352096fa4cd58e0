"""Find the targets whose answer rests on too few of a method's points, or on its outermost ones.

One set of points serves every target, and a small ball, a sharp softmax or a tail uses almost none of them. Replicates
then err alike, so their distance says nothing. With a_j the normalised weights that a target gives to the points, it
uses 1 / Σ a_j² of them in effect. If the points send random signs, the square of their weighted mean is Σ a_j² on
average. So the check is one more aggregation, in which each point sends a few marks, and it takes the same fast paths.

Where values may be unbounded, two rings of points are marked too: the outermost, and those next to them. If the
integrand still rises steeply from the second ring to the first, and the first carries a share of the answer, then
much of the integral lies beyond all points.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgnnlimit._core.aggregation import AggregationOp, softmax_mean
from jgnnlimit._core.program import Program, with_rows
from jgnnlimit._core.traced import stays_bounded
from jgnnlimit._limits.method import INHERITED_SHARE, Below, Cause, Query, Senders, Table
from jgnnlimit._limits.points import MANY_POINTS, Connectivity, Points
from jgnnlimit._limits.rules import FEWEST_UNDER_SOFTMAX, Rule
from jgnnlimit._models.distribution_base import Atomic
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._reductions.edges import Edges
from jgnnlimit._reductions.offers import is_ball, offers
from jgnnlimit._reductions.tiles import divide

_SIGNS = 16  # So many signs at each point estimate the effective number of points to within about a third.
# Among random points, the outer ring holds the furthest so many, and the two rings together so many.
_OUTER_RING, _BOTH_RINGS = 4, 32
_STEEP = 3  # Under a Gauss rule, a tail of index 1.5 rises by this factor from one ring to the next.
# The outer ring matters if it carries more than this share of the answer.
_TAIL_SHARE = 0.01


class Marks(NamedTuple):
    """What the points send in the check. Each is a column."""

    one: Array
    inherited: Array  # 1 where a lower layer is unresolved.
    size: Array  # The size of the real message.
    outer: Array  # That size in the outer ring, and 0 elsewhere.
    inner: Array  # That size in the inner ring, and 0 elsewhere.


def for_means(
    model: RandomGraphModel, program: Program, aggregation: AggregationOp, rule: Rule, senders: Senders, inherited: Any
) -> list["EffectivePoints"]:
    """The check for one aggregation, unless static facts make it needless."""
    distribution, noise, is_softmax = model.distribution, model.noise, aggregation.reduce == "softmax"
    kernel = None if Connectivity(model, aggregation).weights == "everyone" else model.kernel
    fewest = rule.fewest_points(kernel, distribution, is_softmax)
    has_draws = noise is not None and not offers(noise, Atomic)
    # On a bounded support, only a grid has nodes close enough to the edge to show that a message blows up there.
    may_blow_up = not distribution.is_bounded() or (rule.on_grid and not stays_bounded(program.codes))
    tails = (may_blow_up and not is_ball(kernel)), (noise is not None and not noise.is_bounded())
    is_needed = fewest.any() or any(tails) or inherited is not None or (is_softmax and has_draws)
    if aggregation.reduce == "largest" or not is_needed:
        return []
    points, sent = senders()
    signs = random_signs(fewest, 0)
    if aggregation.message is not None and len(sent) > len(fewest):  # Each draw of the noise has a weight of its own.
        signs = signs.repeat(len(sent) // len(fewest), 0)
        fewest_draws = FEWEST_UNDER_SOFTMAX if is_softmax and has_draws else 0.0
        signs = signs + random_signs(np.full(len(sent), fewest_draws), 1)
    return [marked(aggregation, points, sent, signs, inherited, tails=tails, on_grid=rule.on_grid)]


def random_signs(fewest: np.ndarray, seed: int) -> np.ndarray:
    """Random signs for each point to send.

    They are scaled so that the mean square of their weighted mean passes 1 where fewer than `fewest` points carry it.
    A quarter of all points is always enough, so that a small rule does not fail everywhere.
    """
    signs = np.random.default_rng(seed).choice(np.array([-1, 1], "float32"), (len(fewest), _SIGNS))
    return signs * np.sqrt(np.minimum(fewest, len(fewest) / 4), dtype="float32")[:, None]


@functools.partial(jax.jit, static_argnames=("tails", "on_grid"))
def marked(
    aggregation: AggregationOp,
    points: Points,
    sent: Array,
    signs: Any,
    inherited: Any,
    *,
    tails: tuple[bool, bool] = (False, False),
    on_grid: bool = False,
) -> "EffectivePoints":
    """The check, with a source for each row of `signs`. `tails` says whether to watch the latents, and the noise."""
    points, sent = lax.stop_gradient((points, sent))
    masses, count = points.masses.astype(points.latents.dtype), len(signs)
    inherited = with_rows(jnp.zeros(1, "int32") if inherited is None else inherited, len(masses))
    outer, inner = _rings(points, tails, on_grid)
    size = jnp.ones_like(masses)  # Channels count alike, and a point that sends 0 still counts for its weight.
    if any(tails) and (aggregation.message is None or aggregation.reduce == "softmax"):
        sizes = with_rows(jnp.abs(sent[:, -aggregation.width :]), len(masses))
        size += jnp.nan_to_num(divide(sizes, masses @ sizes)).mean(1)
    marks = jnp.column_stack(Marks(jnp.ones_like(masses), inherited > 0, size, size * outer, size * inner))
    # The draws of the noise that share a source get the mean of their marks.
    totals = masses.reshape(count, -1, 1).sum(1)
    marks = (masses[:, None] * marks).reshape(count, -1, marks.shape[1]).sum(1)
    sources = Points(with_rows(points.latents, count), None, totals[:, 0])
    sent = sent[:1, :0] if aggregation.message is None else with_rows(sent, count)  # Only a message reads it.
    ring_ratio = divide(masses @ outer, masses @ inner)
    return EffectivePoints(sources, sent, signs, divide(marks, totals), ring_ratio, inherited.max())


def trimmed(model: RandomGraphModel, points: Points, on_grid: bool) -> Points:
    """The same points, without any mass on the outermost random ones of an unbounded support."""
    tails = not (on_grid or model.distribution.is_bounded()), model.noise is not None and not model.noise.is_bounded()
    return _trimmed(points, tails) if any(tails) else points


@functools.partial(jax.jit, static_argnames="tails")
def _trimmed(points: Points, tails: tuple[bool, bool]) -> Points:
    masses = points.masses * ~_rings(points, tails, False)[0]
    return points._replace(masses=masses / masses.sum())


def _rings(points: Points, tails: tuple[bool, bool], on_grid: bool) -> Array:
    """For each mass, whether it is in the outer ring, and whether in the inner one."""
    rings = jnp.zeros((2, len(points.masses)), bool)
    if tails[0]:
        of_latents = _furthest(points.latents, points.latent_masses(), on_grid)
        rings |= jnp.repeat(of_latents, len(points.masses) // len(points.latents), 1)
    if tails[1] and points.noise is not None:
        rings |= _furthest(points.noise, points.masses, False)
    return rings


def _furthest(coordinates: Array, masses: Array, on_grid: bool) -> Array:
    """Which points are the furthest out along some axis, and which come next."""
    coordinates = lax.stop_gradient(coordinates)
    distances = divide(jnp.abs(coordinates - coordinates.mean(0)), coordinates.std(0)).max(1) * (masses > 0)
    if on_grid:  # Whole faces of the grid are equally far out, up to rounding.
        first = 0.9999 * distances.max()
        second = 0.9999 * distances.max(where=distances < first, initial=0)
    else:
        furthest = lax.top_k(distances, min(_BOTH_RINGS, -(-len(distances) // 2)))[0]
        first, second = furthest[min(_OUTER_RING, len(furthest)) - 1], furthest[-1]
    return jnp.stack([distances >= first, (distances >= second) & (distances < first)])


class EffectivePoints(Table):
    """A table of signs and marks, which answers with a `Cause` for each target."""

    def __init__(
        self, sources: Points, sent: Array, signs: Array, marks: Array, ring_ratio: Array, inherited: Array
    ) -> None:
        self.sources, self.sent, self.signs, self.marks = sources, sent, signs, marks
        self.ring_ratio = ring_ratio  # The outer ring's mass over the inner one's.
        self.inherited = inherited  # The cause in a lower layer.

    def is_cheap(self, nesting: int) -> bool:
        return len(self.signs) <= MANY_POINTS

    def reduce(self, query: Query, below: Below) -> Array:
        return self.causes(query)

    def causes(self, query: Query) -> Array:
        return _causes(self, query)


@jax.jit
def _causes(table: EffectivePoints, query: Query) -> Array:
    table, query = lax.stop_gradient((table, query.with_equal_rows()))
    edges = query.connectivity.to_measure(query.targets, table.sources.latents, table.sources.masses)
    with jax.default_matmul_precision("highest"):
        sums = _weighted_sums(table, query, edges, jnp.hstack([table.signs, table.marks]))
    signs, marks = sums[..., :_SIGNS], Marks(*jnp.unstack(sums[..., _SIGNS:], axis=-1))
    too_few = (divide(signs, marks.one[..., None]) ** 2).mean(-1) > 1
    # A target that gives no point any weight may truly be isolated, unless the kernel joins it to its own place.
    dim = table.sources.latents.shape[1]  # Under `share=`, a target has its radius as a further column.
    weight, presence = jax.vmap(lambda x: edges.pair((x, None), (x[:dim], None)))(query.targets)
    has_weight = marks.one > jnp.finfo(sums.dtype).tiny ** 0.7  # This is above the floor in `ExpectedEdges.pair`.
    misses_all = ~has_weight & (weight * presence > 0)[:, None] & table.signs.any()
    in_tail = (marks.outer > _TAIL_SHARE * marks.size) & (marks.outer > _STEEP * table.ring_ratio * marks.inner)
    causes = jnp.where(marks.inherited > INHERITED_SHARE * marks.one, table.inherited, 0)
    causes = jnp.where(in_tail, Cause.TAIL, jnp.where(too_few | misses_all, Cause.FEW_POINTS, causes))
    return causes.max(1, keepdims=True).astype("int32")


def _weighted_sums(table: EffectivePoints, query: Query, edges: Edges, marks: Array) -> Array:
    """The marks under each head's weights, with shape (targets, heads, marks)."""
    aggregation, connectivity, _, operands, _ = query
    own, message = aggregation.own_rows(operands), aggregation.on_edge(operands)
    if aggregation.reduce == "softmax":
        copies = jnp.tile(marks, aggregation.heads)
        means = softmax_mean(
            edges, aggregation, operands, table.sent[:, : -aggregation.width], copies, connectivity.has_tails
        )
        return means.reshape(len(means), aggregation.heads, -1)
    if aggregation.message is None or aggregation.kind == "max":
        return edges.sums(marks)[:, None]

    def weighted_marks(own: Array, sent_and_marks: Array, weight: Array) -> Array:
        # The last three marks are sizes, so they scale with the real message. The others scale with the weight.
        sent, by_weight, by_size = jnp.split(sent_and_marks, np.cumsum([table.sent.shape[1], marks.shape[1] - 3]))
        return jnp.append(weight * by_weight, jnp.abs(message(own, sent, weight)).sum() * by_size)

    return edges.pair_sums(weighted_marks, own, jnp.hstack([table.sent, marks]))[:, None]
