"""Keeps a set of named workers alive: it sends them jobs, and replaces those that fail or hang."""

import functools
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from d4pg.console import notice, say, warn
from d4pg.errors import RunFailed
from d4pg.runtime.contract import Done, Fault, Heartbeat, Launcher, Link, Ready, Worker
from d4pg.runtime.processes import ProcessLauncher

# Time in which the main process was busy or suspended says little about a worker, so only this much of it counts.
_LONGEST_COUNTED_GAP = 2.0
_LONG_WAIT_SECONDS = 30.0
_POLL_SECONDS = 0.05

# Takes the number of times that a worker has been replaced, and returns a picklable function that makes it.
Recipe = Callable[[int], Callable[[], Worker]]


@dataclass
class Finished:
    """A worker has done a job."""

    name: str
    job: Any
    result: Any


@dataclass
class Lost:
    """A worker was replaced, and these jobs will not be done."""

    name: str
    jobs: list[Any]


@dataclass
class _State:
    """The state of the worker that runs under a name. A replacement gets a new one."""

    link: Link
    ready: bool = False
    jobs: deque = field(default_factory=deque)  # sent and not yet done
    silent_seconds: float = 0.0
    extra_seconds: float = 0.0
    replacements: int = 0
    faults_in_a_row: int = 0
    traceback: str = ""  # of the fault before it, kept back for the error in case the fault keeps recurring


