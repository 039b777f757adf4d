"""Walking a Keras functional model: to call it inside a compiled update, and to make a policy file's graph of it.

A new kind of layer is one row of `_LAYERS`. A row takes the layer, the symbols of its weights in Keras's order, and its
input, and returns its output.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import keras
import numpy as np

from d4pg.errors import Refusal
from d4pg.policy import graph
from d4pg.policy.graph import Graph, Operand, Symbol, apply, join, trace

Layer = Any  # a Keras layer, or an operation such as the one that `x + y` makes


class Call(NamedTuple):
    """One use of a layer in a model. The arguments and the outputs hold symbolic Keras tensors."""

    layer: Layer
    args: tuple
    kwargs: dict
    outputs: list


def calls_in(model: keras.Model) -> list[Call]:
    """The model's calls, each after those whose outputs it needs."""
    computed = {id(tensor) for tensor in model.inputs}
    calls = []
    wanted = list(model.outputs)
    while wanted:
        tensor = wanted[-1]
        if id(tensor) in computed:
            wanted.pop()
            continue
        # Keras has no public way to ask which call made a tensor. That is why setup.cfg caps its version.
        layer, call_index, _ = tensor._keras_history
        node = layer._inbound_nodes[call_index]
        if missing := [needed for needed in node.input_tensors if id(needed) not in computed]:
            wanted += missing
        else:
            calls.append(Call(layer, node.arguments.args, node.arguments.kwargs, node.outputs))
            computed.update(map(id, node.outputs))
    return calls


def layers_in(model: keras.Model) -> Iterator[keras.layers.Layer]:
    """Every layer, including nested models and their layers."""
    for layer in model.layers:
        yield layer
        if isinstance(layer, keras.Model):
            yield from layers_in(layer)


def walk(
    model: keras.Model, inputs: Sequence[object], perform: Callable[[Layer, tuple, dict], object], training: bool
) -> list:
    """Runs a model on values of any type, with `perform(layer, args, kwargs)` in place of each layer's call.

    Nested models are walked too. A layer's kwargs always hold "training": as in Keras, that is the value that the
    model's author gave the layer or a model around it, and otherwise `training`. Returns the outputs, flattened.
    """
    values = {id(tensor): value for tensor, value in zip(model.inputs, inputs, strict=True)}

    def value_of(argument: object) -> object:
        return values[id(argument)] if isinstance(argument, keras.KerasTensor) else argument

    for call in calls_in(model):
        args, kwargs = keras.tree.map_structure(value_of, (call.args, call.kwargs))
        if isinstance(call.layer, keras.layers.Layer):
            if not args and "inputs" in kwargs:
                args = (kwargs.pop("inputs"),)
            if kwargs.get("training") is None:
                kwargs["training"] = training
        if _is_plain_model(call.layer) and not has_extra_arguments(args, kwargs):
            results = walk(call.layer, keras.tree.flatten(args[0]), perform, kwargs["training"])
        else:
            results = keras.tree.flatten(perform(call.layer, args, kwargs))  # a layer may have several outputs
        values.update(zip(map(id, call.outputs), results, strict=True))
    return [values[id(tensor)] for tensor in model.outputs]


def has_extra_arguments(args: tuple, kwargs: dict) -> bool:
    """Whether a layer is called with more than its input and `training`, such as with a mask."""
    extras = [args[1:], [value for name, value in kwargs.items() if name != "training"]]
    return any(extra is not None for extra in keras.tree.flatten(extras))


def _is_plain_model(layer: Layer) -> bool:
    """A functional or sequential model does nothing but call its layers, unless a subclass overrides `call`."""
    return isinstance(layer, keras.Model) and type(layer).call.__module__.startswith("keras.")


_NEVER_THE_LARGEST = -1e30  # what max pooling pads with
_TRIAL_INPUTS = np.linspace(-8, 8, 33, dtype=np.float32)[None]

Weights = list[Symbol]


class _Unsupported(Exception):
    """A known layer, with an option that a graph cannot express."""


