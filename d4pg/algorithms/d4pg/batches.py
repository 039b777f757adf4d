"""What D4PG learns from: the prioritized replay, and demonstrations that are never overwritten."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from d4pg.algorithms.d4pg.config import D4PGConfig
from d4pg.algorithms.d4pg.spec import SPEC
from d4pg.config.settings import Settings
from d4pg.files import Arrays
from d4pg.policy.task import Task
from d4pg.replay.buffer import Replay
from d4pg.replay.transitions import bootstrap_observations, discounted, joined

PAIRED_EVERY = 4  # one row in this many brings its next observation, from which the change of action is found
_LEAST_CLONED_SHARE = 0.1  # of a batch; with fewer targets, the cloning loss fades and their weights stop growing


class Batch(NamedTuple):
    """Transitions (s, a, r, s') of one step or of n. B is the batch and C the columns of an action.

    Outside the compiled update's loop, each array has the number of updates as an axis before B.
    """

    observations: dict[str, Any]  # s, by field: [B, ...]
    actions: Any  # a: [B, C]
    rewards: Any  # [B], the discounted sum over the steps
    discounts: Any  # [B], of the value of s': discount ** steps, or 0 after a termination
    bootstrap_observations: dict[str, Any]  # s', by field: [B, ...]
    weights: Any  # [B], for importance sampling
    later_steps: Any  # [B], the discounted number of actions after a, up to the one in s'
    next_observations: dict[str, Any] | None  # one step after s, by field: [B / PAIRED_EVERY, ...]
    rival_draws: Any | None  # [B, C], uniform: the highest picks the option that is compared with the chosen one
    cloning_targets: Any | None  # [B, C], the controller's or the log's action
    cloning_weights: Any | None  # [B], zero where there is no such action


class Sample(NamedTuple):
    """Rows for several updates. Each batch begins with its logged rows, and ends with those from the replay."""

    rows: np.ndarray  # [updates, B]
    weights: np.ndarray  # [updates, B]
    indices: np.ndarray  # [updates, rows from the replay]


class BatchSource:
    def __init__(self, settings: Settings, config: D4PGConfig, task: Task, clones: bool) -> None:
        assert settings.REPLAY_MEM_SIZE is not None
        self._batch_size, self._task, self._clones = config.batch_size, task, clones
        self._layout, self._expects_logs = SPEC.replay_layout(settings, task), settings.DEMONSTRATIONS is not None
        self.replay = Replay(self._layout, settings.REPLAY_MEM_SIZE, settings.PRIORITY_ALPHA, settings.PRIORITY_EPSILON)
        self._logs: Replay | None = None
        charges_change = bool(config.smoothness or config.travel_budget) and task.actions.is_continuous.any()
        self._needs_pairs = charges_change and "last_action" not in task.observer.fields

    def has_rows(self) -> bool:
        return bool(len(self.replay) or self._logs)

    def demonstrate(self, rows: np.ndarray) -> None:
        self._logs = Replay(self._layout, len(rows))
        self._logs.add(0, rows)

    def sample(self, count: int, beta: float, logged_share: float, rng: np.random.Generator) -> Sample:
        """Rows for `count` updates. `beta` is the exponent of the importance weights."""
        size = self._batch_size
        logged = 0 if self._logs is None else round(logged_share * size) if len(self.replay) else size
        indices, weights = np.zeros((count, 0), int), np.zeros((count, 0), np.float32)
        if logged < size:
            indices, weights = self.replay.sample(count, size - logged, beta, rng)
        rows = self.replay.rows(indices)
        if self._logs is not None:
            logged_rows = self._logs.rows(rng.integers(len(self._logs), size=(logged, count)))
            rows = np.ascontiguousarray(joined([logged_rows, np.ascontiguousarray(rows.T)]).T)
            weights = np.hstack([np.ones((count, logged), np.float32), weights])
        return Sample(rows, weights * self.replay.kept(rows["observations"]), indices)

    def batches(self, sample: Sample, n_step_share: float, discount: float, rng: np.random.Generator) -> Batch:
        """Reads a random `n_step_share` of the rows over all their steps, and the others over one."""
        rows, unpack = sample.rows, self.replay.unpack
        is_n_step = rng.random(rows.shape, np.float32) < n_step_share
        rewards, discounts, later_steps = discounted(rows, is_n_step, discount)
        cloning_targets, cloning_weights = self._cloning(sample) if self._clones else (None, None)
        return Batch(
            observations=unpack(rows["observations"]),
            actions=rows["actions"],
            rewards=rewards,
            discounts=discounts,
            bootstrap_observations=unpack(bootstrap_observations(rows, is_n_step)),
            weights=sample.weights,
            later_steps=later_steps,
            next_observations=unpack(rows["next_observations"][:, ::PAIRED_EVERY]) if self._needs_pairs else None,
            rival_draws=rng.random(rows["actions"].shape, np.float32) if self._task.actions.choices else None,
            cloning_targets=cloning_targets,
            cloning_weights=cloning_weights,
        )

    def prioritise(self, sample: Sample, errors: np.ndarray) -> None:
        """`errors` are [updates, B], for the first of the sample's batches."""
        if replayed := sample.indices.shape[1]:
            is_whole = sample.weights[: len(errors), -replayed:] > 0  # its images have not been overwritten
            self.replay.prioritise(sample.indices[: len(errors)], errors[:, -replayed:] * is_whole)

    def snapshot(self) -> Iterable[tuple[str, np.ndarray]]:
        """Arrays that store the demonstrations in a checkpoint."""
        if self._logs is None:
            return ()
        size = ("demonstrations/size", np.array(len(self._logs)))
        return itertools.chain([size], self._logs.snapshot("demonstrations"))

    def restore(self, arrays: Arrays) -> None:
        if self._expects_logs:
            self._logs = Replay(self._layout, int(arrays["demonstrations/size"]))
            self._logs.restore(arrays, "demonstrations")

    def _cloning(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        """The action that the actor should imitate in each row, and each row's weight in the cloning loss."""
        task, logged = self._task, self._batch_size - sample.indices.shape[1]
        targets, has_target = sample.rows["actions"].copy(), np.zeros(sample.rows.shape, bool)
        has_target[:, :logged] = True
        if task.preprocessing.has_controller:
            observations = sample.rows["observations"][:, logged:]
            targets[:, logged:] = task.actions.asking_for(observations["suggestion"], observations)
            # The field is blank where the controller was not asked. Under RESIDUAL it always is.
            has_target[:, logged:] = observations["suggestion"].any(-1) | (task.actions.residual is not None)
        share = has_target.mean(1, keepdims=True, dtype=np.float32)
        return targets, has_target / np.maximum(share, np.float32(_LEAST_CLONED_SHARE))
