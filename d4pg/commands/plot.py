"""`d4pg plot`: learning curves over seeds and tasks, and the look that all charts share."""

import dataclasses
import json
import math
import os
import re
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, PercentFormatter

from d4pg.config.fields import rules
from d4pg.config.settings import Settings
from d4pg.console import notice, say, warn
from d4pg.envs.naming import folder_name
from d4pg.errors import Refusal
from d4pg.files import Json, atomic_write, from_json, user_path
from d4pg.redaction import is_withheld, redact_settings
from d4pg.storage.folder import CONFIG, EVALUATIONS, read_json
from d4pg.storage.tables import read_rows

SWEEP_RUNS = "runs.json"  # in a sweep's folder, it names the runs of the latest sweep
# Okabe and Ito's, which stay distinct under colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", ":", "-.")
_CONTROLLER_STYLE = {"color": "#555555", "linestyle": "--", "linewidth": 1}
_X_AXES = {"steps": ("env_steps", "Environment steps"), "seconds": ("seconds", "Seconds")}
_BANDS = {"range": "Median and range, {} runs a task", "ci": "Interquartile mean and 95% interval, {} runs a task"}
# Runs that differ only in these are repeats of one experiment.
_INCIDENTAL = {"ENV", "RANDOM_SEED", "RUN_DIR", "RESUME", "CKPT_FILE", "CKPT_DIR", "LOG_DIR", "PRINT_SUMMARY"}
_INCIDENTAL |= {"TRACKER", "SHARED_KWARGS", "VIDEO_EVERY"}
_FILE_OF_CODE = re.compile(r"[^=']+\.py:")  # a label leaves it out of "file.py:name", unless names then clash
_GRID_POINTS = 200
_RESAMPLES = 2000
_PANEL_INCHES = (5.4, 3.6)
_LEGEND_CHARACTERS = 66  # that fit under one panel

Label = tuple[str, ...]  # what sets a curve apart, such as ("CRITIC=scalar", "N_STEP_RETURNS=5")


@dataclass(frozen=True)
class Run:
    """One run's learning curve."""

    name: str  # from NAME=FOLDER, or empty
    env: str
    settings: Json
    shown: Json  # the same, without what is withheld from anything that is handed over
    found: Json  # the settings that the run chose for itself
    x: np.ndarray  # steps or seconds, rising
    y: np.ndarray
    controllers_return: float | None


Curves = dict[Label, dict[str, list[Run]]]  # each curve's runs, by task


def plot(
    folders: Sequence[str],
    output: Path,
    x: str = "steps",
    y: str = "mean_return",
    band: str = "range",
    aggregate: bool = False,
) -> None:
    """Draws runs, each given as FOLDER or NAME=FOLDER. The other arguments are the command's options."""
    kind = output.suffix.lower().lstrip(".")
    if kind not in ("png", "svg", "pdf"):
        raise Refusal(f"--output must end in .png, .svg or .pdf, not {output.name!r}.")
    x_column, x_label = _X_AXES[x]
    y_label = "Mean evaluation return" if y == "mean_return" else as_plain_text(y)
    curves = grouped(read_runs(folders, x_column, y))
    if aggregate:
        curves = with_equal_seeds(curves)
        if y != "success_rate":  # which has one scale on every task
            curves = normalised(curves, band)
            y_label += ", normalised"
    tasks = _tasks(curves)
    styles = _styles(list(curves))
    figure, panels = _lay_out(1 if aggregate else len(tasks), curves, styles, band)
    if aggregate:
        _draw_aggregate(panels[0], curves, styles, band, x_label, y_label)
    else:
        for axes, env in zip(panels, tasks, strict=True):
            _draw_task(axes, curves, styles, band, env)
            label_curve(axes, env, x_label, y_label)
    with atomic_write(output) as file, matplotlib.rc_context({"pdf.fonttype": 42}):  # publishers refuse Type 3 fonts
        figure.savefig(file, format=kind, dpi=200)
    print(f"Wrote {output}")


def read_runs(folders: Sequence[str], x_column: str, y_column: str) -> list[Run]:
    """The runs that have a value of `y_column`. A folder that holds runs stands for all of them."""
    named = [(name, run) for name, folder in map(_name_and_folder, folders) for run in _runs_in(folder)]
    tables = {(name, folder): list(read_rows(folder / EVALUATIONS)) for name, folder in named}
    columns = dict.fromkeys(column for rows in tables.values() for row in rows for column in row)
    if not columns:
        raise Refusal("None of these runs has an evaluation yet. Let them train for longer.")
    if y_column not in columns:
        raise Refusal(f"No eval.csv here has a column {y_column!r}. Give --y one of: {', '.join(columns)}.")
    runs = []
    for (name, folder), rows in tables.items():
        if any(y_column in row for row in rows):
            runs.append(_read_run(name, folder, rows, x_column, y_column))
        else:
            warn(f"{folder} has no {y_column} in its eval.csv, and is left out.")
    return runs