def translate(model: keras.Model, names: list[str], setting: str) -> Graph:
    """The graph of `model` in inference, with inputs of these `names`. Raises a Refusal that blames `setting`."""
    weights = model.weights

    def forward(inputs: dict[str, Symbol], symbols: Weights) -> list[Symbol]:
        symbol_of = {id(weight): symbol for weight, symbol in zip(weights, symbols, strict=True)}

        def perform(layer: Layer, args: tuple, kwargs: dict) -> Symbol:
            kind = type(layer).__name__
            is_layer = isinstance(layer, keras.layers.Layer)
            # A nested model comes here only with an extra argument, which the check of its options names.
            is_known = kind in (_LAYERS if is_layer else _OPERATIONS) or isinstance(layer, keras.Model)
            if not (is_known and type(layer).__module__.startswith("keras.")):
                raise Refusal(
                    f"{setting} uses {kind}, which a policy file cannot hold. Build it from these layers: "
                    f"{', '.join(sorted(_LAYERS))}; and from +, -, *, / and slices of the last axis."
                )
            try:
                if not is_layer:
                    return _OPERATIONS[kind](layer, *args, *kwargs.values())
                _check_common_options(layer, args, kwargs)
                return _LAYERS[kind](layer, [symbol_of[id(weight)] for weight in layer.weights], args[0])
            except Exception as error:  # an argument that a row does not expect can fail in any way
                raise Refusal(f"{setting} uses {kind} in a way that a policy file cannot hold: {error}.") from None

        return walk(model, list(inputs.values()), perform, training=False)

    shapes = {name: tuple(tensor.shape[1:]) for name, tensor in zip(names, model.inputs, strict=True)}
    return trace(forward, shapes, [weight.value.numpy() for weight in weights])


def _check_common_options(layer: Layer, args: tuple, kwargs: dict) -> None:
    if has_extra_arguments(args, kwargs):
        raise _Unsupported("it is called with a mask or another extra argument. Give it only its input")
    if kwargs["training"]:
        raise _Unsupported("it is called with training=True, and a policy acts in inference. Remove that")
    if layer.dtype_policy.name != "float32":
        raise _Unsupported(f"its dtype is {layer.dtype_policy.name}. Use float32")
    if getattr(layer, "lora_enabled", False):
        raise _Unsupported("it has lora_rank. Remove that")
    if getattr(layer, "data_format", "channels_last") != "channels_last":
        raise _Unsupported("its channels come first. Remove data_format")


def _activated(layer: Layer, x: Symbol) -> Symbol:
    """Applies the layer's `activation`, which may be a function or a layer."""
    activation = layer.activation
    name = getattr(activation, "__name__", type(activation).__name__).replace("swish", "silu")
    is_stock = activation.__module__.startswith(("keras.", "tensorflow."))
    if is_stock and name in _LAYERS and not activation.weights:
        return _LAYERS[name](activation, [], x)
    if not (is_stock and name in graph.ACTIVATIONS):
        raise _Unsupported(f"its activation is {name}. Name one of {', '.join(graph.ACTIVATIONS)}")
    ours = graph.ACTIVATIONS[name]
    # A namesake may have other defaults: keras.ops.gelu is an approximation, and keras.activations.gelu is not.
    if activation is not keras.activations.get(name):
        theirs = activation(keras.ops.convert_to_tensor(_TRIAL_INPUTS))
        if not np.allclose(theirs, np.asarray(ours(_TRIAL_INPUTS)), rtol=0, atol=1e-5):
            raise _Unsupported(f'its activation differs from Keras\'s own {name}. Write activation="{name}"')
    return ours(x)


def _biased(layer: Layer, weights: Weights, x: Symbol) -> Symbol:
    return _activated(layer, x + weights[1] if layer.use_bias else x)


def _gain_and_bias(layer: Layer, weights: Weights, x: Symbol) -> Symbol:
    x = x * weights[0] if layer.scale else x
    return x + weights[int(layer.scale)] if layer.center else x


def _count_last_axes(axes: int | list[int] | None, x: Symbol) -> int:
    """The number of `axes`, which must be the last ones of `x`."""
    if axes is None:
        raise _Unsupported("its axis is None, which spans the batch. Use the last")
    found = sorted(axis % len(x.shape) for axis in np.ravel(axes))
    if found != list(range(len(x.shape) - len(found), len(x.shape))) or 0 in found:
        raise _Unsupported(f"its axis is {axes}. Use the last")
    return len(found)


def _layer_norm(layer: Layer, weights: Weights, x: Symbol) -> Symbol:
    if getattr(layer, "rms_scaling", False):
        raise _Unsupported("it has rms_scaling. Remove that")
    return _gain_and_bias(layer, weights, graph.standardise(x, layer.epsilon, _count_last_axes(layer.axis, x)))


