import math

import control
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import Rig, finish, simulators_of
from hypothesis import given, settings
from hypothesis import strategies as st

import d4pg
from d4pg.control.plants.loop import Conditions
from d4pg.control.plants.systems import _realise
from d4pg.envs.simulator import Scenario
from utils.benchmarks.loop_plants import LOOPS, heater

s = control.tf("s")
NAMES = {"inputs": "u", "outputs": "y"}


def loop_of(model, **changes):
    arguments = {"period": 1, "duration": 40, "actuators": {"u": (-5, 5)}, "set_points": {"y": (-1, 1)}}
    return d4pg.Loop(model, **arguments | changes)


def response(loop, action, output="y", steps=12):
    """To a step of the action, from rest at zero."""
    at_zero = Conditions(0 * loop.nominal.set_points, 0 * loop.nominal.loads)
    loop.reset(seed=0, options={"schedule": {0: at_zero}})
    return np.array([loop.step(np.array(action))[0][output].item() for _ in range(steps)])


def lag_response(gain, lag, delay, steps=12):
    return gain * (1 - np.exp(-np.maximum(np.arange(1, steps + 1) - delay, 0) / lag))


def nonlinear_lag():
    return control.nlsys(lambda t, x, u, p: (p.get("gain", 2) * u - x) / 3, states=1, **NAMES)


LAGS = {
    "transfer function": lambda: control.tf([2], [3, 1], **NAMES),
    "state space": lambda: control.ss(-1 / 3, 2 / 3, 1, 0, **NAMES),
    "discrete": lambda: control.tf(control.c2d(2 / (3 * s + 1), 0.25), **NAMES),
    "nonlinear": nonlinear_lag,
    "nonlinear discrete": lambda: control.nlsys(
        lambda t, x, u, p: 2 * u + (x - 2 * u) * np.exp(-0.25 / 3), states=1, dt=0.25, **NAMES
    ),
    "interconnected": lambda: control.interconnect([nonlinear_lag()], **NAMES),
}


@pytest.mark.parametrize("kind", LAGS)
@pytest.mark.parametrize("dead_time", [{}, {"u": 2.25}, {"u": 0.5, "y": 1, ("u", "y"): 0.5}])
def test_every_kind_of_model_gives_the_exact_step_response(kind, dead_time):
    found = response(loop_of(LAGS[kind](), dead_time=dead_time), [1.0])
    np.testing.assert_allclose(found, lag_response(2, 3, sum(dead_time.values())), atol=1e-5)


def random_path(rng, integrates):
    """In periods and in ranges: lags, perhaps a resonance, a very quick lag, a Padé delay, and zeros on either side."""
    path = rng.uniform(0.5, 2) / (10 * s if integrates else 1 + 0 * s)
    for lag in 10 ** rng.uniform(0, 1.5, rng.integers(1, 3)):
        path *= (1 + rng.choice([0, -0.7, 0.4], p=[0.6, 0.2, 0.2]) * lag * s) / (1 + lag * s)
    extras = [1, 1 / (9 * s**2 + s + 1), 1 / (1e-5 * s + 1), control.tf(*control.pade(2, 3))]
    return path * extras[rng.integers(4)]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**32), st.sampled_from([0, 1, 4]), st.booleans())
