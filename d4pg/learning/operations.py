"""A graph's operations, in TensorFlow."""

from collections.abc import Callable

import tensorflow as tf


def _convolve(images: tf.Tensor, kernel: tf.Tensor, height: int, width: int, *moves: int) -> tf.Tensor:
    kernel = tf.reshape(kernel, (height, width, images.shape[-1], kernel.shape[-1]))
    return tf.nn.convolution(images, kernel, strides=moves[:2], dilations=moves[2:])


TENSORFLOW: dict[str, Callable[..., tf.Tensor]] = {
    **{"add": tf.add, "sub": tf.subtract, "mul": tf.multiply, "div": tf.divide, "min": tf.minimum, "max": tf.maximum},
    **{"tanh": tf.tanh, "exp": tf.exp, "log": tf.math.log, "sqrt": tf.sqrt, "round": tf.round},
    **{"relu": tf.nn.relu, "sigmoid": tf.sigmoid, "matmul": tf.matmul},
    "mean": lambda x: tf.reduce_mean(x, -1, keepdims=True),
    "argmax": lambda x: tf.cast(tf.argmax(x, -1), tf.float32)[..., None],
    "slice": lambda x, start, stop: x[..., start:stop],
    "concat": lambda x, y, axis: tf.concat([x, y], axis),
    "reshape": lambda x, *shape: tf.reshape(x, (-1, *shape)),
    "pad": lambda x, top, bottom, left, right: tf.pad(x, [(0, 0), (top, bottom), (left, right), (0, 0)]),
    "conv": _convolve,
    "max_pool": lambda x, *window: tf.nn.max_pool2d(x, window[:2], window[2:], "VALID"),
    "mean_pool": lambda x, *window: tf.nn.avg_pool2d(x, window[:2], window[2:], "VALID"),
}
