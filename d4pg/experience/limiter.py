"""Keeping agents and learner in step."""

import math
from dataclasses import dataclass

from d4pg.records import Report


@dataclass(frozen=True)
class Pace:
    """How an algorithm wants collecting and learning to alternate."""

    steps_per_update: float
    job_steps: int
    lead: float  # steps by which agents may run ahead of the learner
    updates_per_call: int = 1
    queued_jobs: int = 1  # at 2, an agent has its next job while the learner is busy
    off_policy: bool = False  # any steps will do: the warm-up's, and those of a job cut short
    episodes_per_weights: int | None = None
    head_start: int = 0  # updates that are made before any step has to pay for them


class Limiter:
    def __init__(self, pace: Pace) -> None:
        self.pace = pace
        # Steps that have arrived, and that no update has yet been made for.
        self.credit = pace.head_start * pace.steps_per_update

    def may_collect(self, steps_under_way: int) -> bool:
        return self.credit + steps_under_way < self.pace.lead

    def updates_due(self, more_to_come: bool) -> int:
        """Waits for a full call's worth, unless collecting is over."""
        pace = self.pace
        earned = self.credit / pace.steps_per_update
        due = math.floor(earned + 1e-6) if more_to_come or pace.off_policy else math.ceil(earned - 1e-6)
        return pace.updates_per_call if due >= pace.updates_per_call else (0 if more_to_come else max(0, due))

    def collected(self, report: Report) -> None:
        if self.pace.off_policy:
            self.credit += report.steps
        elif not report.warm_up:
            self.credit += report.slots

    def updated(self, count: int) -> None:
        self.credit = max(0.0, self.credit - count * self.pace.steps_per_update)

    def resume(self, credit: float) -> None:
        """On-policy steps that were waiting for an update are not in a checkpoint, so they earn nothing."""
        self.credit = credit if self.pace.off_policy else 0.0
