"""Saving a run's state, as policies and checkpoints."""

import contextlib
import dataclasses
import itertools
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from d4pg.algorithms.builtin import algorithm
from d4pg.config.settings import Settings
from d4pg.console import notice
from d4pg.envs import naming
from d4pg.errors import Diverged, Refusal
from d4pg.files import Json, to_json
from d4pg.policy.controller import corrected_controller
from d4pg.policy.stored import StoredPolicy
from d4pg.redaction import is_withheld
from d4pg.storage.checkpoints import BackgroundWriter, Checkpoint, Header, listed, write_checkpoint
from d4pg.storage.folder import CHECKPOINTS, POLICIES, RunFolder
from d4pg.storage.opening import without_private_values
from d4pg.training.budget import Budget, Counters
from d4pg.training.callbacks import Callbacks
from d4pg.training.collection import Collection
from d4pg.training.outcome import History
from d4pg.training.plan import Plan, as_json
from d4pg.training.resuming import ARCHITECTURE
from d4pg.training.workers import evaluation_kwargs


class Saver:
    """Turns the learner's state into policies and checkpoints, and writes them into the run's folder."""

    def __init__(
        self,
        plan: Plan,
        folder: RunFolder,
        collection: Collection,
        callbacks: Callbacks,
        counters: Counters,
        budget: Budget,
    ) -> None:
        self._plan = plan
        self._folder = folder
        self._collection = collection
        self._learner = learner = collection.learner
        self._callbacks = callbacks
        self._counters = counters
        self._budget = budget
        self._settings = as_json(plan.settings, plan.env_name)
        self._provenance = naming.provenance(plan.env_name)
        self._writer = BackgroundWriter()
        self._controller = corrected_controller(plan.settings, learner.task)
        up_to_date = plan.checkpoint and [plan.checkpoint.path.resolve()] == listed(folder.checkpoints)[-1:]
        self._saved_counts = (counters.env_steps, counters.updates) if up_to_date else None
        self._last_save = time.monotonic()
        self.history = History(**plan.checkpoint.header.history) if plan.checkpoint else History()

    def policy(self) -> StoredPolicy:
        """The learner's present policy, ready to be evaluated or written."""
        s, learner = self._plan.settings, self._learner
        policy = StoredPolicy(
            network=learner.policy_network().checked(),
            task=learner.task,
            algo=algorithm(s.ALGO).name,
            env=self._plan.env_name,
            env_kwargs=to_json(evaluation_kwargs(s)),
            discount=learner.discount,
            origin={"updates": self._counters.updates, "env_steps": self._counters.env_steps},
            architecture={name: self._settings[name] for name in ARCHITECTURE},
            provenance=self._provenance,
            controller=self._controller,
        )
        return without_private_values(policy, s.SHARED_KWARGS)

    def resumed_best(self) -> StoredPolicy | None:
        """The best policy of earlier launches, which stays in best.npz until a better one is scored.

        A launch that was killed before its first checkpoint leaves one too. One that cannot be compared with this
        run's policies, since the task or the networks differ, is moved aside.
        """
        checkpoint, file = self._plan.checkpoint, self._folder.best
        if checkpoint and not file.exists():
            self._copy_best_of(checkpoint)
        if not file.exists():
            return None
        with contextlib.suppress(Refusal):
            best = without_private_values(StoredPolicy.read(file), self._plan.settings.SHARED_KWARGS)
            if "mean_return" in best.origin and (checkpoint or _made_alike(best, self.policy())):
                return best
        names = (file.with_stem(f"earlier_best_{number}") for number in itertools.count(1))
        kept = file.rename(next(name for name in names if not name.exists()))
        notice(f"The best policy of an earlier launch cannot be compared with this run's. It is kept as {kept}.")
        return None

    def _copy_best_of(self, checkpoint: Checkpoint) -> None:
        """A run that branches from another's checkpoint takes over that run's best policy, if it came no later."""
        with contextlib.suppress(Refusal, KeyError):
            source_best = StoredPolicy.read(checkpoint.path.resolve().parent.parent / POLICIES / self._folder.best.name)
            if source_best.origin["updates"] <= checkpoint.header.counters["updates"]:
                without_private_values(source_best, self._plan.settings.SHARED_KWARGS).write(self._folder.best)

    def is_due(self) -> bool:
        """Whether SAVE_CKPT_SECONDS have passed. Raises the error of a background write that failed."""
        self._writer.finish(wait=False)
        return time.monotonic() - self._last_save >= self._plan.settings.SAVE_CKPT_SECONDS

    def left_by_callbacks(self) -> Json:
        """The callbacks' states, and the attributes that they have set."""
        attributes = self._collection.resumed_attributes | self._collection.attributes
        return {"callbacks": self._callbacks.states(), "attributes": to_json(attributes)}

    def save(self, best: float | None, always: bool = False) -> None:
        """Writes a checkpoint and last.npz in the background, if a step or update is new. `best` is the best return."""
        self._writer.finish()
        if self._saved_counts != (now := (self._counters.env_steps, self._counters.updates)) or always:
            self._folder.check_in_place()
            self._writer.start(self._prepare(self._folder, best))
            self._saved_counts = now
        self._last_save = time.monotonic()

    def save_now(self, folder: RunFolder, best: float | None) -> Path:
        """Writes a checkpoint into `folder` before it returns, even if the previous write failed."""
        with contextlib.suppress(OSError):
            self._writer.finish()
        return self._prepare(folder, best)()

    def finish(self) -> None:
        """Waits for the background write, and raises its error if it failed."""
        self._writer.finish()

    def close(self) -> None:
        self._writer.close()

    def _prepare(self, folder: RunFolder, best: float | None) -> Callable[[], Path]:
        """Takes a snapshot of the run now, and returns the function that writes it."""
        self._budget.tick()
        (state, arrays), policy = self._learner.snapshot(), self.policy()
        header = Header(
            settings=self._settings,
            given=sorted(self._plan.given | self._plan.fitted),
            task=self._learner.task.to_json(),
            counters=dataclasses.asdict(self._counters),
            progress=self._budget.progress(),
            steps_ahead=self._collection.limiter.steps_ahead,
            best_return=best,
            replay_size=self._learner.replay_size(),
            learner=state,
            history=dataclasses.asdict(self.history),
            **self.left_by_callbacks(),
        )

        def write() -> Path:
            path = write_checkpoint(folder.checkpoints, self._plan.settings.KEEP_CKPTS, header, arrays)
            policy.write(folder.last)
            return path

        return write


