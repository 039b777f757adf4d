"""The prioritised replay that all agents fill, and its sum-tree."""

import bisect
import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from d4pg.files import Arrays
from d4pg.replay.frames import FRAMES, Framed, FrameStore, Ring

_BRANCHES = 16  # a node's children fill one cache line
_WIDEST_TOP = 8192
_ONES = np.ones(_BRANCHES, np.float32)
# Multiplying by it gives, for each child, the sum of those before it.
_SUMS_BEFORE = np.triu(np.ones((_BRANCHES, _BRANCHES), np.float32), 1)
_LARGEST = 1e20
_FRAMES_PER_STEP = 1.1  # an episode has one frame more than it has steps
_SPARE_FRAMES = 1000
_TREE_BYTES_PER_ROW = 5

Fields = dict[str, np.ndarray]


class SumTree:
    """Draws a whole batch in proportion to priorities. Parents are recomputed from children, so no error adds up."""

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


def fields_of(records: np.ndarray) -> Fields:
    return {name: records[name] for name in records.dtype.names or ()}


@dataclass(frozen=True)
class Layout:
    """The form of a replay's rows, and of its images."""

    row_type: np.dtype
    frame_type: np.dtype | None = None
    steps_per_row: int = 1
    frame_reach: int = 1  # see FrameStore

    def bytes_for(self, steps: int) -> float:
        frames = 0 if self.frame_type is None else steps * _FRAMES_PER_STEP * self.frame_type.itemsize
        return steps / self.steps_per_row * (self.row_type.itemsize + _TREE_BYTES_PER_ROW) + frames

    def steps_within(self, memory: float) -> int:
        return bisect.bisect(range(1, int(memory) + 1), memory, key=self.bytes_for)


class Replay:
    """Draws row i in proportion to priority ** alpha. Alpha 0 is uniform."""

    def __init__(self, layout: Layout, steps: int, alpha: float = 0.0, epsilon: float = 1e-6) -> None:
        capacity = max(1, steps // layout.steps_per_row)
        self._ring, self._tree = Ring(capacity, layout.row_type), SumTree(capacity)
        self._alpha, self._epsilon, self._steps_per_row = alpha, epsilon, layout.steps_per_row
        self._newcomers_priority = 1.0
        frames = int(steps * _FRAMES_PER_STEP) + _SPARE_FRAMES
        self._frames = None if layout.frame_type is None else FrameStore(frames, layout.frame_type, layout.frame_reach)

    def __len__(self) -> int:
        return len(self._ring)

    @property
    def steps(self) -> int:
        return len(self) * self._steps_per_row

    def add(self, agent: int, experience: np.ndarray | Framed) -> np.ndarray:
        """Returns where the rows went."""
        rows = self._frames.add(agent, experience) if self._frames and isinstance(experience, Framed) else experience
        indices = self._ring.add(rows if isinstance(rows, np.ndarray) else self._ring.rows[:0])
        self._tree.set(indices, self._newcomers_priority)
        return indices

    def sample(self, batches: int, size: int, beta: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Indices and importance weights, each of [batches, size]. A batch's weights have mean 1."""
        # Draws come in rising order, so dealing them out gives every batch some from each part of the replay.
        indices = self._tree.sample(batches * size, rng).reshape(size, batches).T[rng.permutation(batches)]
        weights = self._tree.priorities[indices] ** np.float32(-beta)
        return indices, weights / weights.mean(1, keepdims=True)

    def oldest_first(self) -> np.ndarray:
        """The indices of all rows, in the order in which they were added."""
        return np.arange(self._ring.added - len(self), self._ring.added) % len(self._ring.rows)

    def rows(self, indices: np.ndarray) -> np.ndarray:
        return self._ring.rows.take(indices)

    def unpack(self, observations: np.ndarray) -> Fields:
        """The fields of stored observations, with their images."""
        fields = fields_of(observations)
        return fields if self._frames is None else self._frames.stacks(fields.pop(FRAMES)) | fields

    def kept(self, observations: np.ndarray) -> np.ndarray:
        """Which stored observations are still whole: False where an image has since been overwritten."""
        return np.ones(observations.shape, bool) if self._frames is None else self._frames.holds(observations[FRAMES])

    def prioritise(self, indices: np.ndarray, errors: np.ndarray) -> None:
        priorities = (errors.ravel() + np.float32(self._epsilon)) ** np.float32(self._alpha)
        priorities = np.maximum(priorities, np.float32(1e-20))
        self._tree.set(indices.ravel(), priorities)
        # The recent maximum: one of all time would leave new rows ever further above the rest.
        self._newcomers_priority = float(priorities.max())

    def snapshot(self, name: str) -> Iterable[tuple[str, np.ndarray]]:
        priorities = {
            f"{name}/priorities": self._tree.priorities[: len(self)].copy(),
            f"{name}/newcomers_priority": np.array(self._newcomers_priority),
        }
        frames = self._frames.ring.snapshot(f"{name}/frames") if self._frames else ()
        return itertools.chain(priorities.items(), self._ring.snapshot(f"{name}/rows"), frames)

    def restore(self, arrays: Arrays, name: str) -> None:
        self._ring.restore(arrays, f"{name}/rows")
        if self._frames:
            self._frames.ring.restore(arrays, f"{name}/frames")
        self._newcomers_priority = float(arrays[f"{name}/newcomers_priority"])
        priorities, piece = arrays[f"{name}/priorities"], 100_000
        for start in range(0, len(priorities), piece):
            part = priorities[start : start + piece]
            self._tree.set(np.arange(start, start + len(part)), part)
