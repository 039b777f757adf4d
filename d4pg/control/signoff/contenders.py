"""Who is scored, on which simulator, and the worker processes that play their episodes."""

import contextlib
import dataclasses
import functools
import os
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeGuard

from d4pg.acting.evaluator import Evaluator
from d4pg.acting.jobs import Describe, Description, Episode, Evaluate
from d4pg.config.settings import Settings
from d4pg.config.values import check_values
from d4pg.console import progress_bar
from d4pg.envs import naming
from d4pg.envs.source import EnvSource
from d4pg.errors import Refusal
from d4pg.files import Json
from d4pg.machine import available_cores
from d4pg.policy.preprocessing import Preprocessing
from d4pg.policy.stored import StoredPolicy
from d4pg.runtime.processes import ProcessLauncher
from d4pg.runtime.supervisor import Lost, Recipe, Supervisor
from d4pg.storage.opening import Opened

_OF_THE_PLANT = ("ENV", "ENV_KWARGS", "TRACKING", "LIMITS", "MAX_EP_LENGTH")
_SETTINGS = (*_OF_THE_PLANT, "CONTROLLER", "NUM_AGENTS", "AGENT_TIMEOUT")
_MOST_DEFAULT_WORKERS, _MOST_WORKERS = 16, 128
PI = "PI"


@dataclass(frozen=True)
class Contender:
    """A policy or a controller, with the simulator that it plays."""

    name: str  # "policy", "other policy", "controller", "other controller" or "PI"
    source: EnvSource  # which also carries the controller, or the one that a residual policy corrects
    preprocessing: Preprocessing
    stored: StoredPolicy | None = None  # None for a controller
    description: str = ""  # the PI's gains, in words


def checked_settings(given: Json) -> Json:
    given = check_values(Settings, given)
    if others := given.keys() - set(_SETTINGS):
        raise Refusal(f"{', '.join(sorted(others))} cannot be set here. Evaluation takes {', '.join(_SETTINGS)}.")
    return given


def contenders(policy: object, against: object, given: Json, params: Json) -> list[Contender]:
    """The contender that `policy` names, and then its rival if there is one. Both play the first one's simulator.

    Args:
        policy, against: A policy file, a run's folder, a controller, "file.py:name" of one, or "pi".
        given: The settings of the command line, as `checked_settings` gives them.
        params: The train_params of a params file, for what a policy file cannot hold.
    """
    base = given.get("CONTROLLER") or params.get("CONTROLLER")  # which a policy trained with RESIDUAL corrects
    if _is_policy(policy):
        opened = Opened.of(policy)
        arguments = opened.objects_from(params) | given.get("ENV_KWARGS", {})
        source = opened.source(given.get("ENV") or opened.env_from(params), arguments, opened.base_controller(base))
        preprocessing = opened.preprocessing(given.get("MAX_EP_LENGTH"))
        limits = tuple((dict(preprocessing.limits or ()) | dict(given.get("LIMITS") or ())).items()) or None
        first = Contender("policy", source, dataclasses.replace(preprocessing, limits=limits), opened.stored)
    else:
        first = _controller(policy, "controller", *_plant_of(given, params))
    if against is None:
        return [first]
    other = "other " * (_is_policy(against) == _is_policy(policy) and first.name != PI)
    if _is_policy(against):
        return [first, _rival_policy(Opened.of(against), f"{other}policy", first, base)]
    # A controller acts at every simulator step, on raw observations. It takes only the length of the episodes, and
    # the steps in which they are counted, from the policy's preprocessing.
    tracking = given.get("TRACKING") or first.preprocessing.tracking or None  # None: as the simulator declares
    preprocessing = dataclasses.replace(first.preprocessing, tracking=tracking, pid=None)
    return [first, _controller(against, f"{other}controller", first.source, preprocessing)]


def _is_pi(named: object) -> bool:
    return isinstance(named, str) and named.strip().lower() == "pi"


def _is_policy(named: object) -> TypeGuard[str | os.PathLike[str]]:
    if isinstance(named, str):
        return not _is_pi(named) and (":" not in named or os.path.exists(named))
    return isinstance(named, os.PathLike)


