import json

import control
import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from helpers import finish, simulators_of

import d4pg
from d4pg.control.pi import PiController, TunePi
from d4pg.envs.adapter import AnyEnv
from d4pg.policy.preprocessing import Preprocessing
from d4pg.policy.spaces import describe
from d4pg.policy.task import Task
from d4pg.policy.tracking import PidGains
from utils.benchmarks.loop_measures import score, tuned
from utils.benchmarks.loop_plants import LOOPS
from utils.benchmarks.loop_rules import PROCESSES, beside_simc

HEATER = control.tf([1], [900, 75, 1])


class Crossed(gymnasium.Env):
    """Two lags as one vector, each driven mainly by the other's actuator, one of them backwards. A third is idle."""

    observation_space = Dict({"pv": Box(-9, 9, (2,)), "sp": Box(-1, 1, (2,))})
    action_space = Box(-2, 2, (3,))
    max_episode_steps = 60
    gains = np.array([[0.2, -1.0, 0], [2.0, 0.3, 0]])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.delayed, self.target = np.zeros(2), np.zeros(3), self.np_random.uniform(-1, 1, 2)
        return {"pv": self.state, "sp": self.target}, {}

    def step(self, action):
        self.state, self.delayed = 0.8 * self.state + 0.2 * self.gains @ self.delayed, np.array(action)
        return {"pv": self.state, "sp": self.target}, -np.abs(self.state - self.target).sum(), False, False, {}


class Balance(gymnasium.Env):
    """An unstable plant that trips, with noise that follows no seed of its own."""

    observation_space, action_space = Box(-9, 9, (2,)), Box(-3, 3, (1,))
    max_episode_steps = 100

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        self.state, self.target = self.rng.uniform(-0.1, 0.1), self.rng.uniform(-0.5, 0.5)
        return np.array([self.state, self.target]), {}

    def step(self, action):
        self.state += 0.1 * (self.state + action[0]) + 0.002 * self.rng.normal()
        return np.array([self.state, self.target]), -abs(self.state - self.target), abs(self.state) > 2, False, {}


