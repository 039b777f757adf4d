"""Putting a policy and its rival through the same episodes: on the nominal plant, on others, and out to the margins."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import numpy as np

from d4pg.acting.evaluator import Evaluator
from d4pg.acting.jobs import Describe, Description, Episode, Evaluate
from d4pg.config.settings import Settings
from d4pg.config.values import check_values
from d4pg.console import progress_bar, say, warn
from d4pg.control.signoff.margins import (
    DEAD_TIMES_TO_WATCH,
    USUAL_DEAD_TIME_ERROR,
    Experiment,
    Margins,
    Performance,
    Signals,
    StabilityTest,
    find_margins,
)
from d4pg.envs import naming
from d4pg.envs.simulator import Scenario, refuse_bad_plant
from d4pg.envs.source import EnvSource
from d4pg.errors import Refusal
from d4pg.files import Json
from d4pg.machine import available_cores
from d4pg.policy.deployed import untrained_inputs
from d4pg.policy.preprocessing import Preprocessing
from d4pg.policy.stored import StoredPolicy
from d4pg.policy.task import Task
from d4pg.runtime.supervisor import Supervisor, local_workers
from d4pg.storage.opening import Opened

PI = "PI"
_OF_THE_PLANT = ("ENV", "ENV_KWARGS", "TRACKING", "LIMITS", "MAX_EP_LENGTH")
_SETTINGS = (*_OF_THE_PLANT, "CONTROLLER", "NUM_AGENTS", "AGENT_TIMEOUT")
_DEFAULT_WORKERS = 16  # or one for each core, if that is fewer
_LONGEST_DEAD_TIME = 256  # simulator steps that the search for the margin tries
_CHECKED_EPISODES = 100  # whose inputs are compared with those of training
_TESTED_EPISODES = 3  # for stability, however many are scored


class NoPi(Refusal):
    """No PI could be tuned on the plant."""


@dataclass(frozen=True)
class Request:
    """What is to be played."""

    seeds: range
    plants: Sequence[Json] = ()  # the changes that --vary asks for
    margins: bool = False
    charted: bool = False  # for a report, which needs every nominal trace, and more plants than the margins do


@dataclass(frozen=True)
class Candidate:
    """A policy or a controller, with the simulator that it plays."""

    name: str  # "policy", "other policy", "controller", "other controller" or "PI"
    source: EnvSource  # which also carries the controller, or the one that a residual policy corrects
    preprocessing: Preprocessing
    stored: StoredPolicy | None = None  # None for a controller
    description: str = ""  # the PI's gains, in words
    warnings: Sequence[str] = ()  # where the PI's tuning fell short


@dataclass
class PlantResult:
    """What a candidate did on one plant. A loop's stability is tested if it has TRACKING, and for its margins."""

    episodes: list[Episode]
    test: StabilityTest | None = None
    stable: bool | None = None  # None if it was not tested, or the test could not tell


@dataclass
class Assessment:
    """A candidate, and all that it played."""

    candidate: Candidate
    task: Task  # of the simulator, with the TRACKING and LIMITS that apply
    full_length: int  # an uncut episode's length in this candidate's steps, as far as that is known
    nominal: PlantResult
    varied: list[PlantResult] = field(default_factory=list)  # for each of the request's plants
    margins: Margins | None = None
    notes: list[str] = field(default_factory=list)  # sentences that a reader of its scores should know


def assess(policy: object, against: object, request: Request, given: Json, params: Json) -> list[Assessment]:
    """Plays `policy` and then its rival, if there is one.

    Args:
        policy, against: A policy file, a run's folder, a controller, "file.py:name" of one, or "pi".
        given: The settings of the command line.
        params: The train_params of a params file, for what a policy file cannot hold.
    """
    settings = check_values(Settings, given)
    if others := settings.keys() - set(_SETTINGS):
        raise Refusal(f"{', '.join(sorted(others))} cannot be set here. Evaluation takes {', '.join(_SETTINGS)}.")
    both = []
    # The PI is tuned first, so that a plant on which it cannot be is refused at once.
    for candidate in [_tuned(each, settings) for each in _candidates(policy, against, settings, params)]:
        with player_for(candidate, settings, len(request.seeds)) as player:
            both.append(_assess(player, request, settings))
        # The rival gets the same control figures, whatever TRACKING it was trained with.
        settings = settings | {"TRACKING": both[0].task.preprocessing.tracking}
    for note in dict.fromkeys(note for each in both for note in each.notes):
        warn(note)
    return both


