"""The rules that D4PG applies between compiled calls."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import Rig, quick

from d4pg.algorithms.algorithm import dense_sizes
from d4pg.config.settings import Settings
from d4pg.training.callbacks import SETTLING_UPDATES, HandOver


@pytest.mark.parametrize(
    ("settings", "keeps_still"),
    [({"CONTROLLER": abs}, False), ({"DEMONSTRATIONS": ("log.csv",)}, False), ({"START_FROM": "run"}, True)],
)
def test_every_head_start_hands_over_on_one_clock(settings, keeps_still):
    def emphasis(updates):
        learner, hand_over = SimpleNamespace(actor_losses=[]), HandOver()
        hand_over.on_start(SimpleNamespace(settings=Settings(**settings), learner=learner, updates=updates))
        assert len(learner.actor_losses) == (not keeps_still)
        return (
            learner.actor_rate_factor,
            learner.policy_gradient_weight,
            hand_over._cloning.weight,
            learner.logged_share,
        )

    assert emphasis(0) == emphasis(SETTLING_UPDATES) == (0 if keeps_still else 1, 0, 50, 0.5)
    assert emphasis(2 * SETTLING_UPDATES)[1:3] == pytest.approx((1 - 1 / math.e, 50 / math.e))
    assert emphasis(100 * SETTLING_UPDATES) == pytest.approx((1, 1, 0, 0.1))


@pytest.mark.parametrize(("n_steps", "expected"), [(None, [1, 1, 1 / 16, 1e-4]), (5, [1, 1, 1, 1])])
def test_the_share_of_n_step_rows_falls_with_the_fourth_power_of_the_gap_unless_n_is_given(
    n_steps, expected, monkeypatch
):
    monkeypatch.setattr("d4pg.algorithms.off_policy.OffPolicyLearner.update", lambda *arguments: None)
    learner, shares = Rig(**quick(N_STEP_RETURNS=n_steps)).learner, []
    for learner.action_gap in (-1, 0.5, 1, 5):
        learner.update(1, 0)
        shares.append(learner.n_step_share)
    assert shares == pytest.approx(expected)


@pytest.mark.parametrize("share", [0, 0.25, 1])
def test_batches_have_that_share_of_n_step_rows(share):
    rig = Rig(ENV="simulators:Tracking", ENV_KWARGS={"length": 999}, DISCOUNT_RATE=0.9)
    rig.feed(404, warm_up=True)
    rig.learner.n_step_share = share
    discounts = rig.learner.sample(beta=1).discounts
    assert np.isclose(discounts, 0.9**5).mean() == pytest.approx(share, abs=0.02)
    assert np.isclose(discounts, 0.9).mean() == pytest.approx(1 - share, abs=0.02)


@pytest.mark.parametrize(("given", "actor"), [({}, (128, 128)), ({"DENSE1_SIZE": 7}, None), ({"ALGO": "PPO"}, None)])
def test_the_actor_has_half_of_the_critics_width_unless_a_width_is_given(given, actor):
    rig = Rig(ENV="Humanoid-v5", **given)
    assert actor == rig.algorithm.with_network_sizes(rig.settings, rig.task).ACTOR_NETWORK


@pytest.mark.parametrize(("given", "sizes"), [({}, (64, 64)), ({"DENSE2_SIZE": 7}, (64, 7))])
def test_a_task_with_few_signals_gets_narrow_networks(given, sizes):
    assert dense_sizes(Settings(**given), Rig(**quick()).task) == sizes
