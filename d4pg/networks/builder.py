"""Building the Keras models that learners train. A user's network must act as Keras runs it, or is refused."""

import contextlib
import functools
import inspect
import random
import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from d4pg.errors import Refusal
from d4pg.networks.tracking import has_tracking_output, tracking_output
from d4pg.networks.translation import Layer, calls_in, layers_in, translate, walk
from d4pg.policy.graph import LAYER_NORM_EPSILON, Graph
from d4pg.policy.network import Normaliser
from d4pg.policy.task import Observer, Task
from d4pg.user_code import find_callable

_ENCODED_SIZE = 128  # the features that an image becomes
_SMALL_SIDE = 12  # pixels; an image is halved until it is this small
_PROJECTIONS, _QUADRATIC_FLOOR = 16, 0.01  # a quadratic unit is log(the mean square of its projections + the floor)
_MOST_WEIGHTS = 500_000_000

Tensor: TypeAlias = keras.KerasTensor
Tensors = dict[str, tf.Tensor]

_TRIAL_ROWS = 9
_TOLERANCE = 1e-3  # of the outputs' size; float32 rounding in a deep network stays far below it


class Block:
    """A Keras functional model with one output, as a learner uses it.

    `names` are its inputs' names in a policy file, and `setting` is the setting that a refusal blames. Unless it
    `needs_graph`, it may have layers that a policy file cannot hold.
    """

    def __init__(self, model: keras.Model, names: list[str], setting: str = "", needs_graph: bool = True) -> None:
        self.model = model
        self._graph: Graph | None = None
        with contextlib.nullcontext() if needs_graph else contextlib.suppress(Refusal):
            graph = translate(model, names, setting)
            if setting:  # it is the user's
                refuse_unless_equal(setting, model, graph.with_weights(model.get_weights()))
            self._graph = graph
        self.has_graph = self._graph is not None
        self.output_size: int = model.outputs[0].shape[-1]
        self.variables = [weight.value for weight in model.weights]
        self.trainable = [weight.value for weight in model.trainable_weights]
        self._regularised = [weight for weight in model.trainable_weights if weight.regularizer is not None]
        self._constrained = [weight for weight in model.trainable_weights if weight.constraint is not None]
        self.regularised = bool(self._regularised)

    def __call__(self, *inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        """[batch, ...] inputs to the output. Calling the layers directly traces in half the time of `model(inputs)`."""

        def perform(layer: Layer, args: tuple, kwargs: dict) -> tf.Tensor:
            if "training" not in inspect.signature(layer.call).parameters:
                kwargs.pop("training", None)
            return layer.call(*args, **kwargs)

        return walk(self.model, inputs, perform, training)[0]

    def penalty(self) -> tf.Tensor | float:
        """The sum of the weights' Keras regularisers, to add to this network's loss."""
        return sum((weight.regularizer(weight) for weight in self._regularised), 0.0)

    def constrain(self) -> None:
        """Applies the weights' Keras constraints. Call it after each optimiser step, as Keras does."""
        for weight in self._constrained:
            weight.assign(weight.constraint(weight))

    def to_graph(self) -> Graph:
        """The network with a copy of its present weights, in the form that runs without TensorFlow."""
        assert self._graph is not None
        return self._graph.with_weights([variable.numpy() for variable in self.variables])

    def load(self, graph: Graph, name: str) -> None:
        """Takes the weights of START_FROM's network of this `name`, which must have the same shapes."""
        ours, theirs = ([tuple(weight.shape) for weight in weights] for weights in (self.variables, graph.weights))
        if ours != theirs:
            raise Refusal(
                f"START_FROM's {name} has weights of {theirs!s:.200}, and this run's has {ours!s:.200}. "
                "Give the network settings that the policy was trained with."
            )
        for variable, value in zip(self.variables, graph.weights, strict=True):
            variable.assign(value)

    def differs_in_training(self) -> bool:
        """Whether any layer behaves otherwise under `training=True`."""
        kinds = ("Dropout", "GaussianNoise", "BatchNormalization")
        return any(kind in type(layer).__name__ for layer in layers_in(self.model) for kind in kinds)

    def summary(self, name: str) -> str:
        """A table of the layers, with their output shapes and weight counts."""
        lines = [f"{name}: input {', '.join(str(tensor.shape[1:]) for tensor in self.model.inputs)}"]
        for call in calls_in(self.model):
            count = call.layer.count_params() if isinstance(call.layer, keras.layers.Layer) else 0
            lines.append(f"  {type(call.layer).__name__:<20}{call.outputs[0].shape[1:]!s:<16}{count:>10,} weights")
        return "\n".join(lines)


class Builder:
    """Makes networks whose first weights all follow from `rng`.

    An output layer starts uniform within `final_range` of zero. Other kernels start orthogonal if `orthogonal`, and
    otherwise uniform within 1 / sqrt(inputs).
    """

    def __init__(self, rng: np.random.Generator, final_range: float, orthogonal: bool) -> None:
        self._rng, self._final_range, self._orthogonal = rng, final_range, orthogonal

    def trunk(self, observer: Observer, activation: str, norm: str | None = None, sizes: Sequence[int] = ()) -> Block:
        """What actor and critic share: from the actor's observation fields to one vector of features.

        Each image is encoded, ending in `norm` and `activation`. The other fields are joined on, and tanh layers of
        `sizes` follow.
        """
        with our_keras_settings():
            inputs = {name: keras.Input(shape) for name, shape in observer.shapes(observer.for_actor).items()}
            parts = [self._encode(x, activation, norm) if name in observer.cameras else x for name, x in inputs.items()]
            features = keras.layers.Concatenate()(parts) if len(parts) > 1 else keras.layers.Identity()(parts[0])
            return Block(keras.Model(list(inputs.values()), self._hidden(features, sizes, "tanh")), list(inputs))

    def actor(self, task: Task, body: object, inputs: int, activation: str, norm: str | None = None) -> Block:
        """The `head` that gives the task's actions. Under TRACKING it ends in layers that leave no offset."""
        last = functools.partial(tracking_output, task) if has_tracking_output(task) else None
        return self.head("ACTOR_NETWORK", body, inputs, task.actions.size, activation, norm, last)

    def head(
        self,
        setting: str,
        body: object,
        inputs: int,
        outputs: int,
        activation: str,
        norm: str | None = None,
        last: Callable[[Tensor, Tensor], Tensor] | None = None,
        quadratic_units: int = 0,
        needs_graph: bool = True,
    ) -> Block:
        """An actor or a critic, from [batch, inputs] to [batch, outputs]: `body`, and then a linear layer.

        `body` is the value of `setting`: the user's function, or the widths of layers with `norm` and `activation`.
        `last` replaces the linear layer, and takes the input and the output of `body`.
        `quadratic_units` are added to the first and the last of a list of widths; see `_quadratic`.
        """
        with our_keras_settings():
            features = keras.Input((inputs,))
            if isinstance(body, tuple | list) and quadratic_units:
                quadratic, join = self._quadratic(features, quadratic_units), keras.layers.Concatenate
                hidden = join()([self._hidden(features, body[:1], activation, norm), quadratic])
                if body[1:]:
                    later_norm = None if norm == "layer" else norm
                    hidden = join()([self._hidden(hidden, body[1:], activation, later_norm), quadratic])
            elif isinstance(body, tuple | list):
                hidden = self._hidden(features, body, activation, norm)
            else:
                hidden = hidden_layers(setting, body, features, seed=int(self._rng.integers(2**31)))
            final = keras.layers.Dense(outputs, kernel_initializer=self._near_zero, bias_initializer=self._near_zero)
            model = keras.Model(features, last(features, hidden) if last else final(hidden))
            if model.count_params() > _MOST_WEIGHTS:
                raise Refusal(f"{setting} has {model.count_params():,} weights. Give it at most {_MOST_WEIGHTS:,}.")
            return Block(model, ["features"], "" if isinstance(body, tuple | list) else setting, needs_graph)

    def lstm(self, inputs: int, size: int) -> keras.layers.LSTMCell:
        """A cell of `size` units, for `inputs` features."""
        with our_keras_settings():
            cell = keras.layers.LSTMCell(size, kernel_initializer=self._initial, recurrent_initializer=self._initial)
            cell.build((None, inputs))
        return cell

    def _hidden(self, x: Tensor, sizes: Sequence[int], activation: str, norm: str | None = None) -> Tensor:
        """Dense layers of these sizes. `norm` is "batch" to normalise every layer, or "layer" for the first alone."""
        for position, size in enumerate(sizes):
            x = keras.layers.Dense(size, kernel_initializer=self._initial)(x)
            if norm == "batch":
                x = keras.layers.BatchNormalization()(x)
            elif norm == "layer" and position == 0:
                x = keras.layers.LayerNormalization(epsilon=LAYER_NORM_EPSILON)(x)
            x = _activate(x, activation)
        return x

    def _quadratic(self, x: Tensor, units: int) -> Tensor:
        """[batch, units]: each unit is the logarithm of a learnt quadratic form of `x`.

        Near a set-point the cost to go is quadratic in the state and the action, and a focused support asks for its
        logarithm. Ordinary layers can only approximate that, and least well where the policy ends up.
        """
        projections = keras.layers.Dense(_PROJECTIONS * units, kernel_initializer=self._initial)(x)
        # A product with this matrix takes the means several times as fast as XLA's reduction does.
        averaging = np.tile(np.eye(units, dtype=np.float32), (_PROJECTIONS, 1)) / _PROJECTIONS
        return keras.ops.log(keras.ops.matmul(keras.ops.square(projections), averaging) + _QUADRATIC_FLOOR)

    def _encode(self, x: Tensor, activation: str, norm: str | None) -> Tensor:
        """An image encoder: strided convolutions until the image is small, at least two in all, then a dense layer."""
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
        """The Keras initialiser of hidden kernels."""
        inputs, outputs = int(np.prod(shape[:-1])), shape[-1]
        if not self._orthogonal:
            return (self._rng.uniform(-1, 1, shape) / np.sqrt(inputs)).astype(np.float32)
        left, _, right = np.linalg.svd(self._rng.standard_normal((inputs, outputs)), full_matrices=False)
        return (np.sqrt(2) * left @ right).reshape(shape).astype(np.float32)

    def _near_zero(self, shape: tuple[int, ...], dtype: object = None) -> np.ndarray:
        return self._rng.uniform(-self._final_range, self._final_range, shape).astype(np.float32)


def _activate(x: Tensor, activation: str) -> Tensor:
    if activation in ("silu", "swish"):
        # TensorFlow's own SiLU registers a gradient that keeps each traced graph for the life of the process.
        return x * keras.ops.sigmoid(x)
    return keras.layers.Activation(activation)(x)


@contextlib.contextmanager
def our_keras_settings() -> Iterator[None]:
    """Builds in float32 with channels last, whatever the user's keras.json or script has chosen."""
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
    """Each field becomes clip((x - mean) * scale, -limit, limit). Fields that have no normaliser stay as they are."""
    return observations | {
        name: tf.clip_by_value((tf.cast(observations[name], tf.float32) - mean) * scale, -limit, limit)
        for name, (mean, scale, limit) in normalisers.items()
        if name in observations
    }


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
