"""From what the user gave to a run's settings and starting point. Refusals come here, before anything is made."""

import dataclasses
import functools
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from d4pg.algorithms import ALGORITHMS, refuse_unfit_actions
from d4pg.config.fields import rules
from d4pg.config.resolve import LIMITS, available_memory, check_values, resolve
from d4pg.config.settings import Settings
from d4pg.console import notice
from d4pg.envs import naming
from d4pg.envs.task import Task
from d4pg.errors import Refusal
from d4pg.experience.replay import Layout
from d4pg.files import Archive, from_json, to_json
from d4pg.runs import runs_of
from d4pg.training import checkpoints
from d4pg.training.run_folder import checkpoint_folders, holds_a_run, locked

_DEFAULT_REPLAY = 1_000_000
# These describe one launch, so a resumed run does not inherit them.
_OF_THE_LAUNCH = ("ENV", "RUN_DIR", "RESUME", "CKPT_FILE", "LAUNCHER", "RAY_ADDRESS", "RENDER", "PRINT_SUMMARY")
_FITTED_TO_THE_MACHINE = ("NUM_AGENTS", "ENVS_PER_AGENT")
# How a run behaved whose checkpoint does not have these settings.
_WHEN_NOT_STORED = {
    "N_STEP_WINDOW": None,
    "NOISE_END": 1.0,
    "WEIGHT_DECAY": 0.0,
    "CRITIC_ACTIVATION": "relu",
    "ACTOR_LAYER_NORM": False,
}


@dataclass(frozen=True)
class Plan:
    settings: Settings
    env_name: str
    run_dir: Path | None  # None: the next free one
    checkpoint: Archive | None
    given: frozenset[str]  # the settings that the user chose, in this launch or an earlier one


def make_plan(given: dict[str, Any]) -> Plan:
    given = check_values(Settings, given)
    if isinstance(env := given.get("ENV"), functools.partial) and not env.args:  # so that policies record them
        given |= {"ENV": env.func, "ENV_KWARGS": env.keywords | given.get("ENV_KWARGS", {})}
    env_name = naming.canonical_name(given.get("ENV"))
    run_dir = _run_dir(given, env_name)
    checkpoint = _checkpoint(given, run_dir)
    earlier, inherited, given_before = {}, None, []
    if checkpoint is not None:
        with checkpoint.reading():
            earlier, given_before = _WHEN_NOT_STORED | checkpoint.header["settings"], checkpoint.header["given"]
            inherited = _inherited(earlier, given_before, given, env_name)
    stock = not callable(given["ENV"]) and naming.is_stock(env_name)
    settings = resolve(given, env_name, stock, inherited)
    if checkpoint is not None:
        _refuse_changes(earlier, settings)
    chosen = {name for name, value in given.items() if value is not None}
    return Plan(settings, env_name, run_dir, checkpoint, frozenset([*chosen, *given_before]))


def as_json(settings: Settings, env_name: str) -> dict[str, Any]:
    return to_json({**vars(settings), "ENV": env_name})


def _run_dir(given: dict[str, Any], env_name: str) -> Path | None:
    if given.get("RUN_DIR") is None:
        runs = runs_of(env_name, given.get("ALGO", Settings.ALGO)) if given.get("RESUME") else []
        return runs[-1].resolve() if runs else None
    path = Path(given["RUN_DIR"]).expanduser().resolve()
    if os.path.exists(path / ".lock"):
        with locked(path):  # say so now, rather than after the workers have started
            pass
    continues = given.get("RESUME") or (given.get("CKPT_FILE") and _belongs_to(Path(given["CKPT_FILE"]), path))
    if holds_a_run(path) and not continues:
        raise Refusal(f"RUN_DIR {path} already holds a run. Add RESUME=True to continue it, or give another folder.")
    return path


def _belongs_to(file: Path, run_dir: Path) -> bool:
    return any(file.expanduser().resolve().is_relative_to(folder.resolve()) for folder in checkpoint_folders(run_dir))


