"""Workers as actors on the user's Ray cluster."""

import contextlib
import glob
import logging
import os
import pickle
import re
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import d4pg
from d4pg.console import hold_lines
from d4pg.errors import Refusal, require
from d4pg.runtime.contract import Fault, Heartbeat, Message, Ready, Worker, perform
from d4pg.runtime.processes import ONE_THREAD

_CONNECT_SECONDS = 20.0
_CLOSING_SECONDS = 2.0
_NOT_SHIPPED = ["/data/", "/ckpts/", "/logs/", "/video/", "/videos/", ".?*", "venv/", "__pycache__/", "*.egg-info/"]


class RayLink:
    """A link to an actor. One remote call is under way at a time, and each returns one message."""

    def __init__(self, actor: Any, make_worker: Callable[[], Worker], publish: Callable[[object], object]) -> None:
        self.actor, self._publish = actor, publish
        self._jobs: deque[tuple] = deque()  # the arguments of `JobRunner.take`
        self._shared: object = None
        self.call = actor.begin.remote(d4pg.__version__, pickle.dumps(make_worker))

    def send(self, job: object, shared: object) -> None:
        self._jobs.append((job,) if shared is self._shared else (job, self._publish(shared)))
        self._shared = shared
        if self.call is None:
            self._next_job()

    def read(self) -> Message:
        import ray

        try:
            message = ray.get(self.call)
        except ray.exceptions.RuntimeEnvSetupError as error:
            return Fault(f"Ray could not bring the simulator's files to a node: {error}", fatal=Refusal)
        except ray.exceptions.RayTaskError as error:
            return Fault(f"raised {type(error.cause).__name__}", traceback=str(error))
        except ray.exceptions.RayError as error:
            return Fault(f"was lost with its process or its node ({type(error).__name__})")
        if isinstance(message, str):  # the node has another version of d4pg
            return Fault(message, fatal=Refusal)
        if isinstance(message, Heartbeat):
            self.call = self.actor.advance.remote()
        elif not isinstance(message, Fault):
            self._next_job()
        return message

    def kill(self) -> None:
        import ray

        ray.kill(self.actor)

    def _next_job(self) -> None:
        self.call = self.actor.take.remote(*self._jobs.popleft()) if self._jobs else None


def _host_class() -> type:
    """The actors' class. It is defined in a function so that it is pickled by value, and can report a missing d4pg."""

    class Host:
        def begin(self, version: str, recipe: bytes) -> object:
            import pickle
            import socket
            import sys

            sys.stdout = sys.stderr
            try:
                from d4pg import __version__ as found
            except ImportError:
                found = "missing"
            if found != version:
                return (
                    f"The package version differs between nodes: d4pg is {version} here and {found} on "
                    f"{socket.gethostname()}. Install the same version on every node."
                )
            from d4pg.runtime.cluster import JobRunner

            self.runner = JobRunner(pickle.loads(recipe)())
            return self.runner.advance()

        def take(self, job: object, *new_shared: object) -> object:
            return self.runner.take(job, *new_shared)

        def advance(self) -> object:
            return self.runner.advance()

        def close(self) -> None:
            self.runner.worker.close()

    return Host


class JobRunner:
    """Runs a worker inside an actor, one message at a time."""

    def __init__(self, worker: Worker) -> None:
        hold_lines()
        self.worker = worker
        self._shared: object = None
        self._work: Iterator[Message] = iter([Ready()])

    def take(self, job: object, *new_shared: object) -> Message:
        """Starts a job, and returns its first message. The shared object is passed only when it has changed."""
        if new_shared:
            (self._shared,) = new_shared
        self._work = perform(self.worker, job, self._shared, RayLauncher.heartbeat_seconds)
        return self.advance()

    def advance(self) -> Message:
        message = next(self._work)
        if isinstance(message, Fault):
            with contextlib.suppress(Exception):
                self.worker.close()
        return message