def _batch_norm(layer: Layer, weights: Weights, x: Symbol) -> Symbol:
    _count_last_axes(layer.axis, x)
    mean, variance = weights[layer.scale + layer.center :][:2]
    return _gain_and_bias(layer, weights, (x - mean) / apply("sqrt", variance + layer.epsilon))


def _as_images(function: Callable[[Layer, Weights, Symbol], Symbol]) -> Callable[[Layer, Weights, Symbol], Symbol]:
    """Lets a row written for 2D layers serve 1D ones, by treating a sequence as an image of one row."""

    def lifted(layer: Layer, weights: Weights, x: Symbol) -> Symbol:
        if getattr(layer, "groups", 1) != 1:
            raise _Unsupported("it has groups. Remove that")
        if len(x.shape) == 4:
            return function(layer, weights, x)
        result = function(layer, weights, apply("reshape", x, 1, *x.shape[1:]))
        return apply("reshape", result, *result.shape[2:])

    return lifted


def _for_two_axes(values: tuple[int, ...] | int, layer: Layer) -> tuple[int, ...]:
    """A size or stride for (height, width). A 1D layer, as its name shows, gets 1 for the height."""
    rank = int(type(layer).__name__[-2])
    return (1,) * (2 - rank) + tuple(np.broadcast_to(values, rank).tolist())


