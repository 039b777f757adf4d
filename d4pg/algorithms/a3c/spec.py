"""A3C's defaults and schedule, and what its agents send."""

from d4pg.acting.agent import Packer
from d4pg.algorithms.a3c.config import A3CConfig
from d4pg.algorithms.schedule import UpdateSchedule
from d4pg.algorithms.spec import STOCHASTIC_DEFAULTS, Algorithm, whole_rows
from d4pg.config.settings import Settings
from d4pg.networks import startup
from d4pg.policy.spaces import Box, Discrete, Space
from d4pg.policy.task import Task


class A3CSpec(Algorithm):
    name = "A3C"
    defaults = {  # noqa: RUF012
        **STOCHASTIC_DEFAULTS,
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
        return isinstance(action_space, Box) or (isinstance(action_space, Discrete) and not action_space.shape)

    def schedule(self, settings: Settings, task: Task) -> UpdateSchedule:
        job = whole_rows(settings.ROLLOUT_STEPS, settings)
        return UpdateSchedule(job, job, slack=job * settings.agents)  # each agent waits for its own gradient

    def packer(self, settings: Settings, task: Task) -> Packer:
        startup.start(threads=1, device="aside")
        from d4pg.algorithms.a3c.gradients import GradientPacker

        rollout_length = self.schedule(settings, task).job_steps // settings.envs_per_agent
        return GradientPacker(A3CConfig.of(settings), task, rollout_length)


SPEC = A3CSpec()
