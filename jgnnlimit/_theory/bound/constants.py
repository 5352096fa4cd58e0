"""The constants of the bounds: derived where a proof is at hand, supplied by the user otherwise."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from scipy.special import erf

from jgnnlimit._distributions.base import Atomic, Boxed, Distribution
from jgnnlimit._distributions.distributions import Density, PushForward, Sphere
from jgnnlimit._distributions.mixtures import Mixture, Normal
from jgnnlimit._graphs.kernels import LaplaceKernel
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._reductions.offers import Gaussian, Radius, offers
from jgnnlimit._theory.bound.intervals import Interval, Unsupported, enclose, hull, times


@dataclasses.dataclass(frozen=True, kw_only=True)
class Constants:
    """What a user has proved of a function, for `mae_bound`.

    Its values lie in [`low`, `high`], and `lipschitz` is its constant from the infinity norm to each channel. Each is a
    number or one for each channel. What is left out is unknown, and an error only if the bound needs it. For
    a function of several arguments, such as logits, `lipschitz` must hold in all of them together.

    Examples:
        >>> jg.theory.Constants(low=-1, high=1).lipschitz
        inf
    """

    low: ArrayLike = -math.inf
    high: ArrayLike = math.inf
    lipschitz: ArrayLike = math.inf

    def __post_init__(self) -> None:
        if not (np.all(np.less_equal(self.low, self.high)) and np.all(np.greater_equal(self.lipschitz, 0))):
            raise ValueError("Constants need low ≤ high and lipschitz ≥ 0")


class Prover:
    """Encloses named functions, with the user's constants where there are some.

    A function that cannot be enclosed gets infinite bounds, and the reason is kept in `obstacles`. That is an error
    only once the proof `require`s a value that those bounds made infinite.
    """

    def __init__(self, supplied: Mapping[str, Constants]) -> None:
        self.supplied = supplied
        self.obstacles: dict[str, str] = {}
        self.unbounded = "it is unbounded"  # The reason that an error gives if there is no obstacle.

    def enclose(self, name: str, function: Callable[..., Array], *inputs: Interval) -> Interval:
        """Enclose the function that the user knows as `name`, over these inputs."""
        if name not in self.supplied:
            try:
                return enclose(function, *inputs)
            except Unsupported as cause:
                self.obstacles.setdefault(name, f"it uses {cause}")
        known = self.supplied.get(name, Constants())
        # The new lambda keeps JAX from reusing an earlier trace of the function.
        shape = jax.eval_shape(lambda *args: function(*args), *[np.zeros(np.shape(x.low)) for x in inputs]).shape
        gap = times(known.lipschitz, max(float(np.max(x.gap)) for x in inputs))
        out = Interval(*(np.broadcast_to(np.asarray(x, float), shape) for x in (known.low, known.high, gap)))
        if missing := [field for field, value in vars(known).items() if not np.isfinite(value).all()]:
            self.obstacles.setdefault(name, f"its Constants lack {' and '.join(missing)}")
        return out

    def require(self, values: np.ndarray, what: str) -> np.ndarray:
        """Return `values` if they are finite, and otherwise raise an error that says which constants would help."""
        if np.isfinite(values).all():
            return values
        causes = [f'constants["{name}"] is missing, as {cause}' for name, cause in self.obstacles.items()]
        raise ValueError(
            f"mae_bound cannot prove {what}: {'; '.join(causes) or self.unbounded}. "
            "Pass constants={name: Constants(low=..., high=..., lipschitz=...)}"
        )


def support(distribution: Distribution, prover: Prover, name: str) -> Interval:
    """A box around the support, with a gap of 1 so that gaps downstream are Lipschitz constants."""
    low: ArrayLike
    high: ArrayLike
    if name in prover.supplied:
        low, high = prover.supplied[name].low, prover.supplied[name].high
    elif offers(distribution, Boxed):
        low, high = distribution.low, distribution.high
    elif offers(distribution, Sphere):
        low, high = -1, 1
    elif offers(distribution, Atomic):
        low, high = np.min(distribution.points, 0), np.max(distribution.points, 0)
    elif offers(distribution, Density):
        return support(distribution.base, prover, name)
    elif offers(distribution, PushForward):
        low, high, _ = prover.enclose(name, distribution.phi, support(distribution.base, prover, name))
    elif offers(distribution, Mixture):
        return hull([support(part, prover, name) for part in distribution.parts], 1)
    elif offers(distribution, Normal):
        low, high, prover.unbounded = -math.inf, math.inf, f"the {name} is a Normal, which is unbounded"
    else:
        low, high, prover.obstacles[name] = -math.inf, math.inf, "only samples of it are known"
    return Interval(*(np.broadcast_to(np.asarray(x, float), (distribution.dim,)) for x in (low, high, 1)))


class KernelFacts(NamedTuple):
    """Proved bounds on the kernel: its values lie in [low, high]."""

    low: float
    high: float
    lipschitz: float  # The constant in one argument, with the other fixed.
    degree: float  # A lower bound on ∫ W(x, y) dP(y).


def kernel_facts(model: RandomGraphModel, domain: Interval, prover: Prover) -> KernelFacts:
    """Bound the kernel: exactly on atoms, by a formula for a built-in kernel, and otherwise by interval arithmetic."""
    kernel, distribution, sides = model.kernel, model.distribution, domain.high - domain.low
    if offers(distribution, Atomic) and "kernel" not in prover.supplied:
        masses = np.asarray(distribution.masses, float)
        atoms, masses = distribution.points[masses > 0], masses[masses > 0]

        def row(x: Array) -> tuple[Array, Array, Array]:
            weights = jax.vmap(lambda y: kernel(x, y))(atoms)
            return weights.min(), weights.max(), (weights * masses).sum()

        lows, highs, degrees = jax.lax.map(row, atoms, batch_size=64)
        return KernelFacts(float(lows.min()), float(highs.max()), math.inf, float(degrees.min()))
    # Gaussian stands for the Gaussian kernel, and Jumps for the radius kernel.
    if "kernel" in prover.supplied or not (
        offers(kernel, Gaussian) or offers(kernel, Radius) or offers(kernel, LaplaceKernel)
    ):
        fixed = domain._replace(gap=np.zeros_like(domain.gap))  # Only the first argument moves.
        out = prover.enclose("kernel", kernel, domain, fixed)
        low = float(np.clip(out.low, 0, 1))  # Values in [0, 1] are part of the model's definition.
        return KernelFacts(low, float(np.clip(out.high, 0, 1)), float(out.gap), low)
    scale, dim = float(kernel.scale), distribution.dim
    # The diameter of the support is in units of the kernel's scale.
    diameter = (2.0 if offers(distribution, Sphere) else float(np.linalg.norm(sides))) / scale
    if offers(kernel, Radius):
        prover.obstacles["kernel"] = "a radius kernel is not continuous"
        # The ball holds a cube of half-side radius / √dim, of which a box keeps at least one orthant.
        degree = float(np.prod(np.minimum(scale / dim**0.5 / sides, 1))) if offers(distribution, Boxed) else 0.0
        return KernelFacts(float(diameter <= 1), 1.0, math.inf, max(degree, float(diameter <= 1)))
    if not offers(kernel, Gaussian):  # This is the Laplace kernel, and what follows it is the Gaussian.
        return KernelFacts(math.exp(-diameter), 1.0, dim**0.5 / scale, math.exp(-diameter))
    degree = low = math.exp(-(diameter**2))
    if offers(distribution, Boxed):  # The degree is smallest at a corner.
        degree = float(np.prod(math.sqrt(math.pi) / 2 * scale / sides * erf(sides / scale)))
    # The slope of exp(-r²) is at most √(2 / e), and a Euclidean distance is at most √dim times that of the ∞-norm.
    return KernelFacts(low, 1.0, math.sqrt(2 * dim / math.e) / scale, degree)
