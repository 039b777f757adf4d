"""When policies are evaluated during training, and keeping the best of them as best.npz."""

import dataclasses
import difflib
import time
import zlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from d4pg.acting.jobs import Episode, Evaluate, Scores
from d4pg.config.settings import Settings
from d4pg.console import say, warn
from d4pg.errors import Refusal
from d4pg.files import Json, write_json
from d4pg.policy.stored import StoredPolicy
from d4pg.runtime.supervisor import Supervisor
from d4pg.storage.folder import CONTROLLER, RunFolder
from d4pg.storage.tables import Row
from d4pg.training.budget import Counters
from d4pg.training.logs import Logs
from d4pg.training.outcome import History
from d4pg.training.ranking import Ranking, score
from d4pg.training.workers import EVALUATOR

_SHORTEST_GAP = 0.5  # seconds between evaluations, at the start of a run
_LONGEST_BACKLOG = 200  # policies that wait for their scores
_TRAINING_RETURNS = 50  # kept for the findings


@dataclass
class _Pending:
    """An evaluation that is waiting or under way."""

    policy: StoredPolicy | None  # None: the controller
    conclude: Callable[["_Pending"], None]
    seeds: list[int]  # not yet sent
    key: int  # a checksum of the episodes that were asked for
    row: Row = field(default_factory=dict)
    episodes: list[Episode] = field(default_factory=list)
    seconds: float = 0.0
    awaited: int = 0  # episodes sent and not yet back
    non_finite: int = 0  # episodes that blew up, and were replaced by others
    abandoned: bool = False

    def returns(self) -> list[float]:
        return [episode.total_reward for episode in self.episodes]


def _seeds(rng: np.random.Generator, count: int) -> list[int]:
    """Large seeds, so that the small ones of `d4pg evaluate` are episodes that never chose a policy."""
    return rng.integers(2**24, 2**31, count).tolist()


