"""The control law: frames -> features -> observations -> network -> action map -> the plant's action.

Each stage is written once: `run_features` here, `Network.act`, and `Actions.map`. `ControlLaw` calls them for agents,
which put exploration in the network's place. `PolicyStep` calls them for `load_policy`, and is traced for the exports.

A law's state is a dict of batches, which are all zeros after a reset:

    position   the action last applied: in half ranges (-1 to 1 between its bounds), or one-hot
    ...        the state of each feature
    started    1 once the features' state has been set from an episode's first frame
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from d4pg.policy.actions import Actions
from d4pg.policy.graph import Shape, Symbol, apply
from d4pg.policy.network import Network
from d4pg.policy.parts import Feature, Field, FrameStack, Values
from d4pg.policy.task import Task

Indices = np.ndarray | list[int] | None  # which of the plants; None for all


def state_fields(features: Sequence[Feature], actions: Actions) -> dict[str, Field]:
    """The state of a law with these features."""
    kept = {name: field for feature in features for name, field in feature.state.items()}
    return {"position": Field((actions.size,))} | kept | ({"started": Field((1,))} if kept else {})


def run_features(features: Sequence[Feature], signals: Values, state: Values) -> tuple[Values, Values]:
    """Advances the features by one decision. Returns their fields, and the parts of the state that change."""
    fields: Values = {}
    changes: Values = {}
    started = state.get("started")
    # A graph cannot branch. Agents can, and save the work on most steps.
    if started is not None and (isinstance(started, Symbol) or np.count_nonzero(started) < len(started)):
        first = {name: value for feature in features for name, value in feature.start(signals).items()}
        changes = {name: _choose(started, state[name], value) for name, value in first.items()}
        changes["started"] = started * 0.0 + 1.0
        state = state | changes
    for feature in features:
        computed, changed = feature.step(signals, state)
        fields |= computed
        changes |= changed
    return fields, changes


def _choose(flags: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen` in the rows whose flag, of [batch, 1], is 1."""
    return np.where(apply("reshape", flags, *[1] * len(chosen.shape[1:])), chosen, otherwise)


class ControlLaw:
    """The law around any choice of actions, for a batch of plants that start their episodes at different times.

    Args:
        task: Its preprocessing chooses the features and the action map.
        count: The number of plants.
        actions: In place of `task.actions`, for a plant whose bounds are not those of training.
    """

    def __init__(self, task: Task, count: int, actions: Actions | None = None) -> None:
        self.observer = task.observer
        self.actions = actions or task.actions
        self._uses_position = any(feature.uses_position for feature in task.observer.features)
        fields = state_fields(task.observer.features, self.actions)
        self._state: Values = {name: np.zeros((count, *field.shape), field.dtype) for name, field in fields.items()}

    def reset(self, indices: Indices = None, position: np.ndarray | None = None) -> None:
        """Starts new episodes.

        Args:
            indices: Which of the plants.
            position: Where their actuators stand, [plants, actions.numbers] in the simulator's units. With None, or
                in a row of NaN, they are taken to be in the middle of their ranges.
        """
        if "started" in self._state:
            self._state["started"][_rows(indices)] = 0
        self._state["position"][_rows(indices)] = 0 if position is None else self.actions.position_from(position)

    def observe(self, frames: np.ndarray, indices: Indices = None) -> np.ndarray:
        """Advances the features by one decision, so call it once for each.

        Args:
            frames: A record of `observer.frame_dtype` for each of the plants.
            indices: Which of the plants.

        Returns:
            A record of `observer.dtype` for each. Where the law has no features, that is `frames` itself.
        """
        observer = self.observer
        if not observer.features:
            return frames
        state = self._state if indices is None else {name: array[indices] for name, array in self._state.items()}
        signals = {name: frames[name] for name in observer.frame_fields} | {"position": state["position"]}
        fields, changes = run_features(observer.features, signals, state)
        for name, array in changes.items():
            self._state[name][_rows(indices)] = array
        signals |= fields
        observations = np.zeros(len(frames), observer.dtype)
        for name in observer.fields:
            observations[name] = signals[name]
        return observations

    def apply(self, actions: np.ndarray, observations: np.ndarray, indices: Indices = None) -> np.ndarray:
        """From the network's actions on `observations` to the plants': [plants, actions.size], in half ranges."""
        applied = self.actions.map(actions, observations)
        self.override(applied, indices)
        return applied

    def override(self, applied: np.ndarray, indices: Indices = None) -> None:
        """Notes the actions that the plants really get, where something else than the network chose them."""
        if self._uses_position:
            self._state["position"][_rows(indices)] = self.actions.saturate(applied)


