"""What the rest of the project asks of an algorithm, apart from its learner."""

import abc
import importlib
import itertools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from d4pg.acting.agent import Packer
from d4pg.acting.exploration import Exploration, Sampling
from d4pg.acting.hindsight import Hindsight
from d4pg.acting.runaway import RunawayGuard
from d4pg.algorithms.schedule import UpdateSchedule
from d4pg.config.settings import DEFAULT_DISCOUNT, Settings
from d4pg.machine import available_cores
from d4pg.networks.sizes import dense_sizes
from d4pg.policy.actions import Actions
from d4pg.policy.spaces import Space
from d4pg.policy.task import Task
from d4pg.replay.buffer import Layout
from d4pg.replay.frames import FramePacker

if TYPE_CHECKING:
    from d4pg.algorithms.learner import Learner

_WORK_PER_IMAGE, _WORK_PER_PIXEL = 300_000, 600  # multiplications in the image encoder
_WORK_PER_THREAD = 8e6  # multiplications in a batch's forward pass; with fewer, a thread costs more than it gives

STOCHASTIC_DEFAULTS = {"DISCOUNT_RATE": DEFAULT_DISCOUNT, "WARMUP_STEPS": 512}
SMALL_NETWORKS = {"DENSE1_SIZE": 64, "DENSE2_SIZE": 64}


class Algorithm(abc.ABC):
    """An algorithm's defaults, its schedule and its agents' parts. It is sent to workers, so it holds no state."""

    name: str  # the value of ALGO, and the name of the learner's class
    defaults: Mapping[str, object] = {}  # of the settings whose default differs for this algorithm
    own_presets: tuple[str, ...] = ()  # values of PRESET that other algorithms refuse
    learner_cores = 1  # the cores that the default NUM_AGENTS leaves to the learner
    most_agents = 8  # the largest default of NUM_AGENTS
    agent_bytes = 60e6  # the memory of an agent's process, without its simulators

    @abc.abstractmethod
    def schedule(self, settings: Settings, task: Task) -> UpdateSchedule:
        """How collecting steps and updating take turns."""

    @abc.abstractmethod
    def packer(self, settings: Settings, task: Task) -> Packer:
        """The function that, in an agent, turns a rollout into what the learner takes."""

    def takes(self, action_space: Space) -> bool:
        """Whether the algorithm supports this action space."""
        return True

    def refuse_settings(self, settings: Settings) -> None:  # noqa: B027
        """Raises Refusal for settings that contradict each other."""

    def envs_per_agent(self, agents: int) -> int:
        """The default of ENVS_PER_AGENT, where one process can safely hold several environments."""
        return 8  # enough to spread the cost of a policy call

    def exploration(self, settings: Settings, agent: int, actions: Actions, rng: np.random.Generator) -> Exploration:
        """How the agent with the index `agent` draws actions from the actor's outputs."""
        return Sampling(settings, agent, actions, rng)

    def hindsight(self, settings: Settings, task: Task, rng: np.random.Generator) -> Hindsight | None:
        """What relabels an agent's episodes with the goals that they reached, if anything does."""
        return None

    def runaway_guard(self, settings: Settings, count: int) -> RunawayGuard | None:
        """What cuts the training episodes, of `count` simulators, in which the plant runs away."""
        return None

    def replay_layout(self, settings: Settings, task: Task) -> Layout | None:
        """The form of the replay's rows, or None for an algorithm with no replay."""
        return None

    def rows_per_call(self, settings: Settings, task: Task) -> tuple[int, int]:
        """The steps that go to one compiled call, and to one gradient within it. Memory is estimated from them."""
        return (round(self.schedule(settings, task).steps_per_update),) * 2

    def make_learner(self, settings: Settings, task: Task) -> "Learner":
        """Imports TensorFlow, so `startup.start` must have run."""
        module = importlib.import_module(f"d4pg.algorithms.{self.name.lower()}.learner")
        return getattr(module, self.name)(settings, task, self.schedule(settings, task))


def widths(settings: Settings, task: Task, network: object) -> tuple[int, ...]:
    """The hidden layers' widths. A user's function counts as the default, since only Keras can look into it."""
    return network if isinstance(network, tuple) else dense_sizes(settings, task)


def work_per_step(settings: Settings, task: Task) -> int:
    """Roughly the multiplications in one forward pass of the critic."""
    observer = task.observer
    pixels = [math.prod(camera.shape[:2]) for camera in observer.cameras.values()]
    if pixels:
        return sum(_WORK_PER_IMAGE + _WORK_PER_PIXEL * count for count in pixels)
    sizes = (observer.width(observer.vectors), *widths(settings, task, settings.CRITIC_NETWORK))
    return max(1, sum(inputs * outputs for inputs, outputs in itertools.pairwise(sizes)))


def learner_threads(settings: Settings, task: Task) -> int:
    """LEARNER_THREADS, or by default as many threads as a batch can keep busy."""
    worthwhile = int(settings.BATCH_SIZE * work_per_step(settings, task) / _WORK_PER_THREAD)
    return settings.LEARNER_THREADS or max(1, min(worthwhile, available_cores()))


def whole_rows(steps: float, settings: Settings, length: int = 1) -> int:
    """Rounds `steps` up, so that each of an agent's environments gives whole sequences of this `length`."""
    unit = settings.envs_per_agent * length
    return math.ceil(steps / unit) * unit


def frames_once(packer: Packer, task: Task) -> Packer:
    """`packer`, wrapped so that an image which several rows share is sent and stored once."""
    return FramePacker(packer, task) if task.observer.cameras else packer  # type: ignore[arg-type]
