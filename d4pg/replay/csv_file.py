"""A CSV file as a log: finding its columns, telling its steps from its other rows, and dividing them into episodes.

There is one rule for time. The time column is read as it stands, a wait far from the usual one ends the episode, and a
period other than the simulator's is reported.
"""

import contextlib
import csv
import itertools
import json
import math
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
import pandas as pd

from d4pg.console import notice, warn
from d4pg.errors import Refusal

MOST_BYTES = 2_000_000_000
_CELLS_AT_A_TIME = 2_000_000  # as text, which takes ten times the memory of numbers
_LINES_ABOVE_HEADER, _LONGEST_LINE = 1000, 5_000_000
_SUMMARIES = ("total", "totals", "grand total", "sum", "average", "mean")
# As spreadsheets write them in their users' languages.
_FLAG_WORDS = dict.fromkeys(["", "false", "f", "no", "n", "falsch", "faux", "falso", "onwaar"], 0)
_FLAG_WORDS |= dict.fromkeys(["true", "t", "yes", "y", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar"], 1)
# These may mean a time limit as well as a true end, and the learner must know which.
_AMBIGUOUS_ENDS = ("done", "dones", "is_done", "terminal", "terminals", "is_terminal", "termination", "terminations")
_ENDS = ("terminated", "truncated", *_AMBIGUOUS_ENDS)
_SPREADSHEET_ERROR = re.compile(r"#[^\W\d]\S+|Err:\d+")  # such as #DIV/0!
# A typeset minus, and separators of thousands. The last two are those of Windows' code pages, as undecoded bytes.
_ASCII_SIGNS = str.maketrans("\u2212\u00a0\u202f\u2019\udca0\udc92", "-  ' '")
# Numbers whose thousands are set apart, for each decimal mark.
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}([,' ])\d{3}(\1\d{3})*(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}([.' ])\d{3}(\1\d{3})*(,\d*)?"),
}
_SECONDS_IN = {"ms": 0.001, "s": 1, "min": 60, "minutes": 60, "h": 3600, "hours": 3600, "d": 86400, "days": 86400}
_TIME_NAME = re.compile(rf"(time_?stamp|date[_/]?time|(elapsed_)?time|seconds)(_(utc|sec|{'|'.join(_SECONDS_IN)}))?")
_TIME_OF_DAY = re.compile(r"[\d/. T-]*\d:\d\d[\d:.,+ ZAPM-]*")  # after a date, or alone
_DURATION = re.compile(r"(\d+ days? )?\d+:\d\d:\d\d(\.\d+)?|[\d.]+ ?[a-z]+")
_TICKS = (86400, 3600, 60, 1, 0.1, 0.01, 0.001)  # in seconds: what times are rounded to


class _Steps(NamedTuple):
    """The rows of a file that are steps."""

    path: Path
    rows: np.ndarray  # their numbers, counted from 1 as a spreadsheet does
    values: np.ndarray  # [steps, names], with NaN for a missing reading
    text: dict[str, np.ndarray]  # the cells of the columns of labels, date and time
    follows_gap: np.ndarray  # the row before was left out
    time_unit: float  # in seconds, for times that are plain numbers

    def place(self, index: int, name: str) -> str:
        return f"{self.path}, row {self.rows[index]}, column {name}: {self.text[name][index]!r:.40}"

    def refuse_any(self, bad: np.ndarray, name: str, problem: str) -> None:
        if bad.any():
            raise Refusal(f"{self.place(int(bad.argmax()), name)} {problem}")


