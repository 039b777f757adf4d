"""The action heads of envs/heads.py, in TensorFlow. Every tensor ends in the action's columns."""

import math

import numpy as np
import tensorflow as tf

from d4pg.envs.actions import Actions
from d4pg.envs.heads import MASKED_LOGIT


class Heads:
    """All choices are worked on at once, however many there are."""

    def __init__(self, actions: Actions) -> None:
        self.continuous, self.has_choices = actions.is_continuous.astype(np.float32), bool(actions.choices)
        self.has_continuous = bool(self.continuous.any())
        self._size, self._is_one_choice = actions.size, actions.choices == [slice(0, actions.size)]
        # A table with a row for each choice, padded with a column that is never chosen; and each column's place in it.
        widest = max([1, *(group.stop - group.start for group in actions.choices)])
        self._table = np.full((len(actions.choices), widest), actions.size)
        self._places, self.choice_of = np.zeros(actions.size, int), np.full(actions.size, -1)
        for row, group in enumerate(actions.choices):
            columns = np.arange(group.start, group.stop)
            self._table[row, : len(columns)], self.choice_of[group] = columns, row
            self._places[group] = row * widest + np.arange(len(columns))

    def masked(self, outputs: tf.Tensor, observations: dict[str, tf.Tensor]) -> tf.Tensor:
        return tf.where(observations["mask"], outputs, MASKED_LOGIT) if self.has_choices else outputs

    def greedy(self, outputs: tf.Tensor) -> tf.Tensor:
        """Of a deterministic actor. Only the continuous columns have a gradient."""
        if not self.has_choices:
            return tf.tanh(outputs)
        rows = self._by_choice(outputs)
        chosen = self._by_column(tf.one_hot(tf.argmax(rows, -1), rows.shape[-1]))
        return tf.where(self.continuous > 0, tf.tanh(outputs), chosen) if self.has_continuous else chosen

    def log_chances(self, outputs: tf.Tensor) -> tf.Tensor:
        """Of each option within its choice, and zero in the continuous columns."""
        return self._by_column(tf.nn.log_softmax(self._by_choice(outputs))) * (1 - self.continuous)

    def _by_choice(self, outputs: tf.Tensor) -> tf.Tensor:
        if self._is_one_choice:
            return outputs[..., None, :]
        return tf.gather(
            tf.concat([outputs, 2 * MASKED_LOGIT * tf.ones_like(outputs[..., :1])], -1), self._table, axis=-1
        )

    def _by_column(self, rows: tf.Tensor) -> tf.Tensor:
        flat = tf.reshape(rows, (*rows.shape[:-2], -1))
        return flat if self._is_one_choice else tf.gather(flat, self._places, axis=-1)


class Distribution:
    """A stochastic actor's: an independent Gaussian for each continuous number, and a softmax for each choice."""

    def __init__(self, heads: Heads, outputs: tf.Tensor, log_std: tf.Tensor) -> None:
        self._heads, self.means, self.log_std = heads, outputs * heads.continuous, log_std
        self.log_chances = heads.log_chances(outputs) if heads.has_choices else tf.zeros_like(outputs)
        self.chances = tf.exp(self.log_chances) * (1 - heads.continuous)

    def log_prob(self, actions: tf.Tensor) -> tf.Tensor:
        gaussian = -0.5 * tf.square((actions - self.means) / tf.exp(self.log_std)) - self.log_std
        return self._sum(gaussian - 0.5 * math.log(2 * math.pi), actions * self.log_chances)

    def entropy(self) -> tf.Tensor:
        return self._sum(self.log_std + 0.5 * math.log(2 * math.pi * math.e), -self.chances * self.log_chances)

    def divergence_to(self, other: "Distribution") -> tf.Tensor:
        """KL(self || other)."""
        ratio = self.log_std - other.log_std
        gaussian = (
            0.5 * (tf.square((self.means - other.means) / tf.exp(other.log_std)) + tf.math.expm1(2 * ratio)) - ratio
        )
        return self._sum(gaussian, self.chances * (self.log_chances - other.log_chances))

    def _sum(self, gaussian: tf.Tensor, categorical: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(gaussian * self._heads.continuous + categorical, -1)