def _candidates(policy: object, against: object, given: Json, params: Json) -> list[Candidate]:
    """What `policy` names, and then its rival if there is one. Both play the first one's simulator."""
    base = given.get("CONTROLLER") or params.get("CONTROLLER")  # which a policy trained with RESIDUAL corrects
    if _is_policy(policy):
        opened = Opened.of(policy)
        arguments = opened.objects_from(params) | given.get("ENV_KWARGS", {})
        source = opened.source(given.get("ENV") or opened.env_from(params), arguments, opened.base_controller(base))
        preprocessing = opened.preprocessing(given.get("MAX_EP_LENGTH"))
        limits = tuple((dict(preprocessing.limits or ()) | dict(given.get("LIMITS") or ())).items()) or None
        first = Candidate("policy", source, dataclasses.replace(preprocessing, limits=limits), opened.stored)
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


def _controller(named: object, name: str, source: EnvSource, preprocessing: Preprocessing) -> Candidate:
    """A controller as a candidate. The PI has no controller in its source until it has been tuned."""
    if _is_pi(named):
        return Candidate(PI, source.with_controller(None), preprocessing)
    return Candidate(name, source.with_controller(named), preprocessing)


def _rival_policy(opened: Opened, name: str, first: Candidate, base: object) -> Candidate:
    """A rival that keeps its own control law, but gets the first candidate's limits and episode length."""
    ours, theirs = first.preprocessing, opened.preprocessing(None)
    steps = ours.max_episode_steps and max(1, round(ours.max_episode_steps * ours.action_repeat / theirs.action_repeat))
    preprocessing = dataclasses.replace(theirs, max_episode_steps=steps, limits=ours.limits)
    source = first.source.with_controller(opened.base_controller(base))
    return Candidate(name, source, preprocessing, opened.stored)


def _tuned(candidate: Candidate, settings: Json) -> Candidate:
    """Tunes the PI's loops on the nominal plant. Any other candidate is returned as it is."""
    if candidate.name != PI:
        return candidate
    from d4pg.control.pi import tuned_pi

    try:
        timeout = settings.get("AGENT_TIMEOUT", Settings.AGENT_TIMEOUT)
        pi = tuned_pi(candidate.source, candidate.preprocessing, timeout=timeout)
    except Refusal as refusal:
        raise NoPi(str(refusal)) from None
    gains = str(dataclasses.replace(pi, warnings=[]))
    say(gains)
    source = candidate.source.with_controller(pi)
    return dataclasses.replace(candidate, source=source, description=gains, warnings=pi.warnings)


