"""`d4pg evaluate`: scoring a policy or a controller, alone or against a rival."""

import itertools
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from d4pg.control.signoff import summary
from d4pg.control.signoff.playing import Request, assess
from d4pg.control.signoff.scores import Scorecard, scores_of
from d4pg.envs.simulator import refuse_bad_plant
from d4pg.errors import Refusal
from d4pg.files import Json
from d4pg.runtime.processes import leave_if_imported_by_worker

_MOST_EPISODES = 1_000_000
_MOST_PLANTS = 200

PolicyOrController = Callable[..., Any] | str | os.PathLike[str]


def evaluate(
    policy: PolicyOrController,
    episodes: int = 100,
    seed: int = 0,
    against: PolicyOrController | None = None,
    *,
    vary: Mapping[str, Sequence[Any]] | None = None,
    margins: bool = False,
    **settings: Any,
) -> Scorecard:
    """Scorecard a policy or a controller without noise, and returns the fields of `d4pg evaluate --json`.

    Args:
        policy: A policy file, or a run's folder for its best policy. With ENV, also a controller or "pi".
        episodes, seed: The episodes have the seeds `seed`, `seed + 1`, and so on.
        against: A rival of any of those kinds, which plays the same episodes.
        vary: Lists of values for "actuator_gain", "dead_time" or the simulator's arguments. Each combination is scored.
        margins: Whether to find how much gain and dead time the loop tolerates.
        settings: ENV, ENV_KWARGS, TRACKING, LIMITS, MAX_EP_LENGTH, NUM_AGENTS, AGENT_TIMEOUT, and for a policy that
            was trained with RESIDUAL, its CONTROLLER.
    """
    leave_if_imported_by_worker()
    request = request_for(episodes, seed, vary or {}, margins)
    return scores_of(assess(policy, against, request, settings, {}), request)


def seeds_for(episodes: int, seed: int) -> range:
    whole = all(isinstance(number, int | np.integer) for number in (episodes, seed))
    if not (whole and 0 < episodes <= _MOST_EPISODES and 0 <= seed <= 2**31):
        raise Refusal(f"--episodes must be from 1 to {_MOST_EPISODES:,}, and --seed from 0 to {2**31:,}.")
    return range(seed, seed + episodes)


def request_for(episodes: int, seed: int, vary: Mapping[str, Any], margins: bool) -> Request:
    """Checks the options. Every combination of the values in `vary`, such as `{"dead_time": [0, 2]}`, is a plant."""
    for name, values in vary.items():
        if not (isinstance(values, list | tuple | range | np.ndarray) and len(values)):
            raise Refusal(f'Give the values of {name} as a list, as in --vary "{name}=[1,2]", not {values!r:.60}.')
    if (count := math.prod(map(len, vary.values()))) > _MOST_PLANTS:
        raise Refusal(f"--vary asks for {count:,} plants, and the limit is {_MOST_PLANTS}. Give fewer values.")
    lists = [values.tolist() if isinstance(values, np.ndarray) else values for values in vary.values()]
    plants = [dict(zip(vary, values, strict=True)) for values in itertools.product(*lists)] if vary else []
    for plant in plants:
        refuse_bad_plant(plant)
    return Request(seeds_for(episodes, seed), plants, margins)


def print_scores(policy: object, against: object, request: Request, given: Json, params: Json, as_json: bool) -> None:
    """The command itself. The other arguments are as for `assess`."""
    both = assess(policy, against, request, given, params)
    scores = scores_of(both, request)
    if as_json:
        print(json.dumps(scores, default=repr))
        return
    parts: list[object] = [f"{scores.episodes} episodes from seed {scores.seed}, with 95% intervals:"]
    parts.append(summary.overall_table(both, scores))
    if "tracking" in scores:
        parts.append(summary.tracking_table(both, scores))
    if "varied" in scores:
        parts.append(summary.varied_table(both, scores))
    print(*parts, summary.verdict(both, scores).sentence, sep="\n\n")
