"""The worker that plays noise-free episodes, and runs other jobs that need simulators."""

import contextlib
import io
import itertools
import math
import time
from typing import Protocol

import numpy as np

from d4pg.acting.actors import ControllerActor, PolicyActor
from d4pg.acting.episodes import describe, play, take_warnings
from d4pg.acting.jobs import Describe, Evaluate, Film, Scores, Work
from d4pg.acting.measures import InfoSums
from d4pg.acting.runner import Step
from d4pg.envs.simulator import SET_UP_SECONDS, Progress, Scenario, Simulators
from d4pg.envs.source import EnvSource
from d4pg.policy.network import Network
from d4pg.policy.preprocessing import Preprocessing

_FILMED_FRAMES = 200
_FILMED_SIZE = (320, 320)
_FILMED_WORKER_OFFSET = 256  # past the evaluator's own simulators, of which there are at most ENVS_PER_AGENT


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

    def _film(self, job: Film, network: Network | None) -> Progress[bytes | None]:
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
            return None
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
