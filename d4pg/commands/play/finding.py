"""Which policy file play_params means."""

import re
from pathlib import Path

from d4pg.config.settings import PlaySettings
from d4pg.console import notice
from d4pg.envs.naming import canonical_name, folder_name
from d4pg.errors import Refusal
from d4pg.files import user_path
from d4pg.policy.stored import StoredPolicy, policy_file
from d4pg.storage.checkpoints import updates_in
from d4pg.storage.folder import POLICIES, checkpoint_folders, run_number, runs_root

SHIPPED = Path("data", "pretrained")


def find_policy(settings: PlaySettings, trained_algo: object) -> Path:
    """`trained_algo` is train_params' ALGO, which is preferred but not insisted on."""
    if settings.ACTOR_MODEL_DIR is not None:
        return policy_file(user_path(settings.ACTOR_MODEL_DIR))
    if settings.RUN_DIR is not None:
        return _in_run(user_path(settings.RUN_DIR), settings.CKPT)
    name = canonical_name(settings.ENV)
    every_run = [run for run in runs_root(name).glob("*_*") if _is_numbered(run) and any(run.glob(f"{POLICIES}/*.npz"))]
    every_run.sort(key=lambda run: (run / POLICIES).stat().st_mtime)
    runs = _runs_named(every_run, settings.ALGO or trained_algo) or ([] if settings.ALGO else every_run)
    if settings.CKPT_DIR is not None:
        return _by_checkpoint(settings, runs, user_path(settings.CKPT_DIR).resolve())
    if runs:
        return _in_run(runs[-1], settings.CKPT)
    shipped = SHIPPED / f"{folder_name(name)}.npz"
    if shipped.is_file() and not every_run and settings.CKPT == "best" and "_" not in (settings.ALGO or ""):
        notice(f"You have no run of {name} yet, so this plays the policy that ships with d4pg.")
        return shipped
    others = ", ".join(run.name for run in every_run)
    remedy = f"Set ALGO to one of {others}." if others else "Train first, or give RUN_DIR or ACTOR_MODEL_DIR."
    raise Refusal(f"There is no {settings.ALGO or 'trained'} run with a policy in {runs_root(name)}. {remedy}")


def _by_checkpoint(settings: PlaySettings, runs: list[Path], root: Path) -> Path:
    """The policy saved with the checkpoint that CKPT_DIR and CKPT_FILE name, as older params files do."""
    wanted = Path(settings.CKPT_FILE or "")
    for run in reversed(runs):
        for folder in checkpoint_folders(run):
            if folder.resolve().is_relative_to(root) and (folder / wanted.name).exists():
                updates = updates_in(wanted)
                if updates is None or (run / POLICIES / f"{updates}.npz").exists():
                    return _in_run(run, settings.CKPT if updates is None else updates)
                if StoredPolicy.read(last := _in_run(run, "last")).origin.get("updates") == updates:
                    return last
    raise Refusal(f"No run has a policy for the checkpoints in {root / wanted.name}. Give RUN_DIR and CKPT instead.")


def _is_numbered(run: Path) -> bool:
    return re.fullmatch(r".+_[0-9]+", run.name) is not None


def _runs_named(runs: list[Path], algo: object) -> list[Path]:
    """Newest last. `algo` is a run's name, or an algorithm: its name, its class or "file.py:name"."""
    name = re.split("[:.]", str(getattr(algo, "__name__", algo)))[-1].strip().lower()
    return sorted(
        (run for run in runs if name in (run.name.lower(), run.name.rpartition("_")[0].lower())), key=run_number
    )


def _in_run(run: Path, checkpoint: int | str) -> Path:
    name = str(checkpoint).strip().lower().removesuffix(".npz")
    if name == "best":
        return policy_file(run)
    if not re.fullmatch("last|[0-9]+", name):
        raise Refusal(f'CKPT must be "best", "last" or an update count, not {checkpoint!r}.')
    path = run / POLICIES / f"{name}.npz"
    if not path.is_file():
        names = sorted((file.stem for file in path.parent.glob("*.npz")), key=lambda stem: (len(stem), stem))
        raise Refusal(f"{run} has no policy {name}. Set CKPT to one of: {', '.join(names[-12:]) or 'none was saved'}.")
    return path
