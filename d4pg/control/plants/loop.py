"""A control loop as a Gymnasium environment, from the model of its plant."""

import functools
import itertools
import math
import numbers
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from d4pg.config import fields
from d4pg.control.plants.plant import DeadTimes, Model, Plant, Ports, Rest
from d4pg.envs.simulator import IS_VARIED
from d4pg.errors import Refusal, require

Ranges = Mapping[str, tuple[float, float]]
Observation = dict[str, np.ndarray]

_FEWEST_STEPS = 10
_MOST_STEPS = 1_000_000
_DRAWS_OF_A_START = 20
_CORNERS_CHECKED = 16  # of the set-points' ranges: all those of four set-points


class Conditions(NamedTuple):
    """What the loop is asked for, and what disturbs it, from one step of an episode on."""

    set_points: np.ndarray  # in the order of the Loop's `set_points`
    loads: np.ndarray  # one for each actuator, and then one for each other input that is disturbed


class Loop(gymnasium.Env):
    """An episode starts at rest. Then the set-points and the disturbances step in turn, twice each, at random.

    The observation has a key for each measured output, and `<name>_set_point` for each controlled one. The action
    holds the actuators, in the order and the units given. The reward is minus the sum of the absolute errors, without
    noise, each over the range of its set-point. `info["true"]` has the controlled outputs without noise, and
    `info["disturbances"]` counts the steps of the disturbances so far.

    Args:
        model: A python-control system (linear or not, continuous or discrete), or the path of a co-simulation FMU.
        period: Seconds between two actions.
        duration: Seconds of an episode.
        actuators: The model's inputs that the policy moves, each with its lowest and highest value.
        set_points: The outputs to control, each with the range from which its set-points are drawn.
        disturbances: Ranges of unmeasured steps: of another input, or added to an actuator. Other inputs stay at 0,
            or at an FMU's start values.
        dead_time: Seconds by which an input, an output, or the path `(input, output)` is delayed.
        noise: The standard deviation of each output's sensor.
        measured: Further outputs that the policy sees.
        limits: Bounds `(lowest, highest)` on outputs, of which one may be None. `info` holds their true values.
        parameters: Values for the model's own parameters, which RANDOMISE and --vary can then change by name.
    """

    def __init__(
        self,
        model: Any,
        period: float,
        duration: float,
        actuators: Ranges,
        set_points: Ranges,
        disturbances: Ranges | None = None,
        dead_time: DeadTimes | None = None,
        noise: Mapping[str, float] | None = None,
        measured: Sequence[str] = (),
        limits: Mapping[str, tuple[float | None, float | None]] | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        actuators = _ranges("actuators", actuators)
        set_points = _ranges("set_points", set_points)
        disturbances = _ranges("disturbances", disturbances or {})
        noise = _amounts("noise", noise or {})
        if not (actuators and set_points) or any(low == high for low, high in actuators.values()):
            raise Refusal("A Loop needs a set-point, and actuators that can move. Give each a (lowest, highest) value.")
        self.max_episode_steps = _steps_in(duration, period)
        self.dt = float(period)
        self.action_names = tuple(actuators)
        self.tracking = {name: f"{name}_set_point" for name in set_points}
        self.limits = {str(name): bounds for name, bounds in fields.bounds("limits", limits or {}) or ()}
        self._measured = tuple(dict.fromkeys([*set_points, *([measured] if isinstance(measured, str) else measured)]))

        inputs = tuple(dict.fromkeys([*actuators, *disturbances]))
        outputs = tuple(dict.fromkeys([*self._measured, *self.limits]))
        self._low, self._high = np.array(list(actuators.values())).T
        self._set_point_ranges = np.array(list(set_points.values())).T
        load_ranges = np.array([disturbances.get(name, (0.0, 0.0)) for name in inputs]).T
        # A set-point that never changes has no range, so its own size is the scale of its errors.
        spans = np.array([(high - low) or abs(high) or 1.0 for low, high in set_points.values()])
        middle, half_range = (self._low + self._high) / 2, (self._high - self._low) / 2
        self.ports = Ports(inputs, outputs, middle, half_range, load_ranges, spans, self.dt, float(duration))
        self._parameters = dict(parameters or {})
        make_model = functools.partial(_make_model, model, self.ports, self._parameters)
        self._make_plant = functools.partial(Plant, make_model, self.ports, _amounts("dead_time", dead_time or {}))
        self._plant = self._make_plant()
        self.model_parameters = self._plant.model.parameter_names

        if unmeasured := [name for name in noise if name not in self._measured]:
            raise Refusal(f"noise names {unmeasured[0]!r}. The measured outputs are {', '.join(self._measured)}.")
        self.noise = np.array([noise.get(name, 0.0) for name in self._measured])
        self._keys = (*self._measured, *self.tracking.values())
        if len(set(self._keys)) < len(self._keys):
            raise Refusal("A measured output has the name of a set-point, <name>_set_point. Rename it in the model.")
        bounds = [(-np.inf, np.inf)] * len(self._measured) + list(set_points.values())
        boxes = [(key, _box([low], [high])) for key, (low, high) in zip(self._keys, bounds, strict=True)]
        self.observation_space = gymnasium.spaces.Dict(boxes)
        self.action_space = _box(self._low, self._high)
        self.nominal = Conditions(self._set_point_ranges.mean(0), load_ranges.mean(0))
        # A varied plant may be too weak for its set-points. They are still asked of it, and its score shows it.
        self._is_varied = IS_VARIED.get()
        self._rest_at(self.nominal)  # later searches start from this one
        if not self._is_varied:
            self._check_reach()

    def set_model_parameters(self, values: Mapping[str, Any]) -> None:
        """Varies the plant, from the next reset on."""
        self._parameters.update(values)
        self._is_varied = True
        self._plant.close()
        self._plant = self._make_plant()
        self._rest_at(self.nominal)

    def _check_reach(self) -> None:
        """Refuses a range of set-points with an end that cannot be held, with all else in the middle of its range."""
        for index, ends in enumerate(self._set_point_ranges.T):
            for end in ends:
                set_points = self.nominal.set_points.copy()
                set_points[index] = end
                self._rest_at(Conditions(set_points, self.nominal.loads))
        for corner in map(np.array, itertools.islice(itertools.product(*self._set_point_ranges.T), _CORNERS_CHECKED)):
            if not self._plant.model.find_rest(corner, self.nominal.loads).holds:
                warnings.warn(f"The actuators cannot hold {self._in_words(corner)} together.", stacklevel=3)
                break

    def _rest_at(self, conditions: Conditions) -> Rest:
        rest = self._plant.model.find_rest(*conditions)
        if not (rest.holds or self._is_varied):
            ranges = zip(self.action_names, self._low, self._high, strict=True)
            raise Refusal(
                f"The set-point {self._in_words(conditions.set_points)} is unreachable: the model does not come to "
                f"rest there with {', '.join(f'{name} from {low:g} to {high:g}' for name, low, high in ranges)}. "
                + self._plant.model.unreachable_remedy
            )
        return rest

    def _in_words(self, set_points: np.ndarray) -> str:
        return ", ".join(f"{name} = {value:g}" for name, value in zip(self.tracking, set_points, strict=True))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Observation, dict]:
        """`options["schedule"]` replaces the random steps: the Conditions from step 0, and from any later steps."""
        super().reset(seed=seed)
        if options and "schedule" in options:
            self._schedule = options["schedule"]
            rest = self._rest_at(self._schedule[0])
            outputs = self._plant.start(rest, self._schedule[0].loads)
        else:
            first, rest, outputs = self._start_at_random()
            self._schedule = self._draw_schedule(first)
        self._steps = self._load_steps = 0
        self._conditions = self._schedule[0]
        action = rest.action.clip(self._low, self._high).astype(np.float32)
        return self._observe(outputs), {**self._limited(outputs), "action": action}

    def _start_at_random(self) -> tuple[Conditions, Rest, np.ndarray]:
        """Starts the plant where it can rest within its limits. Also returns its outputs there."""
        model = self._plant.model
        for _ in range(_DRAWS_OF_A_START):
            rng = self.np_random
            if model.starts:
                rng = np.random.default_rng(rng.integers(model.starts))
            first = Conditions(rng.uniform(*self._set_point_ranges), rng.uniform(*self.ports.load_ranges))
            if (rest := model.find_rest(*first)).holds or self._is_varied:
                outputs = self._plant.start(rest, first.loads)
                if self.within_limits(self._limited(outputs)):
                    return first, rest, outputs
        rest = self._rest_at(self.nominal)
        return self.nominal, rest, self._plant.start(rest, self.nominal.loads)

    def _draw_schedule(self, first: Conditions) -> dict[int, Conditions]:
        """Four steps, about evenly spread, of which the last leaves a quarter of the episode to settle in."""
        rng = self.np_random
        schedule = {0: first}
        current = first
        for index in range(4):
            if index % 2 == 0:
                current = Conditions(rng.uniform(*self._set_point_ranges), current.loads)
            else:
                current = Conditions(current.set_points, rng.uniform(*self.ports.load_ranges))
            schedule[math.ceil(self.max_episode_steps * 0.22 * (index + rng.uniform(0.1, 0.4)))] = current
        return schedule

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict]:
        position = np.minimum(np.maximum(np.reshape(action, self._low.shape), self._low), self._high)
        set_points, loads = self._conditions
        outputs = self._plant.step(self.ports.inputs_for(position, loads))
        # Against the set-points that the action was chosen for, not those that the observation is about to show.
        reward = -float(np.abs(outputs[: len(set_points)] - set_points).dot(1 / self.ports.spans))
        true = dict(zip(self.tracking, outputs.tolist(), strict=False))
        info = {**self._limited(outputs), "true": true, "disturbances": self._load_steps}
        self._steps += 1
        if self._steps in self._schedule:
            self._conditions = self._schedule[self._steps]
            self._load_steps += not np.array_equal(loads, self._conditions.loads)
        truncated = self._steps >= self.max_episode_steps
        return self._observe(outputs), reward, False, truncated, info

    def _observe(self, outputs: np.ndarray) -> Observation:
        sensed = outputs[: len(self.noise)] + self.noise * self.np_random.standard_normal(len(self.noise))
        values = np.concatenate([sensed, self._conditions.set_points], dtype=np.float32)
        return dict(zip(self._keys, values[:, None], strict=True))

    def _limited(self, outputs: np.ndarray) -> dict[str, float]:
        return {name: float(outputs[self.ports.outputs.index(name)]) for name in self.limits}

    def within_limits(self, info: Mapping[str, float]) -> bool:
        """Whether the step that gave this `info` kept every limit."""
        pairs = [(info[name], bounds) for name, bounds in self.limits.items()]
        return all((low is None or low <= value) and (high is None or value <= high) for value, (low, high) in pairs)

    def close(self) -> None:
        self._plant.close()


