"""Handing jobs to agents, as fast as the rate limiter allows."""

import math
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from d4pg.acting.exploration import noise_share
from d4pg.acting.jobs import Collect, Report
from d4pg.algorithms.algorithm import UpdateSchedule
from d4pg.policy.network import Network
from d4pg.runtime.supervisor import Supervisor
from d4pg.training.budget import Budget, Counters
from d4pg.training.workers import agent_name

if TYPE_CHECKING:
    from d4pg.algorithms.learner import BaseLearner

_PROVEN_STEPS = 20  # a worker that gives this many between faults is still worth replacing
_FEWEST_TO_LEARN_FROM = 1000
_MOST_JOB_BYTES = 100e6
_LONGEST_JOB_SECONDS = 2.0  # so that a slow simulator's steps are seen, and saved, as they come


class Limiter:
    """Keeps agents and learner in step. `steps_ahead` have arrived, and no update has yet been made for them."""

    def __init__(self, schedule: UpdateSchedule, steps_ahead: float) -> None:
        self.schedule = schedule
        self.steps_ahead = steps_ahead

    def may_collect(self, steps_under_way: int) -> bool:
        return self.steps_ahead + steps_under_way < self.schedule.slack

    def updates_due(self, more_to_come: bool) -> int:
        """Waits for a full call's worth, unless collecting is over."""
        schedule = self.schedule
        earned = self.steps_ahead / schedule.steps_per_update
        due = math.floor(earned + 1e-6) if more_to_come or schedule.off_policy else math.ceil(earned - 1e-6)
        if due >= schedule.updates_per_call:
            return schedule.updates_per_call
        return 0 if more_to_come else max(0, due)

    def collected(self, report: Report) -> None:
        if self.schedule.off_policy:
            self.steps_ahead += report.steps
        elif not report.warm_up:
            self.steps_ahead += report.steps_with_resets

    def updated(self, count: int) -> None:
        self.steps_ahead = max(0.0, self.steps_ahead - count * self.schedule.steps_per_update)


@dataclass
class _HeldWeights:
    """The weights that an agent acts with, and how much it has done with them."""

    network: Network
    updates: int  # the learner's, when they were taken
    episodes: int = 0
    steps: int = 0


