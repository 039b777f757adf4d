"""The seam by which anything follows the steps of a batch of simulators."""

from typing import NamedTuple

import numpy as np

from d4pg.acting.jobs import Episode
from d4pg.envs.simulator import Outcome, Simulators
from d4pg.policy.task import Task
from d4pg.replay.transitions import ExtraShapes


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
