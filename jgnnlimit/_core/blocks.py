"""Run a compiled function of rows on blocks of one size, so that it is compiled once for any number of rows."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from jgnnlimit import _checks
from jgnnlimit._pytree import PyTree

BLOCK = 1024
PADDED_GRAPH = 4096  # A study runs thousands of small graphs padded to this size, so it is compiled whole, not cut.
MOST_ROWS = 16 * BLOCK  # Beyond this, one compilation costs less than the many calls, and allows the faster paths.


def in_blocks(function: Callable[..., PyTree], rows: PyTree, *rest: PyTree, most: float = MOST_ROWS) -> PyTree:
    """`function(rows, *rest)`, whose results have one row for each row of all the arrays in `rows`.

    NumPy cuts and joins the blocks, as JAX would compile that too. So this serves concrete arrays on one CPU.
    """
    arrays = jax.tree.leaves(rows)
    count = len(arrays[0]) if arrays else 0
    needs_cutting = 0 < count <= most and count not in (BLOCK, PADDED_GRAPH)
    can_cut = (len(array) == count and _is_on_host(array) for array in arrays)
    if not (needs_cutting and all(can_cut) and _checks.is_concrete(rest)):
        return function(rows, *rest)
    rows = jax.tree.map(lambda array: _padded(np.asarray(array)), rows)
    with jax.core.eval_context():
        starts = range(0, count, BLOCK)
        results = [function(jax.tree.map(lambda a, k=k: a[k : k + BLOCK], rows), *rest) for k in starts]
        return jax.tree.map(lambda *parts: jax.device_put(np.concatenate(parts)[:count]), *results)


def _is_on_host(array: Array | np.ndarray) -> bool:
    """Whether NumPy can read the array without a transfer."""
    if isinstance(array, np.ndarray):
        return True
    if not _checks.is_concrete(array) or jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return False
    return [device.platform for device in array.devices()] == ["cpu"]


def _padded(array: np.ndarray) -> np.ndarray:
    """Pad to whole blocks with copies of the last row, so that the user's functions meet only real values."""
    missing = -len(array) % BLOCK
    return np.concatenate([array, np.broadcast_to(array[-1:], (missing, *array.shape[1:]))]) if missing else array
