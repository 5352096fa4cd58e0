"""Means in the limit: integrals over the nodes of a rule, and over draws of the noise at each node."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jgnnlimit._core.aggregation import AggregationOp, over_own_loop, reduce_over
from jgnnlimit._core.program import Program, Step, with_rows
from jgnnlimit._core.traced import is_analytic, may_jump
from jgnnlimit._graphs.kernels import kernel_code
from jgnnlimit._limits import effective_points, sums
from jgnnlimit._limits.method import Below, Method, Query, Senders, Table
from jgnnlimit._limits.noise import with_noise
from jgnnlimit._limits.points import Points
from jgnnlimit._limits.reach import needed_order
from jgnnlimit._limits.rules import MOST_NODES, GaussLegendre, MonteCarlo, Quadrature, Replicate, Rule, default_rule
from jgnnlimit._models.distribution_base import Cube
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._reductions.offers import offers
from jgnnlimit._reductions.tiles import divide

_NOISE_REPLICATES = _TRIMMED_SEED = 3  # With noise or sums there are at least three replicates, seeded from 1.
_NODES_UNDER_NOISE = 256  # The noise then sets the error, and is best balanced with many draws at each of few nodes.
_PAIRS_PER_MESSAGE = 100  # One channel of a message costs about as much as this many pairs.


class Integration(Method):
    """The method for means: a quadrature rule for P, and `draws` draws of the noise over all its nodes.

    `misses_part` says that the check sample has found a part of P that the rule misses. `pad_to` gives a replicate the
    limit's number of nodes, so that the two share their compiled code.
    """

    sum_scale = 1.0  # Multiplies the number of terms that a sum is taken to have.

    def __init__(
        self,
        rule: Rule,
        draws: int,
        *,
        misses_part: bool = False,
        seed: int = 0,
        sum_seed: int = 0,
        pad_to: int = 0,
    ) -> None:
        self.rule, self.draws, self.misses_part, self.pad_to = rule, draws, misses_part, pad_to
        # These seed the noise, and the fluctuations of sums. The limit itself takes 0 for both.
        self.seed, self.sum_seed = seed, sum_seed

    @classmethod
    def fitting(cls, model: RandomGraphModel, program: Program, rule: Rule | None, factor: float) -> Self:
        """The method with the user's rule or the default one, and `factor` times its number of points."""
        rule = _default_rule(model, program) if rule is None else rule.fitted(model.kernel, model.distribution)
        draws = int(_draws(model, program) * factor)
        return cls(rule if factor == 1 else rule.scaled(factor, model.distribution), draws)

    def refined(self, model: RandomGraphModel, program: Program, *, keep_kind: bool) -> Self:
        """With about four times the points. Unless `keep_kind`, a better suited kind of rule may take over."""
        rough = self.misses_part or may_jump([*program.codes, kernel_code(model.kernel, model.distribution.dim)])
        rule = self.rule.scaled(4, model.distribution) if keep_kind else self.rule.refined(model.distribution, rough)
        return self.replace(rule=rule, draws=4 * self.draws)

    def points(self, model: RandomGraphModel) -> Points:
        nodes = self.rule.nodes(model.distribution, self.pad_to)
        per_node = max(self.draws // len(nodes.latents), 2)
        copies = 1 << (per_node.bit_length() - 1)  # It is rounded down to a power of two, which Sobol points need.
        points = with_noise(nodes, model.noise, copies, self.seed)
        # All draws of random points end at about the same place in a tail. One replicate ends sooner, to show the cost.
        return effective_points.trimmed(model, points, self.rule.on_grid) if self.seed == _TRIMMED_SEED else points

    def checks(
        self, model: RandomGraphModel, program: Program, step: Step, senders: Senders, inherited: Any
    ) -> list[Table]:
        return [*effective_points.for_means(model, program, step.operation, self.rule, senders, inherited)]

    def tabulate(self, points: Points, sent: Array, query: Query, below: Below) -> tuple[Table, None]:
        sent = with_rows(sent, max(len(sent), len(points.latents)))
        is_sum = query.aggregation.reduce == "sum"
        if is_sum:
            masses = points.masses if len(sent) == len(points.masses) else points.latent_masses()
            sent = sums.with_fluctuation(sent, masses, query.aggregation, self.sum_seed)
        if points.noise is not None:
            points, sent = _merge_draws(query.aggregation, points, sent)
        if is_sum:
            return sums.tabulate(points, sent, query, below.model, self.sum_seed, self.sum_scale), None
        return _Integral(points, sent), None

    def replicates(self, model: RandomGraphModel, program: Program) -> list[Self]:
        size = self.rule.count(model.distribution)
        rules = self._other_rules(model, program)
        return [self.replace(rule=rule, seed=k + 1, sum_seed=k + 1, pad_to=size) for k, (rule, _) in enumerate(rules)]

    def error(self, distances: Array, rounding: Array, model: RandomGraphModel, program: Program) -> Array:
        factors = [factor for _, factor in self._other_rules(model, program)]
        largest = (distances * np.resize(factors, len(distances))).max()  # They cycle, as in `driver.replicates`.
        has_lower_orders = isinstance(self.rule, GaussLegendre) and self.rule.order > 3
        if has_lower_orders and not (self.draws or self.misses_part or program.has_sums) and _is_smooth(model, program):
            return _extrapolated(distances, rounding, otherwise=largest) + rounding
        return largest + rounding

    def size(self, model: RandomGraphModel) -> float:
        return self.rule.count(model.distribution)

    def cost(self, model: RandomGraphModel, program: Program, targets: float) -> float:
        if self.size(model) > MOST_NODES:
            return float("inf")
        sources = max(self.size(model), self.draws * program.uses("mean", on_pairs=True))
        return sources * targets + _PAIRS_PER_MESSAGE * self.draws * max(program.widths)

    def _other_rules(self, model: RandomGraphModel, program: Program) -> list[Replicate]:
        """The replicates' rules, each with the factor that turns its distance into an error."""
        distribution, smooth, default = model.distribution, _is_smooth(model, program), _default_rule(model, program)
        # On a smooth integrand a Gauss rule shows another rule's error, where a second draw shows only its spread.
        gauss_is_better = smooth and default.is_gauss and not self.rule.is_gauss and model.noise is None
        if gauss_is_better or isinstance(self.rule, Quadrature):
            rules = [(default, 1.0), *default.replicates(distribution, smooth)]
        else:
            rules = self.rule.replicates(distribution, smooth)
        if self.misses_part:
            rules.append((MonteCarlo(4096), 1.0))
        if not (self.draws or program.has_sums):
            return rules
        rules = rules or [(self.rule, 1.0)]
        return [(rules[k % len(rules)][0], 1.0) for k in range(max(len(rules), _NOISE_REPLICATES))]


def _extrapolated(distances: Array, rounding: Array, *, otherwise: Array) -> Array:
    """The error of a Gauss rule on a smooth integrand, from its distances to rules of falling order.

    Such errors fall geometrically with the order. So if each distance is at most r times the next, the rule's own error
    is about r times the first. This is trusted only for r < 1/4, with a safety factor of 4, and up to a gain of 50.
    """
    xp: Any = distances.__array_namespace__()
    floor = rounding + xp.finfo(distances.dtype).tiny
    finer, coarser = distances[:-1], distances[1:]
    ratio = xp.max((finer + floor) / (coarser + floor), where=finer > floor, initial=0)
    converged = ratio == 0  # The distances are only rounding.
    return xp.where(ratio < 1 / 4, distances[0] * xp.clip(4 * ratio, 1 / 50, 1) + floor * converged, otherwise)


def _is_smooth(model: RandomGraphModel, program: Program) -> bool:
    distribution = model.distribution
    smooth_layers = is_analytic([*program.codes, kernel_code(model.kernel, distribution.dim)])
    return smooth_layers and offers(distribution, Cube) and distribution.analytic()


def _default_rule(model: RandomGraphModel, program: Program) -> Rule:
    distribution = model.distribution
    if model.noise is not None and offers(distribution, Cube) and needed_order(model.kernel, distribution):
        return default_rule(model.kernel, distribution, kinks=False, budget=_NODES_UNDER_NOISE)
    max_before_last_layer = program.uses("max", slice(None, -1))
    return default_rule(model.kernel, distribution, kinks=max_before_last_layer)


def _draws(model: RandomGraphModel, program: Program) -> int:
    """The number of draws of the noise over all nodes.

    Plain messages are averaged over the noise at each node. A function of pairs meets every draw, so it gets fewer.
    """
    if model.noise is None:
        return 0
    if not program.uses("mean"):  # They serve only a mean readout, and each passes through all layers.
        return 1 << 13
    on_pairs = [s for s in program.aggregations if s.operation.kind == "mean" and s.operation.message is not None]
    # If a message reads the receiving node and a later mean needs it at every draw, the work is the draws squared.
    squared = any(any(step.operation.own) and program.uses("mean", slice(step.layer + 1, None)) for step in on_pairs)
    most = 1 << 14 if squared else 1 << 18 if on_pairs else 1 << 19
    fit_in_memory = (1 << 26) // max(*program.widths, model.noise.dim)
    return min(most, fit_in_memory, (1 << 16) * model.noise.dim)


@jax.jit
def _merge_draws(aggregation: AggregationOp, points: Points, sent: Array) -> tuple[Points, Array]:
    """The sources, with one row each. The draws at a node merge into one wherever the aggregation is linear."""
    nodes = Points(points.latents, None, points.latent_masses())
    if len(sent) == len(nodes.latents):
        return nodes, sent
    if aggregation.message is not None or aggregation.reduce == "largest":
        return points._replace(latents=with_rows(points.latents, len(sent))), sent
    totals = (points.masses[:, None] * sent).reshape(len(nodes.latents), -1, sent.shape[1]).sum(1)
    return nodes, divide(totals, nodes.masses[:, None])


class _Integral(Table):
    def __init__(self, sources: Points, sent: Array) -> None:
        self.sources, self.sent = sources, sent

    def reduce(self, query: Query, below: Below) -> Array:
        return _integrate(self.sources, self.sent, query)


@jax.jit
def _integrate(sources: Points, sent: Array, query: Query) -> Array:
    aggregation, connectivity, targets, operands, _ = query._replace(own_sent=None).with_equal_rows()
    edges = connectivity.to_measure(targets, sources.latents, sources.masses)
    with jax.default_matmul_precision("highest"):
        result = reduce_over(edges, aggregation, sent, operands, connectivity.has_tails)
        if not connectivity.has_loop:
            return result
        # A loop vanishes from a mean, except at a point that the kernel joins to nothing.
        isolated = edges.sums(jnp.ones_like(sources.masses[:, None])) == 0
    if query.own_sent is None:
        return jnp.where(isolated, jnp.nan, result)
    *_, operands, own_sent = query.with_equal_rows()
    assert own_sent is not None
    isolated, result = with_rows(isolated, len(own_sent)), with_rows(result, len(own_sent))
    # Rows that are not isolated pass a value that is in use anyway, so the discarded branch has finite gradients.
    own_sent, weights = jnp.where(isolated, own_sent, sent[:1]), jnp.ones(len(own_sent), result.dtype)
    return jnp.where(isolated, over_own_loop(aggregation, own_sent, operands, weights), result)
