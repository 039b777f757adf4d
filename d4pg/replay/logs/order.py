"""Checking that a log's rows are consecutive steps, by its episode, step and time columns."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from d4pg.console import notice, warn
from d4pg.errors import Refusal
from d4pg.replay.logs.cells import number_in, numbers_in

TIME_COLUMNS = ("timestamp", "time_stamp", "datetime", "date_time", "date/time", "date", "time", "time_s", "seconds")
LEADING_COLUMNS = ("1", "2")  # the names of a file's first two columns, where they are none of ours
_CLOCK_CHANGES = (-3600, 3600, -86400)  # in seconds: daylight saving, and midnight in a log with no dates
_GAP = 1.9  # in periods: a longer wait between two rows means that a row is missing
_TRIED_CELLS = 5  # of which one must hold a date, before a whole column is read as dates
_FEWEST_ROWS_FOR_CORRELATION, _MOST_ROWS_FOR_CORRELATION = 100, 10_000
_LEAST_CORRELATION = 0.3  # between consecutive rows: three times what chance gives in the fewest rows


class TextColumns(NamedTuple):
    """The columns of a file that say where each step belongs."""

    path: Path
    rows: np.ndarray  # each step's row in the file
    columns: dict[str, np.ndarray]  # of str

    def place(self, index: int, name: str) -> str:
        return f"{self.path}, row {self.rows[index]}, column {name}: {self.columns[name][index]!r:.40}"

    def refuse_any(self, bad: np.ndarray, name: str, problem: str) -> None:
        if bad.any():
            raise Refusal(f"{self.place(int(bad.argmax()), name)} {problem}")


class _Clock(NamedTuple):
    """The times of a log's rows."""

    column: str
    waits: np.ndarray  # for each row, since the one before; NaN at an episode's start, or beside a cell with no time
    in_seconds: bool  # plain numbers may have any unit

    @property
    def usual_wait(self) -> float:
        return float(np.nanmedian(self.waits))

    @property
    def is_coarse(self) -> bool:
        """Whether many rows share their time, as when only the day or the minute is written."""
        return bool(np.mean(self.waits[np.isfinite(self.waits)] == 0) > 0.1)

    @property
    def is_even(self) -> bool:
        """Whether nearly all waits are equal, as they are not where times jitter or are rounded."""
        waits = self.waits[np.isfinite(self.waits)]
        uneven = np.count_nonzero(np.abs(waits - self.usual_wait) >= 0.01 * self.usual_wait)
        return bool(uneven <= max(1, len(waits) / 50))


def episode_starts(text: TextColumns, values: np.ndarray, period: float | None) -> np.ndarray:
    """True for each row that does not continue the one before. Refuses rows that are out of order.

    Args:
        text: The columns that place each step.
        values: [steps, columns]: the observations, actions and rewards.
        period: The simulator's, in seconds.
    """
    labels = np.array([cell.strip() for cell in text.columns["episode"]], object)
    text.refuse_any(labels == "", "episode", "is empty. Give every row its episode.")
    first = np.append(True, labels[1:] != labels[:-1])
    returning = first & pd.Series(labels, dtype=object).duplicated().to_numpy()
    text.refuse_any(returning, "episode", "comes again after another. Sort the rows by episode, and then by step.")
    if first.all():
        return first
    clocks = list(_clocks(text, first))
    fine_clock = next((clock for clock in clocks if not clock.is_coarse), None)
    if "step" in text.columns:
        _check_steps(text, first)
        # Beside a count of the steps, an uneven clock may be that of the computer that ran a simulation.
        return first | _gaps_in_time(text, fine_clock, period) if fine_clock and fine_clock.is_even else first
    for clock in [fine_clock] if fine_clock else clocks[:1]:
        _check_times(text, clock, values)
    if fine_clock:
        return first | _gaps_in_time(text, fine_clock, period)
    for name in [] if clocks else [name for name in TIME_COLUMNS if name in text.columns]:
        warn(f"{text.place(0, name)} is no time, so the order of the rows is not checked by it. Add a step column.")
    _check_order_without_a_clock(text, values, first)
    return first


def _check_steps(text: TextColumns, first: np.ndarray) -> None:
    """Some spelling of the numbers must count up by one."""
    counts = [np.array([number_in(cell, mark) for cell in text.columns["step"]], float) for mark in ".,"]
    steps = min(counts, key=lambda numbers: np.count_nonzero(np.diff(numbers) != 1))
    text.refuse_any(np.isnan(steps), "step", "is not a number. Count the steps, or remove the column.")
    changes = np.where(first, 1, np.diff(steps, prepend=0))
    text.refuse_any(changes < 0, "step", "comes after a later step. Sort the rows by episode, and then by step.")
    text.refuse_any(changes == 0, "step", "is repeated. Remove one of the two rows.")
    text.refuse_any(changes != 1, "step", "does not follow the row before. Fill the gap, or start a new episode there.")


