"""PI loops, with a derivative where one was tuned, as a controller for a simulator."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from d4pg.files import Json
from d4pg.policy.preprocessing import PidGains, anti_windup_gain
from d4pg.policy.signals import action_names
from d4pg.policy.task import Task


class PidLaw:
    """The equations of `PidGains`, on arrays of any shape that broadcast, so that many tunings can run at once.

    Args:
        gains: Proportional, integral, derivative and smoothing, along the first axis.
        position: Where each loop's actuator stands, in half ranges.
        measurement: Each loop's first measurement.
    """

    def __init__(self, gains: np.ndarray, position: np.ndarray, measurement: np.ndarray) -> None:
        self._proportional, self._integral, self._derivative, self._smoothing = gains
        self._anti_windup = anti_windup_gain(self._proportional, self._integral)
        self._reset, self._rate, self._last_measurement = position, np.zeros(()), measurement

    def __call__(self, measurement: np.ndarray, set_point: np.ndarray) -> np.ndarray:
        """Each loop's action, in half ranges."""
        error, change = set_point - measurement, measurement - self._last_measurement
        self._rate, self._last_measurement = change + self._smoothing * (self._rate - change), measurement
        reset = self._reset + self._integral * error
        wanted = self._proportional * error + reset - self._derivative * self._rate
        action = np.minimum(np.maximum(wanted, -1.0), 1.0)
        self._reset = reset + self._anti_windup * (action - wanted)
        return action


@dataclass
class PiController:
    """Takes the simulator's observations and gives its actions. An actuator in no loop stays where it stood."""

    task: Task
    gains: PidGains
    travel: float = 0.0  # its mean change of action per step, in half ranges, on the episodes of its tuning
    hold: int = 1  # the simulator steps for which each action lasts

    def __post_init__(self) -> None:
        tracked = [self.task.tracked[index] for index in self.gains.signals]
        self._measurements = np.array([signal.measurement for signal in tracked], int)
        self._set_points = np.array([signal.set_point for signal in tracked], int)
        self._actuators = np.array(self.gains.actuators, int)
        self.reset()

    def reset(self, action: object = None) -> None:
        """Starts from where the actuators stand, or else from the middle of their ranges."""
        actions = self.task.actions
        self.position = actions.position_from(actions.position_in({"action": action})[None])[0].astype(float)
        self._law: PidLaw | None = None
        self._steps = 0

    def __call__(self, observation: object) -> Any:
        if self._steps % self.hold == 0:
            self.respond_to(self.task.observer.vectors["vector"](observation))
        self._steps += 1
        return self.task.actions.to_simulator(self.position[None])[0]

    def respond_to(self, vector: np.ndarray) -> None:
        """Moves `position`, which is in half ranges, for one flattened observation."""
        measurement, gains = vector[self._measurements].astype(float), self.gains
        if self._law is None:
            table = np.array([gains.proportional, gains.integral, gains.derivative, gains.smoothing])
            self._law = PidLaw(table, self.position[self._actuators], measurement)
        self.position[self._actuators] = self._law(measurement, vector[self._set_points])

    def __str__(self) -> str:
        """A line for each loop, in the standard form and the plant's units."""
        task, gains, lines = self.task, self.gains, []
        top, middle = task.actions.to_numbers(np.array([[1.0], [0.0]]).repeat(task.actions.size, 1))
        step, unit = (self.hold * task.period, "s") if task.period else (self.hold, "steps")
        for loop, (signal, actuator) in enumerate(zip(gains.signals, gains.actuators, strict=True)):
            proportional, derivative, pole = gains.proportional[loop], gains.derivative[loop], gains.smoothing[loop]
            target = action_names(task)[actuator]
            line = f"{'PID' if derivative else 'PI'} from {task.tracked[signal].name} to {target}: "
            line += f"gain {proportional * (top - middle)[actuator]:.3g}, "
            line += f"integral time {proportional / gains.integral[loop] * step:.3g} {unit}"
            if derivative:
                line += f", derivative time {derivative / proportional * step:.3g} {unit}"
                line += f" through a filter of {pole / (1 - pole) * step:.3g} {unit}"
            lines.append(line)
        unpaired = [signal.name for index, signal in enumerate(task.tracked) if index not in gains.signals]
        lines += [f"No loop for {name}: no actuator is left that moves it" for name in unpaired]
        return "\n".join(lines)

    def to_json(self) -> Json:
        return {"gains": self.gains.to_json(), "travel": self.travel, "hold": self.hold}

    @classmethod
    def from_json(cls, stored: Json, task: Task) -> "PiController":
        """Raises LookupError, TypeError or ValueError for what no tuning of this task would give."""
        return cls(task, PidGains.from_json(stored["gains"]), float(stored["travel"]), max(int(stored["hold"]), 1))
