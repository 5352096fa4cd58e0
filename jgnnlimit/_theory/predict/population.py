"""A small weighted population that stands for P, and the program run on it.

The population is `Points` with fewer masses than points. The first points are its members: those of a quadrature rule,
whose masses sum to one. The others are query points, at which an output is wanted. They receive messages from the
members and send none. Members and query points together are called sites.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jgnnlimit import _checks
from jgnnlimit._core.aggregation import AggregationOp, reduce_over
from jgnnlimit._core.program import Program, Step, Values, with_rows
from jgnnlimit._distributions.base import Atomic, Cube
from jgnnlimit._layers.forward import signal_at
from jgnnlimit._limits.limit import Limit
from jgnnlimit._limits.means.integral import number_of_terms
from jgnnlimit._limits.means.noise import with_noise
from jgnnlimit._limits.means.reach import needed_order
from jgnnlimit._limits.means.rules import GaussLegendre, Rule, Sobol, default_rule
from jgnnlimit._limits.model_solver import ModelSolver
from jgnnlimit._limits.points import Connectivity, Points
from jgnnlimit._limits.setup import Setup
from jgnnlimit._limits.suprema.support import cover, place, search_dim
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._reductions.edges import Edges
from jgnnlimit._reductions.everyone import EveryoneEdges
from jgnnlimit._reductions.offers import offers
from jgnnlimit._reductions.tiles import map_tiles, take

# The population holds about this many draws of the noise, which give a standard deviation to about 3%.
_NOISE_DRAWS = 1024
# Under Bernoulli edges, the number of members is brought into this range.
_FEWEST_MEMBERS, _MOST_MEMBERS = 256, 2048
# The nodes among which query points are chosen hold at most this many numbers.
_MOST_COORDINATES = 1 << 22


def with_queries(members: Points, queries: Points) -> Points:
    """Return the population that has these query points after its members."""
    rows = (members.latents, members.noise), (queries.latents, queries.noise)
    latents, noise = jax.tree.map(lambda *parts: jnp.concatenate(parts), *rows)
    return Points(latents, noise, members.masses)


def run_among(
    program: Program, model: RandomGraphModel, population: Points, edges: Callable[[AggregationOp], Edges]
) -> Array:
    """The output at each site. `edges` joins the members to all sites, for an aggregation that uses the kernel."""
    count, masses = len(population.latents), population.masses

    def aggregate(step: Step, values: Values) -> Array:
        aggregation, (sent, *operands) = step.operation, (values[index] for index in step.inputs)
        everyone = Connectivity(model, aggregation).weights == "everyone"
        chosen = EveryoneEdges(1 if aggregation.is_pooling else count, masses) if everyone else edges(aggregation)
        with jax.default_matmul_precision("highest"):
            result = reduce_over(chosen, aggregation, with_rows(sent, count)[: len(masses)], operands)
        # The masses add up to 1, but a clamp or an added constant must meet a sum as large as it is in the limit.
        is_sum = aggregation.reduce == "sum"
        return result * number_of_terms(model, aggregation) if is_sum else result

    return with_rows(program.run(program.outputs[-1:], population.as_inputs(), aggregate)[0], count)


def solver_of(lim: Setup) -> ModelSolver:
    solver = lim.solver
    assert isinstance(solver, ModelSolver)
    return solver


def members_of(lim: Limit, rule: Rule | None) -> Points:
    """Return the members that `rule` gives, or by default those of a small rule that is accurate enough."""
    model = lim.traced_model
    rule = _sufficient_rule(lim) if rule is None else rule.fitted(model.kernel, model.distribution)
    members = _repeated_for_noise(model, rule.nodes(model.distribution))
    return members if model.edges is None else _resized(members)


def _sufficient_rule(lim: Limit) -> Rule:
    """The smallest rule that agrees with the limit's own on the variances of X and f(X), and resolves W."""
    model, distribution, finest = lim.traced_model, lim.traced_model.distribution, solver_of(lim).methods.mean.rule

    def variances(rule: Rule) -> Array:
        points, _, masses = rule.nodes(distribution)
        fixed = None if model.noise is None else jnp.repeat(model.noise.sample(jax.random.key(0), 1), len(points), 0)
        # The noise is held at one value, so that two rules differ only in their latent points.
        values = jnp.column_stack([points, signal_at(lim.signal, points, fixed)])
        return jnp.average((values - jnp.average(values, 0, masses)) ** 2, 0, masses)

    def resolves(rule: Rule) -> bool:
        # Where the rule's size alone does not settle it, the limit is diagnosed as if it used this rule.
        is_certain = not rule.fewest_points(model.kernel, distribution, softmax=False).any()
        return is_certain or not ModelSolver(solver_of(lim).program_for, model, rule, 0).notes

    rule = _small_rule(model)
    if not offers(distribution, Atomic) and _checks.is_concrete(distribution, model.noise, lim.signal, finest):
        with jax.core.eval_context():
            expected = variances(finest)
            while not (
                jnp.allclose(variances(rule), expected, rtol=0.04, atol=1e-6 * expected.max()) and resolves(rule)
            ):
                finer = rule.scaled(4, distribution)
                if not rule.count(distribution) < finer.count(distribution) < finest.count(distribution):
                    return finest
                rule = finer
    return rule


