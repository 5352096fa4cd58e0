"""Edges of a stored matrix, which is read a few rows at a time and never copied."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import Mesh

from jgnnlimit._numerics import divide, with_derivative_of
from jgnnlimit._pytree import PyTree
from jgnnlimit._reductions import tiles
from jgnnlimit._reductions.edges import Edges, PairFunction, times_exp, with_ones
from jgnnlimit._reductions.repair import repair
from jgnnlimit._reductions.tiles import map_tiles, take
from jgnnlimit._reductions.unroll import on_all_pairs

_BLOCK = 16  # A row's Σ w|m| is bounded from below by its terms in a diagonal block of this size.
_DOMINANCE = 8  # Subtracting a loop's term keeps enough digits if it is at most this multiple of the other terms.


class DenseEdges(Edges):
    """`presence` is a mask, the number of times that each edge counts, or None if all are there.

    With `add_loops`, a loop that the mask lacks is there with weight 1.
    """

    def __init__(
        self,
        weights: Array,
        presence: Array | None,
        *,
        mesh: Mesh | None = None,
        skip_self: bool = False,
        complete: bool = False,
        add_loops: bool = False,
    ) -> None:
        self.weights, self.presence = weights, presence
        self.targets = (jnp.arange(len(weights), dtype="int32"), weights, presence)
        self.sources = jnp.arange(weights.shape[1], dtype="int32")
        self.masses = jnp.ones(weights.shape[1], weights.dtype)
        self.mesh, self.skip_self, self.complete, self.add_loops = mesh, skip_self, complete, add_loops

    def pair(self, target: PyTree, source: PyTree) -> tuple[Array, Array]:
        return self._edge(*self._stored(target, source), target[0] == source)

    def _stored(self, targets: PyTree, columns: Array | slice) -> tuple[Array, Array | None]:
        """The stored weights and presence of one target or of a tile."""
        weights, presence = jax.tree.map(lambda rows: rows[..., columns], targets[1:])
        if self.mesh is not None:
            return weights, presence
        # Cutting the matrix into tiles would copy it, so the tiles only carry its derivative, which is cheap that way.
        whole = lax.stop_gradient((self.weights, self.presence))
        values, presence = jax.tree.map(lambda matrix: matrix[targets[0], columns], whole)
        return with_derivative_of(values, weights), presence

    def _edge(self, weight: Array, presence: Array | None, is_loop: Array) -> tuple[Array, Array]:
        presence = jnp.ones_like(is_loop) if presence is None else presence
        if self.add_loops:
            weight, presence = jnp.where(is_loop & ~presence, 1, weight), presence | is_loop
        if self.skip_self:
            presence = jnp.where(is_loop, jnp.zeros_like(presence), presence)
        return jnp.where(presence, weight, 0), presence

    def _rows(self, targets: PyTree) -> tuple[Array, Array]:
        weights, presence = lax.optimization_barrier(self._stored(targets, slice(None)))
        return self._edge(weights, presence, targets[0][:, None] == self.sources)

    def _reader(self, targets: PyTree) -> Callable[[PyTree], tuple[Array, Array]]:
        # The barriers make this one fast transposition, where XLA would otherwise read with a stride, again and again.
        rows = lax.optimization_barrier(self._stored(targets, slice(None)))
        columns = lax.optimization_barrier(jax.tree.map(jnp.transpose, rows))

        def read(sources: Array) -> tuple[Array, Array]:
            weights, presence = columns if len(sources) == len(self.sources) else take(columns, sources)
            return self._edge(weights, presence, sources[:, None] == targets[0])

        return read

    def _pair_values(self, function: PairFunction, targets: PyTree, sources: PyTree) -> tuple[Array, Array]:
        weights, presence = self._reader(targets[0])(sources[0])
        return on_all_pairs(function, targets[1], sources[1], jnp.where(presence, weights, 1)), presence

    def tile_shape(self, width: int = 1) -> tuple[int, int]:
        # Whole rows: the gradient in W would otherwise be accumulated once for each tile of sources.
        height, length = super().tile_shape(width)
        count = len(self.masses)
        fewest = min(height, 128, max(tiles.LARGEST_TILE // (count * width), 1))
        return max(height * length // count, fewest), count

    def _max_height(self) -> int:
        return 2 * self.tile_shape()[0]

    def sums(self, messages: Array) -> Array:
        is_plain = self.presence is None and self.mesh is None
        if is_plain and not self.skip_self:
            return _product(self.weights, messages)
        if not is_plain or len(self.weights) <= max(self.tile_shape()[0], _BLOCK):
            return self._tiled_sums(self.targets, messages)
        return _sums_less_loops(self.weights, messages)

    def _tiled_sums(self, targets: PyTree, messages: Array) -> Array:
        return self._on_rows(lambda weights, presence: _product(weights * presence, messages), targets)

    def mean(self, messages: Array) -> Array:
        if self.presence is None:
            return self.sums(messages) / (len(self.masses) - self.skip_self)

        def tile(weights: Array, presence: Array) -> Array:
            return divide(_product(weights * presence, messages), presence.sum(1, weights.dtype, keepdims=True))

        return self._on_rows(tile, self.targets)

    def attend(self, function: PairFunction, own: PyTree, others: Array, messages: Array) -> Array:
        def tile(nodes: PyTree) -> Array:
            weights, presence = self._rows(nodes[0])
            # With the roles swapped, results have the shape (heads, targets, sources), as the rows lie in memory.
            weights = jnp.where(presence, weights, 1)
            c, logits = on_all_pairs(lambda other, own, w: function(own, other, w), others, nodes[1], weights)
            c = jnp.where(presence, presence * (1 if c is None else c), 0).astype(messages.dtype)
            if logits is not None:
                logits = jnp.where(presence, logits, -jnp.inf)
                shift = lax.stop_gradient(logits).max(
                    -1, keepdims=True, where=c != 0, initial=jnp.finfo(logits.dtype).min
                )
                c = times_exp(c, logits, shift)
            sums = jnp.stack([a @ m for a, m in zip(c, sent_by_head, strict=True)], 1)
            return divide(sums[..., :-1], sums[..., -1:])

        sent_by_head = jnp.unstack(with_ones(messages), axis=1)
        height, _ = self.tile_shape(self._width(function, own, others))
        return map_tiles(jax.checkpoint(tile), (self.targets, own), height, self.mesh)

    def _on_rows(self, function: Callable[[Array, Array], Array], targets: PyTree) -> Array:
        tile = jax.checkpoint(lambda targets: function(*self._rows(targets)))
        return map_tiles(tile, targets, self.tile_shape()[0], self.mesh)


@jax.custom_jvp
def _sums_less_loops(weights: Array, messages: Array) -> Array:
    """One product with the whole matrix, less the diagonal's part. Rows in which that loses digits are redone."""
    edges = DenseEdges(weights, None, skip_self=True)
    loops, nearby = _near_diagonal(weights, jnp.abs(messages))
    sums = _product(weights, messages) - loops * messages
    safe = (jnp.abs(loops * messages) <= _DOMINANCE * jnp.maximum(jnp.abs(sums), nearby)).all(1)
    height, _ = edges.tile_shape()
    return repair(sums, ~safe, lambda rows: edges._tiled_sums(take(edges.targets, rows), messages), height)


