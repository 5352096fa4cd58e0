"""The paper's statements as written, with its slips corrected."""

import bisect
import dataclasses
import math
from collections.abc import Callable

import numpy as np
import scipy.sparse
from jax import Array
from jax.typing import ArrayLike

from jgnnlimit import _checks
from jgnnlimit._distributions.base import Atomic, Boxed, Distribution
from jgnnlimit._distributions.distributions import Sphere, as_distribution
from jgnnlimit._reductions.offers import offers


@dataclasses.dataclass(frozen=True)
class VolumeRetention:
    """P(B(x, r)) ≥ `kappa` (2r)^`dim` for all x in the support and 0 < r ≤ `r0`, for balls of the infinity norm.

    `proved` is False for an estimate from samples, which the bounds refuse.
    """

    r0: float
    kappa: float
    dim: int
    proved: bool = True

    def __post_init__(self) -> None:
        _checks.integer(self.dim, "dim", minimum=1)
        if not (self.r0 > 0 and self.kappa >= 0 and self.kappa * (2 * self.r0) ** self.dim <= 1 + 1e-9):
            raise ValueError("volume retention needs r0 > 0, kappa ≥ 0 and kappa (2 r0)^dim ≤ 1, as P has mass 1")

    def radius(self, samples: int, log_odds: float) -> float:
        """The radius of a ball that `samples` points all miss with probability at most exp(-log_odds), if ≤ r0."""
        return 0.5 * (log_odds / (samples * self.kappa)) ** (1 / self.dim) if self.kappa else math.inf


def volume_retention(distribution: Distribution) -> VolumeRetention:
    """The proved volume retention (Definition 6.2) of a `Uniform`, `Box`, `Sphere` or `Discrete` distribution."""
    if offers(distribution, Boxed):  # The worst place is a corner, where the ball keeps r^dim.
        sides = np.subtract(distribution.high, distribution.low)
        return VolumeRetention(float(sides.min()), float(1 / np.prod(2 * sides)), distribution.dim)
    if offers(distribution, Sphere):
        # The ball holds the cap of chord r, which projects onto a disc of radius r sqrt(1 - r²/4) ≥ r √3/2.
        k = distribution.dim - 1  # The next line is the volume of the unit k-disc over the area of the k-sphere.
        disc_over_sphere = math.exp(math.lgamma((k + 1) / 2) - math.lgamma(k / 2 + 1)) / (2 * math.sqrt(math.pi))
        return VolumeRetention(1.0, disc_over_sphere * (math.sqrt(3) / 4) ** k, k)
    if offers(distribution, Atomic):  # A ball holds the atom at its centre, and (2r)^dim ≤ 1 up to r = 1/2.
        masses = np.asarray(distribution.masses, float)
        return VolumeRetention(0.5, float(masses[masses > 0].min()), distribution.dim)
    raise ValueError(
        f"the volume retention of a {type(distribution).__name__} is not known; prove it and pass a VolumeRetention. "
        "estimate_volume_retention checks one against samples"
    )


def estimate_volume_retention(
    distribution: Distribution | Callable[[Array, int], Array],
    key: Array,
    *,
    r0: float,
    dim: int | None = None,
    samples: int = 20000,
) -> VolumeRetention:
    """The smallest P(B(x, r)) / (2r)^dim among balls around samples, for r = r0, r0/2 and r0/4. It is no guarantee.

    Radii below r0 at which some ball holds fewer than 30 samples are too noisy, and are skipped. The worst centres are
    rarely sampled, so the true kappa is usually smaller.
    """
    from scipy.spatial import KDTree

    distribution, r0 = as_distribution(distribution), float(_checks.positive(r0, "r0"))
    points = np.asarray(distribution.sample(key, _checks.integer(samples, "samples", minimum=100)))
    dim, tree = dim or distribution.intrinsic_dim, KDTree(points)
    outermost = np.argsort(np.linalg.norm(points - points.mean(0), axis=1))[-500:]
    centres = np.concatenate([points[:500], points[outermost]])
    # A centre is itself a sample, and is not counted.
    radii = r0, r0 / 2, r0 / 4
    counts = {r: tree.query_ball_point(centres, r, p=np.inf, return_length=True).min() - 1 for r in radii}
    kappa = min(count / (samples - 1) / (2 * r) ** dim for r, count in counts.items() if count >= 30 or r == r0)
    return VolumeRetention(r0, float(kappa), dim, proved=False)


