"""Writing and running ONNX."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from d4pg.acting.policy import StoredPolicy
from d4pg.results import graph

_OPSET, _IR_VERSION = 13, 7  # old enough for embedded runtimes


class _Operations:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def apply(self, name: str, *operands: Any) -> str:
        return self._node(name, operands)[0]

    def mean(self, values: str) -> str:
        return self._node("ReduceMean", [values], axes=[-1], keepdims=1)[0]

    def split(self, values: str, parts: int) -> list[str]:
        return self._node("Split", [values], parts, axis=-1)

    def concatenate(self, values: list[str]) -> str:
        return self._node("Concat", values, axis=-1)[0]

    def argmax(self, values: str) -> str:
        return self._node("ArgMax", [values], axis=-1, keepdims=0)[0]

    def reshape(self, values: str, shape: tuple[int, ...]) -> str:
        return self.apply("Reshape", values, np.array([-1, *shape], np.int64))

    def convolve(self, images: str, kernel: np.ndarray, stride: int) -> str:
        channels_first = self._node("Transpose", [images], perm=[0, 3, 1, 2])[0]
        convolved = self._node("Conv", [channels_first, kernel.transpose(3, 2, 0, 1)], strides=[stride, stride])
        return self._node("Transpose", convolved, perm=[0, 2, 3, 1])[0]

    def _node(self, kind: str, operands: Any, count: int = 1, **attributes: Any) -> list[str]:
        outputs = [f"{kind}_{len(self.nodes)}_{index}" for index in range(count)]
        self.nodes.append(helper.make_node(kind, [self._name(item) for item in operands], outputs, **attributes))
        return outputs

    def _name(self, operand: Any) -> str:
        if not isinstance(operand, str):
            self.constants.append(numpy_helper.from_array(np.asarray(operand), f"constant_{len(self.constants)}"))
        return operand if isinstance(operand, str) else self.constants[-1].name


def write(stored: StoredPolicy, path: Path) -> None:
    ops, shapes, actions = _Operations(), graph.inputs_of(stored), stored.task.actions()
    results = graph.build(ops, stored, {name: name for name in shapes})
    ops.nodes += [helper.make_node("Identity", [value], [name]) for name, value in results.items()]

    def described(name: str, shape: Any, kind: int = TensorProto.FLOAT) -> Any:
        return helper.make_tensor_value_info(name, kind, ["batch", *shape])

    kind = TensorProto.INT64 if actions.discrete else TensorProto.FLOAT
    outputs = [described("actions", actions.space.get("shape", ()), kind)]
    outputs += [described("next_memory", shapes["memory"])] if "memory" in shapes else []
    whole = helper.make_graph(
        ops.nodes, "policy", [described(*item) for item in shapes.items()], outputs, ops.constants
    )
    versions = {"opset_imports": [helper.make_opsetid("", _OPSET)], "ir_version": _IR_VERSION}
    model = helper.make_model(whole, producer_name="d4pg", **versions)
    onnx.checker.check_model(model, full_check=True)
    path.write_bytes(model.SerializeToString())


def load(path: Path) -> Callable[..., dict[str, np.ndarray]]:
    runner = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
    names = [output.name for output in runner.get_outputs()]
    return lambda **inputs: dict(zip(names, runner.run(names, inputs), strict=True))
