"""Measuring episodes: their sums of info, their trace, and how the actuators moved."""

import zlib
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from d4pg.acting.jobs import Episode, Trace
from d4pg.acting.monitors import Monitor, SimulatorStep
from d4pg.envs.simulator import Simulators, numbers_in

_WINDOW, _FEWEST_STEPS = 16, 8  # movement that cancels out within the window's steps is wasted
_FOLLOWING = 3  # an actuator that wastes up to this many times what the signals do is only following them


class _Row(NamedTuple):
    """One simulator step of one simulator."""

    features: np.ndarray  # before the step
    applied: np.ndarray
    reward: float
    begins_policy_step: bool
    info: dict[str, float]
    limited: dict[str, float]


class InfoSums(Monitor):
    """Adds "<key>_sum" to each episode's info: the sum of that number over its steps. `keys` is SUMMED_INFO."""

    def __init__(self, simulators: Simulators, keys: bool | tuple[str, ...]) -> None:
        super().__init__(simulators)
        self._keys = keys
        self._sums: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))

    def measure(self, step: SimulatorStep) -> None:
        for index in step.indices.tolist():
            for key, number in numbers_in(self.simulators.info(index)).items():
                self._sums[index][key] += number

    def finish(self, index: int, episode: Episode) -> None:
        sums = self._sums.pop(index, {})
        # A term that an episode never met, such as a bonus, adds up to zero.
        episode.info |= {f"{key}_sum": sums.get(key, 0.0) for key in (sums if self._keys is True else self._keys or ())}


class Recorder(Monitor):
    """Fills in each Episode's measures, and its Trace if `traced`.

    `acts_at_every_step` says that the actor may change its action within a policy step, as a rival controller does.
    """

    def __init__(self, simulators: Simulators, traced: bool, acts_at_every_step: bool) -> None:
        super().__init__(simulators)
        self._traced = traced
        self._acts_at_every_step = acts_at_every_step
        self._rows: dict[int, list[_Row]] = defaultdict(list)
        self._fields = [simulators.frames[name] for name in simulators.task.observer.vectors]
        self._features = np.zeros((simulators.count, 0), np.float32)
        self._limited = [str(signal) for signal, _ in simulators.task.preprocessing.limits or ()] if traced else []

    def begin(self, indices: list[int]) -> None:
        self._note_frames()

    def measure(self, step: SimulatorStep) -> None:
        for index in step.indices.tolist():
            info = numbers_in(self.simulators.info(index)) if self._traced else {}
            limited = dict(zip(self._limited, step.extras["limited"][index], strict=True)) if self._limited else {}
            reward = step.outcome.rewards[index]
            row = _Row(self._features[index], step.applied[index], reward, step.begins_policy_step, info, limited)
            self._rows[index].append(row)
        self._note_frames()

    def _note_frames(self) -> None:
        """Keeps what the simulators show now, which their next step will overwrite."""
        if self._fields:
            self._features = np.concatenate(self._fields, -1)

    def finish(self, index: int, episode: Episode) -> None:
        if not (rows := self._rows.pop(index, None)):
            episode.rewards = np.zeros(0)
            return
        actions, task = self.simulators.actions, self.simulators.task
        features, applied = np.array([row.features for row in rows]), np.array([row.applied for row in rows])
        rewards = np.array([row.reward for row in rows])
        policy_steps = np.flatnonzero([row.begins_policy_step for row in rows])
        episode.rewards = np.add.reduceat(rewards, policy_steps)
        episode.start = zlib.crc32(features[0].tobytes())
        episode.tripped = self._tripped(episode, rewards)
        decisions = np.arange(len(rows)) if self._acts_at_every_step else policy_steps
        change, episode.saturated = actions.travel_and_saturation(applied[decisions])
        # Per policy step, so that a controller that moves more often than the policy is charged for every move.
        moves_per_step = (len(decisions) - 1) / max(1, len(policy_steps) - 1) if len(decisions) > 1 else 1
        episode.action_change = None if change is None else change * moves_per_step
        if actions.is_continuous.any():
            continuous = np.clip(applied[decisions][:, actions.is_continuous], -1, 1)
            episode.chatter = chatter(continuous, features[decisions]) * moves_per_step
        if self._traced:
            info, limited = _by_name([row.info for row in rows]), _by_name([row.limited for row in rows])
            episode.trace = Trace(features, actions.to_numbers(applied), rewards, info, task.period, limited)

    def _tripped(self, episode: Episode, rewards: np.ndarray) -> bool:
        """Whether every simulator step's reward was a cost, and the episode terminated in what looks like a failure.

        A loop has no goal that would end it early, and it may well trip while its error is still falling.
        """
        if episode.ending != "terminated" or not rewards.max() <= 0 > rewards.min():
            return False
        if "is_success" in episode.info:
            return not episode.info["is_success"]
        is_early = len(rewards) < (self.simulators.envs[0].limit or 0)
        has_no_goal = bool(self.simulators.task.tracked) or len(rewards) == 1
        return bool((is_early and has_no_goal) or rewards[-1] < rewards.mean())


def _by_name(rows: list[dict[str, float]]) -> dict[str, np.ndarray]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: np.array([row.get(name, np.nan) for row in rows]) for name in names}


def chatter(actions: np.ndarray, observations: np.ndarray) -> float:
    """The wasted travel per step of the most restless actuator in one episode, in half ranges.

    It is the median over the episode, so the quick response to a set-point's step does not count. It is 0 where the
    task itself moves back and forth nearly as much, as a gait or a jumpy set-point does.

    Args:
        actions: [steps, actuators], the continuous actions, from -1 to 1.
        observations: [steps, signals], in any units.
    """
    if len(actions) < _FEWEST_STEPS or not actions.size:
        return 0.0
    wasted = float(np.median(_wasted_travel(actions), axis=0).max())
    return wasted if wasted > _FOLLOWING * _called_for(observations) else 0.0


def _called_for(observations: np.ndarray) -> float:
    """The wasted travel per step of the signals that stand for the task, in their own half ranges."""
    signals = observations[:, np.ptp(observations, axis=0) > 0]
    if not signals.size:
        return 0.0
    wasted = _wasted_travel(2 * signals / np.ptp(signals, axis=0))
    if (set_points := _steps_and_holds(signals)).any():  # a loop's other signals are shaken by the chatter itself
        return float(np.median(wasted[:, set_points]))
    # Not the most restless signal, which is often the actuator's own position.
    return float(np.quantile(wasted.mean(0), 0.75, method="lower"))


def _steps_and_holds(signals: np.ndarray) -> np.ndarray:
    """Which columns behave as set-points do: they never change twice in a row, and are no on/off switches."""
    changes = np.diff(signals, axis=0) != 0
    return ~(changes[1:] & changes[:-1]).any(0) & ~np.isin(signals, (0, 1)).all(0)


def _wasted_travel(values: np.ndarray) -> np.ndarray:
    """[windows, columns]: the travel per step in each window, less its net movement per step."""
    moves = np.lib.stride_tricks.sliding_window_view(np.diff(values, axis=0), min(_WINDOW, len(values) // 2), axis=0)
    return np.abs(moves).mean(-1) - np.abs(moves.mean(-1))
