"""The default widths of the networks. This module needs no TensorFlow."""

import math

from d4pg.config.settings import Settings
from d4pg.policy.task import Task

_WIDTHS = ((8, 64), (32, 128), (math.inf, 256))  # up to so many signals, so many units


def dense_sizes(settings: Settings, task: Task) -> tuple[int, int]:
    """DENSE1_SIZE and DENSE2_SIZE. By default they grow with the number of observed signals and actions."""
    observer = task.observer
    signals = sum(vector.shape[0] for vector in observer.vectors.values()) + task.actions.size
    usual = 128 if observer.cameras else next(width for most, width in _WIDTHS if signals <= most)
    return settings.DENSE1_SIZE or usual, settings.DENSE2_SIZE or usual
