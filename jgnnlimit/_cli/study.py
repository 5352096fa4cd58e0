"""`jgnnlimit study`."""

import functools
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import jax
import tyro

import jgnnlimit as jg
from jgnnlimit._cli import presets, report, setup_file
from jgnnlimit._cli.presets import AggregationName
from jgnnlimit._cli.train import trained_network
from jgnnlimit._files import read_text, write_atomically
from jgnnlimit._progress import progress_bar
from jgnnlimit._study import store
from jgnnlimit._study.run import check_repeats, check_sizes
from jgnnlimit._training.weights import to_host


class _Job(NamedTuple):
    """What one command studies. The settings and the fingerprints go into its folder's manifest."""

    subject: str
    limits: Mapping[str, Callable[[], Any]]  # What builds each curve's limit, by the name of its folder.
    settings: dict[str, Any]
    fingerprints: dict[str, list[float]]
    labels: dict[str, str]  # The user's own, by the name of the folder.


def _flag(metavar: str, default: str = "") -> Any:
    """Describe, for `--help`, a flag whose default is None only so that leaving it out can be detected."""
    return tyro.conf.arg(metavar=metavar, help_behavior_hint=default and f"(default: {default})")


def study(
    *,
    out: Path,
    aggregations: Annotated[tuple[AggregationName, ...] | None, _flag("NAME ...", "all four")] = None,
    dims: Annotated[tuple[int, ...] | None, _flag("INT ...", "2 3 5")] = None,
    sizes: Annotated[tuple[int, ...], tyro.conf.arg(metavar="INT ...")] = (64, 128, 256, 512, 1024, 2048, 4096),
    repeats: int = 20,
    depth: Annotated[int | None, _flag("INT", "3")] = None,
    width: Annotated[int | None, _flag("INT", "4")] = None,
    scale: Annotated[float | None, _flag("FLOAT", "1")] = None,
    seed: int = 0,
    float64: bool = False,
    weights: Annotated[Path | None, _flag("PATH")] = None,
    setup: Annotated[Path | None, _flag("PATH")] = None,
) -> None:
    """Measure how fast networks approach their limits, and write results.csv, slopes.csv and a figure.

    Args:
        out: The folder for the results. The same command resumes there; more sizes or repeats extend it.
        aggregations: Which layers to study, of conv, normalized, attention and max.
        dims: Dimensions of the latent cube.
        sizes: Numbers of nodes.
        repeats: Graphs of each size, up to 2^22 in all.
        depth: Layers in a network.
        width: Channels in a layer.
        scale: The kernel is exp(-|x - y|² / scale²).
        seed: Decides the graphs, and the weights unless --weights or --setup gives them.
        float64: Compute in double precision.
        weights: A folder from `jgnnlimit train`. It sets the aggregation, dimension, depth, width and scale.
        setup: A Python file whose setup() returns {label: jg.limit(net, model, signal)}, to study your own limits.
    """
    float64 = presets.set_precision(float64)
    preset_flags = {"depth": depth, "width": width, "scale": scale}
    presets.check(seed=seed)
    chosen = [flag for flag, value in {"--weights": weights, "--setup": setup}.items() if value is not None]
    if len(chosen) > 1 or (chosen and any(value is not None for value in (aggregations, dims, *preset_flags.values()))):
        raise ValueError(
            f"{chosen[-1]} sets the aggregation, dimension, depth, width, scale and weights; leave those flags out"
        )
    job = _setup_file_job(setup) if setup else _preset_job(aggregations, dims, preset_flags, weights, seed)
    # All preset models allow the same sizes.
    for model in [build().model for build in job.limits.values()] if setup else [presets.model(1, 1.0)]:
        check_sizes(sizes, model)
    check_repeats(repeats, len(sizes) * len(job.limits), "--repeats")
    settings = {"command": "study", "trained": weights is not None, "seed": seed, "float64": float64} | job.settings

    def run(name: str) -> None:
        if name in job.labels:
            write_atomically(out / name / "label.txt", job.labels[name].encode())
        try:
            lim, key = job.limits[name](), jax.random.key(seed)
            jg.convergence_study(lim, key, sizes=sorted(sizes), repeats=repeats, path=out / name)
        except ValueError as error:
            raise ValueError(f"{job.labels.get(name, name)!r}: {error}") from error

    with store.claim(out, {"setup": settings, "fingerprints": job.fingerprints}):
        print(f"Studying {job.subject}; results are saved in {out} as they come.", flush=True)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # The notes are printed below.
            _run_all(run, list(job.limits))
        results = _labelled_results(out, list(job.limits)) if setup else _preset_results(out)
        report.print_slopes(results)
        report.write_tables(out, results)
        report.write_figure(out, results)
    if any(result.panel == "max" for result in results):
        print("For max, the theory's -1/d is the worst case, up to logarithms; a given network may converge faster.")
    print(f"Wrote results.csv, slopes.csv, convergence.png and convergence.pdf in {out}")


