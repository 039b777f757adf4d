"""A batch of simulators, which take the control law's actions and give encoded, checked observations.

A lone simulator is a batch of one. Each has the same index in every array here.
"""

import copy
import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Generator, Mapping
from contextvars import ContextVar
from fractions import Fraction
from numbers import Real
from typing import Any, NamedTuple, TypeVar

import numpy as np

from d4pg.console import notice, warn
from d4pg.envs.adapter import AnyEnv
from d4pg.errors import NonFinite, Refusal
from d4pg.policy.actions import Actions, allows_nothing, read_mask
from d4pg.policy.controller import Controller
from d4pg.policy.encoding import LARGEST_NUMBER
from d4pg.policy.preprocessing import Preprocessing
from d4pg.policy.spaces import Box, Space, leaves, observation_box
from d4pg.policy.task import Task
from d4pg.redaction import redact_arguments

SET_UP_SECONDS = 120.0  # the extra time that a worker asks for before it makes a simulator or loads a library
UNDECLARED_LIMIT = 10_000  # steps, so that a simulator that never ends an episode still gives scores
_MOST_INFO_NUMBERS = 64
_TRIED_OBSERVATIONS = 4  # that are seen before training starts. Later, one odd picture is no reason to end a run
_CHECKED_OBSERVATIONS = 2000  # that are compared with observation_space, which would slow a long run
ACTUATOR_GAIN = "actuator_gain"
DEAD_TIME = "dead_time"
MOST_DEAD_TIME = 10_000  # simulator steps
# Whether the simulator that is being made has arguments from RANDOMISE or --vary.
IS_VARIED: ContextVar[bool] = ContextVar("is_varied", default=False)

T = TypeVar("T")
# Slow work in a worker. It yields None after each call of a simulator, or the extra seconds that the next may take.
Progress = Generator[float | None, None, T]
MakeEnv = Callable[[int, Mapping[str, Any]], AnyEnv]  # from an index, and changes to the simulator's arguments


@dataclasses.dataclass(frozen=True)
class Scenario:
    """The conditions of one episode.

    Attributes:
        seed: for the simulator's reset. None continues its random numbers.
        plant: how the plant differs from the nominal one. "actuator_gain" multiplies the actuators' distance from
            where they stand at the reset, "dead_time" delays them by whole simulator steps, and any other name is an
            argument of the simulator.
    """

    seed: int | None = None
    plant: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def arguments(self) -> dict[str, Any]:
        """The parameters that the simulator must be made with."""
        return {name: value for name, value in self.plant.items() if name not in (ACTUATOR_GAIN, DEAD_TIME)}


def refuse_bad_plant(plant: Mapping[str, Any], actions: Actions | None = None) -> None:
    """Checks the gain and the dead time. The names of arguments are checked when the simulator is made."""
    gain = plant.get(ACTUATOR_GAIN, 1)
    dead_time = plant.get(DEAD_TIME, 0)
    if not (isinstance(gain, Real) and 0 <= float(gain) < math.inf):
        raise Refusal(f"actuator_gain is a factor on the actions, so it must be 0 or more, not {gain!r:.40}.")
    if not (isinstance(dead_time, Real) and 0 <= float(dead_time) <= MOST_DEAD_TIME and float(dead_time).is_integer()):
        raise Refusal(f"dead_time must be a whole number of steps from 0 to {MOST_DEAD_TIME:,}, not {dead_time!r:.40}.")
    if actions is not None and actions.choices and (named := sorted(plant.keys() & {ACTUATOR_GAIN, DEAD_TIME})):
        raise Refusal(f"{named[0]} needs continuous actions, and these are {actions.space}. Remove it.")


class Outcome(NamedTuple):
    """One simulator step's reward in each simulator, and which episodes it ended."""

    rewards: np.ndarray  # [count], as the simulators gave them; 0 where a simulator took no step, or failed
    learning_rewards: np.ndarray  # the same, after an older wrapper's normalise_reward()
    endings: dict[int, str]  # "terminated" or "time_limit", for each simulator whose episode ended
    failures: dict[int, str]  # the cause, for each simulator that gave a number that is not finite


