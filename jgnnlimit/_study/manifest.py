"""How a study's folder knows its set-up.

Plain functions cannot be compared, so they are known by what they give. The limit's values are left out: the set-up
decides them, and machines and releases differ in them by as much as the limit's error.
"""

import zlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jgnnlimit._core.program import LATENTS, NOISE, Program
from jgnnlimit._limits.limit import Limit
from jgnnlimit._limits.local_limit import LocalLimit
from jgnnlimit._models.models import Model, RandomGraphModel
from jgnnlimit._models.point_clouds import PointCloud
from jgnnlimit._pytree import PyTree
from jgnnlimit._study import cells, store
from jgnnlimit._study.comparison import Comparison

_USUAL_SIZES = [256, 4096]
_MANY_NODES = 1 << 14


def probed_sizes(model: Model, sizes: list[int], folder: Path | None) -> list[int]:
    """Two sizes at which the manifest describes the model.

    They must not depend on the sizes of the study, which a later call may change. So if the sparsity is not valid at
    the usual ones, the first call's sizes serve, and the folder remembers them.
    """
    exists = folder is not None and (folder / "manifest.json").exists()
    saved = store.read_manifest(folder)["setup"].get("sizes probed") if folder and exists else None
    valid = (pair for pair in (_USUAL_SIZES, saved) if pair and all(map(model.has_sparsity_at, pair)))
    return next(valid, [min(sizes), max(sizes)])


def describe(
    base: Comparison, key: Array, refinements: int, probes: list[int], pilot: cells.Chunk, facts: dict[str, Any]
) -> store.Manifest:
    """The manifest of a study whose first graphs, at the first of the sizes `probes`, are `pilot`."""
    lim, model = base.lim, base.lim.model
    setup = {
        "key": jax.random.key_data(key).tolist(),
        "key implementation": str(jax.random.key_impl(key)),
        "layers": [type(layer).__name__ for layer in lim.net.layers],
        "model": type(model).__name__,
        "self_loops": model.self_loops,
        "sizes probed": probes,
        "local limit": [lim.nodes, lim.graphs] if isinstance(lim, LocalLimit) else None,
        "rule": repr(lim.rule if isinstance(lim, Limit) else None),
        "resolution": lim.solver.resolution,
        "refinements": refinements,
        "readout": base.readout,
        "nodewise": base.nodewise,
        "dtype": facts["dtype"],
    }
    if isinstance(model, RandomGraphModel):
        # Integers here are tables that a distribution derives for itself, in which rounding may break ties.
        arrays = [a for a in _arrays((model.kernel, model.distribution, model.noise)) if a.dtype.kind == "f"]
        if isinstance(model, PointCloud) and model.max_neighbors is not None:  # Small graphs do not show the cap.
            arrays.append(np.array([model.max_neighbors], float))
        values = _arrays(_at_many_nodes(lim.program, lim.traced_model, key))
    else:
        arrays, values = _arrays((model.graph.senders, model.graph.receivers, model.graph.weights)), []
    weights = _arrays((lim.net, lim.signal))
    fingerprints = {
        "sparsities": [[float(model.sparsity_at(n) or 1)] for n in probes],
        "weights": [float(np.abs(array.astype(float)).mean()) for array in weights],
        "model's arrays": list(map(_sketch, arrays)),
        "latent points": _means(pilot.latents[0]),
        "network's outputs": _means(pilot.outputs[0]),
        "network's and signal's arrays": list(map(_sketch, weights)),
        "signal's and kernel's values": list(map(_sketch, values)),
    }
    return {"setup": setup, "fingerprints": fingerprints, "facts": facts}


def _at_many_nodes(program: Program, model: RandomGraphModel, key: Array) -> list[Array]:
    """The signal and the kernel at enough nodes to meet the rare ones, which a small graph lacks."""
    x, noise, kernel = _many_nodes(model, key)
    return program.run(program.outputs[:1], {LATENTS: x, NOISE: noise}, aggregate=None) + kernel  # type: ignore[arg-type,no-any-return]


@jax.jit  # It does not take the program, so that all networks on one model share its code.
def _many_nodes(model: RandomGraphModel, key: Array) -> tuple[Array, Array | None, list[Array]]:
    x, noise = model.draw_nodes(key, _MANY_NODES)
    return x, noise, [] if isinstance(model, PointCloud) else [jax.vmap(model.kernel)(x, y) for y in (x, x[::-1])]


def _arrays(tree: PyTree) -> list[np.ndarray]:
    """The leaves, less the keys that a module such as nnx.Dropout holds."""
    dtypes = ((leaf, jnp.result_type(leaf)) for leaf in jax.tree.leaves(tree))
    return [np.asarray(leaf) for leaf, dtype in dtypes if isinstance(dtype, np.dtype) and dtype.kind in "fiub"]


def _means(rows: np.ndarray) -> list[float]:
    """Up to 32 means over parts of an array."""
    return [float(part.mean(dtype=float)) for part in np.array_split(rows.T.ravel(), min(rows.size, 32))]


def _sketch(array: np.ndarray) -> list[float]:
    """An array's norm and three random projections, which a change of any one entry moves. Integers are hashed."""
    if array.dtype.kind != "f":
        return list(zlib.crc32(array.astype("<i8").tobytes()).to_bytes(4))
    flat, rng = np.nan_to_num(array.astype(float).ravel(), posinf=0, neginf=0), np.random.RandomState(0)
    return [float(np.linalg.norm(flat)), *(float(flat @ rng.uniform(-1, 1, flat.size)) for _ in range(3))]
