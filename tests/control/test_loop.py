import control
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import Rig, finish, simulators_of

import d4pg
from d4pg.control.plants.loop import Conditions
from d4pg.envs.scenario import Scenario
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
        (control.frd([1, 1], [1, 2]), {}, "cannot be simulated"),
    ],
)
def test_a_loop_that_cannot_work_is_refused_with_the_cause(model, changes, message):
    with pytest.raises(d4pg.Refusal, match=message):
        loop_of(LAGS[model]() if isinstance(model, str) else model, **changes)


def test_set_points_that_cannot_be_held_together_give_a_warning():
    with pytest.warns(UserWarning, match="top = -1, bottom = 1 together"):
        LOOPS["wood_berry"](actuators={"reflux": (-0.2, 0.2), "steam": (-0.4, 0.4)})
