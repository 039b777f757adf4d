"""DEMONSTRATIONS: logs of another controller, as one rollout for the learner."""

import re
from collections.abc import Iterator

import numpy as np

from d4pg.config.settings import Settings
from d4pg.console import say, warn
from d4pg.errors import Refusal
from d4pg.files import user_path
from d4pg.policy.law import replay_log
from d4pg.policy.spaces import Key, leaves
from d4pg.policy.task import Task
from d4pg.replay.logs.log import Log, refuse_too_many_rows
from d4pg.replay.logs.minari_dataset import read_minari_log
from d4pg.replay.transitions import Rollout

_ROUNDING = 1e-3  # in half ranges: how far a log's few decimals may put an action past the rate limit


def read_demonstrations(settings: Settings, task: Task) -> Rollout:
    """All the logs that DEMONSTRATIONS names, end to end, as the steps of one environment."""
    if task.observer.cameras:
        raise Refusal("DEMONSTRATIONS cannot hold images. Remove it, or use CONTROLLER.")
    logs, rows = [], 0
    for name in settings.DEMONSTRATIONS or ():
        for log in _logs_named(name, task):
            logs.append(log)
            rows += len(log.values)
            refuse_too_many_rows(rows, task)
    if not any((~log.first | log.terminated).any() for log in logs):
        raise Refusal("DEMONSTRATIONS hold no step that has a successor. Give episodes of two rows or more.")
    rollout = _as_rollout(Log.join(logs), task)
    if limit := settings.REWARD_CLIP:
        np.clip(rollout.rewards, -limit, limit, out=rollout.rewards)
    say(f"Read {rollout.valid.sum():,} steps of demonstration, in {rollout.first.sum():,} episodes")
    return rollout


def _logs_named(name: str, task: Task) -> Iterator[Log]:
    """Reads the logs in a CSV file, a folder of them, or a Minari dataset."""
    from d4pg.replay.logs.csv_file import read_csv_log  # only a run with logs waits for pandas to load

    path = user_path(name)
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.suffix.lower() == ".csv" and file.name[0] not in ".~")
        if not files:
            raise Refusal(f"DEMONSTRATIONS names {path}, which has no .csv file. Give a folder of logs.")
        yield from (read_csv_log(file, task) for file in files)
    elif path.exists():
        yield read_csv_log(path, task)
    elif re.search(r"-v[0-9]+$", name):
        yield read_minari_log(name, task)
    else:
        raise Refusal(f"DEMONSTRATIONS names {path}, which does not exist. Check the path.")


def _as_rollout(log: Log, task: Task) -> Rollout:
    """Through the task's control law, which gives the network's inputs and the actions that it would have chosen."""
    actions, rows = task.actions, np.arange(len(log.values))
    frames, columns = task.observer.blank_frames(len(rows)), np.argsort(task.observer.flatten_order())
    for name, vector in task.observer.vectors.items():
        (width,) = vector.shape
        frames[name], columns = log.values[:, columns[:width]], columns[width:]
    applied = actions.from_numbers(log.values[:, -1 - actions.numbers : -1])
    inputs = replay_log(task, frames, applied, log.first)
    rollout = Rollout.blank(inputs[:, None], actions.size, limits=len(task.preprocessing.limits or ()))
    successors = np.where(log.last, rows, rows + 1)
    rollout.next_observations[:, 0] = inputs.take(successors)
    rollout.excess[:, 0] = _excess_over_limits(log, task)[successors]
    rollout.actions[:, 0] = actions.asking_for(applied, inputs)
    rollout.rewards[:, 0] = log.values[:, -1] * task.reward_gain
    rollout.first[:, 0], rollout.valid[:, 0] = log.first, ~log.last | log.terminated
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
    steps, left_out = rollout.valid.sum(), (rollout.valid & ~reachable).sum()
    rollout.valid &= reachable
    cause = f"{left_out:,} of the {steps:,} steps of DEMONSTRATIONS move an actuator further than the policy may"
    cause += " in one step (MAX_ACTION_CHANGE, or the largest move under TRACKING)"
    if left_out > steps / 2:
        raise Refusal(f"{cause}. Raise MAX_ACTION_CHANGE, or give a log of a calmer controller.")
    if left_out:
        warn(f"{cause}. They are left out.")
