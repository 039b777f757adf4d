"""Writing and running SavedModel and LiteRT."""

import contextlib
import io
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from d4pg.acting.policy import StoredPolicy
from d4pg.results import graph

_FUNCTIONS = {
    **{"Add": tf.add, "Sub": tf.subtract, "Mul": tf.multiply, "Div": tf.divide, "MatMul": tf.matmul},
    **{"Min": tf.minimum, "Max": tf.maximum, "Sqrt": tf.sqrt, "Round": tf.round},
    **{"Tanh": tf.tanh, "Sigmoid": tf.sigmoid, "Relu": tf.nn.relu},
}


class _Operations:
    def apply(self, name: str, *operands: Any) -> tf.Tensor:
        return _FUNCTIONS[name](*operands)

    def mean(self, values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(values, -1, keepdims=True)

    def split(self, values: tf.Tensor, parts: int) -> list[tf.Tensor]:
        return tf.split(values, parts, -1)

    def concatenate(self, values: list[tf.Tensor]) -> tf.Tensor:
        return tf.concat(values, -1)

    def argmax(self, values: tf.Tensor) -> tf.Tensor:
        return tf.argmax(values, -1)

    def reshape(self, values: tf.Tensor, shape: tuple[int, ...]) -> tf.Tensor:
        return tf.reshape(values, (-1, *shape))

    def convolve(self, images: tf.Tensor, kernel: np.ndarray, stride: int) -> tf.Tensor:
        return tf.nn.conv2d(images, kernel, stride, "VALID")


def write_savedmodel(stored: StoredPolicy, path: Path) -> None:
    specs = {name: tf.TensorSpec((None, *shape), tf.float32, name) for name, shape in graph.inputs_of(stored).items()}
    module = tf.Module()
    module.act = tf.function(lambda **inputs: graph.build(_Operations(), stored, inputs), autograph=False)
    tf.saved_model.save(module, str(path), {"serving_default": module.act.get_concrete_function(**specs)})


def load_savedmodel(path: Path) -> Callable[..., dict[str, np.ndarray]]:
    model = tf.saved_model.load(str(path))

    def run(**inputs: np.ndarray) -> dict[str, np.ndarray]:
        results = model.signatures["serving_default"](**{name: tf.constant(array) for name, array in inputs.items()})
        return {name: tensor.numpy() for name, tensor in results.items()}

    return run


def write_litert(stored: StoredPolicy, path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        write_savedmodel(stored, Path(folder))
        path.write_bytes(tf.lite.TFLiteConverter.from_saved_model(folder).convert())


def load_litert(path: Path) -> Callable[..., dict[str, np.ndarray]]:
    from ai_edge_litert.interpreter import Interpreter

    return Interpreter(model_content=path.read_bytes()).get_signature_runner("serving_default")
