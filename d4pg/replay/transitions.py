"""From an agent's consecutive steps to transitions, which can be read over one step or over N, at any discount."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from d4pg.policy.network import Network

if TYPE_CHECKING:
    from d4pg.replay.statistics import Statistics

ExtraShapes = Mapping[str, tuple[int, ...]]  # the names of a step's further numbers, and the shape of each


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
    outputs: np.ndarray  # of a stochastic actor that acted: logits or means
    memory: np.ndarray  # the recurrent state before the step; its last axis is empty without one
    extras: dict[str, np.ndarray] = field(default_factory=dict)  # what monitors measured, by name

    @classmethod
    def blank(
        cls, observations: np.ndarray, action_size: int, memory_size: int = 0, extras: ExtraShapes | None = None
    ) -> "Rollout":
        """Steps that are not valid, around blank `observations`."""

        def zeros(*shape: int, dtype: type = np.float32) -> np.ndarray:
            return np.zeros((*observations.shape, *shape), dtype)

        return cls(
            observations=observations,
            actions=zeros(action_size),
            rewards=zeros(),
            next_observations=observations.copy(),
            first=zeros(dtype=bool),
            terminated=zeros(dtype=bool),
            ended=zeros(dtype=bool),
            valid=zeros(dtype=bool),
            outputs=zeros(action_size),
            memory=zeros(memory_size),
            extras={name: zeros(*shape) for name, shape in (extras or {}).items()},
        )

    @property
    def extra_shapes(self) -> ExtraShapes:
        return {name: array.shape[2:] for name, array in self.extras.items()}

    def stops(self) -> np.ndarray:
        """Where the next row does not continue this one."""
        stops = self.ended | ~self.valid
        stops[:-1] |= ~self.valid[1:]
        return stops

    def map(self, function: Callable[..., np.ndarray], *others: "Rollout") -> "Rollout":
        """Applies `function` to each array, together with the same array of the other rollouts."""
        rollouts = (self, *others)
        names = [name for name in vars(self) if name != "extras"]
        arrays = {name: function(*(getattr(rollout, name) for rollout in rollouts)) for name in names}
        extras = {name: function(*(rollout.extras[name] for rollout in rollouts)) for name in self.extras}
        return Rollout(**arrays, extras=extras)

    def padded(self, rows: int) -> "Rollout":
        """The rollout, padded to at least `rows` rows with steps that are not valid."""
        return self.map(lambda array: padded(array, rows)) if rows > len(self.valid) else self

    @staticmethod
    def join(rollouts: Sequence["Rollout"]) -> "Rollout":
        return rollouts[0].map(lambda *arrays: joined(arrays), *rollouts[1:])


# In an agent, turns a rollout and the network that acted (None in the warm-up) into what the learner takes.
Adder = Callable[[Rollout, Network | None], Any]


class RewardTerm(abc.ABC):
    """An amount that is added to each step's reward for learning, and never stored or scored."""

    @abc.abstractmethod
    def __call__(self, steps: Any, valid: np.ndarray, reward_unit: float) -> np.ndarray:
        """`steps` gives their extras by name, and `reward_unit` is the spread of the rewards. Zero unless `valid`."""

    def observe(self, rows: np.ndarray) -> None:  # noqa: B027
        """These transitions have just entered the replay."""

    def widen(self, statistics: "Statistics", discount: float) -> "Statistics":
        """Statistics whose spans leave a categorical critic room for this term."""
        return statistics


def joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """np.concatenate, which is slow on records, since it compares them field by field."""
    whole = np.dtype((np.void, arrays[0].itemsize))
    return np.concatenate([array.view(whole) for array in arrays]).view(arrays[0].dtype)


def padded(array: np.ndarray, rows: int) -> np.ndarray:
    return joined([array, np.zeros((max(0, rows - len(array)), *array.shape[1:]), array.dtype)])


def transition_type(observation: np.dtype, action_size: int, steps: int, extras: ExtraShapes) -> np.dtype:
    """One row of D4PG's replay, with room for `steps` rewards."""
    fields = [
        ("observations", observation),
        ("next_observations", observation),  # after the first step
        *([("last_observations", observation)] if steps > 1 else []),  # after the last
        ("actions", np.float32, (action_size,)),  # of the first step
        ("rewards", np.float32, (steps,)),  # zero past the last step
        *((name, np.float32, (steps, *shape)) for name, shape in extras.items()),
        ("steps", np.int16),  # to the last observation
        ("terminated", bool),  # at the last observation
    ]
    return np.dtype(fields, align=True)


