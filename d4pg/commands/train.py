"""`d4pg train` and `d4pg.train`."""

import gc
import importlib.util
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

import threadpoolctl

from d4pg.files import Json
from d4pg.runtime.processes import leave_if_imported_by_worker
from d4pg.storage.tables import Row
from d4pg.training.budget import StopSignals
from d4pg.training.callbacks import Extension, OnEvaluation
from d4pg.training.launch import Launch
from d4pg.training.outcome import Result
from d4pg.training.plan import make_plan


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
    """`train`, with the arguments of `Launch` that the commands add."""
    leave_if_imported_by_worker()
    callbacks = [OnEvaluation(on_evaluation)] if on_evaluation else []
    # NumPy's own threads would spin on the cores that agents need.
    with StopSignals() as signals, threadpoolctl.threadpool_limits(1, "blas"):
        result = Launch(make_plan(given), started, signals, _extension(), callbacks, hide, group).run()
    if signals.received:
        raise KeyboardInterrupt if signals.received == signal.SIGINT else SystemExit(128 + signals.received)
    return result


def _extension() -> Extension:
    """Process control lies above training, which works without it: a fork may delete that package."""
    if importlib.util.find_spec("d4pg.control") is None:
        return Extension()
    from d4pg.control.training import ProcessControl

    return ProcessControl()
