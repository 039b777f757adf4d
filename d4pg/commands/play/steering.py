"""Choosing each action while playing: by the action mode, and by the user's say."""

import contextlib
from dataclasses import dataclass

import numpy as np

from d4pg.config.settings import PlaySettings
from d4pg.envs.actions import Actions
from d4pg.envs.spaces import Discrete
from d4pg.policy.network import Network
from d4pg.policy.operations import softmax


@dataclass
class Decision:
    action: object  # the simulator's own
    numbers: np.ndarray  # the same, flat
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
        seen = observation[None]
        outputs, judged = self._look(seen)
        actions = self._by_mode(outputs, seen)
        applied: np.ndarray | None = self._actions.applied(actions, seen)
        assert applied is not None
        if self._settings.PRINT_STEPS or self._settings.STEP_BY_STEP:
            numbers = self._actions.to_numbers(applied)[0]
            line = f"step {step}: value {self._critic.value(judged, seen, actions)[0]:.4g}, action "
            line += _numbers(numbers[0] if self._actions.is_one_choice else numbers)
            stochastic_choice = self._actions.is_one_choice and not self._network.deterministic
            print(line + (f", probabilities {_numbers(softmax(outputs))}" if stochastic_choice else ""), flush=True)
        if self._settings.STEP_BY_STEP:
            if (applied := self._ask(applied, seen)) is None:
                return None
            actions = self._actions.asking_for(applied, seen)
        distribution = None if self._critic.support is None else self._critic.distribution(judged, seen, actions)[0]
        action, value = self._actions.to_simulator(applied)[0], float(self._critic.value(judged, seen, actions)[0])
        return Decision(action, self._actions.numbers_in(action), value, distribution)

    def value(self, observation: np.ndarray) -> float:
        outputs, judged = self._look(observation[None])
        return float(self._critic.value(judged, observation[None], self._network.greedy(outputs))[0])

    def _look(self, seen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The actor's outputs, and the critic's features: a critic from another file has its own normaliser."""
        features, self._memory = self._network.features(seen, self._memory)
        judged, self._critic_memory = self._critic.features(seen, self._critic_memory)
        return self._network.outputs(features, seen), judged

    def _by_mode(self, outputs: np.ndarray, seen: np.ndarray) -> np.ndarray:
        mode = self._settings.ACTION_MODE
        if mode == "epsilon-greedy" and self._rng.random() < self._settings.EPSILON:
            return self._actions.random(seen, self._rng)
        return self._network.sample(outputs, self._rng) if mode == "sample" else self._network.greedy(outputs)

    def _ask(self, proposed: np.ndarray, seen: np.ndarray) -> np.ndarray | None:
        actions, space = self._actions, self._actions.space
        while True:
            try:
                answer = input("Enter accepts, an action overrides, q quits: ").strip().lower()
            except EOFError:
                return None
            if answer in ("", "q", "quit"):
                return None if answer else proposed
            with contextlib.suppress(ValueError):
                numbers = np.array([answer.strip("[]()").replace(",", " ").split()], float).reshape(1, actions.numbers)
                if actions.contains(numbers).all() and not actions.from_numbers(numbers)[~actions.allowed(seen)].any():
                    return actions.from_numbers(numbers)
            form = str(space)
            if isinstance(space, Discrete) and actions.is_one_choice:
                form = f"a whole number from {space.starts[0]} to {space.starts[0] + actions.size - 1}"
            print(f"An action is {form}{'' if actions.allowed(seen).all() else ', and not masked'}.")


def _numbers(values: np.ndarray) -> str:
    text = " ".join(f"{value:.4g}" for value in np.ravel(values))
    return f"[{text}]" if np.ndim(values) else text
