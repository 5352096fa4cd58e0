"""Suprema over a fixed pool: the atoms, which is exact, or samples, when nothing else is known."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jgnnlimit._core.program import Program, Step
from jgnnlimit._distributions.base import Atomic
from jgnnlimit._limits.points import Points
from jgnnlimit._limits.solution import Nodes, Solution
from jgnnlimit._limits.status.causes import Cause, Status
from jgnnlimit._limits.suprema.base import Supremum
from jgnnlimit._limits.suprema.support import search_dim
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._reductions.offers import offers

_SAMPLES = 1 << 14


class Atoms(Supremum):
    @classmethod
    def fitting(cls, model: RandomGraphModel, program: Program, factor: float) -> Self | None:
        return cls() if offers(model.distribution, Atomic) and model.noise is None else None

    def points(self, model: RandomGraphModel) -> Points:
        assert offers(model.distribution, Atomic)
        return Points(model.distribution.points, None, model.distribution.masses)

    def fewest_points(self, model: RandomGraphModel, program: Program, step: Step) -> float:
        return 0

    def size(self, model: RandomGraphModel) -> float:
        return len(self.points(model).latents)


class Samples(Supremum):
    """`count` samples, of which the first `share` are used. All replicates have one shape, and so share their code."""

    def __init__(self, count: int, share: float = 1.0, seed: int = 0) -> None:
        self.count, self.share, self.seed = count, share, seed

    @classmethod
    def fitting(cls, model: RandomGraphModel, program: Program, factor: float) -> Self | None:
        return cls(max(int(_SAMPLES * factor), 64)) if search_dim(model) is None else None

    def points(self, model: RandomGraphModel) -> Points:
        key = jax.random.key(0x6A676E6E)  # An arbitrary seed, which a user's graphs are unlikely to share.
        latents, noise = model.draw_nodes(jax.random.fold_in(key, self.seed), self.count)
        return Points(latents, noise, (jnp.arange(self.count) < self.share * self.count).astype(latents.dtype))

    def replicates(self, model: RandomGraphModel, program: Program) -> list[Self]:
        # The gap to the supremum shrinks slowly, so only far smaller samples show its size.
        return [self.replace(share=4.0**-seed, seed=seed) for seed in (1, 2, 3)]

    def doubt(self, solution: Solution, step: Step) -> Status:
        samples = Nodes(self.replace(count=_SAMPLES).points(solution.model))  # Fewer samples do not show a tail.
        return Cause.EDGE * _keeps_growing(solution.run(samples, step.inputs[:1])[0])

    def size(self, model: RandomGraphModel) -> float:
        return self.count


@jax.jit
def _keeps_growing(sent: Array) -> Array:
    """Whether some channel's extremes keep growing with the sample, as they do in an unbounded tail.

    The 1024th, 128th and 16th largest values are about the maxima of three samples, each eight times the one before.
    """
    ordered = jnp.sort(jnp.hstack([sent, -sent]), 0)
    low, middle, high = (ordered[-min(rank, len(sent))] for rank in (1024, 128, 16))
    # Growth counts if it is more than rounding, and a noticeable share of the way from the median.
    rounding = 100 * jnp.finfo(sent.dtype).eps * jnp.abs(middle)
    negligible = jnp.maximum(rounding, 1e-2 * (middle - ordered[len(sent) // 2]))
    return (high - middle > jnp.maximum(0.7 * (middle - low), negligible)).any()