def _make_model(source: object, ports: Ports, parameters: dict[str, Any]) -> Model:
    if isinstance(source, str | os.PathLike):
        require("fmpy", "A Loop from an FMU", "fmu")
        from d4pg.control.plants.fmu import FmuModel

        return FmuModel(Path(source), ports, parameters)
    require("control", "A Loop from a python-control system", "control")
    from d4pg.control.plants.systems import model_of

    return model_of(source, ports, parameters)


def _box(low: Any, high: Any) -> gymnasium.spaces.Box:
    return gymnasium.spaces.Box(np.array(low, np.float32), np.array(high, np.float32))


def _ranges(argument: str, given: object) -> dict[str, tuple[float, float]]:
    return {name: (float(low), float(high)) for name, (low, high) in fields.ranges(argument, given) or ()}


def _is_amount(value: object) -> bool:
    return isinstance(value, numbers.Real) and 0 <= float(value) < math.inf


def _amounts(argument: str, given: object) -> dict[Any, float]:
    if not (isinstance(given, Mapping) and all(map(_is_amount, given.values()))):
        raise Refusal(f"{argument} must be a dict from names to numbers of 0 or more, not {given!r:.80}.")
    return {name: float(value) for name, value in given.items()}


def _steps_in(duration: float, period: float) -> int:
    if not (
        _is_amount(duration) and _is_amount(period) and period and _FEWEST_STEPS <= duration / period <= _MOST_STEPS
    ):
        raise Refusal(
            f"A duration of {duration!r} s with a period of {period!r} s makes no episode. Give both in seconds, so "
            f"that an episode has from {_FEWEST_STEPS} to {_MOST_STEPS:,} steps."
        )
    return round(duration / period)
