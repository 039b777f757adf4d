"""What the supervisor, the launchers and the workers expect of each other, and the simplest launcher: inline."""

import contextlib
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from d4pg.console import take_lines
from d4pg.errors import PartFailed, Refusal
from d4pg.user_code import is_ours, is_users

HEARTBEAT_SECONDS = 0.25


class Worker(Protocol):
    """An object that does jobs one at a time, usually in a process of its own."""

    def run(self, job: Any, shared: Any) -> Generator[float | None, None, Any]:
        """Does a job and returns its result. `shared` is a large object that many jobs use, such as a policy.

        It yields to show that it is not hung: None, or the seconds beyond the timeout that its next part may take.
        """

    def close(self) -> None: ...


@dataclass
class Ready:
    """The worker can take jobs."""


@dataclass
class Heartbeat:
    """The worker is making progress with its job."""

    extra_seconds: float = 0.0  # beyond the timeout, until its next message
    lines: list[str] = field(default_factory=list)  # what it has to tell the user


@dataclass
class Done:
    """The worker has finished its oldest job."""

    result: object


@dataclass
class Fault:
    """The worker has failed, and takes no more jobs."""

    reason: str  # completes a sentence that starts with the worker's name, unless it is `fatal`
    fatal: type[Exception] | None = None  # what to raise at once, where a replacement would fail in the same way
    traceback: str = ""


Message = Ready | Heartbeat | Done | Fault


class Link(Protocol):
    """The main process's connection to one worker."""

    def send(self, job: object, shared: object) -> None:
        """Queues a job. `shared` is transmitted only when it is another object than the last time."""

    def kill(self) -> None: ...


class Launcher(Protocol):
    """Starts workers in one kind of place: this process, child processes, or a cluster."""

    start_seconds: float  # how long a worker may take to be ready
    heartbeat_seconds: float  # the interval between a busy worker's heartbeats

    def start(self, make_worker: Callable[[], Worker], reserve_core: bool) -> Any:
        """Returns a Link. On a cluster, a worker that reserves a core may have to wait for one."""

    def receive(self, links: Sequence[Any], timeout: float) -> list[tuple[Any, Message]]:
        """The messages that have arrived, each with its link. Waits up to `timeout` seconds for the first."""

    def close(self, links: Sequence[Any]) -> None:
        """Gives the workers a moment to close, and then ends them."""


def perform(
    worker: Worker,
    job: object,
    shared: object,
    heartbeat_seconds: float = HEARTBEAT_SECONDS,
    is_cancelled: Callable[[], bool] = lambda: False,
) -> Iterator[Message]:
    """Runs a job and yields its messages: a Heartbeat now and then, and at last, unless cancelled, Done or Fault."""
    for message in _progress_of(worker, job, shared, heartbeat_seconds, is_cancelled):
        if lines := take_lines():
            yield Heartbeat(lines=lines)
        yield message


def _progress_of(
    worker: Worker, job: object, shared: object, heartbeat_seconds: float, is_cancelled: Callable[[], bool]
) -> Iterator[Message]:
    last_heartbeat, extra_seconds = time.monotonic(), None
    try:
        work = worker.run(job, shared)
        while not is_cancelled():
            had_extra_time, extra_seconds = extra_seconds, next(work)
            # The supervisor must hear at once when extra time begins, and when it ends.
            if had_extra_time or extra_seconds or time.monotonic() - last_heartbeat > heartbeat_seconds:
                yield Heartbeat(extra_seconds or 0.0)
                last_heartbeat = time.monotonic()
    except StopIteration as finished:
        yield Done(finished.value)
    except Refusal as refusal:
        yield Fault(str(refusal), fatal=Refusal)
    except PartFailed as failure:
        cause = failure.__cause__ or failure.__context__
        yield Fault(f"{failure}\n{_traceback_of(cause)}" if cause else str(failure), fatal=PartFailed)
    except (Exception, SystemExit) as error:
        yield Fault(f"raised {_in_one_line(error)}", traceback=_traceback_of(error))


def _traceback_of(error: BaseException) -> str:
    """The traceback from where it leaves d4pg, or all of it if it never does."""
    outside = error.__traceback__
    while outside and is_ours(Path(outside.tb_frame.f_code.co_filename)):
        outside = outside.tb_next
    return "".join(traceback.format_exception(type(error), error, outside or error.__traceback__)).rstrip()


def _in_one_line(error: BaseException) -> str:
    """The error's type, the start of its message, and the last line of the user's own that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if is_users(Path(frame.filename))), frames[-1])
    message = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {message:.200} ({Path(frame.filename).name}, line {frame.lineno})"


class InlineLink:
    """A Link to a worker that runs only while `advance` is called."""

    def __init__(self, worker: Worker) -> None:
        self._worker: Worker | None = worker
        self._work: deque[Iterator[Message]] = deque([iter([Ready()])])

    def send(self, job: object, shared: object) -> None:
        assert self._worker is not None
        self._work.append(perform(self._worker, job, shared))

    def advance(self) -> Message | None:
        """Runs the worker up to its next message. None if it has no job."""
        if not self._work:
            return None
        message = next(self._work[0])
        if not isinstance(message, Heartbeat):
            self._work.popleft()
        return message

    def kill(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            with contextlib.suppress(Exception):  # a broken simulator may fail to close too
                worker.close()


class InlineLauncher:
    """A Launcher whose workers take turns in the main process, for a debugger. It cannot end a hang."""

    start_seconds = float("inf")
    heartbeat_seconds = HEARTBEAT_SECONDS

    def start(self, make_worker: Callable[[], Worker], reserve_core: bool) -> InlineLink:
        return InlineLink(make_worker())

    def receive(self, links: Sequence[InlineLink], timeout: float) -> list[tuple[InlineLink, Message]]:
        messages = [(link, message) for link in links if (message := link.advance())]
        if not messages:
            time.sleep(timeout)
        return messages

    def close(self, links: Sequence[InlineLink]) -> None:
        for link in links:
            link.kill()
