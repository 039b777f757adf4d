"""All that the control law knows of TRACKING: the tracked signals, their errors, its action map, and PID loops."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from d4pg.config.fields import SignalPairs
from d4pg.errors import Refusal
from d4pg.policy.parts import Feature, Field, Incremental, Values, clip
from d4pg.policy.spaces import whole_numbers

if TYPE_CHECKING:
    from d4pg.policy.task import Observer

LEAST_MEMORY = (0.0,)  # moves need at least the last step's changes, for proportional action
_LARGEST_MOVE = 0.5  # in half ranges
_CURVE = 2.0


class TrackedSignal(NamedTuple):
    """One measured number and its set-point, as columns of a frame's vector."""

    name: str
    measurement: int
    set_point: int


def pair(tracking: SignalPairs, observer: "Observer") -> list[TrackedSignal]:
    """Each measured number of a TRACKING setting, with its set-point. A vector may share one set-point."""
    tracked: list[TrackedSignal] = []
    for measurement, set_point in tracking:
        measured = observer.columns(measurement, "TRACKING")
        wanted = observer.columns(set_point, "TRACKING")
        pairing = f"TRACKING pairs {measurement!r} with {set_point!r}"
        if len(wanted) not in (1, len(measured)):
            raise Refusal(f"{pairing}, of {len(measured)} and {len(wanted)} numbers. Pair signals of one size.")
        if measured[0] == wanted[0]:
            raise Refusal(f"{pairing}, which is itself. Pair each measurement with its set-point.")
        if max(measured.max(), wanted.max()) >= observer.frame_width:
            raise Refusal(f"{pairing}, which the policy must see. Take them out of CRITIC_ONLY.")
        names = observer.column_names()
        pairs = zip(measured.tolist(), np.broadcast_to(wanted, measured.shape).tolist(), strict=True)
        tracked += [TrackedSignal(names[column], column, target) for column, target in pairs]
    return tracked


class Errors(Feature):
    """Each set-point less its measurement, in the simulator's units. `width` is the length of a frame's vector."""

    def __init__(self, tracked: Sequence[TrackedSignal], width: int) -> None:
        super().__init__({"errors": Field((len(tracked),), zero_at_rest=True)}, {})
        set_points = _selection(width, [signal.set_point for signal in tracked])
        self._differences = set_points - _selection(width, [signal.measurement for signal in tracked])

    def step(self, signals: Values, state: Values) -> tuple[Values, Values]:
        return {"errors": signals["vector"] @ self._differences}, {}


class FineIncremental(Incremental):
    """A move of sinh(2a) / sinh(2) of the largest: fine near zero, to hold a set-point, and coarse at the ends."""

    def __init__(self, size: int, rate_limit: np.ndarray | None) -> None:
        largest = np.full(size, _LARGEST_MOVE, np.float32)
        super().__init__(largest if rate_limit is None else np.minimum(largest, rate_limit))

    def __call__(self, actions: Any, observations: Any) -> Any:
        return super().__call__(np.sinh(_CURVE * clip(actions)) / math.sinh(_CURVE), observations)

    def inverse(self, applied: np.ndarray, observations: np.ndarray) -> np.ndarray:
        return np.arcsinh(super().inverse(applied, observations) * math.sinh(_CURVE)) / _CURVE


@dataclass(frozen=True)
class PidGains:
    """Each field has one entry for each loop. Gains are in half ranges of the actuator per unit of the signal."""

    signals: tuple[int, ...]  # among the tracked signals, with vectors flattened
    actuators: tuple[int, ...]  # in the flattened action
    proportional: tuple[float, ...]
    integral: tuple[float, ...]  # per step
    derivative: tuple[float, ...]  # on the change in one step
    smoothing: tuple[float, ...]  # the pole of the derivative's filter

    def table(self) -> np.ndarray:
        """[4, loops], as `Pid` takes them."""
        return np.array([self.proportional, self.integral, self.derivative, self.smoothing])

    def to_json(self) -> dict:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, stored: dict) -> "PidGains":
        """Raises LookupError, TypeError or ValueError for what no tuning would give."""
        signals, actuators = (whole_numbers(stored[name], 0) for name in ("signals", "actuators"))
        gains = [tuple(map(float, stored[name])) for name in ("proportional", "integral", "derivative", "smoothing")]
        if {len(field) for field in (actuators, *gains)} != {len(signals)} or not np.isfinite(gains).all():
            raise ValueError("its PID gains are out of range")
        return cls(signals, actuators, *gains)


