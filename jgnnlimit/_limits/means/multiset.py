"""The limit of a general `Aggregation`: its function, handed one large and even sample of neighbours."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jgnnlimit._core.aggregation import apply_to_multisets
from jgnnlimit._core.program import Program, Step, with_rows
from jgnnlimit._distributions.base import Atomic, Cube, Distribution
from jgnnlimit._limits.means.rules import MonteCarlo, sobol
from jgnnlimit._limits.points import Connectivity, Points
from jgnnlimit._limits.solution import Method, Nodes, Query, Solution, Table
from jgnnlimit._limits.status.causes import Cause, Status, overall, worst
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._reductions.offers import offers

_PAIRS_PER_NEIGHBOR = 20  # A neighbour costs about this many pairs of a mean, as the function may sort them.
_FEWEST_NEIGHBORS = 16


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

    def tabulate(self, solution: Solution, step: Step, sources: Nodes) -> Table:
        (sent,), inherited = solution.run(sources, step.inputs[:1]), overall(solution.status(sources, step.inputs[0]))
        tags = jax.random.bits(jax.random.key(self.seed), (self.count // self.repeats, 2), "uint32")
        counts_edges = sources.with_status and solution.model.edges is not None
        neighbors = sources.points.latents, with_rows(sent, self.count), self._repeated(tags)
        return _Neighbors(*neighbors, inherited, counts_edges)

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
    def __init__(self, latents: Array, sent: Array, tags: Array, inherited: Status, counts_edges: bool) -> None:
        self.latents, self.sent, self.tags = latents, sent, tags
        self.inherited, self.counts_edges = worst([inherited]), counts_edges

    @property
    def has_status(self) -> bool:
        return self.counts_edges or self.inherited is not None

    def answer(self, query: Query, solution: Solution, *, with_status: bool) -> tuple[Array, Status]:
        too_few = (
            _too_few(self.latents, query.connectivity, query.targets) if with_status and self.counts_edges else None
        )
        return _apply(self.latents, self.sent, self.tags, query), worst([too_few, self.inherited])


@jax.jit
def _apply(latents: Array, sent: Array, tags: Array, query: Query) -> Array:
    aggregation, connectivity, targets, operands, own_sent = query.with_equal_rows()
    edges = connectivity.to_sample(targets, latents, tags)
    return apply_to_multisets(edges, aggregation, sent, operands, own_sent).astype(aggregation.dtype)


@jax.jit
def _too_few(latents: Array, connectivity: Connectivity, targets: Array) -> Array:
    """Under Bernoulli edges, only a share of the sample is joined to a target."""
    ones = jnp.ones_like(latents[:, :1])
    edges = connectivity.to_measure(targets, latents, ones[:, 0])
    expected = edges.sums(ones)[:, 0]
    return Cause.FEW_POINTS * jnp.where(expected > 0, expected < _FEWEST_NEIGHBORS, edges.joins_own_place())
