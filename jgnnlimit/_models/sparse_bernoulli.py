"""Draw Bernoulli edges without visiting every pair.

Each pair is a candidate with one probability, the largest that any pair has. The gaps between candidates are then
geometric, so the pairs between them cost nothing. A candidate becomes an edge with probability W / (the largest W).

The pairs are laid out in a table. With the nodes on a circle, row i holds the pairs of node i with the next n // 2
nodes. A strip is a run of rows that is drawn at once, and a place is the number of a pair within its strip.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgnnlimit import _checks
from jgnnlimit._graphs.kernels import BlockKernel
from jgnnlimit._graphs.sparse_graph import SparseGraph
from jgnnlimit._reductions.offers import Kernel, offers

_MOST_SLOTS = 1 << 30
_STRIP_PAIRS = 1 << 30  # Places in a strip fit in 32 bits.
_STRIP_ROWS = 2048


def _ceiling(kernel: Kernel) -> Array:
    """A bound on the kernel's values: the largest entry for a block model, and otherwise 1."""
    return jnp.clip(kernel.table.max(), 0, 1) if offers(kernel, BlockKernel) else jnp.ones(())


def known_ceiling(kernel: Kernel) -> float:
    """The same bound as a Python number, which can set a shape. For a traced kernel it is 1."""
    if not _checks.is_concrete(kernel):
        return 1.0
    with jax.ensure_compile_time_eval():
        return float(_ceiling(kernel))


def list_is_faster(size: int, chance: float) -> bool:
    """Whether to list the edges, if no pair is joined with a probability above `chance`.

    A listed edge costs as much as some 20 to 60 pairs of a tile. Small graphs gain less than it costs to compile each
    size on its own, and a list of 2^28 edges takes 3 GB, where tiles store nothing.
    """
    return size >= 8192 and chance <= 1 / 128 and chance * size**2 <= 2**28


def draw_sparse(
    key: Array,
    kernel: Kernel,
    latents: Array,
    sparsity: Array,
    *,
    largest_chance: float,
    self_loops: bool,
    noise: Array | None,
    count: Array | None,
) -> SparseGraph:
    """Join each pair with probability sparsity · kernel, which is at most `largest_chance`.

    That bound sets only the length of the list of edges. Should they not fit, every weight is NaN. With a `count`, only
    so many nodes are joined, by the edges that they would get without the others. The bound is then that for all nodes.
    """
    size = len(latents)
    nodes, most_rows = size if count is None else count, min(_STRIP_ROWS, _STRIP_PAIRS // (size // 2))
    half, strips = nodes // 2, -(-size // most_rows)
    rows = -(-nodes // -(-nodes // most_rows))  # The rows are shared evenly among the fewest strips.
    slots = _slots((rows if isinstance(rows, int) else min(size, most_rows)) * (size // 2), largest_chance)
    if 2 * strips * slots > _MOST_SLOTS:
        raise ValueError(
            f"the list needs room for {2 * strips * slots:,} edges at n = {size}, and stops at 2^30; lower n or the "
            "density, or give a sparsity with sparse=False, which then stores no edges"
        )
    kernel, points, ceiling = lax.stop_gradient((kernel, latents, _ceiling(kernel)))
    key = jax.random.fold_in(key, 2**31 - 1)  # The key itself drew the latents.
    # The compiler rounds a constant's logarithm differently, and the same key would then draw other edges under jit.
    chance = lax.optimization_barrier(sparsity * ceiling)

    def strip(index: Array) -> tuple[Array, Array]:
        """The edges of one strip as pairs of nodes, with `size` in an unused slot, and whether the draw failed."""
        uniform = jax.random.bits(jax.random.fold_in(key, index), (slots, 2), "uint32").astype("float32")
        uniform = (uniform + 0.5) * 2.0**-32
        places, found = _candidates(uniform[:, 0], chance, rows * half)
        first, step = index * rows + places // half, 1 + places % half
        second = (first + step) % nodes
        # Opposite nodes of an even circle meet in two rows, of which only the first counts.
        exists = found & (first < nodes) & ((2 * step < nodes) | (first < half))
        with jax.default_matmul_precision("highest"):
            chances = jax.vmap(lambda x, y: jnp.asarray(kernel(x, y), points.dtype))(points[first], points[second])
        joined = exists & (uniform[:, 1] * ceiling <= chances)
        # If even the last slot holds a candidate, there may be more that had no room.
        failed = found[-1] | jnp.isnan(chance) | (exists & jnp.isnan(chances)).any()
        return jnp.where(joined[:, None], jnp.stack([first, second], 1), size), failed

    pairs, failed = lax.map(strip, jnp.arange(strips, dtype="int32"))
    # Each pair gives an edge in both directions. An unused slot keeps its receiver out of range, and gets the sender 0.
    senders, receivers = (pairs % size).ravel(), pairs[..., ::-1].ravel()
    if self_loops:
        senders, receivers = (jnp.append(ends, jnp.arange(size, dtype="int32")) for ends in (senders, receivers))
    weights = jnp.full(len(senders), jnp.where(failed.any(), jnp.nan, 1), latents.dtype)
    return SparseGraph(
        senders, receivers, weights, latents, self_loops=self_loops, noise=noise, count=count, sparsity=sparsity
    )


def _slots(pairs: int, chance: float) -> int:
    """Room for the candidates, and for one more that marks their end. By Bernstein's bound, it fails once in e^60."""
    mean = pairs * chance
    return min(pairs, math.ceil(mean + 11 * mean**0.5 + 40)) + 1


def _candidates(uniform: Array, chance: Array, pairs: int | Array) -> tuple[Array, Array]:
    """The places of the successes among `pairs` trials, and which entries hold one."""
    # This inverts the geometric law. In float32 a uniform number may have been rounded to 1, and is kept below it.
    waits = jnp.log1p(-jnp.minimum(uniform, 1 - 2.0**-24)) / jnp.log1p(-chance)
    ends = jnp.cumsum(jnp.minimum(waits, 2.0**30).astype("uint32") + 1, dtype="uint32")
    beyond = ends > jnp.uint32(pairs)  # Past the first such entry, the sum may wrap around.
    found = jnp.arange(len(ends)) < jnp.where(beyond.any(), beyond.argmax(), len(ends))
    return jnp.where(found, ends - 1, 0).astype("int32"), found
