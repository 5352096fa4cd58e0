"""How finely a limit is computed."""

import dataclasses
import math
from typing import Any

import jax

from jgnnlimit._continuum.needs import MAXIMA, MEANS, Needs, uses
from jgnnlimit._continuum.rules import Quadrature, Rule, default_rule
from jgnnlimit._graphs.distributions import Box, Continuous, Discrete
from jgnnlimit._graphs.kernels import GaussianKernel, RadiusKernel
from jgnnlimit._graphs.models import RandomGraphModel


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Plan:
    """Sizes for everything but the integrals. A size of 0 means that the method is not used."""

    grid: int = 0  # Points on each axis of the grid for maxima.
    candidates: int = 0  # Points that a search for maxima starts from.
    polish: int = 0  # How many nested evaluations one point may spend on improving its maximisers.
    multiset: int = 0  # Neighbours handed to an Aggregation.
    seed: int = 0

    def replace(self, **changes: int) -> "Plan":
        return dataclasses.replace(self, **changes)

    def coarser(self, seed: int) -> "Plan":
        # The two grids share only the corners and the centre, so their errors do not cancel.
        grid = self.grid and max(int(0.7 * self.grid) | 1, 3) - 2 * (self.grid == 5)
        while grid > 5 and math.gcd(self.grid - 1, grid - 1) > 2:
            grid -= 2
        return self.replace(
            grid=grid and max(grid, 3), candidates=self.candidates // 4, multiset=self.multiset // 4, seed=seed
        )


def choose(model: RandomGraphModel, needs: tuple[Needs, ...], rule: Rule | None, resolution: int) -> tuple[Rule, Plan]:
    distribution, factor = model.distribution, 4.0**resolution
    rule = default_rule(model.kernel, distribution, kinks=uses(needs[:-1], MAXIMA)) if rule is None else rule
    rule, plan = rule.scaled(factor, distribution) if resolution else rule, Plan()
    if uses(needs, {"apply"}):
        plan = plan.replace(multiset=max(int(2048 * factor), 64))
    if not uses(needs, MAXIMA) or isinstance(distribution, Discrete):
        return rule, plan
    if not isinstance(distribution, Continuous):
        return rule, plan.replace(candidates=max(int(16384 * factor), 64))
    dim = distribution.cube_dim
    separable = isinstance(model.kernel, GaussianKernel) and isinstance(distribution, Box) and model.edges is None
    if separable and dim <= 5 and not uses(needs, {"pair_max", "apply"}):
        # A layer that visits pairs has to be evaluated at every grid point.
        factor /= 4 if uses(needs[:-1], {"pair_mean"}) else 1
        size = min((8e5 * factor) ** (1 / dim), (1.5e8 * factor / dim) ** (1 / (dim + 1)), 4096 * factor**0.5)
        return rule, plan.replace(grid=max((int(size) - 1) | 1, 5))
    if dim <= 2 or (dim == 3 and isinstance(model.kernel, RadiusKernel)):
        return rule, plan.replace(candidates=max(int(16384 * factor), 64))
    return rule, plan.replace(candidates=max(int(2048 * factor), 64), polish=256)


def companions(model: RandomGraphModel, needs: tuple[Needs, ...], rule: Rule, plan: Plan) -> list[tuple[Rule, Plan]]:
    """Independent and no finer set-ups, whose distance from this one estimates its error."""
    rules = rule.companions(model.distribution) if uses(needs, MEANS) else (rule,)
    if isinstance(rule, Quadrature):
        reference = default_rule(model.kernel, model.distribution, kinks=uses(needs[:-1], MAXIMA))
        rules = (reference, *reference.companions(model.distribution)[:1])
    # A plan is static, so a new seed can cost a compilation: only plans with random points get one.
    plans = [plan.coarser(seed) for seed in ((1, 2) if plan.multiset or plan.candidates else (plan.seed,))]
    return [(rules[k % len(rules)], plans[k % len(plans)]) for k in range(max(len(rules), len(plans)))]


def work(model: Any, needs: tuple[Needs, ...], rule: Rule, plan: Plan) -> float:
    """Roughly how many pairs one layer visits while the limit is built."""
    dim, nodes = model.distribution.dim, rule.count(model.distribution) * uses(needs, MEANS)
    sources = nodes + plan.candidates + 20 * plan.multiset
    targets = nodes + plan.candidates * (8 * dim if plan.polish else 1) + plan.multiset + plan.grid**dim / 10
    return sources * targets + 10.0 * dim * plan.grid ** (dim + 1)
