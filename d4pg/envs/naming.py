"""What ENV refers to, worked out without making an environment, and whether a stored policy's ENV may be trusted."""

import contextlib
import copy
import difflib
import functools
import hashlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import json
import os
import re
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from d4pg.config.presets import NAMESPACES, OLD_IDS
from d4pg.console import notice, say
from d4pg.errors import Refusal
from d4pg.files import Json, from_json, lost_in_json, to_json, user_path
from d4pg.user_code import file_of, find_callable, is_installed, search_first

_LONGEST_FOLDER_NAME = 100
_SAME_LAUNCH_SECONDS = 600
_IMPORT_PATH = re.compile(r"[^\W\d][\w.]*")


def split(name: str) -> tuple[str, str]:
    """The module or file of a name, empty for a plain id, and what follows it."""
    place, _, attribute = name.rpartition(":")
    return place.strip(), attribute.strip()


def canonical_name(env: object) -> str:
    """The text that stands for ENV in folders, policies and checkpoints."""
    if env is None:
        raise Refusal('ENV is not set. Give one, such as ENV="Pendulum-v1", or run `d4pg init` for a params.py.')
    if callable(env):
        search_first(Path.cwd())
        return name_of_callable(env)
    if not isinstance(env, str) or not env.strip():
        raise Refusal(
            f"ENV must be an id, a class or a function, not {env!r:.60}. Each worker makes its own environment, "
            "so give the class without calling it, and its arguments in ENV_KWARGS."
        )
    place, attribute = split(env)
    if place:
        search_first(Path.cwd())
    if place.endswith(".py"):
        path = user_path(place).resolve()
        if not path.is_file():
            raise Refusal(f"ENV names the file {path}, which does not exist. Check the path.")
        return f"{path}:{attribute}"
    if attribute.endswith(".py"):
        raise Refusal(f'ENV names a file but nothing in it. Write ENV="{attribute}:YourClass".')
    if place and not _IMPORT_PATH.fullmatch(place):
        raise Refusal(f'ENV={env!r} is not of the form "module:name" or "path/to/file.py:name".')
    return f"{place}:{attribute}" if place else _canonical_id(attribute)


def name_of_callable(factory: Any) -> str:
    """Its "file:name" or "module:name". It ends in "<bound>" if the callable holds state that a name cannot give."""
    mark = ""
    while isinstance(factory, functools.partial):
        mark = "<bound>" if factory.args else mark
        factory = factory.func
    named, mark = (factory, mark) if hasattr(factory, "__qualname__") else (type(factory), "<bound>")
    module = sys.modules.get(named.__module__)
    file = getattr(module, "__file__", None)
    loose_file = (
        file and os.path.isfile(file) and not (getattr(module, "__package__", None) or is_installed(Path(file)))
    )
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

    old = sys.modules["gym"].envs.registry if sys.modules.get("gym") else {}
    return {**(old if isinstance(old, dict) else {}), **gymnasium.registry}


def spec_of(name: str) -> Any:
    """An id's registration in this process, which a worker would not have. None for any other name."""
    if ":" in name or name.partition("/")[0] in NAMESPACES:
        return None
    return with_creator(registered()[name], sys.modules["__main__"])


def modules_of(name: str, spec: Any = None) -> list[str]:
    """The module that a name or its id's `spec` points to, by the names under which this process has imported it."""
    place, _ = split(str(spec.entry_point) if spec else name)
    if not place.endswith(".py"):
        return [place] if place in sys.modules else []
    candidates = [key for key in list(sys.modules) if Path(place).stem in key]
    return [key for key in candidates if file_of(sys.modules[key]) == Path(place)]


