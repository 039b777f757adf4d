"""The support of the distributional critic: the returns, or atoms, on which it puts probability."""

import numpy as np

from d4pg.files import Json
from d4pg.replay.statistics import Span, Statistics

_MARGIN = 0.15  # of the range of the returns seen: the room on each side, and the step by which an edge gives way
_MOST_OVERFLOW = 0.05  # the share of the targets' mass beyond an edge at which that edge gives way
_FOCUS = 0.3  # the scale of a focused support, as a share of the typical distance of a value from the centre
_LAG_UPDATES = 480  # the time constant with which a focused support moves, so that the critic can follow it
_FINEST = 1e-6  # the least scale, as a share of the range
_EVEN_GAIN = 100.0  # the transformed value across an even support
_PRIOR_SLOPE = 2.0
_UNLIKELY_LOGIT = -6.0


class EvenSupport:
    """Evenly spaced atoms, as in the paper. A bound that the user gave stays, and the others only ever widen."""

    def __init__(self, count: int, low: float | None = None, high: float | None = None) -> None:
        self._count, self.given = count, (low, high)
        self.provisional = True  # until rewards have shown their scale
        self.bounds = self._with_given(-1.0, 1.0)

    @property
    def centre(self) -> float:
        return self.bounds[0]

    def atoms(self) -> np.ndarray:
        return np.linspace(*self.bounds, self._count)

    def scale_and_gain(self) -> tuple[float, float]:
        """The actor maximises gain * value / scale, where values are measured from the centre."""
        return self.bounds[1] - self.bounds[0], _EVEN_GAIN

    def cover(self, statistics: Statistics, horizon: float, overflow: tuple[float, float] = (0, 0)) -> None:
        """Widens the bounds to hold the returns seen.

        Args:
            horizon: 1 / (1 - discount).
            overflow: the shares of the recent targets' mass that fell below and above the support.
        """
        returns, rewards = statistics.return_span.with_zero, statistics.reward_span.with_zero
        if not returns.width:
            return
        margin = _MARGIN * returns.width
        low, high = self.bounds
        if self.provisional or returns.lowest < low + margin / 4:
            low = returns.lowest - margin
        if self.provisional or returns.highest > high - margin / 4:
            high = returns.highest + margin
        # No return exceeds the largest reward times the horizon, so a critic that overestimates cannot diverge.
        step = _MARGIN * (high - low)
        if overflow[0] > _MOST_OVERFLOW:
            low = min(low, max(low - step, rewards.lowest * horizon))
        if overflow[1] > _MOST_OVERFLOW:
            high = max(high, min(high + step, rewards.highest * horizon))
        self.bounds, self.provisional = self._with_given(low, high), False

    def focus(self, rewards: np.ndarray, values: np.ndarray, updates: int) -> None:
        """Takes in the one-step rewards and the target values, less the centre, of the latest `updates` batches."""

    def state(self) -> Json:
        return {"bounds": self.bounds, "provisional": self.provisional}

    def restore(self, state: Json) -> None:
        self.bounds, self.provisional = tuple(state["bounds"]), state["provisional"]

    def _with_given(self, low: float, high: float) -> tuple[float, float]:
        given_low, given_high = self.given
        if given_low is not None and given_high is not None:
            return given_low, given_high
        if given_low is not None:
            return given_low, max(high, given_low + abs(given_low) / 10)
        if given_high is not None:
            return min(low, given_high - abs(given_high) / 10), given_high
        return low, high


