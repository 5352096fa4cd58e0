"""The built-in distributions P of the latent points, and those made from a user's function."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from jgnnlimit import _checks
from jgnnlimit._core.traced import Traced, is_analytic, stays_bounded, trace
from jgnnlimit._distributions.base import Atomic, Boxed, Continuous, Cube, Distribution, part_of, unit_masses
from jgnnlimit._pytree import as_pytree
from jgnnlimit._reductions.offers import offers

_LARGEST_DIM = 1 << 20


class Box(Continuous, Cube, Boxed):
    """The uniform distribution on the box with opposite corners `low` and `high`."""

    def __init__(self, low: Sequence[float], high: Sequence[float]) -> None:
        if not _checks.is_concrete(low, high):
            raise ValueError(
                "the corners of a Box are static, so they cannot be traced or have a derivative; "
                "use PushForward(Uniform(dim), lambda u: low + (high - low) * u)"
            )
        corners = np.atleast_1d(np.asarray(low, float)), np.atleast_1d(np.asarray(high, float))
        if corners[0].ndim != 1 or corners[0].shape != corners[1].shape or not corners[0].size:
            raise ValueError(f"low and high must both have shape (dim,), got {np.shape(low)} and {np.shape(high)}")
        if not (np.isfinite(corners).all() and (corners[0] < corners[1]).all()):
            raise ValueError("low and high must be finite, with low < high on every axis")
        _checks.resolvable(np.stack(corners), "the corners of the box")
        self.low, self.high = map(_Coordinates, corners)
        self.dim = self.cube_dim = self.intrinsic_dim = len(self.low)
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

    def __new__(cls, values: Iterable[float]) -> "_Coordinates":
        return super().__new__(cls, map(float, values))


class Uniform(Box):
    """The uniform distribution on the unit cube [0, 1]^dim."""

    def __init__(self, dim: int) -> None:
        dim = _checks.integer(dim, "dim", minimum=1, maximum=_LARGEST_DIM)
        super().__init__([0.0] * dim, [1.0] * dim)


class Sphere(Continuous, Cube):
    """The uniform distribution on the unit sphere of R^dim: a circle for dim = 2."""

    def __init__(self, dim: int) -> None:
        self.dim = _checks.integer(dim, "dim", minimum=2, maximum=_LARGEST_DIM)
        self.cube_dim, self.extent = (dim - 1, 2 * math.pi) if dim <= 3 else (dim, math.inf)
        self.intrinsic_dim = dim - 1

    def place(self, unit: Array) -> Array:
        if self.dim > 3:
            # A normal vector has a uniform direction. The offset keeps the cube's centre away from the vector 0.
            normal = ndtri(jnp.clip(unit, 1e-6, 1 - 1e-6)) + 1e-12
            return normal / jnp.linalg.norm(normal, axis=1, keepdims=True)
        circle = jnp.column_stack([jnp.cos(2 * jnp.pi * unit[:, 0]), jnp.sin(2 * jnp.pi * unit[:, 0])])
        if self.dim == 2:
            return circle
        # By Archimedes' theorem, the height 2u - 1 is uniform. The floor keeps the derivative finite at the poles.
        radius = jnp.sqrt(jnp.maximum(4 * unit[:, 1:] * (1 - unit[:, 1:]), 1e-30))
        return jnp.column_stack([circle * radius, 2 * unit[:, 1] - 1])

    def contains(self, points: Array) -> Array:
        return jnp.abs((points**2).sum(1) - 1) <= 8 * jnp.finfo(points.dtype).eps


class Density(Continuous, Cube):
    """The distribution with density proportional to `density(x)` with respect to a continuous `base`.

    Points are drawn by rejection, so `bound` must be at least the largest density. A point at which the density is
    above it, or negative, comes out as NaN.
    """

    density_varies = True

    def __init__(self, base: Distribution, density: Callable[[Array], Array], *, bound: float) -> None:
        if not offers(base, Cube):
            raise TypeError("base must be a continuous distribution, such as Box; to weigh atoms, use Discrete")
        self.base, self.function = base, as_pytree(density, "density")
        self.bound = _checks.positive(bound, "bound")
        self.dim, self.cube_dim, self.extent = base.dim, base.cube_dim, base.extent
        self.intrinsic_dim = base.intrinsic_dim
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

    def _argument(self, name: str) -> object:
        # The argument `density` is stored as `function`, because a method has its name.
        return self.function if name == "density" else super()._argument(name)

    def analytic(self) -> bool:
        return self.base.analytic() and is_analytic([_trace_at_a_point(self.function, self.dim).code])

    def _with_traced_parts(self, size: int) -> Distribution:
        return self.with_fields(base=self.base.traced(size), function=_trace_at_a_point(self.function, self.dim))

    def place(self, unit: Array) -> Array:
        return self.base.place(unit)

    def density(self, unit: Array) -> Array:
        return self.base.density(unit) * jax.vmap(self.function)(self.place(unit))

    def in_support(self, unit: Array) -> Array:
        return self.base.in_support(unit) & (jax.vmap(self.function)(self.place(unit)) > 0)

    def is_bounded(self) -> bool:
        return self.base.is_bounded()

    def contains(self, points: Array) -> Array:
        return self.base.contains(points) & (jax.vmap(self.function)(points) > 0)

    def sample_cube(self, key: Array, n: int) -> Array:
        """Rejection sampling: each round proposes n points for the rows still empty. After 10⁶ rounds they stay NaN."""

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


class PushForward(Continuous, Cube):
    """The law of `phi(X)` for X drawn from a continuous `base`: a curve or a surface, for instance."""

    def __init__(self, base: Distribution, phi: Callable[[Array], Array]) -> None:
        if not offers(base, Cube):
            raise TypeError("base must be a continuous distribution, such as Box; for others, use push_forward")
        self.base, self.phi, self.cube_dim = base, as_pytree(phi, "phi"), base.cube_dim
        self.dim = jax.eval_shape(self.place, jnp.zeros((1, base.cube_dim))).shape[1]
        self.density_varies, self.intrinsic_dim = base.density_varies, base.intrinsic_dim

    def analytic(self) -> bool:
        return self.base.analytic() and is_analytic([_trace_at_a_point(self.phi, self.base.dim).code])

    def _with_traced_parts(self, size: int) -> Distribution:
        return self.with_fields(base=self.base.traced(size), phi=_trace_at_a_point(self.phi, self.base.dim))

    def place(self, unit: Array) -> Array:
        return _checks.on_rows(self.phi, self.base.place(unit), "phi")

    def density(self, unit: Array) -> Array:
        return self.base.density(unit)

    def in_support(self, unit: Array) -> Array:
        return self.base.in_support(unit)

    def is_bounded(self) -> bool:
        return self.base.is_bounded() and stays_bounded([_trace_at_a_point(self.phi, self.base.dim).code])

    def sample_cube(self, key: Array, n: int) -> Array:
        return self.base.sample_cube(key, n)


def _trace_at_a_point(function: Callable[[Array], Array], dim: int) -> Traced:
    point = jax.ShapeDtypeStruct((dim,), jnp.result_type(float))
    return function if isinstance(function, Traced) else trace(function, point)


class Discrete(Distribution, Atomic):
    """Atoms at `points`, of shape (atoms, dim): a point cloud, or the blocks of a block model.

    `masses` are equal by default, and are scaled to sum to one. Nodes are drawn with replacement.
    """

    layout_dim = 1

    def __init__(self, points: Float[ArrayLike, "atoms dim"], masses: Float[ArrayLike, " atoms"] | None = None) -> None:
        self.points = _checks.matrix(points, "points", "(atoms, dim)")
        count, self.dim = self.points.shape
        self.intrinsic_dim = self.dim
        self.masses = _checks.masses(jnp.ones(count, self.points.dtype) if masses is None else masses, count, "masses")

    def sample(self, key: PRNGKeyArray, n: int) -> Float[Array, "n dim"]:
        return self.points[self.sample_labels(key, n)]

    def weighted_sample(self, key: Array, n: int) -> tuple[Array, Array]:
        labels = self.sample_labels(key, n)
        return self.points[labels], unit_masses(self.masses[labels])

    def sample_labels(self, key: Array, n: int) -> Array:
        return draw_labels(key, self.masses, n)

    def lay_out(self, units: Array) -> tuple[Array, Array]:
        index = part_of(units, len(self.masses))
        return self.points[index], self.masses[index] > 0

    def has_atoms(self) -> bool:
        return True


def draw_labels(key: Array, masses: Array, n: int) -> Array:
    """Draw n indices with the given probabilities, even those that a running sum of the masses would round away.

    Such tiny masses are drawn in two steps: a coin decides on their group, and a second draw picks one within it.
    """
    masses = lax.stop_gradient(masses)
    # The second bound keeps all tiny masses together under 1/16, however many there are.
    tiny = masses < min(4 * float(jnp.finfo(masses.dtype).eps), 1 / 16 / len(masses))

    def among(allowed: Array, key: Array, masses: Array) -> Array:
        """Draw by `masses`. An index that is not allowed moves to the nearest allowed one before it, or the first."""
        nearest = lax.cummax(jnp.where(allowed, jnp.arange(len(masses)), jnp.argmax(allowed)))
        return nearest[jax.random.choice(key, len(masses), (n,), p=masses)]

    coin_key, rare_key = jax.random.split(jax.random.fold_in(key, 2**31 - 3))
    rare = 1 - jax.random.uniform(coin_key, (n,), masses.dtype) <= jnp.sum(masses * tiny)
    return jnp.where(rare, among(tiny & (masses > 0), rare_key, masses * tiny), among(~tiny, key, masses))


class Sampler(Distribution):
    """A user's distribution, of which only samples are known."""

    def __init__(self, draw: Callable[[Array, int], Array]) -> None:
        self.draw = as_pytree(draw, "distribution")
        shape = jax.eval_shape(lambda key: self.sample(key, 3), jax.random.key(0)).shape
        if len(shape) != 2 or shape[0] != 3:
            raise ValueError(f"distribution must sample an array of shape (n, dim), got {shape} for n = 3")
        # Under jit, whatever NumPy draws is a constant. Only a single atom may give the same points for two keys.
        self.dim = self.intrinsic_dim = shape[1]
        compiled = jax.jit(lambda key: self.sample(key, 64))
        first, second = (compiled(jax.random.key(seed)) for seed in range(2))
        if _checks.is_concrete(first) and np.array_equal(first, second) and np.ptp(first, 0).any():
            raise ValueError(
                "distribution ignores its key, so all graphs would be equal; draw with jax.random, not NumPy"
            )

    def sample(self, key: Array, n: int) -> Array:
        return _checks.floating(self.draw(key, n))


def as_distribution(distribution: Any) -> Distribution:
    """A built-in distribution, a function `(key, n) -> (n, dim)`, or an object with such a `sample` method."""
    if isinstance(distribution, Distribution):
        return distribution
    is_data = type(distribution).__module__.startswith(("pandas", "trimesh"))  # Their `sample` takes no key.
    if not (callable(distribution) or (hasattr(distribution, "sample") and not is_data)):
        raise TypeError(
            f"distribution must be a built-in one or a function (key, n), got {type(distribution).__name__}; "
            "for an array of points use Discrete(points), and for a mesh Surface(vertices, faces)"
        )
    if not hasattr(distribution, "sample"):
        return Sampler(distribution)
    if jax.tree_util.all_leaves([distribution]):  # The object is no pytree, so it has no arrays to keep as leaves.
        return Sampler(distribution.sample)
    return Sampler(jax.tree_util.Partial(type(distribution).sample, distribution))