class Simulators:
    """Separate environments, each of which can be reset and stepped by itself.

    Attributes:
        frames: [count] records of `Observer.frame_dtype`: what each simulator's latest reset or step showed.
        actions: the conversions of their action space.
        limit: the policy steps after which an episode must be cut, unless the simulator's own limit is enough.
        seconds_to_make: the least that making an environment again and resetting it has taken, or 0 before then.
        warnings: a line for each episode that a non-finite number ended, until somebody takes them.
        report_misfit: is told, once for each field of a frame, that observations do not fit their space.
    """

    in_lockstep = False  # whether a step moves every simulator, even those that were not asked for

    def __init__(
        self, make_env: MakeEnv, preprocessing: Preprocessing, make_controller: Callable[[], Controller] | None = None
    ) -> None:
        self._make_env = make_env
        self.make_controller = make_controller
        self.envs = [make_env(0, {})]
        self._arguments: dict[int, dict[str, Any]] = {}  # where they differ from the nominal ones
        self._attributes: dict[str, object] = {}  # all that `set_attributes` has been given
        self._controllers: dict[int, Controller] = {}
        self.task = _task_of(self.envs[0], preprocessing)
        self.actions = self.task.actions
        self.limit = preprocessing.max_episode_steps or (None if self.envs[0].limit else UNDECLARED_LIMIT)
        self.seconds_to_make = 0.0
        self.report_misfit: Callable[[str], object] = warn
        self._fitting_encoders = {} if preprocessing.from_pixels else dict(self.task.observer.encoders)
        self._checked = 0  # observations
        self._has_ignored_position = False
        self.warnings: list[str] = []
        self._actuators: Actuators | None = None  # until a scenario has a gain or a dead time
        self._allocate(1)

    def grow(self, count: int) -> Progress[None]:
        """Makes environments until there are `count`. Episodes that are under way are lost."""
        for index in range(len(self.envs), count):
            yield SET_UP_SECONDS
            self.envs.append(self._make_env(index, {}))
            self.envs[index].set_attributes(self._attributes)
            yield None
        if len(self.envs) > self.count:
            self._allocate(len(self.envs))

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def set_attributes(self, values: Mapping[str, object]) -> None:
        """Sets these on each simulator just before its next reset, and on any that is made later."""
        known = self._attributes
        changed = {name: value for name, value in values.items() if name not in known or not _same(value, known[name])}
        for env in self.envs if changed else ():
            env.set_attributes(changed)
        self._attributes |= copy.deepcopy(changed)

    def act_as_trained_for(self, space: Space) -> None:
        """A policy that was trained for other bounds then asks for the same physical actions."""
        self.actions = Actions(self.task.action_space, self.task.preprocessing, space)

    def controller(self, index: int) -> Controller:
        """This simulator's copy of the user's controller."""
        assert self.make_controller is not None
        if index not in self._controllers:
            self._controllers[index] = self.make_controller()
        return self._controllers[index]

    def observation(self, index: int) -> object:
        """The raw observation that the simulator's latest reset or step returned."""
        return self._observations[index]

    def info(self, index: int) -> object:
        """The info that came with `observation`."""
        return self._infos[index]

    def positions(self, indices: list[int]) -> np.ndarray:
        """[simulators, numbers]: where the actuators of episodes that have just started stand, or NaN if unknown."""
        return np.array([self._position_in(self.info(index)) for index in indices])

    def can_start(self, indices: list[int]) -> list[int]:
        """The subset of `indices` that can start an episode at once."""
        return indices

    def start(self, scenarios: Mapping[int, Scenario]) -> Progress[dict[int, str]]:
        """Starts an episode in each of these simulators. Returns the cause for each that gave a non-finite number."""
        failures = yield from self._reset(scenarios)
        for index, scenario in scenarios.items():
            of_actuators = scenario.plant.keys() & {ACTUATOR_GAIN, DEAD_TIME}
            if self._actuators is None and of_actuators:
                refuse_bad_plant(scenario.plant, self.actions)
                self._actuators = Actuators(self.actions, self.count)
                for name in of_actuators & self.envs[index].argument_names:
                    notice(
                        f"Varying {name} acts on the actions, on top of the simulator's own argument of that name, "
                        "which stays as it is. To vary that argument, give it another name."
                    )
            if self._actuators is not None:
                refuse_bad_plant(scenario.plant)
                self._actuators.reset(index, scenario.plant, self.positions([index])[0])
        return failures

    def step(self, applied: np.ndarray, indices: np.ndarray) -> Progress[Outcome]:
        """Takes one simulator step in these simulators. `applied` is [count, actions.size], from -1 to 1 or one-hot.

        It updates `frames`, except for their images, which wait for `capture`.
        """
        numbers = self.actions.to_numbers(applied)
        return self._step(numbers if self._actuators is None else self._actuators(numbers, indices), indices)

    def capture(self, indices: np.ndarray) -> dict[int, str]:
        """Puts the images in `frames`, only once a policy step as they are slow. Returns failures like `start`."""
        failures = {}
        for index in indices.tolist():
            try:
                self._encode_images(index)
            except NonFinite as error:
                failures[index] = str(error)
        return failures

    def abandon(self, index: int) -> None:
        """Says that this simulator's plant must be reset before it is used again, though its episode has not ended."""

    def _position_in(self, info: object) -> np.ndarray:
        try:
            return self.actions.position_in(info)
        except Refusal as refusal:
            if self.task.preprocessing.tracking:
                raise
            if not self._has_ignored_position:  # the simulator may mean something else by that key
                notice(f"{refusal} Until then it is not taken for the actuators' position.")
            self._has_ignored_position = True
            return self.actions.position_in(None)

    def _allocate(self, count: int) -> None:
        self.count = count
        self.frames = self.task.observer.blank_frames(count)
        self._vector_fields = [(self.frames[name], encode) for name, encode in self.task.observer.vectors.items()]
        self._observations: list[object] = [None] * count
        self._infos: list[object] = [None] * count
        self._actuators = None

    def _reset(self, scenarios: Mapping[int, Scenario]) -> Progress[dict[int, str]]:
        failures = {}
        for index, scenario in scenarios.items():
            started = time.perf_counter()
            is_new = not _same(scenario.arguments, self._arguments.get(index, {}))
            if is_new:
                yield SET_UP_SECONDS
                self._make_again(index, scenario.arguments)
            self._observations[index], self._infos[index] = self.envs[index].reset(scenario.seed)
            if is_new:  # the reset counts, since many simulators start up only then
                self.seconds_to_make = min(self.seconds_to_make or math.inf, time.perf_counter() - started)
            try:
                self._encode(index, ended=False)
                self._encode_images(index)
            except NonFinite as error:
                failures[index] = str(error)
            yield None
        return failures

    def _make_again(self, index: int, arguments: dict[str, Any]) -> None:
        self.envs[index].close()  # first, since it may hold a port or a licence
        try:
            env = self.envs[index] = self._make_env(index, arguments)
        except Refusal as refusal:
            raise Refusal(f"The simulator cannot be varied to {redact_arguments(arguments)}. {refusal}") from None
        self._arguments[index] = arguments
        env.set_attributes(self._attributes)
        task = _task_of(env, self.task.preprocessing)
        if task.action_space != self.task.action_space or _widths(task) != _widths(self.task):
            raise Refusal(
                f"With {redact_arguments(arguments)}, the simulator has {task}, and without them {self.task}. "
                "Vary only arguments that leave its spaces as they are."
            )

    def _step(self, numbers: np.ndarray, indices: np.ndarray) -> Progress[Outcome]:
        outcome = Outcome(np.zeros(self.count), np.zeros(self.count), {}, {})
        actions = self.actions.numbers_to_simulator(numbers)
        for index in indices.tolist():
            env = self.envs[index]
            self._observations[index], reward, terminated, truncated, self._infos[index] = env.step(actions[index])
            try:
                reward = _reward_as_float(reward)
                learning_reward = _reward_as_float(env.normalise_reward(reward)) if env.normalise_reward else reward
                self._encode(index, ended=terminated or truncated)
            except NonFinite as error:
                outcome.failures[index] = str(error)
            else:
                outcome.rewards[index] = reward
                outcome.learning_rewards[index] = learning_reward
                if terminated or truncated:
                    outcome.endings[index] = "terminated" if terminated else "time_limit"
            yield None
        return outcome

    def _encode(self, index: int, ended: bool) -> None:
        """Writes a simulator's frame, except its images. Only an episode's last mask may allow nothing."""
        observation = self._observations[index]
        env = self.envs[index]
        for field, encode in self._vector_fields:
            field[index] = encode(observation)
        if self._checked < _CHECKED_OBSERVATIONS:
            self._check_fit(observation)
        if self.actions.choices:
            self.frames["mask"][index] = True
            if (given := env.mask(self._infos[index], observation)) is not None:
                self._note_masks()
                if self.actions.allows_any(mask := read_mask(self.actions, given)):
                    self.frames["mask"][index] = mask
                elif not ended:
                    raise allows_nothing(env.steps)

    def _check_fit(self, observation: object) -> None:
        self._checked += 1
        if self._checked == 1 and self.envs[0].begins_with_placeholders():
            self.report_misfit(
                "DelayObservation begins each episode with zeros, or the nearest bounds of observation_space, which "
                "are taken for true readings and set-points. Use a Loop's dead_time, or a delay that begins by "
                "repeating the first reading."
            )
        for name, encode in list(self._fitting_encoders.items()):
            if misfit := encode.misfit(observation):
                if misfit.is_ruinous and self._checked <= _TRIED_OBSERVATIONS:
                    raise Refusal(misfit.text)
                self.report_misfit(misfit.text)
                del self._fitting_encoders[name]

    def _encode_images(self, index: int) -> None:
        for name, encode in self.task.observer.cameras.items():
            from_pixels = self.task.preprocessing.from_pixels
            self.frames[name][index] = encode(_picture(self.envs[index]) if from_pixels else self.observation(index))

    def _note_masks(self) -> None:
        if not self.task.masked:
            self.task = dataclasses.replace(self.task, masked=True)


