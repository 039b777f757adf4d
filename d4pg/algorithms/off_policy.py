"""Learning from a prioritised replay of N-step transitions: drawing batches, and the compiled loop over them."""

import abc
import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from d4pg.acting.exploration import between
from d4pg.acting.jobs import Report
from d4pg.algorithms.algorithm import UpdateSchedule
from d4pg.algorithms.learner import BaseLearner
from d4pg.config.settings import Settings
from d4pg.files import Arrays, Json
from d4pg.networks.builder import normalise
from d4pg.networks.compiling import compiled
from d4pg.policy.network import Normaliser
from d4pg.policy.task import Task
from d4pg.replay.buffer import Layout, Replay
from d4pg.replay.statistics import RolloutStatistics
from d4pg.replay.transitions import NStepAdder, Rollout, bootstrap_observations, discounted, is_taken, joined

_MOST_LOGGED_WEIGHT = 2000  # steps: a long log of a plant at rest must not outweigh the simulator in the normaliser


class Batch(NamedTuple):
    """B transitions (s, a, r, s'), each over one step or over N, as tensors. Observations are normalised."""

    observations: Any  # s: [B, features]
    actions: Any  # a: [B, actions], in half ranges or one-hot
    rewards: Any  # r: [B], the discounted sum over the steps
    discounts: Any  # [B], of the value of s': the discount to the power of the steps, or 0 after a termination
    next_observations: Any  # s': [B, features]
    weights: Any  # [B], for importance sampling
    extras: dict[str, Any]  # whatever else a part of the learner has asked for, by name


class Sample(NamedTuple):
    """The transitions of one compiled call, in NumPy. Arrays start with [updates, B]."""

    rows: np.ndarray  # as the replay stores them; each batch begins with those from DEMONSTRATIONS
    indices: np.ndarray  # [updates, fewer than B with DEMONSTRATIONS]: where the last rows lie in the replay
    weights: np.ndarray
    is_n_step: np.ndarray  # the row is read over all its steps, and not over its first alone
    rewards: np.ndarray  # as in a Batch, in float64
    discounts: np.ndarray


