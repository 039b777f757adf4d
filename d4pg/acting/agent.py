"""The worker that collects experience, for every algorithm."""

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from d4pg.acting.evaluator import describe, take_warnings
from d4pg.acting.exploration import ExploringActor, Plugged
from d4pg.acting.hindsight import Hindsight, obstacle
from d4pg.acting.jobs import Collect, Describe, Episode, Report, Work
from d4pg.acting.measures import InfoSums
from d4pg.acting.monitors import Monitor, RunawayGuard, monitors_of
from d4pg.acting.randomise import TrainingScenarios, checked_ranges, notice_whole_numbers, try_ends
from d4pg.acting.runner import Runner, Step
from d4pg.config.settings import Settings
from d4pg.envs.simulator import SET_UP_SECONDS, Progress, Simulators
from d4pg.envs.source import EnvSource
from d4pg.envs.vector import LockstepSimulators
from d4pg.errors import PartFailed, Refusal
from d4pg.policy.graph import softmax
from d4pg.policy.network import Network
from d4pg.policy.preprocessing import Preprocessing
from d4pg.policy.task import Task
from d4pg.replay.statistics import RolloutStatistics
from d4pg.replay.transitions import ExtraShapes, Rollout

if TYPE_CHECKING:
    from d4pg.algorithms.algorithm import Algorithm

_MOST_FAILURES_IN_A_ROW = 100


def with_vector_size(settings: Settings, task: Task) -> Settings:
    """The settings, with a vector environment's size as the number of environments per agent."""
    return dataclasses.replace(settings, ENVS_PER_AGENT=task.vector_size) if task.vector_size else settings


def extra_shapes(task: Task, monitors: Sequence[type[Monitor]]) -> ExtraShapes:
    """The extras that an agent with these monitors keeps with each step."""
    kinds = (*monitors_of(task), *monitors)
    return {name: shape for kind in kinds for name, shape in kind.extra_shapes(task).items()}


def _set_attributes(simulators: Simulators, job: Collect) -> None:
    """A name that the simulator lacks is refused. One from a checkpoint is passed over, or no resume could succeed."""
    for name in job.resumed_attributes.keys() - job.attributes.keys():
        with contextlib.suppress(Refusal):
            simulators.set_attributes({name: job.resumed_attributes[name]})
    simulators.set_attributes(job.attributes)


class Agent:
    """Answers `Describe` and `Collect`. Its episodes go on from one job to the next.

    Args:
        index: its number among the run's agents.
        seed: of its episodes, its exploration and its randomised plants.
        algorithm: None if it is the user's own, which comes with the source's parts, as EXPLORATION does.
        monitors: further ones, whose extras are kept with each step.
    """

    def __init__(
        self,
        source: EnvSource,
        preprocessing: Preprocessing,
        settings: Settings,
        index: int,
        seed: np.random.SeedSequence,
        algorithm: "Algorithm | None",
        monitors: Sequence[type[Monitor]] = (),
    ) -> None:
        self._source = source
        self._preprocessing = preprocessing
        self._settings = settings
        self._index = index
        self._name = f"agent {index}"
        self._seed = seed
        self._rng = np.random.default_rng(seed)
        self._algorithm = algorithm
        self._monitors = monitors
        self._simulators: Simulators | None = None
        self._writer: _RolloutWriter | None = None
        self._has_added = False

    def run(self, job: Describe | Collect, network: Network | None) -> Work:
        s = self._settings
        if self._simulators is None:
            yield SET_UP_SECONDS
            render_mode = "human" if s.RENDER and self._index == 0 else None
            self._simulators = self._source.make(self._preprocessing, self._index * s.envs_per_agent, render_mode)
            self._ranges = checked_ranges(s.RANDOMISE, self._source, self._simulators)
            yield None
        if isinstance(job, Collect):
            if self._writer is None:
                yield from self._set_up(self._simulators)
            return (yield from self._collect(job, network))
        if self._index == 0:
            notice_whole_numbers(self._ranges)
        yield from try_ends(self._ranges, self._simulators)
        return (yield from describe(self._simulators, self._rng, job.timed))

    def close(self) -> None:
        if self._simulators is not None:
            self._simulators.close()

    def _collect(self, job: Collect, network: Network | None) -> Progress[Report]:
        """Takes the job's steps, and turns them into statistics and into what the learner takes."""
        simulators, writer = self._simulators, self._writer
        assert simulators is not None and writer is not None
        _set_attributes(simulators, job)
        self._actor.take_job(job, network)
        self._guard.is_warming_up = network is None
        rollout = yield from writer.write(job.steps, job.seconds)
        if limit := self._settings.REWARD_CLIP:
            np.clip(rollout.rewards, -limit, limit, out=rollout.rewards)
        statistics, outliers = self._statistics(rollout, job.discount)
        relabelled = None
        if self._hindsight:
            relabelled, more = yield from self._hindsight(rollout, writer.infos, simulators.envs[0].goals)
            statistics += more
        for term in job.reward_terms:
            rollout.rewards += term(rollout.extras, rollout.valid, job.reward_unit)
        if network is not None and not self._has_added:  # the first time, an adder may compile
            self._has_added = True
            yield SET_UP_SECONDS
        return Report(
            steps=int(rollout.valid.sum()) + sum(episode.failed and episode.steps > 0 for episode in writer.episodes),
            steps_with_resets=writer.steps_with_resets,
            statistics=statistics,
            experience=self._adder(rollout, network),
            episodes=writer.episodes,
            warnings=take_warnings(simulators, self._name),
            outliers=outliers,
            warm_up=job.warm_up,
            hindsight=relabelled,
        )

    def _set_up(self, simulators: Simulators) -> Progress[None]:
        task, rng = simulators.task, self._rng
        s = with_vector_size(self._settings, task)
        if task.vector_size:
            simulators = self._simulators = LockstepSimulators(simulators)
        else:
            yield from simulators.grow(s.envs_per_agent)
        yield SET_UP_SECONDS
        parts = self._source.open_parts() or {}
        algorithm = self._algorithm or parts["ALGO"]()
        exploration = algorithm.exploration(s, self._index, task.actions, rng)
        if "EXPLORATION" in parts:
            exploration = Plugged.of(parts["EXPLORATION"], rng, exploration)
        self._actor = ExploringActor(exploration, simulators.count, 2 * s.LSTM_SIZE if s.RECURRENT else 0)
        self._adder = algorithm.adder(s, task)
        self._statistics = RolloutStatistics(task.observer, self._name)
        self._hindsight = None
        if algorithm.uses("HINDSIGHT") and s.HINDSIGHT is not False and not obstacle(task):
            self._hindsight = Hindsight(task, s.stored_steps, bool(s.HINDSIGHT), s.REWARD_CLIP, rng)
        self._guard = RunawayGuard(simulators)
        monitors = [kind(simulators) for kind in self._monitors]
        if algorithm.uses("CUT_RUNAWAYS") and s.CUT_RUNAWAYS:
            monitors.append(self._guard)
        if s.SUMMED_INFO:
            monitors.append(InfoSums(simulators, s.SUMMED_INFO))
        seeds = rng.integers(2**31, size=simulators.count).tolist()
        scenarios = TrainingScenarios(self._ranges, simulators, seeds, self._seed, s.REPRODUCIBLE)
        runner = Runner(simulators, self._actor, scenarios, monitors=monitors)
        self._writer = _RolloutWriter(simulators, runner, self._actor, extra_shapes(task, self._monitors))
        self._writer.keeps_infos = self._hindsight is not None
        self._writer.shows_simulator = s.RENDER and self._index == 0
        yield None


