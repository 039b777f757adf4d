"""Pairing and tuning PID loops on a linear model that is made of a simulator's step responses.

A *tuning* is an array [4, loops] of logarithms: of the gain's size in half ranges per unit of the signal, of the
integral and the derivative time in steps, and of the ratio of the derivative time to its filter's. A PI has only
the first two rows.
"""

import contextlib
import dataclasses
import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy  # which loads its optimisers on their first use, so only in the worker

from d4pg.policy.tracking import Pid

_SMALLEST_GAIN = 1e-6  # in set-point ranges for each half range of the actuator
_SMALLEST_HELP = 0.05  # a spare actuator's gain, as a share of the gain of the loop that it would join
# The bound on each loop's sensitivity and its complement. It gives a gain margin of 2.25 and a phase margin of 32°.
MOST_SENSITIVITY = 1.8
# A tuning's cost is its error times this power of its travel, so twice the travel must save 7% of the error.
_TRAVEL_EXPONENT = 0.1
_FREE_TRAVEL = 0.005  # in half ranges a step; it is added first, or doing nothing would be cheapest
_DERIVATIVE_MUST_SAVE = 0.03  # of that cost
_SHORTEST_TIME = 0.1  # steps
_FILTER_RATIOS = (1.0, 20.0)
_VIOLATION_WEIGHT = 10.0
_DIFFERENCE = 1e-3
_MOST_TRIALS = 60
_MOST_PRODUCTS = 2e10  # for one search, which bounds its time with many loops or long episodes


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
    signals, actuators = scipy.optimize.linear_sum_assignment(costs)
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


def gain_table(tunings: np.ndarray, stride: int = 1) -> np.ndarray:
    """From tunings [..., 2 or 4, loops] to a Pid's gains [4, ..., loops], if it acts `stride` times in a step."""
    gain, integral_time, *rest = np.exp(np.moveaxis(tunings, -2, 0))
    derivative_time, filter_ratio = rest or (np.zeros_like(gain), 1.0)
    integral_time, derivative_time = stride * integral_time, stride * derivative_time
    filter_time = derivative_time / filter_ratio
    return np.array([gain, gain / integral_time, gain * derivative_time, filter_time / (filter_time + 1)])


class Performance(NamedTuple):
    """The closed-loop performance of each of several tunings."""

    error: np.ndarray  # [tunings] the mean absolute error, over each signal's scale
    travel: np.ndarray  # [tunings] the mean change of action, in half ranges
    sensitivity: np.ndarray  # [tunings, loops] the peak of each loop's, or of its complement, with all loops closed
    response_time: np.ndarray  # [tunings, loops] in steps: the integral of the absolute error after a unit step


