"""Draw graphs against the clock, and bound the quantile of their errors."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import scipy
from jax import Array

from jgnnlimit._limits.setup import Setup
from jgnnlimit._limits.solver import Readout
from jgnnlimit._study import cells
from jgnnlimit._study.comparison import Comparison

_CHECKED_NODES = 256  # For an agreement, the limit's own error is estimated at so many nodes.
_FEW_GRAPHS = 10  # A size gets so many graphs first, which show whether it fails by far.
# The limit is refined until its own error is at most this share of the error allowed.
_LIMIT_SHARE = 0.05
# A refined limit may visit so many pairs in a layer for each second that is left, and so many at most.
_WORK_A_SECOND, _LARGEST_WORK = 1e8, 1e10


class OutOfTime(Exception):
    """The graphs that were asked for do not fit in the time left."""


class Target(NamedTuple):
    """An error of at most `epsilon`, or else at least this `agreement`, on all but a share `rho` of graphs."""

    epsilon: float | None
    agreement: float | None
    rho: float
    readout: Readout | None

    @property
    def tolerance(self) -> float:
        """The largest error allowed. For an agreement, the error is the share of nodes that change class.

        For an agreement of 1 it is the number of those nodes, and the tolerance lies between 0 and 1 of them.
        """
        if self.epsilon is not None:
            return self.epsilon
        assert self.agreement is not None
        return 0.5 if self.agreement == 1 else 1 - self.agreement + 1e-12  # In floats, 1 - 0.9 is less than 0.1.

    def graphs(self, failures: int) -> int:
        """The number of graphs among which so many may fail. A large rho gets as many as the default does."""
        return math.ceil(failures / min(self.rho, 0.05))

    def error_of_classes(self, changed: np.ndarray) -> np.ndarray:
        """Each graph's error, from whether each of its nodes changed class."""
        return changed.sum(1) if self.agreement == 1 else changed.mean(1)


class Clock:
    """The time that a search has left, and its progress bar."""

    def __init__(self, seconds: float, advance: Callable[[float, str], None]) -> None:
        self._advance, self._last = advance, time.perf_counter()
        self._deadline = self._last + seconds

    @property
    def left(self) -> float:
        return self._deadline - time.perf_counter()

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        left = self.left
        try:
            yield
        finally:
            self._last = time.perf_counter()
            self._deadline = self._last + left

    def show(self, text: str) -> float:
        """Say what happens next, and return the seconds since the last call."""
        before, self._last = self._last, time.perf_counter()
        self._advance(self._last - before, text)
        return self._last - before


