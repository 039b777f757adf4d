"""PI loops, with a derivative where one was tuned, as a controller for a simulator."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from d4pg.files import Json
from d4pg.policy.deployed import action_names
from d4pg.policy.task import Task
from d4pg.policy.tracking import Pid, PidGains


@dataclass
class PiController:
    """Takes the simulator's observations and gives its actions. An actuator in no loop stays where it stood."""

    task: Task
    gains: PidGains
    travel: float = 0.0  # its mean change of action per step, in half ranges, on the episodes of its tuning
    hold: int = 1  # the simulator steps for which each action lasts
    sensitivity: float = 0.0  # its highest peak on the model of its tuning, or 0 if that is not known
    warnings: list[str] = field(default_factory=list)  # where its tuning fell short

    def __post_init__(self) -> None:
        tracked = [self.task.tracked[index] for index in self.gains.signals]
        self._measurements = np.array([signal.measurement for signal in tracked], int)
        self._set_points = np.array([signal.set_point for signal in tracked], int)
        self._actuators = np.array(self.gains.actuators, int)
        self._pid = Pid(self.gains.table())
        self.reset()

    def reset(self, action: object = None) -> None:
        """Starts from where the actuators stand, or else from the middle of their ranges."""
        actions = self.task.actions
        self.position = actions.position_from(actions.position_in({"action": action})[None])[0].astype(float)
        self._steps = 0

    def __call__(self, observation: object) -> Any:
        if self._steps % self.hold == 0:
            vector = self.task.observer.vectors["vector"](observation).astype(float)
            measured, set_points = vector[self._measurements], vector[self._set_points]
            if not self._steps:
                self._state = self._pid.start(self.position[self._actuators], measured)
            self.position[self._actuators], self._state = self._pid.step(measured, set_points, self._state)
        self._steps += 1
        return self.task.actions.to_simulator(self.position[None])[0]

    def __str__(self) -> str:
        """A line for each loop, in the standard form and the plant's units, and then the robustness that it has."""
        task, gains = self.task, self.gains
        lines = []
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
        if self.sensitivity:
            lines.append(f"Peak sensitivity {self.sensitivity:.2f}, on the linear model of the step tests")
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])

    def to_json(self) -> Json:
        reached = {"sensitivity": self.sensitivity, "warnings": self.warnings}
        return {"gains": self.gains.to_json(), "travel": self.travel, "hold": self.hold, **reached}

    @classmethod
    def from_json(cls, stored: Json, task: Task) -> "PiController":
        """Raises LookupError, TypeError or ValueError for what no tuning of this task would give."""
        gains = PidGains.from_json(stored["gains"])
        reached = float(stored.get("sensitivity", 0)), list(map(str, stored.get("warnings", ())))
        return cls(task, gains, float(stored["travel"]), max(int(stored["hold"]), 1), *reached)
