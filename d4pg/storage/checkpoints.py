"""The checkpoint format: writing one in the background, and finding one that is undamaged."""

import re
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from d4pg.console import warn
from d4pg.errors import Refusal
from d4pg.files import Archive, Arrays, Damaged, Json, write_archive
from d4pg.storage.migrations import CHECKPOINT_VERSION, upgrade_checkpoint

_FORMAT = "checkpoint"
_NAME = re.compile(r"ckpt_([0-9]{6,})_([0-9]+)\.npz")  # a serial number, and the updates


@dataclass(frozen=True)
class Header:
    """Everything in a checkpoint that is not an array."""

    settings: Json
    given: list[str]  # the settings that a resume must not choose afresh
    task: Json
    counters: Json
    progress: float  # of the learning-rate and noise schedules, from 0 to 1
    steps_ahead: float  # the rate limiter's: steps collected and not yet matched by updates
    best_return: float | None
    replay_size: int
    learner: Json
    history: Json  # for the run's findings
    callbacks: Json  # the state of each, by the name of its class
    attributes: Json  # that callbacks have set on the simulators


@dataclass(frozen=True)
class Checkpoint:
    """An open checkpoint file, whose arrays are read when they are asked for."""

    header: Header
    arrays: Arrays  # in today's format
    archive: Archive  # as stored

    @property
    def path(self) -> Path:
        return self.archive.path


def listed(folder: Path) -> list[Path]:
    """The checkpoint files in a folder, oldest first."""
    return sorted((path for path in folder.glob("ckpt_*") if _NAME.fullmatch(path.name)), key=_serial)


def _serial(path: Path) -> int:
    return int(path.name.split("_")[1])


def updates_in(path: Path) -> int | None:
    """The update count in a checkpoint's file name, or None for any other name."""
    return int(match[2]) if (match := _NAME.fullmatch(path.name)) else None


def open_checkpoint(path: Path) -> Checkpoint:
    """Checks a checkpoint of any release, and upgrades it. Raises Damaged if it is not whole."""
    archive = Archive(path, _FORMAT, CHECKPOINT_VERSION)
    with archive.reading():
        fields = {name: value for name, value in archive.header.items() if not name.startswith("format")}
        fields, arrays = upgrade_checkpoint(archive.header["format_version"], fields, archive)
        return Checkpoint(Header(**fields), arrays, archive)


def newest_undamaged(candidates: list[Path]) -> Checkpoint:
    """Opens the last of `candidates` that passes its checks, and warns of each that it skips."""
    for path in reversed(candidates):
        try:
            return open_checkpoint(path)
        except Damaged as damage:
            if len(candidates) == 1:
                raise
            warn(f"Falling back from a damaged checkpoint to the one before. {damage}")
    raise Refusal(f"Every checkpoint in {candidates[0].parent} is damaged. Restore one, or start in another RUN_DIR.")


def write_checkpoint(folder: Path, keep: int, header: Header, arrays: Iterable[tuple[str, np.ndarray]]) -> Path:
    """Writes the folder's next checkpoint, and only then deletes all but the newest `keep`."""
    earlier = listed(folder)
    path = folder / f"ckpt_{_serial(earlier[-1]) + 1 if earlier else 1:06}_{header.counters['updates']}.npz"
    write_archive(path, {"format": _FORMAT, "format_version": CHECKPOINT_VERSION, **vars(header)}, arrays)
    for old in earlier[: max(0, len(earlier) + 1 - keep)]:
        old.unlink(missing_ok=True)
    return path


class BackgroundWriter:
    """Runs one write at a time in a thread, so that training goes on meanwhile."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future | None = None

    def start(self, write: Callable[[], object]) -> None:
        """Returns at once. The previous write must be finished, since a replay has one snapshot at a time."""
        assert self._writing is None
        self._writing = self._thread.submit(write)

    def finish(self, wait: bool = True) -> None:
        """Waits for the write and raises its error, if any. Without `wait`, only if it has already ended."""
        if self._writing is not None and (wait or self._writing.done()):
            writing, self._writing = self._writing, None
            writing.result()

    def close(self) -> None:
        self._thread.shutdown()
