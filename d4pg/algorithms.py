"""All that differs between algorithms outside their learners. Looking one up does not load TensorFlow."""

import math
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from d4pg.acting.advantages import AdvantagePacker
from d4pg.acting.agent import Packer
from d4pg.acting.exploration import Noise, Sampling
from d4pg.config.settings import Settings
from d4pg.envs.spaces import in_words
from d4pg.envs.task import Task
from d4pg.errors import Refusal
from d4pg.experience.frames import FramePacker
from d4pg.experience.limiter import Pace
from d4pg.experience.nstep import NStepPacker, transition_layout
from d4pg.experience.replay import Layout
from d4pg.experience.sequences import SequencePacker, sequence_layout
from d4pg.learning import startup

_MOST_UPDATES_PER_CALL = 48
_MOST_WORK_PER_CALL = 4e8  # multiplications in one forward pass, summed: a fraction of a second
_WORK_PER_IMAGE, _WORK_PER_PIXEL = 300_000, 600
_JOB_STEPS = (16, 1024)


@dataclass(frozen=True)
class Algorithm:
    learner: str  # where its class is
    action_kinds: tuple[str, ...]
    exploration: Callable[..., Any]
    packer: Callable[[Settings, Task], Packer]
    pace: Callable[[Settings, Task], Pace]
    replay_layout: Callable[[Settings, Task], Layout] | None = None

    def make_learner(self, settings: Settings, task: Task) -> Any:
        return pkgutil.resolve_name(self.learner)(settings, task, self.pace(settings, task))


def work_per_step(settings: Settings, task: Task) -> int:
    """Roughly the multiplications in one forward pass."""
    observer = task.observer()
    if observer.is_image:
        return _WORK_PER_IMAGE + _WORK_PER_PIXEL * math.prod(observer.shape[:2])
    return (observer.shape[0] + settings.DENSE2_SIZE) * settings.DENSE1_SIZE


def _whole_rows(steps: float, settings: Settings, length: int = 1) -> int:
    """Rounds up, so that each of an agent's environments gives whole sequences of this length."""
    unit = settings.envs_per_agent * length
    return math.ceil(steps / unit) * unit


def _d4pg_pace(settings: Settings, task: Task) -> Pace:
    ratio, (fewest, most) = settings.ENV_STEPS_PER_UPDATE, _JOB_STEPS
    affordable = _MOST_WORK_PER_CALL / (settings.BATCH_SIZE * work_per_step(settings, task))
    updates = max(1, int(min(_MOST_UPDATES_PER_CALL, affordable, most * settings.agents / ratio)))
    # Agents together gather, during one call, what the next will use up.
    job = _whole_rows(min(max(updates * ratio / settings.agents, fewest), most), settings)
    lead = 2 * updates * ratio + 2 * job * settings.agents
    return Pace(ratio, job, lead, updates, 2, off_policy=True, episodes_per_weights=settings.UPDATE_AGENT_EP)


def _ppo_pace(settings: Settings, task: Task) -> Pace:
    length = settings.SEQUENCE_LENGTH if settings.RECURRENT else 1
    job = _whole_rows(settings.ROLLOUT_STEPS / settings.agents, settings, length)
    return Pace(job * settings.agents, job, lead=job * settings.agents)  # no lead to spare is PPO's barrier


def _a3c_pace(settings: Settings, task: Task) -> Pace:
    job = _whole_rows(settings.ROLLOUT_STEPS, settings)
    return Pace(job, job, lead=job * settings.agents)  # an agent waits for its own gradient to be applied


def _acer_pace(settings: Settings, task: Task) -> Pace:
    job = _whole_rows(settings.ROLLOUT_STEPS, settings, settings.SEQUENCE_LENGTH)
    return Pace(job, job, lead=job * (settings.agents + 1))


def _frames_once(packer: Packer, task: Task) -> Packer:
    return FramePacker(packer, task.controls.frame_stack) if task.observer().is_image else packer


def _d4pg_packer(settings: Settings, task: Task) -> Packer:
    paired = settings.N_STEP_WINDOW is not None
    return _frames_once(NStepPacker(settings.N_STEP_RETURNS, settings.DISCOUNT_RATE, paired), task)


def _a3c_packer(settings: Settings, task: Task) -> Packer:
    startup.start(threads=1, use_gpu=False)
    from d4pg.learning.a3c import GradientPacker

    return GradientPacker(settings, task, _a3c_pace(settings, task).job_steps // settings.envs_per_agent)


def _acer_packer(settings: Settings, task: Task) -> Packer:
    return _frames_once(SequencePacker(sequence_layout(settings, task)), task)


_BOTH = ("Box", "Discrete")

ALGORITHMS = {
    "D4PG": Algorithm("d4pg.learning.d4pg:D4PG", ("Box",), Noise, _d4pg_packer, _d4pg_pace, transition_layout),
    "PPO": Algorithm("d4pg.learning.ppo:PPO", _BOTH, Sampling, AdvantagePacker, _ppo_pace),
    "A3C": Algorithm("d4pg.learning.a3c:A3C", _BOTH, Sampling, _a3c_packer, _a3c_pace),
    "ACER": Algorithm("d4pg.learning.acer:ACER", ("Discrete",), Sampling, _acer_packer, _acer_pace, sequence_layout),
}


def taking(task: Task) -> list[str]:
    return [name for name, algorithm in ALGORITHMS.items() if task.action_space["kind"] in algorithm.action_kinds]


def refuse_unfit_actions(algo: str, task: Task) -> None:
    if algo not in taking(task):
        raise Refusal(
            f"{algo} does not take {'discrete' if task.actions().discrete else 'continuous'} actions, and this "
            f"environment's are {in_words(task.action_space)}. Set ALGO to one of {', '.join(taking(task))}."
        )
