"""The one main loop: collect, learn, evaluate, save."""

import functools
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from d4pg.acting.jobs import Evaluate
from d4pg.console import say
from d4pg.runtime.supervisor import Finished, Lost, Supervisor
from d4pg.storage.folder import RunFolder
from d4pg.training.budget import Budget, Counters, StopSignals
from d4pg.training.callbacks import Callbacks
from d4pg.training.collection import Collection
from d4pg.training.evaluation import Evaluations
from d4pg.training.logs import Logs
from d4pg.training.plan import Plan
from d4pg.training.ranking import Ranking
from d4pg.training.saving import Saver
from d4pg.training.workers import EVALUATOR

_WAIT_SECONDS = 0.05
_UNEXPLAINED_SECONDS = 5.0


class Trainer:
    """Runs in the main process, which owns the learner, the replay and every file."""

    def __init__(
        self,
        plan: Plan,
        folder: RunFolder,
        supervisor: Supervisor,
        collection: Collection,
        counters: Counters,
        budget: Budget,
        signals: StopSignals,
        callbacks: Callbacks,
        ranking: Ranking,
    ) -> None:
        self._plan = plan
        self._settings = plan.settings
        self._folder = folder
        self._supervisor = supervisor
        self._budget = budget
        self._signals = signals
        self.collection = collection
        self.learner = collection.learner
        self.counters = counters
        self.callbacks = callbacks
        self.logs = Logs(folder, counters, on_log=functools.partial(callbacks.call, "on_log"))
        budget.catch_up((self.logs.evaluations.last or {}).get("seconds", 0))
        self.saver = Saver(plan, folder, collection, callbacks, counters, budget)
        on_row = functools.partial(callbacks.call, "on_evaluation")
        history = self.saver.history
        self.evaluations = Evaluations(plan.settings, supervisor, counters, self.logs, folder, history, ranking, on_row)
        self._reports: list[Finished] = []
        self._trials: deque[Callable[[Any], None]] = deque()  # who receives each result that the evaluator owes

    def run(self) -> str:
        """Returns the run's status."""
        fresh = not (self._plan.checkpoint or self._plan.start)
        self.evaluations.begin(self.saver.policy() if fresh else None, self.saver.resumed_best())
        if self._plan.checkpoint:
            self._save()  # unless it is this folder's newest already
        self.collection.begin_warmup()
        while not self._should_stop():
            self._round()
        self._save()
        saved = self.saver.left_by_callbacks()
        if self.evaluations.stop_status != "target_reached":  # or the policy that was asked for is in hand
            self._evaluate_final_policy()
        self._flush_logs()
        if self.saver.left_by_callbacks() != saved:  # a curriculum may have moved on with the last evaluation
            self.saver.save(self.evaluations.best, always=True)
        self.saver.finish()
        return "interrupted" if self._signals.received else self.evaluations.stop_status or "finished"

    def send_trial(self, job: object, receive: Callable[[Any], None]) -> None:
        """See `Run.trial`. Under REPRODUCIBLE it waits, since the result must not come when the timing has it."""
        self._trials.append(receive)
        self._supervisor.send(EVALUATOR, job, self.learner.policy_network())
        while self._settings.REPRODUCIBLE and self._trials and not self._cut_short():
            self._listen(_WAIT_SECONDS)

    def close(self) -> None:
        self.logs.close()
        self.saver.close()

    def _round(self) -> None:
        # Jobs go out first, so that agents work while the learner does.
        if not self._settings.REPRODUCIBLE or self.collection.all_idle():
            self.collection.hand_out()
        has_learnt = self._learn()
        self._listen(0 if has_learnt else _WAIT_SECONDS)
        if self._settings.REPRODUCIBLE:
            self._wait_for_all_agents()
        self._take_reports()
        if has_learnt:
            self.callbacks.call("on_update")
        self.evaluations.consider(self.saver.policy)
        if self.logs.is_due():
            self._flush_logs()
        if self.saver.is_due():
            self._save()

    def _learn(self) -> bool:
        """Makes one compiled call, if enough steps have arrived for it."""
        if not (count := self._updates_due()):
            return False
        self.callbacks.run_users_code(self.learner.update, count, self._budget.progress())  # such as their losses
        self.counters.updates += count
        self.collection.limiter.updated(count)
        if self.counters.updates % self._settings.SAVE_CKPT_STEP == 0:
            self._save()
            self.saver.policy().write(self._folder.last.with_stem(str(self.counters.updates)))
        return True

    def _updates_due(self) -> int:
        if not self.collection.enough_to_learn_from():
            return 0
        limiter = self.collection.limiter
        due = limiter.updates_due(more_to_come=self._budget.steps_left() > 0)
        if due and not self.learner.can_update():  # no step so far was of use, so none may hold up the next
            limiter.steps_ahead = due = 0
        until_numbered = self._settings.SAVE_CKPT_STEP - self.counters.updates % self._settings.SAVE_CKPT_STEP
        return int(min(due, until_numbered, self._budget.updates_left()))

    def _listen(self, timeout: float) -> None:
        """Keeps the evaluator busy, and passes on whatever the workers have sent."""
        self.evaluations.hand_out(1 if self.learner.task.vector_size else self._plan.episodes_at_once)
        for event in self._supervisor.poll(timeout):
            if isinstance(event, Lost):
                self._note_loss(event)
            elif event.name != EVALUATOR:
                self._reports.append(event)
            elif isinstance(event.job, Evaluate):
                self.evaluations.received(event.result)
            else:
                self._trials.popleft()(event.result)

    def _note_loss(self, event: Lost) -> None:
        self.counters.agent_restarts += 1
        if event.name != EVALUATOR:
            self.collection.lost(event.name, event.jobs)
            return
        self.evaluations.lost([job for job in event.jobs if isinstance(job, Evaluate)])
        while self._trials:
            self._trials.popleft()(None)

    def _wait_for_all_agents(self) -> None:
        """Also puts their reports in order, so that nothing depends on who was first."""
        while not (self.collection.all_idle() or self._cut_short()):
            self._listen(_WAIT_SECONDS)
        self._reports.sort(key=lambda event: self.collection.agents[event.name])

    def _take_reports(self) -> None:
        reports, self._reports = self._reports, []
        for event in reports:
            agent, report = self.collection.agents[event.name], event.result
            self.collection.received(event.name, event.job, report)
            self.learner.take(agent, report)
            self.logs.add_report(agent, report.episodes, self.counters.updates - event.job.updates)
            self.logs.add_warnings(report.warnings)
            self.evaluations.note_training_episodes(report.episodes)
            self.saver.history.add_outliers(report.outliers)

    def _evaluate_final_policy(self) -> None:
        hurry = self._cut_short() or self._settings.EVAL_EVERY is None
        self.evaluations.request_final(self.saver.policy(), hurry)
        explain_at = time.monotonic() + _UNEXPLAINED_SECONDS
        while (self.evaluations.busy or self._trials) and not self._signals.received:
            self._listen(_WAIT_SECONDS)
            if time.monotonic() > explain_at:
                explain_at = float("inf")
                say("Training is over and saved. Evaluating the final policy; Ctrl-C skips that.")

    def _should_stop(self) -> bool:
        spent = self._budget.steps_left() <= 0 and not self._updates_due()
        return spent or self._budget.updates_left() <= 0 or self._cut_short()

    def _cut_short(self) -> bool:
        return bool(self._budget.out_of_time() or self._signals.received or self.evaluations.stop_status)

    def _save(self) -> None:
        self._flush_logs()
        self.saver.save(self.evaluations.best)

    def _flush_logs(self) -> None:
        self._folder.check_in_place()
        self.logs.flush(self.learner.metrics, self._budget.spent(), self.evaluations.best)
