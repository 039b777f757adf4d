"""Quantities that a run fits as it goes, by trying the present policy on the simulator."""

from typing import TYPE_CHECKING, Any, Protocol

from d4pg.acting.evaluator import Job
from d4pg.runtime.supervisor import Supervisor
from d4pg.training.workers import EVALUATOR

if TYPE_CHECKING:
    from d4pg.algorithms.learner import Learner


class Adaptation(Protocol):
    def is_due(self, progress: float) -> bool:
        """`progress` is the share of the budget that is spent."""

    def next_job(self, learner: "Learner") -> Job:
        """The trial to run now."""

    def apply(self, result: Any, learner: "Learner") -> None:
        """Changes the learner according to the trial's result."""


class Adaptations:
    """Sends each adaptation's trials to the evaluator, one at a time, and hands back their results."""

    def __init__(self, adaptations: list[Adaptation], learner: "Learner", supervisor: Supervisor) -> None:
        self._adaptations, self._learner, self._supervisor = adaptations, learner, supervisor
        self._awaited: dict[type, Adaptation] = {}  # by the type of its job

    def hand_out(self, progress: float) -> None:
        for adaptation in self._adaptations:
            is_ready = adaptation.is_due(progress) and adaptation not in self._awaited.values()
            if is_ready and self._supervisor.has_room(EVALUATOR, 3):
                job = adaptation.next_job(self._learner)
                self._awaited[type(job)] = adaptation
                self._supervisor.send(EVALUATOR, job, self._learner.policy_network())

    def is_busy(self, progress: float) -> bool:
        """Whether any trial is under way or due."""
        return bool(self._awaited) or any(adaptation.is_due(progress) for adaptation in self._adaptations)

    def awaits(self, job: object) -> bool:
        return type(job) in self._awaited

    def received(self, job: object, result: Any, apply: bool) -> None:
        adaptation = self._awaited.pop(type(job))
        if apply:
            adaptation.apply(result, self._learner)

    def lost(self) -> None:
        """The evaluator died with the trials that it had."""
        self._awaited.clear()
