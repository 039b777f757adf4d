"""Playing whole episodes without noise, and the worker that does so and runs other jobs that need simulators."""

import contextlib
import io
import itertools
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Sequence
from typing import Protocol, TypeVar

import numpy as np

from d4pg.acting.actors import Actor, ControllerActor, PolicyActor, RandomActor
from d4pg.acting.jobs import Describe, Description, Episode, Evaluate, Film, Scores, Work
from d4pg.acting.measures import InfoSums, Recorder
from d4pg.acting.monitors import Monitor
from d4pg.acting.runner import Runner, Step
from d4pg.envs.simulator import SET_UP_SECONDS, Progress, Scenario, Simulators
from d4pg.envs.source import EnvSource
from d4pg.policy.network import Network
from d4pg.policy.preprocessing import Preprocessing

_TRIAL_STEPS, _TIMED_STEPS, _TIMED_SECONDS = 3, 20, 0.3
_MEASURES = ("predicted_value", "realised_value", "action_change", "chatter", "saturated", "tripped")

T = TypeVar("T")
_FILMED_FRAMES = 200
_FILMED_SIZE = (320, 320)
_FILMED_WORKER_OFFSET = 256  # past the evaluator's own simulators, of which there are at most ENVS_PER_AGENT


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


class Job(Protocol):
    """Any other work for the evaluator. If it has a `count` attribute, it gets at least that many simulators."""

    def run(self, simulators: Simulators, network: Network | None) -> Work:
        """Returns the result, which must be picklable. `network` is the one that was sent with the job."""


class Evaluator:
    """Plays a job's episodes side by side, each in an environment of its own."""

    def __init__(self, source: EnvSource, preprocessing: Preprocessing, first_worker_index: int) -> None:
        self._source, self._preprocessing, self._first_worker_index = source, preprocessing, first_worker_index
        self._simulators: Simulators | None = None

    def run(self, job: Describe | Evaluate | Film | Job, network: Network | None) -> Work:
        if self._simulators is None:
            yield SET_UP_SECONDS
            self._simulators = self._source.make(self._preprocessing, self._first_worker_index)
            yield None
        simulators = self._simulators
        if isinstance(job, Film):
            return (yield from self._film(job, network))
        yield from simulators.grow(len(job.seeds) if isinstance(job, Evaluate) else getattr(job, "count", 1))
        if isinstance(job, Describe):
            return (yield from describe(simulators, np.random.default_rng(0), job.timed))
        if isinstance(job, Evaluate):
            return (yield from _evaluate(simulators, job, network))
        return (yield from job.run(simulators, network))

    def _film(self, job: Film, network: Network | None) -> Progress[bytes]:
        """A GIF file, or no bytes if the simulator gives no picture."""
        from PIL import Image  # which no other job needs

        assert network is not None
        yield SET_UP_SECONDS
        # Few simulators can start to draw once they are made, so this one is made for the purpose.
        worker_index = self._first_worker_index + _FILMED_WORKER_OFFSET
        with contextlib.closing(self._source.make(self._preprocessing, worker_index, "rgb_array")) as simulators:
            env = simulators.envs[0]
            steps = itertools.count()
            frames: list[Image.Image] = []
            stride = math.ceil((env.limit or 1) / self._preprocessing.action_repeat / _FILMED_FRAMES)

            def keep_frame(step: Step) -> None:
                nonlocal stride
                if next(steps) % stride == 0 and (picture := env.picture()) is not None:
                    frames.append(Image.fromarray(picture))
                    frames[-1].thumbnail(_FILMED_SIZE)
                if len(frames) > _FILMED_FRAMES:  # the episode is longer than was known
                    del frames[1::2]
                    stride *= 2

            yield from play(simulators, PolicyActor(network), [Scenario(job.seed)], watch=keep_frame)
            milliseconds = 1000 * stride * self._preprocessing.action_repeat / env.fps
        if not frames:
            return b""
        frames[0].save(
            gif := io.BytesIO(), "GIF", save_all=True, append_images=frames[1:], duration=milliseconds, loop=0
        )
        return gif.getvalue()

    def close(self) -> None:
        if self._simulators is not None:
            self._simulators.close()


def _evaluate(simulators: Simulators, job: Evaluate, network: Network | None) -> Progress[Scores]:
    started = time.monotonic()
    simulators.act_as_trained_for(job.action_space or simulators.task.action_space)
    scenarios = [Scenario(seed, job.plant) for seed in job.seeds]
    sums = [InfoSums(simulators, job.summed_info)] if job.summed_info else []
    if network is None:
        episodes = yield from play(simulators, ControllerActor(), scenarios, job.traced, monitors=sums)
    else:
        actor = PolicyActor(network)
        # A critic may need CRITIC_ONLY signals that this simulator does not show.
        has_values = network.critic and set(network.normalisers) <= set(simulators.task.observer.dtype.names or ())
        watch = _CriticCheck(actor, job.discount) if has_values else None
        episodes = yield from play(simulators, actor, scenarios, job.traced, watch=watch, monitors=sums)
    return Scores(episodes, take_warnings(simulators, "the evaluator"), time.monotonic() - started)


class _CriticCheck:
    """Gives each episode the critic's value of its first step, and the discounted return that followed."""

    def __init__(self, actor: PolicyActor, discount: float) -> None:
        self._actor, self._discount = actor, discount
        self._predicted: dict[int, float] = {}

    def __call__(self, step: Step) -> None:
        network = self._actor.network
        if len(indices := step.first.nonzero()[0]):
            values = network.greedy_value(step.observations[indices], network.blank_memory(len(indices)))
            self._predicted.update(zip(indices.tolist(), values.tolist(), strict=True))
        for index, episode in step.episodes.items():
            predicted = self._predicted.pop(index, None)
            if predicted is None or episode.rewards is None or episode.failed:
                continue
            # The critic's values reach past a time limit, so its own estimate stands for that part.
            beyond = network.greedy_value(step.next_observations[[index]], self._actor.memory[[index]])[0]
            rewards = np.append(episode.rewards, 0 if episode.ending == "terminated" else beyond)
            episode.predicted_value = predicted
            episode.realised_value = float(rewards @ self._discount ** np.arange(len(rewards)))