def test_a_random_model_in_random_units_gives_python_controls_step_response(seed, samples, as_state_space):
    """`samples` is the discrete model's number in a period, or 0 for a continuous one."""
    rng, steps, fine = np.random.default_rng(seed), 25, samples or 4
    size, period = rng.integers(1, 3), 10 ** rng.uniform(-6, 5)
    input_units, output_units = 10 ** rng.uniform(-8, 8, (2, size))
    inputs, outputs = ([f"{letter}{index}" for index in range(size)] for letter in "uy")
    integrates, moves = rng.random(size) < 0.3, rng.uniform(-1, 1, size)
    expected, paths, dead_time = np.zeros((size, steps * fine + 1)), {}, {}
    for i, j in np.ndindex(size, size):
        path, delay = random_path(rng, integrates[i]), rng.integers(1, 3 * fine)
        # A continuous jump on a period's end is seen a period later, so these delays avoid one.
        delay += not samples and delay % fine == 0
        path = control.c2d(path, 1 / samples) if samples else path
        answer = control.step_response(path, np.arange(steps * fine + 1) / fine).outputs
        expected[i, delay:] += moves[j] * answer[:-delay]
        dead_time[inputs[j], outputs[i]] = delay / fine * period
        parts = path.num[0][0] * output_units[i] / input_units[j], path.den[0][0]
        paths[i, j] = [part * (1 if samples else period ** np.arange(len(part))[::-1]) for part in parts]
    dt = period / samples if samples else 0
    model = control.tf(*([[paths[i, j][k] for j in range(size)] for i in range(size)] for k in (0, 1)), dt)
    if as_state_space:  # of the paths side by side, so with repeated integrators, and with states in any units
        a, b, c, d = _realise(model, range(size), range(size))
        units = 10 ** rng.uniform(-6, 6, len(a))
        model = control.ss(a * units[:, None] / units, b * units[:, None], c / units, d, dt)
    model.update_names(inputs=inputs, outputs=outputs)

    actuators = {name: (-1e3 * unit, 1e3 * unit) for name, unit in zip(inputs, input_units, strict=True)}
    set_points = {name: (unit, unit) for name, unit in zip(outputs, output_units, strict=True)}
    loop = d4pg.Loop(model, period, 100 * period, actuators, set_points, dead_time=dead_time)
    action = loop.reset(seed=0)[1]["action"] + moves * input_units
    found = np.array([list(loop.step(action)[4]["true"].values()) for _ in range(steps)]) / output_units - 1
    np.testing.assert_allclose(found.T, expected[:, fine::fine], atol=1e-4)


@pytest.mark.parametrize("form", [control.tf, control.ss])
def test_a_finely_sampled_model_keeps_its_response(form):
    lags = 1 / ((60 * s + 1) * (15 * s + 1) * (5 * s + 1) * (3 * s + 1))
    found = response(loop_of(form(control.c2d(lags, 0.05), **NAMES), period=4, duration=400), [1.0], steps=100)
    np.testing.assert_allclose(found, control.step_response(lags, 4 * np.arange(101)).outputs[1:], atol=1e-4)


@pytest.mark.parametrize(("dead_time", "first"), [(0, 0), (1, 0), (3, 2)])
def test_a_discrete_path_straight_through_takes_at_least_a_sample(dead_time, first):
    linear = control.tf([0.5, 0], [1, -0.5], 1, **NAMES)
    nonlinear = control.nlsys(lambda t, x, u, p: (x + u) / 2, lambda t, x, u, p: (x + u) / 2, states=1, dt=1, **NAMES)
    for model in (linear, nonlinear):
        found = response(loop_of(model, dead_time={"u": dead_time}), [1.0], steps=first + 3)
        np.testing.assert_allclose(found, [0] * first + [0.5, 0.75, 0.875], atol=1e-5)


def reactor(unit, second):
    """An exothermic reactor, on set-points that it holds only under control. The units are as multiples of its own."""

    def rates(time, state, coolant, parameters):
        strength, kelvin = state / [unit, 1 / unit]
        reaction = 7.2e10 * np.exp(-8750 / kelvin) * strength
        heating = 350 - kelvin + 209 * reaction + 2.09 * (coolant[0] / unit - kelvin)
        return np.array([(1 - strength - reaction) * unit, heating / unit]) / second

    model = control.nlsys(rates, lambda t, x, u, p: x[:1], states=2, **NAMES)
    return d4pg.Loop(
        model, 0.05 * second, 10 * second, {"u": (250 * unit, 350 * unit)}, {"y": (0.5 * unit, 0.9 * unit)}
    )


@pytest.mark.parametrize(("unit", "second"), [(1e-2, 1e-5), (1e2, 1e4)])
def test_a_nonlinear_reactor_is_the_same_in_any_units(unit, second):
    runs = []
    for loop, scale in ((reactor(1, 1), 1), (reactor(unit, second), unit)):
        action = loop.reset(seed=0)[1]["action"]
        runs.append([action[0] / scale] + [loop.step(action - 5 * scale)[4]["true"]["y"] / scale for _ in range(20)])
    np.testing.assert_allclose(*runs, rtol=1e-4)