def _name_and_folder(text: str) -> tuple[str, Path]:
    """Splits NAME=FOLDER where a folder follows, since a name and a folder may each hold "=" too."""
    for start in (0, *(equals.end() for equals in re.finditer("=(?=.)", text))):
        if os.path.isdir(folder := user_path(text[start:])):
            return text[:start].removesuffix("="), folder.resolve()
    raise Refusal(f"{text} names no folder. Give the folders of runs, such as data/Pendulum-v1/D4PG_1.")


def _runs_in(folder: Path) -> list[Path]:
    if (folder / EVALUATIONS).is_file():
        return [folder]
    runs = {table.parent.name: table.parent for table in sorted(folder.glob(f"*/{EVALUATIONS}"))}
    # An earlier sweep's runs may be of another version of the simulator, which their settings would not show.
    latest = [name for name in read_json(folder / SWEEP_RUNS).get("runs", runs) if name in runs]
    if len(latest) < len(runs):
        notice(f"{len(runs) - len(latest)} runs of earlier sweeps in {folder} are left out. Name a run to draw it.")
    if not latest:
        raise Refusal(f"{folder} has no eval.csv. Give the folders of runs, such as data/Pendulum-v1/D4PG_1.")
    return [runs[name] for name in latest]


def _read_run(name: str, folder: Path, rows: list[Json], x_column: str, y_column: str) -> Run:
    try:
        config = from_json(json.loads((folder / CONFIG).read_bytes()), lost=str)
        points = np.array(sorted((row[x_column], row[y_column]) for row in rows if y_column in row), float)
        has_controller = y_column == "mean_return" and "controller_return" in rows[-1]
        controllers_return = float(rows[-1]["controller_return"]) if has_controller else None
        env = folder_name(config["ENV"]) if ":" in config["ENV"] else config["ENV"]
        found = {setting: config[setting] for setting in config.get("found", ())}
    except (ValueError, LookupError, TypeError) as error:
        raise Refusal(f"The config.json or eval.csv in {folder} is damaged ({error}). Leave that run out.") from None
    settings = {setting: config.get(setting) for setting in rules(Settings) if setting not in _INCIDENTAL}
    settings |= dict.fromkeys(found, "automatic")
    shown = redact_settings(settings | {"SHARED_KWARGS": config.get("SHARED_KWARGS")})
    return Run(name, env, _flat(settings), _flat(shown), found, points[:, 0], points[:, 1], controllers_return)


