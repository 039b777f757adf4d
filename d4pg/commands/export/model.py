"""A policy's control law as exports hold it: its signals, what its user is told, and its graphs."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from d4pg.policy.actions import Continuous, side_by_side
from d4pg.policy.deployed import action_names, needs_controller, trained_ranges
from d4pg.policy.graph import Graph, Shape, Symbol, apply, flatten, join, trace
from d4pg.policy.law import PolicyStep
from d4pg.policy.parts import Values
from d4pg.policy.spaces import Box, Composite, leaves, signal_names
from d4pg.policy.stored import StoredPolicy

_LARGEST_SQUARE = np.array(1e38, np.float32)  # an input is bad from 1e19 on, as in C
_NO_SHARE = np.array(1e-12, np.float32)  # of the inputs: less than one, however many there are
_MEMORY_SCALE = 1e-18  # brings what the law remembers of the largest good input far under that square
_NO_CHOICE = -(2.0**31)  # stands for NaN where the actions are integers

T = TypeVar("T")
Runner = Callable[..., dict[str, np.ndarray]]  # a loaded export: from arrays by name to arrays by name


class Signal(NamedTuple):
    """One number that an export takes or gives, in the simulator's units. An unknown bound is infinite."""

    name: str  # from the keys of a Dict, which may be any text; else observation_<i> or action_<i>
    low: float = -math.inf
    high: float = math.inf
    # The network sees a value past these as the nearer of them. They are equal if it never varied in training.
    trained_low: float = -math.inf
    trained_high: float = math.inf

    def ranges(self) -> str:
        """Its bounds in words, and whether the normaliser clips it or found it constant."""
        bounded = math.isfinite(self.low) or math.isfinite(self.high)
        text = f"{self.low:.7g} to {self.high:.7g}" if bounded else "no declared bounds"
        if self.trained_low == self.trained_high:
            return (
                f"{text}; constant at {self.trained_low:.7g} in training, so the policy never learnt to respond to it"
            )
        if self.trained_low > self.low or self.trained_high < self.high:
            return f"{text}; the normaliser clips it to {self.trained_low:.4g} to {self.trained_high:.4g}"
        return text


