"""The law of the MAE at any n, from the limit under resampled masses and from the noise of the edges.

On a weighted graph, a network of means computes its own limit, with the empirical measure of the nodes in place of P.
So one draw of the error deals n nodes out to the points that stand for P, and runs the limit with their shares as the
masses. Bernoulli edges add an error of each node's own, which `edge_noise` gives.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, PRNGKeyArray

from jgnnlimit import _checks
from jgnnlimit._core.aggregation import AggregationOp
from jgnnlimit._core.program import Program
from jgnnlimit._limits.limit import Limit
from jgnnlimit._limits.means.rules import Rule
from jgnnlimit._limits.points import Connectivity, Points
from jgnnlimit._limits.setup import Setup
from jgnnlimit._limits.solver import Readout, check_readout
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._numerics import divide, nan_max
from jgnnlimit._reductions.edges import Edges
from jgnnlimit._reductions.tiles import map_tiles, take
from jgnnlimit._theory.coverage import SIMULATE, check_random, model_of
from jgnnlimit._theory.predict.edge_noise import edge_noise, largest_error, skew_shift
from jgnnlimit._theory.predict.population import draw_queries, members_of, run_among, solver_of, with_queries

LEAST_DEGREE = 30  # Below it, a node's number of neighbours is too skewed for a normal law.
_MOST_DRAWS = 10**7
_NODE_SETS = 8  # The draws for a weighted graph share so many sets of query points.
# Edge noise that is not normal is refused if it exceeds this share of the predicted error.
_NEGLIGIBLE = 0.05
# A count with a larger mean is drawn as a normal number, as JAX's Poisson sampler loses its accuracy in float32.
_LARGEST_POISSON = 1000


class NoPrediction(ValueError):
    """The prediction does not hold for this set-up or size."""


class Prediction(NamedTuple):
    """Draws of the MAE, and under Bernoulli edges, two figures that say whether a normal law can be trusted."""

    errors: Array
    least_degree: Array | None = None  # The expected degree of the graph's worst connected node.
    non_normal: Array | None = None  # The size of the edge noise that a normal law does not describe.

    def check(self) -> Array:
        """Return the errors if their law holds. If not, raise an error, or under `jit` return NaN."""
        if self.least_degree is None or self.non_normal is None:
            return self.errors
        too_few = lax.stop_gradient(self.least_degree) < LEAST_DEGREE
        not_normal = self.non_normal > _NEGLIGIBLE * lax.stop_gradient(self.errors).mean()
        if _checks.is_concrete(self) and too_few:
            raise NoPrediction(
                f"some nodes expect only {float(self.least_degree):.3g} neighbours, and the prediction needs "
                f"{LEAST_DEGREE}; {SIMULATE}"
            )
        if _checks.is_concrete(self) and not_normal:
            raise NoPrediction(
                "the prediction does not hold, as the edges' noise is far from normal: a map has a kink or no slope "
                f"at a value that the limit takes at many nodes, such as ReLU at 0; {SIMULATE}"
            )
        return self.errors * jnp.where(too_few | not_normal, jnp.nan, 1)  # As a factor, NaN reaches the gradient too.


def predict_mae(
    lim: Limit,
    key: PRNGKeyArray,
    n: int,
    *,
    draws: int = 1000,
    rule: Rule | None = None,
    readout: Readout | None = None,
) -> Float[Array, " draws"]:
    r"""Draws from the predicted law of the MAE on graphs of n nodes, for a network made of means. No graph is built.

    Each draw runs the limit with the shares of n sampled nodes in place of the masses of a quadrature rule for P.
    Under Bernoulli edges, each node adds a normal error of its own. The result is an estimate, not a bound, and is
    differentiable in the weights.

    Args:
        lim: The limit on a `RandomGraphModel`.
        key: The random key of the draws.
        n: The number of nodes.
        draws: How many values to return, up to 10⁷.
        rule: The quadrature rule for P. By default it is a small one, as a few digits suffice.
        readout: With "mean", the error of the mean output over the nodes takes the place of the MAE.

    Raises:
        ValueError: For a maximum, an `Aggregation` or a `SubgraphModel`. Under Bernoulli edges, also if some node
            expects fewer than 30 neighbours, or the edges' noise is far from normal; under `jit` the draws are NaN.

    Examples:
        >>> model = jg.block_model(0.1, edges=jg.Bernoulli(), noise=jg.Normal(1))
        >>> lim = jg.limit(jg.Conv(lambda z: z), model, lambda x, noise: noise)
        >>> round(float(jg.theory.predict_mae(lim, jax.random.key(0), 100_000, draws=100).mean()), 2)
        0.04
    """
    return predict(lim, key, n, draws=draws, rule=rule, readout=readout).check()


def check_predictable(lim: Setup, readout: Readout | None) -> Limit:
    check_random(model_of(lim), "the prediction")
    if not isinstance(lim, Limit):
        raise ValueError(f"the prediction needs a degree that grows, and does not cover a local limit; {SIMULATE}")
    if lim.program.uses("max") or lim.program.uses("apply") or (readout and check_readout(readout) == "max"):
        raise ValueError(
            "the prediction serves layers and readouts made of means. A maximum depends only on the support of P, and "
            f"a general Aggregation does not run on a weighted rule, so no such law exists; {SIMULATE}"
        )
    if lim.program.has_eigenvectors:
        raise ValueError(f"the prediction does not cover Eigenvectors; {SIMULATE}")
    return lim


def predict(
    lim: Setup, key: Array, n: int, *, draws: int, rule: Rule | None = None, readout: Readout | None = None
) -> Prediction:
    """Do the work of `predict_mae`, and leave it to the caller to check the result."""
    lim = check_predictable(lim, readout)
    n, draws = _checks.integer(n, "n", minimum=2), _checks.integer(draws, "draws", minimum=1, maximum=_MOST_DRAWS)
    if _checks.is_concrete(lim) and lim.solver.notes:
        notes = " ".join(lim.solver.notes)
        raise ValueError(f"the limit cannot tell its own error, so a prediction is in doubt. {notes}")
    program, model, members = solver_of(lim).program, lim.traced_model, members_of(lim, rule)
    (key, queries_key), pooled = jax.random.split(key), readout is not None
    if lim.model.edges is not None:
        # The members already stand for the typical nodes, so query points are needed only for the outlying ones.
        kept = 128
        queries = draw_queries(model, queries_key, kept if pooled else max(n, kept), kept=kept, graphs=1)
        return _predict_bernoulli(
            program, model, members, queries, key, float(n), lim.model.sparsity_at(n), draws, pooled
        )
    count = len(members.masses)
    kept = 512 if count <= 256 else 1024 if count <= 1024 else 4096  # More members resolve a rougher error.
    # Large sets of nodes differ little from each other, so fewer of them are drawn.
    graphs = 1 if pooled else min(max((1 << 20) // n, 1), _NODE_SETS)
    queries = draw_queries(model, queries_key, 1 if pooled else n, kept=kept, graphs=graphs)
    queries = take(queries, jnp.arange(_NODE_SETS) % graphs)  # With one shape, all sizes share one compilation.
    return Prediction(_predict_weighted(program, model, members, queries, key, float(n), draws, pooled))


def _sampling_error(
    program: Program, model: RandomGraphModel, population: Points, n: Array, pooled: bool
) -> Callable[[Array], Array]:
    """A function that draws the error from sampling n nodes, at each site. If `pooled`, it is that of their mean."""
    latents, _, masses = population

    def outputs(masses: Array) -> Array:
        masses = masses / masses.sum()

        def edges(aggregation: AggregationOp) -> Edges:
            return Connectivity(model, aggregation).to_measure(latents, latents[: len(masses)], masses)

        values = run_among(program, model, population._replace(masses=masses), edges)
        return _mean(masses, values) if pooled else values

    # Where 1 / √n nears the rounding, the masses are moved further, and the error is scaled back.
    gain, limit = jnp.sqrt(jnp.maximum(8 * jnp.finfo(masses.dtype).eps * n, 1)), outputs(masses)

    def draw(key: Array) -> Array:
        shares = jnp.maximum(masses + gain * _deviations(key, masses, n), 0)
        return (outputs(jnp.where(shares.any(), shares, masses)) - limit) / gain

    return draw


def _deviations(key: Array, masses: Array, n: Array) -> Array:
    """Each member's count over n, less its mass. The counts are Poisson, and so multinomial given their total."""
    # JAX draws Poisson numbers only from this kind of key.
    poisson_key, normal_key = jax.random.wrap_key_data(jax.random.bits(key, (2, 2), "uint32"), impl="threefry2x32")
    fixed = lax.stop_gradient(masses)
    is_small = n * fixed < _LARGEST_POISSON
    counts = jax.random.poisson(poisson_key, jnp.where(is_small, n * fixed, 0)).astype(masses.dtype)
    normal = jnp.sqrt(fixed / n) * jax.random.normal(normal_key, masses.shape, masses.dtype)
    # The last factor is 1. It gives the deviations their derivative in the masses, as they grow like a square root.
    return jnp.where(is_small, counts / n - fixed, normal) * (1 + divide(masses - fixed, 2 * fixed))


