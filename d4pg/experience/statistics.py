"""Running statistics of observations and rewards: what the normaliser and the support are made from."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from d4pg.records import Rollout

_CLIP = 10.0  # standard deviations


class Normaliser(NamedTuple):
    mean: np.ndarray
    scale: np.ndarray
    limit: np.ndarray

    @classmethod
    def fixed(cls, scale: float) -> "Normaliser":
        return cls(*(np.array(value, np.float32) for value in (0, scale, np.finfo(np.float32).max)))

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum((observations - self.mean) * self.scale, -self.limit), self.limit)


@dataclass(frozen=True)
class Moments:
    count: int
    mean: np.ndarray
    squares: np.ndarray  # summed squared distance from the mean

    @classmethod
    def of(cls, samples: np.ndarray) -> "Moments":
        samples = samples.astype(np.float64)
        mean = samples.sum(0) / max(1, len(samples))
        return cls(len(samples), mean, np.square(samples - mean).sum(0))

    def __add__(self, other: "Moments") -> "Moments":
        if not (self.count and other.count):
            return self if self.count else other
        count, gap = self.count + other.count, other.mean - self.mean
        share = other.count / count
        return Moments(count, self.mean + gap * share, self.squares + other.squares + gap**2 * self.count * share)

    def inverse_deviation(self) -> np.ndarray:
        """Zero for what has never varied. There is no epsilon, which would depend on the units."""
        deviation = np.sqrt(self.squares / max(1, self.count))
        varies = deviation > np.maximum(1e-9 * np.abs(self.mean), 1e-18)
        return np.divide(1, deviation, out=np.zeros_like(deviation), where=varies)


@dataclass(frozen=True)
class Statistics:
    observations: Moments  # of no features at all for images
    returns: Moments  # of the running discounted return
    lowest: np.ndarray  # reward and running return, with zero counted as seen
    highest: np.ndarray

    @classmethod
    def empty(cls, observation_shape: tuple[int, ...]) -> "Statistics":
        features = observation_shape[0] if len(observation_shape) == 1 else 0
        return cls(Moments.of(np.zeros((0, features))), Moments.of(np.zeros((0, 1))), np.zeros(2), np.zeros(2))

    @classmethod
    def of(cls, rollout: Rollout) -> "Statistics":
        valid = rollout.valid
        features = rollout.observations[valid] if rollout.observations.ndim == 3 else np.zeros((0, 0))
        both = np.array([rollout.rewards[valid], rollout.running_returns[valid]], np.float64)
        return cls(Moments.of(features), Moments.of(both[1, :, None]), both.min(1, initial=0), both.max(1, initial=0))

    def __add__(self, other: "Statistics") -> "Statistics":
        return Statistics(
            self.observations + other.observations,
            self.returns + other.returns,
            np.minimum(self.lowest, other.lowest),
            np.maximum(self.highest, other.highest),
        )

    def normaliser(self) -> Normaliser:
        moments = self.observations
        return Normaliser(*(np.array(part, np.float32) for part in (moments.mean, moments.inverse_deviation(), _CLIP)))

    def reward_scale(self) -> float:
        """What brings discounted returns to a spread of about 1."""
        largest = max(-self.lowest[1], self.highest[1])
        return float(self.returns.inverse_deviation()[0]) or (float(1 / largest) if largest else 1.0)

    def to_json(self) -> dict[str, list]:
        moments = {"observations": self.observations, "returns": self.returns}
        stored = {name: [part.count, part.mean.tolist(), part.squares.tolist()] for name, part in moments.items()}
        return {**stored, "lowest": self.lowest.tolist(), "highest": self.highest.tolist()}

    @classmethod
    def from_json(cls, stored: dict[str, list]) -> "Statistics":
        observations, returns = (
            Moments(count, np.array(mean), np.array(squares))
            for count, mean, squares in (stored["observations"], stored["returns"])
        )
        return cls(observations, returns, np.array(stored["lowest"]), np.array(stored["highest"]))
