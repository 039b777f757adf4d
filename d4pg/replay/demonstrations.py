"""DEMONSTRATIONS: logs of another controller, read from CSV or Minari, checked, and joined into one rollout."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from d4pg.config.settings import Settings
from d4pg.console import say, warn
from d4pg.errors import Refusal, require
from d4pg.files import user_path
from d4pg.machine import address_space, available_memory
from d4pg.policy.law import replay_log
from d4pg.policy.spaces import Box, Key, leaves, part_at
from d4pg.policy.task import Task, Vector
from d4pg.replay.statistics import UsualRange
from d4pg.replay.transitions import Rollout

MOST_ROWS, MOST_NUMBERS = 5_000_000, 200_000_000
_LARGEST_NUMBER = 1e19  # its square still fits float32
_COPIES_IN_MEMORY = 8  # of a row's observation, between reading it and storing its n-step transition
_OVERRANGE = 0.1  # of an observation's declared range: how far past a bound noise may take a reading
_FEWEST_ROWS_FOR_OUTLIERS = 100
# What historians and transmitters write where a sensor gave no reading.
_NO_READING = (999, 999.25, 999.9, 999.99, 9999, 9999.9, 9999.99, 99999, 999999, 32767, 32768, 65535)
_ROUNDING = 1e-3  # in half ranges: how far a log's few decimals may put an action past the rate limit


class Log(NamedTuple):
    """One row for each observation. An episode's last row is only a successor, unless it terminated."""

    values: np.ndarray  # [rows, columns of `_value_names`], in the simulator's units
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


def read_demonstrations(settings: Settings, task: Task) -> Rollout:
    """All the logs that DEMONSTRATIONS names, end to end, as the steps of one environment."""
    if task.observer.cameras:
        raise Refusal("DEMONSTRATIONS cannot hold images. Remove it, or use CONTROLLER.")
    logs = []
    rows = 0
    for name in settings.DEMONSTRATIONS or ():
        for log in _logs_named(name, task):
            logs.append(log)
            rows += len(log.values)
            _refuse_too_many_rows(rows, task)
    if not any((~log.first | log.terminated).any() for log in logs):
        raise Refusal("DEMONSTRATIONS hold no step that has a successor. Give episodes of two rows or more.")
    rollout = _as_rollout(Log.join(logs), task)
    if limit := settings.REWARD_CLIP:
        np.clip(rollout.rewards, -limit, limit, out=rollout.rewards)
    say(f"Read {rollout.valid.sum():,} steps of demonstration, in {rollout.first.sum():,} episodes")
    return rollout


def _logs_named(name: str, task: Task) -> Iterator[Log]:
    """Reads the logs in a CSV file, a folder of them, or a Minari dataset."""
    path = user_path(name)
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.suffix.lower() == ".csv" and file.name[0] not in ".~")
        if not files:
            raise Refusal(f"DEMONSTRATIONS names {path}, which has no .csv file. Give a folder of logs.")
        yield from (_read_csv_log(file, task) for file in files)
    elif path.exists():
        yield _read_csv_log(path, task)
    elif re.search(r"-v[0-9]+$", name):
        yield _read_minari_log(name, task)
    else:
        raise Refusal(f"DEMONSTRATIONS names {path}, which does not exist. Check the path.")


def _read_csv_log(path: Path, task: Task) -> Log:
    from d4pg.replay.csv_file import read_csv_log  # only a run with logs waits for pandas to load

    rows, *log = read_csv_log(path, _value_names(task), task.step_seconds, lambda n: _refuse_too_many_rows(n, task))
    return _checked(Log(*log), task, lambda index: f"{path}, row {rows[index]}")


def _read_minari_log(name: str, task: Task) -> Log:
    """`name` is the id of the dataset. Nothing is downloaded."""
    require("minari", "A Minari dataset", "minari")
    import minari

    if task.preprocessing.action_repeat > 1:
        raise Refusal(
            f"{name} has an action for every simulator step, and ACTION_REPEAT={task.preprocessing.action_repeat} "
            "holds each for several. Remove ACTION_REPEAT, or give a CSV log with one row for each held action."
        )
    try:
        dataset = minari.load_dataset(name)
    except (OSError, ValueError) as error:
        raise Refusal(
            f"Minari has no local dataset {name} ({error!s:.100}). To fetch a published one, run:\n"
            f'  pip install "minari[hf]"\n  minari download {name}'
        ) from None
    if not dataset.total_steps:
        raise Refusal(f"{name} has no steps. Give a dataset with steps in it.")
    _refuse_too_many_rows(dataset.total_steps, task)
    try:
        log = Log.join([_minari_episode(episode, task) for episode in dataset.iterate_episodes()])
    except (LookupError, TypeError, ValueError):
        spaces = f"{dataset.observation_space} and {dataset.action_space}"
        raise Refusal(f"{name} has {spaces:.300}, but this simulator has {task}. Give a dataset of it.") from None

    def name_row(index: int) -> str:
        starts = np.flatnonzero(log.first[: index + 1])
        return f"{name}, episode {len(starts) - 1}, step {index - starts[-1]}"

    return _checked(log, task, name_row)


