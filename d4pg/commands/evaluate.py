"""`d4pg evaluate`: scoring a policy or a controller, alone or against a rival."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from d4pg.control.signoff.scores import Scores, scores_of
from d4pg.control.signoff.tables import overall_table, tracking_table, varied_table
from d4pg.control.signoff.trial import Request, Side, plants_from, run_trial
from d4pg.control.signoff.verdict import verdict
from d4pg.errors import Refusal
from d4pg.runtime.processes import leave_if_imported_by_worker

_MOST_EPISODES = 1_000_000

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
) -> Scores:
    """Scores a policy or a controller without noise, and returns the fields of `d4pg evaluate --json`.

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
    request = Request(seeds_for(episodes, seed), plants_from(vary or {}), margins)
    return scores_of(run_trial(policy, against, request, settings, {}), request)


def seeds_for(episodes: int, seed: int) -> range:
    whole = all(isinstance(number, int | np.integer) for number in (episodes, seed))
    if not (whole and 0 < episodes <= _MOST_EPISODES and 0 <= seed <= 2**31):
        raise Refusal(f"--episodes must be from 1 to {_MOST_EPISODES:,}, and --seed from 0 to {2**31:,}.")
    return range(seed, seed + episodes)


def in_words(sides: Sequence[Side], scores: Scores) -> str:
    """What the command prints without --json."""
    parts: list[object] = [f"{scores.episodes} episodes from seed {scores.seed}, with 95% intervals:"]
    parts.append(overall_table(sides, scores))
    if "tracking" in scores:
        parts.append(tracking_table(sides, scores))
    if "varied" in scores:
        parts.append(varied_table(sides, scores))
    return "\n\n".join(map(str, [*parts, verdict(sides, scores).sentence]))
