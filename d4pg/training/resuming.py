"""Where a run continues from, and which settings it inherits: from a checkpoint, or from START_FROM's policy."""

import json
from collections.abc import Collection
from pathlib import Path

from d4pg.algorithms.builtin import algorithm
from d4pg.config.fields import rules
from d4pg.config.settings import Settings
from d4pg.config.values import check_values
from d4pg.console import notice
from d4pg.envs import naming
from d4pg.errors import Refusal
from d4pg.files import Json, from_json, user_path
from d4pg.policy.stored import StoredPolicy
from d4pg.policy.task import Task
from d4pg.storage import checkpoints
from d4pg.storage.checkpoints import Checkpoint
from d4pg.storage.folder import CHECKPOINTS, POLICIES, checkpoint_folders, holds_a_run, refuse_if_held, runs_of
from d4pg.storage.migrations import ADDED_SETTINGS
from d4pg.training.resolve import BUDGET_SETTINGS, applies

# These may be code, or lists of it, of which a file holds only the names.
CODE_SETTINGS = (
    *("ALGO", "CRITIC", "ACTOR_NETWORK", "CRITIC_NETWORK"),
    *("CONTROLLER", "EXPLORATION", "ACTOR_LOSSES", "CRITIC_LOSSES", "CALLBACKS"),
)
# A policy records these, so that START_FROM can build the same networks.
ARCHITECTURE = (
    *("ACTOR_NETWORK", "CRITIC_NETWORK", "DENSE1_SIZE", "DENSE2_SIZE", "NORMALISE_OBSERVATIONS", "RECURRENT"),
    *("LSTM_SIZE", "NUM_ATOMS", "CRITIC_ACTIVATION", "ACTOR_LAYER_NORM", "USE_LAYER_NORM", "USE_BATCH_NORM"),
    *("QUADRATIC_UNITS", "CRITIC", "NUM_CRITICS", "ALGO"),
)
# A policy's Preprocessing has a field of each of these names, in lower case.
_PREPROCESSING = (
    *("ACTION_REPEAT", "FRAME_STACK", "FRAME_SIZE", "GREYSCALE", "FROM_PIXELS", "IMAGES", "CRITIC_ONLY"),
    *("MAX_ACTION_CHANGE", "RESIDUAL", "TRACKING"),
)
# These describe one launch, so a resumed run does not inherit them.
_PER_LAUNCH = ("ENV", "RUN_DIR", "RESUME", "CKPT_FILE", "LAUNCHER", "RAY_ADDRESS", "RENDER", "PRINT_SUMMARY", "DEVICE")
_FITTED_TO_THE_MACHINE = ("NUM_AGENTS", "ENVS_PER_AGENT")


def find_run_dir(given: Json, env_name: str) -> Path | None:
    """RUN_DIR, or the newest run for RESUME, or None for a new folder. Refuses a folder that is in use."""
    if given.get("RUN_DIR") is None:
        runs = runs_of(env_name, algorithm(given.get("ALGO", Settings.ALGO)).name) if given.get("RESUME") else []
        return runs[-1].resolve() if runs else None
    path = user_path(given["RUN_DIR"]).resolve()
    refuse_if_held(path)  # before the workers are started for nothing
    continues = given.get("RESUME") or (given.get("CKPT_FILE") and _belongs_to(Path(given["CKPT_FILE"]), path))
    if holds_a_run(path) and not continues:
        raise Refusal(f"RUN_DIR {path} already holds a run. Add RESUME=True to continue it, or give another folder.")
    return path


def checkpoints_of(run_dir: Path) -> list[Path]:
    """A run's checkpoint files, oldest first, from the latest of its checkpoint folders that has any."""
    return next(filter(None, map(checkpoints.listed, checkpoint_folders(run_dir))), [])


def find_checkpoint(given: Json, run_dir: Path | None) -> Checkpoint | None:
    """With RESUME, the run's newest undamaged checkpoint. Otherwise CKPT_FILE's, if that is given."""
    if run_dir and given.get("RESUME") and (files := checkpoints_of(run_dir)):
        if given.get("CKPT_FILE"):  # so that one command line can start from a file, and then be repeated
            notice(f"CKPT_FILE is not used: RESUME continues {run_dir} from its own checkpoint.")
        return checkpoints.newest_undamaged(files)
    if given.get("CKPT_FILE"):
        path = user_path(given["CKPT_FILE"])
        files = [path] if path.is_file() else checkpoints.listed(path) or checkpoints.listed(path / CHECKPOINTS)
        if not files:
            raise Refusal(f"CKPT_FILE {path} is not a checkpoint. Give a file from a run's checkpoints folder.")
        return checkpoints.newest_undamaged(files)
    if given.get("RESUME"):
        if run_dir and (run_dir / POLICIES / "last.npz").exists():
            raise Refusal(
                f"{run_dir} has trained policies but no checkpoint. Restore its checkpoints, name one with "
                "CKPT_FILE, or give another RUN_DIR."
            )
        notice("There is no checkpoint to resume, so this run starts afresh.")
    return None


