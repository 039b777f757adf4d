"""Before training: describe the simulator, probe it, and complete the plan. It is only ever made in workers."""

import contextlib
import dataclasses
import math
from collections.abc import Callable

from d4pg.acting.agent import extra_shapes, with_vector_size
from d4pg.acting.hindsight import obstacle
from d4pg.acting.jobs import Describe, Description
from d4pg.acting.memory_probe import PROBED_STEPS, MemoryProbe, is_worth_probing, usual_poles
from d4pg.algorithms.builtin import algorithm, taking
from d4pg.config.settings import Settings
from d4pg.console import notice, say, warn
from d4pg.errors import Refusal
from d4pg.machine import available_cores
from d4pg.policy.preprocessing import Preprocessing
from d4pg.policy.task import Task
from d4pg.runtime.supervisor import Finished
from d4pg.training import memory
from d4pg.training.budget import Counters
from d4pg.training.callbacks import Extension
from d4pg.training.plan import Plan
from d4pg.training.resolve import MOST_AGENTS, applies
from d4pg.training.workers import EVALUATOR, RunWorkers

_RETRIES = 2  # of probes that a fault of the simulator cut short
_NOTABLE_SECONDS = 10.0
_SLOW_STEP_SECONDS = 1e-3  # a faster simulator needs no fitting, and its timing is mostly noise
_POLICY_SECONDS = 1.5e-4  # what an agent adds to each step
_LEARNER_BUSY_SECONDS = 4e-3  # with steps shorter than this, the learner needs a whole core
_WARMUP, _WARMUP_WITH_HEAD_START = 4000, 1000
_WARMUP_SHARE_OF_TIME = 0.1


class Interrupted(Exception):
    """A signal came before there was anything to save."""


class Preparation(contextlib.ExitStack):
    """A context manager that owns the workers. Call `describe`, load TensorFlow while the probes run, and `finish`.

    `plan`, `task` and `workers` are final after that.
    """

    task: Task
    workers: RunWorkers

    def __init__(self, plan: Plan, extension: Extension, counters: Counters, should_stop: Callable[[], object]) -> None:
        super().__init__()
        self.plan = extension.complete(plan)
        self._extension = extension
        self._counters = counters
        self._should_stop = should_stop
        self._wanted_replay_size = plan.settings.REPLAY_MEM_SIZE
        self._probes: list[object] = []

    def describe(self) -> None:
        """Starts the workers, fits the plan to their descriptions, and sends the probes. Refuses what does not suit."""
        s = self.plan.settings
        self._start_workers(_preprocessing_before_probes(self.plan))
        # Whichever agent is ready first tries the simulator, unless that chance would show in the result.
        agents = self.workers.names[: 1 if s.REPRODUCIBLE else s.agents]
        descriptions = self.workers.ask(Describe(timed=not s.REPRODUCIBLE), [agents, [EVALUATOR]])
        if descriptions is None:
            raise Interrupted
        training, evaluation = descriptions
        self.task = training.task
        self.plan = fit_to_task(self.plan, training, evaluation)
        if self.plan.settings.agents != s.agents:  # each instance's worker_index depends on how many there are
            self._start_workers(_preprocessing_before_probes(self.plan))
        if not self.plan.checkpoint:  # which holds the probes' results
            self._probes = [*self._extension.probes(self.plan, self.task), *_memory_probes(self.plan, training)]
        for probe in self._probes:
            self.workers.send(EVALUATOR, probe)

    def finish(self) -> None:
        """Waits for the probes and applies their results. If agents must then act otherwise, new ones start."""
        before = (self.task, self.plan.controller, self.plan.monitors)
        finished = self._collect()
        self.plan, self.task = self._extension.with_results(self.plan, self.task, self._probes, finished)
        self._settle_memory(finished)
        self.plan = self._extension.complete(self.plan)
        if (self.task, self.plan.controller, self.plan.monitors) != before:
            # Observations may have grown, so the replay is sized again.
            self.plan = fit_to_memory(self.plan.with_settings(REPLAY_MEM_SIZE=self._wanted_replay_size), self.task)
            self._start_workers(self.task.preprocessing)
        self._count_restarts()

    def _collect(self) -> list[Finished]:
        """The probes that were done. A fault loses one and all that are queued behind it, so those are sent again."""
        finished = self.workers.wait_for(EVALUATOR)
        for _ in range(_RETRIES):
            self._stop_if_asked()
            for probe in self._probes[len(finished) :]:
                self.workers.send(EVALUATOR, probe)
            finished += self.workers.wait_for(EVALUATOR)
        self._stop_if_asked()
        self.workers.mark_healthy(EVALUATOR)  # probes drive the simulator harder than a policy will
        return finished

    def _settle_memory(self, finished: list[Finished]) -> None:
        s = self.plan.settings
        if any(isinstance(probe, MemoryProbe) for probe in self._probes):
            results = [event.result for event in finished if isinstance(event.job, MemoryProbe)]
            if not results:
                notice("The simulator kept failing while MEMORY was probed. Give MEMORY=True or False to be sure.")
                results = [usual_poles() if s.MEMORY or s.TRACKING else ()]
            self.task = self.task.with_preprocessing(memory=results[0])
            if results[0] and s.MEMORY is None:
                say("Found MEMORY=True: the policy also sees a summary of its past observations and actions")
        self.plan = self.plan.with_settings(MEMORY=bool(self.task.preprocessing.memory))

    def _start_workers(self, preprocessing: Preprocessing) -> None:
        self.close()  # any earlier ones first, since a simulator may hold a port or a licence
        self.workers = RunWorkers(self.plan, preprocessing, self._counters.launches, self._should_stop)
        self.enter_context(self.workers)
        self.callback(self._count_restarts)
        self._stop_if_asked()

    def _stop_if_asked(self) -> None:
        if self._should_stop():
            raise Interrupted

    def _count_restarts(self) -> None:
        self._counters.agent_restarts += self.workers.restarts_while_waiting
        self.workers.restarts_while_waiting = 0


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
        stacked_images=earlier.stacked_images,
        pid=earlier.pid if plan.settings.CONTROLLER == "pi" else None,
    )