def _rows(indices: Indices) -> np.ndarray | list[int] | slice:
    return slice(None) if indices is None else indices


def replay_log(task: Task, frames: np.ndarray, applied: np.ndarray, first: np.ndarray) -> np.ndarray:
    """The observations that the law would have made of logged episodes, which lie end to end.

    Args:
        task: As for `ControlLaw`.
        frames: [rows] of `observer.frame_dtype`.
        applied: [rows, actions.size]: the action that the plant got after each frame, in half ranges.
        first: [rows]: True where an episode starts. The actuators are taken to stand at its first action.
    """
    if not task.observer.features:
        return frames
    starts = np.flatnonzero(first)
    lengths = np.diff(starts, append=len(frames))
    law = ControlLaw(task, len(starts))
    observations = task.observer.blank(len(frames))
    law.override(applied[starts])
    running = np.arange(len(starts))
    for step in range(lengths.max(initial=0)):
        running = running[lengths[running] > step]
        rows = starts[running] + step
        observations[rows] = law.observe(frames[rows], running)
        law.override(applied[rows], running)
    return observations


class PolicyStep:
    """The law around a trained network, one simulator step at a time. It runs on arrays, and on symbols.

    Its state also has "lstm", the LSTM's output and cell, and "countdown", the steps for which ACTION_REPEAT is still
    to hold the action. With `stacked`, the inputs come stacked for FRAME_STACK, and the stack is no part of the state.
    """

    def __init__(self, task: Task, network: Network, stacked: bool = False) -> None:
        self._task = task
        self._network = network
        self._repeat = task.preprocessing.action_repeat
        self._features = [
            feature
            for feature in task.observer.features
            if not (isinstance(feature, FrameStack) and (stacked or feature.name == "privileged"))
        ]
        fields = state_fields(self._features, task.actions)
        self.state_shapes: dict[str, Shape] = {name: field.shape for name, field in fields.items()}
        if network.lstm:
            self.state_shapes["lstm"] = network.lstm.inputs["memory"]
        if self._repeat > 1:
            self.state_shapes["countdown"] = (1,)

    def __call__(self, inputs: Values, state: Values) -> Values:
        """Takes one simulator step, and returns the next state, whose "position" is the action to apply.

        `inputs` has the sensors' fields; "mask", of [batch, actions.size], where there is one; and "suggestion", in
        half ranges, for a correction to a user's controller. Without that, the position is the correction alone.
        """
        decided = self._decide(inputs, state)
        if self._repeat == 1:
            return state | decided
        is_due = self.is_due(inputs, state)
        decided["countdown"] = is_due * float(self._repeat)
        state = state | {name: _choose(is_due, value, state[name]) for name, value in decided.items()}
        return state | {"countdown": state["countdown"] - 1.0}

    def is_due(self, inputs: Values, state: Values) -> Any:
        """[batch, 1]: 1 where the held action has run out or the mask forbids it, and else 0. Or a bare 1, for all."""
        if self._repeat == 1:
            return 1.0
        is_due = 1.0 - np.minimum(state["countdown"], 1.0)
        if "mask" not in inputs:
            return is_due
        return np.minimum(is_due + self._task.actions.forbids(inputs["mask"], state["position"]), 1.0)

    def _decide(self, inputs: Values, state: Values) -> Values:
        """The parts of the state that a decision changes."""
        actions = self._task.actions
        signals = inputs | {"position": state.get("position")}
        if "vector" in inputs:  # of a stack, the newest frame
            signals["vector"] = inputs["vector"][..., -self._task.observer.frame_width :]
        fields, changes = run_features(self._features, signals, state)
        observations: Any = {"mask": np.ones(actions.size, np.float32)} | inputs | fields
        chosen, memory = self._network.act(observations, state.get("lstm"))  # type: ignore[arg-type]
        if self._network.lstm:
            changes["lstm"] = memory
        if actions.residual is not None and "suggestion" not in observations:
            return changes | {"position": actions.residual * chosen}
        return changes | {"position": actions.map(chosen, observations)}
