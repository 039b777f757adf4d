"""A CSV file as a log: finding its columns, and telling its steps from its other rows."""

import re
from collections import Counter
from pathlib import Path

import numpy as np

from d4pg.errors import Refusal
from d4pg.policy.task import Task
from d4pg.replay.logs import order
from d4pg.replay.logs.cells import Block, column_name, find_header, number_in, numbers_in, read_blocks
from d4pg.replay.logs.log import Log, checked, refuse_too_many_rows, value_names

_MOST_UNIT_ROWS = 3
_SUMMARIES = ("total", "totals", "grand total", "sum", "average", "mean")
_TIME_IN_SECONDS = re.compile(r"\W*time\s*[\[(]s(ec(onds)?)?[\])]\s*", re.IGNORECASE)
# As spreadsheets write them in their users' languages.
_FALSE_WORDS = ("", "false", "f", "no", "n", "falsch", "faux", "falso", "onwaar")
_TRUE_WORDS = ("true", "t", "yes", "y", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar")
# These may mean a time limit as well as a true end, and the learner must know which.
_AMBIGUOUS_ENDS = ("done", "dones", "is_done", "terminal", "terminals", "is_terminal", "termination", "terminations")


def read_csv_log(path: Path, task: Task) -> Log:
    """Refuses a file that is not a log of `task`, with the row and the column of the first fault."""
    header, names = find_header(path), value_names(task)
    blocks = read_blocks(path, header)
    table = _Table(path, next(blocks), header.delimiter, names)
    for block in blocks:
        table.add(block)
        refuse_too_many_rows(table.count, task)
    if not table.count:
        raise Refusal(f"{path} has no rows under its header. Give a log with steps in it.")
    values, text = table.values(), table.text()
    first = order.episode_starts(text, values, task.step_seconds)
    log = Log(values, _terminated(text, first), first)
    return checked(log, task, lambda index: f"{path}, row {text.rows[index]}")


class _Table:
    """Collects a file's steps, block by block."""

    def __init__(self, path: Path, header: Block, delimiter: str, names: list[str]) -> None:
        self._path, self._delimiter, self._names = path, delimiter, names
        titles = _joined_titles(header.cells[0]) if delimiter == " " else header.cells[0]
        self._width = sum(cell is not None for cell in titles)
        self._last_titled = max(index for index, title in enumerate(titles) if title)
        columns = _find_columns(f"{path}, row {header.rows[0]}", titles, names)
        self._value_columns = [columns.pop(name) for name in names]
        self._text_columns = columns
        self._last_used = max(*self._value_columns, *columns.values())
        self._other_columns = sorted(set(range(self._width)) - set(self._value_columns))
        # The file is read with each decimal mark, until a cell rules one out.
        self._values: dict[str, list[np.ndarray]] = {".": [], ",": []}
        self._ambiguous_cell = ""
        self._text: list[Block] = []
        self._valueless_rows: list[int] = []
        self.count = 0

    def add(self, block: Block) -> None:
        self._refuse_swallowed_rows(block)
        keep = self._steps_in(block)
        rows, cells = block.rows[keep], block.cells[keep]
        if len(rows):
            self._refuse_ragged_rows(Block(rows, cells))
            self._add_values(Block(rows, cells[:, self._value_columns]))
            self._text.append(Block(rows, cells[:, list(self._text_columns.values())]))
            self.count += len(rows)

    def values(self) -> np.ndarray:
        """[steps, values]."""
        if len(self._values) > 1 and self._ambiguous_cell:
            raise Refusal(
                f"{self._ambiguous_cell} may have a decimal mark or a thousands separator, and no other cell shows "
                "which. Save the numbers without separators, and with other than three decimals."
            )
        return np.concatenate(next(iter(self._values.values())))

    def text(self) -> order.TextColumns:
        rows, cells = (np.concatenate(parts) for parts in zip(*self._text, strict=True))
        if gaps := [row for row in self._valueless_rows if rows[0] < row < rows[-1]]:
            raise Refusal(f"{self._path}, row {gaps[0]} has no values. Fill it in, or start a new episode after it.")
        return order.TextColumns(self._path, rows, dict(zip(self._text_columns, cells.T, strict=True)))

    def _steps_in(self, block: Block) -> np.ndarray:
        """Which rows are steps, and not blanks, comments, totals, footers, repeated headers or units."""
        keep = np.ones(len(block.rows), bool)
        rewards = block.cells[:, self._value_columns[-1]]
        labels = [None, *block.cells[:, 0], None]
        for index, (reward, first_cell) in enumerate(zip(rewards, block.cells[:, 0], strict=True)):
            if reward and reward[-1].isdigit():
                is_a_label = first_cell in (labels[index], labels[index + 2])  # an episode may be called "average"
                keep[index] = is_a_label or first_cell.lower().strip(": ") not in _SUMMARIES
                continue
            cells = [(cell or "").strip("\x1a \t") for cell in block.cells[index]]
            is_comment = cells[0].startswith("#") and _is_text(block.cells[index, self._value_columns])
            if not any(cells) or is_comment or column_name(reward) == "reward":
                keep[index] = False
            elif not any(cells[column] for column in self._value_columns if column):
                keep[index] = False
                self._valueless_rows.append(block.rows[index])
        for index in np.flatnonzero(keep)[: 0 if self.count else _MOST_UNIT_ROWS]:
            if not _is_text(block.cells[index, self._value_columns]):
                break
            keep[index] = False
        return keep

    def _refuse_swallowed_rows(self, block: Block) -> None:
        """Two stray quotes make one cell of all the rows between them."""
        for column in self._other_columns:
            for row, cell in zip(block.rows, block.cells[:, column], strict=True):
                if cell and "\n" in cell and cell.count(self._delimiter) >= self._width - 1 and self._delimiter != " ":
                    raise Refusal(f'{self._path}, row {row}: a quote (") encloses the rows after it. Remove it.')

    def _refuse_ragged_rows(self, block: Block) -> None:
        """A row may stop short of a last column that is mostly empty, such as one of notes."""
        is_missing = np.equal(block.cells, None)  # type: ignore[call-overload]
        usual_last = int(np.median((~is_missing[:, : self._last_titled + 1]).sum(1))) - 1
        # Between spaces nothing marks an empty cell, or a title of two words, so every column must be there.
        too_short = is_missing[:, self._last_titled if self._delimiter == " " else max(self._last_used, usual_last)]
        too_long = block.cells[:, self._width :].astype(bool).any(1)
        for index in np.flatnonzero(too_short | too_long)[:1]:
            raise Refusal(
                f"{self._path}, row {block.rows[index]}: it has {'fewer' if too_short[index] else 'more'} cells than "
                f"the header's {self._width}. Make them agree."
            )

    def _add_values(self, block: Block) -> None:
        def place(index: int) -> str:
            row, column = divmod(index, len(self._names))
            return (
                f"{self._path}, row {block.rows[row]}, column {self._names[column]}: {block.cells[row, column]!r:.40}"
            )

        failures = {}
        for mark in list(self._values):
            try:
                self._values[mark].append(numbers_in(block.cells, mark))
            except ValueError as error:
                failures[mark] = error.args[0]
                del self._values[mark]
        if not self._values:
            mark = max(failures, key=failures.__getitem__)
            raise Refusal(f"{place(failures[mark])} is not a number. Write one as 1234{mark}5.")
        if len(self._values) > 1 and not self._ambiguous_cell:
            with_point, with_comma = self._values["."][-1], self._values[","][-1]
            for index in np.flatnonzero((with_point != with_comma) & np.isfinite(with_point))[:1]:
                # Only a spreadsheet that writes semicolons would mean 1125 by 1.125.
                if self._delimiter == ";" or "," in block.cells.flat[index]:
                    self._ambiguous_cell = place(index)


def _joined_titles(words: np.ndarray) -> np.ndarray:
    """A header that was split at its spaces, with each unit in brackets beside its name again, and no leading #."""
    titles: list[str] = []
    for word in filter(None, words[words[0] == "#" :]):
        if titles and (word[0] in "[(" or re.search(r"[\[(][^\])]*$", titles[-1])):
            titles[-1] += f" {word}"
        else:
            titles.append(word)
    return np.array(titles, object)


def _find_columns(where: str, header: np.ndarray, names: list[str]) -> dict[str, int]:
    """The index of each column that is read: `names`, `episode`, and those that tell of order and endings."""
    given = ["time_s" if _TIME_IN_SECONDS.fullmatch(cell or "") else column_name(cell) for cell in header]
    counts, wanted = Counter(given), dict.fromkeys([*names, "episode"])
    expected = Counter(name.partition("_")[0] for name in names)
    for name in given:
        if name not in wanted and (numbered := re.fullmatch(r"(observation|action)_[0-9]+", name)):
            kind = numbered[1]
            raise Refusal(f"{where}, column {name}: this simulator has {expected[kind]} {kind}(s). Give a log of it.")
    optional = ("step", "terminated", "truncated", *order.TIME_COLUMNS, *_AMBIGUOUS_ENDS)
    wanted |= dict.fromkeys(name for name in optional if counts[name])
    for name in wanted:
        if counts[name] != 1 and name not in order.TIME_COLUMNS:  # a historian may give each signal its time
            raise Refusal(
                f"{where}: column {name} is {'repeated' if counts[name] else 'missing'}. A log of this simulator has "
                f"episode, reward, {expected['observation']} observation_<i> and {expected['action']} action_<i>, "
                "counted from 0."
            )
    columns = {name: index for index, name in enumerate(given) if name in wanted}
    # Under any name or none, a leading column may be a clock or a count of the rows.
    return columns | {order.LEADING_COLUMNS[index]: index for index in range(2) if given[index] not in wanted}


def _is_text(cells: np.ndarray) -> bool:
    """Whether cells hold no values. Beside other units, 1 is the unit of a quantity with no dimension."""
    words = [cell for cell in cells if cell and cell.strip() != "1"]
    return bool(words or not any(cells)) and all(number_in(word, mark) is None for word in words for mark in ".,")


def _flags(text: order.TextColumns, name: str) -> np.ndarray:
    """A column's 0 or 1 for each step, or NaN for a cell that is neither. An absent column is all zeros."""
    if name not in text.columns:
        return np.zeros(len(text.rows))

    def flag(cell: str) -> float:
        word, number = cell.strip().lower(), number_in(cell.replace(",", "."), ".")
        if word in _FALSE_WORDS or number == 0:
            return 0.0
        return 1.0 if word in _TRUE_WORDS or number == 1 else np.nan

    spellings = {cell: flag(cell) for cell in set(text.columns[name])}
    return np.array([spellings[cell] for cell in text.columns[name]])


def _terminated(text: order.TextColumns, first: np.ndarray) -> np.ndarray:
    last = np.append(first[1:], True)
    for name in ("terminated", "truncated"):
        flags = _flags(text, name)
        text.refuse_any(np.isnan(flags), name, "is neither 0 nor 1.")
        problem = "ends an episode before its last row. Put the rows in order, oldest first, or start a new episode."
        text.refuse_any((flags == 1) & ~last, name, problem)
    if "terminated" not in text.columns:
        problem = (
            "may be a true end or a time limit. Name the column terminated if nothing can follow such a step, "
            "or else truncated."
        )
        for name in _AMBIGUOUS_ENDS:
            text.refuse_any(_flags(text, name) == 1, name, problem)
    return _flags(text, "terminated") == 1
