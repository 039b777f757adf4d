"""ACER's defaults and schedule, and what its agents send."""

from d4pg.acting.agent import Packer
from d4pg.algorithms.schedule import UpdateSchedule
from d4pg.algorithms.spec import SMALL_NETWORKS, STOCHASTIC_DEFAULTS, Algorithm, frames_once, whole_rows
from d4pg.config.settings import Settings
from d4pg.errors import Refusal
from d4pg.policy.spaces import Discrete, Space
from d4pg.policy.task import Task
from d4pg.replay.buffer import Layout
from d4pg.replay.frames import frame_type
from d4pg.replay.sequences import SequencePacker, sequence_type


class ACERSpec(Algorithm):
    name = "ACER"
    defaults = {  # noqa: RUF012
        **STOCHASTIC_DEFAULTS,
        **SMALL_NETWORKS,
        "ROLLOUT_STEPS": 128,
        "REPLAY_MEM_SIZE": 50_000,
        "SAVE_CKPT_STEP": 2000,
    }

    def takes(self, action_space: Space) -> bool:
        return isinstance(action_space, Discrete) and not action_space.shape

    def refuse_settings(self, settings: Settings) -> None:
        capacity, rollout = settings.REPLAY_MEM_SIZE, settings.ROLLOUT_STEPS
        if capacity is not None and rollout > capacity:
            raise Refusal(f"REPLAY_MEM_SIZE ({capacity}) must be at least ROLLOUT_STEPS ({rollout}).")

    def schedule(self, settings: Settings, task: Task) -> UpdateSchedule:
        job = whole_rows(settings.ROLLOUT_STEPS, settings, settings.SEQUENCE_LENGTH)
        return UpdateSchedule(job, job, slack=job * (settings.agents + 1))

    def packer(self, settings: Settings, task: Task) -> Packer:
        return frames_once(SequencePacker(task, settings.SEQUENCE_LENGTH), task)

    def replay_layout(self, settings: Settings, task: Task) -> Layout:
        length, reach = settings.SEQUENCE_LENGTH, 2 * settings.envs_per_agent * (settings.FRAME_STACK + 1)
        return Layout(sequence_type(task, length), frame_type(task), length, reach)


SPEC = ACERSpec()