@dataclass(frozen=True)
class LinearLoops:
    """Recorded episodes, to which the response to any moves can be added. Actuator i raises signal i."""

    responses: np.ndarray  # [steps + 1, loops, loops] of each signal to a step of each actuator
    measurements: np.ndarray  # [steps + 1, episodes, loops] with the actuators held, so with the loads and the noise
    set_points: np.ndarray  # [steps + 1, episodes, loops]
    positions: np.ndarray  # [episodes, loops] where the actuators were held
    scales: np.ndarray  # [loops] by which the errors are divided

    @property
    def steps(self) -> int:
        return len(self.responses) - 1

    def alone(self, loop: int) -> "LinearLoops":
        """One loop, with the others open."""
        parts = {field.name: getattr(self, field.name)[..., [loop]] for field in dataclasses.fields(self)}
        return LinearLoops(**parts | {"responses": parts["responses"][:, [loop]]})

    def performance(self, tunings: np.ndarray) -> Performance:
        """Simulates tunings [tunings, 2 or 4, loops], all at once."""
        episodes, loops = self.positions.shape
        # A further episode for each loop holds one pulse on its sensor, too small to saturate anything. The
        # spectrum of what that sensor then shows is the loop's sensitivity.
        pulses, pulse_sizes = np.zeros((self.steps + 1, loops, loops)), 1e-6 * self.scales
        pulses[1] = np.diag(pulse_sizes)
        set_points = np.concatenate([self.set_points, np.zeros_like(pulses)], 1)
        measurements, moves = self._closed_loop(
            gain_table(tunings)[:, :, None],
            np.concatenate([self.measurements, pulses], 1),
            set_points,
            np.concatenate([self.positions, np.zeros((loops, loops))]),
        )
        errors = np.abs(measurements[1:, :, :episodes] - self.set_points[:-1, None]) / self.scales
        echoes = np.diagonal(measurements[1:, :, episodes:], axis1=2, axis2=3) / pulse_sizes
        sensitivity = np.fft.rfft(echoes, 8 * self.steps, axis=0)
        peaks = np.maximum(np.abs(sensitivity), np.abs(1 - sensitivity)).max(0)
        # The spectrum of so short an echo can miss a slow instability, which shows in the echo's growth.
        early, late = (np.abs(half).max(0) for half in np.array_split(echoes[1:], 2))
        peaks *= np.clip(late / (early + 1e-12), 1, 1e3)
        travel = np.abs(moves[:, :, :episodes]).mean((0, 2, 3))
        return Performance(errors.mean((0, 2, 3)), travel, peaks, np.abs(echoes.cumsum(0)).sum(0))

    def _closed_loop(
        self, gains: np.ndarray, held: np.ndarray, set_points: np.ndarray, position: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the measurements [steps + 1, tunings, episodes, loops], and the moves [steps, ...] between them."""
        loops, shape = len(self.scales), (gains.shape[1], *position.shape)
        measurements, moves = np.empty((self.steps + 1, *shape)), np.empty((self.steps, loops, shape[0] * shape[1]))
        # Latest first, so that its tail times the moves so far is the convolution.
        kernel = self.responses[:0:-1].transpose(0, 2, 1).reshape(-1, loops)
        measurements[0] = held[0]
        pid = Pid(gains)
        state = pid.start(position, held[0])
        for step in range(self.steps):
            action, state = pid.step(measurements[step], set_points[step], state)
            moves[step], position = (action - position).reshape(-1, loops).T, action
            past = moves[: step + 1].reshape((step + 1) * loops, -1)
            measurements[step + 1] = held[step + 1] + (past.T @ kernel[-len(past) :]).reshape(shape)
        return measurements, moves.transpose(0, 2, 1).reshape(self.steps, *shape)


def design(model: LinearLoops) -> np.ndarray:
    """The tuning of least cost within the bound on sensitivity, with derivatives if they pay."""
    apart = np.concatenate([_coarse_pi(model.alone(loop)) for loop in range(len(model.scales))], 1)
    detuned = np.array([apart + np.array([[-gain], [time]]) for gain in np.arange(6) * 0.5 for time in (0, 0.7, 1.4)])
    pi = _search(model, _best(model, detuned))
    pid = _search(model, _with_derivative(model, pi))
    saving = _merit(model.performance(pi[None])) - _merit(model.performance(pid[None]))
    return pid if saving[0] > _DERIVATIVE_MUST_SAVE else pi


def by_rule(model: LinearLoops) -> np.ndarray:
    """Skogestad's PI for an integrator with dead time, which needs no more than the start of each response."""
    responses = np.diagonal(model.responses, axis1=1, axis2=2)
    slopes = np.diff(responses, axis=0)
    steepest, slope = slopes.argmax(0), np.maximum(slopes.max(0), 1e-12)
    # Where the steepest tangent leaves zero, and a step more for the sampling.
    dead_time = np.maximum(steepest - responses[steepest, np.arange(len(slope))] / slope, 0) + 1
    return np.log([1 / (2 * slope * dead_time), 8 * dead_time])


def _coarse_pi(model: LinearLoops) -> np.ndarray:
    """The best PI of a wide grid, for one loop."""
    gains = np.log(np.geomspace(0.03, 1e4, 20) / np.abs(model.responses).max())
    times = np.log(np.geomspace(0.5, model.steps, 7))
    return _best(model, np.array([[[gain], [time]] for gain in gains for time in times]))


def _with_derivative(model: LinearLoops, pi: np.ndarray) -> np.ndarray:
    """A first PID: its derivative time is a sixth of the time that the PI's open loop takes to answer an error."""
    gain, integral_time = np.exp(pi)
    responses = np.diagonal(model.responses, axis1=1, axis2=2)
    answers = gain * (responses + responses.cumsum(0) / integral_time)
    derivative_time = np.sum(np.maximum.accumulate(answers) < 1, 0) / 6
    # On a resonant plant the best PI is nearly a pure integrator. The PID keeps its integral action.
    boost = np.maximum(derivative_time / integral_time, 1)
    return np.log([gain * boost, integral_time * boost, derivative_time, np.full_like(gain, 5)])


def _log_cost(performance: Performance) -> np.ndarray:
    return np.log(performance.error + 1e-12) + _TRAVEL_EXPONENT * np.log(performance.travel + _FREE_TRAVEL)


def _slack(performance: Performance) -> np.ndarray:
    """[tunings, loops]: at least 0 where the bound on sensitivity holds."""
    return np.log(MOST_SENSITIVITY / performance.sensitivity)


def _merit(performance: Performance) -> np.ndarray:
    """Lower is better. Where no tuning keeps the bound, as on some unstable plants, the nearest wins."""
    return _log_cost(performance) + _VIOLATION_WEIGHT * np.maximum(-_slack(performance), 0).sum(1)


def _best(model: LinearLoops, tunings: np.ndarray) -> np.ndarray:
    return tunings[np.argmin(_merit(model.performance(tunings)))]


def _search(model: LinearLoops, start: np.ndarray) -> np.ndarray:
    """Sequential quadratic programming from `start`. Returns the best tuning that it tried."""
    episodes, loops = model.positions.shape
    products = (start.size + 1) * (episodes + loops) * (model.steps * loops) ** 2
    if (most_trials := min(_MOST_PRODUCTS // products, _MOST_TRIALS)) < 2:
        return start
    tried: list[tuple[float, np.ndarray]] = []

    @functools.cache
    def values_and_slopes(point: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The objective and constraints at `point`, and their Jacobian by finite differences, in one batch."""
        if len(tried) >= most_trials:  # SLSQP limits its iterations, but not its line searches
            raise StopIteration
        tunings = (point + _DIFFERENCE * np.eye(start.size + 1, start.size, -1)).reshape(-1, *start.shape)
        performance = model.performance(tunings)
        tried.append((_merit(performance)[0], tunings[0]))
        values = np.column_stack([_log_cost(performance), _slack(performance)])
        return values[0], (values[1:] - values[0]).T / _DIFFERENCE

    times = np.log([_SHORTEST_TIME, model.steps])
    bounds = [(gain - 3, gain + 3) for gain in start[0]] + [times] * (2 * loops) + [np.log(_FILTER_RATIOS)] * loops
    with contextlib.suppress(StopIteration):
        scipy.optimize.minimize(
            lambda point: values_and_slopes(tuple(point))[0][0],
            start.ravel(),
            jac=lambda point: values_and_slopes(tuple(point))[1][0].copy(),
            bounds=bounds[: start.size],
            constraints={
                "type": "ineq",
                "fun": lambda point: values_and_slopes(tuple(point))[0][1:],
                "jac": lambda point: values_and_slopes(tuple(point))[1][1:],
            },
            method="SLSQP",
            options={"ftol": 3e-4},
        )
    return min(tried, key=lambda merit_and_tuning: merit_and_tuning[0])[1]
