"""Six nonlinear plants, each with the cost of the best open-loop plan from the same ten starts.

    python train.py ENV=utils.benchmarks.nonlinear_plants:Rocket RUN_DIR=run
    python -m utils.benchmarks.nonlinear_plants Rocket run    # the policy's cost over the optimum's
    python -m utils.benchmarks.nonlinear_plants Rocket        # finds the optimum again, after `pip install casadi`

Nothing is random but the start, so feedback can gain nothing over the best plan. The solver finds local optima, and
the best from several guesses is kept. These plants are held out: no default was chosen by its score on them.
"""

import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from numpy import cos, exp, pi, sin, tan, tanh  # which also take CasADi's symbols

SEEDS = range(71_000, 71_010)
GRAVITY = 9.81

Vector = Sequence[Any]  # of numbers, or of symbols
Policy = Callable[[np.ndarray], Any]


class Plant(gymnasium.Env):
    """A subclass gives its differential equations and the cost of a step. The reward is minus that cost."""

    period: float  # in the plant's own unit of time
    steps: int
    action_bounds: tuple[tuple[float, float], ...]
    start_bounds: tuple[tuple[float, float], ...]  # each state starts uniformly between these
    optimum: float  # the mean cost of an episode under the best plans, over SEEDS
    is_timed = False  # its end is part of the task, and not just a time limit
    guesses = 3  # from which the solver starts

    def __init__(self) -> None:
        low, high = np.array(self.action_bounds, float).T
        self.action_space: gymnasium.spaces.Box = gymnasium.spaces.Box(low, high, dtype=np.float64)
        observation, _ = self.reset(seed=0)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, observation.shape, np.float64)

    def rates(self, state: Vector, action: Vector) -> Vector:
        raise NotImplementedError

    def cost(self, state: Vector, action: Vector) -> Any:
        """Of the step that `action` has ended in `state`."""
        raise NotImplementedError

    def observe(self, state: Vector) -> Vector:
        return state

    def following(self, state: Vector, action: Vector) -> Vector:
        """The state one period later, by the midpoint rule."""

        def moved(rates: Vector, time: float) -> Vector:
            return [value + time * rate for value, rate in zip(state, rates, strict=True)]

        halfway = moved(self.rates(state, action), self.period / 2)
        return moved(self.rates(halfway, action), self.period)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state: Vector = [self.np_random.uniform(low, high) for low, high in self.start_bounds]
        self._steps_left = self.steps
        return np.array(self.observe(self.state)), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        applied = np.clip(action, self.action_space.low, self.action_space.high).tolist()
        self.state = self.following(self.state, applied)
        self._steps_left -= 1
        ended = self._steps_left == 0
        reward = -float(self.cost(self.state, applied))
        return np.array(self.observe(self.state)), reward, ended and self.is_timed, ended and not self.is_timed, {}


class BoilerDrum(Plant):
    """Feed water and firing must restore a drum's level and pressure. Time is in seconds, and levels in cm.

    Cold feed water collapses the steam bubbles under the surface, so the level first falls when water is added.
    """

    period = 6.0
    steps = 130
    action_bounds = ((0.3, 1.7), (0.5, 1.5))  # feed water and firing, as shares of the rated load
    start_bounds = ((-12, 12), (-4, 4), (0.85, 1.15))
    optimum = 33.512

    def rates(self, state: Vector, action: Vector) -> Vector:
        _, bubbles, pressure = state
        feed, firing = action
        steam = pressure * (1.3 - 0.3 * pressure)
        settled_bubbles = 22 * (firing * exp(1 - pressure) - 1) - 30 * tanh(feed - 1)
        return 0.16 * (feed - steam), (settled_bubbles - bubbles) / 35, (firing - steam - 0.2 * (feed - 1)) / 170

    def observe(self, state: Vector) -> Vector:
        water, bubbles, pressure = state
        return water + bubbles, bubbles, pressure

    def cost(self, state: Vector, action: Vector) -> Any:
        level, _, pressure = self.observe(state)
        feed, firing = action
        return (level / 5) ** 2 + (10 * (pressure - 1)) ** 2 + 2 * (feed - 1) ** 2 + 4 * (firing - 1) ** 2


