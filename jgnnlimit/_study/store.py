"""A study's folder.

`manifest.json` keeps two set-ups from being mixed: its "setup" must match exactly, and its "fingerprints", which are
lists of numbers, up to rounding. Its "facts" only describe the limit. `results.csv` has a `Row` for each graph.
`metrics.csv` and `sizes.json` are optional, and hold the `MetricRow`s and the `SizeFacts`.
"""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from jgnnlimit._files import read_text, sole_writer, write_atomically
from jgnnlimit._study.checked_csv import CheckedCSV, Key

FORMAT = 1
_SIZES_FORMAT = 1
LIMIT_VALUES = "limit's values"  # The one fingerprint that may differ by more than rounding; see `_limit_slack`.
Manifest = dict[str, Any]
_RESULT_PATTERNS = "results.csv", "*/results.csv", "metrics.csv", "weights.msgpack"
_WRITTEN_FILES = (
    "manifest.json",
    "results.csv",
    "metrics.csv",
    "sizes.json",
    "slopes.csv",
    "convergence.png",
    "convergence.pdf",
    "history.csv",
)


class Row(NamedTuple):
    """The errors of one graph."""

    n: int
    repeat: int
    mae: float
    rms: float
    pooled: float  # NaN without a readout.
    limit_error: float
    pooled_limit_error: float
    resolution: int


class MetricRow(NamedTuple):
    """What one of the user's metrics gave on one graph."""

    metric: str
    n: int
    repeat: int
    value: float


class SizeFacts(NamedTuple):
    """What the first graphs of one size showed. A field is NaN where it does not apply."""

    magnitude: float  # The size of the output at which the MAE is attained.
    mean_degree: float
    isolated: float  # The share of nodes without a neighbour.


def read_manifest(folder: Path, keys: set[str]) -> Manifest:
    """Read a folder's manifest, which must have this release's format and at least these `keys`."""
    path = folder / "manifest.json"
    try:
        manifest = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if isinstance(manifest, dict) and manifest.get("format", FORMAT) != FORMAT:
        raise ValueError(
            f"{path} has format {manifest['format']!r}, and this release reads {FORMAT}; upgrade jgnnlimit"
        )
    if not isinstance(manifest, dict) or not manifest.keys() >= {"format", "setup", *keys}:
        raise ValueError(f"{path} is not the manifest of this kind of study; choose another folder")
    return manifest


@contextlib.contextmanager
def claim(folder: Path, manifest: Manifest) -> Iterator[Manifest]:
    """Hold a folder for this set-up, and yield the manifest in it. Another set-up, or a second writer, is refused."""
    _saved_manifest(folder, manifest)  # A folder that is refused does not even get a lock file.
    with sole_writer(*(folder / name for name in _WRITTEN_FILES)):
        saved = _saved_manifest(folder, manifest)
        if saved is None and jax.process_index() == 0:
            text = json.dumps({"format": FORMAT} | manifest, indent=1) + "\n"
            write_atomically(folder / "manifest.json", text.encode())
        yield saved or manifest


def _saved_manifest(folder: Path, manifest: Manifest) -> Manifest | None:
    """The folder's manifest if it has the same set-up, or None if the folder holds no results. Others are refused."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, not a folder")
    if not (folder / "manifest.json").exists():
        for name in "results.csv", "metrics.csv":
            if (folder / name).exists():
                raise ValueError(f"{folder} holds a {name} but no manifest.json; choose another folder")
        return None
    if not any(found for pattern in _RESULT_PATTERNS for found in folder.glob(pattern)):
        read_manifest(folder, set())  # A failed run's manifest may be replaced, but not another program's.
        return None
    saved = read_manifest(folder, set(manifest))
    changes = [
        f"{name} was {saved['setup'].get(name)}, and is now {value}"
        for name, value in manifest["setup"].items()
        if saved["setup"].get(name) != value
    ]
    for name, values in manifest["fingerprints"].items():
        old = np.array(saved["fingerprints"].get(name, []))
        gap = np.abs(old - values).max(initial=0) if old.shape == np.shape(values) else np.inf
        if gap > 5e-6 * np.abs(values).max(initial=0) and not (name == LIMIT_VALUES and gap < _limit_slack(folder)):
            changes.append(f"the {name} differ")
    if changes:
        raise ValueError(f"{folder} holds a study with another set-up ({changes[0]}); choose another folder")
    return saved


def _limit_slack(folder: Path) -> float:
    """By how much the limit's values may differ from the saved ones.

    Two releases may compute one limit differently, within the errors that the study itself reports.
    """
    errors = [row.limit_error for row in CheckedCSV(folder / "results.csv", Row).rows.values()]
    return np.inf if np.isnan(errors).any() else 10 * max(errors, default=np.inf)


def _read_sizes(path: Path) -> dict[int, SizeFacts]:
    if not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
        if content["format"] == _SIZES_FORMAT:
            return {int(n): SizeFacts(*map(float, facts)) for n, facts in content["sizes"].items()}
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged; delete it, as it holds no result") from error
    raise ValueError(f"{path} has format {content['format']!r}, and this release reads 1; upgrade jgnnlimit")


class Record:
    """A study's results so far. With a folder, they start from those in it, and the first process saves new ones."""

    def __init__(self, folder: Path | None, facts: dict[str, Any]) -> None:
        self.folder, self.facts = folder, facts
        self._results = CheckedCSV(folder / "results.csv" if folder else None, Row)
        self._metrics = CheckedCSV(folder / "metrics.csv" if folder else None, MetricRow)
        self.rows: dict[Key, Row] = self._results.rows  # The key is (n, repeat).
        self.metrics: dict[Key, MetricRow] = self._metrics.rows  # The key is (metric, n, repeat).
        self.sizes = _read_sizes(folder / "sizes.json") if folder else {}

    def add(self, rows: Sequence[Row]) -> None:
        self._results.add(rows)

    def add_metrics(self, rows: Sequence[MetricRow]) -> None:
        self._metrics.add(rows)

    def add_size(self, n: int, facts: SizeFacts) -> None:
        self.sizes[n] = facts
        if self.folder and jax.process_index() == 0:
            # The numbers are saved as strings, because JSON has no NaN.
            sizes = {size: list(map(repr, values)) for size, values in sorted(self.sizes.items())}
            text = json.dumps({"format": _SIZES_FORMAT, "sizes": sizes}) + "\n"
            write_atomically(self.folder / "sizes.json", text.encode())

    def finish(self) -> None:
        self._results.finish(sort=True)
        self._metrics.finish(sort=False)  # A loaded study lists its metrics in the order of the file.


@contextlib.contextmanager
def record(path: str | os.PathLike[str] | None, manifest: Manifest) -> Iterator[Record]:
    """Yield a study's results so far, to which more can be added, and hold its folder meanwhile."""
    if path is None:
        yield Record(None, manifest["facts"])
        return
    with claim(Path(path), manifest) as saved:
        results = Record(Path(path), manifest["facts"] | saved["facts"])
        if jax.process_count() > 1:  # Every process must skip the same chunks.
            multihost_utils.assert_equal(np.int32(len(results.rows)), f"every process must see the same {path}")
        yield results
        results.finish()
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("study saved")
