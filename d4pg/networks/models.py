"""Walking a Keras functional model: to call it inside a compiled update, and to translate it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras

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