class _RolloutWriter:
    """Writes a runner's steps into rollouts.

    Attributes:
        episodes: Those that ended in the latest rollout.
        infos: Its infos, [rows][simulators], if it `keeps_infos`.
        steps_with_resets: Its steps, and those that a vector environment spent on resets.
    """

    keeps_infos = False
    shows_simulator = False

    def __init__(self, simulators: Simulators, runner: Runner, actor: ExploringActor, extras: ExtraShapes) -> None:
        self._simulators = simulators
        self._runner = runner
        self._actor = actor
        self._extras = extras
        self._top_probabilities = np.zeros(simulators.count)  # summed over each episode so far
        self._failures_in_a_row = [0] * simulators.count
        self._fault: BaseException | None = None

    def write(self, steps: int, seconds: float | None) -> Progress[Rollout]:
        """A rollout of `steps` steps, or of fewer if `seconds` pass first or the simulator raises an exception."""
        if self._fault:
            raise self._fault
        count, task = self._simulators.count, self._simulators.task
        rows = -(-steps // count)
        memory_size = self._actor.memory_before.shape[1]
        rollout = Rollout.blank(task.observer.blank(rows, count), task.actions.size, memory_size, self._extras)
        self.episodes: list[Episode] = []
        self.infos: list[list] = []
        self.steps_with_resets = 0
        deadline = time.monotonic() + (seconds or np.inf)
        for row in range(rows):
            width = count if self._simulators.in_lockstep else min(count, steps - row * count)
            try:
                self._write_row((yield from self._runner.step(width)), rollout, row)
            except (Refusal, PartFailed):
                raise
            except (Exception, SystemExit) as fault:
                if not row:
                    raise
                self._fault = fault  # what came before is good; the next job raises it, and the worker is replaced
                break
            self.steps_with_resets += width
            if time.monotonic() > deadline:
                break
        return rollout.map(lambda array: array[: row + 1]) if row + 1 < rows else rollout

    def _write_row(self, step: Step, rollout: Rollout, row: int) -> None:
        simulators, actor = self._simulators, self._actor
        actor.exploration.observe(step)
        if self.shows_simulator:
            simulators.envs[0].show()
        if actor.outputs is not None:
            rollout.outputs[row] = actor.outputs[:, : simulators.actions.size]
            if actor.memory_before.size:
                rollout.memory[row] = actor.memory_before
        if simulators.actions.is_one_choice:
            self._top_probabilities += softmax(rollout.outputs[row]).max(-1) * step.valid
        for index, episode in step.episodes.items():
            self._note_episode(index, episode)
            rollout.ended[row, index] = not episode.failed
            rollout.terminated[row, index] = episode.ending == "terminated"
        rollout.observations[row] = step.observations
        rollout.actions[row] = step.actions
        rollout.rewards[row] = step.learning_rewards
        rollout.next_observations[row] = step.next_observations
        rollout.first[row] = step.first
        rollout.valid[row] = step.valid
        for name, array in rollout.extras.items():
            array[row] = step.extras[name]
        self.episodes += step.episodes.values()
        if self.keeps_infos:
            self.infos.append([simulators.info(index) for index in range(simulators.count)])

    def _note_episode(self, index: int, episode: Episode) -> None:
        if self._simulators.actions.is_one_choice:
            episode.top_probability = float(self._top_probabilities[index] / max(1, episode.steps))
            self._top_probabilities[index] = 0
        count = self._failures_in_a_row[index] = self._failures_in_a_row[index] + 1 if episode.failed else 0
        if count >= _MOST_FAILURES_IN_A_ROW:
            raise FloatingPointError(
                f"{count} episodes in a row gave a non-finite number. The last: {self._simulators.warnings[-1]}"
            )