def _plant_of(given: Json, params: Json) -> tuple[EnvSource, Preprocessing]:
    """The simulator for a controller that is scored with no policy to name one."""
    in_file = check_values(Settings, {name: params[name] for name in _OF_THE_PLANT if name in params})
    settings = in_file | given
    if settings.get("ENV") is None:
        raise Refusal("A controller does not name its simulator, as a policy file does. Give ENV=..., or --params.")
    arguments = in_file.get("ENV_KWARGS", {}) | params.get("EVAL_ENV_KWARGS", {}) | given.get("ENV_KWARGS", {})
    source = EnvSource.pack(naming.canonical_name(settings["ENV"]), settings["ENV"], arguments)
    length, tracking, limits = (settings.get(name) for name in ("MAX_EP_LENGTH", "TRACKING", "LIMITS"))
    return source, Preprocessing(max_episode_steps=length, tracking=tracking, limits=limits)


def _controller(named: object, name: str, source: EnvSource, preprocessing: Preprocessing) -> Contender:
    """A controller as a contender. The PI has no controller in its source until it has been tuned."""
    if _is_pi(named):
        return Contender(PI, source.with_controller(None), preprocessing)
    return Contender(name, source.with_controller(named), preprocessing)


def _rival_policy(opened: Opened, name: str, first: Contender, base: object) -> Contender:
    """A rival that keeps its own control law, but gets the first contender's limits and episode length."""
    ours, theirs = first.preprocessing, opened.preprocessing(None)
    steps = ours.max_episode_steps and max(1, round(ours.max_episode_steps * ours.action_repeat / theirs.action_repeat))
    preprocessing = dataclasses.replace(theirs, max_episode_steps=steps, limits=ours.limits)
    source = first.source.with_controller(opened.base_controller(base))
    return Contender(name, source, preprocessing, opened.stored)


class Workers:
    """Processes that play one contender's episodes."""

    def __init__(self, contender: Contender, supervisor: Supervisor, names: list[str]) -> None:
        self._stored, self._supervisor, self._names = contender.stored, supervisor, names
        self.description: Description = (supervisor.ask(Describe(), [names]) or [])[0]
        if self._stored:
            self._stored.refuse_unfit(self.description.task)

    @property
    def count(self) -> int:
        return len(self._names)

    def use_only_one(self) -> None:
        self._names = self._names[:1]

    def play(
        self, seeds: Sequence[int], plant: Json | None = None, traced: bool = False, may_crash: bool = False
    ) -> list[Episode]:
        """An episode for each seed, on the plant with the changes in `plant`.

        Each seed is a job of its own, so the result does not depend on how many workers there are. With `may_crash`,
        an episode that twice crashes the simulator counts as blown up, and so do those that were still to be played.
        """
        stored, supervisor = self._stored, self._supervisor
        space, discount = (stored.task.action_space, stored.discount) if stored else (None, 1.0)
        waiting = deque(Evaluate((seed,), space, discount, traced, plant or {}) for seed in seeds)
        played, crashes = dict[int, Episode](), Counter[int]()
        with progress_bar(total=len(seeds), unit="episode", leave=False) as bar:
            while len(played) < len(seeds):
                for name in self._names:
                    while waiting and supervisor.has_room(name, 2):
                        supervisor.send(name, waiting.popleft(), stored and stored.network)
                for event in supervisor.poll(0.1):
                    if isinstance(event, Lost):
                        waiting.extendleft(reversed(event.jobs))
                        if may_crash and event.jobs:
                            supervisor.forgive(event.name)
                            crashes.update(event.jobs[0].seeds)
                    else:
                        supervisor.forgive(event.name)
                        played[event.job.seeds[0]] = event.result.episodes[0]
                        bar.update()
                while waiting and max(crashes.values(), default=0) > 1:
                    played[waiting.pop().seeds[0]] = Episode(ending="non_finite")
        return [played[seed] for seed in seeds]


def worker_timeout(settings: Json) -> float:
    """The seconds of silence after which a worker is hung."""
    return settings.get("AGENT_TIMEOUT", Settings.AGENT_TIMEOUT)


@contextlib.contextmanager
def workers_for(contender: Contender, settings: Json, most: int) -> Iterator[Workers]:
    """Starts NUM_AGENTS workers, or one for each core, but no more than `most`."""
    count = min(settings.get("NUM_AGENTS") or min(available_cores(), _MOST_DEFAULT_WORKERS), most, _MOST_WORKERS)

    def recipe(index: int, replacements: int) -> Callable[[], Evaluator]:
        return functools.partial(Evaluator, contender.source, contender.preprocessing, index)

    recipes: dict[str, Recipe] = {f"worker {index}": functools.partial(recipe, index) for index in range(count)}
    with Supervisor(ProcessLauncher(), recipes, worker_timeout(settings)) as supervisor:
        yield Workers(contender, supervisor, list(recipes))
