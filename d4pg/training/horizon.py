"""Fitting the discount to how long an action goes on mattering.

A horizon that is too short makes the policy myopic. One that is too long adds noise, from chance and from the critic's
errors, to the small difference that one action makes.
"""

from typing import TYPE_CHECKING

import numpy as np

from d4pg.acting.response import ImpulseTest
from d4pg.training.budget import Counters

if TYPE_CHECKING:
    from d4pg.algorithms.learner import Learner

_AGES_PER_HORIZON = 2.5
_SHORTEST, _LONGEST_AT_FIRST, _LONGEST = 5, 100, 500  # horizons, in steps
_UPDATES_PER_STEP = 100  # a long horizon is slow to learn, so it must be earned with this many updates for each step
_FIRST_UPDATES = 250  # tests come then, and whenever the number of updates has doubled
_LAST_PROGRESS = 0.7  # after which the critic is left to settle
_EPISODES = 5


def mean_age(gaps: np.ndarray) -> float:
    """The mean of the steps 1, 2, ..., weighted by `gaps`. A response that never shows lies past the last."""
    return float(gaps @ np.arange(1, len(gaps) + 1) / gaps.sum()) if gaps.any() else float(len(gaps))


def suitable_horizon(responses: list[np.ndarray], updates: int) -> float:
    age = np.median([mean_age(response) for response in responses])
    longest = np.clip(updates / _UPDATES_PER_STEP, _LONGEST_AT_FIRST, _LONGEST)
    return float(np.clip(_AGES_PER_HORIZON * age, _SHORTEST, longest))


class HorizonFitting:
    def __init__(self, seed: int, counters: Counters) -> None:
        self._seed, self._counters = seed, counters
        self._due = max(_FIRST_UPDATES, 2 * counters.updates)

    def is_due(self, progress: float) -> bool:
        return self._counters.updates >= self._due and progress < _LAST_PROGRESS

    def next_job(self, learner: "Learner") -> ImpulseTest:
        self._due = 2 * self._counters.updates
        rng = np.random.default_rng([self._seed, self._counters.updates, 2])
        steps = int(max(100, 2 / (1 - learner.discount)))
        return ImpulseTest(tuple(rng.integers(2**24, 2**31, _EPISODES).tolist()), steps)

    def apply(self, result: list[np.ndarray], learner: "Learner") -> None:
        """Goes half of the way, in ratio, since one test is rough."""
        if result:
            horizon = np.sqrt(suitable_horizon(result, self._counters.updates) / (1 - learner.discount))
            learner.discount = round(1 - 1 / float(horizon), 4)
