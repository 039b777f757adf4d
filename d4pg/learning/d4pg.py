"""D4PG (Barth-Maron et al. 2018): a deterministic actor that climbs a distributional critic."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from d4pg.acting.network import Network
from d4pg.config.settings import Settings
from d4pg.console import warn
from d4pg.envs.task import Task
from d4pg.experience.limiter import Pace
from d4pg.experience.nstep import transition_layout
from d4pg.experience.replay import Replay
from d4pg.experience.support import Support, carry_over
from d4pg.files import Archive
from d4pg.learning import losses
from d4pg.learning.learner import Learner, compiled
from d4pg.learning.networks import Builder, Stack, normalise
from d4pg.learning.optimiser import Adam, move_towards

# The actor sees values as 0 to this across the support, so its loss does not depend on the rewards' units.
_ACTOR_VALUE_RANGE = 100.0
_EDGE_WINDOW = 256  # updates between looks at the support's edges
_CLIPPING = 0.1  # the share of target mass beyond a given bound that earns a warning
_METRICS = ("loss/critic", "loss/actor", "value/q", "support/mass_below", "support/mass_above")


class Networks:
    def __init__(self, settings: Settings, task: Task, rng: np.random.Generator) -> None:
        s, observer, actions = settings, task.observer(), task.actions().size
        build = Builder(rng, s.FINAL_LAYER_INIT, orthogonal=False)
        sizes = (s.DENSE1_SIZE, s.DENSE2_SIZE)
        actor_norm, critic_norm = (
            "batch" if s.USE_BATCH_NORM else "layer" if wanted else None
            for wanted in (s.ACTOR_LAYER_NORM, s.USE_LAYER_NORM)
        )
        self.trunk = Stack(observer.shape, build.encoder(observer.shape, "tanh", "layer") if observer.is_image else [])
        features = self.trunk.output_size
        self.actor = Stack((features,), [*build.hidden(sizes, "relu", actor_norm), build.final(actions)])
        self.critic = Stack(
            (features + actions,), [*build.hidden(sizes, s.CRITIC_ACTIVATION, critic_norm), build.final(s.NUM_ATOMS)]
        )
        self.variables = self.trunk.variables + self.actor.variables + self.critic.variables


class D4PG(Learner):
    replay: Replay

    def __init__(self, settings: Settings, task: Task, pace: Pace) -> None:
        super().__init__(settings, task, pace)
        s = settings
        assert s.REPLAY_MEM_SIZE is not None
        self.replay = Replay(transition_layout(s, task), s.REPLAY_MEM_SIZE, s.PRIORITY_ALPHA, s.PRIORITY_EPSILON)
        # Rewards stay raw, and the user's bounds are brought to their units.
        low, high = (None if bound is None else bound / (s.REWARD_SCALE or 1) for bound in (s.V_MIN, s.V_MAX))
        self.support = Support(low, high, s.DISCOUNT_RATE)
        self.online, self.target = Networks(s, task, self.rng), Networks(s, task, self.rng)
        move_towards(self.target.variables, self.online.variables, 1)
        self._actor_adam = Adam(self.online.actor.trainable, decay=s.WEIGHT_DECAY)
        self._critic_adam = Adam(self.online.trunk.trainable + self.online.critic.trainable, decay=s.WEIGHT_DECAY)
        self._steps = tf.Variable(0, dtype=tf.int64)
        self._edges = np.zeros(3)  # updates, and their summed mass below and above the support
        self._warned_of_clipping = False
        self.run_updates = compiled(self._updates, task)

    def can_update(self) -> bool:
        return len(self.replay) > 0

    def update(self, count: int, progress: float) -> None:
        s = self.settings
        self._fit_support()
        beta = s.PRIORITY_BETA_START + (s.PRIORITY_BETA_END - s.PRIORITY_BETA_START) * progress
        indices, weights = self.replay.sample(self.pace.updates_per_call, s.BATCH_SIZE, beta, self.rng)
        batches = self.replay.fetch(indices)
        kept = batches.pop("kept")
        errors, metrics = self.learn_from({**batches, "weights": weights * kept}, count, progress)
        errors = np.maximum(errors * kept, 0)[:count]
        self.record(metrics | {"priority/mean": errors.mean(), "priority/max": errors.max(), "priority/beta": beta})
        self.record({"support/low": self.support.bounds[0], "support/high": self.support.bounds[1]})
        self.replay.prioritise(indices[:count], errors)
        self._edges += count * np.array([1, metrics["support/mass_below"], metrics["support/mass_above"]])

    def learn_from(self, batches: dict[str, np.ndarray], count: int, progress: float) -> tuple[np.ndarray, dict]:
        """One update on each of the first `count` batches. Returns each transition's error, and the metrics."""
        numbers = np.array([count, *self.support.bounds, *self.rates(progress)], np.float32)
        errors, sums = self.run_updates(batches, tuple(self.normaliser()), numbers)
        return errors.numpy(), dict(zip(_METRICS, sums.numpy() / count, strict=True))

    def _updates(self, batches: dict[str, tf.Tensor], normaliser: Any, numbers: tf.Tensor) -> tuple[tf.Tensor, ...]:
        count, low, high, actor_rate, critic_rate = tf.unstack(numbers)

        def one_update(index: tf.Tensor, all_errors: tf.Tensor, sums: tf.Tensor) -> tuple[tf.Tensor, ...]:
            batch = {name: tensor[index] for name, tensor in batches.items()}
            for name in ("observations", "next_observations"):
                batch[name] = normalise(batch[name], normaliser)
            target, below, above = self._target(batch, low, high)
            features, errors = self._update_critic(batch, target, critic_rate)
            delay = self.settings.ACTOR_DELAY
            actors_turn = self._steps.assign_add(1) % delay == 0
            actor_loss = tf.cond(actors_turn, lambda: delay * self._update_actor(features, actor_rate), lambda: 0.0)
            move_towards(self.target.variables, self.online.variables, self.settings.TAU)
            q = tf.reduce_mean(tf.linalg.matvec(target, tf.linspace(low, high, target.shape[1])))
            metrics = tf.stack([tf.reduce_mean(errors), actor_loss, q, below, above])
            return index + 1, tf.tensor_scatter_nd_update(all_errors, [[index]], [errors]), sums + metrics

        start = (0, tf.zeros_like(batches["rewards"]), tf.zeros(len(_METRICS)))
        more = lambda index, *_: index < tf.cast(count, tf.int32)  # noqa: E731
        return tf.while_loop(more, one_update, start, parallel_iterations=1)[1:]

    def _target(self, batch: dict[str, tf.Tensor], low: tf.Tensor, high: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """The projected distribution, and the mass that fell below and above the support."""
        features = self.target.trunk(batch["next_observations"])
        actor = self.target.actor if self.settings.USE_TARGET_ACTOR else self.online.actor
        probabilities = tf.nn.softmax(self.target.critic(tf.concat([features, tf.tanh(actor(features))], -1)))
        target, landed = losses.project(probabilities, batch["rewards"], batch["discounts"], low, high)
        size, atoms = target.shape
        beyond = (landed < -0.01, landed > atoms - 0.99)
        return target, *(tf.reduce_sum(tf.where(side, probabilities, 0.0)) / size for side in beyond)

    def _update_critic(self, batch: dict[str, tf.Tensor], target: tf.Tensor, rate: tf.Tensor) -> tuple[tf.Tensor, ...]:
        weights = self._critic_adam.weights
        with tf.GradientTape() as tape:
            features = self.online.trunk(batch["observations"])
            logits = self.online.critic(tf.concat([features, batch["actions"]], -1), training=True)
            errors = losses.categorical_divergence(target, logits)
            loss = tf.reduce_mean(batch["weights"] * errors)
            if penalty := self.settings.CRITIC_L2_LAMBDA:
                loss += penalty * tf.add_n([tf.nn.l2_loss(weight) for weight in weights if weight.shape.rank > 1])
        self._critic_adam.apply(tape.gradient(loss, weights), rate)
        return features, errors

    def _update_actor(self, features: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(self._actor_adam.weights)
            outputs = self.online.actor(features, training=True)
            probabilities = tf.nn.softmax(self.online.critic(tf.concat([features, tf.tanh(outputs)], -1)))
            values = tf.reduce_sum(probabilities * tf.linspace(0.0, _ACTOR_VALUE_RANGE, probabilities.shape[1]), -1)
            loss = self.settings.SATURATION_PENALTY * tf.reduce_mean(tf.square(outputs)) - tf.reduce_mean(values)
        self._actor_adam.apply(tape.gradient(loss, self._actor_adam.weights), rate)
        return loss

    def _fit_support(self) -> None:
        overflow = (0.0, 0.0)
        if self._edges[0] >= _EDGE_WINDOW:
            overflow, self._edges = tuple(self._edges[1:] / self._edges[0]), np.zeros(3)
            self._warn_of_clipping(overflow)
        old, had_scale = self.support.bounds, not self.support.provisional
        self.support.follow(self.statistics, overflow)
        if had_scale and self.support.bounds != old:
            self._move_atoms(old, self.support.bounds)

    def _move_atoms(self, old: tuple[float, float], new: tuple[float, float]) -> None:
        """Rewrites the critics' last layers, so that they predict on the new support what they did on the old."""
        matrix, offset = carry_over(old, new, self.settings.NUM_ATOMS)
        for critic in (self.online.critic, self.target.critic):
            kernel, bias = critic.variables[-2:]
            kernel.assign(kernel.numpy() @ matrix)
            bias.assign(bias.numpy() @ matrix + offset)
        for slot in self._critic_adam.means[-2:] + self._critic_adam.squares[-2:]:
            slot.assign(slot.numpy() @ matrix)

    def _warn_of_clipping(self, overflow: tuple[float, float]) -> None:
        for name, given, mass in zip(("V_MIN", "V_MAX"), self.support.given, overflow, strict=True):
            if given is not None and mass > _CLIPPING and not self._warned_of_clipping:
                self._warned_of_clipping = True
                warn(
                    f"{name} is clipping the critic: {mass:.0%} of its targets' mass lies beyond it. Widen it, "
                    "or leave out V_MIN and V_MAX to have the range found."
                )

    def acting_network(self) -> Network:
        return Network("deterministic", self.normaliser(), self.online.trunk.to_numpy(), self.online.actor.to_numpy())

    def policy_network(self) -> Network:
        networks = self.target if self.settings.AVERAGE_POLICY else self.online
        trunk, actor, critic = (stack.to_numpy() for stack in (networks.trunk, networks.actor, networks.critic))
        support = np.linspace(*self.support.bounds, self.settings.NUM_ATOMS) / self.task.reward_gain
        return Network("deterministic", self.normaliser(), trunk, actor, critic, support=support)

    def variables(self) -> dict[str, list[tf.Variable]]:
        return {
            "online": self.online.variables,
            "target": self.target.variables,
            "actor_adam": self._actor_adam.variables,
            "critic_adam": self._critic_adam.variables,
            "steps": [self._steps],
        }

    def summary(self) -> str:
        stacks = {"encoder": self.online.trunk, "actor": self.online.actor, "critic": self.online.critic}
        return "\n".join(stack.summary(name) for name, stack in stacks.items() if stack.layers)

    def snapshot(self) -> tuple[dict[str, Any], Iterable[tuple[str, np.ndarray]]]:
        state, arrays = super().snapshot()
        support = {"bounds": self.support.bounds, "provisional": self.support.provisional}
        return state | {"support": support, "edges": self._edges.tolist()}, arrays

    def restore(self, state: dict[str, Any], archive: Archive) -> None:
        super().restore(state, archive)
        self.support.bounds = tuple(state["support"]["bounds"])
        self.support.provisional, self._edges = state["support"]["provisional"], np.array(state["edges"])

    def _store(self, agent: int, experience: Any) -> None:
        self.replay.add(agent, experience)