def with_creator(spec: Any, main: ModuleType) -> object:
    """An entry point in "__main__" means the module that registered it, which a worker's is not."""
    if not (isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:")):
        return spec
    spec = copy.copy(spec)
    spec.entry_point = find_callable(getattr(main, split(spec.entry_point)[1], spec.entry_point), "entry_point")
    return spec


def match_id(given: str, ids: Iterable[str]) -> str:
    """The id that is meant: in any letter case, and the newest version if none is given."""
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
    raise Refusal(
        f'ENV={given!r} is not a registered id. {advice}If a package registers it, write ENV="package:{given}". '
        'Name your own as "path/to/file.py:Class".'
    )


def can_be_found(name: str) -> bool:
    """Whether a canonical name is enough to make the environment again, in another program."""
    place, attribute = split(name)
    if "<" in attribute or place == "__main__":  # made inside a function, or typed at a prompt
        return False
    return not place or place.endswith(".py") or importlib.util.find_spec(place.partition(".")[0]) is not None


def is_public_task(name: str) -> bool:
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


def is_environment_class(candidate: object) -> bool:
    return inspect.isclass(candidate) and hasattr(candidate, "step") and hasattr(candidate, "reset")


def provenance(name: str) -> Json:
    """What a policy needs to find its environment again, and to show that it was made with this user's own code."""
    if file := local_file(name):
        return {"mark": _mark(file)}
    spec = spec_of(name)
    if spec is None or not is_public_task(name) or lost_in_json(spec.kwargs):
        return {}
    # The user may have registered it, or registered it again, on one of Gymnasium's classes.
    return {"spec": {"entry_point": spec.entry_point, "kwargs": to_json(spec.kwargs), "limit": spec.max_episode_steps}}


def stored_spec(name: str, stored: Json) -> object:
    """The id's registration as in training, or None if the policy has none."""
    if "spec" not in stored:
        return None
    from gymnasium.envs.registration import EnvSpec

    known = {spec.entry_point for spec in registered().values() if isinstance(spec.entry_point, str)}
    try:
        entry_point, kwargs, limit = (stored["spec"][key] for key in ("entry_point", "kwargs", "limit"))
        if entry_point in known and isinstance(kwargs, dict) and (limit is None or (type(limit) is int and limit > 0)):
            return EnvSpec(name, entry_point, kwargs=from_json(kwargs), max_episode_steps=limit)
    except Exception:
        pass
    raise Refusal(f"The policy's registration of {name!s:.60} cannot be used. Give the environment as ENV=...")


def trusted_name(name: str, stored: Json, policy_file: Path) -> str:
    """The name by which the policy's environment can be found here, or a refusal that shows the ENV to give.

    Code that came with a policy must not run unasked.
    """
    place, attribute = split(name)
    moved = place.endswith(".py") and not os.path.isfile(place)
    found = None
    with contextlib.suppress(Refusal, ValueError, OSError):
        found = canonical_name(f"{Path(place).name}:{attribute}" if moved else name)
    if found is None or not can_be_found(found):
        example = "file.py:Class" if place else f"file_that_registers_it.py:{attribute}"
        raise Refusal(f'The policy\'s environment, {name!s:.200}, cannot be found here. Give it as ENV="{example}".')
    file = local_file(found)
    if file is None and not place.endswith(".py"):
        return found
    is_users_code = file is not None and (
        stored.get("mark") == _mark(file)
        or _on_the_users_path(place, file)
        or (found == name and _trained_here(name, file, policy_file.resolve().parent.parent, "mark" in stored))
    )
    if not is_users_code:
        raise Refusal(
            f"The policy names {file or place} as its environment, and nothing shows that you trained with that file. "
            f"Read it, and if you trust it, add {shlex.quote(f'ENV={found}')}"
        )
    return found


def announce(name: str) -> None:
    """Tells the user which file or module is about to be imported."""
    place, _ = split(name)
    if place:
        say(f"Importing {local_file(name) or place}")


def _mark(file: Path) -> str:
    """A fingerprint of where a file lives. It survives edits and a renamed folder, and a stranger cannot know it."""
    folder = file.resolve().parent
    return hashlib.sha256(f"{file.name} {folder.stat().st_ino} {Path.home()}".encode()).hexdigest()[:32]


def _on_the_users_path(place: str, file: Path) -> bool:
    """Whether a module is where the user told Python to look, and not merely in the current folder."""
    if place.endswith(".py") or is_installed(file):
        return False
    here = Path.cwd().resolve()
    folders = [entry for entry in sys.path if Path(entry).resolve() != here]
    folders += [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    elsewhere = importlib.machinery.PathFinder.find_spec(place.partition(".")[0], folders)
    return elsewhere is not None and any(Path(folder).resolve() == file.resolve().parent for folder in folders)


def _trained_here(name: str, file: Path, run_dir: Path, has_mark: bool) -> bool:
    """Whether a run with a missing or stale mark is local: it names the file's full path, or was written in place."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        config = run_dir / "config.json"
        if json.loads(config.read_bytes())["ENV"] != name or file.resolve().is_relative_to(run_dir):
            return False
        if split(name)[0].endswith(".py"):  # a sender could guess the path, but then both came at once
            return not has_mark or abs(file.stat().st_ctime - config.stat().st_ctime) > _SAME_LAUNCH_SECONDS
        # A download gets a new change time, which its sender could not have put in an event file's name.
        launches = [int(path.name.split(".")[3]) for path in run_dir.glob("train/events.out.tfevents.*.d4pg")]
        return not has_mark and any(abs(config.stat().st_ctime - launch) < _SAME_LAUNCH_SECONDS for launch in launches)
    return False
