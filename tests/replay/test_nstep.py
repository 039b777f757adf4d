import numpy as np
import pytest
from helpers import rollout_of
from hypothesis import given
from hypothesis import strategies as st

from d4pg.replay.transitions import NStepAdder, bootstrap_observations, discounted, is_taken


def read(rows, discount, is_n_step=True):
    """Each row's start, end, return and discount."""
    is_n_step = np.broadcast_to(is_n_step, rows.shape)
    rewards, discounts = discounted(rows, is_n_step, discount)
    ends = bootstrap_observations(rows, is_n_step)
    return np.array([rows["observations"]["vector"][:, 0], ends["vector"][:, 0], rewards, discounts])


@pytest.mark.parametrize(
    ("endings", "returns", "discounts", "next_observations"),
    [
        ("  l", [3, 4, 4], [0.125, 0.25, 0.5], [2.5, 2.5, 2.5]),
        ("  t", [3, 4, 4], [0, 0, 0], [2.5, 2.5, 2.5]),
        ("t l", [1, 4, 4], [0, 0.25, 0.5], [0.5, 2.5, 2.5]),
        ("  x", [2, 2], [0.25, 0.5], [1.5, 1.5]),
        ("   ", [], [], []),
    ],
)
def test_rewards_1_2_4_with_five_steps_and_a_half(endings, returns, discounts, next_observations):
    rows = NStepAdder(5)(rollout_of([1, 2, 4], endings))
    assert read(rows, 0.5)[1:].tolist() == [next_observations, returns, discounts]


def test_each_row_can_be_read_over_one_step_or_over_all():
    rows = NStepAdder(2)(rollout_of([1, 2, 4, 8, 16], "    t"))
    is_n_step = np.array([True, False, False, True, False])
    expected = [[1.5, 1.5, 2.5, 4.5, 4.5], [2, 2, 4, 16, 16], [0.25, 0.5, 0.5, 0, 0]]
    assert read(rows, 0.5, is_n_step)[1:].tolist() == expected


def test_a_row_keeps_each_steps_extras_and_says_which_were_taken():
    rollout = rollout_of([0, 0, 0], "  l")
    rollout.extras["excess"] = np.float32([-1, 2, 3])[:, None, None]
    rows = NStepAdder(2)(rollout)
    assert np.where(is_taken(rows), rows["excess"][..., 0], 0).tolist() == [[-1, 2], [2, 3], [3, 0]]


def slow_transitions(rewards, endings, steps, discount):
    for start in range(len(rewards)):
        total, end = 0.0, start
        while end < start + steps and endings[end] != "x":
            total += discount ** (end - start) * rewards[end]
            end += 1
            if endings[end - 1] != " ":
                break
        if end > start:
            yield start, end - 0.5, total, discount ** (end - start) * (endings[end - 1] != "t")


@given(st.text("     tlx", max_size=40), st.integers(1, 6), st.integers(1, 9))
def test_any_cutting_into_rollouts_gives_the_slow_reference(endings, steps, piece):
    endings += "l"
    rewards = np.sin(np.arange(len(endings)))
    whole, pack = rollout_of(rewards, endings), NStepAdder(steps)
    pieces = [whole.map(lambda array, at=at: array[at : at + piece]) for at in range(0, len(endings), piece)]
    rows = np.concatenate([pack(rollout) for rollout in pieces])
    found = read(rows, 0.9).T
    np.testing.assert_allclose(found, list(slow_transitions(rewards, endings, steps, 0.9)), atol=1e-5)
