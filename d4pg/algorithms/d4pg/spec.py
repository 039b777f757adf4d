"""D4PG's schedule, and the parts that it gives its agents."""

import numpy as np

from d4pg.acting.agent import Packer
from d4pg.acting.exploration import Exploration, Noise
from d4pg.acting.hindsight import Hindsight, obstacle
from d4pg.acting.runaway import RunawayGuard
from d4pg.algorithms.d4pg.config import stored_steps
from d4pg.algorithms.d4pg.warm_start import WarmStart
from d4pg.algorithms.schedule import UpdateSchedule
from d4pg.algorithms.spec import Algorithm, frames_once, learner_threads, whole_rows, work_per_step
from d4pg.config.settings import Settings
from d4pg.errors import Refusal
from d4pg.policy.actions import Actions
from d4pg.policy.task import Task
from d4pg.replay.buffer import Layout
from d4pg.replay.frames import frame_type, stored_type
from d4pg.replay.transitions import NStepPacker, transition_type

USUAL_RATIO = 4.0  # environment steps per update
_MOST_UPDATES_PER_CALL = 48
_MOST_WORK_PER_CALL = 4e8  # multiplications in one forward pass, summed: a fraction of a second of one thread
_THREADS_OF_A_GPU = 64
_JOB_STEPS = (16, 1024)


class D4PGSpec(Algorithm):
    name = "D4PG"
    defaults = {"ENV_STEPS_PER_UPDATE": USUAL_RATIO}  # noqa: RUF012
    own_presets = ("classic",)

    def refuse_settings(self, s: Settings) -> None:
        if s.V_MIN is not None and s.V_MAX is not None and s.V_MIN >= s.V_MAX:
            raise Refusal(f"V_MIN ({s.V_MIN:g}) must be below V_MAX ({s.V_MAX:g}). Leave both out to have them found.")
        if s.REPLAY_MEM_SIZE is not None and s.BATCH_SIZE > s.REPLAY_MEM_SIZE:
            raise Refusal(f"REPLAY_MEM_SIZE ({s.REPLAY_MEM_SIZE}) must be at least BATCH_SIZE ({s.BATCH_SIZE}).")
        if s.USE_BATCH_NORM and s.BATCH_SIZE < 2:
            raise Refusal("USE_BATCH_NORM needs a BATCH_SIZE of 2 or more.")

    def envs_per_agent(self, agents: int) -> int:
        """Few, since the learner sets the pace, and each further one makes every episode span more updates."""
        return 2 if agents == 1 else 1

    def schedule(self, settings: Settings, task: Task) -> UpdateSchedule:
        ratio, (fewest, most) = settings.ENV_STEPS_PER_UPDATE or USUAL_RATIO, _JOB_STEPS
        threads = _THREADS_OF_A_GPU if settings.DEVICE == "gpu" else learner_threads(settings, task)
        affordable = threads * _MOST_WORK_PER_CALL / (settings.BATCH_SIZE * work_per_step(settings, task))
        updates = max(1, int(min(_MOST_UPDATES_PER_CALL, affordable, most * settings.agents / ratio)))
        # Agents together gather, during one call, what the next will use up.
        job = whole_rows(min(max(updates * ratio / settings.agents, fewest), most), settings)
        slack = 2 * updates * ratio + 2 * job * settings.agents
        head_start = WarmStart(settings).settling_updates
        return UpdateSchedule(
            steps_per_update=ratio,
            job_steps=job,
            slack=slack,
            updates_per_call=updates,
            queued_jobs=2,
            off_policy=True,
            episodes_per_weights=settings.UPDATE_AGENT_EP,
            head_start=head_start,
        )

    def rows_per_call(self, settings: Settings, task: Task) -> tuple[int, int]:
        return self.schedule(settings, task).updates_per_call * settings.BATCH_SIZE, settings.BATCH_SIZE

    def exploration(self, settings: Settings, agent: int, actions: Actions, rng: np.random.Generator) -> Exploration:
        return Noise(settings, agent, actions, rng)

    def runaway_guard(self, settings: Settings, count: int) -> RunawayGuard:
        return RunawayGuard(count)

    def packer(self, settings: Settings, task: Task) -> Packer:
        return frames_once(NStepPacker(stored_steps(settings)), task)

    def hindsight(self, settings: Settings, task: Task, rng: np.random.Generator) -> Hindsight | None:
        if settings.HINDSIGHT is False or obstacle(task):
            return None
        return Hindsight(task, stored_steps(settings), bool(settings.HINDSIGHT), settings.REWARD_CLIP, rng)

    def replay_layout(self, settings: Settings, task: Task) -> Layout:
        steps = stored_steps(settings)
        reach = 2 * settings.envs_per_agent * (steps + settings.FRAME_STACK + 1)
        row_type = transition_type(stored_type(task), task.actions.size, steps, len(task.preprocessing.limits or ()))
        return Layout(row_type, frame_type(task), steps_per_row=1, frame_reach=reach)


SPEC = D4PGSpec()
