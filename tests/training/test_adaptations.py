"""What a run fits as it goes: the discount, the price of travel, and the keeping of limits."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import Rig, finish, quick, rows, simulators_of

import d4pg
from d4pg.acting.jobs import Episode
from d4pg.acting.response import ImpulseTest
from d4pg.policy.preprocessing import Preprocessing
from d4pg.training.budget import Counters
from d4pg.training.horizon import mean_age, suitable_horizon
from d4pg.training.travel import TravelPricing, next_weight


def response_age(frame_stack=1, **plant):
    """Of a first-order plant under an untrained policy, whose action is nearly constant."""
    rig = Rig(**quick(ENV="simulators:Lag", ENV_KWARGS=plant, FRAME_STACK=frame_stack, FINAL_LAYER_INIT=0))
    rig.feed(200, warm_up=True)
    simulators = simulators_of("simulators:Lag", Preprocessing.of(rig.settings), **plant)
    responses = finish(ImpulseTest((1, 2), 300).run(simulators, rig.learner.policy_network()))
    assert len(responses) == 2
    return np.mean([mean_age(response) for response in responses])


@pytest.mark.parametrize("restated", [{}, {"offset": 50.0}, {"frame_stack": 8}])
@pytest.mark.parametrize("keep", [0.5, 0.9])
def test_the_mean_age_of_a_lag_is_its_time_constant_however_the_task_is_stated(keep, restated):
    assert response_age(keep=keep, **restated) == pytest.approx(1 / (1 - keep), rel=0.02)


def test_dead_time_adds_to_the_mean_age_and_a_response_that_never_shows_is_as_old_as_can_be():
    assert mean_age(np.array([2.0, 1, 1])) == 1.75
    assert mean_age(np.array([0.0] * 200 + [2, 1, 1])) == 201.75
    assert mean_age(np.zeros(300)) == 300


@pytest.mark.parametrize(
    ("age", "updates", "horizon"),
    [(1, 0, 5), (20, 0, 50), (20, 10**6, 50), (400, 0, 100), (400, 30_000, 300), (400, 10**6, 500)],
)
def test_the_horizon_follows_the_age_and_is_long_only_late_in_a_run(age, updates, horizon):
    assert suitable_horizon([np.eye(500)[age - 1]], updates) == horizon


def test_the_price_of_travel_rises_over_the_aim_and_falls_under_it_by_at_most_a_factor_of_two():
    found = [next_weight(0.1, travel, budget=1) for travel in (0, 0.8 / 1.5, 0.8, 0.8 * 1.5, 100)]
    assert found == pytest.approx([0.05, 0.1 / 1.5, 0.1, 0.15, 0.2])


@pytest.mark.parametrize(("updates", "travel", "weight"), [(4000, 0.1, 0.02), (4000, 9, 0.04), (5000, 0.1, 0.01)])
def test_the_price_of_travel_does_not_fall_while_the_actor_imitates(updates, travel, weight):
    learner = SimpleNamespace(travel_weight=0.02, schedule=SimpleNamespace(head_start=1500))
    TravelPricing(1.0, 0, Counters(updates=updates)).apply([Episode(action_change=travel)], learner)
    assert learner.travel_weight == weight


@pytest.mark.slow
@pytest.mark.xla
def test_a_policy_learns_to_keep_a_limit_that_the_reward_says_nothing_of():
    """Unconstrained, the best action is the observation, which reaches 0.8."""
    settings = quick(ENV="simulators:Heating", LAUNCHER="inline", REPRODUCIBLE=True, DISCOUNT_RATE=0.5, MEMORY=False)
    d4pg.train(**settings, LIMITS={"heat": (None, 0.3)}, MAX_ENV_STEPS=10_000, RUN_DIR="run")
    policy = d4pg.load_policy("run/policies/last.npz")
    assert 0.05 < policy([0.8])[0] <= 0.3 and policy([-0.6])[0] == pytest.approx(-0.6, abs=0.1)
    assert float(rows("run/eval.csv")[-1]["violated"]) == 0
