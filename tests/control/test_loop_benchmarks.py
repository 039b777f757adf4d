import numpy as np
import pytest

from utils.benchmarks import loop_scores
from utils.benchmarks.limit_plants import GAINS, PLANTS, OverridePI
from utils.benchmarks.loop_measures import first_move, offset, score, tuned
from utils.benchmarks.loop_plants import heater


class Proportional:
    def __init__(self, gain, bump=0.0):
        self.gain, self.bump = gain, bump

    def reset(self, action):
        self.start = action

    def __call__(self, observation):
        return self.start + self.bump + self.gain * (observation["temperature_set_point"] - observation["temperature"])


def test_the_measures_of_a_proportional_controller_by_hand():
    quiet = heater(noise={})
    assert offset(quiet, Proportional(1)) == pytest.approx(10 / 2 / 25, rel=1e-3)
    assert offset(quiet, Proportional(1), beyond=0.2) == pytest.approx((17.5 - 10) / 2 / 25, rel=1e-3)
    assert first_move(quiet, Proportional(1, bump=3), range(2)) == pytest.approx(0.03, abs=1e-5)
    assert score(quiet, Proportional(0.5), [0], gain=2).error == pytest.approx(score(quiet, Proportional(1), [0]).error)
    delayed = score(heater(noise={}, dead_time={"valve": 28}, disturbances={}), Proportional(1), [0])
    assert score(heater(noise={}, disturbances={}), Proportional(1), [0], dead_time=2) == pytest.approx(delayed)


@pytest.mark.slow
@pytest.mark.parametrize("name", PLANTS)
def test_a_limit_is_kept_by_the_override_and_broken_by_a_pi_with_less_error(name):
    loop = PLANTS[name]()
    kept = score(loop, OverridePI(loop, GAINS[name]), range(4))
    free = score(loop, tuned(loop), range(4))
    assert kept.broke_limit == 0 < free.broke_limit and free.error < kept.error


def test_the_table_has_medians_over_seeds_and_the_worst_loop():
    records = [{"loop": name, "error": error} for name, error in zip("aaab", [0.5, 0.6, 9, 1], strict=True)]
    rows = [line.strip("| ").split(" | ") for line in loop_scores.table(records).splitlines()[2:]]
    assert np.array(rows)[:, 1].tolist() == ["0.60", "1.00", "0.80", "1.00"]