def _flat(settings: Json) -> Json:
    """With an entry for each of the simulator's arguments, so that a label names only those that differ."""
    flat: Json = {}
    for name, value in settings.items():
        flat |= {f"{name}[{key}]": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
    return flat


def grouped(runs: list[Run]) -> Curves:
    """Joins the runs that differ only by seed. A curve has the same label on every task."""
    labels = _labels(runs)
    short = {label: tuple(_FILE_OF_CODE.sub("", part) for part in label) for label in labels}
    if len(set(short.values())) == len(short):
        labels = [short[label] for label in labels]
    curves: Curves = {}
    for label, run in zip(labels, runs, strict=True):
        curves.setdefault(label, {}).setdefault(run.env, []).append(run)
    for label, by_task in curves.items():
        for env, seeds in by_task.items():
            for setting in _differing([run.found for run in seeds]):
                values = ", ".join(dict.fromkeys(f"{run.found.get(setting)}" for run in seeds))
                notice(
                    f"On {env}, the runs of {', '.join(label)} chose different values of {setting} for themselves "
                    f"({values}), and share one curve. To part them, give each a NAME=FOLDER."
                )
    return curves


def _labels(runs: list[Run]) -> list[Label]:
    """For each run, its name or algorithm, and the settings in which it differs from others of its kind and task."""

    def kind(run: Run) -> tuple[str, str, str]:
        return run.name, str(run.settings["ALGO"]), str(run.settings["PRESET"])

    peers = defaultdict(list)
    for run in runs:
        peers[kind(run), run.env].append(run.settings)
    varied: dict[tuple, dict] = defaultdict(dict)  # for each kind, an ordered set of names
    for (own_kind, _), settings in peers.items():
        varied[own_kind] |= dict.fromkeys(_differing(settings))
    labels = []
    for run in runs:
        parts = [run.name] if run.name else []
        if len({algo for name, algo, _ in varied if name == run.name}) > 1:
            parts.append(run.shown["ALGO"])
        tasks_of_presets = [env for own_kind, env in peers if own_kind[:2] == kind(run)[:2]]
        if len(set(tasks_of_presets)) < len(tasks_of_presets):  # some task has several
            parts.append(f"PRESET={run.shown['PRESET']}")
        for setting in varied[kind(run)]:
            value = run.shown.get(setting)
            if is_withheld(value):  # a number keeps such curves apart
                values = list(dict.fromkeys(repr(other.settings.get(setting)) for other in runs))
                value = f"{value} {values.index(repr(run.settings.get(setting))) + 1}"
            parts.append(f"{setting}={value}")
        labels.append(tuple(parts or [str(run.shown["ALGO"])]))
    return labels


def _differing(settings: list[Json]) -> list[str]:
    names = dict.fromkeys(name for values in settings for name in values)
    return [name for name in names if len({repr(values.get(name)) for values in settings}) > 1]


def _tasks(curves: Curves) -> list[str]:
    return list(dict.fromkeys(env for by_task in curves.values() for env in by_task))


def _all_runs(curves: Curves, env: str) -> list[Run]:
    return [run for by_task in curves.values() for run in by_task.get(env, ())]


def summarise(tasks: Sequence[list[Run]], band: str) -> tuple[np.ndarray, np.ndarray]:
    """Points on the x axis that every run covers, and [3, points] of the band's bottom, the curve and the band's top.

    "ci" follows Agarwal et al. (2021): the interquartile mean of all runs, with a percentile bootstrap that draws the
    runs of each task anew from that task alone.
    """
    runs = [run for seeds in tasks for run in seeds]
    start = max(run.x[0] for run in runs)
    end = max(start, min(run.x[-1] for run in runs))
    grid = np.unique(np.concatenate([run.x for run in runs]).clip(start, end))
    if len(grid) > _GRID_POINTS and len(runs) > 1:
        grid = np.linspace(start, end, _GRID_POINTS)
    samples = [np.array([np.interp(grid, run.x, run.y) for run in seeds]) for seeds in tasks]
    is_finite = np.isfinite(np.concatenate(samples)).all(axis=0)
    samples = [np.where(is_finite, sample, 0) for sample in samples]
    lines = _bootstrap(samples) if band == "ci" else np.percentile(np.concatenate(samples), (0, 50, 100), axis=0)
    return grid, np.where(is_finite, lines, np.nan)


def _bootstrap(samples: list[np.ndarray]) -> np.ndarray:
    """`samples` holds [runs, points] for each task. A single run gives no interval."""
    from scipy import stats

    def interquartile_mean(*samples: np.ndarray, axis: int) -> np.ndarray:
        return stats.trim_mean(np.concatenate(samples, axis), 0.25, axis=axis)

    centre = interquartile_mean(*samples, axis=0)
    if len(samples[0]) < 2:
        return np.array([centre] * 3)
    options = {"n_resamples": _RESAMPLES, "batch": 100, "method": "percentile", "random_state": 0}
    low, high = stats.bootstrap(samples, interquartile_mean, axis=0, **options).confidence_interval
    return np.array([low, centre, high])


def with_equal_seeds(curves: Curves) -> Curves:
    """Each curve with the same number of runs on every task, so that no task weighs more than another."""
    equal = {}
    for label, by_task in curves.items():
        if missing := [env for env in _tasks(curves) if env not in by_task]:
            raise Refusal(
                f"--aggregate needs every curve on every task, and {', '.join(label)} has no run on {missing[0]}. "
                "Train it there, or give only the runs to compare."
            )
        count = min(map(len, by_task.values()))
        if any(len(seeds) > count for seeds in by_task.values()):
            notice(f"So that tasks weigh the same, {', '.join(label)} is drawn from its first {count} runs of each.")
        equal[label] = {env: seeds[:count] for env, seeds in by_task.items()}
    return equal


def normalised(curves: Curves, band: str) -> Curves:
    """Scales each task so that its curves span 0 to 1. Curves set the scale, since one seed may be an outlier."""
    scaled: Curves = {label: {} for label in curves}
    for env in _tasks(curves):
        centres = np.concatenate([summarise([by_task[env]], band)[1][1] for by_task in curves.values()])
        low = np.nanmin(centres)
        span = np.nanmax(centres) - low or 1.0
        say(f"On {env}, 0 stands for {low:.6g} and 1 for {low + span:.6g}.")
        for label, by_task in curves.items():
            scaled[label][env] = [
                dataclasses.replace(run, y=(run.y - low) / span, controllers_return=None) for run in by_task[env]
            ]
    return scaled


def _styles(labels: list[Label]) -> dict[Label, dict[str, Any]]:
    """Each curve's colour and dashes. In a grid of settings, the dashes show the last one and the colour the rest."""
    stems = list(dict.fromkeys(label[:-1] for label in labels))
    endings = list(dict.fromkeys(label[-1] for label in labels))
    is_grid = 1 < len(stems) <= len(COLOURS) and len(endings) <= len(_DASHES) and len(stems) < len(labels)
    styles = {}
    for index, label in enumerate(labels):
        dashes, colour = (endings.index(label[-1]), stems.index(label[:-1])) if is_grid else divmod(index, len(COLOURS))
        styles[label] = {"color": COLOURS[colour], "linestyle": _DASHES[dashes % len(_DASHES)]}
    return styles


def _lay_out(count: int, curves: Curves, styles: dict, band: str) -> tuple[Figure, list[Axes]]:
    """A figure with `count` panels, and one legend under them, where it covers no curve."""
    columns = 2 if count == 4 else min(3, count)
    rows = math.ceil(count / columns)
    entries = [(", ".join(label), style) for label, style in styles.items()]
    groups = [seeds for by_task in curves.values() for seeds in by_task.values()]
    if any(run.controllers_return is not None for seeds in groups for run in seeds):
        entries.append(("The controller", _CONTROLLER_STYLE))
    texts = [as_plain_text(textwrap.fill(text, _LEGEND_CHARACTERS, max_lines=5)) for text, _ in entries]
    legend_lines = sum(text.count("\n") + 1.4 for text in texts) / columns + 3
    width, height = _PANEL_INCHES
    figure = Figure(figsize=(width * columns, height * rows + 0.14 * legend_lines), layout="constrained")
    fewest, most = min(map(len, groups)), max(map(len, groups))
    title = _BANDS[band].format(most if most == fewest else f"{fewest} to {most}") if most > 1 else None
    handles = [Line2D([], [], **style) for _, style in entries]
    look = {"frameon": False, "fontsize": "small", "title_fontsize": "small", "handlelength": 3}
    figure.legend(handles, texts, title=title, loc="outside lower center", ncols=columns, **look)
    return figure, [figure.add_subplot(rows, columns, position + 1) for position in range(count)]


def _draw_task(axes: Axes, curves: Curves, styles: dict, band: str, env: str) -> None:
    for label, by_task in curves.items():
        if env in by_task:
            _draw_curve(axes, *summarise([by_task[env]], band), styles[label])
    runs = _all_runs(curves, env)
    controllers = [run.controllers_return for run in runs if run.controllers_return is not None]
    if controllers:
        axes.axhline(float(np.median(controllers)), **_CONTROLLER_STYLE)
    log_scale_if_costs_span_decades(axes, np.concatenate([controllers, *(run.y for run in runs)]))


def _draw_aggregate(axes: Axes, curves: Curves, styles: dict, band: str, x_label: str, y_label: str) -> None:
    """If the tasks were trained for different lengths, x is the share of each task's own, so that none is cut short."""
    ends = {env: max(run.x[-1] for run in _all_runs(curves, env)) for env in _tasks(curves)}
    in_shares = max(ends.values()) > 1.1 * min(ends.values())
    for label, by_task in curves.items():
        tasks = [
            [dataclasses.replace(run, x=run.x / (ends[env] or 1)) if in_shares else run for run in seeds]
            for env, seeds in by_task.items()
        ]
        _draw_curve(axes, *summarise(tasks, band), styles[label])
    label_curve(axes, ", ".join(ends) if len(ends) == 1 else f"{len(ends)} tasks together", x_label, y_label)
    if in_shares:
        axes.set_xlabel(f"{x_label}, as a share of each task's longest run")
        axes.xaxis.set_major_formatter(PercentFormatter(1))


def _draw_curve(axes: Axes, x: np.ndarray, lines: np.ndarray, style: dict) -> None:
    bottom, centre, top = lines
    axes.plot(x, centre, marker="o" if len(x) == 1 else None, **style)
    axes.fill_between(x, bottom, top, color=style["color"], alpha=0.13, linewidth=0)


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
