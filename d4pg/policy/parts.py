"""The parts of a control law around its network: the features before it, and the action maps after it.

A part is written once, in NumPy on batches. Agents call it on arrays, and exports call it on symbols to get its graph,
so it may use only what `graph.Symbol` supports. Actions are [batch, actions], in half ranges (-1 to 1) or one-hot.
A feature is chosen in `task.Observer`, and an action map in `actions.Actions`.
"""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

_LOWEST = np.array(-1, np.float32)  # NumPy is slower with Python's numbers
_HIGHEST = np.array(1, np.float32)

Values = dict[str, Any]  # by name, arrays or symbols of [batch, *shape]


def clip(values: Any) -> Any:
    """Clips to [-1, 1]. On small batches this is several times as fast as `np.clip`."""
    return np.minimum(np.maximum(values, _LOWEST), _HIGHEST)


class Field(NamedTuple):
    """One named array of an observation, or of a feature's state."""

    shape: tuple[int, ...]  # without the batch
    dtype: type = np.float32
    seen_by: Literal["actor", "critic", "neither"] = "actor"  # the critic also sees all that the actor does
    zero_at_rest: bool = False  # it is zero in a steady state on the set-point, so its normaliser must not shift it


class Feature(abc.ABC):
    """What a network sees beyond the newest frame, with the state that this needs.

    `signals` holds the fields of the newest frame, and "position": the last action.
    """

    def __init__(self, fields: dict[str, Field], state: dict[str, Field], uses_position: bool = False) -> None:
        self.fields = fields
        self.state = state
        self.uses_position = uses_position

    def start(self, signals: Values) -> Values:
        """The state with which an episode's first step begins."""
        return {}

    @abc.abstractmethod
    def step(self, signals: Values, state: Values) -> tuple[Values, Values]:
        """Returns the values of `fields`, and the parts of the state that change."""


class FrameStack(Feature):
    """The latest frames of one field side by side on its last axis, oldest first. A reset repeats the first frame."""

    def __init__(self, name: str, frame: Field, frames: int) -> None:
        *lead, self._width = frame.shape
        self.name = name
        self._older = f"older_{name}"
        self._frames = frames
        super().__init__(
            fields={name: frame._replace(shape=(*lead, self._width * frames))},
            state={self._older: frame._replace(shape=(*lead, self._width * (frames - 1)))},
        )

    def start(self, signals: Values) -> Values:
        return {self._older: np.concatenate([signals[self.name]] * (self._frames - 1), -1)}

    def step(self, signals: Values, state: Values) -> tuple[Values, Values]:
        stacked = np.concatenate([state[self._older], signals[self.name]], -1)
        return {self.name: stacked}, {self._older: stacked[..., self._width :]}


class LastAction(Feature):
    """The previous action, which is where the actuators stand."""

    def __init__(self, size: int) -> None:
        super().__init__({"last_action": Field((size,))}, {}, uses_position=True)

    def step(self, signals: Values, state: Values) -> tuple[Values, Values]:
        return {"last_action": signals["position"]}, {}


class Memory(Feature):
    """The distance of each number from several leaky averages of its own past. `widths` names the signals.

    For the average m[t] = p m[t-1] + (1 - p) x[t-1], the distance d = x - m obeys d[t] = p d[t-1] + x[t] - x[t-1].
    That form is the one computed, because it decays to zero in float32 however large x is.
    """

    def __init__(self, poles: Sequence[float], widths: Mapping[str, int]) -> None:
        width = sum(widths.values())
        self._sources = [name for name in widths if widths[name]]
        self._copies = len(poles)
        self._poles = np.repeat(np.array(poles, np.float32), width)
        distances = Field(self._poles.shape, zero_at_rest=True)
        state = {"previous": Field((width,)), "distances": distances}
        super().__init__({"memory": distances}, state, uses_position=True)

    def start(self, signals: Values) -> Values:
        present = self._present(signals)
        return {"previous": present, "distances": np.concatenate([present * 0.0] * self._copies, -1)}

    def step(self, signals: Values, state: Values) -> tuple[Values, Values]:
        present = self._present(signals)
        distances = self._poles * state["distances"] + np.concatenate([present - state["previous"]] * self._copies, -1)
        return {"memory": distances}, {"previous": present, "distances": distances}

    def _present(self, signals: Values) -> Any:
        return np.concatenate([signals[name] for name in self._sources], -1)


class ActionMap(abc.ABC):
    """From a network's action to the plant's. `observations` are those that the network acted on."""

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


class Residual(ActionMap):
    """The network's action corrects a controller's by at most `share` of a half range. A rate limit holds the sum."""

    def __init__(self, share: float, rate_limit: np.ndarray | None) -> None:
        self._share = share
        self._rate_limit = rate_limit
        self.uses_position = rate_limit is not None

    def __call__(self, actions: Any, observations: Any) -> Any:
        total = observations["suggestion"] + self._share * clip(actions)
        if self._rate_limit is not None:
            position = observations["last_action"]
            total = position + np.minimum(np.maximum(total - position, -self._rate_limit), self._rate_limit)
        return clip(total)

    def inverse(self, applied: np.ndarray, observations: np.ndarray) -> np.ndarray:
        return clip((applied - observations["suggestion"]) / self._share)
