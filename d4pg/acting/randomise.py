"""The scenarios of an agent's training episodes, with the plants that RANDOMISE draws."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from d4pg.config.fields import Ranges
from d4pg.console import notice
from d4pg.envs.simulator import ACTUATOR_GAIN, DEAD_TIME, Progress, Scenario, Simulators, refuse_bad_plant
from d4pg.envs.source import EnvSource
from d4pg.errors import Refusal

_CHEAP_SECONDS = 0.002  # a simulator that is made this quickly is made again for every episode
_USE_PER_MAKING = 5  # any other is used for this many times as long as it takes to make
_PLANTS_PER_LONGER_USE = 10  # under REPRODUCIBLE: after each so many, a plant is kept for one episode more


def checked_ranges(ranges: Ranges | None, source: EnvSource, simulators: Simulators) -> dict[str, tuple[float, float]]:
    """RANDOMISE, checked against the simulator. A range has int bounds only if whole numbers are drawn from it."""
    given = dict(ranges or ())
    for end in (0, 1):
        refuse_bad_plant({name: bounds[end] for name, bounds in given.items()}, simulators.actions)
    arguments = list(Scenario(plant=given).arguments)
    if arguments and simulators.task.vector_size:
        raise Refusal(
            f"RANDOMISE cannot draw {arguments[0]} for a vector, whose environments cannot be made again one at a "
            "time. Give a single environment, or draw it in the environments' own reset()."
        )
    takes_whole = source.whole_number_arguments(arguments, simulators.envs[0]) if arguments else set()
    checked: dict[str, tuple[float, float]] = {}
    for name, (low, high) in given.items():
        is_whole = name == DEAD_TIME or (name in takes_whole and isinstance(low, int) and isinstance(high, int))
        checked[name] = (int(low), int(high)) if is_whole else (float(low), float(high))
    return checked


def try_ends(ranges: Mapping[str, tuple[float, float]], simulators: Simulators) -> Progress[None]:
    """Makes the simulator with the lowest and the highest arguments, so that a refusal comes now and not mid-run."""
    if arguments := Scenario(plant=ranges).arguments:
        for end in (0, 1):
            yield from simulators.start({0: Scenario(0, {name: bounds[end] for name, bounds in arguments.items()})})


def notice_whole_numbers(ranges: Mapping[str, tuple[float, float]]) -> None:
    """Says which arguments are drawn as integers. `ranges` is from `checked_ranges`."""
    for name, (low, high) in ranges.items():
        if name != DEAD_TIME and isinstance(low, int):
            notice(
                f"RANDOMISE draws whole numbers for {name}, since its usual value is one. For any number in the "
                f"range, write ({low}.0, {high}.0)."
            )


@dataclass
class _Plant:
    """The arguments that one simulator was made with."""

    arguments: dict[str, Any]
    number: int  # how many plants the simulator had before this one
    episodes: int = 0
    drawn_at: float = field(default_factory=time.monotonic)


class TrainingScenarios:
    """Gives the scenario of a simulator's next episode.

    The gain and the dead time are drawn for every episode. New arguments mean making the simulator again, so one that
    is slow to make keeps its arguments for several episodes.

    Args:
        ranges: from `checked_ranges`.
        seeds: for each simulator's first reset. Later resets go unseeded, since a seed makes some simulators rebuild.
        reproducible: whether the clock must not decide how long arguments are kept.
    """

    def __init__(
        self,
        ranges: Mapping[str, tuple[float, float]],
        simulators: Simulators,
        seeds: list[int],
        seed: np.random.SeedSequence,
        reproducible: bool,
    ) -> None:
        self._actuator_ranges = {name: ranges[name] for name in (ACTUATOR_GAIN, DEAD_TIME) if name in ranges}
        self._argument_ranges = Scenario(plant=ranges).arguments
        self._simulators, self._reproducible = simulators, reproducible
        self._seeds = dict(enumerate(seeds))
        self._actuator_rng, self._argument_rng = map(np.random.default_rng, seed.spawn(2))
        self._plants: dict[int, _Plant] = {}

    def __call__(self, index: int) -> Scenario:
        seed, drawn = self._seeds.pop(index, None), _draw(self._actuator_ranges, self._actuator_rng)
        if not self._argument_ranges:
            return Scenario(seed, drawn)
        plant = self._plants.get(index)
        if plant is None or self._is_due_for_new_arguments(plant):
            arguments = _draw(self._argument_ranges, self._argument_rng)
            plant = self._plants[index] = _Plant(arguments, plant.number + 1 if plant else 0)
            seed = int(self._argument_rng.integers(2**31))  # a new simulator has not been seeded yet
        plant.episodes += 1
        return Scenario(seed, drawn | plant.arguments)

    def _is_due_for_new_arguments(self, plant: _Plant) -> bool:
        if self._reproducible:  # the simulators made then grow only as the square root of the episodes
            return plant.episodes > plant.number // _PLANTS_PER_LONGER_USE
        making, used = self._simulators.seconds_to_make, time.monotonic() - plant.drawn_at
        return making < _CHEAP_SECONDS or used > (1 + _USE_PER_MAKING) * making * self._simulators.count


def _draw(ranges: Mapping[str, tuple[float, float]], rng: np.random.Generator) -> dict[str, float]:
    return {
        name: int(rng.integers(low, int(high) + 1)) if isinstance(low, int) else float(rng.uniform(low, high))
        for name, (low, high) in ranges.items()
    }
