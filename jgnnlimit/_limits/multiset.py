"""The limit of a general `Aggregation`: its function, handed one large and even sample of neighbours."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jgnnlimit._core.aggregation import apply_to_multisets
from jgnnlimit._core.program import Program, with_rows
from jgnnlimit._limits.method import Below, Method, Query, Table
from jgnnlimit._limits.points import Points
from jgnnlimit._limits.rules import MonteCarlo, sobol
from jgnnlimit._models.distribution_base import Atomic, Cube, Distribution
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._reductions.offers import offers

_PAIRS_PER_NEIGHBOR = 20  # A neighbour costs about this many pairs of a mean, as the function may sort them.


class Multiset(Method):
    """`count` neighbours, among which each point is listed `repeats` times."""

    def __init__(self, count: int, *, repeats: int = 1, seed: int = 0) -> None:
        self.count, self.repeats, self.seed = count, repeats, seed

    @classmethod
    def fitting(cls, factor: float) -> Self:
        return cls(max(int(2048 * factor), 64))

    def points(self, model: RandomGraphModel) -> Points:
        distinct, key = self.count // self.repeats, jax.random.key(self.seed)
        noise = None if model.noise is None else model.noise.sample(jax.random.fold_in(key, 1), distinct)
        sample = Points(_even_sample(model.distribution, distinct, self.seed), noise, jnp.ones(distinct))
        return jax.tree.map(self._repeated, sample)

    def tabulate(self, points: Points, sent: Array, query: Query, below: Below) -> tuple[Table, None]:
        tags = jax.random.bits(jax.random.key(self.seed), (self.count // self.repeats, 2), "uint32")
        return _Neighbors(points.latents, with_rows(sent, self.count), self._repeated(tags)), None

    def replicates(self, model: RandomGraphModel, program: Program) -> list[Self]:
        # A function with a limit sees only the empirical measure, so a smaller sample can be listed up to this size.
        return [self.replace(repeats=4, seed=seed) for seed in (1, 2, 3)]

    def size(self, model: RandomGraphModel) -> float:
        return self.count

    def cost(self, model: RandomGraphModel, program: Program, targets: float) -> float:
        return _PAIRS_PER_NEIGHBOR * self.count * targets

    def _repeated(self, rows: Array) -> Array:
        return jnp.concatenate([rows] * self.repeats)


def _even_sample(distribution: Distribution, size: int, seed: int) -> Array:
    """Equally weighted points that follow P more closely than independent ones do, where that is possible."""
    if offers(distribution, Cube) and not distribution.density_varies:
        return distribution.place(jnp.asarray(sobol(distribution.cube_dim, size, seed)))
    if not offers(distribution, Atomic):
        return MonteCarlo(size, seed=seed).nodes(distribution).latents  # type: ignore[arg-type]
    # This is systematic sampling: equally spaced quantiles, with one random offset.
    masses, quantiles = distribution.masses, (jnp.arange(size) + np.random.default_rng(seed).random()) / size
    index = jnp.searchsorted(jnp.cumsum(masses), quantiles * masses.sum()).clip(max=len(masses) - 1)
    index = jnp.where(masses[index] > 0, index, jnp.argmax(masses))  # Rounding may pick an atom without mass.
    if len(masses) <= size // 8:  # An atom too rare for a place of its own gets one, as it may set a maximum.
        places, rare = jnp.arange(len(masses)) * (size // len(masses)), (masses > 0) & (masses < 2 / size)
        index = index.at[places].set(jnp.where(rare, jnp.arange(len(masses)), index[places]))
    return distribution.points[index]


class _Neighbors(Table):
    def __init__(self, latents: Array, sent: Array, tags: Array) -> None:
        self.latents, self.sent, self.tags = latents, sent, tags

    def is_cheap(self, nesting: int) -> bool:
        return False

    def reduce(self, query: Query, below: Below) -> Array:
        return _apply(self, query)


@jax.jit
def _apply(table: _Neighbors, query: Query) -> Array:
    aggregation, connectivity, targets, operands, own_sent = query.with_equal_rows()
    edges = connectivity.to_sample(targets, table.latents, table.tags)
    return apply_to_multisets(edges, aggregation, table.sent, operands, own_sent).astype(aggregation.dtype)
