"""From the errors of graphs of several sizes, find the size at which their 1 - rho quantile falls to a tolerance.

The estimate takes the sample quantile at each size, and interpolates on a log-log scale between the last size above the
tolerance and the next one. Beyond the sizes that were drawn, it follows the slope of the mean error. A size with too
few graphs to show its own tail has a reference size, the nearest one with enough. Its quantile is taken to be its mean
times the ratio of the quantile to the mean at the reference size, but no less than its own errors establish.

The interval comes from a simulation. At each size, many pairs of a quantile and a mean are drawn that could have given
the errors seen. Each draw has its own crossing, and the interval holds the middle 95% of those.
"""

import math
import statistics
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr, ndtri

Errors = Mapping[int, np.ndarray]  # For each size, the errors of the graphs that were drawn.
_FLATTEST = -0.02  # A slope above this is no convergence.
_DRAWS = 1000  # An interval is read from this many simulated crossings.
_MISS = 0.025  # The interval may miss with this probability at each end.
_VANISHED = 0.01  # An error below this share of the tolerance counts as none.


class Crossing(NamedTuple):
    size: float
    fails: int | None  # The largest size drawn whose quantile is above the tolerance.
    passes: int | None  # The next one.
    is_jump: bool = False  # The error vanishes between the two, so nothing is known of where.


class _Summary(NamedTuple):
    """The 1 - rho quantile and the mean of the error at one size."""

    quantile: float
    mean: float


def enough(rho: float) -> int:
    """Return how many graphs a size needs for its sample quantile to be used."""
    return max(math.ceil(2 / rho), 20)


def crossing(errors: Errors, tolerance: float, rho: float) -> Crossing:
    """Estimate the size at which the 1 - rho quantile of the errors falls to `tolerance`."""
    summaries = {
        n: _Summary(float(np.quantile(x, 1 - rho, method="weibull")), float(x.mean())) for n, x in errors.items()
    }
    return _crossing(summaries, _reference_sizes(errors, rho), _lower_bounds(errors, rho), tolerance)


def interval(errors: Errors, tolerance: float, rho: float, limit_error: float) -> tuple[float, float]:
    """A 95% interval of the crossing. The limit's own error is a bias of unknown sign, so it widens both ends."""
    rng, references = np.random.default_rng(0), _reference_sizes(errors, rho)
    worst = max(float(x.max()) for x in errors.values())
    # Where the errors vanish they say nothing of their tail, and a graph not yet seen may err as those of other sizes.
    unseen = {n: worst * (x.max() < _VANISHED * tolerance) for n, x in errors.items()}
    plausible = [_plausible_summaries(x, rho, unseen[n], rng) for n, x in errors.items()]
    draws = [dict(zip(errors, summaries, strict=True)) for summaries in zip(*plausible, strict=True)]
    size, _, passes, is_jump = crossing(errors, tolerance, rho)
    lower_bounds = _lower_bounds(errors, rho)
    # For the upper end, a size with few graphs may have a quantile as high as its largest error, whatever its reference
    # size suggests. At the end of a jump, a few errors of 0 set no such bound.
    upper_bounds = {n: math.inf if is_jump and n == passes else float(errors[n].max()) for n in references}

    def upper_crossing(summaries: Mapping[int, _Summary]) -> Crossing:
        own_quantiles = {n: min(summaries[n].quantile, upper_bounds[n]) for n in references}
        return _crossing(summaries, references, own_quantiles, max(tolerance - limit_error, 1e-300))

    lows = [_crossing(summaries, references, lower_bounds, tolerance + limit_error) for summaries in draws]
    highs = [upper_crossing(summaries) for summaries in draws]
    low = np.quantile([(x.fails or 2) if x.is_jump else x.size for x in lows], _MISS, method="nearest")
    high = np.quantile([x.size for x in highs], 1 - _MISS, method="nearest")
    return float(np.floor(min(low, size))), float(np.ceil(max(high, size)))