def _minari_episode(episode: Any, task: Task) -> Log:
    """A row for each step, and one for the final observation if the episode could have gone on."""
    steps = len(episode.rewards)
    rows = steps if episode.terminations[-1] else steps + 1
    observations = Vector(list(leaves(task.observation_space)))(episode.observations, (steps + 1,))
    actions = np.hstack([np.reshape(part_at(episode.actions, place), (steps, -1)) for place in task.actions.places])
    outcomes = np.column_stack([actions.reshape(steps, task.actions.numbers), episode.rewards])
    values = np.hstack([observations, np.vstack([outcomes, outcomes[-1:]])])
    return Log(values[:rows], np.append(episode.terminations, False)[:rows], np.arange(rows) == 0)


def _value_names(task: Task) -> list[str]:
    """The columns that every log has, beside `episode`. Observations are in the order of gymnasium.spaces.flatten."""
    features = sum(leaf.width for _, leaf in leaves(task.observation_space))
    observations = [f"observation_{index}" for index in range(features)]
    return [*observations, *(f"action_{index}" for index in range(task.actions.numbers)), "reward"]


def _checked(log: Log, task: Task, name_row: Callable[[int], str]) -> Log:
    """Refuses values that the simulator could not have given or taken, and leaves out rows that lack a reading.

    `name_row` says where the user finds a row, given its index.
    """
    names = _value_names(task)
    features = len(names) - task.actions.numbers - 1
    values = _with_last_rows_filled(log, features)
    observations, actions = values[:, :features], values[:, features:-1]

    def first_of(flags: np.ndarray, first_column: int = 0) -> str:
        row, column = np.argwhere(flags)[0] + (0, first_column)
        return f"{name_row(row)}, column {names[column]}: {values[row, column]:g}"

    low, high, is_one_hot = _observation_bounds(task)
    is_allowed = task.actions.contains(actions)
    missing = ~(np.abs(values) < _LARGEST_NUMBER)
    missing[:, :features] |= _no_reading_codes(np.where(missing[:, :features], np.nan, observations), low, high)
    missing[:, features:-1] |= np.isin(np.abs(actions), _NO_READING) & ~is_allowed
    keep = ~missing.any(1)
    if (bad := ~is_allowed & keep[:, None]).any():
        raise Refusal(f"{first_of(bad, features)} is outside the actions, {task.action_space}. Check its units.")
    if (bad := is_one_hot & (observations != 0) & (observations != 1) & keep[:, None]).any():
        raise Refusal(f"{first_of(bad)} is part of a discrete observation. Give that one-hot, as 0 or 1.")
    margin = _OVERRANGE * (high - low)
    if (bad := ((observations < low - margin) | (observations > high + margin)) & keep[:, None]).any():
        column = np.argwhere(bad)[0, 1]
        raise Refusal(
            f"{first_of(bad)} is outside the simulator's range for it, {low[column]:g} to {high[column]:g}. "
            "Check its units and the order of the columns, or widen observation_space."
        )
    if not keep.any():
        raise Refusal(f"{first_of(missing)} is a missing reading, and every row has one. Fill in the column.")
    if not keep.all():
        advice = " If it is a true value, give its space bounds that hold it." * np.isfinite(values[missing][0]).item()
        warn(f"{first_of(missing)} is a missing reading. The {(~keep).sum():,} row(s) with one are left out.{advice}")
    if (outliers := _outliers(values, keep, log.terminated)).any():
        warn(f"{first_of(outliers)} is far outside the rest of its column. It is learnt from as it stands.")
    follows_gap = np.append(False, ~keep[:-1])
    return Log(values[keep], log.terminated[keep], (log.first | follows_gap)[keep])


