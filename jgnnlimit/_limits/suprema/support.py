"""The support of a model, laid out on a cube so that it can be searched."""

import itertools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jgnnlimit._limits.means.rules import sobol
from jgnnlimit._limits.points import Points
from jgnnlimit._models.models import RandomGraphModel


def search_dim(model: RandomGraphModel) -> int | None:
    """The dimension of the cube for a traced model's latent points and noise, or None if only samples are known."""
    latent, noise = model.distribution.layout_dim, 0 if model.noise is None else model.noise.layout_dim
    return None if latent is None or noise is None else latent + noise


def place(model: RandomGraphModel, units: Array, margin: ArrayLike = 0.0) -> Points:
    """The points at these places of the cube, kept `margin` from its faces. Those in the support have mass 1."""
    margin = jnp.asarray(margin, units.dtype)
    # The gradient passes straight through the clip, so that a climb can still leave a face.
    units = units + lax.stop_gradient(jnp.clip(units, margin, 1 - margin) - units)
    latents, inside = model.distribution.lay_out(units)
    if model.noise is None:
        return Points(latents, None, inside.astype(units.dtype))
    noise, possible = model.noise.lay_out(units[:, model.distribution.layout_dim :])
    return Points(latents, noise, (inside & possible).astype(units.dtype))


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
