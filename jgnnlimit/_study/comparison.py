"""Turn graphs' outputs into rows, against a limit that is refined until its own error no longer matters.

The limit's own error is estimated from its replicates, which compute it again in other ways. A limit with maxima may be
slow, as it runs a local search for the supremum, a climb, at each point. It then also has a quick value that skips most
climbs. All nodes get the quick value, and only those that may set the MAE get the full one.
"""

import functools
from typing import Any

import numpy as np

from jgnnlimit._limits.setup import Setup
from jgnnlimit._limits.solver import Readout, Solver, rounding
from jgnnlimit._limits.status.causes import Status
from jgnnlimit._study import cells
from jgnnlimit._study.result import RESOLVED, rounding_floor
from jgnnlimit._study.store import Row

# A layer of a refined limit may visit so many pairs, which takes some tens of seconds on two cores.
_LARGEST_WORK = 1e10
# A slow limit gives its full value at so many nodes at a time, and at so many of one graph at most.
_AT_ONCE, _MOST_CLIMBED = 8, 64
# The error of any other limit with maxima is estimated at so many of a graph's worst nodes.
_WORST_NODES = 1024
# The limit's error and its status are found at so many nodes at most.
_MOST_CHECKED = 2048
# At one node the replicates may agree by chance, so its error is raised by this share of the largest at any node.
_SHARED_ERROR = 0.1
# The pilot, the first graphs of a size, may overstate the mean MAE, so the limit aims for this share of the pilot's.
_PILOT_MARGIN = 0.7
# A coarser limit than the user's serves only if its error is under this share of the MAE.
_COARSE_SHARE = 0.005


class Comparison:
    """Compares graphs with the limit at one resolution, and keeps what is worth computing only once."""

    def __init__(self, lim: Setup, readout: Readout | None, nodewise: bool, solver: Solver | None = None) -> None:
        self.lim, self.readout, self.nodewise, self.solver = lim, readout, nodewise, solver or lim.solver
        self.is_slow = self.solver.is_slow

    @functools.cached_property
    def coarse(self) -> "Comparison | None":
        return self.by(self.solver.coarse())

    @functools.cached_property
    def finer(self) -> "Comparison | None":
        return self.by(self.solver.refined(_LARGEST_WORK))

    def by(self, solver: Solver | None) -> "Comparison | None":
        return None if solver is None else Comparison(self.lim, self.readout, self.nodewise, solver)

    @functools.cached_property
    def pooled(self) -> tuple[np.ndarray, float]:
        """The limit's readout and its error, which is infinite if the limit cannot tell it."""
        assert self.readout is not None
        return np.asarray(self.solver.readout(self.readout)[0]), _as_float(*self.solver.readout_error(self.readout))

    def values_at(self, sites: np.ndarray, block: int | None = None, *, quickly: bool = False) -> np.ndarray:
        return cells.at_sites(self.lim, functools.partial(self.solver.outputs, quickly=quickly), sites, block)[0]

    def error_at(self, sites: np.ndarray) -> float:
        return _as_float(*self.solver.error(cells.as_points(self.lim, sites)))

    def rows(self, chunk: cells.Chunk, error: float | None = None) -> tuple[list[Row], float]:
        """One row for each graph, and the size of the outputs that set the MAE.

        Without `error`, the limit's own is estimated at these graphs' nodes.
        """
        values, slack = self._values(chunk) if self.nodewise else (np.full_like(chunk.outputs, np.nan), np.nan)
        if error is None:
            error = self._limit_error(chunk, values) + slack if self.nodewise else np.nan
        gaps = np.abs(chunk.outputs - values).astype(float)  # (graphs, nodes, channels)
        pooled, pooled_error = np.full(len(gaps), np.nan), np.nan
        if self.readout is not None:
            readouts = getattr(np, self.readout)(chunk.outputs.astype(float), axis=1)
            pooled_limit, pooled_error = self.pooled
            pooled = np.abs(readouts - pooled_limit).max(1)
        columns = chunk.repeats, gaps.max((1, 2)), np.sqrt((gaps**2).mean((1, 2))), pooled
        figures = zip(*(column.tolist() for column in columns), strict=True)
        n, resolution = gaps.shape[1], self.solver.resolution
        return [Row._make((n, *row, error, pooled_error, resolution)) for row in figures], _magnitude(values, gaps)

    def _values(self, chunk: cells.Chunk) -> tuple[np.ndarray, float]:
        """The limit at the nodes, and by how much a node that got only the quick value may raise the MAE."""
        values = self.values_at(chunk.sites(), quickly=self.is_slow)
        if not self.is_slow:
            return values, 0.0
        graphs = zip(chunk.sites(), chunk.outputs, values, strict=True)
        return values, float(np.mean([self._complete_worst_nodes(*graph) for graph in graphs]))

    def _complete_worst_nodes(self, sites: np.ndarray, outputs: np.ndarray, values: np.ndarray) -> float:
        """Replace quick `values` by full ones in place, from the worst node down, while another node may set the MAE.

        Return by how much one of the remaining nodes may exceed the MAE, if its value moves as far as any seen so far.
        """
        gaps = np.abs(outputs - values).max(1)
        order, mae, largest_move, slack = np.argsort(-gaps), 0.0, 0.0, 0.0
        for start in range(0, min(len(order), _MOST_CLIMBED), _AT_ONCE):
            nodes, rest = order[start : start + _AT_ONCE], order[start + _AT_ONCE :]
            full = self.values_at(sites[nodes], _AT_ONCE)
            largest_move = max(largest_move, np.abs(full - values[nodes]).max())
            values[nodes], mae = full, max(mae, np.abs(outputs[nodes] - full).max())
            if (slack := max(gaps[rest[0]] + largest_move - mae, 0) if len(rest) else 0) == 0:
                break
        return float(slack)

    def _limit_error(self, chunk: cells.Chunk, values: np.ndarray) -> float:
        """The limit's own error at these graphs' nodes, which is infinite if the limit cannot tell it."""
        sites = chunk.sites().reshape(-1, chunk.sites().shape[-1])
        if not self.lim.program.uses("max"):
            return self.error_at(sites[:_MOST_CHECKED])
        status = self.solver.status(
            cells.as_points(self.lim, sites[: _MOST_CLIMBED if self.is_slow else _MOST_CHECKED])
        )
        return _as_float(self._effect_on_mae(chunk, values), status)

    def _effect_on_mae(self, chunk: cells.Chunk, values: np.ndarray) -> float:
        """How far the limit's error can move the MAE, on average over these graphs.

        The error of a supremum is very uneven, and counts only at the nodes and channels that come near to the MAE.
        """
        gaps, count = np.abs(chunk.outputs - values), _AT_ONCE if self.is_slow else _WORST_NODES
        order = np.argsort(-gaps.max(2))[..., None]  # Each graph's nodes, from the worst down.
        gaps, sites, values = (np.take_along_axis(array, order, 1) for array in (gaps, chunk.sites(), values))
        others = cells.at_sites(self.lim, self.solver.replicated, sites[:, :count], _AT_ONCE if self.is_slow else None)
        errors = np.abs(np.array([values[:, :count], *others]) - values[:, :count]).max(0)
        errors += _SHARED_ERROR * errors.max(1, keepdims=True)
        worst, rest, mae = gaps[:, :count], gaps[:, count:], gaps.max((1, 2))
        # The true MAE lies between these two. The `rest` of the nodes are taken to err as much as any that was checked.
        highest = np.maximum((worst + errors).max((1, 2)), rest.max((1, 2), initial=0) + errors.max((1, 2)))
        lowest = (worst - errors).max((1, 2))
        return float(np.mean(np.maximum(highest - mae, mae - lowest)) + rounding(values))


