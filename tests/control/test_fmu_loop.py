import tempfile

import numpy as np
import pytest
from heater_fmu import build
from helpers import finish, simulators_of

import d4pg
from d4pg.control.plants.loop import Conditions
from d4pg.envs.simulator import Scenario
from utils.benchmarks.loop_plants import heater


def loop_of(fmu, **changes):
    arguments = {"period": 4, "duration": 600, "actuators": {"valve": (0, 100)}}
    return d4pg.Loop(fmu, **arguments | {"set_points": {"temperature": (30, 55)}} | changes)


@pytest.mark.parametrize("version", [2, 3])
def test_an_fmu_behaves_as_its_transfer_function(tmp_path, version):
    runs = []
    for loop in (loop_of(build(tmp_path, version), dead_time={"valve": 10}), heater(dead_time={"valve": 10}, noise={})):
        _, info = loop.reset(options={"schedule": {0: Conditions(np.array([40.0]), np.array([5.0]))}})
        assert info["action"] == pytest.approx([35], abs=0.01)
        runs.append([loop.step([60])[0]["temperature"] for _ in range(40)])
    np.testing.assert_allclose(*runs, atol=0.02)


def test_an_integrating_fmu_starts_at_rest_with_its_parameters(tmp_path):
    changes = {"parameters": {"leak": 0, "gain": 0.2}, "disturbances": {"valve": (-60, -40)}, "measured": ["element"]}
    loop = loop_of(build(tmp_path), **changes)
    first, info = loop.reset(seed=5)
    assert 40 <= info["action"] <= 60 and abs(first["element"]) < 1e-3
    assert all(loop.step(info["action"])[1] > -1e-3 for _ in range(3))
    loop.reset(seed=6)
    assert loop.reset(seed=5)[0] == first


@pytest.mark.parametrize("version", [2, 3])
def test_a_step_that_fails_spoils_only_its_episode(tmp_path, version):
    loop = loop_of(build(tmp_path, version))
    first, _ = loop.reset(seed=0)
    rewards = [loop.step([100])[1] for _ in range(60)]
    assert np.isfinite(rewards[0]) and np.isnan(rewards[-1]) and loop.reset(seed=0)[0] == first


def test_an_input_that_the_fmu_rejects_spoils_only_its_episode(tmp_path):
    loop = loop_of(build(tmp_path), actuators={"valve": (-101, 200)})
    first, _ = loop.reset(seed=0)
    assert np.isnan(loop.step([-101])[1]) and loop.reset(seed=0)[0] == first


@pytest.mark.parametrize("version", [2, 3])
def test_an_fmu_gets_its_own_experiment_and_inputs_within_its_bounds(tmp_path, version):
    fmu = build(tmp_path, version, valve='min="0" max="100"')
    loop = loop_of(fmu, disturbances={"valve": (-10, -10)}, measured=["element", "tolerance", "start"])
    loop.reset(seed=0)
    last = [loop.step([0])[0] for _ in range(60)][-1]
    assert last["element"] == pytest.approx(0, abs=1e-4)  # and not the -10 of the load
    assert (last["tolerance"], last["start"]) == (np.float32(1e-8), 7)


def test_a_varied_fmu_that_is_too_weak_starts_as_near_as_it_comes(tmp_path):
    loop = loop_of(build(tmp_path))
    loop.set_model_parameters({"gain": 0.2})
    observation, info = loop.reset(seed=0)
    assert (observation["temperature"].item(), info["action"].item()) == pytest.approx((20, 100), rel=1e-3)


def test_the_parameters_of_an_fmu_are_varied_by_name(tmp_path):
    fmu = build(tmp_path)
    simulators = simulators_of(lambda: loop_of(fmu, parameters={"leak": 0.5}))
    for plant, steady_gain in (({"gain": 0.8}, 1.6), ({"leak": 1.0}, 1), ({}, 2)):
        finish(simulators.start({0: Scenario(3, plant)}))
        rest = simulators.observation(0)["temperature"] / simulators.info(0)["action"]
        assert rest == pytest.approx(steady_gain, rel=0.01)
    with pytest.raises(d4pg.Refusal, match="actuator_gain, dead_time, gain, leak"):
        finish(simulators.start({0: Scenario(3, {"gian": 1})}))


@pytest.mark.slow
@pytest.mark.parametrize(("reset_fails", "resets"), [(False, 1100), (True, 20)])
def test_an_fmu_survives_its_resets_and_leaves_no_files(tmp_path, monkeypatch, reset_fails, resets):
    fmu, scratch = build(tmp_path, reset_fails=reset_fails), tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    loop = loop_of(fmu, period=60)
    for seed in range(resets):
        observation, _ = loop.reset(seed=seed)
        assert observation["temperature"] == pytest.approx(observation["temperature_set_point"], abs=0.03)
    loop.close()
    assert not list(scratch.iterdir())


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({"platform": "sparc32"}, {}, "no binary for this machine .* it has sparc32"),
        ({"kind": "ModelExchange"}, {}, "not a co-simulation FMU"),
        ({"steps": ""}, {"dead_time": {"valve": 10}}, "steps of one size"),
        ({"version": 3, "steps": 'fixedInternalStepSize="3"'}, {}, "sample time of 3 s"),
        ({"valve": 'min="0" max="90"'}, {}, "takes valve from 0 to 90, and not from 0 to 100"),
        ({"version": 3, "valve": 'min="5"'}, {}, "takes valve from 5 to inf"),
        ({}, {"measured": ["temp"]}, "Its outputs are temperature"),
        ({}, {"parameters": {"Gain": 2}}, "Its parameters are gain, leak"),
        ({}, {"parameters": {"gain": "high"}}, "cannot be initialised with the parameters {'gain': 'high'}"),
        ({}, {"parameters": {"leak": -1}}, "cannot be initialised .*fmi2ExitInitializationMode"),
        ({}, {"parameters": {"gain": 0.5}}, "temperature = 55 is unreachable"),
    ],
)
def test_an_fmu_that_cannot_serve_is_refused_with_the_cause(tmp_path, options, changes, message):
    with pytest.raises(d4pg.Refusal, match=message):
        loop_of(build(tmp_path, **options), **changes)


def test_a_file_that_is_no_fmu_is_refused(tmp_path):
    with pytest.raises(d4pg.Refusal, match="no file"):
        loop_of(tmp_path / "heater.fmu")
    (tmp_path / "heater.fmu").write_text("not a zip")
    with pytest.raises(d4pg.Refusal, match="cannot be read as an FMU"):
        loop_of(tmp_path / "heater.fmu")
