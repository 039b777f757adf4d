"""Writing and running the formats that need TensorFlow: SavedModel, LiteRT and Keras."""

import contextlib
import io
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from tensorflow.lite.tools import flatbuffer_utils

from d4pg.commands.export.model import Runner, TensorModel
from d4pg.networks.builder import Tensor, our_keras_settings
from d4pg.networks.heads import TENSORFLOW

_DESCRIPTION = "description.txt"


def _multiply(x: tf.Tensor | np.ndarray, y: tf.Tensor | np.ndarray) -> tf.Tensor:
    """LiteRT's converter folds a product with zeros into a constant of no rows, so clip to the zeros instead."""
    for factor, other in ((x, y), (y, x)):
        if isinstance(factor, np.ndarray) and not factor.any():
            return tf.minimum(tf.maximum(other, factor), factor)
    return tf.multiply(x, y)


_TABLE: dict[str, Callable[..., tf.Tensor]] = {
    **TENSORFLOW,
    "mul": _multiply,
    "if_less": lambda x, limit, *values: tf.where(x < limit, *values),
}


def write_savedmodel(model: TensorModel, path: Path) -> None:
    def act(**inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = model.build(_TABLE, inputs)
        if model.has_choices:
            outputs["actions"] = tf.cast(outputs["actions"], tf.int64)
        return outputs

    specs = {name: tf.TensorSpec((None, *shape), tf.float32, name) for name, shape in model.inputs.items()}
    module = tf.Module()
    module.act = tf.function(act, autograph=False)
    tf.saved_model.save(module, str(path), {"serving_default": module.act.get_concrete_function(**specs)})
    (path / "assets.extra").mkdir()  # the place for files that the graph does not use
    (path / "assets.extra" / _DESCRIPTION).write_text(model.description(), "utf-8")


def load_savedmodel(path: Path) -> Runner:
    model = tf.saved_model.load(str(path))

    def run(**inputs: np.ndarray) -> dict[str, np.ndarray]:
        results = model.signatures["serving_default"](**{name: tf.constant(array) for name, array in inputs.items()})
        return {name: tensor.numpy() for name, tensor in results.items()}

    return run


def write_litert(model: TensorModel, path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        write_savedmodel(model, Path(folder))
        converted = tf.lite.TFLiteConverter.from_saved_model(folder).convert()
    content = flatbuffer_utils.convert_bytearray_to_object(converted)
    content.description = model.description()
    path.write_bytes(flatbuffer_utils.convert_object_to_bytearray(content))


def load_litert(path: Path) -> Runner:
    from ai_edge_litert.interpreter import Interpreter

    return Interpreter(model_content=path.read_bytes()).get_signature_runner("serving_default")


def _with_kernel(layer: keras.layers.Layer, x: Tensor, kernel: np.ndarray) -> Tensor:
    """Calls a new layer, which builds it, and then gives it its weights."""
    result = layer(x)
    layer.set_weights([kernel.reshape(layer.kernel.shape)])
    return result


def _convolve(x: Tensor, kernel: np.ndarray, height: int, width: int, *moves: int) -> Tensor:
    layer = layers.Conv2D(kernel.shape[-1], (height, width), moves[:2], dilation_rate=moves[2:], use_bias=False)
    return _with_kernel(layer, x, kernel)


def _taking_arrays(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Keras saves a constant operand only if it is a tensor."""
    return lambda *operands: function(*(ops.convert_to_tensor(x) if isinstance(x, np.ndarray) else x for x in operands))


_KERAS: dict[str, Callable[..., Tensor]] = {
    "add": _taking_arrays(ops.add),
    "sub": _taking_arrays(ops.subtract),
    "mul": _taking_arrays(ops.multiply),
    "div": _taking_arrays(ops.divide),
    "min": _taking_arrays(ops.minimum),
    "max": _taking_arrays(ops.maximum),
    "if_less": _taking_arrays(lambda x, limit, *values: ops.where(ops.less(x, limit), *values)),
    **{name: getattr(ops, name) for name in ("tanh", "exp", "log", "sqrt", "round", "relu", "sigmoid")},
    "matmul": lambda x, kernel: _with_kernel(layers.Dense(kernel.shape[1], use_bias=False), x, kernel),
    "mean": lambda x: ops.mean(x, -1, keepdims=True),
    "argmax": lambda x: ops.cast(ops.expand_dims(ops.argmax(x, -1), -1), "float32"),
    "slice": lambda x, start, stop: ops.take(x, ops.convert_to_tensor(np.arange(start, stop, dtype=np.int32)), axis=-1),
    "concat": lambda x, y, axis: layers.Concatenate(axis)([x, y]),
    "reshape": lambda x, *shape: ops.reshape(x, (-1, *shape)),
    "pad": lambda x, *margins: layers.ZeroPadding2D((margins[:2], margins[2:]))(x),
    "conv": _convolve,
    "max_pool": lambda x, *window: layers.MaxPooling2D(window[:2], window[2:])(x),
    "mean_pool": lambda x, *window: layers.AveragePooling2D(window[:2], window[2:])(x),
}


def write_keras(model: TensorModel, path: Path) -> None:
    """Saves a model of Keras's own layers, which needs no d4pg. Several inputs or outputs are a dict of arrays."""
    with our_keras_settings():
        inputs = {name: keras.Input(shape, name=name) for name, shape in model.inputs.items()}
        outputs = model.build(_KERAS, inputs)
        if model.has_choices:
            outputs["actions"] = ops.cast(outputs["actions"], "int64")
        keras.Model(_bare_if_single(inputs), _bare_if_single(outputs), name="policy").save(path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(_DESCRIPTION, model.description())


def load_keras(path: Path) -> Runner:
    with our_keras_settings():
        model = keras.saving.load_model(path)

    def run(**inputs: np.ndarray) -> dict[str, np.ndarray]:
        results = model(_bare_if_single(inputs))
        named = results if isinstance(results, dict) else {"actions": results}
        return {name: np.asarray(value) for name, value in named.items()}

    return run


def _bare_if_single(tensors: dict[str, Tensor]) -> Tensor | dict[str, Tensor]:
    return tensors if len(tensors) > 1 else next(iter(tensors.values()))