class Evaluations:
    """Sends policies to the evaluator without waiting for it, and logs and ranks the scores as they come back."""

    def __init__(
        self,
        settings: Settings,
        supervisor: Supervisor,
        counters: Counters,
        logs: Logs,
        folder: RunFolder,
        history: History,
        ranking: Ranking,
        on_row: Callable[[Row], None],
    ) -> None:
        self._settings = settings
        self._supervisor = supervisor
        self._counters = counters
        self._logs = logs
        self._folder = folder
        self._history = history
        self._ranking = ranking
        self._on_row = on_row
        self._rng = np.random.default_rng([settings.RANDOM_SEED, counters.launches, 1])
        # Policies are compared on the same episodes, across resumes too, or the best would be the luckiest.
        self._common_seeds = _seeds(np.random.default_rng([settings.RANDOM_SEED, 0, 1]), settings.NUM_EPS_EVAL)
        self._pending: deque[_Pending] = deque()
        self._not_before = 0.0
        self._requested = (-1, -1)  # the steps and updates of the latest policy
        if last := logs.evaluations.last:
            self._requested = (last["env_steps"], last["updates"])
        self._last_mark = counters.env_steps
        self._warned: set[str] = set()
        self._best: StoredPolicy | None = None
        self._best_row: Row | None = None  # None until the best policy has been scored in this launch
        self._controllers_return: float | None = None
        self.stop_status: str | None = None  # a status with which the run should end

    @property
    def busy(self) -> bool:
        return bool(self._pending)

    @property
    def best(self) -> float | None:
        return self._best and self._best.origin["mean_return"]  # type: ignore[return-value]

    def begin(self, untrained: StoredPolicy | None, best: StoredPolicy | None) -> None:
        """Scores the baselines: the controller or the untrained policy, and a resumed run's best policy."""
        if self._settings.CONTROLLER is not None:
            self._request(None, self._conclude_controller)
        elif untrained is not None:
            self._request(untrained, lambda pending: setattr(self._history, "untrained_returns", pending.returns()))
        self._best = best
        if best and best.origin.get("sound", True) and self._reaches_target(best.origin["mean_return"]):
            self.stop_status = "target_reached"
        self._rescore_best()

    def note_training_episodes(self, episodes: list[Episode]) -> None:
        """Keeps what the findings need to know of the agents' episodes."""
        history = self._history
        history.longest_episode = max([history.longest_episode, *(episode.steps for episode in episodes)])
        if not (self._settings.EVAL_ENV_KWARGS or self._settings.RANDOMISE):  # which give the evaluator another plant
            whole = [episode.total_reward for episode in episodes if episode.ending in ("terminated", "time_limit")]
            history.training_returns = (history.training_returns + whole)[-_TRAINING_RETURNS:]

    def consider(self, policy: Callable[[], StoredPolicy]) -> None:
        """Asks for a score if one is due. The budget's last step is left to the final policy."""
        steps, updates, every = self._counters.env_steps, self._counters.updates, self._settings.EVAL_EVERY
        end = self._settings.MAX_ENV_STEPS or np.inf
        if every is None:
            fresh = end > steps > self._requested[0] and updates > max(0, self._requested[1])
            if fresh and not self._pending and time.monotonic() >= self._not_before:
                self._request_row(policy(), steps)
            return
        while (mark := (self._last_mark // every + 1) * every) <= steps and mark < end:
            self._last_mark = mark
            if len(self._pending) < _LONGEST_BACKLOG:
                self._request_row(policy(), mark)
            else:
                self._warn_once("The evaluator cannot keep up, and skips some. Raise EVAL_EVERY or lower NUM_EPS_EVAL.")

    def request_final(self, policy: StoredPolicy, hurry: bool) -> None:
        """Asks for the final policy's score. With `hurry`, earlier policies that still wait get none."""
        now = (self._counters.env_steps, self._counters.updates)
        if hurry:
            for pending in self._pending:
                pending.abandoned |= bool(pending.row) and (pending.row["env_steps"], pending.row["updates"]) != now
            self._pending = deque(pending for pending in self._pending if pending.awaited or not pending.abandoned)
        if self._requested != now:
            self._request_row(policy, self._counters.env_steps)

    def hand_out(self, side_by_side: int) -> None:
        """Keeps the evaluator busy, with jobs of `side_by_side` episodes."""
        pending = self._pending[0] if self._pending else None
        while pending and pending.seeds and not pending.abandoned and self._supervisor.has_room(EVALUATOR, 2):
            seeds, pending.seeds = tuple(pending.seeds[:side_by_side]), pending.seeds[side_by_side:]
            pending.awaited += len(seeds)
            job = Evaluate(seeds, summed_info=self._settings.SUMMED_INFO)
            if policy := pending.policy:
                job = dataclasses.replace(job, action_space=policy.task.action_space, discount=policy.discount)
                self._supervisor.send(EVALUATOR, job, policy.network)
            else:
                self._supervisor.send(EVALUATOR, dataclasses.replace(job, traced=True))

    def received(self, scores: Scores) -> None:
        self._logs.add_warnings(scores.warnings)
        pending = self._pending[0]
        whole = [episode for episode in scores.episodes if not episode.failed]
        if whole:
            self._supervisor.mark_healthy(EVALUATOR)
        pending.seconds += scores.seconds
        pending.episodes += whole
        pending.non_finite += sum(episode.failed for episode in scores.episodes)
        if pending.non_finite > self._settings.NUM_EPS_EVAL and not pending.abandoned:
            pending.abandoned, steps = True, pending.row.get("env_steps", 0)
            self._history.last_blew_up = bool(pending.row) and pending.non_finite > len(pending.episodes)
            warn(f"The policy at {steps:,} steps gets no score: most episodes were not finite.")
        self._settle(len(scores.episodes), len(whole))

    def lost(self, jobs: list[Evaluate]) -> None:
        if jobs:
            self._settle(sum(len(job.seeds) for job in jobs), 0)

    def _settle(self, sent: int, whole: int) -> None:
        """Redraws the `sent` episodes that did not come back `whole`, and concludes once none is missing."""
        pending = self._pending[0]
        pending.awaited -= sent
        if whole < sent:
            pending.seeds += _seeds(self._rng, sent - whole)
            self._common_seeds = _seeds(self._rng, self._settings.NUM_EPS_EVAL)  # one may break the simulator each time
        if not pending.awaited and (pending.abandoned or not pending.seeds):
            self._pending.popleft()
            if pending.row:
                gap = max(_SHORTEST_GAP, self._counters.seconds / 200, pending.seconds / self._settings.EVAL_CPU_SHARE)
                self._not_before = time.monotonic() + gap - pending.seconds
            if not pending.seeds and pending.episodes:
                pending.conclude(pending)

    def _reaches_target(self, mean_return: float) -> bool:
        return self._settings.TARGET_RETURN is not None and mean_return >= self._settings.TARGET_RETURN

    def _key(self) -> int:
        return zlib.crc32(repr((self._common_seeds, self._settings.MAX_EP_LENGTH)).encode())

    def _request(
        self, policy: StoredPolicy | None, conclude: Callable[[_Pending], None], row: Row | None = None
    ) -> None:
        self._pending.append(_Pending(policy, conclude, list(self._common_seeds), self._key(), row or {}))

    def _request_row(self, policy: StoredPolicy, env_steps: int) -> None:
        """Queues an evaluation of `policy`, which will become the row of eval.csv at `env_steps`."""
        counters = self._counters
        self._requested = (env_steps, counters.updates)
        if self._settings.TARGET_RETURN is not None:  # one hard set of episodes could put the target out of reach
            self._common_seeds = _seeds(self._rng, self._settings.NUM_EPS_EVAL)
        else:
            self._rescore_best()
        row = {"seconds": round(counters.seconds, 3), "env_steps": env_steps, "updates": counters.updates}
        self._request(policy, self._conclude, row)

    def _rescore_best(self) -> None:
        """Scores the best policy again, unless it has played the episodes that the next policy will."""
        waiting = any(pending.conclude == self._conclude_rescoring for pending in self._pending)
        if self._best is None or waiting or self.stop_status:
            return
        if self._best_row is None or self._best.origin.get("episodes") != self._key():
            self._request(self._best, self._conclude_rescoring)

    def _conclude_rescoring(self, pending: _Pending) -> None:
        if pending.policy is self._best:  # unless another has taken its place meanwhile
            self._keep_as_best(pending, self._row(pending))

    def _row(self, pending: _Pending) -> Row:
        longest = max(self._history.longest_episode, *(episode.steps for episode in pending.episodes))
        self._history.longest_episode = longest
        blown_up = {"non_finite_episodes": pending.non_finite} if pending.non_finite else {}
        return pending.row | score(pending.episodes, longest) | blown_up

    def _beats_best(self, row: Row) -> bool:
        if self._best is None:
            return True
        # A resumed best policy that could not be scored again is known by its stored return alone.
        return self._ranking.rank(row) >= self._ranking.rank(self._best_row or self._best.origin)

    def _keep_as_best(self, pending: _Pending, row: Row) -> None:
        assert pending.policy is not None
        scores = {"mean_return": row["mean_return"], "sound": self._ranking.is_sound(row), "episodes": pending.key}
        self._best, self._best_row = dataclasses.replace(pending.policy, origin=pending.policy.origin | scores), row
        self._history.best_returns = pending.returns()
        self._history.best_row = row
        self._folder.check_in_place()
        self._best.write(self._folder.best)

    def _conclude_controller(self, pending: _Pending) -> None:
        self._controllers_return = self._history.controllers_return = float(np.mean(pending.returns()))
        say(f"The controller's return is {self._controllers_return:.6g}")
        about: Json = {"mean_return": self._controllers_return}
        if not pending.non_finite and pending.key == self._key() and (trace := pending.episodes[0].trace):
            about |= {"seed": self._common_seeds[0], "trace": [part.tolist() for part in trace[:3]]}
        write_json(self._folder.path / CONTROLLER, about)

    def _conclude(self, pending: _Pending) -> None:
        row = self._row(pending)
        if self._controllers_return is not None:
            row["controller_return"] = self._controllers_return
        if (column := self._ranking.column) and column not in row:
            nearest = difflib.get_close_matches(column, row, n=1, cutoff=0)[0]
            text = f"BEST_BY names {column!r}, which is no column of eval.csv. Did you mean {nearest}?"
            # Some simulators give a key only on success, or in some episodes.
            if column != "success_rate" and not column.startswith("info/"):
                raise Refusal(text)
            self._warn_once(f"{text} Until it appears, the return picks the best policy.")
        if self._beats_best(row):
            self._keep_as_best(pending, row)
        self._logs.add_evaluation(row)
        self._history.last_blew_up = False
        if self._reaches_target(row["mean_return"]) and self._ranking.is_sound(row):
            self.stop_status = self.stop_status or "target_reached"
        self._on_row(dict(row))

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warn(text)
