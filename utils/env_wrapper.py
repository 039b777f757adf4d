"""A worked simulator to copy: a gantry crane that must set its load over a mark without swinging it.

python train.py ENV=utils/env_wrapper.py:Crane
python utils/env_wrapper.py      scores the hand-written controller
"""

import math
from typing import Any

import cv2
import gymnasium
import numpy as np

GRAVITY = 9.81  # m/s^2
TROLLEY_MASS = 600.0  # kg
FRICTION = 150.0  # N per m/s
MOST_FORCE = 3000.0  # N
RAIL = 10.0  # m to each side
TIME_STEP = 0.1  # s
SUBSTEPS = 5
EPISODE_STEPS = 200


class Crane(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 1 / TIME_STEP}  # noqa: RUF012

    # ENV_KWARGS arrive here. Take render_mode too, or play cannot record.
    def __init__(self, load_mass: float = 1000.0, rope: float = 4.0, render_mode: str | None = None) -> None:
        self.load_mass, self.rope, self.render_mode = load_mass, rope, render_mode
        # Physical units are fine, and observations need no bounds. Actions do: they are the actuator's limits.
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,), np.float64)
        self.action_space = gymnasium.spaces.Box(-MOST_FORCE, MOST_FORCE, (1,), np.float64)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)  # seeds self.np_random, from which all randomness should come
        self.position, self.mark = self.np_random.uniform(-0.6 * RAIL, 0.6 * RAIL, 2)
        self.angle = self.np_random.uniform(-0.1, 0.1)
        self.speed = self.angular_speed = 0.0
        self.steps = 0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        force = float(action[0])
        for _ in range(SUBSTEPS):
            self._integrate(force, TIME_STEP / SUBSTEPS)
        self.steps += 1
        miss = abs(self.position + self.rope * math.sin(self.angle) - self.mark)
        # Say what you want, in any unit: here, metres off the mark, with swing and effort as lesser evils.
        reward = -TIME_STEP * (miss + 5 * abs(self.angle) + 0.1 * (force / MOST_FORCE) ** 2)
        # Running out of time is truncation. Termination is for a state from which nothing follows.
        truncated = self.steps >= EPISODE_STEPS
        info = {"miss_m": miss, "is_success": miss < 0.1 and abs(self.angle) < 0.02}
        return self._observe(), reward, False, truncated, info

    def render(self) -> np.ndarray:
        picture = np.full((200, 560, 3), 250, np.uint8)

        def at(x: float, drop: float) -> tuple[int, int]:
            return round(280 + 26 * x), round(36 + 26 * drop)

        load = at(self.position + self.rope * math.sin(self.angle), self.rope * math.cos(self.angle))
        cv2.line(picture, at(-RAIL, 0), at(RAIL, 0), (120, 120, 120), 3)
        cv2.rectangle(
            picture, at(self.mark - 0.6, self.rope + 0.7), at(self.mark + 0.6, self.rope + 0.9), (0, 158, 115), -1
        )
        cv2.line(picture, at(self.position, 0), load, (40, 40, 40), 1, cv2.LINE_AA)
        cv2.rectangle(picture, at(self.position - 0.6, -0.3), at(self.position + 0.6, 0.3), (0, 114, 178), -1)
        cv2.circle(picture, load, 12, (213, 94, 0), -1, cv2.LINE_AA)
        return picture

    def _observe(self) -> np.ndarray:
        return np.array([self.position - self.mark, self.speed, self.angle, self.angular_speed])

    def _integrate(self, force: float, seconds: float) -> None:
        sin, cos = math.sin(self.angle), math.cos(self.angle)
        pull = self.load_mass * sin * (self.rope * self.angular_speed**2 + GRAVITY * cos)
        acceleration = (force - FRICTION * self.speed + pull) / (TROLLEY_MASS + self.load_mass * sin**2)
        self.speed += acceleration * seconds
        self.angular_speed -= (acceleration * cos + GRAVITY * sin) / self.rope * seconds
        self.position += self.speed * seconds
        self.angle += self.angular_speed * seconds


def hand_written(observation: np.ndarray) -> np.ndarray:
    """Proportional-derivative control of the trolley, which also leans into the swing to damp it."""
    error, speed, angle, _ = observation
    return np.clip([-1200 * error - 2400 * speed + 4000 * angle], -MOST_FORCE, MOST_FORCE)


def score(controller: Any, episodes: int = 100, **plant: Any) -> tuple[float, float]:
    """The mean return and the share of successes, on the seeds that `d4pg evaluate` uses."""
    crane, total, successes = Crane(**plant), 0.0, 0
    for seed in range(episodes):
        observation, info = crane.reset(seed=seed)
        for _ in range(EPISODE_STEPS):
            observation, reward, _, _, info = crane.step(controller(observation))
            total += reward
        successes += info["is_success"]
    return total / episodes, successes / episodes


if __name__ == "__main__":
    print("Mean return {:.4g}, success rate {:.0%}".format(*score(hand_written)))
