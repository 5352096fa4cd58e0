"""Rules that integrate against P."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from scipy.special import roots_legendre

from jgnnlimit import _checks
from jgnnlimit._graphs.distributions import Continuous, Discrete, Distribution
from jgnnlimit._graphs.kernels import GaussianKernel, RadiusKernel
from jgnnlimit._pytree import Node

MOST_NODES = 1 << 20
_HIGHEST_ORDER = 1 << 14


class Nodes(NamedTuple):
    points: Any
    masses: Any


class Rule(Node):
    on_cube = True  # Whether `nodes` are points of the distribution's unit cube, rather than latent points.

    def nodes(self, distribution: Any) -> Nodes:
        raise NotImplementedError

    def count(self, distribution: Any) -> int:
        raise NotImplementedError

    def scaled(self, factor: float, distribution: Any) -> "Rule":
        """The same kind of rule with about `factor` times the nodes."""
        return self

    def companions(self, distribution: Any) -> tuple["Rule", ...]:
        """Rules that err independently of this one, and no less."""
        return (self,)


def _cube_dim(distribution: Distribution, rule: str) -> int:
    if not isinstance(distribution, Continuous):
        raise ValueError(f"{rule} needs a built-in continuous distribution; leave rule out, or use MonteCarlo")
    return distribution.cube_dim


class GaussLegendre(Rule):
    """The tensor Gauss–Legendre rule with `order` nodes on each axis, for up to 2²⁰ nodes in all."""

    def __init__(self, order: int) -> None:
        self.order = _checks.integer(order, "order", minimum=1)

    def count(self, distribution: Any) -> int:
        return self.order ** _cube_dim(distribution, "GaussLegendre")

    def nodes(self, distribution: Any) -> Nodes:
        if self.count(distribution) > MOST_NODES or self.order > _HIGHEST_ORDER:
            raise ValueError(
                f"GaussLegendre({self.order}) has {self.order}^{distribution.cube_dim} nodes, past the limit of 2^20 "
                f"in all and {_HIGHEST_ORDER} on an axis; use Sobol, or leave rule out"
            )
        points, weights = _legendre(self.order)
        index = np.indices((self.order,) * distribution.cube_dim).reshape(distribution.cube_dim, -1).T
        return Nodes((points[index] + 1) / 2, weights[index].prod(1))

    def scaled(self, factor: float, distribution: Any) -> Rule:
        order = self.order * factor ** (1 / _cube_dim(distribution, "GaussLegendre"))
        return GaussLegendre(math.ceil(order) if factor > 1 else max(round(order), min(self.order, 2)))

    def companions(self, distribution: Any) -> tuple[Rule, ...]:
        return (GaussLegendre(min(math.ceil(0.75 * self.order), self.order - 1) or 2),)


_legendre = functools.cache(roots_legendre)


class _RandomRule(Rule):
    def __init__(self, size: int, *, seed: int = 0) -> None:
        self.size, self.seed = _checks.integer(size, "size", minimum=2), _checks.integer(seed, "seed", minimum=0)

    def count(self, distribution: Any) -> int:
        return self.size

    def scaled(self, factor: float, distribution: Any) -> Rule:
        return self.replace(size=max(int(self.size * factor), min(self.size, 64)))

    def companions(self, distribution: Any) -> tuple[Rule, ...]:
        return tuple(self.replace(seed=self.seed + offset) for offset in (7919, 104729))

    def _masses(self) -> np.ndarray:
        if self.size > MOST_NODES:
            raise ValueError(f"a rule has at most 2^20 nodes, as each layer joins every pair of them; got {self.size}")
        return np.ones(self.size)


class Sobol(_RandomRule):
    """`size` scrambled Sobol points. `size` is a power of two: other counts lose the points' balance."""

    def __init__(self, size: int, *, seed: int = 0) -> None:
        super().__init__(size, seed=seed)
        if size & (size - 1):
            raise ValueError(f"size must be a power of two, such as {1 << self.size.bit_length()}, got {size}")

    def nodes(self, distribution: Any) -> Nodes:
        masses = self._masses()
        return Nodes(sobol(_cube_dim(distribution, "Sobol"), self.size, self.seed), masses)