class Player:
    """Has the workers of these `names` play one candidate's episodes."""

    def __init__(self, candidate: Candidate, workers: Supervisor, names: list[str]) -> None:
        self.candidate = candidate
        self.names = names
        self._workers = workers
        self.description: Description = workers.run_jobs([Describe()])[0]
        if candidate.stored:
            candidate.stored.refuse_unfit(self.description.task)
        self._action_space = candidate.stored.task.action_space if candidate.stored else None

    def play(self, seeds: Sequence[int], plant: Json, traced: Container[int], may_crash: bool = False) -> list[Episode]:
        """An episode for each seed, on the plant with the changes in `plant`. Those of the `traced` seeds have a Trace.

        Each seed is a job of its own, so the result does not depend on how many workers there are. With `may_crash`,
        an episode that twice crashes the simulator counts as blown up, and so do those that were still to be played.
        """
        jobs = [Evaluate((seed,), self._action_space, traced=seed in traced, plant=plant) for seed in seeds]
        with progress_bar(total=len(jobs), unit="episode", leave=False) as bar:
            results = self._run(jobs, may_crash=may_crash, on_done=bar.update)
        return [result.episodes[0] if result else Episode(ending="non_finite") for result in results]

    def test_stability(self, seeds: range, plant: Json, episodes: list[Episode]) -> PlantResult:
        """Tests the episodes in which the actuators moved most, and makes up their number with further seeds."""
        by_travel = sorted(seeds, key=lambda seed: -(episodes[seed - seeds.start].action_change or 0))
        chosen = [*by_travel, *range(seeds.stop, seeds.stop + _TESTED_EPISODES)][:_TESTED_EPISODES]

        def run(experiments: list[Experiment]) -> list[Signals]:
            return [
                each or Signals(np.zeros((0, 0)), np.zeros((0, 0))) for each in self._run(experiments, may_crash=True)
            ]

        test = StabilityTest(run, [Experiment(Scenario(seed, plant), self._action_space) for seed in chosen])
        return PlantResult(episodes, test, None if self.description.task.actions.choices else test.comes_to_rest({}))

    def _run(self, jobs: Sequence[object], **options: Any) -> list[Any]:
        stored = self.candidate.stored
        return self._workers.run_jobs(jobs, stored and stored.network, self.names, **options)


@contextlib.contextmanager
def player_for(candidate: Candidate, settings: Json, most: int) -> Iterator[Player]:
    """Starts NUM_AGENTS workers, or one for each core, but no more than `most`."""
    count = min(settings.get("NUM_AGENTS") or min(available_cores(), _DEFAULT_WORKERS), most)
    evaluator = functools.partial(Evaluator, candidate.source, candidate.preprocessing)
    makers = {f"worker {index}": functools.partial(evaluator, index) for index in range(count)}
    with local_workers(makers, settings.get("AGENT_TIMEOUT", Settings.AGENT_TIMEOUT)) as workers:
        yield Player(candidate, workers, list(makers))


def _assess(player: Player, request: Request, settings: Json) -> Assessment:
    """Plays one candidate on the nominal plant, then on the varied plants and to its margins if those are asked for."""
    description = player.description
    seeds = request.seeds
    tracking = settings.get("TRACKING") or description.task.preprocessing.tracking or description.declared_tracking
    task = description.task.with_preprocessing(tracking=tracking, pid=None)  # the workers keep the policy's law
    for plant in request.plants:
        refuse_bad_plant(plant, task.actions)
    if request.margins and task.actions.choices:
        raise Refusal(f"--margins needs continuous actions, and these are {task.action_space}. Remove it.")
    traced = seeds if request.charted or task.tracked else seeds[:_CHECKED_EPISODES]

    def tested(plant: Json, episodes: list[Episode]) -> PlantResult:
        return (
            player.test_stability(seeds, plant, episodes) if task.tracked or request.margins else PlantResult(episodes)
        )

    episodes = player.play(seeds, {}, traced)
    notes = list(player.candidate.warnings)
    if _workers_repeat_each_other(episodes, player, seeds):
        player.names = player.names[:1]
        episodes = player.play(seeds, {}, traced)
        notes.append(
            "The simulator ignores the seed of reset(), so one worker played all the episodes, lest any repeat. Until "
            "it takes that seed, scores cannot be reproduced, and a rival meets other episodes."
        )
    declared = math.ceil((description.time_limit or 0) / task.preprocessing.action_repeat)
    limit = min(filter(None, (declared, task.preprocessing.max_episode_steps)), default=0)
    full_length = max(limit, *(episode.steps for episode in episodes))
    found = Assessment(player.candidate, task, full_length, tested({}, episodes))
    found.varied = [tested(plant, player.play(seeds, plant, traced)) for plant in request.plants]
    found.margins = _margins(found, player, request) if request.margins else None
    found.notes = [*notes, *_doubts(found, settings), *description.outdated_limits(settings.get("LIMITS"))]
    return found


