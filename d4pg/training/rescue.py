"""Saving a run after an error, in another folder if its own is gone or cannot be written."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from d4pg.config.settings import Settings
from d4pg.errors import Diverged
from d4pg.storage.folder import CHECKPOINTS, RunFolder


def save_anywhere(
    save: Callable[[RunFolder], Path], folder: RunFolder, settings: Settings
) -> tuple[RunFolder, Path] | None:
    """Tries `save`, which writes a checkpoint, on the run's folder and then on new ones.

    Returns the first folder in which it worked and the checkpoint's path, or None.
    """
    for candidate in _candidates(folder, settings):
        with contextlib.suppress(OSError, Diverged, MemoryError):
            return candidate, save(candidate)
    return None


def _candidates(folder: RunFolder, settings: Settings) -> Iterator[RunFolder]:
    """The run's folder wherever it has been moved, a new one in the current folder, and one in the temporary folder."""
    if relocated := folder.relocated():
        yield relocated
    self_contained = dataclasses.replace(settings, CKPT_DIR=None, LOG_DIR=None)
    for parent in (os.curdir, None):
        with contextlib.suppress(OSError):
            path = Path(tempfile.mkdtemp(prefix="d4pg-rescue-", dir=parent)).resolve()
            yield RunFolder(path, self_contained)
            (path / CHECKPOINTS).rmdir()  # reached only if saving failed there too
            path.rmdir()
