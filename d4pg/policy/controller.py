"""A controller that the user wrote, and recognising the one that a RESIDUAL policy corrects but cannot hold."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from d4pg.config.settings import Settings
from d4pg.errors import Refusal
from d4pg.files import Json
from d4pg.policy.actions import Actions, Choices
from d4pg.policy.spaces import Box, assemble, leaves
from d4pg.policy.task import Task
from d4pg.user_code import find_callable, parameters_of

# For each step of a made-up episode, how far its inputs spread as a share of their ranges. Small comes first, so that
# a controller shows its gains before it saturates.
_SPREADS = np.geomspace(1e-3, 1, 16)[:, None]
_ROUNDING = 1e-5  # in half ranges


class Controller:
    """`law` is a function from the simulator's observation to its action, or a class whose instances are."""

    def __init__(self, law: Callable[..., Any]) -> None:
        if inspect.isclass(law) and parameters_of(law, required=True) - {"args", "**"}:
            raise Refusal(
                f"The controller {law.__name__} takes arguments. Give an instance of it, or defaults for them."
            )
        self._law: Any = law() if inspect.isclass(law) else law
        if not callable(self._law):
            raise Refusal(f"The controller {type(self._law).__name__} needs a __call__(observation) method.")

    def reset(self, action: object = None) -> None:
        """`action` is where the actuators stand, which the user's `reset` gets if it has such an argument."""
        owner = getattr(self._law, "__self__", self._law)  # of a bound method, such as pid.update
        if callable(reset := getattr(owner, "reset", None)):
            reset(**({"action": action} if action is not None and "action" in parameters_of(reset) else {}))

    def __call__(self, observation: object, actions: Actions) -> np.ndarray:
        """Its action as [actions.size], from -1 to 1 or one-hot. One that is past the bounds saturates."""
        numbers = actions.finite_numbers_in(self._law(observation), "The controller returned")
        return actions.saturate(actions.from_numbers(numbers[None])[0])


def corrected_controller(settings: Settings, task: Task) -> Json:
    """What a policy file says of the controller: `identify` of the user's under RESIDUAL, and else nothing."""
    if settings.RESIDUAL is None or settings.CONTROLLER == "pi":
        return {}
    return identify(find_callable(settings.CONTROLLER, "CONTROLLER"), task)


def identify(controller: Callable[..., Any], task: Task) -> Json:
    """Its name, and its outputs for a few made-up inputs if they say what it is.

    They do not if it fails on them, gives one action for all, or answers otherwise a second time. The last is also
    how state shows that neither a copy nor `reset` protects, so `difference` never disturbs such a controller.
    """
    inputs = _made_up_inputs(task)
    outputs = _outputs(controller, inputs, task)
    if outputs is None or not np.ptp(outputs, axis=0).any() or not _gives(controller, inputs, outputs, task):
        return {"name": _name(controller)}
    return {"name": _name(controller), "inputs": inputs.tolist(), "outputs": outputs.tolist()}


def difference(trained_with: Json, controller: Callable[..., Any], task: Task) -> str | None:
    """A sentence, if the controller is not the one that `identify` described. Older files have only a name, or none."""
    name = str(trained_with.get("name", _name(controller)))
    if "outputs" in trained_with:
        is_same = _gives(controller, trained_with.get("inputs"), trained_with["outputs"], task)
    else:
        is_same = name == _name(controller)
    if is_same:
        return None
    change = "it acts otherwise now" if name == _name(controller) else f"is given {_name(controller)}"
    return f"This policy learnt to correct the controller {name:.80}, but {change}. Give that one, or train again."


def _name(controller: Any) -> str:
    """That of its function or class, also behind `functools.partial` or a bound method."""
    controller = controller.func if isinstance(controller, functools.partial) else controller
    owner = getattr(controller, "__self__", controller)
    return getattr(owner, "__name__", type(owner).__name__)


def _gives(controller: Callable[..., Any], inputs: Any, outputs: Any, task: Task) -> bool:
    found = _outputs(controller, inputs, task)
    with contextlib.suppress(TypeError, ValueError, OverflowError):  # from a damaged file
        return found is not None and np.allclose(found, np.array(outputs, float), rtol=0, atol=_ROUNDING)
    return False


def _outputs(law: Callable[..., Any], inputs: Any, task: Task) -> np.ndarray | None:
    """A copy's actions over one episode, [steps, actions] in half ranges. None if it fails."""
    with contextlib.suppress(Exception):  # no real episode may hold such inputs, so the user's code is not to blame
        controller = Controller(copy.deepcopy(law))
        controller.reset()
        return np.array([controller(_observation(np.array(row, float), task), task.actions) for row in inputs])
    return None


def _made_up_inputs(task: Task) -> np.ndarray:
    """[steps, the columns of `Observer.latest`], around the middle of each range, or of its set-point if it has one."""
    parts = [leaf for vector in task.observer.vectors.values() for _, leaf in vector.parts]
    bounds = [pair for leaf in parts for pair in (leaf.ranges() if isinstance(leaf, Box) else [(0, 1)] * leaf.width)]
    low, high = np.reshape(bounds, (-1, 2)).T
    is_bounded = high - low < 1e9
    half_range = np.where(is_bounded, high - low, 2) / 2
    noise = half_range * _SPREADS * np.random.default_rng(0).uniform(-1, 1, (len(_SPREADS), len(low)))
    inputs = np.where(is_bounded, low + half_range, np.clip(0, low, high)) + noise
    for signal in task.tracked:
        inputs[:, signal.measurement] = inputs[:, signal.set_point] + noise[:, signal.measurement]
    return np.clip(inputs, low, high)


def _observation(row: np.ndarray, task: Task) -> object:
    """The simulator's observation for one row of `_made_up_inputs`. Its images are blank."""
    values = {place: np.zeros(leaf.shape, leaf.dtype) for place, leaf in leaves(task.observation_space)}
    for vector in task.observer.vectors.values():
        for place, leaf in vector.parts:
            numbers, row = np.split(row, [leaf.width])
            if not isinstance(leaf, Box):
                numbers = Choices(leaf, leaf).to_numbers(numbers[None])
            values[place] = numbers.astype(leaf.dtype).reshape(leaf.shape)[()]
    return assemble(task.observation_space, iter(values.values()))
