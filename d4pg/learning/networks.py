"""The Keras networks, and their translation to NumPy."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from d4pg.acting.layers import LAYER_NORM_EPSILON, Layer

_ENCODED_SIZE = 128
_SMALL_SIDE = 12


class Builder:
    """Makes layers whose first weights follow from one random generator."""

    def __init__(self, rng: np.random.Generator, final_range: float, orthogonal: bool) -> None:
        self._rng, self._final_range, self._orthogonal = rng, final_range, orthogonal

    def hidden(self, sizes: Sequence[int], activation: str, norm: str | None = None) -> list[Any]:
        """`norm` is "batch" for every layer, or "layer" for the first."""
        layers = []
        for position, size in enumerate(sizes):
            layers.append(keras.layers.Dense(size, kernel_initializer=self._initial))
            if norm == "batch":
                layers.append(keras.layers.BatchNormalization())
            elif norm == "layer" and position == 0:
                layers.append(keras.layers.LayerNormalization(epsilon=LAYER_NORM_EPSILON))
            layers.append(keras.layers.Activation(activation))
        return layers

    def final(self, size: int) -> Any:
        return keras.layers.Dense(size, kernel_initializer=self._near_zero, bias_initializer=self._near_zero)

    def encoder(self, shape: tuple[int, ...], activation: str, norm: str | None = None) -> list[Any]:
        """Strided convolutions until the picture is small, plain ones until there are two, then a dense layer."""
        windows, sides = [], np.array(shape[:2])
        while sides.max() > _SMALL_SIDE and sides.min() >= 8:
            windows.append((4, 2))
            sides = (sides - 4) // 2 + 1
        windows += [(3, 1)] * max(0, 2 - len(windows))
        layers = []
        for position, (size, stride) in enumerate(windows):
            filters = 32 if position else 16
            layers.append(keras.layers.Conv2D(filters, size, stride, kernel_initializer=self._initial))
            layers.append(keras.layers.Activation("relu"))
        return [*layers, keras.layers.Flatten(), *self.hidden([_ENCODED_SIZE], activation, norm)]

    def lstm(self, inputs: int, size: int) -> Any:
        cell = keras.layers.LSTMCell(size, kernel_initializer=self._initial, recurrent_initializer=self._initial)
        cell.build((None, inputs))
        return cell

    def _initial(self, shape: tuple[int, ...], dtype: Any = None) -> np.ndarray:
        inputs, outputs = int(np.prod(shape[:-1])), shape[-1]
        if not self._orthogonal:
            return (self._rng.uniform(-1, 1, shape) / np.sqrt(inputs)).astype(np.float32)
        left, _, right = np.linalg.svd(self._rng.standard_normal((inputs, outputs)), full_matrices=False)
        return (np.sqrt(2) * left @ right).reshape(shape).astype(np.float32)

    def _near_zero(self, shape: tuple[int, ...], dtype: Any = None) -> np.ndarray:
        return self._rng.uniform(-self._final_range, self._final_range, shape).astype(np.float32)


class Stack:
    """Keras layers, one after another. Unlike keras.Sequential it may be empty, and it traces in half the time."""

    def __init__(self, input_shape: tuple[int, ...], layers: Sequence[Any]) -> None:
        self.layers = list(layers)
        self._shapes = [(None, *input_shape)]
        for layer in self.layers:
            layer.build(self._shapes[-1])
            self._shapes.append(tuple(layer.compute_output_shape(self._shapes[-1])))
        self.output_size: int = self._shapes[-1][-1] or 0
        self.variables = [weight.value for layer in self.layers for weight in layer.weights]
        self.trainable = [weight.value for layer in self.layers for weight in layer.trainable_weights]

    def __call__(self, values: tf.Tensor, training: bool = False) -> tf.Tensor:
        for layer in self.layers:
            batch_norm = isinstance(layer, keras.layers.BatchNormalization)
            values = layer.call(values, training=training) if batch_norm else layer.call(values)
        return values

    def to_numpy(self) -> list[Layer]:
        return [_to_numpy(layer) for layer in self.layers]

    def summary(self, name: str) -> str:
        lines = [f"{name}: input {self._shapes[0][1:]}"]
        for layer, shape in zip(self.layers, self._shapes[1:], strict=True):
            lines.append(f"  {_to_numpy(layer).kind:<12}{shape[1:]!s:<16}{layer.count_params():>10,} weights")
        return "\n".join(lines)


def _to_numpy(layer: Any) -> Layer:
    if isinstance(layer, keras.layers.Activation):
        return Layer(layer.activation.__name__)
    arrays = tuple(weight.value.numpy() for weight in layer.weights)
    if isinstance(layer, keras.layers.BatchNormalization):
        gain, bias, mean, variance = arrays
        gain = gain / np.sqrt(variance + np.float32(layer.epsilon))
        return Layer("affine", (gain, bias - mean * gain))
    if isinstance(layer, keras.layers.Conv2D):
        return Layer("conv", (*arrays, np.array(layer.strides[0])))
    kinds = {"Dense": "dense", "LayerNormalization": "layer_norm", "Flatten": "flatten"}
    return Layer(kinds[type(layer).__name__], arrays)


def normalise(observations: tf.Tensor, normaliser: Sequence[tf.Tensor]) -> tf.Tensor:
    mean, scale, limit = normaliser
    return tf.clip_by_value((tf.cast(observations, tf.float32) - mean) * scale, -limit, limit)
