"""Writing and running a .keras file. It is made of Keras's own layers and operations, so it needs no d4pg."""

from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
from keras import layers, ops

from d4pg.commands.export.graph import Model
from d4pg.learning.networks import Tensor, our_keras_settings


def _holding(layer: keras.layers.Layer, x: Tensor, kernel: np.ndarray) -> Tensor:
    result = layer(x)
    layer.set_weights([kernel.reshape(layer.kernel.shape)])
    return result


def _convolve(x: Tensor, kernel: np.ndarray, height: int, width: int, *moves: int) -> Tensor:
    layer = layers.Conv2D(kernel.shape[-1], (height, width), moves[:2], dilation_rate=moves[2:], use_bias=False)
    return _holding(layer, x, kernel)


def _binary(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: function(*(ops.convert_to_tensor(x) if isinstance(x, np.ndarray) else x for x in operands))


_KERAS: dict[str, Callable[..., Tensor]] = {
    **{
        name: _binary(getattr(ops, own))
        for name, own in {"sub": "subtract", "mul": "multiply", "div": "divide"}.items()
    },
    **{name: _binary(getattr(ops, own)) for name, own in {"add": "add", "min": "minimum", "max": "maximum"}.items()},
    **{name: getattr(ops, name) for name in ("tanh", "exp", "log", "sqrt", "round", "relu", "sigmoid")},
    "matmul": lambda x, kernel: _holding(layers.Dense(kernel.shape[1], use_bias=False), x, kernel),
    "mean": lambda x: ops.mean(x, -1, keepdims=True),
    "argmax": lambda x: ops.cast(ops.expand_dims(ops.argmax(x, -1), -1), "float32"),
    "slice": lambda x, start, stop: ops.take(x, ops.convert_to_tensor(np.arange(start, stop, dtype=np.int32)), axis=-1),
    "concat": lambda x, y, axis: layers.Concatenate(axis)([x, y]),
    "reshape": lambda x, *shape: layers.Reshape(shape)(x),
    "pad": lambda x, *margins: layers.ZeroPadding2D((margins[:2], margins[2:]))(x),
    "conv": _convolve,
    "max_pool": lambda x, *window: layers.MaxPooling2D(window[:2], window[2:])(x),
    "mean_pool": lambda x, *window: layers.AveragePooling2D(window[:2], window[2:])(x),
}


def write(model: Model, path: Path) -> None:
    """With one input and one output it takes and gives arrays, and otherwise dicts of them."""
    with our_keras_settings():
        inputs = {name: keras.Input(shape, name=name) for name, shape in model.graph.inputs.items()}
        values = model.graph.run(_KERAS, list(inputs.values()))
        outputs = {
            name: ops.reshape(value, (-1, *shape))
            for (name, shape), value in zip(model.outputs.items(), values, strict=True)
        }
        outputs |= {"actions": ops.cast(outputs["actions"], "int64")} if model.whole_actions else {}
        ends = [own if len(own) > 1 else next(iter(own.values())) for own in (inputs, outputs)]
        keras.Model(*ends, name="policy").save(path)


def load(path: Path) -> Callable[..., dict[str, np.ndarray]]:
    with our_keras_settings():
        model = keras.saving.load_model(path)

    def run(**inputs: np.ndarray) -> dict[str, np.ndarray]:
        results = model(inputs if len(inputs) > 1 else next(iter(inputs.values())))
        return {
            name: np.asarray(value)
            for name, value in (results if isinstance(results, dict) else {"actions": results}).items()
        }

    return run
