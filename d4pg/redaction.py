"""What may leave a run's folder, in policy files, exports, reports and trackers.

A secret cannot be recognised by its looks, so the simulator's arguments are withheld by default. Their text leaves
only under a name in SHARED_KWARGS, and their numbers unless the name suggests a credential. No home folder is named.
"""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

WITHHELD = "<withheld>"  # stands for a value that only its owner can give again
HOME = "<home>"  # stands for the user's home folder, which `expand_home` puts back

_MARK = "\0"  # stands for WITHHELD while words are being replaced, since it is none itself
_ARGUMENT_SETTINGS = ("ENV_KWARGS", "EVAL_ENV_KWARGS")
_TAGS_WITHOUT_TEXT = ("__array__", "__object__")  # by which `to_json` marks numbers, and the name of a type
# Matched against a name's words. It spares max_tokens, low_pass and spin.
_CREDENTIAL = re.compile(
    r"secret|pass ?(w|code|phrase)|pwd|credential|licen[cs]e|login|cookie|bearer|authori[sz]ation"
    r"|(token|key|psk|pw|otp|jwt|auth|creds?|(?<!s)pin|(access|activation|pin|security|unlock) ?code)\b"
    r"|(?<!by)(?<!low)(?<!high)(?<!band)(?<!low )(?<!high )(?<!band )pass\b"
)
_PATH_START = r"(?:(?<![\w.>-])|(?<=-[IL]))"  # also after a compiler's flag
_USER_IN_PATH = re.compile(
    rf"((?:{_PATH_START}(?:/home|/Users|/mnt/[a-z]/Users)|:\\+Users)[/\\]+)"
    r"(?:[\w.-]+(?: [\w.-]+){1,2}(?=\\)|[^/\\\s:\"']+)"  # on Windows a name may have spaces
)


def redact_arguments(arguments: Mapping[str, Any], shared: Collection[str] | None = None) -> dict[str, Any]:
    """A simulator's arguments as they may be handed over, plain or as `to_json` gives them.

    `shared` is SHARED_KWARGS. Inside a shared argument, an entry whose name suggests a credential is still withheld.
    """
    public = {
        name: _public(value, with_text=True) if name in (shared or ()) else _public_entry(name, value, with_text=False)
        for name, value in arguments.items()
    }
    return hide_homes(public)


def redact_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Some or all of a run's settings as they may be handed over, by the SHARED_KWARGS among them."""
    public = dict(settings)
    for name in _ARGUMENT_SETTINGS:
        if isinstance(settings.get(name), Mapping):
            public[name] = redact_arguments(settings[name], settings.get("SHARED_KWARGS"))
    if settings.get("RAY_ADDRESS"):  # it may hold a login
        public["RAY_ADDRESS"] = WITHHELD
    return hide_homes(public)


def redact_message(text: str, settings: Mapping[str, Any] | list[Mapping[str, Any]]) -> str:
    """An error's text, without any word of what is withheld from `settings`, which may be a list of several sets.

    A simulator may also quote what it read elsewhere, so addresses and the likes of token=abc go too.
    """
    private: set[str] = set()
    for each in settings if isinstance(settings, list) else [settings]:
        public = redact_settings(each)
        for name in (*_ARGUMENT_SETTINGS, "RAY_ADDRESS"):
            private.update(_withheld_texts(each.get(name), public.get(name)))
    private |= {word for secret in private for word in re.findall(r"[\w-]{2,}", secret)}
    text = re.sub(r"\b\w+://\S+", _MARK, text)
    text = re.sub(r"\b(\w+)=\S+", lambda pair: f"{pair[1]}={_MARK}" if _suggests_credential(pair[1]) else pair[0], text)
    for secret in sorted((secret for secret in private if secret and secret in text), key=len, reverse=True):
        is_short = len(secret) < 5  # so it occurs inside other words by chance
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)" if is_short else re.escape(secret), _MARK, text)
    return hide_homes(text).replace(_MARK, WITHHELD)


