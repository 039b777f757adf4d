"""When a run stops: how far it has come, how far it may go, and the signals that ask it to stop early."""

import math
import os
import signal
import socket
import threading
import time
from dataclasses import dataclass

from d4pg.config.settings import Settings

_REJOINING_SHARE = 0.1  # of the budget that is left at a resume
_SAME_KEYPRESS_SECONDS = 0.05  # a wrapper such as `timeout` or make passes on the signal that we got too
# Ctrl-C, kill, a dropped connection, and the warnings of job schedulers.
_STOPPING = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)
]


@dataclass
class Counters:
    """Totals across resumes."""

    env_steps: int = 0
    updates: int = 0
    episodes: int = 0
    agent_restarts: int = 0
    seconds: float = 0.0
    launches: int = 0


class Budget:
    """Compares the counters with MAX_ENV_STEPS, NUM_STEPS_TRAIN and MAX_SECONDS."""

    def __init__(self, settings: Settings, counters: Counters, started: float, progress: float = 0.0) -> None:
        """`started` is this launch's time.monotonic(). `progress` is the checkpoint's `progress()`, on a resume."""
        self._settings, self._counters = settings, counters
        self._origin = started - counters.seconds
        self._at_launch = (progress, self.spent())

    def tick(self) -> float:
        """Updates the run's total seconds from the clock, and returns them."""
        self._counters.seconds = time.monotonic() - self._origin
        return self._counters.seconds

    def catch_up(self, seconds: float) -> None:
        """Keeps the clock from running backwards past a time that an earlier launch has logged."""
        self._origin -= max(0.0, seconds - self.tick())

    def steps_left(self) -> float:
        return (self._settings.MAX_ENV_STEPS or math.inf) - self._counters.env_steps

    def updates_left(self) -> float:
        return (self._settings.NUM_STEPS_TRAIN or math.inf) - self._counters.updates

    def out_of_time(self) -> bool:
        return self.tick() >= (self._settings.MAX_SECONDS or math.inf)

    def already_spent(self) -> str | None:
        """The limit that has been reached, if any, as "NAME=value"."""
        counters = self._counters
        spent = {
            "MAX_ENV_STEPS": counters.env_steps,
            "NUM_STEPS_TRAIN": counters.updates,
            "MAX_SECONDS": counters.seconds,
        }
        limits = {name: getattr(self._settings, name) or math.inf for name in spent}
        return next((f"{name}={limits[name]:.15g}" for name in spent if spent[name] >= limits[name]), None)

    def progress(self) -> float:
        """How far the schedules are, from 0 to 1.

        After a resume with another budget, they move from where they were to where that budget puts them. A jump would
        upset a settled policy, and staying at their end would leave an extended run almost no learning rate.
        """
        progress_then, spent_then = self._at_launch
        if spent_then >= 1:
            return progress_then
        spent = self.spent()
        rejoined = min(1.0, (spent - spent_then) / (_REJOINING_SHARE * (1 - spent_then)))
        return (1 - rejoined) * progress_then + rejoined * spent

    def spent(self) -> float:
        """The share of the budget that is used, from 0 to 1, by the limit that is nearest to being reached."""
        s, counters = self._settings, self._counters
        limits = [(counters.env_steps, s.MAX_ENV_STEPS), (counters.updates, s.NUM_STEPS_TRAIN)]
        shares = [spent / limit for spent, limit in limits if limit]
        if s.MAX_SECONDS and not (s.REPRODUCIBLE and shares):
            shares.append(counters.seconds / s.MAX_SECONDS)
        return min(1.0, max(shares))


class StopSignals:
    """While it is entered, `received` holds the first signal that asked to stop. The main loop checks it."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._handlers: dict = {}

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():
            self._reader, self._writer = socket.socketpair()
            self._reader.setblocking(True)
            self._writer.setblocking(False)
            self._wakeup = signal.set_wakeup_fd(self._writer.fileno())
            for number in _STOPPING:
                # The others stay ignored under nohup, and stay with a program that has its own use for them.
                if number in (signal.SIGINT, signal.SIGTERM) or signal.getsignal(number) == signal.SIG_DFL:
                    self._handlers[number] = signal.signal(number, self._record)
            threading.Thread(target=self._exit_on_second_interrupt, daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._handlers:
            for number, handler in self._handlers.items():
                signal.signal(number, handler)
            signal.set_wakeup_fd(self._wakeup)
            self._writer.close()

    def _record(self, number: int, frame: object) -> None:
        self.received = self.received or number

    def _exit_on_second_interrupt(self) -> None:
        """Exits on a second Ctrl-C. It is a thread, since Python's handlers wait for native code, such as XLA."""
        first = None
        with self._reader:
            while data := self._reader.recv(1):
                if data[0] in self._handlers and first is None:
                    first = time.monotonic()
                elif data[0] == signal.SIGINT and first and time.monotonic() - first > _SAME_KEYPRESS_SECONDS:
                    os._exit(128 + signal.SIGINT)
