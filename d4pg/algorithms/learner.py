"""What the main loop asks of a learner, and the part that all algorithms share."""

import abc
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, SupportsFloat

import numpy as np
import tensorflow as tf

from d4pg.acting.exploration import between
from d4pg.acting.jobs import Report
from d4pg.algorithms.algorithm import UpdateSchedule
from d4pg.config.settings import Settings
from d4pg.errors import Diverged, Refusal
from d4pg.files import Arrays, Json
from d4pg.networks import startup
from d4pg.policy.network import Network, Normaliser
from d4pg.policy.stored import StoredPolicy
from d4pg.policy.task import Task
from d4pg.replay.buffer import Replay
from d4pg.replay.statistics import Moments, Statistics
from d4pg.replay.transitions import RewardTerm, Rollout

_LEAST_INHERITED_STEPS = 20_000


class BaseLearner(abc.ABC):
    """Owns the networks, the statistics that scale their inputs, and the replay if there is one.

    Attributes:
        reward_terms: What is added to the simulator's rewards for learning. Without a replay, agents add them.
    """

    replay: Replay | None = None

    def __init__(self, settings: Settings, task: Task, schedule: UpdateSchedule) -> None:
        self.settings, self.task, self.schedule = settings, task, schedule
        self.rng = np.random.default_rng(settings.RANDOM_SEED)
        if settings.REPRODUCIBLE and startup.gpu():  # there, sums have no fixed order
            tf.config.experimental.enable_op_determinism()
        self.statistics = Statistics()
        self.discount = settings.discount
        self.reward_terms: list[RewardTerm] = []
        self._recorded: dict[str, list[float]] = defaultdict(list)

    @abc.abstractmethod
    def _store(self, agent: int, experience: Any) -> None: ...

    @abc.abstractmethod
    def can_update(self) -> bool: ...

    @abc.abstractmethod
    def update(self, count: int, progress: float) -> None:
        """`progress` is the share of the budget that is spent."""

    @abc.abstractmethod
    def acting_network(self) -> Network:
        """The network that agents collect experience with."""

    def policy_network(self) -> Network:
        """The network that is evaluated and saved."""
        return self.acting_network()

    def network_with_critic(self) -> Network:
        """`policy_network`, with a critic that values actions even if no policy file can hold it."""
        network = self.policy_network()
        if network.critic is None or self.replay is None:
            raise Refusal("This algorithm has no critic of actions that d4pg can read. Its Keras model is `critic`.")
        return network

    @abc.abstractmethod
    def variables(self) -> dict[str, list[tf.Variable]]:
        """All that TensorFlow holds. The names and the order are part of the checkpoint format."""

    @abc.abstractmethod
    def keras_models(self) -> dict[str, Any]:
        """The "actor" and the "critic" behind `policy_network`."""

    @abc.abstractmethod
    def summary(self) -> str: ...

    @property
    def steps_taken(self) -> int:
        return self.statistics.rewards.count

    def take(self, agent: int, report: Report) -> None:
        self.statistics += report.statistics
        if report.experience is not None:
            self._store(agent, report.experience)

    def start_from(self, policy: StoredPolicy) -> None:
        """Subclasses take its weights. Its normaliser counts for as many steps as it was made from."""
        observations = {
            name: Moments.giving(normaliser.mean, normaliser.scale, self.inherited_steps(policy))
            for name, normaliser in policy.network.normalisers.items()
            if normaliser.mean.shape
        }
        self.statistics = dataclasses.replace(self.statistics, observations=observations)

    def demonstrate(self, log: Rollout) -> None:
        raise NotImplementedError

    @staticmethod
    def inherited_steps(policy: StoredPolicy) -> int:
        return max(_LEAST_INHERITED_STEPS, int(policy.origin.get("env_steps", 0)))

    def replay_size(self) -> int:
        return 0 if self.replay is None else self.replay.steps

    def normalisers(self) -> dict[str, Normaliser]:
        observer = self.task.observer
        found = {name: Normaliser.fixed(1 / 255 if name in observer.cameras else 1) for name in observer.for_actor}
        found |= {name: Normaliser.fixed(1) for name in observer.for_critic}
        if self.settings.NORMALISE_OBSERVATIONS:
            for name, shape in observer.shapes(observer.measured).items():
                moments = self.statistics.observations.get(name, Moments(0, np.zeros(shape), np.zeros(shape)))
                found[name] = (moments.about_zero() if name in observer.zero_at_rest else moments).normaliser()
        return found

    def rates(self, progress: float) -> np.ndarray:
        """The actor's and the critic's learning rates, when this share of the budget is spent."""
        s = self.settings
        fraction = between(1, s.LEARNING_RATE_END, progress)
        return np.array([s.ACTOR_LEARNING_RATE * fraction, s.CRITIC_LEARNING_RATE * fraction], np.float32)

    def record(self, metrics: Mapping[str, SupportsFloat]) -> None:
        for name, value in metrics.items():
            number = float(value)
            if not np.isfinite(number):
                raise Diverged(f"{name} is {number}")
            self._recorded[name].append(number)

    def metrics(self) -> dict[str, float]:
        """Means since the last call."""
        recorded, self._recorded = self._recorded, defaultdict(list)
        return {name: float(np.mean(values)) for name, values in recorded.items()}

    def snapshot(self) -> tuple[Json, Iterable[tuple[str, np.ndarray]]]:
        """The whole state, as JSON and arrays. Training may go on while the arrays are being read."""
        arrays = {name: np.array(variable.numpy()) for name, variable in self._named_variables()}
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise Diverged(f"{name} is not finite")
        state = {
            "rng": self.rng.bit_generator.state,
            "statistics": self.statistics.to_json(),
            "discount": self.discount,
        }
        return state, itertools.chain(arrays.items(), () if self.replay is None else self.replay.snapshot("replay"))

    def restore(self, state: Json, archive: Arrays) -> None:
        self.rng.bit_generator.state = state["rng"]
        self.statistics, self.discount = Statistics.from_json(state["statistics"]), state["discount"]
        for name, variable in self._named_variables():
            variable.assign(archive[name])
        if self.replay is not None:
            self.replay.restore(archive, "replay")

    def _named_variables(self) -> list[tuple[str, tf.Variable]]:
        groups = self.variables().items()
        return [(f"{name}/{index}", variable) for name, group in groups for index, variable in enumerate(group)]
