"""Storing each image once: a ring of frames, to which the replay's rows refer by serial number."""

import dataclasses
import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from d4pg.files import Arrays
from d4pg.policy.network import Network
from d4pg.policy.task import Task
from d4pg.replay.transitions import Adder, Rollout

FRAMES = "frames"  # the field of a stored observation that stands for all its cameras
_CHUNK_BYTES = 4_000_000


class Ring:
    """An array that overwrites its oldest rows, and that can be saved while it goes on changing."""

    def __init__(self, capacity: int, dtype: DTypeLike) -> None:
        self.rows = np.zeros(capacity, dtype)  # pages cost memory only once written
        self.added = 0
        self._chunk = max(1, _CHUNK_BYTES // self.rows[:1].nbytes)
        self._lock = threading.Lock()
        # The chunks that a snapshot has yet to give: a copy, or None while they are unchanged.
        self._owed: dict[int, np.ndarray | None] = {}

    def __len__(self) -> int:
        return min(self.added, len(self.rows))

    def add(self, rows: np.ndarray) -> np.ndarray:
        """Returns where the rows went."""
        capacity = len(self.rows)
        self.added += len(rows)
        rows = rows[-capacity:]
        indices = np.arange(self.added - len(rows), self.added) % capacity
        if self._owed:
            self._keep(np.unique(indices // self._chunk).tolist())
        start = (self.added - len(rows)) % capacity
        fits = min(len(rows), capacity - start)
        self.rows[start : start + fits] = rows[:fits]
        if fits < len(rows):
            self.rows[: len(rows) - fits] = rows[fits:]
        return indices

    def snapshot(self, name: str) -> Iterator[tuple[str, np.ndarray]]:
        """The rows as they are now, in named chunks that another thread can take later. One at a time."""
        size, added = len(self), self.added
        self._owed = dict.fromkeys(range(-(-size // self._chunk)))

        def chunks() -> Iterator[tuple[str, np.ndarray]]:
            yield f"{name}/added", np.array(added)
            for number in list(self._owed):
                self._keep([number])
                with self._lock:
                    chunk = self._owed.pop(number)
                assert chunk is not None
                yield f"{name}/{number}", chunk[: size - number * self._chunk]

        return chunks()

    def _keep(self, numbers: list[int]) -> None:
        with self._lock:
            for number in numbers:
                if number in self._owed and self._owed[number] is None:
                    self._owed[number] = self.rows[number * self._chunk : (number + 1) * self._chunk].copy()

    def restore(self, archive: Arrays, name: str) -> None:
        """A stored field that the rows lack is dropped, and one that was not stored stays zero."""
        self.added = int(archive[f"{name}/added"])
        start = number = 0
        while start < len(self):
            chunk = archive[f"{name}/{number}"]
            if not len(chunk):
                raise ValueError("its replay is cut short")
            _copy_shared_fields(chunk, self.rows[start : start + len(chunk)])
            start += len(chunk)
            number += 1


def _copy_shared_fields(source: np.ndarray, target: np.ndarray) -> None:
    if source.dtype == target.dtype:
        target[:] = source
        return
    shared = [name for name in target.dtype.names or () if name in (source.dtype.names or ())]
    if not shared or any(source.dtype[name] != target.dtype[name] for name in shared):
        raise ValueError("its replay does not fit its settings")
    target[shared] = source[shared]


def stored_type(task: Task) -> np.dtype:
    """The dtype of an observation in a replay, where serial numbers of frames stand in for images."""
    observer = task.observer
    if not observer.cameras:
        return observer.dtype
    others = [(name, observer.dtype[name]) for name in observer.dtype.names or () if name not in observer.cameras]
    return np.dtype([(FRAMES, np.int64, (task.preprocessing.frame_stack,)), *others], align=True)


def frame_type(task: Task) -> np.dtype | None:
    """One picture from each camera."""
    cameras = task.observer.cameras
    return np.dtype([(name, np.uint8, camera.shape) for name, camera in cameras.items()]) if cameras else None


class Framed(NamedTuple):
    rows: np.ndarray | None  # with frame numbers in place of images
    frames: np.ndarray  # those that are new
    frame_count: int  # how many the agent has numbered, these included


class FrameAdder:
    """Numbers an agent's frames, and lets another adder work on the numbers."""

    def __init__(self, adder: Adder, task: Task) -> None:
        self._adder, self._task, self._stack = adder, task, task.preprocessing.frame_stack
        self._count = 0
        self._stacks: dict[int, list[int]] = {}  # the frame numbers in each environment's present stack

    def __call__(self, rollout: Rollout, network: Network | None = None) -> Framed:
        cameras, frames = self._task.observer.cameras, []

        def number(observation: np.ndarray) -> int:
            frames.append(tuple(observation[name][..., -camera.shape[-1] :] for name, camera in cameras.items()))
            return self._count + len(frames) - 1

        before, after = (self._without_images(batch) for batch in (rollout.observations, rollout.next_observations))
        for row, index in zip(*np.nonzero(rollout.valid), strict=True):
            if rollout.first[row, index]:
                self._stacks[index] = [number(rollout.observations[row, index])] * self._stack
            before[FRAMES][row, index] = self._stacks[index]
            self._stacks[index] = [*self._stacks[index][1:], number(rollout.next_observations[row, index])]
            after[FRAMES][row, index] = self._stacks[index]
        self._count += len(frames)
        rows = self._adder(dataclasses.replace(rollout, observations=before, next_observations=after), network)
        return Framed(rows, np.array(frames, frame_type(self._task)), self._count)

    def _without_images(self, observations: np.ndarray) -> np.ndarray:
        stored = np.zeros(observations.shape, stored_type(self._task))
        for name in stored.dtype.names or ():
            # A step that was not taken points at a recent frame, and is never learnt from.
            stored[name] = self._count - 1 if name == FRAMES else observations[name]
        return stored


class FrameStore:
    """Gives every agent's frames a serial number, and turns serial numbers back into stacks."""

    def __init__(self, capacity: int, dtype: np.dtype, reach: int) -> None:
        """`reach` is how many of an agent's earlier frames its next rows may refer to."""
        self.ring = Ring(capacity, dtype)
        self._reach = reach
        self._recent: dict[int, np.ndarray] = {}

    def add(self, agent: int, framed: Framed) -> np.ndarray | None:
        serials = np.arange(self.ring.added, self.ring.added + len(framed.frames))
        self.ring.add(framed.frames)
        known = np.concatenate([self._recent.get(agent, np.zeros(1, np.int64)), serials])
        self._recent[agent] = known[-self._reach :]
        if framed.rows is None:
            return None
        rows = framed.rows.copy()
        for name in rows.dtype.names or ():
            if name.endswith("observations"):
                rows[name][FRAMES] = known.take(rows[name][FRAMES] - framed.frame_count + len(known), mode="clip")
        return rows

    def stacks(self, serials: np.ndarray) -> dict[str, np.ndarray]:
        """[..., stack] of serial numbers to each camera's [..., height, width, channels * stack]."""
        frames = [self.ring.rows.take(part, mode="wrap") for part in np.moveaxis(serials % len(self.ring.rows), -1, 0)]
        return {name: np.concatenate([part[name] for part in frames], -1) for name in self.ring.rows.dtype.names or ()}

    def holds(self, serials: np.ndarray) -> np.ndarray:
        return serials[..., 0] >= self.ring.added - len(self.ring.rows)