@pytest.mark.parametrize("unit", [1e-12, 1e-7, 1, 1e9])
def test_nonlinear_tanks_start_at_rest_in_any_units(unit):
    def rates(time, x, u, parameters):
        return [(unit * u[0] - x[0]) / 2 - 0.2 * x[0] ** 2 / unit, (x[0] - x[1]) / 3]

    model = control.nlsys(rates, lambda t, x, u, p: x[1:], states=2, **NAMES)
    loop = loop_of(model, actuators={"u": (0, 4)}, set_points={"y": (unit, unit)})
    assert loop.reset(seed=0)[1]["action"] == pytest.approx([1.4])
    answer = control.input_output_response(model, [0, 1], 3, [unit] * 2, solve_ivp_kwargs={"rtol": 1e-8, "atol": 0})
    assert loop.step([3])[4]["true"]["y"] / unit == pytest.approx(answer.outputs[-1] / unit, rel=1e-5)


@pytest.mark.parametrize(
    ("rates", "set_point", "action"),
    [
        (lambda x, u: u - np.clip(u, -1, 1) - x, -2, -3),  # a dead band
        (lambda x, u: 1e3 * (u - np.sqrt(x / 1e5 - 1)), 5e5, 2),  # a pressure in Pa, with no meaning in a vacuum
    ],
)
def test_a_rest_is_found_away_from_the_first_guesses(rates, set_point, action):
    model = control.nlsys(lambda t, x, u, p: rates(x, u), states=1, **NAMES)
    loop = loop_of(model, set_points={"y": (set_point, set_point)})
    assert loop.reset(seed=0)[1]["action"] == pytest.approx([action], rel=1e-4)


@pytest.mark.parametrize("kind", ["linear", "rotated", "nonlinear"])
@pytest.mark.parametrize("measured", [[], ["angle"]])
def test_a_motor_holds_a_speed_while_its_angle_grows(kind, measured):
    names = {"inputs": "u", "outputs": ["angle", "y"]}
    model = control.ss([[0, 1], [0, -0.5]], [[0], [1]], np.eye(2), 0, **names)
    if kind == "rotated":
        model = control.ss(control.similarity_transform(model, [[1, 2], [3, 4]]), **names)
    if kind == "nonlinear":
        model = control.nlsys(lambda t, x, u, p: [x[1], u[0] - x[1] / 2], states=2, **names)
    loop = loop_of(model, set_points={"y": (4, 4)}, measured=measured)
    first, info = loop.reset(seed=0)
    last = [loop.step(info["action"])[0] for _ in range(10)][-1]
    assert (info["action"].item(), last["y"].item()) == pytest.approx((2, 4), rel=1e-5)
    assert not measured or last["angle"] - first["angle"] == pytest.approx([40], rel=1e-4)


def test_entries_that_share_an_unstable_pole_share_its_state():
    model = control.tf([[[1], [3]]], [[[1, -1], [2, -1, -1]]], inputs=["u", "load"], outputs="y")
    loop = loop_of(model, period=0.1, duration=100, set_points={"y": (0, 0)}, disturbances={"load": (-0.5, 0.5)})
    observation, _ = loop.reset(seed=0)
    for _ in range(1000):
        observation = loop.step(-4 * observation["y"])[0]
    assert abs(observation["y"]) < 0.5


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("outflow", [math.sqrt, np.sqrt, lambda level: 0.1 / level**3])
def test_a_tank_that_runs_dry_spoils_only_its_episode(outflow):
    model = control.nlsys(lambda t, x, u, p: u - outflow(x[0]), states=1, **NAMES)
    loop = loop_of(model, actuators={"u": (0, 2)}, set_points={"y": (0.5, 0.5)})
    first, _ = loop.reset(seed=0)
    assert np.isnan([loop.step([0])[1] for _ in range(5)][-1]) and loop.reset(seed=0)[0] == first


@pytest.mark.filterwarnings("ignore")
def test_friction_that_the_solver_cannot_follow_is_refused_with_a_remedy_that_works():
    def play(sign):
        def rates(time, x, u, parameters):
            return [x[1], u[0] - x[0] - x[1] - 0.4 * sign(x[1])]

        return response(loop_of(control.nlsys(rates, lambda t, x, u, p: x[:1], states=2, **NAMES)), [1.0], steps=30)

    with pytest.raises(d4pg.Refusal, match=r"LSODA.*tanh"):
        play(np.sign)
    assert play(lambda velocity: np.tanh(velocity / 0.01))[-1] == pytest.approx(1, abs=0.4)


