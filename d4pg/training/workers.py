"""Setting up a run's agents and its evaluator."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np

from d4pg.acting.agent import Agent
from d4pg.acting.evaluator import Evaluator
from d4pg.algorithms.builtin import BUILT_IN, algorithm
from d4pg.config.settings import Settings
from d4pg.envs.source import EnvSource
from d4pg.files import Json
from d4pg.policy.preprocessing import Preprocessing
from d4pg.runtime.contract import InlineLauncher, Launcher, Worker
from d4pg.runtime.processes import ProcessLauncher
from d4pg.runtime.supervisor import Recipe, Supervisor
from d4pg.training.plan import Plan, as_json
from d4pg.training.resuming import CODE_SETTINGS
from d4pg.user_code import find_callable

EVALUATOR = "the evaluator"


def agent_name(index: int) -> str:
    return f"agent {index}"


def evaluation_kwargs(settings: Settings) -> dict:
    """The simulator's arguments in the evaluator."""
    return {**settings.ENV_KWARGS, **settings.EVAL_ENV_KWARGS}


class RunWorkers(Supervisor):
    """A supervisor of a run's agents and its evaluator. They start when it is entered.

    Args:
        launch: Counts the run's starts, so that a resume has new episodes.
        give_up: Once this returns true, no more workers are started or waited for.
    """

    def __init__(
        self, plan: Plan, preprocessing: Preprocessing, launch: int = 0, give_up: Callable[[], object] = lambda: False
    ) -> None:
        s, name = plan.settings, plan.env_name
        self._preprocessing = preprocessing
        self._launch = launch
        self._monitors = plan.monitors
        # The user's objects travel in the sources. The workers' settings hold only their names.
        parts = {"EXPLORATION": find_callable(s.EXPLORATION, "EXPLORATION")} if s.EXPLORATION else {}
        self._algorithm = algorithm(s.ALGO) if s.ALGO in BUILT_IN else None
        if self._algorithm is None:
            parts["ALGO"] = find_callable(s.ALGO, "ALGO")
        self._source = EnvSource.pack(name, s.ENV, s.ENV_KWARGS, plan.controller, parts=parts or None)
        self._evaluation_source = EnvSource.pack(name, s.ENV, evaluation_kwargs(s), plan.controller)
        stored = as_json(s, name)
        named: Json = {
            own: tuple(stored[own]) if isinstance(stored[own], list) else stored[own] for own in CODE_SETTINGS
        }
        self._settings = dataclasses.replace(s, ENV=None, ENV_KWARGS={}, EVAL_ENV_KWARGS={}, **named)
        self._shipped_folder: Path | None = None
        self.names = [*map(agent_name, range(s.agents)), EVALUATOR]
        recipes: dict[str, Recipe] = {name: functools.partial(self._maker, name) for name in self.names}
        super().__init__(self._make_launcher(), recipes, s.AGENT_TIMEOUT, without_core=[EVALUATOR], give_up=give_up)

    def _make_launcher(self) -> Launcher:
        if self._settings.LAUNCHER != "ray":
            return InlineLauncher() if self._settings.LAUNCHER == "inline" else ProcessLauncher()
        from d4pg.runtime.cluster import RayLauncher

        self._shipped_folder = self._source.root()
        return RayLauncher(self._settings.RAY_ADDRESS, self._shipped_folder)

    def _maker(self, name: str, replacements: int) -> Callable[[], Worker]:
        """A picklable function that makes the worker. Each launch and each replacement of an agent has new seeds."""
        s, source = self._settings, self._evaluation_source if name == EVALUATOR else self._source
        if self._shipped_folder:
            source = source.relative_to(self._shipped_folder)
        if name == EVALUATOR:
            return functools.partial(Evaluator, source, self._preprocessing, s.agents * s.envs_per_agent)
        index = self.names.index(name)
        seed = np.random.SeedSequence(s.RANDOM_SEED, spawn_key=(self._launch, index, replacements))
        return functools.partial(Agent, source, self._preprocessing, s, index, seed, self._algorithm, self._monitors)
