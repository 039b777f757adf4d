"""Putting each contender through the same episodes: on the nominal plant, on changed ones, and out to its margins."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from d4pg.acting.jobs import Episode
from d4pg.console import say, warn
from d4pg.control.signoff.contenders import (
    PI,
    Contender,
    Workers,
    checked_settings,
    contenders,
    worker_timeout,
    workers_for,
)
from d4pg.control.signoff.margins import Margins, Outcome, find_margins
from d4pg.envs.scenario import refuse_bad_plant
from d4pg.errors import Refusal
from d4pg.files import Json
from d4pg.policy.signals import untrained_inputs
from d4pg.policy.task import Task

_MOST_PLANTS = 200
_LONGEST_DEAD_TIME = 256  # simulator steps that the search for the margin tries
_CHECKED_EPISODES = 100  # whose inputs are compared with those of training
_IGNORES_SEED = (
    "The simulator ignores the seed of reset(), so one worker played all the episodes, lest any repeat. Until it takes "
    "that seed, scores cannot be reproduced, and a rival meets other episodes."
)


class NoPi(Refusal):
    """No PI could be tuned on the plant."""


@dataclass(frozen=True)
class Request:
    """What is to be played."""

    seeds: range
    plants: Sequence[Json] = ()  # the changes that --vary asks for
    margins: bool = False
    charted: bool = False  # for a report, which needs every nominal trace, and more plants than the margins do


@dataclass
class Side:
    """One side of a comparison: a contender, and the episodes that it played."""

    contender: Contender
    task: Task  # of the simulator, with the TRACKING and LIMITS that apply
    full_length: int  # an uncut episode's length in this contender's steps, as far as that is known
    nominal: list[Episode]
    varied: list[list[Episode]] = field(default_factory=list)  # for each of the request's plants
    margins: Margins | None = None
    notes: list[str] = field(default_factory=list)  # sentences that a reader of its scores should know


def plants_from(vary: Mapping[str, Any]) -> list[Json]:
    """Every combination of the values, such as those in `{"actuator_gain": [0.7, 1.3], "dead_time": [0, 2]}`."""
    for name, values in vary.items():
        if not (isinstance(values, list | tuple | range | np.ndarray) and len(values)):
            raise Refusal(f'Give the values of {name} as a list, as in --vary "{name}=[1,2]", not {values!r:.60}.')
    if (count := math.prod(map(len, vary.values()))) > _MOST_PLANTS:
        raise Refusal(f"--vary asks for {count:,} plants, and the limit is {_MOST_PLANTS}. Give fewer values.")
    lists = [values.tolist() if isinstance(values, np.ndarray) else values for values in vary.values()]
    plants = [dict(zip(vary, values, strict=True)) for values in itertools.product(*lists)] if vary else []
    for plant in plants:
        refuse_bad_plant(plant)
    return plants


def run_trial(policy: object, against: object, request: Request, given: Json, params: Json) -> list[Side]:
    """Plays `policy` and then its rival, if there is one. The arguments are as for `contenders`."""
    settings, sides = checked_settings(given), []
    # The PI is tuned first, so that a plant on which it cannot be is refused at once.
    for contender in [_tuned(each, settings) for each in contenders(policy, against, settings, params)]:
        with workers_for(contender, settings, len(request.seeds)) as workers:
            sides.append(_play(contender, workers, request, settings))
        # The rival gets the same control figures, whatever TRACKING it was trained with.
        settings = settings | {"TRACKING": sides[0].task.preprocessing.tracking}
    for note in dict.fromkeys(note for side in sides for note in side.notes):
        warn(note)
    return sides


def _tuned(contender: Contender, settings: Json) -> Contender:
    """Tunes the PI contender's loops on the nominal plant. Any other contender is returned as it is."""
    if contender.name != PI:
        return contender
    from d4pg.control.tuning import tuned_pi

    try:
        pi = tuned_pi(contender.source, contender.preprocessing, timeout=worker_timeout(settings))
    except Refusal as refusal:
        raise NoPi(str(refusal)) from None
    say(str(pi))
    return dataclasses.replace(contender, source=contender.source.with_controller(pi), description=str(pi))


