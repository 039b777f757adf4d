import numpy as np
import pytest
from helpers import rollout_of
from hypothesis import given
from hypothesis import strategies as st

from d4pg.acting.layers import softmax
from d4pg.experience.returns import generalised_advantages
from d4pg.experience.statistics import Moments, Statistics
from d4pg.experience.support import Support, carry_over


def test_moments_merge_exactly_in_raw_units_and_ignore_constants():
    samples = np.random.default_rng(0).normal([1e5, 0, 0.1], [1, 1e-9, 0], (100, 3))
    merged = Moments.of(samples[:0]) + Moments.of(samples[:7]) + Moments.of(samples[7:])
    np.testing.assert_allclose(merged.mean, samples.mean(0))
    np.testing.assert_allclose(merged.inverse_deviation(), [*(1 / samples.std(0)[:2]), 0], rtol=1e-6)


def seen(*rewards):
    return Statistics.of(rollout_of(rewards))


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_the_support_follows_the_returns_in_any_unit(scale):
    support = Support(None, None, 0.99)
    support.follow(seen(0))
    assert support.provisional
    support.follow(seen(-10 * scale))
    assert support.bounds == pytest.approx((-11.5 * scale, 1.5 * scale))
    support.follow(seen(-10.1 * scale))  # too little to be worth moving for
    assert support.bounds == pytest.approx((-11.5 * scale, 1.5 * scale))
    support.follow(seen(-10 * scale, 990 * scale))  # a late prize
    assert support.bounds == pytest.approx((-160 * scale, 1140 * scale))


def test_a_pressed_edge_gives_way_but_not_past_what_rewards_allow():
    support = Support(None, None, 0.9)
    for _ in range(50):
        support.follow(seen(1), overflow=(0.5, 0.5))
    assert support.bounds == pytest.approx((-0.15, 10))


def test_given_bounds_stay():
    both, one = Support(-1, 2, 0.9), Support(None, 0, 0.9)
    for support in (both, one):
        support.follow(seen(-100, 100), overflow=(1, 1))
    assert both.bounds == (-1, 2)
    assert one.bounds[0] <= -130 and one.bounds[1] == 0


@pytest.mark.parametrize("new", [(-10, 14), (-30, 10), (-100, 200)])
@pytest.mark.parametrize("mean", [-6, 0.3, 5])
def test_widening_keeps_what_the_critic_predicts(new, mean):
    logits = -0.5 * ((np.linspace(-10, 10, 51) - mean) / 2) ** 2
    matrix, offset = carry_over((-10, 10), new, 51)
    atoms = np.linspace(*new, 51)
    assert softmax(logits @ matrix + offset) @ atoms == pytest.approx(mean, abs=0.6 * (atoms[1] - atoms[0]))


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
