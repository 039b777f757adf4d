"""Small tasks that each ask one thing of a trainer."""

import time
from typing import Any

import gymnasium
import numpy as np

Outcome = tuple[np.ndarray, float, bool, bool, dict]


class Spot(gymnasium.Env):
    """Name the position of a coloured spot. The return is minus the mean squared error; doing nothing gives -0.33."""

    STEPS = 20
    observation_space = gymnasium.spaces.Box(0, 255, (36, 48, 3), np.uint8)
    action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._step = 0
        return self._draw(), {}

    def step(self, action: np.ndarray) -> Outcome:
        self._step += 1
        reward = -float(np.square(action - self._position).mean()) / self.STEPS
        return self._draw(), reward, False, self._step == self.STEPS, {}

    def _draw(self) -> np.ndarray:
        self._position = self.np_random.uniform(-1, 1, 2)
        top, left = np.rint((self._position + 1) / 2 * (32, 44)).astype(int)
        picture = np.full((36, 48, 3), (30, 40, 60), np.uint8)
        picture[top : top + 4, left : left + 4] = (255, 160, 0)
        return picture


class Waiting(gymnasium.Wrapper):
    """A task whose every step waits, as one does that talks to another program."""

    def __init__(self, name: str = "LunarLanderContinuous-v3", seconds: float = 0.004) -> None:
        super().__init__(gymnasium.make(name))
        self._seconds = seconds

    def step(self, action: np.ndarray) -> Any:
        time.sleep(self._seconds)
        return self.env.step(action)


class Docking(gymnasium.Env):
    """A puck in a plane must come to rest in a small, far berth. Each step costs 1, so chance finds no clue."""

    STEPS = 150
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,), np.float64)
    action_space = gymnasium.spaces.Box(-1, 1, (2,), np.float64)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._state, self._step = np.append(self.np_random.uniform(3, 4, 2), (0, 0)), 0
        return self._state.copy(), {}

    def step(self, action: np.ndarray) -> Outcome:
        self._step += 1
        self._state[2:] += 0.1 * action
        self._state[:2] += 0.1 * self._state[2:]
        docked = bool(np.abs(self._state).max() < 0.25)
        return self._state.copy(), -1.0, docked, self._step == self.STEPS, {"is_success": docked}


def timid_pilot(observation: np.ndarray) -> np.ndarray:
    return np.clip(-0.5 * observation[:2] - 1.8 * observation[2:], -1, 1)


def best_pilot(observation: np.ndarray) -> np.ndarray:
    """Full thrust and then full braking, aimed at the berth's near edge. It is close to the fastest way."""
    distance, speed = np.maximum(observation[:2] - 0.2, 0), observation[2:]
    return np.clip((-np.sqrt(0.0025 + 2 * distance + 0.04) + 0.05 - 0.1 * speed * 0.5 - speed) / 0.1, -1, 1)
