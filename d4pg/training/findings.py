"""A run's verdict: a line for each thing that went wrong, with what to try. A healthy run has none."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from d4pg.console import warn
from d4pg.runs.tables import Row

_OUTLIERS_IN_FULL = 5
_LATEST = 3  # evaluations, whose median stands for the end of the run


@dataclass
class Evidence:
    """What the verdict needs beside eval.csv."""

    untrained_returns: list[float] = field(default_factory=list)
    best_returns: list[float] = field(default_factory=list)
    controllers_return: float | None = None
    outliers: int = 0
    first_outlier: str = ""

    def add_outliers(self, warnings: list[str]) -> None:
        for text in warnings:
            self.outliers += 1
            self.first_outlier = self.first_outlier or text
            if self.outliers <= _OUTLIERS_IN_FULL:
                warn(text)


def _latest(rows: list[Row], column: str) -> float:
    """Early policies say nothing about the last, so a short run has only its last row."""
    return float(np.median([row.get(column, 0) for row in rows[-min(_LATEST, 1 + len(rows) // 5) :]]))


def _no_progress(rows: list[Row], seen: Evidence) -> str | None:
    before, after = np.array(seen.untrained_returns), np.array(seen.best_returns)
    if not (len(before) and len(after)) or (
        rows[-1].get("tripped", 1) == 0 and any(row.get("tripped") for row in rows)
    ):
        return None
    gain, error = after.mean() - before.mean(), math.sqrt(before.var() / len(before) + after.var() / len(after))
    throughout = len(before) == len(after) and np.mean(after > before) >= 0.8
    if gain > 0.05 * min(abs(before.mean()), before.std() or math.inf) and (throughout or gain > 3 * error):
        return None
    return (
        f"The best return, {after.mean():.4g}, is no clear gain on the untrained policy's {before.mean():.4g}. Run "
        "`d4pg check`, train for longer, or add a reward that shows progress."
    )


def _below_controller(rows: list[Row], seen: Evidence) -> str | None:
    if (
        seen.controllers_return is None
        or not seen.best_returns
        or np.mean(seen.best_returns) >= seen.controllers_return
    ):
        return None
    return (
        f"The best return, {np.mean(seen.best_returns):.4g}, is below the controller's {seen.controllers_return:.4g}. "
        "Train for longer, set RESIDUAL, or show the policy what the controller remembers (FRAME_STACK)."
    )


def _ends_early(rows: list[Row], seen: Evidence) -> str | None:
    if (share := _latest(rows, "tripped")) < 0.5:
        return None
    return (
        f"{share:.0%} of episodes end early, which pays, since every reward is a cost. Charge more for ending than "
        "the rest of the episode would cost, or add a constant to each step's reward."
    )


def _chatter(rows: list[Row], seen: Evidence) -> str | None:
    if (share := _latest(rows, "reversals")) < 0.3:
        return None
    return (
        f"An action swings back and forth at {share:.0%} of steps while the plant barely moves. Set SMOOTHNESS to "
        "16 or more, set MAX_ACTION_CHANGE, or charge for it in the reward."
    )


def _saturation(rows: list[Row], seen: Evidence) -> str | None:
    if (share := _latest(rows, "saturated")) < 0.9:
        return None
    return (
        f"Actions are at their bounds {share:.0%} of the time. Check that the actuators are strong enough, or charge "
        "for effort."
    )


def _outliers(rows: list[Row], seen: Evidence) -> str | None:
    if not seen.outliers:
        return None
    return f"The simulator gave outliers {seen.outliers:,} time(s): look at its solver. First, {seen.first_outlier}"


def _overestimation(rows: list[Row], seen: Evidence) -> str | None:
    predicted, realised = _latest(rows, "predicted_value"), _latest(rows, "realised_value")
    scale = max(abs(realised), np.ptp([row.get("realised_value", 0) for row in rows]), rows[-1].get("std_return", 0))
    if len(rows) < 5 or predicted - realised <= scale:
        return None
    return (
        f"The critic expects {predicted:.4g} where the policy earns {realised:.4g}. Lower the learning rates, or with "
        'D4PG try PRESET="cautious".'
    )


def _last_below_best(rows: list[Row], seen: Evidence) -> str | None:
    if not seen.best_returns:
        return None
    best, last = float(np.mean(seen.best_returns)), rows[-1]["mean_return"]
    start = np.mean(seen.untrained_returns) if seen.untrained_returns else min(row["mean_return"] for row in rows)
    error = math.sqrt((np.var(seen.best_returns) + rows[-1].get("std_return", 0) ** 2) / len(seen.best_returns))
    if best - last <= max(0.25 * (best - start), 2 * error, 0.1 * abs(best)):
        return None
    return (
        f"The last policy's return, {last:.4g}, is far below the best, {best:.4g}. Use best.npz, or lower the "
        "learning rates."
    )


_CHECKS: list[Callable[[list[Row], Evidence], str | None]] = [
    *(_no_progress, _below_controller, _ends_early, _chatter, _saturation, _overestimation, _last_below_best),
    _outliers,
]


def findings(rows: list[Row], seen: Evidence) -> list[dict[str, str]]:
    """`rows` are eval.csv's."""
    texts = {check.__name__.lstrip("_"): check(rows, seen) for check in (_CHECKS if rows else [_outliers])}
    return [{"kind": kind, "text": text} for kind, text in texts.items() if text]