class Collection:
    """Gives the agents their jobs. `attributes` are those that callbacks have set on the simulators."""

    def __init__(
        self, learner: "BaseLearner", limiter: Limiter, supervisor: Supervisor, counters: Counters, budget: Budget
    ) -> None:
        settings, task = learner.settings, learner.task
        self.learner = learner
        self._settings = settings
        self._supervisor = supervisor
        self._counters = counters
        self._budget = budget
        self.limiter = limiter
        self.attributes: dict[str, Any] = {}
        self.resumed_attributes: dict[str, Any] = {}  # those of earlier launches
        self.agents = {agent_name(index): index for index in range(settings.agents)}
        self._queue = deque(self.agents)  # the agent that has waited longest comes first
        wanted = max(settings.WARMUP_STEPS or 0, settings.BATCH_SIZE if limiter.schedule.off_policy else 0)
        self._warmup = min(wanted, (settings.MAX_ENV_STEPS or 4 * wanted) // 4)
        self._longest_job = max(limiter.schedule.job_steps, int(_MOST_JOB_BYTES / task.observer.dtype.itemsize))
        # A process that dies takes its job's steps with it, so its successor gets shorter jobs for a while.
        self._safe_steps = dict.fromkeys(self.agents, math.inf)
        self._steps_since_fault = dict.fromkeys(self.agents, 0)
        self.steps_under_way = 0
        self._held: dict[str, _HeldWeights] = {}
        self._newest: tuple[Network, int] | None = None  # the acting network, and the updates behind it

    def warming_up(self) -> bool:
        return self._counters.env_steps < self._warmup

    def enough_to_learn_from(self) -> bool:
        has_logs = self._settings.DEMONSTRATIONS is not None and self._settings.CONTROLLER is None
        return has_logs or self._counters.env_steps >= min(self._warmup, _FEWEST_TO_LEARN_FROM)

    def begin_warmup(self) -> None:
        """Gives each agent its warm-up as one long job, since no more are handed out while the update is compiled."""
        if self._settings.REPRODUCIBLE:  # there, it would depend on which agents have started yet
            return
        share = -(-(self._warmup - self._counters.env_steps) // len(self.agents))
        for name in self.agents if self.warming_up() and not self._warms_up_with_weights() else ():
            self._offer(name, min(share, self._longest_job), queue_length=1)

    def hand_out(self) -> None:
        for queue_length in range(1, 2 if self._settings.REPRODUCIBLE else self.limiter.schedule.queued_jobs + 1):
            for name in list(self._queue):
                self._offer(name, self.limiter.schedule.job_steps, queue_length)

    def all_idle(self) -> bool:
        return all(self._supervisor.has_room(name) for name in self.agents)

    def received(self, name: str, job: Collect, report: Report) -> None:
        self.steps_under_way -= job.steps
        self._counters.env_steps += report.steps
        self._counters.episodes += len(report.episodes)
        self.limiter.collected(report)
        self._safe_steps[name] *= 1.02
        if held := self._held.get(name):
            held.episodes += len(report.episodes)
            held.steps += report.steps
        self._steps_since_fault[name] += report.statistics.rewards.count
        if self._steps_since_fault[name] >= _PROVEN_STEPS:
            self._supervisor.mark_healthy(name)

    def lost(self, name: str, jobs: list[Collect]) -> None:
        self.steps_under_way -= sum(job.steps for job in jobs)
        if jobs and not self._steps_since_fault[name]:
            self._safe_steps[name] = max(_PROVEN_STEPS, min(jobs[0].steps, self.limiter.schedule.job_steps) / 3)
        self._steps_since_fault[name] = 0

    def _warms_up_with_weights(self) -> bool:
        """A policy that is trained already, or that has logs to imitate, does better than random actions."""
        s = self._settings
        return s.START_FROM is not None or (s.DEMONSTRATIONS is not None and s.CONTROLLER is None)

    def _offer(self, name: str, steps: int, queue_length: int) -> None:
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
        held = None if warm_up else self._weights_for(name)
        job = self._job(int(min(steps, room)), warm_up, held.updates if held else self._counters.updates)
        self._supervisor.send(name, job, held.network if held else None)
        self.steps_under_way += job.steps
        self._queue.remove(name)
        self._queue.append(name)

    def _job(self, steps: int, warm_up: bool, updates: int) -> Collect:
        s, learner, progress = self._settings, self.learner, self._budget.progress()
        may_be_short = (self.limiter.schedule.off_policy or warm_up) and not s.REPRODUCIBLE
        return Collect(
            steps=steps,
            warm_up=warm_up,
            progress=progress,
            noise_share=noise_share(s, self._counters.episodes / len(self.agents), progress),
            seconds=_LONGEST_JOB_SECONDS if may_be_short else None,
            updates=updates,
            discount=learner.discount,
            reward_terms=learner.reward_terms if learner.replay is None else (),  # a replay's are added as it is read
            reward_unit=learner.statistics.reward_unit(),
            attributes=self.attributes,
            resumed_attributes=self.resumed_attributes,
        )

    def _weights_for(self, name: str) -> _HeldWeights:
        s, held = self._settings, self._held.get(name)
        if held and self.limiter.schedule.off_policy:
            is_due = (
                held.steps >= s.UPDATE_AGENT_STEPS
                if s.UPDATE_AGENT_STEPS
                else held.episodes >= (s.UPDATE_AGENT_EP or 0)
            )
            if not is_due:
                return held
        if self._newest is None or self._newest[1] != self._counters.updates:
            self._newest = self.learner.acting_network().checked(), self._counters.updates
        self._held[name] = _HeldWeights(*self._newest)
        return self._held[name]
