"""The algorithms that ALGO can name."""

import inspect

import numpy as np

from d4pg.acting.exploration import Exploration, OrnsteinUhlenbeck, Plugged, Sampling
from d4pg.algorithms.algorithm import Algorithm, UpdateSchedule, frames_once, whole_rows
from d4pg.config.presets import PLAIN
from d4pg.config.settings import Settings
from d4pg.errors import Refusal
from d4pg.networks import startup
from d4pg.policy.actions import Actions
from d4pg.policy.spaces import Box, Discrete, Space
from d4pg.policy.task import Task
from d4pg.replay.buffer import Layout
from d4pg.replay.frames import frame_type, stored_type
from d4pg.replay.sequences import AdvantageAdder, SequenceAdder, sequence_type
from d4pg.replay.transitions import Adder, ExtraShapes
from d4pg.user_code import find_callable

_ONE_STEP_SCALAR = PLAIN | {
    "CRITIC": "scalar",
    "REWARD_SCALE": 1.0,
    "N_STEP_RETURNS": 1,
    "PRIORITY_ALPHA": 0.0,
    "ENV_STEPS_PER_UPDATE": 1.0,
    "DENSE1_SIZE": 400,
    "DENSE2_SIZE": 300,
}
_STOCHASTIC = {"WARMUP_STEPS": 512, "MAX_GRAD_NORM": 0.5}
_SMALL_NETWORKS = {"DENSE1_SIZE": 64, "DENSE2_SIZE": 64}


class D4PG(Algorithm):
    """Barth-Maron et al. (2018), with our recipe."""


class DDPG(Algorithm):
    """Lillicrap et al. (2016), without batch normalisation."""

    defaults = _ONE_STEP_SCALAR | {
        "BATCH_SIZE": 64,
        "ACTOR_LEARNING_RATE": 1e-4,
        "CRITIC_L2_LAMBDA": 1e-2,
        "TAU": 0.001,
        "NOISE_SCALE": 0.2,
    }

    def exploration(self, settings: Settings, agent: int, actions: Actions, rng: np.random.Generator) -> Exploration:
        return Plugged(OrnsteinUhlenbeck(rng, settings.NOISE_SCALE), super().exploration(settings, agent, actions, rng))


class TD3(Algorithm):
    """Fujimoto, van Hoof and Meger (2018)."""

    defaults = _ONE_STEP_SCALAR | {
        "NUM_CRITICS": 2,
        "TARGET_NOISE": 0.2,
        "ACTOR_DELAY": 2,
        "TAU": 0.0025,  # for each critic update, so the paper's 0.005 for each actor update
        "BATCH_SIZE": 100,
        "NOISE_SCALE": 0.1,
    }


class _Stochastic(Algorithm):
    """An algorithm whose agents draw their actions from the policy's own distribution."""

    def refuse_settings(self, settings: Settings) -> None:
        pass

    def envs_per_agent(self, agents: int) -> int:
        return 8  # enough to spread the cost of a policy call

    def rows_per_call(self, settings: Settings, task: Task) -> tuple[int, int]:
        steps = round(self.schedule(settings, task).steps_per_update)
        return steps, steps

    def exploration(self, settings: Settings, agent: int, actions: Actions, rng: np.random.Generator) -> Exploration:
        return Sampling(actions, rng)

    def replay_layout(self, settings: Settings, task: Task, extras: ExtraShapes) -> Layout | None:
        return None


class PPO(_Stochastic):
    """Schulman et al. (2017)."""

    family = "PPO"
    learner = "d4pg.algorithms.ppo:PPOLearner"
    # The number of agents shapes the rollout, and so the result. It must not follow the machine.
    defaults = _STOCHASTIC | _SMALL_NETWORKS | {"SAVE_CKPT_STEP": 100, "NUM_AGENTS": 2}

    def refuse_settings(self, settings: Settings) -> None:
        if settings.BATCH_SIZE > settings.ROLLOUT_STEPS:
            raise Refusal(
                f"BATCH_SIZE ({settings.BATCH_SIZE}) must be at most ROLLOUT_STEPS ({settings.ROLLOUT_STEPS})."
            )

    def schedule(self, settings: Settings, task: Task) -> UpdateSchedule:
        length = settings.SEQUENCE_LENGTH if settings.RECURRENT else 1
        job = whole_rows(settings.ROLLOUT_STEPS / settings.agents, settings, length)
        return UpdateSchedule(job * settings.agents, job, slack=job * settings.agents)  # all agents wait for the update

    def rows_per_call(self, settings: Settings, task: Task) -> tuple[int, int]:
        rollout, _ = super().rows_per_call(settings, task)
        return rollout, rollout if settings.PPO_OBJECTIVE == "kl" else settings.BATCH_SIZE

    def adder(self, settings: Settings, task: Task) -> Adder:
        return AdvantageAdder(settings.discount, settings.GAE_LAMBDA)


