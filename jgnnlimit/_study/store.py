"""A study's folder.

`manifest.json` keeps two set-ups from being mixed: its "setup" must match exactly, and its "fingerprints", which are
numbers, up to rounding. Its "facts" only describe the limit. `results.csv` has a `Row` for each graph.
`metrics.csv` and `sizes.json` are optional, and hold the `MetricRow`s and the `SizeFacts`.
"""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from jgnnlimit._files import read_text, sole_writer, write_atomically
from jgnnlimit._study.csv_file import CSVFile

FORMAT = 2
_SIZES_FORMAT = 1
_ROUNDING = 2e-5  # By this share of its largest number, a fingerprint may differ between machines.
_RESULT_PATTERNS = "results.csv", "*/results.csv", "metrics.csv", "weights.msgpack"
Manifest = dict[str, Any]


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


def read_manifest(folder: Path) -> Manifest:
    """Read a folder's manifest, with the fields of this release's format. Its "format" stays that of the file."""
    path = folder / "manifest.json"
    try:
        manifest = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if isinstance(manifest, dict) and manifest.get("format", FORMAT) not in (1, FORMAT):
        raise ValueError(
            f"{path} has format {manifest['format']!r}, and this release reads up to {FORMAT}; upgrade jgnnlimit"
        )
    if not isinstance(manifest, dict) or not manifest.keys() >= {"format", "setup", "fingerprints"}:
        raise ValueError(f"{path} is not the manifest of a study; choose another folder")
    if manifest["format"] == 1 and "facts" in manifest:
        _migrate(manifest)
    return manifest


def _migrate(manifest: Manifest) -> None:
    """Give a study of format 1 the fields of format 2. It left out, or held None for, whatever had its usual value."""
    setup = manifest["setup"]
    if setup["model"] == "SubgraphModel" or (setup["model"] == "RandomGraphModel" and any(setup["sparsity"])):
        manifest["other draws"] = "subgraphs" if setup["model"] == "SubgraphModel" else "Bernoulli graphs"
    setup["key implementation"] = setup.get("key implementation") or "threefry2x32"
    setup["sizes probed"] = setup.get("sizes probed") or [256, 4096]
    usual_facts = {"doubts": [], "bernoulli": False, "size_symbol": "n", "bounded_degree": False}
    manifest["facts"] = usual_facts | manifest["facts"]


@contextlib.contextmanager
def claim(folder: Path, manifest: Manifest) -> Iterator[None]:
    """Hold a folder for this set-up. Another set-up, or a second writer, is refused."""
    _needs_manifest(folder, manifest)  # A folder that is refused does not even get a lock file.
    with sole_writer(folder / "manifest.json"):
        if _needs_manifest(folder, manifest) and jax.process_index() == 0:
            text = json.dumps({"format": FORMAT} | manifest, indent=1) + "\n"
            write_atomically(folder / "manifest.json", text.encode())
        yield


def _needs_manifest(folder: Path, manifest: Manifest) -> bool:
    """Refuse a folder with other results, and return whether it still lacks this set-up's manifest in this format."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, not a folder")
    if not (folder / "manifest.json").exists():
        for name in "results.csv", "metrics.csv":
            if (folder / name).exists():
                raise ValueError(f"{folder} holds a {name} but no manifest.json; choose another folder")
        return True
    saved = read_manifest(folder)  # A failed run's manifest may be replaced, but not another program's.
    if not any(found for pattern in _RESULT_PATTERNS for found in folder.glob(pattern)):
        return True
    if "other draws" in saved:
        raise ValueError(
            f"{folder} cannot be extended, as the release that saved it drew other {saved['other draws']} from the "
            "same key; read it with load_study, and choose another folder for new graphs"
        )
    if change := next(_changes(saved, manifest), None):
        raise ValueError(f"{folder} holds a study with another set-up ({change}); choose another folder")
    return saved["format"] < FORMAT


def _changes(saved: Manifest, manifest: Manifest) -> Iterator[str]:
    for name, value in manifest["setup"].items():
        if saved["setup"].get(name) != value:
            yield f"{name} was {saved['setup'].get(name)}, and is now {value}"
    for name, values in manifest["fingerprints"].items():
        # Format 1 has fewer fingerprints. In a table, each row has a scale of its own.
        old, new = np.array(saved["fingerprints"].get(name, values)), np.array(values)
        if old.shape != new.shape or (abs(old - new) > _ROUNDING * abs(new).max(-1, keepdims=True, initial=0)).any():
            yield f"the {name} differ"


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

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.results = CSVFile(folder / "results.csv" if folder else None, Row)
        self.metrics = CSVFile(folder / "metrics.csv" if folder else None, MetricRow)
        self.sizes = _read_sizes(folder / "sizes.json") if folder else {}

    def add_size(self, n: int, facts: SizeFacts) -> None:
        self.sizes[n] = facts
        if self.folder and jax.process_index() == 0:
            # The numbers are saved as strings, because JSON has no NaN.
            sizes = {size: list(map(repr, values)) for size, values in sorted(self.sizes.items())}
            text = json.dumps({"format": _SIZES_FORMAT, "sizes": sizes}) + "\n"
            write_atomically(self.folder / "sizes.json", text.encode())


@contextlib.contextmanager
def record(folder: Path, manifest: Manifest) -> Iterator[Record]:
    """Yield a study's results so far, to which more can be added, and hold its folder meanwhile."""
    with claim(folder, manifest):
        saved = Record(folder)
        if jax.process_count() > 1:  # Every process must skip the same chunks.
            multihost_utils.assert_equal(np.int32(len(saved.results.rows)), f"every process must see the same {folder}")
        yield saved
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("study saved")
