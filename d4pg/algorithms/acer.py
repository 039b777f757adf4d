"""ACER (Wang et al. 2017) for discrete actions. B is the batch, A the actions, and T the time steps."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from d4pg.algorithms.algorithm import UpdateSchedule
from d4pg.algorithms.stochastic import ActorCritic, StochasticLearner, masked_mean, value_loss
from d4pg.config.settings import Settings
from d4pg.networks.compiling import compiled
from d4pg.networks.optimiser import move_towards
from d4pg.policy.network import Normaliser
from d4pg.policy.stored import StoredPolicy
from d4pg.policy.task import Task
from d4pg.replay.buffer import Layout, Replay, fields_of
from d4pg.replay.frames import Framed
from d4pg.replay.sequences import LARGEST_TD_ERROR

_METRICS = ("loss/critic", "policy/entropy", "policy/kl_from_average", "policy/truncated_share")
_LEAST_PROBABILITY = 1e-6  # added to each, since the gradient divides by them


def retrace(
    rewards: tf.Tensor,
    discounts: tf.Tensor,
    next_values: tf.Tensor,
    taken_q: tf.Tensor,
    ratios: tf.Tensor,
    continues: tf.Tensor,
) -> tf.Tensor:
    """Retrace targets for Q with lambda 1 (Munos et al. 2016; Wang et al. 2017, equation 5). All are [T, B].

    Args:
        rewards: in the critic's unit.
        discounts: zero where the episode terminated.
        next_values: V of each step's successor, under the present policy.
        taken_q: Q of the action that was taken.
        ratios: that action's probability under the present policy, over that under the behaviour policy.
        continues: 1 where row t + 1 is the next step of the same episode, and otherwise 0.
    """
    errors = tf.clip_by_value(rewards + discounts * next_values - taken_q, -LARGEST_TD_ERROR, LARGEST_TD_ERROR)
    # Row t takes on row t + 1's correction, by this share. The last row has no later correction to take on.
    traces = discounts * continues * tf.minimum(1.0, tf.roll(ratios, -1, 0))
    corrections = tf.scan(
        lambda later, row: row[0] + row[1] * later,
        (tf.stop_gradient(errors), tf.stop_gradient(traces)),
        initializer=tf.zeros_like(errors[0]),
        reverse=True,
    )
    return tf.stop_gradient(taken_q) + corrections


def acer_direction(
    policy: tf.Tensor, behaviour: tf.Tensor, q: tf.Tensor, taken: tf.Tensor, targets: tf.Tensor, clip: float
) -> tf.Tensor:
    """ACER's policy gradient with respect to the probabilities (Wang et al. 2017, equation 9).

    The first term is the taken action's, with its importance weight truncated at `clip`. The second corrects that
    bias from the critic. The probabilities `policy` and `behaviour`, `q`, the one-hot `taken` and the result are
    [..., A]; the Retrace `targets` are [...].
    """
    values = tf.reduce_sum(policy * q, -1, keepdims=True)
    ratios = policy / behaviour
    truncated = taken * tf.minimum(clip, ratios) * (targets[..., None] - values) / policy
    correction = tf.nn.relu(1 - clip / ratios) * (q - values)
    return truncated + correction


def within_trust_region(direction: tf.Tensor, kl_gradient: tf.Tensor, bound: float) -> tf.Tensor:
    """The nearest z to `direction` with kl_gradient . z <= bound (Wang et al. 2017, equation 12). [..., A]."""
    excess = tf.nn.relu(tf.reduce_sum(kl_gradient * direction, -1, keepdims=True) - bound)
    return direction - excess / tf.reduce_sum(tf.square(kl_gradient), -1, keepdims=True) * kl_gradient


class SequenceBatch(NamedTuple):
    """Sequences from the replay. Every field is an array or a tensor that starts with [time, sequences]."""

    observations: dict[str, Any]
    next_observations: dict[str, Any]
    outputs: Any  # [..., actions], the behaviour policy's logits
    actions: Any  # the number of the action taken
    rewards: Any  # in the simulator's unit, with any reward terms
    terminated: Any
    stops: Any  # the next row does not continue this one
    valid: Any  # False for padding


class ACERLearner(StochasticLearner):
    """One update is a gradient step on the freshest sequences, then a Poisson number of steps on replayed ones."""

    replay: Replay

    def __init__(self, settings: Settings, task: Task, schedule: UpdateSchedule, layout: Layout) -> None:
        super().__init__(settings, task, schedule, critic_outputs=task.actions.size)
        assert settings.REPLAY_MEM_SIZE is not None
        self.replay = Replay(layout, settings.REPLAY_MEM_SIZE)
        # The centre of the trust region.
        self.average = ActorCritic(settings, task, task.actions.size, self.critic_layers, self.rng)
        move_towards(self.average.actor_weights, self.model.actor_weights, 1)
        self._batch_size = schedule.job_steps // settings.SEQUENCE_LENGTH
        self._run_step = compiled(self._step, task)

    def update(self, count: int, progress: float) -> None:
        s = self.settings
        # A job that was cut short repeats its rows, since every batch must have one shape.
        batches = [np.resize(np.asarray(self._oldest_arrival()), self._batch_size)]
        if self.replay.steps >= s.REPLAY_START and (replays := self.rng.poisson(s.REPLAY_RATIO)):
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
        for term in self.reward_terms:
            fields["rewards"] = fields["rewards"] + term(fields, fields["valid"], self.statistics.reward_unit())
        fields |= {name: self.replay.unpack(fields[name]) for name in ("observations", "next_observations")}
        return SequenceBatch._make(fields[name] for name in SequenceBatch._fields)

    def _step(
        self, batch: SequenceBatch, normalisers: dict[str, Normaliser], rates: tf.Tensor, reward_scale: tf.Tensor
    ) -> tf.Tensor:
        """One gradient step of the paper's algorithm 2. Returns the _METRICS."""
        s, model = self.settings, self.model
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
                discounts, continues = tf.where(batch.terminated, 0.0, s.discount), tf.where(batch.stops, 0.0, 1.0)
                rewards = batch.rewards * reward_scale
                targets = retrace(rewards, discounts, next_values, taken_q, ratios, continues)
                direction = acer_direction(probabilities, behaviour, q, taken, targets, s.IMPORTANCE_CLIP)
                direction -= s.ENTROPY_BONUS * (tf.math.log(probabilities) + 1)  # the entropy's gradient
                if s.TRUST_REGION is not None:
                    kl_gradient = -average.probabilities() / probabilities
                    direction = within_trust_region(direction, kl_gradient, s.TRUST_REGION)
            # Its gradient carries `direction` from the probabilities back to the weights.
            actor_loss = -masked_mean(tf.reduce_sum(direction * probabilities, -1), batch.valid)
            critic_loss = masked_mean(value_loss(taken_q, targets), batch.valid)
            loss = actor_loss + critic_loss
        self.apply_gradients(tape.gradient(loss, model.trainable), rates)
        move_towards(self.average.actor_weights, model.actor_weights, 1 - s.AVERAGE_DECAY)
        is_truncated = tf.cast(ratios > s.IMPORTANCE_CLIP, tf.float32)
        per_step = (policy.entropy(), average.kl_divergence(policy), is_truncated)
        return tf.stack([critic_loss, *(masked_mean(values, batch.valid) for values in per_step)])
