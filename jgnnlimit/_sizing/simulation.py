"""Find the required size on drawn graphs, by doubling and bisecting.

A size passes if the confidence interval for the 1 - rho quantile of its errors lies below the tolerance, and fails if
it lies above. Near the answer it takes many graphs to decide, so the search is repeated with more of them, until a size
that passes is close to one that fails. The answer is always a size that passed.
"""

import math
from collections.abc import Callable

from jgnnlimit._sizing.result import Size
from jgnnlimit._sizing.trials import OutOfTime, Trials

FIRST_SIZE = 256
# In each round, a size gets at most so many times 1 / rho graphs.
_ROUNDS = 8, 32, 64
# A bisection ends within this factor.
_RESOLUTION = 1.1
# No further round is run once the ends of the interval are within this factor.
_SHARP = 1.5


def simulated_size(trials: Trials, sizes: range, start: float = FIRST_SIZE) -> Size:
    verdicts: dict[int, bool] = {}
    try:
        _search(trials, verdicts, sizes, _clip(sizes, start))
        obstacle = f"none up to {sizes[-1]} passed. Raise largest"
    except OutOfTime:
        obstacle = "the time ran out before one passed. Raise seconds"
    low, high = _bracket(verdicts, sizes)
    if high is None:
        found = f"; {trials.lim.model.size_symbol} = {low - 1} is too small" if low > sizes[0] else ""
        raise ValueError(
            f"no size was shown to suffice, as {obstacle}, or see with convergence_study how the error falls{found}"
        )
    return Size(high, basis="measured", interval=(low, high))


def _search(trials: Trials, verdicts: dict[int, bool], sizes: range, start: int) -> None:
    """Record in `verdicts` whether a size passes, for each one that the graphs decide."""

    def verdict(n: int, graphs: int) -> bool | None:
        if n not in verdicts and (passes := trials.decide(n, graphs)) is not None:
            verdicts[n] = passes
        return verdicts.get(n)

    for graphs in map(trials.target.graphs, _ROUNDS):
        # Every round starts from the same size, and so reuses the graphs of the rounds before.
        while n := _least_passing(lambda n, graphs=graphs: verdict(n, graphs), sizes, start):
            # A small graph may pass only because it lacks the rare nodes that err.
            larger = _clip(sizes, 4 * n)
            if max(verdicts) >= larger or not trials.can_afford(larger) or verdict(larger, graphs // 8) is not False:
                break
            start = larger
        low, high = _bracket(verdicts, sizes)
        if high is not None and high <= _SHARP * low:
            return


def _least_passing(passes: Callable[..., bool | None], sizes: range, start: int) -> int | None:
    """Double or halve from `start` until a size that passes lies above one that does not, and bisect between them."""
    low = high = start
    while not passes(high):
        if high == sizes[-1]:
            return None
        low, high = high, _clip(sizes, 2 * high)
    while passes(low):
        if low == sizes[0]:
            return low
        low, high = _clip(sizes, low // 2), low
    while high > max(_RESOLUTION * low, low + 1):
        middle = max(math.isqrt(low * high), low + 1)
        low, high = (low, middle) if passes(middle) else (middle, high)
    return high


def _bracket(verdicts: dict[int, bool], sizes: range) -> tuple[int, int | None]:
    """The first size above all that failed, and from there on the first that passed."""
    low = max((n + 1 for n, passes in verdicts.items() if not passes), default=sizes[0])
    return low, min((n for n in verdicts if n >= low), default=None)


def _clip(sizes: range, n: float) -> int:
    return int(min(max(n, sizes[0]), sizes[-1]))
