"""Keeps a set of named workers alive."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from d4pg.console import notice, warn
from d4pg.errors import Refusal, RunFailed
from d4pg.runtime.contract import Beat, Done, Fault, Launcher, Link, Ready, Worker

# Time in which we were not listening, because we were busy or suspended, says little about a worker.
_LONGEST_COUNTED_GAP = 2.0
_LONG_WAIT = 30.0

# Given how many workers have had the place before, returns what makes the next. That must pickle.
Recipe = Callable[[int], Callable[[], Worker]]


@dataclass
class Finished:
    name: str
    job: Any
    result: Any


@dataclass
class Lost:
    """A worker was replaced, and these jobs will not be done."""

    name: str
    jobs: list[Any]


@dataclass
class _Place:
    link: Link
    ready: bool = False
    jobs: deque = field(default_factory=deque)
    silence: float = 0.0
    extra_seconds: float = 0.0
    replacements: int = 0
    strikes: int = 0


class Supervisor:
    def __init__(
        self,
        launcher: Launcher,
        recipes: dict[str, Recipe],
        timeout: float,
        most_strikes: int = 5,
        light: Sequence[str] = (),
        give_up: Callable[[], object] = bool,
    ) -> None:
        """`most_strikes` faults in a row in one place end the work. `light` workers reserve no core.

        Once `give_up` is true, no more workers are started or waited for.
        """
        self._give_up = give_up
        self._most_strikes, self._light = most_strikes, light
        self._launcher, self._recipes, self._timeout = launcher, recipes, timeout
        self._places: dict[str, _Place] = {}
        self._last_poll = time.monotonic()
        self._told_of_wait = False
        self.restarts = 0

    def __enter__(self) -> "Supervisor":
        try:
            for name, recipe in self._recipes.items():
                if not self._give_up():
                    self._places[name] = _Place(self._launcher.start(recipe(0), name not in self._light))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self._launcher.close([place.link for place in self._places.values()])

    def has_room(self, name: str, queue_length: int = 1) -> bool:
        place = self._places[name]
        return place.ready and len(place.jobs) < queue_length

    def send(self, name: str, job: object, shared: object = None) -> None:
        place = self._places[name]
        place.jobs.append(job)
        place.link.send(job, shared)

    def ask(self, job: object, groups: Sequence[Sequence[str]]) -> list[Any] | None:
        """Has one worker of each group do a job, again if it fails. None if `give_up` came true first."""
        results: dict[int, Any] = {}
        while len(results) < len(groups):
            if self._give_up():
                return None
            for index, group in enumerate(groups):
                free = [name for name in group if self.has_room(name)]
                if free and index not in results and not any(self._places[name].jobs for name in group):
                    self.send(free[0], job)
            for event in self.poll(0.05):
                if isinstance(event, Finished):
                    results[next(index for index, group in enumerate(groups) if event.name in group)] = event.result
        return [results[index] for index in range(len(groups))]

    def forgive(self, name: str) -> None:
        """The worker has done enough good work that its next fault is a new one, not the last one recurring."""
        self._places[name].strikes = 0

    def poll(self, timeout: float) -> list[Finished | Lost]:
        names = {place.link: name for name, place in self._places.items()}
        messages = self._launcher.receive(list(names), timeout)
        self._count_silence()
        events: list[Finished | Lost] = []
        for link, message in messages:
            name, place = names[link], self._places[names[link]]
            if place.link is not link:
                continue
            place.silence, place.extra_seconds = 0.0, message.extra_seconds if isinstance(message, Beat) else 0.0
            if isinstance(message, Ready):
                place.ready = True
            elif isinstance(message, Done):
                events.append(Finished(name, place.jobs.popleft(), message.result))
            elif isinstance(message, Fault):
                if message.refusal:
                    raise Refusal(message.reason)
                events.append(self._replace(name, message.reason))
        for name, place in self._places.items():
            if place.silence > self._patience(place):
                events.append(self._replace(name, f"hung: no progress for {place.silence:.0f} s (see AGENT_TIMEOUT)"))
        return events

    def _count_silence(self) -> None:
        now = time.monotonic()
        gap, self._last_poll = min(now - self._last_poll, _LONGEST_COUNTED_GAP), now
        for place in self._places.values():
            if place.jobs or not place.ready:
                place.silence += gap
        waiting = [name for name, place in self._places.items() if not place.ready and place.silence > _LONG_WAIT]
        if waiting and not self._told_of_wait:
            notice(f"Still waiting for room to start {', '.join(waiting)}. The work goes on with any others.")
        self._told_of_wait = bool(waiting)

    def _patience(self, place: _Place) -> float:
        return (
            self._timeout
            + self._launcher.beat_seconds
            + (place.extra_seconds if place.ready else self._launcher.start_seconds)
        )

    def _replace(self, name: str, reason: str) -> Lost:
        old = self._places[name]
        old.link.kill()
        if old.strikes + 1 >= self._most_strikes:
            again = (
                f"A fault keeps recurring ({old.strikes + 1} times in a row). The last time, " if old.strikes else ""
            )
            raise RunFailed(f"{again}{name} {reason}")
        warn(f"Replacing {name}, which {reason}")
        self.restarts += 1
        link = self._launcher.start(self._recipes[name](old.replacements + 1), name not in self._light)
        self._places[name] = _Place(link, replacements=old.replacements + 1, strikes=old.strikes + 1)
        return Lost(name, list(old.jobs))
