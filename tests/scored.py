"""Small plants, controllers and untrained policies for the tests of `evaluate` and `report`."""

import contextlib
import dataclasses
import time
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
from gymnasium import spaces
from policies import random_policy, task_of

from d4pg.acting.evaluator import finish

POLE, KP, KI = 0.9, 1.2, 0.25


class Lag(gymnasium.Env):
    """A lag behind three steps of dead time. It starts at 0, and its set-point is drawn from 0.5 to 1."""

    dt = 2.0
    observation_space = spaces.Dict(level=spaces.Box(-np.inf, np.inf, (1,)), target=spaces.Box(0, 1, (1,)))
    action_space = spaces.Box(-1000, 1000, (1,))

    def __init__(self, length=30, size=1.0, blow_up_below=-np.inf, api_token=None):
        self.length, self.size, self.blow_up_below = length, size, blow_up_below

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.target, self.pipe = 0.0, self.size * self.np_random.uniform(0.5, 1), [0.0] * 3
        return self.observe(), {}

    def observe(self):
        return {"level": np.float32([self.level]), "target": np.float32([self.target])}

    def step(self, action):
        self.pipe.append(float(action[0]))
        self.level = POLE * self.level + (1 - POLE) * self.pipe[-4]
        if len(self.pipe) > 5 and action[0] < self.blow_up_below:
            self.level = np.nan
        return self.observe(), -abs(self.target - self.level), False, len(self.pipe) - 3 >= self.length, {}


class Pi:
    def reset(self):
        self.integral = 0.0

    def __call__(self, observation):
        error = float(observation["target"][0] - observation["level"][0])
        self.integral += KI * error
        return [KP * error + self.integral]


def idle(observation):
    return [0.0]


def return_of(controller, seed, **arguments):
    """In a user's own loop."""
    plant, total, ended = Lag(**arguments), 0.0, False
    observation, _ = plant.reset(seed=seed)
    getattr(controller, "reset", int)()
    while not ended:
        observation, reward, _, ended, _ = plant.step(controller(observation))
        total += reward
    return total


def save_idle_policy(path="policy.npz", env=Lag, arguments=None, **preprocessing):
    """A policy for `env` whose network always gives 0."""
    seconds = getattr(env, "dt", 1) * preprocessing.get("action_repeat", 1)
    stored = random_policy(task_of(env.observation_space, env.action_space, step_seconds=seconds, **preprocessing))
    for weights in stored.network.actor.weights:
        weights[:] = 0
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    named = dataclasses.replace(stored, env=f"{env.__module__}:{env.__name__}", env_kwargs=arguments or {})
    named.write(Path(path))
    return path


class Unseeded(Lag):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=None if self._np_random else 7)


class UnseededInTurns(Unseeded):
    """Two workers each play half of the seeds 0 to 39. Otherwise one may play them all before the other has started."""

    def reset(self, *, seed=None, options=None):
        Path(f"began_{seed}").touch()
        awaited, deadline = {0: 19, 19: 39}.get(seed, seed), time.monotonic() + 60
        while not Path(f"began_{awaited}").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return super().reset(seed=seed)


class Brittle(Lag):
    def step(self, action):
        if action[0] > 1.26 * self.target:
            raise ArithmeticError("the solver diverged")
        return super().step(action)


class Reordered(Lag):
    observation_space = spaces.Dict(list(Lag.observation_space.items())[::-1])