class FocusedSupport(EvenSupport):
    """Atoms at centre + scale * sinh(u), for evenly spaced u. The centre is the best reward times the horizon.

    A controller's costs span many powers of ten, from a random start to the last correction, so the critic needs the
    same relative precision throughout. A constant added to every reward moves the centre, and leaves the scale.
    """

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self._best_reward, self._scale, self._horizon = 0.0, 1.0, 1.0
        self._edges = self.bounds  # they follow the bounds with a lag
        self._possible = Span(-np.inf, np.inf)  # the returns that the rewards seen allow
        self._terminates = False

    @property
    def centre(self) -> float:
        return self._best_reward * self._horizon

    def atoms(self) -> np.ndarray:
        return self.centre + self._scale * np.sinh(self._places())

    def scale_and_gain(self) -> tuple[float, float]:
        """The actor maximises gain * asinh(value / scale), which an action moves by its share of one step's regret."""
        places = self._places()
        return self._scale, self._horizon / min(1, places[-1] - places[0])

    def cover(self, statistics: Statistics, horizon: float, overflow: tuple[float, float] = (0, 0)) -> None:
        """Also notes which returns the rewards allow. The first call that sees rewards vary places the atoms."""
        was_provisional = self.provisional
        super().cover(statistics, horizon, overflow)
        if self.provisional:
            return
        self._terminates = statistics.terminations > 0
        # A termination is followed by rewards of zero.
        rewards = statistics.reward_span.with_zero if self._terminates else statistics.reward_span
        self._possible = Span(rewards.lowest * horizon, rewards.highest * horizon)
        mean_reward = float(statistics.rewards.mean[0])
        if statistics.rewards.count and not self._terminates:
            self._include(mean_reward * horizon)  # running returns start at zero, and take long to reach it
        if was_provisional:
            self._place_first_atoms(rewards.highest, mean_regret=(rewards.highest - mean_reward) * horizon)
        else:
            self._scale *= horizon / self._horizon  # a callback may have changed the discount
        self._horizon = horizon

    def _place_first_atoms(self, best_reward: float, mean_regret: float) -> None:
        """A policy soon beats random actions, so the first scale is a small share of their regret."""
        self._best_reward = best_reward
        self._edges = self.bounds
        self._scale = _FOCUS**2 * mean_regret or self.bounds[1] - self.bounds[0]

    def focus(self, rewards: np.ndarray, values: np.ndarray, updates: int) -> None:
        if self.provisional:
            return
        share = min(1, updates / _LAG_UPDATES)
        best_reward = max(_best_usual(rewards), 0) if self._terminates else _best_usual(rewards)
        self._best_reward += share * (best_reward - self._best_reward)
        typical = np.exp(np.log(np.abs(values.astype(np.float64)) + 1e-3 * self._scale).mean())
        self._scale *= float(_FOCUS * typical / self._scale) ** (share / 2)
        self._scale = max(self._scale, _FINEST * (self.bounds[1] - self.bounds[0]))
        low, high = (edge + share * (bound - edge) for edge, bound in zip(self._edges, self.bounds, strict=True))
        self._edges = low, high

    def prior(self) -> np.ndarray:
        """Logits for a new critic: near the centre, or near zero where episodes terminate.

        Equal probabilities would start it at the size of the farthest atoms, which takes long to unlearn.
        """
        likeliest = np.arcsinh(-self.centre / self._scale) if self._terminates else 0.0
        return (-_PRIOR_SLOPE * np.abs(self._places() - likeliest)).astype(np.float32)

    def state(self) -> Json:
        possible = (self._possible.lowest, self._possible.highest)
        return super().state() | {"focus": [self._best_reward, self._scale, self._horizon, self._edges, possible]}

    def restore(self, state: Json) -> None:
        super().restore(state)
        self._best_reward, self._scale, self._horizon, edges, possible = state["focus"]
        self._edges, self._possible = tuple(edges), Span(*possible)

    def _places(self) -> np.ndarray:
        """The u of each atom. No atom is spent far beyond the possible returns."""
        low = max(self._edges[0], self._possible.lowest - self._scale)
        high = min(self._edges[1], self._possible.highest + self._scale)
        ends = np.array([low, high] if low < high else self._edges)
        first, last = np.arcsinh((ends - self.centre) / self._scale)
        return np.linspace(first, last, self._count)

    def _include(self, value: float) -> None:
        low, high = self.bounds
        margin = _MARGIN * (high - low)
        if not low + margin / 4 < value < high - margin / 4:
            self.bounds = min(low, value - margin), max(high, value + margin)


def _best_usual(rewards: np.ndarray) -> float:
    """The highest reward that is not a rare bonus: no further above the 99th percentile than the median is below it."""
    median, high = np.quantile(rewards, (0.5, 0.99))
    return float(rewards[rewards <= high + (high - median)].max())


def carry_over(old: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A matrix [old, new] and an offset [new] that turn logits over the old atoms into like ones over the new."""
    places = np.interp(old, new, np.arange(len(new)))
    closeness = np.maximum(0, 1 - np.abs(places[:, None] - np.arange(len(new))))
    # A new atom that no old one is near copies the nearest.
    isolated = closeness.sum(0) < 1e-6
    outside = isolated & ((new < old[0]) | (new > old[-1]))
    closeness[np.abs(old[:, None] - new[isolated]).argmin(0), np.flatnonzero(isolated)] = 1
    shares = closeness.sum(0)
    offset = np.where(outside, _UNLIKELY_LOGIT, np.maximum(np.log(shares / shares.max()), _UNLIKELY_LOGIT))
    return (closeness / shares).astype(np.float32), offset.astype(np.float32)
