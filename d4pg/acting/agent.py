"""The one loop in which agents of every algorithm collect experience."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from d4pg.acting.episodes import Player, drain
from d4pg.acting.exploration import Exploration
from d4pg.acting.layers import softmax
from d4pg.acting.network import Network
from d4pg.config.settings import Settings
from d4pg.envs.source import EnvSource
from d4pg.envs.spaces import Actions
from d4pg.envs.task import Controls, Task
from d4pg.experience.statistics import Statistics
from d4pg.records import SET_UP_SECONDS, Collect, Describe, Episode, Report, Rollout, Work

# Turns a rollout, and the network that acted (None in the warm-up), into what the learner takes.
Packer = Callable[[Rollout, Network | None], Any]


class Agent:
    def __init__(
        self,
        source: EnvSource,
        settings: Settings,
        index: int,
        seed: np.random.SeedSequence,
        make_exploration: Callable[[Settings, int, Actions, np.random.Generator], Exploration],
        make_packer: Callable[[Settings, Task], Packer],
    ) -> None:
        self._source, self._settings, self._index = source, settings, index
        self._make_exploration, self._make_packer = make_exploration, make_packer
        self._rng = np.random.default_rng(seed)
        self._reward_limit = settings.REWARD_CLIP or np.inf
        self._players: list[Player] = []
        self._pack: Packer | None = None
        self._has_packed = False
        self._episodes: list[Episode] = []
        self._warnings: list[str] = []

    def run(self, job: Describe | Collect, network: Network | None) -> Work:
        if isinstance(job, Describe):
            yield from self._make_players(1)
            yield from self._players[0].probe(self._rng)
            return self._players[0].simulator.task
        if self._pack is None:
            yield from self._set_up()
        assert self._pack is not None
        network = None if job.at_random else network
        rollout, steps = yield from self._collect(job, network)
        if network is not None and not self._has_packed:  # the first time, a packer may compile
            self._has_packed = True
            yield SET_UP_SECONDS
        experience = self._pack(rollout, network)
        return Report(steps, Statistics.of(rollout), experience, drain(self._episodes), drain(self._warnings))

    def close(self) -> None:
        for player in self._players:
            player.simulator.env.close()

    def _make_players(self, count: int) -> Work:
        s = self._settings
        for column in range(len(self._players), count):
            yield SET_UP_SECONDS
            worker_index = self._index * s.envs_per_agent + column
            mode = "human" if s.RENDER and worker_index == 0 else None
            simulator = self._source.make(Controls.of(s), worker_index, mode)
            self._players.append(Player(simulator, f"agent {self._index}", self._warnings))
            yield None

    def _set_up(self) -> Work:
        s, count = self._settings, self._settings.envs_per_agent
        yield from self._make_players(count)
        yield SET_UP_SECONDS
        task = self._players[0].simulator.task
        self._actions, observer = task.actions(), task.observer()
        self._explore = self._make_exploration(s, self._index, self._actions, self._rng)
        self._pack = self._make_packer(s, task)
        self._observations: np.ndarray = np.zeros((count, *observer.shape), observer.dtype)
        self._memory = np.zeros((count, 2 * s.LSTM_SIZE if s.RECURRENT else 0), np.float32)
        # Only an environment's first reset is seeded: some simulators rebuild themselves when seeded.
        self._seeds: list[int | None] = self._rng.integers(2**31, size=count).tolist()
        self._running_returns = [0.0] * count
        self._top_probabilities = np.zeros(count)  # summed over each episode so far
        yield None

    def _collect(self, job: Collect, network: Network | None) -> Work:
        count = len(self._players)
        rollout = self._blank_rollout(-(-job.steps // count))
        deadline = time.monotonic() + (job.seconds or np.inf)
        for row in range(len(rollout.valid)):
            stepping = min(count, job.steps - row * count)
            for column, player in enumerate(self._players[:stepping]):
                if player.episode.ending:
                    yield from self._reset(column)
                    rollout.first[row, column] = True
            actions = self._choose(rollout, row, network, job.noise_share)
            for column, action in enumerate(self._actions.to_simulator(actions[:stepping])):
                self._step(rollout, row, column, action)
                yield None
            if time.monotonic() > deadline:
                break
        return rollout.map(lambda array: array[: row + 1]), row * count + stepping

    def _reset(self, column: int) -> Work:
        seed, self._seeds[column] = self._seeds[column], None
        self._observations[column] = yield from self._players[column].reset(seed)
        self._memory[column] = self._top_probabilities[column] = 0
        self._explore.begin_episode(column)

    def _choose(self, rollout: Rollout, row: int, network: Network | None, noise_share: float) -> np.ndarray:
        rollout.observations[row], rollout.memory[row] = self._observations, self._memory
        if network is None:
            rollout.actions[row] = self._explore.at_random()
        else:
            features, self._memory = network.features(self._observations, self._memory)
            rollout.outputs[row] = outputs = network.outputs(features)
            rollout.actions[row] = self._explore.around(outputs, network, noise_share)
        if self._actions.discrete:
            self._top_probabilities += softmax(rollout.outputs[row]).max(-1)
        return rollout.actions[row]

    def _step(self, rollout: Rollout, row: int, column: int, action: Any) -> None:
        player, at = self._players[column], (row, column)
        step = player.step(action)
        if step is not None:
            reward = min(max(step.learning_reward, -self._reward_limit), self._reward_limit)
            running = self._settings.DISCOUNT_RATE * self._running_returns[column] + reward
            # It goes on through a time limit, as the value does.
            self._running_returns[column] = 0.0 if step.terminated else running
            self._observations[column] = rollout.next_observations[at] = step.observation
            rollout.rewards[at], rollout.running_returns[at], rollout.valid[at] = reward, running, True
            if step.terminated or step.truncated:
                rollout.terminated[at], rollout.ended[at] = step.terminated, True
        if self._settings.RENDER and self._index == column == 0:
            player.simulator.env.show()
        if player.episode.ending:
            if self._actions.discrete:
                player.episode.top_probability = float(self._top_probabilities[column] / player.episode.steps)
            self._episodes.append(player.episode)

    def _blank_rollout(self, rows: int) -> Rollout:
        def blank(dtype: Any, *shape: int) -> np.ndarray:
            return np.zeros((rows, len(self._players), *shape), dtype)

        dtype, shape, size = self._observations.dtype, self._observations.shape[1:], self._actions.size
        return Rollout(
            observations=blank(dtype, *shape),
            actions=blank(np.int32) if self._actions.discrete else blank(np.float32, size),
            rewards=blank(np.float32),
            next_observations=blank(dtype, *shape),
            first=blank(bool),
            terminated=blank(bool),
            ended=blank(bool),
            valid=blank(bool),
            running_returns=blank(np.float32),
            outputs=blank(np.float32, size),
            memory=blank(np.float32, self._memory.shape[1]),
        )
