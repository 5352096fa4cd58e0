"""Draw graphs against the clock, and keep their errors."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jgnnlimit._limits.base import Limit, Readout
from jgnnlimit._study import cells
from jgnnlimit._study.comparison import Comparison

_CHECKED_NODES = 256  # For an agreement, the limit's own error is estimated at so many nodes.


class Target(NamedTuple):
    """An error of at most `epsilon`, or else at least this `agreement`, on all but a share `rho` of graphs."""

    epsilon: float | None
    agreement: float | None
    rho: float
    readout: Readout | None

    @property
    def tolerance(self) -> float:
        """The largest error allowed. For an agreement, the error is the share of nodes that change class.

        No power law falls to a share of 0, so for an agreement of 1 the error is the number of those nodes, and the
        tolerance lies between 0 and 1 of them.
        """
        if self.epsilon is not None:
            return self.epsilon
        assert self.agreement is not None
        return 0.5 if self.agreement == 1 else 1 - self.agreement + 1e-12  # In floats, 1 - 0.9 is less than 0.1.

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

    def show(self, text: str) -> float:
        """Say what happens next, and return the seconds since the last call."""
        before, self._last = self._last, time.perf_counter()
        self._advance(self._last - before, text)
        return self._last - before


class Trials:
    """The errors of the graphs drawn so far, and what they cost."""

    def __init__(self, lim: Limit, key: Array, target: Target, clock: Clock) -> None:
        self.lim, self.key, self.target, self.clock = lim, key, target, clock
        self.errors: dict[int, np.ndarray] = {}
        self.limit_error = 0.0  # By how much the limit's own error can move a graph's.
        self._comparison = Comparison(lim, target.readout, nodewise=target.readout is None)
        self._seconds: dict[int, float] = {}  # For one graph, in the fastest batch, which compiled nothing.

    def draw(self, n: int, graphs: int) -> None:
        """Draw so many more graphs of size n, or fewer if the time runs out.

        The clock is read only between batches, so one batch and its compilation can overrun it.
        """
        known, text = list(self.errors.get(n, ())), f"{graphs} graphs at {self.lim.model.size_symbol} = {n}"
        key, wanted = jax.random.fold_in(self.key, len(known)), len(known) + graphs
        self.clock.show(text)
        chunks = cells.chunks(self.lim.model.node_count(n), list(range(graphs)))
        for batch in np.concatenate(list(chunks)):  # Batches are whole, so the last may hold more graphs than wanted.
            known.extend(self._measure(cells.run_chunk(self.lim, key, n, batch[None]), is_first=not known))
            self._seconds[n] = min(self._seconds.get(n, math.inf), self.clock.show(text) / len(batch))
            if self.clock.left < 0 and len(known) > 1:  # An interval needs two errors of each size.
                break
        if not np.isfinite(known).all():
            raise ValueError(f"the network or its limit is not finite at {self.lim.model.size_symbol} = {n}")
        self.errors[n] = np.array(known[:wanted], float)

    def affordable(self, n: int) -> int:
        """How many graphs fit in the time left, if their cost grows like the square of their nodes."""
        nearest = max((size for size in self._seconds if size <= n), default=min(self._seconds))
        growth = max(self.lim.model.node_count(n) / self.lim.model.node_count(nearest), 1) ** 2
        return int(self.clock.left / (self._seconds[nearest] * growth))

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
            outputs, limits = chunk.outputs, cells.limit_at(self.lim, chunk.sites())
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
        return float(self.lim.error(chunk.latents[0, nodes], chunk.noise[0, nodes] if self.lim.model.noise else None))
