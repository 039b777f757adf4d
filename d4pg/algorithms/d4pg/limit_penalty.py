"""Learning to keep LIMITS: a penalty on each step that comes near a bound or passes it."""

import dataclasses

import numpy as np

from d4pg.files import Json
from d4pg.replay.statistics import Moments, Span, Statistics

_MARGIN = 0.2  # in standard deviations of the limited signal: the penalty begins this far inside the bound
_SLOPE = 20.0  # standard deviations of the reward, for each standard deviation of the signal
_STEEPEST = 3.0  # standard deviations of the signal, past which the penalty grows no more


class LimitPenalty:
    """The replay keeps each step's raw excess, and the penalty is taken as it is drawn, on the scales of the moment."""

    def __init__(self) -> None:
        self._excess = Moments()  # of each limited signal

    def add(self, excess: np.ndarray) -> None:
        """Takes in new steps' [steps, limits] distances beyond the bounds, in the signals' units."""
        self._excess += Moments.of(excess[np.isfinite(excess).all(1)])

    def __call__(self, excess: np.ndarray, statistics: Statistics) -> np.ndarray:
        """From [..., limits] to the [...] penalties, in the reward's unit. An excess of -inf stands for unknown."""
        per_unit = self._excess.inverse_deviation()
        beyond = np.clip(excess * np.where(per_unit > 0, per_unit, 1).astype(np.float32) + _MARGIN, 0, _STEEPEST)
        return _SLOPE * statistics.reward_unit() * beyond.sum(-1)

    def widen(self, statistics: Statistics, discount: float) -> Statistics:
        """Statistics whose spans leave the critic room for the penalties of a lasting violation."""
        worst = _SLOPE * _STEEPEST * statistics.reward_unit()
        lowest_reward = statistics.reward_span.lowest - worst
        lowest_return = statistics.return_span.lowest - worst / max(1 - discount, 0.01)
        return dataclasses.replace(
            statistics,
            reward_span=Span(lowest_reward, statistics.reward_span.highest),
            return_span=Span(lowest_return, statistics.return_span.highest),
        )

    def state(self) -> Json:
        return {"excess": self._excess.to_json()}

    def restore(self, state: Json) -> None:
        self._excess = Moments.from_json(state["excess"])
