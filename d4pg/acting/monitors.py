"""Monitors follow the steps of a batch of simulators. Ours cut runaways short, and measure LIMITS.

An unstable plant under a poor policy reaches states and costs that are many powers of ten beyond any that matter, and
they would swamp the replay, the normaliser and the critic's support. A step's regret is the best usual reward less its
own, so the rule for cutting does not depend on the reward's unit or offset.
"""

from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from d4pg.acting.jobs import Episode, LimitResult
from d4pg.envs.simulator import Outcome, Simulators
from d4pg.errors import Refusal
from d4pg.policy.spaces import Composite
from d4pg.policy.task import Task
from d4pg.replay.transitions import ExtraShapes

_FACTOR = 10.0  # a runaway's regret is this many times the usual, and a jump multiplies the regret by as much
_FIRST_STEPS = (20, 4000)  # nothing is cut before the first, and the usual regret is fixed at the second
_STEPS_PER_DOUBLING = 5000
_UPPER_QUANTILE = 0.95


class SimulatorStep(NamedTuple):
    """One step of the simulators, of which a policy step has ACTION_REPEAT. Arrays have a row for every simulator."""

    indices: np.ndarray  # of those that took it, and whose numbers were finite
    applied: np.ndarray  # the actions, from -1 to 1 or one-hot
    outcome: Outcome  # a monitor may add to its failures
    begins_policy_step: bool
    extras: dict[str, np.ndarray]  # of the policy step, by name; a monitor may add to them


class Monitor:
    """A `Runner` calls each of these hooks on its monitors, in their order."""

    def __init__(self, simulators: Simulators) -> None:
        self.simulators = simulators

    @staticmethod
    def extra_shapes(task: Task) -> ExtraShapes:
        """Those of its extras that an agent keeps with each step."""
        return {}

    def begin(self, indices: list[int]) -> None:
        """These simulators have been reset."""

    def measure(self, step: SimulatorStep) -> None:
        """The simulators have taken a step."""

    def cut(self, indices: np.ndarray, rewards: np.ndarray, first: np.ndarray) -> list[int]:
        """A policy step is complete. Returns the simulators whose episodes should end here, as runaways."""
        return []

    def finish(self, index: int, episode: Episode) -> None:
        """This simulator's episode has ended, and the monitor may add to its summary."""


