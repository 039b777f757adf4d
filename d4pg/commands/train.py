"""`d4pg train` and `d4pg.train`."""

import gc
import time
from collections.abc import Callable, Sequence
from typing import Any

from d4pg.files import Json
from d4pg.storage.tables import Row
from d4pg.training import launch as core
from d4pg.training.outcome import Result


def train(*, on_evaluation: Callable[[Row], object] | None = None, **settings: Any) -> Result:
    """Trains with the settings of params.py's `train_params`, given as keywords.

    `on_evaluation` is called with each row of eval.csv, and stops the run by returning False.
    Raises Refusal or RunFailed. After a signal, it saves the run and raises KeyboardInterrupt or SystemExit.
    """
    try:
        return launch(settings, time.monotonic(), on_evaluation)
    finally:
        gc.unfreeze()  # loading TensorFlow froze this run's objects too
        gc.collect()  # a learner and its compiled functions refer to each other


def launch(
    given: Json,
    started: float,
    on_evaluation: Callable[[Row], object] | None = None,
    hide: Sequence[str] = (),
    group: str | None = None,
) -> Result:
    """`train`, with what the commands add.

    Args:
        started: When the program began, by time.monotonic(). The run's seconds count from there.
        hide: Modules that Keras is not to import, for a quicker start.
        group: The name under which TRACKER shows this run together with others.
    """
    return core.launch(given, started, on_evaluation, hide, group)
