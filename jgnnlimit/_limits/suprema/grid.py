"""Suprema over a closed grid, for a Gaussian kernel on a box.

The kernel is a product of positive factors, so the maximum can be taken one axis at a time, whatever the sign. This
gives the winner at every grid point. Any other target compares the winners at the corners of its cell.
"""

import functools
import itertools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike

from jgnnlimit import _checks
from jgnnlimit._core.aggregation import keep_nan
from jgnnlimit._core.blocks import BLOCK
from jgnnlimit._core.program import Program, Step, with_rows
from jgnnlimit._distributions.base import Boxed
from jgnnlimit._limits.points import Connectivity, Points
from jgnnlimit._limits.solution import Query, Solution
from jgnnlimit._limits.status.causes import Cause, Status
from jgnnlimit._limits.suprema.base import Pool, Supremum, replicate_margin
from jgnnlimit._limits.suprema.below import Below
from jgnnlimit._limits.suprema.cutting_planes import around
from jgnnlimit._limits.suprema.search import Variant, climb_to_highest
from jgnnlimit._models.models import RandomGraphModel
from jgnnlimit._numerics import unless_differentiated
from jgnnlimit._reductions.offers import Gaussian, offers
from jgnnlimit._reductions.tiles import map_tiles, split, take

_MOST_COPIES = 8  # `where_to_compare` makes at most so many copies of each point.
_RUN = 4  # Sources that one turn of the inner loop compares.
# What the default grid may take: points, values over all channels, comparisons for each channel, and points on an axis.
_MOST_POINTS, _MOST_VALUES, _MOST_COMPARISONS, _LONGEST_SIDE = 8e5, 1.3e7, 1.5e8, 4096