def _as_float(error: Any, status: Status) -> float:
    return np.inf if status is not None and np.any(status) else float(error)


def _magnitude(values: np.ndarray, gaps: np.ndarray) -> float:
    """The size of the output at which a graph's MAE is attained, which sets the rounding floor.

    An output near 0 is a difference of ordinary ones, so it counts as large as its channel's typical output.
    """
    magnitudes = np.abs(values.astype(float))
    magnitudes = np.maximum(magnitudes, np.quantile(magnitudes, 0.75, axis=1, keepdims=True))
    if not gaps.any():
        return float(magnitudes.max())
    return float(np.mean([of_graph.flat[gap.argmax()] for of_graph, gap in zip(magnitudes, gaps, strict=True)]))


def refined_for(comparison: Comparison, pilot: cells.Chunk, refinements: int) -> tuple[Comparison, list[Row], float]:
    """The coarsest limit that serves one size. Only the first graphs decide, so it depends on the key and n alone."""
    floor = rounding_floor(pilot.outputs.dtype.name, np.abs(pilot.outputs).max())

    def serves(rows: list[Row], share: float) -> bool:
        errors = {"mae": rows[0].limit_error, "pooled": rows[0].pooled_limit_error}
        allowed = {name: max(share * np.mean([getattr(row, name) for row in rows]), floor / 2) for name in errors}
        return not any(errors[name] > allowed[name] for name in errors)

    if refinements and comparison.coarse:
        rows, magnitude = comparison.coarse.rows(pilot)
        if serves(rows, _COARSE_SHARE):
            return comparison.coarse, rows, magnitude
    while True:
        rows, magnitude = comparison.rows(pilot)
        if serves(rows, _PILOT_MARGIN * RESOLVED) or not (refinements and comparison.finer):
            return comparison, rows, magnitude
        comparison, refinements = comparison.finer, refinements - 1
