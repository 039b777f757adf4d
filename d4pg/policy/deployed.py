"""Running a stored policy on the simulator's own observations, and noticing inputs that it was not trained on."""

import os
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from d4pg.errors import NonFinite, Refusal
from d4pg.policy.actions import mask_in, read_mask
from d4pg.policy.controller import Controller, difference
from d4pg.policy.law import PolicyStep
from d4pg.policy.spaces import signal_names
from d4pg.policy.stored import StoredPolicy
from d4pg.policy.task import Task
from d4pg.user_code import find_callable


class Policy:
    """Takes the simulator's own observations and returns its own actions, without noise. Call it at every step.

    Attributes:
        bad_input: Whether the latest observation had a non-finite number, so that the action was held.
    """

    def __init__(self, stored: StoredPolicy, controller: Controller | None = None) -> None:
        self._step = PolicyStep(stored.task, stored.network)
        self._ranges = InputRanges(stored)
        self._controller = controller
        self._actions = stored.task.actions
        self._masked = stored.task.masked
        self._encoders = {name: each for name, each in stored.task.observer.encoders.items() if name != "privileged"}
        self._warned_columns: set[int] = set()
        self.reset()

    def reset(self, action: Any = None) -> None:
        """Call at the start of each episode: it clears the frame stack, the memory and the last action.

        Args:
            action: Where the actuators stand, as the simulator's `step` takes it. A policy that gives moves, as with
                TRACKING or MAX_ACTION_CHANGE, starts from there. Without it, it starts from the middle of the range.
        """
        state = {name: np.zeros((1, *shape), np.float32) for name, shape in self._step.state_shapes.items()}
        if action is not None:
            numbers = self._actions.finite_numbers_in(action, "The action to take over from is")
            state["position"] = self._actions.position_from(numbers[None])
        self._state = state
        self._has_action = action is not None
        self.bad_input = False
        if self._controller:
            self._controller.reset(action)

    def __call__(self, observation: Any, mask: Any = None) -> Any:
        """The action. `mask` is the simulator's action mask, where it has one.

        An observation with a non-finite number leaves the state and the action as they are, with a warning.
        """
        masks = self._masks(mask_in(observation) if mask is None and self._actions.choices else mask)
        try:
            inputs = {name: encode(observation)[None] for name, encode in self._encoders.items()} | masks
        except NonFinite as error:
            return self._hold(error)
        if self._step.is_due(inputs, self._state):  # in training, too, the controller ran only at decisions
            if self._controller:
                self._suggestion = self._controller(observation, self._actions)[None]
            if "vector" in inputs:
                self._warn_of_untrained(inputs["vector"])
        if self._controller:
            inputs["suggestion"] = self._suggestion
        self._state = self._step(inputs, self._state)
        self._has_action = True
        self.bad_input = False
        return self._action()

    def _action(self) -> Any:
        return self._actions.to_simulator(self._state["position"])[0]

    def _hold(self, error: NonFinite) -> Any:
        if not self._has_action:
            raise Refusal(f"{error}. The policy needs finite numbers, or an action to hold from reset(action=...).")
        if not self.bad_input:
            warnings.warn(f"{error}. The policy holds its action until its inputs are finite.", stacklevel=3)
        self.bad_input = True
        return self._action()

    def _masks(self, given: Any) -> dict[str, np.ndarray]:
        """The step's "mask" input, or nothing."""
        if given is None:
            if self._masked:
                warnings.warn(
                    "This policy was trained with action masks. Without mask=, it may break them.", stacklevel=3
                )
            return {}
        if not self._actions.choices or not self._actions.allows_any(mask := read_mask(self._actions, given)):
            raise Refusal("The mask allows nothing. Allow one option of each choice, or give no mask.")
        return {"mask": mask[None].astype(np.float32)}

    def _warn_of_untrained(self, vector: np.ndarray) -> None:
        for column, sentence in self._ranges.sentences(vector).items():
            if column not in self._warned_columns:
                self._warned_columns.add(column)
                warnings.warn(sentence, stacklevel=3)


def needs_controller(stored: StoredPolicy) -> bool:
    """Whether it is a correction to a user's controller. The file of a correction to "pi" holds the loops too."""
    return stored.task.preprocessing.residual is not None and stored.task.preprocessing.pid is None


