"""A training run from start to end, however it ends."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import platform
import shlex
import signal
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import threadpoolctl

import d4pg
from d4pg.algorithms import algorithm
from d4pg.algorithms.spec import learner_threads
from d4pg.console import say
from d4pg.errors import Diverged, Refusal, RunFailed
from d4pg.files import Json, write_json
from d4pg.networks import startup
from d4pg.replay.logs.demonstrations import read_demonstrations
from d4pg.runtime.processes import leave_if_imported_by_worker
from d4pg.storage.folder import EVALUATIONS, PI, RunFolder, claim_next
from d4pg.storage.tables import Row, read_rows
from d4pg.training.budget import Budget, Counters
from d4pg.training.collection import Collection
from d4pg.training.findings import findings
from d4pg.training.outcome import Result, print_summary, short_path
from d4pg.training.plan import Plan, as_json, make_plan
from d4pg.training.probing import Interrupted, Probing
from d4pg.training.rescue import save_anywhere
from d4pg.training.signals import StopSignals
from d4pg.training.trackers.feed import TrackerFeed

if TYPE_CHECKING:
    from d4pg.algorithms.learner import Learner
    from d4pg.replay.transitions import Rollout
    from d4pg.training.loop import Loop

_LIBRARIES = ("tensorflow", "keras", "gymnasium", "numpy")
# config.json lists under "found" those of these that the run chose for itself.
_FOUND_SETTINGS = ("DISCOUNT_RATE", "WARMUP_STEPS", "MEMORY", "TRACKING", "LIMITS", "MAX_TRAVEL")


def launch(
    given: Json,
    started: float,
    on_evaluation: Callable[[Row], object] | None = None,
    hide: Sequence[str] = (),
    group: str | None = None,
) -> Result:
    """`train`, with what the commands add.

    Args:
        started: When the program began, by time.monotonic(). The run's seconds count from there.
        hide: Modules that Keras is not to import, for a quicker start.
        group: The name under which TRACKER shows this run together with others.
    """
    leave_if_imported_by_worker()
    # NumPy's own threads would spin on the cores that agents need.
    with StopSignals() as signals, threadpoolctl.threadpool_limits(1, "blas"):
        result = _Launch(make_plan(given), started, signals, on_evaluation, hide, group).run()
    if signals.received:
        raise KeyboardInterrupt if signals.received == signal.SIGINT else SystemExit(128 + signals.received)
    return result


class _Launch:
    """One start of a run, fresh or resumed. The folder, learner and loop are None until it has come that far."""

    def __init__(
        self,
        plan: Plan,
        started: float,
        signals: StopSignals,
        on_evaluation: Callable[[Row], object] | None,
        hide: Sequence[str],
        group: str | None,
    ) -> None:
        self._signals, self._on_evaluation, self._hide, self._group = signals, on_evaluation, hide, group
        header = plan.checkpoint.header if plan.checkpoint else None
        self._counters = Counters(**header.counters) if header else Counters()
        self._counters.launches += 1
        self._budget = Budget(plan.settings, self._counters, started, header.progress if header else 0.0)
        self._probing = Probing(plan, self._counters, lambda: signals.received)
        self._cleanup = contextlib.ExitStack()
        self._folder: RunFolder | None = None
        self._learner: Learner | None = None
        self._loop: Loop | None = None
        self._status = "failed"
        self._error_in_callback: OSError | None = None

    @property
    def _plan(self) -> Plan:
        return self._probing.plan

    def run(self) -> Result:
        with self._cleanup:
            try:
                status = "interrupted"
                with self._probing, contextlib.suppress(Interrupted):
                    status = self._train()
                return self._report(status)
            except BaseException as error:
                advice = self._rescue(error) if self._loop or isinstance(error, RunFailed) else None
                if isinstance(error, OSError) and advice and error is not self._error_in_callback:
                    place = error.filename or self._open_folder().path
                    raise RunFailed(f"Cannot write {place}: {error.strerror}. {advice}") from None
                if isinstance(error, MemoryError):
                    raise RunFailed("Out of memory. Lower REPLAY_MEM_SIZE, BATCH_SIZE or NUM_AGENTS.") from None
                raise

    def _train(self) -> str:
        """Probes the simulator, completes the plan, builds the learner and runs the loop. Returns the status."""
        probing = self._probing
        probing.describe()
        # TensorFlow takes seconds to load. Meanwhile the evaluator runs the probes, and the agents begin the warm-up.
        warmup_may_be_kept = probing.send_probes()
        logs, collection = self._read_demonstrations(), self._collection(begin_warmup=warmup_may_be_kept)
        if not self._may_yet_be_refused():
            self._open_folder()
        startup.start(learner_threads(self._plan.settings, probing.task), self._plan.settings.DEVICE, self._hide)
        if probing.finish():  # the control law has changed, and with it the form of the experience
            logs, collection = self._read_demonstrations(), self._collection(begin_warmup=True)
        learner = self._make_learner(collection, logs)
        folder, tracker = self._open_folder(), self._start_tracker()
        self._write_config(folder)
        from d4pg.training.loop import Loop  # its logs import TensorBoard, which would slow a refusal

        self._loop = Loop(
            self._plan,
            folder,
            learner,
            probing.workers,
            collection,
            self._counters,
            self._budget,
            self._signals,
            self._call_back if self._on_evaluation else None,
            tracker,
        )
        self._cleanup.callback(self._loop.close)
        return self._loop.run()

    def _read_demonstrations(self) -> "Rollout | None":
        s = self._plan.settings
        return read_demonstrations(s, self._probing.task) if s.DEMONSTRATIONS and not self._plan.checkpoint else None

    def _collection(self, begin_warmup: bool) -> Collection:
        """Makes what hands jobs to the agents, and may start them on the warm-up at once."""
        s, task = self._plan.settings, self._probing.task
        schedule = algorithm(s.ALGO).schedule(s, task)
        collection = Collection(s, task, schedule, self._probing.workers, self._counters, self._budget)
        if begin_warmup and not s.REPRODUCIBLE:  # there, it would depend on which agents have started yet
            collection.begin_warmup()
        return collection

    def _may_yet_be_refused(self) -> bool:
        """Whether a setting can be checked only later. A refusal should leave no folder behind."""
        s = self._plan.settings
        return s.DEVICE != "auto" or s.CONTROLLER == "pi" or any((self._plan.start, s.ACTOR_NETWORK, s.CRITIC_NETWORK))

    def _make_learner(self, collection: Collection, logs: "Rollout | None") -> "Learner":
        """Builds it, and gives it its head start or its checkpoint."""
        plan, s = self._plan, self._plan.settings
        on_device = dataclasses.replace(s, DEVICE="gpu") if startup.gpu() else s
        learner = self._learner = algorithm(s.ALGO).make_learner(on_device, self._probing.task)
        collection.limiter.schedule = learner.schedule  # which is fitted to the device
        if plan.start:
            learner.start_from(plan.start)
        if logs:
            learner.demonstrate(logs)
        folder = self._open_folder()
        say(f"Training {s.ALGO} on {plan.env_name} in {short_path(folder.path)}, on the {startup.gpu() or 'CPU'}")
        if s.PRINT_SUMMARY:
            say(learner.summary())
        if checkpoint := plan.checkpoint:
            with checkpoint.archive, checkpoint.archive.reading():
                learner.restore(checkpoint.header.learner, checkpoint.arrays)
            learner.discount = learner.discount if s.DISCOUNT_RATE is None else s.DISCOUNT_RATE
            collection.limiter.resume(checkpoint.header.credit)
            say(f"Resumed from {short_path(checkpoint.path)}, at {self._counters.env_steps:,} steps")
        return learner

    def _start_tracker(self) -> TrackerFeed | None:
        s = self._plan.settings
        if s.TRACKER is None:
            return None
        tracker = TrackerFeed(s.TRACKER, self._open_folder(), as_json(s, self._plan.env_name), self._group)
        self._cleanup.callback(lambda: tracker.close(self._status, lambda: self._signals.received))
        return tracker

    def _open_folder(self) -> RunFolder:
        """The run's folder, which the first call makes and locks."""
        if self._folder is None:
            settings = self._plan.settings
            folder = RunFolder(self._plan.run_dir or claim_next(self._plan.env_name, settings.ALGO), settings)
            self._cleanup.enter_context(folder.held())
            self._folder = folder
            self._write_config(folder)
        return self._folder

    def _write_config(self, folder: RunFolder) -> None:
        s, libraries = self._plan.settings, {name: _version(name) for name in _LIBRARIES}
        content = as_json(s, self._plan.env_name)
        if s.DISCOUNT_RATE is None and self._learner:
            content["DISCOUNT_RATE"] = self._learner.discount
        found = [name for name in _FOUND_SETTINGS if name not in self._plan.given and content[name] is not None]
        versions = {"d4pg": d4pg.__version__, "python": platform.python_version(), **libraries}
        folder.write_config(content | {"found": found, "versions": versions})
        if self._plan.pi:
            write_json(folder.path / PI, self._plan.pi.to_json() | {"in_words": str(self._plan.pi).splitlines()})

    def _call_back(self, row: Row) -> object:
        """Calls `on_evaluation`. An OSError of the user's own must not be reported as a full disk."""
        assert self._on_evaluation is not None
        try:
            return self._on_evaluation(row)
        except OSError as error:
            self._error_in_callback = error
            raise

    def _rescue(self, error: BaseException) -> str:
        """Saves what can be saved, without hiding the error behind another. Returns how to go on."""
        advice = "The last checkpoint is intact: make the folder writable, with room, and continue with RESUME=True."
        if (loop := self._loop) and not isinstance(error, Diverged):
            save = functools.partial(loop.saver.save_now, best=loop.evaluations.best)
            if saved := save_anywhere(save, self._open_folder(), self._plan.settings):
                self._folder, checkpoint = saved
                run_dir = shlex.quote(f"RUN_DIR={self._folder.path}")
                advice = f"The run is saved in {checkpoint}. Continue with RESUME=True {run_dir}"
        with contextlib.suppress(OSError, Refusal):
            if isinstance(error, KeyboardInterrupt):
                self._report("interrupted")
            else:
                self._report("failed", str(error) or type(error).__name__)
        return advice

    def _report(self, status: str, error: str | None = None) -> Result:
        """Writes result.json, and prints the summary."""
        self._status = status
        folder, counters, checkpoint = self._open_folder(), self._counters, self._plan.checkpoint
        folder.check_in_place()
        result = Result(
            folder.path,
            status,
            counters.env_steps,
            counters.updates,
            counters.episodes,
            seconds=round(self._budget.tick(), 3),
            best_return=checkpoint.header.best_return if checkpoint else None,
            agent_restarts=counters.agent_restarts,
            replay_size=checkpoint.header.replay_size if checkpoint else 0,
            error=error,
        )
        if self._loop and self._learner:
            self._loop.close()
            table = folder.path / EVALUATIONS
            result = dataclasses.replace(
                result,
                best_return=self._loop.evaluations.best,
                replay_size=self._learner.replay_size(),
                discount=self._learner.discount,
                findings=findings(list(read_rows(table)) if table.exists() else [], self._loop.saver.evidence),
            )
            self._write_config(folder)
        result.write()
        print_summary(result, folder, discount_was_found=self._plan.settings.DISCOUNT_RATE is None)
        return result


def _version(package: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return None
