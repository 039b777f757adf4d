"""A learner's networks at one moment, as graphs. It works on batches of encoded observations."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from d4pg.errors import Diverged
from d4pg.policy.actions import MASKED_LOGIT, Actions
from d4pg.policy.graph import Graph, softmax


class Normaliser(NamedTuple):
    """(x - mean) * scale, clipped at plus and minus `limit`. A scale of 0 hides a number that has never varied."""

    mean: np.ndarray
    scale: np.ndarray
    limit: np.ndarray

    @classmethod
    def fixed(cls, scale: float) -> "Normaliser":
        """One that only multiplies by `scale`."""
        return cls(*(np.array(value, np.float32) for value in (0, scale, np.finfo(np.float32).max)))

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum((observations - self.mean) * self.scale, -self.limit), self.limit)


@dataclass(frozen=True)
class Network:
    """The actor and the critic, with what they share.

    `observations` are [batch] records of `Observer.dtype`, `memory` is the LSTM's state as [batch, size], and `actions`
    are the network's own: [batch, actions.size], from -1 to 1 or one-hot.
    """

    actions: Actions
    normalisers: dict[str, Normaliser]  # for each field of the observation that a graph takes
    trunk: Graph  # from what the actor may see to the features, which the critic shares
    actor: Graph
    # It takes the features, its private fields, and a deterministic actor's action. None if no graph can hold it.
    critic: Graph | None = None
    lstm: Graph | None = None  # follows the trunk
    log_std: np.ndarray | None = None  # of a stochastic actor; a deterministic one's outputs go through tanh
    support: np.ndarray | None = None  # a categorical critic's atoms, in the task's reward units
    value_unit: float = 1.0  # any other critic's output (a value, or quantiles of it), in the same units

    @property
    def deterministic(self) -> bool:
        return self.log_std is None

    def graphs(self) -> dict[str, Graph]:
        """The graphs that are present, by name, in the order of a learner's variables."""
        named = {"trunk": self.trunk, "lstm": self.lstm, "actor": self.actor, "critic": self.critic}
        return {name: graph for name, graph in named.items() if graph is not None}

    def checked(self) -> "Network":
        """Itself, if its weights are finite: no simulator should ever be sent a NaN."""
        arrays = [array for graph in self.graphs().values() for array in graph.weights]
        if not all(np.isfinite(array).all() for array in [*arrays, 0 if self.log_std is None else self.log_std]):
            raise Diverged("its weights are not finite")
        return self

    def blank_memory(self, count: int) -> np.ndarray:
        """The memory with which `count` episodes start. Without an LSTM it has no columns."""
        return np.zeros((count, self.lstm.inputs["memory"][0] if self.lstm else 0), np.float32)

    def features(self, observations: Any, memory: Any) -> tuple[np.ndarray, np.ndarray]:
        """The [batch, size] input of the actor and the critic, and the memory after this step. It takes symbols too."""
        features = self.trunk(*[self.normalisers[name](observations[name]) for name in self.trunk.inputs])
        if self.lstm is None:
            return features, memory
        memory = self.lstm(features, memory)
        return memory[:, : memory.shape[1] // 2], memory

    def outputs(self, features: np.ndarray, observations: Any) -> np.ndarray:
        """The actor's last layer, with a huge negative logit for each masked option."""
        outputs = self.actor(features)
        return np.where(observations["mask"], outputs, MASKED_LOGIT) if self.actions.choices else outputs

    def greedy(self, outputs: np.ndarray) -> np.ndarray:
        """The actions without noise."""
        return self.actions.by_head(lambda head, part: head.greedy(part, self.log_std is None), outputs)

    def sample(self, outputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Actions drawn from a stochastic actor's distribution, or a deterministic actor's own."""
        if self.log_std is None:
            return self.greedy(outputs)
        return self.actions.by_head(lambda head, part, spread: head.sample(part, spread, rng), outputs, self.log_std)

    def act(self, observations: np.ndarray, memory: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The actions without noise, and the memory after this step. It takes symbols too."""
        features, memory = self.features(observations, memory)
        return self.greedy(self.outputs(features, observations)), memory

    def return_distribution(
        self, features: np.ndarray, observations: np.ndarray, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """The possible returns of these actions and their probabilities, both [batch, atoms].

        None unless the critic is categorical or of quantiles.
        """
        if self.critic is None or not self.deterministic:
            return None
        outputs = self._critic_outputs(features, observations, actions)
        if self.support is not None:
            return np.broadcast_to(self.support, outputs.shape), softmax(outputs)
        quantiles = np.sort(outputs * self.value_unit, -1)
        return (quantiles, np.full(outputs.shape, 1 / outputs.shape[1])) if outputs.shape[1] > 1 else None

    def value(self, features: np.ndarray, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The expected discounted return: of the action if the critic knows actions, else of the state."""
        if self.deterministic:
            outputs = self._critic_outputs(features, observations, actions)
            return outputs.mean(-1) * self.value_unit if self.support is None else softmax(outputs) @ self.support
        values = self._critic_outputs(features, observations) * self.value_unit
        return values[:, 0] if values.shape[1] == 1 else (values * actions).sum(1)

    def greedy_value(self, observations: np.ndarray, memory: np.ndarray) -> np.ndarray:
        """`value` of the actions without noise."""
        features, _ = self.features(observations, memory)
        return self.value(features, observations, self.greedy(self.outputs(features, observations)))

    def _critic_outputs(self, features: np.ndarray, observations: np.ndarray, *actions: np.ndarray) -> np.ndarray:
        assert self.critic is not None
        names = [name for name in self.normalisers if name not in self.trunk.inputs]
        critic_only = [self.normalisers[name](observations[name]) for name in names]
        return self.critic(np.concatenate([features, *critic_only, *actions], -1))
