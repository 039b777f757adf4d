"""The worker that collects experience, for every algorithm."""

import dataclasses
import time
from collections.abc import Callable
from typing import Protocol

import numpy as np

from d4pg.acting.actors import LawActor
from d4pg.acting.episodes import describe, take_warnings
from d4pg.acting.exploration import Exploration
from d4pg.acting.hindsight import Hindsight
from d4pg.acting.jobs import Collect, Describe, Episode, Report, Work
from d4pg.acting.randomise import TrainingScenarios, checked_ranges, notice_whole_numbers, try_ends
from d4pg.acting.runaway import RunawayGuard
from d4pg.acting.runner import Runner, Step
from d4pg.config.settings import Settings
from d4pg.envs.lockstep import LockstepSimulators
from d4pg.envs.simulator import SET_UP_SECONDS, Progress, Simulators
from d4pg.envs.source import EnvSource
from d4pg.errors import Refusal
from d4pg.policy.actions import Actions
from d4pg.policy.graph import softmax
from d4pg.policy.network import Network
from d4pg.policy.preprocessing import Preprocessing
from d4pg.policy.task import Task
from d4pg.replay.sequences import travel_charges
from d4pg.replay.statistics import Tally
from d4pg.replay.transitions import Rollout

# For this long a controller is asked what it would do in the states that the policy reaches, as in DAgger.
_ADVISED_UPDATES = 7500
_MOST_FAILURES_IN_A_ROW = 100

# Turns a rollout, and the network that acted (None in the warm-up), into what the learner takes.
Packer = Callable[[Rollout, Network | None], object]


class Equipment(Protocol):
    """The parts of an agent that differ between algorithms."""

    def exploration(
        self, settings: Settings, agent: int, actions: Actions, rng: np.random.Generator
    ) -> Exploration: ...

    def packer(self, settings: Settings, task: Task) -> Packer: ...

    def hindsight(self, settings: Settings, task: Task, rng: np.random.Generator) -> Hindsight | None: ...

    def runaway_guard(self, settings: Settings, count: int) -> RunawayGuard | None: ...


def with_vector_size(settings: Settings, task: Task) -> Settings:
    """The settings, with a vector environment's size as the number of environments per agent."""
    return dataclasses.replace(settings, ENVS_PER_AGENT=task.vector_size) if task.vector_size else settings


class _Explorer(LawActor):
    """The job's network with exploration, or the warm-up's actions if it has none.

    Attributes:
        outputs: [count, size]: the network's logits or means at the latest step.
        memory_before: its recurrent state before that step.
    """

    def __init__(self, exploration: Exploration, count: int, memory_size: int) -> None:
        self._exploration = exploration
        self._memory = self.memory_before = np.zeros((count, memory_size), np.float32)
        self.outputs: np.ndarray | None = None

    def take_job(self, job: Collect, network: Network | None) -> None:
        self._job, self._network, self.outputs = job, network, None

    def wants_advice(self) -> bool:
        return self._job.warm_up or self._job.updates <= _ADVISED_UPDATES

    def start(self, columns: np.ndarray, positions: np.ndarray) -> None:
        super().start(columns, positions)
        self._memory[columns] = 0
        self._exploration.begin_episodes(columns)

    def choose(self, observations: np.ndarray) -> np.ndarray:
        if (network := self._network) is None:
            return self._exploration.warm_up(observations)
        self.memory_before = self._memory
        features, self._memory = network.features(observations, self._memory)
        self.outputs = network.outputs(features, observations)
        return self._exploration.around(self.outputs, observations, network, self._job.noise_share)


