"""What a run asks of an algorithm: its defaults, its schedule, its learner, and the parts that it gives to agents."""

import dataclasses
import itertools
import math
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from d4pg.acting.exploration import Exploration, Noise, NoiseWithBursts
from d4pg.config.fields import rules
from d4pg.config.settings import Settings
from d4pg.errors import Refusal
from d4pg.machine import available_cores
from d4pg.policy.actions import Actions
from d4pg.policy.spaces import Space
from d4pg.policy.task import Task
from d4pg.replay.buffer import Layout
from d4pg.replay.frames import FrameAdder, frame_type, stored_type
from d4pg.replay.transitions import Adder, ExtraShapes, NStepAdder, transition_type

if TYPE_CHECKING:
    from d4pg.algorithms.learner import BaseLearner

_WIDTHS = ((8, 64), (32, 128), (math.inf, 256))  # up to so many signals, so many units
_NARROWEST_ACTOR = 64
_WORK_PER_IMAGE = 300_000  # multiplications in the image encoder
_WORK_PER_PIXEL = 600
_WORK_PER_THREAD = 8e6  # multiplications in a batch's forward pass; with fewer, a thread costs more than it gives
_WORK_PER_CALL = 4e8  # multiplications in one forward pass, summed over a compiled call: a fraction of a second
_UPDATES_PER_CALL = 48
_THREADS_OF_A_GPU = 64
_SHORTEST_JOB, _LONGEST_JOB = 16, 1024  # steps
_D4PGS_LEARNER = "d4pg.algorithms.d4pg:D4PGLearner"
# These act through the seams of D4PG's own learner, which another learner does not have.
_NEED_D4PGS_LEARNER = (
    *("CRITIC", "NUM_CRITICS", "TARGET_NOISE", "ACTOR_LOSSES", "CRITIC_LOSSES", "SMOOTHNESS"),
    *("CONTROLLER", "RESIDUAL", "DEMONSTRATIONS", "MAX_TRAVEL"),
)


@dataclass(frozen=True)
class UpdateSchedule:
    """How collecting and learning alternate."""

    steps_per_update: float
    job_steps: int
    slack: float  # steps by which agents may run ahead of the learner
    updates_per_call: int = 1
    queued_jobs: int = 1  # at 2, an agent has its next job while the learner is busy
    off_policy: bool = False  # any steps will do: the warm-up's, and those of a job cut short


