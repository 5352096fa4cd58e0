"""Compare a limit with a large sample from the model's own sampler, which sees what all of a rule's nodes can miss.

The first layer's integrands are evaluated on the sample, for a few targets. If the rule's integrals differ from the
sample's means by more than chance explains, the rule misses a narrow part of P, W or the signal. The same sample shows
heavy tails, by Hill's estimator, and a kernel that leaves [0, 1] on rare points.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jgnnlimit import _checks
from jgnnlimit._core.aggregation import over_own_loop
from jgnnlimit._core.program import Program, Step, Values, with_rows
from jgnnlimit._graphs.kernels import gram
from jgnnlimit._limits.clouds import pointwise_fault
from jgnnlimit._limits.driver import Methods
from jgnnlimit._limits.integration import Integration
from jgnnlimit._limits.points import Points, as_targets
from jgnnlimit._limits.rules import placed
from jgnnlimit._limits.solution import Solution
from jgnnlimit._models.distribution_base import Atomic, Boxed, Cube
from jgnnlimit._models.distributions import Density
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._reductions.offers import BuiltIn, Kernel, offers
from jgnnlimit._reductions.tiles import take

_SAMPLES = 1 << 16
_BLOCK = 4096  # The sample is evaluated so many points at a time.
_TARGETS, _CHANNELS = 16, 16  # Integrals are compared at so many targets, and in at most so many channels.
_TRIALS = 1 << 20  # A `Density` is sampled from batches of so many proposals.
_EVEN_DENSITY = 64  # If no proposal weighs so many times the average, one batch is enough. Otherwise there are 12.
_EXTREME_POINTS = 64  # W is checked among so many points with the largest W, the smallest W, and the largest W(y, y).
# A mean exists if the tail index is above 1. From 32 values, Hill's estimate errs by about 1 / √32 of the index.
_FINITE_MEAN_INDEX = 1.15


@dataclasses.dataclass(frozen=True)
class Findings:
    notes: tuple[str, ...] = ()
    misses_part: bool = False  # Whether the rule misses a part of P that the sample hits.
    has_heavy_tails: bool = False


class _Integrands(NamedTuple):
    """The factors of the functions whose integrals are compared, with one row for each point."""

    weights: np.ndarray  # W to a few targets, and in the last column to the point itself.
    messages: np.ndarray  # The first layer's messages.
    others: np.ndarray  # The signal, and the point's coordinates.


@jax.jit
def _evaluate(program: Program, kernel: Kernel, targets: Array, points: Points) -> _Integrands:
    def weights(y: Array) -> Array:
        return _checks.floating(jnp.append(jax.vmap(lambda x: kernel(x, y))(targets), kernel(y, y)))

    rows = len(points.latents)
    collected = [jnp.zeros((rows, 1))]  # The zeros leave something to stack if the first layer has no aggregation.

    def collect_message(step: Step, values: Values) -> Array:
        """Keep the message that each point would send to itself, and pass it on as the aggregation's result.

        One message cannot stand for a pooling or a general `Aggregation`, so an arbitrary constant is passed on there.
        """
        aggregation, (sent, *operands) = step.operation, (values[index] for index in step.inputs)
        collected.append(over_own_loop(aggregation, with_rows(sent, rows), operands, jnp.ones(rows)))
        has_result = not aggregation.is_pooling and aggregation.reduce != "apply"
        return collected[-1] if has_result else jnp.full((1, aggregation.width), 0.5)

    # The first layer's output is asked for only so that its aggregations run.
    signal, _ = program.run(program.outputs[:2], points.as_inputs(), collect_message)
    signal, messages = with_rows(signal, rows)[:, :_CHANNELS], jnp.hstack(collected)[:, :_CHANNELS]
    return _Integrands(jax.vmap(weights)(points.latents), messages, jnp.hstack([signal, points.latents[:, :_CHANNELS]]))  # type: ignore[arg-type]


class _CheckSample:
    def __init__(self, program: Program, model: RandomGraphModel) -> None:
        self.program, self.model = program, model
        self.points, self.masses = _sample(model)
        self.integrands = self.evaluate(self.points)

    def evaluate(self, points: Points) -> _Integrands:
        """The integrands at these points, in blocks of one size, which is compiled once."""
        count, targets = len(points.latents), as_targets(self.model, self.points.latents[:_TARGETS])
        blocks = [np.minimum(np.arange(start, start + _BLOCK), count - 1) for start in range(0, count, _BLOCK)]
        points = jax.tree.map(np.asarray, Points(points.latents, points.noise))
        parts = [_evaluate(self.program, self.model.kernel, targets, take(points, block)) for block in blocks]
        return _Integrands(*(np.concatenate(columns)[:count].astype(float) for columns in zip(*parts, strict=True)))

    def integrals(self, integrands: _Integrands, masses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each target and channel, the sums under `masses` of W times the channel, and of that product's square.

        A last target has W = 1, which gives the channels' plain means. A last channel is 1, which gives the degrees.
        """
        weights = np.column_stack([integrands.weights[:, :-1], np.ones(len(masses))])
        channels = np.column_stack([integrands.messages, integrands.others, np.ones(len(masses))])
        # Centring each channel on the sample's mean lowers the variance of the comparison.
        channels = np.nan_to_num(channels - np.append(self.masses @ np.column_stack(self.integrands[1:]), 0))
        return (masses * weights.T) @ channels, (masses * weights.T**2) @ channels**2

    def by_rule(self, nodes: Points) -> tuple[np.ndarray, np.ndarray]:
        return self.integrals(self.evaluate(nodes), np.asarray(nodes.masses, float))

    def rule_misses(self, method: Integration) -> bool:
        """Whether the rule is further from the sample than chance and its own replicates explain."""
        mean, _ = self.integrals(self.integrands, self.masses)
        by_rule, squares = self.by_rule(method.points(self.model))
        # The sample's mean of an integrand h has the variance Σ mass² (h - mean)², expanded here in powers of h. The
        # rule's own estimate of that variance serves if it is larger.
        first, second = self.integrals(self.integrands, self.masses**2)
        variance = second - 2 * mean * first + mean**2 * np.sum(self.masses**2)
        spread = np.sqrt(np.maximum(np.maximum(variance, (squares - by_rule**2) / len(self.masses)), 0))
        largest = np.abs(np.column_stack([*self.integrands[1:], np.ones(len(self.masses))])).max(0)
        # Chance explains six standard errors, and twenty points of the largest size, as a rare part is far from normal.
        excess = np.abs(by_rule - mean) - 6 * spread - 20 * largest / len(self.masses)
        if not (excess > 0).any():
            return False
        # Twice the distance to the replicates is excused, as lim.error shows it. With `misses_part` they would include
        # a random sample, which would excuse the very miss that is looked for.
        replicates = method.replace(misses_part=False).replicates(self.model, self.program)
        others = [self.by_rule(replicate.points(self.model))[0] for replicate in replicates]
        return bool((excess > 2 * np.abs(np.array([by_rule, *others]) - by_rule).max(0)).any())

    def tail_index(self) -> float:
        """Hill's estimate of a, if a message and its product with W both exceed t with probability about t^-a."""

        def index(values: np.ndarray) -> np.ndarray:
            top = -np.sort(-np.abs(values - np.median(values, 0)), 0)[:257]
            # The largest 32 values give one estimate of 1 / a, and the next 224 another. A heavy tail shows in both.
            # Under a power law the second mean is 0.7 / a, as it lacks the largest values, hence its factor.
            near, far = np.log(top[:32] / top[32]).mean(0), np.log(top[32:256] / top[256]).mean(0) * 1.4
            return np.nan_to_num(1 / np.minimum(near, far), nan=np.inf, posinf=np.inf)

        messages = self.integrands.messages
        if not (index(messages) < 2).any():
            return np.inf
        return float(np.maximum(index(messages), index(self.integrands.weights[:, :1] * messages)).min())

    def kernel_fault(self) -> str | None:
        """What is wrong with W among the rarest and the most connected points."""
        if offers(self.model.kernel, BuiltIn):
            return None
        weights, points = self.integrands.weights, np.asarray(self.points.latents)
        extremes = [np.argsort(score)[-_EXTREME_POINTS:] for score in (weights[:, -1], weights.max(1), -weights.min(1))]
        points = points[np.concatenate(extremes)]
        if offers(self.model.distribution, Atomic):  # Without noise, the sample lists the rarest atoms first.
            points = np.vstack([self.points.latents[:1024], points])
        try:
            _checks.weights(gram(self.model.kernel, points, points), "the kernel's values")
        except ValueError as fault:
            return f"{fault}, on rare points of the model. Drawn edges clip a probability and the limit does not."
        return None


