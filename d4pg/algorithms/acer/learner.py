"""ACER's update."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from d4pg.algorithms.acer import losses
from d4pg.algorithms.acer.config import ACERConfig
from d4pg.algorithms.acer.spec import SPEC
from d4pg.algorithms.schedule import UpdateSchedule
from d4pg.algorithms.stochastic import ActorCritic, StochasticLearner, masked_mean, value_loss
from d4pg.config.settings import Settings
from d4pg.networks.compiling import compiled
from d4pg.networks.optimiser import move_towards
from d4pg.policy.network import Normaliser
from d4pg.policy.stored import StoredPolicy
from d4pg.policy.task import Task
from d4pg.replay.buffer import Replay, fields_of
from d4pg.replay.frames import Framed
from d4pg.replay.sequences import travel_charges

_METRICS = ("loss/critic", "policy/entropy", "policy/kl_from_average", "policy/truncated_share")
_LEAST_PROBABILITY = 1e-6  # added to each, since the gradient divides by them


class SequenceBatch(NamedTuple):
    """Sequences from the replay. Every field is an array or a tensor that starts with [time, sequences]."""

    observations: dict[str, Any]
    next_observations: dict[str, Any]
    outputs: Any  # [..., actions], the behaviour policy's logits
    actions: Any  # the number of the action taken
    rewards: Any  # in the simulator's unit, less any charge for travel
    terminated: Any
    stops: Any  # the next row does not continue this one
    valid: Any  # False for padding


class ACER(StochasticLearner):
    """One update is a gradient step on the freshest sequences, then a Poisson number of steps on replayed ones."""

    replay: Replay

    def __init__(self, settings: Settings, task: Task, schedule: UpdateSchedule) -> None:
        super().__init__(settings, task, schedule, critic_outputs=task.actions.size)
        self._config = ACERConfig.of(settings)
        assert settings.REPLAY_MEM_SIZE is not None
        self.replay = Replay(SPEC.replay_layout(settings, task), settings.REPLAY_MEM_SIZE)
        self.average = ActorCritic(self.architecture, task, self.rng)  # the centre of the trust region
        move_towards(self.average.actor_weights, self.model.actor_weights, 1)
        self._batch_size = schedule.job_steps // settings.SEQUENCE_LENGTH
        self._run_step = compiled(self._step, task)

    def update(self, count: int, progress: float) -> None:
        config = self._config
        # A job that was cut short repeats its rows, since every batch must have one shape.
        batches = [np.resize(np.asarray(self._oldest_arrival()), self._batch_size)]
        if self.replay.steps >= config.replay_start and (replays := self.rng.poisson(config.replay_ratio)):
            batches += list(self.replay.sample(replays, self._batch_size, 0, self.rng)[0])
        normalisers = tf.nest.map_structure(tf.constant, self.normalisers())
        rates, reward_scale = tf.constant(self.rates(progress)), tf.constant(self.statistics.reward_scale(), tf.float32)
        for indices in batches:
            metrics = self._run_step(self._read(indices), normalisers, rates, reward_scale).numpy()
            self.record(dict(zip(_METRICS, metrics, strict=True)))

    def variables(self) -> dict[str, list[tf.Variable]]:
        return super().variables() | {"average": self.average.actor_weights}

    def start_from(self, policy: StoredPolicy) -> None:
        super().start_from(policy)
        self.average.load(policy.network)

    def _store(self, agent: int, experience: np.ndarray | Framed) -> None:
        if len(indices := self.replay.add(agent, experience)):
            self._arrived.append(indices)

    def _read(self, indices: np.ndarray) -> SequenceBatch:
        """These rows of the replay. A step whose images have since been overwritten is not valid."""
        fields: dict = {name: array.swapaxes(0, 1) for name, array in fields_of(self.replay.rows(indices)).items()}
        fields["valid"] = fields["valid"] & self.replay.kept(fields["observations"])
        charges = travel_charges(fields.pop("travel"), fields["valid"], self.travel_price())
        fields["rewards"] = fields["rewards"] - charges
        fields |= {name: self.replay.unpack(fields[name]) for name in ("observations", "next_observations")}
        return SequenceBatch(**fields)

    def _step(
        self, batch: SequenceBatch, normalisers: dict[str, Normaliser], rates: tf.Tensor, reward_scale: tf.Tensor
    ) -> tf.Tensor:
        """One gradient step of the paper's algorithm 2. Returns the _METRICS."""
        config, model = self._config, self.model
        next_logits, next_q = model.forward(batch.next_observations, normalisers)
        next_values = tf.reduce_sum(model.distribution(next_logits).probabilities() * next_q, -1)
        average = model.distribution(self.average.forward(batch.observations, normalisers)[0])
        behaviour = model.distribution(batch.outputs).probabilities() + _LEAST_PROBABILITY
        taken = tf.one_hot(batch.actions, behaviour.shape[-1])
        with tf.GradientTape() as tape:
            logits, q = model.forward(batch.observations, normalisers)
            policy = model.distribution(logits)
            probabilities = policy.probabilities() + _LEAST_PROBABILITY
            taken_q = tf.reduce_sum(taken * q, -1)
            with tape.stop_recording():
                ratios = tf.reduce_sum(taken * probabilities / behaviour, -1)
                discounts, continues = tf.where(batch.terminated, 0.0, config.discount), tf.where(batch.stops, 0.0, 1.0)
                rewards = batch.rewards * reward_scale
                targets = losses.retrace(rewards, discounts, next_values, taken_q, ratios, continues)
                direction = losses.acer_direction(probabilities, behaviour, q, taken, targets, config.importance_clip)
                direction -= config.entropy_bonus * (tf.math.log(probabilities) + 1)  # the entropy's gradient
                if config.trust_region is not None:
                    kl_gradient = -average.probabilities() / probabilities
                    direction = losses.within_trust_region(direction, kl_gradient, config.trust_region)
            # Its gradient carries `direction` from the probabilities back to the weights.
            actor_loss = -masked_mean(tf.reduce_sum(direction * probabilities, -1), batch.valid)
            critic_loss = masked_mean(value_loss(taken_q, targets), batch.valid)
            loss = actor_loss + critic_loss
        self.apply_gradients(tape.gradient(loss, model.trainable), rates)
        move_towards(self.average.actor_weights, model.actor_weights, 1 - config.average_decay)
        is_truncated = tf.cast(ratios > config.importance_clip, tf.float32)
        per_step = (policy.entropy(), average.kl_divergence(policy), is_truncated)
        return tf.stack([critic_loss, *(masked_mean(values, batch.valid) for values in per_step)])
