"""A fused Mosaic GPU kernel for the weighted sum and maximum, for kernels that are functions of distance.

A block of threads keeps its targets and their running results in registers, and streams sources through shared memory.
So no weight is ever written to memory. When there are too few targets to fill the GPU, the sources are also divided
among the blocks, and the partial results are combined afterwards. The mode "locate" is a maximum that also notes in
which run of consecutive sources it was found.
"""

import functools
import os
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jgnnlimit._reductions import tiles
from jgnnlimit._reductions.offers import Fused, Kernel, offers

SMALLEST_PROBLEM = 4097**2
_MOST_NODES = 1 << 25  # Every buffer then has fewer than 2³¹ elements.
_TILE = 256  # Sources in shared memory at a time.
_CHANNELS = 16  # Channels that fit in registers; wider messages take several passes.
_BLOCKS = 4096  # Sources are shared out among blocks until there are about this many.


def available() -> bool:
    """Whether the kernel is asked for, and the default device is of the generation that it is written for, Hopper."""
    hopper = str(getattr(jax.local_devices()[0], "compute_capability", "")).startswith("9.")
    return hopper and os.environ.get("JGNNLIMIT_GPU_KERNEL") == "1"


def applies(kernel: Kernel, targets: Array, sources: Array, messages: Array) -> bool:
    large = len(targets) * len(sources) >= SMALLEST_PROBLEM and len(sources) > _TILE and sources.shape[1] <= 16
    single = jnp.result_type(targets, sources, messages) == jnp.float32
    addressable = max(len(targets), len(sources)) <= _MOST_NODES
    return offers(kernel, Fused) and large and single and addressable and available()


def sums(edges: Any, messages: Array) -> Array:
    return _reduce(edges, edges.masses[:, None] * messages, "sum")[0]


def scan_max(edges: Any, messages: Array, *, locate: bool) -> tuple[Array, Array]:
    """As `Edges.scan_max`, for edges under which every target has a neighbour."""
    return _reduce(edges, messages, "locate" if locate else "max")


def _reduce(edges: Any, messages: Array, mode: str) -> tuple[Array, Array]:
    targets, sources = edges.targets[0], edges.sources[0]
    # Centring first keeps the rounding of the scaled points at the size of their spread.
    factor, profile = edges.kernel.fused_profile()
    targets, sources = [((points - sources[0]) * factor).astype("float32") for points in (targets, sources)]
    launch = functools.partial(_launch, profile=profile, mode=mode, skip_self=edges.skip_self, run=edges.run_length())
    launch = jax.custom_batching.sequential_vmap(launch)
    passes = [
        launch(targets, sources, edges.masses, messages[:, start : start + _CHANNELS])
        for start in range(0, messages.shape[1], _CHANNELS)
    ]
    values, found = zip(*passes, strict=True)
    return jnp.concatenate(values, 1), jnp.concatenate(found, 1)


def _launch(
    targets: Array,
    sources: Array,
    masses: Array,
    messages: Array,
    *,
    profile: Any,
    mode: str,
    skip_self: bool,
    run: int,
) -> tuple[Array, Array]:
    """Run the kernel on messages of a few channels. Return the results, and in the mode "locate" the winners' runs.

    The grid has a block for each `rows` targets and each share of the sources. A share is `steps` tiles.
    """
    from jax.experimental.pallas import mosaic_gpu as plgpu  # Slow to import, and unused on a CPU.

    (count, dim), width = targets.shape, messages.shape[1]
    rows, unroll = (256, 8) if mode == "locate" else (512, 4) if width > 4 or dim > 4 else (1024, 4)
    row_blocks, source_tiles = -(-count // rows), -(-len(sources) // _TILE)
    steps = -(-source_tiles // max(_BLOCKS // row_blocks, 1))
    shares = -(-source_tiles // steps)
    layout = plgpu.Layout.WG_STRIDED((rows,), vec_size=min(rows // 128, 4))
    combine, unit = (jnp.add, 0.0) if mode == "sum" else (jnp.maximum, -jnp.inf)

    def kernel(points: Any, ids: Any, table: Any, out: Any, shared: Any, barrier: Any) -> None:
        block, share = lax.axis_index("rows"), lax.axis_index("share")
        mine = pl.ds(block * rows, rows)
        x = [plgpu.layout_cast(points[k, mine], layout) for k in range(dim)]

        def tile(step: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            start = (share * steps + step) * _TILE
            plgpu.copy_gmem_to_smem(table.at[pl.ds(start, _TILE)], shared, barrier)
            plgpu.barrier_wait(barrier)

            def sweep(state: tuple[Array, ...], diagonal: bool) -> tuple[Array, ...]:
                own = plgpu.layout_cast(ids[mine], layout) - start if diagonal else None

                def group(index: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
                    best = list(state[:width])
                    for j in (index * unroll + offset for offset in range(unroll)):
                        weight = profile(functools.reduce(jnp.add, [(x[k] - shared[j, k]) ** 2 for k in range(dim)]))
                        for c in range(width):
                            term = weight * shared[j, dim + c]
                            term = term if mode == "sum" else term + shared[j, dim + width]
                            best[c] = combine(best[c], jnp.where(own == j, unit, term) if diagonal else term)
                    here = ((start + index * unroll) // run).astype("float32")
                    found = [jnp.where(best[c] > state[c], here, old) for c, old in enumerate(state[width:])]
                    return (*best, *found)

                return lax.fori_loop(0, _TILE // unroll, group, state)

            # Only a tile on the diagonal can hold a target's own term, so the other tiles skip that test.
            plain, masked = (functools.partial(sweep, diagonal=diagonal) for diagonal in (False, True))
            state = lax.cond(start // rows == block, masked, plain, state) if skip_self else plain(state)
            plgpu.commit_smem()
            return state

        state = tuple(plgpu.layout_cast(jnp.full((rows,), value, "float32"), layout) for value in initial)
        for c, result in enumerate(lax.fori_loop(jnp.int32(0), jnp.int32(steps), tile, state)):
            out[share, c, mine] = result

    initial = [unit] * width + [0.0] * (width if mode == "locate" else 0)
    span = shares * steps * _TILE
    # A row of the table holds a source's coordinates, its messages, and a term that is -inf if it has no mass.
    absent = jnp.where(tiles.split(masses, span, fill="constant")[0] > 0, 0, -jnp.inf).astype("float32")
    columns = [tiles.split(sources, span)[0], tiles.split(messages, span, fill="constant")[0], absent]
    table = jnp.pad(jnp.column_stack(columns), ((0, 0), (0, -(dim + width + 1) % 4)))
    points = tiles.split(targets, row_blocks * rows)[0].T
    with jax.enable_x64(False):
        call = plgpu.kernel(
            kernel,
            out_type=jax.ShapeDtypeStruct((shares, len(initial), row_blocks * rows), "f4"),
            scratch_types=[plgpu.SMEM((_TILE, table.shape[1]), "f4"), plgpu.Barrier()],
            # The last axis of the grid is CUDA's x. The others stop at 65,535, which the rows pass at n = 2²⁴.
            grid=(shares, row_blocks),
            grid_names=("share", "rows"),
            compiler_params=plgpu.CompilerParams(approx_math=True),
        )
        parts = call(points, jnp.arange(row_blocks * rows, dtype="int32"), table)[:, :, :count]
    values, found = parts[:, :width], parts[:, -width:]
    if mode == "locate":
        found = jnp.take_along_axis(found, jnp.argmax(values, 0, keepdims=True), 0)
    return (values.sum(0) if mode == "sum" else values.max(0)).T, found[0].T.astype("int32")
