"""Keeping each image once, however many stacks and transitions it is part of."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from d4pg.experience.ring import Ring
from d4pg.records import Rollout

IMAGE_FIELDS = ("observations", "next_observations")


class Framed(NamedTuple):
    rows: np.ndarray | None  # with frame numbers in place of images
    frames: np.ndarray  # those that are new
    frame_count: int  # how many the agent has numbered, these included


class FramePacker:
    """Numbers an agent's frames, and lets another packer work on the numbers."""

    def __init__(self, packer: Callable[[Rollout, Any], np.ndarray | None], stack: int) -> None:
        self._packer, self._stack = packer, stack
        self._count = 0
        self._stacks: dict[int, list[int]] = {}  # of each environment, now

    def __call__(self, rollout: Rollout, network: object = None) -> Framed:
        channels = rollout.observations.shape[-1] // self._stack
        frames: list[np.ndarray] = []

        def number(stacked: np.ndarray) -> int:
            frames.append(stacked[..., -channels:])
            return self._count + len(frames) - 1

        # A step that was not taken points at a recent frame, and is never learnt from.
        before, after = np.full((2, *rollout.valid.shape, self._stack), self._count - 1)
        for row, column in zip(*np.nonzero(rollout.valid), strict=True):
            if rollout.first[row, column]:
                self._stacks[column] = [number(rollout.observations[row, column])] * self._stack
            before[row, column] = self._stacks[column]
            self._stacks[column] = [*self._stacks[column][1:], number(rollout.next_observations[row, column])]
            after[row, column] = self._stacks[column]
        self._count += len(frames)
        rows = self._packer(dataclasses.replace(rollout, observations=before, next_observations=after), network)
        shape = (-1, *rollout.observations.shape[2:4], channels)
        return Framed(rows, np.array(frames, np.uint8).reshape(shape), self._count)


class FrameStore:
    """Gives every agent's frames a serial number, and turns serial numbers back into stacks."""

    def __init__(self, capacity: int, shape: tuple[int, ...], reach: int) -> None:
        """`reach` is how many of an agent's earlier frames its next rows may refer to."""
        self.ring = Ring(capacity, np.uint8, shape)
        self._reach = reach
        self._recent: dict[int, np.ndarray] = {}

    def add(self, agent: int, framed: Framed) -> np.ndarray | None:
        serials = np.arange(self.ring.added, self.ring.added + len(framed.frames))
        self.ring.add(framed.frames)
        known = np.concatenate([self._recent.get(agent, np.zeros(1, np.int64)), serials])
        self._recent[agent] = known[-self._reach :]
        if framed.rows is not None:
            for name in IMAGE_FIELDS:
                framed.rows[name] = known.take(framed.rows[name] - framed.frame_count + len(known), mode="clip")
        return framed.rows

    def stacks(self, serials: np.ndarray) -> np.ndarray:
        """[..., stack] of serial numbers to [..., height, width, channels * stack]."""
        frames = self.ring.rows
        return np.concatenate([frames[part % len(frames)] for part in np.moveaxis(serials, -1, 0)], -1)

    def holds(self, serials: np.ndarray) -> np.ndarray:
        return serials[..., 0] >= self.ring.added - len(self.ring.rows)
