"""A trained policy's whole control law, one simulator step at a time: what `load_policy` runs and exports hold."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from d4pg.policy.action_maps import clip
from d4pg.policy.features import FrameStack, Values
from d4pg.policy.graph import Graph, Shape, Symbol, apply, join, trace
from d4pg.policy.heads import Choices
from d4pg.policy.signals import flat_layout, gives_correction, takes_controller_action
from d4pg.policy.stored import StoredPolicy
from d4pg.policy.task import Task


class PolicyStep:
    """Features, network and action map, held for ACTION_REPEAT. It runs on arrays, and on symbols to give a graph.

    Its state is a dict of float32 batches, which are all zeros after a reset:

        lstm       the LSTM's output and cell
        position   the action last applied: in half ranges (-1 to 1 between its bounds), or one-hot
        ...        the state of each feature
        started    1 once the features' state has been set from an episode's first frame
        countdown  the steps for which the action is still to be held

    Args:
        stored: The policy.
        stacked: The inputs come already stacked for FRAME_STACK, so that the stack is no part of the state.
    """

    def __init__(self, stored: StoredPolicy, stacked: bool = False) -> None:
        self._network, self._task, self._actions = stored.network, stored.task, stored.task.actions
        self._repeat = stored.task.preprocessing.action_repeat
        self._features = [
            feature
            for feature in stored.task.observer.features
            if not (isinstance(feature, FrameStack) and (stacked or feature.name == "privileged"))
        ]
        kept = {name: field.shape for feature in self._features for name, field in feature.state.items()}
        self.state_shapes: dict[str, Shape] = {
            **({"lstm": self._network.lstm.inputs["memory"]} if self._network.lstm else {}),
            "position": (self._actions.size,),
            **kept,
            **({"started": (1,)} if kept else {}),
            **({"countdown": (1,)} if self._repeat > 1 else {}),
        }
        self.uses_position = self._repeat > 1 or any(feature.uses_position for feature in self._features)

    def __call__(self, inputs: Values, state: Values) -> Values:
        """Takes one simulator step, and returns the next state, whose "position" is the action to apply.

        `inputs` has the sensors' fields; "mask", of [batch, actions.size], where there is one; and "suggestion", in
        half ranges, for a correction to a user's controller. Without that, the position is the correction alone.
        """
        decided = self._decide(inputs, state)
        if self._repeat == 1:
            return decided
        is_due = self.is_due(inputs, state)
        next_state = {name: _choose(is_due, value, state[name]) for name, value in decided.items()}
        return next_state | {"countdown": _choose(is_due, is_due * float(self._repeat), state["countdown"]) - 1.0}

    def is_due(self, inputs: Values, state: Values) -> Any:
        """[batch, 1]: 1 where the held action has run out or the mask forbids it, and else 0."""
        if self._repeat == 1:
            return state["position"][..., :1] * 0.0 + 1.0
        is_due = 1.0 - np.minimum(state["countdown"], 1.0)
        if "mask" not in inputs:
            return is_due
        forbidden = (state["position"] * (1.0 - inputs["mask"])) @ np.ones((self._actions.size, 1), np.float32)
        return np.minimum(is_due + forbidden, 1.0)

    def to_numbers(self, position: Any) -> Any:
        """From half ranges and one-hot choices to [batch, actions.numbers] in the simulator's units."""
        parts = []
        for columns, head in self._actions.heads:
            if isinstance(head, Choices):
                indices = [apply("argmax", position[..., columns][..., group]) for group in head.groups]
                parts.append(np.concatenate(indices, -1) + np.array(head.space.starts, np.float32))
            elif gives_correction(self._task):
                parts.append(position[..., columns] * head.half_range)
            else:
                parts.append(head.to_numbers(position[..., columns]))
        return np.concatenate(parts, -1)

    def from_numbers(self, numbers: Any) -> Any:
        """The reverse of `to_numbers`. A number past its bound counts as the bound."""
        parts, start = [], 0
        for _, head in self._actions.heads:
            if isinstance(head, Choices):
                for at, (count, first) in enumerate(zip(head.space.counts, head.space.starts, strict=True), start):
                    index = np.rint(numbers[..., at : at + 1]) - float(first)
                    parts.append(_one_hot(np.minimum(np.maximum(index, 0.0), count - 1.0), count))
            else:
                offsets = numbers[..., start : start + head.numbers] - head.middle
                parts.append(clip(offsets / np.where(head.half_range > 0, head.half_range, 1)))
            start += head.numbers
        return np.concatenate(parts, -1)

    def _decide(self, inputs: Values, state: Values) -> Values:
        observations, next_state = self._observe(inputs, state)
        features, memory = self._network.features(observations, state.get("lstm"))
        if self._network.lstm:
            next_state["lstm"] = memory
        outputs = self._network.outputs(features, observations) if "mask" in inputs else self._network.actor(features)
        actions = self._greedy(outputs)
        if self._actions.residual is not None and "suggestion" not in observations:
            return next_state | {"position": self._actions.residual * actions}
        return next_state | {"position": self._actions.map(actions, observations)}

    def _observe(self, inputs: Values, state: Values) -> tuple[Values, Values]:
        """What the network sees, and the features' next state."""
        signals = inputs | {"position": state.get("position")}
        if "vector" in inputs:
            signals["vector"] = inputs["vector"][..., -self._task.observer.vectors["vector"].shape[0] :]
        observations = dict(inputs)
        next_state: Values = {}
        for feature in self._features:
            before = {name: _choose(state["started"], state[name], x) for name, x in feature.start(signals).items()}
            fields, after = feature.step(signals, before)
            observations |= fields
            next_state |= after
        if "started" in state:
            next_state["started"] = state["started"] * 0.0 + 1.0
        return observations, next_state

    def _greedy(self, outputs: Any) -> Any:
        parts = []
        for columns, head in self._actions.heads:
            if isinstance(head, Choices):
                for group in head.groups:
                    parts.append(_one_hot(apply("argmax", outputs[..., columns][..., group]), group.stop - group.start))
            else:
                parts.append(head.greedy(outputs[..., columns], self._network.deterministic))
        return np.concatenate(parts, -1)


