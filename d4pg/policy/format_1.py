"""Reading policy format 1, in which a network was three lists of layers."""

from collections.abc import Iterator

import numpy as np

from d4pg.files import Archive, Json
from d4pg.policy import graph
from d4pg.policy.graph import Graph, Shape, Symbol, apply, trace
from d4pg.policy.network import Network, Normaliser
from d4pg.policy.spaces import whole_numbers
from d4pg.policy.task import Task

_BATCH_NORM_EPSILON = 1e-3


def header(old: Json) -> Json:
    """A format 1 header, as format 2 has it."""
    return {**old, "task": task(old["task"]), "architecture": {}, "provenance": {}}


def task(old: Json) -> Json:
    """A format 1 task, as `Task.from_json` takes it."""
    preprocessing = {**old["controls"], "images": images(old["observation_space"])}
    spaces = {name: _space(old[name]) for name in ("observation_space", "action_space")}
    return {**spaces, "wiring": preprocessing, "reward_gain": old["reward_gain"]}


def images(space: Json) -> bool | None:
    """The IMAGES that sees a space as format 1 did: no image within a Dict, and small planes of floats as images."""
    if space["kind"] != "Box":
        return False if "parts" in space else None
    shape = space["shape"]
    floats = np.dtype(str(space["dtype"])).kind == "f"
    plane = len(shape) == 2 and min(shape) >= 8 and max(shape) <= 2 * min(shape)
    return True if floats and plane and space["range"] in ([0, 1], [0, 255]) else None


def _space(old: Json) -> Json:
    """A format 1 space, as `space_from_json` takes it."""
    if "parts" in old:
        return {"kind": old["kind"], "parts": [[key, _space(part)] for key, part in old["parts"]]}
    if old["kind"] == "Discrete":
        counts, starts = (old["counts"], old["starts"]) if "counts" in old else ([old["count"]], [old["start"]])
        return {"counts": counts, "starts": starts, "shape": [len(counts)] * (len(counts) > 1), "dtype": "int64"}
    bounds = old.get("range") or []
    low, high = (old["low"], old["high"]) if "low" in old else (bounds[:1], bounds[1:])
    return {"shape": old["shape"], "dtype": old["dtype"], "low": low, "high": high}


def network(archive: Archive, task: Task) -> Network:
    """The networks of a format 1 file, traced into graphs."""
    layout = archive.header["network"]
    observer = task.observer
    size = task.actions.size
    trunk = _stack(archive, "trunk", observer.shapes(observer.for_actor))
    lstm = graph.lstm([archive[f"lstm/{index}"] for index in range(3)]) if layout["lstm"] else None
    features = lstm.output_shape()[0] // 2 if lstm else trunk.output_shape()[0]
    head = layout["head"]
    spreads = {"deterministic": None, "categorical": np.zeros(size, np.float32)}
    return Network(
        task.actions,
        {observer.for_actor[0]: Normaliser(*(archive[f"normaliser/{name}"] for name in Normaliser._fields))},
        trunk,
        _stack(archive, "actor", {"features": (features,)}),
        _stack(archive, "critic", {"features": (features + size * (head == "deterministic"),)}),
        lstm,
        archive["log_std"] if head == "gaussian" else spreads[head],
        archive["support"] if head == "deterministic" else None,
        layout["value_unit"],
    )


def architecture(archive: Archive) -> Json:
    """The settings that give these layers."""
    layout = archive.header["network"]
    actor, critic = ([kind for kind, _ in layout[name]] for name in ("actor", "critic"))
    # An LSTM's first layer is in the trunk. An image's encoder is too, but its width is no setting.
    stacks = ["actor"] if any(kind == "conv" for kind, _ in layout["trunk"]) else ["trunk", "actor"]
    dense = [(name, at) for name in stacks for at, (kind, _) in enumerate(layout[name]) if kind == "dense"][:-1]
    found: Json = {f"DENSE{n}_SIZE": len(archive[f"{name}/{at}/1"]) for n, (name, at) in enumerate(dense, 1)}
    if layout["lstm"]:
        found |= {"RECURRENT": True, "LSTM_SIZE": len(archive["lstm/1"])}
    if layout["head"] == "deterministic":
        found |= {"NUM_ATOMS": len(archive["support"]), "CRITIC_ACTIVATION": "silu" if "silu" in critic else "relu"}
        found |= {"ACTOR_LAYER_NORM": "layer_norm" in actor, "USE_LAYER_NORM": "layer_norm" in critic}
        found |= {"USE_BATCH_NORM": "affine" in actor}
    return found | {"NORMALISE_OBSERVATIONS": bool(archive["normaliser/mean"].shape) or len(stacks) == 1}


def _stack(archive: Archive, name: str, inputs: dict[str, Shape]) -> Graph:
    """The graph of one list of layers, each stored as its kind and its number of arrays."""
    weights = []
    steps = []
    for position, (kind, count) in enumerate(archive.header["network"][name]):
        arrays = [archive[f"{name}/{position}/{index}"] for index in range(count)]
        steps.append((kind, whole_numbers([arrays.pop().item()], 1)[0] if kind == "conv" else 0))
        if kind == "affine":  # batch normalisation, folded: these statistics leave it as it is
            arrays += [np.zeros_like(arrays[0]), np.full_like(arrays[0], 1 - _BATCH_NORM_EPSILON)]
        weights += arrays

    def forward(named: dict[str, Symbol], symbols: list[Symbol]) -> list[Symbol]:
        (x,) = named.values()
        remaining = iter(symbols)
        for kind, stride in steps:
            x = _layer(kind, x, remaining, stride)
        return [x]

    return trace(forward, inputs, weights)


def _layer(kind: str, x: Symbol, weights: Iterator[Symbol], stride: int) -> Symbol:
    if kind in ("relu", "silu", "tanh", "flatten"):
        return graph.flatten(x) if kind == "flatten" else graph.ACTIVATIONS[kind](x)
    first, bias, *_ = (next(weights) for _ in range(4 if kind == "affine" else 2))
    if kind == "dense":
        return x @ first + bias
    if kind == "conv":
        return apply("conv", x, first, *first.shape[:2], stride, stride, 1, 1) + bias
    if kind in ("layer_norm", "affine"):
        return (x if kind == "affine" else graph.standardise(x, graph.LAYER_NORM_EPSILON)) * first + bias
    raise ValueError(f"unknown layer {kind!r:.20}")
