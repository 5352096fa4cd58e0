"""Invert the prediction of the MAE, and check it on drawn graphs."""

import contextlib
import dataclasses
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jgnnlimit._graphs.kernels import gram
from jgnnlimit._limits.means.rules import Rule
from jgnnlimit._limits.setup import Setup
from jgnnlimit._models.models import Model
from jgnnlimit._sizing.result import Size
from jgnnlimit._sizing.simulation import simulated_size
from jgnnlimit._sizing.trials import Clock, OutOfTime, Target, Trials
from jgnnlimit._theory.coverage import SIMULATE, has_tails
from jgnnlimit._theory.predict.population import solver_of
from jgnnlimit._theory.predict.prediction import LEAST_DEGREE, NoPrediction, Prediction, predict

# The secants start from a size that holds rare nodes.
_FIRST_SIZE = 1 << 16
# Under Bernoulli edges n enters float32, so the secants stop here.
_LARGEST = 1e30
# Graphs are timed at this size, and the prediction is checked at no smaller one.
_PILOT_SIZE = 1024
# The check draws so many times 1 / rho graphs, of a size at which that takes this share of the time.
_CHECK_GRAPHS, _CHECK_SHARE = 8, 1 / 16
# Graphs contradict a predicted quantile that lies outside their interval by more than this factor.
_SLACK = 1.15


@dataclasses.dataclass
class Predictor:
    """The predicted 1 - rho quantile of the error, as a function of n."""

    lim: Setup
    target: Target
    key: Array
    draws: int
    rule: Rule | None
    advance: Callable[[float, str], None]

    def at(self, n: int) -> tuple[float, Prediction]:
        self.advance(0, f"predicting at n = {n}")
        prediction = predict(self.lim, self.key, n, draws=self.draws, rule=self.rule, readout=self.target.readout)
        quantile = float(np.quantile(prediction.errors, 1 - self.target.rho))
        if not 0 < quantile < math.inf:
            raise NoPrediction(f"the predicted MAE at n = {n} is {quantile}, which gives no size; {SIMULATE}")
        return quantile, prediction

    def size(self, epsilon: float, start: int = _FIRST_SIZE, rough_below: int = 0) -> tuple[int, Prediction]:
        """The size at which the quantile is epsilon, by secants on a log-log scale, and the last prediction made.

        The secants stop at the first estimate that is at most `rough_below`.
        """
        model = self.lim.model
        least = model.smallest_size() if model.edges is not None else self._well_connected()
        n, before, slope = max(start, least), None, -0.5
        for _ in range(12):
            quantile, prediction = self.at(n)
            # A short secant is mostly noise. The clip keeps any other from stalling the search or turning it round.
            if before is not None and abs(math.log(n / before[0])) > 0.3:
                slope = np.clip(math.log(quantile / before[1]) / math.log(n / before[0]), -2, -0.025)
            step = min(math.log(epsilon / quantile) / slope, 12)
            before, n = (n, quantile), max(math.ceil(n * math.exp(step)), least)
            if n <= rough_below or abs(math.log(n / before[0])) < 0.1:
                if self.target.readout is None and not _degree_outgrows_logarithm(model, n):
                    raise NoPrediction(f"the mean degree does not outgrow ln n, so the MAE need not fall; {SIMULATE}")
                return n, prediction
            if n > _LARGEST:
                raise NoPrediction(f"the predicted MAE stays above epsilon, as degrees grow too slowly; {SIMULATE}")
        raise NoPrediction(f"the search for the size at which the predicted MAE is epsilon does not settle; {SIMULATE}")

    def _well_connected(self) -> int:
        """The size from which each node of a weighted graph has ln(n / rho) neighbours in effect.

        Below it a node may have none, which the prediction does not describe. The nodes looked at are a sample, and
        the rule's points of least mass, which tend to be the worst connected.
        """
        model = self.lim.traced_model
        x, nodes = model.draw_nodes(self.key, 64)[0], solver_of(self.lim).methods.mean.nodes(model)
        points, masses = nodes.latents, nodes.latent_masses()
        if not has_tails(self.lim.model.distribution):  # A rule reaches further into a tail than any graph does.
            lightest = jnp.argsort(jnp.where(masses > 0, masses, 2))[: min(int((masses > 0).sum()), 64)]
            x = jnp.concatenate([x, points[lightest]])
        weights = np.asarray(gram(model.kernel, points, x), float)
        means, squares = np.asarray(masses) @ weights, np.asarray(masses) @ weights**2
        # Under the weights w, n nodes count as n E[w]² / E[w²] equal ones. This is Kish's effective sample size.
        share, n = (means[squares > 0] ** 2 / squares[squares > 0]).min(initial=1), 2
        while n * share < math.log(n / self.target.rho):
            n = math.ceil(math.log(n / self.target.rho) / share) + 1
        return n


