"""Workers as spawned processes on this machine."""

import contextlib
import ctypes
import multiprocessing
import multiprocessing.connection
import multiprocessing.resource_tracker
import os
import pickle
import queue
import signal
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from d4pg.console import hold_lines, ignore_closed_output
from d4pg.errors import Refusal
from d4pg.runtime.contract import HEARTBEAT_SECONDS, Fault, Heartbeat, Message, Ready, Worker, perform

ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1"
)

_UNGUARDED_STATUS = 86
_UNGUARDED = (
    "Your script calls d4pg.train() as it is imported, and each worker process imports it. Put the call under:\n"
    '  if __name__ == "__main__":'
)
_HEADER_BYTES = 8
_STALL_SECONDS = 0.05  # the longest that the main process waits on a worker in mid-message
_ANSWER_SECONDS = 1.0  # for a worker to exit, or to say that it is closing
_CLOSE = ()  # the message that tells a worker to close; any other is (job,) or (job, shared)
_CLOSING_SECONDS = 5.0  # for a simulator's close(), once its worker has answered that it is closing
_SOCKET_BYTES = 4_000_000  # asked for; the system may give less
_PR_SET_PDEATHSIG = 1
# A terminal or a scheduler may send these to every process. The main one saves the run, and then ends its workers.
_FOR_THE_MAIN_PROCESS = {
    getattr(signal, name) for name in ("SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)
}


class Channel:
    """Pickled messages, each preceded by its length, over a socket between our own processes.

    If the socket has a timeout, no call blocks for longer: a partly sent or received message is continued later.
    `multiprocessing`'s own connections would let a frozen worker block the main process.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._outbox: deque[memoryview] = deque()
        self._expect(None)

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._outbox.append(memoryview(len(data).to_bytes(_HEADER_BYTES) + data))
        self.flush()

    def flush(self) -> None:
        """Sends as much of the queued messages as the peer takes."""
        while self._outbox:
            try:
                sent = self.socket.send(self._outbox[0])
            except TimeoutError:
                return
            self._outbox[0] = self._outbox[0][sent:]
            if not self._outbox[0]:
                self._outbox.popleft()

    def receive(self) -> Any:
        """The next message, or None if it is not whole yet. Raises EOFError once the peer has gone."""
        with contextlib.suppress(TimeoutError):
            if self._in_header:
                self._expect(int.from_bytes(self._fill()))
            data = self._fill()
            self._expect(None)
            return pickle.loads(data)
        return None

    def _expect(self, size: int | None) -> None:
        """Prepares to receive a message of `size` bytes or, with None, the next message's length."""
        self._in_header = size is None
        self._buffer = bytearray(size or _HEADER_BYTES)
        self._filled = 0

    def _fill(self) -> bytearray:
        while self._filled < len(self._buffer):
            count = self.socket.recv_into(memoryview(self._buffer)[self._filled :])
            if count == 0:
                raise EOFError
            self._filled += count
        return self._buffer


def leave_if_imported_by_worker() -> None:
    """Exits if a starting worker is importing a script with no main guard. The launcher then tells the user."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        os._exit(_UNGUARDED_STATUS)


class ProcessLink:
    """A Link to a child process, which the constructor starts."""

    def __init__(self, make_worker: Callable[[], Worker]) -> None:
        ours, theirs = socket.socketpair()
        for end in (ours, theirs):
            with contextlib.suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
        ours.settimeout(_STALL_SECONDS)
        self.channel = Channel(ours)
        # Not a daemon, which could not start a simulator's own processes.
        self.process = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs, os.getpid()))
        with theirs, _spawning():
            self.process.start()
        self._shared: object = None
        self._killed = False
        self.post(make_worker)

    def fileno(self) -> int:
        return self.channel.fileno()

    def send(self, job: object, shared: object) -> None:
        self.post((job,) if shared is self._shared else (job, shared))
        self._shared = shared

    def post(self, message: object) -> None:
        """Sends any message, without waiting for the worker to read it."""
        with contextlib.suppress(OSError):  # a dead worker shows when we next read
            self.channel.send(message)

    def read(self) -> Message | None:
        """The worker's next message, or None if it has not all arrived."""
        try:
            message = self.channel.receive()
        except (EOFError, OSError):
            return self.exit_fault()
        if isinstance(message, Fault):  # it is closing its simulators, which may hold ports or licences
            self.process.join(_ANSWER_SECONDS)
        return message

    def exit_fault(self) -> Fault:
        """How the worker's process ended."""
        self.process.join(_ANSWER_SECONDS)
        status = self.process.exitcode
        if status == _UNGUARDED_STATUS:
            return Fault(_UNGUARDED, fatal=Refusal)
        if status is not None and status < 0:
            return Fault(f"was killed by signal {-status} ({signal.strsignal(-status)})")
        return Fault(f"exited with status {status}")

    def kill(self) -> None:
        if self._killed:
            return
        self._killed = True
        assert self.process.pid is not None
        with contextlib.suppress(OSError, AttributeError):  # with whatever the simulator started
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()
        self.channel.socket.close()


class ProcessLauncher:
    """A Launcher with one child process for each worker."""

    start_seconds = 120.0
    heartbeat_seconds = HEARTBEAT_SECONDS

    def __init__(self) -> None:
        self._last_liveness_check = 0.0

    def start(self, make_worker: Callable[[], Worker], reserve_core: bool) -> ProcessLink:
        return ProcessLink(make_worker)

    def receive(self, links: Sequence[ProcessLink], timeout: float) -> list[tuple[ProcessLink, Message]]:
        for link in links:
            with contextlib.suppress(OSError):
                link.channel.flush()
        messages: list[tuple[ProcessLink, Message]] = []
        listening: list[Any] = list(links)
        # Drain the sockets: only those that have just given a message are asked again.
        while listening := cast(list[Any], multiprocessing.connection.wait(listening, timeout)):
            received: list[Any] = [(link, message) for link in listening if (message := link.read())]
            messages += received
            listening = [link for link, message in received if not isinstance(message, Fault)]
            timeout = 0
        if time.monotonic() - self._last_liveness_check > 1:
            # A dead worker's socket stays open if a process that it forked holds it.
            self._last_liveness_check = time.monotonic()
            messages += [(link, link.exit_fault()) for link in links if not link.process.is_alive()]
        return messages

    def close(self, links: Sequence[ProcessLink]) -> None:
        for link in links:
            link.post(_CLOSE)
        started = time.monotonic()
        waiting = dict.fromkeys(links, _ANSWER_SECONDS)  # the seconds that each is allowed
        while waiting:
            for link, seconds in list(waiting.items()):
                if not link.process.is_alive() or time.monotonic() - started > seconds:
                    link.kill()
                    del waiting[link]
            for link, message in self.receive(list(waiting), 0.01):
                if message == Heartbeat(_CLOSING_SECONDS):
                    waiting[link] = _CLOSING_SECONDS


@contextlib.contextmanager
def _spawning() -> Iterator[None]:
    """Sets what a process that starts within it inherits: one thread for each math library, and blocked signals."""
    added = {name: value for name, value in ONE_THREAD.items() if name not in os.environ}
    os.environ.update(added)
    main = vars(sys.modules["__main__"])
    # A script that came on standard input has a name, but no file for the worker to import.
    hidden = {"__file__": main.pop("__file__")} if not os.path.exists(main.get("__file__") or ".") else {}
    if masking := hasattr(signal, "pthread_sigmask"):
        multiprocessing.resource_tracker.ensure_running()  # it would undo the mask
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _FOR_THE_MAIN_PROCESS)
    # A worker of multiprocessing.Pool may not have children, lest they outlive it. Ours die with their parent.
    current = multiprocessing.current_process()
    daemon, current.daemon = current.daemon, False
    try:
        yield
    finally:
        current.daemon = daemon
        if masking:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        main.update(hidden)
        for name in added:
            del os.environ[name]


