"""A deployed policy's inputs and outputs: their order, names and ranges, and its period."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from d4pg.policy.graph import Shape
from d4pg.policy.spaces import Box, Leaf, Place, leaves, signal_names
from d4pg.policy.stored import StoredPolicy
from d4pg.policy.task import Task


class Signal(NamedTuple):
    """One number that a policy takes or gives, in the simulator's units. An unknown bound is infinite."""

    name: str  # from the keys of a Dict, which may be any text; else observation_<i> or action_<i>
    low: float = -math.inf
    high: float = math.inf
    # The network sees a value past these as the nearer of them. They are equal if it never varied in training.
    trained_low: float = -math.inf
    trained_high: float = math.inf


def gives_correction(task: Task) -> bool:
    """Whether an export gives a correction alone, for its user to add to their controller's action."""
    uses_position = any(feature.uses_position for feature in task.observer.features)
    return task.actions.residual is not None and not uses_position


def takes_controller_action(task: Task) -> bool:
    """Whether an export takes the action of the user's controller, because its law must know the sum."""
    return task.actions.residual is not None and task.preprocessing.pid is None and not gives_correction(task)


def flat_layout(task: Task) -> list[tuple[str, Shape]]:
    """The pieces of an export's flat input, in order: the field that each is part of, and its shape."""
    layout = [(field, shape) for field, _, _, shape in _sensors(task)]
    if task.masked:
        layout.append(("mask", (int((~task.actions.is_continuous).sum()),)))
    if takes_controller_action(task):
        layout.append(("controller_action", (task.actions.numbers,)))
    return layout


def inputs(stored: StoredPolicy) -> list[Signal]:
    """Each number of an export's flat input."""
    task, signals = stored.task, list[Signal]()
    trained = iter(zip(*_trained_ranges(stored), strict=True))
    for field, place, leaf, shape in _sensors(task):
        names = signal_names("observation", place, math.prod(shape), len(signals))
        if field != "vector":
            signals += [Signal(name, 0, 255) for name in names]
            continue
        bounds = leaf.ranges() if isinstance(leaf, Box) else [(0.0, 1.0)] * leaf.width
        signals += [Signal(name, *pair, *next(trained)) for name, pair in zip(names, bounds, strict=True)]
    if task.masked:
        signals += [Signal(f"mask_{index}", 0, 1) for index in range((~task.actions.is_continuous).sum())]
    if takes_controller_action(task):
        signals += [output._replace(name=f"controller_{output.name}") for output in outputs(stored)]
    return signals


def action_names(task: Task) -> list[str]:
    """For each number of the action: the simulator's name for it, its key within a Dict, or `action_<i>`."""
    if len(task.action_names) == task.actions.numbers:
        return list(task.action_names)
    names: list[str] = []
    for place, (_, head) in zip(task.actions.places, task.actions.heads, strict=True):
        names += signal_names("action", place, head.numbers, len(names))
    return names


def outputs(stored: StoredPolicy) -> list[Signal]:
    """Each number of an export's flat output."""
    task, bounds = stored.task, list[tuple[float, float]]()
    for _, leaf in leaves(task.action_space):
        if not isinstance(leaf, Box):
            bounds += [(float(a), float(a + count - 1)) for a, count in zip(leaf.starts, leaf.counts, strict=True)]
        elif task.actions.residual is not None and gives_correction(task):
            largest = [task.actions.residual * (high - low) / 2 for low, high in leaf.ranges()]
            bounds += [(-size, size) for size in largest]
        else:
            bounds += leaf.ranges()
    return [Signal(name, *pair) for name, pair in zip(action_names(task), bounds, strict=True)]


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
        self._low, self._high = (np.array(ends) for ends in _trained_ranges(stored))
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
        name, low, high = self._names[column], self._low[column], self._high[column]
        if low == high:
            effect = "sees it only through the error" if column in self._tracked else "ignores it"
            return f"{name} is {value:g}, but was always {low:g} in training, so the policy {effect}. Vary it there."
        return (
            f"{name} is {value:g}, far outside what it was in training, so the normaliser clips it to "
            f"{np.clip(value, low, high):g}. Check its units, or train on such values."
        )


def _trained_ranges(stored: StoredPolicy) -> tuple[list[float], list[float]]:
    """For each column of the newest frame's vector, the lowest and highest value that the normaliser does not clip."""
    observer = stored.task.observer
    if "vector" not in observer.vectors:
        return [], []
    (width,), normaliser = observer.vectors["vector"].shape, stored.network.normalisers["vector"]
    if not normaliser.mean.shape:  # NORMALISE_OBSERVATIONS is off
        return [-math.inf] * width, [math.inf] * width
    mean = normaliser.mean[-width:].astype(np.float64)
    scale = np.broadcast_to(normaliser.scale, normaliser.mean.shape)[-width:].astype(np.float64)
    reach = np.divide(normaliser.limit, scale, out=np.zeros(width), where=scale > 0)
    return (mean - reach).tolist(), (mean + reach).tolist()


def _sensors(task: Task) -> Iterator[tuple[str, Place, Leaf, Shape]]:
    """The parts of the observation that the actor sees, in the space's order: field, place, space and encoded shape."""
    observer = task.observer
    cameras = {camera.place: (name, camera.shape) for name, camera in observer.cameras.items()}
    in_vector = {place for place, _ in observer.vectors["vector"].parts} if "vector" in observer.vectors else set()
    for place, leaf in leaves(task.observation_space):
        if place in cameras:
            yield cameras[place][0], place, leaf, cameras[place][1]
        elif place in in_vector:
            yield "vector", place, leaf, (leaf.width,)
