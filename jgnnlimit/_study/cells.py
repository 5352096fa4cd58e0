"""Draw a study's graphs and run the network on them, with few compilations.

A cell of a study is one graph, known by its size and its repeat. Graphs are padded to a few sizes, so that many cells
share one compiled function. They run in batches, which the devices share, and a chunk is the batches whose results are
handled together. The pilot of a size is its first batch on one device.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, PartitionSpec
from jax.typing import ArrayLike

from jgnnlimit._core.blocks import PADDED_GRAPH
from jgnnlimit._core.program import Program
from jgnnlimit._graphs.graphs import Graph
from jgnnlimit._graphs.on_graph import outputs_from_latents
from jgnnlimit._limits.points import Points
from jgnnlimit._limits.setup import Setup
from jgnnlimit._limits.suprema.support import search_dim
from jgnnlimit._models.models import Model, RandomGraphModel
from jgnnlimit._models.neighbor_sampling import NeighborSampling
from jgnnlimit._models.subgraphs import SubgraphModel

PILOT = 5  # Graphs that a device takes at a time, up to SMALL nodes. Larger graphs go one by one.
SMALL = PADDED_GRAPH
_CHUNK_NODES = 8192  # Batches of small graphs are joined up to this many nodes, to share the cost of a call.
_FEW_REPEATS = 1000  # Past this repeat, it pays on a CPU too to compile a whole batch as one program.


class Chunk(NamedTuple):
    """The nodes and the network's outputs of some graphs of one size, on the host and without padding."""

    repeats: np.ndarray  # (graphs,)
    latents: np.ndarray  # (graphs, n, dim)
    noise: np.ndarray  # (graphs, n, dim), where that dim is 0 without noise.
    outputs: np.ndarray  # (graphs, n, width)

    def sites(self) -> np.ndarray:
        """Each node's latent point and noise in one row, as `limit_at` takes them."""
        return np.concatenate([self.latents, self.noise.astype(self.latents.dtype)], -1)


def bucket(lim: Setup, key: Array, n: int) -> int:
    """The size that graphs of n nodes are padded to, so that many sizes share one compilation."""
    if isinstance(lim.model, NeighborSampling):
        return lim.model.graph.size  # Here n is a fan-out, and all draws have the same nodes.
    if lim.program.uses("apply"):
        return n  # An Aggregation would see the padding.
    if isinstance(lim.model, RandomGraphModel) and search_dim(lim.traced_model) is None:
        return n  # A user's sampler may depend on n.
    if lim.model.for_size(n).largest_chance is not None:
        return n  # A list of edges is read whole, so its padding would cost more than it saves.
    if jax.random.key_impl(key) != "threefry2x32" or not jax.config.values["jax_threefry_partitionable"]:
        return n  # A longer draw need not start with the shorter one.
    size = 1 << (n - 1).bit_length()
    # Padding is cheap in a dense graph, which skips those tiles. A subgraph's edge list is read whole, so it gets less.
    return min(max(size, 1024), lim.model.graph.size) if isinstance(lim.model, SubgraphModel) else max(size, SMALL)


def key_of(key: Array, n: ArrayLike, repeat: ArrayLike) -> Array:
    return jax.random.fold_in(jax.random.fold_in(key, n), repeat)


def per_device(n: int) -> int:
    return PILOT if n <= SMALL else 1


