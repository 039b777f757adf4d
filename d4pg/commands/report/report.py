"""What the report says, in the order in which it is read: verdict, figures, responses, margins, and training."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from d4pg.acting.jobs import Episode, Trace
from d4pg.commands.report import charts, html
from d4pg.console import warn
from d4pg.control.signoff import tables
from d4pg.control.signoff.contenders import workers_for
from d4pg.control.signoff.margins import USUAL_DEAD_TIME_ERROR, USUAL_GAIN_ERROR
from d4pg.control.signoff.scores import Scores, counted_returns, scores_of
from d4pg.control.signoff.trial import NoPi, Request, Side, run_trial
from d4pg.control.signoff.verdict import Verdict, verdict
from d4pg.envs import naming
from d4pg.errors import Refusal, RunFailed
from d4pg.files import Json, atomic_write, to_json
from d4pg.policy.stored import StoredPolicy
from d4pg.redaction import redact, redact_message
from d4pg.storage.folder import CONFIG, CONTROLLER, EVALUATIONS, RESULT, read_json
from d4pg.storage.tables import read_rows

_MAIN_SETTINGS = (
    *("ENV", "ENV_KWARGS", "ALGO", "RANDOM_SEED", "DISCOUNT_RATE", "TRACKING", "LIMITS", "RANDOMISE", "MAX_TRAVEL"),
    *("CONTROLLER", "RESIDUAL", "MAX_ACTION_CHANGE", "START_FROM"),
)


def report(run: Path, output: Path, request: Request, against: object, typed: Json, params: Json) -> None:
    """Scores the run's best policy, and writes the page. `typed` and `params` are settings, as for `evaluate`."""
    config, result = read_json(run / CONFIG), redact(read_json(run / RESULT))
    if "ENV" not in config or not (run / EVALUATIONS).is_file():
        raise Refusal(f"{run} is not a run's folder. Give one, such as data/Pendulum-v1/D4PG_1.")
    if output.suffix.lower() not in (".html", ".htm"):
        raise Refusal(f"--output must end in .html, not {output.name!r}.")
    if output.exists() and html.SIGNATURE.encode() not in output.read_bytes():
        raise Refusal(f"{output} already exists, and is no report. Remove it, or give another --output.")
    result["error"] = redact_message(_last_line(str(result.get("error") or "")), config)
    try:
        sign_off = _sign_off(run, request, against, typed, params, result)
    except (Refusal, RunFailed) as error:
        if against is not None or typed or request.plants or request.margins:
            raise
        warn(f"The report has no scores or responses. {error}")
        cause = redact_message(_last_line(str(error)), [config, params])
        unscored = Verdict("caution", "There is no verdict", f"the policy could not be played. {cause}")
        sign_off = [html.verdict_box(_with_failure(unscored, result))]
    title = redact(f"{config.get('ALGO')} on {naming.folder_name(str(config['ENV']))}")
    with atomic_write(output) as file:
        file.write(html.page(title, sign_off + _training(run, redact(config), result)).encode(errors="replace"))
    print(f"Wrote {output}")


def _sign_off(run: Path, request: Request, against: object, typed: Json, params: Json, result: Json) -> list[str]:
    """Every part of the page that needs the simulator."""
    task = StoredPolicy.read(run).task
    tracks = not task.actions.choices and bool(typed.get("TRACKING") or task.tracked)
    rival = against or typed.get("CONTROLLER") or params.get("CONTROLLER")
    is_loop = not task.actions.choices and bool(tracks or rival or typed.get("LIMITS") or task.preprocessing.limits)
    request = dataclasses.replace(request, margins=request.margins or is_loop, charted=True)
    try:
        sides = run_trial(run, rival or ("pi" if tracks else None), request, typed, params)
    except NoPi as refusal:
        if rival:
            raise
        warn(f"The report has no rival. {refusal}")
        sides = run_trial(run, None, request, typed, params)
    scores = scores_of(sides, request)
    parts = [
        html.verdict_box(_with_failure(verdict(sides, scores), result)),
        html.paragraph(_what_was_scored(run, sides[0], typed), "quiet"),
    ]
    notes = list(dict.fromkeys(note for side in sides for note in side.notes))
    if findings := result.get("findings"):
        notes.append(f"Training reported {', '.join(str(each['kind']) for each in findings)}: see the last section.")
    parts += [html.paragraph(note, "caution") for note in notes]
    episodes = _typical_and_worst(sides)
    if len(sides) == 1 and not typed.keys() & {"ENV", "ENV_KWARGS"}:
        episodes |= _beside_recorded_controller(run, sides[0], typed)
    return parts + _figures(sides, scores) + _responses(sides[0], episodes) + _changed_plants(sides, scores)


def _last_line(error: str) -> str:
    """A traceback's last line, which says what went wrong. Any other text is returned whole."""
    return error.strip().splitlines()[-1] if "Traceback" in error else error


def _with_failure(found: Verdict, result: Json) -> Verdict:
    if result.get("status") != "failed":
        return found
    return Verdict(
        "bad", f"Training failed after {result.get('env_steps', 0):,} steps. {found.headline}", found.reasons
    )


