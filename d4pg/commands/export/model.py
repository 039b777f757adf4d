"""A control law with named tensors, as ONNX, LiteRT, SavedModel and Keras hold it."""

import math
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

from d4pg.policy.graph import Shape, Symbol, apply, join, trace
from d4pg.policy.spaces import Composite
from d4pg.policy.step import batch_graph
from d4pg.policy.stored import StoredPolicy

T = TypeVar("T")
Runner = Callable[..., dict[str, np.ndarray]]  # a loaded export: from arrays by name to arrays by name

LARGEST_SQUARE = np.array(1e38, np.float32)
_MEMORY_SCALE = 1e-18  # brings what the law remembers of the largest good input far under that square
_NO_CHOICE = -(2.0**31)  # stands for NaN where the actions are integers


class Model:
    """A policy's control law, ready to be built from any back end's operations.

    Attributes:
        inputs, outputs: The shape of each tensor by name, without the batch.
        has_choices: The actions are discrete, so the back end must cast "actions" to int64.
    """

    def __init__(self, stored: StoredPolicy) -> None:
        actions, self._law = stored.task.actions, batch_graph(stored)
        is_nested = isinstance(stored.task.action_space, Composite)
        self.has_choices = bool(actions.choices) and not is_nested
        self.inputs = self._law.inputs
        self.outputs: dict[str, Shape] = {
            "actions": (actions.numbers,) if is_nested else actions.heads[0][1].space.shape
        }
        if "memory" in self.inputs:
            self.outputs["next_memory"] = self.inputs["memory"]

    def build(self, table: Mapping[str, Callable[..., T]], inputs: Mapping[str, T]) -> dict[str, T]:
        """The outputs, as a back end's float32 tensors. A row with a bad input gives NaN, and keeps its memory.

        Args:
            table: The back end's function for each of a graph's operations, and for "if_finite". That takes a
                square of [batch, 1] and two values, and picks the first where the square is under LARGEST_SQUARE.
            inputs: The back end's tensor for each name.
        """
        tensors = [inputs[name] for name in self.inputs]
        (square,) = trace(_mean_square, self.inputs).run(table, tensors)
        fallbacks = [np.full((1, 1), _NO_CHOICE if self.has_choices else np.nan, np.float32), inputs.get("memory")]
        results = zip(self.outputs.items(), self._law.run(table, tensors), fallbacks, strict=False)
        return {
            name: table["reshape"](table["if_finite"](square, value, fallback), *shape)
            for (name, shape), value, fallback in results
        }


def _mean_square(inputs: dict[str, Symbol], weights: list[Symbol]) -> list[Symbol]:
    """The mean square of all inputs, [batch, 1]. One bad input makes it NaN or huge."""
    if "memory" in inputs:  # which a huge but finite reading must not lock for good
        inputs = inputs | {"memory": inputs["memory"] * _MEMORY_SCALE}
    flat = join([apply("reshape", values, math.prod(values.shape)) for values in inputs.values()])
    return [apply("mean", flat * flat)]
