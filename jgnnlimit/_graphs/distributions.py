"""Distributions P of the latent points."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri
from jax.typing import ArrayLike

from jgnnlimit import _checks
from jgnnlimit._pytree import Node, as_pytree


class Distribution(Node):
    dim: int

    @property
    def intrinsic_dim(self) -> int:
        """The dimension of the support, as far as it is known."""
        return self.base.intrinsic_dim if hasattr(self, "base") else self.dim - isinstance(self, Sphere)

    def sample(self, key: Array, n: int) -> Array:
        """Draw n independent points, as an array of shape (n, dim)."""
        raise NotImplementedError


class Continuous(Distribution):
    """The image of a density on the unit cube of dimension `cube_dim`. Rules and searches work on that cube."""

    cube_dim: int
    extent: float | None = None  # The length in latent space of the cube's longest axis, where it is known.

    def place(self, unit: Array) -> Array:
        """Map points of the cube, of shape (n, cube_dim), to latent points."""
        raise NotImplementedError

    def density(self, unit: Array) -> Array:
        """The density on the cube, up to a constant."""
        return jnp.ones(len(unit), unit.dtype)

    def contains(self, points: Array) -> Array:
        """Whether latent points are known to lie in the support."""
        return jnp.zeros(len(points), bool)

    def sample(self, key: Array, n: int) -> Array:
        """Draw n independent points, as an array of shape (n, dim)."""
        return self.place(self.sample_cube(key, n))

    def sample_cube(self, key: Array, n: int) -> Array:
        return jax.random.uniform(key, (n, self.cube_dim))


class Box(Continuous):
    """The uniform distribution on the box with opposite corners `low` and `high`."""

    def __init__(self, low: Sequence[float], high: Sequence[float]) -> None:
        corners = np.atleast_1d(np.asarray(low, float)), np.atleast_1d(np.asarray(high, float))
        if corners[0].ndim != 1 or corners[0].shape != corners[1].shape or not corners[0].size:
            raise ValueError(f"low and high must both have shape (dim,), got {np.shape(low)} and {np.shape(high)}")
        if not (np.isfinite(corners).all() and (corners[0] < corners[1]).all()):
            raise ValueError("low and high must be finite, with low < high on every axis")
        self.low, self.high = map(_Coordinates, corners)
        self.dim = self.cube_dim = len(self.low)
        self.extent = float(np.max(corners[1] - corners[0]))

    def place(self, unit: Array) -> Array:
        # Staying one rounding inside keeps a value that holds only on the boundary out of an essential supremum.
        eps = jnp.finfo(unit.dtype).eps
        unit = unit + lax.stop_gradient(jnp.clip(unit, eps, 1 - eps) - unit)
        return jnp.array(self.low, unit.dtype) * (1 - unit) + jnp.array(self.high, unit.dtype) * unit

    def contains(self, points: Array) -> Array:
        return ((points >= jnp.array(self.low, points.dtype)) & (points <= jnp.array(self.high, points.dtype))).all(1)


class _Coordinates(tuple[float, ...]):
    """A tuple that JAX does not look into, so a box is static."""

    def __new__(cls, values: Any) -> "_Coordinates":
        return super().__new__(cls, map(float, values))


class Uniform(Box):
    """The uniform distribution on the unit cube [0, 1]^dim."""

    def __init__(self, dim: int) -> None:
        dim = _checks.integer(dim, "dim", minimum=1)
        super().__init__([0.0] * dim, [1.0] * dim)


class Sphere(Continuous):
    """The uniform distribution on the unit sphere of R^dim: a circle for dim = 2."""

    def __init__(self, dim: int) -> None:
        self.dim = _checks.integer(dim, "dim", minimum=2)
        self.cube_dim, self.extent = (dim - 1, 2 * math.pi) if dim <= 3 else (dim, math.inf)

    def place(self, unit: Array) -> Array:
        if self.dim > 3:
            normal = ndtri(jnp.clip(unit, 1e-6, 1 - 1e-6)) + 1e-12
            return normal / jnp.linalg.norm(normal, axis=1, keepdims=True)
        circle = jnp.column_stack([jnp.cos(2 * jnp.pi * unit[:, 0]), jnp.sin(2 * jnp.pi * unit[:, 0])])
        if self.dim == 2:
            return circle
        squared = 4 * unit[:, 1:] * (1 - unit[:, 1:])  # Archimedes: the height is uniform.
        return jnp.column_stack([circle * jnp.sqrt(jnp.maximum(squared, 1e-30)), 2 * unit[:, 1] - 1])

    def contains(self, points: Array) -> Array:
        return jnp.abs((points**2).sum(1) - 1) <= 8 * jnp.finfo(points.dtype).eps


class Density(Continuous):
    """The distribution with density proportional to `density(x)` with respect to a continuous `base`.

    Points are drawn by rejection, so `bound` must be at least the largest density. A point at which the density is
    above it, or negative, comes out as NaN.
    """

    def __init__(self, base: Continuous, density: Callable[[Array], Array], *, bound: float) -> None:
        if not isinstance(base, Continuous):
            raise TypeError("base must be a continuous distribution, such as Box; to weigh atoms, use Discrete")
        self.base, self.function = base, as_pytree(density, "density")
        self.bound = _checks.positive(bound, "bound")
        self.dim, self.cube_dim, self.extent = base.dim, base.cube_dim, base.extent
        values = jax.vmap(self.function)(base.sample(jax.random.key(0), 4096))
        if values.ndim != 1:
            raise ValueError(f"density must return a scalar, got shape {values.shape[1:]}")
        if _checks.is_concrete(values, bound) and not (
            values.min() >= 0 and values.max() <= bound < 1e4 * values.mean()
        ):
            raise ValueError(
                f"density must lie in [0, bound] and average at least bound / 10000, but it runs from "
                f"{values.min():.4g} to {values.max():.4g} with bound = {bound}"
            )

    def place(self, unit: Array) -> Array:
        return self.base.place(unit)

    def density(self, unit: Array) -> Array:
        return self.base.density(unit) * jax.vmap(self.function)(self.place(unit))

    def contains(self, points: Array) -> Array:
        return self.base.contains(points) & (jax.vmap(self.function)(points) > 0)

    def sample_cube(self, key: Array, n: int) -> Array:
        def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            trial, units, done = state
            proposal_key, coin_key = jax.random.split(jax.random.fold_in(key, trial))
            proposals = self.base.sample_cube(proposal_key, n)
            chance = lax.stop_gradient(jax.vmap(self.function)(self.place(proposals)) / self.bound)
            valid = (chance >= 0) & (chance <= 1)
            accept = ~done & ((jax.random.uniform(coin_key, (n,)) < chance) | ~valid)
            proposals = jnp.where(valid[:, None], proposals, jnp.nan)
            return trial + 1, jnp.where(accept[:, None], proposals, units), done | accept

        start = jnp.int32(0), jnp.full((n, self.cube_dim), jnp.nan, float), jnp.zeros(n, bool)
        return lax.while_loop(lambda state: ~state[2].all() & (state[0] < 10**6), attempt, start)[1]


class PushForward(Continuous):
    """The law of `phi(X)` for X drawn from a continuous `base`: a curve or a surface, for instance."""

    def __init__(self, base: Continuous, phi: Callable[[Array], Array]) -> None:
        if not isinstance(base, Continuous):
            raise TypeError("base must be a continuous distribution, such as Box; for others, use push_forward")
        self.base, self.phi, self.cube_dim = base, as_pytree(phi, "phi"), base.cube_dim
        self.dim = jax.eval_shape(self.place, jnp.zeros((1, base.cube_dim))).shape[1]

    def place(self, unit: Array) -> Array:
        return _checks.on_rows(self.phi, self.base.place(unit), "phi")

    def density(self, unit: Array) -> Array:
        return self.base.density(unit)

    def sample_cube(self, key: Array, n: int) -> Array:
        return self.base.sample_cube(key, n)


class Discrete(Distribution):
    """Atoms at `points`, of shape (atoms, dim): a point cloud, or the blocks of a block model.

    `masses` are equal by default, and are scaled to sum to one. Nodes are drawn with replacement.
    """

    def __init__(self, points: ArrayLike, masses: ArrayLike | None = None) -> None:
        self.points = _checks.matrix(points, "points", "(atoms, dim)")
        count, self.dim = self.points.shape
        self.masses = _checks.masses(jnp.ones(count, self.points.dtype) if masses is None else masses, count, "masses")

    def sample(self, key: Array, n: int) -> Array:
        """Draw n independent points, as an array of shape (n, dim)."""
        return self.points[self.sample_labels(key, n)]

    def sample_labels(self, key: Array, n: int) -> Array:
        return jax.random.choice(key, len(self.points), (n,), p=lax.stop_gradient(self.masses))


class Sampler(Distribution):
    """A user's distribution, of which only samples are known."""

    def __init__(self, draw: Callable[[Array, int], Array]) -> None:
        self.draw = as_pytree(draw, "distribution")
        shape = jax.eval_shape(lambda key: self.sample(key, 3), jax.random.key(0)).shape
        if len(shape) != 2 or shape[0] != 3:
            raise ValueError(f"distribution must sample an array of shape (n, dim), got {shape} for n = 3")
        self.dim, traced = shape[1], jax.jit(lambda key: self.sample(key, 64))
        first, second = (traced(jax.random.key(seed)) for seed in range(2))
        if _checks.is_concrete(first) and np.array_equal(first, second) and np.ptp(first, 0).any():
            raise ValueError(
                "distribution ignores its key, so all graphs would be equal; draw with jax.random, not NumPy"
            )

    def sample(self, key: Array, n: int) -> Array:
        return _checks.floating(self.draw(key, n))


def as_distribution(distribution: Any) -> Distribution:
    if isinstance(distribution, Distribution):
        return distribution
    if not hasattr(distribution, "sample"):
        return Sampler(distribution)
    if jax.tree_util.all_leaves([distribution]):
        return Sampler(distribution.sample)
    return Sampler(jax.tree_util.Partial(type(distribution).sample, distribution))
