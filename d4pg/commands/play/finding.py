"""Which policy file play_params means."""

import re
from pathlib import Path

from d4pg.config.settings import ALGOS, PlaySettings
from d4pg.console import notice
from d4pg.envs.naming import canonical_name, folder_name
from d4pg.errors import Refusal
from d4pg.files import user_path
from d4pg.policy.stored import StoredPolicy, policy_file
from d4pg.storage.checkpoints import updates_in
from d4pg.storage.folder import POLICIES, checkpoint_folders, runs_of, runs_root

SHIPPED = Path("data", "pretrained")


def find_policy(settings: PlaySettings, trained_algo: str | None) -> Path:
    """`trained_algo` is train_params' ALGO, which is preferred but not insisted on."""
    if settings.ACTOR_MODEL_DIR is not None:
        return policy_file(user_path(settings.ACTOR_MODEL_DIR))
    if settings.RUN_DIR is not None:
        return _in_run(user_path(settings.RUN_DIR), settings.CKPT)
    name = canonical_name(settings.ENV)
    runs = _runs(name, settings.ALGO) if settings.ALGO else (trained_algo and _runs(name, trained_algo)) or _runs(name)
    if settings.CKPT_DIR is not None:
        return _by_checkpoint(settings, runs, user_path(settings.CKPT_DIR).resolve())
    if runs:
        return _in_run(runs[-1], settings.CKPT)
    shipped = SHIPPED / f"{folder_name(name)}.npz"
    if shipped.is_file() and settings.CKPT == "best" and "_" not in (settings.ALGO or ""):
        notice(f"You have no run of {name} yet, so this plays the policy that ships with d4pg.")
        return shipped
    others = ", ".join(path.name for path in _runs(name))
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


def _runs(env_name: str, wanted: str | None = None) -> list[Path]:
    """The folders of the runs that have a policy, newest last. `wanted` names an algorithm or one run."""
    if wanted is None:
        runs = [run for algo in ALGOS for run in _runs(env_name, algo)]
        return sorted(runs, key=lambda run: (run / POLICIES).stat().st_mtime)
    match = re.fullmatch(rf"({'|'.join(ALGOS)})(_[0-9]+)?", wanted.strip().upper())
    if match is None:
        raise Refusal(f'ALGO must be an algorithm or a run\'s name, such as "D4PG" or "D4PG_2", not {wanted!r}.')
    runs = [run for run in runs_of(env_name, match[1]) if not match[2] or run.name == match[0]]
    return [run for run in runs if any((run / POLICIES).glob("*.npz"))]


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
