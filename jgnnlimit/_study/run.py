"""Run a convergence study."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jgnnlimit import _checks
from jgnnlimit._limits.api import outputs_on
from jgnnlimit._limits.base import Limit, Readout, check_readout
from jgnnlimit._limits.local_limit import LocalLimit
from jgnnlimit._models.distribution_base import Atomic
from jgnnlimit._models.models import Model, RandomGraphModel
from jgnnlimit._models.neighbor_sampling import NeighborSampling
from jgnnlimit._models.point_clouds import is_pointwise
from jgnnlimit._models.subgraphs import WholeGraphModel
from jgnnlimit._progress import progress_bar
from jgnnlimit._reductions.offers import Positive, offers
from jgnnlimit._study import cells, store
from jgnnlimit._study.comparison import Comparison, refined_for
from jgnnlimit._study.metrics import Metric, check_metrics, check_same, measure
from jgnnlimit._study.result import Study
from jgnnlimit._study.store import Row, SizeFacts

LARGEST_SIZE = 1 << 24
MOST_GRAPHS = 1 << 22
# The manifest describes the model at these two sizes, if its sparsity is valid there.
_USUAL_PROBES = [256, 4096]


def _rows_of_size(
    base: Comparison, key: Array, n: int, repeats: list[int], refinements: int, record: store.Record
) -> Iterator[list[Row]]:
    """The rows of one size, chunk by chunk. They cover `repeats`, and may hold others."""
    comparison, pilot_rows, magnitude = refined_for(base, cells.run_pilot(base.lim, key, n), refinements)
    model = base.lim.model
    complete = isinstance(model, RandomGraphModel) and model.edges is None and offers(model.kernel, Positive)
    degrees = None if complete else cells.degrees(base.lim, key, n)
    mean_degree, isolated = (np.nan, np.nan) if degrees is None else (degrees.mean(), (degrees == 0).mean())
    record.add_size(n, SizeFacts(magnitude, float(mean_degree), float(isolated)))
    yield pilot_rows
    for batches in cells.chunks(model.node_count(n), [repeat for repeat in repeats if repeat >= len(pilot_rows)]):
        yield comparison.rows(cells.run_chunk(base.lim, key, n, batches), pilot_rows[0].limit_error)[0]


def convergence_study(
    lim: Limit,
    key: Array,
    *,
    sizes: Sequence[int],
    repeats: int,
    path: str | os.PathLike[str] | None = None,
    readout: Readout | None = None,
    nodewise: bool = True,
    refinements: int = 2,
    progress: bool = True,
    metrics: Mapping[str, Metric] | None = None,
) -> Study:
    """Measure the MAE of `repeats` graphs of each of `sizes`, on all devices.

    Graph r of size n is drawn with `fold_in(fold_in(key, n), r)`, whatever else the study holds. Whatever limits the
    meaning of the figures is a warning, and one of the study's `notes`.

    Args:
        lim: The limit, which carries the network, the model and the signal. For a `local_limit`, the study measures
            the error of the mean output, and your `metrics`.
        key: Decides the graphs.
        sizes: Numbers of nodes, up to 2²⁴. For `NeighborSampling` they are fan-outs.
        repeats: Graphs of each size.
        path: A folder in which results are saved as they come. A later call resumes or extends them.
        readout: "mean" or "max" also measures the error of the pooled output.
        nodewise: With False only the pooled error is measured, which saves evaluating the limit at every node.
        refinements: How often the limit may be refined at each size, until its error is under 5% of the MAE.
        progress: Whether to show a progress bar on a terminal.
        metrics: Your own `fn(lim, graph) -> number` by name. Each is called on the host, once for each graph.

    Raises:
        ValueError: If the network gives NaN, or `path` holds a study with another set-up.

    Examples:
        >>> lim = jg.limit(jg.Conv(jnp.cos), jg.block_model([[0.8, 0.1], [0.1, 0.5]]), lambda x: x)
        >>> study = jg.convergence_study(lim, jax.random.key(0), sizes=[10, 1000], repeats=200)
        >>> round(study.slope, 1)
        -0.5
    """
    if not isinstance(lim, Limit):
        raise TypeError(f"lim must be the result of limit(net, model, signal), got {type(lim).__name__}")
    if not _checks.is_concrete(lim, key):
        raise TypeError("convergence_study runs on the host, outside jit, vmap and grad; inside them, use mae")
    sizes, key = check_sizes(sizes, lim.model), _checks.one_key(key)
    repeats = check_repeats(repeats, len(sizes), "repeats")
    refinements = _checks.integer(refinements, "refinements", minimum=0)
    if isinstance(lim, LocalLimit):
        readout, nodewise = readout or "mean", False
    if readout is None and not nodewise:
        raise ValueError('nodewise=False leaves nothing to measure without readout="mean" or "max"')
    base = Comparison(lim, None if readout is None else check_readout(readout), bool(nodewise))
    metrics = check_metrics(metrics)
    probes = _probes(lim.model, sizes, path)
    theory = {"theory_slope": _theory_slope(lim, sizes if len(sizes) > 1 else probes)}
    manifest = _manifest(base, key, refinements, probes)
    manifest["facts"] |= theory
    with store.record(path, manifest) as record:
        check_same(lim, key, metrics, record.metrics)
        missing = {n: [repeat for repeat in range(repeats) if (n, repeat) not in record.rows] for n in sizes}
        work = sum(n * (len(missing[n]) + repeats * bool(metrics)) for n in sizes)
        with progress_bar(work, shown=progress) as advance:
            for n in sizes:
                for chunk in _rows_of_size(base, key, n, missing[n], refinements, record) if missing[n] else ():
                    # A row comes with its number of nodes, and is saved under its size, which may be a fan-out.
                    rows = (row._replace(n=n) for row in chunk)
                    fresh = [row for row in rows if row.repeat < repeats and (n, row.repeat) not in record.rows]
                    record.add(fresh)
                    advance(n * len(fresh), f"{lim.model.size_symbol} = {n}")
                for repeat in range(repeats if metrics else 0):
                    if wanted := {name: f for name, f in metrics.items() if (name, n, repeat) not in record.metrics}:
                        record.add_metrics(measure(lim, key, n, repeat, wanted))
                    advance(n, f"metrics, {lim.model.size_symbol} = {n}")
    asked = {cell: value for name in metrics for cell, value in record.metrics.items() if cell[0] == name}
    study = Study._from_rows(record.rows, sizes, repeats, record.facts | theory, record.sizes, asked)
    for note in study.notes:
        warnings.warn(note, stacklevel=2)
    return study


def load_study(path: str | os.PathLike[str]) -> Study:
    """Read the study in a folder. Its arrays are rectangular, so they hold the repeats that every size has.

    An interrupted or unevenly extended study has more rows in its `results.csv`; a warning says so.
    """
    folder = Path(path)
    is_one_study = "facts" in store.read_manifest(folder, set())
    if not is_one_study and (inner := next(folder.glob("*/manifest.json"), None)):
        raise ValueError(f"{folder} holds several studies; load one of them, such as {inner.parent}")
    saved = store.Record(folder, store.read_manifest(folder, {"facts"})["facts"])
    rows = saved.rows
    sizes = sorted({n for n, repeat in rows if repeat == 0})
    if not sizes:
        raise ValueError(f"{folder} holds no results yet")
    repeats = next(repeat for repeat in range(len(rows) + 1) if any((n, repeat) not in rows for n in sizes))
    if left := len(rows) - len(sizes) * repeats:
        warnings.warn(f"{left} graphs are left out, as not every size has their repeat; resume the study", stacklevel=2)
    return Study._from_rows(rows, sizes, repeats, saved.facts, saved.sizes, saved.metrics)


def check_sizes(sizes: Sequence[int], model: Model) -> list[int]:
    if np.ndim(sizes) != 1 or not len(sizes):
        raise ValueError(f"sizes must be a list of numbers of nodes, got {sizes!r}")
    name, least = ("each fan-out", 1) if isinstance(model, NeighborSampling) else ("each of sizes", 2)
    checked = [_checks.integer(n, name, minimum=least) for n in sizes]
    if len(set(checked)) < len(checked) or max(checked) > LARGEST_SIZE:
        raise ValueError(f"sizes must be distinct and at most 2^24, got {checked}")
    for n in checked:
        model.sparsity_at(model.checked_size(n))
    return checked


def check_repeats(repeats: int, per_repeat: int, name: str) -> int:
    repeats = _checks.integer(repeats, name, minimum=1)
    if repeats * per_repeat > MOST_GRAPHS:
        raise ValueError(
            f"{name} must be at most {MOST_GRAPHS // per_repeat:,} here, as a study holds up to 2^22 graphs, "
            f"got {repeats:,}"
        )
    return repeats


def _probes(model: Model, sizes: list[int], path: str | os.PathLike[str] | None) -> list[int]:
    """Two sizes at which the manifest describes the model.

    They must not depend on the sizes of the study, which a later call may change. So if the sparsity is not valid at
    the usual ones, the first call's sizes serve, and the folder remembers them.
    """
    if all(map(model.has_sparsity_at, _USUAL_PROBES)):
        return _USUAL_PROBES
    exists = path is not None and (Path(path) / "manifest.json").exists()
    saved = store.read_manifest(Path(path), set())["setup"].get("sizes probed") if path and exists else None
    return saved if saved and all(map(model.has_sparsity_at, saved)) else [min(sizes), max(sizes)]


def _manifest(base: Comparison, key: Array, refinements: int, probes: list[int]) -> dict[str, Any]:
    """Describe the set-up. Plain functions cannot be compared, so they are known by what they give on one graph."""
    lim, model = base.lim, base.lim.model
    is_one_graph, is_local = isinstance(model, WholeGraphModel), isinstance(lim, LocalLimit)
    n = min(probes[0], model.full_size)
    pilot = cells.run_pilot(lim, key, n)
    latents, outputs = pilot.latents[0], pilot.outputs[0]
    sites = np.asarray(model.graph.latents) if is_one_graph else pilot.sites()[0]
    values = np.asarray(lim.outputs) if is_local else cells.limit_at(lim, sites, quickly=lim.is_slow)
    if not (np.isfinite(outputs).all() and np.isfinite(values).all()):
        outputs_on(lim, model.sample(cells.key_of(key, n, 0), n))  # Outside jit, the layers name the cause.
        raise ValueError("the network or its limit gives NaN or inf; check the signal, the kernel and the weights")
    leaves = [np.asarray(leaf, float) for leaf in jax.tree.leaves((lim.net, lim.signal)) if _is_number(leaf)]
    return {
        "setup": {
            "key": jax.random.key_data(key).tolist(),
            "key implementation": None if cells.is_threefry(key) else str(jax.random.key_impl(key)),
            "layers": [type(layer).__name__ for layer in lim.net.layers],
            "model": type(model).__name__,
            "self_loops": model.self_loops,
            "sparsity": [model.sparsity_at(n) and round(float(model.sparsity_at(n)), 9) for n in probes],
            "sizes probed": None if probes == _USUAL_PROBES else probes,
            "local limit": [lim.nodes, lim.graphs] if isinstance(lim, LocalLimit) else None,
            "sparse draw": (model.edges is not None and model.edges.sparse) or None,
            "rule": repr(lim.rule),
            "resolution": lim.resolution,
            "refinements": refinements,
            "readout": base.readout,
            "nodewise": base.nodewise,
            "dtype": values.dtype.name,
        },
        "fingerprints": {
            "weights": [float(np.abs(leaf).mean()) for leaf in leaves],
            "latent points": _summary(latents),
            "network's outputs": _summary(outputs),
            store.LIMIT_VALUES: _summary(values),
        },
        "facts": {
            "limit_spread": float(np.ptp(values, 0).max()),
            "limit_size": float(np.abs(values).max()),
            "doubts": list(lim.notes),
            "bernoulli": model.edges is not None and not is_pointwise(model),
            "size_symbol": model.size_symbol,
            "bounded_degree": is_local or isinstance(model, NeighborSampling),
            "dtype": values.dtype.name,
            "readout": base.readout,
            "nodewise": base.nodewise,
        },
    }


def _is_number(leaf: Array) -> bool:
    """False for the keys that a module such as nnx.Dropout holds."""
    return isinstance(dtype := jnp.result_type(leaf), np.dtype) and dtype.kind in "fiub"


def _summary(rows: np.ndarray) -> list[float]:
    """Up to 32 means over parts of an array, by which a later run recognises it."""
    return [float(f"{part.mean(dtype=float):.9g}") for part in np.array_split(rows.T.ravel(), min(rows.size, 32))]


def _theory_slope(lim: Limit, sizes: list[int]) -> float | None:
    """-1/2 for means, -1/d for maxima and the slower for both, where the paper or its Bernoulli analogue applies."""
    model = lim.model
    if isinstance(lim, LocalLimit):
        return -0.5
    if isinstance(model, WholeGraphModel) or is_pointwise(model) or lim.program.uses("apply"):
        return None
    slope = -0.5
    if lim.program.uses("max"):
        if offers(model.distribution, Atomic) or model.edges is not None or model.noise is not None:
            return None
        slope = max(-1 / model.distribution.intrinsic_dim, -0.5 if lim.program.uses("mean") else -1)
    if model.edges is not None:
        small, large = min(sizes), max(sizes)
        if small == large:
            return None
        # The rate is a power of the degree n α(n), whose own exponent is measured across the sizes.
        slope *= 1 + np.log(model.sparsity_at(large) / model.sparsity_at(small)) / np.log(large / small)
    return float(slope)
