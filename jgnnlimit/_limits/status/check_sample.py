"""Compare a limit with a large sample from the model's own sampler, which sees what all of a rule's nodes can miss.

The first layer's integrands are evaluated on the sample, for a few targets. If the rule's integrals differ from the
sample's means by more than chance explains, the rule misses a narrow part of P, W or the signal. The same sample shows
heavy tails, by Hill's estimator, and a kernel that leaves [0, 1] on rare points.

Outside `jit` NumPy does the arithmetic, in float64, and inside it JAX does the same.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgnnlimit import _checks
from jgnnlimit._core.aggregation import over_own_loop
from jgnnlimit._core.blocks import in_blocks
from jgnnlimit._core.program import Program, Step, Values, with_rows
from jgnnlimit._core.traced import stays_bounded
from jgnnlimit._distributions.base import Atomic, Boxed, Cube, Distribution
from jgnnlimit._distributions.distributions import Density
from jgnnlimit._distributions.mixtures import Normal
from jgnnlimit._graphs.kernels import gram
from jgnnlimit._limits.means.integration import Integration
from jgnnlimit._limits.means.rules import placed
from jgnnlimit._limits.points import Points, as_targets, reordered, with_measured_balls
from jgnnlimit._limits.solver import once
from jgnnlimit._limits.status.causes import Cause, Status, in_layer, worst
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._numerics import constant, largest, namespace, on_host
from jgnnlimit._reductions.offers import BuiltIn, Kernel, offers

_SAMPLES = 1 << 16
_TARGETS, _CHANNELS = 16, 16  # Integrals are compared at so many targets, and in at most so many channels.
_PROPOSALS = 1 << 23  # A `Density` is sampled from proposals that have so many coordinates in all.
_EXTREME_POINTS = 64  # W is checked among so many points with the largest W, the smallest W, and the largest W(y, y).
_RAREST_ATOMS = 1024  # It is also checked among so many of the rarest atoms.
_SEED = 0x7769746E  # It is arbitrary, so a user's graphs are unlikely to share it.


class _Integrands(NamedTuple):
    """The factors of the functions whose integrals are compared, with one row for each point."""

    weights: Any  # W to a few targets, and in the last column to the point itself.
    messages: Any  # The first layer's messages.
    others: Any  # The signal, and the point's coordinates.


@jax.jit
def _evaluate(points: Points, program: Program, kernel: Kernel, targets: Array) -> _Integrands:
    # The barrier stops XLA from computing what depends on these constants while it compiles.
    points, program, kernel = lax.optimization_barrier(lax.stop_gradient((points, program, kernel)))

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
        has_result = not aggregation.is_pooling and aggregation.reduce not in ("apply", "eigenvectors")
        return collected[-1] if has_result else jnp.full((1, aggregation.width), 0.5)

    # The first layer's output is asked for only so that its aggregations run.
    signal, _ = program.run(program.outputs[:2], points.as_inputs(), collect_message)
    signal, messages = with_rows(signal, rows)[:, :_CHANNELS], jnp.hstack(collected)[:, :_CHANNELS]
    return _Integrands(jax.vmap(weights)(points.latents), messages, jnp.hstack([signal, points.latents[:, :_CHANNELS]]))  # type: ignore[arg-type]


class CheckSample:
    """The sample is drawn when it is first needed, and is the same in every call."""

    def __init__(self, program: Program, model: RandomGraphModel, method: Integration) -> None:
        self.program, self.model, self.method = program, model, method
        self.is_concrete = _checks.is_concrete(program, model, method)
        self.is_exact = offers(model.distribution, Atomic) and model.noise is None

    def typical(self, count: int) -> Points:
        """`count` of the points, which follow P."""
        latents, noise, masses = self._points
        return reordered(Points(latents, noise), _at_quantiles(masses, (np.arange(count) + 0.5) / count))  # type: ignore[no-any-return]

    def check_kernel(self) -> None:
        """Outside `jit`, refuse a W that is invalid among the rarest and the most connected points."""
        if not offers(self.model.kernel, BuiltIn):
            _checks.weights(self._extreme_weights, "the kernel's values on rare points of the model")

    def status(self) -> Status:
        model, found = self.model, []
        if not (self.is_concrete or offers(model.kernel, BuiltIn)):
            found.append(Cause.INVALID_KERNEL * ~_checks.are_weights(self._extreme_weights))
        if self.program.uses("mean") and not self.is_exact:
            heavy_tails: Any = False
            if not (model.is_bounded() and stays_bounded(self.program.codes)):
                heavy_tails = self._tail_index() < 2
            misses = model.noise is None and self._rule_misses()
            found.append(
                namespace(heavy_tails, misses).where(heavy_tails, Cause.HEAVY_TAIL, Cause.MISSED_PART * misses)
            )
        return worst(in_layer(cause, 0) for cause in found)

    @once
    def _points(self) -> Points:
        distribution, noise = self.model.distribution, self.model.noise
        if self.is_exact:  # Atoms stand for themselves.
            return on_host(Points(distribution.points, None, distribution.masses))  # type: ignore[attr-defined,no-any-return]
        if offers(distribution, Density) and offers(distribution, Cube) and noise is None:
            return on_host(_weighted_sample(distribution))  # type: ignore[no-any-return]
        size = _SAMPLES if noise is None else _SAMPLES // 4
        rng = np.random.default_rng(_SEED)
        latents, values = (each and _sample(each, size, rng) for each in (distribution, noise))
        return on_host(Points(latents, values, np.full(size, 1 / size)))  # type: ignore[arg-type,no-any-return]

    @once
    def _integrands(self) -> _Integrands:
        return self._at(self._points)

    @once
    def _targets(self) -> Array:
        return as_targets(self._measured_model, self.typical(_TARGETS).latents)

    @once
    def _measured_model(self) -> RandomGraphModel:
        return with_measured_balls(self.model, self.method.nodes)

    def _at(self, points: Points) -> _Integrands:
        rest = self.program, self._measured_model.kernel, self._targets
        integrands = on_host(in_blocks(_evaluate, Points(points.latents, points.noise), *rest, most=np.inf))
        return _Integrands(*(part.astype(float) for part in integrands))

    @property
    def _extreme_weights(self) -> Array:
        (latents, _, masses), weights = self._points, self._integrands.weights
        xp = namespace(latents, masses, weights)
        scores = [(score, _EXTREME_POINTS) for score in (weights[:, -1], weights.max(1), -weights.min(1))]
        scores += [(-masses, _RAREST_ATOMS)] * self.is_exact
        index = xp.concatenate([largest(xp.where(masses > 0, score, -np.inf), count)[1] for score, count in scores])
        points = xp.asarray(latents)[xp.where(xp.asarray(masses)[index] > 0, index, masses.argmax())]
        return gram(self.model.kernel, points, points)  # type: ignore[no-any-return]

    @np.errstate(all="ignore")  # Messages may be constant or infinite.
    def _rule_misses(self) -> Any:
        """Whether the rule is further from the sample than chance and its own replicates explain."""
        sample, masses = self._integrands, self._points.masses.astype(float)
        xp, count = namespace(sample, masses, self.method), len(masses)
        channels = xp.hstack([sample.messages, sample.others])
        centres = masses @ channels  # Centring each channel lowers the variance of the comparison.

        def integrals(integrands: _Integrands, masses: Any) -> tuple[Any, Any]:
            """For each target and channel, the sums of W times the channel, and of that product's square.

            A last target has W = 1, which gives the channels' plain means. A last channel is 1, which gives degrees.
            """
            ones = xp.ones((len(masses), 1))
            weights = xp.hstack([integrands.weights[:, :-1], ones]).T
            values = xp.hstack([xp.nan_to_num(xp.hstack([integrands.messages, integrands.others]) - centres), ones])
            with jax.default_matmul_precision("highest"):
                return (masses * weights) @ values, (masses * weights**2) @ values**2

        def by_rule(method: Integration) -> tuple[Any, Any]:
            nodes = on_host(method.nodes(self.model))
            return integrals(self._at(nodes), nodes.masses.astype(float))

        (mean, _), (first, second) = integrals(sample, masses), integrals(sample, masses**2)
        found, squares = by_rule(self.method)
        # The sample's mean of an integrand h has the variance Σ mass² (h - mean)², expanded here in powers of h. The
        # rule's own estimate of that variance serves if it is larger.
        variance = second - 2 * mean * first + mean**2 * (masses**2).sum()
        spread = xp.sqrt(xp.maximum(xp.maximum(variance, (squares - found**2) / count), 0))
        # Chance explains six standard errors, and twenty points of the largest size, as a rare part is far from normal.
        excess = abs(found - mean) - 6 * spread - 20 * xp.append(abs(channels).max(0), 1) / count
        if self.is_concrete and not (excess > 0).any():
            return False
        # Twice the distance to the replicates is excused, as lim.error shows it.
        others = [by_rule(replicate)[0] for replicate in self.method.replicates(self.model, self.program)]
        return (excess > 2 * abs(xp.stack([found, *others]) - found).max(0)).any()

    @np.errstate(all="ignore")
    def _tail_index(self) -> Any:
        """Hill's estimate of a, if a message and its product with W both exceed t with probability about t^-a."""
        weights, messages, _ = self._integrands
        xp, both = namespace(messages), namespace(messages).stack([messages.T, weights[:, 0] * messages.T])
        top, _ = largest(abs(both - xp.median(both[..., :255], -1, keepdims=True)), 257)
        # The largest 32 values give one estimate of 1 / a, and the next 224 another. A heavy tail shows in both.
        # Under a power law the second mean is 0.7 / a, as it lacks the largest values, hence its factor.
        near = xp.log(top[..., :32] / top[..., 32:33]).mean(-1)
        far = xp.log(top[..., 32:256] / top[..., 256:]).mean(-1) * 1.4
        return xp.nan_to_num(1 / xp.minimum(near, far), nan=np.inf, posinf=np.inf).max(0).min()


