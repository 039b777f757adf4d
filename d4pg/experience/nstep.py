"""Rollouts into N-step transitions."""

from typing import Any

import numpy as np

from d4pg.config.settings import Settings
from d4pg.envs.task import Task
from d4pg.experience.replay import Layout, stored_observation
from d4pg.records import Rollout

# N steps taken by an old policy understate what the new one would earn. That costs precision, but where a body can
# fall it also offsets the critic's optimism. So where episodes terminate, one old transition in this many spans N.
_CAUTIOUS_EVERY = 3


def _transition_type(observation: tuple[Any, tuple[int, ...]], action_size: int) -> np.dtype:
    """One row of D4PG's replay. `observation` is a dtype and a shape."""
    return np.dtype(
        [
            ("observations", *observation),
            ("next_observations", *observation),
            ("actions", np.float32, (action_size,)),
            ("rewards", np.float32),  # the discounted sum
            ("discounts", np.float32),  # of the value of next_observations: zero after a termination
        ]
    )


def transition_layout(settings: Settings, task: Task) -> Layout:
    reach = 2 * settings.envs_per_agent * (settings.N_STEP_RETURNS + settings.FRAME_STACK + 1)
    row_type = _transition_type(stored_observation(task), task.actions().size)
    return Layout(row_type, task, 1, reach, settings.N_STEP_WINDOW)


class NStepPacker:
    """Holds back the last steps of each rollout until their N rewards, or their episode's end, have come."""

    def __init__(self, steps: int, discount: float, paired: bool = False) -> None:
        """`paired` gives rows of [transitions, 2]: each transition as it is learnt from while new, and once old."""
        self._steps, self._discount, self._paired = steps, discount, paired
        self._packed, self._has_terminated = 0, False
        self._held: Rollout | None = None
        self._held_waiting = np.zeros(0, bool)

    def __call__(self, rollout: Rollout, network: object = None) -> np.ndarray:
        waiting = rollout.valid
        if self._held is not None:
            waiting = np.concatenate([self._held_waiting, waiting])
            rollout = Rollout.join([self._held, rollout], axis=0)
        length = len(waiting)
        time = np.arange(length)[:, None]
        next_stop = np.minimum.accumulate(np.where(rollout.stops(), time, length)[::-1])[::-1]
        last = np.minimum(time + self._steps - 1, next_stop)
        complete = last < length
        tail = slice(max(0, length - self._steps + 1), None)
        self._held, self._held_waiting = rollout.map(lambda array: array[tail]), (waiting & ~complete)[tail]
        starts, columns = np.nonzero(waiting & complete)
        lasts = last[starts, columns]
        if not self._paired:
            return self._transitions(rollout, starts, lasts, columns)
        self._has_terminated |= bool(rollout.terminated.any())
        cautious = self._has_terminated & ((self._packed + np.arange(len(starts))) % _CAUTIOUS_EVERY == 0)
        self._packed += len(starts)
        both = np.column_stack([lasts, np.where(cautious, lasts, starts)])
        return self._transitions(rollout, starts.repeat(2), both.ravel(), columns.repeat(2)).reshape(-1, 2)

    def _transitions(self, rollout: Rollout, starts: np.ndarray, lasts: np.ndarray, columns: np.ndarray) -> np.ndarray:
        observation = (rollout.observations.dtype, rollout.observations.shape[2:])
        rows = np.empty(len(starts), _transition_type(observation, rollout.actions.shape[2]))
        offsets = np.arange(self._steps)
        times = starts[:, None] + offsets
        rewards = rollout.rewards[np.minimum(times, lasts[:, None]), columns[:, None]]
        rows["observations"] = rollout.observations[starts, columns]
        rows["next_observations"] = rollout.next_observations[lasts, columns]
        rows["actions"] = rollout.actions[starts, columns]
        rows["rewards"] = (rewards * (times <= lasts[:, None]) * self._discount**offsets).sum(1)
        rows["discounts"] = self._discount ** (lasts - starts + 1) * ~rollout.terminated[lasts, columns]
        return rows
