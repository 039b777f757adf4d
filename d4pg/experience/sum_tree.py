"""Sampling in proportion to priorities, a whole batch at a time."""

import numpy as np

_BRANCHES = 16  # a node's children fill one cache line
_WIDEST_TOP = 8192
_ONES = np.ones(_BRANCHES, np.float32)
# Multiplying by it gives, for each child, the sum of those before it.
_SUMS_BEFORE = np.triu(np.ones((_BRANCHES, _BRANCHES), np.float32), 1)
_LARGEST = 1e20


class SumTree:
    """Parents are recomputed from their children, so rounding errors never add up."""

    def __init__(self, capacity: int) -> None:
        self._levels = []  # leaves first
        width = capacity
        while width > _WIDEST_TOP:
            width = -(-width // _BRANCHES)
            self._levels.append(np.zeros(width * _BRANCHES, np.float32))
        self._levels.append(np.zeros(width, np.float32))
        self.priorities = self._levels[0][:capacity]

    def set(self, indices: np.ndarray, priorities: np.ndarray | float) -> None:
        if not (np.min(priorities, initial=0) >= 0 and np.max(priorities, initial=0) < _LARGEST):
            raise ValueError("Priorities must be finite and not negative.")
        self.priorities[indices] = priorities
        for children, parents in zip(self._levels, self._levels[1:], strict=False):
            indices = indices // _BRANCHES
            parents[indices] = children.reshape(-1, _BRANCHES).take(indices, 0) @ _ONES

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Indices in rising order: one from each of `count` equal parts of the total."""
        top = self._levels[-1]
        ends = np.cumsum(top, dtype=np.float64)
        targets = (np.arange(count) + rng.random(count)) * (ends[-1] / count)
        indices = np.minimum(ends.searchsorted(targets, "right"), len(top) - 1)
        rest = (targets - ends[indices] + top[indices]).astype(np.float32)
        row_starts = np.arange(count) * _BRANCHES
        for level in self._levels[-2::-1]:
            before = level.reshape(-1, _BRANCHES).take(indices, 0, mode="clip") @ _SUMS_BEFORE
            child = np.maximum(((before <= rest[:, None]).astype(np.float32) @ _ONES).astype(np.intp) - 1, 0)
            rest -= before.take(row_starts + child)
            indices = indices * _BRANCHES + child
        indices = np.minimum(indices, len(self.priorities) - 1)
        # Rounding can step just past the last child that has any priority.
        empty = self.priorities[indices] == 0
        if empty.any():
            indices[empty] = self.priorities.argmax()
        return indices
