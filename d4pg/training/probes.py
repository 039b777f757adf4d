"""Which jobs a new run must send to its simulator before the networks are built, and what their results mean."""

import dataclasses

import numpy as np

from d4pg.acting.jobs import Evaluate, Scores
from d4pg.acting.memory_probe import MemoryProbe, is_worth_probing, poles_for
from d4pg.console import notice, say
from d4pg.control.pi import PiController
from d4pg.control.tuning import TunePi
from d4pg.errors import Refusal, RunFailed
from d4pg.policy.task import Task
from d4pg.runtime.supervisor import Finished
from d4pg.training.plan import Plan
from d4pg.training.resolve import applies

Probe = TunePi | MemoryProbe | Evaluate  # the last plays CONTROLLER, to measure its travel

_TRAVEL_FACTOR = 2.0  # the default MAX_TRAVEL is this times a controller's travel
_MOST_TRAVEL = 2.0  # half ranges per step: from one bound to the other
_UNPROBED_SPAN = 32  # steps of memory, where it is needed and its probe could not finish


def probes_for(plan: Plan, task: Task) -> list[Probe]:
    """The jobs for the evaluator. A resumed run needs none, since its checkpoint holds their results."""
    s, probes = plan.settings, list[Probe]()
    if plan.checkpoint:
        return probes
    needs_budget = s.MAX_TRAVEL is None and applies("MAX_TRAVEL", s.ALGO) and task.actions.is_continuous.any()
    if awaits_pi(plan) or _may_start_from_pi(plan, task) or (needs_budget and s.CONTROLLER is None and task.tracked):
        probes.append(TunePi())  # with no seed of the run, so that `evaluate --against pi` meets the same loops
    elif needs_budget and s.CONTROLLER is not None:
        seeds = np.random.default_rng([s.RANDOM_SEED, 0, 2]).integers(2**31, size=s.NUM_EPS_EVAL)
        probes += [Evaluate((seed,)) for seed in seeds.tolist()]
    may_need_memory = s.MEMORY is None and not s.RECURRENT and is_worth_probing(task)
    if plan.start is None and (s.MEMORY or may_need_memory):  # a starting policy brings its own memory
        probes.append(MemoryProbe(s.RANDOM_SEED, forced=s.MEMORY is True, timed=not s.REPRODUCIBLE))
    return probes


def awaits_pi(plan: Plan) -> bool:
    """Whether CONTROLLER is "pi", and has yet to be tuned."""
    return plan.settings.CONTROLLER == "pi" and plan.pi is None


def _may_start_from_pi(plan: Plan, task: Task) -> bool:
    """A loop with no other head start begins as its tuned PI, which saves most of the steps on a hard one."""
    s = plan.settings
    is_loop = task.tracked and task.actions.is_continuous.all()
    return bool(is_loop and not s.has_head_start and applies("CONTROLLER", s.ALGO))


def will_change_the_law(plan: Plan, probes: list[Probe]) -> bool:
    """Whether it is likely already that the results will change what agents observe or do."""
    needs_memory = plan.settings.MEMORY or plan.settings.TRACKING
    return awaits_pi(plan) or bool(needs_memory and any(isinstance(probe, MemoryProbe) for probe in probes))


def with_results(plan: Plan, task: Task, probes: list[Probe], finished: list[Finished]) -> tuple[Plan, Task]:
    """The plan and the task with MEMORY, the PI loops and MAX_TRAVEL settled. Probes that kept failing are missing."""
    results = {type(event.job): event.result for event in finished}
    sent, s = set(map(type, probes)), plan.settings
    travel = _travel([event.result for event in finished if isinstance(event.job, Evaluate)])
    if TunePi in sent and (pi := _accepted_pi(results.get(TunePi), is_required=awaits_pi(plan))):
        say(f"Tuned pi on the simulator:\n{pi}")
        plan, travel = dataclasses.replace(plan, pi=pi), pi.travel
        if _may_start_from_pi(plan, task):
            plan = plan.with_settings(CONTROLLER="pi")
            task = task.with_preprocessing(has_controller=True)
        if s.CONTROLLER == "pi" and s.RESIDUAL is not None:
            task = task.with_preprocessing(pid=pi.gains)
    if travel and s.MAX_TRAVEL is None and applies("MAX_TRAVEL", s.ALGO):
        plan = plan.with_settings(MAX_TRAVEL=min(_MOST_TRAVEL, float(f"{_TRAVEL_FACTOR * travel:.3g}")))
        say(f"Found MAX_TRAVEL={plan.settings.MAX_TRAVEL:g}, twice the controller's")
    if MemoryProbe in sent:
        if MemoryProbe not in results:
            notice("The simulator kept failing while MEMORY was probed. Give MEMORY=True or MEMORY=False to be sure.")
        unprobed = poles_for(_UNPROBED_SPAN) if s.MEMORY or s.TRACKING else ()
        task = task.with_preprocessing(memory=results.get(MemoryProbe, unprobed))
        if task.preprocessing.memory and s.MEMORY is None:
            say("Found MEMORY=True: the policy also sees a summary of its past observations and actions")
    return plan.with_settings(MEMORY=bool(task.preprocessing.memory)), task


def _travel(scores: list[Scores]) -> float | None:
    """A controller's mean change of action per step, in half ranges, over its episodes that stayed finite."""
    changes = [episode.action_change or 0.0 for job in scores for episode in job.episodes if not episode.failed]
    return float(np.mean(changes)) if changes else None


def _accepted_pi(result: PiController | Refusal | None, is_required: bool) -> PiController | None:
    """A run that did not ask for the loops goes on without them."""
    if isinstance(result, PiController):
        return result
    failure = result or RunFailed('The simulator kept failing while "pi" was tuned.')
    if is_required:
        raise failure
    notice(f"No PI could be tuned to start from, or to set the default of MAX_TRAVEL. {failure}")
    return None
