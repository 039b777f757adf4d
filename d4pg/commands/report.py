"""`d4pg report`: one page that can be mailed. It has no script, and fetches nothing."""

import base64
import io
import json
import warnings
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from d4pg.commands import evaluate, plot
from d4pg.commands.traces import draw_traces
from d4pg.console import warn
from d4pg.envs.naming import folder_name
from d4pg.errors import Refusal, RunFailed
from d4pg.files import Json, atomic_write
from d4pg.records import Trace
from d4pg.runs.folder import CONFIG, CONTROLLER, EVALUATIONS, RESULT, read_json
from d4pg.runs.tables import Row, read_rows

_SIGNATURE = '<meta name="generator" content="d4pg report">'
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 62rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: anywhere }
h1 { margin-bottom: 0 } h2 { margin: 1.6rem 0 .5rem; font-size: 1.2rem } img { width: 100% }
.quiet { color: #5a6675; margin-top: .2rem }
.good, .bad { border-left: 4px solid #009e73; background: #edf8f4; padding: .5rem .9rem; margin: .4rem 0 }
.bad { border-color: #d55e00; background: #fdf2ea }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
td, th { text-align: left; padding: .2rem 2rem .2rem 0; border-bottom: 1px solid #e3e7ec }
summary { cursor: pointer; margin-top: .6rem }
"""
_FIRST_SETTINGS = (
    "ENV_KWARGS",
    "ALGO",
    "RANDOM_SEED",
    "DISCOUNT_RATE",
    "CONTROLLER",
    "RESIDUAL",
    "MAX_ACTION_CHANGE",
    "START_FROM",
)
_CURVES = {"mean_return": "Return", "action_change": "Change of action", "episode_steps": "Episode length"}


def report(run: Path, output: Path, seeds: range, against: object, typed: Json, params: Json) -> None:
    config, result = read_json(run / CONFIG), read_json(run / RESULT)
    if "ENV" not in config or not (run / EVALUATIONS).is_file():
        raise Refusal(f"{run} is not a run's folder. Give one, such as data/Pendulum-v1/D4PG_1.")
    if output.suffix.lower() not in (".html", ".htm"):
        raise Refusal(f"--output must end in .html, not {output.name!r}.")
    if output.exists() and _SIGNATURE.encode() not in output.read_bytes():
        raise Refusal(f"{output} already exists, and is no report. Remove it, or give another --output.")
    title, rows = f"{config.get('ALGO')} on {folder_name(str(config['ENV']))}", list(read_rows(run / EVALUATIONS))
    try:
        trial = _trial(run, seeds, evaluate.contenders(run, against, typed, params))
    except (Refusal, RunFailed) as error:
        if against is not None or typed:
            raise
        warn(f"The report has no scores or responses. {error}")
        trial = f'<h2>Responses</h2><p class="quiet">The policy could not be played. {escape(str(error))}</p>'
    shown = {name: config[name] for name in _FIRST_SETTINGS if config.get(name) not in (None, {})}
    settings = _table(("Setting", "Value"), shown.items())
    everything = _table(
        ("Setting", "Value"), ((name, value) for name, value in config.items() if name.isupper() or name == "versions")
    )
    page = (
        f'<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">{_SIGNATURE}'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head>\n"
        f"<body><h1>{escape(title)}</h1>\n{_verdict(result)}\n"
        f"{trial}\n<h2>Learning</h2>"
        f"{_image(_curves(rows), 'Learning curves') if rows else '<p>No evaluation yet.</p>'}\n"
        f"<h2>Settings</h2>{settings}<details><summary>All settings</summary>{everything}</details></body></html>\n"
    )
    with atomic_write(output) as file:
        file.write(page.encode(errors="replace"))
    print(f"Wrote {output}")


def _verdict(result: Json) -> str:
    if "status" not in result:
        return '<p class="quiet">The run has not ended, so it has no verdict yet.</p>'
    status = f"{result['status']!s} after {result.get('env_steps', 0):,} steps and {result.get('seconds', 0):,.0f} s"
    lines = [f'<p class="bad">{escape(str(finding["text"]))}</p>' for finding in result.get("findings", ())]
    healthy = '<p class="good">Training went well: there are no findings.</p>'
    none = healthy if "findings" in result else '<p class="quiet">This run has no record of findings.</p>'
    return (
        f'<p class="quiet">{escape(status.replace("_", " ").capitalize())}</p><h2>Verdict</h2>{"".join(lines) or none}'
    )


def _trial(run: Path, seeds: range, contenders: list[evaluate.Contender]) -> str:
    played = [contender.play(seeds, traced=True) for contender in contenders]
    scores = evaluate.compare(played, seeds[0])
    labels = ["Policy", "Other policy" if contenders[-1].stored else "Controller"][: len(played)]
    traces, seed = {label: episodes[0].trace for label, episodes in zip(labels, played, strict=True)}, seeds[0]
    # The run kept one of its controller's episodes, so that none of its code need be run here.
    if (
        len(played) == 1
        and not contenders[0].settings.get("ENV_KWARGS")
        and "trace" in (kept := read_json(run / CONTROLLER))
    ):
        seed = int(kept["seed"])
        traces["Policy"] = contenders[0].play(range(seed, seed + 1), traced=True)[0].trace
        traces["Controller"] = Trace(*(np.array(part, float) for part in kept["trace"]))
    sides, summary = [scores, *([scores.against] if "against" in scores else [])], ""
    if "against" in scores:
        kind = "good" if scores.difference.mean > (scores.difference.ci95 or np.inf) else "bad"
        difference = f"The difference in return is {evaluate.with_interval(scores.difference)}."
        summary = f'<p class="{kind}">{evaluate.conclusion(scores)} {difference}</p>'
    measures = {"Mean return": [evaluate.with_interval(side) for side in sides], **evaluate.measures(scores)}
    assert contenders[0].stored is not None
    figure = draw_traces(contenders[0].stored.task, {label: trace for label, trace in traces.items() if trace})
    return (
        f"{summary}<h2>Scores</h2>"
        f'<p class="quiet">The best policy, on {len(seeds)} fresh episodes, with 95% intervals.</p>'
        f"{_table(('', *labels), ((name, *values) for name, values in measures.items()))}"
        f'<h2>Responses</h2><p class="quiet">One episode, with the seed {seed}.</p>'
        f"{_image(figure, 'Responses over time')}"
    )


def _curves(rows: list[Row]) -> Figure:
    columns = [name for name in _CURVES if name in rows[-1]]
    figure = Figure(figsize=(10.5, 2.8), layout="constrained")
    for position, name in enumerate(columns, 1):
        axes = figure.add_subplot(1, len(columns), position)
        x, y = np.array([(row["env_steps"], row[name]) for row in rows if isinstance(row.get(name), int | float)]).T
        axes.plot(x, y, color=plot.COLOURS[0], marker="o" * (len(x) == 1))
        plot.dress(axes, _CURVES[name], "Environment steps", "")
        if name == "mean_return":
            plot.show_small_costs(axes, y)
            if "controller_return" in rows[-1]:
                axes.axhline(rows[-1]["controller_return"], color=plot.COLOURS[1], linestyle="--", label="Controller")
                axes.legend(frameon=False, loc="lower right")
    return figure


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        texts = (cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False) for cell in cells)
        return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts) + "</tr>"

    return f"<table>{line('th', header)}{''.join(line('td', row) for row in rows)}</table>"


def _image(figure: Figure, description: str) -> str:
    picture = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # of letters that the font lacks
        figure.savefig(picture, format="png", dpi=150)
    return f'<img alt="{description}" src="data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}">'
