"""Rules that integrate against P, and the choice of a default one.

A built-in continuous distribution is the image of a density on the unit cube, so a rule puts its nodes on that cube. In
few dimensions a tensor Gauss rule converges geometrically on a smooth integrand. Scrambled Sobol points serve in more
dimensions, and at jumps. Atoms are summed exactly, and a user's sampler leaves only Monte Carlo.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float
from scipy.special import roots_legendre

from jgnnlimit import _checks
from jgnnlimit._distributions.base import Atomic, Cube, Distribution
from jgnnlimit._distributions.mixtures import Mixture
from jgnnlimit._limits.means.reach import least_share, needed_order, share_in_reach
from jgnnlimit._limits.points import Points
from jgnnlimit._pytree import PyTreeObject
from jgnnlimit._reductions.offers import Kernel, is_ball, offers

MOST_NODES = 1 << 20
_HIGHEST_ORDER = 1 << 14
# Equal weights, as in a ball, need far fewer random points than the heavy-tailed ones of a softmax.
FEWEST_POINTS, FEWEST_UNDER_SOFTMAX = 8.0, 64.0
# By default a layer visits at most so many pairs, which takes a few seconds.
_MOST_PAIRS = 4e9
# A default Gauss rule has about so many nodes, unless the kernel needs more.
_BUDGET = 3200


# A rule that errs independently of another, and the factor that turns its distance from that one into an error.
Replicate = tuple["Rule", float]


class Rule(PyTreeObject):
    """Nodes with masses that stand for P in an integral."""

    is_gauss = False

    @property
    def on_grid(self) -> bool:
        """Whether some of the nodes form a grid."""
        return self.is_gauss

    def nodes(self, distribution: Distribution, pad_to: int = 0) -> Points:
        """The nodes and their masses. Padding with massless ones lets a coarser rule reuse compiled code."""
        raise NotImplementedError

    def count(self, distribution: Distribution) -> int:
        raise NotImplementedError

    def check(self, distribution: Distribution) -> None:
        """Refuse a distribution that this rule does not serve, or too many nodes."""

    def fitted(self, kernel: Kernel, distribution: Distribution) -> "Rule":
        """The rule that a user means by this one."""
        return self

    def scaled(self, factor: float, distribution: Distribution) -> "Rule":
        """The same kind of rule with about `factor` times the nodes."""
        return self

    def refined(self, distribution: Distribution, rough: bool) -> "Rule":
        """The best rule with about four times the nodes. `rough` says that the integrand may jump."""
        return self.scaled(4, distribution)

    def replicates(self, distribution: Distribution, analytic: bool) -> list[Replicate]:
        """Rules that err independently of this one, and no less. `analytic` says that the integrand is smooth."""
        return []

    def fewest_points(self, kernel: Kernel | None, distribution: Distribution, softmax: bool) -> np.ndarray:
        """For each node, over how many such nodes a target's weights must spread for the replicates to show the error.

        It is 0 where that is certain. Without a `kernel`, all pairs are joined alike.
        """
        return np.zeros(self.count(distribution))


class _CubeRule(Rule):
    def fitted(self, kernel: Kernel, distribution: Distribution) -> Rule:
        if not offers(distribution, Mixture):
            return self
        parts = distribution.parts
        return PerPart([self if offers(p, Cube) else default_rule(kernel, p, kinks=False) for p in parts])


def _cube(distribution: Distribution, rule: str) -> Cube:
    if not offers(distribution, Cube):
        raise ValueError(f"{rule} needs a built-in continuous distribution; leave rule out, or use MonteCarlo")
    return distribution


def placed(distribution: Cube, units: np.ndarray, masses: np.ndarray, pad_to: int = 0) -> Points:
    """The nodes at points of the distribution's cube."""
    extra = (0, max(pad_to - len(units), 0))
    return _placed(distribution, np.pad(units, (extra, (0, 0)), mode="edge"), np.pad(masses, extra))


@jax.jit
def _placed(distribution: Cube, units: Array, masses: Array) -> Points:
    masses = masses * distribution.density(units)
    return Points(distribution.place(units), None, masses / masses.sum())


