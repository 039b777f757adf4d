"""The features of a control law: what a network sees beyond the newest frame, each with the state that it keeps.

A feature is written once, in NumPy on batches. Agents call it on arrays, and exports call it on symbols to get its
graph, so it may use only what `policy.graph.Symbol` supports. To add one, subclass `Feature` and list it in
`features_for`.
"""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from d4pg.policy.actions import Actions
from d4pg.policy.preprocessing import PidGains, Preprocessing

Values = dict[str, Any]  # by name, arrays or symbols of [batch, *shape]


class Field(NamedTuple):
    """One named array of an observation, or of a feature's state."""

    shape: tuple[int, ...]  # without the batch
    dtype: type = np.float32
    seen_by: Literal["actor", "critic", "neither"] = "actor"  # the critic also sees all that the actor does
    zero_at_rest: bool = False  # it is zero in a steady state on the set-point, so its normaliser must not shift it


class TrackedSignal(NamedTuple):
    """One measured number and its set-point, as columns of a frame's vector."""

    name: str
    measurement: int
    set_point: int


class Feature(abc.ABC):
    """`signals` holds the fields of the newest frame, and "position": the last action, in half ranges or one-hot."""

    def __init__(self, fields: dict[str, Field], state: dict[str, Field], uses_position: bool = False) -> None:
        self.fields, self.state, self.uses_position = fields, state, uses_position

    def start(self, signals: Values) -> Values:
        """The state with which an episode's first step begins."""
        return {}

    @abc.abstractmethod
    def step(self, signals: Values, state: Values) -> tuple[Values, Values]:
        """Returns the values of `fields`, and the next state."""


class FrameStack(Feature):
    """The latest frames of one field side by side on its last axis, oldest first. A reset repeats the first frame."""

    def __init__(self, name: str, frame: Field, frames: int) -> None:
        *lead, self._width = frame.shape
        self.name, self._older, self._frames = name, f"older_{name}", frames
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

    def __init__(self, actions: Actions) -> None:
        super().__init__({"last_action": Field((actions.size,))}, {}, uses_position=True)

    def step(self, signals: Values, state: Values) -> tuple[Values, Values]:
        return {"last_action": signals["position"]}, {}


class Errors(Feature):
    """Each set-point less its measurement, in the simulator's units."""

    def __init__(self, tracked: Sequence[TrackedSignal], width: int) -> None:
        super().__init__({"errors": Field((len(tracked),), zero_at_rest=True)}, {})
        set_points = _selection(width, [signal.set_point for signal in tracked])
        self._differences = set_points - _selection(width, [signal.measurement for signal in tracked])

    def step(self, signals: Values, state: Values) -> tuple[Values, Values]:
        return {"errors": signals["vector"] @ self._differences}, {}


class Memory(Feature):
    """The distance of each observed number and each actuator from several leaky averages of its own past.

    For the average m[t] = p m[t-1] + (1 - p) x[t-1], the distance d = x - m obeys d[t] = p d[t-1] + x[t] - x[t-1].
    That form is the one computed, because it decays to zero in float32 however large x is.
    """

    def __init__(self, poles: Sequence[float], width: int, actions: Actions) -> None:
        self._sources, self._copies = ("vector", "position") if width else ("position",), len(poles)
        self._poles = np.repeat(np.array(poles, np.float32), width + actions.size)
        distances = Field(self._poles.shape, zero_at_rest=True)
        state = {"previous": Field((width + actions.size,)), "distances": distances}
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


class Pid(Feature):
    """The action of the tuned PID loops, which a RESIDUAL policy corrects. `PidGains` states the equations."""

    def __init__(self, gains: PidGains, tracked: Sequence[TrackedSignal], width: int, actions: Actions) -> None:
        """`width` is the length of a frame's vector, and `gains.signals` are indices into `tracked`."""
        per_loop, per_actuator = Field((len(gains.signals),)), Field((actions.size,), seen_by="critic")
        state = {"pid_integral": per_loop, "pid_rate": per_loop, "pid_measured": per_loop, "pid_idle": per_actuator}
        super().__init__({"suggestion": per_actuator}, state, uses_position=True)
        self._measurements = _selection(width, [tracked[index].measurement for index in gains.signals])
        self._set_points = _selection(width, [tracked[index].set_point for index in gains.signals])
        self._actuators = _selection(actions.size, gains.actuators)
        self._is_unpaired = 1 - self._actuators.sum(1)
        self._proportional = np.array(gains.proportional, np.float32)
        self._integral = np.array(gains.integral, np.float32)
        self._derivative = np.array(gains.derivative, np.float32)
        self._smoothing = np.array(gains.smoothing, np.float32)
        self._anti_windup = np.array(gains.anti_windup, np.float32)

    def start(self, signals: Values) -> Values:
        measured = signals["vector"] @ self._measurements
        return {
            "pid_integral": signals["position"] @ self._actuators,
            "pid_rate": measured * 0.0,
            "pid_measured": measured,
            "pid_idle": signals["position"] * self._is_unpaired,  # actuators in no loop stay where they stood
        }

    def step(self, signals: Values, state: Values) -> tuple[Values, Values]:
        measured = signals["vector"] @ self._measurements
        error = signals["vector"] @ self._set_points - measured
        rate = self._smoothing * state["pid_rate"] + (1 - self._smoothing) * (measured - state["pid_measured"])
        integral = state["pid_integral"] + self._integral * error
        unclipped = self._proportional * error + integral - self._derivative * rate
        output = np.minimum(np.maximum(unclipped, -1.0), 1.0)
        integral = integral + self._anti_windup * (output - unclipped)
        updated = {"pid_integral": integral, "pid_rate": rate, "pid_measured": measured}
        return {"suggestion": output @ self._actuators.T.copy() + state["pid_idle"]}, state | updated


def features_for(
    preprocessing: Preprocessing, sensors: Mapping[str, Field], actions: Actions, tracked: Sequence[TrackedSignal]
) -> list[Feature]:
    """The features that the settings ask for. `sensors` are the fields that come from the simulator's observation."""
    width = sensors["vector"].shape[0] if "vector" in sensors else 0
    features: list[Feature] = []
    if preprocessing.frame_stack > 1:
        features += [FrameStack(name, field, preprocessing.frame_stack) for name, field in sensors.items()]
    if actions.map.uses_position or preprocessing.memory or tracked:
        features.append(LastAction(actions))
    if preprocessing.pid:
        features.append(Pid(preprocessing.pid, tracked, width, actions))
    if tracked:
        features.append(Errors(tracked, width))
    if preprocessing.memory or tracked:  # moves need at least the last step's changes, for proportional action
        features.append(Memory(preprocessing.memory or (0.0,), width, actions))
    return features


def _selection(width: int, columns: Sequence[int]) -> np.ndarray:
    """The matrix whose product with rows of `width` numbers picks these columns."""
    matrix = np.zeros((width, len(columns)), np.float32)
    matrix[list(columns), range(len(columns))] = 1
    return matrix
