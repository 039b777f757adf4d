"""From played episodes to the fields of `d4pg evaluate --json`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from d4pg.acting.evaluator import summarise
from d4pg.acting.jobs import Episode, Trace
from d4pg.control.signoff.control_figures import Response, control_figures, sensor_noise
from d4pg.control.signoff.playing import Assessment, PlantResult, Request
from d4pg.files import Json
from d4pg.policy.spaces import Composite
from d4pg.policy.task import Task
from d4pg.policy.tracking import TrackedSignal


class Scorecard(dict):
    """The fields of `d4pg evaluate --json`, as items and as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"These scores have no {name!r}. They have {', '.join(self)}.")
        return self[name]


def scores_of(both: Sequence[Assessment], request: Request) -> Scorecard:
    """The first candidate's scores, with its rival's under `against`."""
    scores = _compare(both, [each.nominal for each in both], request.seeds[0])
    for each, fields in zip(both, with_rival(scores), strict=True):
        fields["warnings"] = each.notes
        if margins := each.margins:
            fields["margins"] = Scorecard(gain=margins.gain and list(margins.gain), dead_time=margins.dead_time)
    for plant, *results in zip(request.plants, *(each.varied for each in both), strict=True):
        scores.setdefault("varied", []).append(Scorecard(plant | _compare(both, results, scores.seed), plant=plant))
    return scores


def with_rival(scores: Scorecard) -> list[Scorecard]:
    return [scores, scores.against] if "against" in scores else [scores]


def half_width(samples: Sequence[float]) -> float | None:
    """Half the width of the mean's 95% interval, by Student's t. None for a single sample."""
    from scipy.special import stdtrit

    count = len(samples)
    return float(stdtrit(count - 1, 0.975) * np.std(samples, ddof=1) / math.sqrt(count)) if count > 1 else None


def counted_returns(both: Sequence[Assessment], results: Sequence[PlantResult]) -> list[list[float]]:
    """Each candidate's returns, where an episode that blew up gains nothing by the costs that it did not live to pay.

    It goes on paying at its own rate to the end, and counts as no better than the worst whole episode of either.
    """
    whole = (episode.total_reward for result in results for episode in result.episodes if not episode.failed)
    worst = min(whole, default=math.inf)
    # The two may differ in ACTION_REPEAT, so they share a length only in simulator steps.
    full_length = max(each.full_length * each.task.preprocessing.action_repeat for each in both)

    def counted(episode: Episode, task: Task) -> float:
        if not episode.failed:
            return episode.total_reward
        paid_steps = max(1, episode.steps - 1) * task.preprocessing.action_repeat
        return min(episode.total_reward, episode.total_reward * full_length / paid_steps, worst)

    pairs = zip(both, results, strict=True)
    return [[counted(episode, each.task) for episode in result.episodes] for each, result in pairs]


def _compare(both: Sequence[Assessment], results: Sequence[PlantResult], seed: int) -> Scorecard:
    returns = counted_returns(both, results)
    first, *rivals = (_scores(results[index], returns[index], each.task, seed) for index, each in enumerate(both))
    if not rivals:
        return first
    gaps = np.subtract(returns[0], returns[1]).tolist()
    return Scorecard(first, against=rivals[0], difference=Scorecard(mean=float(np.mean(gaps)), ci95=half_width(gaps)))


def _scores(result: PlantResult, returns: list[float], task: Task, seed: int) -> Scorecard:
    episodes = result.episodes
    spread = float(np.std(returns, ddof=1)) if len(returns) > 1 else 0.0
    scores = Scorecard(mean=float(np.mean(returns)), std=spread, ci95=half_width(returns), episodes=len(returns))
    scores.update({"seed": int(seed), "min": min(returns), "max": max(returns), "action_change": 0.0})
    means = summarise(episodes)
    scores.update({name: mean for name, mean in means.items() if name != "return" and not name.startswith("limits/")})
    scores["non_finite"] = float(np.mean([episode.failed for episode in episodes]))
    scores["info"] = {name.removeprefix("info/"): mean for name, mean in means.items() if name.startswith("info/")}
    scores["info"] |= {"is_success": means["success_rate"]} if "success_rate" in means else {}
    if result.test and not task.actions.choices:
        scores["stable"] = result.stable
    traces = [each.trace for each in episodes if each.trace and len(each.trace.rewards)]
    held = [each for each in result.test.held.values() if len(each)] if result.test else []
    for signal in task.tracked:
        key = signal.name if isinstance(task.observation_space, Composite) else str(signal.measurement)
        noise = min((sensor_noise(each[:, signal.measurement]) for each in held), default=0.0)
        figures, unsettled = control_figures([_response(each, signal, noise) for each in traces], task.period or 1)
        scores.setdefault("tracking", Scorecard())[key] = _nested(figures)
        scores.setdefault("unsettled", Scorecard())[key] = unsettled
    if limited := dict.fromkeys(name for episode in episodes for name in episode.limits):
        fields = ("violated", "worst")
        scores["limits"] = _nested({name: {key: means[f"limits/{name}/{key}"] for key in fields} for name in limited})
    return scores


def _response(trace: Trace, signal: TrackedSignal, held_noise: float) -> Response:
    """A signal's true values if the simulator gives them, and else its measurements with their noise."""
    measured, set_point = trace.observations[:, [signal.measurement, signal.set_point]].astype(float).T
    disturbances = trace.info.get("disturbances")
    true = trace.info.get(f"true/{signal.name}")
    if true is None or np.isnan(true).any() or len(true) < 2:
        # A plant that runs away or rings when it is held would overstate the noise.
        return Response(measured, set_point, disturbances, min(held_noise, sensor_noise(measured)))
    # An info comes after its step, so the first value is known only as it was measured.
    starts_at_rest = abs(measured[0] - set_point[0]) <= 5 * np.std(measured[1:] - true[:-1])
    return Response(np.r_[set_point[0] if starts_at_rest else measured[0], true[:-1]], set_point, disturbances)


def _nested(fields: Json) -> Scorecard:
    return Scorecard({name: _nested(value) if isinstance(value, dict) else value for name, value in fields.items()})