class GaussLegendre(_CubeRule):
    """The tensor Gauss–Legendre rule with `order` nodes on each axis, for up to 2²⁰ nodes in all."""

    is_gauss = True

    def __init__(self, order: int) -> None:
        self.order = _checks.integer(order, "order", minimum=1)

    def count(self, distribution: Distribution) -> int:
        return self.order ** _cube(distribution, "GaussLegendre").cube_dim

    def check(self, distribution: Distribution) -> None:
        cube = _cube(distribution, "GaussLegendre")
        if self.count(distribution) > MOST_NODES or self.order > _HIGHEST_ORDER:
            raise ValueError(
                f"GaussLegendre({self.order}) has {self.order}^{cube.cube_dim} nodes, past the limit of 2^20 "
                f"in all and {_HIGHEST_ORDER} on an axis; lower resolution, or use Sobol"
            )

    def nodes(self, distribution: Distribution, pad_to: int = 0) -> Points:
        self.check(distribution)
        cube, (points, weights) = _cube(distribution, "GaussLegendre"), _legendre(self.order)
        index = np.indices((self.order,) * cube.cube_dim).reshape(cube.cube_dim, -1).T
        return placed(cube, (points[index] + 1) / 2, weights[index].prod(1), pad_to)

    def scaled(self, factor: float, distribution: Distribution) -> Rule:
        order = self.order * factor ** (1 / _cube(distribution, "GaussLegendre").cube_dim)
        return GaussLegendre(
            min(math.ceil(order), _HIGHEST_ORDER) if factor > 1 else max(round(order), min(self.order, 2))
        )

    def refined(self, distribution: Distribution, rough: bool) -> Rule:
        # A tensor rule resolves a jump only as finely as one of its axes. Sobol points all differ on every axis.
        too_high = 4 * self.order > _HIGHEST_ORDER
        if too_high or (rough and _cube(distribution, "GaussLegendre").cube_dim > 1):
            return Sobol(max(1 << self.count(distribution).bit_length(), 1 << 14))
        return self.scaled(4, distribution)

    def fewest_points(self, kernel: Kernel | None, distribution: Distribution, softmax: bool) -> np.ndarray:
        # A Gauss rule resolves a bump that spans a few nodes on each axis. Under a softmax that spans fewer, other
        # orders pick other nodes, and so they show the error.
        cube = _cube(distribution, "GaussLegendre")
        is_resolved = kernel is None or (cube.is_bounded() and (needed_order(kernel, cube) or math.inf) <= self.order)
        return np.full(self.count(distribution), 0 if is_resolved else min(2.5**cube.cube_dim, FEWEST_POINTS))

    def replicates(self, distribution: Distribution, analytic: bool) -> list[Replicate]:
        # Any two orders often err alike at a jump or a kink, and four rarely do.
        step = max(round(0.13 * self.order), 1)
        uneven = int(step > 2)  # Where there is room, this keeps the orders from being equally spaced.
        orders = [self.order - step, self.order - 2 * step + uneven, self.order - 3 * step]
        if step == 2 and self.order % 2 == 0:  # Even orders all agree on a jump near the centre.
            orders[2] = max(orders[2] - 1, 7)
        if self.order < 4:  # Lower orders say little here, and higher ones are cheap in few dimensions.
            higher = [GaussLegendre(self.order + k) for k in (1, 2, 3)]
            fallback = self.order - 1 if self.order > 1 else 2
            orders = [rule.order for rule in higher if rule.count(distribution) <= 1 << 15] or [fallback]
        # A very low order errs far more than this one even on a smooth integrand, so its distance is discounted.
        return [(GaussLegendre(q), min((q + 1) / self.order, 1) ** 8 if q < 6 else 1) for q in orders]


_legendre = functools.cache(roots_legendre)


class _RandomRule(Rule):
    def __init__(self, size: int, *, seed: int = 0) -> None:
        self.size, self.seed = _checks.integer(size, "size", minimum=2), _checks.integer(seed, "seed", minimum=0)

    def count(self, distribution: Distribution) -> int:
        return self.size

    def scaled(self, factor: float, distribution: Distribution) -> Rule:
        return self.replace(size=max(int(self.size * factor), min(self.size, 64)))

    def fewest_points(self, kernel: Kernel | None, distribution: Distribution, softmax: bool) -> np.ndarray:
        is_wide = kernel is None or self.size * least_share(kernel, distribution) > 8 * FEWEST_POINTS
        return np.full(self.size, FEWEST_UNDER_SOFTMAX if softmax else 0 if is_wide else FEWEST_POINTS)

    def replicates(self, distribution: Distribution, analytic: bool) -> list[Replicate]:
        return [(self.replace(seed=self.seed + offset), 1.25) for offset in _OTHER_SEEDS]

    def check(self, distribution: Distribution) -> None:
        if self.size > MOST_NODES:
            raise ValueError(
                f"a rule has at most 2^20 nodes, as each layer joins every pair of them; got {self.size}. Lower "
                "resolution, or the rule's size"
            )

    def _masses(self, distribution: Distribution) -> np.ndarray:
        self.check(distribution)
        return np.ones(self.size)


