"""The last layers of an actor under TRACKING, which leave no offset whatever their weights are.

    output = A (g(x) * e) + (B + W(x)) d

e are the errors, and d are MEMORY's distances of each signal from its leaky averages. The hidden layers see all of the
observation x, and give the gains: g, which is positive, and W. A and B are constant matrices. In a steady state d is
zero, so the output is zero only where e is (if A has full column rank), and the actuators keep moving until then.
"""

import math

import keras
import numpy as np

from d4pg.policy.parts import Absolute
from d4pg.policy.task import Task

_LEAST_GAIN = 0.25  # g goes up from here, so that integral action cannot vanish in part of the state space
_SCHEDULING = 0.1  # scheduled gains learn this much as fast as constant ones, or they fit chance and cause limit cycles


def has_tracking_output(task: Task) -> bool:
    """Whether the actor ends in `tracking_output`. Choices and whole numbers cannot make ever smaller moves."""
    return bool(task.tracked) and not isinstance(task.actions.map, Absolute)


def tracking_output(task: Task, features: keras.KerasTensor, hidden: keras.KerasTensor) -> keras.KerasTensor:
    """[batch, actions], which is zero until training changes it.

    Args:
        task: Its observations end in the fields "errors" and "memory".
        features: The actor's input, which is those observations normalised and joined.
        hidden: The last hidden layer's output.
    """
    layers, actions = keras.layers, task.actions.size
    error_count, distance_count = task.observer.width(["errors"]), task.observer.width(["memory"])
    errors, distances = features[:, -distance_count - error_count : -distance_count], features[:, -distance_count:]

    gains = layers.Dense(error_count + distance_count * actions, kernel_initializer="zeros")(hidden) * _SCHEDULING
    error_gains = layers.Activation("softplus")(gains[:, :error_count]) + _LEAST_GAIN
    constant_part = layers.Dense(actions, use_bias=False, kernel_initializer="zeros")(
        layers.Concatenate()([error_gains * errors, distances])
    )

    # W(x) d, with W's rows side by side. The sums are over the root of their length, so that they do not grow with it.
    products = gains[:, error_count:] * layers.Concatenate()([distances] * actions)
    summing = np.repeat(np.eye(actions, dtype=np.float32), distance_count, axis=0) / math.sqrt(distance_count)
    return constant_part + keras.ops.matmul(products, summing)
