"""The one main loop: collect, learn, evaluate, save."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from d4pg.acting.policy import StoredPolicy
from d4pg.console import say
from d4pg.errors import Refusal
from d4pg.files import to_json
from d4pg.runtime.supervisor import Finished, Lost, Supervisor
from d4pg.tables import Row
from d4pg.training.budget import Budget, Counters
from d4pg.training.checkpoints import CheckpointWriter, listed
from d4pg.training.collection import Collection
from d4pg.training.evaluation import Evaluations
from d4pg.training.logs import Logs
from d4pg.training.plan import Plan, as_json
from d4pg.training.run_folder import RunFolder
from d4pg.training.signals import StopSignals
from d4pg.training.workers import EVALUATOR, evaluation_kwargs

if TYPE_CHECKING:
    from d4pg.learning.learner import Learner

_WAIT_SECONDS = 0.05
_UNEXPLAINED_SECONDS = 5.0


class Loop:
    def __init__(
        self,
        plan: Plan,
        folder: RunFolder,
        learner: "Learner",
        supervisor: Supervisor,
        collection: Collection,
        counters: Counters,
        budget: Budget,
        signals: StopSignals,
        on_evaluation: Callable[[Row], Any] | None,
    ) -> None:
        self._plan, self._settings, self._folder = plan, plan.settings, folder
        self._learner, self._supervisor, self._collection = learner, supervisor, collection
        self._counters, self._budget, self._signals = counters, budget, signals
        self._logs = Logs(folder, counters)
        budget.catch_up((self._logs.evaluations.last or {}).get("seconds", 0))
        best_file = folder.policies / "best.npz"
        best = _resumed_best(plan, best_file)
        self.evaluations = Evaluations(self._settings, supervisor, counters, self._logs, best_file, best, on_evaluation)
        self._checkpoints = CheckpointWriter(folder.checkpoints, self._settings.KEEP_CKPTS)
        up_to_date = plan.checkpoint and [plan.checkpoint.path.resolve()] == listed(folder.checkpoints)[-1:]
        self._saved = (counters.env_steps, counters.updates) if up_to_date else None
        self._last_save = time.monotonic()
        self._reports: list[Finished] = []

    def run(self) -> str:
        """Returns the run's status."""
        if self._plan.checkpoint:
            self.save()  # unless it is this folder's newest already
        self._train()
        self.save()
        self._evaluate_final_policy()
        self._flush_logs()
        self._checkpoints.finish()
        return "interrupted" if self._signals.received else self.evaluations.verdict or "finished"

    def save(self, wait: bool = False) -> None:
        self._checkpoints.finish()
        counters = self._counters
        if self._saved != (counters.env_steps, counters.updates):
            self._budget.tick()
            state, arrays = self._learner.snapshot()
            header = {
                "settings": as_json(self._settings, self._plan.env_name),
                "given": sorted(self._plan.given),
                "task": dataclasses.asdict(self._learner.task),
                "counters": dataclasses.asdict(counters),
                "credit": self._collection.limiter.credit,
                "best_return": self.evaluations.best,
                "replay_size": self._learner.replay_size(),
                "learner": state,
            }
            policy, last_file = self._policy(), self._folder.policies / "last.npz"
            self._flush_logs()
            self._checkpoints.save(counters.updates, header, arrays, then=lambda: policy.write(last_file))
            self._saved = (counters.env_steps, counters.updates)
        self._last_save = time.monotonic()
        self._checkpoints.finish(wait)

    def close(self) -> None:
        self._logs.close()
        self._checkpoints.close()

    def _train(self) -> None:
        while not self._should_stop():
            # Jobs go out first, so that agents work while the learner does.
            if not self._settings.REPRODUCIBLE or self._collection.all_idle():
                self._collection.hand_out(self._learner.acting_network)
            learnt = self._learn()
            self._listen(0 if learnt else _WAIT_SECONDS)
            if self._settings.REPRODUCIBLE:
                self._finish_round()
            self._take_reports()
            self.evaluations.consider(self._policy)
            self._keep_records()

    def _evaluate_final_policy(self) -> None:
        self.evaluations.request_final(self._policy(), hurry=self._cut_short() or self._settings.EVAL_EVERY is None)
        explain_at = time.monotonic() + _UNEXPLAINED_SECONDS
        while self.evaluations.busy and not self._signals.received:
            self._listen(_WAIT_SECONDS)
            if time.monotonic() > explain_at:
                explain_at = float("inf")
                say("Training is over and saved. Evaluating the final policy; Ctrl-C skips that.")

    def _should_stop(self) -> bool:
        spent = self._budget.steps_left() <= 0 and not self._updates_due()
        return spent or self._budget.updates_left() <= 0 or self._cut_short()

    def _cut_short(self) -> bool:
        return bool(self._budget.out_of_time() or self._signals.received or self.evaluations.verdict)

    def _updates_due(self) -> int:
        if not self._collection.enough_to_learn_from():
            return 0
        limiter = self._collection.limiter
        due = limiter.updates_due(more_to_come=self._budget.steps_left() > 0)
        if due and not self._learner.can_update():  # no step so far was of use, so none may hold up the next
            limiter.credit = due = 0
        until_numbered = self._settings.SAVE_CKPT_STEP - self._counters.updates % self._settings.SAVE_CKPT_STEP
        return int(min(due, until_numbered, self._budget.updates_left()))

    def _learn(self) -> bool:
        if not (count := self._updates_due()):
            return False
        self._learner.update(count, self._budget.progress())
        self._counters.updates += count
        self._collection.limiter.updated(count)
        if self._counters.updates % self._settings.SAVE_CKPT_STEP == 0:
            self.save()
            self._policy().write(self._folder.policies / f"{self._counters.updates}.npz")
        return True

    def _listen(self, timeout: float) -> None:
        self.evaluations.hand_out()
        for event in self._supervisor.poll(timeout):
            if isinstance(event, Lost):
                self._counters.agent_restarts += 1
                if event.name == EVALUATOR:
                    self.evaluations.lost(event.jobs)
                else:
                    self._collection.lost(event.name, event.jobs)
            elif event.name == EVALUATOR:
                self.evaluations.received(event.result)
            else:
                self._reports.append(event)

    def _finish_round(self) -> None:
        """Waits for every agent and puts their reports in order, so that nothing depends on who was first."""
        while not (self._collection.all_idle() or self._cut_short()):
            self._listen(_WAIT_SECONDS)
        self._reports.sort(key=lambda event: self._collection.agents[event.name])

    def _take_reports(self) -> None:
        reports, self._reports = self._reports, []
        for event in reports:
            agent = self._collection.agents[event.name]
            self._collection.received(event.name, event.job, event.result)
            self._learner.take(agent, event.result)
            self._logs.add_report(agent, event.result.episodes, self._counters.updates - event.job.updates)
            self._logs.add_warnings(event.result.warnings)

    def _keep_records(self) -> None:
        if self._logs.is_due():
            self._flush_logs()
        self._checkpoints.finish(wait=False)
        if time.monotonic() - self._last_save >= self._settings.SAVE_CKPT_SECONDS:
            self.save()

    def _flush_logs(self) -> None:
        self._logs.flush(self._learner.metrics, self._budget.progress(), self.evaluations.best)

    def _policy(self) -> StoredPolicy:
        s, network = self._settings, self._learner.policy_network().checked()
        origin = {"updates": self._counters.updates, "env_steps": self._counters.env_steps}
        kwargs = to_json(evaluation_kwargs(s))
        return StoredPolicy(network, self._learner.task, s.ALGO, self._plan.env_name, kwargs, s.DISCOUNT_RATE, origin)


def _resumed_best(plan: Plan, best_file: Path) -> float | None:
    """The score in best.npz. A run that starts from another's checkpoint takes over that one's best policy."""
    if plan.checkpoint is None:
        return None
    with contextlib.suppress(Refusal, KeyError):
        if not best_file.exists():
            theirs = StoredPolicy.read(plan.checkpoint.path.resolve().parent.parent / "policies" / best_file.name)
            if theirs.origin["updates"] <= plan.checkpoint.header["counters"]["updates"]:
                theirs.write(best_file)
        return StoredPolicy.read(best_file).origin["mean_return"]
    return None
