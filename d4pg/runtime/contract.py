"""What the supervisor, the launchers and the workers expect of each other."""

import time
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from d4pg.errors import Refusal

BEAT_SECONDS = 0.25


class Worker(Protocol):
    def run(self, job: Any, shared: Any) -> Generator[float | None, None, Any]:
        """Returns the job's result. Yields to show progress: None, or extra seconds that the next part may take."""

    def close(self) -> None: ...


@dataclass
class Ready:
    """The worker can take jobs."""


@dataclass
class Beat:
    extra_seconds: float = 0.0


@dataclass
class Done:
    result: object


@dataclass
class Fault:
    reason: str
    refusal: bool = False  # another worker would meet the same


Message = Ready | Beat | Done | Fault


class Link(Protocol):
    """The main process's end of one worker."""

    def send(self, job: object, shared: object) -> None:
        """Queues a job. `shared` travels only when it is another object than the last time."""

    def kill(self) -> None: ...


class Launcher(Protocol):
    start_seconds: float  # how long a worker may take to be ready
    beat_seconds: float  # how long a busy worker may keep its progress to itself

    def start(self, make_worker: Callable[[], Worker], reserve_core: bool) -> Any:
        """Returns a Link. Where cores are counted, a worker that reserves one may have to wait for it."""

    def receive(self, links: Sequence[Any], timeout: float) -> list[tuple[Any, Message]]:
        """Waits up to `timeout` for there to be a message."""

    def close(self, links: Sequence[Any]) -> None:
        """Gives the workers a moment to close, and then ends them."""


def perform(worker: Worker, job: object, shared: object, beat_seconds: float = BEAT_SECONDS) -> Iterator[Message]:
    """Does a job: a Beat now and then, and at last Done or Fault."""
    last_beat, extra_seconds = time.monotonic(), None
    try:
        work = worker.run(job, shared)
        while True:
            asked, extra_seconds = extra_seconds, next(work)
            if asked or extra_seconds or time.monotonic() - last_beat > beat_seconds:
                yield Beat(extra_seconds or 0.0)
                last_beat = time.monotonic()
    except StopIteration as finished:
        yield Done(finished.value)
    except Refusal as refusal:
        yield Fault(str(refusal), refusal=True)
    except (Exception, SystemExit):
        yield Fault(f"raised an exception:\n{traceback.format_exc().rstrip()}")