class Agent:
    """Answers `Describe` and `Collect`. Its episodes go on from one job to the next.

    Args:
        index: its number among the run's agents.
        seed: of its episodes, its exploration and its randomised plants.
    """

    def __init__(
        self,
        source: EnvSource,
        preprocessing: Preprocessing,
        settings: Settings,
        index: int,
        seed: np.random.SeedSequence,
        equipment: Equipment,
    ) -> None:
        self._source, self._preprocessing, self._settings = source, preprocessing, settings
        self._index, self._name, self._equipment = index, f"agent {index}", equipment
        self._seed, self._rng = seed, np.random.default_rng(seed)
        self._simulators: Simulators | None = None
        self._collector: _Collector | None = None
        self._has_packed = False

    def run(self, job: Describe | Collect, network: Network | None) -> Work:
        s = self._settings
        if self._simulators is None:
            yield SET_UP_SECONDS
            render_mode = "human" if s.RENDER and self._index == 0 else None
            self._simulators = self._source.make(self._preprocessing, self._index * s.envs_per_agent, render_mode)
            self._ranges = checked_ranges(s.RANDOMISE, self._source, self._simulators)
            yield None
        if isinstance(job, Describe):
            if self._index == 0:
                notice_whole_numbers(self._ranges)
            yield from try_ends(self._ranges, self._simulators)
            return (yield from describe(self._simulators, self._rng, job.timed))
        if self._collector is None:
            self._collector = yield from self._set_up(self._simulators)
        if self._guard:
            task = self._simulators.task
            self._guard.is_controlled = network is None and task.preprocessing.has_controller and bool(task.tracked)
        rollout, infos, episodes, slots = yield from self._collector.collect(job, network)
        if network is not None and not self._has_packed:  # the first time, a packer may compile
            self._has_packed = True
            yield SET_UP_SECONDS
        if s.REWARD_CLIP:
            np.clip(rollout.rewards, -s.REWARD_CLIP, s.REWARD_CLIP, out=rollout.rewards)
        statistics, outliers = self._tally(rollout, job.discount)
        relabelled = None
        if self._hindsight:
            relabelled, more = yield from self._hindsight(rollout, infos, self._simulators.envs[0].goals)
            statistics += more
        if job.travel_price:
            rollout.rewards -= travel_charges(rollout.travel, rollout.valid, job.travel_price)
        return Report(
            steps=int(rollout.valid.sum()) + sum(episode.failed and episode.steps > 0 for episode in episodes),
            slots=slots,
            statistics=statistics,
            experience=self._pack(rollout, network),
            episodes=episodes,
            warnings=take_warnings(self._simulators, self._name),
            outliers=outliers,
            warm_up=job.warm_up,
            hindsight=relabelled,
        )

    def close(self) -> None:
        if self._simulators is not None:
            self._simulators.close()

    def _set_up(self, simulators: Simulators) -> Progress["_Collector"]:
        task, equipment, rng = simulators.task, self._equipment, self._rng
        s = with_vector_size(self._settings, task)
        if task.vector_size:
            simulators = self._simulators = LockstepSimulators(simulators)
        else:
            yield from simulators.grow(s.envs_per_agent)
        yield SET_UP_SECONDS
        count, memory_size = simulators.count, 2 * s.LSTM_SIZE if s.RECURRENT else 0
        explorer = _Explorer(equipment.exploration(s, self._index, task.actions, rng), count, memory_size)
        self._pack, self._hindsight = equipment.packer(s, task), equipment.hindsight(s, task, rng)
        self._tally = Tally(task.observer, self._name)
        seeds = rng.integers(2**31, size=count).tolist()
        scenarios = TrainingScenarios(self._ranges, simulators, seeds, self._seed, s.REPRODUCIBLE)
        self._guard = equipment.runaway_guard(s, count)
        runner = Runner(simulators, explorer, scenarios, guard=self._guard)
        yield None
        is_shown = s.RENDER and self._index == 0
        return _Collector(simulators, runner, explorer, keeps_infos=self._hindsight is not None, is_shown=is_shown)


