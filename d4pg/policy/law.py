"""A task's control law around its network, for a batch of plants that start their episodes at different times.

    frames -> features -> observations -> (network, exploration) -> action map -> the plant's action

`policy.step` joins the same features and action map to a trained network, for `load_policy` and the exports.
"""

import numpy as np

from d4pg.policy.actions import Actions
from d4pg.policy.task import Task

Columns = np.ndarray | list[int] | None  # which of the plants; None for all


class ControlLaw:
    """Keeps each plant's state: that of the features, and where its actuators stand.

    Args:
        task: Its preprocessing chooses the features and the action map.
        count: The number of plants.
        actions: In place of `task.actions`, for a plant whose bounds are not those of training.
    """

    def __init__(self, task: Task, count: int, actions: Actions | None = None) -> None:
        self.observer, self.actions = task.observer, actions or task.actions
        self._features = self.observer.features
        self._uses_position = any(feature.uses_position for feature in self._features)
        self._position = np.zeros((count, self.actions.size), np.float32)
        self._is_fresh = np.ones(count, bool)
        self._states: list[dict[str, np.ndarray]] = [
            {name: np.zeros((count, *field.shape), field.dtype) for name, field in feature.state.items()}
            for feature in self._features
        ]

    def reset(self, columns: Columns = None, position: np.ndarray | None = None) -> None:
        """Starts new episodes.

        Args:
            columns: Which of the plants.
            position: Where their actuators stand, [plants, actions.numbers] in the simulator's units. With None, or
                in a row of NaN, they are taken to be in the middle of their ranges.
        """
        self._is_fresh[_index(columns)] = True
        self._position[_index(columns)] = 0 if position is None else self.actions.position_from(position)

    def observe(self, frames: np.ndarray, columns: Columns = None) -> np.ndarray:
        """Advances the features by one decision, so call it once for each.

        Args:
            frames: A record of `observer.frame_dtype` for each of the plants.
            columns: Which of the plants.

        Returns:
            A record of `observer.dtype` for each. Where the law has no features, that is `frames` itself.
        """
        if not self._features:
            return frames
        index = _index(columns)
        signals = {name: frames[name] for name in self.observer.frame_fields} | {"position": self._position[index]}
        if self._is_fresh[index].any():
            self._start(signals, np.arange(len(self._is_fresh))[index])
        values = dict(signals)
        for feature, state in zip(self._features, self._states, strict=True):
            fields, next_state = feature.step(signals, {name: array[index] for name, array in state.items()})
            values |= fields
            for name, array in next_state.items():
                state[name][index] = array
        observations = np.zeros(len(frames), self.observer.dtype)
        for name in self.observer.fields:
            observations[name] = values[name]
        return observations

    def apply(self, actions: np.ndarray, observations: np.ndarray, columns: Columns = None) -> np.ndarray:
        """From the network's actions on `observations` to the plants': [plants, actions.size], in half ranges."""
        applied = self.actions.map(actions, observations)
        self.override(applied, columns)
        return applied

    def override(self, applied: np.ndarray, columns: Columns = None) -> None:
        """Notes the actions that the plants really get, where something else than the network chose them."""
        if self._uses_position:
            self._position[_index(columns)] = self.actions.saturate(applied)

    def _start(self, signals: dict[str, np.ndarray], columns: np.ndarray) -> None:
        """Sets the state of those of the plants whose episodes begin with these signals."""
        is_fresh = self._is_fresh[columns]
        first = {name: batch[is_fresh] for name, batch in signals.items()}
        for feature, state in zip(self._features, self._states, strict=True):
            for name, array in feature.start(first).items():
                state[name][columns[is_fresh]] = array
        self._is_fresh[columns] = False


def _index(columns: Columns) -> np.ndarray | list[int] | slice:
    return slice(None) if columns is None else columns


def replay_log(task: Task, frames: np.ndarray, applied: np.ndarray, first: np.ndarray) -> np.ndarray:
    """The observations that the law would have made of logged episodes, which lie end to end.

    Args:
        task: As for `ControlLaw`.
        frames: [rows] of `observer.frame_dtype`.
        applied: [rows, actions.size]: the action that the plant got after each frame, in half ranges.
        first: [rows]: True where an episode starts. The actuators are taken to stand at its first action.
    """
    if not task.observer.features:
        return frames
    starts = np.flatnonzero(first)
    lengths = np.diff(starts, append=len(frames))
    law, observations = ControlLaw(task, len(starts)), task.observer.blank(len(frames))
    law.override(applied[starts])
    running = np.arange(len(starts))
    for step in range(lengths.max(initial=0)):
        running = running[lengths[running] > step]
        rows = starts[running] + step
        observations[rows] = law.observe(frames[rows], running)
        law.override(applied[rows], running)
    return observations
