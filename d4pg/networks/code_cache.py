"""Keeping XLA's machine code from one launch to the next.

XLA fails on a damaged or unwritable cache, and never empties one. So it gets a private folder, which is filled from a
checksummed file in the user's cache folder just before a function is compiled, and emptied just after.
"""

import contextlib
import hashlib
import os
import platform
import shutil
import tempfile
import threading
import zipfile
from collections.abc import Iterator
from pathlib import Path

import platformdirs

MOST_BYTES = 200_000_000
_SUFFIX = ".d4pg-xla"
_FLAGS = "TF_XLA_FLAGS"
_scratch: list[tempfile.TemporaryDirectory] = []  # at most one, for the life of the process
_scratch_in_use = threading.Lock()


def folder() -> Path:
    return platformdirs.user_cache_path("d4pg", appauthor=False)


@contextlib.contextmanager
def xla_cache_flag_set() -> Iterator[None]:
    """Points XLA at the private folder. It must enclose XLA's first use, which is when XLA reads its flags."""
    if _FLAGS in os.environ or _scratch or shutil.disk_usage(tempfile.gettempdir()).free < MOST_BYTES:
        yield
        return
    _scratch.append(tempfile.TemporaryDirectory(prefix="d4pg-xla-", ignore_cleanup_errors=True))
    escaped = _scratch[0].name.replace("\\", "\\\\").replace('"', '\\"')
    os.environ[_FLAGS] = f'--tf_xla_persistent_cache_directory="{escaped}"'
    try:
        yield
    finally:
        del os.environ[_FLAGS]


def close() -> None:
    """Removes the private folder, for a process that is about to exit without running Python's finalisers."""
    while _scratch:
        _scratch.pop().cleanup()


@contextlib.contextmanager
def reused(identity: bytes) -> Iterator[None]:
    """Encloses a function's first call: XLA finds its code there if it is cached, and otherwise the new code is cached.

    `identity` is the function's graph, and whatever else shapes its code.
    """
    if not _scratch:
        yield
        return
    scratch = Path(_scratch[0].name)
    path = folder() / (hashlib.sha256(identity + _machine().encode()).hexdigest()[:32] + _SUFFIX)
    with _scratch_in_use:
        _empty(scratch)
        found = _unpack(path, scratch)
        try:
            yield
            if not found:
                with contextlib.suppress(OSError):
                    _pack(scratch, path)
                    _prune(path.parent)
        finally:
            _empty(scratch)


def _machine() -> str:
    """The processor and the compiler's flags, since machine code for one may crash another."""
    described = [platform.machine(), platform.system(), os.environ.get("XLA_FLAGS", "")]
    if platform.system() != "Linux":
        return str([*described, platform.processor(), platform.node()])
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        described += sorted({line for line in lines if line.startswith(("model", "flags", "Features", "CPU part"))})
    return str(described)


def _is_private(path: Path) -> bool:
    """Machine code that someone else could have written must not run."""
    status = path.stat()
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _unpack(path: Path, scratch: Path) -> bool:
    """Extracts a cache entry into `scratch`. Returns whether there was an intact one."""
    try:
        if not (_is_private(path.parent) and _is_private(path)):
            return False
        with zipfile.ZipFile(path) as archive:
            archive.extractall(scratch)
    except Exception:  # damage shows in many ways, and each only costs a compilation
        _empty(scratch)
        return False
    with contextlib.suppress(OSError):
        path.touch()
    return any(scratch.glob("*"))


def _pack(scratch: Path, path: Path) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    if (files := list(scratch.iterdir())) and _is_private(path.parent):
        # Under a name of its own, since several runs may start at once.
        descriptor, draft = tempfile.mkstemp(_SUFFIX, dir=path.parent)
        with open(descriptor, "wb") as file, zipfile.ZipFile(file, "w") as archive:
            for compiled in files:
                archive.write(compiled, compiled.name)
        os.replace(draft, path)


def _prune(cache: Path) -> None:
    """Deletes the least recently used entries, until the cache is within MOST_BYTES."""
    total = 0
    for path in sorted(cache.glob(f"*{_SUFFIX}"), key=lambda entry: -entry.stat().st_mtime):
        total += path.stat().st_size
        if total > MOST_BYTES:
            path.unlink()


def _empty(scratch: Path) -> None:
    for path in scratch.glob("*"):
        with contextlib.suppress(OSError):
            path.unlink()
