"""A training run from start to end, however it ends."""

import contextlib
import dataclasses
import errno
import importlib.metadata
import os
import platform
import shlex
import signal
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import threadpoolctl

import d4pg
from d4pg.algorithms import ALGORITHMS, work_per_step
from d4pg.config.resolve import available_cores
from d4pg.console import say
from d4pg.envs.task import Task
from d4pg.errors import Diverged, RunFailed
from d4pg.files import write_json
from d4pg.learning import startup
from d4pg.records import Describe
from d4pg.runtime.processes import leave_if_imported_by_worker
from d4pg.runtime.supervisor import Supervisor
from d4pg.tables import Row
from d4pg.training.budget import Budget, Counters
from d4pg.training.collection import Collection
from d4pg.training.plan import Plan, as_json, fit_to_task, make_plan
from d4pg.training.run_folder import RunFolder, claim_next
from d4pg.training.signals import StopSignals
from d4pg.training.workers import EVALUATOR, agent_name, supervise

_FOLDER_VERSION = 1
_DISK_TROUBLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)
_WORK_PER_THREAD = 8e6  # of a batch's forward pass; with less, threads cost more than they give
_LIBRARIES = ("tensorflow", "keras", "gymnasium", "numpy", "tensorflow-probability")


@dataclass(frozen=True)
class Result:
    run_dir: Path
    status: str
    env_steps: int
    updates: int
    episodes: int
    seconds: float
    best_return: float | None
    agent_restarts: int
    replay_size: int


def train(*, on_evaluation: Callable[[Row], Any] | None = None, **settings: Any) -> Result:
    """Trains with the settings of params.py's `train_params`, given as keywords.

    `on_evaluation` is called with each row of eval.csv, and stops the run by returning False.
    Raises Refusal or RunFailed. After a signal, it saves the run and raises KeyboardInterrupt or SystemExit.
    """
    return launch(settings, time.monotonic(), on_evaluation)


def launch(
    given: dict[str, Any], started: float, on_evaluation: Callable[[Row], Any] | None = None, hide: Sequence[str] = ()
) -> Result:
    leave_if_imported_by_worker()
    # NumPy's own threads would spin on the cores that agents need.
    with StopSignals() as signals, threadpoolctl.threadpool_limits(1, "blas"):
        result = _Launch(make_plan(given), started, signals, on_evaluation, hide).run()
    if signals.received:
        raise KeyboardInterrupt if signals.received == signal.SIGINT else SystemExit(128 + signals.received)
    return result


