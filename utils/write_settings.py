"""Rewrites params.py and docs/settings.md from the settings' declarations.

python -m utils.write_settings
"""

import statistics
from collections.abc import Mapping
from pathlib import Path

from d4pg.algorithms.builtin import algorithm
from d4pg.commands.init import literal, meaning, params_template
from d4pg.config.fields import Rule, rules
from d4pg.config.presets import BUDGETS, DEFAULT_BUDGET, PLAIN, PRESETS
from d4pg.config.settings import ALGOS, PlaySettings, Settings

ROOT = Path(__file__).resolve().parent.parent
PAGE = """# Settings

<!-- Written by `python -m utils.write_settings` from d4pg/config. -->

`params.py` holds two plain classes, `train_params` and `play_params`, and either may be missing. Their upper-case names
are settings, and other names are yours. `d4pg init` writes such a file with the settings that most users change.

Values come from the defaults, then `PRESET`, then the params file, then `NAME=VALUE` on the command line, and the later
source wins. A `VALUE` is a Python literal or else text, and is never evaluated. `--params FILE` names another file than
`./params.py`. `d4pg.train(NAME=value)` takes the same names and reads no file.

A run stops at the first limit that it reaches, counted across resumes, and its schedules run over that budget.
Settings marked * cannot change on a [resume](reliability.md#resuming). A *half range* is half of the distance between
an actuator's bounds.

## train_params
{train}

## play_params
{play}

## Presets

A preset is a shorthand for the settings beside it. *Plain* turns off what our recipe adds to the papers:
{plain}.

| `PRESET` | For | Sets |
| --- | --- | --- |
{presets}

## Other algorithms' defaults

| `ALGO` | Sets |
| --- | --- |
{algorithms}

## Default budgets

With no limit set, a run takes {budget:,} steps, except for these.

| Task | Steps |
| --- | --- |
{budgets}
"""
_LIMITS_OF_SIZE = range(11, 2**31)
PRESET_PURPOSES = {
    "paper": "The D4PG paper's recipe",
    "classic": "The settings of the common TF1 scripts",
    "large": "The networks that the biggest tasks get by default",
    "big-machine": "Many cores or a GPU",
    "far-sighted": "Actions that pay off hundreds of steps later",
    "bold": "Tasks whose penalty for failing teaches a policy to stand still",
    "cautious": "Bodies that fall easily",
}


def settings_page() -> str:
    presets = [
        _row(f"`{name}`", PRESET_PURPOSES.get(name, ""), _beyond_plain(values)) for name, values in PRESETS.items()
    ]
    algorithms = [_row(f"`{name}`", _beyond_plain(algorithm(name).defaults)) for name in ALGOS if name != Settings.ALGO]
    budgets = [_row(env, "; ".join(f"{algo} {steps:,}" for algo, steps in row.items())) for env, row in BUDGETS.items()]
    return PAGE.format(
        train=_tables(Settings),
        play=_tables(PlaySettings),
        plain=_assignments(PLAIN),
        presets="\n".join(presets),
        algorithms="\n".join(algorithms),
        budget=DEFAULT_BUDGET,
        budgets="\n".join(budgets),
    )


def _tables(settings_class: type) -> str:
    """A table for each group of settings. The algorithms that most of a group are for are named once, above it."""
    groups: list[dict[str, Rule]] = []
    for name, rule in rules(settings_class).items():
        if rule.heading:
            groups.append({})
        groups[-1][name] = rule
    defaults = settings_class()
    lines = []
    for group in groups:
        usual = statistics.mode(rule.algos for rule in group.values())
        lines += ["", f"### {next(iter(group.values())).heading}", ""]
        if usual:
            lines += [f"Unless a row says otherwise, these are for {', '.join(usual)}.", ""]
        lines += ["| Name | Default | Meaning |", "| --- | --- | --- |"]
        for name, rule in group.items():
            text = meaning(settings_class, name)
            if isinstance(rule.high, int) and rule.high in _LIMITS_OF_SIZE:  # a refusal states any other bound
                text += f" At most {rule.high:,}."
            if rule.algos != usual:
                text += f" For {', '.join(rule.algos) or 'all'}."
            lines.append(_row(f"`{name}`{'*' * rule.fixed}", f"`{literal(getattr(defaults, name))}`", text))
    return "\n".join(lines)


def _assignments(values: Mapping[str, object]) -> str:
    return ", ".join(f"`{name}={literal(value)}`" for name, value in values.items())


def _beyond_plain(values: Mapping[str, object]) -> str:
    if not PLAIN.keys() <= values.keys():
        return _assignments(values)
    return "Plain, then " + _assignments(
        {name: value for name, value in values.items() if PLAIN.get(name, ...) != value}
    )


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    (ROOT / "params.py").write_text(params_template())
    (ROOT / "docs" / "settings.md").write_text(settings_page())
