"""The support of a model, laid out on a cube so that it can be searched."""

import itertools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jgnnlimit._core.program import Program
from jgnnlimit._core.traced import stays_bounded
from jgnnlimit._limits.points import Points
from jgnnlimit._limits.rules import sobol
from jgnnlimit._models.distribution_base import Atomic, Cube, Distribution
from jgnnlimit._models.mixtures import Mixture
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._reductions.offers import offers


def cube_dim(distribution: Distribution | None) -> int | None:
    """The dimension of the cube on which the support is laid out, or None if only samples are known."""
    if distribution is None:
        return 0
    if offers(distribution, Cube):
        return distribution.cube_dim
    if offers(distribution, Mixture):
        dims = [cube_dim(part) for part in distribution.parts]
        return None if None in dims else 1 + max(filter(None, dims))  # The extra coordinate picks the part.
    return 1 if offers(distribution, Atomic) else None


def search_dim(model: RandomGraphModel) -> int | None:
    latent, noise = cube_dim(model.distribution), cube_dim(model.noise)
    return None if latent is None or noise is None else latent + noise


def part_of(units: Array, count: int) -> Array:
    """The first coordinate picks one of `count` atoms, or parts of a mixture."""
    return jnp.minimum((units[:, 0] * count).astype("int32"), count - 1)


def _place(distribution: Distribution, units: Array) -> tuple[Array, Array]:
    if offers(distribution, Cube):
        units = units[:, : distribution.cube_dim]
        # A step inwards keeps the boundary points at which a density falls to zero.
        return distribution.place(units), distribution.in_support(lax.stop_gradient(units) * (1 - 2e-6) + 1e-6)
    assert offers(distribution, Atomic) or offers(distribution, Mixture)
    index = part_of(units, len(distribution.masses))
    if offers(distribution, Atomic):
        return distribution.points[index], distribution.masses[index] > 0
    points, inside = map(jnp.stack, zip(*(_place(part, units[:, 1:]) for part in distribution.parts), strict=True))
    rows = jnp.arange(len(units))
    return points[index, rows], inside[index, rows] & (distribution.masses[index] > 0)


def place(model: RandomGraphModel, units: Array, margin: ArrayLike = 0.0) -> Points:
    """The points at these places of the cube, kept `margin` from its faces. Those in the support have mass 1."""
    margin = jnp.asarray(margin, units.dtype)
    # The gradient passes straight through the clip, so that a climb can still leave a face.
    units = units + lax.stop_gradient(jnp.clip(units, margin, 1 - margin) - units)
    latents, inside = _place(model.distribution, units)
    if model.noise is None:
        return Points(latents, None, inside.astype(units.dtype))
    noise, possible = _place(model.noise, units[:, cube_dim(model.distribution) :])
    return Points(latents, noise, (inside & possible).astype(units.dtype))


def contains(distribution: Distribution, points: Array) -> Array:
    """Whether latent points are known to lie in the support of a continuous distribution."""
    if offers(distribution, Mixture):
        inside = [
            contains(part, points) & (mass > 0)
            for part, mass in zip(distribution.parts, distribution.masses, strict=True)
        ]
        return jnp.stack(inside).any(0)
    return distribution.contains(points) if offers(distribution, Cube) else jnp.zeros(len(points), bool)


def may_be_unbounded(model: RandomGraphModel, program: Program) -> bool:
    """Whether some value may grow without bound towards the edge of the support."""
    bounded_support = model.distribution.is_bounded() and (model.noise is None or model.noise.is_bounded())
    return not (bounded_support and stays_bounded(program.codes))


def corner_count(dim: int, size: int) -> int:
    return min(2**dim, size // 2)


def cover(dim: int, size: int, shift: ArrayLike = 0) -> Array:
    """Points of the closed cube: its centre, Sobol points stretched so that many land on faces, and its corners."""
    stretch, direction = min(0.25, size ** (-1 / dim)), np.random.default_rng(0).random(dim)
    points = (jnp.asarray(sobol(dim, size, 0)) + shift * jnp.asarray(direction)) % 1
    points = jnp.clip(points * (1 + 2 * stretch) - stretch, 0, 1)
    every_corner = corner_count(dim, size) == 2**dim
    corners = jnp.array(list(itertools.product((0, 1), repeat=dim))) if every_corner else points[size // 2 :].round()
    # The barrier stops XLA from computing what depends on this large constant while it compiles.
    return lax.optimization_barrier(jnp.vstack([jnp.full(dim, 0.5, float), points[: size - len(corners) - 1], corners]))
