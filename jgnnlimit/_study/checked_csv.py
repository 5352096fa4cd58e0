"""A CSV file of results that a run appends to, and that people open in other programs.

Each line ends with a checksum of its numbers to nine digits. That lets through what pandas or a spreadsheet does to the
last digits, and finds a number that was edited or rounded. It also finds the last line of a killed run, if that line
was cut short. Columns may be moved, and those that other programs have added are kept.
"""

import csv
import io
import itertools
import os
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import jax

from jgnnlimit._files import read_text, write_atomically

RowType = TypeVar("RowType", bound=NamedTuple)
Key = tuple[Any, ...]
_SEPARATORS = {";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}


def as_text(name: str) -> str:
    """Return a user's name as a CSV cell that a spreadsheet will not run as a formula."""
    return "'" + name if name.lstrip().startswith(("=", "+", "-", "@", "'")) else name


def to_csv(lines: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue().encode()


class CheckedCSV(Generic[RowType]):
    """The `rows` of a file, which need not exist yet. Without a path, they are only held in memory.

    The fields of `row_type` are the columns: at most one name, and then numbers. A row's key is its fields up to and
    including `repeat`.
    """

    def __init__(self, path: Path | None, row_type: type[RowType]) -> None:
        self.rows: dict[Key, RowType] = {}
        self._row_type = row_type
        self._columns = (*row_type._fields, "check")
        self._key_length = self._columns.index("repeat") + 1
        self._types = list(row_type.__annotations__.values())
        self._name_count = self._types.count(str)  # 0 or 1.
        self._added_columns: list[str] = []  # Those that other programs have added.
        self._added_cells: dict[Key, list[str]] = {}
        self._destination = path if jax.process_index() == 0 else None  # Every process reads, and the first writes.
        self._has_written = False
        if path is not None and path.exists():
            self._read(path)

    def add(self, rows: Sequence[RowType]) -> None:
        """Add rows with new keys. Once this returns, they survive a kill."""
        self.rows.update((row[: self._key_length], row) for row in rows)
        if self._destination is None or not rows:
            return
        if self._has_written:
            with self._destination.open("ab") as file:
                file.write(to_csv(map(self._cells, rows)))
        else:  # The file may have its columns in another order, or end in a line that was cut short.
            self._rewrite(self._destination, self.rows.values())

    def finish(self, *, sort: bool) -> None:
        """If rows were saved, leave the file safe from a loss of power and, with `sort`, in the order of the keys."""
        if self._destination is None or not self._has_written:
            return
        if sort and list(self.rows) != (keys := sorted(self.rows)):
            self._rewrite(self._destination, [self.rows[key] for key in keys])
        else:
            with self._destination.open("ab") as file:
                os.fsync(file.fileno())

    def _rewrite(self, path: Path, rows: Iterable[RowType]) -> None:
        write_atomically(path, to_csv([(*self._columns, *self._added_columns)]) + to_csv(map(self._cells, rows)))
        self._has_written = True

    def _cells(self, row: RowType) -> list[object]:
        names, numbers = row[: self._name_count], row[self._name_count :]
        added = self._added_cells.get(row[: self._key_length], [])
        blanks = [""] * (len(self._added_columns) - len(added))
        return [*map(as_text, names), *numbers, _checksum(numbers), *added, *blanks]

    def _read(self, path: Path) -> None:
        text = read_text(path)
        reader = csv.reader(io.StringIO(text))
        try:
            lines = [(reader.line_num, cells) for cells in reader if "".join(cells).strip()]
        except csv.Error as error:
            raise ValueError(f"{path}, line {reader.line_num}, is not valid CSV: {error}") from error
        header = lines[0][1] if lines else []
        own = _positions(self._columns, header, path)
        self._added_columns = [name for position, name in enumerate(header) if position not in own]
        for number, cells in lines[1:]:
            try:
                row = self._parse([cells[position] for position in own])
            except (ValueError, IndexError) as error:
                if number == lines[-1][0] and not text.endswith("\n"):
                    break  # A killed run cut this line short. It is computed again.
                cause = error if len(cells) == len(header) else f"has {len(cells)} cells, and the header {len(header)}"
                raise ValueError(f"{path}, line {number}, {cause}; delete the line to compute it again") from None
            key = row[: self._key_length]
            # A line from another study passes its own check, and so does one whose name was edited.
            if key in self.rows and _checksum(self.rows[key][1:]) != _checksum(row[1:]):
                what = repr(key[0]) if self._name_count else "the errors"
                raise ValueError(
                    f"{path}, line {number}, gives {what} a second value for n = {key[-2]}, repeat {key[-1]}; delete "
                    "both lines to compute it again"
                )
            self.rows[key] = row
            if len(cells) > len(own):
                self._added_cells[key] = [cell for position, cell in enumerate(cells) if position not in own]

    def _parse(self, cells: list[str]) -> RowType:
        count = self._name_count
        # This undoes the quote of `as_text`, and any white space that another program has added.
        names = [" ".join(cell.split()).removeprefix("'") for cell in cells[:count]]
        *numbers, check = map(_number, cells[count:], self._columns[count:])
        checked = _matching(numbers, check)
        if checked is None or not all(names):
            raise ValueError("was edited or rounded")
        return self._row_type._make(kind(value) for kind, value in zip(self._types, [*names, *checked], strict=True))


def _positions(columns: Sequence[str], header: list[str], path: Path) -> list[int]:
    """Return where each column stands in the header, or say what is wrong with the header."""
    names = [name.strip() for name in header]
    missing = [name for name in columns if name not in names]
    repeated = [name for name in columns if names.count(name) > 1]
    if not missing and not repeated:
        return [names.index(name) for name in columns]
    line = ",".join(names)
    # Every such file has the column "repeat", so a mark that splits off that word is the file's separator.
    separators = [called for mark, called in _SEPARATORS.items() if "repeat" in line.replace('"', "").split(mark)]
    if not missing:
        cause = f"has the column {repeated[0]!r} twice; rename or delete the copy"
    elif separators:
        cause = f"is separated by {separators[0]}; save it with commas, and with decimal points"
    elif len(missing) == len(columns):
        cause = "must start with the header; restore it as the first line"
    else:
        cause = f"has no column {', '.join(map(repr, missing))}; restore it, or delete the file to compute it again"
    raise ValueError(
        f"{path} {cause}. It needs the comma-separated columns {','.join(columns)}, each once, and starts with "
        f"{line[:80]!r}"
    )


def _number(cell: str, column: str) -> float:
    try:
        return float(cell.strip() or "nan")  # pandas saves NaN as an empty cell.
    except ValueError:
        raise ValueError(f"has {cell[:40]!r} in the column {column!r}, where a plain number belongs") from None


def _checksum(numbers: Sequence[float]) -> int:
    return zlib.crc32(b",".join([b"%.9g"] * len(numbers)) % tuple(numbers))


def _matching(numbers: list[float], check: float) -> list[float] | None:
    """Return numbers that have this checksum, and that differ from these in their last digits at most."""
    if _checksum(numbers) == check:
        return numbers
    # When another program changes the last digits, that now and then tips the rounding of the ninth.
    for nearby in itertools.product(*[(x * (1 - 1e-11), x * (1 + 1e-11)) for x in numbers]):
        if _checksum(nearby) == check:
            return [old if f"{old:.9g}" == f"{new:.9g}" else new for old, new in zip(numbers, nearby, strict=True)]
    return None
