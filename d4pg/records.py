"""What passes between the main process and its workers."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

SET_UP_SECONDS = 120.0  # the extra time that a worker asks for before it makes a simulator or loads a library
Work = Generator[float | None, None, Any]  # a job being done: it yields to show progress, or to ask for time


@dataclass(frozen=True)
class Describe:
    """A job: try the simulator briefly, and report its task."""


@dataclass(frozen=True)
class Collect:
    """A job: take `steps` steps and report the experience."""

    steps: int
    at_random: bool  # the warm-up, which needs no weights
    noise_share: float = 1.0  # what is left of the exploration noise
    seconds: float | None = None  # report what there is after this long
    updates: int = 0  # behind the weights that go with it


@dataclass(frozen=True)
class Evaluate:
    """A job: play one noise-free episode for each seed."""

    seeds: tuple[int, ...]
    action_space: dict[str, Any]  # that the policy was trained for


@dataclass
class Episode:
    steps: int = 0
    total_reward: float = 0.0
    ending: str = ""  # "terminated", "time_limit" or "non_finite"
    info: dict[str, float] = field(default_factory=dict)
    top_probability: float | None = None  # the mean over steps, for discrete actions
    predicted_value: float | None = None  # by the critic, at the first step
    realised_value: float | None = None  # the discounted return that followed


@dataclass
class Scores:
    """The evaluator's answer to `Evaluate`."""

    episodes: list[Episode]
    warnings: list[str]
    seconds: float


@dataclass
class Report:
    """An agent's answer to `Collect`."""

    steps: int
    statistics: Any  # of the observations and rewards
    experience: Any  # whatever the algorithm's packer made
    episodes: list[Episode]
    warnings: list[str]


@dataclass
class Rollout:
    """Consecutive steps of an agent's environments. Every array starts with [steps, environments]."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray  # the true successor, never the observation after a reset
    first: np.ndarray  # the step began an episode
    terminated: np.ndarray  # nothing follows: do not bootstrap
    ended: np.ndarray  # terminated, or cut by a time limit
    valid: np.ndarray  # False for a step that was not taken or that gave a non-finite number
    running_returns: np.ndarray  # G = discount * G + reward, which shows the scale of values
    outputs: np.ndarray  # of the actor that acted: logits or means
    memory: np.ndarray  # the recurrent state before the step; its last axis is empty without one

    def stops(self) -> np.ndarray:
        """Where the next row does not continue this one."""
        stops = self.ended | ~self.valid
        stops[:-1] |= ~self.valid[1:]
        return stops

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "Rollout":
        return Rollout(**{name: function(array) for name, array in vars(self).items()})

    def padded(self, rows: int) -> "Rollout":
        """With steps that are not valid."""
        missing = rows - len(self.valid)
        return self.map(lambda array: np.pad(array, [(0, missing)] + [(0, 0)] * (array.ndim - 1))) if missing else self

    @staticmethod
    def join(rollouts: Sequence["Rollout"], axis: int) -> "Rollout":
        names = vars(rollouts[0])
        return Rollout(**{name: np.concatenate([vars(part)[name] for part in rollouts], axis) for name in names})
