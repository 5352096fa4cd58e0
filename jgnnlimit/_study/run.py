"""Run a convergence study."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jax import Array

from jgnnlimit import _checks
from jgnnlimit._distributions.base import Atomic
from jgnnlimit._limits.distances import outputs_on
from jgnnlimit._limits.limit import Limit
from jgnnlimit._limits.local_limit import LocalLimit
from jgnnlimit._limits.setup import Setup
from jgnnlimit._limits.solver import Readout, check_readout
from jgnnlimit._models.models import Model, RandomGraphModel
from jgnnlimit._models.neighbor_sampling import NeighborSampling
from jgnnlimit._models.subgraphs import WholeGraphModel
from jgnnlimit._progress import progress_bar
from jgnnlimit._reductions.offers import Positive, offers
from jgnnlimit._study import cells, manifest, store
from jgnnlimit._study.comparison import Comparison, refined_for
from jgnnlimit._study.metrics import Metric, check_metrics, check_same, measure
from jgnnlimit._study.result import Study
from jgnnlimit._study.store import Row, SizeFacts

LARGEST_SIZE = 1 << 24
MOST_GRAPHS = 1 << 22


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
    lim: Limit | LocalLimit,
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
    if not isinstance(lim, Setup):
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
    folder = None if path is None else Path(path)
    probes = manifest.probed_sizes(lim.model, sizes, folder)
    pilot, facts = _first_look(base, key, min(probes[0], lim.model.full_size), refinements)
    facts["theory_slope"] = _theory_slope(lim, sizes if len(sizes) > 1 else probes)
    with contextlib.ExitStack() as stack:
        record = store.Record(None)
        if folder is not None:
            described = manifest.describe(base, key, refinements, probes, pilot, facts)
            record = stack.enter_context(store.record(folder, described))
        saved, measured = record.results.rows, record.metrics.rows
        check_same(lim, key, metrics, measured)
        missing = {n: [repeat for repeat in range(repeats) if (n, repeat) not in saved] for n in sizes}
        work = sum(n * (len(missing[n]) + repeats * bool(metrics)) for n in sizes)
        with progress_bar(work, shown=progress) as advance:
            for n in sizes:
                for chunk in _rows_of_size(base, key, n, missing[n], refinements, record) if missing[n] else ():
                    # A row comes with its number of nodes, and is saved under its size, which may be a fan-out.
                    rows = (row._replace(n=n) for row in chunk)
                    fresh = [row for row in rows if row.repeat < repeats and (n, row.repeat) not in saved]
                    record.results.add(fresh)
                    advance(n * len(fresh), f"{lim.model.size_symbol} = {n}")
                for repeat in range(repeats if metrics else 0):
                    if wanted := {name: f for name, f in metrics.items() if (name, n, repeat) not in measured}:
                        record.metrics.add(measure(lim, key, n, repeat, wanted))
                    advance(n, f"metrics, {lim.model.size_symbol} = {n}")
    rows_asked = {(n, repeat): saved[n, repeat] for n in sizes for repeat in range(repeats)}
    metrics_asked = {cell: value for name in metrics for cell, value in measured.items() if cell[0] == name}
    study = Study._from_rows(rows_asked, sizes, facts, record.sizes, metrics_asked)
    for note in study.notes:
        warnings.warn(note, stacklevel=2)
    return study


def load_study(path: str | os.PathLike[str]) -> Study:
    """Read every graph of the study in a folder. Where a size lacks a repeat that another has, the arrays hold NaN."""
    folder = Path(path)
    facts = store.read_manifest(folder).get("facts")
    if facts is None:
        inner = next(folder.glob("*/manifest.json"), None)
        advice = f"; load one of those in it, such as {inner.parent}" if inner else ""
        raise ValueError(f"{folder} is the folder of a command, and not of one study{advice}")
    saved = store.Record(folder)
    rows = saved.results.rows
    if not rows:
        raise ValueError(f"{folder} holds no results yet")
    for n, repeat in rows:
        if not (0 < n <= LARGEST_SIZE and 0 <= repeat < MOST_GRAPHS):
            raise ValueError(f"{folder / 'results.csv'} has a row with n = {n}, repeat {repeat}, which no study draws")
    return Study._from_rows(rows, sorted({n for n, _ in rows}), facts, saved.sizes, saved.metrics.rows)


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


def _first_look(base: Comparison, key: Array, n: int, refinements: int) -> tuple[cells.Chunk, dict[str, Any]]:
    """The first graphs of size n, and the facts that describe the limit."""
    lim, model = base.lim, base.lim.model
    is_one_graph, is_local = isinstance(model, WholeGraphModel), isinstance(lim, LocalLimit)
    pilot = cells.run_pilot(lim, key, n)
    sites = np.asarray(model.graph.latents) if is_one_graph else pilot.sites()[0]
    # The coarse limit serves here, unless it is in doubt.
    look = base.coarse if refinements and base.coarse and not base.coarse.solver.notes else base
    values = np.asarray(lim.outputs) if isinstance(lim, LocalLimit) else look.values_at(sites, quickly=look.is_slow)
    if not (np.isfinite(pilot.outputs[0]).all() and np.isfinite(values).all()):
        outputs_on(lim, model.sample(cells.key_of(key, n, 0), n))  # Outside jit, the layers name the cause.
        raise ValueError("the network or its limit gives NaN or inf; check the signal, the kernel and the weights")
    return pilot, {
        "limit_spread": float(np.ptp(values, 0).max()),
        "limit_size": float(np.abs(values).max()),
        "doubts": list(look.solver.notes),
        "bernoulli": model.edges is not None and not model.is_pointwise,
        "size_symbol": model.size_symbol,
        "bounded_degree": is_local or isinstance(model, NeighborSampling),
        "dtype": values.dtype.name,
        "readout": base.readout,
        "nodewise": base.nodewise,
    }


def _theory_slope(lim: Setup, sizes: list[int]) -> float | None:
    """-1/2 for means, -1/d for maxima and the slower for both, where the paper or its Bernoulli analogue applies."""
    model = lim.model
    if isinstance(lim, LocalLimit):
        return -0.5
    if isinstance(model, WholeGraphModel) or model.is_pointwise or lim.program.uses("apply"):
        return None
    if not model.is_bounded():
        return None  # The theorems need a compact support, and the worst node is slower without one.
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