class Supervisor:
    """A context manager, which starts the workers on entry and ends them on exit."""

    def __init__(
        self,
        launcher: Launcher,
        recipes: Mapping[str, Recipe],
        timeout: float,
        most_faults: int = 5,
        without_core: Sequence[str] = (),
        give_up: Callable[[], object] = lambda: False,
    ) -> None:
        """Starts nothing yet.

        Args:
            launcher: Where the workers run.
            recipes: For each worker's name, how to make it.
            timeout: Seconds without a heartbeat after which a busy worker is hung.
            most_faults: This many faults in a row under one name raise RunFailed.
            without_core: The names of workers that reserve no core on a cluster.
            give_up: Once this returns true, no more workers are started or waited for.
        """
        self._give_up = give_up
        self._most_faults = most_faults
        self._without_core = without_core
        self._launcher = launcher
        self._recipes = recipes
        self.timeout = timeout
        self._said: set[str] = set()
        self._workers: dict[str, _State] = {}
        self._deferred: list[Finished | Lost] = []  # events that arrived while `wait_for` waited for another worker
        self._last_poll = time.monotonic()
        self._told_of_wait = False
        self.restarts_while_waiting = 0  # of workers that `ask` or `wait_for` waited for, which `poll` never reports

    def __enter__(self) -> "Supervisor":
        try:
            for name in self._recipes:
                if not self._give_up():
                    self._workers[name] = _State(self._start(name, replacements=0))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self._launcher.close([worker.link for worker in self._workers.values()])
        if not any(error):
            for name in self._workers:
                self._show_traceback(name)

    def has_room(self, name: str, queue_length: int = 1) -> bool:
        """Whether the worker has started, and holds fewer than `queue_length` jobs."""
        worker = self._workers[name]
        return worker.ready and len(worker.jobs) < queue_length

    def send(self, name: str, job: object, shared: object = None) -> None:
        """Queues a job and returns at once. A worker does its jobs in order."""
        worker = self._workers[name]
        worker.jobs.append(job)
        worker.link.send(job, shared)

    def run_jobs(
        self,
        jobs: Sequence[object],
        shared: object = None,
        names: Sequence[str] | None = None,
        may_crash: bool = False,
        on_done: Callable[[], object] = lambda: None,
    ) -> list[Any]:
        """Spreads jobs over idle workers, and returns their results in order. A job that is lost is tried again.

        Args:
            names: The workers to use, if not all.
            may_crash: The jobs themselves may break a worker. Once one has done so twice, its result is None, and so
                are those of the jobs that were still waiting.
            on_done: Is called after each job, as for a progress bar.
        """
        results: list[Any] = [None] * len(jobs)
        waiting = deque(range(len(jobs)))
        sent = {name: deque[int]() for name in names or self._recipes}
        crashes = Counter[int]()
        while waiting or any(sent.values()):
            # Each holds a second job, so that it need not wait for us after the first.
            for queue_length in (1, 2):
                for name in sent:
                    if waiting and self.has_room(name, queue_length):
                        sent[name].append(waiting.popleft())
                        self.send(name, jobs[sent[name][-1]], shared)
            for event in self.poll(_POLL_SECONDS):
                if isinstance(event, Finished):
                    results[sent[event.name].popleft()] = event.result
                    self.mark_healthy(event.name)
                    on_done()
                elif event.jobs:
                    if may_crash:
                        crashes[sent[event.name][0]] += 1
                        self.mark_healthy(event.name)
                    waiting.extendleft(reversed(sent[event.name]))
                    sent[event.name].clear()
            if max(crashes.values(), default=0) > 1:
                waiting.clear()
        return results

    def ask(self, job: object, groups: Sequence[Sequence[str]]) -> list[Any] | None:
        """Has the first free worker of each group do a job, again if it fails, while no other jobs are under way.

        Returns a result for each group, or None if `give_up` came true first.
        """
        results: dict[int, Any] = {}
        while len(results) < len(groups):
            if self._give_up():
                return None
            for index, group in enumerate(groups):
                free = [name for name in group if self.has_room(name)]
                if free and index not in results and not any(self._workers[name].jobs for name in group):
                    self.send(free[0], job)
            for event in self.poll(_POLL_SECONDS):
                if isinstance(event, Lost):
                    self.restarts_while_waiting += 1
                else:
                    results[next(index for index, group in enumerate(groups) if event.name in group)] = event.result
        return [results[index] for index in range(len(groups))]

    def wait_for(self, name: str) -> list[Finished]:
        """Waits until a worker has no jobs left or `give_up` is true, and returns the jobs that it finished.

        Other workers' events are kept for the next `poll`.
        """
        events, self._deferred = self._deferred, []
        while self._workers[name].jobs and not self._give_up():
            events += self.poll(_POLL_SECONDS)
        self._deferred = [event for event in events if event.name != name]
        self.restarts_while_waiting += sum(isinstance(event, Lost) and event.name == name for event in events)
        return [event for event in events if isinstance(event, Finished) and event.name == name]

    def mark_healthy(self, name: str) -> None:
        """Resets a worker's count of faults in a row. Call it once the worker has done useful work."""
        self._workers[name].faults_in_a_row = 0
        self._show_traceback(name)

    def poll(self, timeout: float) -> list[Finished | Lost]:
        """What has happened since the last call. Waits up to `timeout` seconds, and replaces failed workers.

        Raises Refusal or PartFailed if a worker did, and RunFailed if a fault keeps recurring.
        """
        events, self._deferred = self._deferred, []
        names = {worker.link: name for name, worker in self._workers.items()}
        messages = self._launcher.receive(list(names), 0 if events else timeout)
        self._count_silence()
        for link, message in messages:
            name = names[link]
            worker = self._workers[name]
            if worker.link is not link:  # an earlier message had it replaced
                continue
            worker.silent_seconds = 0.0
            worker.extra_seconds = message.extra_seconds if isinstance(message, Heartbeat) else 0.0
            if isinstance(message, Heartbeat):
                for line in message.lines:
                    self._say_once(line)
            elif isinstance(message, Ready):
                worker.ready = True
            elif isinstance(message, Done):
                events.append(Finished(name, worker.jobs.popleft(), message.result))
            elif isinstance(message, Fault):
                if message.fatal:
                    raise message.fatal(message.reason)
                events.append(self._replace(name, message))
        for name, worker in self._workers.items():
            if worker.silent_seconds > self._allowed_silence(worker):
                reason = f"hung: no progress for {worker.silent_seconds:.0f} s (see AGENT_TIMEOUT)"
                events.append(self._replace(name, Fault(reason)))
        return events

    def _start(self, name: str, replacements: int) -> Link:
        return self._launcher.start(self._recipes[name](replacements), reserve_core=name not in self._without_core)

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            say(text)

    def _show_traceback(self, name: str) -> None:
        if traceback := self._workers[name].traceback:
            self._say_once(traceback)

    def _count_silence(self) -> None:
        """Adds the time since the last poll to each worker from which a message is expected."""
        now = time.monotonic()
        gap = min(now - self._last_poll, _LONGEST_COUNTED_GAP)
        self._last_poll = now
        for worker in self._workers.values():
            if worker.jobs or not worker.ready:
                worker.silent_seconds += gap
        waiting = [
            name
            for name, worker in self._workers.items()
            if not worker.ready and worker.silent_seconds > _LONG_WAIT_SECONDS
        ]
        if waiting and not self._told_of_wait:
            notice(f"Still waiting for a free core to start {', '.join(waiting)}. The work goes on with any others.")
        self._told_of_wait = bool(waiting)

    def _allowed_silence(self, worker: _State) -> float:
        extra_seconds = worker.extra_seconds if worker.ready else self._launcher.start_seconds
        return self.timeout + self._launcher.heartbeat_seconds + extra_seconds

    def _replace(self, name: str, fault: Fault) -> Lost:
        old = self._workers[name]
        old.link.kill()
        faults = old.faults_in_a_row + 1
        if faults >= self._most_faults:
            again = f"A fault keeps recurring ({faults} times in a row). The last time, " if faults > 1 else ""
            raise RunFailed(f"{again}{name} {fault.reason}\n{fault.traceback}".rstrip())
        warn(f"Replacing {name}, which {fault.reason}")
        link = self._start(name, old.replacements + 1)
        self._workers[name] = _State(
            link, replacements=old.replacements + 1, faults_in_a_row=faults, traceback=fault.traceback or old.traceback
        )
        return Lost(name, list(old.jobs))


def local_workers(makers: Mapping[str, Callable[[], Worker]], timeout: float, most_faults: int = 5) -> Supervisor:
    """A supervisor of one process for each name, whose worker the picklable function under that name makes."""
    recipes: dict[str, Recipe] = {name: functools.partial(_same_maker, maker) for name, maker in makers.items()}
    return Supervisor(ProcessLauncher(), recipes, timeout, most_faults)


def _same_maker(maker: Callable[[], Worker], replacements: int) -> Callable[[], Worker]:
    return maker
