"""Writing and running ONNX."""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from d4pg.commands.export.model import Runner, TensorModel

_OPSET = 13  # old enough for embedded runtimes
_IR_VERSION = 7

Operand = str | np.ndarray


class _Nodes:
    """An ONNX graph while it is built. A value is the name of a node's output, or an array."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add(self, kind: str, *operands: Operand, **attributes: object) -> str:
        """Appends a node, and returns the name of its output."""
        output = f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, list(map(self._name, operands)), [output], **attributes))
        return output

    def table(self) -> dict[str, Callable[..., str]]:
        """Maps each operation to the function that appends its ONNX nodes."""
        add = self.add
        same_name = ("add", "sub", "mul", "div", "min", "max", "tanh", "exp", "log", "sqrt", "round", "relu", "sigmoid")

        def integers(*values: int) -> np.ndarray:
            return np.array(values, np.int64)

        return {
            **{name: functools.partial(add, name.capitalize()) for name in same_name},
            "matmul": functools.partial(add, "MatMul"),
            "mean": lambda x: add("ReduceMean", x, axes=[-1], keepdims=1),
            "argmax": lambda x: add("Cast", add("ArgMax", x, axis=-1, keepdims=1), to=TensorProto.FLOAT),
            "slice": lambda x, start, stop: add("Slice", x, integers(start), integers(stop), integers(-1)),
            "concat": lambda x, y, axis: add("Concat", x, y, axis=axis),
            "reshape": lambda x, *shape: add("Reshape", x, integers(-1, *shape)),
            "pad": lambda x, top, bottom, left, right: add("Pad", x, integers(0, top, left, 0, 0, bottom, right, 0)),
            "conv": self._convolve,
            "max_pool": lambda x, *window: self._on_images("MaxPool", x, kernel_shape=window[:2], strides=window[2:]),
            "mean_pool": lambda x, *window: self._on_images(
                "AveragePool", x, kernel_shape=window[:2], strides=window[2:]
            ),
            "if_less": lambda x, limit, *values: add("Where", add("Less", x, limit), *values),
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


def write(model: TensorModel, path: Path) -> None:
    def described(name: str, shape: tuple[int, ...], kind: int = TensorProto.FLOAT) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, kind, ["batch", *shape])

    graph = _Nodes()
    outputs = []
    for name, value in model.build(graph.table(), {name: name for name in model.inputs}).items():
        kind = TensorProto.INT64 if name == "actions" and model.has_choices else TensorProto.FLOAT
        graph.nodes.append(helper.make_node("Cast", [value], [name], to=kind))
        outputs.append(described(name, model.outputs[name], kind))
    inputs = [described(name, shape) for name, shape in model.inputs.items()]
    proto = helper.make_model(
        helper.make_graph(graph.nodes, "policy", inputs, outputs, graph.constants),
        producer_name="d4pg",
        doc_string=model.description(),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    onnx.checker.check_model(proto, full_check=True)
    path.write_bytes(proto.SerializeToString())


def load(path: Path) -> Runner:
    runner = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
    names = [output.name for output in runner.get_outputs()]
    return lambda **inputs: dict(zip(names, runner.run(names, inputs), strict=True))
