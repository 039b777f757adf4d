"""Checking a plan against the simulator, and filling in the settings that depend on it."""

import dataclasses
import math

from d4pg.acting.agent import with_vector_size
from d4pg.acting.hindsight import obstacle
from d4pg.algorithms import algorithm, refuse_unfit_actions
from d4pg.algorithms.d4pg.spec import USUAL_RATIO, has_head_start
from d4pg.algorithms.spec import work_per_step
from d4pg.config.settings import Settings
from d4pg.console import notice, say
from d4pg.envs.task import Task
from d4pg.errors import Refusal
from d4pg.machine import available_cores
from d4pg.records import Description
from d4pg.training import memory
from d4pg.training.plan import Plan

_SLOW_STEP = 1e-3  # seconds; a faster simulator needs no fitting, and its timing is mostly noise
_STEP_OVERHEAD = 1.5e-4  # the policy's, in an agent
_UPDATE_OVERHEAD, _SECONDS_PER_WORK = 5e-4, 3e-10  # an update's time, from a batch's forward pass
_LEAST_RATIO = 1.0
_WARMUP, _LEAST_WARMUP = 4000, 1000
_WARMUP_SECONDS, _WARMUP_SHARE_OF_TIME = 30.0, 0.1


def fit_to_task(plan: Plan, training: Description, evaluation: Description) -> Plan:
    task = training.task
    _refuse_unfit(plan, task, evaluation.task)
    notice_longer_limit(plan.settings, training)
    s = with_vector_size(plan.settings, task)
    if plan.checkpoint is not None:
        s = dataclasses.replace(s, REPLAY_MEM_SIZE=plan.checkpoint.header.settings["REPLAY_MEM_SIZE"])
    s = _fit_to_speed(s, plan, training)
    if layout := algorithm(s.ALGO).replay_layout(s, task):
        s = dataclasses.replace(s, REPLAY_MEM_SIZE=memory.replay_size(s, layout))
    memory.refuse_too_large(s, task)
    fitted = {"NUM_AGENTS"} if s.agents != plan.settings.agents else set()  # so that a resume keeps it
    return dataclasses.replace(plan, settings=s, given=plan.given | fitted)


def notice_longer_limit(settings: Settings, found: Description) -> None:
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
    if task.vector_size and (s.CONTROLLER is not None or s.FROM_PIXELS or s.ACTION_REPEAT > 1 or s.RENDER):
        raise Refusal(
            "CONTROLLER, FROM_PIXELS, ACTION_REPEAT and RENDER need a single environment, and ENV gave a vector. "
            "Remove them, or give a single one."
        )


def _refuse_unfit(plan: Plan, task: Task, evaluation_task: Task) -> None:
    refuse_unfit_settings(plan.settings, task)
    if not task.fits(evaluation_task):
        raise Refusal("EVAL_ENV_KWARGS changes the size of the observations or actions. Keep them as in training.")
    if plan.checkpoint is not None:
        with plan.checkpoint.archive.reading():
            earlier = Task.from_json(plan.checkpoint.header.task)
        bounds = [
            own.actions.to_numbers(own.actions.is_continuous * [[-1.0], [1.0]]).tolist() for own in (task, earlier)
        ]
        if not task.fits(earlier) or bounds[0] != bounds[1]:
            raise Refusal("The environment's spaces have changed since the checkpoint. Put them back, or start anew.")
    if (start := plan.start) and not (task.fits(start.task) and task.action_space == start.task.action_space):
        raise Refusal(
            f"START_FROM's policy has {start.task}, but this environment has {task}. Give a policy for the same "
            "spaces, or remove START_FROM."
        )


def _fit_to_speed(s: Settings, plan: Plan, found: Description) -> Settings:
    """Once: a resumed run has these from its checkpoint. REPRODUCIBLE takes no timing, so it gets the usual values."""
    slow, step = found.step_seconds > _SLOW_STEP and not plan.checkpoint, found.step_seconds + _STEP_OVERHEAD
    agents, fitted = s.agents, {}
    if slow and "NUM_AGENTS" not in plan.given and s.LAUNCHER == "processes" and s.ALGO == "D4PG":
        # A simulator that waits leaves room for more of itself, and a very slow one leaves the learner's core free.
        cores = available_cores() - min(1.0, _SLOW_STEP / step * 4)
        affordable = round(cores * step / (found.busy_seconds + _STEP_OVERHEAD))
        agents = max(agents, min(affordable, algorithm(s.ALGO).most_agents, memory.agents_that_fit(s) // 8))
        fitted["NUM_AGENTS"] = agents
    rate = agents / step if slow else math.inf
    if s.ENV_STEPS_PER_UPDATE is None and s.ALGO == "D4PG":
        update = _UPDATE_OVERHEAD + _SECONDS_PER_WORK * s.BATCH_SIZE * work_per_step(s, found.task)
        balanced = 2.0 ** math.ceil(math.log2(min(rate * update, USUAL_RATIO)))
        fitted["ENV_STEPS_PER_UPDATE"] = max(_LEAST_RATIO, balanced)  # type: ignore[assignment]
    if s.WARMUP_STEPS is None:
        steps = _LEAST_WARMUP if has_head_start(s) else min(_WARMUP, max(_LEAST_WARMUP, rate * _WARMUP_SECONDS))
        fitted["WARMUP_STEPS"] = int(min(steps, rate * (s.MAX_SECONDS or math.inf) * _WARMUP_SHARE_OF_TIME))
    if slow and fitted:
        chosen = ", ".join(f"{name}={value:g}" for name, value in fitted.items())
        say(f"A step takes {1000 * found.step_seconds:.3g} ms, so this run has {chosen}")
    return dataclasses.replace(s, **fitted)  # type: ignore[arg-type]