def _serve(connection: socket.socket, parent: int) -> None:
    """A worker process's main function. The first message is the function that makes the worker."""
    _detach(parent)
    connection.settimeout(None)  # whatever default the user's code has set
    channel = Channel(connection)
    inbox = queue.SimpleQueue[tuple]()
    closing = threading.Event()
    with contextlib.suppress(EOFError, OSError):
        worker = channel.receive()()
        threading.Thread(target=_receive_jobs, args=(channel, inbox, closing), daemon=True).start()
        channel.send(Ready())
        _do_jobs(worker, channel, inbox, closing)
        channel.send(Heartbeat(_CLOSING_SECONDS))
        with contextlib.suppress(Exception):  # a broken simulator may fail to close too
            worker.close()


def _do_jobs(worker: Worker, channel: Channel, inbox: queue.SimpleQueue, closing: threading.Event) -> None:
    shared = None
    while (request := inbox.get()) != _CLOSE:
        shared = request[1] if len(request) > 1 else shared
        for message in perform(worker, request[0], shared, is_cancelled=closing.is_set):
            channel.send(message)
            if isinstance(message, Fault):
                return


def _receive_jobs(channel: Channel, inbox: queue.SimpleQueue, closing: threading.Event) -> None:
    """Reads while the worker works, so that neither side can wait on the other to finish writing."""
    try:
        while (request := channel.receive()) != _CLOSE:
            inbox.put(request)
    except (EOFError, OSError):  # the main process has died
        os._exit(1)
    closing.set()
    inbox.put(_CLOSE)


def _detach(parent: int) -> None:
    """Makes this worker ignore the main process's signals, print to standard error, and die when `parent` does."""
    for number in _FOR_THE_MAIN_PROCESS:
        signal.signal(number, signal.SIG_IGN)
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _FOR_THE_MAIN_PROCESS)
    if sys.platform == "linux":  # this reaches even a simulator stuck in native code
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    ignore_closed_output()
    hold_lines()
    multiprocessing.set_start_method(None, force=True)  # a simulator's own processes start as they would without us
    sys.setswitchinterval(0.001)  # so that the receiving thread gets the GIL often enough for a large message
