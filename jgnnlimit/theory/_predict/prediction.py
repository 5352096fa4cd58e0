"""The law of the MAE at any n, from the derivative of the limit with respect to the measure and to the edges.

On a weighted graph, a network of means computes its own limit, with the empirical measure of the nodes in place of P.
By the delta method, the error at a node is then about G(X_i) / √n. Here G is the derivative of the limit in the masses
of the points that stand for P, along the normal vector by which a sample's shares of those points fluctuate. One draw
of G thus costs one `jax.jvp`. Bernoulli edges add an error of each node's own, which `edge_noise` gives.
"""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, PRNGKeyArray

from jgnnlimit import _checks
from jgnnlimit._core.aggregation import AggregationOp
from jgnnlimit._core.program import Program
from jgnnlimit._limits.base import Limit, Readout, check_readout
from jgnnlimit._limits.model_limit import ModelLimit
from jgnnlimit._limits.points import Connectivity, Points
from jgnnlimit._limits.rules import Rule
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._reductions.edges import Edges
from jgnnlimit._reductions.tiles import nan_max
from jgnnlimit.theory._coverage import SIMULATE, check_function, check_random, model_of
from jgnnlimit.theory._predict.edge_noise import edge_noise, largest_error, skew_shift
from jgnnlimit.theory._predict.population import draw_queries, members_of, run_among, with_queries

LEAST_DEGREE = 30  # Below it, a node's number of neighbours is too skewed for a normal law.
_MOST_DRAWS = 10**7
# Edge noise that is not normal draws a warning if it exceeds this share of the predicted error.
_NEGLIGIBLE = 0.05


