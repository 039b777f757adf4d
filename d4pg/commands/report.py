"""`d4pg report`: one page that can be mailed or printed. It has no script, and fetches nothing.

First comes what the page says, in the order in which it is read; then its charts; and last its HTML, in which every
text is escaped, so that a user's names stay text.
"""

import base64
import dataclasses
import functools
import io
import json
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

from d4pg.acting.jobs import Trace
from d4pg.commands import plot, traces
from d4pg.console import warn
from d4pg.control.signoff import summary
from d4pg.control.signoff.margins import COST_FACTOR, USUAL_DEAD_TIME_ERROR, USUAL_GAIN_ERROR, Performance
from d4pg.control.signoff.playing import Assessment, NoPi, Request, assess, player_for
from d4pg.control.signoff.scores import Scorecard, counted_returns, scores_of
from d4pg.control.signoff.summary import TextTable, Verdict, label
from d4pg.envs import naming
from d4pg.errors import Refusal, RunFailed
from d4pg.files import Json, atomic_write, to_json
from d4pg.policy.stored import StoredPolicy
from d4pg.policy.task import Task
from d4pg.redaction import hide_homes, redact_arguments, redact_message, redact_settings
from d4pg.storage.folder import CONFIG, CONTROLLER, EVALUATIONS, RESULT, read_json
from d4pg.storage.tables import Row, read_rows

_MAIN_SETTINGS = (
    *("ENV", "ENV_KWARGS", "ALGO", "RANDOM_SEED", "DISCOUNT_RATE", "TRACKING", "LIMITS", "RANDOMISE", "MAX_TRAVEL"),
    *("CONTROLLER", "RESIDUAL", "MAX_ACTION_CHANGE", "START_FROM"),
)
_WIDTH = 10.5  # inches
_SIGNALS_SHOWN = 8
_ACTIONS_SHOWN = 6
_ROWS_ON_A_PAGE = 6
_CURVES = {
    "mean_return": "Return",
    "action_change": "Travel, in half ranges",
    "violated": "Share that breaks a limit",
    "episode_steps": "Episode length",
}
_SIGNATURE = '<meta name="generator" content="d4pg report">'  # tells a report from a file that must not be replaced
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 62rem; margin: 1.6rem auto;
       padding: 0 1rem; overflow-wrap: break-word }
