"""Measuring LIMITS: how far each limited signal lies beyond its bounds."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from d4pg.acting.jobs import Episode, LimitResult
from d4pg.acting.monitor import Monitor, SimulatorStep
from d4pg.envs.simulator import Simulators
from d4pg.errors import Refusal
from d4pg.policy.spaces import Composite
from d4pg.policy.task import Task
from d4pg.replay.transitions import ExtraShapes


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