class ExportedLaw:
    """The law with one flat input, as C and FMUs hold it.

    Exports are handed on, so nothing that it tells has a path or one of the simulator's arguments.

    Attributes:
        gives_correction: Its output is a correction alone, for its user to add to their controller's action.
        takes_controller_action: It takes the action of the user's controller, because it must know the sum.
        inputs, outputs: Each number that it takes and gives.
        layout: The pieces of the input, in order: the field that each is part of, and its shape.
        masks: Where the input has the mask of each choice.
    """

    def __init__(self, stored: StoredPolicy) -> None:
        self.task = stored.task
        self.network = stored.network
        self.uses_position = any(feature.uses_position for feature in self.task.observer.features)
        self.gives_correction = needs_controller(stored) and not self.uses_position
        self.takes_controller_action = needs_controller(stored) and self.uses_position
        self.outputs = self._action_signals()
        self.inputs: list[Signal] = []
        self.layout: list[tuple[str, Shape]] = []
        self.masks: list[slice] = []
        self._add_sensors(trained_ranges(stored))
        if self.task.masked:
            counts = [choice.stop - choice.start for choice in self.task.actions.choices]
            self.masks = side_by_side(counts, len(self.inputs))
            self._add("mask", [Signal(f"mask_{index}", 0, 1) for index in range(sum(counts))])
        if self.takes_controller_action:
            self._add("controller_action", [each._replace(name=f"controller_{each.name}") for each in self.outputs])

    def usage(self) -> list[str]:
        """Sentences on when to run it, and on what to do with a controller that it corrects."""
        period = self.task.period
        repeat = self.task.preprocessing.action_repeat
        usage = [f"Its period is {period:.9g} s." if period else "Its period is one step of the simulator."]
        if repeat > 1:
            usage.append(f"Run it in every period: it holds each action for {repeat} of them (ACTION_REPEAT).")
        if self.gives_correction:
            usage.append(
                "The output is the residual correction alone. Clip your controller's action to the bounds, add the "
                "correction, and clip again."
            )
        if self.takes_controller_action:
            usage.append("It takes your controller's action as an input, and gives the corrected action.")
        if repeat > 1 and (self.gives_correction or self.takes_controller_action):
            usage.append(
                f"Run your controller only in the first of every {repeat} periods, and hold its action. Do not count "
                "a period with a bad input, since the law does not."
            )
        return usage

    def step_graph(self) -> Graph:
        """From "observation" and "state", which is zeros after a reset, to the action and the next state."""
        law = PolicyStep(self.task, self.network)

        def step(named: Values, _: list[Symbol]) -> list[Symbol]:
            action, state = self.step(law, self.split(named["observation"]), _unpack(named["state"], law.state_shapes))
            return [action, _pack(state, law.state_shapes)]

        return trace(step, {"observation": (len(self.inputs),), "state": (_size(law.state_shapes),)})

    def take_over_graph(self) -> Graph:
        """From "action", where the actuators stand, to that action within its bounds and the state to start from."""
        actions = self.task.actions
        others = np.zeros((1, _size(PolicyStep(self.task, self.network).state_shapes) - actions.size), np.float32)

        def take_over(named: Values, _: list[Symbol]) -> list[Any]:
            position = actions.saturate(actions.from_numbers(named["action"])) * float(not self.gives_correction)
            return [self._output(position), np.concatenate([position, others], -1) if others.size else position]

        return trace(take_over, {"action": (actions.numbers,)})

    def split(self, flat: Any) -> Values:
        """A batch of flat inputs, by field."""
        pieces = _unpack(flat, dict(enumerate(shape for _, shape in self.layout)))
        return {
            field: join([pieces[index] for index, (name, _) in enumerate(self.layout) if name == field])
            for field in dict(self.layout)
        }

    def step(self, law: PolicyStep, given: Values, state: Values) -> tuple[Symbol, Values]:
        """Traces one step, from an export's inputs by field to its output and the next state."""
        actions = self.task.actions
        inputs = dict(given)
        if self.takes_controller_action:
            inputs["suggestion"] = actions.saturate(actions.from_numbers(inputs.pop("controller_action")))
        if self.task.masked:
            inputs["mask"] = np.minimum(np.abs(given["mask"]), 1.0)
            if actions.is_continuous.any():  # for which an export takes no flags
                inputs["mask"] = inputs["mask"] @ np.eye(actions.size)[~actions.is_continuous] + actions.is_continuous
        state = law(inputs, state)
        return self._output(state["position"]), state

    def _output(self, position: Any) -> Any:
        if self.gives_correction:
            return self.task.actions.by_head(lambda head, part: part * head.half_range, position)
        return self.task.actions.to_numbers(position)

    def _action_signals(self) -> list[Signal]:
        share = self.task.actions.residual if self.gives_correction else None
        bounds: list[tuple[float, float]] = []
        for _, head in self.task.actions.heads:
            if isinstance(head, Continuous) and share:
                bounds += [(-size, size) for size in (head.half_range * share).tolist()]
            elif isinstance(head, Continuous):
                bounds += head.space.ranges()
            else:
                choices = zip(head.space.starts, head.space.counts, strict=True)
                bounds += [(float(first), float(first + count - 1)) for first, count in choices]
        return [Signal(name, *pair) for name, pair in zip(action_names(self.task), bounds, strict=True)]

    def _add_sensors(self, trained: np.ndarray) -> None:
        """Adds the parts of the observation that the actor sees, in the space's order."""
        observer = self.task.observer
        cameras = {camera.place: name for name, camera in observer.cameras.items()}
        in_vector = dict(observer.vectors["vector"].parts) if observer.frame_width else {}
        clips = iter(trained.T.tolist())
        for place, leaf in leaves(self.task.observation_space):
            if place in cameras:
                shape = observer.cameras[cameras[place]].shape
                names = signal_names("observation", place, math.prod(shape), len(self.inputs))
                self._add(cameras[place], [Signal(name, 0, 255) for name in names], shape)
            elif place in in_vector:
                names = signal_names("observation", place, leaf.width, len(self.inputs))
                bounds = leaf.ranges() if isinstance(leaf, Box) else [(0.0, 1.0)] * leaf.width
                self._add("vector", [Signal(x, *pair, *next(clips)) for x, pair in zip(names, bounds, strict=True)])

    def _add(self, field: str, signals: list[Signal], shape: Shape | None = None) -> None:
        self.inputs += signals
        self.layout.append((field, shape or (len(signals),)))


