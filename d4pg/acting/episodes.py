"""Playing whole episodes, and summarising them."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

import numpy as np

from d4pg.acting.actors import Actor, RandomActor
from d4pg.acting.jobs import Description, Episode
from d4pg.acting.measures import Recorder
from d4pg.acting.monitor import Monitor
from d4pg.acting.runner import Runner, Step
from d4pg.envs.simulator import Progress, Scenario, Simulators

_TRIAL_STEPS, _TIMED_STEPS, _TIMED_SECONDS = 3, 20, 0.3
_MEASURES = ("predicted_value", "realised_value", "action_change", "chatter", "saturated", "tripped")

T = TypeVar("T")


def play(
    simulators: Simulators,
    actor: Actor,
    scenarios: Sequence[Scenario],
    traced: bool = False,
    most_steps: int | None = None,
    watch: Callable[[Step], None] | None = None,
    monitors: Sequence[Monitor] = (),
) -> Progress[list[Episode]]:
    """Plays one episode for each scenario, as many side by side as there are simulators. Returns them in order.

    Args:
        traced: whether each episode keeps its Trace.
        most_steps: the policy steps after which an episode is "stopped".
        watch: is called after each policy step.
    """
    waiting = deque(enumerate(scenarios))
    playing: dict[int, int] = {}  # for each simulator, the number of the scenario that it is playing
    played: dict[int, Episode] = {}

    def next_scenario(index: int) -> Scenario | None:
        if not waiting:
            return None
        playing[index], scenario = waiting.popleft()
        return scenario

    recorder = Recorder(simulators, traced, actor.acts_at_every_step)
    runner = Runner(simulators, actor, next_scenario, most_steps, [*monitors, recorder])
    while len(played) < len(scenarios):
        step = yield from runner.step()
        for index, episode in step.episodes.items():
            played[playing[index]] = episode
        if watch:
            watch(step)
    return [played[number] for number in range(len(scenarios))]


def describe(simulators: Simulators, rng: np.random.Generator, timed: bool) -> Progress[Description]:
    """Takes a few random steps in the first simulator, so that one that does not fit shows before training starts."""
    scenario = Scenario(int(rng.integers(2**31)))
    runner = Runner(simulators, RandomActor(rng), lambda index: None if index else scenario)
    times: list[tuple[float, float]] = []  # of each step, by the clock and on the processor
    while len(times) < _TRIAL_STEPS or (timed and len(times) < _TIMED_STEPS and np.sum(times[1:]) < _TIMED_SECONDS):
        clock, processor = time.perf_counter(), time.process_time()
        step = yield from runner.step()
        times.append((time.perf_counter() - clock, time.process_time() - processor))
        if step.episodes:
            break
    # The first step includes the reset. Of the rest, the lower quartile, since a busy machine only ever adds time.
    quartiles = np.quantile(times[1:] or times, 0.25, axis=0) / max(1, simulators.task.vector_size)
    step_seconds, busy_seconds = quartiles.tolist() if timed else (0.0, 0.0)
    env = simulators.envs[0]
    return Description(simulators.task, env.limit, step_seconds, busy_seconds, env.tracking(), env.limits())


def take_warnings(simulators: Simulators, worker: str) -> list[str]:
    """The lines about non-finite numbers that have gathered since the last call, each headed by the worker's name."""
    lines = [f"{worker}, {line}" for line in simulators.warnings]
    simulators.warnings.clear()
    return lines


def finish(work: Generator[object, None, T]) -> T:
    """Runs a job to its end outside a worker, where nobody listens for its progress, and returns its result."""
    try:
        while True:
            next(work)
    except StopIteration as done:
        return done.value


def summarise(episodes: Sequence[Episode]) -> dict[str, float]:
    """The mean of each measure over the episodes that have it, and the worst value of each limited signal."""
    columns = defaultdict(list)
    # Some simulators give the key only on success.
    defaults = {"success_rate": 0.0} if any("is_success" in episode.info for episode in episodes) else {}
    for episode in episodes:
        for name, value in (defaults | _measures(episode)).items():
            if value is not None:
                columns[name].append(value)
    summary = {name: float(np.mean(values)) for name, values in columns.items()}
    for name in dict.fromkeys(name for episode in episodes for name in episode.limits):
        results = [episode.limits[name] for episode in episodes if name in episode.limits]
        summary[f"limits/{name}/worst"] = max(results, key=lambda result: result.excess).worst
    return summary


def _measures(episode: Episode) -> dict[str, float | None]:
    measures: dict[str, float | None] = {"return": episode.total_reward, "episode_steps": episode.steps}
    measures |= {name: getattr(episode, name) for name in _MEASURES}
    measures["terminated"] = episode.ending == "terminated"
    if episode.limits:
        measures["violated"] = any(result.broken for result in episode.limits.values())
        measures |= {f"limits/{name}/violated": result.broken for name, result in episode.limits.items()}
    # The prefix also keeps a spreadsheet from taking a user's key for a formula.
    return measures | {"success_rate" if key == "is_success" else f"info/{key}": x for key, x in episode.info.items()}
