"""How well a measurement follows its set-point, in a control engineer's figures and the plant's units."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from d4pg.files import Json

SETTLING_BAND = 0.02  # of the size of the set-point's step
_NOISE_BAND = 4  # standard deviations of the sensor's noise
_SHORTEST_HOLD = 5  # samples; a set-point that changes sooner is a trajectory, and has no step response


class Response(NamedTuple):
    """One signal through one episode. Each array is [samples]."""

    measured: np.ndarray
    set_point: np.ndarray
    disturbances: np.ndarray | None = None  # any number that changes when a disturbance strikes, where that is known


class Hold(NamedTuple):
    """The time from one change of the set-point or disturbance to the next. Only a set-point's step has all figures."""

    offset: float
    overshoot: float | None = None
    settling_time: float | None = None
    settled: bool | None = None


def control_figures(episodes: Sequence[Response], period: float) -> Json:
    """`iae`, `overshoot`, `settling_time` and `offset` of one signal, each with its `mean` and its `worst`.

    The integral of the absolute error is taken over each episode, and the others over each hold.
    A figure is None where no episode has such a hold. A step that never settles counts with the whole length of its
    hold.

    Args:
        episodes: The signal's response in each episode.
        period: The time between samples.
    """
    found = [hold for response in episodes for hold in holds(response, period)]
    steps = [hold for hold in found if hold.settled is not None]
    return {
        "iae": _mean_and_worst([np.abs(each.set_point - each.measured).sum() * period for each in episodes]),
        "overshoot": _mean_and_worst([step.overshoot for step in steps]),
        "settling_time": _mean_and_worst([step.settling_time for step in steps]),
        "offset": _mean_and_worst([hold.offset for hold in found]),
    }


def unsettled_share(episodes: Sequence[Response]) -> float | None:
    """The share of the set-point's steps after which the error never settled. None if there was no step."""
    settled = [hold.settled for response in episodes for hold in holds(response, 1) if hold.settled is not None]
    return settled.count(False) / len(settled) if settled else None


def holds(response: Response, period: float) -> list[Hold]:
    """One episode's holds. An episode that starts away from its set-point starts with a step."""
    measured, set_point, disturbances = response
    changes = np.diff(set_point) != 0
    if disturbances is not None:
        changes |= np.diff(np.nan_to_num(disturbances)) != 0
    edges = [0, *(np.flatnonzero(changes) + 1), len(set_point)]
    noise_band, found = _NOISE_BAND * sensor_noise(measured), []
    for start, end in itertools.pairwise(edges):
        if end - start < _SHORTEST_HOLD:
            continue
        errors = measured[start:end] - set_point[start]
        offset = float(abs(errors[-max(1, len(errors) // 10) :].mean()))
        step = float(set_point[start] - (set_point[start - 1] if start else measured[0]))
        if abs(step) > noise_band:
            outside = np.flatnonzero(np.abs(errors) >= max(SETTLING_BAND * abs(step), noise_band))
            samples = int(outside[-1]) + 1 if len(outside) else 0
            overshoot = max(0.0, float((np.sign(step) * errors).max()))
            found.append(Hold(offset, overshoot, samples * period, settled=samples < len(errors)))
        elif start or end == len(set_point):  # the rest before the first step would flatter the offset
            found.append(Hold(offset))
    return found


def sensor_noise(measured: np.ndarray) -> float:
    """The standard deviation of the white noise on a smooth signal, from its fourth differences."""
    differences = np.abs(np.diff(measured, 4))
    # Their variance is 70 times the noise's, and the median of a normal variable's size is 0.6745 deviations.
    return float(np.median(differences) / (0.6745 * np.sqrt(70))) if len(differences) else 0.0


def _mean_and_worst(values: list) -> Json:
    return {"mean": float(np.mean(values)), "worst": float(max(values))} if values else {"mean": None, "worst": None}
