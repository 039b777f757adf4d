"""What went wrong in a run, with what to try. A healthy run has no findings.

Returns are only ever compared by their differences, so no finding depends on the reward's units or on a constant
added to it. The exception is `ends_early`, which is about just that constant.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from d4pg.console import warn
from d4pg.storage.tables import Row

_OUTLIERS_IN_FULL = 5
_LATEST = 3  # evaluations, whose median stands for the end of the run
_CHATTER = 0.03  # wasted travel per step, in half ranges
_OVER_BUDGET = 1.5  # training steers the travel to its budget, so a little more is no fault


@dataclass
class Evidence:
    """What the findings need beside eval.csv. A checkpoint stores it."""

    untrained_returns: list[float] = field(default_factory=list)
    best_returns: list[float] = field(default_factory=list)  # on the same episodes, unless those were drawn anew
    controllers_return: float | None = None
    outliers: int = 0
    first_outlier: str = ""
    training_returns: list[float] = field(default_factory=list)  # of the latest whole training episodes
    longest_episode: int = 0  # in steps
    travel_budget: float | None = None  # in half ranges per step
    best_violated: float = 0.0  # the share of the best policy's episodes that broke a limit
    last_blew_up: bool = False  # most episodes of the latest evaluation were not finite, so it has no row

    def add_outliers(self, warnings: list[str]) -> None:
        for text in warnings:
            self.outliers += 1
            self.first_outlier = self.first_outlier or text
            if self.outliers <= _OUTLIERS_IN_FULL:
                warn(text)


def findings(rows: list[Row], evidence: Evidence) -> list[dict[str, str]]:
    """The `kind` and the `text` of each finding, gravest first. `rows` are those of eval.csv."""
    checks = _CHECKS if rows else {"runaway": _runaway, "outliers": _outliers}
    return [{"kind": kind, "text": text} for kind, check in checks.items() if (text := check(rows, evidence))]


def _at_the_end(rows: list[Row], column: str) -> float:
    """A column's median over the last evaluations. A short run's earlier policies say nothing about its last."""
    return float(np.median([row.get(column, 0) for row in rows[-min(_LATEST, 1 + len(rows) // 5) :]]))


def _spread(returns: list[float], evidence: Evidence) -> float:
    """How much returns vary by chance. Where every evaluation episode is the same, exploration shows it."""
    return float(np.std(returns if len(set(returns)) > 1 else evidence.training_returns or [0]))


def _error_of_mean(values: np.ndarray | list[float]) -> float:
    return float(np.std(values) / math.sqrt(len(values)))


def _runaway(rows: list[Row], evidence: Evidence) -> str | None:
    if evidence.last_blew_up:
        symptom = "in most episodes, to numbers that are not finite"
    elif rows and (share := rows[-1].get("runaway", 0)):
        symptom = (
            f"in {share:.0%} of episodes: the cost grows to over 100 times its first value, and does not come back"
        )
    else:
        return None
    return (
        f"The last policy lets the plant run away {symptom}. Do not deploy it. Train for longer, start from a "
        "CONTROLLER that holds the plant, or check that the actuators are strong enough."
    )


def _limits_broken(rows: list[Row], evidence: Evidence) -> str | None:
    if not evidence.best_violated:
        return None
    return (
        f"Even the best policy breaks a limit in {evidence.best_violated:.0%} of episodes. Train for longer, and check "
        "that the policy sees the limited signal and that the limit can be kept from every start."
    )


def _greedy_stuck(rows: list[Row], evidence: Evidence) -> str | None:
    sampled, greedy = evidence.training_returns, evidence.best_returns
    if len(sampled) < 10 or not greedy:
        return None
    gap, error = np.mean(sampled) - np.mean(greedy), math.hypot(_error_of_mean(sampled), _error_of_mean(greedy))
    if gap <= max(3 * error, 2 * np.std(sampled)):
        return None
    return (
        f"Training episodes, whose actions are sampled, earn {np.mean(sampled):.4g}, but the best evaluation, which "
        f"always takes the likeliest action, earns {np.mean(greedy):.4g}. The policy probably gets stuck between "
        "states that look alike. Let it tell them apart (MEMORY, FRAME_STACK), or play it with ACTION_MODE=sample."
    )


def _no_progress(rows: list[Row], evidence: Evidence) -> str | None:
    before, after = np.array(evidence.untrained_returns), np.array(evidence.best_returns)
    stopped_tripping = rows[-1].get("tripped", 1) == 0 and any(row.get("tripped") for row in rows)
    if not (len(before) and len(after)) or stopped_tripping:  # which lowers the return where tripping pays
        return None
    gain = after.mean() - before.mean()
    if len(before) == len(after):  # episode by episode, so that easy and hard ones do not hide the gain
        is_clear = np.mean(after > before) >= 0.8 or gain > 2.5 * _error_of_mean(after - before)
    else:
        is_clear = gain > 2.5 * math.hypot(_error_of_mean(before), _error_of_mean(after))
    if is_clear and gain > 0.05 * _spread(evidence.untrained_returns, evidence):
        return None
    return (
        f"The best return, {after.mean():.4g}, is no clear gain on the untrained policy's {before.mean():.4g}. Run "
        "`d4pg check`, train for longer, or add a reward that shows progress."
    )


def _below_controller(rows: list[Row], evidence: Evidence) -> str | None:
    controllers = evidence.controllers_return
    if controllers is None or not evidence.best_returns or np.mean(evidence.best_returns) >= controllers:
        return None
    return (
        f"The best return, {np.mean(evidence.best_returns):.4g}, is below the controller's {controllers:.4g}. "
        "Train for longer, set RESIDUAL, or show the policy what the controller remembers (TRACKING, MEMORY)."
    )


def _ends_early(rows: list[Row], evidence: Evidence) -> str | None:
    if (share := _at_the_end(rows, "tripped")) < 0.5:
        return None
    return (
        f"{share:.0%} of episodes end early, which pays, since every reward is a cost. Charge more for ending than "
        "the rest of the episode would cost, or add a constant to each step's reward."
    )


def _chatter(rows: list[Row], evidence: Evidence) -> str | None:
    """A budget says how much travel is wanted. Without one, only travel that goes nowhere counts."""
    travel, budget = _at_the_end(rows, "action_change"), evidence.travel_budget
    if budget and travel > _OVER_BUDGET * budget:
        return (
            f"The last policy moves its actuators {travel:.3g} half ranges a step, {travel / budget:.1f} times the "
            "budget (MAX_TRAVEL). Use best.npz, train for longer, or set MAX_ACTION_CHANGE."
        )
    if not budget and (wasted := _at_the_end(rows, "chatter")) > _CHATTER:
        return (
            f"An actuator moves back and forth by {wasted / 2:.1%} of its range a step, far more than the task needs. "
            "Set MAX_TRAVEL or MAX_ACTION_CHANGE, or for a loop with a set-point, TRACKING."
        )
    return None


def _saturation(rows: list[Row], evidence: Evidence) -> str | None:
    if (share := _at_the_end(rows, "saturated")) < 0.9:
        return None
    return (
        f"Actions are at their bounds {share:.0%} of the time. Check that the actuators are strong enough, or charge "
        "for effort."
    )


def _overestimation(rows: list[Row], evidence: Evidence) -> str | None:
    predicted, realised = _at_the_end(rows, "predicted_value"), _at_the_end(rows, "realised_value")
    learnt = np.ptp([row.get("realised_value", 0) for row in rows])
    if len(rows) < 5 or predicted - realised <= max(learnt, 3 * _spread(evidence.best_returns, evidence)):
        return None
    if _greedy_stuck(rows, evidence):  # the critic values the sampled policy, which does earn more
        return None
    return f"The critic expects {predicted:.4g} where the policy earns {realised:.4g}. Lower the learning rates."


def _last_below_best(rows: list[Row], evidence: Evidence) -> str | None:
    if not (returns := evidence.best_returns):
        return None
    best, last = float(np.mean(returns)), rows[-1]["mean_return"]
    first = np.mean(evidence.untrained_returns or [min(row["mean_return"] for row in rows)])
    error = math.hypot(_error_of_mean(returns), rows[-1].get("std_return", 0) / math.sqrt(len(returns)))
    is_clear = best - last > max(0.25 * (best - first), 2 * error, _spread(returns, evidence))
    # On an unstable plant, both the untrained policy's costs and one lost episode's dwarf everything else.
    is_vast = len(set(returns)) > 1 and best - last > 1000 * np.std(returns)
    if not (is_clear or is_vast):
        return None
    return (
        f"The last policy's return, {last:.4g}, is far below the best, {best:.4g}. Use best.npz, or lower the "
        "learning rates."
    )


def _outliers(rows: list[Row], evidence: Evidence) -> str | None:
    if not evidence.outliers:
        return None
    return (
        f"The simulator gave outliers {evidence.outliers:,} time(s): look at its solver. First, "
        f"{evidence.first_outlier}"
    )


_CHECKS: dict[str, Callable[[list[Row], Evidence], str | None]] = {
    "runaway": _runaway,
    "limits_broken": _limits_broken,
    "greedy_stuck": _greedy_stuck,
    "no_progress": _no_progress,
    "below_controller": _below_controller,
    "ends_early": _ends_early,
    "chatter": _chatter,
    "saturation": _saturation,
    "overestimation": _overestimation,
    "last_below_best": _last_below_best,
    "outliers": _outliers,
}
