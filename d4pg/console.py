"""Messages to the user. They go to standard error, above the progress bar."""

import contextlib
import os
import sys
import threading
from typing import Any, TextIO

from tqdm import tqdm

# tqdm's own lock is a named semaphore, which would outlive a killed run.
tqdm.set_lock(threading.RLock())

_held_lines: dict[int, list[str]] = {}  # by process id, since a child that a simulator forks must print its own


def say(text: str) -> None:
    """Prints a line of progress."""
    if os.getpid() in _held_lines:
        _held_lines[os.getpid()].append(text)
        return
    with contextlib.suppress(OSError):  # a closed pipe is no reason to stop a run
        tqdm.write(text, file=sys.stderr)


def notice(text: str) -> None:
    """Prints something that the user may not expect, such as a setting with no effect."""
    say(f"Notice: {text}")


def warn(text: str) -> None:
    """Prints a fault that the work goes on after."""
    say(f"Warning: {text}")


def hold_lines() -> None:
    """Makes this process keep its messages for `take_lines`. Workers do, so that what they all say is printed once."""
    _held_lines[os.getpid()] = []


def take_lines() -> list[str]:
    """The messages that were held since the last call."""
    held = _held_lines.get(os.getpid(), [])
    return [held.pop(0) for _ in range(len(held))]


class _IgnoringErrors:
    """A stream that goes quiet once nobody reads it, as after `| head` or a dropped connection."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


def ignore_closed_output() -> None:
    """Makes writes to a closed standard output or error do nothing, so that a print() cannot fail a run."""
    sys.stdout, sys.stderr = _IgnoringErrors(sys.stdout), _IgnoringErrors(sys.stderr)


def progress_bar(**options: Any) -> tqdm:
    """A bar that draws only on a terminal."""
    return tqdm(disable=None, dynamic_ncols=True, **options)
