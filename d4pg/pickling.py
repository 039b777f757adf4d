"""Sending the user's objects to another process, so that they behave there as they do in the user's own."""

import ast
import contextlib
import functools
import hashlib
import importlib
import importlib.util
import inspect
import io
import pickle
import sys
import uuid
import warnings
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import Enum
from importlib.machinery import SourceFileLoader
from numbers import Number
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from d4pg.console import notice, warn
from d4pg.errors import Refusal
from d4pg.user_code import file_of, import_file, imported_files, is_installed, is_outdated, is_users

_THIS_PROCESS = uuid.uuid4().hex
_restored: set[str] = set()  # the modules that a ModuleState has been applied to


@dataclass(frozen=True)
class Pickled:
    """The user's objects, pickled for a worker process and never stored.

    They are pickled twice, since each way fails for some: by reference for a lambda or a notebook's class, and by
    value for a class whose module holds a lock or an open file.
    """

    forms: tuple[bytes, ...]  # pickle's, then cloudpickle's, where each succeeded
    files: dict[str, Path]  # the user's modules that they refer to, where only `import_file` can find them
    modules: tuple["ModuleState", ...]  # what the modules behind them held

    @classmethod
    def of(cls, contents: object, what: str, modules: Collection[str] = ()) -> "Pickled":
        """Pickles `contents`, or refuses and calls them `what`. `modules` names any that they need but do not hold."""
        met: list[object] = []
        forms = []
        problem = None
        for dumps in (pickle.dumps, functools.partial(_pickle_by_value, met=met)):
            try:
                forms.append(dumps(contents))
            except Exception as error:
                problem = error
        if not forms:
            raise Refusal(
                f"{what} cannot be sent to a worker process ({problem}). Pass plain values, "
                "and open files and connections inside the class's __init__."
            )
        # A name may also be found in mere text, so a file that has since been deleted must not be asked for.
        files = {
            name: path
            for name, path in imported_files.items()
            if name in modules or (name.encode() in forms[0] and path.exists())
        }
        return cls(tuple(forms), files, tuple(_states_behind(met, modules)))

    def open(self) -> Any:
        """A new copy of the contents, with their modules as they were in the process that sent them."""
        for module_name, path in self.files.items():
            import_file(path, module_name)
        contents = self._load()
        for state in self.modules:
            state.restore()
        return contents

    def _load(self) -> Any:
        for form in self.forms[:-1]:
            with contextlib.suppress(AttributeError, ImportError):
                return pickle.loads(form)
        return pickle.loads(self.forms[-1])


def _pickle_by_value(contents: object, met: list[object]) -> bytes:
    """Pickles with cloudpickle, and adds to `met` each module, class, function and instance that it meets."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: object) -> Any:
            met.append(value)
            return super().reducer_override(value)

    file = io.BytesIO()
    Pickler(file).dump(contents)
    return file.getvalue()


@dataclass(frozen=True)
class ModuleState:
    """What a module held in the user's process, which a fresh import need not give: a cell may have changed it.

    A constant that the source spells out is the same at every import, so a change to it is the user's, and is carried
    over. Any other value may be meant to differ between processes, as a port or a random generator is, so it is only
    compared, and named if it differs. A class's attributes go by "Class.name".
    """

    name: str
    sender: str  # the process that it was taken in
    is_needed: bool  # whether a worker is sure to import it
    fingerprints: dict[str, str]
    changed_constants: dict[str, bytes]  # pickled

    def restore(self) -> None:
        """Sets the changed constants and warns of what still differs, once, before the module's code has been used."""
        if self.sender == _THIS_PROCESS or self.name in _restored:
            return
        if self.is_needed or self.changed_constants:
            with contextlib.suppress(ImportError):  # then the simulator cannot be using it
                importlib.import_module(self.name)
        module = sys.modules.get(self.name)
        if module is None or (file := file_of(module)) is None:
            return
        _restored.add(self.name)
        if carried := [name for name in self._differing(module, file) if name in self.changed_constants]:
            for name in carried:
                _assign(module, name, pickle.loads(self.changed_constants[name]))
            notice(
                f"The workers use your process's {', '.join(carried)}, not what {file.name} sets. "
                "Another program, such as `d4pg evaluate`, will use the file's."
            )
        if differing := self._differing(module, file):
            warn(
                f"The workers import {file.name} afresh, and so have another {', '.join(differing)} than your process. "
                "If that changes the simulator, make the change in the file and reload it, or through ENV_KWARGS."
            )

    def _differing(self, module: ModuleType, file: Path) -> list[str]:
        values = _values_in(module)
        fingerprint = _Fingerprints(file)
        return [
            name
            for name, sent in self.fingerprints.items()
            # A script's worker lacks whatever its main guard defines. A class's attribute may have been added.
            if (fingerprint(values[name]) != sent if name in values else name.rpartition(".")[0] in values)
        ]


