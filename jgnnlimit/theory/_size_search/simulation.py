"""Find the required size by drawing graphs, at sizes chosen from the errors seen so far.

The search repeats one step: it estimates where the quantile of the errors crosses the tolerance, and draws the graphs
that would sharpen that estimate most. It first brackets the crossing by powers of two, with few graphs at each size. It
then draws more at both ends of the bracket, and stops when the interval is narrow or the time is spent.
"""

import math
import warnings
from collections.abc import Iterator

from jax import Array

from jgnnlimit import _checks
from jgnnlimit._limits.base import Limit
from jgnnlimit._progress import progress_bar
from jgnnlimit.theory._size_search.crossing import crossing, enough, interval
from jgnnlimit.theory._size_search.result import Size
from jgnnlimit.theory._size_search.trials import Clock, Target, Trials

_FIRST_SIZE = 256
# So many graphs show roughly where a size stands.
_FEW_GRAPHS = 5
# The search stops once the ends of the interval are within this factor.
_SHARP = 1.5
# The limit is refined until its own error is at most this share of the error allowed.
_LIMIT_SHARE = 0.1
# A refined limit may visit so many pairs in a layer for each second that is left, and so many at most.
_WORK_A_SECOND, _LARGEST_WORK = 1e8, 1e10


def simulated_size(lim: Limit, target: Target, key: Array, seconds: float, largest: int, shown: bool) -> Size:
    seconds, smallest = float(_checks.positive(seconds, "seconds")), lim.model.smallest_size()
    largest = _checks.integer(largest, "largest", minimum=smallest, maximum=1 << 24)
    sizes = range(smallest, int(min(largest, lim.model.full_size)) + 1)
    first_step = _clip(sizes, _FIRST_SIZE), 4 * _FEW_GRAPHS  # A step is a size, and a number of graphs to draw.
    with progress_bar(seconds, shown=shown) as advance:
        clock = Clock(seconds, advance)
        trials, step = Trials(lim, key, target, clock), first_step
        while True:
            trials.draw(*step)
            # Errors against a coarser limit are of no use, so a finer one starts the search again.
            may_restart = clock.left > seconds / 2 or len(trials.errors) == 1
            if may_restart and (finer := _refined(trials)):
                trials, step = Trials(finer, key, target, clock), first_step
                continue
            _check_limit_error(trials)
            if (following := _next_step(trials, sizes)) is None:
                return _conclude(trials, smallest)
            step = following


def _clip(sizes: range, n: float) -> int:
    return int(min(max(n, sizes[0]), sizes[-1]))


def _refined(trials: Trials) -> Limit | None:
    """A finer limit, if the error of this one is in the way and the time allows."""
    if trials.limit_error <= _LIMIT_SHARE * trials.target.tolerance:
        return None
    trials.clock.show("refining the limit")
    return trials.lim.refined(min(_WORK_A_SECOND * trials.clock.left, _LARGEST_WORK))


def _check_limit_error(trials: Trials) -> None:
    if math.isinf(trials.limit_error):
        raise cannot_tell(trials.lim)
    if not trials.limit_error < trials.target.tolerance:
        excess = f", {trials.limit_error:.2g}, is not below epsilon"
        excess = excess if trials.target.agreement is None else " could change more classes than the agreement allows"
        raise ValueError(
            f"the limit's own error{excess}, and no finer limit fits in the time left; raise seconds or the limit's "
            "resolution, or use float64"
        )


def cannot_tell(lim: Limit) -> ValueError:
    return ValueError(
        " ".join(["the limit cannot tell its own error, so no size is known to come near it.", *lim.notes])
    )


def _next_step(trials: Trials, sizes: range) -> tuple[int, int] | None:
    """The most useful step that the time allows. A second size is drawn in any case, as one gives no slope."""
    for n, graphs in _useful_steps(trials, sizes):
        in_any_case = _FEW_GRAPHS if len(trials.errors) < 2 else 0
        graphs = min(graphs, max(trials.affordable(n), in_any_case))
        if graphs >= _FEW_GRAPHS:
            return n, graphs
    return None


