"""The price of travel, and the keeping of limits."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import ROOT, python, quick, rows

import d4pg
from d4pg.acting.jobs import Episode
from d4pg.algorithms.off_policy import Sample
from d4pg.control.training import LimitPenalty, TravelPrice
from d4pg.control.travel_terms import LaterMoves


def weight_after(travel, updates=0, has_hand_over=False):
    price = TravelPrice(budget=1.0)
    price._has_hand_over = has_hand_over
    price.adjust([Episode(action_change=travel)], updates)
    return price.charge.weight


def test_the_price_of_travel_rises_over_the_aim_and_falls_under_it_by_at_most_a_factor_of_two():
    found = [weight_after(travel) for travel in (0, 0.8 / 1.5, 0.8, 0.8 * 1.5, 100)]
    assert found == pytest.approx([0.01, 0.02 / 1.5, 0.02, 0.03, 0.04])


@pytest.mark.parametrize(("updates", "travel", "weight"), [(4000, 0.1, 0.02), (4000, 9, 0.04), (5000, 0.1, 0.01)])
def test_the_price_of_travel_does_not_fall_while_the_actor_imitates(updates, travel, weight):
    assert weight_after(travel, updates, has_hand_over=True) == weight


def test_the_critic_is_charged_for_each_later_action_and_for_none_after_a_termination():
    is_n_step, discounts = np.array([True, False, True, True]), np.array([0.25, 0.5, 0, 0])
    sample = Sample({"steps": np.array([2, 2, 2, 1])}, None, None, is_n_step, None, discounts)
    extras = LaterMoves.extras(None, sample, SimpleNamespace(discount=0.5))
    assert extras["later_actions"].tolist() == [0.75, 0.5, 0.5, 0]


@pytest.mark.parametrize(("signal_unit", "reward_unit"), [(1, 1), (100, 1), (1, 0.01)])
def test_the_penalty_for_a_limit_is_a_hinge_that_is_free_of_units(signal_unit, reward_unit):
    penalty = LimitPenalty()
    penalty.observe({"excess": signal_unit * np.array([[[-3.0]], [[-1.0]], [[-np.inf]]])})  # a deviation of 1
    steps = {"excess": signal_unit * np.array([[-np.inf], [-0.2], [0], [0.9], [1e9], [1e9]])}
    found = penalty(steps, np.arange(6) < 5, reward_unit)
    assert found / reward_unit == pytest.approx([0, 0, -4, -22, -60, 0], abs=1e-4)


@pytest.mark.slow
def test_pendulum_trains_with_this_package_deleted():
    shutil.copytree(ROOT / "d4pg", "d4pg", ignore=lambda folder, names: ["control"])
    script = """
import d4pg, importlib.util, sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
assert importlib.util.find_spec("d4pg.control") is None
print(d4pg.train(ENV="Pendulum-v1", MAX_ENV_STEPS=400, LAUNCHER="inline", NUM_EPS_EVAL=1).updates)
"""
    assert python(script).stdout == "100\n"


@pytest.mark.slow
@pytest.mark.xla
def test_a_policy_learns_to_keep_a_limit_that_the_reward_says_nothing_of():
    """Unconstrained, the best action is the observation, which reaches 0.8."""
    settings = quick(ENV="simulators:Heating", LAUNCHER="inline", REPRODUCIBLE=True, DISCOUNT_RATE=0.5, MEMORY=False)
    d4pg.train(**settings, LIMITS={"heat": (None, 0.3)}, MAX_ENV_STEPS=10_000, RUN_DIR="run")
    policy = d4pg.load_policy("run/policies/last.npz")
    assert 0.05 < policy([0.8])[0] <= 0.3 and policy([-0.6])[0] == pytest.approx(-0.6, abs=0.1)
    assert float(rows("run/eval.csv")[-1]["violated"]) == 0
