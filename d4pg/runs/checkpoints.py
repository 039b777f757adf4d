"""The checkpoint format: writing one behind the learner's back, and finding one that is whole."""

import re
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from d4pg.console import warn
from d4pg.errors import Refusal
from d4pg.files import Archive, Arrays, Damaged, Json, write_archive
from d4pg.runs import format_1

_FORMAT, _VERSION = "checkpoint", 2
_NAME = re.compile(r"ckpt_([0-9]{6,})_([0-9]+)\.npz")  # a serial number, and the updates


@dataclass(frozen=True)
class Header:
    settings: Json
    given: list[str]  # the settings that a resume must not choose afresh
    task: Json
    counters: Json
    progress: float  # of the schedules
    credit: float  # the limiter's
    best_return: float | None
    replay_size: int
    learner: Json
    evidence: Json  # for the run's verdict


@dataclass(frozen=True)
class Checkpoint:
    header: Header
    arrays: Arrays
    archive: Archive

    @property
    def path(self) -> Path:
        return self.archive.path


def listed(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((path for path in folder.glob("ckpt_*") if _NAME.fullmatch(path.name)), key=_serial)


def _serial(path: Path) -> int:
    return int(path.name.split("_")[1])


def updates_in(path: Path) -> int | None:
    return int(match[2]) if (match := _NAME.fullmatch(path.name)) else None


def open_checkpoint(path: Path) -> Checkpoint:
    archive = Archive(path, _FORMAT, _VERSION)
    with archive.reading():
        fields = {name: value for name, value in archive.header.items() if not name.startswith("format")}
        if archive.header["format_version"] == 1:
            fields = format_1.header(fields)
            return Checkpoint(Header(**fields), format_1.Arrays(archive, fields), archive)
        return Checkpoint(Header(**fields), archive, archive)


def newest_whole(candidates: list[Path]) -> Checkpoint:
    for path in reversed(candidates):
        try:
            return open_checkpoint(path)
        except Damaged as damage:
            if len(candidates) == 1:
                raise
            warn(f"Falling back from a damaged checkpoint to the one before. {damage}")
    raise Refusal(f"Every checkpoint in {candidates[0].parent} is damaged. Restore one, or start in another RUN_DIR.")


def write_checkpoint(folder: Path, keep: int, header: Header, arrays: Iterable[tuple[str, np.ndarray]]) -> Path:
    earlier = listed(folder)
    path = folder / f"ckpt_{_serial(earlier[-1]) + 1 if earlier else 1:06}_{header.counters['updates']}.npz"
    write_archive(path, {"format": _FORMAT, "format_version": _VERSION, **vars(header)}, arrays)
    for old in earlier[: max(0, len(earlier) + 1 - keep)]:
        old.unlink(missing_ok=True)
    return path


class BackgroundWriter:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future | None = None

    def start(self, write: Callable[[], object]) -> None:
        """Returns at once. The one before must be finished, since a replay has one snapshot at a time."""
        assert self._writing is None
        self._writing = self._thread.submit(write)

    def finish(self, wait: bool = True) -> None:
        """Raises whatever the writing raised."""
        if self._writing is not None and (wait or self._writing.done()):
            writing, self._writing = self._writing, None
            writing.result()

    def close(self) -> None:
        self._thread.shutdown()
