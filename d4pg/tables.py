"""A run's CSV files."""

import csv
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from d4pg.errors import Refusal
from d4pg.files import atomic_write

Row = dict[str, Any]
_MOST_COLUMNS = 256


def read_rows(path: Path) -> Iterator[Row]:
    """Leaves out a row that a crash cut short. Takes the file as a spreadsheet may have saved it."""
    with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        header = file.readline()
        file.seek(0)
        reader = csv.DictReader(file, delimiter=max(",;\t", key=header.count))
        if header and "env_steps" not in (reader.fieldnames or ()):
            raise Refusal(f"{path} has no env_steps column. Restore the file that the run wrote, or move it away.")
        for row in reader:
            if None not in row.values() and row["env_steps"].strip().isdigit():
                yield {name: _number(text) for name, text in row.items() if name and text}


def _number(text: str) -> Any:
    for kind in (int, float):
        try:
            return kind(text.replace(",", "."))
        except ValueError:
            continue
    return text


class Table:
    """Rows are appended; the file is rewritten only to gain a column or to lose rows."""

    def __init__(self, path: Path, columns: Sequence[str], keep_until: int) -> None:
        self._path, self._columns = path, list(columns)
        if path.exists():
            self._columns = list(dict.fromkeys([*columns, *(name for row in read_rows(path) for name in row)]))
        self.rewind(keep_until)

    def rewind(self, env_steps: float) -> None:
        """Drops the rows past `env_steps`."""
        self.last: Row | None = None
        with atomic_write(self._path) as file:
            text = io.TextIOWrapper(file, "utf-8", errors="replace", newline="")
            writer = csv.DictWriter(text, self._columns, lineterminator="\n")
            writer.writeheader()
            for row in read_rows(self._path) if self._path.exists() else ():
                if row["env_steps"] <= env_steps:
                    writer.writerow(row)
                    self.last = row
            text.detach()

    def append(self, rows: Sequence[Row]) -> None:
        columns = list(dict.fromkeys([*self._columns, *(name for row in rows for name in row)]))[:_MOST_COLUMNS]
        if len(columns) > len(self._columns):
            self._columns = columns
            self.rewind(float("inf"))
        with self._path.open("a", encoding="utf-8", errors="replace", newline="") as file:
            csv.DictWriter(file, self._columns, extrasaction="ignore", lineterminator="\n").writerows(rows)
        self.last = rows[-1] if rows else self.last
