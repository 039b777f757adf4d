"""Consecutive steps of an agent's environments, as arrays.

Rollouts into transitions, which can be read over one step or over N, at any discount.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np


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
    travel: np.ndarray  # the mean change of the applied action since the step before, in half ranges; 0 where `first`
    excess: np.ndarray  # for each of LIMITS, how far beyond (positive) or inside its bounds the step led, in its units

    @classmethod
    def blank(cls, observations: np.ndarray, action_size: int, memory_size: int = 0, limits: int = 0) -> "Rollout":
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
            zeros(np.float32),
            zeros(np.float32, limits),
        )

    def stops(self) -> np.ndarray:
        """Where the next row does not continue this one."""
        stops = self.ended | ~self.valid
        stops[:-1] |= ~self.valid[1:]
        return stops

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "Rollout":
        return Rollout(**{name: function(array) for name, array in vars(self).items()})

    def padded(self, rows: int) -> "Rollout":
        """The rollout, padded to at least `rows` rows with steps that are not valid."""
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


def transition_type(observation: np.dtype, action_size: int, steps: int, limits: int = 0) -> np.dtype:
    """One row of D4PG's replay, with room for `steps` rewards."""
    fields = [
        ("observations", observation),
        ("next_observations", observation),
        *([("last_observations", observation)] if steps > 1 else []),
        ("actions", np.float32, (action_size,)),
        ("rewards", np.float32, (steps,)),  # zero past the last step
        *([("excess", np.float32, (steps, limits))] if limits else []),  # as in a Rollout; -inf past the last step
        ("steps", np.int16),  # to the last observation
        ("terminated", bool),  # at the last observation
    ]
    return np.dtype(fields, align=True)


def discounted(rows: np.ndarray, is_n_step: np.ndarray, discount: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Reads each row over all of its steps where `is_n_step`, and over one elsewhere.

    Returns:
        The discounted sum of the rewards; the discount of the value at the bootstrap observation, which is zero after
        a termination; and the discounted number of actions after the first, up to the one at that observation.
    """
    steps = np.where(is_n_step, rows["steps"], 1)
    powers = discount ** np.arange(rows["rewards"].shape[-1] + 1)
    goes_on = ~(rows["terminated"] & (steps == rows["steps"]))
    rewards = np.where(is_n_step, rows["rewards"] @ powers[:-1], rows["rewards"][..., 0])
    later_steps = (np.cumsum(powers) - 1)[steps - 1 + goes_on]
    return rewards, powers[steps] * goes_on, later_steps.astype(np.float32)


def bootstrap_observations(rows: np.ndarray, is_n_step: np.ndarray) -> np.ndarray:
    """The observation after each row's last step where `is_n_step`, and after its first step elsewhere."""
    successors = rows["next_observations"]
    if "last_observations" not in (rows.dtype.names or ()):
        return successors
    as_bytes = np.dtype((np.void, successors.itemsize))  # NumPy copies records field by field, which is slow
    return np.where(is_n_step, rows["last_observations"].view(as_bytes), successors.view(as_bytes)).view(
        successors.dtype
    )


def one_step(rollout: Rollout, steps: int) -> np.ndarray:
    """The valid steps as one-step transitions, in rows that have room for `steps` rewards."""
    starts, columns = np.nonzero(rollout.valid)
    return _transitions(rollout, starts, starts, columns, steps)


class NStepPacker:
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
        self._held, self._held_waiting = rollout.map(lambda array: array[tail]), (waiting & ~complete)[tail]
        starts, columns = np.nonzero(waiting & complete)
        return _transitions(rollout, starts, last[starts, columns], columns, self._steps)


def _transitions(rollout: Rollout, starts: np.ndarray, lasts: np.ndarray, columns: np.ndarray, most: int) -> np.ndarray:
    """A row for each run of steps from `starts` to `lasts`, inclusive, in these columns of the rollout."""
    limits = rollout.excess.shape[2]
    rows = np.zeros(len(starts), transition_type(rollout.observations.dtype, rollout.actions.shape[2], most, limits))
    times = starts[:, None] + np.arange(most)
    is_taken, steps = times <= lasts[:, None], (np.minimum(times, lasts[:, None]), columns[:, None])
    rows["observations"] = rollout.observations[starts, columns]
    rows["next_observations"] = rollout.next_observations[starts, columns]
    if most > 1:
        rows["last_observations"] = rollout.next_observations[lasts, columns]
    rows["actions"], rows["rewards"] = rollout.actions[starts, columns], rollout.rewards[steps] * is_taken
    if limits:
        rows["excess"] = np.where(is_taken[..., None], rollout.excess[steps], -np.inf)
    rows["steps"], rows["terminated"] = lasts - starts + 1, rollout.terminated[lasts, columns]
    return rows
