"""The tuned "pi" beside Skogestad's SIMC rule, on each single loop of the suite.

python -m utils.benchmarks loop_rules
"""

from typing import NamedTuple

import numpy as np

from d4pg.control.pi import PiController
from d4pg.policy.tracking import PidGains
from utils.benchmarks.loop_measures import score, tuned
from utils.benchmarks.loop_plants import LOOPS


class Process(NamedTuple):
    """What the rule needs to know. Times are in seconds."""

    gain: float  # of an integrating process, its slope
    lags: tuple[float, ...]  # the longest first; an integrator's is infinite
    delay: float  # with the time of a zero in the right half-plane


# The rule has no case for a resonance, so the oscillating loop is left out.
PROCESSES = {
    "heater": Process(1, (60, 15), 20),
    "lag_dominant": Process(1, (80,), 10),
    "spread_lags": Process(1, (16, 8, 4, 2), 0),
    "equal_lags": Process(1, (10, 10, 10, 10), 0),
    "delay_dominant": Process(1, (2, 2), 16),
    "inverse_response": Process(1, (10, 10, 10), 10),
    "integrating": Process(0.02, (np.inf,), 8),
    "integrating_with_lags": Process(0.02, (np.inf, 6, 6), 0),
    "nonlinear_valve": Process(0.4 * np.log(30), (25, 8), 6),  # in the middle of its set-points
}


def simc(process: Process, period: float, half_range: float, order: int) -> PidGains:
    """A PI (order 1) or a PID (order 2), by the half rule and with the closed loop's time equal to the delay."""
    lags = [*process.lags, 0.0, 0.0]
    kept, halved = lags[:order], lags[order]
    kept[-1] += halved / 2
    delay = process.delay + halved / 2 + sum(lags[order + 1 :]) + period / 2
    slope = process.gain if lags[0] == np.inf else process.gain / kept[0]
    gain, integral_time = 1 / (2 * slope * delay) / half_range, min(kept[0], 8 * delay)
    derivative_time = kept[1] if order == 2 else 0.0
    # From the series form to the parallel one, with the derivative filtered at a tenth of its time.
    proportional, smoothing = (
        gain * (1 + derivative_time / integral_time),
        derivative_time / (derivative_time + 10 * period),
    )
    integral, derivative = gain * period / integral_time, gain * derivative_time / period
    return PidGains((0,), (0,), (proportional,), (integral,), (derivative,), (smoothing,))


def beside_simc(name: str, seeds: range) -> np.ndarray:
    """The error and the travel of "pi": in the first row as multiples of the rule's PI's, then of its PID's."""
    loop = LOOPS[name]()
    pi = tuned(loop)
    rules = [simc(PROCESSES[name], loop.dt, loop.ports.half_range.item(), order) for order in (1, 2)]
    theirs = [score(loop, PiController(pi.task, gains), seeds)[:2] for gains in rules]
    return np.divide(score(loop, pi, seeds)[:2], theirs)


if __name__ == "__main__":
    print("| Loop | Error, over SIMC's PI | Travel | Error, over SIMC's PID | Travel |\n" + "| --- " * 5 + "|")
    for loop_name in PROCESSES:
        ratios = beside_simc(loop_name, range(10)).ravel()
        print(f"| {loop_name} | " + " | ".join(f"{ratio:.2f}" for ratio in ratios) + " |")