def _play(contender: Contender, workers: Workers, request: Request, settings: Json) -> Side:
    """Plays one contender on the nominal plant, then on the varied plants and to its margins if those are asked for."""
    task, seeds = workers.description.task, request.seeds
    tracking = settings.get("TRACKING") or task.preprocessing.tracking or workers.description.declared_tracking
    task = task.with_preprocessing(tracking=tracking, pid=None)  # for the figures: the workers keep the policy's law
    for plant in request.plants:
        refuse_bad_plant(plant, task.actions)
    if request.margins and task.actions.choices:
        raise Refusal(f"--margins needs continuous actions, and these are {task.action_space}. Remove it.")
    traced = len(seeds) if request.charted or task.tracked else _CHECKED_EPISODES

    def play(plant: Json) -> list[Episode]:
        return workers.play(seeds[:traced], plant, traced=True) + workers.play(seeds[traced:], plant)

    nominal, notes = play({}), []
    if _workers_repeat_each_other(nominal, workers, seeds):
        workers.use_only_one()
        nominal, notes = play({}), [_IGNORES_SEED]
    declared = math.ceil((workers.description.time_limit or 0) / task.preprocessing.action_repeat)
    limit = min(filter(None, (declared, task.preprocessing.max_episode_steps)), default=0)
    side = Side(contender, task, max(limit, *(episode.steps for episode in nominal)), nominal)
    side.varied = [play(plant) for plant in request.plants]
    side.margins = _margins(side, workers, request) if request.margins else None
    side.notes = [*notes, *_blown_up(side), *_too_short(side, settings), *_untrained(side)]
    side.notes += workers.description.outdated_limits(settings.get("LIMITS"))
    side.notes += task.period_warnings(contender.stored.task) if contender.stored else []
    return side


def _margins(side: Side, workers: Workers, request: Request) -> Margins:
    """Searches for the gain and dead-time margins, by playing the same seeds on changed plants."""
    # A cost is minus the return. Where rewards are positive, it is the shortfall from a good reward at every step.
    rewards = np.concatenate([episode.rewards for episode in side.nominal if episode.rewards is not None])
    good_reward = max(0.0, np.quantile(rewards, 0.9), rewards.mean()) if len(rewards) else 0.0
    good_return = good_reward * len(rewards) / len(side.nominal)
    nominal_trips = sum(bool(episode.tripped) for episode in side.nominal)

    def outcome(episodes: list[Episode]) -> Outcome:
        if any(episode.failed for episode in episodes):
            return Outcome(math.inf, safe=False)
        broken = any(limit.broken for episode in episodes for limit in episode.limits.values())
        tripped = sum(bool(episode.tripped) for episode in episodes) > nominal_trips
        cost = float(good_return - np.mean([episode.total_reward for episode in episodes]))
        return Outcome(cost, safe=not (broken or tripped))

    def play(plant: Json) -> Outcome:
        return outcome(workers.play(request.seeds, plant, may_crash=True))  # instability may crash the simulator

    half_an_episode = max(episode.steps for episode in side.nominal) * side.task.preprocessing.action_repeat // 2
    margins = find_margins(play, outcome(side.nominal), max(1, min(half_an_episode, _LONGEST_DEAD_TIME)))
    if request.charted:
        margins.fill_in(play)
    return margins


def _blown_up(side: Side) -> list[str]:
    episodes = list(itertools.chain(side.nominal, *side.varied))
    if not (count := sum(episode.failed for episode in episodes)):
        return []
    return [
        f"{count} of the {side.contender.name}'s {len(episodes)} episodes blew up: they gave a number that is not "
        "finite. Each counts as a failure, and as no better than the worst whole episode."
    ]


def _too_short(side: Side, settings: Json) -> list[str]:
    longest = max((episode.steps for episode in side.nominal if episode.ending == "time_limit"), default=0)
    if not (settings.get("MAX_EP_LENGTH") and 0 < longest < (side.task.preprocessing.max_episode_steps or 0)):
        return []
    return [
        f"MAX_EP_LENGTH can only shorten episodes, and the simulator ends them itself after {longest:,} steps. For "
        "longer ones, set its own argument in ENV_KWARGS: max_episode_steps for a Gymnasium id, duration for a Loop."
    ]


def _workers_repeat_each_other(episodes: list[Episode], workers: Workers, seeds: range) -> bool:
    """Equal episodes are natural where there are few starting states, but not where the seed is ignored."""
    outcomes = [(episode.start, episode.total_reward) for episode in episodes]
    if workers.count == 1 or len(set(outcomes)) == len(outcomes):
        return False
    (again,) = workers.play(seeds[:1])
    return (again.start, again.total_reward) != outcomes[0]


def _untrained(side: Side) -> list[str]:
    stored, episodes = side.contender.stored, itertools.chain(side.nominal, *side.varied)
    observations = [episode.trace.observations for episode in episodes if episode.trace and len(episode.trace.rewards)]
    if stored is None or not observations:
        return []
    extremes = [extreme for each in observations for extreme in (each.min(0), each.max(0))]
    return untrained_inputs(stored, np.array(extremes))
