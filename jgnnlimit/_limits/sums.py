"""Sums in the limit.

On a graph of n nodes, a sum over the neighbours is N ∫ W g dP with N = α n, plus the loop's term, plus a fluctuation of
about √N times the size of g. The limit takes a huge N and no fluctuation. A replicate takes another N, and adds the
fluctuation √N Σ √p ξ W g, with a normal number ξ for each of its points of mass p. If the growth cancels, as in a sum
divided by the degree, the two agree. The fluctuation matters where the integral is 0: such a sum is 0 for every N, and
yet it grows on graphs.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jgnnlimit._core.aggregation import AggregationOp, keep_nan, over_own_loop
from jgnnlimit._core.program import with_rows
from jgnnlimit._limits.method import Below, Query, Table
from jgnnlimit._limits.points import Connectivity, Points
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._reductions.tiles import divide

# These are N. In float32, N³ still fits, and the replicate's fluctuation of √N is a few roundings of N.
_NEIGHBORS, _REPLICATE_NEIGHBORS = 2.0**36, 2.0**40


def with_fluctuation(sent: Array, masses: Array, aggregation: AggregationOp, seed: int) -> Array:
    """Append the columns `sent` · ξ / √p. For a message of pairs, which is computed later, append only ξ / √p.

    Sums over the same edges share their ξ, so that equal sums stay equal. The limit takes seed 0, for which ξ is 0.
    """
    which_edges = f"{aggregation.view} {aggregation.weighted} {aggregation.reverse}".encode()
    rng = np.random.default_rng([seed, *which_edges])
    normals = jnp.asarray(rng.normal(size=len(masses)) * bool(seed))
    factors = divide(normals, jnp.sqrt(jax.lax.stop_gradient(masses)))[:, None]
    factors, sent = factors.astype(sent.dtype), with_rows(sent, len(masses))
    return jnp.hstack([sent, sent * factors if aggregation.message is None else factors])


def number_of_terms(connectivity: Connectivity, model: RandomGraphModel, seed: int = 0) -> Any:
    """The N of a sum in the limit, which takes seed 0, or in a replicate."""
    count = _REPLICATE_NEIGHBORS if seed else _NEIGHBORS
    if connectivity.weights != "everyone" or model.edges is None:
        return count
    # There are 1 / α times as many nodes as neighbours. If α falls with n, each seed tries another ratio.
    return count * (1 + seed) if callable(model.edges.sparsity) else count / model.edges.sparsity


def tabulate(sources: Points, sent: Array, query: Query, model: RandomGraphModel, seed: int, scale: float) -> Table:
    """The table for a sum, from what `with_fluctuation` returns as `sent`."""
    count = scale * number_of_terms(query.connectivity, model, seed)
    return _Sum(sources, sent, jnp.asarray(count, query.aggregation.dtype))


class _Sum(Table):
    def __init__(self, sources: Points, sent: Array, count: Array) -> None:
        self.sources, self.sent, self.count = sources, sent, count

    def reduce(self, query: Query, below: Below) -> Array:
        return _sum(self, query)


@jax.jit
def _sum(table: _Sum, query: Query) -> Array:
    aggregation, connectivity, targets, operands, _ = query._replace(own_sent=None).with_equal_rows()
    edges = connectivity.to_measure(targets, table.sources.latents, table.sources.masses)
    message = aggregation.on_edge(operands)

    def with_factor(own: Any, sent: Array, weight: Array) -> Array:
        value = message(own, sent[:-1], weight)
        return jnp.append(value, value * sent[-1])

    with jax.default_matmul_precision("highest"):
        if aggregation.message is None:
            both = keep_nan(table.sent, edges.sums(table.sent))
        else:
            both = edges.pair_sums(with_factor, aggregation.own_rows(operands), table.sent)
    integrals, fluctuations = jnp.split(both, 2, 1)
    sums = table.count * integrals + jnp.sqrt(table.count) * fluctuations
    *_, operands, own_sent = query.with_equal_rows()
    if own_sent is not None:
        sums = with_rows(sums, len(own_sent)) + over_own_loop(aggregation, own_sent, operands, jnp.ones(len(own_sent)))
    return sums.astype(aggregation.dtype)


def differs(values: Array, replicate: Array) -> Array:
    """Which values depend on the size of the graph. Those that tend to 0 count as settled."""
    size = jnp.median(jnp.abs(values), 0)
    return ~(jnp.abs(values - replicate) <= 1e-2 * (jnp.abs(values) + size) + 1e-4)