class Grid(Supremum):
    """`side` points on each axis, for messages of up to `width` channels.

    A replicate may repeat its points up to `padded_side`, so that it has the limit's shapes and shares its code.
    """

    def __init__(
        self, side: int, width: int, margin: float = 0.0, padded_side: int | None = None, is_replicate: bool = False
    ) -> None:
        self.side, self.width, self.margin = side, width, margin
        self.padded_side, self.is_replicate = padded_side, is_replicate

    @classmethod
    def fitting(cls, model: RandomGraphModel, program: Program, factor: float) -> Self | None:
        dim, width = model.distribution.dim, max(program.widths)
        separable = offers(model.kernel, Gaussian) and offers(model.distribution, Boxed) and model.edges is None
        plain = model.noise is None and not (program.uses("max", on_pairs=True) or program.uses("apply"))
        if not (separable and plain and dim <= 5):
            return None
        if program.uses("mean", slice(-1), on_pairs=True):  # Such a layer has to be evaluated at every grid point.
            factor /= 4
        count = min(_MOST_POINTS, _MOST_VALUES / width) * factor
        comparisons = _MOST_COMPARISONS * factor * min(16 / width, 1)
        side = min(count ** (1 / dim), (comparisons / dim) ** (1 / (dim + 1)), _LONGEST_SIDE * factor**0.5)
        return cls(max((int(side) - 1) | 1, 5), width)  # An odd side puts a point at the centre.

    def points(self, model: RandomGraphModel) -> Points:
        return _all_points(self._lattice(model))

    def pool(self, points: Points, sent: Array, query: Query, below: Below) -> tuple[Pool, Array | None]:
        sent = with_rows(sent, len(points.latents))
        lattice = self._lattice(below.model)
        if query.connectivity.weights == "everyone":
            return _OnLattice(points, sent, lattice), None
        sent, winners, maxima = _maxima_on_grid(lattice, points.latents, sent)
        table = _Winners(points, sent, lattice, winners, counts_own_point=not self.is_replicate)
        return table, None if query.connectivity.has_loop else maxima

    def replicates(self, model: RandomGraphModel, program: Program) -> list["Grid"]:
        # The two grids share only the corners and the centre, so their errors do not cancel.
        sides = [s for s in range(3, int(0.8 * self.side) + 1, 2) if s <= 5 or math.gcd(self.side - 1, s - 1) == 2]
        side = min(sides, key=lambda side: abs(side - 0.7 * self.side))
        is_small = self.side**model.distribution.dim <= _MOST_POINTS  # To pad a larger grid costs more than compiling.
        return [Grid(side, self.width, replicate_margin(), self.side if is_small else None, is_replicate=True)]

    def where_to_compare(self, model: RandomGraphModel, points: Points) -> Points:
        """Add copies of a few points, each moved by up to a cell.

        As x moves, a grid's error rises and falls once in each cell, and so does its replicate's, in other cells. At
        a single x the two are often equal by chance.
        """
        box, copies = self._lattice(model).box, min(_MOST_COPIES, BLOCK // len(points.latents))
        if copies < 2:
            return points
        x: Any = points.latents
        if _checks.is_concrete(x):
            x = np.asarray(x)  # NumPy needs no compilation.
        cells = np.random.default_rng(0).uniform(-1, 1, (copies, 1, box.dim))
        cells[0] = 0
        shifts = (cells * np.subtract(box.high, box.low) / (self.side - 1)).astype(x.dtype)
        is_inside = (x + shifts >= np.array(box.low, x.dtype)) & (x + shifts <= np.array(box.high, x.dtype))
        return Points((x + shifts * is_inside).reshape(-1, box.dim))

    def highest(self, solution: Solution) -> Array:
        output = Below.of(solution, solution.program.outputs[-1], self.nesting)
        return climb_to_highest(output, Variant(margin=np.float32(self.margin)))

    def within(self, margin: float) -> Self:
        return self.replace(margin=margin)

    def marks(self, solution: Solution, step: Step, points: Points, inherited: Status) -> None:
        return None

    def doubt(self, solution: Solution, step: Step) -> Status:
        # On a grid as coarse as the kernel every point is its own maximiser, and so it is on the replicate's.
        lattice = self._lattice(solution.model)
        is_coarse = lattice.box.extent / (self.side - 1) > 0.7 * lattice.kernel.scale  # An array scale may be traced.
        return None if step.operation.view == "everyone" or is_coarse is False else Cause.FEW_POINTS * is_coarse

    def size(self, model: RandomGraphModel) -> float:
        return self.side**model.distribution.dim / 10  # Sums under this kernel are fast.

    def cost(self, model: RandomGraphModel, program: Program, targets: float) -> float:
        dim = model.distribution.dim  # The second term is memory, which must stop a refinement too.
        return max(10.0 * dim * self.side ** (dim + 1), 400.0 * self.width * self.side**dim)

    def _lattice(self, model: RandomGraphModel) -> "_Lattice":
        return _Lattice(
            model.distribution,
            model.kernel,
            np.float32(self.margin),
            np.int32(self.side),
            self.padded_side or self.side,
        )


@struct.dataclass
class _Lattice:
    """The geometry of a grid, whose points are numbered in row-major order."""

    box: Any
    kernel: Any
    margin: ArrayLike
    distinct: Any  # Of the `side` points on an axis, so many differ. The last one fills the rest.
    side: int = struct.field(pytree_node=False)

    def units(self, digits: Array) -> Array:
        """Coordinates in [0, 1], from positions along the axes, which are a point's digits in base `side`."""
        units = jnp.minimum(digits, self.distinct - 1).astype(float) / (self.distinct - 1)
        return units + (1 - 2 * units) * self.margin

    def digits(self, index: Array) -> Array:
        strides = [jnp.int32(self.side**axis) for axis in reversed(range(self.box.dim))]
        return jnp.stack([lax.rem(lax.div(index, stride), jnp.int32(self.side)) for stride in strides], -1)

    def points(self, index: Array) -> Array:
        return self.box.place(self.units(self.digits(index)))

    def is_outside(self, x: Any) -> Any:
        """Which points lie more than a cell away from the box."""
        low, high = np.array(self.box.low), np.array(self.box.high)
        return (abs(x - (low + high) / 2) > (high - low) * (0.5 + 1 / self.side)).any(1)

    def value(self, messages: Array, x: Array, winners: Array) -> Array:
        """W(x, y) g(y) at the grid points `winners`, of shape (points, ..., channels)."""
        weights = self.kernel(x.reshape(len(x), *[1] * (winners.ndim - 1), -1), self.points(winners))
        return weights * messages[winners, jnp.arange(winners.shape[-1])]


class _OnLattice(Pool):
    def __init__(self, points: Points, sent: Array, lattice: _Lattice) -> None:
        self.points, self.sent, self.lattice = points, sent, lattice

    def around_peaks(self, query: Query, below: Below) -> Array:
        units = self.lattice.units(self.lattice.digits(self.winners(query)))
        return jnp.clip(around(units, 1 / self.lattice.distinct), 0, 1)

    def at(self, model: RandomGraphModel, places: Array) -> Points:
        return super().at(model, self.lattice.box.place(places))


class _Winners(_OnLattice):
    """`on_grid` holds the grid point that wins at each grid point."""

    def __init__(self, points: Points, sent: Array, lattice: _Lattice, on_grid: Array, counts_own_point: bool) -> None:
        self.points, self.sent, self.lattice, self.on_grid = points, sent, lattice, on_grid
        self.counts_own_point = counts_own_point

    def tries_own_point(self, nesting: int) -> bool:
        return True

    def is_cheap(self, nesting: int, connectivity: Connectivity) -> bool:
        return True

    def best(self, query: Query, below: Below) -> Array:
        if _checks.is_concrete(query.targets) and self.lattice.is_outside(np.asarray(query.targets)).any():
            return super().best(query, below)  # No cell holds such a point, so the whole grid is searched.
        return _maxima_at(self.lattice, self.sent, self.on_grid, query.targets)

    def winners(self, query: Query) -> Array:
        return _best_corner(*lax.stop_gradient((self.lattice, self.sent, self.on_grid, query.targets)))


@jax.jit
def _all_points(lattice: _Lattice) -> Points:
    # The barrier stops XLA from computing this large constant while it compiles.
    latents = lattice.points(lax.optimization_barrier(jnp.arange(lattice.side**lattice.box.dim, dtype="int32")))
    return Points(latents, None, jnp.ones(len(latents), bool))


@jax.jit
def _maxima_on_grid(lattice: _Lattice, latents: Array, messages: Array) -> tuple[Array, Array, Array]:
    """The messages, and the winners and the maxima at the grid's own points."""
    maxima, winners = _winners_on_grid(lattice, messages)
    messages = keep_nan(messages, messages)  # A NaN then shows whichever point wins, and no target has to look for it.
    at_winners = jax.checkpoint(_Lattice.value)(lattice, messages, latents, winners)
    return messages, winners, unless_differentiated(keep_nan(messages, maxima).astype(at_winners.dtype), at_winners)


@jax.jit
def _maxima_at(lattice: _Lattice, messages: Array, winners: Array, x: Array) -> Array:
    best = _best_corner(*lax.stop_gradient((lattice, messages, winners, x)))
    maxima = jax.checkpoint(_Lattice.value)(lattice, messages, x, best)
    return jnp.where(lattice.is_outside(x)[:, None], jnp.nan, maxima)


def _winners_on_grid(lattice: _Lattice, messages: Array) -> tuple[Array, Array]:
    """The maximum at each grid point, and which grid point attains it."""
    box, size, scale = lattice.box, lattice.side, lax.stop_gradient(lattice.kernel.scale)
    units = lattice.units(jnp.arange(size, dtype="int32")).astype(messages.dtype)
    extents = jnp.asarray(np.subtract(box.high, box.low), messages.dtype) / scale

    def one_axis(state: tuple[Array, Array], extent: Array) -> tuple[tuple[Array, Array], None]:
        """Maximise over the leading axis, and move it to the back."""
        values, winners = (array.reshape(size, -1) for array in state)
        weights = jnp.exp(-((extent * (units[:, None] - units)) ** 2)).astype(units.dtype)
        best, position = _leading_axis(weights, values, lattice.distinct)
        return (best.ravel(), jnp.take_along_axis(winners.T, position, 1).ravel()), None

    # The barrier stops XLA from computing this large constant while it compiles.
    start = lax.optimization_barrier(lax.broadcasted_iota("int32", messages.shape, 0))
    (maxima, winners), _ = lax.scan(one_axis, (lax.stop_gradient(messages).ravel(), start.ravel()), extents)
    # Once every axis has moved to the back, the channels lead.
    return maxima.reshape(-1, len(messages)).T, winners.reshape(-1, len(messages)).T


def _leading_axis(weights: Array, values: Array, distinct: Array) -> tuple[Array, Array]:
    """max and first argmax over s < `distinct` of weights[s, t] * values[s, r], with shape (r, t)."""
    size, count = values.shape
    runs = split((weights, jnp.arange(size, dtype="int32")), _RUN)

    def chunk(rows: Array) -> tuple[Array, Array]:
        def step(run: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            (weights, index), values = take((runs, columns), run)
            # The longer of the two axes goes last, where XLA vectorises.
            products = [jnp.outer(w, v) if wide else jnp.outer(v, w) for w, v in zip(weights, values, strict=True)]
            best = functools.reduce(lambda top, product: jnp.where(product > top, product, top), products, state[0])
            position = state[1]
            for j in reversed(range(_RUN)):
                position = jnp.where(products[j] == best, index[j], position)
            return best, jnp.where(best > state[0], position, state[1])

        wide, columns = len(rows) > size, split(rows.T, _RUN)
        shape = (size, len(rows)) if wide else (len(rows), size)
        start = jnp.full(shape, -jnp.inf, values.dtype), jnp.zeros(shape, "int32")
        best, position = lax.fori_loop(0, -(-distinct // _RUN), step, start)
        return (best.T, position.T) if wide else (best, position)

    return map_tiles(chunk, values.T, min(max((1 << 16) // size, 16), count))


def _best_corner(lattice: _Lattice, messages: Array, winners: Array, x: Array) -> Array:
    """The best, at each x, of the points that win at the corners of its cell."""
    box, side = lattice.box, lattice.side
    strides = (side ** np.arange(box.dim)[::-1]).astype("int32")
    corners = np.array(list(itertools.product((0, 1), repeat=box.dim)), "int32") @ strides

    def choose(x: Array) -> Array:
        unit = (x - jnp.array(box.low, x.dtype)) / jnp.asarray(np.subtract(box.high, box.low), x.dtype)
        digits = jnp.clip((unit * (lattice.distinct - 1)).astype("int32"), 0, lattice.distinct - 2)
        cell = (digits * strides).sum(1, dtype="int32")
        candidates = winners[cell[:, None] + corners]
        best = jnp.argmax(lattice.value(messages, x, candidates), 1, keepdims=True)
        return jnp.take_along_axis(candidates, best, 1)[:, 0]

    return map_tiles(choose, x, 1024)
