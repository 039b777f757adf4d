"""The distributions and losses of PPO, A3C and ACER, against values worked out by hand."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from d4pg.algorithms import acer, ppo
from d4pg.algorithms.a3c import actor_critic_loss
from d4pg.algorithms.stochastic import ActionDistribution
from d4pg.networks.heads import Heads
from d4pg.policy.actions import Actions
from d4pg.policy.preprocessing import Preprocessing
from d4pg.policy.spaces import Box, Composite, Discrete
from d4pg.replay.sequences import AdvantageBatch


def floats(*arrays):
    return [tf.constant(array, tf.float32) for array in arrays]


def test_a_mixed_distribution_by_hand():
    space = Composite("Tuple", ((0, Discrete((2, 3), (0, 0), (2,))), (1, Box((1,), "float32", (-1,), (1,)))))
    heads, log = Heads(Actions(space, Preprocessing())), np.log
    ours = ActionDistribution(heads, *floats([[log(1), log(3), 0, 0, -1e9, 0.5]], [0, 0, 0, 0, 0, log(2)]))
    other = ActionDistribution(heads, *floats([[0, 0, 0, 0, -1e9, 1.5]], np.zeros(6)))
    gaussian = -0.5 - log(2) - 0.5 * log(2 * np.pi)
    assert ours.log_prob(*floats([[0, 1, 1, 0, 0, 2.5]])).numpy() == pytest.approx(log(0.75) + log(0.5) + gaussian)
    assert ours.entropy().numpy() == pytest.approx(0.5623 + log(2) - gaussian, abs=1e-4)
    assert ours.kl_divergence(other).numpy() == pytest.approx(log(2) - 0.5623 + (4 + 1 - 1) / 2 - log(2), abs=1e-4)
    assert heads.greedy(*floats([[0, 1, 5, 9, 7, 0]])).numpy().tolist() == [[0, 1, 0, 1, 0, 0]]


def test_clipping_removes_only_the_gain_from_going_far():
    loss = ppo.clipped_surrogate_loss(*floats([1.5, 0.5, 1.5, 0.5], [1, 1, -1, -1]), 0.2)
    np.testing.assert_allclose(loss, [-1.2, -0.5, 1.5, 0.8], rtol=1e-6)


@given(st.text("   tl", min_size=1, max_size=8))
def test_retrace_is_the_slow_sum_of_traced_errors(endings):
    rewards, next_values, q, ratios = np.random.default_rng(0).uniform(0, 2, (4, len(endings)))
    discounts = np.array([0.9 * (ending != "t") for ending in endings])
    expected = q.copy()
    for start in range(len(endings)):
        for at in range(start, len(endings)):
            trace = np.prod(np.minimum(1, ratios[start + 1 : at + 1]))
            expected[start] += 0.9 ** (at - start) * trace * (rewards[at] + discounts[at] * next_values[at] - q[at])
            if endings[at] != " ":
                break
    columns = np.array([rewards, discounts, next_values, q, ratios, [ending == " " for ending in endings]])
    np.testing.assert_allclose(acer.retrace(*floats(*columns[..., None]))[:, 0], expected, atol=1e-5)


@pytest.mark.parametrize("clip", [0.5, 2, 100])
def test_truncation_with_its_correction_is_unbiased(clip):
    policy, behaviour, q = np.array([0.7, 0.2, 0.1]), np.array([0.1, 0.3, 0.6]), np.array([1.0, -2, 4])
    each_action = acer.acer_direction(*floats([policy] * 3, [behaviour] * 3, [q] * 3, np.eye(3), q), clip)
    np.testing.assert_allclose(behaviour @ each_action.numpy(), q - policy @ q, atol=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_the_trust_region_step_is_the_nearest_allowed_point(seed):
    direction, gradient = np.random.default_rng(seed).normal(0, 2, (2, 2))
    grid = np.stack(np.meshgrid(*[np.linspace(-8, 8, 801)] * 2), -1).reshape(-1, 2)
    nearest = np.linalg.norm(grid[grid @ gradient <= 0.1] - direction, axis=1).min()
    found = acer.within_trust_region(*floats(direction, gradient), 0.1).numpy()
    assert found @ gradient <= 0.1 + 1e-5
    assert np.linalg.norm(found - direction) == pytest.approx(nearest, abs=0.02)


def test_the_kl_penalised_loss_by_hand():
    loss = ppo.kl_penalised_loss(*floats([1.5, 0.5], [2, -1], [0.1, 0.2], 3))
    np.testing.assert_allclose(loss, [0.3 - 3, 0.6 + 0.5], rtol=1e-6)


def test_a3cs_loss_by_hand_leaves_out_padding():
    heads, log = Heads(Actions(Discrete((2,), (0,), ()), Preprocessing())), np.log
    logits, actions, advantages, returns, values = floats(
        [[0, log(3)], [0, 0]], [[0, 1], [0, 0]], [2, 9], [1, 9], [4, 0]
    )
    batch = AdvantageBatch(None, actions, None, None, None, tf.constant([True, False]), advantages, returns)
    loss, terms = actor_critic_loss(ActionDistribution(heads, logits, tf.zeros(2)), values, batch, entropy_bonus=0.1)
    np.testing.assert_allclose(terms, [-2 * log(0.75), 4.5, 0.5623], atol=1e-4)
    assert float(loss) == pytest.approx(-2 * log(0.75) + 4.5 - 0.05623, abs=1e-4)
