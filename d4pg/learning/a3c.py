"""A3C (Mnih et al. 2016): agents compute gradients, and the chief applies them as they arrive."""

from typing import Any

import numpy as np
import tensorflow as tf

from d4pg.acting.advantages import AdvantagePacker
from d4pg.acting.network import Network
from d4pg.config.settings import Settings
from d4pg.envs.task import Task
from d4pg.experience.limiter import Pace
from d4pg.learning import losses
from d4pg.learning.learner import compiled
from d4pg.learning.stochastic import ActorCritic, StochasticLearner, weights_in
from d4pg.records import Rollout

_METRICS = ("loss/actor", "loss/critic", "policy/entropy")


class GradientPacker:
    """Runs in an agent. Gives the gradient and the metrics as two flat arrays."""

    def __init__(self, settings: Settings, task: Task, rows: int) -> None:
        self._settings, self._rows = settings, rows
        self._estimate = AdvantagePacker(settings, task)
        self._model = ActorCritic(settings, task, np.random.default_rng(0))
        self._compute = compiled(self._gradient, task)

    def __call__(self, rollout: Rollout, network: Network | None) -> tuple[np.ndarray, np.ndarray] | None:
        if network is None:
            return None
        estimates = self._estimate(rollout.padded(self._rows), network)
        assert estimates is not None
        steps = {name: estimates.steps[name] for name in ("observations", "actions", "advantages", "returns", "valid")}
        weights = np.concatenate([array.ravel() for array in weights_in(network)])
        gradient, metrics = self._compute(weights, steps, tuple(network.normaliser))
        return gradient.numpy(), metrics.numpy()

    def _gradient(self, weights: tf.Tensor, steps: dict[str, tf.Tensor], normaliser: Any) -> tuple[tf.Tensor, ...]:
        variables = self._model.variables
        for variable, value in zip(variables, _shaped_like(variables, weights), strict=True):
            variable.assign(value)
        with tf.GradientTape() as tape:
            outputs, values = self._model(steps, normaliser)
            policy = self._model.distribution(outputs)
            actor_loss = -policy.log_prob(steps["actions"]) * steps["advantages"]
            critic_loss = 0.5 * tf.square(values[..., 0] - steps["returns"])
            means = [losses.masked_mean(part, steps["valid"]) for part in (actor_loss, critic_loss, policy.entropy())]
            loss = means[0] + means[1] - self._settings.ENTROPY_BONUS * means[2]
        return tf.concat([tf.reshape(part, [-1]) for part in tape.gradient(loss, variables)], 0), tf.stack(means)


class A3C(StochasticLearner):
    def __init__(self, settings: Settings, task: Task, pace: Pace) -> None:
        super().__init__(settings, task, pace)
        self._apply_flat = compiled(
            lambda flat, rates: self.apply(_shaped_like(self.model.variables, flat), rates), task
        )

    def update(self, count: int, progress: float) -> None:
        gradient, metrics = self._arrived.pop(0)
        self.record(dict(zip(_METRICS, metrics, strict=True)) | {"policy/gradient_norm": np.linalg.norm(gradient)})
        self._apply_flat(gradient, self.rates(progress))


def _shaped_like(variables: list[tf.Variable], flat: tf.Tensor) -> list[tf.Tensor]:
    parts = tf.split(flat, [variable.shape.num_elements() for variable in variables])
    return [tf.reshape(part, variable.shape) for part, variable in zip(parts, variables, strict=True)]
