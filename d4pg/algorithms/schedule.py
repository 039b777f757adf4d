"""Keeping agents and learner in step."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class UpdateSchedule:
    """How an algorithm wants collecting and learning to alternate."""

    steps_per_update: float
    job_steps: int
    slack: float  # steps by which agents may run ahead of the learner
    updates_per_call: int = 1
    queued_jobs: int = 1  # at 2, an agent has its next job while the learner is busy
    off_policy: bool = False  # any steps will do: the warm-up's, and those of a job cut short
    episodes_per_weights: int | None = None
    head_start: int = 0  # updates that are made before any step has to pay for them


class Limiter:
    def __init__(self, schedule: UpdateSchedule) -> None:
        self.schedule = schedule
        # Steps that have arrived, and that no update has yet been made for.
        self.credit = schedule.head_start * schedule.steps_per_update

    def may_collect(self, steps_under_way: int) -> bool:
        return self.credit + steps_under_way < self.schedule.slack

    def updates_due(self, more_to_come: bool) -> int:
        """Waits for a full call's worth, unless collecting is over."""
        schedule = self.schedule
        earned = self.credit / schedule.steps_per_update
        due = math.floor(earned + 1e-6) if more_to_come or schedule.off_policy else math.ceil(earned - 1e-6)
        return schedule.updates_per_call if due >= schedule.updates_per_call else (0 if more_to_come else max(0, due))

    def collected(self, steps: int, slots: int, warm_up: bool) -> None:
        """`slots` are the steps, and those that a vector environment spent on resets."""
        if self.schedule.off_policy:
            self.credit += steps
        elif not warm_up:
            self.credit += slots

    def updated(self, count: int) -> None:
        self.credit = max(0.0, self.credit - count * self.schedule.steps_per_update)

    def resume(self, credit: float) -> None:
        """On-policy steps that were waiting for an update are not in a checkpoint, so they earn nothing."""
        self.credit = credit if self.schedule.off_policy else 0.0