def _sample(distribution: Distribution, size: int, rng: np.random.Generator) -> Any:
    """Independent points. NumPy draws the random numbers where it can, as JAX is slow to compile that."""
    dtype, distribution = jnp.result_type(float), constant(distribution)
    if offers(distribution, Boxed):
        return rng.uniform(distribution.low, distribution.high, (size, distribution.dim)).astype(dtype)
    if offers(distribution, Normal):
        return distribution.mean + distribution.scale * rng.standard_normal((size, distribution.dim), dtype)
    if offers(distribution, Atomic):
        return distribution.points[_at_quantiles(distribution.masses, rng.random(size))]
    if offers(distribution, Cube) and not distribution.density_varies:
        return placed(distribution, rng.random((size, distribution.cube_dim)), np.ones(size)).latents
    return _draw(distribution, jax.random.key(rng.integers(1 << 31)), size)


def _at_quantiles(masses: Any, quantiles: np.ndarray) -> Any:
    sums = masses.astype(float).cumsum()
    return namespace(masses).searchsorted(sums, quantiles * sums[-1])


@functools.partial(jax.jit, static_argnames="size")
def _draw(distribution: Distribution, key: Array, size: int) -> Array:
    return distribution.sample(key, size)


@jax.jit
def _weighted_sample(distribution: Cube) -> Points:
    """An importance sample of a `Density`, for which rejection may need 10,000 proposals a point.

    Each proposal is weighed by its density. The light ones are thinned at random, and those kept weigh more for it.
    """
    count, distribution = max(_PROPOSALS // distribution.cube_dim, _SAMPLES), lax.stop_gradient(distribution)
    randoms = jax.random.uniform(jax.random.key(_SEED), (count, distribution.cube_dim + 1))
    units, coins = randoms[:, 1:], randoms[:, 0]
    densities = distribution.density(units)
    chances = jnp.minimum(densities / densities.sum() * (0.98 * _SAMPLES), 1)  # The rest is room for chance.
    is_kept = coins < chances
    (kept,) = jnp.nonzero(is_kept, size=_SAMPLES)
    is_real = jnp.arange(_SAMPLES) < is_kept.sum()
    kept = jnp.where(is_real, kept, kept[0])
    masses = is_real * densities[kept] / chances[kept]
    return Points(distribution.place(units[kept]), None, masses / masses.sum())