class Prediction(NamedTuple):
    """Draws of the MAE, and under Bernoulli edges, two figures that say whether a normal law can be trusted."""

    errors: Array
    least_degree: Array | None = None  # The expected degree of the graph's worst connected node.
    non_normal: Array | None = None  # The size of the edge noise that a normal law does not describe.

    def warn_if_not_normal(self, stacklevel: int) -> None:
        if self.non_normal is None or not _checks.is_concrete(self):
            return
        if self.non_normal > _NEGLIGIBLE * self.errors.mean():
            warnings.warn(
                "the prediction may be off several times, as the edges' noise is far from normal: a map has a kink or "
                f"no slope at a value that the limit takes at many nodes, such as ReLU at 0; {SIMULATE}",
                stacklevel=stacklevel + 1,
            )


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

    $$z_i - f_L(X_i) \approx G(X_i) / \sqrt{n} + E_i$$

    G is a Gaussian field, which comes from sampling the nodes and their noise. Under Bernoulli edges, each node adds
    its own normal error $E_i$, and a warning says if degrees are too small for that, or the network is not smooth
    enough. The result is an estimate, not a bound, and is differentiable in the weights.

    Args:
        lim: The limit on a `RandomGraphModel`.
        key: The random key of the draws.
        n: The number of nodes.
        draws: How many values to return, up to 10⁷.
        rule: The quadrature rule for P. By default it is a small one, as a few digits suffice.
        readout: With "mean", the error of the mean output over the nodes takes the place of the MAE.

    Raises:
        ValueError: For a maximum, an `Aggregation` or a `SubgraphModel`.

    Examples:
        >>> model = jg.block_model(0.1, edges=jg.Bernoulli(), noise=jg.Normal(1))
        >>> lim = jg.limit(jg.Conv(lambda z: z), model, lambda x, noise: noise)
        >>> round(float(jg.theory.predict_mae(lim, jax.random.key(0), 100_000, draws=100).mean()), 2)
        0.04
    """
    prediction = predict(lim, key, n, draws=draws, rule=rule, readout=readout)
    for note in lim.notes:
        warnings.warn(f"the prediction rests on a limit that is in doubt. {note}", stacklevel=2)
    degree = prediction.least_degree
    if degree is not None and _checks.is_concrete(degree) and degree < LEAST_DEGREE:
        warnings.warn(
            f"at n = {n} some nodes expect only {float(degree):.3g} neighbours, and the prediction needs about "
            f"{LEAST_DEGREE}; {SIMULATE}",
            stacklevel=2,
        )
    else:
        prediction.warn_if_not_normal(stacklevel=2)
    return prediction.errors


def check_predictable(lim: Limit, readout: Readout | None) -> ModelLimit:
    check_random(model_of(lim), "the prediction")
    check_function(lim, "the prediction")
    if lim.program.uses("max") or lim.program.uses("apply") or (readout and check_readout(readout) == "max"):
        raise ValueError(
            "the prediction serves layers and readouts made of means. A maximum depends only on the support of P, and "
            f"a general Aggregation has no derivative in the measure, so no such law exists; {SIMULATE}'s fitted slope"
        )
    assert isinstance(lim, ModelLimit)
    return lim


def predict(
    lim: Limit, key: Array, n: int, *, draws: int, rule: Rule | None = None, readout: Readout | None = None
) -> Prediction:
    """Do the work of `predict_mae`, and leave the warnings to the caller."""
    lim = check_predictable(lim, readout)
    n, draws = _checks.integer(n, "n", minimum=2), _checks.integer(draws, "draws", minimum=1)
    if draws > _MOST_DRAWS:
        raise ValueError(f"draws must be at most {_MOST_DRAWS:,}, got {draws:,}")
    program, model, members = lim.program, lim.traced_model, members_of(lim, rule)
    (key, queries_key), pooled = jax.random.split(key), readout is not None
    if lim.model.edges is not None:
        # The members already stand for the typical nodes, so query points are needed only for the outlying ones.
        kept = 128
        queries = draw_queries(model, queries_key, kept if pooled else max(n, kept), kept=kept, graphs=1)
        return _predict_bernoulli(
            program, model, members, queries, key, float(n), lim.model.sparsity_at(n), draws, pooled
        )
    count = len(members.masses)
    kept = 512 if count <= 256 else 1024 if count <= 1024 else 4096  # A rougher G needs more members, and more queries.
    # The draws share a few sets of nodes. Large sets differ little from each other, so fewer of them do.
    graphs = min(max((1 << 20) // n, 1), 8)
    queries = draw_queries(model, queries_key, 1 if pooled else n, kept=kept, graphs=1 if pooled else graphs)
    return Prediction(_predict_weighted(program, model, members, queries, key, draws, pooled) / float(n) ** 0.5)


def _field(program: Program, model: RandomGraphModel, population: Points, key: Array, pooled: bool) -> Array:
    """One draw of G, with a row for each site. If `pooled`, it has one row, for the mean output over the nodes."""
    latents, _, masses = population

    def outputs(masses: Array) -> Array:
        masses = masses / masses.sum()  # This turns the covariance diag(p) into that of a sample, diag(p) - p pᵀ.

        def edges(aggregation: AggregationOp) -> Edges:
            return Connectivity(model, aggregation).to_measure(latents, latents[: len(masses)], masses)

        values = run_among(program, model, population._replace(masses=masses), edges)
        return _mean(masses, values) if pooled else values

    roots = jnp.where(masses > 0, jnp.sqrt(jnp.where(masses > 0, masses, 1)), 0)  # The gradient stays finite at 0.
    return jax.jvp(outputs, (masses,), (roots * jax.random.normal(key, masses.shape, masses.dtype),))[1]


def _mean(masses: Array, values: Array) -> Array:
    return (masses[:, None] * values[: len(masses)]).sum(0, keepdims=True)


def _map_draws(error: Callable[[Array], Array], keys: Array) -> Array:
    """Return `error(key)` for each key. They are computed in batches, which bounds the memory."""
    batch = min(len(keys), 25)
    padded = jnp.concatenate([keys, keys[: -len(keys) % batch]])  # A shorter last batch would be compiled apart.
    return lax.map(jax.checkpoint(error), padded, batch_size=batch)[: len(keys)]


@functools.partial(jax.jit, static_argnames=("draws", "pooled"))
def _predict_weighted(
    program: Program, model: RandomGraphModel, members: Points, queries: Points, key: Array, draws: int, pooled: bool
) -> Array:
    """Draws of √n times the MAE of a weighted graph, which is the largest |G| over the query points."""

    def on_graph(queries: Points, keys: Array) -> Array:
        population = with_queries(members, queries)
        rows = slice(0 if pooled else len(members.masses), None)  # The one pooled row, or those of the query points.
        return _map_draws(lambda key: nan_max(jnp.abs(_field(program, model, population, key, pooled)[rows])), keys)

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
    """Draws of the MAE under Bernoulli edges, in which each node adds its edge noise to G / √n."""
    queries, masses = jax.tree.map(lambda graphs: graphs[0], queries), members.masses  # Only one graph was drawn.
    population, query_count = with_queries(members, queries), len(queries.latents)
    n, sparsity = jnp.asarray(n, masses.dtype), jnp.asarray(sparsity, masses.dtype)
    # A query point counts as one outlying node, and the members share the other nodes by their masses. In a small graph
    # a query point counts for less, so that together they are at most a sixteenth of the nodes.
    per_query = jnp.minimum(n / (16 * query_count), 1)
    counts = jnp.append((n - per_query * query_count) * masses, jnp.full(query_count, per_query))
    noise_key, key = jax.random.split(key)
    noise = edge_noise(program, model, population, counts, n, sparsity, noise_key)

    def error(key: Array) -> Array:
        field_key, key = jax.random.split(key)
        field = _field(program, model, population, field_key, pooled) / jnp.sqrt(n)
        if pooled:
            return nan_max(jnp.abs(field + _mean(masses, noise.bias)))
        return largest_error(field, noise, counts, key)

    non_normal = noise.kink if pooled else jnp.maximum(noise.kink, skew_shift(noise, masses, n))
    return Prediction(
        _map_draws(error, jax.random.split(key, draws)), noise.least_degree, lax.stop_gradient(non_normal)
    )
