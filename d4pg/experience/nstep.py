"""Rollouts into N-step transitions."""

from typing import Any

import numpy as np

from d4pg.config.settings import Settings
from d4pg.envs.task import Task
from d4pg.experience.replay import Layout, stored_observation
from d4pg.records import Rollout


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
    return Layout(_transition_type(stored_observation(task), task.actions().size), task, 1, reach)


class NStepPacker:
    """Holds back the last steps of each rollout until their N rewards, or their episode's end, have come."""

    def __init__(self, steps: int, discount: float) -> None:
        self._steps, self._discount = steps, discount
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
        return self._transitions(rollout, starts, last[starts, columns], columns)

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
