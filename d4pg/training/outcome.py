"""How a run ended: result.json, and the closing lines on the console."""

import os
import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path

from d4pg.console import say
from d4pg.files import write_json
from d4pg.storage.folder import RESULT, RunFolder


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
