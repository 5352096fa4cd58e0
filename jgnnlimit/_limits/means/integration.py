"""Means in the limit: integrals over the nodes of a rule, and over draws of the noise at each node."""

from typing import Any, Self

import jax
import numpy as np
from jax import Array

from jgnnlimit._core.program import Program, Step
from jgnnlimit._core.traced import is_analytic, may_jump, stays_bounded
from jgnnlimit._distributions.base import Atomic, Cube
from jgnnlimit._graphs.kernels import kernel_code
from jgnnlimit._limits.means.eigenfunctions import Eigenfunctions
from jgnnlimit._limits.means.integral import Integral, with_fluctuation
from jgnnlimit._limits.means.noise import with_noise
from jgnnlimit._limits.means.reach import needed_order
from jgnnlimit._limits.means.rules import (
    FEWEST_UNDER_SOFTMAX,
    MOST_NODES,
    AllAtoms,
    GaussLegendre,
    Quadrature,
    Replicate,
    Rule,
    default_rule,
)
from jgnnlimit._limits.points import Connectivity, Points, nearby_together, visits_only_reach
from jgnnlimit._limits.solution import Method, Nodes, Solution, Table
from jgnnlimit._limits.status.marks import Marks, Rings, marked
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._numerics import constant, namespace
from jgnnlimit._reductions.offers import is_ball, offers

_NOISE_REPLICATES = _TRIMMED_SEED = 3  # With noise or sums there are at least three replicates, seeded from 1.
_NODES_UNDER_NOISE = 256  # The noise then sets the error, and is best balanced with many draws at each of few nodes.
_PAIRS_PER_MESSAGE = 100  # One channel of a message costs about as much as this many pairs.


