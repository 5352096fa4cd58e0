"""Draws of the noise at the nodes of a rule, balanced so that they err far less than independent ones.

Few atoms are listed in full, and a mixture is drawn part by part. In low dimension each node gets a run of Sobol
points. In high dimension it gets antithetic normal vectors, rescaled to have the exact covariance.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtr, ndtri

from jgnnlimit import _checks
from jgnnlimit._distributions.base import Atomic, Cube, Distribution, unit_masses
from jgnnlimit._distributions.mixtures import Mixture, Normal
from jgnnlimit._limits.means.rules import sobol
from jgnnlimit._limits.points import Points
from jgnnlimit._reductions.offers import offers

_SOBOL_DIMS = 12  # In more dimensions, matching moments gains more than Sobol points do.
# `_balanced_draws` warps only from so many draws at a node. Fewer draws mean many nodes, whose errors differ anyway.
_WARPED_COPIES = 1024


def with_noise(nodes: Points, noise: Distribution | None, copies: int, seed: int) -> Points:
    """Split each node's mass among about `copies` draws of the noise."""
    if noise is None:
        return nodes
    return _split(nodes, *_balanced_draws(noise, len(nodes.latents), copies, seed))


@jax.jit
def _split(nodes: Points, values: Array, shares: Array) -> Points:
    return Points(nodes.latents, values.reshape(-1, values.shape[-1]), (nodes.masses[:, None] * shares).ravel())


def _balanced_draws(noise: Distribution, nodes: int, copies: int, seed: int) -> tuple[Array, Array]:
    """About `copies` values for each node, of shape (nodes, copies, dim), and their shares of the node.

    The limit takes seed 0, and its replicates 1, 2 and up. If the integrand jumps at a quantile p of one coordinate,
    every scramble of N Sobol points puts ⌊Np⌋ or ⌈Np⌉ of them below the jump, so all seeds may err alike. A replicate
    therefore warps its points a little, from u to u + warp · u (1 - u), and weighs them by the Jacobian of that map.
    """
    return _draws(noise, nodes, copies, seed, 0.02 * seed * (copies >= _WARPED_COPIES))


def _draws(noise: Distribution, nodes: int, copies: int, seed: int, warp: float) -> tuple[Array, Array]:
    if offers(noise, Mixture):
        # Sobol points need a power of two, so `copies` is divided by the number of parts rounded up to such a power.
        each = max(copies >> (len(noise.parts) - 1).bit_length(), 2)
        parts = [_draws(part, nodes, each, 31 * seed + k + 1, warp) for k, part in enumerate(noise.parts)]
        scaled = [mass * share for mass, (_, share) in zip(noise.masses, parts, strict=True)]
        return jnp.concatenate([values for values, _ in parts], 1), jnp.concatenate(scaled, 1)
    if offers(noise, Atomic) and len(noise.points) <= copies:
        return jnp.tile(noise.points, (nodes, 1, 1)), jnp.tile(noise.masses, (nodes, 1))
    if not offers(noise, Cube) or (noise.density_varies and not offers(noise, Normal)):
        values, ones = noise.weighted_sample(_key(seed), nodes * copies)
        return values.reshape(nodes, copies, -1), ones.reshape(nodes, copies) / copies
    if noise.cube_dim > _SOBOL_DIMS:
        # A group spans several nodes if one has too few pairs for a well-conditioned covariance.
        group = max(copies // 2, 4 * noise.cube_dim, 512)
        return _in_opposite_pairs(noise, _matched_normals(seed, nodes * copies // 2, noise.cube_dim, group), copies)
    runs = _sobol_runs(noise.cube_dim, nodes, copies, seed)
    units = jnp.asarray(runs + warp * runs * (1 - runs)).reshape(-1, noise.cube_dim).clip(1e-7, 1 - 1e-7)
    values = noise.mean + noise.scale * ndtri(units) if offers(noise, Normal) else noise.place(units)
    shares = (1 + warp * (1 - 2 * runs)).prod(2)
    shares = jnp.asarray(shares / shares.sum(1, keepdims=True), values.dtype)
    if not (offers(noise, Normal) or _checks.is_concrete(noise)):  # A mesh's vertices move the masses of its faces.
        shares *= unit_masses(noise.density(units)).reshape(nodes, copies)
    return values.reshape(nodes, copies, -1), shares


def _key(seed: int) -> Array:
    return jax.random.fold_in(jax.random.key(seed), 0x6E6F6973)  # An arbitrary number sets it apart from other keys.


def _sobol_runs(dim: int, nodes: int, copies: int, seed: int) -> np.ndarray:
    """For each node a run of the sequence, which is balanced by itself; so are the runs of 2, 4, ... adjacent nodes.

    In their plain order, the runs would share digits with a rule's own Sobol points, and a whole region of P would get
    the same part of the noise. So the halves of every block of runs are swapped at random.
    """
    bits, rng = (nodes - 1).bit_length(), np.random.default_rng(seed)
    order = index = np.arange(nodes)
    for bit in range(bits):  # A coin for each block of 2^(bit + 1) runs flips this bit, which swaps the block's halves.
        order = order ^ (rng.integers(2, size=1 << (bits - bit - 1))[index >> (bit + 1)] << bit)
    return sobol(dim, 1 << (bits + (copies - 1).bit_length()), seed + 1).reshape(1 << bits, -1, dim)[order, :copies]


def _matched_normals(seed: int, count: int, dim: int, group: int) -> np.ndarray:
    """Normal vectors, of which each `group` has exactly the covariance that it should."""
    normals = np.random.default_rng(seed).standard_normal((-(-count // group), group, dim), jnp.result_type(float))
    roots = np.linalg.cholesky(normals.mT @ normals / group)
    return (normals @ np.linalg.inv(roots).mT).reshape(-1, dim)[:count]


@functools.partial(jax.jit, static_argnames="copies")
def _in_opposite_pairs(noise: Cube, normals: Array, copies: int) -> tuple[Array, Array]:
    """The draws that these standard normal vectors and their negatives stand for, so odd moments are exact."""
    normals = lax.optimization_barrier(normals)  # Or XLA would compute with this large constant while it compiles.
    standard = jnp.stack([normals, -normals], 1).reshape(-1, normals.shape[1])
    values = noise.mean + noise.scale * standard if offers(noise, Normal) else noise.place(ndtr(standard))
    values = values.reshape(-1, copies, values.shape[1])
    return values, jnp.full(values.shape[:2], 1 / copies, values.dtype)
