"""A learner's networks at one moment, as NumPy arrays. It works on batches, with actions in [-1, 1]."""

from dataclasses import dataclass, field

import numpy as np

from d4pg.acting import layers
from d4pg.acting.layers import Layer
from d4pg.errors import Diverged
from d4pg.experience.statistics import Normaliser


@dataclass(frozen=True)
class Network:
    head: str  # what the actor's outputs are: "deterministic" (before tanh), "gaussian" (means) or "categorical"
    normaliser: Normaliser
    trunk: list[Layer]  # shared by actor and critic; empty for plain vectors
    actor: list[Layer]
    critic: list[Layer] = field(default_factory=list)
    lstm: tuple[np.ndarray, ...] = ()  # follows the trunk
    log_std: np.ndarray | None = None  # of a Gaussian head
    support: np.ndarray | None = None  # a distributional critic's atoms, in the task's reward units
    value_unit: float = 1.0  # any other critic's output, in the same

    def checked(self) -> "Network":
        """Itself, if its weights are finite: no simulator should ever be sent a NaN."""
        arrays = [array for layer in self.trunk + self.actor + self.critic for array in layer.arrays]
        if not all(
            np.isfinite(array).all() for array in [*arrays, *self.lstm, 0 if self.log_std is None else self.log_std]
        ):
            raise Diverged("its weights are not finite")
        return self

    def blank_memory(self, count: int) -> np.ndarray:
        return np.zeros((count, 2 * len(self.lstm[1]) if self.lstm else 0), np.float32)

    def features(self, observations: np.ndarray, memory: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Also returns the memory after this step."""
        features = layers.apply(self.trunk, self.normaliser(observations))
        return layers.lstm(self.lstm, features, memory) if self.lstm else (features, memory)

    def outputs(self, features: np.ndarray) -> np.ndarray:
        return layers.apply(self.actor, features)

    def greedy(self, outputs: np.ndarray) -> np.ndarray:
        if self.head == "categorical":
            return outputs.argmax(-1)
        return np.tanh(outputs) if self.head == "deterministic" else np.clip(outputs, -1, 1)

    def sample(self, outputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if self.head == "categorical":
            return (outputs + rng.gumbel(size=outputs.shape)).argmax(-1)
        if self.log_std is None:
            return self.greedy(outputs)
        return outputs + np.exp(self.log_std) * rng.standard_normal(outputs.shape, np.float32)

    def distribution(self, features: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The probability of each return in `support`."""
        return layers.softmax(layers.apply(self.critic, np.concatenate([features, actions], -1)))

    def value(self, features: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The expected discounted return: of the action if the critic knows actions, else of the state."""
        if self.support is not None:
            return self.distribution(features, actions) @ self.support
        values = layers.apply(self.critic, features) * self.value_unit
        return values[:, 0] if values.shape[1] == 1 else values[np.arange(len(values)), actions]