def _useful_steps(trials: Trials, sizes: range) -> Iterator[tuple[int, int]]:
    """Sizes and numbers of graphs that would sharpen the answer, the most useful first."""
    errors, tolerance, rho = trials.errors, trials.target.tolerance, trials.target.rho
    size, fails, passes, is_jump = crossing(errors, tolerance, rho)
    rounded_up = 2 ** math.ceil(math.log2(min(size, sizes[-1])))

    def if_untried(n: float) -> Iterator[tuple[int, int]]:
        if (n := _clip(sizes, n)) not in errors:
            yield n, _FEW_GRAPHS if n > 4096 else 4 * _FEW_GRAPHS

    def if_too_few(drawn: list[int], up_to: int) -> Iterator[tuple[int, int]]:
        """At those sizes with fewer than `up_to` graphs, fewest first, double them, and reach `enough` at least."""
        for n in sorted(drawn, key=lambda n: len(errors[n])):
            if len(errors[n]) < up_to:
                yield n, max(len(errors[n]), enough(rho) - len(errors[n]))

    if passes is None:  # No size has passed yet, so go up, or else sharpen the slope that is extrapolated.
        assert fails is not None
        yield from if_untried(min(max(rounded_up, 2 * fails), 4 * fails))
        yield from if_untried(2 * fails)
        if len(errors) == 1:
            yield from if_untried(fails // 4)
        yield from if_too_few([n for n in errors if 16 * n >= fails], 4 * enough(rho))  # These sizes set the slope.
        return
    ends = [passes] if fails is None else [fails, passes]
    if fails is None:  # No size has failed yet, so go down.
        yield from if_untried(min(max(rounded_up // 2, passes // 8), passes // 2))
    elif passes > 2 * fails + 1:
        yield from if_untried(min(max(rounded_up, 2 * fails), passes // 2))
    yield from if_too_few(ends, enough(rho))
    # An error that reaches 0 follows no power law, so it can be interpolated only between sizes that lie close.
    reaches_zero = is_jump or trials.target.agreement is not None or trials.lim.model.full_size < math.inf
    if fails is not None and reaches_zero and passes > 1.1 * fails:
        yield from if_untried(max(math.sqrt(fails * passes), fails + 1))
    if max(errors) < 4 * passes:  # A small graph may pass only because it lacks the rare nodes that err.
        yield from if_untried(4 * passes)
    low, high = interval(errors, tolerance, rho, limit_error=0)
    if high > _SHARP * low + 1:
        yield from if_too_few([n for n in errors if n in ends or low <= n <= high], 32 * enough(rho))


def _conclude(trials: Trials, smallest: int) -> Size:
    """Return the crossing with its interval, and warn if it is extrapolated or the limit's own error widens it."""
    errors, tolerance, rho, model = trials.errors, trials.target.tolerance, trials.target.rho, trials.lim.model
    size, fails, passes, _ = crossing(errors, tolerance, rho)
    if math.isinf(min(size, model.full_size)):
        raise ValueError(
            f"the error does not fall up to n = {max(errors)}, where its mean is {errors[max(errors)].mean():.3g}; the "
            "graphs may be too sparse to converge. To try larger ones, raise seconds and largest"
        )
    estimates = size, *interval(errors, tolerance, rho, trials.limit_error)
    size, low, high = (min(max(estimate, smallest), model.full_size) for estimate in estimates)
    n = math.ceil(size)
    measured = passes is not None and len(errors[passes]) >= enough(rho) // 2 and (bool(fails) or passes == smallest)
    if not measured:
        drawn = min(errors, key=lambda other: abs(math.log(other / n)))
        described = f"{drawn} nodes" if model.size_symbol == "n" else f"fan-out {drawn}"
        warnings.warn(
            f"{model.size_symbol} = {n} is extrapolated from {len(errors[drawn])} graphs of {described} and from other "
            "sizes; to measure it, raise seconds and largest",
            stacklevel=4,
        )
    if trials.limit_error > _LIMIT_SHARE * tolerance:
        warnings.warn(
            f"the limit's own error is {trials.limit_error / tolerance:.0%} of that allowed, which widens the interval",
            stacklevel=4,
        )
    return Size(n, basis="measured" if measured else "extrapolated", interval=(low, high))