@functools.partial(jax.jit, static_argnames="size")
def _draw(model: RandomGraphModel, key: Array, size: int) -> Points:
    return Points(*model.draw_nodes(key, size))


def typical_points(model: RandomGraphModel, count: int) -> Points:
    """`count` draws from the check sample, which are the same in every call."""
    points, masses = _sample(model)
    chosen = np.random.default_rng(0).choice(len(masses), count, p=masses / masses.sum())
    return take(jax.tree.map(np.asarray, points), chosen)


def _sample(model: RandomGraphModel) -> tuple[Points, np.ndarray]:
    """The check sample and its masses. Atoms stand for themselves, with the rarest first."""
    distribution, rng = model.distribution, np.random.default_rng(0)
    if offers(distribution, Atomic) and model.noise is None:
        masses = np.asarray(distribution.masses, float)
        # Atoms without mass are sorted to the end, as 2 is above every mass, and cut off.
        order = np.argsort(np.where(masses > 0, masses, 2))[: np.count_nonzero(masses)]
        return Points(jnp.asarray(np.asarray(distribution.points)[order])), masses[order]
    if offers(distribution, Density) and offers(distribution, Cube) and model.noise is None:
        return _weighted_sample(distribution, rng)
    size = _SAMPLES if model.noise is None else _SAMPLES // 4
    if offers(distribution, Boxed) and model.noise is None:  # NumPy needs no compilation.
        points = rng.uniform(distribution.low, distribution.high, (size, distribution.dim))
        return Points(points.astype(jnp.result_type(float))), np.full(size, 1 / size)  # type: ignore[arg-type]
    key = jax.random.key(0x7769746E)  # An arbitrary seed, which a user's graphs are unlikely to share.
    return jax.device_get(_draw(model, key, size)), np.full(size, 1 / size)


