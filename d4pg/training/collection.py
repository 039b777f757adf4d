"""Handing jobs to agents, at the pace that the limiter allows."""

from collections import deque
from collections.abc import Callable
from typing import Any

from d4pg.acting.exploration import noise_share
from d4pg.config.settings import Settings
from d4pg.experience.limiter import Limiter, Pace
from d4pg.records import Collect, Report
from d4pg.runtime.supervisor import Supervisor
from d4pg.training.budget import Budget, Counters
from d4pg.training.workers import agent_name

_PROVEN_STEPS = 1000  # after which an agent's fault is not the last one recurring
_FEWEST_TO_LEARN_FROM = 1000
_LONGEST_JOB_SECONDS = 2.0  # so that a slow simulator's steps are seen, and saved, as they come


class Collection:
    def __init__(
        self, settings: Settings, pace: Pace, supervisor: Supervisor, counters: Counters, budget: Budget
    ) -> None:
        self._settings, self._pace, self._supervisor = settings, pace, supervisor
        self._counters, self._budget = counters, budget
        self.limiter = Limiter(pace)
        self.agents = {agent_name(index): index for index in range(settings.agents)}
        self._turns = deque(self.agents)
        wanted = max(settings.WARMUP_STEPS, settings.BATCH_SIZE if pace.off_policy else 0)
        self._warmup = min(wanted, (settings.MAX_ENV_STEPS or 4 * wanted) // 4)
        self.steps_under_way = 0
        self._steps_since_fault = dict.fromkeys(self.agents, 0)
        # For each agent: the weights that it has, their version, and the episodes that it has played with them.
        self._held: dict[str, tuple[Any, int]] = {}
        self._episodes_with_held = dict.fromkeys(self.agents, 0)
        self._newest: tuple[Any, int] = (None, -1)

    def warming_up(self) -> bool:
        return self._counters.env_steps < self._warmup

    def enough_to_learn_from(self) -> bool:
        return self._counters.env_steps >= min(self._warmup, _FEWEST_TO_LEARN_FROM)

    def begin_warmup(self) -> None:
        """In one long job each, since nobody will hand out more while TensorFlow loads."""
        share = -(-(self._warmup - self._counters.env_steps) // len(self.agents))
        for name in self.agents if self.warming_up() else ():
            self._offer(name, share, 1, lambda: None)

    def hand_out(self, network: Callable[[], Any]) -> None:
        for queue_length in range(1, 2 if self._settings.REPRODUCIBLE else self._pace.queued_jobs + 1):
            for name in list(self._turns):
                self._offer(name, self._pace.job_steps, queue_length, network)

    def all_idle(self) -> bool:
        return all(self._supervisor.has_room(name) for name in self.agents)

    def received(self, name: str, job: Collect, report: Report) -> None:
        self.steps_under_way -= job.steps
        self._counters.env_steps += report.steps
        self._counters.episodes += len(report.episodes)
        self.limiter.collected(report.steps, job.at_random)
        self._episodes_with_held[name] += len(report.episodes)
        self._steps_since_fault[name] += report.steps
        if self._steps_since_fault[name] >= _PROVEN_STEPS:
            self._supervisor.forgive(name)

    def lost(self, name: str, jobs: list[Collect]) -> None:
        self.steps_under_way -= sum(job.steps for job in jobs)
        self._steps_since_fault[name] = 0

    def _offer(self, name: str, steps: int, queue_length: int, network: Callable[[], Any]) -> None:
        at_random = self.warming_up()
        room = self._warmup - self._counters.env_steps if at_random else self._budget.steps_left()
        room = min(room, self._budget.steps_left()) - self.steps_under_way
        if room <= 0 or not self._supervisor.has_room(name, queue_length):
            return
        if not (at_random or self.limiter.may_collect(self.steps_under_way)):
            return
        steps += -steps % self._settings.envs_per_agent
        weights, version = (None, self._counters.updates) if at_random else self._weights_for(name, network)
        elastic = (self._pace.off_policy or at_random) and not self._settings.REPRODUCIBLE
        noise = noise_share(self._settings, self._counters.episodes / len(self.agents), self._budget.progress())
        job = Collect(int(min(steps, room)), at_random, noise, _LONGEST_JOB_SECONDS if elastic else None, version)
        self._supervisor.send(name, job, weights)
        self.steps_under_way += job.steps
        self._turns.remove(name)
        self._turns.append(name)

    def _weights_for(self, name: str, network: Callable[[], Any]) -> tuple[Any, int]:
        if name not in self._held or self._episodes_with_held[name] >= (self._pace.episodes_per_weights or 0):
            if self._newest[1] != self._counters.updates:
                self._newest = (network().checked(), self._counters.updates)
            self._held[name], self._episodes_with_held[name] = self._newest, 0
        return self._held[name]
