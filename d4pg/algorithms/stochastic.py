"""The actor-critic that PPO, A3C and ACER share. No other module imports TensorFlow Probability."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from d4pg.algorithms.algorithm import UpdateSchedule, dense_sizes
from d4pg.algorithms.learner import BaseLearner
from d4pg.config.settings import Settings
from d4pg.console import notice
from d4pg.networks import startup
from d4pg.networks.builder import Builder, Tensors, normalise
from d4pg.networks.heads import Heads
from d4pg.networks.optimiser import Adam
from d4pg.policy import graph
from d4pg.policy.network import Network, Normaliser
from d4pg.policy.stored import StoredPolicy
from d4pg.policy.task import Task
from d4pg.replay.statistics import Moments

with startup.lean_imports():
    from tensorflow_probability import distributions as tfd

_FIRST_LOG_STD = -0.5
_ADAM_EPSILON = 1e-5
_CRITIC_WARMUP_STEPS = 4000  # after START_FROM, the actor is held still for these while the critic adapts


class ActionDistribution:
    """An independent Gaussian for each continuous column of the action, and a categorical for each choice.

    Args:
        heads: which columns are continuous, and which belong to each choice.
        outputs: the actor's, [..., columns]: means in the continuous columns, and masked logits in the others.
        log_std: the Gaussians' log standard deviations, [columns]. Those of other columns are ignored.

    Every method returns one number for each action: [...].
    """

    def __init__(self, heads: Heads, outputs: tf.Tensor, log_std: tf.Tensor) -> None:
        self._heads = heads
        # Each part's batch shape ends in an axis that the methods sum over: continuous columns, or choices.
        self._parts: dict[str, tfd.Distribution] = {}
        if heads.has_continuous:
            stddev = tf.exp(heads.continuous_columns(log_std))
            self._parts["continuous"] = tfd.Normal(heads.continuous_columns(outputs), stddev)
        if heads.has_choices:
            self._parts["choices"] = tfd.Categorical(logits=heads.by_choice(outputs))

    def log_prob(self, actions: tf.Tensor) -> tf.Tensor:
        """`actions` are [..., columns], with each choice one-hot."""
        terms = []
        if "continuous" in self._parts:
            terms.append(self._parts["continuous"].log_prob(self._heads.continuous_columns(actions)))
        if "choices" in self._parts:
            terms.append(self._parts["choices"].log_prob(tf.argmax(self._heads.by_choice(actions), -1, tf.int32)))
        return _total(terms)

    def entropy(self) -> tf.Tensor:
        return _total([part.entropy() for part in self._parts.values()])

    def kl_divergence(self, other: "ActionDistribution") -> tf.Tensor:
        """KL(self || other)."""
        return _total([part.kl_divergence(other._parts[name]) for name, part in self._parts.items()])

    def probabilities(self) -> tf.Tensor:
        """Each option's, [..., options], where the action is a single choice."""
        return self._parts["choices"].probs_parameter()[..., 0, :]


def _total(terms: list[tf.Tensor]) -> tf.Tensor:
    return tf.add_n([tf.reduce_sum(term, -1) for term in terms])


Function = Callable[..., tf.Tensor]


