import control
import numpy as np
import pytest

from d4pg.control.signoff.control_figures import Response, control_figures, sensor_noise, unsettled_share


@pytest.mark.parametrize("damping", [0.15, 0.4, 0.7, 1.5])
@pytest.mark.parametrize(("start", "size", "rest"), [(0, 1, 0), (350, -12, 40)])
def test_a_second_order_step_has_python_controls_figures(damping, start, size, rest):
    system, period = control.tf([4], [1, 4 * damping, 4]), 0.02
    times = np.arange(2500) * period
    response = np.r_[np.zeros(rest), control.step_response(system, times).outputs]
    set_point = start + size * (np.arange(len(response)) >= rest)
    figures, expected = (
        control_figures([Response(start + size * response, set_point)], period),
        control.step_info(system, times),
    )
    assert figures["overshoot"]["worst"] == pytest.approx(abs(size) * expected["Overshoot"] / 100, abs=1e-9)
    assert figures["settling_time"] == pytest.approx(dict.fromkeys(("mean", "worst"), expected["SettlingTime"]))
    assert figures["offset"]["worst"] < 1e-4
    if damping > 1:  # the error then keeps its sign, and its integral is the sum of the two time constants
        assert figures["iae"]["mean"] == pytest.approx(abs(size) * damping, rel=0.01)


def test_figures_are_means_and_worsts_over_every_step_of_the_set_point():
    set_point = np.repeat([10.0, 20, 10], 10)
    measured = np.r_[[10] * 10, 10, 23, [20] * 8, 20, 9, [11] * 8]
    responses = [Response(measured, set_point), Response(set_point, set_point)]
    assert unsettled_share(responses) == 0.25
    assert control_figures(responses, period=2) == {
        "iae": {"mean": 32, "worst": 64},
        "overshoot": {"mean": 1, "worst": 3},
        "settling_time": {"mean": 6, "worst": 20},
        "offset": {"mean": 0.25, "worst": 1},
    }


def test_a_noisy_sensor_still_settles():
    measured = 3 * (1 - 0.9 ** np.arange(200)) + np.random.default_rng(0).normal(0, 0.1, 200)
    assert sensor_noise(measured) == pytest.approx(0.1, rel=0.2)
    assert 15 <= control_figures([Response(measured, np.full(200, 3))], 1)["settling_time"]["worst"] <= 35


def test_a_known_disturbance_is_no_part_of_the_step_response():
    measured, struck = np.r_[0, 9, [10] * 8, 14, [11] * 9], np.repeat([0, 1], 10)
    figures = control_figures([Response(measured, np.full(20, 10), struck)], 1)
    assert (figures["overshoot"]["worst"], figures["settling_time"]["worst"], figures["offset"]["worst"]) == (0, 2, 1)


def test_a_ramp_has_no_step_figures():
    figures = control_figures([Response(np.arange(50.0), np.arange(50.0) + 2)], 1)
    assert figures["iae"]["mean"] == 100 and figures["overshoot"] == figures["offset"] == {"mean": None, "worst": None}
