"""What the main loop asks of a learner, and the part that all algorithms share."""

import abc
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from d4pg.acting.network import Network
from d4pg.config.settings import Settings
from d4pg.envs.task import Task
from d4pg.errors import Diverged
from d4pg.experience.limiter import Pace
from d4pg.experience.replay import Replay
from d4pg.experience.statistics import Normaliser, Statistics
from d4pg.files import Archive
from d4pg.records import Report


def compiled(function: Callable[..., Any], task: Task) -> Any:
    """With XLA, except for convolutions on a CPU, where TensorFlow's own kernels are several times faster."""
    use_xla = not task.observer().is_image or bool(tf.config.get_visible_devices("GPU"))
    return tf.function(function, jit_compile=use_xla, autograph=False)


class Learner(abc.ABC):
    replay: Replay | None = None

    def __init__(self, settings: Settings, task: Task, pace: Pace) -> None:
        self.settings, self.task, self.pace = settings, task, pace
        self.rng = np.random.default_rng(settings.RANDOM_SEED)
        if settings.REPRODUCIBLE and tf.config.get_visible_devices("GPU"):  # there, sums have no fixed order
            tf.config.experimental.enable_op_determinism()
        observer = task.observer()
        self._is_image = observer.is_image
        self.statistics = Statistics.empty(observer.shape)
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
        """For agents."""

    def policy_network(self) -> Network:
        """To evaluate and to keep."""
        return self.acting_network()

    @abc.abstractmethod
    def variables(self) -> dict[str, list[tf.Variable]]:
        """All that TensorFlow holds. The names and the order are part of the checkpoint format."""

    @abc.abstractmethod
    def summary(self) -> str: ...

    def take(self, agent: int, report: Report) -> None:
        self.statistics += report.statistics
        if report.experience is not None:
            self._store(agent, report.experience)

    def replay_size(self) -> int:
        return 0 if self.replay is None else self.replay.steps

    def normaliser(self) -> Normaliser:
        if self._is_image:
            return Normaliser.fixed(1 / 255)
        return self.statistics.normaliser() if self.settings.NORMALISE_OBSERVATIONS else Normaliser.fixed(1)

    def rates(self, progress: float) -> np.ndarray:
        """The actor's and the critic's."""
        s = self.settings
        fraction = 1 + (s.LEARNING_RATE_END - 1) * progress
        return np.array([s.ACTOR_LEARNING_RATE * fraction, s.CRITIC_LEARNING_RATE * fraction], np.float32)

    def record(self, metrics: dict[str, Any]) -> None:
        for name, value in metrics.items():
            number = float(value)
            if not np.isfinite(number):
                raise Diverged(f"{name} is {number}")
            self._recorded[name].append(number)

    def metrics(self) -> dict[str, float]:
        """Means since the last call."""
        recorded, self._recorded = self._recorded, defaultdict(list)
        return {name: float(np.mean(values)) for name, values in recorded.items()}

    def snapshot(self) -> tuple[dict[str, Any], Iterable[tuple[str, np.ndarray]]]:
        """The whole state, as JSON and arrays. Training may go on while the arrays are being read."""
        arrays = {name: variable.numpy() for name, variable in self._named_variables()}
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise Diverged(f"{name} is not finite")
        state = {"rng": self.rng.bit_generator.state, "statistics": self.statistics.to_json()}
        return state, itertools.chain(arrays.items(), () if self.replay is None else self.replay.snapshot())

    def restore(self, state: dict[str, Any], archive: Archive) -> None:
        self.rng.bit_generator.state = state["rng"]
        self.statistics = Statistics.from_json(state["statistics"])
        for name, variable in self._named_variables():
            variable.assign(archive[name])
        if self.replay is not None:
            self.replay.restore(archive)

    def _named_variables(self) -> list[tuple[str, tf.Variable]]:
        groups = self.variables().items()
        return [(f"{name}/{index}", variable) for name, group in groups for index, variable in enumerate(group)]
