"""Importing the user's own Python files: params files and simulators."""

import codecs
import importlib.util
import re
import sys
import sysconfig
import zlib
from pathlib import Path
from types import ModuleType

from d4pg.errors import Refusal

_MAX_BYTES = 10_000_000

# Module name to file, for what `import_file` ran. A worker runs these again to find the classes in them.
imported_files: dict[str, Path] = {}


def import_file(path: Path, name: str | None = None) -> ModuleType:
    """Runs a file as a module, once. As with a script, the files beside it can be imported."""
    path = path.resolve()
    name = name or _module_name(path)
    if _file_of(sys.modules.get(name)) == path:
        return sys.modules[name]
    try:
        code = compile(_read_source(path), str(path), "exec")
    except SyntaxError as error:
        line = f", line {error.lineno}" if error.lineno else ""
        raise Refusal(f"{path}{line}: {error.msg}. Correct the Python there.") from None
    search_first(path.parent)
    module = ModuleType(name)
    module.__file__ = str(path)
    sys.modules[name] = module
    try:
        exec(code, vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    imported_files[name] = path
    return module


def search_first(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def is_installed(path: Path) -> bool:
    """Whether a file belongs to Python or to an installed package, rather than to the user."""
    path = path.resolve()
    library = Path(sysconfig.get_path("stdlib")).resolve()
    return path.is_relative_to(library) or bool({"site-packages", "dist-packages"} & set(path.parts))


def _file_of(module: ModuleType | None) -> Path | None:
    file = getattr(module, "__file__", None)
    return Path(file).resolve() if file else None


def _module_name(path: Path) -> str:
    """The file's own name, unless that would hide another module."""
    name = path.stem
    if name in sys.modules:
        free = _file_of(sys.modules[name]) == path
    elif name.isidentifier():
        found = importlib.util.find_spec(name)
        free = found is None or (found.origin is not None and Path(found.origin).resolve() == path)
    else:
        free = False
    return name if free else re.sub(r"\W", "_", name) + f"_{zlib.crc32(bytes(path)):x}"


def _read_source(path: Path) -> str:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise Refusal(f"{path} is over {_MAX_BYTES // 10**6} MB. Give a Python source file.")
        raw = path.read_bytes()
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = raw.decode("utf-16", errors="replace")
    else:
        try:
            text = importlib.util.decode_source(raw)
        except (UnicodeDecodeError, SyntaxError):  # what Windows editors call "ANSI"
            text = raw.decode("cp1252", errors="replace")
    return text.rstrip("\x1a\0")
