"""Learning curves."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from d4pg.config.fields import rules
from d4pg.config.settings import Settings
from d4pg.console import warn
from d4pg.envs.naming import folder_name
from d4pg.errors import Refusal, require
from d4pg.files import atomic_write
from d4pg.tables import read_rows

_AXES = {"steps": ("env_steps", "Environment steps"), "seconds": ("seconds", "Seconds")}
_FORMATS = ("png", "svg", "pdf")
# Runs that differ only in these are repeats of one experiment.
_INCIDENTAL = {"ENV", "RANDOM_SEED", "RUN_DIR", "RESUME", "CKPT_FILE", "CKPT_DIR", "LOG_DIR", "PRINT_SUMMARY"}
# Okabe and Ito's, which stay distinct under colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_GRID_POINTS = 200
_MOST_PANELS = 24


@dataclass
class Run:
    env: str
    settings: dict[str, Any]
    x: np.ndarray
    returns: np.ndarray


def plot(folders: list[Path], output: Path, axis: str) -> None:
    kind = output.suffix.lower().lstrip(".")
    if kind not in _FORMATS:
        raise Refusal(f"--output must end in .png, .svg or .pdf, not {output.name!r}.")
    require("matplotlib", "Plotting", "plot")
    from matplotlib.figure import Figure

    by_env = defaultdict(list)
    for folder in _run_folders(folders):
        run = _read(folder, _AXES[axis][0])
        if len(run.x):
            by_env[run.env].append(run)
        else:
            warn(f"{folder} has no evaluation yet, and is left out.")
    if not by_env:
        raise Refusal("None of these runs has an evaluation yet. Let them train for longer.")
    if len(by_env) > _MOST_PANELS:
        raise Refusal(f"These runs are of {len(by_env)} environments. Plot at most {_MOST_PANELS} at once.")
    columns = min(3, len(by_env))
    rows = -(-len(by_env) // columns)
    figure = Figure(figsize=(4.6 * columns + 1, 3.6 * rows), layout="constrained")
    for position, (env, runs) in enumerate(by_env.items(), 1):
        _draw(figure.add_subplot(rows, columns, position), env, runs, _AXES[axis][1])
    with atomic_write(output) as file:
        figure.savefig(file, format=kind, dpi=200)
    print(f"Wrote {output}")


def _run_folders(folders: list[Path]) -> list[Path]:
    """A folder of runs stands for them all."""
    found = []
    for folder in folders:
        tables = [folder / "eval.csv"] if (folder / "eval.csv").is_file() else sorted(folder.glob("*/eval.csv"))
        if not tables:
            raise Refusal(f"{folder} has no eval.csv. Give the folders of runs, such as data/Pendulum-v1/D4PG_1.")
        found += [table.parent.resolve() for table in tables]
    return list(dict.fromkeys(found))


def _read(folder: Path, column: str) -> Run:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        points = np.array([(row[column], row["mean_return"]) for row in read_rows(folder / "eval.csv")], float)
        env = folder_name(config["ENV"])
    except Refusal:
        raise
    except (ValueError, LookupError, TypeError) as error:
        raise Refusal(f"The config.json or eval.csv in {folder} is damaged ({error}). Leave that run out.") from None
    points = points.reshape(-1, 2)
    settings = {name: config.get(name) for name in rules(Settings) if name not in _INCIDENTAL}
    return Run(env, settings, *points[np.argsort(points[:, 0])].T)


def grouped(runs: list[Run]) -> dict[str, list[Run]]:
    """Repeats together, under the settings that set them apart from other runs of their algorithm."""
    groups = defaultdict(list)
    for run in runs:
        kin = [other.settings for other in runs if other.settings["ALGO"] == run.settings["ALGO"]]
        differing = [name for name, value in run.settings.items() if any(other[name] != value for other in kin)]
        presets = {other["PRESET"] for other in kin}
        if len({json.dumps(other) for other in kin}) == len(presets) > 1:  # the preset says it all
            differing = ["PRESET"]
        groups[", ".join([run.settings["ALGO"], *(f"{name}={run.settings[name]}" for name in differing)])].append(run)
    return groups


def band(runs: list[Run]) -> tuple[np.ndarray, np.ndarray]:
    """Positions, and [3, positions] of the lowest, median and highest return, where every run has a value."""
    start, end = max(run.x[0] for run in runs), min(run.x[-1] for run in runs)
    grid = np.unique(np.concatenate([run.x for run in runs]))
    grid = grid[(grid >= start) & (grid <= end)] if start <= end else grid
    if len(grid) > _GRID_POINTS and len(runs) > 1:
        grid = np.linspace(grid[0], grid[-1], _GRID_POINTS)
    return grid, np.percentile([np.interp(grid, run.x, run.returns) for run in runs], (0, 50, 100), axis=0)


def _draw(axes: Any, env: str, runs: list[Run], x_label: str) -> None:
    from matplotlib.ticker import EngFormatter

    for index, (label, group) in enumerate(grouped(runs).items()):
        colour, dashes = COLOURS[index % len(COLOURS)], ("-", "--", ":")[index // len(COLOURS) % 3]
        x, (lowest, median, highest) = band(group)
        label += f" (median and range of {len(group)} runs)" if len(group) > 1 else ""
        axes.plot(x, median, dashes, color=colour, marker="o" * (len(x) == 1), label=label.replace("$", r"\$"))
        axes.fill_between(x, lowest, highest, color=colour, alpha=0.2, linewidth=0)
    axes.set(title=env, xlabel=x_label, ylabel="Mean evaluation return")
    axes.set_xlim(left=0)
    if x_label != "Seconds":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, fontsize="small")
