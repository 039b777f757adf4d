"""Linear plants with a quadratic cost, each with its LQR as the yardstick."""

import gymnasium
import numpy as np
from numpy.typing import ArrayLike


class LinearPlant(gymnasium.Env):
    """dx/dt = A x + B u, sampled with a zero-order hold. Each episode starts off the set-point, which is zero."""

    a: ArrayLike
    b: ArrayLike
    seconds: float  # between samples
    state_costs: ArrayLike
    action_cost: float
    most_action: float
    start: ArrayLike  # each state starts uniform in plus or minus this
    disturbance = 0.005  # at each step, as a share of `start`
    sensor_noise = 0.0  # the same
    stops = np.inf  # no state passes this many times `start`
    steps = 200

    def __init__(self, reward_offset: float = 0.0) -> None:
        from scipy.linalg import expm, solve_discrete_are

        states, inputs = np.shape(self.b)
        held = expm(
            np.block([[np.array(self.a), np.array(self.b)], [np.zeros((inputs, states + inputs))]]) * self.seconds
        )
        self._a, self._b = held[:states, :states], held[:states, states:]
        self._costs, self._start = np.array(self.state_costs, float), np.array(self.start, float)
        self._offset = reward_offset
        effort = self.action_cost * np.eye(inputs)
        value = solve_discrete_are(self._a, self._b, np.diag(self._costs), effort)
        self._gain = np.linalg.solve(effort + self._b.T @ value @ self._b, self._b.T @ value @ self._a)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (states,), np.float64)
        self.action_space = gymnasium.spaces.Box(-self.most_action, self.most_action, (inputs,), np.float64)

    def lqr(self, observation: np.ndarray) -> np.ndarray:
        return np.clip(-self._gain @ observation, -self.most_action, self.most_action)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._state, self._step = self.np_random.uniform(-self._start, self._start), 0
        self._noise = self.np_random.normal(size=(self.steps + 1, 2, len(self._start))) * self._start
        return self._sense(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        cost = float(self._costs @ self._state**2 + self.action_cost * action @ action)
        self._state = self._a @ self._state + self._b @ action + self.disturbance * self._noise[self._step, 0]
        if self.stops < np.inf:
            self._state = np.clip(self._state, -self.stops * self._start, self.stops * self._start)
        self._step += 1
        return self._sense(), self._offset - cost, False, self._step >= self.steps, {}

    def _sense(self) -> np.ndarray:
        return self._state + self.sensor_noise * self._noise[self._step, 1]


class Drive(LinearPlant):
    """Fast: a motor turns a load through a springy shaft. Load angle and speed, the shaft's twist, motor speed."""

    a = ((0, 1, 0, 0), (0, -0.6, 300, 0.5), (0, -1, 0, 1), (0, 1, -600, -1.1))
    b = ((0,), (0,), (0,), (100,))
    seconds, action_cost, most_action = 0.02, 0.05, 2.0
    state_costs, start = (1, 0.001, 1, 0), (0.5, 1, 0.02, 1)


class Aircraft(LinearPlant):
    """A height hold. Angle of attack, pitch rate, pitch, height and the elevator's lagging position."""

    a = ((-1.2, 1, 0, 0, -0.1), (-4, -1.8, 0, 0, -6), (0, 1, 0, 0, 0), (-60, 0, 60, 0, 0), (0, 0, 0, 0, -8))
    b = ((0,), (0,), (0,), (0,), (8,))
    seconds, action_cost, most_action = 0.1, 10.0, 0.35
    state_costs, start = (0, 1, 5, 0.01, 0), (0.03, 0.03, 0.05, 10, 0.01)


class Tanks(LinearPlant):
    """Slow, with an inverse response: four tanks, whose pumps mostly feed the tank above the other's level."""

    a = ((-1 / 63, 0, 1 / 39, 0), (0, -1 / 91, 0, 1 / 56), (0, 0, -1 / 39, 0), (0, 0, 0, -1 / 56))
    b = ((0.048, 0), (0, 0.035), (0, 0.078), (0.056, 0))
    seconds, action_cost, most_action = 5.0, 0.05, 3.0
    state_costs, start = (1, 1, 0, 0), (2, 2, 1, 1)


class Balance(LinearPlant):
    """Unstable: a pole on a cart, between stops. The cart's position and speed, the pole's angle and speed."""

    a = ((0, 1, 0, 0), (0, -0.1, -1, 0), (0, 0, 0, 1), (0, 0.1, 11, 0))
    b = ((0,), (1,), (0,), (-1,))
    seconds, action_cost, most_action, stops = 0.05, 0.02, 15.0, 10
    state_costs, start = (1, 0.1, 5, 0.1), (0.5, 0.4, 0.1, 0.3)


class NoisyServo(LinearPlant):
    """A servo's angle, speed and current, through noisy sensors. The LQR has the same sensors, and no filter."""

    a = ((0, 1, 0), (0, -2, 20), (0, -1, -20))
    b = ((0,), (0,), (20,))
    seconds, action_cost, most_action, steps = 0.05, 0.1, 3.0, 100
    state_costs, start = (1, 0.01, 0), (1, 2, 0.5)
    disturbance, sensor_noise = 0.02, 0.05


class LQR:
    def __init__(self, plant: type[LinearPlant]) -> None:
        self._plant = plant()

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        return self._plant.lqr(observation)


DriveLQR, AircraftLQR, TanksLQR, BalanceLQR, NoisyServoLQR = map(LQR, (Drive, Aircraft, Tanks, Balance, NoisyServo))
