"""D4PG between compiled calls: drawing batches, moving the support, and the schedules."""

import dataclasses
import itertools
from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from d4pg.acting.exploration import between
from d4pg.acting.jobs import Report
from d4pg.algorithms.d4pg.batches import Batch, BatchSource, Sample
from d4pg.algorithms.d4pg.config import D4PGConfig
from d4pg.algorithms.d4pg.critic import Critic, support_for
from d4pg.algorithms.d4pg.limit_penalty import LimitPenalty
from d4pg.algorithms.d4pg.n_step_share import NStepShare
from d4pg.algorithms.d4pg.networks import Networks
from d4pg.algorithms.d4pg.update import Coefficients, Results, Update
from d4pg.algorithms.d4pg.warm_start import WarmStart
from d4pg.algorithms.learner import Learner
from d4pg.algorithms.schedule import UpdateSchedule
from d4pg.config.settings import Settings
from d4pg.files import Arrays, Json
from d4pg.networks.compiling import compiled
from d4pg.networks.optimiser import move_towards
from d4pg.policy.network import Network
from d4pg.policy.stored import StoredPolicy
from d4pg.policy.task import Task
from d4pg.replay.buffer import Replay
from d4pg.replay.frames import Framed
from d4pg.replay.statistics import Tally
from d4pg.replay.transitions import NStepPacker, Rollout

_MOST_LOGGED_WEIGHT = 2000  # steps: a long log of a plant at rest must not outweigh the simulator in the normaliser
_SMOOTHNESS_RAMP_UPDATES = 6000  # at full weight from the start, it would keep a policy from finding what pays


