"""Choosing which actuators each tracked signal's loop moves, from the plant's step responses."""

from typing import NamedTuple

import numpy as np
from scipy import optimize

_SMALLEST_GAIN = 1e-6  # in set-point ranges for each half range of the actuator
_SMALLEST_HELP = 0.05  # a spare actuator's gain, as a share of the gain of the loop that it would join


class Pairing(NamedTuple):
    signals: np.ndarray  # [loops] among the tracked signals
    directions: np.ndarray  # [loops, actuators] 1 or -1: the way to move it to raise the signal; 0 if not in the loop


def pairings(responses: np.ndarray) -> list[Pairing]:
    """One actuator for each loop and then, if some are left over, the same with those joined in.

    `responses` are [steps + 1, signals, actuators], over each signal's scale. Their second half stands for the steady
    gain, which serves for an integrating plant too. The list is empty if no actuator moves a signal.
    """
    gains = responses[len(responses) // 2 :].mean(0)
    gains = np.where(np.abs(gains) > _SMALLEST_GAIN, gains, 0)
    if not gains.any():
        return []
    single = _by_relative_gain(gains)
    joined = _with_spare_actuators(single, gains[single.signals])
    return [single] if np.array_equal(single.directions, joined.directions) else [single, joined]


def _by_relative_gain(gains: np.ndarray) -> Pairing:
    """Pairs where the relative gain (Bristol's) is nearest to 1."""
    relative = gains * np.linalg.pinv(gains).T
    # A loop on a negative relative gain changes its sign when the others close, so that is the last choice.
    costs = np.where(relative > 0, np.abs(np.log(np.maximum(relative, 1e-9))), 1e2) + 1e4 * (gains == 0)
    signals, actuators = optimize.linear_sum_assignment(costs)
    directions = np.sign(gains[signals]) * np.eye(gains.shape[1])[actuators]
    is_moved = directions.any(1)
    return Pairing(signals[is_moved], directions[is_moved])


def _with_spare_actuators(single: Pairing, gains: np.ndarray) -> Pairing:
    """Each joins the loop whose signal it moves most, as a cooler joins a heater. `gains` are [loops, actuators]."""
    directions = single.directions.copy()
    shares = np.abs(gains) / (gains * directions).sum(1, keepdims=True)
    for actuator in np.flatnonzero(~directions.any(0)):
        loop = np.argmax(shares[:, actuator])
        if shares[loop, actuator] >= _SMALLEST_HELP:
            directions[loop, actuator] = np.sign(gains[loop, actuator])
    return Pairing(single.signals, directions)
