"""The worker that plays noise-free episodes."""

import time

import numpy as np

from d4pg.acting.episodes import Player, drain
from d4pg.acting.network import Network
from d4pg.envs.source import EnvSource
from d4pg.envs.task import Controls
from d4pg.records import SET_UP_SECONDS, Describe, Evaluate, Scores, Work


class Evaluator:
    """Plays a job's episodes side by side, each in an environment of its own."""

    def __init__(self, source: EnvSource, controls: Controls, discount: float, first_worker_index: int) -> None:
        self._source, self._controls, self._discount = source, controls, discount
        self._first_worker_index = first_worker_index
        self._players: list[Player] = []
        self._warnings: list[str] = []

    def run(self, job: Describe | Evaluate, network: Network | None) -> Work:
        for column in range(len(self._players), 1 if isinstance(job, Describe) else len(job.seeds)):
            yield SET_UP_SECONDS
            simulator = self._source.make(self._controls, self._first_worker_index + column)
            self._players.append(Player(simulator, "the evaluator", self._warnings))
            yield None
        if isinstance(job, Describe):
            yield from self._players[0].probe(np.random.default_rng(0))
            return self._players[0].simulator.task
        assert network is not None
        started = time.monotonic()
        players = self._players[: len(job.seeds)]
        yield from self._play(players, job, network)
        return Scores([player.episode for player in players], drain(self._warnings), time.monotonic() - started)

    def close(self) -> None:
        for player in self._players:
            player.simulator.env.close()

    def _play(self, players: list[Player], job: Evaluate, network: Network) -> Work:
        to_simulator = players[0].simulator.task.actions(trained_for=job.action_space).to_simulator
        first = []
        for player, seed in zip(players, job.seeds, strict=True):
            first.append((yield from player.reset(seed)))
        observations, memory = np.array(first), network.blank_memory(len(players))
        predicted = _values(network, observations, memory)
        realised, weights = [0.0] * len(players), [1.0] * len(players)
        while playing := [column for column, player in enumerate(players) if not player.episode.ending]:
            features, memory[playing] = network.features(observations[playing], memory[playing])
            for column, action in zip(playing, to_simulator(network.greedy(network.outputs(features))), strict=True):
                if step := players[column].step(action):
                    observations[column] = step.observation
                    realised[column] += weights[column] * step.reward
                    weights[column] *= 0 if step.terminated else self._discount
                yield None
        # The critic's values reach past a time limit, so its own estimate stands for that part.
        beyond = _values(network, observations, memory) * weights
        for column, player in enumerate(players):
            player.episode.predicted_value = float(predicted[column])
            player.episode.realised_value = realised[column] + float(beyond[column])


def _values(network: Network, observations: np.ndarray, memory: np.ndarray) -> np.ndarray:
    features, _ = network.features(observations, memory)
    return network.value(features, network.greedy(network.outputs(features)))
