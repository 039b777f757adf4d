"""The main process's side of TRACKER: it queues metrics for the uploader, and outlives any failure of it."""

import contextlib
import functools
import json
import time
from collections.abc import Callable, Iterator
from numbers import Real

from d4pg.console import warn
from d4pg.errors import Refusal, RunFailed
from d4pg.files import Json, from_json
from d4pg.redaction import redact
from d4pg.runtime.processes import ProcessLauncher
from d4pg.runtime.supervisor import Finished, Supervisor
from d4pg.storage.folder import RunFolder
from d4pg.training.trackers.clients import Point
from d4pg.training.trackers.uploader import Upload, Uploader

_WORKER = "the tracker"
_HUNG_SECONDS = 300.0  # of silence, after which a tracker is given up during training
_RETRY_SECONDS = 30.0  # after an upload that failed
_POLICY_SECONDS = 60.0  # between uploads of the best policy
_MOST_QUEUED_POINTS = 20_000  # while the tracker is down; older ones are dropped
# Once training is over and saved: the silence that is borne, the whole wait, and the whole wait after a signal.
_CLOSING_SILENCE_SECONDS, _CLOSING_SECONDS, _HURRIED_CLOSING_SECONDS = 20.0, 60.0, 10.0


class TrackerFeed:
    """Sends a run's results to TRACKER. Only `close` ever waits, and a tracker's failure never raises."""

    def __init__(self, tool: str, folder: RunFolder, settings: Json, group: str | None) -> None:
        """`tool` is the value of TRACKER, and `settings` are as in config.json. Runs of one `group` go together."""
        self._tool, self._best = tool, folder.best
        self._points: list[Point] = []  # not yet sent
        self._uploading = self._warned = self._given_up = False
        self._next_upload = self._next_policy = 0.0  # by time.monotonic()
        self._uploaded_policy: int | None = None  # its modification time
        readable = from_json(redact(settings), lost=lambda type_name: f"<{type_name}>")
        plain = json.loads(json.dumps(readable, default=str))
        uploader = functools.partial(Uploader, tool, folder.path, redact(folder.path.name), redact(group), plain)
        recipes = {_WORKER: lambda replacements: uploader}
        self._supervisor = Supervisor(ProcessLauncher(), recipes, _HUNG_SECONDS, most_faults=1).__enter__()
        self._send()

    def log(self, env_steps: int, metrics: dict[str, float]) -> None:
        """Queues metrics. They are sent, with the best policy if it is due, once the previous upload has ended."""
        if self._given_up:
            return
        numbers = {redact(name): float(value) for name, value in metrics.items() if isinstance(value, Real)}
        self._points.append(Point(env_steps, time.time(), numbers))
        del self._points[:-_MOST_QUEUED_POINTS]
        with self._giving_up_on_failure():
            self._receive(0)
            if not self._uploading and time.monotonic() >= self._next_upload:
                self._send()

    def close(self, status: str, in_a_hurry: Callable[[], object]) -> None:
        """Sends what is left, ends the tracked run with result.json's `status`, and stops the uploader."""
        started = time.monotonic()

        def wait() -> None:
            while self._uploading:
                if time.monotonic() - started > (_HURRIED_CLOSING_SECONDS if in_a_hurry() else _CLOSING_SECONDS):
                    raise RunFailed("it is too slow to wait for")
                self._receive(0.05)

        self._supervisor.timeout = _CLOSING_SILENCE_SECONDS
        with contextlib.ExitStack() as stack, self._giving_up_on_failure():
            stack.push(self._supervisor)
            if not self._given_up:
                wait()
                self._send(status)
                wait()

    def _send(self, status: str | None = None) -> None:
        policy = None
        with contextlib.suppress(OSError):  # there is no best policy yet
            written = self._best.stat().st_mtime_ns
            if written != self._uploaded_policy and (status or time.monotonic() >= self._next_policy):
                policy, self._uploaded_policy = self._best, written
                self._next_policy = time.monotonic() + _POLICY_SECONDS
        self._supervisor.send(_WORKER, Upload(self._points, policy, status))
        self._points, self._uploading = [], True

    def _receive(self, timeout: float) -> None:
        """What a failed upload held is queued again."""
        for event in self._supervisor.poll(timeout):
            self._uploading = False
            if isinstance(event, Finished) and event.result is not None:
                self._warn_once(event.result)
                self._points, self._uploaded_policy = event.job.points + self._points, None
                self._next_upload = time.monotonic() + _RETRY_SECONDS

    @contextlib.contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        """Stops tracking, with a warning, if the uploader's process has died or hung."""
        try:
            yield
        except (RunFailed, Refusal) as error:
            self._given_up = True
            self._warn_once(str(error).removesuffix(" (see AGENT_TIMEOUT)"))

    def _warn_once(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            cause = " ".join(redact(cause).split())
            warn(f"TRACKER={self._tool} is not keeping up ({cause:.300}). The run's own folder has everything.")
