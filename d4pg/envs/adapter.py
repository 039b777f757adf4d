"""Gymnasium's API, the old gym API and the wrappers of older D4PG scripts, behind one set of calls."""

import contextlib
import copy
import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from d4pg.config import fields
from d4pg.errors import Refusal
from d4pg.policy import spaces
from d4pg.policy.actions import mask_in
from d4pg.user_code import parameters_of

_DEFAULT_FPS = 30.0
_GOAL_KEYS = {"observation", "achieved_goal", "desired_goal"}
# Gymnasium's wrappers that take several steps for one, and the attribute that says how many.
_REPEATING_WRAPPERS = {"RepeatAction": "num_repeats", "MaxAndSkipObservation": "_skip"}
_RUNNING_STATISTICS = ("NormalizeObservation", "NormalizeReward", "VecNormalize")


def render_modes(env_or_class: object) -> tuple[str, ...]:
    """The render modes that the environment's metadata declares."""
    metadata = getattr(env_or_class, "metadata", None)  # on a wrapper's class, it is a property
    return tuple(metadata.get("render_modes") or ()) if isinstance(metadata, Mapping) else ()


def is_step_limit(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float | np.integer) and bool(1 <= value < np.inf)


class Goals(NamedTuple):
    """Gymnasium's goal interface. Each takes the achieved goal, the desired goal and an info."""

    reward: Callable[..., object]
    terminated: Callable[..., object] | None


def seed_global_generators(seed: int) -> None:
    """Many simulators draw from these, and not from a generator of their own."""
    random.seed(seed)
    np.random.seed(seed)


def running_statistics_refusal(wrapper: str) -> Refusal:
    return Refusal(
        f"The environment is wrapped in {wrapper}, whose statistics would differ between processes and "
        "be missing from the policy. Remove it: d4pg scales observations and rewards itself."
    )


