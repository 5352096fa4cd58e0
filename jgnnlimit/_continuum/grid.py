"""Suprema over a closed grid, for a Gaussian kernel on a box.

The kernel is a product of positive factors, so the maximum can be taken one axis at a time, whatever the sign.
"""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgnnlimit._graphs.distributions import Box
from jgnnlimit._reductions.tiles import map_tiles, split

_RUN = 4


class Table(NamedTuple):
    """One maximum of one layer: the messages on the grid, and which grid point wins at each grid point."""

    messages: Array
    winners: Array


def points_at(box: Box, size: int, index: Array, dtype: Any) -> Array:
    digits = [lax.rem(lax.div(index, jnp.int32(size**axis)), jnp.int32(size)) for axis in reversed(range(box.dim))]
    return box.place(jnp.stack(digits, -1).astype(dtype) / (size - 1))


def tabulate(kernel: Any, box: Box, size: int, messages: Array) -> Table:
    steps = jnp.linspace(0, 1, size, dtype=messages.dtype)
    sides = jnp.asarray(np.subtract(box.high, box.low), messages.dtype) / lax.stop_gradient(kernel.scale)

    def one_axis(state: tuple[Array, Array], side: Array) -> tuple[tuple[Array, Array], None]:
        """Maximise over the leading axis, and move it to the back."""
        values, winners = (array.reshape(size, -1) for array in state)
        best, position = _leading_axis(jnp.exp(-((side * (steps[:, None] - steps)) ** 2)).astype(steps.dtype), values)
        return (best.ravel(), jnp.take_along_axis(winners.T, position, 1).ravel()), None

    # The barrier stops XLA from computing this large constant while it compiles.
    start = lax.optimization_barrier(lax.broadcasted_iota("int32", messages.shape, 0))
    (_, winners), _ = lax.scan(one_axis, (lax.stop_gradient(messages).ravel(), start.ravel()), sides)
    return Table(messages, winners.reshape(-1, len(messages)).T)


def _leading_axis(weights: Array, values: Array) -> tuple[Array, Array]:
    """max and first argmax over s of weights[s, t] * values[s, r], with shape (r, t)."""
    size, count = values.shape
    runs = split((weights, jnp.arange(size, dtype="int32")), _RUN)

    def chunk(rows: Array) -> tuple[Array, Array]:
        def step(state: tuple[Array, Array], run: Any) -> tuple[tuple[Array, Array], None]:
            (weights, index), values = run
            # The longer of the two axes goes last, where XLA vectorises.
            offers = [jnp.outer(w, v) if wide else jnp.outer(v, w) for w, v in zip(weights, values, strict=True)]
            best = functools.reduce(lambda top, offer: jnp.where(offer > top, offer, top), offers, state[0])
            position = state[1]
            for j in reversed(range(_RUN)):
                position = jnp.where(offers[j] == best, index[j], position)
            return (best, jnp.where(best > state[0], position, state[1])), None

        wide = len(rows) > size
        shape = (size, len(rows)) if wide else (len(rows), size)
        start = jnp.full(shape, -jnp.inf, values.dtype), jnp.zeros(shape, "int32")
        (best, position), _ = lax.scan(step, start, (runs, split(rows.T, _RUN)))
        return (best.T, position.T) if wide else (best, position)

    return map_tiles(chunk, values.T, min(max((1 << 16) // size, 16), count))


def value_at(kernel: Any, box: Box, size: int, table: Table, x: Array, winners: Array) -> Array:
    """W(x, y) g(y) at the grid points `winners`, of shape (points, ..., channels)."""
    y = points_at(box, size, winners, x.dtype)
    weights = kernel(x.reshape(len(x), *[1] * (winners.ndim - 1), -1), y)
    return weights * table.messages[winners, jnp.arange(winners.shape[-1])]


def supremum(kernel: Any, box: Box, size: int, table: Table, x: Array) -> Array:
    """The best, at each x, of the points that win at the corners of its cell."""
    strides = size ** np.arange(box.dim)[::-1]
    corners = (np.array(list(itertools.product((0, 1), repeat=box.dim))) @ strides).astype("int32")
    frozen, fixed = lax.stop_gradient((kernel, table))

    def choose(x: Array) -> Array:
        unit = (x - jnp.array(box.low, x.dtype)) / jnp.asarray(np.subtract(box.high, box.low), x.dtype)
        cell = (jnp.clip((unit * (size - 1)).astype("int32"), 0, size - 2) * strides.astype("int32")).sum(
            1, dtype="int32"
        )
        candidates = table.winners[cell[:, None] + corners]
        best = jnp.argmax(value_at(frozen, box, size, fixed, x, candidates), 1, keepdims=True)
        return jnp.take_along_axis(candidates, best, 1)[:, 0]

    winners = map_tiles(choose, lax.stop_gradient(x), 1024)
    return jax.checkpoint(lambda *args: value_at(args[0], box, size, *args[1:]))(kernel, table, x, winners)
