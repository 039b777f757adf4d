"""What chooses the actions in an episode: a network or another rule through the control law, or a user's controller."""

import abc
from collections.abc import Callable
from typing import Any

import numpy as np

from d4pg.envs.simulator import Simulators
from d4pg.policy.controller import Controller
from d4pg.policy.law import ControlLaw
from d4pg.policy.network import Network

# In stored replays, a suggestion of all zeros means that the controller was not asked. So a true zero becomes this.
_ALMOST_ZERO = 1e-30


class Actor(abc.ABC):
    """Acts for each of a batch of simulators. Its arrays are replaced at each step, never changed in place.

    Attributes:
        observations: [count] records: what its next actions will be chosen from.
        actions: [count, size], from -1 to 1 or one-hot: its latest choices.
        applied: the same, as the control law turned them into the plants' actions.
    """

    acts_at_every_step = False  # otherwise each action is held for ACTION_REPEAT simulator steps

    def connect(self, simulators: Simulators) -> None:
        """Is called once, before anything else."""
        self.simulators = simulators
        self.observations = simulators.task.observer.blank(simulators.count)
        self.actions = self.applied = np.zeros((simulators.count, simulators.actions.size), np.float32)

    @abc.abstractmethod
    def start(self, indices: np.ndarray, positions: np.ndarray) -> None:
        """These simulators have been reset. `positions` is [indices, numbers]: where their actuators stand, or NaN."""

    @abc.abstractmethod
    def act(self, indices: np.ndarray) -> None:
        """Sets `actions` and `applied` for these simulators. The others keep their `applied`."""

    def observe(self, indices: np.ndarray) -> None:  # noqa: B027
        """These simulators have taken a policy step."""


class LawActor(Actor):
    """Runs the task's control law around `choose`, which stands where the network does."""

    @abc.abstractmethod
    def choose(self, observations: np.ndarray) -> np.ndarray:
        """Returns [count, size] actions, from -1 to 1 or one-hot."""

    def wants_advice(self) -> bool:
        """Whether observations should hold the CONTROLLER's action even where the law does not build on it."""
        return False

    def connect(self, simulators: Simulators) -> None:
        super().connect(simulators)
        self.law = ControlLaw(simulators.task, simulators.count, simulators.actions)
        preprocessing = simulators.task.preprocessing
        is_users = preprocessing.has_controller and preprocessing.pid is None  # the law runs PID loops itself
        self._has_controller = is_users and simulators.make_controller is not None
        self._is_residual = preprocessing.residual is not None

    def start(self, indices: np.ndarray, positions: np.ndarray) -> None:
        self.law.reset(indices, positions)
        if self._asks_controller():
            for index, position in zip(indices.tolist(), positions, strict=True):
                _reset(self.simulators.controller(index), self.simulators, position)
        self.observe(indices)

    def act(self, indices: np.ndarray) -> None:
        self.actions = self.choose(self.observations)
        if len(indices) == self.simulators.count:
            self.applied = self.law.apply(self.actions, self.observations)
        else:
            self.applied = self.applied.copy()
            self.applied[indices] = self.law.apply(self.actions[indices], self.observations[indices], indices)

    def observe(self, indices: np.ndarray) -> None:
        simulators = self.simulators
        is_all = len(indices) == simulators.count
        frames = simulators.frames.copy() if is_all else simulators.frames[indices]
        if self._asks_controller():
            for row, index in enumerate(indices.tolist()):
                suggestion = _ask(simulators.controller(index), simulators, index)
                frames["suggestion"][row] = suggestion if suggestion.any() else _ALMOST_ZERO
        if is_all:
            self.observations = self.law.observe(frames)
        else:
            self.observations = self.observations.copy()
            self.observations[indices] = self.law.observe(frames, indices)

    def _asks_controller(self) -> bool:
        return self._has_controller and (self._is_residual or self.wants_advice())


class ChoosingActor(LawActor):
    """`choose` is any function from [count] observations to [count, size] actions, from -1 to 1 or one-hot."""

    def __init__(self, choose: Callable[[np.ndarray], np.ndarray]) -> None:
        self._choose = choose

    def choose(self, observations: np.ndarray) -> np.ndarray:
        return self._choose(observations)


class RandomActor(LawActor):
    """Draws uniformly from the allowed actions. It asks the CONTROLLER too, so that a trial shows its faults."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng

    def choose(self, observations: np.ndarray) -> np.ndarray:
        return self.simulators.actions.random(observations, self._rng)

    def wants_advice(self) -> bool:
        return True


class PolicyActor(LawActor):
    """A network, without noise. `memory` is its recurrent state after the latest action, [count, size]."""

    def __init__(self, network: Network) -> None:
        self.network = network

    def connect(self, simulators: Simulators) -> None:
        super().connect(simulators)
        self.memory = self.network.blank_memory(simulators.count)

    def start(self, indices: np.ndarray, positions: np.ndarray) -> None:
        super().start(indices, positions)
        self.memory[indices] = 0

    def choose(self, observations: np.ndarray) -> np.ndarray:
        actions, self.memory = self.network.act(observations, self.memory)
        return actions


class ControllerActor(Actor):
    """A controller as its owner runs it: at every simulator step, on raw observations, and with no rate limit.

    Args:
        make_controller: gives a function from the simulator's observation to its action, which may have a `reset`
            method. By default the controller is the one that came with the simulators.
    """

    acts_at_every_step = True

    def __init__(self, make_controller: Callable[[], Callable[..., Any]] | None = None) -> None:
        self._make_controller = make_controller
        self._controllers: dict[int, Controller] = {}

    def start(self, indices: np.ndarray, positions: np.ndarray) -> None:
        for index, position in zip(indices.tolist(), positions, strict=True):
            if index not in self._controllers:
                make = self._make_controller
                self._controllers[index] = Controller(make()) if make else self.simulators.controller(index)
            _reset(self._controllers[index], self.simulators, position)

    def act(self, indices: np.ndarray) -> None:
        self.actions = self.applied = self.applied.copy()
        for index in indices.tolist():
            self.applied[index] = _ask(self._controllers[index], self.simulators, index)


def _reset(controller: Controller, simulators: Simulators, position: np.ndarray) -> None:
    is_known = not np.isnan(position).any()
    controller.reset(simulators.actions.numbers_to_simulator(position[None])[0] if is_known else None)


def _ask(controller: Controller, simulators: Simulators, index: int) -> np.ndarray:
    """The controller's action, from -1 to 1 or one-hot. It is not shown the mask, so a masked choice is replaced."""
    actions = simulators.actions
    wanted = controller(simulators.observation(index), actions)
    return actions.best_allowed(wanted[None], simulators.frames["mask"][[index]])[0] if actions.choices else wanted