class RunawayGuard(Monitor):
    """Ends an episode whose regret has grown, step by step, to ten times what the task itself asks a policy to face.

    That is the median regret of the agent's first steps, or the regret that arrives in one jump, as with an episode's
    start, a disturbance or a new set-point. The limit doubles for every 5,000 steps spent in episodes that were cut,
    so a policy is never kept for long from a costly stretch that it must pass through.

    Attributes:
        is_warming_up: Set it during the warm-up, in which a loop's own controller acts. A load arrives through the
            plant's lags, and so not as a jump, but whatever regret that controller meets is part of the task.
    """

    def __init__(self, simulators: Simulators) -> None:
        super().__init__(simulators)
        self._has_loop_controller = simulators.task.preprocessing.has_controller and bool(simulators.task.tracked)
        self._first_rewards: list[float] = []
        self._next_fit = 1  # the number of first rewards at which the two figures below are worked out again
        self._best_reward = self._median_regret = 0.0
        self._past_jumps: deque[float] = deque(maxlen=200)  # the largest of each recent episode
        self._usual_jump = self._controllers_regret = 0.0
        self.is_warming_up = False
        self._steps_in_cut_episodes = 0
        # These describe each simulator's current episode.
        self._worst_regret = [0.0] * simulators.count
        self._largest_jump = [0.0] * simulators.count
        self._steps = [0] * simulators.count

    def cut(self, indices: np.ndarray, rewards: np.ndarray, first: np.ndarray) -> list[int]:
        return [index for index in indices.tolist() if self.runs_away(index, rewards.item(index), first.item(index))]

    def runs_away(self, index: int, reward: float, first_step: bool) -> bool:
        """Takes in a simulator's step, and says whether its episode should be truncated after it."""
        if first_step:
            self._begin_episode(index)
        if len(self._first_rewards) < _FIRST_STEPS[1]:
            self._sample(reward)
        self._steps[index] += 1
        regret = self._best_reward - reward
        if regret > _FACTOR * self._worst_regret[index]:
            self._largest_jump[index] = regret
        self._worst_regret[index] = max(self._worst_regret[index], regret)
        if self.is_warming_up and self._has_loop_controller:
            self._controllers_regret = max(self._controllers_regret, regret)
        usual = max(self._median_regret, self._usual_jump, self._largest_jump[index], self._controllers_regret)
        limit = _FACTOR * usual * 2 ** (self._steps_in_cut_episodes // _STEPS_PER_DOUBLING)
        if regret <= limit or len(self._first_rewards) < _FIRST_STEPS[0]:
            return False
        self._steps_in_cut_episodes += self._steps[index]
        return True

    def _begin_episode(self, index: int) -> None:
        if self._steps[index]:
            self._past_jumps.append(self._largest_jump[index])
            self._usual_jump = sorted(self._past_jumps)[int(_UPPER_QUANTILE * (len(self._past_jumps) - 1))]
        self._worst_regret[index] = self._largest_jump[index] = 0.0
        self._steps[index] = 0

    def _sample(self, reward: float) -> None:
        self._first_rewards.append(reward)
        if len(self._first_rewards) >= self._next_fit:
            self._next_fit += 1 + self._next_fit // 8
            median, self._best_reward = np.quantile(self._first_rewards, (0.5, _UPPER_QUANTILE)).tolist()
            self._median_regret = self._best_reward - median


def monitors_of(task: Task) -> list[type[Monitor]]:
    """The monitors that every episode of this task needs, whoever plays it."""
    return [Limits] if task.preprocessing.limits else []


class Limits(Monitor):
    """Gives two extras, each [simulators, limits] in the signals' units, and each episode's `limits`.

    "limited" are the signals' values. "excess" is each one's worst distance beyond the nearer bound in the policy step:
    positive outside the bounds, and negative inside. A signal that is a vector counts with its worst number.
    """

    def __init__(self, simulators: Simulators) -> None:
        super().__init__(simulators)
        self._bounds = [
            (signal, -np.inf if low is None else low, np.inf if high is None else high)
            for signal, (low, high) in simulators.task.preprocessing.limits or ()
        ]
        self._space = simulators.envs[0].observation_space
        shape = (simulators.count, len(self._bounds))
        self._worst_values = np.zeros(shape)  # at each episode's worst step so far
        self._worst_excess = np.full(shape, -np.inf)

    @staticmethod
    def extra_shapes(task: Task) -> ExtraShapes:
        return {"excess": (len(task.preprocessing.limits or ()),)}

    def begin(self, indices: list[int]) -> None:
        self._worst_excess[indices] = -np.inf

    def measure(self, step: SimulatorStep) -> None:
        values = np.zeros(self._worst_values.shape)
        excess = np.full(values.shape, -np.inf)
        for index in step.indices.tolist():
            observation, info = self.simulators.observation(index), self.simulators.info(index)
            for limit, (signal, low, high) in enumerate(self._bounds):
                numbers = self._read(signal, observation, info)
                if not np.isfinite(numbers).all():
                    step.outcome.failures[index] = f"{signal}, which is in LIMITS, is not finite"
                    break
                beyond = np.maximum(low - numbers, numbers - high)
                values[index, limit] = numbers[beyond.argmax()]
                excess[index, limit] = beyond.max()
        np.copyto(self._worst_values, values, where=excess > self._worst_excess)
        np.maximum(self._worst_excess, excess, out=self._worst_excess)
        step.extras["limited"] = values
        step.extras["excess"] = np.maximum(excess, step.extras.get("excess", -np.inf))

    def finish(self, index: int, episode: Episode) -> None:
        worst = zip(self._bounds, self._worst_values[index].tolist(), self._worst_excess[index].tolist(), strict=True)
        for (signal, *_), value, excess in worst:
            if excess > -np.inf:
                episode.limits[str(signal)] = LimitResult(excess > 0, value, excess)

    def _read(self, signal: str | int, observation: Any, info: object) -> np.ndarray:
        """The info comes first, since it can hold the true value of what is observed with noise."""
        if (numbers := _as_numbers(_look_up(info, signal))) is not None:
            return numbers
        if isinstance(self._space, Composite):
            numbers = _as_numbers(observation[signal]) if signal in dict(self._space.parts) else None
        elif isinstance(signal, int) and -np.size(observation) <= signal < np.size(observation):
            numbers = _as_numbers(np.ravel(observation)[signal])
        if numbers is None:
            raise self._unknown(signal, observation, info)
        return numbers

    def _unknown(self, signal: str | int, observation: Any, info: object) -> Refusal:
        if isinstance(self._space, Composite):
            observed = ", ".join(repr(key) for key, _ in self._space.parts)
        else:
            observed = f"the indices 0 to {np.size(observation) - 1}"
        items = info.items() if isinstance(info, Mapping) else ()
        reported = ", ".join(repr(key) for key, value in items if _as_numbers(value) is not None)
        return Refusal(
            f"LIMITS names {signal!r}, which is neither a signal nor a number in the info of every step. The "
            f"observation has {observed}, and this step's info has {reported or 'no numbers'}."
        )


def _look_up(info: object, signal: str | int) -> object:
    """A signal's value in `info`, or None. As in the logs, "outer/inner" names a number in a nested dict."""
    if not (isinstance(info, Mapping) and isinstance(signal, str)):
        return None
    outer, _, inner = signal.partition("/")
    return info[signal] if signal in info else _look_up(info.get(outer), inner)


def _as_numbers(value: object) -> np.ndarray | None:
    try:
        array = np.asarray(value)
    except ValueError:  # a ragged list
        return None
    return array.astype(np.float64).ravel() if array.size and array.dtype.kind in "biuf" else None
