"""The one loop that steps simulators: for agents, for evaluation, and for every command that plays an episode."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from d4pg.acting.actors import Actor
from d4pg.acting.jobs import Episode
from d4pg.acting.monitors import Monitor, SimulatorStep, monitors_of
from d4pg.envs.simulator import Outcome, Progress, Scenario, Simulators, numbers_in


class Step(NamedTuple):
    """One policy step of every simulator. Arrays start with [count], and mean something only where `valid`."""

    observations: np.ndarray  # that the actor chose from
    actions: np.ndarray  # that it chose, from -1 to 1 or one-hot
    applied: np.ndarray  # that the control law made of them, on the same scale
    rewards: np.ndarray  # summed over ACTION_REPEAT
    learning_rewards: np.ndarray  # the same, after an older wrapper's normalise_reward()
    next_observations: np.ndarray  # the true successors, never those after a reset
    first: np.ndarray  # the step began an episode
    valid: np.ndarray  # the simulator took a step, and its numbers were finite
    extras: dict[str, np.ndarray]  # what the monitors measured, by name
    episodes: dict[int, Episode]  # those that ended, by the simulator's index


class Runner:
    """Plays episode after episode in each of a batch of simulators.

    A number that is not finite ends its episode as a failure, and leaves a line in `simulators.warnings`.

    Args:
        next_scenario: gives the scenario of a simulator's next episode, or None to leave it idle.
        most_steps: the policy steps after which an episode is stopped, unless it ends sooner.
        monitors: follow the steps, after any that the task itself asks for.
    """

    def __init__(
        self,
        simulators: Simulators,
        actor: Actor,
        next_scenario: Callable[[int], Scenario | None],
        most_steps: int | None = None,
        monitors: Sequence[Monitor] = (),
    ) -> None:
        count, task = simulators.count, simulators.task
        self._simulators = simulators
        self._actor = actor
        self._next_scenario = next_scenario
        self._monitors = [*(kind(simulators) for kind in monitors_of(task)), *monitors]
        self._repeat = task.preprocessing.action_repeat
        self._has_images = bool(task.observer.cameras)
        self._longest = min(simulators.limit or math.inf, most_steps or math.inf)
        self._ending_at_longest = "time_limit" if self._longest == simulators.limit else "stopped"
        self._clock = 0  # the policy steps taken; one number is quicker to count on than one for each simulator
        self._started_at = np.zeros(count, int)  # the clock at each episode's start
        self._returns = np.zeros(count)  # of each episode so far
        self._just_started: list[int] = []  # the simulators whose episodes have not taken a step yet
        self._earlier_steps = np.zeros(count, int)  # in each simulator's earlier episodes
        self._set_running(np.zeros(count, bool))
        actor.connect(simulators)

    def step(self, width: int | None = None) -> Progress[Step]:
        """Starts episodes where they are due, and takes a policy step.

        Simulators from `width` on wait, so that an agent can take an exact number of steps. A vector's rows cannot.
        """
        simulators, actor = self._simulators, self._actor
        width = simulators.count if width is None or simulators.in_lockstep else width
        episodes = (yield from self._start_episodes(width)) if len(self._running) < simulators.count else {}
        indices, valid, observations = self._running, self._is_running, actor.observations
        if width < simulators.count:
            self._started_at[width:] += 1  # so that the wait does not count as a step
            indices, valid = indices[indices < width], valid & (np.arange(simulators.count) < width)

        if len(indices):
            actor.act(indices)
        extras: dict[str, np.ndarray] = {}
        outcome = yield from simulators.step(actor.applied, indices)
        self._measure(indices, outcome, extras, begins_policy_step=True)
        if self._repeat > 1:
            outcome = yield from self._hold_action(indices, outcome, extras)
        self._clock += 1

        rewards, learning_rewards, endings, failures = outcome
        if self._has_images:
            failures = simulators.capture(_without(indices, failures)) | failures
        if failures:
            indices, valid = _without(indices, failures), valid.copy()
            valid[list(failures)] = rewards[list(failures)] = learning_rewards[list(failures)] = 0
        self._returns += rewards
        if len(indices):
            actor.observe(indices)

        first = np.zeros(simulators.count, bool)
        while self._just_started:
            index = self._just_started.pop()
            first[index] = valid[index]
        self._cut_episodes(indices, rewards, first, endings)
        if endings or failures:
            episodes |= self._end_episodes(endings, failures)
        return Step(
            observations, actor.actions, actor.applied, rewards, learning_rewards, actor.observations,
            first, valid, extras, episodes,
        )  # fmt: skip

    def _set_running(self, is_running: np.ndarray) -> None:
        self._is_running = is_running
        self._running = is_running.nonzero()[0]
        # No episode can be at its longest before the clock shows this.
        self._next_cut = int(self._started_at.min(initial=self._clock, where=is_running)) + self._longest

    def _start_episodes(self, width: int) -> Progress[dict[int, Episode]]:
        """Returns the episodes that failed at their reset."""
        simulators = self._simulators
        idle = np.flatnonzero(~self._is_running[:width]).tolist()
        drawn = ((index, self._next_scenario(index)) for index in simulators.can_start(idle))
        scenarios = {index: scenario for index, scenario in drawn if scenario is not None}
        if not scenarios:
            return {}
        failures = yield from simulators.start(scenarios)
        self._started_at[list(scenarios)] = self._clock
        for monitor in self._monitors:
            monitor.begin(list(scenarios))
        if started := [index for index in scenarios if index not in failures]:
            self._actor.start(np.array(started), simulators.positions(started))
            is_running = self._is_running.copy()
            is_running[started] = True
            self._just_started = started
            self._set_running(is_running)
        return self._end_episodes({}, failures) if failures else {}

    def _hold_action(self, indices: np.ndarray, total: Outcome, extras: dict[str, np.ndarray]) -> Progress[Outcome]:
        """Adds the rest of the ACTION_REPEAT simulator steps to the first, unless an episode ends or a mask forbids."""
        for _ in range(self._repeat - 1):
            indices = self._may_hold(_without(indices, total.endings | total.failures))
            if not len(indices):
                break
            if self._actor.acts_at_every_step:
                self._actor.act(indices)
            more = yield from self._simulators.step(self._actor.applied, indices)
            self._measure(indices, more, extras, begins_policy_step=False)
            rewards = (total.rewards + more.rewards, total.learning_rewards + more.learning_rewards)
            total = Outcome(*rewards, total.endings | more.endings, total.failures | more.failures)
        return total

    def _may_hold(self, indices: np.ndarray) -> np.ndarray:
        """The simulators whose action is still allowed. In lockstep, all must choose again if one must."""
        simulators = self._simulators
        if not simulators.actions.choices or self._actor.acts_at_every_step:
            return indices
        is_forbidden = (
            simulators.actions.forbids(simulators.frames["mask"][indices], self._actor.applied[indices])[:, 0] > 0
        )
        return indices[:0] if simulators.in_lockstep and is_forbidden.any() else indices[~is_forbidden]

    def _measure(self, indices: np.ndarray, outcome: Outcome, extras: dict, begins_policy_step: bool) -> None:
        for monitor in self._monitors:
            finite = _without(indices, outcome.failures)
            monitor.measure(SimulatorStep(finite, self._actor.applied, outcome, begins_policy_step, extras))

    def _cut_episodes(self, indices: np.ndarray, rewards: np.ndarray, first: np.ndarray, endings: dict) -> None:
        """Adds the endings that we impose: where a monitor sees the plant run away, or after the most steps."""
        for monitor in self._monitors:
            for index in monitor.cut(indices, rewards, first):
                endings.setdefault(index, "runaway")
        if self._clock >= self._next_cut:
            for index in indices[self._clock - self._started_at[indices] == self._longest].tolist():
                endings.setdefault(index, self._ending_at_longest)

    def _end_episodes(self, endings: dict[int, str], failures: dict[int, str]) -> dict[int, Episode]:
        episodes, is_running = {}, self._is_running.copy()
        for index, ending in sorted((endings | dict.fromkeys(failures, "non_finite")).items()):
            steps = self._clock - int(self._started_at[index])
            episode = episodes[index] = Episode(steps, float(self._returns[index]), ending)
            self._earlier_steps[index] += episode.steps
            self._returns[index] = 0
            is_running[index] = False
            if index in failures:
                self._simulators.warnings.append(
                    f"step {self._earlier_steps[index]} (step {episode.steps} of its episode): {failures[index]}. "
                    "That step is dropped, and the episode ends."
                )
            else:
                episode.info = numbers_in(self._simulators.info(index))
                if "success" in episode.info:  # as Meta-World and others call it
                    episode.info.setdefault("is_success", episode.info["success"])
            for monitor in self._monitors:
                monitor.finish(index, episode)
            if ending == "runaway":
                self._simulators.abandon(index)
        self._set_running(is_running)
        return episodes


def _without(indices: np.ndarray, excluded: dict[int, str]) -> np.ndarray:
    return indices[~np.isin(indices, list(excluded))] if excluded else indices
