"""A log as arrays, and the checks that logs from every source must pass."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from d4pg.console import warn
from d4pg.errors import Refusal
from d4pg.machine import address_space, available_memory
from d4pg.policy.spaces import Box, leaves
from d4pg.policy.task import Task
from d4pg.replay.statistics import UsualRange

MOST_ROWS, MOST_NUMBERS = 5_000_000, 200_000_000
_LARGEST_NUMBER = 1e19  # its square still fits float32
_COPIES_IN_MEMORY = 8  # of a row's observation, between reading it and storing its n-step transition
_OVERRANGE = 0.1  # of an observation's declared range: how far past a bound noise may take a reading
_FEWEST_ROWS_FOR_OUTLIERS = 100
# What historians and transmitters write where a sensor gave no reading.
_NO_READING = (999, 999.25, 999.9, 999.99, 9999, 9999.9, 9999.99, 99999, 999999, 32767, 32768, 65535)


class Log(NamedTuple):
    """One row for each observation. An episode's last row is only a successor, unless it terminated."""

    values: np.ndarray  # [rows, columns of `value_names`], in the simulator's units
    terminated: np.ndarray
    first: np.ndarray  # the row begins an episode

    @classmethod
    def join(cls, logs: list["Log"]) -> "Log":
        """Concatenates logs."""
        return cls(*map(np.concatenate, zip(*logs, strict=True)))

    @property
    def last(self) -> np.ndarray:
        """True for each row that ends an episode."""
        return np.append(self.first[1:], True)


def value_names(task: Task) -> list[str]:
    """The columns that every log has, beside `episode`. Observations are in the order of gymnasium.spaces.flatten."""
    features = sum(leaf.width for _, leaf in leaves(task.observation_space))
    observations = [f"observation_{index}" for index in range(features)]
    return [*observations, *(f"action_{index}" for index in range(task.actions.numbers)), "reward"]


def checked(log: Log, task: Task, name_row: Callable[[int], str]) -> Log:
    """Refuses values that the simulator could not have given or taken, and leaves out rows that lack a reading.

    `name_row` says where the user finds a row, given its index.
    """
    names, features = value_names(task), log.values.shape[1] - task.actions.numbers - 1
    values = _with_last_rows_filled(log, features)
    observations, actions = values[:, :features], values[:, features:-1]

    def first_of(flags: np.ndarray, first_column: int = 0) -> str:
        row, column = np.argwhere(flags)[0] + (0, first_column)
        return f"{name_row(row)}, column {names[column]}: {values[row, column]:g}"

    if (bad := ~(np.abs(values) < _LARGEST_NUMBER)).any():
        raise Refusal(f"{first_of(bad)} is missing or not finite. Correct it, or end the episode before it.")
    if (bad := ~task.actions.contains(actions)).any():
        raise Refusal(f"{first_of(bad, features)} is outside the actions, {task.action_space}. Check its units.")
    low, high, is_one_hot = _observation_bounds(task)
    if (bad := is_one_hot & (observations != 0) & (observations != 1)).any():
        raise Refusal(f"{first_of(bad)} is part of a discrete observation. Give that one-hot, as 0 or 1.")
    codes, margin = _no_reading_codes(observations, low, high), _OVERRANGE * (high - low)
    if (bad := ((observations < low - margin) | (observations > high + margin)) & ~codes).any():
        column = np.argwhere(bad)[0, 1]
        raise Refusal(
            f"{first_of(bad)} is outside the simulator's range for it, {low[column]:g} to {high[column]:g}. "
            "Check its units and the order of the columns, or widen observation_space."
        )
    keep: np.ndarray = codes.sum(1) == 0
    if codes.any():
        warn(
            f"{first_of(codes)} is a code for a missing reading. The {(~keep).sum():,} row(s) with one are left out. "
            "If it is a true value, give observation_space bounds that hold it."
        )
    if (outliers := _outliers(values, keep, log.terminated)).any():
        warn(f"{first_of(outliers)} is far outside the rest of its column. It is learnt from as it stands.")
    follows_gap = np.append(False, ~keep[:-1])
    return Log(values[keep], log.terminated[keep], (log.first | follows_gap)[keep])


def _with_last_rows_filled(log: Log, features: int) -> np.ndarray:
    """A row that is only a successor needs no action or reward, so missing ones are copied from the row before."""
    rows = np.flatnonzero(log.last & ~log.terminated & ~log.first)
    values, given = log.values.copy(), log.values[rows, features:]
    values[rows, features:] = np.where(np.isnan(given), values[rows - 1, features:], given)
    return values


def _observation_bounds(task: Task) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each column: its lowest value, its highest, and whether it is part of a one-hot code."""
    bounds, is_one_hot = [], []
    for _, leaf in leaves(task.observation_space):
        bounds += leaf.ranges() if isinstance(leaf, Box) else [(0.0, 1.0)] * leaf.width
        is_one_hot += [not isinstance(leaf, Box)] * leaf.width
    low, high = np.array(bounds).T
    return low, high, np.array(is_one_hot)


def _no_reading_codes(observations: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """True for a well-known code that no declared range holds, and that lies far from its column's other values."""
    is_declared = np.isfinite(high - low) & (low <= observations) & (observations <= high)
    candidates = np.isin(np.abs(observations), _NO_READING) & ~is_declared
    lowest = observations.min(0, where=~candidates, initial=np.inf)
    highest = observations.max(0, where=~candidates, initial=-np.inf)
    width = highest - lowest
    return candidates & (width > 0) & ((observations < lowest - width) | (observations > highest + width))


def _outliers(values: np.ndarray, keep: np.ndarray, terminated: np.ndarray) -> np.ndarray:
    """True for each value, in the rows to keep, that the user should hear of."""
    if keep.sum() < _FEWEST_ROWS_FOR_OUTLIERS:
        return np.zeros(values.shape, bool)
    usual = UsualRange()
    usual.add(values[keep])
    outliers = usual.absurd(values) & keep[:, None]
    outliers[terminated, -1] = False  # a large last reward is how a task pays for success or failure
    return outliers


def refuse_too_many_rows(rows: int, task: Task) -> None:
    most = min(MOST_ROWS, MOST_NUMBERS // task.observer.width(task.observer.vectors))
    if rows > most:
        raise Refusal(f"DEMONSTRATIONS have over {most:,} rows, the most for this task. Give fewer.")
    memory = min(available_memory(), address_space())
    most = int(memory / (_COPIES_IN_MEMORY * task.observer.dtype.itemsize))
    if rows > most:
        raise Refusal(
            f"DEMONSTRATIONS have over {most:,} rows, the most that fit in {memory / 1e9:.1f} GB of memory. "
            "Give fewer, or lower FRAME_STACK."
        )