class Pid:
    """The equations of PID loops, with a filtered derivative of the measurement, and actions in half ranges.

    `gains` has the proportional, integral, derivative and smoothing along its first axis. All else may have any shape
    that broadcasts, so that many tunings can run at once.
    """

    def __init__(self, gains: np.ndarray) -> None:
        self._proportional, self._integral, self._derivative, self._smoothing = gains
        # Back-calculation with the integral time as its time constant: in saturation, the integral tends to the bound.
        self._anti_windup = np.abs(self._integral) / np.maximum(np.abs(gains[:2]).sum(0), np.finfo(gains.dtype).tiny)

    def start(self, position: Any, measurement: Any) -> Values:
        """The state of loops that take over from where their actuators stand."""
        return {"pid_integral": position, "pid_rate": measurement * 0.0, "pid_measured": measurement}

    def step(self, measurement: Any, set_point: Any, state: Values) -> tuple[Any, Values]:
        """Each loop's action, and the next state."""
        error = set_point - measurement
        change = measurement - state["pid_measured"]
        rate = change + self._smoothing * (state["pid_rate"] - change)
        integral = state["pid_integral"] + self._integral * error
        wanted = self._proportional * error + integral - self._derivative * rate
        action = clip(wanted)
        integral = integral + self._anti_windup * (action - wanted)
        return action, {"pid_integral": integral, "pid_rate": rate, "pid_measured": measurement}


class PidAction(Feature):
    """The action of the tuned PID loops, which a RESIDUAL policy corrects. `size` is the number of actuators."""

    def __init__(self, gains: PidGains, tracked: Sequence[TrackedSignal], width: int, size: int) -> None:
        per_loop = Field((len(gains.signals),))
        per_actuator = Field((size,), seen_by="critic")
        state = {"pid_integral": per_loop, "pid_rate": per_loop, "pid_measured": per_loop, "pid_idle": per_actuator}
        super().__init__({"suggestion": per_actuator}, state, uses_position=True)
        self._pid = Pid(gains.table().astype(np.float32))
        self._measurements = _selection(width, [tracked[index].measurement for index in gains.signals])
        self._set_points = _selection(width, [tracked[index].set_point for index in gains.signals])
        self._actuators = _selection(size, gains.actuators)

    def start(self, signals: Values) -> Values:
        state = self._pid.start(signals["position"] @ self._actuators, signals["vector"] @ self._measurements)
        is_unpaired = 1 - self._actuators.sum(1)
        return state | {"pid_idle": signals["position"] * is_unpaired}  # actuators in no loop stay where they stood

    def step(self, signals: Values, state: Values) -> tuple[Values, Values]:
        vector = signals["vector"]
        action, changes = self._pid.step(vector @ self._measurements, vector @ self._set_points, state)
        return {"suggestion": action @ self._actuators.T.copy() + state["pid_idle"]}, changes


def features(tracked: Sequence[TrackedSignal], gains: PidGains | None, width: int, size: int) -> list[Feature]:
    """The features that TRACKING adds. `gains` are those of the loops that the policy corrects, if it does."""
    loops = [PidAction(gains, tracked, width, size)] if gains else []
    return [*loops, Errors(tracked, width)]


def _selection(width: int, columns: Sequence[int]) -> np.ndarray:
    """The matrix whose product with rows of `width` numbers picks these columns."""
    matrix = np.zeros((width, len(columns)), np.float32)
    matrix[list(columns), range(len(columns))] = 1
    return matrix