class OffPolicyLearner(BaseLearner):
    """A subclass gives `step`, which is one update, and its networks.

    Attributes:
        n_step_share: The share of each batch that is read over N steps.
        logged_share: The share of each batch that comes from DEMONSTRATIONS.
    """

    replay: Replay

    def __init__(self, settings: Settings, task: Task, schedule: UpdateSchedule, layout: Layout) -> None:
        super().__init__(settings, task, schedule)
        assert settings.REPLAY_MEM_SIZE is not None
        self.replay = Replay(layout, settings.REPLAY_MEM_SIZE, settings.PRIORITY_ALPHA, settings.PRIORITY_EPSILON)
        self.n_step_share = 1.0
        self.logged_share = 0.0
        self._layout = layout
        self._demonstrations: Replay | None = None
        self._run_updates = compiled(self._updates, task)
        self._result_shapes: dict[str, tuple[int, ...]] = {}  # of what `step` returns; tracing it finds them

    @abc.abstractmethod
    def step(self, batch: Batch) -> dict[str, tf.Tensor]:
        """One update, which is compiled. The batch's observations are still dicts, with a tensor for each field.

        Returns numbers by name. "priorities", [B], become the rows' new priorities.
        """

    def extras(self, sample: Sample, progress: float) -> dict[str, Any]:
        """Further arrays for `Batch.extras`: each starts with [updates], or is one number for all of them."""
        return {}

    def digest(self, sample: Sample, results: dict[str, np.ndarray]) -> None:
        """Takes in what `step` returned, with [updates] as the first axis. By default each number's mean is logged."""
        self.record({name: values.mean() for name, values in results.items() if values.ndim == 1})

    def take(self, agent: int, report: Report) -> None:
        super().take(agent, report)
        if report.hindsight is not None:
            self.replay.add(agent, report.hindsight)

    def can_update(self) -> bool:
        return bool(len(self.replay) or self._demonstrations)

    def update(self, count: int, progress: float) -> None:
        beta = between(self.settings.PRIORITY_BETA_START, self.settings.PRIORITY_BETA_END, progress)
        sample = self.sample(beta)
        table = self._run_updates(self.batches(sample, progress), np.array(count, np.int32), self.normalisers())
        results = self._by_name(table.numpy()[:count])
        self.digest(sample, results)  # first, since it stops a run whose numbers are not finite
        if "priorities" in results:
            priorities = np.maximum(results["priorities"], 0)
            self.record({"priority/max": priorities.max(), "priority/mean": priorities.mean(), "priority/beta": beta})
            if replayed := sample.indices.shape[1]:
                is_whole = sample.weights[:count, -replayed:] > 0  # its images have not been overwritten
                self.replay.prioritise(sample.indices[:count], priorities[:, -replayed:] * is_whole)

    def sample(self, beta: float) -> Sample:
        """Rows for a whole compiled call, whose shapes never change. `beta` is the importance weights' exponent."""
        count, size = self.schedule.updates_per_call, self.settings.BATCH_SIZE
        logged = 0
        if self._demonstrations is not None:
            logged = round(self.logged_share * size) if len(self.replay) else size
        indices, weights = np.zeros((count, 0), int), np.zeros((count, 0), np.float32)
        if logged < size:
            indices, weights = self.replay.sample(count, size - logged, beta, self.rng)
        rows = self.replay.rows(indices)  # a copy
        if self._demonstrations is not None:
            logged_rows = self._demonstrations.rows(self.rng.integers(len(self._demonstrations), size=(logged, count)))
            rows = np.ascontiguousarray(joined([logged_rows, np.ascontiguousarray(rows.T)]).T)
            weights = np.hstack([np.ones((count, logged), np.float32), weights])
        for term in self.reward_terms:
            rows["rewards"] += term(rows, is_taken(rows), self.statistics.reward_unit())
        is_n_step = self.rng.random(rows.shape, np.float32) < self.n_step_share
        rewards, discounts = discounted(rows, is_n_step, self.discount)
        return Sample(rows, indices, weights * self.replay.kept(rows["observations"]), is_n_step, rewards, discounts)

    def batches(self, sample: Sample, progress: float) -> Batch:
        """The arrays that go to TensorFlow, with [updates] as their first axis."""
        return Batch(
            observations=self.replay.unpack(sample.rows["observations"]),
            actions=sample.rows["actions"],
            rewards=sample.rewards.astype(np.float32),
            discounts=sample.discounts.astype(np.float32),
            next_observations=self.replay.unpack(bootstrap_observations(sample.rows, sample.is_n_step)),
            weights=sample.weights,
            extras=tf.nest.map_structure(_as_float32, self.extras(sample, progress)),
        )

    def _updates(self, batches: Batch, count: tf.Tensor, normalisers: dict[str, Normaliser]) -> tf.Tensor:
        """Makes one update on each of the first `count` batches. Returns a row of results for each."""

        def one_update(index: tf.Tensor, table: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
            raw = tf.nest.map_structure(lambda array: array[index] if array.shape.rank else array, batches)
            batch = raw._replace(
                observations=normalise(raw.observations, normalisers),
                next_observations=normalise(raw.next_observations, normalisers),
                extras=raw.extras | {"raw": raw, "normalisers": normalisers},
            )
            results = {name: tf.cast(value, tf.float32) for name, value in self.step(batch).items()}
            self._result_shapes = {name: tuple(value.shape) for name, value in results.items()}
            row = tf.concat([tf.zeros(1), *(tf.reshape(value, [-1]) for value in results.values())], 0)  # never empty
            return index + 1, table.write(index, row)

        table = tf.TensorArray(tf.float32, size=self.schedule.updates_per_call)
        _, table = tf.while_loop(lambda index, _: index < count, one_update, (0, table), parallel_iterations=1)
        return table.stack()

    def _by_name(self, table: np.ndarray) -> dict[str, np.ndarray]:
        """Splits the rows of `_updates` into the results of `step`."""
        results, start = {}, 1
        for name, shape in self._result_shapes.items():
            stop = start + int(np.prod(shape))
            results[name] = table[:, start:stop].reshape(len(table), *shape)
            start = stop
        return results

    def demonstrate(self, log: Rollout) -> None:
        """Keeps DEMONSTRATIONS in a replay of their own, where they are never overwritten."""
        statistics, _ = RolloutStatistics(self.task.observer, "DEMONSTRATIONS")(log, self.discount)
        moments = {name: part.weighing_at_most(_MOST_LOGGED_WEIGHT) for name, part in statistics.observations.items()}
        self.statistics += dataclasses.replace(statistics, observations=moments)
        rows = NStepAdder(self.settings.stored_steps)(log)
        self._demonstrations = Replay(self._layout, len(rows))
        self._demonstrations.add(0, rows)

    def snapshot(self) -> tuple[Json, Iterable[tuple[str, np.ndarray]]]:
        state, arrays = super().snapshot()
        if self._demonstrations is not None:
            size = ("demonstrations/size", np.array(len(self._demonstrations)))
            arrays = itertools.chain(arrays, [size], self._demonstrations.snapshot("demonstrations"))
        return state, arrays

    def restore(self, state: Json, archive: Arrays) -> None:
        super().restore(state, archive)
        if self.settings.DEMONSTRATIONS is not None:
            self._demonstrations = Replay(self._layout, int(archive["demonstrations/size"]))
            self._demonstrations.restore(archive, "demonstrations")

    def _store(self, agent: int, experience: Any) -> None:
        indices = self.replay.add(agent, experience)
        for term in self.reward_terms:
            term.observe(self.replay.rows(indices))


def _as_float32(value: object) -> np.ndarray:
    """Floating-point numbers become float32. Images and masks keep their types."""
    array = np.asarray(value)
    return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array
