"""Where a run's files are."""

import contextlib
import errno
import itertools
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from d4pg.config.settings import IN_RUN_DIR, Settings
from d4pg.errors import Refusal
from d4pg.files import PARTIAL_SUFFIX, Json, write_json
from d4pg.runs.finding import run_number, runs_of, runs_root
from d4pg.runs.lock import locked

_VERSION = 1
CONFIG, RESULT, EVALUATIONS, EPISODES = "config.json", "result.json", "eval.csv", "episodes.csv"
POLICIES, CHECKPOINTS, CONTROLLER = "policies", "checkpoints", "controller.json"
_OURS = (CONFIG, RESULT, EVALUATIONS, EPISODES, POLICIES, CHECKPOINTS)


class RunFolder:
    def __init__(self, path: Path, settings: Settings) -> None:
        self.path, self._settings = path, settings
        self.best, self.last = (path / POLICIES / f"{name}.npz" for name in ("best", "last"))
        # Under CKPT_DIR and LOG_DIR, which runs share. A run's name alone comes again once a run has been moved.
        self._subfolder = Path(
            str(read_json(path / CONFIG).get("subfolder") or f"{path.name}-{secrets.token_hex(4)}")
        ).name
        self.checkpoints = self._within(settings.CKPT_DIR) if settings.CKPT_DIR else path / CHECKPOINTS
        log_root = settings.LOG_DIR
        self.logs = None if log_root is None else path if log_root == IN_RUN_DIR else self._within(log_root)
        self._handle: int | None = None

    def _within(self, root: str) -> Path:
        return Path(root).expanduser().resolve() / self._subfolder

    def write_config(self, content: Json) -> None:
        """Earlier places of checkpoints stay listed, since this launch may end before it saves."""
        places = dict.fromkeys([self.checkpoints, *checkpoint_folders(self.path)])
        names = [str(place.relative_to(self.path) if place.is_relative_to(self.path) else place) for place in places]
        about = {"format_version": _VERSION, "subfolder": self._subfolder, "checkpoints": names}
        write_json(self.path / CONFIG, content | about)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keeps other processes from training here."""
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
        """Or the next write would make the folder anew, or land in another run's."""
        if self._handle is not None and not os.path.samestat(os.fstat(self._handle), self.path.stat()):
            raise FileNotFoundError(errno.ENOENT, "It has been moved", str(self.path))

    def followed(self) -> "RunFolder | None":
        """Itself, or where it has been moved to. None if it cannot be found."""
        with contextlib.suppress(OSError):
            self.check_in_place()
            return self
        with contextlib.suppress(OSError):
            if (now := Path(os.readlink(f"/proc/self/fd/{self._handle}"))).is_dir():
                return RunFolder(now, self._settings)
        return None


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
    return [run_dir / name for name in read_json(run_dir / CONFIG).get("checkpoints", [CHECKPOINTS])]


def holds_a_run(path: Path) -> bool:
    """One whose simulator never got going does not count: the corrected command may use its folder."""
    stillborn = "subfolder" in read_json(path / CONFIG) and not any(
        os.path.exists(path / name) for name in (EVALUATIONS, POLICIES)
    )
    return not stillborn and any(os.path.exists(path / name) for name in _OURS)


def read_json(path: Path) -> Json:
    """Empty if it is missing or damaged."""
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
