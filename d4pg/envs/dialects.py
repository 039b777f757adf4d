"""Gymnasium's API, the old gym API and the wrappers of older D4PG scripts, behind one set of calls."""

import contextlib
import inspect
import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from d4pg.envs import spaces
from d4pg.errors import Refusal

_DEFAULT_FPS = 30.0


def parameters_of(function: Any, required: bool = False) -> set[str]:
    """The names that a function takes, or only those without a default, with "**" if it takes any."""
    try:
        found = [p for p in inspect.signature(function).parameters.values() if not required or p.default is p.empty]
    except (TypeError, ValueError):
        return set()
    return {"**" if parameter.kind is parameter.VAR_KEYWORD else parameter.name for parameter in found}


def can_draw(env_or_class: Any, render_mode: str) -> bool:
    metadata = getattr(env_or_class, "metadata", None)  # on a wrapper's class, it is a property
    return isinstance(metadata, Mapping) and render_mode in (metadata.get("render_modes") or ())


class AnyEnv:
    def __init__(self, env: Any, declared_limit: int | None = None) -> None:
        for method in ("reset", "step"):
            if not callable(getattr(env, method, None)):
                raise Refusal(f"ENV gave a {type(env).__name__}, which has no {method}(). Give an environment.")
        if getattr(env, "num_envs", 1) > 1 and hasattr(env, "single_action_space"):
            raise Refusal("ENV gave a vector of environments. Give a single one, and set ENVS_PER_AGENT for more.")
        self.env = env
        # Some write reset(self, seed, options), with no defaults.
        self._reset_arguments = dict.fromkeys(parameters_of(env.reset, required=True) & {"seed", "options"})
        self.observation_space = self._space("observation_space", "get_state_bounds")
        self.action_space = self._space("action_space", "get_action_bounds")
        self.normalise_reward = getattr(env, "normalise_reward", None)
        self.limit: int | None = (
            getattr(self._inherited("spec"), "max_episode_steps", None)
            or self._inherited("_max_episode_steps")
            or declared_limit
        )
        self._enforced_limit = declared_limit
        self._steps = 0

    def _inherited(self, name: str) -> Any:
        """An attribute of the environment, or of one that it wraps."""
        env = self.env
        for _ in range(20):
            if (value := getattr(env, name, None)) is not None:
                return value
            env = getattr(env, "env", None)
        return None

    def _space(self, name: str, bounds_method: str) -> spaces.Space:
        observing = name == "observation_space"
        if (space := getattr(self.env, name, None)) is not None:
            return spaces.describe_observations(space) if observing else spaces.describe_actions(space)
        if not hasattr(self.env, bounds_method):
            raise Refusal(f"The environment has no {name}. Set self.{name} to a gymnasium.spaces.Box in its __init__.")
        low, high = getattr(self.env, bounds_method)()
        if observing and np.ndim(low) == 0 and hasattr(self.env, "get_state_dims"):
            low = np.full(self.env.get_state_dims(), low)
        elif np.ndim(low) == 0 and hasattr(self.env, "get_action_dims"):
            low = np.full(self.env.get_action_dims(), low)
        box = spaces.observation_box if observing else spaces.action_box
        return box(np.atleast_1d(low), high, np.float32)

    def reset(self, seed: int | None) -> Any:
        self._steps = 0
        result = self.env.reset(**self._reset_arguments) if seed is None else self._seeded_reset(seed)
        return result[0] if self._has_info(result) else result

    def _seeded_reset(self, seed: int) -> Any:
        # Many simulators draw from the global generators.
        random.seed(seed)
        np.random.seed(seed)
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

    def _has_info(self, result: Any) -> bool:
        if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict | None)):
            return False
        # A bare Tuple(anything, Dict) observation looks the same, but for its keys.
        parts = self.observation_space.get("parts", [])
        last = parts[1][1] if self.observation_space["kind"] == "Tuple" and len(parts) == 2 else {}
        return last.get("kind") != "Dict" or {key for key, _ in last["parts"]} != set(result[1] or ())

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Any]:
        result = self.env.step(action)
        self._steps += 1
        count = len(result) if isinstance(result, tuple | list) else 1
        if count == 5:
            observation, reward, terminated, truncated, info = result
        elif count in (3, 4):
            observation, reward, done = result[:3]
            info = result[3] if count == 4 and isinstance(result[3], dict) else {}
            truncated = info.get("TimeLimit.truncated", _flag(done) and self._steps == self.limit)
            terminated = _flag(done) and not truncated
        else:
            raise Refusal(
                f"step() returned {count} value(s). Return (observation, reward, terminated, truncated, info)."
            )
        return observation, reward, _flag(terminated), _flag(truncated) or self._steps == self._enforced_limit, info

    def adopt_render_mode(self, render_mode: str) -> None:
        """For a wrapper or a factory that has no way to pass the mode on to the environment inside it."""
        inner = getattr(self.env, "unwrapped", self.env)
        if getattr(inner, "render_mode", None) is None and can_draw(inner, render_mode):
            with contextlib.suppress(AttributeError):  # a read-only property
                inner.render_mode = render_mode

    def picture(self) -> np.ndarray | None:
        """The current frame as RGB, or None if the environment draws none."""
        frame = self._render("rgb_array")
        if frame is None or np.ndim(frame) not in (2, 3):
            return None
        frame = np.atleast_3d(frame)
        if frame.dtype != np.uint8:
            gain = 255 if frame.dtype.kind in "fb" and frame.max() <= 1 else 1
            frame = np.clip(np.rint(frame * gain), 0, 255).astype(np.uint8)
        return np.array(frame[..., :3] if frame.shape[2] >= 3 else frame[..., [0, 0, 0]], order="C")

    def show(self) -> None:
        if getattr(self.env, "render_mode", None) != "human":  # in that mode, step() draws by itself
            self._render("human")

    def _render(self, mode: str) -> Any:
        render = getattr(self.env, "render", None)
        with contextlib.suppress(NotImplementedError):
            if render is not None:
                return render(mode=mode) if "mode" in parameters_of(render) else render()
        return None

    @property
    def fps(self) -> float:
        metadata = self._inherited("metadata") or {}
        return float(metadata.get("render_fps") or metadata.get("video.frames_per_second") or _DEFAULT_FPS)

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


def _flag(value: Any) -> bool:
    try:
        return bool(value[0] if isinstance(value, list) and len(value) == 1 else value)
    except ValueError:
        raise Refusal(f"step() says {value} for the episode's end. Return one True or False.") from None
