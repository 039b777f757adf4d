"""Writing and running a .keras file. It is made of Keras's own layers and operations, so it needs no d4pg."""

from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
from keras import layers, ops

from d4pg.commands.export.model import LARGEST_SQUARE, Model, Runner
from d4pg.networks.builder import Tensor, our_keras_settings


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
    "if_finite": _taking_arrays(lambda square, x, y: ops.where(ops.less(square, float(LARGEST_SQUARE)), x, y)),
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


def write(model: Model, path: Path) -> None:
    """Saves a Keras model. A single input or output is an array, and several are a dict of arrays."""
    with our_keras_settings():
        inputs = {name: keras.Input(shape, name=name) for name, shape in model.inputs.items()}
        outputs = model.build(_KERAS, inputs)
        if model.has_choices:
            outputs["actions"] = ops.cast(outputs["actions"], "int64")
        keras.Model(_bare_if_single(inputs), _bare_if_single(outputs), name="policy").save(path)


def load(path: Path) -> Runner:
    with our_keras_settings():
        model = keras.saving.load_model(path)

    def run(**inputs: np.ndarray) -> dict[str, np.ndarray]:
        results = model(_bare_if_single(inputs))
        named = results if isinstance(results, dict) else {"actions": results}
        return {name: np.asarray(value) for name, value in named.items()}

    return run


def _bare_if_single(tensors: dict[str, Tensor]) -> Tensor | dict[str, Tensor]:
    return tensors if len(tensors) > 1 else next(iter(tensors.values()))