class Trials:
    """The errors of the graphs drawn so far, and what they cost."""

    def __init__(self, lim: Setup, key: Array, target: Target, clock: Clock) -> None:
        self.lim, self.key, self.target, self.clock = lim, key, target, clock
        self.errors: dict[int, list[float]] = {}
        self.limit_error = 0.0  # By how much the limit's own error can move a graph's.
        self._comparison = Comparison(lim, target.readout, target.readout is None, lim.solver.coarse())
        self._seconds: dict[int, float] = {}  # For one graph, in the fastest batch, which compiled nothing.

    def decide(self, n: int, most: int) -> bool | None:
        """Whether size n suffices, or None if that is open and `most` graphs cannot show that it does."""
        while True:
            self.draw(n, min(max(2 * len(self.errors.get(n, ())), _FEW_GRAPHS), most))
            low, high = self.interval(self.errors[n])
            if not low <= self.target.tolerance < high:
                return high <= self.target.tolerance
            at_best = self.errors[n] + [0.0] * (most - len(self.errors[n]))
            if self.interval(at_best)[1] > self.target.tolerance:
                return None

    def interval(self, errors: list[float]) -> tuple[float, float]:
        """A 95% interval for the 1 - rho quantile of the error, which holds whatever its law.

        The limit's own error has an unknown sign, so it widens both ends.
        """
        low, high = np.ravel(scipy.stats.quantile_test(errors, p=1 - self.target.rho).confidence_interval())
        # An end is NaN if there are too few graphs for it.
        return float(np.fmax(low - self.limit_error, 0)), float(np.fmin(high + self.limit_error, math.inf))

    def draw(self, n: int, graphs: int) -> None:
        """Draw graphs of size n until there are at least so many.

        The clock is read only between batches, so one batch and its compilation can overrun it.
        """
        symbol = self.lim.model.size_symbol
        while len(known := self.errors.get(n, [])) < graphs:
            if self.clock.left < 0 or not (known or self.can_afford(n)):
                raise OutOfTime
            self.clock.show(text := f"{graphs} graphs at {symbol} = {n}")
            batch = next(cells.chunks(self.lim.model.node_count(n), [len(known)]))
            errors = self._measure(cells.run_chunk(self.lim, self.key, n, batch), is_first=not known)
            if not np.isfinite(errors).all():
                raise ValueError(f"the network or its limit is not finite at {symbol} = {n}")
            self._seconds[n] = min(self._seconds.get(n, math.inf), self.clock.show(text) / len(errors))
            self.errors[n] = known + errors
            if not known and self.limit_error > _LIMIT_SHARE * self.target.tolerance:
                self._refine()

    def can_afford(self, n: int) -> bool:
        """Whether a few graphs of size n fit in the time left. One batch is no guide, as it had to be compiled."""
        return sum(map(len, self.errors.values())) < _FEW_GRAPHS or self.seconds_for(n, _FEW_GRAPHS) < self.clock.left

    def seconds_for(self, n: int, graphs: int) -> float:
        """The time that these graphs will take, if their cost grows like the square of their nodes."""
        nearest = max((size for size in self._seconds if size <= n), default=min(self._seconds))
        growth = max(self.lim.model.node_count(n) / self.lim.model.node_count(nearest), 1) ** 2
        return graphs * growth * self._seconds[nearest]

    def _refine(self) -> None:
        """Go over to a finer limit if the time allows, and drop the errors against this one."""
        self.clock.show("refining the limit")
        solver, work = self._comparison.solver, min(_WORK_A_SECOND * self.clock.left, _LARGEST_WORK)
        is_coarse = solver.resolution < self.lim.solver.resolution
        if finer := self._comparison.by(self.lim.solver if is_coarse else solver.refined(work)):
            self._comparison, self.errors, self.limit_error = finer, {}, 0.0
        elif math.isinf(self.limit_error):
            cause = "the limit cannot tell its own error, so no size is known to come near it."
            raise ValueError(" ".join([cause, *self.lim.solver.notes]))
        elif self.limit_error >= self.target.tolerance:
            excess = f", {self.limit_error:.2g}, is not below epsilon"
            excess = excess if self.target.agreement is None else " could change more classes than the agreement allows"
            raise ValueError(
                f"the limit's own error{excess}, and no finer limit fits in the time left; raise seconds or the "
                "limit's resolution, or use float64"
            )

    def _measure(self, chunk: cells.Chunk, *, is_first: bool) -> list[float]:
        """Each graph's error. The limit's own is estimated on the first graphs of each size."""
        if self.target.agreement is not None:
            return self._changes_of_class(chunk, is_first=is_first)
        rows, _ = self._comparison.rows(chunk, error=None if is_first else 0.0)  # None asks for an estimate.
        pooled = self.target.readout is not None
        self.limit_error = max(self.limit_error, rows[0].pooled_limit_error if pooled else rows[0].limit_error)
        return [row.pooled if pooled else row.mae for row in rows]

    def _changes_of_class(self, chunk: cells.Chunk, *, is_first: bool) -> list[float]:
        """Each graph's error for an agreement, or NaN if an output is NaN."""
        if self.target.readout is None:
            outputs, limits = chunk.outputs, self._comparison.values_at(chunk.sites())
        else:
            outputs = getattr(np, self.target.readout)(chunk.outputs, 1, keepdims=True)
            limits = np.broadcast_to(self._comparison.pooled[0], outputs.shape)
        if is_first:
            # The limit's class is uncertain where its error could swap the two largest outputs.
            error, margins = self._error_of_limit_values(chunk), np.ptp(np.sort(limits)[..., -2:], -1)
            uncertain = self.target.error_of_classes((margins > 0) & (margins < 2 * error)).mean()
            self.limit_error = max(self.limit_error, float(uncertain) if np.isfinite(error) else math.inf)
        errors = self.target.error_of_classes(outputs.argmax(2) != limits.argmax(2))
        return np.where((np.isnan(outputs) | np.isnan(limits)).any((1, 2)), np.nan, errors).tolist()

    def _error_of_limit_values(self, chunk: cells.Chunk) -> float:
        if self.target.readout is not None:
            return self._comparison.pooled[1]
        nodes = np.arange(_CHECKED_NODES) % chunk.latents.shape[1]
        return self._comparison.error_at(chunk.sites()[0, nodes])
