"""The actor-critic that PPO, A3C and ACER share."""

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from d4pg.acting.network import Network
from d4pg.config.settings import Settings
from d4pg.envs.task import Task
from d4pg.experience.limiter import Pace
from d4pg.experience.statistics import Normaliser
from d4pg.learning.learner import Learner
from d4pg.learning.networks import Builder, Stack, normalise
from d4pg.learning.optimiser import Adam

_FIRST_LOG_STD = -0.5
_ADAM_EPSILON = 1e-5


class ActorCritic:
    """Actor and critic are separate networks, except that they share an image encoder and an LSTM."""

    def __init__(self, settings: Settings, task: Task, rng: np.random.Generator, values: int = 1) -> None:
        s, observer, actions = settings, task.observer(), task.actions()
        build = Builder(rng, s.FINAL_LAYER_INIT, orthogonal=True)
        trunk, sizes = [], [s.DENSE1_SIZE, s.DENSE2_SIZE]
        if observer.is_image:
            trunk, sizes = build.encoder(observer.shape, "relu"), []
        elif s.RECURRENT:
            trunk, sizes = build.hidden(sizes[:1], "tanh"), sizes[1:]
        self.trunk = Stack(observer.shape, trunk)
        self.lstm = build.lstm(self.trunk.output_size, s.LSTM_SIZE) if s.RECURRENT else None
        features = (s.LSTM_SIZE if s.RECURRENT else self.trunk.output_size,)
        self.actor = Stack(features, [*build.hidden(sizes, "tanh"), build.final(actions.size)])
        # A3C sees each step once, which is too little for tanh layers to fit the values. ReLU alone diverges.
        hidden = build.hidden(sizes, "relu", "layer") if s.ALGO == "A3C" else build.hidden(sizes, "tanh")
        self.critic = Stack(features, [*hidden, build.final(values)])
        self.log_std = None if actions.discrete else tf.Variable(tf.fill([actions.size], _FIRST_LOG_STD))
        self._lstm_weights = [weight.value for weight in self.lstm.weights] if self.lstm else []
        log_std = [] if self.log_std is None else [self.log_std]
        self.actor_weights = self.trunk.variables + self._lstm_weights + self.actor.variables + log_std
        self.variables = self.actor_weights + self.critic.variables

    def __call__(self, steps: dict[str, tf.Tensor], normaliser: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """The actor's and the critic's outputs for sequences of [T, B] steps."""
        observations = normalise(steps["observations"], normaliser)
        length, batch = observations.shape[:2]
        features = self.trunk(tf.reshape(observations, (length * batch, *observations.shape[2:])))
        if self.lstm:
            remembered = self._remember(tf.reshape(features, (length, batch, -1)), steps["memory"][0], steps["first"])
            features = tf.reshape(remembered, (length * batch, -1))
        return tuple(tf.reshape(stack(features), (length, batch, -1)) for stack in (self.actor, self.critic))

    def _remember(self, features: tf.Tensor, memory: tf.Tensor, first: tf.Tensor) -> tf.Tensor:
        state, outputs = tf.split(memory, 2, -1), []
        for inputs, begins in zip(tf.unstack(features), tf.unstack(first), strict=True):
            assert self.lstm is not None
            output, state = self.lstm.call(inputs, [tf.where(begins[:, None], 0.0, part) for part in state])
            outputs.append(output)
        return tf.stack(outputs)

    def distribution(self, outputs: tf.Tensor, log_std: tf.Tensor | None = None) -> Any:
        if self.log_std is None:
            return tfp.distributions.Categorical(logits=outputs)
        deviation = tf.exp(self.log_std if log_std is None else log_std)
        return tfp.distributions.Independent(tfp.distributions.Normal(outputs, deviation), 1)

    def to_numpy(self, normaliser: Normaliser, value_unit: float) -> Network:
        return Network(
            head="categorical" if self.log_std is None else "gaussian",
            normaliser=normaliser,
            trunk=self.trunk.to_numpy(),
            actor=self.actor.to_numpy(),
            critic=self.critic.to_numpy(),
            lstm=tuple(weight.numpy() for weight in self._lstm_weights),
            log_std=None if self.log_std is None else self.log_std.numpy(),
            value_unit=value_unit,
        )


def weights_in(network: Network) -> list[np.ndarray]:
    """The reverse of `to_numpy`: values for an ActorCritic's `variables`."""

    def of(layers: list) -> list[np.ndarray]:
        return [array for layer in layers for array in layer.arrays[:2]]  # a third is a stride

    log_std = [] if network.log_std is None else [network.log_std]
    return [*of(network.trunk), *network.lstm, *of(network.actor), *log_std, *of(network.critic)]


class StochasticLearner(Learner):
    def __init__(self, settings: Settings, task: Task, pace: Pace, values: int = 1) -> None:
        super().__init__(settings, task, pace)
        self.model = ActorCritic(settings, task, self.rng, values)
        self._actor_adam = Adam(self.model.actor_weights, _ADAM_EPSILON)
        self._critic_adam = Adam(self.model.critic.variables, _ADAM_EPSILON)
        self._arrived: list[Any] = []

    def can_update(self) -> bool:
        return bool(self._arrived)

    def apply(self, gradients: list[tf.Tensor], rates: tf.Tensor) -> None:
        split = len(self.model.actor_weights)
        for index, (adam, part) in enumerate(
            [(self._actor_adam, gradients[:split]), (self._critic_adam, gradients[split:])]
        ):
            adam.apply(tf.clip_by_global_norm(part, self.settings.MAX_GRAD_NORM)[0], rates[index])

    def acting_network(self) -> Network:
        return self.model.to_numpy(self.normaliser(), 1 / self.statistics.reward_scale())

    def policy_network(self) -> Network:
        return self.model.to_numpy(self.normaliser(), 1 / self.statistics.reward_scale() / self.task.reward_gain)

    def variables(self) -> dict[str, list[tf.Variable]]:
        adams = {"actor_adam": self._actor_adam.variables, "critic_adam": self._critic_adam.variables}
        return {"online": self.model.variables, **adams}

    def summary(self) -> str:
        model = self.model
        shared = [model.trunk.summary("shared")] if model.trunk.layers else []
        if model.lstm:
            shared.append(f"  {'lstm':<12}{f'({model.lstm.units},)':<16}{model.lstm.count_params():>10,} weights")
        return "\n".join([*shared, model.actor.summary("actor"), model.critic.summary("critic")])

    def _store(self, agent: int, experience: Any) -> None:
        self._arrived.append(experience)
