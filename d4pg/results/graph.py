"""A policy as a graph of a few operations, written once for every export format."""

from typing import Any, Protocol

import numpy as np

from d4pg.acting.layers import LAYER_NORM_EPSILON, Layer
from d4pg.acting.policy import StoredPolicy
from d4pg.envs.spaces import Actions


class Operations(Protocol):
    """Operands are the format's own values, or NumPy constants."""

    def apply(self, name: str, *operands: Any) -> Any:
        """One of ONNX's Add, Sub, Mul, Div, Min, Max, MatMul, Sqrt, Tanh, Sigmoid, Relu and Round."""

    def mean(self, values: Any) -> Any:
        """Over the last axis, which is kept. `split`, `concatenate` and `argmax` work on that axis too."""

    def split(self, values: Any, parts: int) -> list[Any]: ...

    def concatenate(self, values: list[Any]) -> Any: ...

    def argmax(self, values: Any) -> Any: ...

    def reshape(self, values: Any, shape: tuple[int, ...]) -> Any:
        """Each of the batch to `shape`."""

    def convolve(self, images: Any, kernel: np.ndarray, stride: int) -> Any: ...


def inputs_of(stored: StoredPolicy) -> dict[str, tuple[int, ...]]:
    """Their shapes, without the batch."""
    memory = stored.network.blank_memory(1).shape[1:]
    return {"observations": stored.task.observer().shape} | ({"memory": memory} if stored.network.lstm else {})


def build(ops: Operations, stored: StoredPolicy, inputs: dict[str, Any]) -> dict[str, Any]:
    network, outputs = stored.network, {}
    mean, scale, limit = network.normaliser
    values = ops.apply("Mul", ops.apply("Sub", inputs["observations"], mean), scale)
    values = _clip(ops, values, -limit, limit)
    stacks = network.trunk + network.actor
    for position, layer in enumerate(stacks):
        if network.lstm and position == len(network.trunk):
            values, outputs["next_memory"] = _lstm(ops, network.lstm, values, inputs["memory"])
        if layer.kind == "flatten":  # a dense layer follows
            values = ops.reshape(values, stacks[position + 1].arrays[0].shape[:1])
        else:
            values = _layer(ops, layer, values)
    return {"actions": _actions(ops, network.head, stored.task.actions(), values), **outputs}


def _layer(ops: Operations, layer: Layer, values: Any) -> Any:
    kind, arrays = layer
    if kind in ("relu", "tanh"):
        return ops.apply(kind.capitalize(), values)
    if kind == "layer_norm":
        values = ops.apply("Sub", values, ops.mean(values))
        variance = ops.apply("Add", ops.mean(ops.apply("Mul", values, values)), np.float32(LAYER_NORM_EPSILON))
        values = ops.apply("Div", values, ops.apply("Sqrt", variance))
    if kind == "conv":
        values = ops.convolve(values, arrays[0], int(arrays[2]))
    else:
        values = ops.apply("MatMul" if kind == "dense" else "Mul", values, arrays[0])
    return ops.apply("Add", values, arrays[1])


def _lstm(ops: Operations, arrays: tuple[np.ndarray, ...], values: Any, memory: Any) -> tuple[Any, Any]:
    output, cell = ops.split(memory, 2)
    gates = _layer(ops, Layer("dense", (np.concatenate(arrays[:2]), arrays[2])), ops.concatenate([values, output]))
    kinds = ("Sigmoid", "Sigmoid", "Tanh", "Sigmoid")
    let_in, keep, candidate, let_out = map(ops.apply, kinds, ops.split(gates, 4))
    cell = ops.apply("Add", ops.apply("Mul", keep, cell), ops.apply("Mul", let_in, candidate))
    output = ops.apply("Mul", let_out, ops.apply("Tanh", cell))
    return output, ops.concatenate([output, cell])


def _actions(ops: Operations, head: str, actions: Actions, values: Any) -> Any:
    if actions.discrete:
        return ops.apply("Add", ops.argmax(values), np.int64(actions.space["start"]))
    middle, half_range, low, high = np.array(
        [actions.middle, actions.half_range, actions.low, actions.high], np.float32
    )
    values = ops.apply("Tanh", values) if head == "deterministic" else values
    values = _clip(ops, ops.apply("Add", ops.apply("Mul", values, half_range), middle), low, high)
    return ops.reshape(
        values if actions.dtype.kind == "f" else ops.apply("Round", values), tuple(actions.space["shape"])
    )


def _clip(ops: Operations, values: Any, low: Any, high: Any) -> Any:
    return ops.apply("Min", ops.apply("Max", values, low), high)
