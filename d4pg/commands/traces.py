"""Drawing an episode's signals, actions and rewards against time."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from d4pg.acting.jobs import Trace
from d4pg.commands.plot import COLOURS, as_plain_text, style_axes
from d4pg.policy.deployed import action_names
from d4pg.policy.task import Task

# More than these would not be legible.
_OBSERVATIONS_SHOWN = 24
_ACTIONS_SHOWN = 12
_LOAD_STEPS_SHOWN = 20
_COLUMNS = 3

Reader = Callable[[Trace], np.ndarray | None]  # one value for each step, or None if the trace lacks the signal


class Panel(NamedTuple):
    """One signal, in axes of its own."""

    title: str
    values: Reader
    set_point: Reader | None = None
    bounds: Sequence[float | None] = ()
    is_held: bool = False  # between steps, as an action is


def observation_panels(task: Task) -> list[Panel]:
    """Each tracked signal with its set-point, then each limited signal with its bounds, and then the others."""
    panels = {
        each.name: Panel(each.name, _observed(each.measurement), _observed(each.set_point)) for each in task.tracked
    }
    for signal, bounds in task.preprocessing.limits or ():
        name = f"observation_{signal}" if isinstance(signal, int) else signal
        panels[name] = panels.get(name, Panel(name, _limited(str(signal))))._replace(bounds=bounds)
    set_points = {each.set_point for each in task.tracked}
    for column, name in enumerate(task.observer.column_names()):
        if column not in set_points:
            panels.setdefault(name, Panel(name, _observed(column)))
    return list(panels.values())


def action_panels(task: Task) -> list[Panel]:
    def acted(column: int) -> Reader:
        return lambda trace: trace.actions[:, column]

    return [Panel(name, acted(column), is_held=True) for column, name in enumerate(action_names(task))]


REWARD_PANEL = Panel("reward", lambda trace: trace.rewards)


def _observed(column: int) -> Reader:
    return lambda trace: trace.observations[:, column] if column < trace.observations.shape[1] else None


def _limited(name: str) -> Reader:
    return lambda trace: trace.limited.get(name)


def draw_panel(axes: Axes, panel: Panel, task: Task, traces: Mapping[str, Trace]) -> None:
    """Draws a line for each trace under its label, the first on top."""
    seconds = task.period or 1
    for order, (label, trace) in enumerate(traces.items()):
        if len(trace.rewards) and (values := panel.values(trace)) is not None:
            width = 1.0 if order else 1.9  # which tells them apart in black and white
            style = {"color": COLOURS[order % len(COLOURS)], "linewidth": width, "zorder": 3 - order / len(traces)}
            style |= {"drawstyle": "steps-post" if panel.is_held else "default", "label": as_plain_text(label)}
            axes.plot(np.arange(len(values)) * seconds, values, **style)
    longest = max(traces.values(), key=lambda trace: len(trace.rewards))
    if panel.set_point and len(longest.rewards) and (values := panel.set_point(longest)) is not None:
        axes.step(np.arange(len(values)) * seconds, values, "k--", where="post", linewidth=1, label="Set-point")
    if panel.set_point and (loads := longest.info.get("disturbances")) is not None:
        for step in (np.flatnonzero(np.diff(np.nan_to_num(loads))) + 1)[:_LOAD_STEPS_SHOWN]:
            axes.axvline(step * seconds, color="#8a94a3", linestyle="-.", linewidth=0.8, label="Load step")
    for bound in panel.bounds:
        if bound is not None:
            axes.axhline(bound, color="#c00000", linestyle=":", linewidth=1.5, label="Limit")
    axes.margins(x=0)
    style_axes(axes)


def time_label(task: Task) -> str:
    return "Seconds" if task.period else "Step"


def add_legend(figure: Figure) -> None:
    """One legend above all the axes."""
    lines = {line.get_label(): line for axes in figure.axes for line in axes.get_legend_handles_labels()[0]}
    figure.legend(lines.values(), lines, loc="outside upper right", ncols=5, frameon=False)


def draw_traces(task: Task, traces: Mapping[str, Trace]) -> Figure:
    """A grid of all the signals, with a line for each labelled episode."""
    observed, acted = observation_panels(task), action_panels(task)
    panels = [*observed[:_OBSERVATIONS_SHOWN], *acted[:_ACTIONS_SHOWN], REWARD_PANEL]
    columns = min(_COLUMNS, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(3.5 * columns, 1.9 * rows + 0.6), layout="constrained")
    for position, panel in enumerate(panels):
        axes = figure.add_subplot(rows, columns, position + 1)
        draw_panel(axes, panel, task, traces)
        axes.set_title(as_plain_text(panel.title[:40]), fontsize="medium", loc="left")
        if position >= len(panels) - columns:
            axes.set_xlabel(time_label(task))
    add_legend(figure)
    if left_out := len(observed) + len(acted) + 1 - len(panels):
        figure.supxlabel(f"{left_out} more signals are not drawn.", fontsize="small")
    return figure
