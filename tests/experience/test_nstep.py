import numpy as np
import pytest
from helpers import rollout_of
from hypothesis import given
from hypothesis import strategies as st

from d4pg.experience.nstep import NStepPacker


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
    rows = NStepPacker(5, 0.5)(rollout_of([1, 2, 4], endings))
    assert rows["rewards"].tolist() == returns
    assert rows["discounts"].tolist() == discounts
    assert rows["next_observations"].ravel().tolist() == next_observations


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
    rollout = rollout_of([1, 2, 4, 8, 16], endings)
    new, old = NStepPacker(2, 0.5, paired=True)(rollout).T
    assert new.tobytes() == NStepPacker(2, 0.5)(rollout).tobytes()
    assert old["rewards"].tolist() == returns
    assert old["discounts"].tolist() == discounts
    assert old["next_observations"].ravel().tolist() == next_observations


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
    whole, pack = rollout_of(rewards, endings), NStepPacker(steps, 0.9)
    pieces = [whole.map(lambda array, at=at: array[at : at + piece]) for at in range(0, len(endings), piece)]
    rows = np.concatenate([pack(rollout) for rollout in pieces])
    found = np.column_stack([rows[name] for name in ("observations", "next_observations", "rewards", "discounts")])
    np.testing.assert_allclose(found, list(slow_transitions(rewards, endings, steps, 0.9)), atol=1e-5)
