"""Handing jobs to agents, as fast as the rate limiter allows."""

import math
from collections import deque
from collections.abc import Callable

from d4pg.acting.exploration import noise_share
from d4pg.acting.jobs import Collect, Report
from d4pg.algorithms.schedule import Limiter, UpdateSchedule
from d4pg.config.settings import Settings
from d4pg.policy.network import Network
from d4pg.policy.task import Task
from d4pg.runtime.supervisor import Supervisor
from d4pg.training.budget import Budget, Counters
from d4pg.training.workers import agent_name

_PROVEN_STEPS = 20  # a worker that gives this many between faults is still worth replacing
_FEWEST_TO_LEARN_FROM = 1000
_MOST_JOB_BYTES = 100e6
_LONGEST_JOB_SECONDS = 2.0  # so that a slow simulator's steps are seen, and saved, as they come


class Collection:
    def __init__(
        self,
        settings: Settings,
        task: Task,
        schedule: UpdateSchedule,
        supervisor: Supervisor,
        counters: Counters,
        budget: Budget,
    ) -> None:
        self._settings, self._supervisor = settings, supervisor
        self._counters, self._budget = counters, budget
        self.limiter = Limiter(schedule)
        self.agents = {agent_name(index): index for index in range(settings.agents)}
        self._turns = deque(self.agents)
        wanted = max(settings.WARMUP_STEPS or 0, settings.BATCH_SIZE if schedule.off_policy else 0)
        self.discount, self.travel_price = settings.discount, 0.0  # sent with each job
        self._longest_job = max(schedule.job_steps, int(_MOST_JOB_BYTES / task.observer.dtype.itemsize))
        # A process that dies takes its job's steps with it, so its successor gets shorter jobs for a while.
        self._safe_steps = dict.fromkeys(self.agents, math.inf)
        self._warmup = min(wanted, (settings.MAX_ENV_STEPS or 4 * wanted) // 4)
        self.steps_under_way = 0
        self._steps_since_fault = dict.fromkeys(self.agents, 0)
        # For each agent: the weights that it has, their version, and the episodes that it has played with them.
        self._held: dict[str, tuple[Network | None, int]] = {}
        self._episodes_with_held = dict.fromkeys(self.agents, 0)
        self._newest: tuple[Network | None, int] = (None, -1)

    def warming_up(self) -> bool:
        return self._counters.env_steps < self._warmup

    def enough_to_learn_from(self) -> bool:
        has_logs = self._settings.DEMONSTRATIONS is not None and self._settings.CONTROLLER is None
        return has_logs or self._counters.env_steps >= min(self._warmup, _FEWEST_TO_LEARN_FROM)

    def begin_warmup(self) -> None:
        """Gives each agent its warm-up as one long job, since no more are handed out while TensorFlow loads."""
        share = -(-(self._warmup - self._counters.env_steps) // len(self.agents))
        for name in self.agents if self.warming_up() and not self._warms_up_with_weights() else ():
            self._offer(name, min(share, self._longest_job), 1, None)

    def hand_out(self, network: Callable[[], Network]) -> None:
        for queue_length in range(1, 2 if self._settings.REPRODUCIBLE else self.limiter.schedule.queued_jobs + 1):
            for name in list(self._turns):
                self._offer(name, self.limiter.schedule.job_steps, queue_length, network)

    def all_idle(self) -> bool:
        return all(self._supervisor.has_room(name) for name in self.agents)

    def received(self, name: str, job: Collect, report: Report) -> None:
        self.steps_under_way -= job.steps
        self._counters.env_steps += report.steps
        self._counters.episodes += len(report.episodes)
        self.limiter.collected(report.steps, report.slots, report.warm_up)
        self._safe_steps[name] *= 1.02
        self._episodes_with_held[name] += len(report.episodes)
        self._steps_since_fault[name] += report.statistics.rewards.count
        if self._steps_since_fault[name] >= _PROVEN_STEPS:
            self._supervisor.forgive(name)

    def lost(self, name: str, jobs: list[Collect]) -> None:
        self.steps_under_way -= sum(job.steps for job in jobs)
        if jobs and not self._steps_since_fault[name]:
            self._safe_steps[name] = max(_PROVEN_STEPS, min(jobs[0].steps, self.limiter.schedule.job_steps) / 3)
        self._steps_since_fault[name] = 0

    def _warms_up_with_weights(self) -> bool:
        """A policy that is trained already, or that has logs to imitate, does better than random actions."""
        s = self._settings
        return s.START_FROM is not None or (s.DEMONSTRATIONS is not None and s.CONTROLLER is None)

    def _offer(self, name: str, steps: int, queue_length: int, network: Callable[[], Network] | None) -> None:
        warm_up = self.warming_up() and not self._warms_up_with_weights()
        room = self._warmup - self._counters.env_steps if warm_up else self._budget.steps_left()
        room = min(room, self._budget.steps_left()) - self.steps_under_way
        if room <= 0 or not self._supervisor.has_room(name, queue_length):
            return
        # What the critic settles on must be gathered first, whatever the limiter owes it.
        gathering = warm_up or (
            not self.enough_to_learn_from() and self._counters.env_steps + self.steps_under_way < self._warmup
        )
        if not (gathering or self.limiter.may_collect(self.steps_under_way)):
            return
        steps = int(min(steps, self._safe_steps[name]))
        steps += -steps % self._settings.envs_per_agent
        weights, version = (
            self._weights_for(name, network) if network and not warm_up else (None, self._counters.updates)
        )
        elastic = (self.limiter.schedule.off_policy or warm_up) and not self._settings.REPRODUCIBLE
        noise = noise_share(self._settings, self._counters.episodes / len(self.agents), self._budget.progress())
        seconds = _LONGEST_JOB_SECONDS if elastic else None
        job = Collect(int(min(steps, room)), warm_up, noise, seconds, version, self.discount, self.travel_price)
        self._supervisor.send(name, job, weights)
        self.steps_under_way += job.steps
        self._turns.remove(name)
        self._turns.append(name)

    def _weights_for(self, name: str, network: Callable[[], Network]) -> tuple[Network | None, int]:
        if name not in self._held or self._episodes_with_held[name] >= (
            self.limiter.schedule.episodes_per_weights or 0
        ):
            if self._newest[1] != self._counters.updates:
                self._newest = (network().checked(), self._counters.updates)
            self._held[name], self._episodes_with_held[name] = self._newest, 0
        return self._held[name]