class Integration(Method):
    """The method for means: a quadrature rule for P, and `draws` draws of the noise over all its nodes.

    `seed` seeds the noise, and `sum_seed` the fluctuations of sums; the limit itself takes 0 for both. A replicate is
    padded to the shapes of the rule that it is `like`, the limit's own, so that the two share their compiled code.
    """

    def __init__(self, rule: Rule, draws: int, *, seed: int = 0, sum_seed: int = 0, like: Rule | None = None) -> None:
        self.rule, self.draws, self.seed, self.sum_seed, self.like = rule, draws, seed, sum_seed, like

    @classmethod
    def fitting(cls, model: RandomGraphModel, program: Program, rule: Rule | None, factor: float) -> Self:
        """The method with the user's rule or the default one, and `factor` times its number of points."""
        rule = _default_rule(model, program) if rule is None else rule.fitted(model.kernel, model.distribution)
        draws = int(_draws(model, program) * factor)
        return cls(rule if factor == 1 else rule.scaled(factor, model.distribution), draws)

    def refined(self, model: RandomGraphModel, program: Program, *, keep_kind: bool, rough: bool) -> Self:
        """With about four times the points. Unless `keep_kind`, a better suited kind of rule may take over."""
        rough = rough or may_jump([*program.codes, kernel_code(model.kernel, model.distribution.dim)])
        rule = self.rule.scaled(4, model.distribution) if keep_kind else self.rule.refined(model.distribution, rough)
        return self.replace(rule=rule, draws=4 * self.draws)

    def nodes(self, model: RandomGraphModel) -> Points:
        """The rule's nodes, without noise."""
        nodes = self.rule.nodes(model.distribution, self.like.count(model.distribution) if self.like else 0)
        return nearby_together(nodes) if visits_only_reach(model.kernel, len(nodes.masses)) else nodes

    def points(self, model: RandomGraphModel) -> Points:
        nodes = self.nodes(model)
        per_node = max(self.draws // len(nodes.latents), 2)
        copies = 1 << (per_node.bit_length() - 1)  # It is rounded down to a power of two, which Sobol points need.
        points = with_noise(nodes, model.noise, copies, self.seed)
        # All draws of random points end at about the same place in a tail. One replicate ends sooner, to show the cost.
        rings = Rings(not (self.rule.on_grid or model.distribution.is_bounded()), _has_tails(model))
        return _without(points, rings.members(points)[0]) if self.seed == _TRIMMED_SEED and any(rings) else points

    def tabulate(self, solution: Solution, step: Step, sources: Nodes) -> Table:
        (sent,), points, count = solution.run(sources, step.inputs[:1]), sources.points, None
        marks = self._marks(solution, step, sources, sent)
        if step.operation.reduce == "eigenvectors":
            table = Eigenfunctions(step.operation, points, sent, marks, None)
            return table.solved(solution.model, step.operation, points.masses, sent)
        if step.operation.reduce == "sum":
            points, count = with_fluctuation(points, solution.model, step.operation, self.sum_seed)
        return Integral(step.operation, points, sent, marks, count)

    def _marks(self, solution: Solution, step: Step, sources: Nodes, sent: Array) -> Marks | None:
        """The marks for one aggregation, unless static facts make them needless."""
        model, aggregation, is_softmax = solution.model, step.operation, step.operation.reduce == "softmax"
        points, inherited = sources.points, solution.status(sources, step.inputs[0])
        kernel = None if Connectivity(model, aggregation).weights == "everyone" else model.kernel
        rule = self.like or self.rule
        fewest = rule.fewest_points(kernel, model.distribution, is_softmax)
        if len(fewest) != len(points.latents) or visits_only_reach(model.kernel, len(fewest)):
            fewest = np.full(len(points.latents), fewest.max())
        if aggregation.message is not None and len(sent) > len(fewest):  # Each draw of the noise is a source.
            copies = len(sent) // len(fewest)
            are_random = is_softmax and not offers(model.noise, Atomic)
            fewest = np.maximum(fewest * copies, FEWEST_UNDER_SOFTMAX * are_random).repeat(copies)
        # On a bounded support, only a grid has nodes close enough to the edge to show that a message blows up there.
        blows_up = rule.on_grid and not stays_bounded(solution.program.codes)
        far_out = (blows_up or not model.distribution.is_bounded()) and not is_ball(kernel)
        rings = Rings(far_out, _has_tails(model), self.rule.on_grid)
        if aggregation.reduce == "largest" or not (fewest.any() or far_out or rings.noise or inherited is not None):
            return None
        if not sources.with_status and self.draws and _joins_draws(solution.program):
            return None
        if not sources.with_status:  # Blank marks of the same shape let a replicate share the limit's compiled code.
            blank = marked(Points(points.latents, None, np.ones(len(fewest))), 0 * fewest, None)  # type: ignore[arg-type]
            return blank.replace(has_rings=far_out or rings.noise)
        if not (far_out or rings.noise):
            return marked(points, fewest, inherited)
        is_sent = (aggregation.message is None or is_softmax) and aggregation.reduce != "eigenvectors"
        messages = constant(sent)[:, -aggregation.width :] if is_sent else None
        return marked(points, fewest, inherited, sources.ring_members(rings), messages)

    def replicates(self, model: RandomGraphModel, program: Program) -> list[Self]:
        rules, draws = self._other_rules(model, program), self.draws // (1 + _joins_draws(program))
        return [
            self.replace(rule=rule, draws=draws, seed=k + 1, sum_seed=k + 1, like=self.rule)
            for k, (rule, _) in enumerate(rules)
        ]

    def error(self, distances: Array, rounding: Array, model: RandomGraphModel, program: Program) -> Array:
        factors = [factor for _, factor in self._other_rules(model, program)]
        largest = (distances * np.resize(factors, len(distances))).max()  # They cycle, as in `Methods.replicates`.
        has_lower_orders = isinstance(self.rule, GaussLegendre) and self.rule.order > 3
        if has_lower_orders and not (self.draws or program.has_sums) and _is_smooth(model, program):
            return _extrapolated(distances, rounding, otherwise=largest) + rounding
        return largest + rounding

    def size(self, model: RandomGraphModel) -> float:
        return self.rule.count(model.distribution)

    def point_mass(self, model: RandomGraphModel) -> Any:
        """What one miscounted point adds to the probability of an event. Atoms are exact, but not their noise."""
        if not isinstance(self.rule, AllAtoms):
            return 1 / self.size(model)
        draws_at_an_atom = max(self.draws / self.size(model), 2)
        return constant(self.nodes(model).masses).max() / draws_at_an_atom if self.draws else 0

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
        if not (self.draws or program.has_sums):
            return rules
        rules = rules or [(self.rule, 1.0)]
        if smooth and self.rule.on_grid:  # The next lower order shows the rule's error, and the rest err far more.
            rules = [rules[0], (self.rule, 1.0), (self.rule, 1.0)]
        factor = (2 / 3) ** 0.5 if self.draws and _joins_draws(program) else 1.0  # Half the draws double a variance.
        return [(rules[k % len(rules)][0], factor) for k in range(max(len(rules), _NOISE_REPLICATES))]


def _extrapolated(distances: Array, rounding: Array, *, otherwise: Array) -> Array:
    """The error of a Gauss rule on a smooth integrand, from its distances to rules of falling order.

    Such errors fall geometrically with the order. So if each distance is at most r times the next, the rule's own error
    is about r times the first. This is trusted only for r < 1/4, with a safety factor of 4, and up to a gain of 50.
    """
    xp = namespace(distances, rounding)
    floor = rounding + xp.finfo(distances.dtype).tiny
    finer, coarser = distances[:-1], distances[1:]
    ratio = xp.max((finer + floor) / (coarser + floor), where=finer > floor, initial=0)
    converged = ratio == 0  # The distances are only rounding.
    return xp.where(ratio < 1 / 4, distances[0] * xp.clip(4 * ratio, 1 / 50, 1) + floor * converged, otherwise)


def _is_smooth(model: RandomGraphModel, program: Program) -> bool:
    distribution = model.distribution
    smooth_layers = is_analytic([*program.codes, kernel_code(model.kernel, distribution.dim)])
    return smooth_layers and all(offers(piece, Cube) and piece.analytic() for piece in distribution.pieces)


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
    only_pools = all(step.operation.is_pooling for step in program.aggregations if step.operation.kind == "mean")
    if only_pools and program.uses("max", on_pairs=True):  # Each draw is then a target of the searches.
        return 1 << 13
    most = 1 << 14 if _joins_draws(program) else 1 << 18 if program.uses("mean", on_pairs=True) else 1 << 19
    fit_in_memory = (1 << 26) // max(*program.widths, model.noise.dim)
    return min(most, fit_in_memory, (1 << 16) * model.noise.dim)


def _joins_draws(program: Program) -> bool:
    """Whether the work is the draws squared: a message reads the receiving node, and a later mean needs each draw."""
    on_pairs = [s for s in program.aggregations if s.operation.kind == "mean" and s.operation.message is not None]
    return any(any(step.operation.own) and program.uses("mean", slice(step.layer + 1, None)) for step in on_pairs)


def _has_tails(model: RandomGraphModel) -> bool:
    return model.noise is not None and not model.noise.is_bounded()


@jax.jit
def _without(points: Points, dropped: Array) -> Points:
    masses = points.masses * ~dropped
    return points._replace(masses=masses / masses.sum())
