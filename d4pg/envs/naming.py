"""What ENV refers to, worked out without making an environment."""

import difflib
import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from d4pg.config.presets import NAMESPACES, OLD_IDS
from d4pg.console import notice
from d4pg.errors import Refusal
from d4pg.user_code import is_installed, search_first

_LONGEST_FOLDER_NAME = 100
_IMPORT_PATH = re.compile(r"[^\W\d][\w.]*")


def split(name: str) -> tuple[str, str]:
    """The module or file of a name, empty for a plain id, and what follows it."""
    place, _, attribute = name.rpartition(":")
    return place.strip(), attribute.strip()


def canonical_name(env: Any) -> str:
    """The text that stands for ENV in folders, policies and checkpoints."""
    if env is None:
        raise Refusal('ENV is not set. Give one, such as ENV="Pendulum-v1", or run `d4pg init` for a params.py.')
    search_first(Path.cwd())
    if callable(env):
        return _name_of_callable(env)
    if not isinstance(env, str) or not env.strip():
        raise Refusal(
            f"ENV must be an id, a class or a function, not {env!r:.60}. Each worker makes its own environment, "
            "so give the class without calling it, and its arguments in ENV_KWARGS."
        )
    place, attribute = split(env)
    if place.endswith(".py"):
        path = Path(place).expanduser().resolve()
        if not path.is_file():
            raise Refusal(f"ENV names the file {path}, which does not exist. Check the path.")
        return f"{path}:{attribute}"
    if attribute.endswith(".py"):
        raise Refusal(f'ENV names a file but nothing in it. Write ENV="{attribute}:YourClass".')
    if place and not _IMPORT_PATH.fullmatch(place):
        raise Refusal(f'ENV={env!r} is not of the form "module:name" or "path/to/file.py:name".')
    return f"{place}:{attribute}" if place else _canonical_id(attribute)


def _name_of_callable(factory: Any) -> str:
    mark = ""  # of a callable that holds more than its name says
    while isinstance(factory, functools.partial):
        factory, mark = factory.func, "<bound>" if factory.args else mark
    named, mark = (factory, mark) if hasattr(factory, "__qualname__") else (type(factory), "<bound>")
    module = sys.modules.get(named.__module__)
    file = getattr(module, "__file__", None)
    loose_file = file and not getattr(module, "__package__", None) and not is_installed(Path(file))
    return f"{Path(file).resolve() if file and loose_file else named.__module__}:{named.__qualname__}{mark}"


def _canonical_id(given: str) -> str:
    for old, new in OLD_IDS.items():
        if given.lower() == old.lower():
            notice(f"{old} is retired, so this uses {new}.")
            return new
    namespace, slash, rest = given.partition("/")
    if slash and namespace.lower() in NAMESPACES:
        module, extra = NAMESPACES[namespace.lower()]
        if extra:  # too slow to import here; the worker checks the rest
            return f"{namespace.lower()}/{rest}"
        importlib.import_module(module)
    return match_id(given, registered())


def registered() -> dict[str, Any]:
    """The specs of every id that Gymnasium knows, and gym too if the user has imported it."""
    import gymnasium

    old_gym = sys.modules.get("gym")
    return {**(old_gym.envs.registry if old_gym else {}), **gymnasium.registry}


def match_id(given: str, ids: Iterable[str]) -> str:
    by_lower_case = {known.lower(): known for known in ids}
    if given in ids:
        return given
    if given.lower() in by_lower_case:
        return by_lower_case[given.lower()]
    versions = sorted(known for known in by_lower_case if known.rpartition("-v")[0] == given.lower())
    if versions:
        return by_lower_case[versions[-1]]
    nearest = difflib.get_close_matches(given.lower(), by_lower_case, n=1)
    advice = f"Did you mean {by_lower_case[nearest[0]]}? " if nearest else ""
    raise Refusal(f'ENV={given!r} is not a registered id. {advice}Name your own as "path/to/file.py:Class".')


def can_be_found(name: str) -> bool:
    """Whether a canonical name is enough to make the environment again, in another program."""
    place, attribute = split(name)
    if "<" in attribute or place == "__main__":  # made inside a function, or typed at a prompt
        return False
    return not place or place.endswith(".py") or importlib.util.find_spec(place.partition(".")[0]) is not None


def is_stock(name: str) -> bool:
    """Whether a name is one of the public tasks, of which a process can hold many."""
    if ":" in name:
        return False
    if name.partition("/")[0] in NAMESPACES:
        return True
    return str(registered()[name].entry_point).startswith("gymnasium.")


def folder_name(name: str) -> str:
    """One harmless path component for a canonical name. It stays the same when the user's folder moves."""
    place, attribute = split(name)
    if place and _IMPORT_PATH.fullmatch(attribute):
        attribute = f"{Path(place).stem if place.endswith('.py') else place.rpartition('.')[2]}.{attribute}"
    return re.sub(r"[^\w.-]+", "_", attribute).strip("._-")[-_LONGEST_FOLDER_NAME:] or "env"


def local_file(name: str) -> Path | None:
    """The user's own file or package behind a name, found without importing it."""
    place, _ = split(name)
    if place.endswith(".py"):
        path = Path(place)
    else:
        found = importlib.machinery.PathFinder.find_spec(place.partition(".")[0]) if place else None
        if found is None:
            return None
        path = Path(next(iter(found.submodule_search_locations or ()), found.origin or ""))
    return None if is_installed(path) else path


def is_environment_class(candidate: Any) -> bool:
    return inspect.isclass(candidate) and hasattr(candidate, "step") and hasattr(candidate, "reset")