def _states_behind(objects: list[object], needed: Collection[str]) -> Iterator[ModuleState]:
    """The states of the user's modules that are `needed` or behind `objects`, and of all that those use in turn."""
    sources: dict[str, _Source] = {}
    installed = _installed_simulators(objects, needed)
    waiting = [*needed, *installed, *set(map(_home_of, objects))]
    while waiting:
        name = waiting.pop()
        file = None if name in sources else file_of(sys.modules.get(name))
        if file and (is_users(file) or name in installed) and not is_outdated(name):
            sources[name] = _read_source(file)
            if name not in installed:
                waiting += sources[name].imports | set(map(_home_of, list(vars(sys.modules[name]).values())))
    read = {name for source in sources.values() for name in source.read_by_functions}
    read |= {name for value in objects if inspect.isfunction(value) for name in value.__code__.co_names}
    for name, source in sources.items():
        values = _values_that_matter(sys.modules[name], source, read)
        fingerprint = _Fingerprints(source.file)
        changed = {}
        for key in values.keys() & source.constants.keys():
            is_member = key.startswith(f"{type(values[key]).__name__}.")  # which an Enum's class makes of its literal
            if not is_member and fingerprint(values[key]) != fingerprint(source.constants[key]):
                with contextlib.suppress(Exception):  # one that cannot be pickled is only named
                    changed[key] = _pickle_by_value(values[key], [])
        fingerprints = {key: fingerprint(value) for key, value in values.items()}
        yield ModuleState(name, _THIS_PROCESS, name in needed, fingerprints, changed)


def _installed_simulators(objects: list[object], needed: Collection[str]) -> set[str]:
    """The installed modules that are `needed`, or define an imported environment, such as Gymnasium's lunar_lander."""
    gymnasium = sys.modules.get("gymnasium")
    classes = gymnasium.Env.__subclasses__() if gymnasium else []
    for kind in classes:  # the list grows, since a function may make any of them by its id
        classes += [] if kind.__name__ == "Wrapper" else kind.__subclasses__()
    classes += [value for value in objects if isinstance(value, type) and hasattr(value, "step")]
    names = {kind.__module__ for kind in classes if kind.__name__ != "Wrapper"}.union(needed)
    return {name for name in names if (file := file_of(sys.modules.get(name))) and is_installed(file)}


def _home_of(value: object) -> str:
    """The name of the module that a value is, or that defines it or its class."""
    if isinstance(value, ModuleType):
        return value.__name__
    return str((value if isinstance(value, type | FunctionType) else type(value)).__module__)


def _values_in(module: ModuleType) -> dict[str, object]:
    """A module's globals, and as "Class.name" the attributes of the classes that it defines."""
    values = dict(vars(module))
    for name, value in list(values.items()):
        if isinstance(value, type) and value.__module__ == module.__name__:
            values |= {f"{name}.{key}": attribute for key, attribute in vars(value).items()}
    return values


def _values_that_matter(module: ModuleType, source: "_Source", read: set[str]) -> dict[str, object]:
    """Leaves out private caches, and what no function reads, such as the time at which a script started."""
    values = _values_in(module)
    # An import hook, such as pytest's, changes the code of functions in this process alone.
    is_code_as_written = type(getattr(module, "__loader__", None)) in (SourceFileLoader, type(None))

    def matters(name: str) -> bool:
        owner, _, last = name.rpartition(".")
        if callable(values[name]):
            return is_code_as_written
        if last == "metadata":  # Gymnasium's vectors write into it
            return False
        is_read = last in read or hasattr(values.get(owner), "step")  # d4pg reads an environment's attributes
        return name in source.constants or (is_read and not last.startswith("_"))

    return {name: value for name, value in values.items() if matters(name)}


