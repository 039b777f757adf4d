"""The jobs that the main process sends to its workers, and the results that they return."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from d4pg.config.fields import Bounds, SignalPairs
from d4pg.policy.spaces import Space
from d4pg.policy.task import Task
from d4pg.replay.statistics import Statistics
from d4pg.replay.transitions import RewardTerm

Work = Generator[float | None, None, Any]  # a running job; see `Worker.run` in runtime/contract.py


@dataclass(frozen=True)
class Describe:
    """A job: try the simulator briefly, and report a Description."""

    timed: bool = False  # also measure how long a step takes


@dataclass(frozen=True)
class Description:
    """A worker's answer to `Describe`."""

    task: Task
    time_limit: int | None  # the episode length that the simulator declares, in its own steps
    step_seconds: float = 0.0  # wall-clock time for one step
    busy_seconds: float = 0.0  # processor time for one step, which is less if the simulator waits
    declared_tracking: SignalPairs | None = None  # the simulator's own TRACKING, even if the task has another
    declared_limits: Bounds | None = None  # likewise

    def outdated_limits(self, given: Bounds | None) -> list[str]:
        """A sentence for each limit that comes from a policy, and that the simulator now declares otherwise."""
        in_use = dict(self.task.preprocessing.limits or ())
        return [
            f"The limit on {signal} is the policy's own, {in_use[signal]}, but the simulator now declares {bounds}. "
            "To use that, give it in LIMITS."
            for signal, bounds in self.declared_limits or ()
            if in_use[signal] != bounds and signal not in dict(given or ())
        ]


@dataclass(frozen=True)
class Collect:
    """A job: take `steps` steps and report the experience."""

    steps: int
    warm_up: bool  # act with the controller or at random, unless the job comes with weights
    progress: float = 0.0  # the share of the budget that is spent
    noise_share: float = 1.0  # the fraction of NOISE_SCALE to use
    seconds: float | None = None  # report early after this long, with fewer steps
    updates: int = 0  # the learner's update count when the job's weights were taken
    discount: float = 0.99
    reward_terms: Sequence[RewardTerm] = ()  # to add to the rewards, for a learner that has no replay
    reward_unit: float = 1.0
    attributes: Mapping[str, Any] = field(default_factory=dict)  # that callbacks have set on the simulators
    resumed_attributes: Mapping[str, Any] = field(default_factory=dict)  # that they set in earlier launches


@dataclass(frozen=True)
class Evaluate:
    """A job: play one noise-free episode for each seed. With no weights, the controller plays."""

    seeds: tuple[int, ...]
    action_space: Space | None = None  # the policy's, which the simulator's must match
    discount: float = 0.99
    traced: bool = False  # also record a Trace of each episode
    plant: Mapping[str, Any] = field(default_factory=dict)  # changes to the plant, as in a Scenario
    summed_info: bool | tuple[str, ...] | None = None  # the setting of that name


@dataclass(frozen=True)
class Film:
    """A job: play one noise-free episode on a simulator that draws. The result is a GIF's bytes, if it has any."""

    seed: int


class Trace(NamedTuple):
    """An episode in the simulator's units, with a row for each simulator step."""

    observations: np.ndarray  # [steps, features], before each action, in the columns of `Observer.latest`
    actions: np.ndarray  # [steps, numbers], as commanded
    rewards: np.ndarray  # [steps]
    info: Mapping[str, np.ndarray] = {}  # the numbers in each step's info, and NaN where a step lacks one
    seconds: float | None = None  # the simulated time per row
    limited: Mapping[str, np.ndarray] = {}  # the value of each signal in LIMITS, after each step


class LimitResult(NamedTuple):
    """How near one episode came to one of the LIMITS."""

    broken: bool
    worst: float  # the signal's value where it was furthest beyond its bounds, or nearest to them
    excess: float  # how far beyond them that is; negative inside


@dataclass
class Episode:
    """The summary of one episode, in training or in an evaluation."""

    steps: int = 0
    total_reward: float = 0.0
    ending: str = ""  # "terminated", "time_limit", "non_finite", "runaway" (in training) or "stopped" (in a test)
    info: dict[str, float] = field(default_factory=dict)  # the numbers in the last step's info
    limits: dict[str, LimitResult] = field(default_factory=dict)
    top_probability: float | None = None  # the likeliest discrete action's probability, averaged over steps
    # Only the evaluator fills in the rest.
    predicted_value: float | None = None  # by the critic, at the first step
    realised_value: float | None = None  # the discounted return that followed
    action_change: float | None = None  # the mean change of action per step, in half ranges
    saturated: float | None = None  # the share of actions that were at a bound
    tripped: bool | None = None  # every reward was a cost, and it terminated in a failure
    chatter: float | None = None  # wasted travel per step, in half ranges
    rewards: np.ndarray | None = None  # of each step
    start: int = 0  # a checksum of the first observation
    trace: Trace | None = None

    @property
    def failed(self) -> bool:
        """Whether it gave a number that is not finite. Its return then covers only the steps before that."""
        return self.ending == "non_finite"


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
    steps_with_resets: int  # the steps, plus those that a vector environment spent on resets
    statistics: Statistics
    experience: Any  # in the form that the algorithm's adder gives it
    episodes: list[Episode]
    warnings: list[str]
    outliers: list[str] = field(default_factory=list)
    warm_up: bool = False
    hindsight: np.ndarray | None = None  # further transitions, relabelled with goals that were reached
