"""From a Keras model to a graph. A new kind of layer is one row of `_LAYERS`."""

import functools
import math
from collections.abc import Callable

import keras
import numpy as np

from d4pg.errors import Refusal
from d4pg.learning.models import Layer, walk
from d4pg.policy import layers
from d4pg.policy.graph import Graph, Operand, Symbol, apply, join, trace

_NEVER_THE_LARGEST = -1e30

Weights = list[Symbol]


class _Unsupported(Exception):
    """A known layer, with an option that a graph cannot express."""


def translate(model: keras.Model, names: list[str], setting: str) -> Graph:
    """`names` are its inputs'. `setting` is what a refusal blames."""
    weights = model.weights

    def forward(inputs: dict[str, Symbol], symbols: Weights) -> list[Symbol]:
        symbol_of = {id(weight): symbol for weight, symbol in zip(weights, symbols, strict=True)}

        def perform(layer: Layer, args: tuple, kwargs: dict) -> Symbol:
            kind, is_layer = type(layer).__name__, isinstance(layer, keras.layers.Layer)
            table = _LAYERS if is_layer else _OPERATIONS
            if kind not in table or not type(layer).__module__.startswith("keras."):
                raise Refusal(
                    f"{setting} uses {kind}, which a policy file cannot hold. Build it from these layers: "
                    f"{', '.join(sorted(_LAYERS))}; and from +, -, *, / and slices of the last axis."
                )
            try:
                if is_layer:
                    return table[kind](
                        layer, [symbol_of[id(weight)] for weight in layer.weights], *args[:1] or [kwargs["inputs"]]
                    )
                return table[kind](layer, *args, *kwargs.values())
            except (_Unsupported, ValueError) as error:
                raise Refusal(f"{setting} uses {kind} in a way that a policy file cannot hold: {error}.") from None

        return [walk(model, list(inputs.values()), perform)]

    shapes = {name: tuple(tensor.shape[1:]) for name, tensor in zip(names, model.inputs, strict=True)}
    return trace(forward, shapes, [weight.value.numpy() for weight in weights])


def _activated(layer: Layer, x: Symbol) -> Symbol:
    activation = layer.activation
    if isinstance(activation, keras.layers.Layer) and type(activation).__name__ in _LAYERS and not activation.weights:
        return _LAYERS[type(activation).__name__](activation, [], x)
    name = getattr(activation, "__name__", type(activation).__name__).replace("swish", "silu")
    if name not in layers.ACTIVATIONS or not activation.__module__.startswith(("keras.", "tensorflow.")):
        raise _Unsupported(f"its activation is {name}. Name one of {', '.join(layers.ACTIVATIONS)}")
    return layers.ACTIVATIONS[name](x)


def _biased(layer: Layer, weights: Weights, x: Symbol) -> Symbol:
    return _activated(layer, x + weights[1] if layer.use_bias else x)


def _gain_and_bias(layer: Layer, weights: Weights, x: Symbol) -> Symbol:
    x = x * weights[0] if layer.scale else x
    return x + weights[int(layer.scale)] if layer.center else x


def _trailing(axes: int | list[int], x: Symbol) -> int:
    """How many axes these are, which must be the last ones."""
    found = sorted(axis % len(x.shape) for axis in np.ravel(axes))
    if found != list(range(len(x.shape) - len(found), len(x.shape))) or 0 in found:
        raise _Unsupported(f"its axis is {axes}. Use the last")
    return len(found)


def _layer_norm(layer: Layer, weights: Weights, x: Symbol) -> Symbol:
    if getattr(layer, "rms_scaling", False):
        raise _Unsupported("it has rms_scaling. Remove that")
    return _gain_and_bias(layer, weights, layers.standardise(x, layer.epsilon, _trailing(layer.axis, x)))


def _batch_norm(layer: Layer, weights: Weights, x: Symbol) -> Symbol:
    _trailing(layer.axis, x)
    mean, variance = weights[layer.scale + layer.center :][:2]
    return _gain_and_bias(layer, weights, (x - mean) / apply("sqrt", variance + layer.epsilon))


