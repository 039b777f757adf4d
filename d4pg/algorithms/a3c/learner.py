"""A3C's learner, which applies the agents' gradients."""

import numpy as np
import tensorflow as tf

from d4pg.algorithms.a3c.gradients import METRICS, Gradient, split_like
from d4pg.algorithms.schedule import UpdateSchedule
from d4pg.algorithms.stochastic import StochasticLearner
from d4pg.config.settings import Settings
from d4pg.networks.compiling import compiled
from d4pg.policy.task import Task


class A3C(StochasticLearner):
    """One update applies one agent's gradient."""

    # It sees each step once, which is too little for tanh layers to fit the values. ReLU alone diverges.
    critic_activation, critic_norm = "relu", "layer"

    def __init__(self, settings: Settings, task: Task, schedule: UpdateSchedule) -> None:
        super().__init__(settings, task, schedule)
        self._run_step = compiled(self._step, task)

    def update(self, count: int, progress: float) -> None:
        gradient: Gradient = self._oldest_arrival()
        self.record(dict(zip(METRICS, gradient.metrics, strict=True)))
        self.record({"policy/gradient_norm": np.linalg.norm(gradient.flat)})
        self._run_step(gradient.flat, self.rates(progress))

    def _step(self, flat: tf.Tensor, rates: tf.Tensor) -> None:
        """Agents differentiate every variable, since a graph does not say which are frozen. Those are left out here."""
        variables = self.model.variables
        gradients = dict(zip(map(id, variables), split_like(variables, flat), strict=True))
        self.apply_gradients([gradients[id(variable)] for variable in self.model.trainable], rates)
