"""PPO (Schulman et al. 2017), with the clipped objective or the adaptive KL penalty.

The objectives take tensors of one shape, with a number for each step.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from d4pg.algorithms.algorithm import UpdateSchedule
from d4pg.algorithms.stochastic import StochasticLearner, masked_mean, value_loss
from d4pg.config.settings import Settings
from d4pg.networks.compiling import compiled
from d4pg.policy.network import Normaliser
from d4pg.policy.task import Task
from d4pg.replay.buffer import fields_of
from d4pg.replay.sequences import AdvantageBatch, Estimates, cut
from d4pg.replay.transitions import joined, padded

_LARGEST_LOG_RATIO = 20.0  # so that no ratio overflows
_METRICS = ("loss/actor", "loss/critic", "policy/entropy", "policy/kl", "policy/clipped_share")
_PENALTY_RANGE = (1e-4, 1e4)


def probability_ratios(log_probs: tf.Tensor, old_log_probs: tf.Tensor) -> tf.Tensor:
    """Each action's probability under the present policy, over that under the policy that took it."""
    return tf.exp(tf.minimum(log_probs - old_log_probs, _LARGEST_LOG_RATIO))


def clipped_surrogate_loss(ratios: tf.Tensor, advantages: tf.Tensor, clip_range: float) -> tf.Tensor:
    """Equation 7, negated: there is nothing to gain from moving a ratio more than `clip_range` from 1."""
    return -tf.minimum(ratios * advantages, tf.clip_by_value(ratios, 1 - clip_range, 1 + clip_range) * advantages)


def kl_penalised_loss(ratios: tf.Tensor, advantages: tf.Tensor, kl: tf.Tensor, penalty: tf.Tensor) -> tf.Tensor:
    """Equation 8, negated. `kl` is KL(old policy || present policy), and the scalar `penalty` is the paper's beta."""
    return penalty * kl - ratios * advantages


class OldPolicy(NamedTuple):
    """What it takes, beside a batch's `outputs`, to rebuild the policy that acted."""

    normalisers: dict[str, Normaliser]  # as the agents had them: the statistics have moved on since
    log_std: Any


class PolicyOnBatch(NamedTuple):
    """The present networks on a batch, beside the policy that acted. Each field is [time, sequences]."""

    values: tf.Tensor
    entropy: tf.Tensor
    ratios: tf.Tensor
    kl: tf.Tensor


