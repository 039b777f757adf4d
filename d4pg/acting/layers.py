"""The layers of our networks, in NumPy. Each has a twin in Keras."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

LAYER_NORM_EPSILON = 1e-5


class Layer(NamedTuple):
    kind: str
    arrays: tuple[np.ndarray, ...] = ()


def _convolve(images: np.ndarray, kernel: np.ndarray, bias: np.ndarray, stride: np.ndarray) -> np.ndarray:
    windows = np.lib.stride_tricks.sliding_window_view(images, kernel.shape[:2], (1, 2))
    patches = windows[:, :: int(stride), :: int(stride)].transpose(0, 1, 2, 4, 5, 3)
    flat = patches.reshape(-1, kernel[..., 0].size) @ kernel.reshape(-1, len(bias))
    return flat.reshape(*patches.shape[:3], -1) + bias


def _layer_norm(values: np.ndarray, gain: np.ndarray, bias: np.ndarray) -> np.ndarray:
    size = len(gain)  # NumPy's mean() takes several times as long as sum(), and this runs at every step
    centred = values - values.sum(-1, keepdims=True) / size
    return centred / np.sqrt(np.square(centred).sum(-1, keepdims=True) / size + LAYER_NORM_EPSILON) * gain + bias


FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "dense": lambda values, kernel, bias: values @ kernel + bias,
    "conv": _convolve,
    "layer_norm": _layer_norm,
    "affine": lambda values, gain, bias: values * gain + bias,  # batch norm, once trained
    "relu": lambda values: np.maximum(values, 0),
    "silu": lambda values: values * _sigmoid(values),
    "tanh": np.tanh,
    "flatten": lambda values: values.reshape(len(values), -1),
}


def apply(layers: Sequence[Layer], values: np.ndarray) -> np.ndarray:
    for kind, arrays in layers:
        values = FUNCTIONS[kind](values, *arrays)
    return values


def lstm(arrays: Sequence[np.ndarray], values: np.ndarray, memory: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One step. `memory` is the output and the cell state, side by side."""
    kernel, recurrent_kernel, bias = arrays
    output, cell = np.split(memory, 2, -1)
    let_in, keep, candidate, let_out = np.split(values @ kernel + output @ recurrent_kernel + bias, 4, -1)
    cell = _sigmoid(keep) * cell + _sigmoid(let_in) * np.tanh(candidate)
    output = _sigmoid(let_out) * np.tanh(cell)
    return output, np.concatenate([output, cell], -1)


def _sigmoid(values: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * values)


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)
