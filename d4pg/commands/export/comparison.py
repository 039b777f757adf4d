"""Comparing an export with the policy, on made-up episodes whose inputs are like those of training."""

import math
from typing import NamedTuple

import numpy as np

from d4pg.commands.export.description import Description
from d4pg.commands.export.model import Model, Runner
from d4pg.policy.graph import NUMPY
from d4pg.policy.heads import Choices
from d4pg.policy.signals import Signal, flat_layout
from d4pg.policy.step import input_names, step_graph, takes_stacked_frames
from d4pg.policy.stored import StoredPolicy

_EPISODES, _FEWEST_STEPS, _MOST_STEPS = 32, 8, 64
_ROUNDING = 1e-5  # of the action range
_MOST_TIES = 1  # episodes in which a choice may differ, since rounding settles a tie


class Agreement(NamedTuple):
    error: float  # the largest, as a share of the action range
    steps: int  # that were compared


class Comparison:
    """Makes up episodes for a policy, and measures how far an export's actions on them are from the policy's.

    Attributes:
        observations: The episodes as the C header takes them, [episodes, steps, numbers].
    """

    def __init__(self, stored: StoredPolicy, description: Description) -> None:
        self._task, self._graph = stored.task, step_graph(stored)
        steps = min(max(_FEWEST_STEPS, 3 * stored.task.preprocessing.action_repeat), _MOST_STEPS)
        self.observations = self._made_up_inputs(description.inputs, steps)
        self._ranges = np.array([output.high - output.low or 1 for output in description.outputs])
        heads = [head for _, head in stored.task.actions.heads]
        self._is_whole = np.concatenate([[isinstance(head, Choices) or head.is_whole] * head.numbers for head in heads])

    def run_model(self, model: Model, runner: Runner) -> np.ndarray:
        """The actions of an export with named tensors, [episodes, steps, numbers]."""
        names = input_names(self._task)
        stack = self._task.preprocessing.frame_stack if takes_stacked_frames(self._task) else 1
        fields, actions = self._fields(), []
        memory = (
            {"memory": np.zeros((_EPISODES, *model.inputs["memory"]), np.float32)} if "memory" in model.inputs else {}
        )
        for step in range(self.observations.shape[1]):
            inputs = {name: values[:, step] for name, values in fields.items() if name not in names}
            for field, name in names.items():
                frames = [fields[field][:, max(0, step - age)] for age in reversed(range(stack))]
                inputs[name] = np.concatenate(frames, -1)
            results = runner(**inputs, **memory)
            if memory:
                memory = {"memory": np.array(results["next_memory"])}
            actions.append(np.array(results["actions"]).reshape(_EPISODES, -1))
        return np.stack(actions, 1)

    def agreement(self, actions: np.ndarray) -> Agreement:
        """Compares an export's actions on `observations`, [episodes, steps, numbers], with the policy's."""
        expected = self._policy_actions(np.float32)
        # A law that feeds back its own action can amplify rounding. An episode counts until that shows in the policy.
        rounding = self._errors(self._policy_actions(np.float64), expected).max(-1)
        compared = np.logical_and.accumulate(rounding <= _ROUNDING, axis=1)
        compared[:, 0] = True
        errors = self._errors(actions, expected) * compared[..., None]
        has_tie = (errors[..., self._is_whole] > 0).any((1, 2))
        if has_tie.sum() <= _MOST_TIES:
            errors, compared = errors[~has_tie], compared[~has_tie]
        return Agreement(float(errors.max()), int(compared.sum()))

    def _errors(self, actions: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """Absolute errors as shares of the action range, less the spacing of float32 at the expected value."""
        resolution = np.spacing(np.abs(expected).astype(np.float32))
        return np.maximum(np.abs(actions - expected) - resolution, 0) / self._ranges

    def _policy_actions(self, dtype: type) -> np.ndarray:
        state: np.ndarray = np.zeros((_EPISODES, *self._graph.inputs["state"]), dtype)
        actions = []
        for observation in self.observations.swapaxes(0, 1):
            action, state = self._graph.run(NUMPY, [observation.astype(dtype), state])
            actions.append(action)
        return np.stack(actions, 1)

    def _made_up_inputs(self, signals: list[Signal], steps: int) -> np.ndarray:
        """Random inputs around the middle of each signal's range, with masks that allow some option."""
        rng, shape = np.random.default_rng(0), (_EPISODES, steps, len(signals))
        middle, spread = np.array([_middle_and_spread(signal) for signal in signals], np.float32).T
        inputs, start = middle + spread * rng.standard_normal(shape, np.float32), 0
        for name, piece in flat_layout(self._task):
            if name == "mask":
                for choice in self._task.actions.choices:
                    scores = rng.random((_EPISODES, steps, choice.stop - choice.start))
                    # The option with the highest score is always allowed.
                    inputs[..., start : start + scores.shape[-1]] = scores >= scores.max(-1, keepdims=True) / 2
                    start += scores.shape[-1]
            else:
                start += math.prod(piece)
        return inputs

    def _fields(self) -> dict[str, np.ndarray]:
        """`observations` by field, each [episodes, steps, ...]."""
        pieces, start = dict[str, list[np.ndarray]](), 0
        for name, shape in flat_layout(self._task):
            piece = self.observations[..., start : start + math.prod(shape)]
            pieces.setdefault(name, []).append(piece.reshape(*piece.shape[:2], *shape))
            start += math.prod(shape)
        return {name: np.concatenate(parts, -1) for name, parts in pieces.items()}


def _middle_and_spread(signal: Signal) -> tuple[float, float]:
    """A mean and a deviation for a signal: from training, else from its bounds, else 0 and 1."""
    if math.isfinite(width := signal.trained_high - signal.trained_low):
        return signal.trained_low + width / 2, width / 20  # the normaliser clips at several deviations
    if (width := signal.high - signal.low) < 1e9:
        return signal.low + width / 2, width / 4
    return 0.0, 1.0
