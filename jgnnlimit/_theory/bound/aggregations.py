"""The bound for one aggregation: the rows of the table in docs/proof.md, whose notation this follows.

The error after an aggregation has two parts. The first is the error of the messages g, carried through it. The second
comes from sampling the neighbours: Hoeffding's inequality bounds it for a mean, and Lemma 6.1 for a maximum. A union
bound covers all nodes and channels. The limit's Lipschitz constant is carried along, as a later maximum needs it.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jgnnlimit._distributions.base import Atomic
from jgnnlimit._layers.layers import Attention, Conv, MaxConv, MessageLayer, SymmetricConv
from jgnnlimit._layers.modules import Score
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._reductions.offers import offers
from jgnnlimit._theory.bound.constants import KernelFacts, Prover
from jgnnlimit._theory.bound.intervals import Interval, between, multiply, times
from jgnnlimit._theory.coverage import SIMULATE
from jgnnlimit._theory.paper import VolumeRetention, proved, volume_retention


class TooFewNodes(ValueError):
    """A hypothesis that holds for larger n fails."""


class Features(NamedTuple):
    """Each interval holds the range of the features, on the graph and in the limit. They differ in their gaps."""

    error: Interval  # How far the graph is from the limit.
    smooth: Interval  # The limit's Lipschitz constant.
    worst: Interval  # The error if every aggregation were off by its whole range.


class Setting(NamedTuple):
    """Everything besides the layer and its input that the bound for one aggregation depends on."""

    model: RandomGraphModel
    domain: Interval
    kernel: KernelFacts
    loops: bool
    n: int
    rho: float  # The probability of failure that one layer may have.
    underflow: float  # A weight below this may be rounded to 0.
    retention: VolumeRetention | None
    prover: Prover

    def log_odds(self, channels: int) -> float:
        """Return u, where exp(-u) is the probability of failure that one channel at one node may have."""
        return math.log(self.n * channels / self.rho)

    def deviation(self, channels: int) -> float:
        """Return t, the share of its terms' range by which a mean may be off, by Hoeffding's inequality."""
        return math.sqrt((self.log_odds(channels) + math.log(2)) / (2 * (self.n - 1))) + self.loops / (self.n - 1)

    def weights(self) -> Interval:
        """Enclose the kernel's values, which are the same on the graph and in the limit."""
        return between(self.kernel.low, self.kernel.high)

    def least_degree(self, name: str) -> float:
        if not self.kernel.degree > 0:
            raise ValueError(
                f'mae_bound needs degrees above 0 for {name}; pass constants["kernel"] with low > 0, if that holds'
            )
        return self.kernel.degree


def aggregate(name: str, layer: MessageLayer, features: Features, setting: Setting) -> Features:
    """Carry the bounds on a layer's input through its aggregation. `name` is its path, for `constants` and errors."""
    prover = setting.prover
    g, g_smooth = (prover.enclose(f"{name}.psi", layer.psi, x) for x in (features.error, features.smooth))
    prover.require(g.high - g.low, f"the range of {name}.psi")
    prover.require(g.gap, f"the Lipschitz constant of {name}.psi")
    if isinstance(layer, Conv):
        out, lipschitz = _mean(g, setting)
    elif isinstance(layer, MaxConv):
        out, lipschitz = _max(name, g, g_smooth.gap, setting)
    elif isinstance(layer, SymmetricConv):
        out, lipschitz = _symmetric(name, g, setting)
    else:
        out, lipschitz = _ratio(name, g, _ratio_weights(name, layer, features, setting), setting)
    spread = out.high - out.low
    return Features(*(out._replace(gap=gap) for gap in (np.minimum(out.gap, spread), lipschitz, spread)))


# The function for each row returns the range of the result with its error, and the Lipschitz constant of its limit.


def _mean(g: Interval, setting: Setting) -> tuple[Interval, np.ndarray]:
    """The row for conv: w₁ Δ + R t."""
    low, high, carried = multiply(setting.weights(), g)
    error = carried + (high - low) * setting.deviation(len(low))
    return Interval(low, high, error), times(setting.kernel.lipschitz, g.magnitude)


def _max(name: str, g: Interval, slope: np.ndarray, setting: Setting) -> tuple[Interval, np.ndarray]:
    """The row for max: w₁ Δ + (λ_W B + w₁ ℓ) r, where `slope` is ℓ."""
    model, kernel, samples = setting.model, setting.kernel, setting.n - 1
    if model.noise is not None:
        raise ValueError(f"mae_bound has no proof for {name}, a maximum, on a model with noise; {SIMULATE}")
    low, high, carried = multiply(setting.weights(), g)
    lipschitz, log_odds = times(kernel.lipschitz, g.magnitude), setting.log_odds(len(low))
    if offers(model.distribution, Atomic):  # The maximum is exact once the best atom is among the samples.
        least_mass = volume_retention(model.distribution).kappa
        shortfall = (high - low) * (samples * least_mass < log_odds)
    else:
        product_slope = lipschitz + times(kernel.high, slope)  # The Lipschitz constant of y ↦ W(x, y) g(y).
        setting.prover.require(product_slope, "the Lipschitz constants that a max layer needs")
        retention = proved(setting.retention or volume_retention(model.distribution))
        radius, diameter = retention.radius(samples, log_odds), float(np.max(setting.domain.high - setting.domain.low))
        shortfall = times(product_slope, min(radius, diameter) if radius <= retention.r0 else diameter)
    return Interval(low, high, carried + shortfall), lipschitz


