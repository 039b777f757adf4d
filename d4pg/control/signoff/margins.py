"""How much actuator gain and extra dead time a controller tolerates, found by playing it on changed plants."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from d4pg.files import Json

COST_FACTOR = 2  # the margins end where the cost reaches this many times the nominal plant's
WIDEST_GAIN = 8  # factors are searched from its reciprocal up to it
_GAIN_STRIDE = 16  # the search first moves in factors of the square root of 2 ...
_GAIN_STEPS_PER_DOUBLING = 32  # ... and then narrows the margin down to 2.2%
# What a model of a plant is commonly wrong by. Margins that do not cover it are called thin.
USUAL_GAIN_ERROR, USUAL_DEAD_TIME_ERROR = 0.3, 2
_CHARTED_GAINS, _CHARTED_DEAD_TIMES = (0.5, 0.707, 1.414, 2.0), (1, 2, 4)


class Outcome(NamedTuple):
    """How a controller did on one plant."""

    cost: float  # the mean over the episodes; 0 or more on the nominal plant, and infinite if any blew up
    safe: bool  # no limit was broken, nothing blew up, and no more episodes tripped than on the nominal plant


@dataclass
class Margins:
    """The margins, which are None if even the nominal plant is not safe, and every plant that was tried."""

    longest_dead_time: int  # that was searched
    gain: tuple[float, float] | None = None
    dead_time: int | None = None  # in simulator steps
    by_gain: dict[float, Outcome] = field(default_factory=dict)
    by_dead_time: dict[int, Outcome] = field(default_factory=dict)

    @property
    def are_ample(self) -> bool:
        if self.gain is None or self.dead_time is None:
            return False
        covers_gain = self.gain[0] <= 1 - USUAL_GAIN_ERROR and self.gain[1] >= 1 + USUAL_GAIN_ERROR
        return covers_gain and self.dead_time >= min(USUAL_DEAD_TIME_ERROR, self.longest_dead_time)

    def fill_in(self, play: Callable[[Json], Outcome]) -> None:
        """Also plays some plants whatever the margins are, so that a chart can compare two controllers on them."""
        for gain in set(_CHARTED_GAINS) - self.by_gain.keys():
            self.by_gain[gain] = play({"actuator_gain": gain})
        for steps in set(_CHARTED_DEAD_TIMES) - self.by_dead_time.keys():
            self.by_dead_time[steps] = play({"dead_time": steps})

    def to_json(self) -> Json:
        return {"gain": self.gain and list(self.gain), "dead_time": self.dead_time}


def find_margins(play: Callable[[Json], Outcome], nominal: Outcome, longest_dead_time: int) -> Margins:
    """Changes the gain and the dead time, one at a time, until the cost doubles or the loop is unsafe.

    Args:
        play: Plays the episodes on a changed plant, such as `{"actuator_gain": 1.4}` or `{"dead_time": 3}`.
        nominal: The outcome of the same episodes on the plant as it is.
        longest_dead_time: Where to stop searching, in simulator steps.
    """
    margins = Margins(longest_dead_time, by_gain={1.0: nominal}, by_dead_time={0: nominal})
    if not nominal.safe:
        return margins

    def is_acceptable(outcome: Outcome) -> bool:
        return outcome.safe and outcome.cost <= COST_FACTOR * nominal.cost

    def tolerates_gain(gain: float) -> bool:
        margins.by_gain[gain] = play({"actuator_gain": gain})
        return is_acceptable(margins.by_gain[gain])

    def tolerates_dead_time(steps: int) -> bool:
        margins.by_dead_time[steps] = play({"dead_time": steps})
        return is_acceptable(margins.by_dead_time[steps])

    def factor(steps: int) -> float:
        return round(2 ** (steps / _GAIN_STEPS_PER_DOUBLING), 3)

    strides = list(range(_GAIN_STRIDE, round(math.log2(WIDEST_GAIN)) * _GAIN_STEPS_PER_DOUBLING + 1, _GAIN_STRIDE))
    down = _furthest(lambda steps: tolerates_gain(factor(-steps)), strides)
    up = _furthest(lambda steps: tolerates_gain(factor(steps)), strides)
    low, high = factor(-down), factor(up)
    # The factors that decide whether the margins are thin lie between those of the search.
    if factor(-down - 1) < 1 - USUAL_GAIN_ERROR < low and tolerates_gain(1 - USUAL_GAIN_ERROR):
        low = 1 - USUAL_GAIN_ERROR
    if high < 1 + USUAL_GAIN_ERROR < factor(up + 1) and tolerates_gain(1 + USUAL_GAIN_ERROR):
        high = 1 + USUAL_GAIN_ERROR
    margins.gain = (low, high)
    doublings = [2**power for power in range(longest_dead_time.bit_length())]
    margins.dead_time = _furthest(tolerates_dead_time, sorted({*doublings, longest_dead_time}))
    return margins


def _furthest(tolerates: Callable[[int], bool], strides: list[int]) -> int:
    """Walks out from 0 along `strides` until one is not tolerated, and bisects back to the last number that is."""
    good = 0
    for bad in strides:
        if not tolerates(bad):
            break
        good = bad
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if tolerates(middle) else (good, middle)
    return good
