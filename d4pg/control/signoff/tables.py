"""Scores as tables of text, which `evaluate` prints and the report lays out."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from d4pg.control.signoff.margins import WIDEST_GAIN
from d4pg.control.signoff.scores import Scores, each_side
from d4pg.control.signoff.trial import Side
from d4pg.files import Json
from d4pg.redaction import redact


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]

    def __str__(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def with_interval(scores: Json) -> str:
    """A mean and the half-width of its 95% interval, both to the third digit of that width."""
    mean, width = scores["mean"], scores["ci95"]
    if not width or not 1e-6 < width < 1e6:
        return f"{mean:.6g}" + ("" if width is None else f" +/- {width:.3g}")
    decimals = max(0, 2 - math.floor(math.log10(width)))
    return f"{mean:.{decimals}f} +/- {width:.{decimals}f}"


def percent(share: float) -> str:
    """A small share keeps a digit, so that one bad episode in a thousand does not read as 0%."""
    return f"{100 * share:.1g}%" if 0 < share < 0.0095 else f"{share:,.0%}"


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"


def travel(side: Side, action_change: float) -> str:
    """The mean change of action as text: in percent of the actuators' range, unless actions are discrete."""
    return number(action_change) if side.task.actions.choices else f"{50 * action_change:.3g}% of range"


def label(side: Side) -> str:
    name = side.contender.name
    return name[0].upper() + name[1:]


def gain_margin(side: Side) -> str:
    if not (side.margins and side.margins.gain):
        return "none"
    low, high = side.margins.gain
    return f"{low:.0%}{' or less' * (low <= 1 / WIDEST_GAIN)} to {high:.0%}{' or more' * (high >= WIDEST_GAIN)}"


def dead_time_margin(side: Side) -> str:
    if not side.margins or not (steps := side.margins.dead_time):
        return "none"
    seconds = side.task.period
    length = f"{steps * seconds:.4g} s" if seconds else f"{steps} step{'s' * (steps != 1)}"
    return f"{length} or more" if steps == side.margins.longest_dead_time else f"up to {length}"


def overall_table(sides: Sequence[Side], scores: Scores) -> Table:
    """A column for each side, and a row for each score that is not about one tracked signal."""
    both, rows = each_side(scores), []

    def add(title: str, field: str, as_share: bool = False) -> None:
        if any(field in each for each in both):
            show = percent if as_share else number
            rows.append([title, *(show(each[field]) if field in each else "-" for each in both)])

    rows.append(["Mean return", *map(with_interval, both)])
    add("Lowest return", "min")
    rows.append(["Actuator travel per step", *(travel(sides[0], each.action_change) for each in both)])
    add("Time with an actuator at a bound", "saturated", as_share=True)
    if any(each.terminated or each.non_finite for each in both):
        add("Steps in an episode", "episode_steps")
    add("Episodes that succeed", "success_rate", as_share=True)
    for title, field in (("Episodes that terminate", "terminated"), ("Episodes that blow up", "non_finite")):
        if any(each.get(field) for each in both):
            add(title, field, as_share=True)
    for signal, bounds in sides[0].task.preprocessing.limits or ():
        results = [each.get("limits", {}).get(str(signal)) for each in both]
        broken = (percent(result.violated) if result else "-" for result in results)
        rows.append([f"Episodes with {signal} {_beyond(*bounds)}", *broken])
        rows.append([f"Worst value of {signal}", *(number(result and result.worst) for result in results)])
    if sides[0].margins:
        rows.append(["Margin: actuator gain", *map(gain_margin, sides)])
        rows.append(["Margin: extra dead time", *map(dead_time_margin, sides)])
    shown = {"info/disturbances", *(f"info/{name}" for name in scores.get("limits", ()))}
    for field in scores:
        if field.startswith("info/") and field not in shown:
            add(field, field)
    return Table(["", *map(label, sides)], rows)


def _beyond(low: float | None, high: float | None) -> str:
    sides = (("below", low), ("above", high))
    return " or ".join(f"{word} {bound:g}" for word, bound in sides if bound is not None)


def tracking_table(sides: Sequence[Side], scores: Scores) -> Table:
    """The control figures of each tracked signal: each side's mean, how the means differ, and each side's worst."""
    time, both = "s" if sides[0].task.period else "steps", each_side(scores)
    titles = {
        "iae": f"integral of absolute error (unit x {time})",
        "overshoot": "overshoot",
        "settling_time": f"settling time ({time})",
        "offset": "offset",
    }
    means, worsts = ([f"{label(side)}, {which}" for side in sides] for which in ("mean", "worst"))
    table = Table(["", *means, *["Difference"] * (len(sides) - 1), *worsts], [])
    for key, signal in zip(scores.tracking, sides[0].task.tracked, strict=True):
        for field, title in titles.items():
            figures = [each.tracking[key][field] for each in both]
            cells = [number(figure.mean) for figure in figures]
            cells += [_change(figures[0].mean, theirs.mean) for theirs in figures[1:]]
            table.rows.append([f"{signal.name}: {title}", *cells, *(number(figure.worst) for figure in figures)])
        if any(unsettled := [each.unsettled[key] for each in both]):
            row = [f"{signal.name}: set-point steps that never settle", *(percent(share or 0) for share in unsettled)]
            table.rows.append(row + [""] * (len(table.header) - len(row)))
    return table


def _change(ours: float | None, theirs: float | None) -> str:
    return f"{ours / theirs - 1:+,.0%}" if ours is not None and theirs else "-"


def _mean_iae(signal: str, scores: Scores) -> str:
    return number(scores.tracking[signal].iae.mean if "tracking" in scores else None)


def varied_table(sides: Sequence[Side], scores: Scores) -> Table:
    """A row for each changed plant."""
    columns = {"return": with_interval, "travel": lambda each: travel(sides[0], each.action_change)}
    for key in scores.get("tracking", ()):
        columns[f"IAE of {key}"] = functools.partial(_mean_iae, key)
    if "limits" in scores:
        columns["limit broken"] = lambda each: percent(each.get("violated", 0))
    if any(each.non_finite for row in scores.varied for each in each_side(row)):
        columns["blown up"] = lambda each: percent(each.non_finite)
    rows = [
        [
            ", ".join(f"{name}={value}" for name, value in redact(row.plant).items()),
            *(show(each) for show in columns.values() for each in each_side(row)),
        ]
        for row in scores.varied
    ]
    return Table(["Plant", *(f"{label(side)}, {title}" for title in columns for side in sides)], rows)