def _made_alike(first: StoredPolicy, second: StoredPolicy) -> bool:
    """Whether two policies come from the same simulator, arguments, algorithm and networks."""
    names = ("task", "algo", "env", "env_kwargs", "architecture")
    is_comparable = not is_withheld(first.env_kwargs)  # withheld text may have been any
    return is_comparable and all(getattr(first, name) == getattr(second, name) for name in names)


def save_anywhere(
    save: Callable[[RunFolder], Path], folder: RunFolder, settings: Settings
) -> tuple[RunFolder, Path] | None:
    """After an error: tries `save`, which writes a checkpoint, on the run's folder and then on new ones.

    Returns the first folder in which it worked and the checkpoint's path, or None.
    """
    for candidate in _rescue_folders(folder, settings):
        with contextlib.suppress(OSError, Diverged, MemoryError):
            return candidate, save(candidate)
    return None


def _rescue_folders(folder: RunFolder, settings: Settings) -> Iterator[RunFolder]:
    """The run's folder wherever it has been moved, a new one in the current folder, and one in the temporary folder."""
    if relocated := folder.relocated():
        yield relocated
    self_contained = dataclasses.replace(settings, CKPT_DIR=None, LOG_DIR=None)
    for parent in (os.curdir, None):
        with contextlib.suppress(OSError):
            path = Path(tempfile.mkdtemp(prefix="d4pg-rescue-", dir=parent)).resolve()
            yield RunFolder(path, self_contained)
            (path / CHECKPOINTS).rmdir()  # reached only if saving failed there too
            path.rmdir()
