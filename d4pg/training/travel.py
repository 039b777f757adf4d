"""Meeting MAX_TRAVEL: the price of travel rises while the policy moves too much, and falls while it has room."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from d4pg.acting.actors import PolicyActor
from d4pg.acting.episodes import play
from d4pg.acting.jobs import Episode, Work
from d4pg.envs.scenario import Scenario
from d4pg.envs.simulator import Simulators
from d4pg.policy.network import Network
from d4pg.training.budget import Counters

if TYPE_CHECKING:
    from d4pg.algorithms.learner import Learner

_AIM = 0.8  # the share of the travel budget to aim at, so that other episodes stay within it too
_EPISODES = 4
_FEWEST_STEPS_BETWEEN = 2000
_HAND_OVER = 3  # times the updates of a head start, by when the critic has mostly taken over
_WEIGHTS = (1e-4, 10.0)  # the range of `Learner.travel_weight`


@dataclass(frozen=True)
class TravelTrial:
    """A job for the evaluator: noise-free episodes, since exploration travels more than the policy does."""

    seeds: tuple[int, ...]

    def run(self, simulators: Simulators, network: Network | None) -> Work:
        assert network is not None
        return (yield from play(simulators, PolicyActor(network), [Scenario(seed) for seed in self.seeds]))


def next_weight(weight: float, travel: float, budget: float) -> float:
    """Integral control of the weight's logarithm, with a step of at most a factor of 2."""
    factor = np.clip(travel / (_AIM * budget), 0.5, 2)
    return float(np.clip(weight * factor, *_WEIGHTS))


class TravelPricing:
    def __init__(self, budget: float, seed: int, counters: Counters) -> None:
        self._budget, self._seed, self._counters = budget, seed, counters
        self._last_trial, self._gap = counters.env_steps, _FEWEST_STEPS_BETWEEN

    def is_due(self, progress: float) -> bool:
        return self._counters.updates > 0 and self._counters.env_steps >= self._last_trial + self._gap

    def next_job(self, learner: "Learner") -> TravelTrial:
        self._last_trial = self._counters.env_steps
        rng = np.random.default_rng([self._seed, self._last_trial, 3])
        return TravelTrial(tuple(rng.integers(2**24, 2**31, _EPISODES).tolist()))

    def apply(self, result: list[Episode], learner: "Learner") -> None:
        # Trials take at most half as many steps as training does.
        self._gap = max(_FEWEST_STEPS_BETWEEN, 2 * sum(episode.steps for episode in result))
        travels = [episode.action_change for episode in result if episode.action_change is not None]
        if not travels:
            return
        weight = next_weight(learner.travel_weight, float(np.mean(travels)), self._budget)
        # Anti-windup: an actor that is still imitating takes no notice of the price, so its calm says nothing of it.
        is_imitating = self._counters.updates < _HAND_OVER * learner.schedule.head_start
        learner.travel_weight = max(weight, learner.travel_weight) if is_imitating else weight
