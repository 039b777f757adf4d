"""How agents turn the actor's outputs into exploring actions."""

from typing import Protocol

import numpy as np

from d4pg.acting.network import Network
from d4pg.config.settings import Settings
from d4pg.envs.spaces import Actions

# Pushing one way for a while reaches states that jitter never does. But it also topples a body with many joints, and
# a learner that sees little else learns to crawl. So the correlation fades quickly with the number of actuators,
# and only one episode in this many has any.
_CORRELATED_EVERY, _CORRELATED_EVERY_IN_WARMUP = 4, 2


def noise_share(settings: Settings, episodes_per_agent: float, progress: float) -> float:
    """How much of NOISE_SCALE is left, when this share of the budget is spent."""
    decayed = max(settings.NOISE_FLOOR, settings.NOISE_DECAY**episodes_per_agent)
    return decayed * (1 + (settings.NOISE_END - 1) * progress)


class Exploration(Protocol):
    def begin_episode(self, column: int) -> None: ...

    def at_random(self) -> np.ndarray: ...

    def around(self, outputs: np.ndarray, network: Network, share: float) -> np.ndarray: ...


class Noise:
    """Gaussian noise. Every environment of the run has a scale of its own."""

    def __init__(self, settings: Settings, agent: int, actions: Actions, rng: np.random.Generator) -> None:
        self._rng = rng
        agents, count = settings.agents, settings.envs_per_agent
        rungs = np.linspace(-1, 1, agents * count) if agents * count > 1 else np.zeros(1)
        self._scales = (settings.NOISE_SCALE * settings.NOISE_SPREAD ** rungs[agent::agents, None]).astype(np.float32)
        self._noise = rng.standard_normal((count, actions.size), np.float32)
        self._correlation = np.float32(settings.NOISE_CORRELATION ** (actions.size**2))
        self._turns = np.arange(agent, agents * count, agents)[:, None] - 1

    def begin_episode(self, column: int) -> None:
        self._turns[column] += 1

    def at_random(self) -> np.ndarray:
        """White noise comes out close to uniform, and correlated noise close to the bounds."""
        correlation = self._correlations(_CORRELATED_EVERY_IN_WARMUP)
        return np.tanh(0.8 * self._advance(correlation) / np.sqrt(1 - correlation**2))

    def around(self, outputs: np.ndarray, network: Network, share: float) -> np.ndarray:
        noise = share * self._scales * self._advance(self._correlations(_CORRELATED_EVERY))
        return np.minimum(np.maximum(network.greedy(outputs) + noise, -1), 1)

    def _correlations(self, every: int) -> np.ndarray:
        return self._correlation * (self._turns % every == 0)

    def _advance(self, correlation: np.ndarray) -> np.ndarray:
        fresh = self._rng.standard_normal(self._noise.shape, np.float32)
        self._noise = correlation * self._noise + np.sqrt(1 - correlation**2) * fresh
        return self._noise


class Sampling:
    """Draws from the policy's own distribution."""

    def __init__(self, settings: Settings, agent: int, actions: Actions, rng: np.random.Generator) -> None:
        self._count, self._actions, self._rng = settings.envs_per_agent, actions, rng

    def begin_episode(self, column: int) -> None:
        pass

    def at_random(self) -> np.ndarray:
        return self._actions.random(self._count, self._rng)

    def around(self, outputs: np.ndarray, network: Network, share: float) -> np.ndarray:
        return network.sample(outputs, self._rng)