def _checkpoint(given: dict[str, Any], run_dir: Path | None) -> Archive | None:
    folders = checkpoint_folders(run_dir) if run_dir and given.get("RESUME") else []
    if own := next(filter(None, map(checkpoints.listed, folders)), None):
        if given.get("CKPT_FILE"):  # so that one command line can start from a file, and then be repeated
            notice(f"CKPT_FILE is not used: RESUME continues {run_dir} from its own checkpoint.")
        return checkpoints.newest_whole(own)
    if given.get("CKPT_FILE"):
        path = Path(given["CKPT_FILE"]).expanduser()
        found = [path] if path.is_file() else checkpoints.listed(path) or checkpoints.listed(path / "checkpoints")
        if not found:
            raise Refusal(f"CKPT_FILE {path} is not a checkpoint. Give a file from a run's checkpoints folder.")
        return checkpoints.newest_whole(found)
    if given.get("RESUME"):
        if run_dir and (run_dir / "policies" / "last.npz").exists():
            raise Refusal(
                f"{run_dir} has trained policies but no checkpoint. Restore its checkpoints, name one with "
                "CKPT_FILE, or give another RUN_DIR."
            )
        notice("There is no checkpoint to resume, so this run starts afresh.")
    return None


def _inherited(stored: dict[str, Any], given_before: list[str], given: dict[str, Any], env_name: str) -> dict[str, Any]:
    if naming.folder_name(stored["ENV"]) != naming.folder_name(env_name):
        raise Refusal(f"ENV cannot change on a resume: the checkpoint has {stored['ENV']}, not {env_name}.")
    dropped = {*_OF_THE_LAUNCH, *given, *(name for name in _FITTED_TO_THE_MACHINE if name not in given_before)}
    if any(name in given for name in LIMITS):
        lapsed = [name for name in (*LIMITS, "TARGET_RETURN") if name not in given and stored[name] is not None]
        if lapsed:
            notice(f"The limits given replace the checkpoint's, so this run has no {' or '.join(lapsed)}.")
        dropped |= set(lapsed)
    values = {name: from_json(value) for name, value in stored.items() if name not in dropped}
    return check_values(Settings, values)


def _refuse_changes(stored: dict[str, Any], settings: Settings) -> None:
    now = to_json(vars(settings))
    changes = [
        f"{name} (was {stored[name]!r:.60}, now {now[name]!r:.60})"
        for name, rule in rules(Settings).items()
        if rule.fixed
        and name != "ENV"
        and name in stored
        and json.dumps(stored[name], sort_keys=True) != json.dumps(now[name], sort_keys=True)
        if (not rule.algos or settings.ALGO in rule.algos) and (name, now[name]) != ("REPLAY_MEM_SIZE", None)
    ]
    if changes:
        raise Refusal(f"These cannot change on a resume: {', '.join(changes)}. Put them back, or start a new run.")


def fit_to_task(plan: Plan, task: Task, evaluation_task: Task) -> Plan:
    """Checks the settings against the environment, and fills in those that depend on it."""
    settings, algorithm = plan.settings, ALGORITHMS[plan.settings.ALGO]
    refuse_unfit_actions(settings.ALGO, task)
    if not task.fits(evaluation_task):
        raise Refusal("EVAL_ENV_KWARGS changes the size of the observations or actions. Keep them as in training.")
    if plan.checkpoint is not None:
        earlier = Task.from_json(plan.checkpoint.header["task"])
        if not task.fits(earlier) or task.action_space != earlier.action_space:
            raise Refusal("The environment's spaces have changed since the checkpoint. Put them back, or start anew.")
        settings = dataclasses.replace(settings, REPLAY_MEM_SIZE=plan.checkpoint.header["settings"]["REPLAY_MEM_SIZE"])
    if algorithm.replay_layout is not None:
        size = _replay_size(settings.REPLAY_MEM_SIZE, algorithm.replay_layout(settings, task))
        settings = dataclasses.replace(settings, REPLAY_MEM_SIZE=size)
    return dataclasses.replace(plan, settings=settings)


def _replay_size(given: int | None, layout: Layout) -> int:
    memory = available_memory()
    if given is None:
        return min(_DEFAULT_REPLAY, layout.steps_within(memory / 4))
    if layout.bytes_for(given) > memory:
        raise Refusal(
            f"REPLAY_MEM_SIZE={given:,} needs {layout.bytes_for(given) / 1e9:,.1f} GB, and this machine has "
            f"{memory / 1e9:,.1f} GB of memory. Lower it to {layout.steps_within(memory / 2):,} or less."
        )
    return given