class D4PG(Learner):
    replay: Replay

    def __init__(self, settings: Settings, task: Task, schedule: UpdateSchedule) -> None:
        super().__init__(settings, task, schedule)
        self.config = config = D4PGConfig.of(settings)
        self._warm_start, self._n_step_share = WarmStart(settings), NStepShare(config.always_n_steps)
        self._limit_penalty = LimitPenalty() if task.preprocessing.limits else None
        self.source = BatchSource(settings, config, task, self._warm_start.clones)
        self.replay = self.source.replay
        self.online, self.target = Networks(settings, task, self.rng), Networks(settings, task, self.rng)
        move_towards(self.target.variables, self.online.variables, 1)
        self.critic = Critic(config, self.online, self.target, support_for(settings))
        self._update = Update(config, task, self.online, self.target, self.critic)
        self._run_updates = compiled(self._update.__call__, task)

    def take(self, agent: int, report: Report) -> None:
        super().take(agent, report)
        if report.hindsight is not None:
            self.replay.add(agent, report.hindsight)

    def demonstrate(self, log: Rollout) -> None:
        statistics, _ = Tally(self.task.observer, "DEMONSTRATIONS")(log, self.discount)  # its reader has warned
        moments = {name: part.weighing_at_most(_MOST_LOGGED_WEIGHT) for name, part in statistics.observations.items()}
        self.statistics += dataclasses.replace(statistics, observations=moments)
        self.source.demonstrate(NStepPacker(self.config.n_steps)(log))

    def start_from(self, policy: StoredPolicy) -> None:
        super().start_from(policy)
        assert policy.network.support is not None
        for networks in (self.online, self.target):
            for name, graph in policy.network.graphs().items():
                getattr(networks, name).load(graph, name)
        self.statistics = self.critic.inherit(policy.network.support * policy.task.reward_gain, self.statistics)
        if self.settings.DISCOUNT_RATE is None:
            self.discount = policy.discount

    def can_update(self) -> bool:
        return self.source.has_rows()

    def update(self, count: int, progress: float) -> None:
        statistics = self.statistics
        if self._limit_penalty:
            statistics = self._limit_penalty.widen(statistics, self.discount)
        self.critic.fit_support(statistics, self.discount)
        beta = between(self.settings.PRIORITY_BETA_START, self.settings.PRIORITY_BETA_END, progress)
        sample, batches = self.draw(beta)
        coefficients = self.coefficients(progress)
        results = self.learn_from(batches, count, coefficients)
        errors, overflow = np.maximum(results.errors[:count], 0), results.overflow / count

        # Recording comes first, since it stops a run whose numbers are no longer finite.
        self.record({"loss/critic": errors.mean(), "value/q": self.critic.support.centre + results.values.mean()})
        self.record({"priority/max": errors.max(), "priority/mean": errors.mean(), "priority/beta": beta})
        self.record({"support/mass_below": overflow[0], "support/mass_above": overflow[1]})
        self.record(dict(zip(("support/low", "support/high"), self.critic.atoms()[[0, -1]], strict=True)))
        self.record({"value/discount": self.discount, "value/n_step_share": self._n_step_share()})
        self.record({"loss/smoothness_weight": coefficients.smoothness_weight})
        actor_updates, actor_loss, action_gap = results.actor_sums.tolist()
        if actor_updates:
            self.record({"loss/actor": actor_loss / actor_updates, "value/action_gap": action_gap / actor_updates})
            self._n_step_share.add(action_gap / actor_updates, count)

        self.source.prioritise(sample, errors)
        self.critic.add_overflow(overflow, count)
        self.critic.support.focus(sample.rows["rewards"][..., 0], results.values, count)
        self.critic.optimiser.maintain()
        self._update.actor_optimiser.maintain()

    def draw(self, beta: float) -> tuple[Sample, Batch]:
        """Batches for a whole compiled call, whose shapes never change. `beta` is the importance weights' exponent."""
        logged_share = self._warm_start.emphasis(self._updates()).logged_share
        sample = self.source.sample(self.schedule.updates_per_call, beta, logged_share, self.rng)
        if self._limit_penalty:  # the sample's rows are a copy
            sample.rows["rewards"] -= self._limit_penalty(sample.rows["excess"], self.statistics)
        return sample, self.source.batches(sample, self._n_step_share(), self.discount, self.rng)

    def learn_from(self, batches: Batch, count: int, coefficients: Coefficients) -> Results:
        """One update on each of the first `count` batches."""
        support = self.critic.support
        # In float64, since the centre may be far larger than the differences that matter.
        rewards = batches.rewards + (batches.discounts - 1) * support.centre
        batches = batches._replace(rewards=rewards.astype(np.float32), discounts=batches.discounts.astype(np.float32))
        arguments = batches, np.array(count, np.int32), self.normalisers(), support.grid(), coefficients
        return Results(*(tensor.numpy() for tensor in self._run_updates(*arguments)))

    def acting_network(self) -> Network:
        trunk, actor = self.online.trunk.to_graph(), self.online.actor.to_graph()
        return Network(self.task.actions, self.normalisers(), trunk, actor)

    def policy_network(self) -> Network:
        networks = self.target if self.settings.AVERAGE_POLICY else self.online
        trunk, actor, critic = (block.to_graph() for block in (networks.trunk, networks.actor, networks.critic))
        support = self.critic.atoms() / self.task.reward_gain
        return Network(self.task.actions, self.normalisers(), trunk, actor, critic, support=support)

    def variables(self) -> dict[str, list[tf.Variable]]:
        return {
            "online": self.online.variables,
            "target": self.target.variables,
            "actor_adam": self._update.actor_optimiser.variables,
            "critic_adam": self.critic.optimiser.variables,
            "steps": [self._update.steps],
        }

    def summary(self) -> str:
        blocks = {"encoder": self.online.trunk, "actor": self.online.actor, "critic": self.online.critic}
        return "\n".join(block.summary(name) for name, block in blocks.items() if block.variables)

    def snapshot(self) -> tuple[Json, Iterable[tuple[str, np.ndarray]]]:
        state, arrays = super().snapshot()
        state |= self.critic.state() | {"action_gap": self._n_step_share.gap}
        if self._limit_penalty:
            state |= self._limit_penalty.state()
        return state, itertools.chain(arrays, self.source.snapshot())

    def restore(self, state: Json, archive: Arrays) -> None:
        super().restore(state, archive)
        self.source.restore(archive)
        self.critic.restore(state)
        self._n_step_share.gap = state["action_gap"]
        if self._limit_penalty:
            self._limit_penalty.restore(state)

    def _store(self, agent: int, experience: np.ndarray | Framed) -> None:
        indices = self.replay.add(agent, experience)
        if self._limit_penalty:
            self._limit_penalty.add(self.replay.rows(indices)["excess"][:, 0])

    def _updates(self) -> int:
        return int(self._update.steps.numpy())

    def coefficients(self, progress: float) -> Coefficients:
        """The rates and the weights of the losses, when this share of the budget is spent."""
        updates, (actor_rate, critic_rate) = self._updates(), self.rates(progress)
        emphasis = self._warm_start.emphasis(updates)
        coefficients = Coefficients(
            actor_rate=actor_rate * emphasis.actor_rate,
            critic_rate=critic_rate * self.critic.rate_boost(updates),
            policy_gradient_weight=emphasis.policy_gradient,
            cloning_weight=emphasis.cloning,
            smoothness_weight=self.config.smoothness * min(1, updates / _SMOOTHNESS_RAMP_UPDATES),
            travel_price=self.travel_price(),
        )
        return Coefficients(*(np.array(value, np.float32) for value in coefficients))
