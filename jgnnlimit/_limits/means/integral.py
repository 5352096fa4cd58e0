"""The table of a mean or a sum: weighted points and what they send, reduced as the nodes of a graph are."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgnnlimit._core.aggregation import AggregationOp, keep_nan, over_own_loop, reduce_over, softmax_mean
from jgnnlimit._core.program import with_rows
from jgnnlimit._limits.points import Connectivity, Points
from jgnnlimit._limits.solution import Query, Solution, Table
from jgnnlimit._limits.status.causes import Status
from jgnnlimit._limits.status.marks import SIZES, Channels, Marks
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._numerics import divide
from jgnnlimit._reductions.edges import Edges

# These are N. In float32, the fluctuation of √N in the second is a few roundings of N.
_NEIGHBORS, _REPLICATE_NEIGHBORS = 2.0**36, 2.0**40
_ONE = Channels._fields.index("one")


def number_of_terms(model: RandomGraphModel, aggregation: AggregationOp, seed: int = 0) -> Any:
    """The N of a sum in the limit, which takes seed 0, or in a replicate."""
    count = _REPLICATE_NEIGHBORS if seed else _NEIGHBORS
    if Connectivity(model, aggregation).weights != "everyone" or model.edges is None:
        return count
    # There are 1 / α times as many nodes as neighbours. If α falls with n, each seed tries another ratio.
    return count * (1 + seed) if callable(model.edges.sparsity) else count / model.edges.sparsity


def with_fluctuation(
    points: Points, model: RandomGraphModel, aggregation: AggregationOp, seed: int
) -> tuple[Points, Array]:
    """The points of a sum, and its number of terms.

    On a graph of n nodes, a sum is N ∫ W g dP with N = α n, plus a fluctuation of about √N. The limit takes a huge N
    and no fluctuation. A replicate takes another N, and lets each mass p fluctuate by √(p / N), as a sample's would. If
    the growth cancels, as in a sum divided by the degree, the two agree. The fluctuation matters where the integral is
    0: such a sum is 0 for every N, and yet it grows on graphs.
    """
    count = jnp.asarray(number_of_terms(model, aggregation, seed), aggregation.dtype)
    if not seed:
        return points, count
    which_edges = f"{aggregation.view} {aggregation.weighted} {aggregation.reverse}".encode()  # Equal sums stay equal.
    normals = np.random.default_rng([seed, *which_edges]).normal(size=len(points.masses))
    return points._replace(masses=_fluctuating(points.masses, normals, count)), count


@jax.jit
def _fluctuating(masses: Array, normals: Array, count: Array) -> Array:
    return jnp.abs(masses + lax.stop_gradient(jnp.sqrt(masses / count) * normals)).astype(masses.dtype)


class Integral(Table):
    """`count` is the number of terms if the aggregation is a sum."""

    sources: Points
    sent: Array

    def __init__(
        self, aggregation: AggregationOp, points: Points, sent: Array, marks: Marks | None, count: Array | None
    ) -> None:
        sent = with_rows(sent, max(len(sent), len(points.latents)))
        is_linear = aggregation.message is None and aggregation.reduce != "largest"
        self.sources, self.sent = (points, sent) if points.noise is None else _one_row_each(points, sent, is_linear)
        self.marks, self.count = marks, count

    @property
    def has_status(self) -> bool:
        return self.marks is not None

    def answer(self, query: Query, solution: Solution, *, with_status: bool) -> tuple[Array, Status]:
        integrate = functools.partial(_integrate, self)
        return query.in_blocks(integrate, self) if query.connectivity.is_cheap(len(self.sent)) else integrate(query)  # type: ignore[no-any-return]


@functools.partial(jax.jit, static_argnames="is_linear")
def _one_row_each(points: Points, sent: Array, is_linear: bool) -> tuple[Points, Array]:
    """The sources. The draws of the noise at a node merge into one, unless the aggregation tells them apart."""
    nodes = Points(points.latents, None, points.latent_masses())
    if len(sent) == len(nodes.latents):
        return nodes, sent
    if not is_linear:
        return Points(with_rows(points.latents, len(sent)), None, points.masses), sent
    totals = (points.masses[:, None] * sent).reshape(len(nodes.latents), -1, sent.shape[1]).sum(1)
    return nodes, divide(totals, nodes.masses[:, None])


@jax.jit
def _integrate(table: Integral, query: Query) -> tuple[Array, Status]:
    aggregation, connectivity, targets, operands, _ = query._replace(own_sent=None).with_equal_rows()
    edges = connectivity.to_measure(targets, table.sources.latents, table.sources.masses)
    with jax.default_matmul_precision("highest"):
        if table.marks is None:
            result, status = reduce_over(edges, aggregation, table.sent, operands, connectivity.has_tails), None
            degrees = edges.sums(jnp.ones_like(edges.masses[:, None])) if connectivity.has_loop else None
        else:
            result, sums = _with_marks(edges, query._replace(operands=operands), table.sent, table.marks)
            result, status, degrees = (
                result.astype(aggregation.dtype),
                table.marks.status(sums, edges),
                sums[:, :1, _ONE],
            )
        if table.count is not None:
            return _as_sum(table.count * result, query), status
        return (_with_loop(result, degrees == 0, table.sent, query) if connectivity.has_loop else result), status


def _with_marks(edges: Edges, query: Query, sent: Array, marks: Marks) -> tuple[Array, Array]:
    """The aggregation, and from the same pass the sums of the marks, with shape (targets, heads, channels)."""
    aggregation, connectivity, _, operands, _ = query
    width = aggregation.width
    if aggregation.reduce == "softmax":
        return softmax_mean(edges, aggregation, operands, sent, connectivity.has_tails, marks.channels)
    if aggregation.message is None:
        result, sums = jnp.split(edges.sums_and_squares(jnp.hstack([sent, marks.channels])), [width], 1)
        result = keep_nan(sent, result)
    else:
        message, own = aggregation.on_edge(operands), aggregation.own_rows(operands)
        sized = marks.channels[:, : SIZES * marks.has_rings]
        both = edges.pair_sums_and_squares(message, own, sent, sized, marks.channels[:, SIZES:])
        result, sums = jnp.split(both, [width], 1)
        sums = jnp.pad(sums, ((0, 0), (SIZES - sized.shape[1], 0)))
    if aggregation.reduce == "mean" and not edges.complete:  # Otherwise the neighbours' masses add up to 1.
        result = divide(result, sums[:, _ONE, None])
    return result, sums[:, None]


def _as_sum(sums: Array, query: Query) -> Array:
    """Add the term of a node's loop."""
    aggregation, _, _, operands, own_sent = query.with_equal_rows()
    if own_sent is not None:
        sums = with_rows(sums, len(own_sent)) + over_own_loop(aggregation, own_sent, operands, jnp.ones(len(own_sent)))
    return sums.astype(aggregation.dtype)


def _with_loop(means: Array, isolated: Any, sent: Array, query: Query) -> Array:
    """A loop vanishes from a mean, except at a point that the kernel joins to nothing."""
    aggregation, _, _, operands, own_sent = query.with_equal_rows()
    if own_sent is None:
        return jnp.where(isolated, jnp.nan, means)
    isolated, means = with_rows(isolated, len(own_sent)), with_rows(means, len(own_sent))
    # Rows that are not isolated pass a value that is in use anyway, so the discarded branch has finite gradients.
    own_sent, weights = jnp.where(isolated, own_sent, sent[:1]), jnp.ones(len(own_sent), means.dtype)
    return jnp.where(isolated, over_own_loop(aggregation, own_sent, operands, weights), means)
