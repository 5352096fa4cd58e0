"""A study's folder: `results.csv`, with one row for each graph, and `manifest.json`, which identifies the set-up."""

import csv
import io
import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jgnnlimit._files import write_atomically

FORMAT = 1
LARGEST_FILE = 1 << 28


class Row(NamedTuple):
    n: int
    repeat: int
    mae: float
    rms: float
    pooled: float  # NaN without a readout.
    limit_error: float
    pooled_limit_error: float
    resolution: int

    def check(self) -> int:
        """A checksum that finds edited or rounded numbers."""
        return zlib.crc32(",".join(f"{value:.9g}" for value in self).encode())


COLUMNS = (*Row._fields, "check")


def _text(path: Path) -> str:
    if path.stat().st_size > LARGEST_FILE:
        raise ValueError(f"{path} is larger than 256 MB, which no study writes")
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def read_manifest(folder: Path, keys: set[str]) -> dict[str, Any]:
    path = folder / "manifest.json"
    try:
        manifest = json.loads(_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if isinstance(manifest, dict) and manifest.get("format", FORMAT) != FORMAT:
        raise ValueError(
            f"{path} has format {manifest['format']!r}, and this release reads {FORMAT}; upgrade jgnnlimit"
        )
    if not isinstance(manifest, dict) or not manifest.keys() >= {"format", "setup", *keys}:
        raise ValueError(f"{path} is not the manifest of this kind of study; choose another folder")
    return manifest


def check_folder(folder: Path, manifest: dict[str, Any]) -> dict[str, Any] | None:
    """Return the folder's manifest if it has the same set-up, None if the folder is new, and refuse any other."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, not a folder")
    if not (folder / "manifest.json").exists():
        if (folder / "results.csv").exists():
            raise ValueError(f"{folder} holds a results.csv but no manifest.json; choose another folder")
        return None
    saved = read_manifest(folder, set(manifest))
    changes = [
        f"{name} was {saved['setup'].get(name)}, and is now {value}"
        for name, value in manifest["setup"].items()
        if saved["setup"].get(name) != value
    ]
    for name, values in manifest["fingerprints"].items():
        old = np.array(saved["fingerprints"].get(name, []))
        if old.shape != np.shape(values) or np.abs(old - values).max(initial=0) > 5e-6 * np.abs(values).max(initial=0):
            changes.append(f"the {name} differ")
    if changes:
        raise ValueError(f"{folder} holds a study with another set-up ({changes[0]}); choose another folder")
    return saved


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    write_atomically(folder / "manifest.json", json.dumps({"format": FORMAT} | manifest, indent=1).encode() + b"\n")


def read_rows(folder: Path) -> dict[tuple[int, int], Row]:
    path = folder / "results.csv"
    if not path.exists():
        return {}
    text, rows = _text(path), {}
    try:
        lines = [
            (number, line) for number, line in enumerate(csv.reader(io.StringIO(text)), 1) if "".join(line).strip()
        ]
    except csv.Error as error:
        raise ValueError(f"{path} is not valid CSV: {error}") from error
    header = [name.strip() for name in lines[0][1]] if lines else []
    if sorted(header) != sorted(COLUMNS):
        raise ValueError(f"{path} must have the comma-separated columns {','.join(COLUMNS)}")
    for number, line in lines[1:]:
        if (row := _parse(header, line)) is not None:
            rows[row.n, row.repeat] = row
        elif number != lines[-1][0] or text.endswith("\n"):  # A last line that was cut short is computed again.
            raise ValueError(f"{path}, line {number}, was edited or rounded; delete the line to compute it again")
    return rows


def _parse(header: list[str], line: list[str]) -> Row | None:
    try:
        cells = {name: float(cell.strip() or "nan") for name, cell in zip(header, line, strict=True)}
        row = Row(*(kind(cells[name]) for name, kind in Row.__annotations__.items()))
    except (ValueError, OverflowError):
        return None
    return row if row.check() == cells["check"] else None


def line_of(row: Row) -> str:
    return ",".join(map(repr, (*row, row.check()))) + "\n"


def write_rows(folder: Path, lines: dict[tuple[int, int], str]) -> None:
    content = ",".join(COLUMNS) + "\n" + "".join(lines[cell] for cell in sorted(lines))
    write_atomically(folder / "results.csv", content.encode())
