"""Other people's simulators, each with a tuned PI. Their packages are no dependency of d4pg:

pip install pcgym==0.1.8 gym-electric-motor==3.0.3 gymnasium-robotics==1.4.2 highway-env
"""

import types
import warnings
from typing import Any

import gymnasium
import numpy as np

Outcome = tuple[Any, float, bool, bool, dict]


class Reactor(gymnasium.Env):
    """pcgym's stirred tank. The coolant's temperature must hold a concentration on three set-points in turn.

    The observation is the concentration, the temperature and the set-point. pcgym by itself has one schedule of
    set-points, takes no seed, and calls its time limit a termination.
    """

    SAMPLES = 60
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,), np.float64)

    def __init__(self, heat_transfer: float = 1.0) -> None:
        with warnings.catch_warnings(action="ignore"):
            import pcgym.model_classes

        model = pcgym.model_classes.cstr(UA=5e4 * heat_transfer, int_method="casadi")
        spaces: dict = {"o_space": ([0.7, 300, 0.8], [1, 350, 0.9]), "a_space": ([295], [302])}
        options: dict = {
            name: {"low": np.float32(low), "high": np.float32(high)} for name, (low, high) in spaces.items()
        }
        options |= {"custom_model": model, "N": self.SAMPLES, "tsim": 26, "r_scale": {"Ca": 1e3}}
        options |= {"SP": {"Ca": [0.87] * self.SAMPLES}, "x0": np.array([0.87, 325.0, 0.87])}
        self._tank = pcgym.make_env(options | {"normalise_a": False, "normalise_o": False})
        self.action_space = self._tank.action_space

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        draw = self.np_random.uniform
        self._schedule = draw(0.85, 0.90, 3).repeat(self.SAMPLES // 3)
        # One sample late, so that a step is paid by the set-point that it was shown.
        self._tank.SP = {"Ca": [self._schedule[0], *self._schedule]}
        self._tank.env_params["x0"] = np.array([draw(0.86, 0.89), draw(322, 326), self._schedule[0]])
        return self._shown(self._tank.reset()[0]), {}

    def step(self, action: np.ndarray) -> Outcome:
        state, reward, over, *_ = self._tank.step(action.astype(np.float64))
        return self._shown(state), float(reward), False, over, {}

    def _shown(self, state: np.ndarray) -> np.ndarray:
        return np.append(state[:2], self._schedule[self._tank.t])


class ReactorPI:
    """In velocity form, where clipping is all the anti-windup that is needed."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._coolant, self._error = 300.0, 0.0

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        before, self._error = self._error, observation[0] - observation[2]
        self._coolant = min(max(self._coolant + 120 * (self._error - before) + 28 * self._error, 295), 302)
        return np.array([self._coolant], np.float32)


class Motor(gymnasium.Wrapper):
    """gym-electric-motor's PMSM under current control for 50 ms, with the voltages in the rotor's frame."""

    def __init__(self) -> None:
        import gym_electric_motor  # noqa: F401

        motor = gymnasium.make("Cont-CC-PMSM-v0", visualization=(), disable_env_checker=True)
        super().__init__(gymnasium.wrappers.TimeLimit(motor, 500))
        self.action_space = gymnasium.spaces.Box(-1.0, 1.0, (2,), np.float64)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        self._seen, info = self.env.reset(seed=seed)
        return self._seen, info

    def step(self, action: np.ndarray) -> Outcome:
        phases = np.exp(1j * np.pi * (self._seen[0][12] - np.arange(3) * 2 / 3))
        self._seen, reward, tripped, over, _ = self.env.step(np.clip((complex(*action) * phases).real, -1, 1))
        return self._seen, float(reward), bool(tripped), over, {}


class MotorPI:
    """Field-oriented, at 10,000 rad/s, with decoupling. It stops integrating at the voltage limit."""

    INDUCTANCES, RESISTANCE, FLUX, BANDWIDTH = np.array([0.37e-3, 1.2e-3]), 0.018, 0.066, 1e4
    AMPERES, VOLTS, RADIANS_A_SECOND, SECONDS = 400, 150, 3 * 418.879, 1e-4  # in one unit, and in one step

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._integral = np.zeros(2)

    def __call__(self, observation: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        state, wanted = observation
        error, (flux_d, flux_q) = self.AMPERES * (wanted - state[5:7]), self.INDUCTANCES * self.AMPERES * state[5:7]
        induced = self.RADIANS_A_SECOND * state[0] * np.array([-flux_q, flux_d + self.FLUX])
        voltages = (self.BANDWIDTH * self.INDUCTANCES * error + self._integral + induced) / self.VOLTS
        self._integral += np.where(np.abs(voltages) < 1, self.BANDWIDTH * self.RESISTANCE * self.SECONDS * error, 0)
        return np.clip(voltages, -1, 1)


def fetch(name: str = "FetchReachDense-v4") -> gymnasium.Env:
    import mujoco
    from gymnasium_robotics.utils import mujoco_utils

    # It compares NumPy integers with MuJoCo's enumerations, which MuJoCo 4 does not hold equal.
    kinds = types.SimpleNamespace(**{key: int(kind) for key, kind in mujoco.mjtJoint.__members__.items()})
    mujoco_utils.mujoco = types.SimpleNamespace(**vars(mujoco) | {"mjtJoint": kinds})
    return gymnasium.make(name, disable_env_checker=True)


class ReachPI:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._integral = np.zeros(3)

    def __call__(self, observation: dict[str, np.ndarray]) -> np.ndarray:
        error = observation["desired_goal"] - observation["achieved_goal"]
        move = 30 * error + self._integral
        self._integral += np.where(np.abs(move) < 1, error, 0)
        return np.append(np.clip(move, -1, 1), 0).astype(np.float32)