def _plausible_summaries(values: np.ndarray, rho: float, unseen: float, rng: np.random.Generator) -> list[_Summary]:
    """Draw quantiles and means that may have given these errors.

    A bootstrap would be too narrow, as it never looks past the largest error. Where a draw puts the quantile past that
    error, the quantile is at least `unseen`.
    """
    values, count = np.sort(values), len(values)
    confidence = (rng.permutation(_DRAWS) + 0.5) / _DRAWS
    # Whatever the law, the number of errors below its quantile is binomial. `bdtr` is the binomial's distribution
    # function, so each draw is the upper confidence bound on the quantile at its level of `confidence`.
    quantiles = np.interp(confidence, bdtr(np.arange(count), count, 1 - rho), values)
    # Past the largest error the tail is taken to be exponential, with an uncertain scale fitted to the top quarter.
    top = min(max(count // 4, 4), count - 1)
    scales = (values[-top:] - values[-top - 1]).sum() / rng.gamma(top, size=_DRAWS)
    above_largest = -np.expm1(np.log1p(-confidence) / count)  # The mass above the largest error is Beta(1, count).
    quantiles += scales * np.maximum(np.log(above_largest / rho), 0)
    quantiles = np.maximum(quantiles, unseen * (above_largest > rho))
    if values[0] == values[-1]:
        return [_Summary(quantile, float(values[0])) for quantile in quantiles.tolist()]
    # The mean follows Student's law, and moves with the quantile.
    is_in_tail = np.arange(count) >= count - min(math.ceil(rho * count), count - 1)
    correlation = np.corrcoef(values, is_in_tail)[0, 1]
    normal = correlation * ndtri(confidence) + math.sqrt(1 - correlation**2) * rng.normal(size=_DRAWS)
    means = values.mean() * np.exp(normal * values.std() / values.mean() / np.sqrt(rng.chisquare(count - 1, _DRAWS)))
    return list(map(_Summary, quantiles.tolist(), means.tolist()))


def _reference_sizes(errors: Errors, rho: float) -> dict[int, int]:
    """Map each size with too few graphs to the nearest size that has enough."""
    many = [n for n, x in errors.items() if len(x) >= enough(rho) and np.quantile(x, 1 - rho, method="weibull") > 0]
    few = [n for n, x in errors.items() if len(x) < enough(rho)]
    return {n: min(many, key=lambda other: abs(math.log(other / n))) for n in few if many}


def _lower_bounds(errors: Errors, rho: float) -> dict[int, float]:
    """Return a 97.5% lower confidence bound on each size's quantile. It is an order statistic, so any law will do."""
    return {
        n: float(np.sort(x)[bdtr(np.arange(len(x)), len(x), 1 - rho) <= _MISS].max(initial=0))
        for n, x in errors.items()
    }


def _crossing(
    summaries: Mapping[int, _Summary],
    references: Mapping[int, int],
    lower_bounds: Mapping[int, float],
    tolerance: float,
) -> Crossing:
    sizes, quantiles = sorted(summaries), {n: summary.quantile for n, summary in summaries.items()}
    for n, reference in references.items():
        scaled = summaries[n].mean * summaries[reference].quantile / summaries[reference].mean
        quantiles[n] = max(scaled, lower_bounds[n])
    fails = max((n for n in sizes if quantiles[n] > tolerance), default=None)
    if fails is None:
        return Crossing(max(_extrapolate(summaries, sizes[0], quantiles[sizes[0]] / tolerance), 1), None, sizes[0])
    if fails == sizes[-1]:
        return Crossing(_extrapolate(summaries, fails, quantiles[fails] / tolerance), fails, None)
    passes = sizes[sizes.index(fails) + 1]
    if quantiles[passes] < _VANISHED * tolerance:
        return Crossing(passes, fails, passes, is_jump=True)
    share = math.log(quantiles[fails] / tolerance) / math.log(quantiles[fails] / quantiles[passes])
    return Crossing(fails * (passes / fails) ** share, fails, passes)


def _extrapolate(summaries: Mapping[int, _Summary], end: int, excess: float) -> float:
    """Where the quantile meets the tolerance, given that it is `excess` times the tolerance at the size `end`."""
    near = [n for n, summary in summaries.items() if end / 16 <= n <= 16 * end and summary.mean > 0]
    logs = [math.log(n) for n in near], [math.log(summaries[n].mean) for n in near]
    slope = statistics.linear_regression(*logs).slope if len(near) > 1 else -0.5
    if slope >= _FLATTEST or excess == 0:
        return math.inf if excess > 1 else 0
    log_factor = -math.log(excess) / slope
    return end * math.exp(log_factor) if log_factor < 200 else math.inf  # The cap keeps exp from overflowing.
