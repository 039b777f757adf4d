from types import SimpleNamespace

import numpy as np
import pytest

from d4pg.acting.monitors import RunawayGuard


def new_guard():
    """For one simulator of a loop that has a controller."""
    task = SimpleNamespace(tracked=["level"], preprocessing=SimpleNamespace(has_controller=True))
    return RunawayGuard(SimpleNamespace(count=1, task=task))


def play(guard, costs, unit=1.0, offset=0.0):
    """The cost at which the episode was cut, or None."""
    for step, cost in enumerate(costs):
        if guard.runs_away(0, unit * (offset - cost), step == 0):
            return cost
    return None


def settled_guard(**restatement):
    guard = new_guard()
    for _ in range(50):
        assert play(guard, 0.9 ** np.arange(100), **restatement) is None
    return guard


@pytest.mark.parametrize("restatement", [{}, {"unit": 1e-6}, {"unit": 1e3, "offset": 500.0}])
def test_a_runaway_is_cut_at_ten_times_the_first_steps_regret_in_any_unit(restatement):
    assert play(settled_guard(**restatement), 1.2 ** np.arange(100), **restatement) == pytest.approx(1.2**13)


def test_the_very_first_runaway_is_cut():
    assert play(new_guard(), 1.2 ** np.arange(200)) < 1000


def test_a_late_disturbance_is_no_runaway():
    assert play(settled_guard(), [1.0, *[0.01] * 20, *(300 * 0.9 ** np.arange(50))]) is None


def test_a_costly_stretch_that_every_episode_has_is_reached_in_the_end():
    guard, hill = settled_guard(), np.append(np.ones(200), np.geomspace(1, 30, 50))
    outcomes = [play(guard, hill) for _ in range(60)]
    assert outcomes[0] is not None and outcomes[-1] is None


@pytest.mark.parametrize("rewards", [[0.0] * 99 + [1.0], [-1.0] * 99 + [-10.0], [1.0] * 60 + [0.0] * 40])
def test_sparse_rewards_are_never_cut(rewards):
    guard = new_guard()
    assert all(play(guard, -np.array(rewards)) is None for _ in range(50))


def test_a_load_that_arrives_through_a_lag_is_no_runaway_once_the_controller_has_met_it():
    load = np.concatenate([np.full(100, 0.001), np.geomspace(0.001, 1, 20), np.geomspace(1, 0.001, 20)])
    assert play(new_guard(), load) is not None
    guard = new_guard()
    guard.is_warming_up = True
    assert play(guard, load) is None
    guard.is_warming_up = False
    assert play(guard, 3 * load) is None and play(guard, 30 * load) == pytest.approx(30 * 1000 ** (-3 / 19))
