"""Where a run's files are."""

import contextlib
import itertools
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from d4pg.config.settings import IN_RUN_DIR, Settings
from d4pg.errors import Refusal
from d4pg.files import PARTIAL_SUFFIX
from d4pg.runs import runs_of, runs_root

_OURS = ("config.json", "result.json", "eval.csv", "episodes.csv", "policies", "checkpoints")


class RunFolder:
    def __init__(self, path: Path, checkpoint_root: str | None = None, log_root: str | None = IN_RUN_DIR) -> None:
        self.path = path
        self.policies = path / "policies"
        self.checkpoints = self._within(checkpoint_root) if checkpoint_root else path / "checkpoints"
        self.logs = None if log_root is None else path if log_root == IN_RUN_DIR else self._within(log_root)

    @classmethod
    def of(cls, path: Path, settings: Settings) -> "RunFolder":
        return cls(path, settings.CKPT_DIR, settings.LOG_DIR)

    def _within(self, root: str) -> Path:
        """A subfolder of the user's folder that no other run shares."""
        parent = os.path.relpath(self.path.parent)
        standard = re.fullmatch(r"data/[^/]+", parent) and Path(root).name == self.path.parent.name
        mark = "" if standard else f"-{zlib.crc32(os.fsencode(parent)):08x}"
        return Path(root).expanduser().resolve() / f"{self.path.name}{mark}"

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keeps other processes from training here. The system lets go when we die, however we die."""
        with refusing_unwritable():
            for folder in filter(None, (self.path, self.checkpoints, self.logs)):
                folder.mkdir(parents=True, exist_ok=True)
        with locked(self.path):
            for folder in (self.path, self.policies, self.checkpoints):
                for leftover in folder.glob(f"*{PARTIAL_SUFFIX}"):
                    leftover.unlink()
            yield


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    lock = filelock.FileLock(path / ".lock", blocking=False)
    with refusing_unwritable():
        try:
            lock.acquire()
        except filelock.Timeout:
            raise Refusal(f"Another process is training in {path}. Wait for it, or give another RUN_DIR.") from None
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def refusing_unwritable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refusal(
            f"Cannot write to {error.filename}: {error.strerror}. Choose another RUN_DIR, CKPT_DIR or LOG_DIR."
        ) from None


def holds_a_run(path: Path) -> bool:
    return any(os.path.exists(path / name) for name in _OURS)


def claim_next(env_name: str, algo: str) -> Path:
    """Makes data/ENV/ALGO_n with the next n. Making it is what claims it, so runs may start together."""
    root = runs_root(env_name).resolve()
    taken = max((int(path.name.rpartition("_")[2]) for path in runs_of(env_name, algo)), default=0)
    with refusing_unwritable():
        root.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(taken + 1):
            with contextlib.suppress(FileExistsError):
                (root / f"{algo}_{number}").mkdir()
                break
    return root / f"{algo}_{number}"