def _saved_curves(out: Path) -> list[str]:
    """The names of the folders with at least one graph, whichever command computed it."""
    return sorted(path.parent.name for path in out.glob("*/results.csv") if store.Record(path.parent).results.rows)


def _preset_results(out: Path) -> list[report.Result]:
    saved, results = _saved_curves(out), []
    for name, title in presets.AGGREGATIONS.items():
        for dim in sorted(int(found[1]) for folder in saved if (found := re.fullmatch(rf"{name}-d(\d+)", folder))):
            names: dict[str, str | int] = {"aggregation": name, "dim": dim}
            results.append(report.Result(names, title, f"d = {dim}", jg.load_study(out / f"{name}-d{dim}")))
    return results


def _labelled_results(out: Path, first: list[str]) -> list[report.Result]:
    results = []
    for name in dict.fromkeys([*first, *_saved_curves(out)]):
        label = read_text(out / name / "label.txt") if (out / name / "label.txt").exists() else name
        results.append(report.Result({"label": label}, "", label, jg.load_study(out / name)))
    return results


def _preset_job(
    names: Sequence[str] | None, dims: Sequence[int] | None, flags: dict[str, Any], weights: Path | None, seed: int
) -> _Job:
    given: dict[str, Any] = {"depth": 3, "width": 4, "scale": 1.0}
    subject, fingerprints = "random weights", {}
    if weights is not None:
        trained, given = trained_network(weights)
        names, dims = [given["aggregation"]], [given["dim"]]
        subject = f"weights after {given['steps']} steps of training"
        fingerprints = {"trained weights": [float(abs(array).mean()) for array in to_host(trained).values()]}
    settings: dict[str, Any] = {name: given[name] if value is None else value for name, value in flags.items()}
    names, dims = list(presets.AGGREGATIONS) if names is None else names, (2, 3, 5) if dims is None else dims
    presets.check(dims=tuple(dims), **settings)
    if not names:
        raise ValueError("--aggregations needs at least one of " + ", ".join(presets.AGGREGATIONS))

    def build(name: str, dim: int) -> jg.Limit:
        net = trained if weights else presets.network(name, settings["depth"], settings["width"], seed)
        # A quarter of the default quadrature points is ample for means, and the study refines where it is not.
        resolution = 0 if name == "max" else -1
        return jg.limit(net, presets.model(dim, settings["scale"]), presets.signal, resolution=resolution)

    limits = {f"{name}-d{dim}": functools.partial(build, name, dim) for name in names for dim in dims}
    return _Job(subject, limits, settings, fingerprints, {})


def _setup_file_job(path: Path) -> _Job:
    limits = setup_file.limits_in(path)
    labels = {setup_file.folder_name(label): label for label in limits}
    builders = {name: functools.partial(limits.__getitem__, label) for name, label in labels.items()}
    return _Job(f"the limits of {path}", builders, {"command": "study --setup"}, {}, labels)


def _run_all(run: Callable[[str], None], cases: list[str]) -> None:
    """Run two studies at a time, so that one computes while the other compiles."""
    pool = ThreadPoolExecutor(2)
    try:
        with progress_bar(len(cases), shown=len(cases) > 1, text="all studies") as advance:
            # The last cases are the slowest, so they start first.
            futures = [pool.submit(run, case) for case in reversed(cases)]
            for future in as_completed(futures):
                future.result()
                advance(1, "all studies")
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