class _Collector:
    """Writes a runner's steps into rollouts."""

    def __init__(
        self, simulators: Simulators, runner: Runner, explorer: _Explorer, keeps_infos: bool, is_shown: bool
    ) -> None:
        self._simulators, self._runner, self._explorer = simulators, runner, explorer
        self._keeps_infos, self._is_shown = keeps_infos, is_shown
        self._last_applied = explorer.applied
        self._top_probabilities = np.zeros(simulators.count)  # summed over each episode so far
        self._failures_in_a_row = [0] * simulators.count
        self._fault: BaseException | None = None

    def collect(self, job: Collect, network: Network | None) -> Progress[tuple[Rollout, list, list[Episode], int]]:
        """Returns the rollout, its infos [rows][columns] if kept, the episodes that ended, and `Report.slots`."""
        if self._fault:
            raise self._fault
        simulators, count = self._simulators, self._simulators.count
        rows, task = -(-job.steps // count), simulators.task
        memory_size, limits = self._explorer.memory_before.shape[1], len(task.preprocessing.limits or ())
        rollout = Rollout.blank(task.observer.blank(rows, count), task.actions.size, memory_size, limits)
        applied, infos, slots = np.zeros_like(rollout.actions), [], 0
        episodes: list[Episode] = []
        deadline = time.monotonic() + (job.seconds or np.inf)
        self._explorer.take_job(job, network)
        for row in range(rows):
            width = count if simulators.in_lockstep else min(count, job.steps - row * count)
            try:
                step = yield from self._runner.step(width)
                self._write(step, rollout, row)
            except Refusal:
                raise
            except (Exception, SystemExit) as fault:
                if not row:
                    raise
                self._fault = fault  # what came before is good; the next job raises it, and the worker is replaced
                break
            applied[row], slots = step.applied, slots + width
            episodes += step.episodes.values()
            if self._keeps_infos:
                infos.append([simulators.info(column) for column in range(count)])
            if time.monotonic() > deadline:
                break
        if row + 1 < rows:
            rollout = rollout.map(lambda array: array[: row + 1])
        rollout.travel[:] = self._travel(applied[: row + 1]) * (rollout.valid & ~rollout.first)
        return rollout, infos, episodes, slots

    def _write(self, step: Step, rollout: Rollout, row: int) -> None:
        explorer = self._explorer
        if self._is_shown:
            self._simulators.envs[0].show()
        if explorer.outputs is not None:
            rollout.outputs[row] = explorer.outputs
            if explorer.memory_before.size:
                rollout.memory[row] = explorer.memory_before
        if is_one_choice := self._simulators.actions.is_one_choice:
            self._top_probabilities += softmax(rollout.outputs[row]).max(-1) * step.valid
        for column, episode in step.episodes.items():
            self._count_failures(column, episode)
            rollout.ended[row, column] = not episode.failed
            rollout.terminated[row, column] = episode.ending == "terminated"
            if is_one_choice:
                episode.top_probability = float(self._top_probabilities[column] / max(1, episode.steps))
                self._top_probabilities[column] = 0
        rollout.observations[row], rollout.next_observations[row] = step.observations, step.next_observations
        rollout.actions[row], rollout.rewards[row] = step.actions, step.learning_rewards
        rollout.first[row], rollout.valid[row] = step.first, step.valid
        if step.excess is not None:
            rollout.excess[row] = step.excess

    def _count_failures(self, column: int, episode: Episode) -> None:
        count = self._failures_in_a_row[column] = self._failures_in_a_row[column] + 1 if episode.failed else 0
        if count >= _MOST_FAILURES_IN_A_ROW:
            raise FloatingPointError(
                f"{count} episodes in a row gave a non-finite number. The last: {self._simulators.warnings[-1]}"
            )

    def _travel(self, applied: np.ndarray) -> np.ndarray:
        """[rows, count]: each step's mean change of the applied action, in half ranges."""
        actions = np.concatenate([self._last_applied[None], applied]).clip(-1, 1)
        self._last_applied = applied[-1]
        before, after = (part.reshape(-1, applied.shape[-1]) for part in (actions[:-1], actions[1:]))
        changes = self._simulators.actions.by_head(lambda head, *pair: head.changes(*pair), before, after)
        return changes.mean(-1).reshape(applied.shape[:2])