class RayLauncher:
    """A Launcher on a running Ray cluster. It never starts one."""

    start_seconds = float("inf")  # an actor waits for as long as the cluster has no room
    heartbeat_seconds = 1.0  # each costs a round trip, during which the worker waits

    def __init__(self, address: str | None, folder: Path | None) -> None:
        """`folder` holds the user's code, and becomes each worker's current folder."""
        require("ray", 'LAUNCHER="ray"', "ray")
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        import ray

        environment: dict[str, object] = {"env_vars": ONE_THREAD}
        if folder is not None:
            environment |= {"working_dir": str(folder), "excludes": _not_shipped(folder)}
        if ray.is_initialized():
            raise Refusal("This program has already called ray.init(). Leave that to d4pg, and give it RAY_ADDRESS.")
        _connect(address, environment)
        self._actors = ray.remote(scheduling_strategy="SPREAD")(_host_class())
        self._published: deque[tuple[object, object]] = deque(maxlen=4)

    def start(self, make_worker: Callable[[], Worker], reserve_core: bool) -> RayLink:
        return RayLink(self._actors.options(num_cpus=int(reserve_core)).remote(), make_worker, self._publish)

    def receive(self, links: Sequence[RayLink], timeout: float) -> list[tuple[RayLink, Message]]:
        import ray

        calls = {link.call: link for link in links if link.call is not None}
        if not calls:
            time.sleep(timeout)
        if not calls or not ray.wait(list(calls), timeout=timeout)[0]:
            return []
        return [
            (calls[call], calls[call].read()) for call in ray.wait(list(calls), num_returns=len(calls), timeout=0)[0]
        ]

    def close(self, links: Sequence[RayLink]) -> None:
        import ray

        if links:
            ray.wait([link.actor.close.remote() for link in links], num_returns=len(links), timeout=_CLOSING_SECONDS)
        ray.shutdown()  # its actors end with the job

    def _publish(self, shared: object) -> object:
        """Puts each object into the store once, however many workers get it."""
        import ray

        for known, reference in self._published:
            if known is shared:
                return reference
        self._published.append((shared, ray.put(shared)))
        return self._published[-1][1]


def _not_shipped(folder: Path) -> list[str]:
    """Patterns for what is not copied to the nodes, including run folders and virtual environments of any name."""
    marks = [mark for pattern in ("*/pyvenv.cfg", "*/eval.csv", "*/*/eval.csv") for mark in folder.glob(pattern)]
    return _NOT_SHIPPED + [f"/{glob.escape(mark.parent.relative_to(folder).as_posix())}/" for mark in marks]


def _connect(address: str | None, environment: dict[str, object]) -> None:
    """Joins a running cluster within a time limit, or refuses with the cause."""
    import ray

    # With no address, or with "local" in its environment variable, Ray would start a cluster.
    address = (address or os.environ.get("RAY_ADDRESS") or "auto").strip()
    if address != "auto" and not re.fullmatch(r"[^/\s]+:[0-9]+", address):
        raise Refusal(f"RAY_ADDRESS must be the head's host:port, such as 10.0.0.1:6379, not {address!r}.")
    problems: list[BaseException] = []

    def connect() -> None:
        try:
            ray.init(address, runtime_env=environment, logging_level=logging.ERROR)
        except BaseException as error:
            problems.append(error)

    # In a thread, because Ray would go on trying for minutes.
    thread = threading.Thread(target=connect, daemon=True)
    thread.start()
    thread.join(_CONNECT_SECONDS)
    if thread.is_alive() and ray.is_initialized():  # it is sending the files
        thread.join()
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))  # Ray's native code has taken it
    if problems and isinstance(problems[0], ray.exceptions.AuthenticationError):
        raise Refusal(
            f"Token authentication failed at RAY_ADDRESS={address}. Copy the cluster's token to ~/.ray/auth_token "
            "on this machine, or put it in RAY_AUTH_TOKEN."
        )
    if thread.is_alive() or (problems and isinstance(problems[0], ConnectionError)):
        raise Refusal(
            f"There is no Ray cluster at RAY_ADDRESS={address}, or this machine has not joined it. Start the head "
            "here with `ray start --head`, or join it with `ray start --address=HOST:PORT`."
        )
    if problems:
        raise Refusal(f"Ray at RAY_ADDRESS={address} refused the run: {problems[0]}")