def refuse_unfit_controller(stored: StoredPolicy, controller: object, how: str) -> None:
    """Refuses a correction with no controller, and warns of another one than it was trained with.

    `how` is the way to give one, such as "CONTROLLER=".
    """
    if not needs_controller(stored):
        return
    if controller is None:
        name = f"the controller {stored.controller['name']!s:.80}" if "name" in stored.controller else "a controller"
        raise Refusal(f"This policy is a correction to {name}, which its file does not hold. Give it as {how}.")
    if sentence := difference(stored.controller, find_callable(controller, how.rstrip("=")), stored.task):
        warnings.warn(sentence, stacklevel=3)


def load_policy(path: str | os.PathLike[str], controller: Callable[..., Any] | str | None = None) -> Policy:
    """Loads a policy file, or a run folder's best policy. It needs neither TensorFlow nor the simulator.

    A policy that was trained with RESIDUAL on your own controller needs that `controller`. Any other ignores it.
    """
    stored = StoredPolicy.read(path)
    refuse_unfit_controller(stored, controller, "controller=")
    return Policy(stored, Controller(find_callable(controller, "controller")) if needs_controller(stored) else None)


def action_names(task: Task) -> list[str]:
    """For each number of the action: the simulator's name for it, its key within a Dict, or `action_<i>`."""
    if len(task.action_names) == task.actions.numbers:
        return list(task.action_names)
    names: list[str] = []
    for place, (_, head) in zip(task.actions.places, task.actions.heads, strict=True):
        names += signal_names("action", place, head.numbers, len(names))
    return names


def untrained_inputs(stored: StoredPolicy, vectors: np.ndarray) -> list[str]:
    """A sentence for each signal that took a value to which the policy is blind.

    Args:
        stored: The policy.
        vectors: [steps, columns] in the simulator's units, as `Observer.latest` gives them.
    """
    return list(InputRanges(stored).sentences(vectors).values())


class InputRanges:
    """Finds the inputs that lie past the normaliser's clip, or that change although they never did in training."""

    def __init__(self, stored: StoredPolicy) -> None:
        self._low, self._high = trained_ranges(stored)
        self._rounding = 1e-6 * np.abs(np.where(self._low == self._high, self._low, 0))
        observer = stored.task.observer
        self._names = observer.column_names()
        self._tracked = {column for signal in observer.tracked for column in (signal.measurement, signal.set_point)}

    def sentences(self, vectors: np.ndarray) -> dict[int, str]:
        """A warning for each column that left its trained range. `vectors` is as in `untrained_inputs`."""
        values = vectors[:, : len(self._low)]
        excess = np.fmax(np.fmax(self._low - values, values - self._high) - self._rounding, 0)
        columns = np.flatnonzero(excess.any(0)).tolist()
        return {column: self._sentence(column, values[excess[:, column].argmax(), column]) for column in columns}

    def _sentence(self, column: int, value: float) -> str:
        name = self._names[column]
        low, high = self._low[column], self._high[column]
        if low == high:
            effect = "sees it only through the error" if column in self._tracked else "ignores it"
            return f"{name} is {value:g}, but was always {low:g} in training, so the policy {effect}. Vary it there."
        return (
            f"{name} is {value:g}, far outside what it was in training, so the normaliser clips it to "
            f"{np.clip(value, low, high):g}. Check its units, or train on such values."
        )


def trained_ranges(stored: StoredPolicy) -> np.ndarray:
    """[2, columns]: the lowest and highest value of a frame's vector that the normaliser does not clip."""
    width = stored.task.observer.frame_width
    normaliser = stored.network.normalisers.get("vector")
    if normaliser is None or not normaliser.mean.shape:  # there are only images, or NORMALISE_OBSERVATIONS is off
        return np.full((2, width), [[-np.inf], [np.inf]])
    mean = normaliser.mean[-width:].astype(np.float64)
    scale = np.broadcast_to(normaliser.scale, normaliser.mean.shape)[-width:].astype(np.float64)
    reach = np.divide(normaliser.limit, scale, out=np.zeros(width), where=scale > 0)
    return np.array([mean - reach, mean + reach])
