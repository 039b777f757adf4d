"""A folder for each algorithm: its `spec`, which needs no TensorFlow, and its `learner`. Private."""

import importlib

from d4pg.algorithms.spec import Algorithm
from d4pg.config.settings import ALGOS
from d4pg.envs.task import Task
from d4pg.errors import Refusal


def algorithm(name: str) -> Algorithm:
    return importlib.import_module(f"d4pg.algorithms.{name.lower()}.spec").SPEC


def taking(task: Task) -> list[str]:
    return [name for name in ALGOS if algorithm(name).takes(task.action_space)]


def refuse_unfit_actions(algo: str, task: Task) -> None:
    if algo not in taking(task):
        kind = (
            "mixed"
            if 0 < task.actions.is_continuous.mean() < 1
            else "discrete"
            if task.actions.choices
            else "continuous"
        )
        raise Refusal(
            f"{algo} does not take {'these ' * (kind == 'discrete')}{kind} actions: this environment's are "
            f"{task.action_space}. Set ALGO to one of {', '.join(taking(task))}."
        )
