"""The report's charts."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

from d4pg.acting.jobs import Trace
from d4pg.commands import plot, traces
from d4pg.control.signoff.margins import COST_FACTOR, Outcome
from d4pg.control.signoff.tables import label
from d4pg.control.signoff.trial import Side
from d4pg.policy.task import Task
from d4pg.storage.tables import Row

_WIDTH = 10.5  # inches
_MOST_SIGNALS, _MOST_ACTIONS = 8, 6
_ROWS_ON_A_PAGE = 6
_CURVES = {
    "mean_return": "Return",
    "action_change": "Travel per step",
    "violated": "Share that breaks a limit",
    "episode_steps": "Episode length",
}


def responses(task: Task, episodes: Mapping[str, Mapping[str, Trace]]) -> list[Figure]:
    """A row for each signal, and a column for each titled episode, in figures that each fit on a printed page."""
    observed, acted = traces.observation_panels(task), traces.action_panels(task)
    vital = [panel for panel in observed if panel.set_point or panel.bounds]
    shown = vital + observed[len(vital) : _MOST_SIGNALS] + acted[:_MOST_ACTIONS]
    left_out = len(observed) + len(acted) - len(shown)
    panels, figures = shown if task.tracked else [*shown, traces.REWARD_PANEL], []
    for start in range(0, len(panels), _ROWS_ON_A_PAGE):
        rows = panels[start : start + _ROWS_ON_A_PAGE]
        heights = [2.1 if panel.set_point else 1.3 for panel in rows]
        figure = Figure(figsize=(_WIDTH, sum(heights) + 1), layout="constrained")
        grid = figure.subplots(len(rows), len(episodes), sharex="col", squeeze=False, height_ratios=heights)
        for column, (title, played) in zip(grid.T, episodes.items(), strict=True):
            for axes, panel in zip(column, rows, strict=True):
                traces.draw_panel(axes, panel, task, played)
                axes.set_ylabel(plot.as_plain_text(panel.title[:24]))
            column[0].set_title(title, loc="left", fontsize="medium")
            column[-1].set_xlabel(traces.time_label(task))
        figure.align_ylabels()
        traces.add_legend(figure)
        figures.append(figure)
    if left_out:
        figures[-1].supxlabel(f"{left_out} more signals are not drawn.", fontsize="small")
    return figures


def robustness(sides: Sequence[Side]) -> Figure:
    """Each side's cost against the actuator's gain and against extra dead time, on every plant that was tried."""
    figure = Figure(figsize=(_WIDTH, 3.3), layout="constrained")
    by_gain, by_dead_time = figure.subplots(1, 2, sharey=True)
    seconds, margins = sides[0].task.period, [side.margins for side in sides if side.margins]
    bounds = [COST_FACTOR * each.by_dead_time[0].cost for each in margins]
    # An unstable loop's cost would flatten the rest.
    by_gain.set_ylim(0, 1.5 * max(filter(np.isfinite, bounds), default=0) or 1)
    for side, found, bound, colour, marker in zip(sides, margins, bounds, plot.COLOURS, "o^", strict=False):
        delayed = {steps * (seconds or 1): outcome for steps, outcome in found.by_dead_time.items()}
        for axes, outcomes in ((by_gain, found.by_gain), (by_dead_time, delayed)):
            _draw_costs(axes, outcomes, colour, marker, label(side))
            axes.axhline(bound, color=colour, linestyle="--", linewidth=0.9)
    if any(line.get_marker() == "x" for axes in figure.axes for line in axes.lines):
        by_gain.plot([], [], "kx", markersize=9, label="A limit is broken, or an episode fails")
    by_gain.set(xscale="log", xlabel="Actuator gain, as a share of the nominal", ylabel="Cost")
    low, high = by_gain.get_xlim()
    by_gain.set_xticks([tick for tick in (0.125, 0.25, 0.5, 0.7, 1, 1.4, 2, 4, 8) if low <= tick <= high])
    by_gain.xaxis.set(major_formatter=PercentFormatter(1, decimals=0), minor_locator=NullLocator())
    by_dead_time.set_xlabel(f"Extra dead time, in {'seconds' if seconds else 'steps'}")
    by_dead_time.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=not seconds))
    traces.add_legend(figure)
    return figure


def _draw_costs(axes: Axes, outcomes: Mapping[float, Outcome], colour: str, marker: str, name: str) -> None:
    changes = sorted(outcomes)
    axes.plot(changes, [outcomes[change].cost for change in changes], color=colour, marker=marker, ms=4, label=name)
    if unsafe := [change for change in changes if not outcomes[change].safe]:
        costs = np.clip([outcomes[change].cost for change in unsafe], *axes.get_ylim())
        axes.plot(unsafe, costs, "x", color=colour, markersize=9, clip_on=False)
    plot.style_axes(axes)


def learning_curves(rows: list[Row]) -> Figure:
    """The main columns of eval.csv against the steps of training."""
    columns = [name for name in _CURVES if name in rows[-1]]
    if len({row.get("episode_steps") for row in rows}) == 1:  # a flat line says nothing
        columns = [name for name in columns if name != "episode_steps"]
    figure = Figure(figsize=(_WIDTH, 2.6), layout="constrained")
    for position, name in enumerate(columns, 1):
        axes = figure.add_subplot(1, len(columns), position)
        x, y = np.array([(row["env_steps"], row[name]) for row in rows if isinstance(row.get(name), int | float)]).T
        axes.plot(x, y, color=plot.COLOURS[0], marker="o" if len(x) == 1 else None)
        plot.label_curve(axes, _CURVES[name], "Environment steps", "")
        if name == "mean_return":
            controllers = rows[-1].get("controller_return")
            if controllers is not None:
                axes.axhline(controllers, color=plot.COLOURS[1], linestyle="--", label="Controller")
                axes.legend(frameon=False, loc="lower right")
            plot.log_scale_if_costs_span_decades(axes, y if controllers is None else np.append(y, controllers))
    return figure