def _weighted_sample(distribution: Cube, rng: np.random.Generator) -> tuple[Points, np.ndarray]:
    """An importance sample of a `Density`, for which rejection may need 10,000 proposals a point.

    Each proposal is weighed by its density. The light ones are thinned at random, and those kept weigh more for it.
    """
    batches: list[tuple[np.ndarray, np.ndarray]] = []
    while len(batches) < 12:
        nodes = placed(distribution, rng.random((_TRIALS, distribution.cube_dim)), np.ones(_TRIALS))
        batches.append((np.asarray(nodes.latents), np.asarray(nodes.masses, float)))
        if batches[0][1].max() * _TRIALS < _EVEN_DENSITY:
            break
    points, masses = map(np.concatenate, zip(*batches, strict=True))
    chance = np.minimum(masses / len(batches) * _SAMPLES, 1)
    kept = rng.random(len(masses)) < chance
    masses = masses[kept] / chance[kept]
    return Points(points[kept]), masses / masses.sum()


@np.errstate(all="ignore")  # Messages may be constant or infinite.
def examine(solution: Solution, methods: Methods) -> Findings:
    """Run those of this file's checks that apply to the model."""
    model, program = solution.model, solution.program
    exact = offers(model.distribution, Atomic) and model.noise is None
    if exact and offers(model.kernel, BuiltIn):
        return Findings()
    sample = _CheckSample(program, model)
    notes, missed = [sample.kernel_fault(), pointwise_fault(program, model, methods)], False
    index = np.inf
    if not exact and program.uses("mean"):
        if (index := sample.tail_index()) < 2:
            verdict = (
                "The mean may be infinite, and then there is no limit"
                if index < _FINITE_MEAN_INDEX
                else "Their variance may be infinite"
            )
            notes.append(
                f"The first layer's messages look heavy-tailed, with a tail index of about {index:.1f}. {verdict}; "
                "lim.error is infinite, and the rate n^(-1/2) does not hold for such tails."
            )
        elif missed := model.noise is None and sample.rule_misses(methods["mean"]):
            notes.append(
                "The limit's rule disagrees with a large sample of the model: it does not resolve a narrow part of "
                "P, W or the signal. Use a Mixture for a narrow cluster, a higher resolution, or rule=MonteCarlo(size)."
            )
    return Findings(tuple(filter(None, notes)), missed, index < 2)
