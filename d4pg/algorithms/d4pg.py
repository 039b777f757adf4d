"""D4PG's update (Barth-Maron et al. 2018), which DDPG and TD3 share. B is the batch."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np
import tensorflow as tf

from d4pg.algorithms import losses
from d4pg.algorithms.algorithm import UpdateSchedule
from d4pg.algorithms.critics import critic_for
from d4pg.algorithms.off_policy import Batch, OffPolicyLearner, Sample
from d4pg.algorithms.terms import ActorCritics, Networks, Term, add_up, built_in_actor_losses
from d4pg.config.settings import Settings
from d4pg.files import Arrays, Json
from d4pg.networks.optimiser import Adam, Soap, move_towards
from d4pg.policy.graph import Graph
from d4pg.policy.network import Network
from d4pg.policy.stored import StoredPolicy
from d4pg.policy.task import Task
from d4pg.replay.buffer import Layout
from d4pg.user_code import find_callable

_TARGET_NOISE_CLIP = 2.5  # standard deviations, as in TD3
_HARMLESS_GAP = 0.5  # in the units of the actor's objective, where 1 is about one step's regret
_GAP_LAG_UPDATES = 480

Results = dict[str, tf.Tensor]


class D4PGLearner(OffPolicyLearner):
    """Terms are functions of (batch, networks). Any may be added to the lists until the first update is traced.

    Attributes:
        actor_losses, critic_losses: Terms that give a scalar, which is added to that loss.
        target_terms: Terms that give [B] numbers, which are added to the rewards. They get the target networks.
        policy_gradient_weight: The weight of the critic's advice in the actor's loss. A head start fades it in.
        actor_rate_factor: A factor on the actor's learning rate, likewise.
    """

    def __init__(self, settings: Settings, task: Task, schedule: UpdateSchedule, layout: Layout) -> None:
        super().__init__(settings, task, schedule, layout)
        self.critic = critic_for(settings)
        self.online = ActorCritics(settings, task, self.critic.outputs, self.rng)
        self.target = ActorCritics(settings, task, self.critic.outputs, self.rng)
        move_towards(self.target.variables, self.online.variables, 1)
        kind = Soap if settings.OPTIMISER == "soap" else Adam
        optimiser = functools.partial(kind, decay=settings.WEIGHT_DECAY, max_norm=settings.MAX_GRAD_NORM)
        self.actor_optimiser = optimiser(self.online.actor.trainable)
        # The trunk learns from the critic's loss alone.
        self.critic_optimiser = optimiser([w for block in self.online.critic_blocks for w in block.trainable])
        last_layers = [block.variables[-2:] for block in self.online.critics + self.target.critics]
        online_last_layers = [variable for block in self.online.critics for variable in block.variables[-2:]]
        self.critic.attach(last_layers, self.critic_optimiser.moments_of(online_last_layers))
        self.actor_losses = built_in_actor_losses(settings, task) + _found(settings.ACTOR_LOSSES, "ACTOR_LOSSES")
        self.critic_losses = _found(settings.CRITIC_LOSSES, "CRITIC_LOSSES")
        self.target_terms: list[Term] = []
        self.policy_gradient_weight = 1.0
        self.actor_rate_factor = 1.0
        self.action_gap = 0.0
        self.updates = tf.Variable(0, dtype=tf.int64)
        self._actor_results: list[str] = []  # the names of the results that only an actor update gives

    def step(self, batch: Batch) -> Results:
        target, results = self._target(batch)
        batch, stored_outputs, critic_results = self._update_critics(batch, target)
        updates = self.updates.assign_add(1)

        def update_actor() -> Results:
            actor_results = self._update_actor(batch, stored_outputs)
            self._actor_results = list(actor_results)
            if self.settings.TARGET_UPDATE_PERIOD is None:
                share = 1 - (1 - self.settings.TAU) ** self.settings.ACTOR_DELAY  # TAU is for each critic update
                move_towards(self.target.variables, self.online.variables, share)
            return actor_results

        is_due = updates % self.settings.ACTOR_DELAY == 0
        actor_results = tf.cond(is_due, update_actor, lambda: dict.fromkeys(self._actor_results, 0.0))
        if period := self.settings.TARGET_UPDATE_PERIOD:
            copy = functools.partial(move_towards, self.target.variables, self.online.variables, 1)
            tf.cond(updates % period == 0, copy, lambda: None)
        return results | critic_results | actor_results | {"actor_updates": is_due}

    def _target(self, batch: Batch) -> tuple[tf.Tensor, Results]:
        """What the critics should say: r + discount * Z(s', actor(s')), with Z from the target critics."""
        fields = batch.next_observations
        actor = self.target.actor if self.settings.USE_TARGET_ACTOR else self.online.actor
        networks = Networks(self.target, self.critic, batch, fields, actor=actor)
        actions = networks.actor(networks.observations)
        rewards = batch.extras["critic_rewards"]
        for term in self.target_terms:
            rewards += term(batch._replace(next_observations=networks.observations), networks) / batch.extras["unit"]
        if self.settings.TARGET_NOISE:
            actions = tf.clip_by_value(actions + batch.extras["target_noise"], -1, 1)
        outputs, *of_twins = (critic(tf.concat([networks.observations, actions], -1)) for critic in self.target.critics)
        for twin_outputs in of_twins:
            is_lower = self.critic.value(twin_outputs) < self.critic.value(outputs)
            outputs = tf.where(is_lower[:, None], twin_outputs, outputs)
        results = self.critic.diagnostics(rewards, batch.discounts, outputs)
        return tf.stop_gradient(self.critic.target(rewards, batch.discounts, outputs)), results

    def _update_critics(self, batch: Batch, target: tf.Tensor) -> tuple[Batch, tf.Tensor, Results]:
        """One gradient step. Returns the batch with its observations encoded, and the first critic's outputs on it."""
        fields, variables = batch.observations, self.critic_optimiser.weights
        with tf.GradientTape() as tape:
            first = Networks(self.online, self.critic, batch, fields, trains_critic=True)
            twins = [first.with_critic(block) for block in self.online.critics[1:]]
            batch = batch._replace(
                observations=first.observations,
                next_observations=self.online.encode(batch.next_observations),  # computed only if a term uses it
                extras=batch.extras | {"fields": fields},
            )
            outputs = [each.critic_outputs(batch.observations, batch.actions) for each in (first, *twins)]
            row_losses = tf.add_n([self.critic.loss(own, target) for own in outputs])
            loss = tf.reduce_mean(batch.weights * row_losses) + sum(block.penalty() for block in self.online.critics)
            if weight := self.settings.CRITIC_L2_LAMBDA:
                loss += weight * tf.add_n([tf.nn.l2_loss(kernel) for kernel in variables if kernel.shape.rank > 1])
            for each in (*twins, first):  # the first critic's terms are the ones that are logged
                added, results = add_up(self.critic_losses, batch, each, taken=())
                loss += added
        self.critic_optimiser.apply(tape.gradient(loss, variables), batch.extras["critic_rate"])
        for block in self.online.critics:
            block.constrain()
        row_losses /= len(outputs)
        results |= {"loss/critic": tf.reduce_mean(row_losses), "priorities": self.critic.priorities(row_losses)}
        results["value/q"] = tf.reduce_mean(first.q(batch.observations, batch.actions))
        self._critic_results = list(results)
        return batch, outputs[0], results

    def _update_actor(self, batch: Batch, stored_outputs: tf.Tensor) -> Results:
        """One gradient step up the first critic. `stored_outputs` are that critic's, for the batch's own actions."""
        actor, variables = self.online.actor, self.actor_optimiser.weights
        networks = Networks(
            self.online, self.critic, batch, batch.extras["fields"], batch.observations, trains_actor=True
        )
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(variables)
            objectives = networks.objective(batch.observations, networks.actor(batch.observations))
            loss = -tf.reduce_mean(objectives)
            if networks.heads.has_continuous:
                outputs = networks.actor_outputs(batch.observations) * networks.heads.continuous
                saturation = losses.saturation_loss(outputs, self.settings.SATURATION_MARGIN)
                loss += self.settings.SATURATION_PENALTY * saturation
            added, results = add_up(self.actor_losses, batch, networks, taken=self._critic_results)
            loss = batch.extras["policy_gradient_weight"] * loss + added + actor.penalty()
        self.actor_optimiser.apply(tape.gradient(loss, variables), batch.extras["actor_rate"])
        actor.constrain()
        gaps = objectives - self.critic.objective(self.critic.value(stored_outputs))
        return results | {"loss/actor": loss, "value/action_gap": tf.reduce_mean(batch.weights * gaps)}

    # The rest runs between compiled calls.

    def update(self, count: int, progress: float) -> None:
        statistics = self.statistics
        for term in self.reward_terms:
            statistics = term.widen(statistics, self.discount)
        self.critic.prepare(statistics, self.discount)
        if self.settings.N_STEP_RETURNS is None:
            # The later actions of an N-step return were not the present policy's, and each biases it by the action
            # gap: the value of the policy's action less that of the stored one. So their share falls as that grows.
            self.n_step_share = (_HARMLESS_GAP / max(self.action_gap, _HARMLESS_GAP)) ** 4
        super().update(count, progress)
        self.critic_optimiser.maintain()
        self.actor_optimiser.maintain()

    def extras(self, sample: Sample, progress: float) -> dict[str, Any]:
        critic, (actor_rate, critic_rate) = self.critic, self.rates(progress)
        extras = {
            "actor_rate": actor_rate * self.actor_rate_factor,
            "critic_rate": critic_rate * critic.rate_factor(int(self.updates.numpy())),
            "policy_gradient_weight": self.policy_gradient_weight,
            "origin": critic.origin,
            "unit": critic.unit,
            # Worked out here in float64, since the origin may be far larger than the differences that matter.
            "critic_rewards": (sample.rewards + (sample.discounts - 1) * critic.origin) / critic.unit,
        }
        if scale := self.settings.TARGET_NOISE:
            noise = self.rng.standard_normal(sample.rows["actions"].shape).clip(-_TARGET_NOISE_CLIP, _TARGET_NOISE_CLIP)
            extras["target_noise"] = scale * noise * self.task.actions.is_continuous
        for term in (*self.target_terms, *self.critic_losses, *self.actor_losses):
            if hasattr(term, "extras"):
                extras |= term.extras(sample, self)
        return extras

    def digest(self, sample: Sample, results: dict[str, np.ndarray]) -> None:
        actor_updates = results.pop("actor_updates") > 0
        of_actor = {name: results.pop(name)[actor_updates] for name in self._actor_results}
        super().digest(sample, results | (of_actor if actor_updates.any() else {}))
        self.record({"value/n_step_share": self.n_step_share})
        self.record(self.critic.digest(sample.rows["rewards"][..., 0], results))
        if actor_updates.any():
            gap = float(of_actor["value/action_gap"].mean())
            self.action_gap += min(1, len(actor_updates) / _GAP_LAG_UPDATES) * (gap - self.action_gap)

    @property
    def deployed(self) -> ActorCritics:
        """The networks that are evaluated and saved."""
        return self.target if self.settings.AVERAGE_POLICY else self.online

    def acting_network(self) -> Network:
        return Network(
            self.task.actions, self.normalisers(), self.online.trunk.to_graph(), self.online.actor.to_graph()
        )

    def policy_network(self) -> Network:
        trunk, actor, critic = self.deployed.trunk, self.deployed.actor, self.deployed.critics[0]
        reading = self.critic.for_policy(self.task.reward_gain)
        stored_critic = {"critic": critic.to_graph(), **reading} if reading and critic.has_graph else {}
        return Network(self.task.actions, self.normalisers(), trunk.to_graph(), actor.to_graph(), **stored_critic)

    def network_with_critic(self) -> Network:
        block, gain = self.deployed.critics[0], self.task.reward_gain
        reading = self.critic.for_policy(gain)

        def outputs(inputs: np.ndarray) -> np.ndarray:
            found = block(tf.constant(inputs))
            return (found if reading else self.critic.value(found)[:, None]).numpy()

        reading_of_values = {"value_unit": self.critic.unit / gain}
        return dataclasses.replace(self.policy_network(), critic=cast(Graph, outputs), **reading or reading_of_values)

    def keras_models(self) -> dict[str, Any]:
        return {"actor": self.deployed.actor.model, "critic": self.deployed.critics[0].model}

    def start_from(self, policy: StoredPolicy) -> None:
        super().start_from(policy)
        network = policy.network
        for copy in (self.online, self.target):
            copy.trunk.load(network.trunk, "trunk")
            copy.actor.load(network.actor, "actor")
            if network.critic:  # a twin starts afresh, or it would stay a copy for good
                copy.critics[0].load(network.critic, "critic")
        if network.critic:
            steps = self.inherited_steps(policy)
            self.statistics = self.critic.inherit(network, policy.task.reward_gain, self.statistics, steps)

    def variables(self) -> dict[str, list[tf.Variable]]:
        return {
            "online": self.online.variables,
            "target": self.target.variables,
            "actor_adam": self.actor_optimiser.variables,
            "critic_adam": self.critic_optimiser.variables,
            "steps": [self.updates],
        }

    def summary(self) -> str:
        blocks = {"encoder": self.online.trunk, "actor": self.online.actor, "critic": self.online.critics[0]}
        return "\n".join(block.summary(name) for name, block in blocks.items() if block.variables)

    def snapshot(self) -> tuple[Json, Iterable[tuple[str, np.ndarray]]]:
        state, arrays = super().snapshot()
        return state | self.critic.state() | {"action_gap": self.action_gap}, arrays

    def restore(self, state: Json, archive: Arrays) -> None:
        super().restore(state, archive)
        self.critic.restore(state)
        self.action_gap = state["action_gap"]


def _found(functions: Sequence[object] | None, setting: str) -> list[Callable[..., Any]]:
    return [find_callable(function, setting) for function in functions or ()]
