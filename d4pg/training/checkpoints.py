"""Writing checkpoints behind the learner's back, and finding one that is whole."""

import re
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from d4pg.console import warn
from d4pg.errors import Refusal
from d4pg.files import Archive, Damaged, write_archive

_FORMAT, _VERSION = "checkpoint", 1
_NAME = re.compile(r"ckpt_([0-9]{6,})_([0-9]+)\.npz")  # a serial number, and the updates


def listed(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((path for path in folder.glob("ckpt_*") if _NAME.fullmatch(path.name)), key=_serial)


def _serial(path: Path) -> int:
    return int(path.name.split("_")[1])


def open_checkpoint(path: Path) -> Archive:
    return Archive(path, _FORMAT, _VERSION)


def newest_whole(candidates: list[Path]) -> Archive:
    for path in reversed(candidates):
        try:
            return open_checkpoint(path)
        except Damaged as damage:
            if len(candidates) == 1:
                raise
            warn(f"Falling back from a damaged checkpoint to the one before. {damage}")
    raise Refusal(f"Every checkpoint in {candidates[0].parent} is damaged. Restore one, or start in another RUN_DIR.")


class CheckpointWriter:
    def __init__(self, folder: Path, keep: int) -> None:
        self._folder, self._keep = folder, keep
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future | None = None

    def save(
        self, updates: int, header: dict[str, Any], arrays: Iterable[tuple[str, np.ndarray]], then: Callable[[], None]
    ) -> None:
        """Returns at once. The one before must be finished, since a replay has one snapshot at a time."""
        assert self._writing is None
        self._writing = self._thread.submit(self._write, updates, header, arrays, then)

    def finish(self, wait: bool = True) -> None:
        """Raises whatever the writing raised."""
        if self._writing is not None and (wait or self._writing.done()):
            writing, self._writing = self._writing, None
            writing.result()

    def close(self) -> None:
        self._thread.shutdown()

    def _write(self, updates: int, header: dict[str, Any], arrays: Any, then: Callable[[], None]) -> None:
        earlier = listed(self._folder)
        serial = _serial(earlier[-1]) + 1 if earlier else 1
        header = {"format": _FORMAT, "format_version": _VERSION, **header}
        write_archive(self._folder / f"ckpt_{serial:06}_{updates}.npz", header, arrays)
        for old in earlier[: max(0, len(earlier) + 1 - self._keep)]:
            old.unlink(missing_ok=True)
        then()
