"""Kernel sums in linear time, for the Gaussian kernel on a box.

Along one axis exp(-(s - t)²) = Σ_k φ_k(s) φ_k(t), and the terms fall off faster than geometrically. Products of one
φ for each axis expand the kernel, and those below the dtype's rounding are dropped. The φ_k are the kernel's
eigenfunctions on Chebyshev nodes. With Φ the matrix of the products, all the sums are Φ(targets)ᵀ Φ(sources) m.

The error is absolute, so a target whose own sum is small may get few correct digits. The same expansion, applied to
|m|, finds those targets, and the caller computes them again exactly.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgnnlimit._reductions import tiles
from jgnnlimit._reductions.offers import Gaussian, Kernel, offers

SMALLEST_PROBLEM = 4096**2  # Up to this many pairs, tiles take less time than compiling the expansion.
_LARGEST_RANK = 8192
_RUN = 272  # Sources in one matrix product. It is no power of two, for the reason given in `tiles`.
# The expansion errs by up to 5 eps Σ_j |m_j| in float32, wherever the node lies. That is under 10⁻⁴ of the node's own
# Σ_j w_ij |m_j| if the latter is at least this share of the former.
_SMALLEST_SHARE = 1 / 128
_OWN_ERROR = 5  # Near w = 1 the error is this many times larger, and taking a node's own term out leaves it behind.


class Basis(NamedTuple):
    side: float
    coefficients: np.ndarray  # Chebyshev coefficients of the φ_k, on an interval of length `side`.
    orders: np.ndarray  # (rank, dim): which φ_k each term takes on each axis.


def basis_for(kernel: Kernel, side: float | None, targets: Array, sources: Array) -> Basis | None:
    """The expansion, if there is one that is cheaper than tiles."""
    scale, pairs = kernel.scale if offers(kernel, Gaussian) else None, len(targets) * len(sources)
    if side is None or not isinstance(scale, float) or pairs <= SMALLEST_PROBLEM or side > 25 * scale:
        return None
    basis = _basis(side, scale, sources.shape[1], float(jnp.finfo(jnp.result_type(targets, sources)).eps))
    return basis if basis and 3 * len(basis.orders) * (len(targets) + len(sources)) < pairs else None


@functools.cache
def _basis(side: float, scale: float, dim: int, eps: float) -> Basis | None:
    """Compute the expansion, or return None if it has too many terms. Lengths are in the units of the points."""
    # The degree that reaches the rounding of float32 or of float64 grows linearly with the side over the scale.
    degree = int((10 if eps > 1e-10 else 17) + (4 if eps > 1e-10 else 6.5) * side / scale)
    nodes = np.cos(np.pi * (np.arange(degree) + 0.5) / degree)
    eigenvalues, vectors = np.linalg.eigh(np.exp(-(((nodes[:, None] - nodes) * side / 2 / scale) ** 2)))
    functions = (vectors * np.sqrt(np.maximum(eigenvalues, 0)))[:, ::-1]
    peaks = (functions**2).max(0)
    # Products are built one axis at a time, and dropped as soon as their peak falls below the rounding.
    orders, term_peaks = np.zeros((1, 0), int), np.ones(1)
    for _ in range(dim):
        term, order = np.nonzero(np.outer(term_peaks, peaks) > max(eps / 4, 1e-15))
        orders, term_peaks = np.column_stack([orders[term], order]), term_peaks[term] * peaks[order]
        if len(orders) > _LARGEST_RANK:
            return None
    return Basis(side, np.polynomial.chebyshev.chebfit(nodes, functions[:, : orders.max() + 1], degree - 1), orders)


def sums(basis: Basis, targets: Array, sources: Array, terms: Array, *, skip_self: bool) -> tuple[Array, Array]:
    """Σ_j W(x_i, y_j) terms_j, and which targets it may be wrong for: all, if the points leave the box."""
    low = lax.stop_gradient(jnp.minimum(targets.min(0), sources.min(0)))
    high = lax.stop_gradient(jnp.maximum(targets.max(0), sources.max(0)))
    fits = jnp.all(high - low <= basis.side * (1 + 1e-6))
    size = max(tiles.tile_sizes().targets * tiles.tile_sizes().sources // len(basis.orders), 256)

    def features(points: Array) -> Array:
        """Φ at these points, of shape (rank, points), by the recurrence of the Chebyshev polynomials."""
        unit = jnp.where(fits, (points - low - (high - low) / 2).T * (2 / basis.side), 0)
        chebyshev = [jnp.ones_like(unit), unit]
        while len(chebyshev) < len(basis.coefficients):
            chebyshev.append(lax.optimization_barrier(2 * unit * chebyshev[-1] - chebyshev[-2]))
        per_axis = jnp.einsum("pk,pdn->dkn", basis.coefficients.astype(unit.dtype), jnp.stack(chebyshev))
        return functools.reduce(jnp.multiply, [axis[k] for axis, k in zip(per_axis, basis.orders.T, strict=True)])

    def with_magnitudes(terms: Array) -> Array:
        return jnp.hstack([terms, jnp.abs(lax.stop_gradient(terms))])

    def tile_moments(part: tuple[Array, Array]) -> tuple[Array, Array]:
        """For a tile of sources and their terms m: Φ m beside Φ |m|, and Σ |m|."""
        points, terms = part
        # A matrix product adds its terms one by one, which loses digits in a long sum. So it takes short runs.
        features_by_run = features(points).reshape(len(basis.orders), -1, _RUN)
        runs = jnp.einsum("krn,rnc->rkc", features_by_run, tiles.split(with_magnitudes(terms), _RUN))
        return runs.sum(0), jnp.abs(lax.stop_gradient(terms)).sum(0)

    size = -(-tiles.balanced(len(sources), size) // _RUN) * _RUN
    parts = tiles.split(sources, size), tiles.split(terms, size, fill="constant")
    moments, totals = (array.sum(0) for array in lax.map(jax.checkpoint(tile_moments), parts))

    def evaluate(part: tuple[Array, Array | None]) -> tuple[Array, Array]:
        values, magnitudes = jnp.split(features(part[0]).T @ moments, 2, 1)
        own = 0 if part[1] is None else part[1]
        inaccurate = magnitudes - jnp.abs(own) < _SMALLEST_SHARE * (totals + _OWN_ERROR * jnp.abs(own))
        return values - own, inaccurate.any(1)

    values, inaccurate = tiles.map_tiles(jax.checkpoint(evaluate), (targets, terms if skip_self else None), size)
    return values, inaccurate | ~fits | jnp.isinf(totals).any()
