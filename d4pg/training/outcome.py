"""How a run ended: its findings, result.json, and the closing lines on the console.

A finding says what went wrong and what to try, and a healthy run has none. Returns are only ever compared by their
differences, so no finding depends on the reward's units or on a constant added to it. The exception is `ends_early`,
which is about just that constant.
"""

import math
import os
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from d4pg.console import say, warn
from d4pg.files import write_json
from d4pg.storage.folder import RESULT, RunFolder
from d4pg.storage.tables import Row

_OUTLIERS_IN_FULL = 5
_LATEST = 3  # evaluations, whose median stands for the end of the run


@dataclass
class History:
    """What the findings need beside eval.csv. A checkpoint stores it."""

    untrained_returns: list[float] = field(default_factory=list)
    best_returns: list[float] = field(default_factory=list)  # on the same episodes, unless those were drawn anew
    controllers_return: float | None = None
    outliers: int = 0
    first_outlier: str = ""
    training_returns: list[float] = field(default_factory=list)  # of the latest whole training episodes
    longest_episode: int = 0  # in steps
    best_row: Row = field(default_factory=dict)  # the best policy's scores
    last_blew_up: bool = False  # most episodes of the latest evaluation were not finite, so it has no row

    def add_outliers(self, warnings: list[str]) -> None:
        for text in warnings:
            self.outliers += 1
            self.first_outlier = self.first_outlier or text
            if self.outliers <= _OUTLIERS_IN_FULL:
                warn(text)


Check = Callable[[list[Row], History], str | None]  # from the rows of eval.csv to a finding's text


def findings(rows: list[Row], history: History, more_checks: dict[str, Check]) -> list[dict[str, str]]:
    """The `kind` and the `text` of each finding, gravest first. `rows` are those of eval.csv."""
    checks = {"runaway": _runaway} | (more_checks | _CHECKS if rows else {}) | {"outliers": _outliers}
    return [{"kind": kind, "text": text} for kind, check in checks.items() if (text := check(rows, history))]


