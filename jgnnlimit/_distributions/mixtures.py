"""Normal distributions, and mixtures of any."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logit, ndtr, ndtri
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from jgnnlimit import _checks
from jgnnlimit._distributions.base import Continuous, Cube, Distribution, part_of, unit_masses
from jgnnlimit._distributions.distributions import as_distribution, draw_labels
from jgnnlimit._reductions.offers import offers

# In up to three dimensions, a standard normal variable t is laid out on the unit interval as u = sigmoid(t / _STRETCH).
_STRETCH = 0.9


class Normal(Continuous, Cube):
    """The normal distribution with independent coordinates, as P or as noise.

    Args:
        dim: The number of coordinates.
        mean: A number, or one for each coordinate.
        scale: The standard deviation: a number, or one for each coordinate.

    Examples:
        >>> jg.Normal(128, scale=0.5).sample(jax.random.key(0), 10).shape
        (10, 128)
    """

    def __init__(
        self, dim: int, *, mean: Float[ArrayLike, "*#dim"] = 0.0, scale: Float[ArrayLike, "*#dim"] = 1.0
    ) -> None:
        self.dim = self.cube_dim = self.intrinsic_dim = _checks.integer(dim, "dim", minimum=1, maximum=1 << 20)
        self.mean, self.scale = _checks.floating(mean), _checks.floating(scale)
        for name, value in {"mean": self.mean, "scale": self.scale}.items():
            if value.shape not in ((), (self.dim,)):
                raise ValueError(f"{name} must be a number or have shape ({self.dim},), got shape {value.shape}")
            if _checks.is_concrete(value) and not np.isfinite(value).all():
                raise ValueError(f"{name} must be finite")
        if _checks.is_concrete(self.scale) and np.min(self.scale) < 0:
            raise ValueError(f"scale must not be negative, got {np.min(self.scale)}")
        # A Gauss rule gets the logit as its map, and a density that corrects it. In more than three dimensions, Sobol
        # points get the normal quantile function, under which they keep equal weights.
        self.density_varies = self.dim <= 3
        self.extent = None if self.density_varies else math.inf

    def _standard(self, unit: Array) -> Array:
        """Map points of the cube to those of a standard normal variable."""
        eps = jnp.finfo(unit.dtype).eps
        unit = jnp.clip(unit, eps, 1 - eps)
        return _STRETCH * logit(unit) if self.density_varies else ndtri(unit)

    def place(self, unit: Array) -> Array:
        return self.mean + self.scale * self._standard(unit)

    def density(self, unit: Array) -> Array:
        if not self.density_varies:
            return super().density(unit)
        t = self._standard(unit)
        # This is exp(-t² / 2) times dt/du ∝ cosh². As one exponential, it underflows only where the product does.
        return jnp.exp((2 * jnp.log(jnp.cosh(t / (2 * _STRETCH))) - t**2 / 2).sum(1))

    def in_support(self, unit: Array) -> Array:
        return jnp.ones(len(unit), bool)

    def is_bounded(self) -> bool:
        return False

    def contains(self, points: Array) -> Array:
        return ((self.scale > 0) | (points == self.mean)).all(1)

    def sample(self, key: PRNGKeyArray, n: int) -> Float[Array, "n dim"]:
        return self.mean + self.scale * jax.random.normal(key, (n, self.dim))

    def weighted_sample(self, key: Array, n: int) -> tuple[Array, Array]:
        return Distribution.weighted_sample(self, key, n)  # The parameters move the points, and not their masses.

    def sample_cube(self, key: Array, n: int) -> Array:
        t = jax.random.normal(key, (n, self.dim))
        return jax.nn.sigmoid(t / _STRETCH) if self.density_varies else ndtr(t)


class Mixture(Distribution):
    """Draw from `parts[k]` with probability `masses[k]`.

    The limit integrates each part by its own rule, so a rare or narrow part is never missed.

    Args:
        parts: Distributions with the same `dim`.
        masses: Equal by default, and scaled to sum to one.

    Examples:
        >>> two = jg.Mixture([jg.Normal(2, mean=-1.0), jg.Normal(2, mean=1.0)], [0.9, 0.1])
        >>> two.sample(jax.random.key(0), 5).shape
        (5, 2)
    """

    def __init__(self, parts: Sequence[Distribution], masses: Float[ArrayLike, " parts"] | None = None) -> None:
        if not isinstance(parts, list | tuple) or not parts:
            raise TypeError(f"parts must be a list of at least one distribution, got {parts!r}")
        self.parts = tuple(map(as_distribution, parts))
        self.dim, self.intrinsic_dim = self.parts[0].dim, max(part.intrinsic_dim for part in self.parts)
        if any(part.dim != self.dim for part in self.parts):
            raise ValueError(f"parts must have one dimension, got {[part.dim for part in self.parts]}")
        self.masses = _checks.masses(np.ones(len(parts)) if masses is None else masses, len(parts), "masses")

    def is_bounded(self) -> bool:
        return offers(self, Mixture) and all(part.is_bounded() for part in self.parts)

    @property
    def pieces(self) -> Sequence[Distribution]:
        return self.parts

    @property
    def layout_dim(self) -> int | None:
        dims = [part.layout_dim for part in self.parts]
        return None if None in dims else 1 + max(filter(None, dims))  # The extra coordinate picks the part.

    def lay_out(self, units: Array) -> tuple[Array, Array]:
        points, inside = map(jnp.stack, zip(*(part.lay_out(units[:, 1:]) for part in self.parts), strict=True))
        index, rows = part_of(units, len(self.parts)), jnp.arange(len(units))
        return points[index, rows], inside[index, rows] & (self.masses[index] > 0)

    def contains(self, points: Array) -> Array:
        return (jnp.stack([part.contains(points) for part in self.parts], 1) & (self.masses > 0)).any(1)

    def has_atoms(self) -> bool:
        return any(part.has_atoms() for part in self.parts)

    def traced(self, size: int) -> Distribution:
        if not offers(self, Mixture):
            return super().traced(size)
        return self.with_fields(parts=tuple(part.traced(size) for part in self.parts))

    def sample(self, key: PRNGKeyArray, n: int) -> Float[Array, "n dim"]:
        label_key, *keys = jax.random.split(key, 1 + len(self.parts))
        draws = jnp.stack([part.sample(key, n) for part, key in zip(self.parts, keys, strict=True)])
        return draws[draw_labels(label_key, self.masses, n), jnp.arange(n)]

    def weighted_sample(self, key: Array, n: int) -> tuple[Array, Array]:
        label_key, *keys = jax.random.split(key, 1 + len(self.parts))
        draws = (part.weighted_sample(key, n) for part, key in zip(self.parts, keys, strict=True))
        points, masses = map(jnp.stack, zip(*draws, strict=True))
        labels, rows = draw_labels(label_key, self.masses, n), jnp.arange(n)
        return points[labels, rows], unit_masses(self.masses[labels] * masses[labels, rows])