class TensorModel:
    """The law with named tensors, as ONNX, LiteRT, SavedModel and Keras hold it.

    Attributes:
        inputs, outputs: The shape of each tensor by name, without the batch.
        sensors: The tensor's name for each field that comes from the observation.
        frames: How many the caller stacks. Under ACTION_REPEAT only the law knows which to keep, so it stacks them.
        has_choices: The actions are discrete, so the back end must cast "actions" to int64.
    """

    def __init__(self, law: ExportedLaw) -> None:
        task = law.task
        is_held = task.preprocessing.action_repeat > 1
        self._law = law
        self._step = PolicyStep(task, law.network, stacked=not is_held)
        self._state = dict(self._step.state_shapes)
        if not (is_held or law.uses_position):
            del self._state["position"]
        self.frames = 1 if is_held else task.preprocessing.frame_stack
        fields = [name for name in task.observer.encoders if name != "privileged"]
        self.sensors = {name: "observations" if name == "vector" or len(fields) == 1 else name for name in fields}
        records = task.observer.frame_fields if is_held else task.observer.fields
        self.inputs = {tensor: records[name].shape for name, tensor in self.sensors.items()}
        self.inputs |= {name: shape for name, shape in law.layout if name not in fields}
        is_nested = isinstance(task.action_space, Composite)
        self.has_choices = bool(task.actions.choices) and not is_nested
        self.outputs = {"actions": (task.actions.numbers,) if is_nested else task.actions.heads[0][1].space.shape}
        if self._state:
            self.inputs["memory"] = self.outputs["next_memory"] = (_size(self._state),)

    def description(self) -> str:
        """How to run it. The file holds this text, for whoever is handed only that."""
        shapes = (f"{name} [batch, {', '.join(map(str, shape))}]" for name, shape in self.inputs.items())
        sentences = [f"It takes float32 {', '.join(shapes)}.", *self._law.usage()]
        if self._state:
            sentences.append("Start each episode with zeros as memory, and feed next_memory back.")
        if self._law.uses_position:
            sentences.append(self._taking_over())
        return escaped(" ".join(sentences), r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")

    def build(self, table: Mapping[str, Callable[..., T]], inputs: Mapping[str, T]) -> dict[str, T]:
        """The outputs, as a back end's float32 tensors. A row with a bad input gives NaN, and keeps its memory.

        Args:
            table: The back end's function for each of a graph's operations, and for "if_less". That takes x, a limit
                and two values, and picks the first where x is under the limit.
            inputs: The back end's tensor for each name.
        """
        tensors = [inputs[name] for name in self.inputs]
        (squares,) = trace(_squares, self.inputs).run(table, tensors)
        is_bad = table["if_less"](squares, _LARGEST_SQUARE, np.zeros((1, 1), np.float32), np.ones((1, 1), np.float32))
        bad_share = table["mean"](is_bad)
        values = trace(self._forward, self.inputs).run(table, tensors)
        fallbacks = [np.full((1, 1), _NO_CHOICE if self.has_choices else np.nan, np.float32), inputs.get("memory")]
        return {
            name: table["reshape"](table["if_less"](bad_share, _NO_SHARE, value, fallback), *shape)
            for (name, shape), value, fallback in zip(self.outputs.items(), values, fallbacks, strict=False)
        }

    def _forward(self, named: Values, _: list[Symbol]) -> list[Symbol]:
        state = _unpack(named["memory"], self._state) if self._state else {}
        given = {name: named[self.sensors.get(name, name)] for name, _ in self._law.layout}
        if self._law.uses_position:  # which the caller may have set, past a bound too
            state["position"] = self._law.task.actions.saturate(state["position"])
        action, state = self._law.step(self._step, given, state)
        return [action, _pack(state, self._state)] if self._state else [action]

    def _taking_over(self) -> str:
        rule = "To take over from where the actuators stand, start with their positions at the head of memory"
        if self._law.task.actions.choices:
            return f"{rule}: one-hot for a choice, and else from -1 to 1 over the range."
        formulas = []
        for index, (name, low, high, _, _) in enumerate(self._law.outputs):
            if low < high:
                offset = f"{name} {'+' if low + high < 0 else '-'} {abs(low + high) / 2:.7g}"
                formulas.append(f"memory[{index}] = ({offset}) / {(high - low) / 2:.7g}")
        return f"{rule}, each from -1 to 1 over its range: {', '.join(formulas)}."


def _squares(inputs: Values, weights: list[Symbol]) -> list[Symbol]:
    """The squares of all inputs, [batch, numbers]."""
    if "memory" in inputs:  # which a huge but finite reading must not lock for good
        inputs = inputs | {"memory": inputs["memory"] * _MEMORY_SCALE}
    flat = join([flatten(values) for values in inputs.values()])
    return [flat * flat]


def _size(shapes: Mapping[str, Shape]) -> int:
    return sum(map(math.prod, shapes.values()))


def _unpack(flat: Any, shapes: Mapping[T, Shape]) -> dict[T, Any]:
    places = zip(shapes, side_by_side(map(math.prod, shapes.values())), strict=True)
    return {name: apply("reshape", flat[..., columns], *shapes[name]) for name, columns in places}


def _pack(values: Values, shapes: Mapping[str, Shape]) -> Symbol:
    return join([flatten(values[name]) for name in shapes])


def escaped(text: str, unsafe: str) -> str:
    """`text`, with each character that matches the pattern `unsafe` spelt as <U+XXXX>."""
    return re.sub(unsafe, lambda match: f"<U+{ord(match[0]):04X}>", text)
