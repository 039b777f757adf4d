import gymnasium as gym
import numpy as np
import pytest
from helpers import Rig, quick, rollout_of
from policies import task_of

from d4pg.replay.statistics import RolloutStatistics, Statistics

NOISE = np.random.default_rng(0).normal(size=20_000)


def tallied(rewards, observations=0.0, endings="", piece=200):
    """The statistics and the warnings of a stream that comes in pieces. It must come through unaltered."""
    rollout = rollout_of(rewards, endings)
    rollout.observations["vector"][:, 0, 0] = observations
    before = rollout.map(np.copy)
    tally = RolloutStatistics(
        task_of(gym.spaces.Box(-np.inf, np.inf, (1,)), gym.spaces.Box(-1, 1, (1,))).observer, "agent"
    )
    total, warnings = Statistics(), []
    for start in range(0, len(rewards), piece):
        statistics, more = tally(rollout.map(lambda array, start=start: array[start : start + piece]), 0.9)
        total, warnings = total + statistics, warnings + more
    assert np.array_equal(rollout.rewards, before.rewards) and np.array_equal(rollout.observations, before.observations)
    return total, warnings


def deviation(statistics):
    return 1 / statistics.observations["vector"].inverse_deviation()[0]


@pytest.mark.parametrize("glitch", [-1e30, 1e4])
def test_one_absurd_reward_is_named_and_barely_moves_the_statistics(glitch):
    rewards = np.linspace(-1, 0, 100).tolist() * 10
    rewards[34] = glitch
    statistics, (warning,) = tallied(rewards)
    assert f"step 35: the reward is {glitch:.4g}" in warning
    assert -4 < statistics.reward_span.lowest < statistics.reward_span.highest < 3


@pytest.mark.parametrize("piece", [200, 20_000])
def test_a_recurring_code_for_a_missing_reading_does_not_drown_the_signal(piece):
    temperatures = np.where(np.arange(20_000) % 1000 == 500, -9999, 350 + NOISE)
    statistics, warnings = tallied(np.zeros(20_000), temperatures, piece=piece)
    assert "is -9999" in warnings[0]
    assert deviation(statistics) == pytest.approx(1, abs=0.2)


def test_a_rare_trip_counts_at_its_full_cost_and_is_no_outlier():
    rewards = np.where(np.arange(2000) % 500 == 499, -1000, -np.abs(NOISE[:2000]))
    statistics, warnings = tallied(rewards, endings=(" " * 499 + "t") * 4)
    assert statistics.reward_span.lowest == -1000 and not warnings


@pytest.mark.parametrize(("spike", "is_named"), [(400, False), (-0.4, False), (1e9, True)])
def test_a_force_that_is_mostly_zero_may_be_large_on_contact(spike, is_named):
    forces = np.where(np.arange(2000) % 20 == 0, 1e-3 * NOISE[:2000], 0)
    forces[1501] = spike
    assert bool(tallied(np.zeros(2000), forces)[1]) == is_named


def test_a_level_that_lasts_is_believed():
    temperatures = np.repeat([350, 355], [9000, 3000]) + 0.01 * NOISE[:12_000]
    assert deviation(tallied(np.zeros(12_000), temperatures)[0]) == pytest.approx(temperatures.std(), rel=0.05)


def test_ordinary_steps_give_their_exact_moments():
    statistics, warnings = tallied(NOISE[:1000], 5 * NOISE[:1000])
    assert deviation(statistics) == pytest.approx(5 * NOISE[:1000].std()) and not warnings
    assert statistics.rewards.mean[0] == pytest.approx(NOISE[:1000].mean(), abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("glitch", [{"reward": -1e9}, {"observation": 1e6}])
def test_learning_goes_on_after_a_glitch(glitch):
    rig = Rig(**quick(ENV="simulators:Glitch", ENV_KWARGS={"at": [5, 900], **glitch}, DISCOUNT_RATE=0.5))
    rig.train(20)
    rig.settings.ENV_KWARGS["at"] = []
    assert rig.mean_return() > -1.5
