"""How well a measurement follows its set-point, in a control engineer's figures and the plant's units."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from d4pg.files import Json

SETTLING_BAND = 0.02  # of the size of the set-point's step
_SHORTEST_HOLD = 5  # samples; a set-point that changes sooner is a trajectory, and has no step response


class Response(NamedTuple):
    """One signal through one episode. Each array is [samples]."""

    measured: np.ndarray
    set_point: np.ndarray
    disturbances: np.ndarray | None = None  # any number that changes when a disturbance strikes, where that is known
    noise: float = 0.0  # the standard deviation of the white noise in `measured`


class Hold(NamedTuple):
    """The time from one change of the set-point or disturbance to the next. Only a set-point's step has all figures."""

    offset: float
    overshoot: float | None = None
    settling_samples: int = 0
    settled: bool | None = None


def control_figures(episodes: Sequence[Response], period: float) -> tuple[Json, float | None]:
    """One signal's figures, and the share of its set-point's steps after which it never settled.

    The figures are `iae`, `overshoot`, `settling_time` and `offset`, each with its `mean` and its `worst`. The integral
    of the absolute error is taken over each episode, and the others over each hold. What no hold shows is None.
    `period` is the time between samples.
    """
    holds = [hold for response in episodes for hold in _holds(response)]
    steps = [hold for hold in holds if hold.settled is not None]
    figures = {
        "iae": _mean_and_worst([np.abs(each.set_point - each.measured).sum() * period for each in episodes]),
        "overshoot": _mean_and_worst([step.overshoot for step in steps]),
        "settling_time": _mean_and_worst([step.settling_samples * period for step in steps]),
        "offset": _mean_and_worst([hold.offset for hold in holds]),
    }
    return figures, _mean_and_worst([not step.settled for step in steps])["mean"]


def _holds(response: Response) -> list[Hold]:
    """One episode's holds. An episode that starts away from its set-point starts with a step."""
    measured, set_point, disturbances, noise = response
    moves = np.diff(set_point) != 0
    changes = moves if disturbances is None else moves | (np.diff(np.nan_to_num(disturbances)) != 0)
    smallest_step = max(4 * noise, 1e-6 * np.abs(set_point).max())  # the latter is float32's rounding
    found = []
    for start, end in itertools.pairwise([0, *(np.flatnonzero(changes) + 1), len(set_point)]):
        if end - start < _SHORTEST_HOLD:
            continue
        errors = measured[start:end] - set_point[start]
        offset = float(abs(errors[-max(1, len(errors) // 10) :].mean()))
        step = float(set_point[start] - (set_point[start - 1] if start else measured[0]))
        ends_a_ramp = moves[max(0, start - _SHORTEST_HOLD) : start].sum() > 1
        if abs(step) > smallest_step and not ends_a_ramp:
            found.append(Hold(offset, *_step_figures(errors / step, noise / abs(step), abs(step))))
        elif start or end == len(set_point):  # the rest before the first step would flatter the offset
            found.append(Hold(offset))
    return found


def _step_figures(errors: np.ndarray, noise: float, size: float) -> tuple[float, int, bool]:
    """The overshoot, the samples until it settles, and whether it does. `errors` and `noise` are shares of `size`.

    A noisy error is averaged over enough samples to show the band, and a single sample counts by what noise cannot
    explain. Without noise, both are the error itself.
    """
    from scipy.ndimage import uniform_filter1d

    noise_peak = noise * math.sqrt(2 * math.log(1000 * len(errors)))  # hardly one hold in 1,000 has a larger one
    width = max(1, min(math.ceil((1.5 * noise_peak / SETTLING_BAND) ** 2), len(errors) // 20))
    smooth = uniform_filter1d(errors, width) if width > 1 else errors
    smooth_noise_peak = noise_peak / math.sqrt(width)
    band = max(SETTLING_BAND, smooth_noise_peak)
    outside = np.flatnonzero((np.abs(smooth) >= band) | (np.abs(errors) >= SETTLING_BAND + noise_peak))
    samples = int(outside[-1]) + 1 if len(outside) else 0
    # A lasting oscillation may end inside the band, but stays there no longer than it did twice before.
    usual_stay = np.sort(np.r_[0, 0, np.diff(outside) - 1])[-2]
    settled = bool(len(errors) - samples >= 1.5 * usual_stay + width)
    is_sharp = errors.max() > smooth.max() + noise_peak  # so averaging has flattened the peak
    peak = errors.max() if is_sharp else smooth.max()
    overshoot = peak if peak > (noise_peak if is_sharp else smooth_noise_peak) else 0.0
    return float(overshoot * size), samples if settled else len(errors), settled


def sensor_noise(measured: np.ndarray) -> float:
    """The standard deviation of the white noise on a smooth signal, from its fourth differences."""
    differences = np.abs(np.diff(measured, 4))
    # Their variance is 70 times the noise's, and the median of a normal variable's size is 0.6745 deviations.
    return float(np.median(differences) / (0.6745 * np.sqrt(70))) if len(differences) else 0.0


def _mean_and_worst(values: list) -> Json:
    return {"mean": float(np.mean(values)), "worst": float(max(values))} if values else {"mean": None, "worst": None}