class Algorithm:
    """An off-policy algorithm whose agents fill a prioritised replay with N-step transitions. As it stands, it is D4PG.

    Subclass it, and give the subclass as ALGO. It is sent to the agents, so it must hold no state.

    Attributes:
        defaults: Settings that replace d4pg's own defaults. A preset, and any setting that is given, override them.
        learner: The class that updates the networks: a subclass of `d4pg.Learner`. By default it is D4PG's.
    """

    defaults: Mapping[str, object] = {}
    learner: Any = _D4PGS_LEARNER  # ours are given by name, since importing them loads TensorFlow
    family = "D4PG"  # under which its settings are declared
    learner_cores = 1  # the cores that the default NUM_AGENTS leaves to the learner
    agent_bytes = 60e6  # the memory of an agent's process, without its simulators

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def has_d4pgs_learner(self) -> bool:
        return self.learner == _D4PGS_LEARNER

    def uses(self, setting: str) -> bool:
        """Whether it takes any notice of a setting."""
        if self.family == "D4PG" and not self.has_d4pgs_learner and setting in _NEED_D4PGS_LEARNER:
            return False
        families = rules(Settings)[setting].algos
        return not families or self.family in families

    def takes(self, action_space: Space) -> bool:
        """Whether it supports this action space."""
        return True

    def refuse_settings(self, settings: Settings) -> None:
        """Raises Refusal for settings that contradict each other."""
        s = settings
        if s.V_MIN is not None and s.V_MAX is not None and s.V_MIN >= s.V_MAX:
            raise Refusal(f"V_MIN ({s.V_MIN:g}) must be below V_MAX ({s.V_MAX:g}). Leave both out to have them found.")
        if s.REPLAY_MEM_SIZE is not None and s.BATCH_SIZE > s.REPLAY_MEM_SIZE:
            raise Refusal(f"REPLAY_MEM_SIZE ({s.REPLAY_MEM_SIZE}) must be at least BATCH_SIZE ({s.BATCH_SIZE}).")
        if s.USE_BATCH_NORM and s.BATCH_SIZE < 2:
            raise Refusal("USE_BATCH_NORM needs a BATCH_SIZE of 2 or more.")

    def envs_per_agent(self, agents: int) -> int:
        """The default of ENVS_PER_AGENT. Few, since each further one makes every episode span more updates."""
        return 2 if agents == 1 else 1

    def with_network_sizes(self, settings: Settings, task: Task) -> Settings:
        """The settings with the default widths filled in, so that a checkpoint keeps them."""
        s, (first, second) = settings, dense_sizes(settings, task)
        if self.has_d4pgs_learner and not (s.DENSE1_SIZE or s.DENSE2_SIZE) and s.ACTOR_NETWORK is None:
            # A policy is a simpler function than its value, and a narrow one makes updates, agents and exports quicker.
            s = dataclasses.replace(s, ACTOR_NETWORK=(max(_NARROWEST_ACTOR, first // 2),) * 2)
        return dataclasses.replace(s, DENSE1_SIZE=first, DENSE2_SIZE=second)

    def schedule(self, settings: Settings, task: Task) -> UpdateSchedule:
        """How collecting steps and updating take turns."""
        ratio = settings.ENV_STEPS_PER_UPDATE
        assert ratio is not None
        threads = _THREADS_OF_A_GPU if settings.DEVICE == "gpu" else learner_threads(settings, task)
        affordable = threads * _WORK_PER_CALL / (settings.BATCH_SIZE * _work_per_row(settings, task))
        updates = max(1, int(min(_UPDATES_PER_CALL, affordable, _LONGEST_JOB * settings.agents / ratio)))
        # Agents together gather, during one call, what the next will use up.
        job = whole_rows(min(max(updates * ratio / settings.agents, _SHORTEST_JOB), _LONGEST_JOB), settings)
        slack = 2 * updates * ratio + 2 * job * settings.agents
        return UpdateSchedule(ratio, job, slack, updates, queued_jobs=2, off_policy=True)

    def rows_per_call(self, settings: Settings, task: Task) -> tuple[int, int]:
        """The steps that go to one compiled call, and to one gradient within it. Memory is estimated from them."""
        return self.schedule(settings, task).updates_per_call * settings.BATCH_SIZE, settings.BATCH_SIZE

    def exploration(self, settings: Settings, agent: int, actions: Actions, rng: np.random.Generator) -> Exploration:
        """How the agent with the index `agent` turns the actor's outputs into actions, unless EXPLORATION is given."""
        # A head start finds rewards by itself. A random choice is part of the noise, and a mask may forbid holding it.
        has_bursts = settings.NOISE_BURSTS and settings.NOISE_SCALE and not (actions.choices or settings.has_head_start)
        return (NoiseWithBursts if has_bursts else Noise)(settings, agent, actions, rng)

    def adder(self, settings: Settings, task: Task) -> Adder:
        """The function that, in an agent, turns a rollout into what the learner takes."""
        return frames_once(NStepAdder(settings.stored_steps), task)

    def replay_layout(self, settings: Settings, task: Task, extras: ExtraShapes) -> Layout | None:
        """The form of the replay's rows, or None for an algorithm with no replay."""
        steps = settings.stored_steps
        reach = 2 * settings.envs_per_agent * (steps + settings.FRAME_STACK + 1)
        return Layout(transition_type(stored_type(task), task.actions.size, steps, extras), frame_type(task), 1, reach)

    def make_learner(self, settings: Settings, task: Task, extras: ExtraShapes) -> "BaseLearner":
        """Imports TensorFlow, so `startup.start` must have run. `extras` are those that agents add to each step."""
        learner = pkgutil.resolve_name(self.learner) if isinstance(self.learner, str) else self.learner
        return learner(settings, task, self.schedule(settings, task), self.replay_layout(settings, task, extras))


def dense_sizes(settings: Settings, task: Task) -> tuple[int, int]:
    """DENSE1_SIZE and DENSE2_SIZE. By default they grow with the number of observed signals and actions."""
    observer = task.observer
    signals = sum(vector.shape[0] for vector in observer.vectors.values()) + task.actions.size
    usual = 128 if observer.cameras else next(width for most, width in _WIDTHS if signals <= most)
    return settings.DENSE1_SIZE or usual, settings.DENSE2_SIZE or usual


def widths(settings: Settings, task: Task, network: object) -> tuple[int, ...]:
    """The hidden layers' widths. A user's function counts as the default, since only Keras can look into it."""
    return network if isinstance(network, tuple) else dense_sizes(settings, task)


def learner_threads(settings: Settings, task: Task) -> int:
    """LEARNER_THREADS, or by default as many threads as a batch can keep busy."""
    worthwhile = int(settings.BATCH_SIZE * _work_per_row(settings, task) / _WORK_PER_THREAD)
    return settings.LEARNER_THREADS or max(1, min(worthwhile, available_cores()))


def whole_rows(steps: float, settings: Settings, length: int = 1) -> int:
    """Rounds `steps` up, so that each of an agent's environments gives whole sequences of this `length`."""
    unit = settings.envs_per_agent * length
    return math.ceil(steps / unit) * unit


def frames_once(adder: Adder, task: Task) -> Adder:
    """`adder`, wrapped so that an image which several rows share is sent and stored once."""
    return FrameAdder(adder, task) if task.observer.cameras else adder


def _work_per_row(settings: Settings, task: Task) -> int:
    """Roughly the multiplications in one forward pass of the critic."""
    observer = task.observer
    pixels = [math.prod(camera.shape[:2]) for camera in observer.cameras.values()]
    if pixels:
        return sum(_WORK_PER_IMAGE + _WORK_PER_PIXEL * count for count in pixels)
    sizes = (observer.width(observer.vectors), *widths(settings, task, settings.CRITIC_NETWORK))
    return max(1, sum(inputs * outputs for inputs, outputs in itertools.pairwise(sizes)))
