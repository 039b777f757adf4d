"""Running one simulator episode after episode, for agents and the evaluator alike."""

from collections import defaultdict
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from d4pg.envs.observations import NonFinite
from d4pg.envs.simulator import Simulator, Step, numbers_in
from d4pg.records import Episode

_MOST_SPOILT_IN_A_ROW = 100
_PROBE_STEPS = 3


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

    def step(self, action: Any) -> Step | None:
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

    def probe(self, rng: np.random.Generator) -> Generator[None, None, None]:
        """A reset and a few steps, so that a simulator that does not fit shows before training starts."""
        actions = self.simulator.task.actions()
        yield from self.reset(int(rng.integers(2**31)))
        for action in actions.to_simulator(actions.random(_PROBE_STEPS, rng)):
            if not self.episode.ending:
                self.step(action)
                yield
        self.episode.ending = "probe"

    def _spoil(self, error: NonFinite) -> None:
        self.episode.ending = "non_finite"
        self._warnings.append(
            f"{self._name}, step {self._total_steps} (step {self.episode.steps} of its episode): {error}. "
            "That step is dropped and the episode reset."
        )
        self._spoilt_in_a_row += 1
        if self._spoilt_in_a_row >= _MOST_SPOILT_IN_A_ROW:
            raise FloatingPointError(f"{self._spoilt_in_a_row} episodes in a row gave a non-finite number: {error}")


def drain(items: list[Any]) -> list[Any]:
    taken = items[:]
    items.clear()
    return taken


def summarise(episodes: Sequence[Episode]) -> dict[str, float]:
    """Means over the episodes that have each number."""
    numbers = defaultdict(list)
    # Some simulators give the key only on success.
    unsaid = {"success_rate": 0.0} if any("is_success" in episode.info for episode in episodes) else {}
    for episode in episodes:
        own: dict[str, float | None] = {"return": episode.total_reward, "episode_steps": episode.steps}
        own |= {"predicted_value": episode.predicted_value, "realised_value": episode.realised_value} | unsaid
        # The prefix also keeps a spreadsheet from taking a user's key for a formula.
        own |= {"success_rate" if key == "is_success" else f"info/{key}": value for key, value in episode.info.items()}
        for name, value in own.items():
            if value is not None:
                numbers[name].append(value)
    return {name: float(np.mean(values)) for name, values in numbers.items()}
