import itertools

import numpy as np
import pytest

from utils.benchmarks.nonlinear_plants import PLANTS, BoilerDrum, WaterTower, cost_ratio, episode_cost


@pytest.mark.parametrize("name", PLANTS)
def test_a_plant_stays_finite_at_its_bounds_and_needs_a_controller(name):
    plant = PLANTS[name]()
    for corner in itertools.product(*plant.action_bounds):
        assert np.isfinite(episode_cost(plant, lambda _, corner=corner: corner, seed=0))
    assert cost_ratio(name, lambda _: np.mean(plant.action_bounds, axis=1)) > 2


def test_the_drums_level_first_falls_when_water_is_added():
    drum = BoilerDrum()
    drum.state = [0, 0, 1]
    levels = [drum.step([1.3, 1])[0][0] for _ in range(100)]
    assert levels[5] < -3 and levels[-1] > 10


def test_a_timed_plant_terminates_when_no_time_is_left():
    tower = WaterTower()
    *_, before, last = [tower.step([100]) for _ in range(tower.steps)]
    assert (before[2:4], last[2:4]) == ((False, False), (True, False)) and last[0][-1] == pytest.approx(0, abs=1e-9)
