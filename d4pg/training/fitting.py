"""Checking a plan against the simulator, and filling in the settings that depend on it."""

import dataclasses

from d4pg.acting.agent import with_vector_size
from d4pg.acting.hindsight import obstacle
from d4pg.acting.jobs import Description
from d4pg.algorithms import algorithm, refuse_unfit_actions
from d4pg.config.settings import Settings
from d4pg.console import notice, say, warn
from d4pg.errors import Refusal
from d4pg.machine import available_cores
from d4pg.networks.sizes import dense_sizes
from d4pg.policy.task import Task
from d4pg.training import memory
from d4pg.training.plan import Plan
from d4pg.training.resolve import applies

_SLOW_STEP_SECONDS = 1e-3  # a faster simulator needs no fitting, and its timing is mostly noise
_POLICY_SECONDS = 1.5e-4  # what an agent adds to each step
_LEARNER_BUSY_SECONDS = 4e-3  # with steps shorter than this, the learner needs a whole core
_WARMUP, _WARMUP_WITH_HEAD_START = 4000, 1000
_WARMUP_SHARE_OF_TIME = 0.1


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
    s, given = with_vector_size(plan.settings, task), plan.given
    if plan.checkpoint is None:
        s = _with_declared_settings(s, task)
    if (agents := _agents_for_speed(plan, training)) != s.agents:
        say(f"A step takes {1000 * training.step_seconds:.3g} ms, so this run has NUM_AGENTS={agents}")
        s, given = dataclasses.replace(s, NUM_AGENTS=agents), given | {"NUM_AGENTS"}  # so that a resume keeps it
    first_width, second_width = dense_sizes(s, task)
    s = dataclasses.replace(s, DENSE1_SIZE=first_width, DENSE2_SIZE=second_width)
    if s.WARMUP_STEPS is None:
        s = dataclasses.replace(s, WARMUP_STEPS=_warmup_steps(s, training))
    return fit_to_memory(dataclasses.replace(plan, settings=s, given=given), task)


def fit_to_memory(plan: Plan, task: Task) -> Plan:
    """Sizes the replay for this task's observations, and refuses a run that is too large for the machine."""
    s = plan.settings
    if plan.checkpoint is not None:
        s = dataclasses.replace(s, REPLAY_MEM_SIZE=plan.checkpoint.header.settings["REPLAY_MEM_SIZE"])
    if layout := algorithm(s.ALGO).replay_layout(s, task):
        s = dataclasses.replace(s, REPLAY_MEM_SIZE=memory.replay_size(s, layout))
    memory.refuse_too_large(s, task)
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
    refuse_unfit_actions(s.ALGO, task)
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
        notice(f"{s.ALGO} does not learn to keep the simulator's limits, which are only scored. D4PG does.")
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
    return max(s.agents, min(affordable, algorithm(s.ALGO).most_agents, memory.agents_that_fit(s) // 8))


def _warmup_steps(s: Settings, found: Description) -> int:
    """The default of WARMUP_STEPS. Only under MAX_SECONDS, a budget of time, does the simulator's speed count."""
    steps = _WARMUP_WITH_HEAD_START if s.has_head_start else _WARMUP
    if s.MAX_SECONDS is None or found.step_seconds <= _SLOW_STEP_SECONDS:
        return steps
    steps_per_second = s.agents / (found.step_seconds + _POLICY_SECONDS)
    return min(steps, int(steps_per_second * s.MAX_SECONDS * _WARMUP_SHARE_OF_TIME))