def _as_images(function: Callable[[Layer, Weights, Symbol], Symbol]) -> Callable[[Layer, Weights, Symbol], Symbol]:
    """A layer over one axis is the same layer on an image of one row."""

    def lifted(layer: Layer, weights: Weights, x: Symbol) -> Symbol:
        if layer.data_format != "channels_last" or getattr(layer, "groups", 1) != 1:
            raise _Unsupported("it has groups, or its channels first. Remove that")
        if len(x.shape) == 4:
            return function(layer, weights, x)
        result = function(layer, weights, apply("reshape", x, 1, *x.shape[1:]))
        return apply("reshape", result, *result.shape[2:])

    return lifted


def _pair(values: tuple[int, ...] | int, layer: Layer) -> tuple[int, ...]:
    rank = int(type(layer).__name__[-2])
    return (1,) * (2 - rank) + tuple(np.broadcast_to(values, rank).tolist())


def _margins(padding: str, x: Symbol, window: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """Top, bottom, left and right."""
    if padding != "same":
        return 0, 0, (window[1] - 1) * (padding == "causal"), 0
    totals = [
        max(0, (-(-side // step) - 1) * step + size - side)
        for side, size, step in zip(x.shape[1:3], window, strides, strict=True)
    ]
    return tuple(margin for total in totals for margin in (total // 2, total - total // 2))


def _convolution(layer: Layer, weights: Weights, x: Symbol) -> Symbol:
    size, strides, dilation = (_pair(own, layer) for own in (layer.kernel_size, layer.strides, layer.dilation_rate))
    margins = _margins(layer.padding, x, tuple((k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)), strides)
    x = apply("pad", x, *margins) if any(margins) else x
    return _biased(layer, weights, apply("conv", x, weights[0], *size, *strides, *dilation))


def _pooling(operation: str, layer: Layer, weights: Weights, x: Symbol) -> Symbol:
    window = (*_pair(layer.pool_size, layer), *_pair(layer.strides, layer))
    margins = _margins(layer.padding, x, window[:2], window[2:])
    if not any(margins):
        return apply(operation, x, *window)
    inside, padded = apply("pad", np.ones((1, *x.shape[1:3], 1)), *margins), apply("pad", x, *margins)
    if operation == "max_pool":
        return apply(operation, padded + (1 - inside) * _NEVER_THE_LARGEST, *window)
    return apply(operation, padded, *window) / apply(operation, inside, *window)


def _global_pooling(operation: str, layer: Layer, weights: Weights, x: Symbol) -> Symbol:
    pooled = _as_images(lambda _, __, images: apply(operation, images, *images.shape[1:3], 1, 1))(layer, weights, x)
    return pooled if layer.keepdims else layers.flatten(pooled)


def _merge(operation: str, layer: Layer, weights: Weights, parts: list[Symbol]) -> Symbol:
    if len({len(part.shape) for part in parts if isinstance(part, Symbol)}) > 1:
        raise _Unsupported("its inputs differ in rank. Reshape them first")
    return functools.reduce(lambda x, y: apply(operation, x, y), parts)


def _relu(layer: Layer, x: Symbol) -> Symbol:
    if getattr(layer, "threshold", 0):
        raise _Unsupported("it has a threshold. Remove that")
    x = layers.leaky_relu(x, layer.negative_slope) if layer.negative_slope else apply("relu", x)
    return x if layer.max_value is None else apply("min", x, layer.max_value)


def _reshaped(x: Symbol, shape: tuple[int, ...]) -> Symbol:
    known = math.prod(size for size in shape if size != -1)
    return apply("reshape", x, *(math.prod(x.shape) // known if size == -1 else size for size in shape))


def _sliced(layer: Layer, x: Symbol, key: object) -> Symbol:
    *others, last = key if isinstance(key, tuple) else (key,)
    reaches_the_end = Ellipsis in others or len(others) == len(x.shape) - 1
    whole = all(other in (Ellipsis, slice(None)) for other in others)
    if not (reaches_the_end and whole and isinstance(last, slice) and last.step in (None, 1)):
        raise _Unsupported("only a range of the last axis can be taken, as in x[:, 2:5]")
    return apply("slice", x, *last.indices(x.shape[-1])[:2])


def _softmax(layer: Layer, x: Symbol) -> Symbol:
    if _trailing(layer.axis, x) != 1:
        raise _Unsupported("it has several axes. Use the last")
    return layers.softmax(x)


def _arithmetic(operation: str, layer: Layer, x: Operand, y: Operand) -> Symbol:
    return _merge(operation, layer, [], [x, y])  # type: ignore[list-item]


_POOLS = {"Max": "max_pool", "Average": "mean_pool"}
_LAYERS: dict[str, Callable[..., Symbol]] = {
    "Dense": lambda layer, weights, x: _biased(layer, weights, x @ weights[0]),
    **dict.fromkeys(("Conv1D", "Conv2D"), _as_images(_convolution)),
    **{
        f"{kind}Pooling{n}D": _as_images(functools.partial(_pooling, own)) for kind, own in _POOLS.items() for n in "12"
    },
    **{
        f"Global{kind}Pooling{n}D": functools.partial(_global_pooling, own)
        for kind, own in _POOLS.items()
        for n in "12"
    },
    "LayerNormalization": _layer_norm,
    "BatchNormalization": _batch_norm,
    # These do nothing once training is over.
    **dict.fromkeys(
        ("Dropout", "SpatialDropout1D", "SpatialDropout2D", "GaussianNoise", "Identity"), lambda _, __, x: x
    ),
    **{
        kind: functools.partial(_merge, own)
        for kind, own in {
            "Add": "add",
            "Subtract": "sub",
            "Multiply": "mul",
            "Maximum": "max",
            "Minimum": "min",
        }.items()
    },
    "Average": lambda layer, weights, parts: _merge("add", layer, weights, parts) / float(len(parts)),
    "Concatenate": lambda layer, _, parts: join(parts, layer.axis),
    "Reshape": lambda layer, _, x: _reshaped(x, layer.target_shape),
    "Flatten": lambda _, __, x: layers.flatten(x),
    "Activation": lambda layer, _, x: _activated(layer, x),
    "ReLU": lambda layer, _, x: _relu(layer, x),
    "LeakyReLU": lambda layer, _, x: layers.leaky_relu(x, layer.negative_slope),
    "PReLU": lambda _, weights, x: layers.leaky_relu(x, weights[0]),
    "ELU": lambda layer, _, x: layers.elu(x, layer.alpha),
    "Softmax": lambda layer, _, x: _softmax(layer, x),
}
# What operators and the functions of keras.ops and keras.activations leave in a model.
_OPERATIONS: dict[str, Callable[..., Symbol]] = {
    **{
        kind: functools.partial(_arithmetic, own)
        for kind, own in {
            **{"Add": "add", "Subtract": "sub", "Multiply": "mul", "Divide": "div", "TrueDivide": "div"},
            **{"Maximum": "max", "Minimum": "min"},
        }.items()
    },
    **{name.title().replace("_", ""): lambda _, x, own=own: own(x) for name, own in layers.ACTIVATIONS.items()},
    "ReLU": _relu,
    "LeakyRelu": lambda layer, x: layers.leaky_relu(x, layer.negative_slope),
    "Elu": lambda layer, x: layers.elu(x, layer.alpha),
    "Gelu": lambda layer, x: layers.gelu(x, layer.approximate),
    "Softmax": _softmax,
    "Negative": lambda _, x: x * -1.0,
    "Square": lambda _, x: x * x,
    **dict.fromkeys(("Abs", "Absolute"), lambda _, x: layers.absolute(x)),
    "Concatenate": lambda layer, parts: join(parts, layer.axis),
    "GetItem": _sliced,
}
