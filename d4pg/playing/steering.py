"""Choosing each action while playing: by the action mode, and by the user's say."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from d4pg.acting.layers import softmax
from d4pg.acting.network import Network
from d4pg.config.settings import PlaySettings
from d4pg.envs.spaces import Actions, in_words


@dataclass
class Decision:
    action: Any  # the simulator's own
    value: float
    distribution: np.ndarray | None  # over the critic's support


class Steering:
    def __init__(self, settings: PlaySettings, network: Network, critic: Network, actions: Actions) -> None:
        self._settings, self._network, self._critic, self._actions = settings, network, critic, actions
        self._rng = np.random.default_rng(settings.RANDOM_SEED)
        self.reset()

    def reset(self) -> None:
        self._memory, self._critic_memory = self._network.blank_memory(1), self._critic.blank_memory(1)

    def decide(self, observation: np.ndarray, step: int) -> Decision | None:
        """None if the user quits."""
        outputs, judged = self._look(observation)
        actions: np.ndarray | None = self._by_mode(outputs)
        assert actions is not None
        if self._settings.PRINT_STEPS or self._settings.STEP_BY_STEP:
            line = f"step {step}: value {self._critic.value(judged, actions)[0]:.4g}, action "
            line += _numbers(self._actions.to_simulator(actions)[0])
            print(
                line + (f", probabilities {_numbers(softmax(outputs))}" if self._actions.discrete else ""), flush=True
            )
        if self._settings.STEP_BY_STEP and (actions := self._ask(actions)) is None:
            return None
        distribution = None if self._critic.support is None else self._critic.distribution(judged, actions)[0]
        return Decision(
            self._actions.to_simulator(actions)[0], float(self._critic.value(judged, actions)[0]), distribution
        )

    def value(self, observation: np.ndarray) -> float:
        outputs, judged = self._look(observation)
        return float(self._critic.value(judged, self._network.greedy(outputs))[0])

    def _look(self, observation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The actor's outputs, and the critic's features: a critic from another file has its own normaliser."""
        features, self._memory = self._network.features(observation[None], self._memory)
        judged, self._critic_memory = self._critic.features(observation[None], self._critic_memory)
        return self._network.outputs(features), judged

    def _by_mode(self, outputs: np.ndarray) -> np.ndarray:
        mode = self._settings.ACTION_MODE
        if mode == "epsilon-greedy" and self._rng.random() < self._settings.EPSILON:
            return self._actions.random(1, self._rng)
        return self._network.sample(outputs, self._rng) if mode == "sample" else self._network.greedy(outputs)

    def _ask(self, proposed: np.ndarray) -> np.ndarray | None:
        while True:
            try:
                answer = input("Enter accepts, an action overrides, q quits: ").strip().lower()
            except EOFError:
                return None
            if answer in ("", "q", "quit"):
                return None if answer else proposed
            try:
                numbers = [float(word) for word in answer.strip("[]()").replace(",", " ").split()]
                return self._actions.from_simulator(numbers)[None]
            except ValueError:
                first = self._actions.space.get("start", 0)
                choices = f"a whole number from {first} to {first + self._actions.size - 1}"
                print(f"An action is {choices if self._actions.discrete else in_words(self._actions.space)}.")


def _numbers(values: Any) -> str:
    text = " ".join(f"{value:.4g}" for value in np.ravel(values))
    return f"[{text}]" if np.ndim(values) else text