WEAK = {
    "lag": lambda gain=2.0: loop_of(control.tf([gain], [3, 1], **NAMES), set_points={"y": (4, 8)}),
    "nonlinear lag": lambda: loop_of(nonlinear_lag(), set_points={"y": (4, 8)}),
}


@pytest.mark.parametrize("kind", WEAK)
def test_a_varied_plant_that_is_too_weak_gets_the_same_set_points_and_starts_as_near_as_it_comes(kind):
    simulators = simulators_of(WEAK[kind])
    finish(simulators.start({0: Scenario(0)}))
    wanted = simulators.observation(0)["y_set_point"]
    finish(simulators.start({0: Scenario(0, {"gain": 0.5})}))
    assert simulators.observation(0) == {"y": pytest.approx([2.5], rel=1e-3), "y_set_point": wanted}
    assert simulators.info(0)["action"] == pytest.approx([5], rel=1e-3)


def test_each_path_of_a_column_has_its_own_dead_time():
    loop = LOOPS["wood_berry"](noise={})
    np.testing.assert_allclose(response(loop, [0.1, 0], "top"), lag_response(1.28, 16.7, 1), atol=1e-6)
    np.testing.assert_allclose(response(loop, [0.1, 0], "bottom"), lag_response(0.66, 10.9, 7), atol=1e-6)
    np.testing.assert_allclose(response(loop, [0, 0.1], "top"), lag_response(-1.89, 21, 3), atol=1e-6)


@pytest.mark.parametrize("name", LOOPS)
def test_the_suite_starts_at_rest(name):
    loop = LOOPS[name](noise={})
    for seed in range(3):
        _, info = loop.reset(seed=seed)
        assert all(loop.step(info["action"])[1] > -1e-4 for _ in range(3))


def test_entries_that_share_an_integrator_rest_when_they_balance():
    tank = control.tf([[[1], [-2]]], [[[5, 1, 0], [1, 0]]], inputs=["u", "outflow"], outputs="y")
    loop = loop_of(tank, disturbances={"outflow": (1.5, 1.5)})
    assert loop.reset(seed=0)[1]["action"] == pytest.approx([3])


def test_an_unstable_plant_starts_on_its_equilibrium():
    for model in (control.tf([1], [1, -0.5], **NAMES), control.nlsys(lambda t, x, u, p: x / 2 + u, states=1, **NAMES)):
        observation, info = loop_of(model).reset(seed=1)
        assert info["action"] == pytest.approx(-observation["y"] / 2, abs=1e-4)


def test_the_reward_is_the_true_error_over_the_range_and_both_kinds_of_step_come():
    loop, quiet = heater(), heater(noise={})
    observation, info = quiet.reset(seed=3)
    loop.reset(seed=3)
    rows = []
    for step in range(150):
        wanted = observation["temperature_set_point"].item()
        sensed, reward, terminated, truncated, last_info = loop.step(info["action"])
        observation = quiet.step(info["action"])[0]
        assert reward == pytest.approx(-abs(observation["temperature"].item() - wanted) / 25, abs=1e-6)
        assert last_info["true"] == {"temperature": pytest.approx(observation["temperature"].item())}
        assert (terminated, truncated) == (False, step == 149)
        rows.append((wanted, observation["temperature"].item(), sensed["temperature"].item()))
    set_points, true, noisy = np.array(rows).T
    assert len(set(set_points)) == 3 and last_info["disturbances"] == 2 and np.ptp(true) > 0.5
    assert np.std(noisy - true) == pytest.approx(0.1, rel=0.2)