class NStepAdder:
    """Holds back the last steps of each rollout until their N rewards, or their episode's end, have come."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._held: Rollout | None = None
        self._held_waiting = np.zeros(0, bool)  # which of the held steps have yet to begin a transition

    def __call__(self, rollout: Rollout, network: object = None) -> np.ndarray:
        waiting = rollout.valid
        if self._held is not None:
            waiting = np.concatenate([self._held_waiting, waiting])
            rollout = Rollout.join([self._held, rollout])
        length = len(waiting)
        time = np.arange(length)[:, None]
        next_stop = np.minimum.accumulate(np.where(rollout.stops(), time, length)[::-1])[::-1]
        last = np.minimum(time + self._steps - 1, next_stop)
        complete = last < length
        tail = slice(max(0, length - self._steps + 1), None)
        self._held = rollout.map(lambda array: array[tail])
        self._held_waiting = (waiting & ~complete)[tail]
        starts, envs = np.nonzero(waiting & complete)
        return _transitions(rollout, starts, last[starts, envs], envs, self._steps)


def one_step(rollout: Rollout, steps: int) -> np.ndarray:
    """The valid steps as one-step transitions, in rows that have room for `steps` rewards."""
    starts, envs = np.nonzero(rollout.valid)
    return _transitions(rollout, starts, starts, envs, steps)


def _transitions(rollout: Rollout, starts: np.ndarray, lasts: np.ndarray, envs: np.ndarray, most: int) -> np.ndarray:
    """A row for each run of steps from `starts` to `lasts`, inclusive, in these environments of the rollout."""
    row_type = transition_type(rollout.observations.dtype, rollout.actions.shape[2], most, rollout.extra_shapes)
    rows = np.zeros(len(starts), row_type)
    rows["observations"] = rollout.observations[starts, envs]
    rows["next_observations"] = rollout.next_observations[starts, envs]
    if most > 1:
        rows["last_observations"] = rollout.next_observations[lasts, envs]
    rows["actions"] = rollout.actions[starts, envs]
    rows["steps"] = lasts - starts + 1
    rows["terminated"] = rollout.terminated[lasts, envs]
    each_step = np.minimum(starts[:, None] + np.arange(most), lasts[:, None]), envs[:, None]
    rows["rewards"] = rollout.rewards[each_step] * is_taken(rows)
    for name, array in rollout.extras.items():
        rows[name] = array[each_step]
    return rows


def is_taken(rows: np.ndarray) -> np.ndarray:
    """Which of each row's places for a reward hold a step."""
    return np.arange(rows["rewards"].shape[-1]) < rows["steps"][..., None]


def discounted(rows: np.ndarray, is_n_step: np.ndarray, discount: float) -> tuple[np.ndarray, np.ndarray]:
    """Reads each row over all of its steps where `is_n_step`, and over one elsewhere.

    Returns:
        The discounted sum of the rewards, and the discount of the value at the bootstrap observation, which is zero
        after a termination.
    """
    steps = np.where(is_n_step, rows["steps"], 1)
    powers = discount ** np.arange(rows["rewards"].shape[-1] + 1)
    goes_on = ~(rows["terminated"] & (steps == rows["steps"]))
    rewards = np.where(is_n_step, rows["rewards"] @ powers[:-1], rows["rewards"][..., 0])
    return rewards, powers[steps] * goes_on


def bootstrap_observations(rows: np.ndarray, is_n_step: np.ndarray) -> np.ndarray:
    """The observation after each row's last step where `is_n_step`, and after its first step elsewhere."""
    successors = rows["next_observations"]
    if "last_observations" not in (rows.dtype.names or ()):
        return successors
    as_bytes = np.dtype((np.void, successors.itemsize))  # NumPy copies records field by field, which is slow
    chosen = np.where(is_n_step, rows["last_observations"].view(as_bytes), successors.view(as_bytes))
    return chosen.view(successors.dtype)
