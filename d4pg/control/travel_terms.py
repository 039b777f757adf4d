"""The price of travel, as terms of D4PG's update.

As with the entropy in SAC, the actor's loss holds the charge on the first action, and the critic that on later ones.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from d4pg.algorithms.d4pg import D4PGLearner
from d4pg.algorithms.off_policy import Batch, Sample
from d4pg.algorithms.terms import PAIRED_EVERY, ActionChanges, Networks
from d4pg.policy.task import Task


def add_travel_terms(learner: D4PGLearner, price: Callable[[float], float]) -> None:
    """`price` gives the charge for a half range of travel, from the spread of the rewards."""
    if learner.task.actions.is_continuous.any():
        first = FirstMove(learner.task, price)
        learner.actor_losses.append(first)
        if first.sees_position:  # or the critic could not know what the later moves will be
            learner.target_terms.append(LaterMoves(learner.task))


class FirstMove(ActionChanges):
    """A term of the actor's loss."""

    __name__ = "travel"

    def __init__(self, task: Task, price: Callable[[float], float]) -> None:
        super().__init__(task)
        self._price = price

    def extras(self, sample: Sample, learner: D4PGLearner) -> dict[str, Any]:
        return super().extras(sample, learner) | {"travel_price": self._price(learner.statistics.reward_unit())}

    def __call__(self, batch: Batch, networks: Networks) -> tf.Tensor:
        charges = batch.extras["travel_price"] * tf.reduce_mean(tf.abs(self.changes(batch, networks)), -1)
        loss = networks.loss_from_charges(charges, every=1 if self.sees_position else PAIRED_EVERY)
        return batch.extras["policy_gradient_weight"] * loss


class LaterMoves(ActionChanges):
    """A term of the target's reward. The policy's own move in s' stands for that of every step since s."""

    def extras(self, sample: Sample, learner: D4PGLearner) -> dict[str, Any]:
        steps = np.where(sample.is_n_step, sample.rows["steps"], 1)
        sums_of_discounts = np.cumsum(learner.discount ** np.arange(steps.max() + 1)) - 1
        return {"later_actions": sums_of_discounts[steps - 1 + (sample.discounts > 0)]}  # their discounted number

    def __call__(self, batch: Batch, networks: Networks) -> tf.Tensor:
        moves = self.moves(networks.actor(batch.next_observations), batch.extras["raw"].next_observations, networks)
        return -batch.extras["travel_price"] * batch.extras["later_actions"] * tf.reduce_mean(tf.abs(moves), -1)
