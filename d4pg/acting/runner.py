"""The one loop that steps simulators: for agents, for evaluation, and for every command that plays an episode."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from d4pg.acting.actors import Actor
from d4pg.acting.jobs import Episode, LimitResult
from d4pg.acting.measures import Recorder
from d4pg.acting.runaway import RunawayGuard
from d4pg.envs.limits import Limits
from d4pg.envs.scenario import Scenario
from d4pg.envs.simulator import Outcome, Progress, Simulators, numbers_in
from d4pg.errors import NonFinite


class Step(NamedTuple):
    """One policy step of every column. Arrays start with [count], and mean something only where `valid`."""

    observations: np.ndarray  # that the actor chose from
    actions: np.ndarray  # that it chose, from -1 to 1 or one-hot
    applied: np.ndarray  # that the control law made of them, on the same scale
    rewards: np.ndarray  # summed over ACTION_REPEAT
    learning_rewards: np.ndarray  # the same, after an older wrapper's normalise_reward()
    next_observations: np.ndarray  # the true successors, never those after a reset
    first: np.ndarray  # the step began an episode
    valid: np.ndarray  # the column took a step, and its numbers were finite
    excess: np.ndarray | None  # [count, limits]: each signal's worst distance beyond its LIMITS; negative inside
    episodes: dict[int, Episode]  # those that ended, by column


class Runner:
    """Plays episode after episode in each column of a batch of simulators.

    A number that is not finite ends its episode as a failure, and leaves a line in `simulators.warnings`.

    Args:
        next_scenario: gives the scenario of a column's next episode, or None to leave the column idle.
        most_steps: the policy steps after which an episode is stopped, unless it ends sooner.
        guard: cuts the episodes in which the plant runs away.
        recorder: keeps each simulator step, and measures each episode as it ends.
    """

    def __init__(
        self,
        simulators: Simulators,
        actor: Actor,
        next_scenario: Callable[[int], Scenario | None],
        most_steps: int | None = None,
        guard: RunawayGuard | None = None,
        recorder: Recorder | None = None,
    ) -> None:
        self._simulators, self._actor, self._next_scenario = simulators, actor, next_scenario
        self._guard, self._recorder = guard, recorder
        count, task = simulators.count, simulators.task
        self._repeat, self._has_images = task.preprocessing.action_repeat, bool(task.observer.cameras)
        bounds = task.preprocessing.limits
        self._limits = Limits(bounds, simulators.envs[0].observation_space, count) if bounds else None
        self._longest = min(simulators.limit or math.inf, most_steps or math.inf)
        self._ending_at_longest = "time_limit" if self._longest == simulators.limit else "stopped"
        self._clock = 0  # the policy steps taken; one number is quicker to count on than one for each column
        self._started_at, self._returns = np.zeros(count, int), np.zeros(count)  # of each column's episode
        self._just_started: list[int] = []  # the columns whose episodes have not taken a step yet
        self._excess: np.ndarray | None = None  # over LIMITS: the worst of the latest policy step
        self._earlier_steps = np.zeros(count, int)  # in each column's earlier episodes
        self._set_running(np.zeros(count, bool))
        actor.connect(simulators)

    def step(self, width: int | None = None) -> Progress[Step]:
        """Starts episodes where they are due, and takes a policy step.

        Columns from `width` on wait, so that an agent can take an exact number of steps. A vector's rows cannot.
        """
        simulators, actor = self._simulators, self._actor
        width = simulators.count if width is None or simulators.in_lockstep else width
        episodes = (yield from self._start_episodes(width)) if len(self._running) < simulators.count else {}
        columns, valid, observations = self._running, self._is_running, actor.observations
        if width < simulators.count:
            self._started_at[width:] += 1  # so that the wait does not count as a step
            columns, valid = columns[columns < width], valid & (np.arange(simulators.count) < width)

        if len(columns):
            actor.act(columns)
        outcome = yield from simulators.step(actor.applied, columns)
        self._measure(columns, outcome, begins_policy_step=True)
        if self._repeat > 1:
            outcome = yield from self._hold_action(columns, outcome)
        self._clock += 1

        rewards, learning_rewards, endings, failures = outcome
        if self._has_images:
            failures = simulators.capture(_without(columns, failures)) | failures
        if failures:
            columns, valid = _without(columns, failures), valid.copy()
            valid[list(failures)] = rewards[list(failures)] = learning_rewards[list(failures)] = 0
        self._returns += rewards
        if len(columns):
            actor.observe(columns)

        first = np.zeros(simulators.count, bool)
        while self._just_started:
            column = self._just_started.pop()
            first[column] = valid[column]
        self._cut_episodes(columns, rewards, first, endings)
        if endings or failures:
            episodes |= self._end_episodes(endings, failures)
        return Step(
            observations, actor.actions, actor.applied, rewards, learning_rewards, actor.observations,
            first, valid, self._excess, episodes,
        )  # fmt: skip

    def _set_running(self, is_running: np.ndarray) -> None:
        self._is_running, self._running = is_running, is_running.nonzero()[0]
        # No episode reaches its limit before the clock shows this.
        self._next_limit = int(self._started_at.min(initial=self._clock, where=is_running)) + self._longest

    def _start_episodes(self, width: int) -> Progress[dict[int, Episode]]:
        """Returns the episodes that failed at their reset."""
        simulators = self._simulators
        idle = np.flatnonzero(~self._is_running[:width]).tolist()
        drawn = ((column, self._next_scenario(column)) for column in simulators.can_start(idle))
        scenarios = {column: scenario for column, scenario in drawn if scenario is not None}
        if not scenarios:
            return {}
        failures = yield from simulators.start(scenarios)
        self._started_at[list(scenarios)] = self._clock
        if self._limits:
            self._limits.reset(np.array(list(scenarios)))
        if self._recorder:
            self._recorder.note_frames()
        if started := [column for column in scenarios if column not in failures]:
            self._actor.start(np.array(started), simulators.positions(started))
            is_running = self._is_running.copy()
            is_running[started] = True
            self._just_started = started
            self._set_running(is_running)
        return self._end_episodes({}, failures) if failures else {}

    def _hold_action(self, columns: np.ndarray, total: Outcome) -> Progress[Outcome]:
        """Adds the rest of the ACTION_REPEAT simulator steps to the first, unless an episode ends or a mask forbids."""
        for _ in range(self._repeat - 1):
            columns = self._may_hold(_without(columns, total.endings | total.failures))
            if not len(columns):
                break
            if self._actor.acts_at_every_step:
                self._actor.act(columns)
            more = yield from self._simulators.step(self._actor.applied, columns)
            self._measure(columns, more, begins_policy_step=False)
            rewards = (total.rewards + more.rewards, total.learning_rewards + more.learning_rewards)
            total = Outcome(*rewards, total.endings | more.endings, total.failures | more.failures)
        return total

    def _may_hold(self, columns: np.ndarray) -> np.ndarray:
        """The columns whose action is still allowed. In lockstep, all must choose again if one must."""
        simulators = self._simulators
        if not simulators.actions.choices or self._actor.acts_at_every_step:
            return columns
        is_forbidden = ((self._actor.applied[columns] != 0) & ~simulators.frames["mask"][columns]).any(1)
        return columns[:0] if simulators.in_lockstep and is_forbidden.any() else columns[~is_forbidden]

    def _measure(self, columns: np.ndarray, outcome: Outcome, begins_policy_step: bool) -> None:
        """Shows a simulator step to the limits and the recorder. A limited signal that is not finite is a failure."""
        simulators, limits = self._simulators, self._limits
        if limits:
            for column in _without(columns, outcome.failures).tolist():
                try:
                    limits.measure(column, simulators.observation(column), simulators.info(column))
                except NonFinite as error:
                    outcome.failures[column] = str(error)
            so_far = None if begins_policy_step else self._excess
            self._excess = limits.excess.copy() if so_far is None else np.maximum(so_far, limits.excess)
        if self._recorder:
            finite = _without(columns, outcome.failures)
            self._recorder.add_step(finite, self._actor.applied, outcome.rewards, begins_policy_step, limits)

    def _cut_episodes(
        self, columns: np.ndarray, rewards: np.ndarray, first: np.ndarray, endings: dict[int, str]
    ) -> None:
        """Adds the endings that we impose: where the plant runs away, or at a limit on the steps."""
        if self._guard:
            for column in columns.tolist():
                if self._guard.runs_away(column, rewards.item(column), first.item(column)):
                    endings.setdefault(column, "runaway")
        if self._clock >= self._next_limit:
            for column in columns[self._clock - self._started_at[columns] == self._longest].tolist():
                endings.setdefault(column, self._ending_at_longest)

    def _end_episodes(self, endings: dict[int, str], failures: dict[int, str]) -> dict[int, Episode]:
        episodes, is_running = {}, self._is_running.copy()
        for column, ending in sorted((endings | dict.fromkeys(failures, "non_finite")).items()):
            steps = self._clock - int(self._started_at[column])
            episode = episodes[column] = Episode(steps, float(self._returns[column]), ending)
            self._earlier_steps[column] += episode.steps
            self._returns[column], is_running[column] = 0, False
            if column in failures:
                self._simulators.warnings.append(
                    f"step {self._earlier_steps[column]} (step {episode.steps} of its episode): {failures[column]}. "
                    "That step is dropped, and the episode ends."
                )
            else:
                episode.info = numbers_in(self._simulators.info(column))
            if self._limits:
                episode.limits = _limit_results(self._limits, column)
            if self._recorder:
                self._recorder.finish(column, episode)
            if ending == "runaway":
                self._simulators.abandon(column)
        self._set_running(is_running)
        return episodes


def _without(columns: np.ndarray, excluded: dict[int, str]) -> np.ndarray:
    return columns[~np.isin(columns, list(excluded))] if excluded else columns


def _limit_results(limits: Limits, column: int) -> dict[str, LimitResult]:
    worst = zip(limits.names, limits.worst_values[column].tolist(), limits.worst_excess[column].tolist(), strict=True)
    return {name: LimitResult(excess > 0, value, excess) for name, value, excess in worst if excess > -np.inf}