class PPOLearner(StochasticLearner):
    """One update is several epochs of minibatch steps on the rollout that the agents have just gathered.

    A rollout is held as [sequences, time], so that a minibatch is a gather; `_time_first` turns it for the networks.
    """

    def __init__(self, settings: Settings, task: Task, schedule: UpdateSchedule, layout: None) -> None:
        super().__init__(settings, task, schedule)
        self._sequence_length = settings.SEQUENCE_LENGTH if settings.RECURRENT else 1
        self.kl_penalty = tf.Variable(1.0)
        self._run_epoch, self._measure_change = compiled(self._epoch, task), compiled(self._policy_change, task)

    def update(self, count: int, progress: float) -> None:
        s = self.settings
        arrived, self._arrived = self._arrived, []
        rollout, old = self._sequences(arrived), OldPolicy(arrived[0].normalisers, self.model.log_std.numpy())
        sequences = int(rollout.valid.shape[0])
        batch_size = min(sequences, max(1, s.BATCH_SIZE // self._sequence_length))
        _, ratio_error = self._measure_change(tf.nest.map_structure(lambda field: field[:batch_size], rollout), old)
        self.record({"policy/first_ratio_error": ratio_error})
        for _ in range(s.NUM_EPOCHS):
            minibatches = self.rng.permutation(sequences)[: sequences - sequences % batch_size].reshape(-1, batch_size)
            metrics = self._run_epoch(rollout, minibatches, old, self.rates(progress)).numpy()
            self.record(dict(zip(_METRICS, metrics, strict=True)))
            if s.PPO_OBJECTIVE == "kl":
                kl = float(self._measure_change(rollout, old)[0])
                if kl > s.KL_STOP * s.KL_TARGET:
                    break
        if s.PPO_OBJECTIVE == "kl":
            self.adapt_penalty(kl)

    def adapt_penalty(self, kl: float) -> None:
        """Raises the penalty after an update whose `kl` was too large, and lowers it after one too small."""
        s, penalty = self.settings, float(self.kl_penalty.numpy())
        if kl > s.KL_TARGET * s.KL_BAND:
            penalty *= s.KL_MULTIPLIER
        elif kl < s.KL_TARGET / s.KL_BAND:
            penalty /= s.KL_MULTIPLIER
        self.kl_penalty.assign(np.clip(penalty, *_PENALTY_RANGE))
        self.record({"policy/kl_penalty": self.kl_penalty.numpy()})

    def variables(self) -> dict[str, list[tf.Variable]]:
        return super().variables() | {"kl_penalty": [self.kl_penalty]}

    def _sequences(self, arrived: list[Estimates]) -> AdvantageBatch:
        """The agents' steps as [sequences, time] tensors, with standardised advantages.

        There are always as many sequences, so that nothing is compiled again.
        """
        length = self._sequence_length
        count = round(self.schedule.steps_per_update) // length
        by_field = zip(*(estimates.steps for estimates in arrived), strict=True)
        steps = AdvantageBatch._make(joined([cut(array, length) for array in arrays]) for arrays in by_field)
        if len(steps.valid) > count:  # jobs that a fault cut short were made up for, so keep the fullest sequences
            fullest = np.argsort(-steps.valid.sum(1), kind="stable")[:count]
            steps = AdvantageBatch._make(array[fullest] for array in steps)
        steps = AdvantageBatch._make(padded(array, count) for array in steps)
        if len(real := steps.advantages[steps.valid]):
            steps = steps._replace(advantages=(steps.advantages - real.mean()) / (real.std() + np.float32(1e-8)))
        return tf.nest.map_structure(tf.constant, steps._replace(observations=fields_of(steps.observations)))

    def _epoch(self, rollout: AdvantageBatch, minibatches: tf.Tensor, old: OldPolicy, rates: tf.Tensor) -> tf.Tensor:
        """A gradient step on each row of `minibatches`, which holds sequence numbers. Returns the mean _METRICS."""

        def one_step(index: tf.Tensor, sums: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            batch = tf.nest.map_structure(lambda field: tf.gather(field, minibatches[index]), rollout)
            with tf.GradientTape() as tape:
                loss, metrics = self._loss(_time_first(batch), old)
            self.apply_gradients(tape.gradient(loss, self.model.trainable), rates)
            return index + 1, sums + metrics

        count, start = minibatches.shape[0], (0, tf.zeros(len(_METRICS)))
        _, sums = tf.while_loop(lambda index, _: index < count, one_step, start, parallel_iterations=1)
        return sums / count

    def _loss(self, batch: AdvantageBatch, old: OldPolicy) -> tuple[tf.Tensor, tf.Tensor]:
        """The paper's equation 9, and the _METRICS."""
        s, present = self.settings, self._compare(batch, old)
        if s.PPO_OBJECTIVE == "kl":
            surrogate = kl_penalised_loss(present.ratios, batch.advantages, present.kl, self.kl_penalty)
        else:
            surrogate = clipped_surrogate_loss(present.ratios, batch.advantages, s.CLIP_RANGE)
        is_clipped = tf.cast(tf.abs(present.ratios - 1) > s.CLIP_RANGE, tf.float32)
        per_step = (surrogate, value_loss(present.values, batch.returns), present.entropy, present.kl, is_clipped)
        metrics = [masked_mean(values, batch.valid) for values in per_step]
        actor_loss, critic_loss, entropy = metrics[:3]
        return actor_loss + critic_loss - s.ENTROPY_BONUS * entropy, tf.stack(metrics)

    def _compare(self, batch: AdvantageBatch, old: OldPolicy) -> PolicyOnBatch:
        outputs, values = self.model.forward(batch.observations, old.normalisers, batch.memory[0], batch.first)
        policy, old_policy = self.model.distribution(outputs), self.model.distribution(batch.outputs, old.log_std)
        ratios = probability_ratios(policy.log_prob(batch.actions), old_policy.log_prob(batch.actions))
        return PolicyOnBatch(values[..., 0], policy.entropy(), ratios, old_policy.kl_divergence(policy))

    def _policy_change(self, rollout: AdvantageBatch, old: OldPolicy) -> tuple[tf.Tensor, tf.Tensor]:
        """The mean KL from the policy that acted, and the ratios' largest distance from 1."""
        batch = _time_first(rollout)
        present = self._compare(batch, old)
        ratio_errors = tf.where(batch.valid, tf.abs(present.ratios - 1), 0.0)
        return masked_mean(present.kl, batch.valid), tf.reduce_max(ratio_errors)


def _time_first(batch: AdvantageBatch) -> AdvantageBatch:
    return tf.nest.map_structure(lambda field: tf.transpose(field, [1, 0, *range(2, field.shape.rank)]), batch)
