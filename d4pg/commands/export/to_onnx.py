"""Writing and running ONNX."""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from d4pg.commands.export.graph import Model

_OPSET, _IR_VERSION = 13, 7  # old enough for embedded runtimes

Operand = str | np.ndarray


class _Nodes:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add(self, kind: str, *operands: Operand, **attributes: object) -> str:
        names, output = [self._name(operand) for operand in operands], f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [output], **attributes))
        return output

    def table(self) -> dict[str, Callable[..., str]]:
        add, plain = self.add, ("add", "sub", "mul", "div", "min", "max", "tanh", "exp", "log", "sqrt", "round", "relu")

        def whole(*values: int) -> np.ndarray:
            return np.array(values, np.int64)

        return {
            **{name: functools.partial(add, name.capitalize()) for name in (*plain, "sigmoid")},
            "matmul": functools.partial(add, "MatMul"),
            "mean": lambda x: add("ReduceMean", x, axes=[-1], keepdims=1),
            "argmax": lambda x: add("Cast", add("ArgMax", x, axis=-1, keepdims=1), to=TensorProto.FLOAT),
            "slice": lambda x, start, stop: add("Slice", x, whole(start), whole(stop), whole(-1)),
            "concat": lambda x, y, axis: add("Concat", x, y, axis=axis),
            "reshape": lambda x, *shape: add("Reshape", x, whole(-1, *shape)),
            "pad": lambda x, top, bottom, left, right: add("Pad", x, whole(0, top, left, 0, 0, bottom, right, 0)),
            "conv": self._convolve,
            "max_pool": lambda x, *own: self._on_images("MaxPool", x, kernel_shape=own[:2], strides=own[2:]),
            "mean_pool": lambda x, *own: self._on_images("AveragePool", x, kernel_shape=own[:2], strides=own[2:]),
        }

    def _convolve(self, images: str, kernel: np.ndarray, height: int, width: int, *moves: int) -> str:
        kernel = kernel.reshape(height, width, -1, kernel.shape[-1]).transpose(3, 2, 0, 1)
        return self._on_images("Conv", images, kernel, strides=moves[:2], dilations=moves[2:])

    def _on_images(self, kind: str, images: str, *operands: Operand, **attributes: object) -> str:
        channels_first = self.add("Transpose", images, perm=[0, 3, 1, 2])
        return self.add("Transpose", self.add(kind, channels_first, *operands, **attributes), perm=[0, 2, 3, 1])

    def _name(self, operand: Operand) -> str:
        if not isinstance(operand, str):
            self.constants.append(numpy_helper.from_array(np.asarray(operand), f"constant_{len(self.constants)}"))
        return operand if isinstance(operand, str) else self.constants[-1].name


def write(model: Model, path: Path) -> None:
    def described(name: str, shape: tuple[int, ...], kind: int = TensorProto.FLOAT) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, kind, ["batch", *shape])

    made, outputs = _Nodes(), []
    table = made.table()
    for (name, shape), value in zip(
        model.outputs.items(), model.graph.run(table, list(model.graph.inputs)), strict=True
    ):
        kind = TensorProto.INT64 if name == "actions" and model.whole_actions else TensorProto.FLOAT
        shaped = table["reshape"](value, *shape)
        made.nodes.append(helper.make_node("Cast", [shaped], [name], to=kind))
        outputs.append(described(name, shape, kind))
    inputs = [described(*item) for item in model.graph.inputs.items()]
    versions = {"opset_imports": [helper.make_opsetid("", _OPSET)], "ir_version": _IR_VERSION}
    whole = helper.make_model(
        helper.make_graph(made.nodes, "policy", inputs, outputs, made.constants), producer_name="d4pg", **versions
    )
    onnx.checker.check_model(whole, full_check=True)
    path.write_bytes(whole.SerializeToString())


def load(path: Path) -> Callable[..., dict[str, np.ndarray]]:
    runner = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
    names = [output.name for output in runner.get_outputs()]
    return lambda **inputs: dict(zip(names, runner.run(names, inputs), strict=True))
