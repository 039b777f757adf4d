"""Messages to the user. They go to standard error, above the progress bar."""

import contextlib
import sys
import threading
from typing import Any

from tqdm import tqdm

# tqdm's own lock is a named semaphore, which would outlive a killed run.
tqdm.set_lock(threading.RLock())


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # a closed pipe is no reason to stop a run
        tqdm.write(text, file=sys.stderr)


def notice(text: str) -> None:
    say(f"Notice: {text}")


def warn(text: str) -> None:
    say(f"Warning: {text}")


def progress_bar(**options: Any) -> tqdm:
    """A bar that draws only on a terminal."""
    return tqdm(disable=None, dynamic_ncols=True, **options)