class Plain(gymnasium.Env):
    """Its first state is measured. The observation is flat, and nothing says where the actuators stand."""

    observation_space, max_episode_steps = Box(-np.inf, np.inf, (2,)), 100

    def __init__(self, changes, start, set_points, actuators=1, trips_over=np.inf):
        self.changes, self.start, self.set_points, self.trips_over = changes, start, set_points, trips_over
        self.action_space = Box(0, 1, (actuators,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.target = np.array(self.start, float), self.np_random.uniform(*self.set_points)
        return np.array([self.state[0], self.target]), {}

    def step(self, action):
        self.state = self.state + self.changes(*self.state, *action)
        observation = np.array([self.state[0] + 0.001 * self.np_random.normal(), self.target])
        return observation, -abs(self.state[0] - self.target), self.state[0] > self.trips_over, False, {}


PLAIN = {
    "a level that the valve drains": Plain(lambda x, y, u: [0.1 * (0.3 - y), 0.3 * (u - y)], [0.5, 0.3], (0.3, 0.7)),
    "a level that stops at the brim": Plain(
        lambda x, y, u: [np.clip(0.2 * (y - 0.2), -x, 1 - x), 0.3 * (u - y)], [0.5, 0.2], (0.3, 0.7)
    ),
    "a level that trips at the brim": Plain(
        lambda x, y, u: [0.2 * (y - 0.2), 0.3 * (u - y)], [0.5, 0.2], (0.3, 0.7), trips_over=1
    ),
    "a mass under a load": Plain(lambda x, y, u: [0.2 * y, 0.5 * (u - 0.6)], [0, 0], (-1, 1)),
    "a dead band": Plain(lambda x, y, u: [0.1 * (y - x), 3 * (u - np.clip(u, 0.3, 0.7)) - y], [0, 0], (-0.5, 0.5)),
    "a titration curve": Plain(lambda x, y, u: [np.arcsinh(30 * y) / 4 - x, 0.2 * (u - 0.3 - y)], [0, 0], (-0.5, 0.5)),
    "a heater and a cooler": Plain(
        lambda x, y, heat, cool: [0.1 * (y - x), 0.3 * (heat - cool - y)], [0, 0], (0.7, 0.9), actuators=2
    ),
}


@pytest.fixture
def short_search(monkeypatch):
    """The search on the simulator gets only its fewest trials, which makes it no easier."""
    monkeypatch.setattr("d4pg.control.pi._SEARCH_STEPS", 0)


def last_reward(simulator, controller):
    observation, _ = simulator.reset(seed=1)
    controller.reset()
    for _ in range(simulator.max_episode_steps):
        observation, reward, *_ = simulator.step(controller(observation))
    return reward


def test_the_law_by_hand():
    task = Task(
        describe(Box(-9, 9, (2,)), acting=False),
        describe(Box(-1, 1, (1,)), acting=True),
        Preprocessing(tracking=((0, 1),)),
    )
    pi = PiController(task, PidGains((0,), (0,), (0.3,), (0.1,), (0.2,), (0.5,)))
    pi.reset(action=[0.1])

    def law(measurement, set_point):
        return pi(np.array([measurement, set_point])).item()

    assert law(0.0, 1.0) == pytest.approx(0.3 + 0.2)
    assert law(0.5, 1.0) == pytest.approx(0.15 + 0.25 - 0.2 * 0.25)
    for _ in range(500):
        assert law(0.5, 9.0) == 1
    assert law(0.5, 0.0) == pytest.approx(1 - 0.15 - 0.05)  # it leaves the bound at once: nothing has wound up


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.slow) for name in PROCESSES])
def test_pi_is_no_worse_than_the_simc_rule(name):
    (error_over_its_pi, _), _ = beside_simc(name, range(3))
    assert error_over_its_pi <= 1


def peak_sensitivity(pi, process, period, delay, half_range):
    """Of the sensitivity and its complement, by python-control. `delay` is in periods."""
    proportional, integral, derivative, smoothing = pi.gains.table()[:, 0]
    z = np.exp(1j * np.geomspace(1e-5, np.pi, 5000))
    law = proportional + integral * z / (z - 1) + derivative * (1 - smoothing) * (z - 1) / (z - smoothing)
    open_loop = half_range * law * control.c2d(process, period)(z) / z**delay
    return (np.maximum(np.abs(open_loop), 1) / np.abs(1 + open_loop)).max()


def test_the_tuning_keeps_its_margins_by_python_control_and_is_repeatable():
    pi = tuned(LOOPS["heater"]())
    assert pi.gains == tuned(LOOPS["heater"]()).gains and not pi.warnings
    peak = peak_sensitivity(pi, HEATER, 4, 5, 50)
    assert 1.7 < peak < 1.82 and pi.sensitivity == pytest.approx(peak, rel=0.02)
    assert f"Peak sensitivity {pi.sensitivity:.2f}" in str(pi)


@pytest.mark.slow
def test_a_quickly_sampled_loop_is_tuned_as_a_slowly_sampled_one_is(monkeypatch):
    monkeypatch.setattr("d4pg.control.pi._MODEL_STEPS", 150)  # so that a period of 0.8 s is too quick for one model
    pi = tuned(LOOPS["heater"](period=0.8))
    gain, integral_time = 50 * pi.gains.proportional[0], 0.8 * pi.gains.proportional[0] / pi.gains.integral[0]
    assert (gain, integral_time) == pytest.approx((1.75, 88), rel=0.15) and not pi.warnings
    assert peak_sensitivity(pi, HEATER, 0.8, 25, 50) < 1.82