def _choose(flags: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen` in the rows whose flag, of [batch, 1], is 1."""
    return np.where(apply("reshape", flags, *[1] * len(chosen.shape[1:])), chosen, otherwise)


def _one_hot(indices: Any, count: int) -> Any:
    return np.maximum(1.0 - np.abs(indices - np.arange(count, dtype=np.float32)), 0.0)


def step_graph(stored: StoredPolicy) -> Graph:
    """One simulator step, for C and FMUs.

    It takes a flat "observation", laid out as `signals.inputs` lists it, and a flat "state", which is zeros after a
    reset. It gives the action's numbers in the simulator's units, and the next state.
    """
    law, layout = PolicyStep(stored), flat_layout(stored.task)

    def step(named: dict[str, Symbol], _: list[Symbol]) -> list[Symbol]:
        pieces: dict[str, list[Symbol]] = {name: [] for name, _ in layout}
        start = 0
        for name, shape in layout:
            pieces[name].append(_part(named["observation"], start, shape))
            start += math.prod(shape)
        inputs = _prepared(law, stored.task, {name: join(parts) for name, parts in pieces.items()})
        next_state = law(inputs, _unpack(named["state"], law.state_shapes))
        return [law.to_numbers(next_state["position"]), _pack(next_state, law.state_shapes)]

    sizes = {"observation": sum(math.prod(shape) for _, shape in layout), "state": _size(law.state_shapes)}
    return trace(step, {name: (size,) for name, size in sizes.items()})


def take_over_graph(stored: StoredPolicy) -> Graph:
    """From "action", where the actuators stand, to that action within its bounds and `step_graph`'s reset state."""
    law = PolicyStep(stored)

    def take_over(named: dict[str, Symbol], _: list[Symbol]) -> list[Symbol]:
        position = law.from_numbers(named["action"]) * (0.0 if gives_correction(stored.task) else 1.0)
        zeros = {name: np.zeros(math.prod(shape), np.float32) for name, shape in law.state_shapes.items()}
        state = join([position if name == "position" else position[..., :1] * row for name, row in zeros.items()])
        return [law.to_numbers(position), state]

    return trace(take_over, {"action": (stored.task.actions.numbers,)})


def input_names(task: Task) -> dict[str, str]:
    """What `batch_graph` calls each of the sensors' fields. The vector, or a lone image, is "observations"."""
    fields = [name for name in task.observer.encoders if name != "privileged"]
    return {name: "observations" if name == "vector" or len(fields) == 1 else name for name in fields}


def takes_stacked_frames(task: Task) -> bool:
    """Whether the caller of `batch_graph` stacks the frames. Under ACTION_REPEAT only the law knows which to keep."""
    return task.preprocessing.action_repeat == 1


def batch_graph(stored: StoredPolicy) -> Graph:
    """One simulator step, for the formats that have named tensors.

    It takes the sensors' fields (see `takes_stacked_frames`) under `input_names`; and, where they apply, "mask",
    "controller_action" and "memory", which is zeros after a reset. It gives the action's numbers in the simulator's
    units, and the next memory if there is one.
    """
    task, stacked = stored.task, takes_stacked_frames(stored.task)
    law, names = PolicyStep(stored, stacked), input_names(task)
    fields = task.observer.fields if stacked else task.observer.frame_fields
    kept = {name: shape for name, shape in law.state_shapes.items() if name != "position" or law.uses_position}
    others = {name: shape for name, shape in flat_layout(task) if name not in names}
    shapes = {outside: fields[name].shape for name, outside in names.items()} | others

    def step(named: dict[str, Symbol], _: list[Symbol]) -> list[Symbol]:
        given = {name: named[names.get(name, name)] for name in [*names, *others]}
        next_state = law(_prepared(law, task, given), _unpack(named["memory"], kept) if kept else {})
        return [law.to_numbers(next_state["position"]), *([_pack(next_state, kept)] if kept else [])]

    return trace(step, shapes | ({"memory": (_size(kept),)} if kept else {}))


def _prepared(law: PolicyStep, task: Task, given: Values) -> Values:
    """From an export's inputs to those of `PolicyStep`."""
    inputs = dict(given)
    if takes_controller_action(task):
        inputs["suggestion"] = law.from_numbers(inputs.pop("controller_action"))
    if task.masked:  # an export's mask has no flags for continuous actions
        flags, parts, start = np.minimum(np.abs(given["mask"]), 1.0), [], 0
        for _, head in task.actions.heads:
            if isinstance(head, Choices):
                parts.append(flags[..., start : start + head.space.width])
                start += head.space.width
            else:
                parts.append(flags[..., :1] * np.zeros(head.space.width, np.float32) + 1.0)
        inputs["mask"] = join(parts)
    return inputs


def _size(shapes: Mapping[str, Shape]) -> int:
    return sum(map(math.prod, shapes.values()))


def _part(flat: Symbol, start: int, shape: Shape) -> Symbol:
    return apply("reshape", flat[..., start : start + math.prod(shape)], *shape)


def _unpack(flat: Symbol, shapes: Mapping[str, Shape]) -> Values:
    parts, start = {}, 0
    for name, shape in shapes.items():
        parts[name] = _part(flat, start, shape)
        start += math.prod(shape)
    return parts


def _pack(values: Values, shapes: Mapping[str, Shape]) -> Symbol:
    return join([apply("reshape", values[name], math.prod(shape)) for name, shape in shapes.items()])
