"""Importing the user's own Python, and telling it from installed code."""

import importlib
import importlib.util
import inspect
import operator
import os
import re
import sys
import sysconfig
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from d4pg.errors import Refusal

# Module name to file, for what `import_file` ran. A worker runs these again to find the classes in them.
imported_files: dict[str, Path] = {}
_modified_at_import: dict[str, float] = {}


def import_file(path: Path, name: str | None = None) -> ModuleType:
    """Runs a file as a module, once. As with a script, the files beside it can be imported."""
    path = path.resolve()
    name = name or _module_name(path)
    if file_of(sys.modules.get(name)) == path:
        return sys.modules[name]
    code = _compile(path)
    search_first(path.parent)
    module = ModuleType(name)
    module.__file__ = str(path)
    if re.search(rb"^\s*from\s+\.", path.read_bytes(), re.MULTILINE):
        module.__package__ = _package_around(path)
    sys.modules[name] = module
    try:
        exec(code, vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    imported_files[name] = path
    _modified_at_import[name] = _modified(path)
    return module


def import_module(name: str) -> ModuleType:
    """Imports a module, and refuses if there is none of that name."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module exists, and one of its own imports failed
        raise Refusal(f'There is no module {name!r}. Install it, or give its file as "path/to/file.py:name".') from None


def find_object(name: str, setting: str) -> object:
    """What "module:name" or "file.py:name" names. Refusals name `setting`."""
    place, _, attribute = (part.strip() for part in name.rpartition(":"))
    if not (attribute and (place.endswith(".py") or re.fullmatch(r"[^\W\d][\w.]*", place))):
        raise Refusal(f'{setting} must be a callable, "module:name" or "file.py:name", not {name!r:.60}.')
    search_first(Path.cwd())
    module = import_file(Path(os.path.expanduser(place))) if place.endswith(".py") else import_module(place)
    try:
        return operator.attrgetter(attribute)(module)
    except AttributeError:
        raise Refusal(f"{place} has no class or function {attribute!r}. Set {setting} to one in it.") from None


def find_callable(given: object, setting: str) -> Callable[..., Any]:
    """The callable that `given` is, or names as for `find_object`."""
    found = find_object(given, setting) if isinstance(given, str) else given
    if not callable(found):
        raise Refusal(
            f'{setting} must be a callable, or name one as "module:name" or "file.py:name", not {given!r:.60}.'
        )
    return found


def parameters_of(function: Callable[..., object], required: bool = False) -> set[str]:
    """The names that a function takes, or only those without a default, with "**" if it takes any."""
    try:
        found = [p for p in inspect.signature(function).parameters.values() if not required or p.default is p.empty]
    except (TypeError, ValueError):
        return set()
    return {"**" if parameter.kind is parameter.VAR_KEYWORD else parameter.name for parameter in found}


def search_first(folder: Path) -> None:
    """Puts a folder at the front of the import path, unless it is on it."""
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def is_installed(path: Path) -> bool:
    """Whether a file belongs to Python or to an installed package, rather than to the user."""
    path = path.resolve()
    library = Path(sysconfig.get_path("stdlib")).resolve()
    return path.is_relative_to(library) or bool({"site-packages", "dist-packages"} & set(path.parts))


def is_ours(path: Path) -> bool:
    """Whether a file is part of d4pg."""
    return path.resolve().is_relative_to(Path(__file__).resolve().parent)


def is_users(path: Path) -> bool:
    return not (is_installed(path) or is_ours(path))


def is_outdated(name: str) -> bool:
    """Whether we imported a file that has been edited since. The user named the file, and so means what it says now."""
    return name in imported_files and _modified(imported_files[name]) != _modified_at_import[name]


def _modified(file: Path) -> float:
    return file.stat().st_mtime if file.exists() else 0.0


def files_edited_since(moment: float, modules: Iterable[str]) -> list[Path]:
    """The files of the user's own among these imported modules that are newer than a time.time()."""
    files = filter(None, (file_of(sys.modules.get(name)) for name in modules))
    return [file for file in files if _modified(file) > moment and is_users(file)]


def file_of(module: ModuleType | None) -> Path | None:
    file = getattr(module, "__dict__", {}).get("__file__")  # getattr would wake a lazy module
    return Path(file).resolve() if isinstance(file, str) else None


def _module_name(path: Path) -> str:
    """The file's own name, unless that would hide another module."""
    name = path.stem
    if name in sys.modules:
        free = file_of(sys.modules[name]) == path
    elif name.isidentifier():
        found = importlib.util.find_spec(name)
        free = found is None or (found.origin is not None and Path(found.origin).resolve() == path)
    else:
        free = False
    return name if free else re.sub(r"\W", "_", name) + f"_{zlib.crc32(bytes(path)):x}"


def _package_around(path: Path) -> str:
    """The name of the package that holds a file, which its relative imports need. The package is made importable."""
    top = path.parent
    while (top.parent / "__init__.py").exists():
        top = top.parent
    search_first(top.parent)
    return ".".join(path.parent.relative_to(top.parent).parts)


def _compile(path: Path) -> CodeType:
    """A source file's code, or a refusal that names the faulty line."""
    try:
        return compile(path.read_bytes(), str(path), "exec")
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (SyntaxError, ValueError) as error:
        line = f", line {error.lineno}" if getattr(error, "lineno", None) else ""  # type: ignore[union-attr]
        cause = getattr(error, "msg", error)
        raise Refusal(f"{path}{line}: {cause}. Correct the Python there, and save the file as UTF-8.") from None
