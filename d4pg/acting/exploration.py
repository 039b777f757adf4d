"""How agents turn the actor's outputs into exploring actions."""

import math
from typing import Protocol

import numpy as np

from d4pg.acting.network import Network
from d4pg.config.settings import Settings
from d4pg.envs.spaces import Actions

# Pushing one way for a while reaches states that jitter never does.
_WARMUP_CORRELATION = 0.95


class Exploration(Protocol):
    def at_random(self) -> np.ndarray: ...

    def around(self, outputs: np.ndarray, network: Network, episodes: float) -> np.ndarray: ...


class Noise:
    """Gaussian noise, part of it correlated in time. Every environment of the run has a scale of its own."""

    def __init__(self, settings: Settings, agent: int, actions: Actions, rng: np.random.Generator) -> None:
        self._settings, self._rng = settings, rng
        agents, count = settings.agents, settings.envs_per_agent
        rungs = np.linspace(-1, 1, agents * count) if agents * count > 1 else np.zeros(1)
        self._scales = (settings.NOISE_SCALE * settings.NOISE_SPREAD ** rungs[agent::agents, None]).astype(np.float32)
        self._drift = rng.standard_normal((count, actions.size), np.float32)

    def at_random(self) -> np.ndarray:
        return np.clip(self._advance(_WARMUP_CORRELATION if self._settings.NOISE_CORRELATION else 0), -1, 1)

    def around(self, outputs: np.ndarray, network: Network, episodes: float) -> np.ndarray:
        s = self._settings
        noise = (self._advance(s.NOISE_CORRELATION) + self._white()) * math.sqrt(0.5)
        decay = max(s.NOISE_FLOOR, s.NOISE_DECAY**episodes)
        return np.minimum(np.maximum(network.greedy(outputs) + decay * self._scales * noise, -1), 1)

    def _advance(self, correlation: float) -> np.ndarray:
        self._drift = correlation * self._drift + math.sqrt(1 - correlation**2) * self._white()
        return self._drift

    def _white(self) -> np.ndarray:
        return self._rng.standard_normal(self._drift.shape, np.float32)


class Sampling:
    """Draws from the policy's own distribution."""

    def __init__(self, settings: Settings, agent: int, actions: Actions, rng: np.random.Generator) -> None:
        self._count, self._actions, self._rng = settings.envs_per_agent, actions, rng

    def at_random(self) -> np.ndarray:
        return self._actions.random(self._count, self._rng)

    def around(self, outputs: np.ndarray, network: Network, episodes: float) -> np.ndarray:
        return network.sample(outputs, self._rng)