class Dispatch(gymnasium.Env):
    """One-step episodes, in which both masked choices change the reward."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.MultiDiscrete([4, 3])

    def action_masks(self):
        return np.array([1, 0, 1, 1, 1, 0, 1], bool)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action[0] + 4 * action[1]), True, False, {}


class Marked(Lag):
    observation_space = spaces.Dict({"<script>$\\frac{$": Lag.observation_space["level"]})

    def __init__(self, note="", **arguments):
        super().__init__(**arguments)

    def observe(self):
        return dict.fromkeys(self.observation_space, super().observe()["level"])

    def step(self, action):
        return *super().step(action)[:4], {"<img src=x>": 1}


class LinearLoop(gymnasium.Env):
    """`x' = pole x + rate u` behind a dead time, with a saturating valve, set-point steps and a noisy sensor.

    A `pole` of 1 is a level, and one over 1 runs away by itself. `wave` is a sinusoidal load, and `quantum` the
    sensor's resolution. It starts at rest, with the valve at `rest`.
    """

    dt, tracking = 1.0, {0: 1}
    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(0, 100, (1,))

    def __init__(self, pole=0.9, rate=0.1, delay=2, rest=50.0, noise=0.0, jump=10.0, length=150, wave=0.0, quantum=0.0):
        self.pole, self.rate, self.delay, self.rest = pole, rate, delay, rest
        self.noise, self.quantum, self.wave = noise, quantum, wave
        self.jump, self.length = jump, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.value, self.target, self.pipe = 0.0, 0.0, [0.0] * self.delay
        return self.observe(), {"action": np.float32([self.rest])}

    def observe(self):
        sensed = self.value + self.noise * self.np_random.standard_normal()
        return 40 + np.float32([self.quantum * round(sensed / self.quantum) if self.quantum else sensed, self.target])

    def step(self, action):
        steps = len(self.pipe) - self.delay
        self.pipe.append(float(action[0]) - self.rest)
        self.value = self.pole * self.value + self.rate * (self.pipe[steps] + self.wave * np.sin(steps / 3))
        reward = -abs(self.value - self.target)
        self.target = {5: self.jump, self.length // 2: -self.jump / 4}.get(steps, self.target)
        return self.observe(), reward, False, steps + 1 >= self.length, {}


@dataclasses.dataclass
class Pid:
    """A PI for `LinearLoop`, with anti-windup. `integral` is the share of the gain that is added at each step."""

    gain: float
    integral: float

    def reset(self, action):
        self.bias = float(action[0])

    def __call__(self, observation):
        error = float(observation[1] - observation[0])
        self.bias += self.gain * self.integral * error
        wanted = self.gain * error + self.bias
        action = min(max(wanted, 0), 100)
        self.bias += self.integral / (1 + self.integral) * (action - wanted)
        return [action]

    def spectral_radius(self, plant, factor=1.0, dead_time=0):
        """Of the closed loop with `LinearLoop(**plant)`, which is stable if this is under 1."""
        zeros, poles = ([1 + self.integral, -1], [1, -1]) if self.integral else ([1], [1])
        delayed = np.r_[np.convolve(poles, [1, -plant["pole"]]), np.zeros(plant["delay"] + dead_time)]
        return np.abs(np.roots(np.polyadd(delayed, factor * plant["rate"] * self.gain * np.array(zeros)))).max()


def random_loop(rng):
    """The arguments of a `LinearLoop`, and a PI that is well damped on it."""
    while True:
        plant = {"pole": rng.choice([0.2, 0.7, 0.9, 0.97, 1, 1, 1.03]), "delay": int(rng.integers(4))}
        plant |= {"rate": max(1 - plant["pole"], 0.02) * rng.uniform(0.7, 2), "rest": rng.uniform(15, 85)}
        plant |= {"noise": rng.choice([0, 0.03, 0.3]), "jump": rng.uniform(-12, 12)}
        controller = Pid(10 ** rng.uniform(-1.5, 0) / plant["rate"], rng.choice([0, 0.05, 0.1, 0.3]))
        if controller.spectral_radius(plant) < 0.95:
            return plant, controller


class InThisProcess(contextlib.AbstractContextManager):
    """Stands for `local_workers`, where a test is not about processes."""

    def __init__(self, makers, timeout):
        self.evaluator = next(iter(makers.values()))()

    def run_jobs(self, jobs, shared=None, names=None, **options):
        return [finish(self.evaluator.run(job, shared)) for job in jobs]

    def __exit__(self, *error):
        self.evaluator.close()


in_this_process = mock.patch("d4pg.control.signoff.playing.local_workers", InThisProcess)  # decorates a test