class Rocket(Plant):
    """A rocket with one swivelling engine must come to a hover over its pad. To lean left, it first pushes right."""

    period = 0.1
    steps = 120
    action_bounds = ((0.4, 1.7), (-0.2, 0.2))  # thrust over weight, and the engine's angle
    start_bounds = ((-15, 15), (-10, 10), (-0.3, 0.3), (-3, 3), (-4, 2), (-0.2, 0.2))
    optimum = 39.147

    def rates(self, state: Vector, action: Vector) -> Vector:
        _, _, lean, sideways, upwards, spin = state
        thrust, swivel = action
        push = GRAVITY * thrust
        return (
            sideways,
            upwards,
            spin,
            push * sin(lean - swivel) - 0.04 * sideways,
            push * cos(lean - swivel) - GRAVITY - 0.02 * upwards,
            0.55 * push * sin(swivel) - 0.08 * spin,
        )

    def cost(self, state: Vector, action: Vector) -> Any:
        offset, height, lean, sideways, upwards, spin = state
        thrust, swivel = action
        motion = 0.01 * (sideways**2 + upwards**2) + lean**2 + 0.3 * spin**2
        return 0.02 * (offset**2 + height**2) + motion + 0.5 * (thrust - 1) ** 2 + 3 * swivel**2


class Bicycle(Plant):
    """A riderless bicycle at 4 m/s must stay up and join a line. To turn one way, it first steers the other."""

    period = 0.05
    steps = 130
    action_bounds = ((-0.5, 0.5),)  # the steering angle that its servo is asked for
    start_bounds = ((-2, 2), (-0.25, 0.25), (-0.12, 0.12), (-0.2, 0.2), (0, 0))
    optimum = 6.4811

    def rates(self, state: Vector, action: Vector) -> Vector:
        _, heading, lean, falling, steering = state
        speed = 4.0
        turning = speed * tan(steering) / 1.15
        tipping = (GRAVITY * sin(lean) - speed * turning * cos(lean)) / 1.3
        return speed * sin(heading), turning, falling, tipping - 0.3 * falling, (action[0] - steering) / 0.15

    def cost(self, state: Vector, action: Vector) -> Any:
        offset, heading, lean, _, _ = state
        return 0.25 * offset**2 + 0.5 * heading**2 + 3 * lean**2 + action[0] ** 2


class WheelPendulum(Plant):
    """A hanging arm must swing up by spinning a wheel at its tip. The motor is weak, and weaker at speed."""

    period = 0.04
    steps = 140
    action_bounds = ((-12, 12),)  # volts
    start_bounds = ((pi - 0.5, pi + 0.5), (-1, 1), (-20, 20))
    optimum = 88.726
    guesses = 24  # each number of swings has an optimum of its own

    def rates(self, state: Vector, action: Vector) -> Vector:
        angle, swing, wheel = state
        torque = 0.55 * (action[0] - 0.04 * wheel)  # over the arm's inertia
        return swing, 17 * sin(angle) - torque - 0.06 * swing, 35 * torque

    def observe(self, state: Vector) -> Vector:
        angle, swing, wheel = state
        return cos(angle), sin(angle), swing, wheel

    def cost(self, state: Vector, action: Vector) -> Any:
        angle, swing, wheel = state
        return 1 - cos(angle) + 0.003 * swing**2 + (wheel / 500) ** 2 + 0.0005 * action[0] ** 2


class WaterTower(Plant):
    """A pump supplies a town through a tower for 36 hours, at the least bill. Power is dear morning and evening.

    Friction makes fast pumping wasteful, and the level is charged steeply for nearing 1 m or 9 m.
    """

    period = 1 / 3
    steps = 108
    action_bounds = ((0, 300),)  # cubic metres an hour
    start_bounds = ((3, 7), (0, 24), (36, 36))  # the level, the time of day, and the hours left
    optimum = 82.305
    is_timed = True

    def rates(self, state: Vector, action: Vector) -> Vector:
        level, hour, _ = state
        demand = (105 - 55 * cos(pi * (hour - 2) / 12)) * (0.9 + 0.02 * level)
        return (action[0] - demand) / 160, 1, -1

    def observe(self, state: Vector) -> Vector:
        level, hour, hours_left = state
        return level, cos(pi * hour / 12), sin(pi * hour / 12), hours_left

    def cost(self, state: Vector, action: Vector) -> Any:
        level, hour, _ = state
        flow = action[0]
        price = 0.2 - 0.08 * cos(pi * (hour - 2) / 12) + 0.08 * cos(pi * (hour - 7.5) / 6)
        kilowatts = 0.0036 * flow * (30 + level + 4e-4 * flow**2)
        return price * kilowatts * self.period + ((level - 5) / 3.5) ** 4


class Freighter(Plant):
    """A laden ship must join a lane and settle at 5 m/s. Its rudder bites only in the propeller's wash.

    Time is in seconds. The hull slips outwards in a turn, and loses speed by it.
    """

    period = 6.0
    steps = 140
    action_bounds = ((-0.6, 0.6), (0, 1))  # the rudder's angle, and the share of full thrust
    start_bounds = ((-400, 400), (-0.4, 0.4), (-0.002, 0.002), (0, 0), (3, 7))
    optimum = 29.041

    def rates(self, state: Vector, action: Vector) -> Vector:
        _, heading, turning, slip, speed = state
        rudder, thrust = action
        wash = 0.25 * (speed / 5) ** 2 + 1.5 * thrust
        return (
            speed * sin(heading) + slip * cos(heading),
            turning,
            (0.016 * wash * sin(rudder) - 0.1 * speed * turning - 4000 * turning**3) / 75,
            -0.45 * speed * turning - slip / 40,
            (thrust - speed**2 / 50 - 0.3 * slip**2) / 55,
        )

    def cost(self, state: Vector, action: Vector) -> Any:
        offset, _, _, _, speed = state
        rudder, thrust = action
        return (offset / 150) ** 2 + 0.2 * (speed - 5) ** 2 + 1.5 * rudder**2 + (thrust - 0.5) ** 2


