"""The action maps of a control law: from a network's action to the one that the plant gets.

Both are [batch, actions], in half ranges (-1 to 1) or one-hot. As a feature is, a map is written once in NumPy and
traced for exports. To add one, subclass `ActionMap` and choose it in `Actions`.
"""

import abc
import math
from typing import Any

import numpy as np


def clip(values: Any, limit: Any = 1.0) -> Any:
    """Clips to [-limit, limit]. On small batches this is several times as fast as `np.clip`."""
    return np.minimum(np.maximum(values, -limit), limit)


class ActionMap(abc.ABC):
    """`observations` are those that the network acted on."""

    uses_position = False  # it reads observations["last_action"]

    @abc.abstractmethod
    def __call__(self, actions: Any, observations: Any) -> Any:
        """The plant's action."""

    @abc.abstractmethod
    def inverse(self, applied: np.ndarray, observations: np.ndarray) -> np.ndarray:
        """The network's action that gives `applied`, or comes nearest to it."""


class Absolute(ActionMap):
    """The network's action is the plant's."""

    def __call__(self, actions: Any, observations: Any) -> Any:
        return actions

    def inverse(self, applied: np.ndarray, observations: np.ndarray) -> np.ndarray:
        return clip(applied)


class Incremental(ActionMap):
    """The network's action is a move from where the actuators stand, as a share of the largest move."""

    uses_position = True

    def __init__(self, largest_move: np.ndarray) -> None:
        self.largest_move = largest_move  # for each actuator, in half ranges

    def __call__(self, actions: Any, observations: Any) -> Any:
        return clip(observations["last_action"] + self.largest_move * clip(actions))

    def inverse(self, applied: np.ndarray, observations: np.ndarray) -> np.ndarray:
        largest_move = np.where(self.largest_move > 0, self.largest_move, np.inf)  # an actuator may have no range
        return clip((applied - observations["last_action"]) / largest_move)


class FineIncremental(Incremental):
    """A move of sinh(2a) / sinh(2) of the largest: fine near zero, to hold a set-point, and coarse at the ends."""

    _CURVE = 2.0

    def __call__(self, actions: Any, observations: Any) -> Any:
        return super().__call__(np.sinh(self._CURVE * clip(actions)) / math.sinh(self._CURVE), observations)

    def inverse(self, applied: np.ndarray, observations: np.ndarray) -> np.ndarray:
        return np.arcsinh(super().inverse(applied, observations) * math.sinh(self._CURVE)) / self._CURVE


class Residual(ActionMap):
    """The network's action corrects a controller's by at most `share` of a half range. A rate limit holds the sum."""

    def __init__(self, share: float, rate_limit: np.ndarray | None) -> None:
        self._share, self._rate_limit, self.uses_position = share, rate_limit, rate_limit is not None

    def __call__(self, actions: Any, observations: Any) -> Any:
        total = observations["suggestion"] + self._share * clip(actions)
        if self._rate_limit is not None:
            position = observations["last_action"]
            total = position + clip(total - position, self._rate_limit)
        return clip(total)

    def inverse(self, applied: np.ndarray, observations: np.ndarray) -> np.ndarray:
        return clip((applied - observations["suggestion"]) / self._share)
