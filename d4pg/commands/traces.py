"""Drawing an episode's observations, actions and rewards over time."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from d4pg.commands.plot import COLOURS, plain
from d4pg.envs.spaces import Box, Leaf, Place, leaves
from d4pg.envs.task import Task
from d4pg.records import Trace

_MOST_OBSERVATIONS, _MOST_ACTIONS, _COLUMNS = 24, 12, 3


def _names(parts: list[tuple[Place, Leaf]], kind: str, one_hot: bool) -> list[str]:
    """A Dict's keys, or else the columns of a log."""
    names: list[str] = []
    for place, leaf in parts:
        count = leaf.width if one_hot or isinstance(leaf, Box) else len(leaf.counts)
        key = ".".join(map(str, place)) if any(isinstance(key, str) for key in place) else None
        names += [
            f"{key}[{index}]" if key and count > 1 else key or f"{kind}_{len(names) + index}" for index in range(count)
        ]
    return names


def draw_traces(task: Task, traces: Mapping[str, Trace]) -> Figure:
    observed = _names([part for encode in task.observer.vectors.values() for part in encode.parts], "observation", True)
    acted = _names(list(leaves(task.action_space)), "action", False)
    panels = [(name, 0, column) for column, name in enumerate(observed[:_MOST_OBSERVATIONS])]
    panels += [(f"Action: {name}", 1, column) for column, name in enumerate(acted[:_MOST_ACTIONS])] + [("Reward", 2, 0)]
    columns = min(_COLUMNS, len(panels))
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(3.5 * columns, 1.9 * rows + 0.6), layout="constrained")
    for position, (title, part, column) in enumerate(panels):
        axes = figure.add_subplot(rows, columns, position + 1)
        for order, (label, trace) in enumerate(traces.items()):
            values = np.reshape(trace[part], (len(trace.rewards), -1))
            if column < values.shape[1]:
                style = {"color": COLOURS[order], "linewidth": 1.3, "zorder": 3 - order, "label": plain(label)}
                times = np.arange(len(values)) * (task.step_seconds or 1)
                axes.plot(times, values[:, column], drawstyle="steps-post" if part == 1 else "default", **style)
        axes.set_title(plain(title[:40]), fontsize="medium", loc="left")
        axes.set_xlabel(("Seconds" if task.step_seconds else "Step") * (position >= len(panels) - columns))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=len(traces), frameon=False)
    if left_out := len(observed) + len(acted) + 1 - len(panels):
        figure.supxlabel(f"{left_out} more signals are not drawn.", fontsize="small")
    return figure