def _memory_probes(plan: Plan, found: Description) -> list[MemoryProbe]:
    """The probe, if there is anything to find. Only under MAX_SECONDS, a budget of time, can it be too slow."""
    s, seconds = plan.settings, PROBED_STEPS * found.step_seconds
    may_be_needed = s.MEMORY is None and not s.RECURRENT and is_worth_probing(found.task)
    if plan.start or not (s.MEMORY or may_be_needed):  # a starting policy brings its own memory
        return []
    if seconds > max(_NOTABLE_SECONDS, _WARMUP_SHARE_OF_TIME * (s.MAX_SECONDS or math.inf)):
        notice("MAX_SECONDS leaves no time to test whether the policy needs MEMORY. If it does, give MEMORY=True.")
        return [MemoryProbe(forced=s.MEMORY is True, steps=0)]
    if seconds > _NOTABLE_SECONDS:
        say(f"Testing whether the policy needs MEMORY, for about {seconds:.0f} s. MEMORY=False skips that.")
    return [MemoryProbe(forced=s.MEMORY is True)]


def fit_to_task(plan: Plan, training: Description, evaluation: Description) -> Plan:
    """Refuses a plan that does not suit the simulator, and fills in the settings that follow from its description.

    `training` is an agent's description of its simulator, and `evaluation` is the evaluator's.
    """
    task = training.task
    _refuse_unfit(plan, task, evaluation.task)
    notice_longer_limit(plan.settings, training)
    inherits_limits = plan.start is not None and "LIMITS" not in plan.given
    for text in task.period_warnings(plan.earlier_task or task) + training.outdated_limits(None) * inherits_limits:
        warn(text)
    s = with_vector_size(plan.settings, task)
    if plan.checkpoint is None:
        s = _with_declared_settings(s, task)
    if (agents := _agents_for_speed(plan, training)) != s.agents:
        say(f"A step takes {1000 * training.step_seconds:.3g} ms, so this run has NUM_AGENTS={agents}")
        s = dataclasses.replace(s, NUM_AGENTS=agents)
        plan = dataclasses.replace(plan, fitted=frozenset({"NUM_AGENTS"}))
    s = algorithm(s.ALGO).with_network_sizes(s, task)
    if s.WARMUP_STEPS is None:
        s = dataclasses.replace(s, WARMUP_STEPS=_warmup_steps(s, training))
    return fit_to_memory(dataclasses.replace(plan, settings=s), task)


def fit_to_memory(plan: Plan, task: Task) -> Plan:
    """Sizes the replay for this task's observations, and refuses a run that is too large for the machine."""
    s = plan.settings
    if plan.checkpoint is not None:
        s = dataclasses.replace(s, REPLAY_MEM_SIZE=plan.checkpoint.header.settings["REPLAY_MEM_SIZE"])
    if layout := algorithm(s.ALGO).replay_layout(s, task, extra_shapes(task, plan.monitors)):
        s = dataclasses.replace(s, REPLAY_MEM_SIZE=memory.replay_size(s, layout))
    memory.refuse_too_large(s, task, layout)
    return dataclasses.replace(plan, settings=s)


def notice_longer_limit(settings: Settings, found: Description) -> None:
    """Tells the user if the simulator ends its episodes before MAX_EP_LENGTH."""
    if (
        found.time_limit
        and (settings.MAX_EP_LENGTH or 0) * settings.ACTION_REPEAT >= found.time_limit + settings.ACTION_REPEAT
    ):
        notice(
            f"MAX_EP_LENGTH cannot lengthen the simulator's own limit of {found.time_limit:,} steps. For a registered "
            f"id, ENV_KWARGS={{'max_episode_steps': {settings.MAX_EP_LENGTH}}} does."
        )