def masked_mean(values: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """The mean of `values` where the boolean `mask` is true, or zero if it is nowhere true."""
    return tf.reduce_sum(tf.where(mask, values, 0.0)) / tf.maximum(tf.reduce_sum(tf.cast(mask, tf.float32)), 1)


def value_loss(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Half the squared error of each of the critic's values."""
    return 0.5 * tf.square(values - targets)


@dataclasses.dataclass
class Forward:
    """The pass through an actor-critic, whether its parts are Keras models or a policy's graphs."""

    task: Task
    trunk: Function
    actor: Function
    critic: Function
    lstm: Function | None = None

    def __post_init__(self) -> None:
        self.heads = Heads(self.task.actions)

    def __call__(
        self,
        observations: Tensors,
        normalisers: dict[str, Normaliser],
        memory: tf.Tensor | None = None,
        first: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The actor's masked outputs and the critic's, both [time, sequences, outputs].

        `observations` are raw fields of [time, sequences, ...]. An LSTM also needs `memory`, its [sequences, size]
        state before the first step, and `first`, [time, sequences], which is true where an episode begins.
        """
        observer, observations = self.task.observer, normalise(observations, normalisers)
        length, batch = next(iter(observations.values())).shape[:2]
        flat: Tensors = {name: tf.reshape(x, (length * batch, *x.shape[2:])) for name, x in observations.items()}
        features = self.trunk(*(flat[name] for name in observer.for_actor))
        if self.lstm:
            unrolled = self._unroll_lstm(tf.reshape(features, (length, batch, -1)), memory, first)
            features = tf.reshape(unrolled, (length * batch, -1))
        outputs = self.heads.masked(self.actor(features), flat)
        values = self.critic(tf.concat([features, *(flat[name] for name in observer.for_critic)], -1))
        return tf.reshape(outputs, (length, batch, -1)), tf.reshape(values, (length, batch, -1))

    def _unroll_lstm(self, features: tf.Tensor, memory: tf.Tensor, first: tf.Tensor) -> tf.Tensor:
        """Runs the LSTM along the time axis, and clears its state wherever an episode begins."""
        assert self.lstm is not None
        state, outputs = tf.split(memory, 2, -1), []
        for inputs, begins in zip(tf.unstack(features), tf.unstack(first), strict=True):
            output, state = self.lstm(inputs, [tf.where(begins[:, None], 0.0, part) for part in state])
            outputs.append(output)
        return tf.stack(outputs)


class ActorCritic:
    """Actor and critic are separate networks, except that they share an image encoder and an LSTM.

    Args:
        critic_outputs: 1 for V, or one for each action for Q.
        critic_layers: the activation and the normalisation of the critic's hidden layers.

    Attributes:
        actor_weights: the trainable variables that shape the policy, the shared ones included.
        trainable: those, and then the critic's.
        variables: all of them, in the order of a Network's graphs, with `log_std` after the actor's.
    """

    def __init__(
        self,
        settings: Settings,
        task: Task,
        critic_outputs: int,
        critic_layers: tuple[str, str | None],
        rng: np.random.Generator,
    ) -> None:
        s, observer = settings, task.observer
        self._actions = task.actions
        build = Builder(rng, s.FINAL_LAYER_INIT, orthogonal=True)
        shared_sizes: tuple[int, ...] = ()
        head_sizes: tuple[int, ...] = dense_sizes(s, task)
        if list(observer.encoders) == observer.for_actor == ["image_0"]:  # a lone image's encoder is deep enough
            head_sizes = ()
        elif s.RECURRENT:  # the LSTM goes between the first hidden layer and the rest
            shared_sizes, head_sizes = head_sizes[:1], head_sizes[1:]
        self.trunk = build.trunk(observer, "relu", sizes=shared_sizes)
        self.lstm = build.lstm(self.trunk.output_size, s.LSTM_SIZE) if s.RECURRENT else None
        features = s.LSTM_SIZE if s.RECURRENT else self.trunk.output_size
        actor, critic = (head_sizes if body is None else body for body in (s.ACTOR_NETWORK, s.CRITIC_NETWORK))
        self.actor = build.actor(task, actor, features, "tanh")
        critic_inputs = features + observer.width(observer.for_critic)
        self.critic = build.head("CRITIC_NETWORK", critic, critic_inputs, critic_outputs, *critic_layers)
        self.forward = Forward(task, self.trunk, self.actor, self.critic, self.lstm and self.lstm.call)
        self.log_std = tf.Variable(_FIRST_LOG_STD * self.forward.heads.continuous)
        self._lstm_weights = [weight.value for weight in self.lstm.weights] if self.lstm else []
        self._lstm_graph = graph.lstm([weight.numpy() for weight in self._lstm_weights]) if self.lstm else None
        log_std = [self.log_std] if self.forward.heads.has_continuous else []
        self.actor_weights = self.trunk.trainable + self._lstm_weights + self.actor.trainable + log_std
        self.trainable = self.actor_weights + self.critic.trainable
        self.variables = (
            self.trunk.variables + self._lstm_weights + self.actor.variables + log_std + self.critic.variables
        )

    def distribution(self, outputs: tf.Tensor, log_std: tf.Tensor | None = None) -> ActionDistribution:
        """The policy that the actor's `outputs` stand for, with the present `log_std` unless another is given."""
        return ActionDistribution(self.forward.heads, outputs, self.log_std if log_std is None else log_std)

    def to_numpy(self, normalisers: dict[str, Normaliser], value_unit: float) -> Network:
        """A copy that runs without TensorFlow. `value_unit` is the return that a critic's output of 1 stands for."""
        lstm = self._lstm_graph and self._lstm_graph.with_weights([weight.numpy() for weight in self._lstm_weights])
        trunk, actor, critic = (block.to_graph() for block in (self.trunk, self.actor, self.critic))
        return Network(
            self._actions, normalisers, trunk, actor, critic, lstm, self.log_std.numpy(), value_unit=value_unit
        )

    def load(self, network: Network) -> None:
        """Takes the weights of START_FROM's network."""
        for name in ("trunk", "actor", "critic"):
            getattr(self, name).load(network.graphs()[name], name)
        for variable, value in zip(self._lstm_weights, network.lstm.weights if network.lstm else (), strict=True):
            variable.assign(value)
        self.log_std.assign(network.log_std)


class StochasticLearner(BaseLearner):
    """Holds an ActorCritic, its optimisers, and the experience that has arrived and awaits an update.

    The critic's unit is the spread of discounted returns, so that its outputs are near 1 whatever the rewards' size.
    """

    critic_layers: tuple[str, str | None] = ("tanh", None)  # their activation and their normalisation

    def __init__(self, settings: Settings, task: Task, schedule: UpdateSchedule, critic_outputs: int = 1) -> None:
        super().__init__(settings, task, schedule)
        self.model = ActorCritic(settings, task, critic_outputs, self.critic_layers, self.rng)
        if self.model.actor.differs_in_training() or self.model.critic.differs_in_training():
            notice(
                f"{settings.ALGO} must learn on the policy that acted, so dropout and noise stay off, and batch "
                "normalisation keeps its first statistics."
            )
        self._actor_adam = Adam(self.model.actor_weights, _ADAM_EPSILON, max_norm=settings.MAX_GRAD_NORM)
        self._critic_adam = Adam(self.model.critic.trainable, _ADAM_EPSILON, max_norm=settings.MAX_GRAD_NORM)
        self._is_warm_start = settings.START_FROM is not None
        self._longest_queue = settings.agents + 2
        self._arrived: list = []

    def can_update(self) -> bool:
        return bool(self._arrived)

    def rates(self, progress: float) -> np.ndarray:
        actor_rate, critic_rate = super().rates(progress)
        if self._is_warm_start and self.steps_taken <= _CRITIC_WARMUP_STEPS:
            actor_rate = 0
        return np.array([actor_rate, critic_rate], np.float32)

    def apply_gradients(self, gradients: list[tf.Tensor], rates: tf.Tensor) -> None:
        """One optimiser step, with the regularisers and constraints of a user's networks.

        `gradients` are those of `model.trainable`, and `rates` are the actor's and the critic's. Each of the two has
        its gradient clipped on its own.
        """
        model = self.model
        if model.actor.regularised or model.critic.regularised:
            with tf.GradientTape() as tape:
                penalty = model.actor.penalty() + model.critic.penalty()
            extra = tape.gradient(penalty, model.trainable, unconnected_gradients="zero")
            gradients = [gradient + more for gradient, more in zip(gradients, extra, strict=True)]
        split = len(model.actor_weights)
        self._actor_adam.apply(gradients[:split], rates[0])
        self._critic_adam.apply(gradients[split:], rates[1])
        model.actor.constrain()
        model.critic.constrain()

    def start_from(self, policy: StoredPolicy) -> None:
        super().start_from(policy)
        self.model.load(policy.network)
        scale = np.array([1 / abs(policy.network.value_unit * policy.task.reward_gain)])
        returns = Moments.giving(0 * scale, scale, self.inherited_steps(policy))
        self.statistics = dataclasses.replace(self.statistics, returns=returns)

    def acting_network(self) -> Network:
        return self.model.to_numpy(self.normalisers(), 1 / self.statistics.reward_scale())

    def policy_network(self) -> Network:
        return self.model.to_numpy(self.normalisers(), 1 / self.statistics.reward_scale() / self.task.reward_gain)

    def variables(self) -> dict[str, list[tf.Variable]]:
        adams = {"actor_adam": self._actor_adam.variables, "critic_adam": self._critic_adam.variables}
        return {"online": self.model.variables, **adams}

    def keras_models(self) -> dict[str, Any]:
        return {"actor": self.model.actor.model, "critic": self.model.critic.model}

    def summary(self) -> str:
        model = self.model
        shared = [model.trunk.summary("shared")] if model.trunk.variables else []
        if model.lstm:
            shared.append(f"  {'LSTM':<20}{f'({model.lstm.units},)':<16}{model.lstm.count_params():>10,} weights")
        return "\n".join([*shared, model.actor.summary("actor"), model.critic.summary("critic")])

    def _store(self, agent: int, experience: Any) -> None:
        self._arrived.append(experience)

    def _oldest_arrival(self) -> Any:
        """Takes the oldest experience off the queue.

        Jobs that a fault cut short earn no update, so the queue could grow stale. Its excess is dropped first.
        """
        del self._arrived[: -self._longest_queue]
        return self._arrived.pop(0)