def _assign(module: ModuleType, name: str, value: object) -> None:
    owner, _, last = name.rpartition(".")
    setattr(getattr(module, owner) if owner else module, last, value)
    # In a spawned process, the main script's functions have other globals than its module has.
    for function in () if owner else _values_in(module).values():
        if inspect.isfunction(function) and function.__globals__.get("__name__") == module.__name__:
            function.__globals__[name] = value


class _Source(NamedTuple):
    """What a module's source says."""

    file: Path
    constants: dict[str, object]  # spelt out as literals, and assigned nowhere else
    imports: set[str]  # also those inside functions
    read_by_functions: set[str]  # names and attributes


def _read_source(file: Path) -> _Source:
    try:
        return _parse(file, file.read_bytes())
    except (OSError, SyntaxError, ValueError):  # compiled code, or a file in mid-edit
        return _Source(file, {}, set(), set())


@functools.lru_cache(256)
def _parse(file: Path, text: bytes) -> _Source:
    with warnings.catch_warnings(action="ignore"):
        statements = ast.parse(text).body
    # A worker does not run the main guard, so what is assigned there is a change like a cell's.
    statements = [line for line in statements if not (isinstance(line, ast.If) and "__name__" in ast.dump(line.test))]
    nodes = [node for line in statements for node in ast.walk(line)]
    assignments = Counter(_assigned_name(node) for node in nodes)
    scopes = {"": statements} | {f"{line.name}.": line.body for line in statements if isinstance(line, ast.ClassDef)}
    constants = {
        scope + name: value
        for scope, body in scopes.items()
        for name, value in _literals(body)
        if assignments[name] == 1
    }
    imports = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imports |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module}
    inner = [part for node in nodes if isinstance(node, ast.FunctionDef | ast.Lambda) for part in ast.walk(node)]
    read = {
        node.id if isinstance(node, ast.Name) else node.attr
        for node in inner
        if isinstance(node, ast.Name | ast.Attribute)
    }
    return _Source(file, constants, imports, read)


def _assigned_name(node: ast.AST) -> str | None:
    match node:
        case ast.Attribute(value=ast.Name(id="self")):
            return None
        case ast.Name(id=name, ctx=ast.Store()) | ast.Attribute(attr=name, ctx=ast.Store()):
            return name
    return None


def _literals(statements: list[ast.stmt]) -> Iterator[tuple[str, object]]:
    """Each name that is given a literal, except an empty list or dict, which is there for the code to fill."""
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                with contextlib.suppress(ValueError, TypeError):
                    if (literal := ast.literal_eval(value)) not in ([], {}):
                        yield name, literal


class _Fingerprints:
    """Gives values digests that agree between two processes if the values do, as far as can be seen from outside."""

    def __init__(self, file: Path) -> None:
        self._folder = str(file.parent)  # which is another on a cluster's nodes
        self._known: dict[int, tuple[object, str]] = {}  # by id; it holds each value, so that no id is used again

    def __call__(self, value: object) -> str:
        if id(value) not in self._known:
            self._known[id(value)] = (value, "")  # which ends a cycle
            with contextlib.suppress(Exception):  # the user's objects can do anything
                self._known[id(value)] = (value, hashlib.sha256(repr(self._parts(value)).encode()).hexdigest()[:16])
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> object:
        match value:
            case None | Number() | bytes() | Enum():
                return value
            case str() | Path():
                return str(value).replace(self._folder, "")
            case list() | tuple():
                return list(map(self, value))
            case set() | frozenset():
                return sorted(map(self, value))
            case dict():
                return sorted((self(key), self(item)) for key, item in value.items())
            case type() | ModuleType():
                return value.__name__.replace("__mp_main__", "__main__")
            case FunctionType():
                return self((value.__code__, value.__defaults__, value.__kwdefaults__))
            case CodeType():
                return value.co_code, value.co_names, self(value.co_consts)
            case staticmethod() | classmethod():
                return self(value.__func__)
            case property():
                return self(value.fget)
            case functools.partial():
                return self((value.func, value.args, value.keywords))
        if hasattr(type(value), "__array__"):
            array = np.asarray(value)
            return self(array.tolist()) if array.dtype.hasobject else (array.shape, zlib.crc32(array.tobytes()))
        attributes = {name: item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
        if (file := file_of(sys.modules.get(_home_of(value)))) is None or not is_users(file):
            # Of a library's object only the numbers count. The rest holds its name, its logger and the like.
            attributes = {name: item for name, item in attributes.items() if isinstance(item, Number | np.ndarray)}
        return type(value).__name__, self(attributes)
