"""From played episodes to the fields of `d4pg evaluate --json`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from d4pg.acting.episodes import summarise
from d4pg.acting.jobs import Episode
from d4pg.control.signoff.control_figures import Response, control_figures, unsettled_share
from d4pg.control.signoff.trial import Request, Side
from d4pg.files import Json
from d4pg.policy.spaces import Composite
from d4pg.policy.task import Task


class Scores(dict):
    """The fields of `d4pg evaluate --json`, as items and as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"These scores have no {name!r}. They have {', '.join(self)}.")
        return self[name]


def scores_of(sides: Sequence[Side], request: Request) -> Scores:
    """The first side's scores, with the second's under `against`."""
    scores = _compare(sides, [side.nominal for side in sides], request.seeds[0])
    for side, fields in zip(sides, each_side(scores), strict=True):
        fields["warnings"] = side.notes
        if side.margins:
            fields["margins"] = Scores(side.margins.to_json())
    if request.plants:
        rows = [_compare(sides, played, scores.seed) for played in zip(*(side.varied for side in sides), strict=True)]
        scores["varied"] = [Scores(plant | row, plant=plant) for plant, row in zip(request.plants, rows, strict=True)]
    return scores


def each_side(scores: Scores) -> list[Scores]:
    return [scores, scores.against] if "against" in scores else [scores]


def half_width(samples: Sequence[float]) -> float | None:
    """Half the width of the mean's 95% interval, by Student's t. None for a single sample."""
    from scipy.special import stdtrit

    count = len(samples)
    return float(stdtrit(count - 1, 0.975) * np.std(samples, ddof=1) / math.sqrt(count)) if count > 1 else None


def counted_returns(sides: Sequence[Side], played: Sequence[list[Episode]]) -> list[list[float]]:
    """Each side's returns, where an episode that blew up gains nothing by the costs that it did not live to pay.

    It goes on paying at its own rate to the end, and counts as no better than the worst whole episode of any side.
    """
    worst = min((each.total_reward for episodes in played for each in episodes if not each.failed), default=math.inf)
    # Sides may differ in ACTION_REPEAT, so they share a length only in simulator steps.
    full_length = max(side.full_length * side.task.preprocessing.action_repeat for side in sides)

    def counted(episode: Episode, side: Side) -> float:
        if not episode.failed:
            return episode.total_reward
        paid_steps = max(1, episode.steps - 1) * side.task.preprocessing.action_repeat
        return min(episode.total_reward, episode.total_reward * full_length / paid_steps, worst)

    return [[counted(episode, side) for episode in episodes] for side, episodes in zip(sides, played, strict=True)]


def _compare(sides: Sequence[Side], played: Sequence[list[Episode]], seed: int) -> Scores:
    returns = counted_returns(sides, played)
    first, *rivals = (_scores(played[index], returns[index], side.task, seed) for index, side in enumerate(sides))
    if not rivals:
        return first
    gaps = np.subtract(returns[0], returns[1]).tolist()
    return Scores(first, against=rivals[0], difference=Scores(mean=float(np.mean(gaps)), ci95=half_width(gaps)))


def _scores(episodes: list[Episode], returns: list[float], task: Task, seed: int) -> Scores:
    spread = float(np.std(returns, ddof=1)) if len(returns) > 1 else 0.0
    scores = Scores(mean=float(np.mean(returns)), std=spread, ci95=half_width(returns), episodes=len(returns))
    scores.update({"seed": int(seed), "min": min(returns), "max": max(returns), "action_change": 0.0})
    means = summarise(episodes)
    scores.update({name: mean for name, mean in means.items() if name != "return" and not name.startswith("limits/")})
    scores["non_finite"] = float(np.mean([episode.failed for episode in episodes]))
    scores["info"] = {name.removeprefix("info/"): mean for name, mean in means.items() if name.startswith("info/")}
    scores["info"] |= {"is_success": means["success_rate"]} if "success_rate" in means else {}
    if responses := _responses(episodes, task):
        step = task.period or 1
        scores["tracking"] = _nested({name: control_figures(each, step) for name, each in responses.items()})
        scores["unsettled"] = Scores({name: unsettled_share(each) for name, each in responses.items()})
    if limited := dict.fromkeys(name for episode in episodes for name in episode.limits):
        fields = ("violated", "worst")
        scores["limits"] = _nested({name: {key: means[f"limits/{name}/{key}"] for key in fields} for name in limited})
    return scores


def _responses(episodes: list[Episode], task: Task) -> dict[str, list[Response]]:
    """Each tracked signal's response in each episode, under its key in a Dict or its index in a flat observation."""
    traces = [each.trace for each in episodes if each.trace and len(each.trace.rewards)]
    has_keys, responses = isinstance(task.observation_space, Composite), {}
    for signal in task.tracked:
        responses[signal.name if has_keys else str(signal.measurement)] = [
            Response(
                trace.observations[:, signal.measurement].astype(float),
                trace.observations[:, signal.set_point].astype(float),
                trace.info.get("disturbances"),
            )
            for trace in traces
        ]
    return responses


def _nested(fields: Json) -> Scores:
    return Scores({name: _nested(value) if isinstance(value, dict) else value for name, value in fields.items()})