def _mean(masses: Array, values: Array) -> Array:
    return (masses[:, None] * values[: len(masses)]).sum(0, keepdims=True)


def _map_draws(error: Callable[[Array], Array], keys: Array) -> Array:
    """Return `error(key)` for each key. They are computed in batches, which bounds the memory."""
    return map_tiles(jax.vmap(jax.checkpoint(error)), keys, 25)  # type: ignore[no-any-return]


@functools.partial(jax.jit, static_argnames=("draws", "pooled"))
def _predict_weighted(
    program: Program,
    model: RandomGraphModel,
    members: Points,
    queries: Points,
    key: Array,
    n: Array,
    draws: int,
    pooled: bool,
) -> Array:
    """Draws of the MAE of a weighted graph, which is the largest error over the query points."""

    def on_graph(queries: Points, keys: Array) -> Array:
        error = _sampling_error(program, model, with_queries(members, queries), n, pooled)
        rows = slice(0 if pooled else len(members.masses), None)  # The one pooled row, or those of the query points.
        return _map_draws(lambda key: nan_max(jnp.abs(error(key)[rows])), keys)

    graphs = len(queries.latents)
    keys = jax.random.split(key, (graphs, -(-draws // graphs)))
    errors = lax.map(lambda both: on_graph(*both), (queries, keys))
    return errors.T.ravel()[:draws]  # Consecutive draws then come from different graphs.


@functools.partial(jax.jit, static_argnames=("draws", "pooled"))
def _predict_bernoulli(
    program: Program,
    model: RandomGraphModel,
    members: Points,
    queries: Points,
    key: Array,
    n: Array,
    sparsity: Array,
    draws: int,
    pooled: bool,
) -> Prediction:
    """Draws of the MAE under Bernoulli edges, in which each node adds its edge noise to the error from sampling."""
    queries, masses = jax.tree.map(lambda graphs: graphs[0], queries), members.masses  # Only one graph was drawn.
    population, query_count = with_queries(members, queries), len(queries.latents)
    n, sparsity = jnp.asarray(n, masses.dtype), jnp.asarray(sparsity, masses.dtype)
    # A query point counts as one outlying node, and the members share the other nodes by their masses. In a small graph
    # a query point counts for less, so that together they are at most a sixteenth of the nodes.
    per_query = jnp.minimum(n / (16 * query_count), 1)
    counts = jnp.append((n - per_query * query_count) * masses, jnp.full(query_count, per_query))
    noise_key, key = jax.random.split(key)
    noise = edge_noise(program, model, population, counts, n, sparsity, noise_key)
    sampling_error = _sampling_error(program, model, population, n, pooled)

    def error(key: Array) -> Array:
        field_key, key = jax.random.split(key)
        field = sampling_error(field_key)
        if pooled:
            return nan_max(jnp.abs(field + _mean(masses, noise.bias)))
        return largest_error(field, noise, counts, key)

    non_normal = noise.kink if pooled else jnp.maximum(noise.kink, skew_shift(noise, masses, n))
    return Prediction(
        _map_draws(error, jax.random.split(key, draws)), noise.least_degree, lax.stop_gradient(non_normal)
    )