@pytest.mark.slow
def test_a_long_episode_of_a_quick_plant_is_tuned_where_something_happens(monkeypatch):
    monkeypatch.setattr("d4pg.control.pi._MODEL_STEPS", 60)
    pi = tuned(LOOPS["heater"](duration=4000))
    assert 1.2 < 50 * pi.gains.proportional[0] < 2 and "tuned on only 120 steps" in str(pi)


def test_a_vector_of_loops_is_tuned_as_one_is():
    vector = simulators_of(lambda: gymnasium.vector.SyncVectorEnv([LOOPS["heater"]] * 2))
    assert 50 * finish(TunePi().run(vector, None)).gains.proportional[0] == pytest.approx(1.75, rel=0.02)


def test_a_derivative_is_left_out_where_it_does_not_pay():
    assert tuned(LOOPS["lag_dominant"](noise={"output": 1.0})).gains.derivative == (0.0,)


def test_vector_signals_are_paired_with_the_actuators_that_move_them():
    pi = tuned(Crossed(), tracking=(("pv", "sp"),))
    assert (pi.gains.signals, pi.gains.actuators) == ((0, 1), (1, 0))
    assert np.sign(pi.gains.proportional).tolist() == [-1, 1]
    assert last_reward(Crossed(), pi) > -1e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", PLAIN)
def test_a_simulator_that_is_no_loop_is_brought_to_its_set_point(name, short_search):
    assert last_reward(PLAIN[name], tuned(PLAIN[name], tracking=((0, 1),))) > -0.01


def test_a_signal_that_no_actuator_moves_is_named():
    half_deaf = Crossed()
    half_deaf.gains = np.array([[0, 0, 0], [2.0, 0, 0]])
    first, second, _ = str(tuned(half_deaf, tracking=(("pv", "sp"),))).splitlines()
    assert "pv_1 to action_0" in first and second.startswith("No loop for pv_0")


@pytest.mark.slow
def test_an_unstable_plant_that_trips_and_ignores_seeds_is_held(short_search):
    assert last_reward(Balance(), tuned(Balance(), tracking=((0, 1),))) > -0.02


@pytest.mark.slow
def test_an_unstable_loop_is_held_with_a_warning_of_its_thin_margins(short_search):
    model = control.tf([1], [10, -1], inputs="u", outputs="y")
    loop = d4pg.Loop(model, 1, 240, {"u": (-5, 5)}, {"y": (-1, 1)}, {"u": (-0.3, 0.3)}, {"u": 2}, {"y": 0.01})
    pi = tuned(loop)
    assert score(loop, pi, range(3)).error < 0.15
    assert pi.sensitivity == pytest.approx(peak_sensitivity(pi, model, 1, 2, 5), rel=0.1)
    assert "Warning: The peak sensitivity of pi is" in str(pi)


def test_the_gains_are_printed_in_the_plants_units_and_survive_json():
    loop = LOOPS["heater"]()
    env, preprocessing = AnyEnv(loop), Preprocessing(tracking=tuple(loop.tracking.items()))
    task = Task(env.observation_space, env.action_space, preprocessing, step_seconds=4.0)
    pi = PiController(task, PidGains((0,), (0,), (0.04,), (0.002,), (0.1,), (0.5,)), 0.02, 1, 2.5, ["Thin."])
    assert "gain 2, integral time 80 s, derivative time 10 s through a filter of 4 s\n" in str(pi)
    assert PiController.from_json(json.loads(json.dumps(pi.to_json())), task) == pi
    pi.reset(action=[30])
    assert pi({"temperature": [40], "temperature_set_point": [40]}) == pytest.approx([30])


def test_what_no_pi_can_control_is_refused():
    deaf, switched = Crossed(), Crossed()
    deaf.gains, switched.action_space = np.zeros((2, 3)), Discrete(2)
    for simulator, message in ((deaf, "no actuator moves"), (switched, "continuous actions")):
        with pytest.raises(d4pg.Refusal, match=message):
            tuned(simulator, tracking=(("pv", "sp"),))
    with pytest.raises(d4pg.Refusal, match="Set TRACKING"):
        tuned(Crossed())
