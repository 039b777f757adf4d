"""Taking in a user's ACTOR_NETWORK or CRITIC_NETWORK. It must act as Keras runs it, or be refused."""

import contextlib
import random
import re
import weakref
from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf

from d4pg.errors import Refusal
from d4pg.networks.models import layers_in
from d4pg.policy.graph import Graph
from d4pg.user_code import find_callable

_TRIAL_ROWS = 9
_TOLERANCE = 1e-3  # of the outputs' size; float32 rounding in a deep network stays far below it

# By id, since Keras variables compare by value.
_weights_in_use: weakref.WeakValueDictionary[int, keras.Variable] = weakref.WeakValueDictionary()


def hidden_layers(setting: str, network: object, features: keras.KerasTensor, seed: int) -> keras.KerasTensor:
    """Calls the user's `network` (a function, its name, or a layer) on `features`. Returns its output, flattened.

    `setting` is the name that a refusal gives. `seed` fixes the first weights.
    """
    hidden = _call(setting, find_callable(network, setting), features, seed)
    if not isinstance(hidden, keras.KerasTensor) or len(hidden.shape) < 2:
        raise Refusal(f"{setting} returned {hidden!r:.80}. Return one Keras tensor: the last hidden layer's output.")
    try:
        model = keras.Model(features, keras.layers.Identity()(hidden))
    except ValueError:
        raise Refusal(f"{setting} must compute its result from the tensor that it is given.") from None
    if any(id(weight) in _weights_in_use for weight in model.weights):
        raise Refusal(f"{setting} uses layers that another network has. Make them inside the function.")
    _weights_in_use.update({id(weight): weight for weight in model.weights})
    for layer in layers_in(model):
        if layer.activity_regularizer is not None:
            raise Refusal(
                f"{setting} has an activity_regularizer on {type(layer).__name__}, which d4pg does not apply. "
                "Remove it, or use a kernel_regularizer."
            )
    return keras.layers.Flatten()(hidden) if len(hidden.shape) > 2 else hidden


def refuse_unless_equal(setting: str, model: keras.Model, graph: Graph) -> None:
    """Tries `model` and its translation on random inputs and weights, to catch any option that translation ignores.

    The model's regularisers and constraints are tried too. Its weights are put back afterwards.
    """
    rng, original = np.random.default_rng(0), model.get_weights()
    inputs = rng.standard_normal((_TRIAL_ROWS, *model.inputs[0].shape[1:]), np.float32)
    weights = [_perturbed(weight, rng) for weight in original]
    try:
        model.set_weights(weights)
        with tf.device("CPU"), np.errstate(all="ignore"):  # a GPU's matrix products are less exact
            expected, found = model(inputs, training=False).numpy(), graph.with_weights(weights)(inputs)
            for weight in model.trainable_weights:
                for rule in filter(None, (weight.regularizer, weight.constraint)):
                    rule(weight)
    except Exception as error:
        raise Refusal(
            f"{setting} raised {type(error).__name__} on a trial batch: {_briefly(error)}\n"
            "It must work on a batch of any size."
        ) from None
    finally:
        model.set_weights(original)
    # The median row decides, since a division by a value near zero can magnify one row's rounding.
    error_size, output_size = (np.median(np.abs(rows).max(-1)) for rows in (found - expected, expected))
    if not error_size <= _TOLERANCE * output_size:
        raise Refusal(
            f"{setting} gives other outputs in a policy file than in Keras, or outputs that are not finite. One of its "
            "layers has an option that a policy file cannot hold: remove the unusual ones."
        )


def _perturbed(weight: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Weights that start at zero or one would hide a difference. The noise shrinks as a layer's inputs grow."""
    size = 0.25 / np.sqrt(np.prod(weight.shape[:-1]))
    return weight + rng.uniform(-size, size, weight.shape).astype(np.float32)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Fixes the first weights of the layers that are made within it. Keras seeds them from Python's generator."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)


def _call(setting: str, function: Callable[..., object], features: keras.KerasTensor, seed: int) -> object:
    try:
        with seeded(seed):
            if isinstance(function, keras.layers.Layer):  # each network needs weights of its own
                function = type(function).from_config(function.get_config())
            return function(features)
    except Exception as error:
        raise Refusal(
            f"{setting} raised {type(error).__name__} on a Keras tensor of {features.shape}: {_briefly(error)}\n"
            "Make it a function of that one tensor, built from Keras layers."
        ) from None


def _briefly(error: Exception) -> str:
    """The first words of Keras's message, without its terminal colours."""
    return " ".join(re.sub(r"\x1b\[\d+m", "", str(error)).split()[:60])