def _symmetric(name: str, g: Interval, setting: Setting) -> tuple[Interval, np.ndarray]:
    """The row for symmetric normalisation: S Δ + S B s / δ + R' t, where `gain` is S and `shift` is s."""
    kernel, degree = setting.kernel, setting.least_degree(name)
    t = setting.deviation(len(g.low) + 1)  # The degrees are one more channel.
    shift = (kernel.high - kernel.low) * t
    degree_on_graph = max(degree - shift, kernel.low)
    if degree_on_graph < setting.underflow:
        raise _isolated(name, setting)
    gain = math.sqrt(kernel.high / degree_on_graph)
    # A node's normalised weights sum to between 1 / S and S. `terms` has the range R'.
    low, high, carried = multiply(between(1 / gain, gain), g)
    terms = multiply(between(kernel.low / kernel.high, kernel.high / degree), g)
    error = carried + gain * g.magnitude * shift / degree + (terms.high - terms.low) * t
    # In the limit's Lipschitz constant, W contributes λ_W B / δ, and the node's own degree half as much.
    return Interval(low, high, error), times(1.5 * kernel.lipschitz / degree, g.magnitude)


class _RatioWeights(NamedTuple):
    """Bounds, for each head, on the weights c of a layer that computes Σ c g / Σ c."""

    unevenness: np.ndarray  # sup c over inf ∫ c dP.
    error: np.ndarray  # The error of ln c.
    slope: np.ndarray  # Times half the range of g, this is the limit's Lipschitz constant.


def _ratio(name: str, g: Interval, weights: _RatioWeights, setting: Setting) -> tuple[Interval, np.ndarray]:
    """The row for normalised convolution and attention: Δ + Ω η / 2 + Ω β t / δ."""
    spread = g.high - g.low
    unevenness, error, slope = (np.repeat(per_head, len(spread) // np.size(per_head)) for per_head in weights)
    share = unevenness * setting.deviation(len(spread))
    if setting.kernel.low < setting.underflow and share.max() > 0.5:  # Up to 1/2, the proof covers isolated nodes.
        raise _isolated(name, setting)
    return g._replace(gap=g.gap + times(spread, error / 2 + share)), times(spread / 2, slope)


def _isolated(name: str, setting: Setting) -> TooFewNodes:
    return TooFewNodes(
        f"n = {setting.n} is too small for a bound on {name}: with weights that reach 0, a node may be isolated"
    )


def _ratio_weights(name: str, layer: MessageLayer, features: Features, setting: Setting) -> _RatioWeights:
    """Bound weights of the form c = w exp(score), which may reach 0. A normalised convolution has the score 0."""
    prover, kernel, z, smooth = setting.prover, setting.kernel, features.error, features.smooth
    fixed, path = smooth._replace(gap=np.zeros_like(smooth.gap)), f"{name}.logits"
    log_range, error, slope = np.zeros(1), np.zeros(1), np.zeros(1)
    if isinstance(layer, Attention):
        score = layer.logits
        if not offers(score, Score) or path in prover.supplied:
            return _general_weights(name, layer, features, setting)
        out = prover.enclose(path, score.score, z, z)
        log_range, error = prover.require(out.high - out.low, f"the range of the score in {name}"), out.gap
        slope = prover.enclose(path, score.score, smooth, fixed).gap  # The node moves, and its neighbour does not.
    # With exp(score) scaled to at most 1, this bounds ∫ c dP from below. The cap keeps it above 0 in float64.
    mean = setting.least_degree(name) * np.exp(-np.minimum(log_range, 600))
    return _RatioWeights(kernel.high / mean, error, slope + 2 * kernel.lipschitz / mean)


def _general_weights(name: str, layer: Attention, features: Features, setting: Setting) -> _RatioWeights:
    """Bound any other attention weights through ln c, which must be bounded and Lipschitz."""

    def logits(*edge: Array) -> Array:
        if layer.c is not None:
            return jnp.atleast_1d(jnp.log(layer.c(*edge)))
        assert layer.logits is not None
        return jnp.atleast_1d(layer.logits(*edge))

    prover, weights, z, smooth = setting.prover, setting.weights(), features.error, features.smooth
    out = prover.enclose(f"{name}.logits", logits, z, z, weights)
    log_range = prover.require(out.high - out.low, f"that c stays between two positive numbers in {name}")
    fixed = smooth._replace(gap=np.zeros_like(smooth.gap))
    moving_weights = weights._replace(gap=np.asarray(setting.kernel.lipschitz))
    slope = prover.enclose(f"{name}.logits", logits, smooth, fixed, moving_weights).gap
    return _RatioWeights(np.exp(log_range), prover.require(out.gap, f"that ln c is Lipschitz in {name}"), slope)
