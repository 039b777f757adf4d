import numpy as np
import pytest
from helpers import rollout_of
from hypothesis import given
from hypothesis import strategies as st

from d4pg.replay.sequences import generalised_advantages
from d4pg.replay.statistics import Moments, RunningReturns


def test_moments_merge_exactly_in_raw_units_and_ignore_constants():
    samples = np.random.default_rng(0).normal([1e5, 0, 0.1], [1, 1e-9, 0], (100, 3))
    merged = Moments.of(samples[:0]) + Moments.of(samples[:7]) + Moments.of(samples[7:])
    np.testing.assert_allclose(merged.mean, samples.mean(0))
    np.testing.assert_allclose(merged.inverse_deviation(), [*(1 / samples.std(0)[:2]), 0], rtol=1e-6)


@pytest.mark.parametrize("columns", [1, 2])
def test_running_returns_go_through_a_limit_and_a_gap_and_stop_at_a_termination(columns):
    rollout, running = (
        rollout_of([4, 4, 9, 4, 4], " lxt ").map(lambda array: array.repeat(columns, 1)),
        RunningReturns(),
    )
    halves = [running(rollout.map(lambda array, at=at: array[at]), 0.5) for at in (slice(2), slice(2, None))]
    assert np.concatenate(halves)[:, -1].tolist() == [4, 6, 6, 7, 4]


@given(st.text("    tlx", min_size=1, max_size=20), st.floats(0, 1))
def test_gae_is_the_slow_sum_of_td_errors(endings, smoothing):
    rewards, values, next_values = np.random.default_rng(0).normal(size=(3, len(endings)))
    expected = np.zeros(len(endings))
    for start in range(len(endings)):
        for at in range(start, len(endings)):
            if endings[at] == "x":
                break
            error = rewards[at] + 0.9 * next_values[at] * (endings[at] != "t") - values[at]
            expected[start] += (0.9 * smoothing) ** (at - start) * error
            if endings[at] != " ":
                break
    found = generalised_advantages(rollout_of(rewards, endings), values[:, None], next_values[:, None], 0.9, smoothing)
    np.testing.assert_allclose(found[:, 0], expected, atol=1e-5)
