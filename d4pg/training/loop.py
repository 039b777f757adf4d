"""The one main loop: collect, learn, evaluate, save."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from d4pg.acting.jobs import Evaluate
from d4pg.console import say
from d4pg.runtime.supervisor import Finished, Lost, Supervisor
from d4pg.storage.folder import RunFolder
from d4pg.storage.tables import Row
from d4pg.training.adaptation import Adaptation, Adaptations
from d4pg.training.budget import Budget, Counters
from d4pg.training.collection import Collection
from d4pg.training.evaluation import Evaluations
from d4pg.training.horizon import HorizonFitting
from d4pg.training.logs import Logs
from d4pg.training.plan import Plan
from d4pg.training.saving import Saver
from d4pg.training.signals import StopSignals
from d4pg.training.trackers.feed import TrackerFeed
from d4pg.training.travel import TravelPricing
from d4pg.training.workers import EVALUATOR

if TYPE_CHECKING:
    from d4pg.algorithms.learner import Learner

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
        on_evaluation: Callable[[Row], object] | None,
        tracker: TrackerFeed | None,
    ) -> None:
        self._plan, self._settings, self._folder = plan, plan.settings, folder
        self._learner, self._supervisor, self._collection = learner, supervisor, collection
        self._counters, self._budget, self._signals = counters, budget, signals
        self._logs = Logs(folder, counters, tracker)
        budget.catch_up((self._logs.evaluations.last or {}).get("seconds", 0))
        self.saver = Saver(plan, folder, learner, counters, budget, collection.limiter)
        parts = (supervisor, counters, self._logs, folder, self.saver.evidence, on_evaluation)
        self.evaluations = Evaluations(self._settings, *parts)
        self._adaptations = Adaptations(self._wanted_adaptations(), learner, supervisor)
        self._reports: list[Finished] = []
        self._over = False

    def run(self) -> str:
        """Returns the run's status."""
        fresh = not (self._plan.checkpoint or self._plan.start)
        self.evaluations.begin(self.saver.policy() if fresh else None, self.saver.resumed_best())
        if self._plan.checkpoint:
            self._save()  # unless it is this folder's newest already
        self._train()
        self._over = True
        self._save()
        if self.evaluations.stop_status != "target_reached":  # or the policy that was asked for is in hand
            self._evaluate_final_policy()
        self._flush_logs()
        self.saver.finish()
        return "interrupted" if self._signals.received else self.evaluations.stop_status or "finished"

    def close(self) -> None:
        self._logs.close()
        self.saver.close()

    def _wanted_adaptations(self) -> list[Adaptation]:
        s, wanted = self._settings, list[Adaptation]()
        if s.DISCOUNT_RATE is None:
            wanted.append(HorizonFitting(s.RANDOM_SEED, self._counters))
        if s.MAX_TRAVEL is not None:
            wanted.append(TravelPricing(s.MAX_TRAVEL, s.RANDOM_SEED, self._counters))
        return wanted

    def _save(self) -> None:
        self._flush_logs()
        self.saver.save(self.evaluations.best)

    def _train(self) -> None:
        while not self._should_stop():
            # Jobs go out first, so that agents work while the learner does.
            if not self._settings.REPRODUCIBLE or self._collection.all_idle():
                self._collection.discount = self._learner.discount
                if self._learner.replay is None:  # a replay stores the travel, which is charged as it is read
                    self._collection.travel_price = self._learner.travel_price()
                self._collection.hand_out(self._learner.acting_network)
            learnt = self._learn()
            self._listen(0 if learnt else _WAIT_SECONDS)
            if self._settings.REPRODUCIBLE:
                self._finish_round()
            self._take_reports()
            self._adapt()
            self.evaluations.consider(self.saver.policy)
            self._keep_records()

    def _evaluate_final_policy(self) -> None:
        self.evaluations.request_final(
            self.saver.policy(), hurry=self._cut_short() or self._settings.EVAL_EVERY is None
        )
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
        return bool(self._budget.out_of_time() or self._signals.received or self.evaluations.stop_status)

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
            self._save()
            self.saver.policy().write(self._folder.last.with_stem(str(self._counters.updates)))
        return True

    def _listen(self, timeout: float) -> None:
        self.evaluations.hand_out(1 if self._learner.task.vector_size else self._plan.episodes_at_once)
        for event in self._supervisor.poll(timeout):
            if isinstance(event, Lost):
                self._counters.agent_restarts += 1
                if event.name == EVALUATOR:
                    self.evaluations.lost([job for job in event.jobs if isinstance(job, Evaluate)])
                    self._adaptations.lost()
                else:
                    self._collection.lost(event.name, event.jobs)
            elif self._adaptations.awaits(event.job):
                self._adaptations.received(event.job, event.result, apply=not self._over)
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
            self.evaluations.note_training_episodes(event.result.episodes)
            self.saver.evidence.add_outliers(event.result.outliers)
        if self._learner.task.reward_gain == 1 and self._settings.REWARD_CLIP is None:
            self.evaluations.usual_rewards = self._learner.statistics.reward_span

    def _adapt(self) -> None:
        """Under REPRODUCIBLE it waits for the results, which must not come at a moment that depends on timing."""
        progress = self._budget.progress()
        self._adaptations.hand_out(progress)
        while self._settings.REPRODUCIBLE and self._adaptations.is_busy(progress) and not self._cut_short():
            self._listen(_WAIT_SECONDS)
            self._adaptations.hand_out(progress)

    def _keep_records(self) -> None:
        if self._logs.is_due():
            self._flush_logs()
        if self.saver.is_due():
            self._save()

    def _flush_logs(self) -> None:
        self._folder.check_in_place()
        self._logs.flush(self._learner.metrics, self._budget.spent(), self.evaluations.best)