def _what_was_scored(run: Path, side: Side, typed: Json) -> str:
    source, stored, seconds = side.contender.source, side.contender.stored, side.task.step_seconds
    assert stored is not None
    trained = stored.env_kwargs
    is_same_simulator = naming.split(source.name)[1] == naming.split(stored.env)[1]
    arguments = (trained if is_same_simulator else {}) | to_json(typed.get("ENV_KWARGS", {}))
    steps = max(episode.steps for episode in side.nominal)
    length = f"{tables.number(steps * seconds)} s" if seconds else f"{steps:,} steps"
    text = f"The best policy of the run {redact(run.resolve().name)!r}, in {len(side.nominal)} fresh simulated tests "
    text += f"(episodes) of up to {length}. The plant is {redact(source.name)}"
    if arguments:
        text += f" with ENV_KWARGS {_as_text(redact(arguments))}"
    if arguments != trained or not is_same_simulator:
        before = f"ENV_KWARGS {_as_text(redact(trained))}" if trained else "its default arguments"
        text += f". This differs from training, which had {redact(stored.env)} with {before}"
    return f"{text}."


def _figures(sides: Sequence[Side], scores: Scores) -> list[str]:
    explanation = (
        "In the plant's own units, with 95% intervals. The return is the simulator's score for an episode, and the "
        "cost is minus the return."
    )
    parts = [html.heading("Control figures", explanation)]
    if "tracking" in scores:
        parts.append(html.table(tables.tracking_table(sides, scores)))
    parts.append(html.table(tables.overall_table(sides, scores)))
    return parts + [
        html.paragraph(f"The rival: {line}.", "quiet") for line in sides[-1].contender.description.splitlines()
    ]


def _typical_and_worst(sides: Sequence[Side]) -> dict[str, dict[str, Trace]]:
    """Each side's trace on the policy's median episode and on its worst, where a fault is worse than any return."""
    episodes, returns = sides[0].nominal, counted_returns(sides, [side.nominal for side in sides])[0]

    def faults(episode: Episode) -> tuple[bool, float]:
        return episode.failed, max([0.0, *(limit.excess for limit in episode.limits.values())])

    median = int(np.argsort(returns)[len(returns) // 2])
    worst = max(range(len(episodes)), key=lambda index: (*faults(episodes[index]), -returns[index]))
    return {
        title: {tables.label(side): trace for side in sides if (trace := side.nominal[index].trace)}
        for title, index in (("A typical episode", median), ("The policy's worst episode", worst))
    }


def _beside_recorded_controller(run: Path, side: Side, typed: Json) -> dict[str, dict[str, Trace]]:
    """The run kept one episode of its CONTROLLER, which can be shown without running code that a file names."""
    if "trace" not in (recorded := read_json(run / CONTROLLER)):
        return {}
    with workers_for(side.contender, typed, 1) as workers:
        (episode,) = workers.play([int(recorded["seed"])], traced=True)
    observations, actions, rewards = (np.array(part, float) for part in recorded["trace"])
    both = {"Policy": episode.trace, "Controller": Trace(observations, actions, rewards)}
    return {"An episode from training": {name: trace for name, trace in both.items() if trace}}


def _responses(side: Side, episodes: dict[str, dict[str, Trace]]) -> list[str]:
    figures = charts.responses(side.task, {title: traces for title, traces in episodes.items() if traces})
    explanation = "The typical episode has the policy's median return. Lines in one chart had the same conditions."
    return [html.heading("Responses", explanation), *(html.image(each, "Signals against time") for each in figures)]


def _changed_plants(sides: Sequence[Side], scores: Scores) -> list[str]:
    parts = []
    if sides[0].margins:
        explanation = (
            "A margin ends where the cost doubles (the dashed lines) or a limit is broken. Margins hold if they cover "
            f"{USUAL_GAIN_ERROR:.0%} more or less gain, and {USUAL_DEAD_TIME_ERROR} steps more dead time."
        )
        chart = html.image(charts.robustness(sides), "Cost against actuator gain and against dead time")
        parts += [html.heading("If the plant differs from its model", explanation), chart]
    if "varied" in scores:
        explanation = "The same episodes on each plant, with no retraining or retuning."
        parts += [html.heading("Other plants", explanation), html.table(tables.varied_table(sides, scores))]
    return parts


def _training(run: Path, config: Json, result: Json) -> list[str]:
    status = "The run has not ended."
    if "status" in result:
        outcome = str(result["status"]).replace("_", " ").capitalize()
        status = f"{outcome} after {result.get('env_steps', 0):,} steps and {result.get('seconds', 0):,.0f} s"
        status += ", with no findings." if result.get("findings") == [] and result["status"] != "failed" else "."
    parts = [html.heading("Training", status)]
    if result.get("error"):
        parts.append(html.paragraph(str(result["error"]), "bad"))
    parts += [html.paragraph(str(finding["text"]), "caution") for finding in result.get("findings", ())]
    if rows := list(read_rows(run / EVALUATIONS)):
        parts.append(html.image(charts.learning_curves(rows), "Learning curves"))
    main = [name for name in _MAIN_SETTINGS if config.get(name) not in (None, {})]
    every = [name for name in config if name.isupper() or name == "versions"]
    return [*parts, _settings(config, main), html.folded("All settings", _settings(config, every))]


def _settings(config: Json, names: list[str]) -> str:
    rows = [[name, _as_text(config[name])] for name in names]
    return html.table(tables.Table(["Setting in training", "Value"], rows), "settings")


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