class Actuators:
    """The gain and the dead time between the commanded actions and a batch of simulators.

    Actions are [simulators, numbers], in the simulator's units. What comes out is within the action space.
    """

    def __init__(self, actions: Actions, count: int) -> None:
        boxes = [head.space for _, head in actions.heads if isinstance(head.space, Box)]
        self._low, self._high = np.hstack([[box.low, box.high] for box in boxes])
        self._is_whole = np.hstack([[np.dtype(box.dtype).kind != "f"] * box.width for box in boxes])
        self._rest = np.zeros((count, actions.numbers))
        self._gains = np.ones((count, 1))
        self._dead_times = np.zeros(count, int)
        self._commands = np.zeros((count, 1, actions.numbers))  # each simulator's latest, newest first

    def reset(self, index: int, plant: Mapping[str, Any], position: np.ndarray) -> None:
        """`position` is where the actuators stand. Where it is NaN they stand at zero, or the bound nearest to it."""
        self._rest[index] = np.clip(np.nan_to_num(position), self._low, self._high)
        self._gains[index] = plant.get(ACTUATOR_GAIN, 1)
        self._dead_times[index] = plant.get(DEAD_TIME, 0)
        if (missing := self._dead_times[index] + 1 - self._commands.shape[1]) > 0:
            self._commands = np.pad(self._commands, [(0, 0), (0, missing), (0, 0)])
        self._commands[index] = self._rest[index]

    def __call__(self, commands: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Advances these simulators by one step, and returns what reaches the simulators."""
        self._commands[indices] = np.concatenate([commands[indices, None], self._commands[indices, :-1]], 1)
        delayed = self._commands[indices, self._dead_times[indices]]
        rest = self._rest[indices]
        reached = commands.copy()
        reached[indices] = np.clip(rest + self._gains[indices] * (delayed - rest), self._low, self._high)
        return np.where(self._is_whole, np.rint(reached), reached)


def _task_of(env: AnyEnv, preprocessing: Preprocessing) -> Task:
    """The environment's task. Its own TRACKING stands in for None, and its own limits hold beside LIMITS."""
    observation_space = env.observation_space
    if preprocessing.from_pixels:
        env.reset(None)
        observation_space = observation_box(np.zeros(_picture(env).shape), 255, np.uint8)
    elif preprocessing.tracking is None:
        preprocessing = dataclasses.replace(preprocessing, tracking=env.tracking())
    limits = dict(env.limits() or ()) | dict(preprocessing.limits or ())
    gain = float(env.normalise_reward(1.0) - env.normalise_reward(0.0)) if env.normalise_reward else 1.0
    return Task(
        observation_space,
        env.action_space,
        dataclasses.replace(preprocessing, limits=tuple(limits.items()) or None),
        reward_gain=gain or 1.0,
        has_goals=env.goals is not None and not preprocessing.from_pixels,
        vector_size=env.vector_size,
        action_names=env.action_names(),
        step_seconds=env.step_seconds and env.step_seconds * preprocessing.action_repeat,
    )


def _widths(task: Task) -> list[tuple]:
    return [(place, leaf.width) for place, leaf in leaves(task.observation_space)]


def _same(value: Any, other: Any) -> bool:
    """Whether two values are equal, with any arrays inside them."""
    if isinstance(value, Mapping) and isinstance(other, Mapping):
        return value.keys() == other.keys() and all(_same(value[key], other[key]) for key in value)
    if isinstance(value, list | tuple) and isinstance(other, list | tuple):
        return len(value) == len(other) and all(map(_same, value, other))
    return np.array_equal(value, other)


def _picture(env: AnyEnv) -> np.ndarray:
    picture = env.picture()
    if picture is None:
        raise Refusal('FROM_PIXELS needs render() to return an RGB array under render_mode="rgb_array".')
    return picture


def _reward_as_float(reward: object) -> float:
    if not isinstance(reward, float):
        array = np.asarray(reward)
        if array.size != 1 or array.dtype.kind not in "biuf":
            found = f"has shape {array.shape}" if array.size != 1 else f"is {reward!r}"
            raise Refusal(f"The reward {found}. Return one number, such as a weighted sum of your objectives.")
        reward = float(array.item())
    if not abs(number := float(reward)) < LARGEST_NUMBER:
        raise NonFinite(f"the reward is {number}")
    return number


def numbers_in(info: object) -> dict[str, float]:
    """The finite numbers in an info dict, and as "outer/inner" those in the dicts directly inside it."""
    if not isinstance(info, dict):
        return {}
    found = {}
    for key, value in info.items():
        inner = {f"{key}/{name}": item for name, item in value.items()} if isinstance(value, dict) else {key: value}
        for name, item in inner.items():
            number = item.item() if isinstance(item, np.ndarray | np.generic) and item.size == 1 else item
            if isinstance(number, int | float | Fraction) and -LARGEST_NUMBER < number < LARGEST_NUMBER:
                found[str(name)] = float(number)
    found.pop("TimeLimit.truncated", None)
    return dict(itertools.islice(found.items(), _MOST_INFO_NUMBERS))