class _Launch:
    def __init__(
        self,
        plan: Plan,
        started: float,
        signals: StopSignals,
        on_evaluation: Callable[[Row], Any] | None,
        hide: Sequence[str],
    ) -> None:
        self._plan, self._signals, self._on_evaluation, self._hide = plan, signals, on_evaluation, hide
        self._counters = Counters(**plan.checkpoint.header["counters"]) if plan.checkpoint else Counters()
        self._counters.launches += 1
        self._budget = Budget(plan.settings, self._counters, started)
        self._cleanup = contextlib.ExitStack()
        self._folder: RunFolder | None = None
        self._learner: Any = None
        self._loop: Any = None

    def run(self) -> Result:
        with self._cleanup:
            try:
                with supervise(self._plan.settings, self._plan.env_name, self._counters.launches) as supervisor:
                    status = self._train(supervisor)
            except BaseException as error:
                if self._loop or isinstance(error, RunFailed):
                    self._rescue(error)
                if isinstance(error, OSError) and error.errno in _DISK_TROUBLE and self._loop:
                    raise RunFailed(
                        f"Cannot write {error.filename or self._open_folder().path}: {error.strerror}. The last "
                        "checkpoint is intact: make room on the disk, and continue with RESUME=True."
                    ) from None
                raise
            return self._report(status)

    def _train(self, supervisor: Supervisor) -> str:
        settings = self._plan.settings
        # Whichever agent is ready first tries the simulator, unless that chance would show in the result.
        groups = [[agent_name(index) for index in range(1 if settings.REPRODUCIBLE else settings.agents)], [EVALUATOR]]
        try:
            tasks = supervisor.ask(Describe(), groups, give_up=lambda: self._signals.received)
        finally:
            self._counters.agent_restarts += supervisor.restarts
        if tasks is None:
            return "interrupted"
        task = tasks[0]
        self._plan = fit_to_task(self._plan, *tasks)
        settings, folder = self._plan.settings, self._open_folder()
        algorithm = ALGORITHMS[settings.ALGO]
        say(f"Training {settings.ALGO} on {self._plan.env_name} in {_short(folder.path)}")
        collection = Collection(settings, algorithm.pace(settings, task), supervisor, self._counters, self._budget)
        if not settings.REPRODUCIBLE:  # there, it would depend on which agents have started yet
            collection.begin_warmup()
        startup.start(self._learner_threads(task), without=self._hide)
        self._learner = algorithm.make_learner(settings, task)
        if settings.PRINT_SUMMARY:
            say(self._learner.summary())
        if checkpoint := self._plan.checkpoint:
            with checkpoint, checkpoint.reading():
                self._learner.restore(checkpoint.header["learner"], checkpoint)
            collection.limiter.resume(checkpoint.header["credit"])
            say(f"Resumed from {_short(checkpoint.path)}, at {self._counters.env_steps:,} steps")
        from d4pg.training.loop import Loop  # its logs import TensorBoard, which would slow a refusal

        parts = (self._learner, supervisor, collection, self._counters, self._budget, self._signals)
        self._loop = Loop(self._plan, folder, *parts, self._on_evaluation)
        self._cleanup.callback(self._loop.close)
        return self._loop.run()

    def _learner_threads(self, task: Task) -> int:
        s = self._plan.settings
        worthwhile = int(s.BATCH_SIZE * work_per_step(s, task) / _WORK_PER_THREAD)
        return s.LEARNER_THREADS or max(1, min(worthwhile, available_cores()))

    def _open_folder(self) -> RunFolder:
        if self._folder is None:
            settings, env_name = self._plan.settings, self._plan.env_name
            folder = RunFolder(self._plan.run_dir or claim_next(env_name, settings.ALGO), settings)
            self._cleanup.enter_context(folder.held())
            self._folder = folder
            versions = {name: _version(name) for name in _LIBRARIES}
            about = {
                "format_version": _FOLDER_VERSION,
                "versions": {"d4pg": d4pg.__version__, "python": platform.python_version(), **versions},
                **folder.locations(),
            }
            write_json(folder.path / "config.json", as_json(settings, env_name) | about)
        return self._folder

    def _rescue(self, error: BaseException) -> None:
        """Saves what can be saved, without hiding the error behind another."""
        if self._loop and not isinstance(error, Diverged):
            with contextlib.suppress(OSError, Diverged):
                self._loop.save(wait=True)
        with contextlib.suppress(OSError):
            self._report("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")

    def _report(self, status: str) -> Result:
        folder, counters = self._open_folder(), self._counters
        if self._loop:
            self._loop.close()
            best, replay_size = self._loop.evaluations.best, self._learner.replay_size()
        else:
            header = self._plan.checkpoint.header if self._plan.checkpoint else {}
            best, replay_size = header.get("best_return"), header.get("replay_size", 0)
        totals = (counters.env_steps, counters.updates, counters.episodes, round(self._budget.tick(), 3))
        result = Result(folder.path, status, *totals, best, counters.agent_restarts, replay_size)
        stored = {name: value for name, value in dataclasses.asdict(result).items() if name != "run_dir"}
        write_json(folder.path / "result.json", stored)
        _say_goodbye(result, folder)
        return result


def _say_goodbye(result: Result, folder: RunFolder) -> None:
    best = "" if result.best_return is None else f" Best return: {result.best_return:.6g}."
    outcome = result.status.replace("_", " ").capitalize()
    say(f"{outcome} after {result.env_steps:,} steps, {result.updates:,} updates and {result.seconds:,.0f} s.{best}")
    say(f"The run is in {_short(folder.path)}")
    run_dir = shlex.quote(f"RUN_DIR={_short(folder.path)}")
    if folder.logs:
        say(f"  Curves:   tensorboard --logdir {shlex.quote(_short(folder.logs))}")
    if (folder.policies / "last.npz").exists():
        say(f"  Watch it: {'python play.py' if Path(sys.argv[0]).name == 'train.py' else 'd4pg play'} {run_dir}")
    if result.status in ("interrupted", "failed"):
        say(f"  Continue: add RESUME=True {run_dir}")


def _short(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def _version(package: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return None