def _workers_repeat_each_other(episodes: list[Episode], player: Player, seeds: range) -> bool:
    """Equal episodes are natural where there are few starting states, but not where the seed is ignored."""
    outcomes = [(episode.start, episode.total_reward) for episode in episodes]
    if len(player.names) == 1 or len(set(outcomes)) == len(outcomes):
        return False
    (again,) = player.play(seeds[:1], {}, traced=())
    return (again.start, again.total_reward) != outcomes[0]


def _margins(found: Assessment, player: Player, request: Request) -> Margins:
    """Searches for the gain and dead-time margins, by playing the same seeds on changed plants."""
    nominal, test = found.nominal.episodes, found.nominal.test
    assert test is not None
    # A cost is minus the return. Where rewards are positive, it is the shortfall from a good reward at every step.
    rewards = np.concatenate([episode.rewards for episode in nominal if episode.rewards is not None])
    good_reward = max(0.0, np.quantile(rewards, 0.9), rewards.mean()) if len(rewards) else 0.0
    good_return = good_reward * len(rewards) / len(nominal)
    nominal_trips = sum(bool(episode.tripped) for episode in nominal)

    def performance(episodes: list[Episode], stable: bool | None) -> Performance:
        if any(episode.failed for episode in episodes):
            return Performance(math.inf, safe=False)
        broken = any(limit.broken for episode in episodes for limit in episode.limits.values())
        tripped = sum(bool(episode.tripped) for episode in episodes) > nominal_trips
        cost = float(good_return - np.mean([episode.total_reward for episode in episodes]))
        return Performance(cost, safe=bool(stable) and not (broken or tripped))

    def play(change: Json) -> Performance:
        episodes = player.play(request.seeds, change, test.held, may_crash=True)  # instability may crash the simulator
        traces = {seed: episode.trace for seed, episode in zip(request.seeds, episodes, strict=True) if episode.trace}
        actions = {seed: found.task.actions.from_numbers(trace.actions) for seed, trace in traces.items()}
        return performance(episodes, test.comes_to_rest(change, actions))

    steps = max(episode.steps for episode in nominal) * found.task.preprocessing.action_repeat
    longest_dead_time = max(USUAL_DEAD_TIME_ERROR, min(steps // DEAD_TIMES_TO_WATCH, _LONGEST_DEAD_TIME))
    margins = find_margins(play, performance(nominal, found.nominal.stable), longest_dead_time)
    if request.charted:
        margins.fill_in(play)
    return margins


def _doubts(found: Assessment, settings: Json) -> Iterator[str]:
    """A sentence for each thing that makes the scores doubtful."""
    name = found.candidate.name
    test = found.nominal.test
    episodes = [episode for result in (found.nominal, *found.varied) for episode in result.episodes]
    if count := sum(episode.failed for episode in episodes):
        yield (
            f"{count} of the {name}'s {len(episodes)} episodes blew up: they gave a number that is not finite. Each "
            "counts as a failure, and as no better than the worst whole episode."
        )
    elif test and test.unstable_seed is not None:
        yield f"The {name} does not come to rest in the episode whose seed is {test.unstable_seed}."
    elif test and found.nominal.stable is None and not found.task.actions.choices:
        yield (
            f"The {name}'s stability could not be shown, so it has no margins. That needs episodes that follow the "
            "seed of reset(), and that leave the loop time to settle with its actuators off their bounds."
        )
    longest = max((episode.steps for episode in found.nominal.episodes if episode.ending == "time_limit"), default=0)
    if settings.get("MAX_EP_LENGTH") and 0 < longest < (found.task.preprocessing.max_episode_steps or 0):
        yield (
            f"MAX_EP_LENGTH can only shorten episodes, and the simulator ends them itself after {longest:,} steps. For "
            "longer ones, set its argument in ENV_KWARGS: max_episode_steps for a Gymnasium id, duration for a Loop."
        )
    if stored := found.candidate.stored:
        seen = [episode.trace.observations for episode in episodes if episode.trace and len(episode.trace.rewards)]
        if extremes := [extreme for each in seen for extreme in (each.min(0), each.max(0))]:
            yield from untrained_inputs(stored, np.array(extremes))
        yield from found.task.period_warnings(stored.task)
