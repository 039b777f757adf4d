import numpy as np
import pytest

from d4pg.replay.buffer import SumTree


@pytest.mark.parametrize("capacity", [1, 3, 1000, 9001, 200_003])
def test_frequencies_follow_priorities(capacity):
    rng, tree = np.random.default_rng(0), SumTree(capacity)
    slots = np.unique([capacity - 1, *rng.integers(capacity, size=1000), *range(min(capacity, 40))])
    priorities = rng.uniform(0.1, 3, len(slots))
    tree.set(slots, priorities)
    counts = np.bincount(np.concatenate([tree.sample(997, rng) for _ in range(400)]), minlength=capacity)
    expected = priorities / priorities.sum() * counts.sum()
    assert counts[slots].sum() == counts.sum()
    assert (np.abs(counts[slots] - expected) <= 4 * np.sqrt(expected)).all()


class Extreme:
    def __init__(self, value):
        self.random = lambda count: np.full(count, value)


def test_no_empty_slot_is_drawn_after_a_million_updates():
    rng, tree, filled = np.random.default_rng(0), SumTree(300_000), 70_001
    for _ in range(1000):
        tree.set(rng.integers(filled, size=1000), 10 ** rng.uniform(-8, 8, 1000))
    for source in (rng, Extreme(0.0), Extreme(np.nextafter(1, 0))):
        assert (tree.priorities[tree.sample(20_000, source)] > 0).all()
    tree.set(np.arange(1, filled), 0.0)
    tree.set(np.array([0]), 1e-8)
    assert not tree.sample(100, rng).any()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1.0])
def test_a_bad_priority_cannot_enter(bad):
    tree = SumTree(3)
    with pytest.raises(ValueError, match="finite"):
        tree.set(np.arange(2), np.array([1, bad]))
    assert not tree.priorities.any()