def _check_order_without_a_clock(text: TextColumns, values: np.ndarray, first: np.ndarray) -> None:
    """Refuses a log whose episodes count down, and warns if no column is autocorrelated, as after a shuffle."""
    numbers = np.array([number_in(cell, ".") for cell in text.columns["episode"][first]], float)
    if (np.diff(numbers) < 0).all():
        problem = "follows a later episode, so the log may be newest first. Sort it oldest first, or add a step column."
        text.refuse_any(first & (np.arange(len(first)) > 0), "episode", problem)
    if (~first).sum() < _FEWEST_ROWS_FOR_CORRELATION:
        return
    # Lag-1 autocorrelation of the ranks, so that an outlier does not hide it.
    ranks = pd.DataFrame(values[:_MOST_ROWS_FOR_CORRELATION]).rank()
    centred = ranks - ranks.mean()
    correlations = (centred * centred.shift()).mean() / centred.var()  # NaN for a constant column
    if correlations.abs().max() < _LEAST_CORRELATION:
        warn(
            f"No value in {text.path} follows from the row before, as if its rows were shuffled. They are taken in "
            "the file's order. To have that checked, add a step or time column."
        )


def _check_times(text: TextColumns, clock: _Clock, values: np.ndarray) -> None:
    """Refuses a log whose time runs backwards, or that has a row twice."""
    backwards = "is earlier than the row before. Sort each episode by time, oldest first, or add a step column."
    text.refuse_any(clock.waits < 0, clock.column, backwards)
    same_time, same_values = clock.waits == 0, np.append(False, (values[1:] == values[:-1]).all(1))
    are_copies = same_values[same_time].all() and not same_values[clock.waits > 0].all()
    if are_copies or not clock.is_coarse:
        text.refuse_any(same_time, clock.column, "is repeated. Remove one of the two rows.")


def _gaps_in_time(text: TextColumns, clock: _Clock, period: float | None) -> np.ndarray:
    """True after each missing row. Warns if the rows do not come at the simulator's period."""
    usual = clock.usual_wait
    if clock.in_seconds and period and not 0.8 < usual / period < 1.25:
        warn(f"{text.path} has a row every {usual:g} s, and a step takes {period:g} s. Resample the log to match.")
    gaps = clock.waits > _GAP * usual
    if gaps.any():
        notice(
            f"{text.place(int(gaps.argmax()), clock.column)} follows a gap in time. A new episode begins after each "
            f"of the log's {gaps.sum():,} gap(s)."
        )
    return gaps


def _clocks(text: TextColumns, first: np.ndarray) -> Iterator[_Clock]:
    """The rows' times, up to the first that are not coarse.

    They come from columns named for time, and then from leading ones that hold dates or count evenly.
    """
    # The second column is tried before the first, which is often only the date.
    candidates = [("date", "time"), *((name,) for name in (*TIME_COLUMNS, *reversed(LEADING_COLUMNS)))]
    for names in (names for names in candidates if text.columns.keys() >= set(names)):
        readings, are_stamps = _read_times([text.columns[name] for name in names])
        if not readings:
            continue
        # 01/02/2026 can be read in two ways, and the right one gives the most even steps.
        times = min(readings, key=lambda times: np.nansum(np.abs(np.diff(times)[~first[1:]])))
        waits = np.where(first, np.nan, np.diff(times, prepend=np.nan))
        if not np.isfinite(waits).any() or (names[0] in LEADING_COLUMNS and not _counts_evenly(times, first)):
            continue
        usual = np.nanmedian(waits)
        for change in _CLOCK_CHANGES if are_stamps and usual >= 0 else ():
            waits[np.abs(waits - change - usual) < max(usual / 2, 1e-3)] = usual
        clock = _Clock(names[-1], waits, are_stamps or names[0] in ("time_s", "seconds"))
        yield clock
        if not clock.is_coarse:
            return


def _counts_evenly(times: np.ndarray, first: np.ndarray) -> bool:
    """Whether most times are evenly spaced once each episode is sorted, as those of a measurement are not."""
    waits = np.diff(times[np.lexsort((times, first.cumsum()))])[~first[1:]]
    usual = np.median(np.nan_to_num(waits))
    return len(waits) > 2 and np.mean(np.abs(waits - usual) < 0.01 * usual) > 0.8


def _read_times(columns: list[np.ndarray]) -> tuple[list[np.ndarray], bool]:
    """Each way in which the columns can be read as times, and whether those are stamps, which give seconds."""
    readings = []
    for mark in ".," if len(columns) == 1 else "":
        with contextlib.suppress(ValueError):
            readings.append(numbers_in(columns[0], mark))
    if readings:
        return readings, False
    stamps = pd.Series([" ".join(cells).strip() for cells in zip(*columns, strict=True)], dtype=object)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # pandas warns that it guessed the format
        if pd.to_datetime(stamps[:_TRIED_CELLS], errors="coerce", format="mixed", utc=True).isna().all():
            # Such as "0 days 00:00:05" or "5 sec". Pandas would take a bare number for nanoseconds.
            durations = pd.to_timedelta(stamps.where(stamps.str.contains("[a-z]")), errors="coerce")
            return [durations.dt.total_seconds().to_numpy()], True
        for form in (None, "mixed"):  # one format for all rows is far quicker than one for each
            parsed = [pd.to_datetime(stamps, dayfirst=x, utc=True, errors="coerce", format=form) for x in (False, True)]
            if not (fewest_unread := min(times.isna().sum() for times in parsed)):
                break
    best = [times for times in parsed if times.isna().sum() == fewest_unread]
    return [(times - times.min()).dt.total_seconds().to_numpy() for times in best], True
