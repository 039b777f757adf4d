"""Walking a Keras functional model: to call it inside a compiled update, and to translate it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras

Layer = Any  # a Keras layer, or an operation such as the one that `x + y` makes


class Call(NamedTuple):
    layer: Layer
    arguments: tuple  # the positional and the keyword ones, with Keras tensors in them
    outputs: list


def calls_in(model: keras.Model) -> list[Call]:
    """In an order in which each comes after those that it needs."""
    done = {id(tensor) for tensor in model.inputs}
    calls, waiting = [], list(model.outputs)
    while waiting:
        if id(tensor := waiting[-1]) in done:
            waiting.pop()
            continue
        layer, index, _ = tensor._keras_history
        node = layer._inbound_nodes[index]
        if missing := [needed for needed in node.input_tensors if id(needed) not in done]:
            waiting += missing
        else:
            calls.append(Call(layer, (node.arguments.args, node.arguments.kwargs), node.outputs))
            done.update(map(id, node.outputs))
    return calls


def walk(model: keras.Model, inputs: Sequence[object], perform: Callable[[Layer, tuple, dict], object]) -> Any:
    """Has `perform(layer, args, kwargs)` stand in for each layer, those of nested models too."""
    values = {id(tensor): value for tensor, value in zip(model.inputs, inputs, strict=True)}

    def filled(argument: object) -> object:
        if isinstance(argument, list | tuple):
            return type(argument)(map(filled, argument))
        return values[id(argument)] if isinstance(argument, keras.KerasTensor) else argument

    for layer, (given, named), outputs in calls_in(model):
        args, kwargs = tuple(map(filled, given)), {name: filled(value) for name, value in named.items()}
        if isinstance(layer, keras.Sequential) or hasattr(layer, "_run_through_graph"):
            result = walk(layer, keras.tree.flatten(args[0]), perform)
        else:
            result = perform(layer, args, kwargs)
        values[id(outputs[0])] = result
    return values[id(model.outputs[0])]
