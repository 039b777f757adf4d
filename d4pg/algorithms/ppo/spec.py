"""PPO's defaults and schedule, and what its agents send."""

from d4pg.acting.agent import Packer
from d4pg.algorithms.ppo.config import PPOConfig
from d4pg.algorithms.schedule import UpdateSchedule
from d4pg.algorithms.spec import SMALL_NETWORKS, STOCHASTIC_DEFAULTS, Algorithm, whole_rows
from d4pg.config.settings import Settings
from d4pg.errors import Refusal
from d4pg.policy.task import Task
from d4pg.replay.sequences import AdvantagePacker


class PPOSpec(Algorithm):
    name = "PPO"
    # The number of agents shapes the rollout, and so the result. It must not follow the machine.
    defaults = {**STOCHASTIC_DEFAULTS, **SMALL_NETWORKS, "SAVE_CKPT_STEP": 100, "NUM_AGENTS": 2}  # noqa: RUF012

    def schedule(self, settings: Settings, task: Task) -> UpdateSchedule:
        length = PPOConfig.of(settings).sequence_length
        job = whole_rows(settings.ROLLOUT_STEPS / settings.agents, settings, length)
        return UpdateSchedule(job * settings.agents, job, slack=job * settings.agents)  # all agents wait for the update

    def packer(self, settings: Settings, task: Task) -> Packer:
        return AdvantagePacker(settings.discount, settings.GAE_LAMBDA)

    def refuse_settings(self, settings: Settings) -> None:
        if settings.BATCH_SIZE > settings.ROLLOUT_STEPS:
            raise Refusal(
                f"BATCH_SIZE ({settings.BATCH_SIZE}) must be at most ROLLOUT_STEPS ({settings.ROLLOUT_STEPS})."
            )

    def rows_per_call(self, settings: Settings, task: Task) -> tuple[int, int]:
        rollout = super().rows_per_call(settings, task)[0]
        return rollout, rollout if settings.PPO_OBJECTIVE == "kl" else settings.BATCH_SIZE


SPEC = PPOSpec()
