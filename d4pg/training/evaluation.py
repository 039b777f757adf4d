"""When policies are scored, and what follows from a score."""

import dataclasses
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from d4pg.acting.episodes import summarise
from d4pg.acting.policy import StoredPolicy
from d4pg.config.settings import Settings
from d4pg.console import warn
from d4pg.records import Episode, Evaluate, Scores
from d4pg.runtime.supervisor import Supervisor
from d4pg.tables import Row
from d4pg.training.budget import Counters
from d4pg.training.logs import Logs
from d4pg.training.workers import EVALUATOR

_SHORTEST_GAP = 0.5  # seconds between evaluations, at the start of a run
_LONGEST_BACKLOG = 200


@dataclass
class _Pending:
    policy: StoredPolicy
    row: Row
    seeds: list[int]  # not yet sent
    episodes: list[Episode] = field(default_factory=list)
    seconds: float = 0.0
    awaited: int = 0  # episodes sent and not yet back
    spoilt: int = 0  # by a non-finite number, and drawn again
    abandoned: bool = False


def _seeds(rng: np.random.Generator, count: int) -> list[int]:
    """Clear of the small numbers that people choose, so that their scores are on fresh episodes."""
    return rng.integers(2**24, 2**31, count).tolist()


class Evaluations:
    def __init__(
        self,
        settings: Settings,
        supervisor: Supervisor,
        counters: Counters,
        logs: Logs,
        best_file: Path,
        best: float | None,
        on_evaluation: Callable[[Row], Any] | None,
    ) -> None:
        self._settings, self._supervisor, self._counters, self._logs = settings, supervisor, counters, logs
        self._best_file, self._on_evaluation = best_file, on_evaluation
        self._rng = np.random.default_rng([settings.RANDOM_SEED, counters.launches, 1])
        # Policies are compared on the same episodes, across resumes too, or the best would be the luckiest.
        self._common_seeds = _seeds(np.random.default_rng([settings.RANDOM_SEED, 0, 1]), settings.NUM_EPS_EVAL)
        self._pending: deque[_Pending] = deque()
        self._not_before = 0.0
        self._requested = (-1, -1)  # the steps and updates of the latest policy
        if last := logs.evaluations.last:
            self._requested = (last["env_steps"], last["updates"])
        self._last_mark = counters.env_steps
        self._warned = False
        self.best = best
        self.verdict = self._verdict_on(best)  # a status with which the run should end

    @property
    def busy(self) -> bool:
        return bool(self._pending)

    def consider(self, policy: Callable[[], StoredPolicy]) -> None:
        """Asks for a score if one is due. The budget's last step is left to the final policy."""
        steps, updates, every = self._counters.env_steps, self._counters.updates, self._settings.EVAL_EVERY
        end = self._settings.MAX_ENV_STEPS or np.inf
        if every is None:
            fresh = end > steps > self._requested[0] and updates > max(0, self._requested[1])
            if fresh and not self._pending and time.monotonic() >= self._not_before:
                self._request(policy(), steps)
            return
        while (mark := (self._last_mark // every + 1) * every) <= steps and mark < end:
            self._last_mark = mark
            if len(self._pending) < _LONGEST_BACKLOG:
                self._request(policy(), mark)
            elif not self._warned:
                self._warned = True
                warn(
                    "The evaluator cannot keep up, and skips some evaluations. Raise EVAL_EVERY or lower NUM_EPS_EVAL."
                )

    def request_final(self, policy: StoredPolicy, hurry: bool) -> None:
        """In a hurry, earlier policies that still wait for their scores go without."""
        now = (self._counters.env_steps, self._counters.updates)
        if hurry:
            for pending in self._pending:
                pending.abandoned = (pending.row["env_steps"], pending.row["updates"]) != now
            self._pending = deque(pending for pending in self._pending if pending.awaited or not pending.abandoned)
        if self._requested != now:
            self._request(policy, self._counters.env_steps)

    def hand_out(self) -> None:
        pending = self._pending[0] if self._pending else None
        while pending and pending.seeds and not pending.abandoned and self._supervisor.has_room(EVALUATOR, 2):
            count = self._settings.envs_per_agent  # as many as a process is known to hold
            seeds, pending.seeds = tuple(pending.seeds[:count]), pending.seeds[count:]
            pending.awaited += len(seeds)
            job = Evaluate(seeds, pending.policy.task.action_space)
            self._supervisor.send(EVALUATOR, job, pending.policy.network)

    def received(self, scores: Scores) -> None:
        self._logs.add_warnings(scores.warnings)
        pending = self._pending[0]
        whole = [episode for episode in scores.episodes if episode.ending != "non_finite"]
        if whole:
            self._supervisor.forgive(EVALUATOR)
        pending.seconds += scores.seconds
        pending.episodes += whole
        pending.spoilt += len(scores.episodes) - len(whole)
        if pending.spoilt > self._settings.NUM_EPS_EVAL and not pending.abandoned:
            pending.abandoned = True
            warn(f"The policy at {pending.row['env_steps']:,} steps gets no score: most episodes were not finite.")
        self._settle(len(scores.episodes), len(whole))

    def lost(self, jobs: list[Evaluate]) -> None:
        if jobs:
            self._settle(sum(len(job.seeds) for job in jobs), 0)

    def _settle(self, sent: int, whole: int) -> None:
        pending = self._pending[0]
        pending.awaited -= sent
        if whole < sent:
            pending.seeds += _seeds(self._rng, sent - whole)
            self._draw_common_seeds()  # one of them may break the simulator every time
        if not pending.awaited and (pending.abandoned or not pending.seeds):
            self._pending.popleft()
            gap = max(_SHORTEST_GAP, self._counters.seconds / 200, pending.seconds / self._settings.EVAL_CPU_SHARE)
            self._not_before = time.monotonic() + gap - pending.seconds
            if not pending.seeds:
                self._conclude(pending)

    def _verdict_on(self, score: float | None) -> str | None:
        target = self._settings.TARGET_RETURN
        return "target_reached" if score is not None and target is not None and score >= target else None

    def _draw_common_seeds(self) -> None:
        self._common_seeds = _seeds(self._rng, self._settings.NUM_EPS_EVAL)

    def _request(self, policy: StoredPolicy, env_steps: int) -> None:
        counters = self._counters
        self._requested = (env_steps, counters.updates)
        row = {"seconds": round(counters.seconds, 3), "env_steps": env_steps, "updates": counters.updates}
        if self._settings.TARGET_RETURN is not None:  # which one hard set of episodes could put out of reach
            self._draw_common_seeds()
        self._pending.append(_Pending(policy, row, list(self._common_seeds)))

    def _conclude(self, pending: _Pending) -> None:
        means = summarise(pending.episodes)
        score, spread = means.pop("return"), float(np.std([episode.total_reward for episode in pending.episodes]))
        row = {**pending.row, "mean_return": score, "std_return": spread, **means}
        row |= {"non_finite_episodes": pending.spoilt} if pending.spoilt else {}
        if self.best is None or score >= self.best:
            origin = {**pending.policy.origin, "mean_return": score}
            dataclasses.replace(pending.policy, origin=origin).write(self._best_file)
            self.best = score
        self._logs.add_evaluation(row)
        self.verdict = self.verdict or self._verdict_on(score)
        if self._on_evaluation is not None:
            answer = self._on_evaluation(dict(row))
            if isinstance(answer, bool | np.bool_) and not answer:
                self.verdict = self.verdict or "interrupted"
