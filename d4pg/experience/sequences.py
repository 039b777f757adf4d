"""Rollouts into sequences of a fixed length."""

import numpy as np

from d4pg.config.settings import Settings
from d4pg.envs.task import Task
from d4pg.experience.replay import Layout, stored_observation
from d4pg.records import Rollout


def cut(array: np.ndarray, length: int) -> np.ndarray:
    """[steps, environments, ...] to [sequences, length, ...], padded with zeros."""
    padded = np.pad(array, [(0, -len(array) % length)] + [(0, 0)] * (array.ndim - 1))
    return padded.swapaxes(0, 1).reshape(len(padded) // length * array.shape[1], length, *array.shape[2:])


def sequence_layout(settings: Settings, task: Task) -> Layout:
    """ACER's replay. A sequence may span episodes: `stops` says where."""
    length = settings.SEQUENCE_LENGTH
    dtype, shape = stored_observation(task)
    fields = [
        ("observations", dtype, (length, *shape)),
        ("next_observations", dtype, (length, *shape)),
        ("outputs", np.float32, (length, task.actions().size)),  # the behaviour policy's logits
        ("actions", np.int32, (length,)),
        ("rewards", np.float32, (length,)),
        *((name, bool, (length,)) for name in ("terminated", "stops", "valid")),
    ]
    return Layout(np.dtype(fields), task, length, 2 * settings.envs_per_agent * (settings.FRAME_STACK + 1))


class SequencePacker:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def __call__(self, rollout: Rollout, network: object) -> np.ndarray | None:
        if network is None:
            return None
        length, row_type = self._layout.steps_per_row, self._layout.row_type
        rollout = rollout.padded(len(rollout.valid) + -len(rollout.valid) % length)
        fields = {**vars(rollout), "stops": rollout.stops()}
        rows = np.empty(rollout.valid.size // length, row_type)
        for name in row_type.names or ():
            rows[name] = cut(fields[name], length)
        return rows
