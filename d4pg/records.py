"""What passes between the main process and its workers."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from d4pg.envs.spaces import Space
    from d4pg.envs.task import Task
    from d4pg.experience.statistics import Statistics

SET_UP_SECONDS = 120.0  # the extra time that a worker asks for before it makes a simulator or loads a library
Work = Generator[float | None, None, Any]  # a job being done: it yields to show progress, or to ask for time


@dataclass(frozen=True)
class Describe:
    """A job: try the simulator briefly, and report a Description."""

    timed: bool = False


@dataclass(frozen=True)
class Description:
    task: "Task"
    time_limit: int | None  # as the simulator declares it
    step_seconds: float = 0.0  # by the clock
    busy_seconds: float = 0.0  # of those, on this machine's processors


@dataclass(frozen=True)
class Collect:
    """A job: take `steps` steps and report the experience."""

    steps: int
    warm_up: bool  # with the controller or random actions, unless weights come with it
    noise_share: float = 1.0  # what is left of the exploration noise
    seconds: float | None = None  # report what there is after this long
    updates: int = 0  # behind the weights that go with it
    discount: float = 0.99


@dataclass(frozen=True)
class Evaluate:
    """A job: play one noise-free episode for each seed. With no weights, the controller plays."""

    seeds: tuple[int, ...]
    action_space: "Space | None" = None  # that the policy was trained for
    discount: float = 0.99
    traced: bool = False


@dataclass(frozen=True)
class Nudge:
    """A job: measure how long the plant, under the policy, takes to forget one disturbed action."""

    seeds: tuple[int, ...]
    steps: int  # for which to watch


class Trace(NamedTuple):
    """An episode step by step, in the simulator's units."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray


@dataclass
class Episode:
    steps: int = 0
    total_reward: float = 0.0
    ending: str = ""  # "terminated", "time_limit" or "non_finite"
    info: dict[str, float] = field(default_factory=dict)
    top_probability: float | None = None  # the mean over steps, for discrete actions
    # The rest is the evaluator's.
    predicted_value: float | None = None  # by the critic, at the first step
    realised_value: float | None = None  # the discounted return that followed
    action_change: float | None = None
    reversals: float | None = (
        None  # the share of steps at which an action turns back, with little in the plant to explain it
    )
    saturated: float | None = None
    tripped: bool | None = None  # every reward was a cost, and it ended early on a worse one than usual
    highest_reward: float = 0.0
    trace: Trace | None = None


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
    slots: int  # steps, and those that a vector environment spent on resets
    statistics: "Statistics"
    experience: Any  # whatever the algorithm's packer made
    episodes: list[Episode]
    warnings: list[str]
    outliers: list[str] = field(default_factory=list)
    warm_up: bool = False
    hindsight: np.ndarray | None = None  # more transitions, with other goals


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
    outputs: np.ndarray  # of the actor that acted: logits or means
    memory: np.ndarray  # the recurrent state before the step; its last axis is empty without one

    @classmethod
    def blank(cls, observations: np.ndarray, action_size: int, memory_size: int = 0) -> "Rollout":
        """Steps that are not valid, around blank `observations`."""

        def zeros(dtype: type, *shape: int) -> np.ndarray:
            return np.zeros((*observations.shape, *shape), dtype)

        actions, outputs, memory = (zeros(np.float32, size) for size in (action_size, action_size, memory_size))
        first, terminated, ended, valid = (zeros(bool) for _ in range(4))
        return cls(
            observations,
            actions,
            zeros(np.float32),
            observations.copy(),
            first,
            terminated,
            ended,
            valid,
            outputs,
            memory,
        )

    def stops(self) -> np.ndarray:
        """Where the next row does not continue this one."""
        stops = self.ended | ~self.valid
        stops[:-1] |= ~self.valid[1:]
        return stops

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "Rollout":
        return Rollout(**{name: function(array) for name, array in vars(self).items()})

    def padded(self, rows: int) -> "Rollout":
        """With steps that are not valid."""
        return self.map(lambda array: padded(array, rows)) if rows > len(self.valid) else self

    @staticmethod
    def join(rollouts: Sequence["Rollout"]) -> "Rollout":
        return Rollout(**{name: joined([vars(part)[name] for part in rollouts]) for name in vars(rollouts[0])})


def joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """np.concatenate, which is slow on records, since it compares them field by field."""
    whole = np.dtype((np.void, arrays[0].itemsize))
    return np.concatenate([array.view(whole) for array in arrays]).view(arrays[0].dtype)


def padded(array: np.ndarray, rows: int) -> np.ndarray:
    return joined([array, np.zeros((max(0, rows - len(array)), *array.shape[1:]), array.dtype)])
