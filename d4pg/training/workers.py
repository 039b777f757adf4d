"""Setting up a run's agents and its evaluator."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from d4pg.acting.agent import Agent
from d4pg.acting.evaluator import Evaluator
from d4pg.acting.jobs import Work
from d4pg.algorithms import algorithm
from d4pg.config.settings import Settings
from d4pg.envs.naming import name_of_callable
from d4pg.envs.simulator import SET_UP_SECONDS
from d4pg.envs.source import EnvSource
from d4pg.policy.preprocessing import Preprocessing
from d4pg.runtime.contract import InlineLauncher, Launcher, Worker
from d4pg.runtime.processes import ProcessLauncher
from d4pg.runtime.supervisor import Recipe, Supervisor

EVALUATOR = "the evaluator"


def agent_name(index: int) -> str:
    return f"agent {index}"


def evaluation_kwargs(settings: Settings) -> dict:
    """The simulator's arguments in the evaluator."""
    return {**settings.ENV_KWARGS, **settings.EVAL_ENV_KWARGS}


def supervise(settings: Settings, env_name: str, launch: int) -> "Workers":
    """Workers with the control law of the settings alone, and nothing that a probe would find."""
    return Workers(settings, env_name, launch, Preprocessing.of(settings), give_up=lambda: False)


class Workers(Supervisor):
    """A supervisor of agents and an evaluator, whose control law can be changed once the simulator has been probed."""

    def __init__(
        self,
        settings: Settings,
        env_name: str,
        launch: int,
        preprocessing: Preprocessing,
        give_up: Callable[[], object],
    ) -> None:
        """They start when this is entered. `launch` counts the run's starts, so that a resume has new episodes."""
        self._env_name, self._launch, self._preprocessing = env_name, launch, preprocessing
        self._shipped_folder: Path | None = None
        self._pack(settings)
        self.names = [*map(agent_name, range(settings.agents)), EVALUATOR]
        recipes: dict[str, Recipe] = {name: functools.partial(self._recipe, name) for name in self.names}
        launcher = self._make_launcher()
        super().__init__(launcher, recipes, settings.AGENT_TIMEOUT, without_core=[EVALUATOR], give_up=give_up)

    def rebuild(self, settings: Settings, preprocessing: Preprocessing) -> None:
        """Makes each worker anew within its process. Jobs under way are waited for, and their results dropped."""
        self._preprocessing = preprocessing
        self._pack(settings)
        for name in self.names:
            self.send(name, _Rebuild(self._maker(name, replacements=0)))
        for name in self.names:
            self.wait_for(name)

    def _pack(self, s: Settings) -> None:
        """The user's objects travel in the sources. Workers' settings hold none, and only name CONTROLLER."""
        self._source = EnvSource.pack(self._env_name, s.ENV, s.ENV_KWARGS, s.CONTROLLER)
        self._evaluation_source = EnvSource.pack(self._env_name, s.ENV, evaluation_kwargs(s), s.CONTROLLER)
        name = name_of_callable(s.CONTROLLER) if callable(s.CONTROLLER) else s.CONTROLLER
        self._settings = dataclasses.replace(
            s, ENV=None, ENV_KWARGS={}, EVAL_ENV_KWARGS={}, ACTOR_NETWORK=None, CRITIC_NETWORK=None, CONTROLLER=name
        )

    def _make_launcher(self) -> Launcher:
        if self._settings.LAUNCHER != "ray":
            return InlineLauncher() if self._settings.LAUNCHER == "inline" else ProcessLauncher()
        from d4pg.runtime.cluster import RayLauncher

        self._shipped_folder = self._source.root()
        return RayLauncher(self._settings.RAY_ADDRESS, self._shipped_folder)

    def _recipe(self, name: str, replacements: int) -> Callable[[], Worker]:
        return functools.partial(_Rebuildable, self._maker(name, replacements))

    def _maker(self, name: str, replacements: int) -> Callable[[], Worker]:
        """A picklable function that makes the worker. Each launch and each replacement of an agent has new seeds."""
        s, source = self._settings, self._evaluation_source if name == EVALUATOR else self._source
        if self._shipped_folder:
            source = source.relative_to(self._shipped_folder)
        if name == EVALUATOR:
            return functools.partial(Evaluator, source, self._preprocessing, s.agents * s.envs_per_agent)
        index = self.names.index(name)
        seed = np.random.SeedSequence(s.RANDOM_SEED, spawn_key=(self._launch, index, replacements))
        return functools.partial(Agent, source, self._preprocessing, s, index, seed, algorithm(s.ALGO))


@dataclass(frozen=True)
class _Rebuild:
    """A job: close the worker, and put another in its place."""

    make_worker: Callable[[], Worker]


class _Rebuildable:
    """Passes every job but _Rebuild on to the worker that it holds. That saves starting another process."""

    def __init__(self, make_worker: Callable[[], Worker]) -> None:
        self._worker = make_worker()

    def run(self, job: Any, shared: Any) -> Work:
        return self._rebuild(job) if isinstance(job, _Rebuild) else self._worker.run(job, shared)

    def close(self) -> None:
        self._worker.close()

    def _rebuild(self, job: _Rebuild) -> Work:
        yield SET_UP_SECONDS
        self._worker.close()
        self._worker = job.make_worker()
