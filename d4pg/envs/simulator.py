"""One environment as the rest of the project sees it: checked arrays out, one kind of step."""

from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from d4pg.envs.dialects import AnyEnv
from d4pg.envs.observations import NonFinite
from d4pg.envs.spaces import observation_box
from d4pg.envs.task import Controls, Task
from d4pg.errors import Refusal

UNDECLARED_LIMIT = 10_000  # steps, so that a simulator that never ends an episode still gives scores
_LARGEST_NUMBER = 1e19  # its square still fits float32
_MOST_INFO_NUMBERS = 64


class Step(NamedTuple):
    observation: np.ndarray
    reward: float  # as the simulator gave it
    learning_reward: float  # after an older wrapper's normalise_reward()
    terminated: bool
    truncated: bool
    info: Any


class Simulator:
    """Raises NonFinite from `reset` or `step` instead of passing on a bad number."""

    def __init__(self, env: AnyEnv, controls: Controls) -> None:
        self.env = env
        self._controls = controls
        observation_space = env.observation_space
        if controls.from_pixels:
            env.reset(None)
            observation_space = observation_box(np.zeros(self._picture().shape), 255, np.uint8)
        gain = float(env.normalise_reward(1.0) - env.normalise_reward(0.0)) if env.normalise_reward else 1.0
        self.task = Task(observation_space, env.action_space, controls, gain or 1.0)
        self._observer = self.task.observer()
        self._limit = controls.max_episode_steps or (None if env.limit else UNDECLARED_LIMIT)
        self._steps = 0

    def reset(self, seed: int | None = None) -> np.ndarray:
        self._steps = 0
        self._observer.reset()
        return self._observe(self.env.reset(seed))

    def step(self, action: Any) -> Step:
        total = learning_total = 0.0
        for repeats_left in reversed(range(self._controls.action_repeat)):
            # A simulator may change the array that it is given.
            observation, given, terminated, truncated, info = self.env.step(action.copy() if repeats_left else action)
            reward = _number(given)
            total += reward
            learning_total += _number(self.env.normalise_reward(reward)) if self.env.normalise_reward else reward
            if terminated or truncated:
                break
        self._steps += 1
        truncated = truncated or self._steps == self._limit
        return Step(self._observe(observation), total, learning_total, terminated, truncated, info)

    def _observe(self, observation: Any) -> np.ndarray:
        return self._observer(self._picture() if self._controls.from_pixels else observation)

    def _picture(self) -> np.ndarray:
        picture = self.env.picture()
        if picture is None:
            raise Refusal('FROM_PIXELS needs render() to return an RGB array under render_mode="rgb_array".')
        return picture


def _number(reward: Any) -> float:
    if not isinstance(reward, float):
        array = np.asarray(reward)
        if array.size != 1 or array.dtype.kind not in "biuf":
            found = f"has shape {array.shape}" if array.size != 1 else f"is {reward!r}"
            raise Refusal(f"The reward {found}. Return one number, such as a weighted sum of your objectives.")
        reward = array.item()
    if not abs(reward) < _LARGEST_NUMBER:
        raise NonFinite(f"the reward is {reward}")
    return float(reward)


def numbers_in(info: Any) -> dict[str, float]:
    """The finite numbers in an info dict and in the dicts directly inside it."""
    found = {}
    for key, value in info.items() if isinstance(info, dict) else ():
        inner = {f"{key}/{name}": item for name, item in value.items()} if isinstance(value, dict) else {key: value}
        for name, item in inner.items():
            number = item.item() if isinstance(item, np.ndarray | np.generic) and item.size == 1 else item
            if isinstance(number, int | float | Fraction) and -_LARGEST_NUMBER < number < _LARGEST_NUMBER:
                found[str(name)] = float(number)
    found.pop("TimeLimit.truncated", None)
    return dict(list(found.items())[:_MOST_INFO_NUMBERS])