def sample_max_bound(
    n: int, retention: VolumeRetention, *, lipschitz: float, width: int = 1, rho: float = 0.05
) -> float:
    """Lemma 6.1: with probability 1 - rho, the maximum of g over n samples is within this of its supremum.

    g has `width` channels and the given Lipschitz constant. The lemma holds only once its radius is at most r0.
    """
    n, width = _checks.integer(n, "n", minimum=1), _checks.integer(width, "width", minimum=1)
    log_odds = math.log(width / _checks.probability(rho, "rho"))
    if not lipschitz >= 0:
        raise ValueError(f"lipschitz must not be negative, got {lipschitz}")
    if (radius := proved(retention).radius(n, log_odds)) > retention.r0:
        needed = math.ceil(log_odds / (retention.kappa * (2 * retention.r0) ** retention.dim))
        raise ValueError(f"Lemma 6.1 needs its radius to be at most r0 = {retention.r0}, so n ≥ {needed}; got n = {n}")
    return lipschitz * radius


def proved(retention: VolumeRetention) -> VolumeRetention:
    if not retention.proved or not retention.kappa:
        raise ValueError("a bound needs a proved volume retention with kappa > 0, not an estimate from samples")
    return retention


def _log_union(n: int, depth: int, width: int, rho: float) -> float:
    """Return ln(n 2^depth width / rho), the cost of a union bound over nodes, layers and channels."""
    n, depth = _checks.integer(n, "n", minimum=2), _checks.integer(depth, "depth", minimum=1)
    width, rho = _checks.integer(width, "width", minimum=1), _checks.probability(rho, "rho")
    return math.log(n * width / rho) + depth * math.log(2)


def bounded_difference_rate(
    n: int, *, depth: int, width: int, bounded_difference: float, bias: float = 0.0, rho: float = 0.05
) -> float:
    """Theorem 6.1 (eq. 16): L D_n sqrt(n ln(n 2^L d_max / rho)) + L a_{n-1}. It bounds the MAE up to a constant."""
    log = _log_union(n, depth, width, rho)
    return depth * (bounded_difference * math.sqrt(n * log) + bias)


def max_rate(n: int, *, depth: int, width: int, dim: int, rho: float = 0.05) -> float:
    """Theorem 6.2 (eq. 18): L (ln(2^(L-1) n d_max / rho) / (n - 1))^(1/dim). It bounds the MAE up to a constant."""
    log = _log_union(n, depth, width, rho) - math.log(2)
    return depth * (log / (n - 1)) ** (1 / _checks.integer(dim, "dim", minimum=1))


def multiset_distance(first: ArrayLike, second: ArrayLike) -> float:
    """Equation 1: min over pairings σ of max_i ‖first_i - second_σ(i)‖∞, for up to 4096 rows each."""
    from scipy.sparse.csgraph import maximum_bipartite_matching
    from scipy.spatial.distance import cdist

    a, b = np.asarray(first, float), np.asarray(second, float)
    if a.shape != b.shape or a.ndim not in (1, 2) or not a.size or len(a) > 4096:
        raise ValueError(f"both multisets must have one shape (m, width), with m ≤ 4096; got {a.shape} and {b.shape}")
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        return math.nan
    distances = cdist(a.reshape(len(a), -1), b.reshape(len(b), -1), "chebyshev")

    def can_pair(within: float) -> bool:
        return bool((maximum_bipartite_matching(scipy.sparse.csr_array(distances <= within)) >= 0).all())

    # The answer is one of the distances: the smallest at which the pairs that close hold a perfect matching.
    thresholds = np.unique(distances)
    return float(thresholds[bisect.bisect_left(thresholds, True, key=can_pair)])