def sobol(dim: int, size: int, seed: int) -> np.ndarray:
    from scipy.stats import qmc  # Importing scipy.stats takes half a second.

    return qmc.Sobol(dim, rng=seed).random_base2(size.bit_length() - 1)


class MonteCarlo(_RandomRule):
    """`size` independent samples of P. It serves any distribution, and is the least accurate rule."""

    on_cube = False

    def nodes(self, distribution: Any) -> Nodes:
        masses = self._masses()
        # A stream of its own, so that the nodes are not those of a graph drawn with the same seed.
        return Nodes(distribution.sample(jax.random.fold_in(jax.random.key(self.seed), 0x6A676E6E), self.size), masses)


class Quadrature(Rule):
    """A user's rule for P: latent `points` of shape (size, dim), and non-negative `weights`, scaled to sum to one."""

    on_cube = False

    def __init__(self, points: ArrayLike, weights: ArrayLike) -> None:
        self.points = _checks.matrix(points, "points", "(size, dim)")
        self.weights = _checks.masses(weights, len(self.points), "weights")

    def count(self, distribution: Any) -> int:
        return len(self.points)

    def nodes(self, distribution: Any) -> Nodes:
        if self.points.shape[1] != distribution.dim:
            raise ValueError(f"the rule's points must have shape (size, {distribution.dim}), got {self.points.shape}")
        return Nodes(self.points, self.weights)


class Atoms(Rule):
    """The exact rule of a discrete distribution."""

    on_cube = False

    def count(self, distribution: Any) -> int:
        return len(distribution.points)

    def nodes(self, distribution: Any) -> Nodes:
        return Nodes(distribution.points, distribution.masses)


def needed_order(kernel: Any, distribution: Continuous) -> int | None:
    """The Gauss order that resolves a Gaussian kernel, about two nodes for each length `scale`; None for others."""
    extent = distribution.extent or math.inf
    known = isinstance(kernel, GaussianKernel) and isinstance(kernel.scale, float) and extent < math.inf
    return math.ceil(3 + 2 * extent / kernel.scale) if known else None


def default_rule(kernel: Any, distribution: Distribution, *, kinks: bool) -> Rule:
    """Choose a rule from static facts. `kinks` says that maxima leave the integrands without a smooth derivative."""
    if isinstance(distribution, Discrete):
        return Atoms()
    if not isinstance(distribution, Continuous):
        return MonteCarlo(1 << 14)
    dim, extent = distribution.cube_dim, distribution.extent
    if (isinstance(kernel, RadiusKernel) and dim > 1) or extent == math.inf:
        return Sobol(1 << 14)
    needed = needed_order(kernel, distribution)
    smooth, needed = needed is not None, needed or 5
    budget = (6400 if kinks else 3200) if smooth else 16384  # More than a Gaussian needs: ψ and W may have kinks.
    order = max(needed, min(int(budget ** (1 / dim) + 1e-9), 512 if smooth else 4096))
    if order**dim > 1 << 15:
        return Sobol(1 << (15 if needed > 8 else 14))
    return GaussLegendre(min(order, _HIGHEST_ORDER)) if smooth or dim <= 4 else Sobol(1 << 14)


def placed(nodes: Nodes, distribution: Any, on_cube: bool) -> Nodes:
    """Latent points, with masses that sum to one."""
    points = _checks.floating(nodes.points)
    masses: Array = jnp.asarray(nodes.masses, points.dtype)
    if on_cube:
        points, masses = distribution.place(points), masses * distribution.density(points)
    return Nodes(points, masses / masses.sum())
