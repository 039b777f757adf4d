"""A local Minari dataset as a log."""

from typing import Any

import numpy as np

from d4pg.errors import Refusal, require
from d4pg.policy.observations import Vector
from d4pg.policy.spaces import leaves, part_at
from d4pg.policy.task import Task
from d4pg.replay.logs.log import Log, checked, refuse_too_many_rows


def read_minari_log(name: str, task: Task) -> Log:
    """`name` is the id of the dataset. Nothing is downloaded."""
    require("minari", "A Minari dataset", "minari")
    import minari

    if task.preprocessing.action_repeat > 1:
        raise Refusal(
            f"{name} has an action for every simulator step, and ACTION_REPEAT={task.preprocessing.action_repeat} "
            "holds each for several. Remove ACTION_REPEAT, or give a CSV log with one row for each held action."
        )
    try:
        dataset = minari.load_dataset(name)
    except (OSError, ValueError) as error:
        raise Refusal(
            f"Minari has no local dataset {name} ({error!s:.100}). To fetch a published one, run:\n"
            f'  pip install "minari[hf]"\n  minari download {name}'
        ) from None
    if not dataset.total_steps:
        raise Refusal(f"{name} has no steps. Give a dataset with steps in it.")
    refuse_too_many_rows(dataset.total_steps, task)
    try:
        log = Log.join([_log_of(episode, task) for episode in dataset.iterate_episodes()])
    except (LookupError, TypeError, ValueError):
        spaces = f"{dataset.observation_space} and {dataset.action_space}"
        raise Refusal(f"{name} has {spaces:.300}, but this simulator has {task}. Give a dataset of it.") from None

    def name_row(index: int) -> str:
        starts = np.flatnonzero(log.first[: index + 1])
        return f"{name}, episode {len(starts) - 1}, step {index - starts[-1]}"

    return checked(log, task, name_row)


def _log_of(episode: Any, task: Task) -> Log:
    """A row for each step, and one for the final observation if the episode could have gone on."""
    steps = len(episode.rewards)
    rows = steps if episode.terminations[-1] else steps + 1
    observations = Vector(list(leaves(task.observation_space)))(episode.observations, (steps + 1,))
    actions = np.hstack([np.reshape(part_at(episode.actions, place), (steps, -1)) for place in task.actions.places])
    outcomes = np.column_stack([actions.reshape(steps, task.actions.numbers), episode.rewards])
    values = np.hstack([observations, np.vstack([outcomes, outcomes[-1:]])])
    return Log(values[:rows], np.append(episode.terminations, False)[:rows], np.arange(rows) == 0)
