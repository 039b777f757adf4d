"""The worker that plays noise-free episodes, and runs other jobs that need simulators."""

import time
from typing import Protocol

import numpy as np

from d4pg.acting.actors import ControllerActor, PolicyActor
from d4pg.acting.episodes import describe, play, take_warnings
from d4pg.acting.jobs import Describe, Evaluate, Scores, Work
from d4pg.acting.runner import Step
from d4pg.envs.scenario import Scenario
from d4pg.envs.simulator import SET_UP_SECONDS, Progress, Simulators
from d4pg.envs.source import EnvSource
from d4pg.policy.network import Network
from d4pg.policy.preprocessing import Preprocessing


class Job(Protocol):
    """Any other work for the evaluator. If it has a `count` attribute, it gets at least that many simulators."""

    def run(self, simulators: Simulators, network: Network | None) -> Work:
        """Returns the result, which must be picklable. `network` is the one that was sent with the job."""


class Evaluator:
    """Plays a job's episodes side by side, each in an environment of its own."""

    def __init__(self, source: EnvSource, preprocessing: Preprocessing, first_worker_index: int) -> None:
        self._source, self._preprocessing, self._first_worker_index = source, preprocessing, first_worker_index
        self._simulators: Simulators | None = None

    def run(self, job: Describe | Evaluate | Job, network: Network | None) -> Work:
        if self._simulators is None:
            yield SET_UP_SECONDS
            self._simulators = self._source.make(self._preprocessing, self._first_worker_index)
            yield None
        simulators = self._simulators
        yield from simulators.grow(len(job.seeds) if isinstance(job, Evaluate) else getattr(job, "count", 1))
        if isinstance(job, Describe):
            return (yield from describe(simulators, np.random.default_rng(0), job.timed))
        if isinstance(job, Evaluate):
            return (yield from _evaluate(simulators, job, network))
        return (yield from job.run(simulators, network))

    def close(self) -> None:
        if self._simulators is not None:
            self._simulators.close()


def _evaluate(simulators: Simulators, job: Evaluate, network: Network | None) -> Progress[Scores]:
    started = time.monotonic()
    simulators.act_as_trained_for(job.action_space or simulators.task.action_space)
    scenarios = [Scenario(seed, job.plant) for seed in job.seeds]
    if network is None:
        episodes = yield from play(simulators, ControllerActor(), scenarios, job.traced)
    else:
        actor = PolicyActor(network)
        # A critic may need CRITIC_ONLY signals that this simulator does not show.
        has_values = network.critic and set(network.normalisers) <= set(simulators.task.observer.dtype.names or ())
        watch = _CriticCheck(actor, job.discount) if has_values else None
        episodes = yield from play(simulators, actor, scenarios, job.traced, watch=watch)
    return Scores(episodes, take_warnings(simulators, "the evaluator"), time.monotonic() - started)


class _CriticCheck:
    """Gives each episode the critic's value of its first step, and the discounted return that followed."""

    def __init__(self, actor: PolicyActor, discount: float) -> None:
        self._actor, self._discount = actor, discount
        self._predicted: dict[int, float] = {}

    def __call__(self, step: Step) -> None:
        network = self._actor.network
        if len(columns := step.first.nonzero()[0]):
            values = network.greedy_value(step.observations[columns], network.blank_memory(len(columns)))
            self._predicted.update(zip(columns.tolist(), values.tolist(), strict=True))
        for column, episode in step.episodes.items():
            predicted = self._predicted.pop(column, None)
            if predicted is None or episode.rewards is None or episode.failed:
                continue
            # The critic's values reach past a time limit, so its own estimate stands for that part.
            beyond = network.greedy_value(step.next_observations[[column]], self._actor.memory[[column]])[0]
            rewards = np.append(episode.rewards, 0 if episode.ending == "terminated" else beyond)
            episode.predicted_value = predicted
            episode.realised_value = float(rewards @ self._discount ** np.arange(len(rewards)))
