"""`d4pg plot`: learning curves, and the look that all charts share."""

import json
import textwrap
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from d4pg.config.fields import rules
from d4pg.config.settings import Settings
from d4pg.console import warn
from d4pg.envs.naming import folder_name
from d4pg.errors import Refusal
from d4pg.files import Json, atomic_write
from d4pg.storage.folder import CONFIG, EVALUATIONS
from d4pg.storage.tables import read_rows

_AXES = {"steps": ("env_steps", "Environment steps"), "seconds": ("seconds", "Seconds")}
_FORMATS = ("png", "svg", "pdf")
# Runs that differ only in these are repeats of one experiment.
_INCIDENTAL = {"ENV", "RANDOM_SEED", "RUN_DIR", "RESUME", "CKPT_FILE", "CKPT_DIR", "LOG_DIR", "PRINT_SUMMARY"}
# Okabe and Ito's, which stay distinct under colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_GRID_POINTS = 200
_MOST_PANELS = 24
_LEGEND_WIDTH, _LONGEST_LABEL = 52, 300  # characters


@dataclass
class Run:
    """One run's learning curve."""

    env: str
    settings: Json
    x: np.ndarray  # steps or seconds, rising
    returns: np.ndarray
    controllers_return: float | None


def plot(folders: list[Path], output: Path, axis: str) -> None:
    """Writes a panel for each environment among the runs. `axis` is "steps" or "seconds"."""
    kind = output.suffix.lower().lstrip(".")
    if kind not in _FORMATS:
        raise Refusal(f"--output must end in .png, .svg or .pdf, not {output.name!r}.")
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
    # Each legend has room of its own under its panel, so that it neither covers the curves nor is cut off.
    legend_lines = max(
        sum(_label(*group).count("\n") + 1.4 for group in grouped(runs).items()) for runs in by_env.values()
    )
    heights = (3.6, 0.17 * legend_lines + 0.35)
    figure = Figure(figsize=(5.4 * columns, sum(heights) * rows), layout="constrained")
    grid = figure.add_gridspec(2 * rows, columns, height_ratios=heights * rows)
    for position, (env, runs) in enumerate(by_env.items()):
        axes, below = (figure.add_subplot(grid[position // columns * 2 + part, position % columns]) for part in (0, 1))
        _draw(axes, env, runs, _AXES[axis][1])
        below.axis("off")
        below.legend(
            *axes.get_legend_handles_labels(), loc="upper left", frameon=False, fontsize="small", borderaxespad=0
        )
    with atomic_write(output) as file:
        figure.savefig(file, format=kind, dpi=200)
    print(f"Wrote {output}")


def _run_folders(folders: list[Path]) -> list[Path]:
    """The runs' folders, where a folder that holds runs stands for all of them."""
    found = []
    for folder in folders:
        tables = [folder / EVALUATIONS] if (folder / EVALUATIONS).is_file() else sorted(folder.glob(f"*/{EVALUATIONS}"))
        if not tables:
            raise Refusal(f"{folder} has no eval.csv. Give the folders of runs, such as data/Pendulum-v1/D4PG_1.")
        found += [table.parent.resolve() for table in tables]
    return list(dict.fromkeys(found))


def _read(folder: Path, column: str) -> Run:
    try:
        config = json.loads((folder / CONFIG).read_bytes())
        rows = list(read_rows(folder / EVALUATIONS))
        points = np.array([(row[column], row["mean_return"]) for row in rows], float)
        controllers = float(rows[-1]["controller_return"]) if rows and "controller_return" in rows[-1] else None
        env = folder_name(config["ENV"])
    except Refusal:
        raise
    except (ValueError, LookupError, TypeError) as error:
        raise Refusal(f"The config.json or eval.csv in {folder} is damaged ({error}). Leave that run out.") from None
    points = points.reshape(-1, 2)
    settings = {name: config.get(name) for name in rules(Settings) if name not in _INCIDENTAL}
    x, returns = points[np.argsort(points[:, 0])].T
    return Run(env, settings | dict.fromkeys(config.get("found", ()), "found"), x, returns, controllers)


def grouped(runs: list[Run]) -> dict[str, list[Run]]:
    """Groups the runs that differ only by seed. A group's label names the settings that set it apart."""
    groups = defaultdict(list)
    for run in runs:
        same_algo = [other.settings for other in runs if other.settings["ALGO"] == run.settings["ALGO"]]
        differing = [name for name, value in run.settings.items() if any(other[name] != value for other in same_algo)]
        presets = {other["PRESET"] for other in same_algo}
        if len({json.dumps(other) for other in same_algo}) == len(presets) > 1:  # only the presets differ
            differing = ["PRESET"]
        groups[", ".join([run.settings["ALGO"], *(f"{name}={run.settings[name]}" for name in differing)])].append(run)
    return groups


def band(runs: list[Run]) -> tuple[np.ndarray, np.ndarray]:
    """Points on the x axis that every run covers, and [3, points] of the lowest, median and highest return there."""
    start, end = max(run.x[0] for run in runs), min(run.x[-1] for run in runs)
    grid = np.unique(np.concatenate([run.x for run in runs]))
    grid = grid[(grid >= start) & (grid <= end)] if start <= end else grid
    if len(grid) > _GRID_POINTS and len(runs) > 1:
        grid = np.linspace(grid[0], grid[-1], _GRID_POINTS)
    return grid, np.percentile([np.interp(grid, run.x, run.returns) for run in runs], (0, 50, 100), axis=0)


def as_plain_text(text: str) -> str:
    """Escapes dollar signs, between which Matplotlib would see a formula."""
    return text.replace("$", r"\$")


def style_axes(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def label_curve(axes: Axes, title: str, x_label: str, y_label: str) -> None:
    axes.set(title=as_plain_text(title), xlabel=x_label, ylabel=y_label)
    axes.set_xlim(left=0)
    if x_label != "Seconds":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    style_axes(axes)


def log_scale_if_costs_span_decades(axes: Axes, returns: np.ndarray) -> None:
    """On a linear scale, the large costs of early policies would flatten the rest of the curve."""
    if returns.max() < 0 and returns.min() < 20 * returns.max():
        axes.set_yscale("symlog", linthresh=-returns.max() / 10)
        axes.set_ylim(1.5 * returns.min(), returns.max() / 2)


def _label(name: str, group: list[Run]) -> str:
    name = name[:_LONGEST_LABEL] + (f" (median and range of {len(group)} runs)" if len(group) > 1 else "")
    return as_plain_text(textwrap.fill(name, _LEGEND_WIDTH))


def _draw(axes: Axes, env: str, runs: list[Run], x_label: str) -> None:
    for index, (name, group) in enumerate(grouped(runs).items()):
        colour, dashes = COLOURS[index % len(COLOURS)], ("-", "--", ":")[index // len(COLOURS) % 3]
        x, (lowest, median, highest) = band(group)
        axes.plot(x, median, dashes, color=colour, marker="o" if len(x) == 1 else None, label=_label(name, group))
        axes.fill_between(x, lowest, highest, color=colour, alpha=0.2, linewidth=0)
    controllers = [run.controllers_return for run in runs if run.controllers_return is not None]
    if controllers:
        axes.axhline(
            float(np.median(controllers)), color="#555555", linestyle="--", linewidth=1, label="The controller"
        )
    label_curve(axes, env, x_label, "Mean evaluation return")
    log_scale_if_costs_span_decades(axes, np.concatenate([controllers, *(run.returns for run in runs)]))
