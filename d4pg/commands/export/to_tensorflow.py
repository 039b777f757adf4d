"""Writing and running SavedModel and LiteRT."""

import contextlib
import io
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

from d4pg.commands.export.model import LARGEST_SQUARE, Model, Runner
from d4pg.networks.heads import TENSORFLOW


def _multiply(x: tf.Tensor | np.ndarray, y: tf.Tensor | np.ndarray) -> tf.Tensor:
    """LiteRT's converter folds a product with zeros into a constant of no rows, so clip to the zeros instead."""
    for factor, other in ((x, y), (y, x)):
        if isinstance(factor, np.ndarray) and not factor.any():
            return tf.minimum(tf.maximum(other, factor), factor)
    return tf.multiply(x, y)


_TABLE: dict[str, Callable[..., tf.Tensor]] = {
    **TENSORFLOW,
    "mul": _multiply,
    "if_finite": lambda square, x, y: tf.where(square < LARGEST_SQUARE, x, y),
}


def write_savedmodel(model: Model, path: Path) -> None:
    def act(**inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = model.build(_TABLE, inputs)
        if model.has_choices:
            outputs["actions"] = tf.cast(outputs["actions"], tf.int64)
        return outputs

    specs = {name: tf.TensorSpec((None, *shape), tf.float32, name) for name, shape in model.inputs.items()}
    module = tf.Module()
    module.act = tf.function(act, autograph=False)
    tf.saved_model.save(module, str(path), {"serving_default": module.act.get_concrete_function(**specs)})


def load_savedmodel(path: Path) -> Runner:
    model = tf.saved_model.load(str(path))

    def run(**inputs: np.ndarray) -> dict[str, np.ndarray]:
        results = model.signatures["serving_default"](**{name: tf.constant(array) for name, array in inputs.items()})
        return {name: tensor.numpy() for name, tensor in results.items()}

    return run


def write_litert(model: Model, path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        write_savedmodel(model, Path(folder))
        path.write_bytes(tf.lite.TFLiteConverter.from_saved_model(folder).convert())


def load_litert(path: Path) -> Runner:
    from ai_edge_litert.interpreter import Interpreter

    return Interpreter(model_content=path.read_bytes()).get_signature_runner("serving_default")