PLANTS = {plant.__name__: plant for plant in (BoilerDrum, Rocket, Bicycle, WheelPendulum, WaterTower, Freighter)}


def episode_cost(plant: Plant, policy: Policy, seed: int) -> float:
    observation, _ = plant.reset(seed=seed)
    if hasattr(policy, "reset"):
        policy.reset()
    total = 0.0
    for _ in range(plant.steps):
        observation, reward, *_ = plant.step(policy(observation))
        total -= reward
    return total


def cost_ratio(name: str, policy: Policy) -> float:
    """The policy's mean cost over the best plans', on the plant of this name. 1 is optimal."""
    plant = PLANTS[name]()
    return float(np.mean([episode_cost(plant, policy, seed) for seed in SEEDS])) / plant.optimum


def best_plans(name: str) -> list[tuple[float, np.ndarray]]:
    """For each of SEEDS, the least cost that multiple shooting finds, and its [steps, actuators] actions."""
    plant = PLANTS[name]()
    solver = _solver(plant)
    space = plant.action_space
    free = np.full(len(plant.start_bounds), np.inf)
    lowest = np.tile(np.append(space.low, -free), plant.steps)
    highest = np.tile(np.append(space.high, free), plant.steps)
    rng = np.random.default_rng(0)
    plans = []
    for seed in SEEDS:
        plant.reset(seed=seed)
        found = []
        for attempt in range(plant.guesses):
            guess = _guess(plant, rng if attempt else None)
            result = solver(x0=guess, p=plant.state, lbx=lowest, ubx=highest, lbg=0, ubg=0)
            if solver.stats()["success"]:
                found.append((float(result["f"]), result["x"].full().reshape(plant.steps, -1)[:, : len(space.low)]))
        plans.append(min(found, key=lambda plan: plan[0]))
    return plans


def _solver(plant: Plant) -> Any:
    """IPOPT, whose unknowns are each step's action and the state after it, and whose parameter is the start."""
    import casadi

    start = casadi.SX.sym("start", len(plant.start_bounds))
    state = casadi.vertsplit(start)
    unknowns, gaps = [], []
    total = 0
    for _ in range(plant.steps):
        action = casadi.vertsplit(casadi.SX.sym("action", len(plant.action_bounds)))
        reached = plant.following(state, action)
        state = casadi.vertsplit(casadi.SX.sym("state", len(reached)))
        unknowns += [*action, *state]
        gaps += [unknown - value for unknown, value in zip(state, reached, strict=True)]
        total += plant.cost(state, action)
    problem = {"x": casadi.vertcat(*unknowns), "p": start, "f": total, "g": casadi.vertcat(*gaps)}
    options = {"print_level": 0, "sb": "yes", "max_iter": 300, "tol": 1e-10, "bound_relax_factor": 0}
    return casadi.nlpsol("plans", "ipopt", problem, {"print_time": False, "ipopt": options})


def _guess(plant: Plant, rng: np.random.Generator | None) -> np.ndarray:
    """The unknowns along a random smooth plan from the plant's state or, without `rng`, at rest in that state."""
    space = plant.action_space
    middle = (space.low + space.high) / 2
    if rng is None:
        return np.tile(np.append(middle, plant.state), plant.steps)
    frequency = rng.uniform(0.03, 0.25, middle.shape)  # radians a step
    phase = rng.uniform(0, 2 * pi, middle.shape)
    state = plant.state
    rows = []
    for step in range(plant.steps):
        action = middle + (space.high - middle) * sin(frequency * step + phase)
        state = plant.following(state, action)
        rows.append(np.append(action, state))
    return np.concatenate(rows)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3) or sys.argv[1] not in PLANTS:
        sys.exit(f"{__doc__}\nThe plants are {', '.join(PLANTS)}.")
    if len(sys.argv) == 2:
        warnings.simplefilter("ignore", FutureWarning)  # CasADi's, about NumPy's functions on its symbols
        print(f"optimum = {np.mean([cost for cost, _ in best_plans(sys.argv[1])]):.5g}")
    else:
        import d4pg

        print(f"{cost_ratio(sys.argv[1], d4pg.load_policy(sys.argv[2])):.3f} times the optimum's cost")
