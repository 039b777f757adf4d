"""The callbacks that settings ask for."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import numpy as np

from d4pg.acting.jobs import Film
from d4pg.console import notice
from d4pg.files import atomic_write
from d4pg.storage.tables import Row
from d4pg.training.callbacks import Callback, Run

if TYPE_CHECKING:
    from d4pg.algorithms.d4pg import D4PGLearner

SETTLING_UPDATES = 1500  # for which the actor ignores a new critic, and the time constant of the hand-over after that
_CLONING_WEIGHT = 50.0
_LOGGED_SHARE_AFTER, _LOGGED_SHARE_BEFORE = 0.1, 0.5  # of a batch, after the hand-over and before it
_FILMED_SEED = 2**24  # the same episode each time, so that videos can be compared


class HandOver(Callback):
    """The hand-over from START_FROM, CONTROLLER or DEMONSTRATIONS to the critic's own judgement.

    While the critic settles, an untrained actor clones the controller or the logs, and one that already acts well
    keeps still. The critic's advice then takes over exponentially.
    """

    def on_start(self, run: Run) -> None:
        from d4pg.algorithms.terms import Cloning  # which needs TensorFlow

        self._learner = cast("D4PGLearner", run.learner)
        self._cloning = Cloning()
        if run.settings.CONTROLLER is not None or run.settings.DEMONSTRATIONS is not None:
            self._learner.actor_losses.append(self._cloning)
        self.on_update(run)

    def on_update(self, run: Run) -> None:
        s, learner = run.settings, self._learner
        remaining = math.exp(-max(0, run.updates / SETTLING_UPDATES - 1))
        acts_well = s.START_FROM is not None or s.RESIDUAL is not None
        learner.actor_rate_factor = 1 - remaining if acts_well else 1.0
        learner.policy_gradient_weight = 1 - remaining
        learner.logged_share = _LOGGED_SHARE_AFTER + remaining * (_LOGGED_SHARE_BEFORE - _LOGGED_SHARE_AFTER)
        # A correction's error is small beside the plant's range, in which the weight is meant.
        self._cloning.weight = _CLONING_WEIGHT * (s.RESIDUAL or 1) ** 2 * remaining


class Videos(Callback):
    """VIDEO_EVERY: the evaluator films an episode, which goes to the run's videos/, to TensorBoard and to callbacks."""

    def on_start(self, run: Run) -> None:
        self._every = cast(int, run.settings.VIDEO_EVERY)
        self._filmed = run.env_steps // self._every  # the number of the latest multiple
        self._is_ready = True

    def on_update(self, run: Run) -> None:
        if self._is_ready and run.env_steps // self._every > self._filmed:
            step = run.env_steps
            self._filmed = step // self._every
            self._is_ready = False
            run.trial(Film(_FILMED_SEED), lambda gif: self._keep(run, step, gif))

    def _keep(self, run: Run, step: int, gif: bytes | None) -> None:
        if gif is None:
            notice('VIDEO_EVERY needs render() to return an RGB array under render_mode="rgb_array". It is now off.')
            return
        self._is_ready = True
        path = run.folder.path / "videos" / f"step_{step}.gif"
        with atomic_write(path) as file:
            file.write(gif)
        run.show_video(step, path)


class OnEvaluation(Callback):
    """The `on_evaluation` argument of `train`: a function of the row, which stops the run by returning False."""

    def __init__(self, function: Callable[[Row], object]) -> None:
        self._function = function

    def on_evaluation(self, run: Run, row: Row) -> None:
        answer = self._function(row)
        if isinstance(answer, bool | np.bool_) and not answer:
            run.stop()
