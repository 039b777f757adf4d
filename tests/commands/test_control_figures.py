import control
import numpy as np
import pytest

from d4pg.control.signoff.control_figures import Response, control_figures, sensor_noise


def figures_of(measured, set_point, period=1, **others):
    """The worst of each figure in one episode, and the share of steps that never settle."""
    response = Response(np.asarray(measured, float), np.broadcast_to(set_point, len(measured)), **others)
    figures, unsettled = control_figures([response], period)
    return {name: figure["worst"] for name, figure in figures.items()} | {"unsettled": unsettled}


@pytest.mark.parametrize("seed", range(40))
def test_a_random_step_in_random_units_has_python_controls_figures(seed):
    """The systems have a resonance, a lag and a zero on either side, and are sampled finely or coarsely."""
    rng, s = np.random.default_rng(seed), control.tf("s")
    unit, damping = 10 ** rng.uniform(-3, 3), 10 ** rng.uniform(-1.2, 0.2)
    system = (rng.uniform(-2, 2) * s + 1) / (s**2 + 2 * damping * s + 1) / (rng.uniform(0.1, 3) * s + 1)
    times = np.arange(0, 200, 10 ** rng.uniform(-1, 0.4))
    start, size = 10 ** rng.uniform(-4, 4) * rng.normal(size=2)
    response = np.r_[np.zeros(rng.choice([0, 3, 40])), control.step_response(system, times).outputs]
    set_point = start + size * (np.arange(len(response)) >= len(response) - len(times))
    found, expected = figures_of(start + size * response, set_point, unit * times[1]), control.step_info(system, times)
    assert found["overshoot"] == pytest.approx(abs(size) * expected["Overshoot"] / 100, abs=1e-9 * abs(size))
    assert found["settling_time"] == pytest.approx(unit * expected["SettlingTime"])
    assert found["offset"] < 1e-3 * abs(size) and found["unsettled"] == 0


def test_figures_are_means_and_worsts_over_every_step_of_the_set_point():
    set_point = np.repeat([10.0, 20, 10], 10)
    measured = np.r_[[10] * 10, 10, 23, [20] * 8, 20, 9, [11] * 8]
    figures, unsettled = control_figures([Response(measured, set_point), Response(set_point, set_point)], period=2)
    assert unsettled == 0.25
    assert figures == {
        "iae": {"mean": 32, "worst": 64},
        "overshoot": pytest.approx({"mean": 1, "worst": 3}),
        "settling_time": {"mean": 6, "worst": 20},
        "offset": {"mean": 0.25, "worst": 1},
    }


@pytest.mark.parametrize("samples", [1500, 100_000])
@pytest.mark.parametrize("noise", [0.01, 0.1, 0.2])
def test_noise_hardly_changes_a_lags_figures_however_long_the_hold(samples, noise):
    measured = 10 * (1 - np.exp(-np.arange(samples) / 100)) + np.random.default_rng(0).normal(0, noise, samples)
    assert sensor_noise(measured) == pytest.approx(noise, rel=0.1)
    found = figures_of(measured, 10, noise=noise)
    assert found["settling_time"] == pytest.approx(100 * np.log(50), rel=0.1) and found["overshoot"] == 0


@pytest.mark.parametrize("period", [2, 3.3, 7, 40, 130])
@pytest.mark.parametrize(("swing", "noise"), [(0.03, 0), (2, 0), (0.2, 0.02)])
def test_a_lasting_oscillation_never_settles_wherever_it_ends(period, swing, noise):
    for samples in range(400, 470, 7):
        errors = -swing * np.cos(2 * np.pi * np.arange(samples) / period)
        measured = 1 + errors + np.random.default_rng(samples).normal(0, noise, samples)
        found = figures_of(np.r_[0, measured], 1, noise=noise)
        assert (found["unsettled"], found["settling_time"]) == (1, samples + 1)
        assert found["overshoot"] == pytest.approx(errors.max(), abs=4 * noise + 1e-9)


def test_a_known_disturbance_is_no_part_of_the_step_response():
    found = figures_of(np.r_[0, 9, [10] * 8, 14, [11] * 9], 10, disturbances=np.repeat([0, 1], 10))
    assert (found["overshoot"], found["settling_time"], found["offset"]) == (0, 2, 1)


@pytest.mark.parametrize("stair", [1, 4])
def test_a_ramp_has_no_step_figures_and_nor_has_the_hold_after_it(stair):
    ramp = np.arange(48.0) // stair
    assert figures_of(ramp - 2, ramp) == dict.fromkeys(("overshoot", "settling_time", "offset", "unsettled")) | {
        "iae": 96
    }
    held = np.r_[ramp, np.full(30, ramp[-1])]
    found = figures_of(held - 0.25, held)
    assert found["offset"] == 0.25 and found["unsettled"] is found["settling_time"] is None