@pytest.mark.filterwarnings("ignore:.*Box")
def test_it_is_a_gymnasium_environment_that_declares_its_signals():
    model = control.tf([[[1]], [[3]], [[2]]], [[[2, 1]], [[1, 1]], [[1]]], inputs="u", outputs=["y", "wall", "flow"])
    loop = loop_of(model, measured=["flow"], limits={"wall": (None, 1)})
    check_env(loop, skip_render_check=True)
    assert (loop.tracking, loop.limits, loop.dt) == ({"y": "y_set_point"}, {"wall": (None, 1)}, 1.0)
    for seed in range(10):
        observation, info = loop.reset(seed=seed)
        assert set(observation) == {"y", "flow", "y_set_point"}
        assert info["wall"] == pytest.approx(3 * observation["y"].item(), abs=1e-5) and info["wall"] <= 1


def test_parameters_reach_a_nonlinear_model():
    found = response(loop_of(nonlinear_lag(), parameters={"gain": 4}), [1.0])
    np.testing.assert_allclose(found, lag_response(4, 3, 0), atol=1e-5)


def test_randomise_draws_a_parameter_of_the_model():
    rig, gains = Rig(ENV=lambda: loop_of(nonlinear_lag()), RANDOMISE={"gain": (3, 4)}, REPRODUCIBLE=True), set()
    for _ in range(3):
        rig.collect(40, warm_up=True)
        gains.add(response(rig.agent._simulators.envs[0].env, [1.0])[-1] / lag_response(1, 3, 0)[-1])
    assert len(gains) == 3 and all(3 < gain < 4 for gain in gains)


def test_an_argument_of_the_function_comes_before_a_parameter_of_the_same_name():
    simulators = simulators_of(lambda gain=1: loop_of(nonlinear_lag(), parameters={"gain": 2 * gain}))
    finish(simulators.start({0: Scenario(0, {"gain": 3})}))
    np.testing.assert_allclose(response(simulators.envs[0].env, [1.0]), lag_response(6, 3, 0), atol=1e-5)


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        ("transfer function", {"actuators": {"valve": (0, 1)}}, "no input 'valve'. Its inputs are u"),
        ("nonlinear", {"measured": ["z"]}, "no output 'z'. Its outputs are y"),
        ("nonlinear", {"parameters": {"gian": 1}}, "Its parameters are gain"),
        ("state space", {"parameters": {"gain": 1}}, "no parameters"),
        ("state space", {"dead_time": {"v": 1}}, r"inputs \(u\)"),
        ("state space", {"dead_time": {"u": -1}}, "0 or more"),
        ("state space", {"dead_time": {"u": 50}}, "as long as the episode"),
        ("state space", {"noise": {"u": 1}}, "measured outputs are y"),
        ("state space", {"period": 0}, "makes no episode"),
        ("state space", {"actuators": {"u": (1, -1)}}, "lowest value first"),
        ("transfer function", {"set_points": {"y": (0, 11)}}, "y = 11 is unreachable"),
        ("nonlinear", {"set_points": {"y": (-11, 0)}}, "y = -11 is unreachable"),
        ("discrete", {"period": 0.6}, "sample time of 0.25"),
        (control.tf([1, 0], [1, 1], **NAMES), {}, "unreachable"),
        (control.tf([1, 1], [1], **NAMES), {}, "improper"),
        (control.nlsys(lambda t, x, u, p: u - x, lambda t, x, u, p: x[0], **NAMES), {}, "Give it states="),
        (control.nlsys(lambda t, x, u, p: [math.log(-1)], states=1, **NAMES), {}, "raise ValueError.'math domain"),
        (control.ss(-1, [[0.1, 1]], 1, 0, inputs=["u", "feed"], outputs="y"), {}, r"inputs \(feed\) are held at 0"),
        (control.tf(control.c2d(1 / (10 * s + 1) ** 6, 0.01), **NAMES), {}, "lose its response to rounding"),
        (control.frd([1, 1], [1, 2]), {}, "cannot be simulated"),
    ],
)
def test_a_loop_that_cannot_work_is_refused_with_the_cause(model, changes, message):
    with pytest.raises(d4pg.Refusal, match=message):
        loop_of(LAGS[model]() if isinstance(model, str) else model, **changes)


def test_set_points_that_cannot_be_held_together_give_a_warning():
    with pytest.warns(UserWarning, match="top = -1, bottom = 1 together"):
        LOOPS["wood_berry"](actuators={"reflux": (-0.2, 0.2), "steam": (-0.4, 0.4)})
