"""The rules that D4PG applies between compiled calls."""

import math

import numpy as np
import pytest
from helpers import Rig, quick

from d4pg.algorithms.d4pg.limit_penalty import LimitPenalty
from d4pg.algorithms.d4pg.n_step_share import NStepShare
from d4pg.algorithms.d4pg.warm_start import SETTLING_UPDATES, Emphasis, WarmStart
from d4pg.config.settings import Settings
from d4pg.networks.sizes import dense_sizes
from d4pg.replay.statistics import Moments, Statistics


def test_a_run_from_nothing_has_no_hand_over():
    assert WarmStart(Settings()).emphasis(0) == Emphasis(1, 1, 0, 0)


@pytest.mark.parametrize(
    ("settings", "keeps_still"),
    [({"CONTROLLER": abs}, False), ({"DEMONSTRATIONS": ("log.csv",)}, False), ({"START_FROM": "run"}, True)],
)
def test_every_head_start_hands_over_on_one_clock(settings, keeps_still):
    start = WarmStart(Settings(**settings))
    assert start.emphasis(0) == start.emphasis(SETTLING_UPDATES) == Emphasis(0 if keeps_still else 1, 0, 50, 0.5)
    later = start.emphasis(2 * SETTLING_UPDATES)
    assert (later.policy_gradient, later.cloning) == pytest.approx((1 - 1 / math.e, 50 / math.e))
    assert start.emphasis(100 * SETTLING_UPDATES) == pytest.approx((1, 1, 0, 0.1))


def test_the_share_of_n_step_rows_falls_with_the_fourth_power_of_the_gap_unless_n_is_given():
    found, given, shares = NStepShare(always=False), NStepShare(always=True), []
    for gap in (-1, 0.5, 1, 5):
        for share in (found, given):
            share.add(gap, updates=10_000)
        shares.append((found(), given()))
    assert np.array(shares) == pytest.approx(np.array([(1, 1), (1, 1), (1 / 16, 1), (1e-4, 1)]))


@pytest.mark.parametrize("share", [0, 0.25, 1])
def test_batches_have_that_share_of_n_step_rows(share):
    rig, rng = Rig(ENV="simulators:Tracking", ENV_KWARGS={"length": 999}), np.random.default_rng(0)
    rig.feed(404, warm_up=True)
    source = rig.learner.source
    discounts = source.batches(source.sample(40, 1, 0, rng), share, 0.9, rng).discounts
    assert np.isclose(discounts, 0.9**5).mean() == pytest.approx(share, abs=0.02)
    assert np.isclose(discounts, 0.9).mean() == pytest.approx(1 - share, abs=0.02)


@pytest.mark.parametrize(("signal_unit", "reward_unit"), [(1, 1), (100, 1), (1, 0.01)])
def test_the_penalty_for_a_limit_is_a_hinge_that_is_free_of_units(signal_unit, reward_unit):
    penalty = LimitPenalty()
    penalty.add(signal_unit * np.array([[-3.0], [-1.0], [-np.inf]]))  # a standard deviation of 1
    statistics = Statistics(rewards=Moments.of(reward_unit * np.array([[5.0], [7.0]])))
    found = penalty(signal_unit * np.array([[-np.inf], [-0.2], [0], [0.9], [1e9]]), statistics)
    assert found / reward_unit == pytest.approx([0, 0, 4, 22, 60], abs=1e-4)


@pytest.mark.parametrize(("given", "sizes"), [({}, (64, 64)), ({"DENSE2_SIZE": 7}, (64, 7))])
def test_a_task_with_few_signals_gets_narrow_networks(given, sizes):
    assert dense_sizes(Settings(**given), Rig(**quick()).task) == sizes
