"""Probing the simulator, and completing the plan with what is found. The simulator is only ever made in workers.

1. `describe` starts the workers, and learns the simulator's spaces, speed, and declared TRACKING and LIMITS.
2. `send_probes` has the evaluator tune the PI loops, measure CONTROLLER's travel and find MEMORY, as needed.
3. The caller loads TensorFlow meanwhile.
4. `finish` collects the results, and rebuilds the workers if the control law has changed.
"""

import contextlib
import dataclasses
from collections.abc import Callable

from d4pg.acting.jobs import Describe
from d4pg.config.settings import Settings
from d4pg.policy.preprocessing import Preprocessing
from d4pg.policy.task import Task
from d4pg.runtime.supervisor import Finished
from d4pg.training.budget import Counters
from d4pg.training.fitting import fit_to_memory, fit_to_task
from d4pg.training.plan import Plan
from d4pg.training.probes import Probe, awaits_pi, probes_for, will_change_the_law, with_results
from d4pg.training.workers import EVALUATOR, Workers

_RETRIES = 2  # of probes that a fault of the simulator cut short


class Interrupted(Exception):
    """A signal came before there was anything to save."""


class Probing(contextlib.ExitStack):
    """A context manager that owns the workers. `plan` and `task` are final once `finish` has returned."""

    task: Task
    workers: Workers

    def __init__(self, plan: Plan, counters: Counters, should_stop: Callable[[], object]) -> None:
        super().__init__()
        self.plan, self._counters, self._should_stop = plan, counters, should_stop
        self._wanted_replay_size = plan.settings.REPLAY_MEM_SIZE
        self._probes: list[Probe] = []

    def describe(self) -> None:
        """Starts the workers and fits the plan to their descriptions. Refuses settings that do not suit."""
        s = self.plan.settings
        self._start_workers()
        # Whichever agent is ready first tries the simulator, unless that chance would show in the result.
        agents = self.workers.names[: 1 if s.REPRODUCIBLE else s.agents]
        descriptions = self.workers.ask(Describe(timed=not s.REPRODUCIBLE), [agents, [EVALUATOR]])
        if descriptions is None:
            raise Interrupted
        self.plan, self.task = fit_to_task(self.plan, *descriptions), descriptions[0].task
        if self.plan.settings.agents != s.agents:  # each instance's worker_index depends on how many there are
            self.close()
            self._start_workers()

    def send_probes(self) -> bool:
        """Queues the probes. Returns False if their results are sure to outdate what agents collect meanwhile."""
        self._probes = probes_for(self.plan, self.task)
        for probe in self._probes:
            self.workers.send(EVALUATOR, probe)
        return not will_change_the_law(self.plan, self._probes)

    def finish(self) -> bool:
        """Waits for the probes and applies their results. Returns whether the workers were rebuilt."""
        first_task, lacked_controller = self.task, awaits_pi(self.plan)
        self.plan, self.task = with_results(self.plan, self.task, self._probes, self._collect())
        if rebuilt := lacked_controller or self.task != first_task:
            # Observations may have grown, so the replay is sized again.
            self.plan = fit_to_memory(self.plan.with_settings(REPLAY_MEM_SIZE=self._wanted_replay_size), self.task)
            self.workers.rebuild(_settings_for_workers(self.plan), self.task.preprocessing)
            self._stop_if_asked()
        self._count_restarts()
        return rebuilt

    def _collect(self) -> list[Finished]:
        """The probes that were done. A fault loses one and all that are queued behind it, so those are sent again."""
        finished = self.workers.wait_for(EVALUATOR)
        for _ in range(_RETRIES):
            self._stop_if_asked()
            for probe in self._probes[len(finished) :]:
                self.workers.send(EVALUATOR, probe)
            finished += self.workers.wait_for(EVALUATOR)
        self._stop_if_asked()
        self.workers.forgive(EVALUATOR)  # probes drive the simulator harder than a policy will
        return finished

    def _start_workers(self) -> None:
        settings, preprocessing = _settings_for_workers(self.plan), _preprocessing_before_probes(self.plan)
        self.workers = Workers(settings, self.plan.env_name, self._counters.launches, preprocessing, self._should_stop)
        self.enter_context(self.workers)
        self.callback(self._count_restarts)
        self._stop_if_asked()

    def _stop_if_asked(self) -> None:
        if self._should_stop():
            raise Interrupted

    def _count_restarts(self) -> None:
        self._counters.agent_restarts += self.workers.restarts_while_waiting
        self.workers.restarts_while_waiting = 0


def _settings_for_workers(plan: Plan) -> Settings:
    """The settings, with the tuned loops in place of CONTROLLER="pi", or no controller until they are tuned."""
    return dataclasses.replace(plan.settings, CONTROLLER=plan.pi) if plan.settings.CONTROLLER == "pi" else plan.settings


def _preprocessing_before_probes(plan: Plan) -> Preprocessing:
    """The settings' preprocessing, with the control law of the checkpoint or START_FROM's policy if there is one."""
    preprocessing = Preprocessing.of(plan.settings)
    if plan.earlier_task is None:
        return preprocessing
    earlier = plan.earlier_task.preprocessing
    return dataclasses.replace(
        preprocessing,
        tracking=earlier.tracking or (),  # None would take what the simulator declares
        memory=earlier.memory,
        pid=earlier.pid if plan.settings.CONTROLLER == "pi" else None,
    )
