"""A3C (Mnih et al. 2016): agents compute gradients, and the main process applies them as they arrive."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from d4pg.algorithms.algorithm import UpdateSchedule
from d4pg.algorithms.stochastic import ActionDistribution, Forward, Function, StochasticLearner, masked_mean, value_loss
from d4pg.config.settings import Settings
from d4pg.networks.compiling import compiled
from d4pg.networks.heads import TENSORFLOW
from d4pg.policy.graph import Graph
from d4pg.policy.network import Network, Normaliser
from d4pg.policy.task import Task
from d4pg.replay.buffer import fields_of
from d4pg.replay.sequences import AdvantageAdder, AdvantageBatch
from d4pg.replay.transitions import Rollout

METRICS = ("loss/actor", "loss/critic", "policy/entropy")


class Gradient(NamedTuple):
    flat: Any  # for all of an ActorCritic's `variables`, end to end
    metrics: Any  # the values of METRICS


def actor_critic_loss(
    policy: ActionDistribution, values: tf.Tensor, batch: AdvantageBatch, entropy_bonus: float
) -> tuple[tf.Tensor, tf.Tensor]:
    """The advantage actor-critic loss (Mnih et al. 2016, section 4), and its three terms as METRICS.

    It is the mean over valid steps of -log pi(a|s) A + (V(s) - R)^2 / 2 - entropy_bonus H(pi(s)). `policy` and `values`
    are the networks' on the batch's observations, [time, sequences].
    """
    actor_loss = masked_mean(-policy.log_prob(batch.actions) * batch.advantages, batch.valid)
    critic_loss = masked_mean(value_loss(values, batch.returns), batch.valid)
    entropy = masked_mean(policy.entropy(), batch.valid)
    return actor_loss + critic_loss - entropy_bonus * entropy, tf.stack([actor_loss, critic_loss, entropy])


class GradientAdder:
    """Turns an agent's rollout into a gradient. It runs the graphs that acted, so it needs no user's Keras code.

    Every rollout is padded to `rollout_length` steps, so that the gradient is compiled once.
    """

    def __init__(self, settings: Settings, task: Task, rollout_length: int) -> None:
        self.settings = settings
        self._task = task
        self._rollout_length = rollout_length
        self._has_log_std = bool(task.actions.is_continuous.any())
        self._estimate = AdvantageAdder(settings.discount, settings.GAE_LAMBDA)
        self._compute = compiled(self._gradient, task)

    def __call__(self, rollout: Rollout, network: Network | None) -> Gradient | None:
        estimates = self._estimate(rollout.padded(self._rollout_length), network)
        if network is None or estimates is None:  # in the random warm-up
            return None
        batch = estimates.steps._replace(observations=fields_of(estimates.steps.observations))
        self._network = network  # whose structure the first call traces; its weights are an argument
        weights = np.concatenate([array.ravel() for array in self._weights_in(network)])
        gradient = self._compute(weights, batch, network.normalisers)
        return Gradient(gradient.flat.numpy(), gradient.metrics.numpy())

    def _weights_in(self, network: Network) -> list[np.ndarray]:
        """The network's weights, in the order of an ActorCritic's `variables`."""
        assert network.critic is not None and network.log_std is not None
        log_std = [network.log_std] if self._has_log_std else []
        return [*network.trunk.weights, *network.actor.weights, *log_std, *network.critic.weights]

    def _gradient(self, flat: tf.Tensor, batch: AdvantageBatch, normalisers: dict[str, Normaliser]) -> Gradient:
        network = self._network
        with tf.GradientTape() as tape:
            tape.watch(flat)
            weights = iter(split_like(self._weights_in(network), flat))

            def with_next_weights(graph: Graph) -> Function:
                taken = [next(weights) for _ in graph.weights]
                return lambda *inputs: graph.run(TENSORFLOW, inputs, taken)[0]

            trunk, actor = with_next_weights(network.trunk), with_next_weights(network.actor)
            log_std = next(weights) if self._has_log_std else network.log_std
            forward = Forward(self._task, trunk, actor, with_next_weights(network.graphs()["critic"]))
            outputs, values = forward(batch.observations, normalisers)
            policy = ActionDistribution(forward.heads, outputs, log_std)
            loss, metrics = actor_critic_loss(policy, values[..., 0], batch, self.settings.ENTROPY_BONUS)
        return Gradient(tape.gradient(loss, flat), metrics)


def split_like(arrays: Sequence[np.ndarray | tf.Variable], flat: tf.Tensor) -> list[tf.Tensor]:
    """Cuts the vector `flat` into tensors with the shapes of `arrays`."""
    parts = tf.split(flat, [math.prod(array.shape) for array in arrays])
    return [tf.reshape(part, array.shape) for part, array in zip(parts, arrays, strict=True)]


class A3CLearner(StochasticLearner):
    """One update applies one agent's gradient."""

    # It sees each step once, which is too little for tanh layers to fit the values. ReLU alone diverges.
    critic_layers = ("relu", "layer")

    def __init__(self, settings: Settings, task: Task, schedule: UpdateSchedule, layout: None) -> None:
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