def hide_homes(value: Any) -> Any:
    """A copy of text, or of dicts and lists of it, with HOME for the user's home folder and no other user's name."""
    return _map_text(value, _hide_homes_in_text)


def expand_home(value: Any) -> Any:
    """A copy of redacted JSON, with this user's home folder in place of each HOME."""
    return _map_text(value, lambda text: text.replace(HOME, os.path.expanduser("~")))


def is_withheld(value: object) -> bool:
    """Whether something was taken out of `value` that `expand_home` cannot put back."""
    return WITHHELD in repr(value)


def is_redacted_from(public: Any, private: Any) -> bool:
    """Whether two JSON values agree wherever the first shows anything, whichever release redacted it."""
    if isinstance(public, dict) and isinstance(private, dict):
        return public.keys() == private.keys() and all(is_redacted_from(public[key], private[key]) for key in public)
    if isinstance(public, list) and isinstance(private, list):
        return len(public) == len(private) and all(map(is_redacted_from, public, private))
    if isinstance(public, str) and isinstance(private, str) and (WITHHELD in public or HOME in public):
        shown = public.replace(HOME, WITHHELD).split(WITHHELD)
        return private.startswith(shown[0]) and private.endswith(shown[-1])
    return public == WITHHELD or repr(public) == repr(private)  # by which NaN equals itself


def _public(value: Any, with_text: bool) -> Any:
    """An argument, or a part of one, with WITHHELD for whatever may not leave."""
    if isinstance(value, Mapping):
        if any(tag in value for tag in _TAGS_WITHOUT_TEXT):
            return value
        has_text = "__path__" in value or not all(re.fullmatch(r"[\w .-]*", str(name)) for name in value)
        if has_text and not with_text:  # a key that is no mere name may be an address
            return WITHHELD
        return {name: _public_entry(name, item, with_text) for name, item in value.items()}
    if isinstance(value, list | tuple):
        if any(isinstance(item, str) for item in value) and not with_text:  # it may name a number: ["--pin", 1234]
            return WITHHELD
        items = [_public(item, with_text) for item in value]
        return items if isinstance(value, list) else tuple(items)
    is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    return value if with_text or is_array or isinstance(value, int | float | None) else WITHHELD


def _public_entry(name: object, value: Any, with_text: bool) -> Any:
    if _suggests_credential(str(name)) and not isinstance(value, bool | None):  # which are too little to be one
        return WITHHELD
    return _public(value, with_text)


def _suggests_credential(name: str) -> bool:
    words = re.sub(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])", " ", name).lower()  # "db password" for dbPassword2
    return bool(_CREDENTIAL.search(words))


def _withheld_texts(private: Any, public: Any) -> Iterator[str]:
    """The text of each value in `private` that its redacted copy does not show."""
    if isinstance(private, Mapping):
        for name, item in private.items():
            yield from _withheld_texts(item, public.get(name, WITHHELD) if isinstance(public, Mapping) else public)
    elif isinstance(private, list | tuple):
        for index, item in enumerate(private):
            yield from _withheld_texts(item, public[index] if isinstance(public, list | tuple) else public)
    elif isinstance(public, str) and public == WITHHELD:
        yield str(private)


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {_map_text(name, change): _map_text(item, change) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_map_text(item, change) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, os.PathLike):
        return Path(change(os.fspath(value)))
    return change(value) if isinstance(value, str) else value


def _hide_homes_in_text(text: str) -> str:
    home = os.path.expanduser("~")
    for spelling in (home, os.path.realpath(home), Path(home).as_posix()):
        if Path(spelling).name:  # a container's home may be "/"
            text = re.sub(rf"{_PATH_START}{re.escape(spelling)}(?![\w.-])", HOME, text)
    return _USER_IN_PATH.sub(rf"\g<1>{WITHHELD}", text)
