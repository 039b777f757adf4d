import numpy as np
import pytest
from helpers import rollout_of
from hypothesis import given
from hypothesis import strategies as st

from d4pg.experience.nstep import NStepPacker, spanning


def read(rows, discount, far=True):
    """Each row's start, end, return and discount."""
    far = np.broadcast_to(far, rows.shape)
    ends = rows["last_observations" if "last_observations" in rows.dtype.names else "next_observations"]
    ends, sums = (
        np.where(far, ends["vector"][:, 0], rows["next_observations"]["vector"][:, 0]),
        spanning(rows, far, discount),
    )
    return np.array([rows["observations"]["vector"][:, 0], ends, sums["rewards"], sums["discounts"]])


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
    rows = NStepPacker(5)(rollout_of([1, 2, 4], endings))
    assert read(rows, 0.5)[1:].tolist() == [next_observations, returns, discounts]


@pytest.mark.parametrize(
    ("endings", "returns", "discounts", "next_observations"),
    [
        ("    l", [1, 2, 4, 8, 16], [0.5] * 5, [0.5, 1.5, 2.5, 3.5, 4.5]),
        ("    t", [2, 2, 4, 16, 16], [0.25, 0.5, 0.5, 0, 0], [1.5, 1.5, 2.5, 4.5, 4.5]),
    ],
)
def test_old_transitions_span_one_step_except_every_third_where_episodes_terminate(
    endings, returns, discounts, next_observations
):
    rows = NStepPacker(2)(rollout_of([1, 2, 4, 8, 16], endings))
    assert read(rows, 0.5, far=rows["cautious"])[1:].tolist() == [next_observations, returns, discounts]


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
    whole, pack = rollout_of(rewards, endings), NStepPacker(steps)
    pieces = [whole.map(lambda array, at=at: array[at : at + piece]) for at in range(0, len(endings), piece)]
    rows = np.concatenate([pack(rollout) for rollout in pieces])
    found = read(rows, 0.9).T
    np.testing.assert_allclose(found, list(slow_transitions(rewards, endings, steps, 0.9)), atol=1e-5)
