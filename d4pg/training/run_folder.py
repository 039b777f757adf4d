"""Where a run's files are."""

import contextlib
import itertools
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from d4pg.config.settings import IN_RUN_DIR, Settings
from d4pg.errors import Refusal
from d4pg.files import PARTIAL_SUFFIX
from d4pg.runs import run_number, runs_of, runs_root

_OURS = ("config.json", "result.json", "eval.csv", "episodes.csv", "policies", "checkpoints")


class RunFolder:
    def __init__(self, path: Path, settings: Settings) -> None:
        self.path = path
        self.policies = path / "policies"
        # Under CKPT_DIR and LOG_DIR, which runs share. A run's name alone comes again once a run has been moved.
        self._subfolder = Path(str(_config(path).get("subfolder") or f"{path.name}-{secrets.token_hex(4)}")).name
        self.checkpoints = self._within(settings.CKPT_DIR) if settings.CKPT_DIR else path / "checkpoints"
        log_root = settings.LOG_DIR
        self.logs = None if log_root is None else path if log_root == IN_RUN_DIR else self._within(log_root)

    def _within(self, root: str) -> Path:
        return Path(root).expanduser().resolve() / self._subfolder

    def locations(self) -> dict[str, Any]:
        """For config.json. Earlier places stay listed, since this launch may end before it saves."""
        places = dict.fromkeys([self.checkpoints, *checkpoint_folders(self.path)])
        names = [str(place.relative_to(self.path) if place.is_relative_to(self.path) else place) for place in places]
        return {"subfolder": self._subfolder, "checkpoints": names}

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


def checkpoint_folders(run_dir: Path) -> list[Path]:
    """Where the run has kept them, latest first."""
    return [run_dir / name for name in _config(run_dir).get("checkpoints", ["checkpoints"])]


def holds_a_run(path: Path) -> bool:
    """One whose simulator never got going does not count: the corrected command may use its folder."""
    stillborn = "subfolder" in _config(path) and not any(
        os.path.exists(path / name) for name in ("eval.csv", "policies")
    )
    return not stillborn and any(os.path.exists(path / name) for name in _OURS)


def _config(run_dir: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((run_dir / "config.json").read_bytes()))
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
