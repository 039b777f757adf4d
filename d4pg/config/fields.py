"""How a setting is declared, and how a value that a user typed becomes its type."""

import dataclasses
import math
import os
import typing
from dataclasses import dataclass
from typing import Any

import numpy as np

from d4pg.errors import Refusal

_WORDS = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "text in quotes",
    dict: "a dict with text keys",
    type(None): "None",
}


@dataclass(frozen=True)
class Rule:
    doc: str
    low: float | None = None
    high: float | None = None
    above: float | None = None
    below: float | None = None
    choices: tuple[str, ...] = ()
    algos: tuple[str, ...] = ()  # those that it affects; empty for all
    fixed: bool = False  # a resumed run cannot change it
    heading: str = ""  # starts a group in params.py and the docs

    def allowed(self) -> str:
        if self.choices:
            return "one of " + ", ".join(f'"{choice}"' for choice in self.choices)
        bounds = {"at least": self.low, "above": self.above, "at most": self.high, "below": self.below}
        return " and ".join(f"{words} {bound:,}" for words, bound in bounds.items() if bound is not None)

    def admits(self, number: float) -> bool:
        return (
            (self.low is None or number >= self.low)
            and (self.high is None or number <= self.high)
            and (self.above is None or number > self.above)
            and (self.below is None or number < self.below)
        )


def setting(default: Any, doc: str, **rule: Any) -> Any:
    metadata = {"rule": Rule(doc, **rule)}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def rules(settings_class: Any) -> dict[str, Rule]:
    return {field.name: field.metadata["rule"] for field in dataclasses.fields(settings_class)}


def checked(settings_class: Any, name: str, value: Any) -> Any:
    """`value` as the setting's type, or a refusal."""
    field = settings_class.__dataclass_fields__[name]
    if field.type is Any:
        return value
    rule: Rule = field.metadata["rule"]
    kinds = typing.get_args(field.type) or (field.type,)
    try:
        converted = _convert(value, kinds)
    except (TypeError, OverflowError):
        wanted = " or ".join(_WORDS[kind] for kind in kinds)
        hint = " A comma makes a tuple: write 0.99 or 1_000_000." if isinstance(value, tuple) else ""
        raise Refusal(f"{name} must be {wanted}, not {value!r:.80}.{hint}") from None
    if isinstance(converted, str) and rule.choices:
        matches = [choice for choice in rule.choices if choice.lower() == converted.strip().lower()]
        if matches:
            return matches[0]
    elif not isinstance(converted, int | float) or rule.admits(converted):
        return converted
    raise Refusal(f"{name} must be {rule.allowed()}, not {value!r:.80}.")


def _convert(value: Any, kinds: tuple[type, ...]) -> Any:
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        # Through text, so that float32(0.99) means 0.99.
        value = float(str(value)) if value.dtype.kind == "f" else value.item()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if value is None and dict in kinds and type(None) not in kinds:
        return {}
    if bool in kinds and str(value).lower() in ("true", "false", "1", "0"):
        return str(value).lower() in ("true", "1")
    if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
        if float in kinds:
            return float(value)
        if int in kinds and value == int(value):
            return int(value)
        if str in kinds and isinstance(value, int):  # RUN_DIR=2026 on a command line
            return str(value)
    if isinstance(value, dict) and dict in kinds and all(isinstance(key, str) for key in value):
        return dict(value)
    if isinstance(value, str) and str in kinds and value.strip() and "\0" not in value:
        return value
    if value is None and type(None) in kinds:
        return None
    raise TypeError
