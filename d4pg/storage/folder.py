"""Where a run's files are, and the lock by which one process at a time trains in its folder.

The system releases a lock when its holder dies, except on some cluster file systems. So the holder also writes its
host and process id to a file, whose modification time it renews while it lives.
"""

import contextlib
import errno
import itertools
import json
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import filelock
import psutil

from d4pg.config.settings import IN_RUN_DIR, Settings
from d4pg.envs.naming import folder_name
from d4pg.errors import Refusal
from d4pg.files import PARTIAL_SUFFIX, Json, user_path, write_json

_VERSION = 1
CONFIG, RESULT, EVALUATIONS, EPISODES = "config.json", "result.json", "eval.csv", "episodes.csv"
POLICIES, CHECKPOINTS, CONTROLLER = "policies", "checkpoints", "controller.json"
PI = "pi.json"  # the gains of the tuned PI controller
TRACKED_RUNS = "tracker.json"  # the run's id in each experiment tracker
_RUN_FILES = (CONFIG, RESULT, EVALUATIONS, EPISODES, POLICIES, CHECKPOINTS)
_LOCK, _HOLDER = ".lock", ".holder"
_RENEWAL_SECONDS, _LAPSE_SECONDS = 30.0, 600.0


def runs_root(env_name: str) -> Path:
    """The folder that holds a simulator's runs unless RUN_DIR is given."""
    return Path("data", folder_name(env_name))


def runs_of(env_name: str, algo: str) -> list[Path]:
    """The folders data/ENV/ALGO_n, oldest first."""
    root = runs_root(env_name)
    found = [
        path for path in root.glob("*_*") if re.fullmatch(rf"{re.escape(algo)}_[0-9]+", path.name) and path.is_dir()
    ]
    return sorted(found, key=run_number)