class A3C(_Stochastic):
    """Mnih et al. (2016)."""

    family = "A3C"
    learner = "d4pg.algorithms.a3c:A3CLearner"
    defaults = _STOCHASTIC | {
        "ROLLOUT_STEPS": 128,
        "DISCOUNT_RATE": 0.995,
        "GAE_LAMBDA": 0.9,
        "ENTROPY_BONUS": 0.003,
        "CRITIC_LEARNING_RATE": 3e-3,
        "SAVE_CKPT_STEP": 5000,
    }
    learner_cores = 0  # its learner has next to nothing to do
    agent_bytes = 600e6  # they load TensorFlow

    def takes(self, action_space: Space) -> bool:
        return isinstance(action_space, Box) or _is_one_choice(action_space)

    def schedule(self, settings: Settings, task: Task) -> UpdateSchedule:
        job = whole_rows(settings.ROLLOUT_STEPS, settings)
        return UpdateSchedule(job, job, slack=job * settings.agents)  # each agent waits for its own gradient

    def adder(self, settings: Settings, task: Task) -> Adder:
        startup.start(threads=1, device="aside")
        from d4pg.algorithms.a3c import GradientAdder

        return GradientAdder(settings, task, self.schedule(settings, task).job_steps // settings.envs_per_agent)


class ACER(_Stochastic):
    """Wang et al. (2017), for discrete actions."""

    family = "ACER"
    learner = "d4pg.algorithms.acer:ACERLearner"
    defaults = _STOCHASTIC | _SMALL_NETWORKS | {"ROLLOUT_STEPS": 128, "REPLAY_MEM_SIZE": 50_000, "SAVE_CKPT_STEP": 2000}

    def takes(self, action_space: Space) -> bool:
        return _is_one_choice(action_space)

    def refuse_settings(self, settings: Settings) -> None:
        capacity, rollout = settings.REPLAY_MEM_SIZE, settings.ROLLOUT_STEPS
        if capacity is not None and rollout > capacity:
            raise Refusal(f"REPLAY_MEM_SIZE ({capacity}) must be at least ROLLOUT_STEPS ({rollout}).")

    def schedule(self, settings: Settings, task: Task) -> UpdateSchedule:
        job = whole_rows(settings.ROLLOUT_STEPS, settings, settings.SEQUENCE_LENGTH)
        return UpdateSchedule(job, job, slack=job * (settings.agents + 1))

    def adder(self, settings: Settings, task: Task) -> Adder:
        return frames_once(SequenceAdder(settings.SEQUENCE_LENGTH), task)

    def replay_layout(self, settings: Settings, task: Task, extras: ExtraShapes) -> Layout:
        length = settings.SEQUENCE_LENGTH
        reach = 2 * settings.envs_per_agent * (settings.FRAME_STACK + 1)
        row_type = sequence_type(stored_type(task), task.actions.size, length, extras)
        return Layout(row_type, frame_type(task), length, reach)


BUILT_IN = {kind.__name__: kind for kind in (D4PG, DDPG, TD3, PPO, A3C, ACER)}


def algorithm(algo: object) -> Algorithm:
    """The algorithm that a value of ALGO stands for."""
    kind = BUILT_IN[algo] if isinstance(algo, str) and algo in BUILT_IN else find_callable(algo, "ALGO")
    if not (inspect.isclass(kind) and issubclass(kind, Algorithm)):
        raise Refusal(f"ALGO must be one of {', '.join(BUILT_IN)} or a subclass of d4pg.Algorithm, not {kind!r:.80}.")
    return kind()


def taking(task: Task) -> list[str]:
    """The names of those of our algorithms that support the task's action space."""
    return [name for name, kind in BUILT_IN.items() if kind().takes(task.action_space)]


def _is_one_choice(action_space: Space) -> bool:
    return isinstance(action_space, Discrete) and not action_space.shape
