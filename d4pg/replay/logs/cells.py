"""The cells of a CSV log, as text, and the numbers that they spell."""

import csv
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
import pandas as pd

from d4pg.errors import Refusal

MOST_BYTES = 2_000_000_000
_MOST_TITLE_ROWS, _LONGEST_HEADER = 1000, 5_000_000
_CELLS_AT_A_TIME = 2_000_000
_SPARE_COLUMNS = 4  # read past the header's last, to find rows that are too long
_DELIMITERS = ",;\t| "
# A typeset minus, and separators of thousands. The last two are those of Windows' code pages, as undecoded bytes.
_ASCII_SIGNS = str.maketrans("\u2212\u00a0\u202f\u2019\udca0\udc92", "-  ' '")
# Numbers whose thousands are set apart, for each decimal mark.
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}([,' ])\d{3}(\1\d{3})*(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}([.' ])\d{3}(\1\d{3})*(,\d*)?"),
}


class Block(NamedTuple):
    """Consecutive rows of a file."""

    rows: np.ndarray  # their numbers, counted from 1 as a spreadsheet does
    cells: np.ndarray  # [rows, columns] of str, or None past the end of a row


class Header(NamedTuple):
    """The row that names the columns."""

    row: int
    offset: int  # of its start in the file
    delimiter: str
    width: int  # at most this many cells


def column_name(cell: str | None) -> str:
    """A header cell in lower case and without its unit: `Observation 0 [K]` is observation_0."""
    without_unit = re.split(r"[\[(]", cell or "")[0]
    return re.sub(r"[\s-]+", "_", without_unit.strip("#\"'\ufeff \t\n").lower())


def find_header(path: Path) -> Header:
    """Looks past titles for the row that names our columns, which also shows the delimiter."""
    if path.stat().st_size > MOST_BYTES:
        raise Refusal(f"{path} is over {MOST_BYTES // 10**9} GB. Give a shorter log.")
    with _open(path) as file:
        for row in range(1, _MOST_TITLE_ROWS + 2):
            offset, line = file.tell(), file.readline(_LONGEST_HEADER)
            for delimiter in _DELIMITERS if "episode" in line.lower() else "":
                names = [column_name(cell) for cell in line.split(delimiter)]
                if "episode" in names and {"observation_0", "action_0", "reward"} & set(names):
                    return Header(row, offset, delimiter, len(names))
    raise Refusal(
        f"{path} has no row that names the columns. Save it as CSV, with a header such as "
        "episode,observation_0,action_0,reward."
    )


def read_blocks(path: Path, header: Header) -> Iterator[Block]:
    """The header's row and all below it. The first block holds the header alone."""
    row, columns = header.row, header.width + _SPARE_COLUMNS
    with _open(path) as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", pd.errors.ParserWarning)  # it warns of long rows, which the spare columns show
        file.seek(header.offset)
        # Pandas gets an open file, since it would take a path for a URL or an archive by its spelling. Its Python
        # engine is strict about quotes, and tells a missing cell from an empty one.
        try:
            reader = pd.read_csv(
                file,
                sep=header.delimiter,
                names=range(columns),
                index_col=False,
                dtype=object,
                na_filter=False,
                skipinitialspace=True,
                skip_blank_lines=False,
                engine="python",
                chunksize=_CELLS_AT_A_TIME // columns + 2,
            )
            for index, frame in enumerate(reader):
                block = Block(row + np.arange(len(frame)), frame.to_numpy(na_value=None))
                row += len(frame)
                if index == 0:
                    yield Block(block.rows[:1], block.cells[:1])
                    block = Block(block.rows[1:], block.cells[1:])
                yield block
        except (pd.errors.ParserError, csv.Error) as error:
            raise _broken_quote(path, error) from None


def numbers_in(cells: np.ndarray, decimal_mark: str) -> np.ndarray:
    """Floats of the same shape. Raises ValueError with the flat index of the first cell that is no number.

    An empty cell gives NaN.
    """
    if decimal_mark == ".":
        try:
            return cells.astype(np.float64)
        except ValueError:
            pass  # the slower way knows more spellings, and which cell fails
    numbers = np.empty(cells.size)
    for index, cell in enumerate(cells.flat):
        if (value := number_in(cell, decimal_mark) if cell.strip() else np.nan) is None:
            raise ValueError(index)
        numbers[index] = value
    return numbers.reshape(cells.shape)


def number_in(cell: str, decimal_mark: str) -> float | None:
    """The number that a cell spells, with or without separators of thousands; None if it spells none."""
    text = (cell if cell.isascii() else cell.translate(_ASCII_SIGNS)).strip()
    if grouped := _GROUPED[decimal_mark].fullmatch(text):
        text = text.replace(grouped[1], "")
    if decimal_mark == "," and "." in text:
        return None
    try:
        return float(text.replace(decimal_mark, "."))
    except ValueError:
        return None


def _open(path: Path) -> TextIO:
    """Names and numbers are ASCII in every code page, so other bytes only have to stay distinct."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    return path.open(encoding=encoding, errors="surrogateescape")


def _broken_quote(path: Path, error: Exception) -> Refusal:
    with _open(path) as file:
        unbalanced = next((f", line {row}" for row, line in enumerate(file, 1) if line.count('"') % 2), "")
    return Refusal(f'{path}{unbalanced}: a quote (") does not enclose a whole cell ({error!s:.80}). Remove it.')