class AnyEnv:
    """One environment, with Gymnasium's form of reset and step whichever form it has itself.

    Attributes:
        limit: the time limit that it declares, in steps.
        steps: those taken since its reset.
        goals: its goal interface, if it has one.
    """

    vector_size = 0
    argument_names: frozenset[str] = frozenset()  # of the function that made it

    def __init__(self, env: Any, declared_limit: int | None = None, prefix: str = "") -> None:
        for method in ("reset", "step"):
            if not callable(getattr(env, method, None)):
                raise Refusal(f"ENV gave a {type(env).__name__}, which has no {method}(). Give an environment.")
        self.env = env
        self._refuse_running_statistics()
        # Some write reset(self, seed, options), with no defaults.
        self._reset_arguments = dict.fromkeys(parameters_of(env.reset, required=True) & {"seed", "options"})
        self.observation_space = self._space(f"{prefix}observation_space", "get_state_bounds")
        self.action_space = self._space(f"{prefix}action_space", "get_action_bounds")
        self.normalise_reward = getattr(env, "normalise_reward", None)
        self.limit = self._declared_limit() or declared_limit
        self._mask_method = self._method("action_masks")
        self.goals = self._goals()
        self.steps = 0
        self._pending: dict[str, object] = {}  # attributes to set at the next reset

    def set_attributes(self, values: Mapping[str, object]) -> None:
        """Has these attributes set just before the next reset. Refuses any that the environment lacks."""
        for name in values:
            if not self._has(name):
                raise Refusal(
                    f"Cannot set {name!r}: neither the simulator nor a wrapper of it has such an attribute. Check the "
                    "spelling, or set it in the simulator's __init__."
                )
        self._pending |= values

    def _has(self, name: str) -> bool:
        return self._owner(name) is not None

    def _owner(self, name: str) -> object:
        """The outermost layer that has this attribute, or None. One that only forwards it with __getattr__ has not."""
        return next((env for env in self._layers() if inspect.getattr_static(env, name, self) is not self), None)

    def _set(self, name: str, value: object) -> None:
        try:
            setattr(self._owner(name), name, copy.deepcopy(value))  # a copy, which no other simulator shares
        except AttributeError as error:
            raise Refusal(f"Cannot set {name!r} on the simulator: {error}. Give it a setter.") from None

    def _layers(self) -> Iterator[object]:
        """The environment, and those that it wraps."""
        env = self.env
        seen = set()  # a simulator's `env` may be itself, or something that points back to it
        while env is not None and id(env) not in seen:
            seen.add(id(env))
            yield env
            if hasattr(env, "num_envs") and (rows := getattr(env, "__dict__", {}).get("envs")):
                env = rows[0]
            else:  # Stable-Baselines3's vector wrappers call it venv
                env = getattr(env, "venv" if hasattr(env, "venv") else "env", None)

    def _attribute(self, name: str) -> Any:
        """The attribute of the outermost layer that has it, or None."""
        return next((value for env in self._layers() if (value := getattr(env, name, None)) is not None), None)

    def _method(self, name: str) -> Any:
        """Looks up a method as `_attribute` does. A vector overrides it, to call methods in other processes."""
        return self._attribute(name)

    def _declared_limit(self) -> int | None:
        """The time limit of the outermost layer that has one."""
        for env in self._layers():
            # A vector's spec has the registered limit, even if its environments were given another.
            spec = None if hasattr(env, "num_envs") else getattr(env, "spec", None)
            for limit in (
                getattr(env, "_max_episode_steps", None),
                getattr(spec, "max_episode_steps", None),
                getattr(env, "max_episode_steps", None),
            ):
                if is_step_limit(limit):
                    return int(limit)
        return None

    def _refuse_running_statistics(self) -> None:
        for env in self._layers():
            name = next((kind.__name__ for kind in type(env).__mro__ if kind.__name__ in _RUNNING_STATISTICS), None)
            if name and getattr(env, "update_running_mean", True):
                raise running_statistics_refusal(name)

    def _goals(self) -> Goals | None:
        space = self.observation_space
        if not (isinstance(space, spaces.Composite) and dict(space.parts).keys() >= _GOAL_KEYS):
            return None
        reward = self._method("compute_reward")
        return Goals(reward, self._method("compute_terminated")) if callable(reward) else None

    def tracking(self) -> fields.SignalPairs | None:
        """The TRACKING that it declares, as a dict called `tracking`."""
        return self._declared_setting("tracking", fields.signal_pairs)

    def limits(self) -> fields.Bounds | None:
        """The LIMITS that it declares, as a dict called `limits`."""
        return self._declared_setting("limits", fields.bounds)

    def action_names(self) -> tuple[str, ...]:
        """A name for each number of the action, if the environment declares a list or tuple `action_names`."""
        names = self._attribute("action_names")
        return tuple(names) if isinstance(names, list | tuple) and all(type(name) is str for name in names) else ()

    def begins_with_placeholders(self) -> bool:
        """Whether it is wrapped in Gymnasium's DelayObservation, which may be in another process."""
        return self._has("observation_queue") and bool(self._attribute("delay"))

    def model_parameters(self) -> tuple[str, ...]:
        """The names that `set_model_parameters` takes, if it is or wraps a Loop."""
        return tuple(self._attribute("model_parameters")) if self._method("set_model_parameters") else ()

    def set_model_parameters(self, values: Mapping[str, Any]) -> None:
        self._method("set_model_parameters")(values)

    def _declared_setting(self, name: str, parse: Callable[[str, object], Any]) -> Any:
        """An attribute of that name with any other form is the simulator's own business."""
        value = self._attribute(name)
        try:
            return parse(name, value) if isinstance(value, Mapping) else None
        except Refusal:
            return None

    def _space(self, name: str, bounds_method: str) -> spaces.Space:
        """The space of that name or, from an older wrapper, a Box within what `bounds_method` returns."""
        observing = name.endswith("observation_space")
        if (space := getattr(self.env, name, None)) is not None:
            return spaces.describe(space, acting=not observing)
        if not hasattr(self.env, bounds_method):
            raise Refusal(f"The environment has no {name}. Set self.{name} to a gymnasium.spaces.Box in its __init__.")
        low, high = getattr(self.env, bounds_method)()
        if observing and np.ndim(low) == 0 and hasattr(self.env, "get_state_dims"):
            low = np.full(self.env.get_state_dims(), low)
        elif np.ndim(low) == 0 and hasattr(self.env, "get_action_dims"):
            low = np.full(self.env.get_action_dims(), low)
        box = spaces.observation_box if observing else spaces.action_box
        return box(np.atleast_1d(low), high, np.float32)

    def reset(self, seed: int | None) -> tuple[object, object]:
        """The observation and the info."""
        self.steps = 0
        for name in list(self._pending):
            self._set(name, self._pending.pop(name))
        result = self.env.reset(**self._reset_arguments) if seed is None else self._seeded_reset(seed)
        observation, info = result if self._has_info(result) else (result, None)
        if hasattr(self.env, "num_envs"):
            self._refuse_a_batch(observation)
        return observation, info

    def _refuse_a_batch(self, observation: object) -> None:
        """A batch of one would fit the spaces, and its environment would get the first number of each action."""
        place, leaf = next(spaces.leaves(self.observation_space))
        with contextlib.suppress(LookupError, TypeError):  # the encoder says what else does not fit
            if np.shape(spaces.part_at(observation, place)) == (self.env.num_envs, *leaf.shape):
                raise Refusal(
                    f"ENV gave a vector of {self.env.num_envs} environment(s) of an unknown kind. Give one of them, "
                    "a gymnasium.vector.VectorEnv or a Stable-Baselines3 VecEnv."
                )

    def _seeded_reset(self, seed: int) -> Any:
        """Gives the seed to reset() if it takes one, and else to the old API's seeding method."""
        seed_global_generators(seed)
        takes = parameters_of(self.env.reset)
        if "seed" not in takes:
            for name in ("set_random_seed", "seed"):
                if callable(method := getattr(self.env, name, None)):
                    method(seed)
                    break
        if takes & {"seed", "**"}:
            try:
                return self.env.reset(**self._reset_arguments | {"seed": seed})
            except TypeError as error:  # a wrapper passed it on to an old reset()
                if "unexpected keyword argument 'seed'" not in str(error):
                    raise
        return self.env.reset(**self._reset_arguments)

    def _has_info(self, result: object) -> bool:
        """Whether reset() returned (observation, info), and not the old API's bare observation."""
        if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict | None)):
            return False
        # A bare Tuple(anything, Dict) observation looks the same, but for its keys.
        match self.observation_space:
            case spaces.Composite("Tuple", (_, (_, spaces.Composite("Dict", parts)))):
                return {key for key, _ in parts} != set(result[1] or ())
        return True

    def step(self, action: object) -> tuple[object, object, bool, bool, object]:
        """The observation, the reward, terminated, truncated and the info. It truncates at the declared limit."""
        result = self.env.step(action)
        self.steps += 1
        count = len(result) if isinstance(result, (tuple, list)) else 1
        if count == 5:
            observation, reward, terminated, truncated, info = result
        elif count == 4 and isinstance(result[3], bool | np.bool_):
            (observation, reward, terminated, truncated), info = result, {}
        elif count in (3, 4):
            observation, reward, done = result[:3]
            info = result[3] if count == 4 and isinstance(result[3], dict) else {}
            truncated = info.get("TimeLimit.truncated", _flag(done) and self.steps == self.limit)
            terminated = _flag(done) and not truncated
        else:
            raise Refusal(
                f"step() returned {count} value(s). Return (observation, reward, terminated, truncated, info)."
            )
        if not type(terminated) is type(truncated) is bool:
            terminated, truncated = _flag(terminated), _flag(truncated)
        return observation, reward, terminated, truncated or self.steps == self.limit, info

    def mask(self, info: object, observation: object = None) -> object:
        """The action mask that goes with the latest observation, in the simulator's own form, or None."""
        if self._mask_method is not None:
            return self._mask_method() if callable(self._mask_method) else self._attribute("action_masks")
        return mask_in(info, observation)

    def adopt_render_mode(self, render_mode: str) -> None:
        """Sets the innermost environment's render mode, where a wrapper or a factory could not pass it on."""
        inner = getattr(self.env, "unwrapped", self.env)
        if getattr(inner, "render_mode", None) is None and render_mode in render_modes(inner):
            with contextlib.suppress(AttributeError):  # a read-only property
                inner.render_mode = render_mode

    def picture(self) -> np.ndarray | None:
        """The current frame as RGB, or None if the environment draws none."""
        frame = np.asarray(self._render("rgb_array"))
        if frame.ndim not in (2, 3):
            return None
        frame = np.atleast_3d(frame)
        if frame.shape[0] in (1, 3, 4) and frame.shape[2] > 4:
            frame = np.moveaxis(frame, 0, -1)
        if frame.dtype != np.uint8:
            gain = 255 if frame.dtype.kind in "fb" and frame.max() <= 1 else 1
            frame = np.clip(np.rint(frame * gain), 0, 255).astype(np.uint8)
        return np.array(frame[..., :3] if frame.shape[2] >= 3 else frame[..., [0, 0, 0]], order="C")

    def show(self) -> None:
        """Draws in the environment's own window."""
        if getattr(self.env, "render_mode", None) != "human":  # in that mode, step() draws by itself
            self._render("human")

    def _render(self, mode: str) -> object:
        render = getattr(self.env, "render", None)
        with contextlib.suppress(NotImplementedError):
            if render is not None:
                return render(mode=mode) if "mode" in parameters_of(render) else render()
        return None

    @property
    def fps(self) -> float:
        """The frames per second at which its steps play in real time."""
        metadata = self._attribute("metadata") or {}
        if self._method("control_timestep") and self.step_seconds:  # its wrapper's metadata is the same for all
            return 1 / self.step_seconds
        return float(metadata.get("render_fps") or metadata.get("video.frames_per_second") or _DEFAULT_FPS)

    @property
    def step_seconds(self) -> float | None:
        """The simulated time that a step takes, if the environment declares it."""
        method = self._method("control_timestep")  # dm_control's
        seconds = method() if callable(method) else self._attribute("dt")
        if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < float(seconds) < np.inf:
            return None
        return float(seconds) * self._repeats_outside("control_timestep" if callable(method) else "dt")

    def _repeats_outside(self, name: str) -> int:
        """How many steps of the layer that has this attribute are taken for each of ours."""
        repeats = 1
        for env in self._layers():
            if name in getattr(env, "__dict__", ()) or hasattr(type(env), name):
                break
            for kind in type(env).__mro__:
                if kind.__name__ in _REPEATING_WRAPPERS:
                    repeats *= getattr(env, _REPEATING_WRAPPERS[kind.__name__], 1)
        return repeats

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


def _flag(value: object) -> bool:
    """A terminated, truncated or done flag, which may come alone in an array, a list or a dict."""
    if type(value) is bool:
        return value
    flags = np.array(list(value.values()) if isinstance(value, dict) else value, object).ravel()
    if len(flags) != 1 or isinstance(flags[0], str):
        raise Refusal(f"step() says {value!r:.60} for the episode's end. Return one True or False.")
    return bool(flags[0])
