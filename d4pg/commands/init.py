"""The settings that most users change, as `d4pg init` writes them and as `--help` lists them."""

from textwrap import TextWrapper, indent

from d4pg.config.fields import rules
from d4pg.config.presets import PRESETS
from d4pg.config.settings import PlaySettings, Settings

_USUAL = {
    Settings: (
        *("ENV", "ENV_KWARGS", "ALGO", "PRESET", "RANDOM_SEED", "DISCOUNT_RATE"),
        *("MAX_ENV_STEPS", "MAX_SECONDS", "EVAL_EVERY", "NUM_AGENTS", "RUN_DIR", "RESUME"),
    ),
    PlaySettings: ("CKPT", "NUM_EPS_PLAY", "SHOW_CRITIC", "RENDER"),
}
_TEMPLATE = '''"""Settings for d4pg. Only ENV is needed. The others that most users change show their defaults.

The repository's docs/settings.md lists every setting. Any can be added here, or given as NAME=VALUE to a command.
"""


class train_params:
{train}


class play_params:
    """With nothing set, plays the best policy of the newest run of train_params' ENV."""

{play}
'''


def params_template() -> str:
    return _TEMPLATE.format(train=_class_body(Settings), play=_class_body(PlaySettings))


def usual_settings_help(for_play: bool) -> str:
    """The end of a command's --help."""
    settings_class = PlaySettings if for_play else Settings
    lines = ["the settings that most users change (docs/settings.md lists all):"]
    for name in _USUAL[settings_class]:
        wrapper = TextWrapper(79, initial_indent=f"  {name:<15}", subsequent_indent=" " * 17, break_on_hyphens=False)
        lines += wrapper.wrap(meaning(settings_class, name))
    return "\n".join(lines)


def literal(value: object) -> str:
    """The value as a person would write it in Python."""
    if isinstance(value, int) and value >= 10_000:
        return f"{value:_}"
    return f'"{value}"' if isinstance(value, str) else repr(value)


def meaning(settings_class: type, name: str) -> str:
    """A setting's description, with the values that it can take unless it names them itself."""
    rule = rules(settings_class)[name]
    choices = [literal(choice) for choice in (PRESETS if name == "PRESET" else rule.choices)]
    return rule.doc if all(choice in rule.doc for choice in choices) else f"{rule.doc} Choices: {', '.join(choices)}."


def _class_body(settings_class: type) -> str:
    """Each usual setting under its description. All but ENV are commented out."""
    defaults = settings_class()
    wrapper = TextWrapper(116, initial_indent="# ", subsequent_indent="# ", break_on_hyphens=False)
    paragraphs = []
    for name in _USUAL[settings_class]:
        comment = wrapper.fill(meaning(settings_class, name))
        line = 'ENV = "Pendulum-v1"' if name == "ENV" else f"# {name} = {literal(getattr(defaults, name))}"
        paragraphs.append(f"{comment}\n{line}")
    return indent("\n\n".join(paragraphs), "    ")
