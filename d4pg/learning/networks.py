"""Building the Keras models that learners train."""

import contextlib
import inspect
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from d4pg.envs.observations import Observer
from d4pg.errors import Refusal
from d4pg.learning.models import Layer, calls_in, walk
from d4pg.learning.translation import translate
from d4pg.policy.graph import Graph
from d4pg.policy.layers import LAYER_NORM_EPSILON
from d4pg.policy.network import Normaliser
from d4pg.user_code import find_callable

_ENCODED_SIZE = 128
_SMALL_SIDE = 12
_MOST_WEIGHTS = 500_000_000

Tensor: TypeAlias = keras.KerasTensor
Tensors = dict[str, tf.Tensor]


class Block:
    """A functional model. Its layers are called directly, which traces in half the time that Keras's way does."""

    def __init__(self, model: keras.Model, names: list[str], setting: str = "") -> None:
        self.model, self.names = model, names
        self._graph = translate(model, names, setting)
        self.output_size: int = model.outputs[0].shape[-1]
        self.variables = [weight.value for weight in model.weights]
        self.trainable = [weight.value for weight in model.trainable_weights]

    def __call__(self, *inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        def perform(layer: Layer, args: tuple, kwargs: dict) -> tf.Tensor:
            if "training" in inspect.signature(layer.call).parameters:
                kwargs = {**kwargs, "training": training}
            return layer.call(*args, **kwargs)

        return walk(self.model, inputs, perform)

    def to_graph(self) -> Graph:
        return self._graph.with_weights([variable.numpy() for variable in self.variables])

    def load(self, graph: Graph, name: str) -> None:
        ours, theirs = ([weight.shape for weight in own.weights] for own in (self._graph, graph))
        if ours != theirs:
            raise Refusal(
                f"START_FROM's {name} has weights of {theirs!s:.200}, and this run's has {ours!s:.200}. "
                "Give the network settings that the policy was trained with."
            )
        for variable, value in zip(self.variables, graph.weights, strict=True):
            variable.assign(value)

    def differs_in_training(self) -> bool:
        kinds = ("Dropout", "GaussianNoise", "BatchNormalization")
        return any(kind in type(layer).__name__ for layer in self.model._flatten_layers() for kind in kinds)

    def summary(self, name: str) -> str:
        lines = [f"{name}: input {', '.join(str(tensor.shape[1:]) for tensor in self.model.inputs)}"]
        for layer, _, outputs in calls_in(self.model):
            count = layer.count_params() if isinstance(layer, keras.layers.Layer) else 0
            lines.append(f"  {type(layer).__name__:<20}{outputs[0].shape[1:]!s:<16}{count:>10,} weights")
        return "\n".join(lines)


class Builder:
    """Makes models whose first weights follow from one random generator."""

    def __init__(self, rng: np.random.Generator, final_range: float, orthogonal: bool) -> None:
        self._rng, self._final_range, self._orthogonal = rng, final_range, orthogonal

    def trunk(self, observer: Observer, activation: str, norm: str | None = None, sizes: Sequence[int] = ()) -> Block:
        """Encodes each image, and joins the rest on. `sizes` are hidden layers that follow."""
        with our_keras_settings():
            inputs = {name: keras.Input(shape) for name, shape in observer.shapes(observer.for_actor).items()}
            parts = [self._encode(x, activation, norm) if name in observer.cameras else x for name, x in inputs.items()]
            features = keras.layers.Concatenate()(parts) if len(parts) > 1 else keras.layers.Identity()(parts[0])
            return Block(keras.Model(list(inputs.values()), self._hidden(features, sizes, "tanh")), list(inputs))

    def head(
        self, setting: str, body: object, inputs: int, outputs: int, activation: str, norm: str | None = None
    ) -> Block:
        """`body` is a sequence of widths, or the user's function. The last layer is ours."""
        with our_keras_settings():
            x = keras.Input((inputs,))
            hidden = (
                self._hidden(x, body, activation, norm)
                if isinstance(body, tuple | list)
                else self._users(setting, body, x)
            )
            final = keras.layers.Dense(outputs, kernel_initializer=self._near_zero, bias_initializer=self._near_zero)
            try:
                model = keras.Model(x, final(hidden))
            except ValueError:
                raise Refusal(f"{setting} must compute its result from the tensor that it is given.") from None
            if model.count_params() > _MOST_WEIGHTS:
                raise Refusal(f"{setting} has {model.count_params():,} weights. Give it at most {_MOST_WEIGHTS:,}.")
            return Block(model, ["features"], setting)

    def lstm(self, inputs: int, size: int) -> keras.layers.LSTMCell:
        with our_keras_settings():
            cell = keras.layers.LSTMCell(size, kernel_initializer=self._initial, recurrent_initializer=self._initial)
            cell.build((None, inputs))
        return cell

    def _users(self, setting: str, body: object, x: Tensor) -> Tensor:
        function: Callable[[Tensor], object] = find_callable(body, setting)
        if isinstance(function, keras.layers.Layer):  # each network needs weights of its own
            function = type(function).from_config(function.get_config())
        state = random.getstate()
        random.seed(int(self._rng.integers(2**31)))  # from which Keras seeds its layers
        try:
            hidden = function(x)
        except Exception as error:
            cause = " ".join(str(error).split()[:60])
            raise Refusal(
                f"{setting} raised {type(error).__name__} on a Keras tensor of {x.shape}: {cause}\n"
                "Make it a function of that one tensor, built from Keras layers."
            ) from None
        finally:
            random.setstate(state)
        if not isinstance(hidden, keras.KerasTensor) or len(hidden.shape) < 2:
            raise Refusal(
                f"{setting} returned {hidden!r:.80}. Return one Keras tensor: the last hidden layer's output."
            )
        weights = _weights_behind(x, hidden)
        if any(getattr(weight, "_d4pg_uses", False) for weight in weights):
            raise Refusal(f"{setting} uses layers that another network has. Make them inside the function.")
        for weight in weights:
            weight._d4pg_uses = True
        return keras.layers.Flatten()(hidden) if len(hidden.shape) > 2 else hidden

    def _hidden(self, x: Tensor, sizes: Sequence[int], activation: str, norm: str | None = None) -> Tensor:
        """`norm` is "batch" for every layer, or "layer" for the first."""
        for position, size in enumerate(sizes):
            x = keras.layers.Dense(size, kernel_initializer=self._initial)(x)
            if norm == "batch":
                x = keras.layers.BatchNormalization()(x)
            elif norm == "layer" and position == 0:
                x = keras.layers.LayerNormalization(epsilon=LAYER_NORM_EPSILON)(x)
            x = keras.layers.Activation(activation)(x)
        return x

    def _encode(self, x: Tensor, activation: str, norm: str | None) -> Tensor:
        """Strided convolutions until the picture is small, plain ones until there are two, then a dense layer."""
        windows, sides = [], np.array(x.shape[1:3])
        while sides.max() > _SMALL_SIDE and sides.min() >= 8:
            windows.append((4, 2))
            sides = (sides - 4) // 2 + 1
        windows += [(3, 1)] * max(0, 2 - len(windows))
        for position, (size, stride) in enumerate(windows):
            filters = 32 if position else 16
            x = keras.layers.Conv2D(filters, size, stride, activation="relu", kernel_initializer=self._initial)(x)
        return self._hidden(keras.layers.Flatten()(x), [_ENCODED_SIZE], activation, norm)

    def _initial(self, shape: tuple[int, ...], dtype: object = None) -> np.ndarray:
        inputs, outputs = int(np.prod(shape[:-1])), shape[-1]
        if not self._orthogonal:
            return (self._rng.uniform(-1, 1, shape) / np.sqrt(inputs)).astype(np.float32)
        left, _, right = np.linalg.svd(self._rng.standard_normal((inputs, outputs)), full_matrices=False)
        return (np.sqrt(2) * left @ right).reshape(shape).astype(np.float32)

    def _near_zero(self, shape: tuple[int, ...], dtype: object = None) -> np.ndarray:
        return self._rng.uniform(-self._final_range, self._final_range, shape).astype(np.float32)


def _weights_behind(x: Tensor, hidden: Tensor) -> list[keras.Variable]:
    with contextlib.suppress(ValueError):  # not connected, which `head` explains
        return keras.Model(x, keras.layers.Identity()(hidden)).weights
    return []


@contextlib.contextmanager
def our_keras_settings() -> Iterator[None]:
    """A user's keras.json or script may have chosen another float type or image layout."""
    config = keras.config
    before = config.floatx(), config.image_data_format(), config.dtype_policy()
    setters = config.set_floatx, config.set_image_data_format, config.set_dtype_policy
    try:
        for setter, value in zip(setters, ("float32", "channels_last", "float32"), strict=True):
            setter(value)
        yield
    finally:
        for setter, value in zip(setters, before, strict=True):
            setter(value)


def normalise(observations: Tensors, normalisers: Mapping[str, Normaliser]) -> Tensors:
    """Fields that have no normaliser stay as they are."""
    return observations | {
        name: tf.clip_by_value((tf.cast(observations[name], tf.float32) - mean) * scale, -limit, limit)
        for name, (mean, scale, limit) in normalisers.items()
        if name in observations
    }