def confirmed_size(predictor: Predictor, sizes: range, seconds: float) -> Size:
    """Measure the size if graphs that large are affordable. Otherwise check the prediction on smaller ones."""
    lim, target, key = predictor.lim, predictor.target, predictor.key
    clock = Clock(seconds, predictor.advance)
    trials = Trials(lim, key, target, clock)
    with contextlib.suppress(NoPrediction, OutOfTime):
        reach = _reach(Trials(lim, key, target._replace(epsilon=math.inf), clock), sizes, seconds)
        with clock.stopped():
            n, prediction = predictor.size(target.tolerance, rough_below=reach)
        if n <= reach:
            return simulated_size(trials, sizes, start=1.5 * n)  # That size is likely to pass on few graphs.
        prediction.check()
        checked = _with_enough_neighbors(lim.model, reach, n, prediction)
        if checked <= min(n, sizes[-1]) and (factor := _correction(predictor, checked, clock)):
            n = n if factor == 1 else predictor.size(target.tolerance / factor, start=n)[0]
            return Size(n, basis="predicted", checked=checked)
    return simulated_size(trials, sizes)


def _reach(pilot: Trials, sizes: range, seconds: float) -> int:
    """The largest size at which the check is affordable. It is a power of two, as graphs are padded to those."""
    n = min(max(_PILOT_SIZE, sizes[0]), sizes[-1])
    pilot.draw(n, 10)
    while 2 * n in sizes and pilot.seconds_for(2 * n, pilot.target.graphs(_CHECK_GRAPHS)) <= _CHECK_SHARE * seconds:
        n *= 2
    return n


def _with_enough_neighbors(model: Model, n: int, known: int, prediction: Prediction) -> int:
    """Double n until the law for Bernoulli edges holds, or n passes the size `known` at which `prediction` was made."""
    if prediction.least_degree is not None:
        degree_per_mean = float(prediction.least_degree) / _mean_degree(model, known)
        while n <= known and degree_per_mean * _mean_degree(model, n) < LEAST_DEGREE:
            n *= 2
    return n


def _correction(predictor: Predictor, n: int, clock: Clock) -> float | None:
    """The factor by which graphs of n nodes show the prediction to be too low, or None if they contradict it."""
    with clock.stopped():
        predicted = predictor.at(n)[0]
    trials = Trials(predictor.lim, predictor.key, predictor.target._replace(epsilon=predicted), clock)
    trials.draw(n, trials.target.graphs(_CHECK_GRAPHS))
    low, high = trials.interval(trials.errors[n])
    if not low / _SLACK <= predicted <= high * _SLACK:
        return None
    return 1 if predicted >= low else float(np.quantile(trials.errors[n], 1 - trials.target.rho)) / predicted


def _mean_degree(model: Model, n: int) -> float:
    """The mean degree under Bernoulli edges, up to a constant factor."""
    sparsity = model.sparsity_at(n)
    return n * (1.0 if sparsity is None else float(sparsity))


def _degree_outgrows_logarithm(model: Model, n: int) -> bool:
    """Whether the mean degree over ln n still grows between n and 1000 n."""
    if not model.has_sparsity_at(1000 * n):
        return True
    here, beyond = (_mean_degree(model, size) / math.log(size) for size in (n, 1000 * n))
    return beyond > 1.01 * here
