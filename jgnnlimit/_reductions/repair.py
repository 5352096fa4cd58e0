"""Recompute the rows for which a fast path may be wrong, in a time that grows with their number.

Shapes are static under `jit`, so those rows cannot be picked out. They are sorted to the front instead. All rows are
then split into groups, and the groups into groups again, and a `cond` skips each group that holds none of them.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgnnlimit._reductions import tiles

_GROUPS = 16


def repair(values: Array, failed: Array, exact: Callable[[Array], Array], size: int) -> Array:
    """Replace the rows that have `failed` with `exact(their numbers)`, which is given up to `size` at a time."""
    count = largest_in_batch(failed.sum())

    def first_rows(rows: Array, count: Array) -> Array:
        """The exact values of at least the first `count` of these rows, and zeros for the groups after them."""
        # A while loop has no reverse derivative. Nested groups let both passes skip most of the rows in a few steps.
        if len(rows) <= size:
            return exact(rows)
        group_count = min(-(-len(rows) // size), _GROUPS)
        groups = tiles.split(rows, -(-len(rows) // group_count))
        blank = jnp.zeros((groups.shape[1], values.shape[1]), values.dtype)

        @jax.checkpoint
        def group(part: tuple[Array, Array]) -> Array:
            rows, remaining = part
            return lax.cond(remaining > 0, first_rows, lambda *_: blank, rows, remaining)

        results = lax.map(group, (groups, count - groups.shape[1] * jnp.arange(len(groups))))
        return results.reshape(-1, values.shape[1])[: len(rows)]

    @jax.checkpoint
    def repaired() -> Array:
        rows = jnp.argsort(~failed)
        redone = jnp.zeros_like(values).at[rows].set(first_rows(rows, count), unique_indices=True)
        return jnp.where(failed[:, None], redone, values)

    return lax.cond(count > 0, repaired, lambda: values)


@jax.custom_batching.custom_vmap
def largest_in_batch(count: Array) -> Array:
    """One answer for all of a `vmap`: a batched condition would run both branches."""
    return count


largest_in_batch.def_vmap(lambda _size, _batched, count: (largest_in_batch(count.max(0)), False))
