"""What the package asks of a distribution P of the latent points.

Every distribution can be sampled. The limit is far more accurate if it knows more, so a distribution may also declare
itself a `Cube`, which quadrature rules can integrate, or `Atomic`, which is summed exactly.
"""

import math
from collections.abc import Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, PRNGKeyArray

from jgnnlimit import _checks
from jgnnlimit._core.traced import Traced, trace
from jgnnlimit._pytree import PyTreeObject
from jgnnlimit._reductions.offers import offers


class Cube(Protocol):
    """The distribution is the image of a density on the unit cube. Rules and searches work on that cube.

    `Continuous` describes each member, and gives most of them a default.
    """

    cube_dim: int
    extent: float | None
    density_varies: bool

    def place(self, unit: Array) -> Array: ...
    def density(self, unit: Array) -> Array: ...
    def in_support(self, unit: Array) -> Array: ...
    def contains(self, points: Array) -> Array: ...
    def sample_cube(self, key: Array, n: int) -> Array: ...
    def analytic(self) -> bool: ...
    def is_bounded(self) -> bool: ...


class Boxed(Protocol):
    """The distribution is uniform on a box."""

    dim: int
    low: Sequence[float]
    high: Sequence[float]
    extent: float | None


class Atomic(Protocol):
    """The distribution has finitely many points."""

    dim: int
    points: Array
    masses: Array

    def sample_labels(self, key: Array, n: int) -> Array: ...


class Distribution(PyTreeObject):
    """The members that describe the support rely on the formula, so they are asked only of what `traced` returns."""

    dim: int
    intrinsic_dim: int  # The dimension of the support, as far as it is known.

    def is_bounded(self) -> bool:
        """Whether the support is certain to be bounded."""
        return offers(self, Cube) or offers(self, Atomic)

    def sample(self, key: PRNGKeyArray, n: int) -> Float[Array, "n dim"]:
        """Draw n independent points, as an array of shape (n, dim)."""
        raise NotImplementedError

    def weighted_sample(self, key: Array, n: int) -> tuple[Array, Array]:
        """The same points with their masses. Each is 1, but has the derivative of the chance to draw that point."""
        points = self.sample(key, n)
        return points, jnp.ones(n, points.dtype)

    @property
    def layout_dim(self) -> int | None:
        """The dimension of the cube on which `lay_out` spreads the support, or None if only samples are known."""
        return None

    def lay_out(self, units: Array) -> tuple[Array, Array]:
        """The points at these places of that cube, and whether they lie in the support."""
        raise NotImplementedError

    def contains(self, points: Array) -> Array:
        """Whether latent points are known to lie in a continuous part of the support."""
        return jnp.zeros(len(points), bool)

    @property
    def pieces(self) -> Sequence["Distribution"]:
        """The parts of a mixture, and otherwise the distribution alone."""
        return [self]

    def has_atoms(self) -> bool:
        """Whether draws repeat, beyond the few that coincide in float32. Under `jit` that may not be known."""
        if not _checks.is_concrete(self):
            return False
        with jax.core.eval_context():
            points = np.asarray(self.sample(jax.random.key(0), 4096))
        return len(np.unique(points, axis=0)) < 0.99 * len(points)

    def traced(self, size: int) -> "Distribution":
        """The same distribution with the user's functions traced, as compiled code takes it.

        One that is known only through its `sample` is traced for draws of `size` points.
        """
        if offers(self, Cube) or offers(self, Atomic):
            return self._with_traced_parts(size)
        draw = jax.tree_util.Partial(lambda distribution, key: distribution.sample(key, size), self)
        return TracedSampler(trace(draw, jax.eval_shape(jax.random.key, 0)), size, self.dim)

    def _with_traced_parts(self, size: int) -> "Distribution":
        return self


class Continuous(Distribution):
    """What the distributions that offer a `Cube` share."""

    cube_dim: int
    # The length in latent space of the cube's longest axis: None if unknown, and inf if no Gauss rule suits the map.
    extent: float | None = None
    density_varies = False  # If False, the density on the cube is constant, so `place` maps uniform points to P.

    def analytic(self) -> bool:
        """Whether the map from the cube and the density are certain to be smooth."""
        return True

    def place(self, unit: Array) -> Array:
        """Map points of the cube, of shape (n, cube_dim), to latent points."""
        raise NotImplementedError

    def density(self, unit: Array) -> Array:
        """The density on the cube, up to a constant."""
        return jnp.ones(len(unit), unit.dtype)

    def in_support(self, unit: Array) -> Array:
        """Whether the density is positive, even if it underflows."""
        return self.density(unit) > 0

    @property
    def layout_dim(self) -> int:
        return self.cube_dim

    def lay_out(self, units: Array) -> tuple[Array, Array]:
        units = units[:, : self.cube_dim]
        # A step inwards keeps the boundary points at which a density falls to zero.
        return self.place(units), self.in_support(lax.stop_gradient(units) * (1 - 2e-6) + 1e-6)

    def sample(self, key: PRNGKeyArray, n: int) -> Float[Array, "n dim"]:
        return self.place(self.sample_cube(key, n))

    def weighted_sample(self, key: Array, n: int) -> tuple[Array, Array]:
        if _checks.is_concrete(self):
            return super().weighted_sample(key, n)
        units = self.sample_cube(key, n)
        return self.place(units), unit_masses(self.density(units))

    def sample_cube(self, key: Array, n: int) -> Array:
        """Draw n points of the cube from the density on it."""
        return jax.random.uniform(key, (n, self.cube_dim))


class TracedSampler(Distribution):
    """A sampler that was traced for `size` points. Other numbers of points are picked from whole draws."""

    def __init__(self, draw: Traced, size: int, dim: int) -> None:
        self.draw, self.size, self.dim, self.intrinsic_dim = draw, size, dim, dim

    def sample(self, key: Array, n: int) -> Array:
        if n == self.size:
            return self.draw(key)
        keys = jax.random.split(key, 1 + math.ceil(n / self.size))
        points = lax.map(self.draw, keys[1:]).reshape(-1, self.dim)
        return points if n == len(points) else jax.random.choice(keys[0], points, (n,), replace=False)


def unit_masses(densities: Array) -> Array:
    """Ones, with the derivative of the densities at sampled points. Their mean stands in for the normalisation."""
    ratios = densities / lax.stop_gradient(densities)
    return ratios / ratios.mean()


def part_of(units: Array, count: int) -> Array:
    """The first coordinate of a place on the cube picks one of `count` atoms, or parts of a mixture."""
    return jnp.minimum((units[:, 0] * count).astype("int32"), count - 1)
