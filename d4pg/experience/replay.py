"""The replay that all agents fill."""

import bisect
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from d4pg.envs.task import Task
from d4pg.experience.frames import IMAGE_FIELDS, FrameStore
from d4pg.experience.ring import Ring
from d4pg.experience.sum_tree import SumTree
from d4pg.files import Archive

_FRAMES_PER_STEP = 1.1  # an episode has one frame more than it has steps
_SPARE_FRAMES = 1000
_TREE_BYTES_PER_ROW = 5


def stored_observation(task: Task) -> tuple[Any, tuple[int, ...]]:
    """The dtype and shape of an observation in a row: an image is its frames' serial numbers."""
    observer = task.observer()
    return (np.int64, (task.controls.frame_stack,)) if observer.is_image else (np.float32, observer.shape)


@dataclass(frozen=True)
class Layout:
    row_type: np.dtype
    task: Task
    steps_per_row: int = 1
    frame_reach: int = 1  # see FrameStore
    window: int | None = None  # rows come in pairs, of which the first stands in while it is among this many newest

    def frame_shape(self) -> tuple[int, ...] | None:
        observer = self.task.observer()
        return observer.encode.shape if observer.is_image else None

    def bytes_for(self, steps: int) -> float:
        frame, rows = self.frame_shape(), steps / self.steps_per_row
        frames = steps * _FRAMES_PER_STEP * float(np.prod(frame)) if frame else 0
        return (rows + min(rows, self.window or 0)) * self.row_type.itemsize + rows * _TREE_BYTES_PER_ROW + frames

    def steps_within(self, memory: float) -> int:
        return bisect.bisect(range(1, int(memory) + 1), memory, key=self.bytes_for)


class Replay:
    """Draws row i in proportion to priority ** alpha. Alpha 0 is uniform."""

    def __init__(self, layout: Layout, steps: int, alpha: float = 0.0, epsilon: float = 1e-6) -> None:
        capacity = max(1, steps // layout.steps_per_row)
        self._ring, self._tree = Ring(capacity, layout.row_type), SumTree(capacity)
        self._window = Ring(min(layout.window, capacity), layout.row_type) if layout.window else None
        self._alpha, self._epsilon, self._steps_per_row = alpha, epsilon, layout.steps_per_row
        self._newcomers_priority = 1.0
        shape, frames = layout.frame_shape(), int(steps * _FRAMES_PER_STEP) + _SPARE_FRAMES
        self._frames = FrameStore(frames, shape, layout.frame_reach) if shape else None

    def __len__(self) -> int:
        return len(self._ring)

    @property
    def steps(self) -> int:
        return len(self) * self._steps_per_row

    def add(self, agent: int, experience: Any) -> np.ndarray:
        """Returns where the rows went."""
        rows = self._frames.add(agent, experience) if self._frames else experience
        if self._window is not None and rows is not None:
            self._window.add(rows[:, 0])
            rows = rows[:, 1]
        indices = self._ring.add(self._ring.rows[:0] if rows is None else rows)
        self._tree.set(indices, self._newcomers_priority)
        return indices

    def sample(self, batches: int, size: int, beta: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Indices and importance weights, each of [batches, size]. A batch's weights have mean 1."""
        # Draws come in rising order, so dealing them out gives every batch some from each part of the replay.
        indices = self._tree.sample(batches * size, rng).reshape(size, batches).T[rng.permutation(batches)]
        weights = self._tree.priorities[indices] ** np.float32(-beta)
        return indices, weights / weights.mean(1, keepdims=True)

    def fetch(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        """The rows' fields, and "kept": False where an image has been overwritten since."""
        rows = self._ring.rows.take(indices)
        if self._window is not None:
            ages = (self._ring.added - 1 - indices) % len(self._ring.rows)
            recent = ages < len(self._window)
            rows[recent] = self._window.rows.take((self._window.added - 1 - ages[recent]) % len(self._window.rows))
        batch = {name: rows[name] for name in rows.dtype.names or ()}
        if self._frames is None:
            return {**batch, "kept": np.ones(batch["rewards"].shape, bool)}
        images = {name: self._frames.stacks(batch[name]) for name in IMAGE_FIELDS}
        return {**batch, **images, "kept": self._frames.holds(batch["observations"])}

    def prioritise(self, indices: np.ndarray, errors: np.ndarray) -> None:
        priorities = (errors.ravel() + np.float32(self._epsilon)) ** np.float32(self._alpha)
        priorities = np.maximum(priorities, np.float32(1e-20))
        self._tree.set(indices.ravel(), priorities)
        # The recent maximum: one of all time would leave new rows ever further above the rest.
        self._newcomers_priority = float(priorities.max())

    def snapshot(self) -> Iterable[tuple[str, np.ndarray]]:
        priorities = {
            "replay/priorities": self._tree.priorities[: len(self)].copy(),
            "replay/newcomers_priority": np.array(self._newcomers_priority),
        }
        frames = self._frames.ring.snapshot("replay/frames") if self._frames else ()
        window = () if self._window is None else self._window.snapshot("replay/window")
        return itertools.chain(priorities.items(), self._ring.snapshot("replay/rows"), window, frames)

    def restore(self, archive: Archive) -> None:
        self._ring.restore(archive, "replay/rows")
        if self._window is not None:
            self._window.restore(archive, "replay/window")
        if self._frames:
            self._frames.ring.restore(archive, "replay/frames")
        self._newcomers_priority = float(archive["replay/newcomers_priority"])
        priorities, piece = archive["replay/priorities"], 100_000
        for start in range(0, len(priorities), piece):
            part = priorities[start : start + piece]
            self._tree.set(np.arange(start, start + len(part)), part)