# These are added to a rule's seed for its replicates. They are far from the seeds that a user would try next.
_OTHER_SEEDS = 7919, 104729, 1299709


class Sobol(_RandomRule, _CubeRule):
    """`size` scrambled Sobol points. `size` is a power of two: other counts lose the points' balance."""

    def __init__(self, size: int, *, seed: int = 0) -> None:
        super().__init__(size, seed=seed)
        if size & (size - 1):
            raise ValueError(f"size must be a power of two, such as {1 << self.size.bit_length()}, got {size}")

    def nodes(self, distribution: Distribution, pad_to: int = 0) -> Points:
        masses, cube = self._masses(distribution), _cube(distribution, "Sobol")
        return placed(cube, sobol(cube.cube_dim, self.size, self.seed), masses, pad_to)

    def replicates(self, distribution: Distribution, analytic: bool) -> list[Replicate]:
        scrambles = super().replicates(distribution, analytic)
        # At a jump along an axis every scramble counts one of the same two numbers of points, so all may err alike.
        return scrambles if analytic else [*scrambles[:2], (_ShortSobol(self.size, seed=self.seed + 1), 0.7)]


class _ShortSobol(Sobol):
    """Sobol points whose last three have no mass, so that the share on each side of a jump differs from the rule's."""

    def _masses(self, distribution: Distribution) -> np.ndarray:
        return super()._masses(distribution) * (np.arange(self.size) < max(self.size - 3, 1))


@functools.lru_cache(16)
def sobol(dim: int, size: int, seed: int) -> np.ndarray:
    from scipy.stats import qmc  # Importing scipy.stats takes half a second.

    return qmc.Sobol(dim, rng=seed).random_base2(size.bit_length() - 1)


class MonteCarlo(_RandomRule):
    """`size` independent samples of P. It serves any distribution, and is the least accurate rule."""

    def nodes(self, distribution: Distribution, pad_to: int = 0) -> Points:
        masses = self._masses(distribution)
        # An arbitrary number is folded in, so that the nodes are not those of a graph drawn with the same seed.
        key = jax.random.fold_in(jax.random.key(self.seed), 0x6A676E6E)
        points, ones = distribution.weighted_sample(key, self.size)
        return Points(points, None, ones * jnp.asarray(masses / self.size, points.dtype))


class Quadrature(Rule):
    """A user's rule for P: latent `points`, and non-negative `weights`, which are scaled to sum to one."""

    def __init__(self, points: Float[ArrayLike, "size dim"], weights: Float[ArrayLike, " size"]) -> None:
        self.points = _checks.matrix(points, "points", "(size, dim)")
        self.weights = _checks.masses(weights, len(self.points), "weights")

    def count(self, distribution: Distribution) -> int:
        return len(self.points)

    def check(self, distribution: Distribution) -> None:
        if self.points.shape[1] != distribution.dim:
            raise ValueError(f"the rule's points must have shape (size, {distribution.dim}), got {self.points.shape}")

    def nodes(self, distribution: Distribution, pad_to: int = 0) -> Points:
        self.check(distribution)
        return Points(self.points, None, self.weights.astype(self.points.dtype))


class AllAtoms(Rule):
    """The exact rule of a discrete distribution."""

    def count(self, distribution: Distribution) -> int:
        return len(self.nodes(distribution).latents)

    def nodes(self, distribution: Distribution, pad_to: int = 0) -> Points:
        assert offers(distribution, Atomic)
        return Points(distribution.points, None, distribution.masses.astype(distribution.points.dtype))


