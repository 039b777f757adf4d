"""Measuring LIMITS: how far each limited signal lies beyond its bounds."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from d4pg.config.fields import Bounds
from d4pg.errors import NonFinite, Refusal
from d4pg.policy.spaces import Composite, Space


class Limits:
    """Follows the limited signals of a batch of simulators. Arrays are [simulators, limits], in the signals' units.

    A signal's excess is its distance beyond the nearer bound: positive outside the bounds, and negative inside. A
    signal that is a vector counts with its worst number.

    Attributes:
        values, excess: at the latest step.
        worst_values, worst_excess: at the episode's worst step so far. The excess is -inf before the first.
    """

    def __init__(self, bounds: Bounds, observation_space: Space, count: int) -> None:
        self.names = [str(signal) for signal, _ in bounds]
        self._bounds = [
            (signal, -np.inf if low is None else low, np.inf if high is None else high)
            for signal, (low, high) in bounds
        ]
        self._space = observation_space
        self.values, self.excess, self.worst_values = np.zeros((3, count, len(bounds)))
        self.worst_excess = np.full((count, len(bounds)), -np.inf)

    def reset(self, columns: np.ndarray) -> None:
        self.worst_excess[columns] = -np.inf

    def measure(self, column: int, observation: object, info: object) -> None:
        """Takes in what one simulator's step returned. Raises NonFinite if a limited signal is not finite."""
        for index, (signal, low, high) in enumerate(self._bounds):
            numbers = self._read(signal, observation, info)
            if not np.isfinite(numbers).all():
                raise NonFinite(f"{signal}, which is in LIMITS, is not finite")
            excesses = np.maximum(low - numbers, numbers - high)
            at, worst = (column, index), excesses.argmax()
            self.values[at], self.excess[at] = numbers[worst], excesses[worst]
            if excesses[worst] > self.worst_excess[at]:
                self.worst_values[at], self.worst_excess[at] = numbers[worst], excesses[worst]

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