def read_csv_log(
    path: Path, names: list[str], period: float | None, check_length: Callable[[int], None]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """For each step: its row in the file, its values of `names`, whether it terminated, and if it begins an episode.

    `period` is the simulator's, in seconds. `check_length` is given the number of steps as it grows, and may refuse.
    """
    if path.stat().st_size > MOST_BYTES:
        raise Refusal(f"{path} is over {MOST_BYTES // 10**9} GB. Give a shorter log.")
    with path.open("rb") as start:
        encoding = json.detect_encoding(start.read(4))
    # Names and numbers are ASCII in every code page, so other bytes only have to stay distinct.
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        steps = _Reader(path, file, names).read(check_length)
    first = _episode_starts(steps)
    terminated = _terminated(steps, first)
    first |= steps.follows_gap
    if "time" in steps.text:
        first |= _breaks_in_time(steps, first, period)
    return steps.rows, steps.values, terminated, first


class _Reader:
    """Reads an open file's header, and then its steps."""

    def __init__(self, path: Path, file: TextIO, names: list[str]) -> None:
        self._path = path
        self._names = names
        self._delimiter, self._rows = _rows_from_header(path, file)
        header_row, titles = next(self._rows)
        self._titles = _joined_titles(titles) if self._delimiter == " " else titles
        self._labels = _find_columns(f"{path}, row {header_row}", self._titles, self._names)
        self._value_columns = [self._labels.pop(name) for name in self._names]
        self._lacking: dict[int, str] = {}  # for each row that is left out, "values" or the name of a label
        # The file is read with each decimal mark, until a cell rules one out.
        self._values: dict[str, list[np.ndarray]] = {".": [], ",": []}
        self._ambiguous_cell = ""

    def read(self, check_length: Callable[[int], None]) -> _Steps:
        rows: list[int] = []
        widths: list[int] = []
        text: list[np.ndarray] = []
        steps = self._steps()
        while block := list(itertools.islice(steps, 1 + _CELLS_AT_A_TIME // len(self._titles))):
            block_rows, block_cells, block_widths = zip(*block, strict=True)
            if not rows:
                columns = self._labels | _time_columns(self._titles, block_cells[0])
            rows += block_rows
            widths += block_widths
            check_length(len(rows))
            cells = np.array(block_cells, object)
            self._add_values(block_rows, cells[:, self._value_columns])
            text.append(cells[:, list(columns.values())])
        follows_gap = self._report_left_out(rows)
        # A row may stop short of a last column that is mostly empty, such as one of notes.
        if (is_short := np.less(widths, int(np.median(widths)))).any():
            raise self._wrong_width(rows[is_short.argmax()], "fewer")
        if len(self._values) > 1 and self._ambiguous_cell:
            raise Refusal(
                f"{self._ambiguous_cell} may have a decimal mark or a thousands separator, and no other cell shows "
                "which. Save the numbers without separators, and with other than three decimals."
            )
        values = np.concatenate(next(iter(self._values.values())))
        by_name = dict(zip(columns, np.concatenate(text).T, strict=True))
        unit = re.findall("[a-z]+", self._titles[columns["time"]].lower())[-1:] if "time" in columns else []
        return _Steps(self._path, np.array(rows), values, by_name, follows_gap, _SECONDS_IN.get("".join(unit), 1))

    def _steps(self) -> Iterator[tuple[int, list[str], int]]:
        """Each step's row, its cells filled up to the header's width, and how many titled cells the file gave."""
        width = len(self._titles)
        titled = max(index + 1 for index, title in enumerate(self._titles) if title)
        # Between spaces nothing marks an empty cell, or a title of two words, so every column must be there.
        needed = titled if self._delimiter == " " else 1 + max(*self._value_columns, *self._labels.values())
        for row, given in _without_totals(self._rows):
            cells = (given + [""] * width)[:width]
            if self._delimiter != " " and any("\n" in x and x.count(self._delimiter) >= width - 1 for x in given):
                raise Refusal(f'{self._path}, row {row}: a quote (") encloses the rows after it. Remove it.')
            if _is_text([cells[column] for column in self._value_columns]):
                is_comment = cells[0].startswith("#") and not _SPREADSHEET_ERROR.fullmatch(cells[0])
                if any(cells) and not is_comment and _column_name(cells[self._value_columns[-1]]) != "reward":
                    self._lacking[row] = "values"
            elif any(given[width:]) or len(given) < needed:
                raise self._wrong_width(row, "more" if len(given) > width else "fewer")
            elif lacking := [name for name, column in self._labels.items() if _is_no_label(name, cells[column])]:
                self._lacking[row] = lacking[0]
            else:
                yield row, cells, min(len(given), titled)

    def _wrong_width(self, row: int, how: str) -> Refusal:
        width = len(self._titles)
        return Refusal(f"{self._path}, row {row}: it has {how} cells than the header's {width}. Make them agree.")

    def _report_left_out(self, rows: list[int]) -> np.ndarray:
        """True for each of the steps' `rows` that follows one with no values or no label."""
        if not rows:
            raise Refusal(f"{self._path} has no rows under its header with values, an episode and any step. Add some.")
        # Above and below the steps, a row with no values is one of units, or a footer.
        lacking = [row for row, what in self._lacking.items() if what != "values" or rows[0] < row < rows[-1]]
        if lacking:
            cause = f"{self._path}, row {lacking[0]} has no {self._lacking[lacking[0]]}"
            warn(f"{cause}. The {len(lacking):,} such row(s) are left out.")
        return np.isin(np.arange(len(rows)), np.searchsorted(rows, lacking))

    def _add_values(self, rows: tuple[int, ...], cells: np.ndarray) -> None:
        def place(index: int) -> str:
            row, column = divmod(index, len(self._names))
            return f"{self._path}, row {rows[row]}, column {self._names[column]}: {cells[row, column]!r:.40}"

        failures = {}  # for each decimal mark that is ruled out, by which cell
        for mark in list(self._values):
            numbers = _numbers_in(cells, mark)
            self._values[mark].append(numbers)
            # A word or a sign stands for a missing reading, but what begins as a number must be one.
            misspelt = (i for i in np.flatnonzero(np.isnan(numbers)) if re.match(r"[^\w#]?\d[^#]*$", cells.flat[i]))
            if (index := next(misspelt, None)) is not None:
                failures[mark] = int(index)
                del self._values[mark]
        if not self._values:
            mark = max(failures, key=failures.__getitem__)
            raise Refusal(f"{place(failures[mark])} is not a number. Write one as 1234{mark}5.")
        if len(self._values) > 1 and not self._ambiguous_cell:
            with_point, with_comma = self._values["."][-1], self._values[","][-1]
            for index in np.flatnonzero((with_point != with_comma) & np.isfinite(with_point))[:1]:
                # Only a spreadsheet that writes semicolons would mean 1125 by 1.125.
                if self._delimiter == ";" or "," in cells.flat[index]:
                    self._ambiguous_cell = place(int(index))


def _rows_from_header(path: Path, file: TextIO) -> tuple[str, Iterator[tuple[int, list[str]]]]:
    """Looks past titles for the row that names our columns. Gives its delimiter, and the rows from it on."""
    for row in range(1, _LINES_ABOVE_HEADER + 2):
        line = file.readline(_LONGEST_LINE)
        for delimiter in ",;\t| " if "episode" in line.lower() else "":
            names = {_column_name(cell) for cell in line.split(delimiter)}
            if "episode" in names and names & {"observation_0", "action_0", "reward"}:
                return delimiter, _numbered_rows(path, itertools.chain([line], file), delimiter, row)
    raise Refusal(
        f"{path} has no row that names the columns. Save it as CSV, with a header such as "
        "episode,observation_0,action_0,reward."
    )


def _numbered_rows(path: Path, lines: Iterator[str], delimiter: str, row: int) -> Iterator[tuple[int, list[str]]]:
    try:
        for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True):
            yield row, [cell.strip("\x1a \t") for cell in cells]
            row += 1
    except csv.Error as error:
        raise Refusal(f'{path}, row {row}: a quote (") does not enclose a whole cell ({error}). Remove it.') from None


def _without_totals(rows: Iterator[tuple[int, list[str]]]) -> Iterator[tuple[int, list[str]]]:
    """A total stands alone. Several rows that begin with "average" are an episode of that name."""
    for word, group in itertools.groupby(rows, lambda row: "".join(row[1][:1]).lower().strip(": ")):
        if word not in _SUMMARIES:
            yield from group
        elif len(episode := list(group)) > 1:
            yield from episode


def _column_name(title: str) -> str:
    """A header cell in lower case and without its unit: `Observation 0 [K]` is observation_0."""
    without_unit = re.split(r"[\[(]", title)[0]
    return re.sub(r"[\s-]+", "_", without_unit.strip("#\"'\ufeff \t\n").lower())


def _joined_titles(words: list[str]) -> list[str]:
    """A header that was split at its spaces, with each unit in brackets beside its name again, and no leading #."""
    titles: list[str] = []
    for word in filter(None, words[words[0] == "#" :]):
        if titles and (word[0] in "[(" or re.search(r"[\[(][^\])]*$", titles[-1])):
            titles[-1] += f" {word}"
        else:
            titles.append(word)
    return titles


def _find_columns(where: str, titles: list[str], names: list[str]) -> dict[str, int]:
    """The index of each of `names`, of `episode`, and of any other label that the file has."""
    given = [_column_name(title) for title in titles]
    counts = Counter(given)
    wanted = dict.fromkeys([*names, "episode", *(name for name in ("step", *_ENDS) if counts[name])])
    expected = Counter(name.partition("_")[0] for name in names)
    for name in given:
        if name not in wanted and (numbered := re.fullmatch(r"(observation|action)_[0-9]+", name)):
            kind = numbered[1]
            raise Refusal(f"{where}, column {name}: this simulator has {expected[kind]} {kind}(s). Give a log of it.")
    for name in wanted:
        if counts[name] != 1:
            raise Refusal(
                f"{where}: column {name} is {'repeated' if counts[name] else 'missing'}. A log of this simulator has "
                f"episode, reward, {expected['observation']} observation_<i> and {expected['action']} action_<i>, "
                "counted from 0."
            )
    return {name: index for index, name in enumerate(given) if name in wanted}


def _time_columns(titles: list[str], first_step: list[str]) -> dict[str, int]:
    """The first column that is named for time, or else holds times of day, or else dates; and `date` beside it."""
    names = [_column_name(title) for title in titles]
    named = [index for index, name in enumerate(names) if _TIME_NAME.fullmatch(name)]
    stamped = [index for index, cell in enumerate(first_step) if _TIME_OF_DAY.fullmatch(cell)]
    dates = [index for index, name in enumerate(names) if name == "date"]
    times = [index for index in named + stamped + dates if names[index] != "episode"]
    return {name: found[0] for name, found in (("time", times), ("date", dates)) if found}


def _numbers_in(cells: np.ndarray, decimal_mark: str) -> np.ndarray:
    """Floats of the same shape, with NaN for each cell that spells no number."""
    if decimal_mark == ".":
        with contextlib.suppress(ValueError):  # the slower way knows more spellings
            return cells.astype(np.float64)
    return np.array([_number_in(cell, decimal_mark) for cell in cells.flat]).reshape(cells.shape)


def _number_in(cell: str, decimal_mark: str) -> float:
    """The number that a cell spells, with or without separators of thousands, or else NaN."""
    text = (cell if cell.isascii() else cell.translate(_ASCII_SIGNS)).strip()
    if grouped := _GROUPED[decimal_mark].fullmatch(text):
        text = text.replace(grouped[1], "")
    try:
        return math.nan if decimal_mark == "," and "." in text else float(text.replace(decimal_mark, "."))
    except ValueError:
        return math.nan


def _is_text(cells: list[str]) -> bool:
    """Whether cells hold no values. Beside other units, 1 is the unit of a quantity with no dimension."""
    words = [cell for cell in cells if cell and cell != "1"]
    return bool(words or not any(cells)) and all(math.isnan(_number_in(word, mark)) for word in words for mark in ".,")


def _is_no_label(name: str, cell: str) -> bool:
    """An empty flag means false, but an episode or a step must be given."""
    return bool(_SPREADSHEET_ERROR.fullmatch(cell)) if cell else name in ("episode", "step")


def _episode_starts(steps: _Steps) -> np.ndarray:
    """True for each row whose episode is not that of the row before. Refuses episodes or steps out of order."""
    labels = steps.text["episode"]
    first = np.append(True, labels[1:] != labels[:-1])
    sort = "Sort the rows by episode, and then by step."
    comes_again = first & pd.Series(labels, dtype=object).duplicated().to_numpy()
    steps.refuse_any(comes_again, "episode", f"comes again after another. {sort}")
    if "step" in steps.text:
        spellings = [_numbers_in(steps.text["step"], mark) for mark in ".,"]
        counts = min(spellings, key=lambda numbers: np.count_nonzero(np.diff(numbers) != 1))
        steps.refuse_any(np.isnan(counts), "step", "is not a number. Count the steps, or remove the column.")
        changes = np.where(first | steps.follows_gap, 1, np.diff(counts, prepend=0))
        steps.refuse_any(changes < 0, "step", f"comes after a later step. {sort}")
        steps.refuse_any(changes == 0, "step", "is repeated. Remove one of the two rows.")
        steps.refuse_any(changes != 1, "step", "does not follow the row before. Fill the gap, or start a new episode.")
    return first


def _terminated(steps: _Steps, first: np.ndarray) -> np.ndarray:
    """Which steps terminated. Refuses a flag that is unclear, or that is set before its episode's last row."""
    flags = {name: _flags(cells) for name, cells in steps.text.items() if name in _ENDS}
    for name, flag in flags.items():
        if name not in _AMBIGUOUS_ENDS:
            steps.refuse_any(np.isnan(flag), name, "is neither 0 nor 1.")
            problem = "ends an episode before its last row. Sort the rows, oldest first, or start a new episode."
            steps.refuse_any((flag == 1) & np.append(~first[1:], False), name, problem)
        elif "terminated" not in flags:
            advice = "Name the column terminated if nothing can follow such a step, or else truncated."
            steps.refuse_any(flag == 1, name, f"may be a true end or a time limit. {advice}")
    return flags.get("terminated", np.zeros(len(first))) == 1


def _flags(cells: np.ndarray) -> np.ndarray:
    """0 or 1 for each cell, or NaN for one that is neither."""
    numbers = {cell: _FLAG_WORDS.get(cell.lower(), _number_in(cell.replace(",", "."), ".")) for cell in set(cells)}
    return np.array([numbers[cell] if numbers[cell] in (0, 1) else math.nan for cell in cells])


def _breaks_in_time(steps: _Steps, first: np.ndarray, period: float | None) -> np.ndarray:
    """True for each row that does not come the usual wait after the one before. `period` is the simulator's."""
    times = _seconds(steps)
    if (unread := times.isna().to_numpy()).any():
        warn(f"{steps.place(int(unread.argmax()), 'time')} is no time, so that row is taken in the file's order.")
    waits = times.interpolate(limit_area="inside").diff().mask(first).round(6)
    known = waits.dropna()
    if known.empty:
        return np.zeros(len(first), bool)
    if (known < 0).sum() >= (known > 0).sum():
        steps.refuse_any((waits < 0).to_numpy(), "time", "is earlier than the row before. Sort the rows, oldest first.")
    written = times.diff().mask(first).dropna()
    tick = next((tick for tick in _TICKS if np.allclose((written / tick).round() * tick, written, 0, 1e-6)), 0)

    def is_far_from(usual: float) -> pd.Series:
        """Times that are rounded to the minute give waits of 0 and 60 s for any period between the two."""
        return (waits - usual).abs() >= max(usual / 2, tick - usual / 100, 1e-6)

    usual = known[known.between(0, tick)].mean() if (known == 0).mean() > 0.1 else known.median()
    if period:
        near = waits[~is_far_from(period)].dropna()
        rounding = tick * first.sum() / len(known)  # the most that it can add to the mean wait
        if len(near) >= len(known) / 2 and abs(near.mean() - period) <= period / 20 + rounding:
            usual = period
    breaks = is_far_from(usual).to_numpy()
    if breaks.sum() > len(known) / 2:
        problem = "is not evenly spaced, and nor are most rows. Sort or resample the log, or remove the column."
        steps.refuse_any(breaks, "time", problem)
    if period and usual != period:
        warn(
            f"{steps.path} has a row every {usual:g} s, and a step takes {period:g} s. Resample the log to match. "
            "If its times have another unit, put that in their title, as in time [min], or write them as hh:mm:ss."
        )
    if breaks.any():
        notice(
            f"{steps.place(int(breaks.argmax()), 'time')} follows a gap or a jump in time. A new episode begins after "
            f"each of the log's {breaks.sum():,}."
        )
    return breaks


def _seconds(steps: _Steps) -> pd.Series:
    """The time column, with NaN for a cell that cannot be read. It holds numbers, durations, or dates and times."""
    cells = steps.text["time"]
    sample = cells[:: 1 + len(cells) // 1000]  # it shows the form, more quickly than all would
    if max(np.isfinite(_numbers_in(sample, mark)).mean() for mark in ".,") > 0.5:
        return _smoothest([pd.Series(_numbers_in(cells, mark)) for mark in ".,"]) * steps.time_unit
    text = pd.Series(cells, dtype=object).str.replace(r"(:\d\d),", r"\1.", regex=True)
    undated = 2 * sum(bool(re.match(r"\d+:\d\d", cell)) for cell in sample) > len(sample)
    cycle = 86400  # seconds, after which times with no date begin again
    # Minutes and seconds, as Excel writes them, show by a fraction or by a number that is no hour.
    if undated and text.str.fullmatch(r"\d+:\d\d\.\d+|(2[5-9]|[3-5]\d):\d\d").any():
        text, cycle = "00:" + text, 3600
    elif undated and "date" in steps.text:
        text, undated = steps.text["date"] + " " + text, False
    durations = text.str.replace(r"^(\d+:\d\d)$", r"\1:00", regex=True)
    durations = durations.where(durations.str.fullmatch(_DURATION))  # pandas would also take 01.03.2026 for one
    seconds = pd.to_timedelta(durations, errors="coerce").dt.total_seconds()
    if seconds.count() <= len(cells) / 2:
        seconds = _smoothest([_dates_in_seconds(text, day_first) for day_first in (False, True)])
    return seconds + cycle * (seconds.ffill().diff() < -cycle / 2).cumsum() if undated else seconds


def _dates_in_seconds(text: pd.Series, day_first: bool) -> pd.Series:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # pandas warns that it inferred the format
        dates = pd.to_datetime(text, dayfirst=day_first, utc=True, errors="coerce")
        # One format for all rows is far quicker, but some may have another, such as midnight with no time.
        others = pd.to_datetime(text[dates.isna()], dayfirst=day_first, utc=True, errors="coerce", format="mixed")
    epoch = pd.Timestamp(0, tz="UTC")
    return (dates - epoch).dt.total_seconds().fillna((others - epoch).dt.total_seconds())


def _smoothest(readings: list[pd.Series]) -> pd.Series:
    """01/02/2026 and 1,500 can be read in two ways. The wrong one fails on other cells, or leaps about."""
    return min(readings, key=lambda times: (times.isna().sum(), times.diff().abs().sum()))
