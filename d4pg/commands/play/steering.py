"""Choosing each action while playing: by the action mode, and by what the user types."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from d4pg.acting.actors import LawActor
from d4pg.config.settings import PlaySettings
from d4pg.policy.graph import softmax
from d4pg.policy.network import Network
from d4pg.policy.spaces import Discrete


class Quit(Exception):
    """The user closed the window, or typed q."""


class Estimate(NamedTuple):
    """What the critic expects of an action."""

    value: float
    distribution: np.ndarray | None  # over its support, if it has one


class Steering(LawActor):
    """Acts for one simulator. `estimate` is the critic's, of the latest action.

    Args:
        critic: the network whose critic is shown, which may come from another file.
        before_acting: is called with each step's number and observation, before its action is chosen.
    """

    def __init__(
        self,
        settings: PlaySettings,
        network: Network,
        critic: Network,
        before_acting: Callable[[int, np.ndarray], None],
    ) -> None:
        self._settings, self._network, self._critic, self._before_acting = settings, network, critic, before_acting
        self._rng = np.random.default_rng(settings.RANDOM_SEED)

    def start(self, columns: np.ndarray, positions: np.ndarray) -> None:
        super().start(columns, positions)
        self._memory, self._critic_memory = self._network.blank_memory(1), self._critic.blank_memory(1)
        self._step = 0

    def choose(self, observations: np.ndarray) -> np.ndarray:
        self._outputs, self._critic_features = self._run_networks(observations)
        mode, network = self._settings.ACTION_MODE, self._network
        if mode == "epsilon-greedy" and self._rng.random() < self._settings.EPSILON:
            return self.simulators.actions.random(observations, self._rng)
        return network.sample(self._outputs, self._rng) if mode == "sample" else network.greedy(self._outputs)

    def act(self, columns: np.ndarray) -> None:
        self._before_acting(self._step, self.observations[0])
        super().act(columns)
        self.estimate = self._estimate()
        if self._settings.PRINT_STEPS or self._settings.STEP_BY_STEP:
            self._print_step()
        if self._settings.STEP_BY_STEP and (typed := self._ask()) is not None:
            self.applied, self.actions = typed, self.simulators.actions.asking_for(typed, self.observations)
            self.law.override(typed)
            self.estimate = self._estimate()
        self._step += 1

    def value_of_latest(self) -> float:
        """The critic's value of the latest observation, on which no action was taken."""
        outputs, features = self._run_networks(self.observations)
        return float(self._critic.value(features, self.observations, self._network.greedy(outputs))[0])

    def _run_networks(self, observations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The actor's outputs, and the critic's features: a critic from another file has its own normaliser."""
        features, self._memory = self._network.features(observations, self._memory)
        critic_features, self._critic_memory = self._critic.features(observations, self._critic_memory)
        return self._network.outputs(features, observations), critic_features

    def _estimate(self) -> Estimate:
        critic, inputs = self._critic, (self._critic_features, self.observations, self.actions)
        distribution = None if critic.support is None else critic.distribution(*inputs)[0]
        return Estimate(float(critic.value(*inputs)[0]), distribution)

    def _print_step(self) -> None:
        actions = self.simulators.actions
        numbers = actions.to_numbers(self.applied)[0]
        line = f"step {self._step}: value {self.estimate.value:.4g}, action "
        line += _as_text(numbers[0] if actions.is_one_choice else numbers)
        if actions.is_one_choice and not self._network.deterministic:
            line += f", probabilities {_as_text(softmax(self._outputs))}"
        print(line, flush=True)

    def _ask(self) -> np.ndarray | None:
        """The action that the user types, from -1 to 1 or one-hot, or None if they accept the policy's."""
        actions, space = self.simulators.actions, self.simulators.actions.space
        allowed = actions.allowed(self.observations)
        while True:
            try:
                answer = input("Enter accepts, an action overrides, q quits: ").strip().lower()
            except EOFError:
                raise Quit from None
            if answer in ("q", "quit"):
                raise Quit
            if not answer:
                return None
            with contextlib.suppress(ValueError):
                numbers = np.array([answer.strip("[]()").replace(",", " ").split()], float).reshape(1, actions.numbers)
                if actions.contains(numbers).all() and not actions.from_numbers(numbers)[~allowed].any():
                    return actions.from_numbers(numbers)
            form = str(space)
            if isinstance(space, Discrete) and actions.is_one_choice:
                form = f"a whole number from {space.starts[0]} to {space.starts[0] + actions.size - 1}"
            print(f"An action is {form}{'' if allowed.all() else ', and not masked'}.")


def _as_text(values: np.ndarray) -> str:
    text = " ".join(f"{value:.4g}" for value in np.ravel(values))
    return f"[{text}]" if np.ndim(values) else text
