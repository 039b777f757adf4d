"""Reading what the user wrote: a params file, and NAME=VALUE on the command line."""

import ast
import inspect
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from d4pg.config.fields import rules
from d4pg.config.settings import PlaySettings, Settings
from d4pg.console import notice
from d4pg.errors import Refusal
from d4pg.files import Json, user_path
from d4pg.user_code import import_file

_CLASSES = {"train_params": Settings, "play_params": PlaySettings}


def read_params(file: str | None) -> tuple[Json, Json]:
    """The values in train_params and in play_params. Without `file`, reads params.py if there is one."""
    path = user_path(file or "params.py")
    if file is None and not path.exists():
        return {}, {}
    module = _import_params(path)
    misplaced = any(name in rules(Settings) or name.lower().endswith("params") for name in vars(module))
    if misplaced and not any(hasattr(module, name) for name in _CLASSES):
        raise Refusal(
            f"{path} has no class train_params or play_params. Put the settings inside "
            "`class train_params:`, as in the file that `d4pg init` writes."
        )
    if hasattr(module, "test_params"):
        notice(f"test_params in {path} is ignored. Training evaluates as it goes, and `d4pg evaluate` scores a policy.")
    return _settings_in_class(module, "train_params"), _settings_in_class(module, "play_params")


def parse_assignments(assignments: Sequence[str]) -> Json:
    """Each NAME=VALUE as a Python literal, or as text where it is none. Nothing is evaluated."""
    values: Json = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals or not name.strip():
            raise Refusal(f"Cannot read {assignment!r}. Write settings as NAME=VALUE, with no spaces around =.")
        try:
            with warnings.catch_warnings(action="ignore"):
                values[name.strip()] = ast.literal_eval(text.strip())
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            values[name.strip()] = text
        if name.strip().endswith(("_DIR", "_FILE")) and not isinstance(values[name.strip()], str | None):
            values[name.strip()] = text  # 2026_12_25 is a folder's name here, not a number
    return values


def _import_params(path: Path) -> ModuleType:
    try:
        return import_file(path)
    except Refusal:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path.resolve())]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise Refusal(f"{where}: {type(error).__name__}: {error}. Correct the Python there.") from None


def _settings_in_class(module: ModuleType, class_name: str) -> Json:
    holder = getattr(module, class_name, None)
    if holder is None:
        return {}
    known = rules(_CLASSES[class_name])
    values: Json = {}
    for name in dir(holder):
        value = getattr(holder, name)
        if name.startswith("_") or inspect.ismodule(value):
            continue
        if name.isupper():
            values[name] = value
        # Older files keep a helper such as `env = Wrapper(ENV)` beside the setting itself.
        elif name.upper() in known and not (name == "env" and hasattr(holder, "ENV")):
            raise Refusal(f"{class_name}.{name} is a setting in the wrong case. Write it as {name.upper()}.")
    return values
