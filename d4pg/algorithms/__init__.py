"""A folder for each algorithm: its `spec`, which needs no TensorFlow, and its `learner`. Private."""

import importlib

from d4pg.algorithms.spec import Algorithm
from d4pg.config.settings import ALGOS
from d4pg.errors import Refusal
from d4pg.policy.task import Task


def algorithm(name: str) -> Algorithm:
    """The spec of a value of ALGO."""
    return importlib.import_module(f"d4pg.algorithms.{name.lower()}.spec").SPEC


def taking(task: Task) -> list[str]:
    """The values of ALGO that support the task's action space."""
    return [name for name in ALGOS if algorithm(name).takes(task.action_space)]


def refuse_unfit_actions(algo: str, task: Task) -> None:
    if algo in taking(task):
        return
    if not task.actions.choices:
        kind = "continuous"
    else:
        kind = "mixed" if task.actions.is_continuous.any() else "these discrete"
    raise Refusal(
        f"{algo} does not take {kind} actions: this environment's are {task.action_space}. "
        f"Set ALGO to one of {', '.join(taking(task))}."
    )