def _with_last_rows_filled(log: Log, features: int) -> np.ndarray:
    """A row that is only a successor needs no action or reward, so missing ones are copied from the row before."""
    rows = np.flatnonzero(log.last & ~log.terminated & ~log.first)
    values = log.values.copy()
    given = values[rows, features:]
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
    others = np.ma.masked_where(candidates | np.isnan(observations), observations)
    lowest, highest = others.min(0).filled(np.nan), others.max(0).filled(np.nan)
    width = np.maximum(highest - lowest, np.abs(highest) / 100)  # a set-point may go from a steady 1000 to 999
    return candidates & ((observations < lowest - width) | (observations > highest + width))


def _outliers(values: np.ndarray, keep: np.ndarray, terminated: np.ndarray) -> np.ndarray:
    """True for each value, in the rows to keep, that the user should hear of."""
    if keep.sum() < _FEWEST_ROWS_FOR_OUTLIERS:
        return np.zeros(values.shape, bool)
    usual = UsualRange()
    usual.add(values[keep])
    outliers = usual.absurd(values) & keep[:, None]
    outliers[terminated, -1] = False  # a large last reward is how a task pays for success or failure
    return outliers


def _refuse_too_many_rows(rows: int, task: Task) -> None:
    fitting = min(available_memory(), address_space()) / (_COPIES_IN_MEMORY * task.observer.dtype.itemsize)
    most = min(MOST_ROWS, MOST_NUMBERS // task.observer.width(task.observer.vectors), int(fitting))
    if rows > most:
        raise Refusal(f"DEMONSTRATIONS have over {most:,} rows, the most for this task and memory. Give fewer.")


def _as_rollout(log: Log, task: Task) -> Rollout:
    """Through the task's control law, which gives the network's inputs and the actions that it would have chosen."""
    actions = task.actions
    rows = np.arange(len(log.values))
    frames = task.observer.blank_frames(len(rows))
    columns = np.argsort(task.observer.flatten_order())
    for name, vector in task.observer.vectors.items():
        (width,) = vector.shape
        frames[name], columns = log.values[:, columns[:width]], columns[width:]
    applied = actions.from_numbers(log.values[:, -1 - actions.numbers : -1])
    inputs = replay_log(task, frames, applied, log.first)
    rollout = Rollout.blank(inputs[:, None], actions.size)
    successors = np.where(log.last, rows, rows + 1)
    rollout.next_observations[:, 0] = inputs.take(successors)
    if task.preprocessing.limits:
        rollout.extras["excess"] = _excess_over_limits(log, task)[successors, None].astype(np.float32)
    rollout.actions[:, 0] = actions.asking_for(applied, inputs)
    rollout.rewards[:, 0] = log.values[:, -1] * task.reward_gain
    rollout.first[:, 0] = log.first
    rollout.valid[:, 0] = ~log.last | log.terminated
    rollout.terminated[:, 0] = rollout.ended[:, 0] = log.terminated
    reachable = (np.abs(actions.applied(rollout.actions[:, 0], inputs) - applied) <= _ROUNDING).all(1)
    _leave_out_unreachable(rollout, reachable[:, None])
    return rollout


def _excess_over_limits(log: Log, task: Task) -> np.ndarray:
    """[rows, limits]: how far beyond its bounds each limited signal is. It is -inf for one that is only in `info`."""
    signals: list[Key] = []  # for each column of the observation: its key in a Dict, or else its index
    for place, leaf in leaves(task.observation_space):
        signals += [place[0]] * leaf.width if place else range(leaf.width)
    limits = task.preprocessing.limits or ()
    excess = np.zeros((len(log.values), len(limits)))
    for index, (signal, (low, high)) in enumerate(limits):
        columns = [column for column, name in enumerate(signals) if signal in (name, column - len(signals))]
        values = log.values[:, columns]
        beyond = np.maximum((-np.inf if low is None else low) - values, values - (np.inf if high is None else high))
        excess[:, index] = beyond.max(1, initial=-np.inf)
    return excess


def _leave_out_unreachable(rollout: Rollout, reachable: np.ndarray) -> None:
    """A step whose move the policy could not make cannot be stored as the policy's action without altering it."""
    steps = rollout.valid.sum()
    left_out = (rollout.valid & ~reachable).sum()
    rollout.valid &= reachable
    cause = f"{left_out:,} of the {steps:,} steps of DEMONSTRATIONS move an actuator further than the policy may"
    cause += " in one step (MAX_ACTION_CHANGE, or the largest move under TRACKING)"
    if left_out > steps / 2:
        raise Refusal(f"{cause}. Raise MAX_ACTION_CHANGE, or give a log of a calmer controller.")
    if left_out:
        warn(f"{cause}. They are left out.")
