"""A graph's operations, the action heads and the action map in TensorFlow, so that a loss can depend on them."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from d4pg.policy.actions import MASKED_LOGIT, Actions
from d4pg.policy.graph import trace
from d4pg.policy.task import Task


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


class Heads:
    """Reads an actor's outputs, [..., columns]: a column for each continuous number and for each option of a choice.

    Attributes:
        continuous: [columns], 1 for a continuous column and 0 for an option.
        choice_of: [columns], the index of the choice that an option belongs to, and -1 for a continuous column.
    """

    def __init__(self, actions: Actions) -> None:
        self.continuous, self.has_choices = actions.is_continuous.astype(np.float32), bool(actions.choices)
        self.has_continuous = bool(self.continuous.any())
        self._is_one_choice = actions.choices == [slice(0, actions.size)]
        # So that all choices are worked on at once, a table has a row of column numbers for each. Short rows are padded
        # with a column past the last, which is never chosen. `_places` says where each column lies in the flat table.
        widest = max([1, *(group.stop - group.start for group in actions.choices)])
        self._table = np.full((len(actions.choices), widest), actions.size)
        self._places, self.choice_of = np.zeros(actions.size, int), np.full(actions.size, -1)
        for row, group in enumerate(actions.choices):
            columns = np.arange(group.start, group.stop)
            self._table[row, : len(columns)], self.choice_of[group] = columns, row
            self._places[group] = row * widest + np.arange(len(columns))

    def masked(self, outputs: tf.Tensor, observations: dict[str, tf.Tensor]) -> tf.Tensor:
        """`outputs`, with a very low logit for each option that the observations' mask forbids."""
        return tf.where(observations["mask"], outputs, MASKED_LOGIT) if self.has_choices else outputs

    def greedy(self, outputs: tf.Tensor) -> tf.Tensor:
        """A deterministic actor's action: tanh of each continuous column, and each choice's best option as one-hot."""
        if not self.has_choices:
            return tf.tanh(outputs)
        rows = self.by_choice(outputs)
        chosen = self._by_column(tf.one_hot(tf.argmax(rows, -1), rows.shape[-1]))
        return tf.where(self.continuous > 0, tf.tanh(outputs), chosen) if self.has_continuous else chosen

    def log_chances(self, outputs: tf.Tensor) -> tf.Tensor:
        """The log-softmax of each option within its choice, and zero in the continuous columns."""
        return self._by_column(tf.nn.log_softmax(self.by_choice(outputs))) * (1 - self.continuous)

    def continuous_columns(self, values: tf.Tensor) -> tf.Tensor:
        """[..., columns] to [..., continuous columns]."""
        return tf.gather(values, np.flatnonzero(self.continuous), axis=-1) if self.has_choices else values

    def by_choice(self, values: tf.Tensor) -> tf.Tensor:
        """[..., columns] to [..., choices, options]. Padding is lower than even a forbidden option's logit."""
        if self._is_one_choice:
            return values[..., None, :]
        padding = 2 * MASKED_LOGIT * tf.ones_like(values[..., :1])
        return tf.gather(tf.concat([values, padding], -1), self._table, axis=-1)

    def _by_column(self, rows: tf.Tensor) -> tf.Tensor:
        """The inverse of `by_choice`. What it puts in the continuous columns has no meaning."""
        flat = tf.reshape(rows, (*rows.shape[:-2], -1))
        return flat if self._is_one_choice else tf.gather(flat, self._places, axis=-1)


class DifferentiableActionMap:
    def __init__(self, task: Task) -> None:
        observer = task.observer
        self._fields = [name for name in observer.fields if name not in observer.cameras and name != "mask"]
        shapes = {"actions": (task.actions.size,), **observer.shapes(self._fields)}
        self._graph = trace(lambda inputs, _: [task.actions.map(inputs["actions"], inputs)], shapes)

    def __call__(self, actions: tf.Tensor, observations: dict[str, tf.Tensor]) -> tf.Tensor:
        """From a network's [batch, columns] actions to the plant's, in half ranges. Observations are not normalised."""
        return self._graph.run(TENSORFLOW, [actions, *(observations[name] for name in self._fields)])[0]
