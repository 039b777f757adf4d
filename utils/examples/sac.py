"""Soft actor-critic (Haarnoja et al. 2018, arXiv:1812.05905), written with d4pg's public names alone.

    d4pg train ENV=Pendulum-v1 ALGO=utils/examples/sac.py:SAC MAX_ENV_STEPS=10000

d4pg brings the agents, the replay, evaluation, checkpoints and exports. This file brings the networks and one update.
"""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import d4pg

LOWEST_LOG_STD, HIGHEST_LOG_STD = -5.0, 2.0


class SquashedGaussian:
    """How agents act: the behaviour model gives a mean and a log standard deviation for each action."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng

    def sample(self, outputs: np.ndarray) -> np.ndarray:
        mean, log_std = np.split(outputs, 2, axis=-1)
        std = np.exp(np.clip(log_std, LOWEST_LOG_STD, HIGHEST_LOG_STD))
        return np.tanh(mean + std * self.rng.standard_normal(mean.shape))


class SACLearner(d4pg.Learner):
    def build(self, observation_size: int, action_size: int) -> None:
        observations = keras.Input((observation_size,))
        hidden = self.hidden_layers(observations)
        mean, log_std = keras.layers.Dense(action_size)(hidden), keras.layers.Dense(action_size)(hidden)
        self.actor = keras.Model(observations, mean)  # which is evaluated, saved and exported
        self.gaussian = self.behaviour = keras.Model(observations, keras.layers.Concatenate()([mean, log_std]))

        self.critic = self.twin_critics(observation_size + action_size)
        self.target_critic = self.twin_critics(observation_size + action_size)
        self.target_critic.set_weights(self.critic.get_weights())

        self.log_temperature = keras.Variable(0.0)
        self.target_entropy = -action_size
        self.seeds = keras.random.SeedGenerator()
        self.actor_optimiser = keras.optimizers.Adam(self.settings.ACTOR_LEARNING_RATE)
        self.actor_optimiser.build([*self.gaussian.trainable_weights, self.log_temperature])
        self.critic_optimiser = keras.optimizers.Adam(self.settings.CRITIC_LEARNING_RATE)
        self.critic_optimiser.build(self.critic.trainable_weights)

    def hidden_layers(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        hidden = keras.layers.Dense(self.settings.DENSE1_SIZE, activation="relu")(inputs)
        return keras.layers.Dense(self.settings.DENSE2_SIZE, activation="relu")(hidden)

    def twin_critics(self, input_size: int) -> keras.Model:
        """From an observation and an action side by side to two values, [B, 2]."""
        inputs = keras.Input((input_size,))
        values = [keras.layers.Dense(1)(self.hidden_layers(inputs)) for _ in range(2)]
        return keras.Model(inputs, keras.layers.Concatenate()(values))

    def learn(self, batch: Any) -> dict[str, tf.Tensor]:
        temperature = tf.exp(self.log_temperature)
        critic_loss = self.update_critics(batch, temperature)
        actor_loss, entropy = self.update_actor(batch, temperature)
        for target, online in zip(self.target_critic.weights, self.critic.weights, strict=True):
            target.assign(target + self.settings.TAU * (online - target))
        return {
            "loss/critic": critic_loss,
            "loss/actor": actor_loss,
            "policy/entropy": entropy,
            "policy/temperature": temperature,
        }

    def update_critics(self, batch: Any, temperature: tf.Tensor) -> tf.Tensor:
        next_actions, next_log_probs = self.draw(batch.next_observations)
        next_values = tf.reduce_min(self.target_critic(tf.concat([batch.next_observations, next_actions], -1)), -1)
        targets = batch.rewards + batch.discounts * (next_values - temperature * next_log_probs)
        with tf.GradientTape() as tape:
            errors = self.critic(tf.concat([batch.observations, batch.actions], -1)) - targets[:, None]
            loss = tf.reduce_mean(tf.square(errors))
        self.critic_optimiser.apply(tape.gradient(loss, self.critic.trainable_weights))
        return loss

    def update_actor(self, batch: Any, temperature: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Also moves the temperature, so that the policy's entropy approaches its target."""
        with tf.GradientTape() as tape:
            actions, log_probs = self.draw(batch.observations)
            values = tf.reduce_min(self.critic(tf.concat([batch.observations, actions], -1)), -1)
            actor_loss = tf.reduce_mean(temperature * log_probs - values)
            entropy = tf.stop_gradient(-tf.reduce_mean(log_probs))
            loss = actor_loss + self.log_temperature * (entropy - self.target_entropy)
        self.actor_optimiser.apply(tape.gradient(loss, [*self.gaussian.trainable_weights, self.log_temperature]))
        return actor_loss, entropy

    def draw(self, observations: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Actions from the policy, through which gradients flow, and the log of their probability densities."""
        mean, log_std = tf.split(self.gaussian(observations), 2, axis=-1)
        log_std = tf.clip_by_value(log_std, LOWEST_LOG_STD, HIGHEST_LOG_STD)
        noise = keras.random.normal(mean.shape, seed=self.seeds)
        unsquashed = mean + tf.exp(log_std) * noise
        log_gaussian = -0.5 * tf.square(noise) - log_std - 0.5 * math.log(2 * math.pi)
        log_slope_of_tanh = 2 * (math.log(2) - unsquashed - tf.nn.softplus(-2 * unsquashed))
        return tf.tanh(unsquashed), tf.reduce_sum(log_gaussian - log_slope_of_tanh, -1)


class SAC(d4pg.Algorithm):
    learner = SACLearner
    defaults = {  # noqa: RUF012
        "EXPLORATION": SquashedGaussian,
        "DENSE1_SIZE": 256,
        "DENSE2_SIZE": 256,
        "BATCH_SIZE": 256,
        "ACTOR_LEARNING_RATE": 3e-4,
        "CRITIC_LEARNING_RATE": 3e-4,
        "TAU": 0.005,
        "ENV_STEPS_PER_UPDATE": 1.0,
        "N_STEP_RETURNS": 1,
        "PRIORITY_ALPHA": 0.0,
        "WARMUP_STEPS": 1000,
    }