def settings_of_checkpoint(checkpoint: Checkpoint, given: Json, env_name: str) -> Json:
    """The checked values that a resumed run inherits: all that it is not given again and that outlast a launch."""
    stored = checkpoint.header.settings
    with checkpoint.archive.reading():  # which reports a damaged header as such
        from_json(stored, lost=lambda type_name: None)
        stored_env = str(stored["ENV"])
    if given.get("START_FROM") and not stored.get("START_FROM"):
        raise Refusal(
            f"START_FROM begins a new run, but RESUME would continue {checkpoint.path}, which began from nothing. "
            "Give a new RUN_DIR, or remove one of them."
        )
    if naming.folder_name(stored_env) != naming.folder_name(env_name):
        raise Refusal(
            f"ENV cannot change on a resume: the checkpoint has {stored_env}, not {env_name}. To carry its policy "
            "over, use START_FROM."
        )
    refuse_missing_code(stored, given, "The checkpoint", checkpoint.header.given)
    dropped = {*_PER_LAUNCH, *given, *(name for name in _FITTED_TO_THE_MACHINE if name not in checkpoint.header.given)}
    dropped |= {name for name in CODE_SETTINGS if names_code(stored.get(name))}  # a name in a file is never imported
    if any(name in given for name in BUDGET_SETTINGS):
        lapsed = [
            name for name in (*BUDGET_SETTINGS, "TARGET_RETURN") if name not in given and stored[name] is not None
        ]
        if lapsed:
            notice(f"The budget given replaces the checkpoint's, so this run has no {' or '.join(lapsed)}.")
        dropped |= set(lapsed)
    return check_values(Settings, {name: from_json(value) for name, value in stored.items() if name not in dropped})


def with_stored_limits(checkpoint: Checkpoint, given: Json) -> Json:
    """`given`, with its LIMITS laid over the checkpoint's, which also hold those that the simulator declared."""
    if not given.get("LIMITS"):
        return given
    with checkpoint.archive.reading():
        stored = Task.from_json(checkpoint.header.task).preprocessing.limits
    return given | {"LIMITS": tuple((dict(stored or ()) | dict(given["LIMITS"])).items())}


def settings_of_policy(start: StoredPolicy, given: Json) -> Json:
    """The checked values that a run must share with the policy that it starts from."""
    refuse_missing_code(start.architecture, given, "START_FROM's policy")
    values = {name: value for name, value in (ADDED_SETTINGS | start.architecture).items() if name in ARCHITECTURE}
    values |= {name: getattr(start.task.preprocessing, name.lower()) for name in _PREPROCESSING}
    values = check_values(Settings, {"ALGO": start.algo} | values | {"MEMORY": bool(start.task.preprocessing.memory)})
    free = {"ACTION_REPEAT", "IMAGES", *(name for name in CODE_SETTINGS if names_code(values.get(name)))}
    if clashes := [name for name in values if name in given and name not in free and given[name] != values[name]]:
        found = ", ".join(f"{name}={values[name]!r:.60}" for name in clashes)
        raise Refusal(
            f"START_FROM's policy was trained with {found}. Leave {' and '.join(clashes)} out, or give the same."
        )
    values = {name: value for name, value in values.items() if not (name in CODE_SETTINGS and names_code(value))}
    # The user may give other values for the rest.
    values["DISCOUNT_RATE"] = start.discount
    if start.task.preprocessing.limits and applies("LIMITS", (values | given).get("ALGO", Settings.ALGO)):
        values["LIMITS"] = start.task.preprocessing.limits
    return values | ({"CONTROLLER": "pi"} if start.task.preprocessing.pid else {})


def refuse_changes(stored: Json, now: Json, algo: object) -> None:
    """Refuses a resume that changes a fixed setting. The first two arguments are settings as JSON."""

    def may_differ(name: str) -> bool:
        moved_code = name in CODE_SETTINGS and names_code(stored[name]) and names_code(now[name])
        return name == "ENV" or moved_code or (name, now[name]) == ("REPLAY_MEM_SIZE", None)

    changed = [
        name
        for name, rule in rules(Settings).items()
        if rule.fixed and name in stored and applies(name, algo) and not may_differ(name)
        if json.dumps(stored[name], sort_keys=True) != json.dumps(now[name], sort_keys=True)
    ]
    # One controller of the user's may replace another, but the networks depend on whether there is one.
    if stored.get("CONTROLLER") != now["CONTROLLER"] and not ("CONTROLLER" in stored and may_differ("CONTROLLER")):
        changed.append("CONTROLLER")
    if changed:
        changes = ", ".join(f"{name} (was {stored.get(name)!r:.60}, now {now[name]!r:.60})" for name in changed)
        raise Refusal(f"These cannot change on a resume: {changes}. Put them back, or begin a new run with START_FROM.")


def _belongs_to(file: Path, run_dir: Path) -> bool:
    return any(user_path(file).resolve().is_relative_to(folder.resolve()) for folder in checkpoint_folders(run_dir))


def names_code(value: object) -> bool:
    """Whether a stored value stands for code, as "file.py:name" does and "pi" or a list of widths does not."""
    return any(isinstance(item, str) and ":" in item for item in (value if isinstance(value, list) else [value]))


def refuse_missing_code(stored: Json, given: Json, source: str, given_before: Collection[str] = ()) -> None:
    """Refuses unless each of the `stored` settings that names code is given again, or comes with ALGO as it did."""
    supplied = algorithm(given.get("ALGO", Settings.ALGO)).defaults.keys() - given_before
    supplied |= {name for name in given if given[name] is not None}
    for name in CODE_SETTINGS:
        if names_code(stored.get(name)) and name not in supplied:
            raise Refusal(
                f"{source} was trained with {name}={stored[name]!r:.200}. A file holds no code, so give {name} again."
            )