h1 { margin: 0; font-size: 1.7rem }
h2 { margin: 1.5rem 0 .1rem; font-size: 1.2rem; break-after: avoid }
img { width: 100%; display: block; break-inside: avoid }
.quiet { color: #556070; margin: .2rem 0 .5rem; font-size: .88rem }
h2 + .quiet { break-after: avoid }
.good, .plain, .caution, .bad { border-left: 6px solid; padding: .5rem .9rem; margin: .5rem 0; break-inside: avoid;
                                print-color-adjust: exact }
.good { border-color: #00875f; background: #e8f6f0 }
.plain { border-color: #7a8594; background: #f2f4f7 }
.caution { border-color: #d99400; background: #fff6e0 }
.bad { border-color: #c43d00; background: #fdeee6 }
.verdict p { font-size: 1.2rem; padding: .8rem 1rem }
.table { overflow-x: auto; margin: .4rem 0 .9rem }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
td, th { text-align: left; padding: .2rem 1rem .2rem 0; border-bottom: 1px solid #e0e4ea; vertical-align: top }
th { border-color: #7a8594; vertical-align: bottom }
tr { break-inside: avoid }
.figures :is(td, th):not(:first-child) { text-align: right; padding: .2rem 0 .2rem 1.2rem }
.figures td:not(:first-child) { white-space: nowrap }
.figures { break-inside: avoid }
.settings td { overflow-wrap: anywhere } .settings td:first-child { width: 18rem }
summary { cursor: pointer }
@page { margin: 15mm }
@media print { html { font-size: 12px } body { font-size: 1rem; margin: 0; padding: 0 } details { display: none }
               .table { overflow: visible } .figures td:not(:first-child) { white-space: normal } }
"""


def report(run: Path, output: Path, request: Request, against: object, typed: Json, params: Json) -> None:
    """Scorecard the run's best policy, and writes the page. `typed` and `params` are settings, as for `evaluate`."""
    config = read_json(run / CONFIG)
    result = hide_homes(read_json(run / RESULT))
    if "ENV" not in config or not (run / EVALUATIONS).is_file():
        raise Refusal(f"{run} is not a run's folder. Give one, such as data/Pendulum-v1/D4PG_1.")
    if output.suffix.lower() not in (".html", ".htm"):
        raise Refusal(f"--output must end in .html, not {output.name!r}.")
    if output.exists() and _SIGNATURE.encode() not in output.read_bytes():
        raise Refusal(f"{output} already exists, and is no report. Remove it, or give another --output.")
    # The simulator's own words may quote its arguments.
    shared = {"SHARED_KWARGS": config.get("SHARED_KWARGS")}
    given = [typed, params, *({"ENV_KWARGS": plant} for plant in request.plants)]
    public = functools.partial(redact_message, settings=[config, *(each | shared for each in given)])
    result["error"] = public(_last_line(str(result.get("error") or "")))
    result["findings"] = result.get("findings") and [
        each | {"text": public(each["text"])} for each in result["findings"]
    ]
    try:
        sign_off = _sign_off(run, request, against, typed, params, result)
    except (Refusal, RunFailed) as error:
        if against is not None or typed or request.plants or request.margins:
            raise
        warn(f"The report has no scores or responses. {error}")
        cause = public(_last_line(str(error)))
        unscored = Verdict("plain", "There is no verdict", f"the policy could not be played. {cause}")
        sign_off = [_verdict_box(_with_failure(unscored, result))]
    title = hide_homes(f"{config.get('ALGO')} on {naming.folder_name(str(config['ENV']))}")
    with atomic_write(output) as file:
        file.write(_page(title, sign_off + _training(run, redact_settings(config), result)).encode(errors="replace"))
    print(f"Wrote {output}")


def _sign_off(run: Path, request: Request, against: object, typed: Json, params: Json, result: Json) -> list[str]:
    """Every part of the page that needs the simulator."""
    task = StoredPolicy.read(run).task
    tracks = not task.actions.choices and bool(typed.get("TRACKING") or task.tracked)
    rival = against or typed.get("CONTROLLER") or params.get("CONTROLLER")
    is_loop = not task.actions.choices and bool(tracks or rival or typed.get("LIMITS") or task.preprocessing.limits)
    request = dataclasses.replace(request, margins=request.margins or is_loop, charted=True)
    try:
        both = assess(run, rival or ("pi" if tracks else None), request, typed, params)
    except NoPi as refusal:
        if rival:
            raise
        warn(f"The report has no rival. {refusal}")
        both = assess(run, None, request, typed, params)
    scores = scores_of(both, request)
    shown = functools.partial(redact_arguments, shared=read_json(run / CONFIG).get("SHARED_KWARGS"))
    parts = [
        _verdict_box(_with_failure(summary.verdict(both, scores), result)),
        _paragraph(hide_homes(_what_was_scored(run, both[0], typed, shown)), "quiet"),
    ]
    notes = list(dict.fromkeys(note for each in both for note in each.notes))
    if findings := result.get("findings"):
        notes.append(f"Training reported {', '.join(str(each['kind']) for each in findings)}: see the last section.")
    parts += [_paragraph(hide_homes(note), "caution") for note in notes]
    episodes = _typical_and_worst(both, request.seeds)
    if len(both) == 1 and not typed.keys() & {"ENV", "ENV_KWARGS"}:
        episodes |= _beside_recorded_controller(run, both[0], typed)
    return parts + _figures(both, scores) + _responses(both[0], episodes) + _changed_plants(both, scores, shown)


def _last_line(error: str) -> str:
    """A traceback's last line, which says what went wrong. Any other text is returned whole."""
    return error.strip().splitlines()[-1] if "Traceback" in error else error


def _with_failure(found: Verdict, result: Json) -> Verdict:
    if result.get("status") != "failed":
        return found
    return Verdict(
        "bad", f"Training failed after {result.get('env_steps', 0):,} steps. {found.headline}", found.reasons
    )


def _what_was_scored(run: Path, found: Assessment, typed: Json, shown: Callable[[Json], Json]) -> str:
    source, stored = found.candidate.source, found.candidate.stored
    seconds = found.task.step_seconds
    assert stored is not None
    trained = stored.env_kwargs
    is_same_simulator = naming.split(source.name)[1] == naming.split(stored.env)[1]
    arguments = (trained if is_same_simulator else {}) | to_json(typed.get("ENV_KWARGS", {}))
    steps = max(episode.steps for episode in found.nominal.episodes)
    length = f"{summary.number(steps * seconds)} s" if seconds else f"{steps:,} steps"
    text = f"The best policy of the run {run.resolve().name!r}, in {len(found.nominal.episodes)} fresh simulated tests "
    text += f"(episodes) of up to {length}. The plant is {source.name}"
    if arguments:
        text += f" with ENV_KWARGS {_as_text(shown(arguments))}"
    if arguments != trained or not is_same_simulator:
        before = f"ENV_KWARGS {_as_text(shown(trained))}" if trained else "its default arguments"
        text += f". This differs from training, which had {stored.env} with {before}"
    return f"{text}."


def _figures(both: Sequence[Assessment], scores: Scorecard) -> list[str]:
    explanation = (
        "In the plant's own units, with 95% intervals. The return is the simulator's score for an episode, and the "
        "cost is minus the return."
    )
    parts = [_heading("Control figures", explanation)]
    if "tracking" in scores:
        parts.append(_table(summary.tracking_table(both, scores)))
    parts.append(_table(summary.overall_table(both, scores)))
    return parts + [_paragraph(f"The rival: {line}.", "quiet") for line in both[-1].candidate.description.splitlines()]


def _typical_and_worst(both: Sequence[Assessment], seeds: range) -> dict[str, dict[str, Trace]]:
    """The traces of the policy's median episode and of its worst, where a fault is worse than any return."""
    episodes = both[0].nominal.episodes
    returns = counted_returns(both, [each.nominal for each in both])[0]

    def badness(index: int) -> tuple[bool, float, bool, float]:
        excess = max([0.0, *(limit.excess for limit in episodes[index].limits.values())])
        test = both[0].nominal.test
        return episodes[index].failed, excess, bool(test and test.unstable_seed == seeds[index]), -returns[index]

    median = int(np.argsort(returns)[len(returns) // 2])
    worst = max(range(len(episodes)), key=badness)
    return {
        title: {label(each): trace for each in both if (trace := each.nominal.episodes[index].trace)}
        for title, index in (("A typical episode", median), ("The policy's worst episode", worst))
    }


def _beside_recorded_controller(run: Path, found: Assessment, typed: Json) -> dict[str, dict[str, Trace]]:
    """The run kept one episode of its CONTROLLER, which can be shown without running code that a file names."""
    if "trace" not in (recorded := read_json(run / CONTROLLER)):
        return {}
    with player_for(found.candidate, typed, 1) as player:
        seeds = [int(recorded["seed"])]
        (episode,) = player.play(seeds, {}, traced=seeds)
    observations, actions, rewards = (np.array(part, float) for part in recorded["trace"])
    pair = {"Policy": episode.trace, "Controller": Trace(observations, actions, rewards)}
    return {"An episode from training": {name: trace for name, trace in pair.items() if trace}}


def _responses(found: Assessment, episodes: dict[str, dict[str, Trace]]) -> list[str]:
    figures = _response_charts(found.task, {title: lines for title, lines in episodes.items() if lines})
    explanation = "The typical episode has the policy's median return. Lines in one chart had the same conditions."
    return [_heading("Responses", explanation), *(_image(each, "Signals against time") for each in figures)]


def _changed_plants(both: Sequence[Assessment], scores: Scorecard, shown: Callable[[Json], Json]) -> list[str]:
    parts = []
    if both[0].margins:
        explanation = (
            "A margin ends where the loop stops coming to rest, breaks a limit, or doubles its cost (dashed lines). "
            f"Margins hold if they cover {USUAL_GAIN_ERROR:.0%} more or less gain, "
            f"and {USUAL_DEAD_TIME_ERROR} steps more dead time."
        )
        chart = _image(_robustness_chart(both), "Cost against actuator gain and against dead time")
        parts += [_heading("If the plant differs from its model", explanation), chart]
    if "varied" in scores:
        explanation = "The same episodes on each plant, with no retraining or retuning."
        parts += [_heading("Other plants", explanation), _table(summary.varied_table(both, scores, shown))]
    return parts


def _training(run: Path, config: Json, result: Json) -> list[str]:
    status = "The run has not ended."
    if "status" in result:
        outcome = str(result["status"]).replace("_", " ").capitalize()
        status = f"{outcome} after {result.get('env_steps', 0):,} steps and {result.get('seconds', 0):,.0f} s"
        status += ", with no findings." if result.get("findings") == [] and result["status"] != "failed" else "."
    parts = [_heading("Training", status)]
    if result.get("error"):
        parts.append(_paragraph(str(result["error"]), "bad"))
    parts += [_paragraph(str(finding["text"]), "caution") for finding in result["findings"] or ()]
    if rows := list(read_rows(run / EVALUATIONS)):
        parts.append(_image(_learning_curves(rows), "Learning curves"))
    main = [name for name in _MAIN_SETTINGS if config.get(name) not in (None, {})]
    every = [name for name in config if name.isupper() or name == "versions"]
    return [*parts, _settings(config, main), _folded("All settings", _settings(config, every))]


def _settings(config: Json, names: list[str]) -> str:
    rows = [[name, _as_text(config[name])] for name in names]
    return _table(TextTable(["Setting in training", "Value"], rows), "settings")


def _as_text(value: object) -> str:
    """A stored setting as JSON, in which a tuple is shown as a list."""
    plain = json.loads(json.dumps(value), object_hook=lambda stored: stored.get("__tuple__", stored))
    return value if isinstance(value, str) else json.dumps(plain, ensure_ascii=False)


def _response_charts(task: Task, episodes: Mapping[str, Mapping[str, Trace]]) -> list[Figure]:
    """A row for each signal, and a column for each titled episode, in figures that each fit on a printed page."""
    observed, acted = traces.observation_panels(task), traces.action_panels(task)
    vital = [panel for panel in observed if panel.set_point or panel.bounds]
    shown = vital + observed[len(vital) : _SIGNALS_SHOWN] + acted[:_ACTIONS_SHOWN]
    left_out = len(observed) + len(acted) - len(shown)
    panels = shown if task.tracked else [*shown, traces.REWARD_PANEL]
    figures = []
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


def _robustness_chart(both: Sequence[Assessment]) -> Figure:
    """Each candidate's cost against the actuator's gain and against extra dead time, on every plant that was tried."""
    figure = Figure(figsize=(_WIDTH, 3.3), layout="constrained")
    by_gain, by_dead_time = figure.subplots(1, 2, sharey=True)
    seconds = both[0].task.period
    margins = [each.margins for each in both if each.margins]
    bounds = [COST_FACTOR * each.by_dead_time[0].cost for each in margins]
    # An unstable loop's cost would flatten the rest.
    by_gain.set_ylim(0, 1.5 * max(filter(np.isfinite, bounds), default=0) or 1)
    for each, found, bound, colour, marker in zip(both, margins, bounds, plot.COLOURS, "o^", strict=False):
        delayed = {steps * (seconds or 1): outcome for steps, outcome in found.by_dead_time.items()}
        for axes, outcomes in ((by_gain, found.by_gain), (by_dead_time, delayed)):
            _draw_costs(axes, outcomes, colour, marker, label(each))
            axes.axhline(bound, color=colour, linestyle="--", linewidth=0.9)
    if any(line.get_marker() == "x" for axes in figure.axes for line in axes.lines):
        by_gain.plot([], [], "kx", markersize=9, label="Unstable, or a limit is broken")
    by_gain.set(xscale="log", xlabel="Actuator gain, as a share of the nominal", ylabel="Cost")
    low, high = by_gain.get_xlim()
    by_gain.set_xticks([tick for tick in (0.125, 0.25, 0.5, 0.7, 1, 1.4, 2, 4, 8) if low <= tick <= high])
    by_gain.xaxis.set(major_formatter=PercentFormatter(1, decimals=0), minor_locator=NullLocator())
    by_dead_time.set_xlabel(f"Extra dead time, in {'seconds' if seconds else 'steps'}")
    by_dead_time.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=not seconds))
    traces.add_legend(figure)
    return figure


def _draw_costs(axes: Axes, outcomes: Mapping[float, Performance], colour: str, marker: str, name: str) -> None:
    changes = sorted(outcomes)
    axes.plot(changes, [outcomes[change].cost for change in changes], color=colour, marker=marker, ms=4, label=name)
    if unsafe := [change for change in changes if not outcomes[change].safe]:
        costs = np.clip([outcomes[change].cost for change in unsafe], *axes.get_ylim())
        axes.plot(unsafe, costs, "x", color=colour, markersize=9, clip_on=False)
    plot.style_axes(axes)


def _learning_curves(rows: list[Row]) -> Figure:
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


def _page(title: str, parts: Iterable[str]) -> str:
    body = "\n".join(parts)
    return (
        f'<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">{_SIGNATURE}'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head>\n"
        f"<body><h1>{escape(title)}</h1>\n{body}\n</body></html>\n"
    )


def _heading(title: str, explanation: str) -> str:
    return f"<h2>{escape(title)}</h2>{_paragraph(explanation, 'quiet')}"


def _paragraph(text: str, style: str) -> str:
    """`style` is "quiet", or the grade of a verdict."""
    return f'<p class="{style}">{escape(text)}</p>'


def _verdict_box(verdict: Verdict) -> str:
    text = f"<strong>{escape(verdict.headline)}:</strong> {_typeset(verdict.reasons)}"
    return f'<section class="verdict" aria-label="Verdict"><p class="{verdict.grade}">{text}</p></section>'


def _table(content: TextTable, style: str = "figures") -> str:
    show = _typeset if style == "figures" else escape

    def row(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{show(cell)}</{tag}>" for cell in cells) + "</tr>"

    rows = "".join(row("td", cells) for cells in content.rows)
    return f'<div class="table {style}"><table><thead>{row("th", content.header)}</thead>{rows}</table></div>'


def _typeset(text: str) -> str:
    return escape(text).replace("+/-", "\N{PLUS-MINUS SIGN}")


def _folded(title: str, html: str) -> str:
    return f"<details><summary>{escape(title)}</summary>{html}</details>"


def _image(figure: Figure, description: str) -> str:
    picture = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # Matplotlib warns of letters that the font lacks
        figure.savefig(picture, format="png", dpi=150)
    encoded = base64.b64encode(picture.getvalue()).decode()
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{encoded}">'