class PerPart(Rule):
    """One rule for each part of a mixture."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = tuple(rules)

    def _parts(self, distribution: Distribution) -> list[tuple[Rule, Distribution]]:
        assert isinstance(distribution, Mixture)
        return list(zip(self.rules, distribution.parts, strict=True))

    def count(self, distribution: Distribution) -> int:
        return sum(rule.count(part) for rule, part in self._parts(distribution))

    @property
    def on_grid(self) -> bool:
        return any(rule.on_grid for rule in self.rules)

    def fewest_points(self, kernel: Kernel | None, distribution: Distribution, softmax: bool) -> np.ndarray:
        return np.concatenate([rule.fewest_points(kernel, part, softmax) for rule, part in self._parts(distribution)])

    def nodes(self, distribution: Distribution, pad_to: int = 0) -> Points:
        assert isinstance(distribution, Mixture)
        parts = [rule.nodes(part) for rule, part in self._parts(distribution)]
        points = jnp.concatenate([nodes.latents for nodes in parts])
        masses = jnp.concatenate([mass * nodes.masses for mass, nodes in zip(distribution.masses, parts, strict=True)])
        extra = (0, max(pad_to - len(points), 0))
        return Points(jnp.pad(points, (extra, (0, 0)), mode="edge"), None, jnp.pad(masses, extra))

    def scaled(self, factor: float, distribution: Distribution) -> Rule:
        return PerPart([rule.scaled(factor, part) for rule, part in self._parts(distribution)])

    def refined(self, distribution: Distribution, rough: bool) -> Rule:
        return PerPart([rule.refined(part, rough) for rule, part in self._parts(distribution)])

    def replicates(self, distribution: Distribution, analytic: bool) -> list[Replicate]:
        each = [rule.replicates(part, analytic) or [(rule, 1.0)] for rule, part in self._parts(distribution)]
        rounds = [[found[k % len(found)] for found in each] for k in range(max(map(len, each)))]
        return [(PerPart([rule for rule, _ in parts]), max(factor for _, factor in parts)) for parts in rounds]


def _points_for_balls(kernel: Kernel, distribution: Cube) -> int:
    """Enough points for an error under 5% of that of graphs of 4096 nodes. A small ball needs more, and costs less."""
    share, dim = share_in_reach(kernel, distribution), distribution.cube_dim
    if share is None:  # The ball is likely to be small, as that is what a radius is for.
        return 1 << 16
    if share > 0.2:
        return 1 << 14
    # In more than three dimensions few tiles are out of reach, so more points would take too long.
    doublings = (dim == 3) + (dim <= 3 and share < 0.03)
    return 1 << (16 + doublings)


def default_rule(kernel: Kernel, distribution: Distribution, *, kinks: bool, budget: int = _BUDGET) -> Rule:
    """Choose a rule from static facts. `kinks` says that maxima leave the integrands without a smooth derivative."""
    if offers(distribution, Atomic):
        return AllAtoms()
    if offers(distribution, Mixture):
        rules = [default_rule(kernel, part, kinks=kinks, budget=budget) for part in distribution.parts]
        share = 1 / (1 << (len(rules) - 1).bit_length())  # It is a power of two, so that Sobol sizes stay valid.
        rule = PerPart(rules)
        return rule.scaled(share, distribution) if rule.count(distribution) > 1 << 14 else rule
    if not offers(distribution, Cube):
        return MonteCarlo(1 << 14)
    dim, extent = distribution.cube_dim, distribution.extent
    if is_ball(kernel) and dim > 1:
        return Sobol(_points_for_balls(kernel, distribution))
    if extent == math.inf:
        return Sobol(1 << 14)
    needed = needed_order(kernel, distribution)
    is_gaussian, needed = needed is not None, needed or 5
    budget = budget * (1 + kinks) if is_gaussian else 16384  # Other kernels get more nodes, as they may have kinks.
    order = max(needed, min(int(budget ** (1 / dim) + 1e-9), 512 if is_gaussian else 4096))
    if order**dim > 1 << 15:
        # Only pairs in reach are visited, so a narrow kernel can afford more nodes.
        pairs = float(order) ** (2 * dim) * (share_in_reach(kernel, distribution) or 1)
        affordable = is_gaussian and order**dim <= 1 << 18 and pairs <= _MOST_PAIRS
        return GaussLegendre(order) if affordable else Sobol(1 << (15 if needed > 8 else 14))
    return GaussLegendre(min(order, _HIGHEST_ORDER)) if is_gaussian or dim <= 4 else Sobol(1 << 14)