def _small_rule(model: RandomGraphModel) -> Rule:
    """The first rule to try: a few hundred points if the kernel allows it, and else a share of the default rule."""
    distribution, rule = model.distribution, default_rule(model.kernel, model.distribution, kinks=False)
    if not offers(distribution, Cube):
        return rule.scaled(1 / 16, distribution)
    dim, needed = distribution.cube_dim, needed_order(model.kernel, distribution)
    is_narrow = needed is not None and needed > 8  # Such a kernel gets a Gauss rule of up to 4096 points, not 1024.
    if needed is None or (is_narrow and needed**dim > 4096):
        share = min(1024 / rule.count(distribution), 1 / 16) if needed is None else 1 / 4
        return rule.scaled(share, distribution)
    order = max(needed, min(round(220 ** (1 / dim)), 64))  # About 220 points in all, unless the kernel needs more.
    return GaussLegendre(order) if order**dim <= 1024 or is_narrow else Sobol(512)


def _repeated_for_noise(model: RandomGraphModel, nodes: Points) -> Points:
    """One member for each node of the rule and each draw of the noise there."""
    wanted = max(_NOISE_DRAWS // len(nodes.latents), 2)
    copies = 2 ** (wanted.bit_length() - 1)  # This rounds down to a power of two.
    if offers(model.noise, Atomic) and len(model.noise.points) <= 16:  # So that no rare value is missed.
        copies = len(model.noise.points)
    members = with_noise(nodes, model.noise, copies, 0)
    return members._replace(latents=with_rows(members.latents, len(members.masses)))


def _resized(members: Points) -> Points:
    """The same measure on enough members for their edge noise to average out, and on few enough to join all pairs."""
    masses = members.masses
    if len(masses) > _MOST_MEMBERS:
        chosen = jax.random.choice(jax.random.key(0), len(masses), (_MOST_MEMBERS,), p=masses)
        return take(members, chosen)._replace(masses=jnp.full(_MOST_MEMBERS, 1 / _MOST_MEMBERS, masses.dtype))
    copies = max(_FEWEST_MEMBERS // len(masses), 1)
    return jax.tree.map(lambda rows: jnp.repeat(rows, copies, 0), members._replace(masses=masses / copies))


def draw_queries(model: RandomGraphModel, key: Array, n: int, *, kept: int, graphs: int) -> Points:
    """Draw the nodes of some graphs of size n, and keep at most `kept` of each as query points.

    Points are spread evenly over the support, and the node nearest to each is kept. The error is a smooth field, so its
    largest value over these nodes is close to that over all n. The arrays have a leading axis for the graphs.
    """
    dim = model.distribution.dim + (0 if model.noise is None else model.noise.dim)
    n = min(n, max(_MOST_COORDINATES // max(dim, 4), kept))
    return _draw_queries(model, jax.random.split(key, graphs), n, kept)


@functools.partial(jax.jit, static_argnames=("n", "kept"))
def _draw_queries(model: RandomGraphModel, keys: Array, n: int, kept: int) -> Points:
    def coordinates(points: Points) -> Array:
        return jnp.concatenate(jax.tree.leaves((points.latents, points.noise)), 1)

    def covering_nodes(key: Array) -> Points:
        nodes = Points(*model.draw_nodes(key, n))
        if n <= kept:
            return nodes
        centre, dim = coordinates(nodes).mean(0), search_dim(model)
        points = coordinates(nodes) - centre
        if model.noise is None and offers(model.distribution, Atomic) and len(model.distribution.points) <= kept:
            spread_points = model.distribution.points - centre
        elif dim is None or dim > 16:
            # With no even cover at hand, half are random nodes, and half are pushed outwards to find the outliers.
            spread_points = jnp.concatenate([points[: kept // 2], 2 * points[kept // 2 : kept]])
        else:
            spread_points = coordinates(place(model, cover(dim, kept))) - centre

        def nearest(targets: Array) -> Array:  # |point - target|² lacks |target|² here, which changes no argmin.
            return jnp.argmin((points**2).sum(1) - 2 * jnp.matmul(targets, points.T, precision="highest"), 1)

        return take(nodes, map_tiles(nearest, spread_points.astype(points.dtype), 8))

    return jax.lax.stop_gradient(jax.lax.map(covering_nodes, keys))
