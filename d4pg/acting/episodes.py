"""Running one simulator episode after episode, for agents and the evaluator alike."""

import time
from collections import defaultdict
from collections.abc import Generator, Sequence
from typing import TypeVar

import numpy as np

from d4pg.envs.simulator import Simulator, Step, numbers_in
from d4pg.errors import NonFinite
from d4pg.records import Description, Episode, Work

MOST_SPOILT_IN_A_ROW = 100
_PROBE_STEPS, _TIMED_STEPS, _TIMED_SECONDS = 3, 20, 0.3

T = TypeVar("T")


class Player:
    """A non-finite number ends the episode, and leaves a line in `warnings`."""

    def __init__(self, simulator: Simulator, name: str, warnings: list[str]) -> None:
        self.simulator, self._name, self._warnings = simulator, name, warnings
        self.episode = Episode(ending="none yet")
        self._total_steps = self._spoilt_in_a_row = 0

    def reset(self, seed: int | None) -> Generator[None, None, np.ndarray]:
        while True:
            self.episode = Episode()
            try:
                observation = self.simulator.reset(seed)
            except NonFinite as error:
                self._spoil(error)
                seed = None
                yield
            else:
                yield
                return observation

    def step(self, action: object) -> Step | None:
        """None if the step gave a non-finite number."""
        episode = self.episode
        episode.steps += 1
        self._total_steps += 1
        try:
            step = self.simulator.step(action)
        except NonFinite as error:
            self._spoil(error)
            return None
        episode.total_reward += step.reward
        if step.terminated or step.truncated:
            episode.ending = "terminated" if step.terminated else "time_limit"
            episode.info = numbers_in(step.info)
            self._spoilt_in_a_row = 0
        return step

    def probe(self, rng: np.random.Generator, timed: bool) -> Work:
        """A reset and a few steps, so that a simulator that does not fit shows before training starts."""
        actions, times = self.simulator.actions, list[tuple[float, float]]()
        seen = yield from self.reset(int(rng.integers(2**31)))
        while len(times) < _PROBE_STEPS or (timed and len(times) < _TIMED_STEPS and np.sum(times) < _TIMED_SECONDS):
            action = actions.to_simulator(actions.applied(actions.random(seen[None], rng), seen[None]))[0]
            if self.episode.ending:
                break
            started = time.perf_counter(), time.process_time()
            step = self.step(action)
            times.append((time.perf_counter() - started[0], time.process_time() - started[1]))
            seen = step.observation if step else seen
            yield None
        self.episode.ending = "probe"
        # The lower quartile, since a first step may compile and a busy machine only ever adds time.
        seconds = np.quantile(times, 0.25, axis=0) / max(1, self.simulator.task.vector_size) if timed else (0, 0)
        return Description(self.simulator.task, self.simulator.env.limit, *map(float, seconds))

    def _spoil(self, error: NonFinite) -> None:
        self.episode.ending = "non_finite"
        self._warnings.append(
            f"{self._name}, step {self._total_steps} (step {self.episode.steps} of its episode): {error}. "
            "That step is dropped and the episode reset."
        )
        self._spoilt_in_a_row += 1
        if self._spoilt_in_a_row >= MOST_SPOILT_IN_A_ROW:
            raise FloatingPointError(f"{self._spoilt_in_a_row} episodes in a row gave a non-finite number: {error}")


def drain(items: list[T]) -> list[T]:
    taken = items[:]
    items.clear()
    return taken


def finish(work: Generator[object, None, T]) -> T:
    try:
        while True:
            next(work)
    except StopIteration as done:
        return done.value


def summarise(episodes: Sequence[Episode]) -> dict[str, float]:
    """Means over the episodes that have each number."""
    numbers = defaultdict(list)
    # Some simulators give the key only on success.
    unsaid = {"success_rate": 0.0} if any("is_success" in episode.info for episode in episodes) else {}
    for episode in episodes:
        own: dict[str, float | None] = {"return": episode.total_reward, "episode_steps": episode.steps}
        own |= {"predicted_value": episode.predicted_value, "realised_value": episode.realised_value} | unsaid
        own |= {name: getattr(episode, name) for name in ("action_change", "reversals", "saturated", "tripped")}
        own["terminated"] = episode.ending == "terminated"
        # The prefix also keeps a spreadsheet from taking a user's key for a formula.
        own |= {"success_rate" if key == "is_success" else f"info/{key}": value for key, value in episode.info.items()}
        for name, value in own.items():
            if value is not None:
                numbers[name].append(value)
    return {name: float(np.mean(values)) for name, values in numbers.items()}
