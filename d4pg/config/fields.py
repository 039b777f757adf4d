"""How a setting is declared, and how a value that a user typed becomes its type."""

import dataclasses
import math
import os
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from d4pg.errors import Refusal

MOST_UNITS, _MOST_LAYERS = 8192, 64

# Users type these as dicts. They are held as pairs, because JSON would turn an index into text.
Signal = str | int  # a key of a Dict observation, or an index into a flat one
SignalPairs = tuple[tuple[Signal, Signal], ...]
Bounds = tuple[tuple[Signal, tuple[float | None, float | None]], ...]
Ranges = tuple[tuple[str, tuple[float, float]], ...]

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
    """A setting's help text and allowed values. `low` and `high` are inclusive, and `above` and `below` are not."""

    doc: str
    low: float | None = None
    high: float | None = None
    above: float | None = None
    below: float | None = None
    choices: tuple[str, ...] = ()
    algos: tuple[str, ...] = ()  # those that it affects; empty for all
    fixed: bool = False  # a resumed run cannot change it
    parse: Callable[[str, object], object] | None = None  # for a type that is not a plain one
    heading: str = ""  # starts a group in params.py and the docs

    def allowed(self) -> str:
        """The allowed values in words, such as "above 0 and at most 1"."""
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


def setting(default: object, doc: str, **rule: Any) -> Any:
    """A dataclass field that carries a Rule."""
    metadata = {"rule": Rule(doc, **rule)}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def rules(settings_class: type) -> dict[str, Rule]:
    """Each setting's Rule, by name and in the order of declaration."""
    return {field.name: field.metadata["rule"] for field in dataclasses.fields(settings_class)}


def checked(settings_class: type, name: str, value: object) -> object:
    """`value` as the setting's type, or a refusal."""
    field = next(field for field in dataclasses.fields(settings_class) if field.name == name)
    rule: Rule = field.metadata["rule"]
    if rule.parse:
        return field.default if value is None else rule.parse(name, value)
    if field.type is object:
        return value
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


def _convert(value: object, kinds: tuple) -> object:
    """`value` as exactly one of the plain types in `kinds`, which a file can store. Otherwise raises TypeError."""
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
        return str.__str__(value)  # the text itself, even of an enum's member
    if value is None and type(None) in kinds:
        return None
    raise TypeError


def _items(value: object) -> list:
    """A lone value stands for a list of one."""
    return list(value) if isinstance(value, list | tuple) or np.ndim(value) == 1 else [value]  # type: ignore[call-overload, arg-type]


def _each(name: str, value: object, kind: type, wanted: str) -> tuple:
    """Each item of `value` as `kind`. The refusal says that the setting must be `wanted`."""
    try:
        return tuple(_convert(item, (kind,)) for item in _items(value))
    except (TypeError, OverflowError, ValueError):
        raise Refusal(f"{name} must be {wanted}, not {value!r:.80}.") from None


# The functions below are the `parse` of a Rule. Each takes the setting's name and the user's value, and returns the
# value in its stored form or raises Refusal.


def texts(name: str, value: object) -> tuple[str, ...] | None:
    ordered = sorted(value) if isinstance(value, set) else value
    return _each(name, ordered, str, "text in quotes, or a list of such") or None


def keys_or_flag(name: str, value: object) -> bool | tuple[str, ...]:
    if str(value).lower() in ("true", "false"):
        return str(value).lower() == "true"
    return texts(name, value) or False


def positive_numbers(name: str, value: object) -> tuple[float, ...]:
    numbers = _each(name, np.ravel(value) if isinstance(value, np.ndarray) else value, float, "a number or a list")
    if not numbers or min(numbers) <= 0:
        raise Refusal(f"{name} must be above 0, not {value!r:.80}. For no limit, leave it out.")
    return numbers


def a_callable(name: str, value: object) -> object:
    if not (callable(value) or (isinstance(value, str) and ":" in value and "\0" not in value)):
        raise Refusal(f'{name} must be a callable, "module:name" or "file.py:name", not {value!r:.80}.')
    return value


def name_or_code(*names: str) -> Callable[[str, object], object]:
    """The parser of a setting that is one of `names`, in any case, or a class."""

    def parse(name: str, value: object) -> object:
        if callable(value) or (isinstance(value, str) and ":" in value):
            return a_callable(name, value)
        for choice in names:
            if isinstance(value, str) and value.strip().lower() == choice.lower():
                return choice
        choices = ", ".join(f'"{choice}"' for choice in names)
        raise Refusal(f'{name} must be one of {choices}, a class or "file.py:name", not {value!r:.80}.')

    return parse


def code_list(name: str, value: object) -> tuple:
    """Objects, or their names as "file.py:name". A lone one stands for a list of one."""
    items = tuple(value) if isinstance(value, list | tuple) else (value,)
    for item in items:
        if item is None or isinstance(item, str | int | float | dict | list | tuple):
            a_callable(f"Each item of {name}", item)
    return items


def network(name: str, value: object) -> object:
    if callable(value) or isinstance(value, str):
        return a_callable(name, value)
    widths = _each(name, value, int, "a list of widths, or a function of a Keras tensor")
    if len(widths) > _MOST_LAYERS or not all(0 < width <= MOST_UNITS for width in widths):
        raise Refusal(f"{name} may have up to {_MOST_LAYERS} widths, each from 1 to {MOST_UNITS:,}.")
    return widths


def controller(name: str, value: object) -> object:
    return "pi" if isinstance(value, str) and value.strip().lower() == "pi" else a_callable(name, value)


def signal_pairs(name: str, value: Any) -> SignalPairs | None:
    """A dict such as TRACKING as (measurement, set-point) pairs, or None if it is empty."""
    try:
        pairs = tuple((_signal(measured), _signal(target)) for measured, target in dict(value).items())
    except (TypeError, ValueError):
        raise Refusal(f'{name} must be a dict such as {{"pv": "sp"}} or {{0: 3}}, not {value!r:.80}.') from None
    return pairs or None


def bounds(name: str, value: Any) -> Bounds | None:
    try:
        pairs = tuple((_signal(key), (_bound(low), _bound(high))) for key, (low, high) in dict(value).items())
    except (TypeError, ValueError):
        raise Refusal(f'{name} must be a dict such as {{"wall": (None, 300)}}, not {value!r:.80}.') from None
    for key, (low, high) in pairs:
        if low is None and high is None:
            raise Refusal(f"{name} gives {key!r} neither a lower nor an upper bound. Give one, or leave it out.")
        if low is not None and high is not None and low >= high:
            raise Refusal(f"{name} must give {key!r} its lower bound first, not ({low:g}, {high:g}).")
    return pairs or None


def ranges(name: str, value: Any) -> Ranges | None:
    """Whole numbers stay whole, so that a range of them can be drawn from as such."""
    try:
        pairs = tuple((_text(key), (_number(low), _number(high))) for key, (low, high) in dict(value).items())
    except (TypeError, ValueError):
        raise Refusal(f'{name} must be a dict of ranges such as {{"mass": (1.0, 2.0)}}, not {value!r:.80}.') from None
    for key, (low, high) in pairs:
        if low > high:
            raise Refusal(f"{name} must give {key!r} its lowest value first, not ({low:g}, {high:g}).")
    return pairs or None


def _signal(value: object) -> Any:
    return _convert(value, (str,) if isinstance(value, str) else (int,))


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def _number(value: object) -> Any:
    return _convert(value, (int,) if isinstance(value, int | np.integer) else (float,))


def _bound(value: object) -> Any:
    """An infinite bound is no bound."""
    return None if value in (None, math.inf, -math.inf) else _convert(value, (float,))
