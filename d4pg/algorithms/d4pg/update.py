"""D4PG's update (Barth-Maron et al. 2018), as one function that is compiled. B is the batch."""

from typing import Any, NamedTuple

import tensorflow as tf

from d4pg.algorithms.d4pg import losses
from d4pg.algorithms.d4pg.batches import PAIRED_EVERY, Batch
from d4pg.algorithms.d4pg.config import D4PGConfig
from d4pg.algorithms.d4pg.critic import Critic, Target
from d4pg.algorithms.d4pg.networks import Networks
from d4pg.algorithms.d4pg.support import Grid
from d4pg.networks.builder import Tensors, normalise
from d4pg.networks.heads import DifferentiableActionMap, Heads
from d4pg.networks.optimiser import Adam, Soap, move_towards
from d4pg.policy.network import Normaliser
from d4pg.policy.task import Task


class Coefficients(NamedTuple):
    """The scalars that change in the course of a run."""

    actor_rate: Any
    critic_rate: Any
    policy_gradient_weight: Any
    cloning_weight: Any
    smoothness_weight: Any
    travel_price: Any  # in the reward's unit, for each half range of travel


class Results(NamedTuple):
    """What a call returns. Rows past the number of updates made are zero."""

    errors: Any  # [updates, B]: each transition's critic loss
    values: Any  # [B]: the mean of each target of the last update
    overflow: Any  # [2]: as in `Target`, summed over the updates
    actor_sums: Any  # [3]: the number of actor updates, and the sums of their losses and of their action gaps


