"""A CSV file of results that a run appends to, and that people open in other programs.

A killed run may leave its last line without a line break, and so may an editor. To tell the two apart, each line ends
with the column `complete`: a line that reaches it holds all digits of its numbers.
"""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from jgnnlimit._files import read_text, write_atomically

RowType = TypeVar("RowType", bound=NamedTuple)
Key = tuple[Any, ...]


def as_text(name: str) -> str:
    """Return a user's name as a CSV cell that a spreadsheet will not run as a formula."""
    return "'" + name if name.lstrip().startswith(("=", "+", "-", "@", "'")) else name


def to_csv(lines: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue()


class CSVFile(Generic[RowType]):
    """The `rows` of a file, which need not exist yet. Without a path, they are only held in memory.

    The fields of `row_type` are the columns. A row's key is its fields up to and including `repeat`.
    """

    def __init__(self, path: Path | None, row_type: type[RowType]) -> None:
        self.rows: dict[Key, RowType] = {}
        self._path, self._row_type = path, row_type
        self._key_length = row_type._fields.index("repeat") + 1
        self._header = [*row_type._fields, "complete"]
        self._start = to_csv([self._header])  # What the file must first be set to, unless it is ready for more lines.
        if path is not None and path.exists():
            self._read(path)

    def add(self, rows: Sequence[RowType]) -> None:
        """Add rows with new keys. Once this returns, they survive a kill."""
        self.rows.update((row[: self._key_length], row) for row in rows)
        if self._path is None or not rows or jax.process_index() > 0:
            return
        if self._start:
            write_atomically(self._path, self._start.encode())
            self._start = ""
        with self._path.open("a", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, self._header, extrasaction="ignore", lineterminator="\n")
            for row in rows:
                cells = {name: as_text(cell) if isinstance(cell, str) else cell for name, cell in row._asdict().items()}
                writer.writerow(cells | {"complete": 1})

    def _read(self, path: Path) -> None:
        text, columns = read_text(path), self._row_type._fields
        first_line = text.lstrip().partition("\n")[0]
        self._header = [name.strip() for name in next(csv.reader([first_line]))]
        if wrong := [name for name in columns if self._header.count(name) != 1]:
            raise ValueError(
                f"{path} must start with a comma-separated header that has the column {wrong[0]!r} once, and starts "
                f"with {first_line[:80]!r}"
            )
        self._start = ""
        if not text.endswith("\n"):
            text = self._start = self._with_whole_lines(text, path)
        reader = csv.DictReader(io.StringIO(text), self._header, strict=True)
        try:
            lines = (cells for cells in reader if any(str(cell or "").strip() for cell in cells.values()))
            next(lines)  # The header.
            for cells in lines:
                self._keep(self._parse(cells))
        except (ValueError, csv.Error) as error:
            raise ValueError(
                f"{path}, line {reader.line_num}: {error}; mend the line, or delete it to compute it again"
            ) from None

    def _with_whole_lines(self, text: str, path: Path) -> str:
        """End the last line, or drop it if it was cut short."""
        before, _, last = text.rpartition("\n")
        found, needed = len(next(csv.reader([last]))), 1 + max(map(self._header.index, self._row_type._fields))
        if found == needed == len(self._header):
            raise ValueError(
                f"{path} does not end with a line break, so its last number may be cut short; add the line break, or "
                "delete the line to compute it again"
            )
        return (text if found > needed or not before else before) + "\n"

    def _parse(self, cells: dict[str, str]) -> RowType:
        if None in cells:
            raise ValueError("it has more cells than the header, as with decimal commas")
        if _value(cells.get("complete") or "1", int, "complete") != 1:
            raise ValueError("the column 'complete' is not 1, as in a row of totals")
        fields = self._row_type.__annotations__.items()
        return self._row_type._make(_value(cells[name], kind, name) for name, kind in fields)

    def _keep(self, row: RowType) -> None:
        key, values = row[: self._key_length], row[self._key_length :]
        if key in self.rows and not np.allclose(self.rows[key][self._key_length :], values, atol=0, equal_nan=True):
            raise ValueError(f"an earlier line has other values for n = {key[-2]}, repeat {key[-1]}")
        self.rows[key] = row


def _value(cell: str | None, kind: type, column: str) -> str | int | float:
    if cell is None:
        raise ValueError(f"it ends before the column {column!r}")
    cell = " ".join(cell.split())
    try:
        if kind is str and cell:
            return cell.removeprefix("'")  # The quote comes from `as_text`.
        return float(cell or "nan") if kind is float else int(cell.removesuffix(".0"))  # pandas leaves NaN empty.
    except ValueError:
        raise ValueError(f"the column {column!r} cannot hold {cell[:40]!r}") from None
