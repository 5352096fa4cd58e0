"""The limit of eigenvectors: the eigenfunctions of (T f)(x) = ∫ W(x, y) f(y) dP(y).

On a rule with masses p, the symmetric matrix √p W √p has the eigenvectors √p φ. Nyström's formula φ = T φ / λ extends
them to any x, so the table is that of a plain integral of φ / λ.

The sign of φ is not determined if its mean product with the signal is 0, nor the basis if an eigenvalue is repeated.
Graphs then choose at random. `other_choices` are as good as the table's own, and show whether the network minds.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jgnnlimit._core.aggregation import AggregationOp, has_loops
from jgnnlimit._core.eigenvectors import Operator, leading, resolution, signed
from jgnnlimit._core.program import with_rows
from jgnnlimit._limits.means.integral import Integral
from jgnnlimit._limits.points import Connectivity, Points
from jgnnlimit._limits.solution import Query, Solution
from jgnnlimit._limits.status.causes import Status
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._numerics import constant, divide, namespace

_MARGIN = 10  # A mean or a gap counts as 0 unless it is so many times its own error.


class Spectrum(NamedTuple):
    """It holds k + 1 eigenfunctions, as the last eigenvalue that is asked for may be repeated by the next."""

    values: Array
    means: Array  # Of φ times the signal, relative to the signal's size.
    sent: Array  # (sources, k + 1): φ / λ, times the scale of each source.


class Eigenfunctions(Integral):
    spectrum: Spectrum

    def solved(self, model: RandomGraphModel, operation: AggregationOp, masses: Array, draws: Array) -> Self:
        """The table of k eigenfunctions, from that of the scale and the signal. `draws` are those before any mean."""
        connectivity = Connectivity(model, operation)
        loops = connectivity.weights == "drawn" and has_loops(operation.view, model.self_loops)
        spectrum, sent = _spectrum(connectivity, self.sources, self.sent, masses, draws, operation.width, loops)
        return self.with_fields(spectrum=spectrum, sent=sent)

    def answer(self, query: Query, solution: Solution, *, with_status: bool) -> tuple[Array, Status]:
        as_integral = dataclasses.replace(query.aggregation, reduce="all_pairs")
        return super().answer(query._replace(aggregation=as_integral), solution, with_status=with_status)

    @property
    def has_failed(self) -> Any:
        values = constant(self.spectrum.values)
        return ~(values[-2] > resolution(values))

    def other_choices(self, replicates: Sequence["Eigenfunctions"]) -> Iterator["Eigenfunctions"]:
        """For each eigenfunction, the table with its other sign or basis, or if it has none, with its rounding."""
        spectra = constant([table.spectrum for table in (self, *replicates)])
        own = spectra[0]
        xp, k, rounding = namespace(spectra), len(own.values) - 1, resolution(own.values)
        gaps, means = xp.stack([-xp.diff(each.values) for each in spectra]), xp.stack([each.means for each in spectra])
        is_repeated = gaps[0] <= rounding + _MARGIN * abs(gaps - gaps[0]).max(0)
        # Rounding moves an eigenvector by its ratio to the distance from the nearest other eigenvalue, or from 0.
        distances = xp.where(is_repeated, np.inf, gaps[0])
        blur = rounding / xp.minimum(xp.minimum(distances, xp.append(np.inf, distances[:-1])), own.values[:k])
        lacks_sign = means[0, :k] <= blur + _MARGIN * abs(means - means[0]).max(0)[:k]
        for j, (axis, following) in enumerate(zip(np.eye(k + 1), np.eye(k + 1)[1:], strict=False)):
            # A reflection in the plane of two eigenfunctions, at an angle that no network is likely to prefer.
            normal = xp.where(is_repeated[j], np.cos(1) * axis + np.sin(1) * following, axis)
            strength = xp.where(is_repeated[j] | lacks_sign[j], 2, blur[j] / 4)
            sent = own.sent - strength * (own.sent * normal).sum(1, keepdims=True) * normal
            yield self.with_fields(sent=jax.device_put(sent[:, :k].astype(own.sent.dtype)))


@functools.partial(jax.jit, static_argnames=("k", "loops"))
def _spectrum(
    connectivity: Connectivity, sources: Points, sent: Array, draw_masses: Array, draws: Array, k: int, loops: bool
) -> tuple[Spectrum, Array]:
    (latents, _, masses), (scale, signal) = sources, jnp.split(sent, 2, 1)
    size = (draw_masses * with_rows(jnp.abs(draws[:, 1]), len(draw_masses))).sum()
    roots = jnp.where(masses > 0, jnp.sqrt(jnp.where(masses > 0, masses, 1)), 0)[:, None]
    with jax.default_matmul_precision("highest"):
        edges = connectivity.to_measure(latents, latents, jnp.ones_like(masses))
        values, vectors = leading(Operator(edges, roots * scale), k, k + 1)
    if loops:  # Once normalised, each node that hears only its loop has the eigenvalue 1, which no mass shows.
        is_alone = (edges.sums(roots) == 0) & (roots > 0)
        values *= jnp.where(is_alone.any() & (scale != 1).any(), jnp.nan, 1)
    vectors, means = signed(vectors, roots * signal)
    sent = divide(scale * vectors, roots * values)
    # On graphs, the eigenvalues of the noise lie around 0. They outrank a negative one, and their vectors never settle.
    has_limit = values[k - 1] > resolution(values)
    return Spectrum(values, divide(means, size), sent), sent[:, :k] * jnp.where(has_limit, 1, jnp.nan)