def refuse_unfit_settings(s: Settings, task: Task) -> None:
    if not (algo := algorithm(s.ALGO)).takes(task.action_space):
        kind = (
            "continuous"
            if not task.actions.choices
            else "mixed"
            if task.actions.is_continuous.any()
            else "these discrete"
        )
        raise Refusal(
            f"{algo.name} does not take {kind} actions: this environment's are {task.action_space}. "
            f"Set ALGO to one of {', '.join(taking(task))}."
        )
    if s.HINDSIGHT and (reason := obstacle(task)):
        raise Refusal(f"HINDSIGHT cannot be used: {reason}. Remove it.")
    if s.CONTROLLER == "pi" and not task.tracked:
        raise Refusal(
            'CONTROLLER="pi" needs to know the loops. Set TRACKING to each measured signal and its set-point.'
        )
    if s.RECURRENT and task.tracked:
        raise Refusal("RECURRENT does not work with TRACKING, whose actor has MEMORY in its place. Remove RECURRENT.")
    if task.vector_size and (s.FROM_PIXELS or s.RENDER):
        raise Refusal("FROM_PIXELS and RENDER cannot be used with a vector. Remove them, or give a single environment.")


def _refuse_unfit(plan: Plan, task: Task, evaluation_task: Task) -> None:
    refuse_unfit_settings(plan.settings, task)
    if not task.fits(evaluation_task):
        raise Refusal("EVAL_ENV_KWARGS changes the size of the observations or actions. Keep them as in training.")
    earlier = plan.earlier_task if plan.checkpoint else None
    if earlier and not (task.fits(earlier) and _action_bounds(task) == _action_bounds(earlier)):
        raise Refusal("The environment's spaces have changed since the checkpoint. Put them back, or start anew.")
    if earlier and applies("LIMITS", plan.settings.ALGO) and task.preprocessing.limits != earlier.preprocessing.limits:
        raise Refusal("The simulator has gained a limit since the checkpoint. Begin a new run with START_FROM.")
    if (start := plan.start) and not (task.fits(start.task) and task.action_space == start.task.action_space):
        raise Refusal(
            f"START_FROM's policy has {start.task}, but this environment has {task}. Give a policy for the same "
            "spaces, or remove START_FROM."
        )


def _with_declared_settings(s: Settings, task: Task) -> Settings:
    """A worker has put what the simulator declares into the task, wherever the user gave no value."""
    limits = task.preprocessing.limits if applies("LIMITS", s.ALGO) else None
    if task.preprocessing.limits and not limits:
        notice(
            f"{algorithm(s.ALGO).name} does not learn to keep the simulator's limits, which are only scored. D4PG does."
        )
    return dataclasses.replace(s, TRACKING=task.preprocessing.tracking or None, LIMITS=limits)


def _action_bounds(task: Task) -> list:
    return task.actions.to_numbers(task.actions.is_continuous * [[-1.0], [1.0]]).tolist()


def _agents_for_speed(plan: Plan, found: Description) -> int:
    """NUM_AGENTS, raised for a slow simulator. Its timing is used once: a resumed run has the number stored."""
    s = plan.settings
    # With a fixed number of steps per update, more agents give the same experience sooner.
    may_grow = "NUM_AGENTS" not in plan.given and s.LAUNCHER == "processes" and applies("ENV_STEPS_PER_UPDATE", s.ALGO)
    if not may_grow or plan.checkpoint or found.step_seconds <= _SLOW_STEP_SECONDS:
        return s.agents
    step_seconds, busy_seconds = found.step_seconds + _POLICY_SECONDS, found.busy_seconds + _POLICY_SECONDS
    # The slower the simulator, the less of its core the learner needs. One that mostly waits can share a core.
    free_cores = available_cores() - min(1.0, _LEARNER_BUSY_SECONDS / step_seconds)
    affordable = round(free_cores * step_seconds / busy_seconds)
    return max(s.agents, min(affordable, MOST_AGENTS, memory.agents_that_fit(s) // 8))


def _warmup_steps(s: Settings, found: Description) -> int:
    """The default of WARMUP_STEPS. Only under MAX_SECONDS, a budget of time, does the simulator's speed count."""
    steps = _WARMUP_WITH_HEAD_START if s.has_head_start else _WARMUP
    if s.MAX_SECONDS is None or found.step_seconds <= _SLOW_STEP_SECONDS:
        return steps
    steps_per_second = s.agents / (found.step_seconds + _POLICY_SECONDS)
    return min(steps, int(steps_per_second * s.MAX_SECONDS * _WARMUP_SHARE_OF_TIME))
