"""What an episode is played on: a seed, and the plant's parameters."""

import math
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from d4pg.errors import Refusal
from d4pg.policy.actions import Actions
from d4pg.policy.spaces import Box

ACTUATOR_GAIN, DEAD_TIME = "actuator_gain", "dead_time"
MOST_DEAD_TIME = 10_000  # simulator steps
# Whether the simulator that is being made has arguments from RANDOMISE or --vary.
IS_VARIED: ContextVar[bool] = ContextVar("is_varied", default=False)


@dataclass(frozen=True)
class Scenario:
    """The conditions of one episode.

    Attributes:
        seed: for the simulator's reset. None continues its random numbers.
        plant: how the plant differs from the nominal one. "actuator_gain" multiplies the actuators' distance from
            where they stand at the reset, "dead_time" delays them by whole simulator steps, and any other name is an
            argument of the simulator.
    """

    seed: int | None = None
    plant: Mapping[str, Any] = field(default_factory=dict)

    @property
    def arguments(self) -> dict[str, Any]:
        """The parameters that the simulator must be made with."""
        return {name: value for name, value in self.plant.items() if name not in (ACTUATOR_GAIN, DEAD_TIME)}


def refuse_bad_plant(plant: Mapping[str, Any], actions: Actions | None = None) -> None:
    """Checks the gain and the dead time. The names of arguments are checked when the simulator is made."""
    gain, dead_time = plant.get(ACTUATOR_GAIN, 1), plant.get(DEAD_TIME, 0)
    if not (isinstance(gain, Real) and 0 <= float(gain) < math.inf):
        raise Refusal(f"actuator_gain is a factor on the actions, so it must be 0 or more, not {gain!r:.40}.")
    if not (isinstance(dead_time, Real) and 0 <= float(dead_time) <= MOST_DEAD_TIME and float(dead_time).is_integer()):
        raise Refusal(f"dead_time must be a whole number of steps from 0 to {MOST_DEAD_TIME:,}, not {dead_time!r:.40}.")
    if actions is not None and actions.choices and (named := sorted(plant.keys() & {ACTUATOR_GAIN, DEAD_TIME})):
        raise Refusal(f"{named[0]} needs continuous actions, and these are {actions.space}. Remove it.")


class Actuators:
    """The gain and the dead time between the commanded actions and a batch of simulators.

    Actions are [simulators, numbers], in the simulator's units. What comes out is within the action space.
    """

    def __init__(self, actions: Actions, count: int) -> None:
        boxes = [head.space for _, head in actions.heads if isinstance(head.space, Box)]
        self._low, self._high = np.hstack([[box.low, box.high] for box in boxes])
        self._is_whole = np.hstack([[np.dtype(box.dtype).kind != "f"] * box.width for box in boxes])
        self._rest = np.zeros((count, actions.numbers))
        self._gains, self._dead_times = np.ones((count, 1)), np.zeros(count, int)
        self._commands = np.zeros((count, 1, actions.numbers))  # each simulator's latest, newest first

    def reset(self, column: int, plant: Mapping[str, Any], position: np.ndarray) -> None:
        """`position` is where the actuators stand. Where it is NaN they stand at zero, or the bound nearest to it."""
        self._rest[column] = np.clip(np.nan_to_num(position), self._low, self._high)
        self._gains[column], self._dead_times[column] = plant.get(ACTUATOR_GAIN, 1), plant.get(DEAD_TIME, 0)
        if (missing := self._dead_times[column] + 1 - self._commands.shape[1]) > 0:
            self._commands = np.pad(self._commands, [(0, 0), (0, missing), (0, 0)])
        self._commands[column] = self._rest[column]

    def __call__(self, commands: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Advances these columns by one step, and returns what reaches the simulators."""
        self._commands[columns] = np.concatenate([commands[columns, None], self._commands[columns, :-1]], 1)
        delayed, rest = self._commands[columns, self._dead_times[columns]], self._rest[columns]
        reached = commands.copy()
        reached[columns] = np.clip(rest + self._gains[columns] * (delayed - rest), self._low, self._high)
        return np.where(self._is_whole, np.rint(reached), reached)
