"""A run's CSV files."""

import csv
import io
from collections.abc import Iterator, Sequence
from pathlib import Path

from d4pg.errors import Refusal
from d4pg.files import Json, atomic_write

Row = Json
_MOST_COLUMNS = 256
_NUMBERS = {"env_steps": int, "updates": int, "seconds": float, "mean_return": float}


def read_rows(path: Path) -> Iterator[Row]:
    """The rows of a run's table. Leaves out a last line that a crash cut short, and refuses any other bad one."""
    remedy = "Restore the file that the run wrote, or move it away."
    with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        reader = csv.DictReader(file)
        try:
            if reader.fieldnames and "env_steps" not in reader.fieldnames:
                raise Refusal(f"{path} has no env_steps column between commas. {remedy}")
            for row in reader:
                if None in row.values() and not file.read().strip():
                    return
                if None in row or None in row.values():
                    raise ValueError("its cells do not match the header")
                if any(row.values()):
                    known = {name: kind(row[name]) for name, kind in _NUMBERS.items() if name in row}
                    yield {name: _number_or_text(text) for name, text in row.items() if name and text} | known
        except Refusal:
            raise
        except (ValueError, csv.Error) as error:
            raise Refusal(f"{path}, line {reader.line_num}, cannot be read ({error!s:.80}). {remedy}") from None


def storable_name(name: str) -> str:
    """A metric's name, which may come from a key of `info`, with escapes for what a file cannot hold.

    Python 3.11's csv writes a carriage return unquoted and then cannot read it, and UTF-8 has no lone surrogates.
    """
    return name.replace("\r", "\\r").encode(errors="backslashreplace").decode()


def _number_or_text(text: str) -> float | str:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return text


class Table:
    """A CSV file to which rows are appended. It is rewritten only to gain a column or to lose rows."""

    def __init__(self, path: Path, columns: Sequence[str], keep_until: int) -> None:
        """`columns` come first, and others as they appear. Rows past `keep_until` environment steps are dropped."""
        self._path, self._columns = path, list(columns)
        if path.exists():
            self._columns = list(dict.fromkeys([*columns, *(name for row in read_rows(path) for name in row)]))
        self.rewind(keep_until)

    def rewind(self, env_steps: float) -> None:
        """Drops the rows past `env_steps`."""
        self.last: Row | None = None
        with atomic_write(self._path) as file:
            text = io.TextIOWrapper(file, "utf-8", newline="")
            writer = csv.DictWriter(text, self._columns, lineterminator="\n")
            writer.writeheader()
            if self._path.exists():
                for row in read_rows(self._path):
                    if row["env_steps"] <= env_steps:
                        writer.writerow(row)
                        self.last = row
            text.detach()

    def append(self, rows: Sequence[Row]) -> None:
        """Adds rows, and a column for each new name in them, up to 256 columns in all."""
        rows = [{storable_name(name): cell for name, cell in row.items()} for row in rows]
        columns = list(dict.fromkeys([*self._columns, *(name for row in rows for name in row)]))[:_MOST_COLUMNS]
        if len(columns) > len(self._columns):
            self._columns = columns
            self.rewind(float("inf"))
        with self._path.open("a", encoding="utf-8", newline="") as file:
            csv.DictWriter(file, self._columns, extrasaction="ignore", lineterminator="\n").writerows(rows)
        self.last = rows[-1] if rows else self.last