def at_the_end(rows: list[Row], column: str) -> float:
    """A column's median over the last evaluations. A short run's earlier policies say nothing about its last."""
    return float(np.median([row.get(column, 0) for row in rows[-min(_LATEST, 1 + len(rows) // 5) :]]))


def _spread(returns: list[float], history: History) -> float:
    """How much returns vary by chance. Where every evaluation episode is the same, exploration shows it."""
    return float(np.std(returns if len(set(returns)) > 1 else history.training_returns or [0]))


def _error_of_mean(values: np.ndarray | list[float]) -> float:
    return float(np.std(values) / math.sqrt(len(values)))


def _runaway(rows: list[Row], history: History) -> str | None:
    if history.last_blew_up:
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


def _greedy_stuck(rows: list[Row], history: History) -> str | None:
    sampled, greedy = history.training_returns, history.best_returns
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


def _no_progress(rows: list[Row], history: History) -> str | None:
    before, after = np.array(history.untrained_returns), np.array(history.best_returns)
    stopped_tripping = rows[-1].get("tripped", 1) == 0 and any(row.get("tripped") for row in rows)
    if not (len(before) and len(after)) or stopped_tripping:  # which lowers the return where tripping pays
        return None
    gain = after.mean() - before.mean()
    if len(before) == len(after):  # episode by episode, so that easy and hard ones do not hide the gain
        is_clear = np.mean(after > before) >= 0.8 or gain > 2.5 * _error_of_mean(after - before)
    else:
        is_clear = gain > 2.5 * math.hypot(_error_of_mean(before), _error_of_mean(after))
    if is_clear and gain > 0.05 * _spread(history.untrained_returns, history):
        return None
    return (
        f"The best return, {after.mean():.4g}, is no clear gain on the untrained policy's {before.mean():.4g}. Run "
        "`d4pg check`, train for longer, or add a reward that shows progress."
    )


def _below_controller(rows: list[Row], history: History) -> str | None:
    controllers = history.controllers_return
    if controllers is None or not history.best_returns or np.mean(history.best_returns) >= controllers:
        return None
    return (
        f"The best return, {np.mean(history.best_returns):.4g}, is below the controller's {controllers:.4g}. "
        "Train for longer, set RESIDUAL, or show the policy what the controller remembers (TRACKING, MEMORY)."
    )


def _ends_early(rows: list[Row], history: History) -> str | None:
    if (share := at_the_end(rows, "tripped")) < 0.5:
        return None
    return (
        f"{share:.0%} of episodes end early, which pays, since every reward is a cost. Charge more for ending than "
        "the rest of the episode would cost, or add a constant to each step's reward."
    )


def _saturation(rows: list[Row], history: History) -> str | None:
    if (share := at_the_end(rows, "saturated")) < 0.9:
        return None
    return (
        f"Actions are at their bounds {share:.0%} of the time. Check that the actuators are strong enough, or charge "
        "for effort."
    )


def _overestimation(rows: list[Row], history: History) -> str | None:
    predicted, realised = at_the_end(rows, "predicted_value"), at_the_end(rows, "realised_value")
    learnt = np.ptp([row.get("realised_value", 0) for row in rows])
    if len(rows) < 5 or predicted - realised <= max(learnt, 3 * _spread(history.best_returns, history)):
        return None
    if _greedy_stuck(rows, history):  # the critic values the sampled policy, which does earn more
        return None
    return f"The critic expects {predicted:.4g} where the policy earns {realised:.4g}. Lower the learning rates."


def _last_below_best(rows: list[Row], history: History) -> str | None:
    if not (returns := history.best_returns):
        return None
    best, last = float(np.mean(returns)), rows[-1]["mean_return"]
    first = np.mean(history.untrained_returns or [min(row["mean_return"] for row in rows)])
    error = math.hypot(_error_of_mean(returns), rows[-1].get("std_return", 0) / math.sqrt(len(returns)))
    is_clear = best - last > max(0.25 * (best - first), 2 * error, _spread(returns, history))
    # On an unstable plant, both the untrained policy's costs and one lost episode's dwarf everything else.
    is_vast = len(set(returns)) > 1 and best - last > 1000 * np.std(returns)
    if not (is_clear or is_vast):
        return None
    return (
        f"The last policy's return, {last:.4g}, is far below the best, {best:.4g}. Use best.npz, or lower the "
        "learning rates."
    )


def _outliers(rows: list[Row], history: History) -> str | None:
    if not history.outliers:
        return None
    return (
        f"The simulator gave outliers {history.outliers:,} time(s): look at its solver. First, {history.first_outlier}"
    )


CHECKS_OF_CHOICES: dict[str, Check] = {"greedy_stuck": _greedy_stuck}  # for tasks with discrete actions
_CHECKS: dict[str, Check] = {
    "no_progress": _no_progress,
    "below_controller": _below_controller,
    "ends_early": _ends_early,
    "saturation": _saturation,
    "overestimation": _overestimation,
    "last_below_best": _last_below_best,
}


@dataclass(frozen=True)
class Result:
    """What `train` returns: the run's folder, and the fields of its result.json. Counts are totals across resumes."""

    run_dir: Path
    status: str  # "finished", "target_reached", "interrupted" or "failed"
    env_steps: int
    updates: int
    episodes: int
    seconds: float
    best_return: float | None
    agent_restarts: int
    replay_size: int
    discount: float | None = None
    findings: list[dict[str, str]] = field(default_factory=list, hash=False)
    error: str | None = None  # why it failed

    def write(self) -> None:
        write_json(self.run_dir / RESULT, {name: value for name, value in vars(self).items() if name != "run_dir"})


def print_summary(result: Result, folder: RunFolder, spent_budget: str | None) -> None:
    """The totals, the findings, and the commands that the user may want next.

    `spent_budget` is the limit that a resumed run had reached before this launch began, as "NAME=value".
    """
    best = "" if result.best_return is None else f" Best return: {result.best_return:.6g}."
    outcome = result.status.replace("_", " ").capitalize()
    if spent_budget:
        say(f"Nothing was trained: {spent_budget} counts all launches together, and was spent. Raise it to go on.")
        outcome = "Unchanged"
    say(f"{outcome} after {result.env_steps:,} steps, {result.updates:,} updates and {result.seconds:,.0f} s.{best}")
    for finding in result.findings:
        say(f"Finding: {finding['text']}")
    say(f"The run is in {short_path(folder.path)}")
    run_dir = shlex.quote(f"RUN_DIR={short_path(folder.path)}")
    has_trained = folder.last.exists()
    if folder.logs and has_trained:
        say(f"  Curves:   tensorboard --logdir {shlex.quote(short_path(folder.logs))}")
    if has_trained:
        say(f"  Watch it: {'python play.py' if Path(sys.argv[0]).name == 'train.py' else 'd4pg play'} {run_dir}")
    if result.status in ("interrupted", "failed") and has_trained:
        say(f"  Continue: add RESUME=True {run_dir}")


def short_path(path: Path) -> str:
    """Relative to the current folder, if it lies within it."""
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
