"""From what the user gave to a run's settings and starting point. Refusals come here, before anything is made."""

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from d4pg.acting.monitors import Monitor
from d4pg.algorithms.builtin import BUILT_IN
from d4pg.config.settings import Settings
from d4pg.config.values import check_values
from d4pg.envs import naming
from d4pg.errors import Refusal, require
from d4pg.files import Json, to_json, user_path
from d4pg.policy.stored import StoredPolicy
from d4pg.policy.task import Task
from d4pg.storage.checkpoints import Checkpoint
from d4pg.storage.folder import EPISODES, EVALUATIONS
from d4pg.storage.tables import read_rows
from d4pg.training import resuming
from d4pg.training.memory import refuse_too_many_agents
from d4pg.training.resolve import AUTOMATIC, resolve
from d4pg.training.resuming import CODE_SETTINGS

_STOCK_EPISODES_AT_ONCE = 10


@dataclass(frozen=True)
class Plan:
    """What a launch is to do. `training/preparation.py` completes it with what only the simulator can tell."""

    settings: Settings
    env_name: str
    run_dir: Path | None  # None: the next free one
    checkpoint: Checkpoint | None
    given: frozenset[str]  # the settings that the user chose, in this launch or an earlier one
    start: StoredPolicy | None = None  # START_FROM's, unless there is a checkpoint
    earlier_task: Task | None = None  # the checkpoint's, or that of START_FROM's policy
    is_public_task: bool = False  # the task is Gymnasium's or d4pg's own, so one process can safely hold several
    controller: object = None  # the code that agents run as CONTROLLER
    fitted: frozenset[str] = frozenset()  # settings chosen for this simulator, which a resume must keep too
    monitors: tuple[type[Monitor], ...] = ()  # further ones for the agents

    @property
    def episodes_at_once(self) -> int:
        """How many episodes the evaluator plays side by side, which shares out the cost of running the policy."""
        if self.is_public_task and self.settings.CONTROLLER is None and "ENVS_PER_AGENT" not in self.given:
            return max(_STOCK_EPISODES_AT_ONCE, self.settings.envs_per_agent)
        return self.settings.envs_per_agent

    def with_settings(self, **changes: Any) -> "Plan":
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, **changes))


def make_plan(given: Json) -> Plan:
    """`given` maps the names of settings to the user's values. No simulator is made, and nothing is written."""
    given = check_values(Settings, given)
    if isinstance(env := given.get("ENV"), functools.partial) and not env.args:  # so that policies record its keywords
        given |= {"ENV": env.func, "ENV_KWARGS": env.keywords | given.get("ENV_KWARGS", {})}
    given = {name: value for name, value in given.items() if value is not None or name not in AUTOMATIC}
    env_name, start = naming.canonical_name(given.get("ENV")), _starting_policy(given)
    run_dir = resuming.find_run_dir(
        {"ALGO": start.algo, **given} if start and start.algo in BUILT_IN else given, env_name
    )
    checkpoint, inherited = resuming.find_checkpoint(given, run_dir), None
    if checkpoint is not None:
        given = resuming.with_stored_limits(checkpoint, given)
        inherited, start = resuming.settings_of_checkpoint(checkpoint, given, env_name), None
    elif start is not None:
        inherited = resuming.settings_of_policy(start, given)
    stock = not callable(given["ENV"]) and naming.is_public_task(env_name)
    settings = resolve(given, env_name, stock, inherited)
    if checkpoint is not None:
        resuming.refuse_changes(checkpoint.header.settings, as_json(settings, env_name), settings.ALGO)
    if run_dir is not None:
        _refuse_unreadable_tables(run_dir)
    refuse_too_many_agents(settings)
    if settings.TRACKER is not None:
        require(settings.TRACKER, f'TRACKER="{settings.TRACKER}"', extra=settings.TRACKER)
    chosen = {name for name, value in given.items() if value is not None}
    if checkpoint is not None:
        chosen |= set(checkpoint.header.given)
    earlier_task = start.task if start else None
    if checkpoint is not None:
        with checkpoint.archive.reading():
            earlier_task = Task.from_json(checkpoint.header.task)
    controller = None if settings.CONTROLLER == "pi" else settings.CONTROLLER  # "pi" has yet to be tuned
    return Plan(settings, env_name, run_dir, checkpoint, frozenset(chosen), start, earlier_task, stock, controller)


def as_json(settings: Settings, env_name: str) -> Json:
    """The settings as config.json and checkpoints hold them. Code is stored by name."""
    values = {**vars(settings), "ENV": env_name} | {name: _by_name(getattr(settings, name)) for name in CODE_SETTINGS}
    return to_json({name: list(value) if isinstance(value, tuple) else value for name, value in values.items()})


def _by_name(value: object) -> object:
    if isinstance(value, tuple):
        return tuple(map(_by_name, value))
    return value if isinstance(value, str | int | None) else naming.name_of_callable(value)


def _starting_policy(given: Json) -> StoredPolicy | None:
    """START_FROM's policy. It is not read once the run has a checkpoint, by which time the file may be gone."""
    if not given.get("START_FROM"):
        return None
    if given.get("CKPT_FILE"):
        raise Refusal("START_FROM and CKPT_FILE each say where to start. Remove one of them.")
    if given.get("RESUME") and given.get("RUN_DIR") and resuming.checkpoints_of(user_path(given["RUN_DIR"])):
        return None
    return StoredPolicy.read(given["START_FROM"])


def _refuse_unreadable_tables(run_dir: Path) -> None:
    """The logs would refuse them too, but only after TensorFlow has loaded."""
    for table in (run_dir / EVALUATIONS, run_dir / EPISODES):
        if table.exists():
            for _ in read_rows(table):
                pass