class Update:
    def __init__(self, config: D4PGConfig, task: Task, online: Networks, target: Networks, critic: Critic) -> None:
        self._config, self._online, self._target, self._critic = config, online, target, critic
        self._heads, self._applied = Heads(task.actions), DifferentiableActionMap(task)
        self._sees_position = "last_action" in task.observer.fields
        self._charges_travel = config.travel_budget is not None and self._heads.has_continuous
        optimiser = Soap if config.uses_soap else Adam
        self.actor_optimiser = optimiser(online.actor.trainable, decay=config.weight_decay)
        self.steps = tf.Variable(0, dtype=tf.int64)

    def __call__(
        self,
        batches: Batch,
        count: tf.Tensor,
        normalisers: dict[str, Normaliser],
        grid: Grid,
        coefficients: Coefficients,
    ) -> Results:
        """Makes one update on each of the first `count` batches. Rewards are measured from the support's centre."""
        self._normalisers, self._grid, self._coefficients = normalisers, grid, coefficients

        def one_update(index: tf.Tensor, results: Results) -> tuple[tf.Tensor, Results]:
            batch = tf.nest.map_structure(lambda array: None if array is None else array[index], batches)
            observations = normalise(batch.observations, normalisers)
            target = self._critic_target(batch)
            features, logits, errors = self._critic.update(
                observations, batch.actions, target, batch.weights, coefficients.critic_rate
            )
            actor_sums = tf.cond(
                self.steps.assign_add(1) % self._config.actor_delay == 0,
                lambda: self._update_actor_and_targets(batch, observations, features, logits),
                lambda: tf.zeros(3),
            )
            return index + 1, Results(
                errors=tf.tensor_scatter_nd_update(results.errors, [[index]], [errors]),
                values=tf.reduce_sum(target.probabilities * grid.atoms, -1),
                overflow=results.overflow + target.overflow,
                actor_sums=results.actor_sums + actor_sums,
            )

        blank = Results(tf.zeros_like(batches.rewards), tf.zeros_like(batches.rewards[0]), tf.zeros(2), tf.zeros(3))
        return tf.while_loop(lambda index, _: index < count, one_update, (0, blank), parallel_iterations=1)[1]

    def _critic_target(self, batch: Batch) -> Target:
        """The distribution of r + discount * Z(s', actor(s')), from the target critic."""
        observations = normalise(batch.bootstrap_observations, self._normalisers)
        features = self._target.features(observations)
        actor = self._target.actor if self._config.bootstraps_with_target_actor else self._online.actor
        actions = self._greedy(actor(features), observations)
        rewards = batch.rewards
        if self._charges_travel and self._sees_position:
            # As with the entropy in SAC, the critic holds the charge on later actions, and the actor's loss that on
            # the first. The policy's own travel in s' stands for that of every step in between.
            travel = losses.travel(self._move(actions, batch.bootstrap_observations))
            rewards -= self._coefficients.travel_price * batch.later_steps * travel
        logits = self._target.logits(features, observations, actions)
        return self._critic.target(rewards, batch.discounts, logits, self._grid)

    def _update_actor_and_targets(
        self, batch: Batch, observations: Tensors, features: tf.Tensor, stored_logits: tf.Tensor
    ) -> tf.Tensor:
        """`stored_logits` are the critic's for the batch's own actions. Returns a term of `Results.actor_sums`."""
        actor, variables = self._online.actor, self.actor_optimiser.weights
        inputs = features
        if batch.next_observations is not None:  # one pass over both is quicker than two
            next_features = self._online.features(normalise(batch.next_observations, self._normalisers))
            inputs = tf.concat([features, next_features], 0)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(variables)
            outputs = actor(inputs, training=True)
            outputs, next_outputs = outputs[: self._config.batch_size], outputs[self._config.batch_size :]
            loss, objectives = self._actor_loss(batch, observations, features, outputs, next_outputs)
            loss += actor.penalty()
        self.actor_optimiser.apply(tape.gradient(loss, variables), self._coefficients.actor_rate)
        actor.constrain()
        move_towards(self._target.variables, self._online.variables, self._config.target_rate)
        action_gaps = objectives - self._objectives(stored_logits)
        return tf.stack([1.0, loss, tf.reduce_mean(batch.weights * action_gaps)])

    def _actor_loss(
        self, batch: Batch, observations: Tensors, features: tf.Tensor, outputs: tf.Tensor, next_outputs: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Minus the critic's transformed value of the actor's actions, and the penalties. Also returns those values."""
        config, heads, coefficients = self._config, self._heads, self._coefficients
        actions = self._greedy(outputs, observations)
        values = self._critic.value(self._online.logits(features, observations, actions), self._grid)
        objectives = self._critic.transformed(values, self._grid)
        loss = -tf.reduce_mean(objectives)
        if heads.has_continuous:
            loss += config.saturation_penalty * losses.saturation_loss(
                outputs * heads.continuous, config.saturation_margin
            )
            loss += self._change_loss(batch, actions, next_outputs, tf.stop_gradient(values))
        if heads.has_choices:
            loss += self._ranking_loss(batch, observations, features, outputs, actions, objectives)
        loss *= coefficients.policy_gradient_weight
        if batch.cloning_targets is not None:
            loss += coefficients.cloning_weight * self._cloning_loss(batch, outputs, actions)
        return loss, objectives

    def _change_loss(self, batch: Batch, actions: tf.Tensor, next_outputs: tf.Tensor, values: tf.Tensor) -> Any:
        """The smoothness loss, and the transformed value that the price of travel takes away."""
        if self._sees_position:
            changes = self._move(actions, batch.observations)
        elif batch.next_observations is not None:
            before, values = self._applied(actions, batch.observations)[::PAIRED_EVERY], values[::PAIRED_EVERY]
            after = self._applied(tf.tanh(next_outputs), batch.next_observations)
            changes = self._heads.continuous_columns(after - before)
        else:
            return 0.0
        loss = self._coefficients.smoothness_weight * losses.smoothness_loss(changes)
        if self._charges_travel:
            charged = values - self._coefficients.travel_price * losses.travel(changes)
            transformed = self._critic.transformed
            loss += tf.reduce_mean(transformed(values, self._grid) - transformed(charged, self._grid))
        return loss

    def _ranking_loss(
        self,
        batch: Batch,
        observations: Tensors,
        features: tf.Tensor,
        outputs: tf.Tensor,
        actions: tf.Tensor,
        objectives: tf.Tensor,
    ) -> tf.Tensor:
        """Swaps one choice of each action for another allowed option, and compares the two."""
        heads, chosen = self._heads, tf.stop_gradient(actions)
        candidates = observations["mask"] & (chosen == 0) & (heads.continuous == 0)
        column = tf.argmax(tf.where(candidates, batch.rival_draws, -1.0), -1)
        same_choice = tf.gather(heads.choice_of, column)[:, None] == heads.choice_of
        rivals = tf.where(same_choice, tf.one_hot(column, outputs.shape[1]), chosen)
        value_gaps = self._objectives(self._online.logits(features, observations, rivals)) - objectives
        logit_gaps = tf.reduce_sum((rivals - chosen) * outputs, -1)
        return losses.ranking_loss(logit_gaps, value_gaps, tf.reduce_any(candidates, -1))

    def _cloning_loss(self, batch: Batch, outputs: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        heads, log_probabilities = self._heads, tf.zeros_like(outputs)
        if heads.has_choices:  # a logged option that the mask forbids teaches nothing
            log_probabilities = heads.log_chances(heads.masked(outputs, batch.observations))
            log_probabilities = tf.where(batch.observations["mask"], log_probabilities, 0.0)
        errors = losses.cloning_loss(actions, log_probabilities, batch.cloning_targets, heads.continuous)
        return tf.reduce_mean(batch.cloning_weights * errors)

    def _greedy(self, outputs: tf.Tensor, observations: Tensors) -> tf.Tensor:
        return self._heads.greedy(self._heads.masked(outputs, observations))

    def _objectives(self, logits: tf.Tensor) -> tf.Tensor:
        return self._critic.transformed(self._critic.value(logits, self._grid), self._grid)

    def _move(self, actions: tf.Tensor, raw_observations: Tensors) -> tf.Tensor:
        """How far these actions take each continuous actuator from where it stands, in half ranges."""
        moves = self._applied(actions, raw_observations) - raw_observations["last_action"]
        return self._heads.continuous_columns(moves)