def chunks(n: int, repeats: list[int]) -> Iterator[np.ndarray]:
    """Cover `repeats` with arrays of shape (batches, graphs).

    A repeat always runs in the same whole batch, so its result does not depend on which others are asked for.
    """
    step = per_device(n) * jax.device_count()
    batches = (np.unique(np.array(repeats, int) // step)[:, None] * step + np.arange(step)).astype("uint32")
    together = max(_CHUNK_NODES // (n * step), 1)
    return (batches[start : start + together] for start in range(0, len(batches), together))


def run_chunk(lim: Setup, key: Array, n: int, batches: np.ndarray) -> Chunk:
    """Draw the graphs of size n whose repeats are in `batches`, and run the network on them."""
    nodes = lim.model.node_count(n)
    program, recipe = lim.program_for(nodes, lim.model.self_loops), _recipe(lim, key, n)
    if jax.device_count() > 1:
        program, recipe = jax.device_get((program, recipe))  # Host arrays are free to go to every device.
    on_one_cpu = jax.device_count() == 1 and jax.default_backend() == "cpu"
    results = []
    for repeats in batches:
        run = _run_step_by_step if on_one_cpu and repeats[0] < _FEW_REPEATS else _run_batch
        results.append(run(program, recipe, repeats))
    if jax.process_count() > 1:
        results = multihost_utils.process_allgather(results, tiled=True)
    arrays = (np.concatenate([np.asarray(part)[:, :nodes] for part in parts]) for parts in zip(*results, strict=True))
    return Chunk(batches.ravel(), *arrays)


def run_pilot(lim: Setup, key: Array, n: int) -> Chunk:
    """The first graphs of a size, whose number does not depend on the number of devices."""
    nodes = lim.model.node_count(n)
    return Chunk(*(array[: per_device(nodes)] for array in run_chunk(lim, key, n, next(chunks(nodes, [0])))))


class _Recipe(struct.PyTreeNode):
    """All that decides the graphs of n nodes, which are padded to `size`."""

    model: Model
    key_data: Any
    n: np.uint32
    sparsity: float | Array | None
    size: int = struct.field(pytree_node=False)
    may_pad: bool = struct.field(pytree_node=False)
    key_impl: Any = struct.field(pytree_node=False)


def _recipe(lim: Setup, key: Array, n: int) -> _Recipe:
    key_data, sparsity = np.asarray(jax.random.key_data(key)), lim.model.sparsity_at(n)
    model = lim.model_for(n).for_size(n)
    may_pad = isinstance(model, NeighborSampling) or not lim.program.uses("apply")
    return _Recipe(model, key_data, np.uint32(n), sparsity, bucket(lim, key, n), may_pad, jax.random.key_impl(key))


@jax.jit
def _draw(recipe: _Recipe, repeat: Array) -> Graph:
    key = key_of(jax.random.wrap_key_data(recipe.key_data, impl=recipe.key_impl), recipe.n, repeat)
    # This is `model.sample(key, n, pad_to=size)`, with the sparsity found beforehand, as its function may use NumPy.
    return recipe.model.draw(key, recipe.size, jnp.int32(recipe.n) if recipe.may_pad else None, recipe.sparsity)


def _run_on(program: Program, graph: Graph) -> tuple[ArrayLike, ...]:
    noise = np.zeros((graph.size, 0), "float32") if graph.noise is None else graph.noise
    return graph.latents, noise, outputs_from_latents(program, graph)


def _run_step_by_step(program: Program, recipe: _Recipe, repeats: Array) -> tuple[Any, ...]:
    """As `_run_batch`. Equal layers share their compiled code here, but Python has to start each step."""
    return tuple(zip(*(_run_on(program, _draw(recipe, repeat)) for repeat in repeats), strict=True))


@jax.jit
def _run_batch(program: Program, recipe: _Recipe, repeats: Array) -> tuple[Array, ...]:
    def on_device(program: Program, recipe: _Recipe, repeats: Array) -> Any:
        def one(repeat: Array) -> tuple[ArrayLike, ...]:
            return _run_on(program, _draw(recipe, repeat))

        # Under vmap, a CPU's tiles would outgrow its cache, and keys of other kinds would draw other numbers.
        use_vmap = jax.default_backend() != "cpu" and recipe.key_impl == "threefry2x32"
        return jax.vmap(one)(repeats) if use_vmap else lax.map(one, repeats)

    if jax.device_count() > 1:
        mesh, split, whole = Mesh(np.array(jax.devices()), ("seeds",)), PartitionSpec("seeds"), PartitionSpec()
        on_device = jax.shard_map(
            on_device, mesh=mesh, in_specs=(whole, whole, split), out_specs=split, check_vma=False
        )
    return on_device(program, recipe, repeats)


def degrees(lim: Setup, key: Array, n: int) -> np.ndarray:
    """The degrees in the first graphs of a size."""
    recipe, nodes = _recipe(lim, key, n), lim.model.node_count(n)
    return np.array([_degrees(_draw(recipe, np.uint32(repeat))) for repeat in range(per_device(nodes))])[:, :nodes]


@jax.jit
def _degrees(graph: Graph) -> Array:
    return graph.as_edges(loops=False).sums(jnp.ones((graph.size, 1)))[:, 0]


def as_points(lim: Setup, sites: Any) -> Points:
    """Split rows that hold a latent point and its noise, as `Chunk.sites` gives them."""
    dim = lim.point.shape[0]
    return Points(sites[:, :dim], sites[:, dim:] if lim.model.noise else None)


def at_sites(
    lim: Setup, function: Callable[[Points], list[Array]], sites: np.ndarray, block: int | None = None
) -> list[np.ndarray]:
    """A solver's `function` at rows of shape (..., dim + noise), in blocks, so that few shapes are compiled."""
    flat = sites.reshape(-1, sites.shape[-1])
    # Small blocks waste little padding. Many rows, or the rows of large graphs, take large blocks and so fewer calls.
    block = block or (1024 if len(flat) <= 65536 and sites.shape[-2] <= 4 * SMALL else 65536)
    padded = np.pad(flat, ((0, -len(flat) % block), (0, 0)), mode="edge").reshape(-1, block, flat.shape[1])
    results = zip(*(function(as_points(lim, part)) for part in padded), strict=True)
    return [np.concatenate(blocks)[: len(flat)].reshape(*sites.shape[:-1], -1) for blocks in results]