def run_number(run: Path) -> int:
    return int(run.name.rpartition("_")[2])


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Holds the folder's lock while it is entered. Refuses if another process holds it."""
    holder, done = folder / _HOLDER, threading.Event()

    def renew() -> None:
        while not done.wait(_RENEWAL_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(holder)

    lock = _acquire(folder)
    try:
        holder.write_text(json.dumps([socket.gethostname(), os.getpid(), psutil.Process().create_time()]))
        threading.Thread(target=renew, daemon=True).start()
        yield
    finally:
        done.set()
        with contextlib.suppress(OSError):
            holder.unlink()
        with contextlib.suppress(OSError):
            lock.release()


def refuse_if_held(folder: Path) -> None:
    """Refuses if another process is training in the folder, and takes no lock itself."""
    if os.path.exists(folder / _LOCK):
        with contextlib.suppress(OSError):  # an unwritable folder is refused when it is opened
            _acquire(folder).release()


def _acquire(folder: Path) -> filelock.BaseFileLock:
    """Takes the lock. One whose holder has died is removed, and then tried once more."""
    for first_try in (True, False):
        lock = filelock.FileLock(folder / _LOCK, blocking=False)
        with contextlib.suppress(filelock.Timeout):
            lock.acquire()
            return lock
        if first_try and _holder_is_dead(folder / _HOLDER):
            (folder / _LOCK).unlink(missing_ok=True)
    raise Refusal(
        f"Another process is training in {folder}. Wait for it, or give another RUN_DIR. If none is, remove "
        f"{folder / _LOCK}."
    )


def _holder_is_dead(holder: Path) -> bool:
    """Whether the lock's holder has died: its process is gone or, on another host, its file is no longer renewed."""
    try:
        host, pid, started = json.loads(holder.read_bytes())
        if host == socket.gethostname():
            return not (psutil.pid_exists(pid) and abs(psutil.Process(pid).create_time() - started) < 5)
        return time.time() - holder.stat().st_mtime > _LAPSE_SECONDS
    except (OSError, ValueError, TypeError, psutil.Error):
        return False


class RunFolder:
    """The paths of a run's policies (`best`, `last`), `checkpoints` and TensorBoard `logs` (None if there are none)."""

    def __init__(self, path: Path, settings: Settings) -> None:
        self.path, self._settings = path, settings
        self.best, self.last = (path / POLICIES / f"{name}.npz" for name in ("best", "last"))
        # Runs share CKPT_DIR and LOG_DIR. The random suffix keeps apart two runs that have had the same name.
        subfolder = read_json(path / CONFIG).get("subfolder") or f"{path.name}-{secrets.token_hex(4)}"
        self._subfolder = Path(str(subfolder)).name  # a stored name must not lead out of those folders
        self.checkpoints = self._within(settings.CKPT_DIR) if settings.CKPT_DIR else path / CHECKPOINTS
        log_root = settings.LOG_DIR
        self.logs = None if log_root is None else path if log_root == IN_RUN_DIR else self._within(log_root)
        self._handle: int | None = None  # the open folder, by which it is found if it is moved

    def _within(self, root: str) -> Path:
        return user_path(root).resolve() / self._subfolder

    def write_config(self, content: Json) -> None:
        """Writes config.json. Earlier checkpoint folders stay listed, since this launch may end before it saves."""
        places = dict.fromkeys([self.checkpoints, *checkpoint_folders(self.path)])
        names = [str(place.relative_to(self.path) if place.is_relative_to(self.path) else place) for place in places]
        about = {"format_version": _VERSION, "subfolder": self._subfolder, "checkpoints": names}
        write_json(self.path / CONFIG, content | about)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Makes the folders, locks the run against other processes, and deletes half-written files."""
        with contextlib.ExitStack() as stack:
            with refusing_unwritable():
                for folder in filter(None, (self.path, self.checkpoints, self.logs)):
                    folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(self.path))
            with contextlib.suppress(OSError):  # not every system can open a folder
                self._handle = os.open(self.path, os.O_RDONLY)
                stack.callback(os.close, self._handle)
            for folder in (self.path, self.last.parent, self.checkpoints):
                for leftover in folder.glob(f"*{PARTIAL_SUFFIX}"):
                    leftover.unlink()
            yield

    def check_in_place(self) -> None:
        """Raises OSError if the folder has been moved, or the next write would recreate it or go into another run."""
        if self._handle is not None and not os.path.samestat(os.fstat(self._handle), self.path.stat()):
            raise FileNotFoundError(errno.ENOENT, "It has been moved", str(self.path))

    def relocated(self) -> "RunFolder | None":
        """This folder at its present path, even if it has been moved. None if it cannot be found."""
        with contextlib.suppress(OSError):
            self.check_in_place()
            return self
        with contextlib.suppress(OSError):
            if (now := Path(os.readlink(f"/proc/self/fd/{self._handle}"))).is_dir():
                return RunFolder(now, self._settings)
        return None


@contextlib.contextmanager
def refusing_unwritable() -> Iterator[None]:
    """Turns a failure to make a folder into a refusal."""
    try:
        yield
    except OSError as error:
        raise Refusal(
            f"Cannot write to {error.filename}: {error.strerror}. Choose another RUN_DIR, CKPT_DIR or LOG_DIR."
        ) from None


def checkpoint_folders(run_dir: Path) -> list[Path]:
    """Every folder in which the run has kept checkpoints, latest first."""
    return [run_dir / name for name in read_json(run_dir / CONFIG).get("checkpoints", [CHECKPOINTS])]


def holds_a_run(path: Path) -> bool:
    """Whether a folder has a run's files.

    A launch that failed before it began to train does not count, so that the corrected command may use its folder.
    """
    never_trained = "subfolder" in read_json(path / CONFIG) and not any(
        os.path.exists(path / name) for name in (EVALUATIONS, POLICIES)
    )
    return not never_trained and any(os.path.exists(path / name) for name in _RUN_FILES)


def read_json(path: Path) -> Json:
    """The JSON object in a file, or an empty one if the file is missing or damaged."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def claim_next(env_name: str, algo: str) -> Path:
    """Makes data/ENV/ALGO_n with the next n. Making it is what claims it, so runs may start together."""
    root = runs_root(env_name).resolve()
    taken = max(map(run_number, runs_of(env_name, algo)), default=0)
    with refusing_unwritable():
        root.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(taken + 1):
            with contextlib.suppress(FileExistsError):
                (root / f"{algo}_{number}").mkdir()
                break
    return root / f"{algo}_{number}"
