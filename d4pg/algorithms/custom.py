"""The base of a user's own learner, such as SAC's: Keras models in, and one function that updates them."""

import abc
from typing import Any

import keras
import tensorflow as tf

from d4pg.algorithms.algorithm import UpdateSchedule
from d4pg.algorithms.off_policy import Batch, OffPolicyLearner
from d4pg.config.settings import Settings
from d4pg.errors import Refusal
from d4pg.networks.builder import Block, Builder, Tensors, our_keras_settings, seeded
from d4pg.policy.network import Network
from d4pg.policy.stored import StoredPolicy
from d4pg.policy.task import Task
from d4pg.replay.buffer import Layout
from d4pg.user_code import find_callable


class Learner(OffPolicyLearner):
    """Subclass it with `build` and `learn`, and name the subclass as the `learner` of a `d4pg.Algorithm`.

    d4pg runs the agents and the replay, compiles `learn`, and evaluates, saves and exports `actor`. Checkpoints hold
    every Keras model, optimiser, seed generator and variable that is an attribute, alone or in a list or a dict.

    Attributes:
        settings: The run's.
        actor: A functional Keras model from observations to actions before tanh. `build` must set it.
        behaviour: A model that agents run in place of `actor`, if `build` sets one. Its outputs go to the method
            `sample(outputs)` of EXPLORATION, which returns the actions. One with `explore` gets those of `actor`.
    """

    actor: keras.Model
    behaviour: keras.Model | None = None

    def __init__(self, settings: Settings, task: Task, schedule: UpdateSchedule, layout: Layout) -> None:
        super().__init__(settings, task, schedule, layout)
        observer = task.observer
        if observer.cameras or observer.for_critic or task.actions.choices:
            raise Refusal(
                f"{type(self).__name__} takes continuous actions, and observations with no images and no CRITIC_ONLY. "
                "Use D4PG, which takes all of these."
            )
        self._joiner = Builder(self.rng, settings.FINAL_LAYER_INIT, orthogonal=False).trunk(observer, "tanh")
        with our_keras_settings(), seeded(int(self.rng.integers(2**31))):
            self.build(self._joiner.output_size, task.actions.size)
        if not hasattr(self, "actor") or self.actor.outputs[0].shape[1:] != (task.actions.size,):
            raise Refusal(f"build() must set self.actor to a Keras model with {task.actions.size} output(s).")
        self._actor = Block(self.actor, ["features"], "The learner's actor")
        self._behaviour = self._actor
        if (
            self.behaviour
            and settings.EXPLORATION
            and not hasattr(find_callable(settings.EXPLORATION, "EXPLORATION"), "explore")
        ):
            self._behaviour = Block(self.behaviour, ["features"], "The learner's behaviour")

    @abc.abstractmethod
    def build(self, observation_size: int, action_size: int) -> None:
        """Makes the models and the optimisers. Build each optimiser here too, so that a resume can restore it."""

    @abc.abstractmethod
    def learn(self, batch: Batch) -> dict[str, tf.Tensor]:
        """One update, which is compiled. Returns numbers to log by name, and may return [B] "priorities"."""

    def step(self, batch: Batch) -> dict[str, tf.Tensor]:
        observations, next_observations = self._joined(batch.observations), self._joined(batch.next_observations)
        return self.learn(batch._replace(observations=observations, next_observations=next_observations)) or {}

    def acting_network(self) -> Network:
        return Network(self.task.actions, self.normalisers(), self._joiner.to_graph(), self._behaviour.to_graph())

    def policy_network(self) -> Network:
        return Network(self.task.actions, self.normalisers(), self._joiner.to_graph(), self._actor.to_graph())

    def keras_models(self) -> dict[str, Any]:
        return {"actor": self.actor, "critic": getattr(self, "critic", None)}

    def start_from(self, policy: StoredPolicy) -> None:
        super().start_from(policy)
        self._actor.load(policy.network.actor, "actor")

    def variables(self) -> dict[str, list[tf.Variable]]:
        return {name: found for name, value in vars(self).items() if (found := _variables_in(value))}

    def summary(self) -> str:
        return self._actor.summary("actor")

    def _joined(self, fields: Tensors) -> tf.Tensor:
        return self._joiner(*(fields[name] for name in self.task.observer.for_actor))


def _variables_in(value: object) -> list[Any]:
    if isinstance(value, tf.Variable | keras.Variable):
        return [value]
    if isinstance(value, keras.Layer):
        return list(value.variables)
    if isinstance(value, keras.Optimizer):  # its rate comes from the settings, which a resume may change
        return [variable for variable in value.variables if variable.name != "learning_rate"]
    if isinstance(value, keras.random.SeedGenerator):
        return [value.state]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [variable for part in parts for variable in _variables_in(part)]
