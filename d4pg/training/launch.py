"""A training run from start to end, however it ends."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import platform
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

import d4pg
from d4pg.acting.agent import extra_shapes
from d4pg.acting.hindsight import obstacle
from d4pg.algorithms.algorithm import learner_threads
from d4pg.algorithms.builtin import algorithm
from d4pg.config.presets import PRESETS
from d4pg.config.settings import Settings
from d4pg.console import say
from d4pg.errors import Diverged, Refusal, RunFailed
from d4pg.files import from_json
from d4pg.networks import startup
from d4pg.replay.demonstrations import read_demonstrations
from d4pg.storage.folder import EVALUATIONS, RunFolder, claim_next
from d4pg.storage.tables import read_rows
from d4pg.training.budget import Budget, Counters, StopSignals
from d4pg.training.callbacks import (
    SETTLING_UPDATES,
    Callback,
    Callbacks,
    Extension,
    HandOver,
    Run,
    Videos,
    users_callbacks,
)
from d4pg.training.collection import Collection, Limiter
from d4pg.training.outcome import CHECKS_OF_CHOICES, Result, findings, print_summary, short_path
from d4pg.training.plan import Plan, as_json
from d4pg.training.preparation import Interrupted, Preparation
from d4pg.training.resuming import CODE_SETTINGS
from d4pg.training.saving import save_anywhere
from d4pg.training.trackers import tracker_for

if TYPE_CHECKING:
    from d4pg.algorithms.learner import BaseLearner
    from d4pg.replay.transitions import Rollout
    from d4pg.training.loop import Trainer

_LIBRARIES = ("tensorflow", "keras", "gymnasium", "numpy")
# config.json lists under "found" those of these that the run chose for itself.
_FOUND_SETTINGS = ("WARMUP_STEPS", "MEMORY", "TRACKING", "LIMITS", "MAX_TRAVEL")
_OWN_PARTS = ("CRITIC", "NUM_CRITICS", "TARGET_NOISE", "ACTOR_LOSSES", "CRITIC_LOSSES", "EXPLORATION")
_RECIPES = {
    "paper": "the paper's",
    "classic": "that of the common TF1 scripts",
    None: 'ours, which goes beyond the paper. PRESET="paper" gives the paper\'s',
}


class Launch:
    """One start of a run, fresh or resumed. The folder and the trainer are None until it has come that far.

    Args:
        started: When the program began, by time.monotonic(). The run's seconds count from there.
        callbacks: Further ones, which come after CALLBACKS.
        hide: Modules that Keras is not to import, for a quicker start.
        group: The name under which TRACKER shows this run together with others.
    """

    def __init__(
        self,
        plan: Plan,
        started: float,
        signals: StopSignals,
        extension: Extension,
        callbacks: Sequence[Callback] = (),
        hide: Sequence[str] = (),
        group: str | None = None,
    ) -> None:
        self._signals = signals
        self._extension = extension
        self._users_callbacks = [*users_callbacks(plan.settings), *callbacks]
        self._hide = hide
        self._group = group
        header = plan.checkpoint.header if plan.checkpoint else None
        self._counters = Counters(**header.counters) if header else Counters()
        self._counters.launches += 1
        self._budget = Budget(plan.settings, self._counters, started, header.progress if header else 0.0)
        self._was_spent = self._budget.already_spent() if header else None
        self._preparation = Preparation(plan, extension, self._counters, lambda: signals.received)
        self._cleanup = contextlib.ExitStack()
        self._folder: RunFolder | None = None
        self._trainer: Trainer | None = None
        self._status = "failed"

    @property
    def _plan(self) -> Plan:
        return self._preparation.plan

    def run(self) -> Result:
        with self._cleanup:
            try:
                status = "interrupted"
                with self._preparation, contextlib.suppress(Interrupted):
                    status = self._train()
                return self._report(status)
            except BaseException as error:
                advice = self._rescue(error) if self._trainer or isinstance(error, RunFailed) else None
                is_users = self._trainer and error is self._trainer.callbacks.error
                if isinstance(error, OSError) and advice and not is_users:
                    place = error.filename or self._open_folder().path
                    raise RunFailed(f"Cannot write {place}: {error.strerror}. {advice}") from None
                if isinstance(error, MemoryError):
                    raise RunFailed("Out of memory. Lower REPLAY_MEM_SIZE, BATCH_SIZE or NUM_AGENTS.") from None
                raise

    def _train(self) -> str:
        """Probes the simulator, completes the plan, builds the learner and runs the loop. Returns the status."""
        preparation = self._preparation
        preparation.describe()
        logs, task = self._read_demonstrations(), preparation.task  # now, so that a bad log is refused at once
        if not self._may_yet_be_refused():
            self._open_folder()
        # TensorFlow takes seconds to load. Meanwhile the evaluator runs the probes.
        startup.start(learner_threads(self._plan.settings, task), self._plan.settings.DEVICE, self._hide)
        preparation.finish()
        learner = self._make_learner(logs if preparation.task == task else self._read_demonstrations())
        plan, folder = self._plan, self._open_folder()
        self._write_config(folder)
        from d4pg.training.loop import Trainer  # its logs import TensorBoard, which would slow a refusal

        callbacks, ranking = Callbacks(self._callbacks()), self._extension.ranking(plan)
        parts = (self._collection(learner), self._counters, self._budget, self._signals, callbacks, ranking)
        self._trainer = Trainer(plan, folder, preparation.workers, *parts)
        self._cleanup.callback(lambda: callbacks.end(self._status))
        self._cleanup.callback(self._trainer.close)
        states = plan.checkpoint.header.callbacks if plan.checkpoint else {}
        callbacks.start(Run(self._trainer, plan, folder, self._group), states)
        return self._trainer.run()

    def _read_demonstrations(self) -> "Rollout | None":
        s = self._plan.settings
        return (
            read_demonstrations(s, self._preparation.task) if s.DEMONSTRATIONS and not self._plan.checkpoint else None
        )

    def _may_yet_be_refused(self) -> bool:
        """Whether a setting can be checked only later. A refusal should leave no folder behind."""
        plan = self._plan
        return bool(plan.settings.DEVICE != "auto" or plan.start or plan.given.intersection(CODE_SETTINGS) - {"ALGO"})

    def _make_learner(self, logs: "Rollout | None") -> "BaseLearner":
        """Builds it, and gives it its head start or its checkpoint."""
        plan, s, task = self._plan, self._plan.settings, self._preparation.task
        on_device = dataclasses.replace(s, DEVICE="gpu") if startup.gpu() else s
        learner = algorithm(s.ALGO).make_learner(on_device, task, extra_shapes(task, plan.monitors))
        if plan.start:
            learner.start_from(plan.start)
        if logs:
            learner.demonstrate(logs)
        self._announce(learner)
        if checkpoint := plan.checkpoint:
            with checkpoint.archive, checkpoint.archive.reading():
                learner.restore(checkpoint.header.learner, checkpoint.arrays)
            say(f"Resumed from {short_path(checkpoint.path)}, at {self._counters.env_steps:,} steps")
        return learner

    def _announce(self, learner: "BaseLearner") -> None:
        s, algo, folder = self._plan.settings, algorithm(self._plan.settings.ALGO), self._open_folder()
        device = startup.gpu() or "CPU"
        say(f"Training {algo.name} on {self._plan.env_name} in {short_path(folder.path)}, on the {device}")
        if s.ALGO == "D4PG":
            preset = s.PRESET if s.PRESET in _RECIPES else None
            changed = [name for name, value in PRESETS.get(preset or "", {}).items() if getattr(s, name) != value]
            changed += [name for name in _OWN_PARTS if preset and getattr(s, name) != getattr(Settings, name)]
            say(f"The recipe is {_RECIPES[preset]}" + (f", but for {', '.join(changed)}" if changed else ""))
        if algo.uses("HINDSIGHT") and s.HINDSIGHT is not False and not obstacle(learner.task):
            say("Hindsight replay is on, since the simulator has goals. HINDSIGHT=False turns it off")
        if s.PRINT_SUMMARY:
            say(learner.summary())

    def _has_hand_over(self) -> bool:
        s = self._plan.settings
        return s.has_head_start and algorithm(s.ALGO).has_d4pgs_learner

    def _collection(self, learner: "BaseLearner") -> Collection:
        schedule, checkpoint = learner.schedule, self._plan.checkpoint
        if checkpoint:  # on-policy steps that were waiting for an update are not in it, so they earn none
            steps_ahead = checkpoint.header.steps_ahead if schedule.off_policy else 0.0
        else:  # the updates in which a critic settles are made before any step has to pay for them
            steps_ahead = SETTLING_UPDATES * schedule.steps_per_update if self._has_hand_over() else 0.0
        limiter = Limiter(schedule, steps_ahead)
        collection = Collection(learner, limiter, self._preparation.workers, self._counters, self._budget)
        collection.resumed_attributes = from_json(checkpoint.header.attributes) if checkpoint else {}
        return collection

    def _callbacks(self) -> list[Callback]:
        s = self._plan.settings
        callbacks = [self._extension, *self._extension.callbacks(self._plan)]
        if self._has_hand_over():
            callbacks.append(HandOver())
        if s.VIDEO_EVERY:
            callbacks.append(Videos())
        # A tracker starts before the user's callbacks and ends after them, so that it gets all that they log.
        return [*([tracker_for(s.TRACKER)] if s.TRACKER else []), *callbacks, *self._users_callbacks]

    def _open_folder(self) -> RunFolder:
        """The run's folder, which the first call makes and locks."""
        if self._folder is None:
            settings = self._plan.settings
            folder = RunFolder(
                self._plan.run_dir or claim_next(self._plan.env_name, algorithm(settings.ALGO).name), settings
            )
            self._cleanup.enter_context(folder.held())
            self._folder = folder
            self._write_config(folder)
        return self._folder

    def _write_config(self, folder: RunFolder) -> None:
        s, libraries = self._plan.settings, {name: _version(name) for name in _LIBRARIES}
        content = as_json(s, self._plan.env_name)
        found = [name for name in _FOUND_SETTINGS if name not in self._plan.given and content[name] is not None]
        found += sorted(self._plan.fitted)
        versions = {"d4pg": d4pg.__version__, "python": platform.python_version(), **libraries}
        folder.write_config(content | {"found": found, "versions": versions})

    def _rescue(self, error: BaseException) -> str:
        """Saves what can be saved, without hiding the error behind another. Returns how to go on."""
        advice = "The last checkpoint is intact: make the folder writable, with room, and continue with RESUME=True."
        if (trainer := self._trainer) and not isinstance(error, Diverged):
            save = functools.partial(trainer.saver.save_now, best=trainer.evaluations.best)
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
        if trainer := self._trainer:
            trainer.close()
            table = folder.path / EVALUATIONS
            rows = list(read_rows(table)) if table.exists() else []
            checks = self._extension.checks(self._plan) | (
                CHECKS_OF_CHOICES if trainer.learner.task.actions.choices else {}
            )
            result = dataclasses.replace(
                result,
                best_return=trainer.evaluations.best,
                replay_size=trainer.learner.replay_size(),
                discount=trainer.learner.discount,
                findings=findings(rows, trainer.saver.history, checks),
            )
        result.write()
        print_summary(result, folder, self._was_spent if status == "finished" else None)
        return result


def _version(package: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return None