@functools.partial(_sums_less_loops.defjvp, symbolic_zeros=True)
def _sums_less_loops_jvp(values: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    """The derivative in the weights is cheapest as one product, and that in the messages tile by tile."""
    (weights, messages), (in_weights, in_messages) = values, tangents
    edges, sums = DenseEdges(weights, None, skip_self=True), _sums_less_loops(weights, messages)
    terms = []
    if not isinstance(in_weights, SymbolicZero):
        terms.append(jnp.where(jnp.eye(len(weights), dtype=bool), 0, in_weights) @ messages)
    if not isinstance(in_messages, SymbolicZero):
        terms.append(jax.jvp(functools.partial(edges._tiled_sums, edges.targets), (messages,), (in_messages,))[1])
    return sums, sum(terms, jnp.zeros_like(sums))


def _product(weights: Array, messages: Array) -> Array:
    """`weights @ messages`, in the forms that are fastest on a CPU."""
    # Widths in multiples of 16 are fastest, so a further channel, such as that of `with_ones`, goes by itself.
    has_extra_channel = messages.shape[1] % 16 == 1 and messages.shape[1] > 1
    parts = [messages[:, :-1], messages[:, -1:]] if has_extra_channel else [messages]
    value = jnp.hstack([weights @ part for part in parts])
    # The backward pass of this form transposes the messages and not the weights. The barriers keep XLA from undoing it.
    transposed = lax.optimization_barrier(jnp.einsum("hj,ij->hi", lax.optimization_barrier(messages.T), weights))
    return with_derivative_of(value, transposed.T)


def _near_diagonal(weights: Array, messages: Array) -> tuple[Array, Array]:
    """The diagonal, as a column, and Σ w_ij m_j over the j ≠ i in the diagonal block of each i."""

    def block(start: Array) -> tuple[Array, Array]:
        square = lax.dynamic_slice(weights, (start, start), (_BLOCK, _BLOCK))
        others = jnp.where(jnp.eye(_BLOCK, dtype=bool), 0, square)
        return jnp.diagonal(square)[:, None], others @ lax.dynamic_slice_in_dim(messages, start, _BLOCK)

    nodes = np.arange(len(weights))
    starts = np.minimum(nodes[::_BLOCK], len(weights) - _BLOCK)  # The last block overlaps the one before it.
    blocks = nodes // _BLOCK
    return take(jax.vmap(block)(jnp.asarray(starts)), (blocks, nodes - starts[blocks]))
