"""Which of the user's files a run is made from, so that a sweep never mixes or reuses runs of other versions."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from d4pg.acting.evaluator import Evaluator
from d4pg.acting.jobs import Describe, Work
from d4pg.config.settings import Settings
from d4pg.envs import naming
from d4pg.envs.simulator import SET_UP_SECONDS
from d4pg.envs.source import EnvSource
from d4pg.files import user_path
from d4pg.pickling import Pickled
from d4pg.policy.preprocessing import Preprocessing
from d4pg.policy.stored import policy_file
from d4pg.runtime.supervisor import local_workers
from d4pg.training.plan import Plan
from d4pg.training.resuming import CODE_SETTINGS
from d4pg.training.workers import evaluation_kwargs
from d4pg.user_code import file_of, find_object, is_installed, is_ours

# A file of these kinds that an argument names may be the simulator's output, so it counts only if it is seen read.
_OUTPUT_SUFFIXES = {"", ".log", ".out", ".txt", ".csv", ".tsv", ".json", ".jsonl", ".db", ".sqlite", ".h5", ".npz"}


class Sources:
    """A set of files, with a digest of each as it was when this was made."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._stamps = {path: _stamp(path) for path in sorted(set(paths))}
        self.digests = {path: file_digest(path) for path in self._stamps}

    def changed(self) -> list[Path]:
        """The files whose contents differ now. One is read again only if its size or times have changed."""
        for path, stamp in self._stamps.items():
            if (now := _stamp(path)) != stamp and file_digest(path) == self.digests[path]:
                self._stamps[path] = now
        return [path for path, stamp in self._stamps.items() if _stamp(path) != stamp]


def file_digest(path: Path) -> str | None:
    """The SHA-256 of a file's contents, or None if it cannot be read."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def files_of_head_start(plan: Plan) -> list[Path]:
    """START_FROM's policy, and the logs in DEMONSTRATIONS."""
    s = plan.settings
    files = [policy_file(user_path(s.START_FROM))] if s.START_FROM else []
    for name in s.DEMONSTRATIONS or ():
        path = user_path(name)
        files += path.iterdir() if path.is_dir() else [path]
    return [file.resolve() for file in files if file.is_file()]


def code_in(settings: Settings) -> list[object]:
    """The user's own parts among the settings, each an object, "module:name" or "file.py:name"."""
    values = [getattr(settings, name) for name in CODE_SETTINGS]
    items = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
    return [item for item in items if not isinstance(item, str | int | None) or ":" in str(item)]


def files_of_simulator(plan: Plan) -> list[Path]:
    """Tries the simulator in a worker, and returns the modules and data files that it and the user's parts need."""
    s = plan.settings
    if s.CONTROLLER == "pi":  # which is not tuned yet
        s = dataclasses.replace(s, CONTROLLER=None, RESIDUAL=None)
    registration = naming.spec_of(plan.env_name)
    arguments = [s.ENV_KWARGS, evaluation_kwargs(s)] if s.EVAL_ENV_KWARGS else [s.ENV_KWARGS]
    watcher = functools.partial(
        _FileWatcher,
        [EnvSource.pack(plan.env_name, s.ENV, kwargs, s.CONTROLLER) for kwargs in arguments],
        Preprocessing.of(s),
        Pickled.of(code_in(s), "A setting"),
        set(_files_named_in([arguments, registration and registration.kwargs])),
        _package_of(plan.env_name),
    )
    with local_workers({"the simulator": watcher}, s.AGENT_TIMEOUT) as workers:
        (files,) = workers.run_jobs([Describe()])
    return files


@dataclasses.dataclass
class _FileWatcher:
    """A worker that makes the simulators, takes a few steps, and notes each file that Python opens meanwhile."""

    sources: list[EnvSource]
    preprocessing: Preprocessing
    code: Pickled
    named: set[Path]  # files and folders that the simulator's arguments name; native code may read them unseen
    package: str  # the one that defines the simulator; its modules count even if it is installed
    read: set[str] = dataclasses.field(default_factory=set)
    written: set[str] = dataclasses.field(default_factory=set)

    def run(self, job: Describe, shared: None) -> Work:
        sys.addaudithook(self._note_opened)
        yield SET_UP_SECONDS
        for part in self.code.open():
            if isinstance(part, str):
                find_object(part, "A setting that takes code")
        for source in self.sources:
            with contextlib.closing(Evaluator(source, self.preprocessing, 0)) as evaluator:
                yield from evaluator.run(job, None)
        imported = _imported_files()
        modules = {file for file in imported.values() if not is_installed(file)}
        folders = {Path.cwd(), *(module.parent for module in modules)}
        modules |= {file for name, file in imported.items() if name.partition(".")[0] == self.package}
        read, written = ({Path(name).resolve() for name in list(names)} for names in (self.read, self.written))
        data = {path for path in read if any(_is_visible_in(path, folder) for folder in folders)}
        data |= {path for path in read if not self.named.isdisjoint(path.parents)}
        data |= {path for path in self.named if path in read or path.suffix.lower() not in _OUTPUT_SUFFIXES}
        # What the simulator writes, such as its log, is not what it is made from.
        data = {path for path in data - written if not is_installed(path)}
        return [path for path in (modules - written) | data if path.is_file()]

    def close(self) -> None:
        """Each simulator is closed as soon as it has been tried."""

    def _note_opened(self, event: str, arguments: tuple) -> None:
        if event in ("open", "ctypes.dlopen") and isinstance(arguments[0], str | bytes | os.PathLike):
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            (self.written if writes else self.read).add(os.path.abspath(os.fsdecode(arguments[0])))


def _package_of(env_name: str) -> str:
    """The top-level package that ENV's name, or its registration, points to."""
    registration = naming.spec_of(env_name)
    entry_point = registration.entry_point if registration else env_name
    place = getattr(entry_point, "__module__", "") if callable(entry_point) else naming.split(str(entry_point))[0]
    return place.partition(".")[0]


def _imported_files() -> dict[str, Path]:
    """The file of each module that this process has imported, by name, except d4pg's own and the main script."""
    files = {name: file_of(module) for name, module in list(sys.modules.items()) if not name.endswith("_main__")}
    return {name: file for name, file in files.items() if file and not is_ours(file)}


def _is_visible_in(path: Path, folder: Path) -> bool:
    """Whether `path` lies in `folder`, outside hidden folders and caches. The file system's root does not count."""
    if not (folder.name and path.is_relative_to(folder)) or is_ours(path):
        return False
    return not any(part.startswith(".") or part == "__pycache__" for part in path.relative_to(folder).parts)


def _files_named_in(value: object) -> Iterator[Path]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _files_named_in(item)
    elif isinstance(value, str | os.PathLike) and os.path.exists(value) and Path(value).name:
        yield Path(value).resolve()


def _stamp(path: Path) -> tuple[int, int, int] | None:
    with contextlib.suppress(OSError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None
