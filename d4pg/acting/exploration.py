"""How agents turn the actor's outputs into exploring actions."""

from typing import Protocol

import numpy as np

from d4pg.config.settings import Settings
from d4pg.policy.actions import Actions
from d4pg.policy.network import Network

# Pushing one way for a while reaches states that jitter never does. But it also topples a body with many joints, and
# a learner that sees little else learns to crawl. So the correlation fades quickly with the number of actuators,
# and only one episode in this many has any.
_CORRELATED_EVERY, _CORRELATED_EVERY_IN_WARMUP = 4, 2
_MOST_GAIN_ON_A_CORRECTION = 2.5  # a small correction's noise would otherwise barely move the plant


def noise_share(settings: Settings, episodes_per_agent: float, progress: float) -> float:
    """How much of NOISE_SCALE is left, when this share of the budget is spent."""
    decayed = max(settings.NOISE_FLOOR, settings.NOISE_DECAY**episodes_per_agent)
    return decayed * between(1, settings.NOISE_END, progress)


def between(start: float, end: float, progress: float) -> float:
    """Linear interpolation as `progress` goes from 0 to 1. Every schedule uses it."""
    return start + (end - start) * progress


class Exploration(Protocol):
    def begin_episodes(self, columns: np.ndarray) -> None: ...

    def warm_up(self, observations: np.ndarray) -> np.ndarray:
        """Actions from no network."""

    def around(self, outputs: np.ndarray, observations: np.ndarray, network: Network, share: float) -> np.ndarray: ...


class Noise:
    """Gaussian noise, and now and then a random choice. Each episode draws a scale of its own."""

    def __init__(self, settings: Settings, agent: int, actions: Actions, rng: np.random.Generator) -> None:
        self._rng, self._actions, self._has_controller = rng, actions, settings.CONTROLLER is not None
        agents, count = settings.agents, settings.envs_per_agent
        self._median_scale = settings.NOISE_SCALE * min(1 / (actions.residual or 1), _MOST_GAIN_ON_A_CORRECTION)
        self._spread, self._scales = settings.NOISE_SPREAD, np.full((count, 1), self._median_scale, np.float32)
        self._noise = rng.standard_normal((count, actions.size), np.float32)
        self._correlation = np.float32(settings.NOISE_CORRELATION ** (actions.numbers**2))
        self._turns = np.arange(agent, agents * count, agents)[:, None] - 1
        self._filters: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # they change only as an episode begins

    def begin_episodes(self, columns: np.ndarray) -> None:
        self._turns[columns] += 1
        self._scales[columns] = self._median_scale * self._spread ** self._rng.uniform(
            -1, 1, self._turns[columns].shape
        )
        self._filters.clear()

    def warm_up(self, observations: np.ndarray) -> np.ndarray:
        if self._has_controller:
            return self._perturb(self._actions.asking_for(observations["suggestion"], observations), observations, 1)
        # White noise comes out close to uniform, and correlated noise close to the bounds.
        _, fresh_weight = self._filter(_CORRELATED_EVERY_IN_WARMUP)
        noise = 0.8 * self._advance(_CORRELATED_EVERY_IN_WARMUP) / fresh_weight
        noise = np.where(self._actions.allowed(observations), noise, -np.inf)
        return self._actions.by_head(lambda head, own: head.greedy(own, True), noise)

    def around(self, outputs: np.ndarray, observations: np.ndarray, network: Network, share: float) -> np.ndarray:
        return self._perturb(network.greedy(outputs), observations, share)

    def _perturb(self, actions: np.ndarray, observations: np.ndarray, share: float) -> np.ndarray:
        noise, scales = self._advance(_CORRELATED_EVERY), share * self._scales
        allowed = observations["mask"] if self._actions.choices else noise  # which no continuous head looks at
        return self._actions.by_head(lambda head, a, n, m: head.perturb(a, n, scales, m), actions, noise, allowed)

    def _filter(self, every: int) -> tuple[np.ndarray, np.ndarray]:
        """The weights of the last noise and of a fresh draw, if one episode in `every` has correlated noise."""
        if every not in self._filters:
            correlation = self._correlation * (self._turns % every == 0)
            self._filters[every] = correlation, np.sqrt(1 - correlation**2)
        return self._filters[every]

    def _advance(self, every: int) -> np.ndarray:
        correlation, fresh_weight = self._filter(every)
        fresh = self._rng.standard_normal(self._noise.shape, np.float32)
        self._noise = correlation * self._noise + fresh_weight * fresh
        return self._noise


class Sampling:
    """Draws from the policy's own distribution."""

    def __init__(self, settings: Settings, agent: int, actions: Actions, rng: np.random.Generator) -> None:
        self._actions, self._rng = actions, rng

    def begin_episodes(self, columns: np.ndarray) -> None:
        pass

    def warm_up(self, observations: np.ndarray) -> np.ndarray:
        return self._actions.random(observations, self._rng)

    def around(self, outputs: np.ndarray, observations: np.ndarray, network: Network, share: float) -> np.ndarray:
        return network.sample(outputs, self._rng)
