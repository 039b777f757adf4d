import numpy as np
import pytest
from helpers import Rig, quick, rollout_of

from d4pg.algorithms.support import EvenSupport, FocusedSupport, carry_over
from d4pg.policy.graph import softmax
from d4pg.replay.statistics import Moments, RunningReturns, Span, Statistics


def seen(*rewards):
    span = Span.of(np.array(rewards, float))
    return Statistics(reward_span=span, return_span=span)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_the_support_follows_the_returns_in_any_unit(scale):
    support = EvenSupport(51)
    support.cover(seen(0), 100)
    assert support.provisional
    support.cover(seen(-10 * scale), 100)
    assert support.bounds == pytest.approx((-11.5 * scale, 1.5 * scale))
    support.cover(seen(-10.1 * scale), 100)  # too little to be worth moving for
    assert support.bounds == pytest.approx((-11.5 * scale, 1.5 * scale))
    support.cover(seen(-10 * scale, 990 * scale), 100)  # a late prize
    assert support.bounds == pytest.approx((-160 * scale, 1140 * scale))


def test_a_pressed_edge_gives_way_but_not_past_what_rewards_allow():
    support = EvenSupport(51)
    for _ in range(50):
        support.cover(seen(1), 10, overflow=(0.5, 0.5))
    assert support.bounds == pytest.approx((-0.15, 10))


def test_given_bounds_stay():
    both, one = EvenSupport(51, -1, 2), EvenSupport(51, None, 0)
    for support in (both, one):
        support.cover(seen(-100, 100), 10, overflow=(1, 1))
    assert both.bounds == (-1, 2)
    assert one.bounds[0] <= -130 and one.bounds[1] == 0


@pytest.mark.parametrize("new", [(-10, 14), (-30, 10), (-100, 200)])
@pytest.mark.parametrize("mean", [-6, 0.3, 5])
def test_widening_keeps_what_the_critic_predicts(new, mean):
    logits = -0.5 * ((np.linspace(-10, 10, 51) - mean) / 2) ** 2
    matrix, offset = carry_over(np.linspace(-10, 10, 51), np.linspace(*new, 51))
    atoms = np.linspace(*new, 51)
    assert softmax(logits @ matrix + offset) @ atoms == pytest.approx(mean, abs=0.6 * (atoms[1] - atoms[0]))


@pytest.mark.parametrize(("gain", "offset"), [(1, 0), (1e-3, 0), (1, 1000), (1, -1000)])
def test_focused_atoms_resolve_a_good_policys_costs_whatever_the_unit_and_the_offset(gain, offset):
    rollout = rollout_of(offset - gain * np.append(np.geomspace(1e3, 1e-3, 300), 0))
    rewards, returns = rollout.rewards.astype(float), RunningReturns()(rollout, 0.9)
    statistics = Statistics(rewards=Moments.of(rewards), reward_span=Span.of(rewards), return_span=Span.of(returns))
    support = FocusedSupport(51)
    for _ in range(400):
        support.cover(statistics, 10)
        support.focus(rewards, np.full(8, -0.1 * gain), 48)
    atoms = (support.atoms() - 10 * offset) / gain
    assert atoms[0] < -5000 and 0 <= atoms[-1] < 0.1 and (np.diff(atoms) > 0).all()
    assert np.diff(atoms)[np.searchsorted(atoms, -0.1)] < 0.04, "even atoms would be 150 apart"


@pytest.mark.parametrize(("terminations", "centre"), [(0, -10), (1, 0)])
def test_a_rare_bonus_does_not_move_the_centre_and_a_termination_is_worth_zero(terminations, centre):
    rewards = np.append(np.linspace(-3, -1, 999), 500)
    spans = {"reward_span": Span.of(rewards), "return_span": Span.of(rewards)}
    support = FocusedSupport(32)
    for _ in range(300):
        support.cover(Statistics(rewards=Moments.of(rewards[:, None]), terminations=terminations, **spans), 10)
        support.focus(rewards, np.full(8, -10.0), 48)
    assert support.centre == pytest.approx(centre, abs=1e-3)


def test_a_constant_added_to_every_reward_does_not_spoil_learning():
    rig = Rig(**quick(ENV="simulators:Lag", ENV_KWARGS={"offset": 500.0, "length": 10}, DISCOUNT_RATE=0.9))
    rig.train(30)
    assert 5000 - rig.mean_return() < 0.01, "doing nothing costs 0.07"