def _margins(padding: str, x: Symbol, window: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """The zeros that Keras's `padding` adds at the top, bottom, left and right."""
    if padding != "same":
        return 0, 0, (window[1] - 1) * (padding == "causal"), 0
    totals = [
        max(0, (-(-side // step) - 1) * step + size - side)
        for side, size, step in zip(x.shape[1:3], window, strides, strict=True)
    ]
    return tuple(margin for total in totals for margin in (total // 2, total - total // 2))


def _convolution(layer: Layer, weights: Weights, x: Symbol) -> Symbol:
    size, strides, dilation = (
        _for_two_axes(option, layer) for option in (layer.kernel_size, layer.strides, layer.dilation_rate)
    )
    margins = _margins(layer.padding, x, tuple((k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)), strides)
    x = apply("pad", x, *margins) if any(margins) else x
    return _biased(layer, weights, apply("conv", x, weights[0], *size, *strides, *dilation))


def _pooling(operation: str, layer: Layer, weights: Weights, x: Symbol) -> Symbol:
    window = (*_for_two_axes(layer.pool_size, layer), *_for_two_axes(layer.strides, layer))
    margins = _margins(layer.padding, x, window[:2], window[2:])
    if not any(margins):
        return apply(operation, x, *window)
    inside = apply("pad", np.ones((1, *x.shape[1:3], 1)), *margins)
    padded = apply("pad", x, *margins)
    if operation == "max_pool":
        return apply(operation, padded + (1 - inside) * _NEVER_THE_LARGEST, *window)
    # As in Keras, the padding does not count towards the mean.
    return apply(operation, padded, *window) / apply(operation, inside, *window)


def _global_pooling(operation: str, layer: Layer, weights: Weights, x: Symbol) -> Symbol:
    pooled = _as_images(lambda _, __, images: apply(operation, images, *images.shape[1:3], 1, 1))(layer, weights, x)
    return pooled if layer.keepdims else graph.flatten(pooled)


def _merge(operation: str, layer: Layer, weights: Weights, parts: list[Symbol]) -> Symbol:
    if len({len(part.shape) for part in parts if isinstance(part, Symbol)}) > 1:
        raise _Unsupported("its inputs differ in rank. Reshape them first")
    return reduce(lambda x, y: apply(operation, x, y), parts)


def _relu(layer: Layer, x: Symbol) -> Symbol:
    if getattr(layer, "threshold", 0):
        raise _Unsupported("it has a threshold. Remove that")
    x = graph.leaky_relu(x, layer.negative_slope) if layer.negative_slope else apply("relu", x)
    return x if layer.max_value is None else apply("min", x, layer.max_value)


def _reshaped(x: Symbol, shape: tuple[int, ...]) -> Symbol:
    known = math.prod(size for size in shape if size != -1)
    return apply("reshape", x, *(math.prod(x.shape) // known if size == -1 else size for size in shape))


def _sliced(layer: Layer, x: Symbol, key: object) -> Symbol:
    """`x[key]`, where the key takes all of every axis but the last."""
    *others, last = key if isinstance(key, tuple) else (key,)
    reaches_the_end = Ellipsis in others or len(others) == len(x.shape) - 1
    whole = all(other in (Ellipsis, slice(None)) for other in others)
    if not (reaches_the_end and whole and isinstance(last, slice) and last.step in (None, 1)):
        raise _Unsupported("only a range of the last axis can be taken, as in x[:, 2:5]")
    return apply("slice", x, *last.indices(x.shape[-1])[:2])


def _softmax(layer: Layer, x: Symbol) -> Symbol:
    if _count_last_axes(layer.axis, x) != 1:
        raise _Unsupported("it has several axes. Use the last")
    return graph.ACTIVATIONS["softmax"](x)


def _activation(name: str, layer: Layer, x: Symbol) -> Symbol:
    return graph.ACTIVATIONS[name](x)


def _arithmetic(operation: str, layer: Layer, x: Operand, y: Operand) -> Symbol:
    return _merge(operation, layer, [], [x, y])  # type: ignore[list-item]


# Keras's name for a merging layer or an operator, and the graph's.
_ELEMENTWISE = {"Add": "add", "Subtract": "sub", "Multiply": "mul", "Maximum": "max", "Minimum": "min"}
_LAYERS: dict[str, Callable[..., Symbol]] = {
    "Dense": lambda layer, weights, x: _biased(layer, weights, x @ weights[0]),
    **dict.fromkeys(("Conv1D", "Conv2D"), _as_images(_convolution)),
    **dict.fromkeys(("MaxPooling1D", "MaxPooling2D"), _as_images(partial(_pooling, "max_pool"))),
    **dict.fromkeys(("AveragePooling1D", "AveragePooling2D"), _as_images(partial(_pooling, "mean_pool"))),
    **dict.fromkeys(("GlobalMaxPooling1D", "GlobalMaxPooling2D"), partial(_global_pooling, "max_pool")),
    **dict.fromkeys(("GlobalAveragePooling1D", "GlobalAveragePooling2D"), partial(_global_pooling, "mean_pool")),
    "LayerNormalization": _layer_norm,
    "BatchNormalization": _batch_norm,
    # These do nothing in inference.
    **dict.fromkeys(
        ("Dropout", "SpatialDropout1D", "SpatialDropout2D", "GaussianNoise", "Identity"), lambda _, __, x: x
    ),
    **{kind: partial(_merge, operation) for kind, operation in _ELEMENTWISE.items()},
    "Average": lambda layer, weights, parts: _merge("add", layer, weights, parts) / float(len(parts)),
    "Concatenate": lambda layer, _, parts: join(parts, layer.axis),
    "Reshape": lambda layer, _, x: _reshaped(x, layer.target_shape),
    "Flatten": lambda _, __, x: graph.flatten(x),
    "Activation": lambda layer, _, x: _activated(layer, x),
    "ReLU": lambda layer, _, x: _relu(layer, x),
    "LeakyReLU": lambda layer, _, x: graph.leaky_relu(x, layer.negative_slope),
    "PReLU": lambda _, weights, x: graph.leaky_relu(x, weights[0]),
    "ELU": lambda layer, _, x: graph.elu(x, layer.alpha),
    "Softmax": lambda layer, _, x: _softmax(layer, x),
}
# What operators and the functions of keras.ops and keras.activations leave in a model.
_OPERATIONS: dict[str, Callable[..., Symbol]] = {
    **{kind: partial(_arithmetic, operation) for kind, operation in _ELEMENTWISE.items()},
    **dict.fromkeys(("Divide", "TrueDivide"), partial(_arithmetic, "div")),
    **{name.title().replace("_", ""): partial(_activation, name) for name in graph.ACTIVATIONS},
    "ReLU": _relu,
    "LeakyRelu": lambda layer, x: graph.leaky_relu(x, layer.negative_slope),
    "Elu": lambda layer, x: graph.elu(x, layer.alpha),
    "Gelu": lambda layer, x: graph.gelu(x, layer.approximate),
    "Softmax": _softmax,
    "Negative": lambda _, x: -x,
    "Log": lambda _, x: apply("log", x),
    "Matmul": lambda _, x, matrix: apply("matmul", x, matrix),
    "Square": lambda _, x: x * x,
    **dict.fromkeys(("Abs", "Absolute"), lambda _, x: np.abs(x)),
    "Concatenate": lambda layer, parts: join(parts, layer.axis),
    "GetItem": _sliced,
}
