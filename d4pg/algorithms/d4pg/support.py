"""Where the distributional critic's atoms lie."""

from typing import NamedTuple

import numpy as np

from d4pg.experience.statistics import Statistics
from d4pg.files import Json

_MARGIN = 0.15  # of the range seen, on each side
_PRESSED = 0.05  # the share of target mass beyond an edge at which that edge gives way
_GROWTH = 0.25
_FAINT = -6.0  # added to the logits of atoms outside the old range
_EVEN_WORTH = 100.0  # across an even support, so that the actor's loss does not depend on the rewards' units
_FOCUS = 0.3  # the scale of the finest spacing, as a share of the typical distance of a value from the centre
_EDGE_UPDATES, _SCALE_UPDATES = 480, 960  # over which the edges and the scale follow
_FINEST = 1e-9  # of the range
_PRIOR_SLOPE = 2.0


class Grid(NamedTuple):
    """Atom i is at centre + scale * warp(first + i * step). The actor climbs gain * unwarp((Q - centre) / scale)."""

    centre: float
    scale: float
    first: float
    step: float
    gain: float


class EvenSupport:
    """A bound that the user gave stays. The others follow the returns seen, and only ever widen."""

    def __init__(self, atoms: int, low: float | None = None, high: float | None = None) -> None:
        self._atoms, self.given = atoms, (low, high)
        self.provisional = True  # until rewards show the scale
        self.bounds = self._with_given(-1.0, 1.0)

    def grid(self) -> Grid:
        low, high = self.bounds
        return Grid(low, high - low, 0.0, 1 / (self._atoms - 1), _EVEN_WORTH)

    def atoms(self) -> np.ndarray:
        return np.linspace(*self.bounds, self._atoms)

    def follow(self, seen: Statistics, horizon: float, overflow: tuple[float, float] = (0, 0)) -> None:
        """`overflow` is the share of recent target mass that fell below and above the support."""
        returns, rewards = seen.return_span.with_zero, seen.reward_span.with_zero
        if not returns.width:
            return
        margin = _MARGIN * returns.width
        low, high = self.bounds
        if self.provisional or returns.lowest < low + margin / 4:
            low = returns.lowest - margin
        if self.provisional or returns.highest > high - margin / 4:
            high = returns.highest + margin
        # No return exceeds the largest reward for ever, so a critic that overestimates cannot run away.
        step = _GROWTH * (high - low)
        if overflow[0] > _PRESSED:
            low = min(low, max(low - step, rewards.lowest * horizon))
        if overflow[1] > _PRESSED:
            high = max(high, min(high + step, rewards.highest * horizon))
        self.bounds, self.provisional = self._with_given(low, high), False

    def refine(self, values: np.ndarray, updates: int) -> None:
        """Takes in the mean targets of a batch, less the centre."""

    def state(self) -> Json:
        return {"bounds": self.bounds, "provisional": self.provisional}

    def restore(self, state: Json) -> None:
        self.bounds, self.provisional = tuple(state["bounds"]), state["provisional"]

    def _with_given(self, low: float, high: float) -> tuple[float, float]:
        given_low, given_high = self.given
        if given_low is not None:
            return given_low, given_high if given_high is not None else max(high, given_low + abs(given_low) / 10)
        return (low, high) if given_high is None else (min(low, given_high - abs(given_high) / 10), given_high)


class FocusedSupport(EvenSupport):
    """Atoms crowd at the best reward for ever, and spread out geometrically away from it.

    A controller's costs span many powers of ten, from a random start to the last correction. So the critic needs the
    same relative precision throughout, measured from the best that could be. A constant added to every reward moves
    the centre and nothing else. The atoms move slowly, and the critic follows them by learning.
    """

    def __init__(self, atoms: int) -> None:
        super().__init__(atoms)
        self._best_reward, self._scale, self._horizon = 0.0, 1.0, 1.0
        self._edges = self.bounds  # on their way to the bounds
        self._possible = (-np.inf, np.inf)

    def grid(self) -> Grid:
        centre, width = self._best_reward * self._horizon, self._edges[1] - self._edges[0]
        scale = max(self._scale, _FINEST * width)
        low, high = max(self._edges[0], self._possible[0] - scale), min(self._edges[1], self._possible[1] + scale)
        first, last = np.arcsinh((np.array([low, high] if low < high else self._edges) - centre) / scale).tolist()
        # An action then moves the actor's objective by about its share of one step's regret, whatever the horizon.
        return Grid(centre, scale, first, (last - first) / (self._atoms - 1), self._horizon / min(1, last - first))

    def atoms(self) -> np.ndarray:
        grid = self.grid()
        return grid.centre + grid.scale * np.sinh(grid.first + grid.step * np.arange(self._atoms))

    def follow(self, seen: Statistics, horizon: float, overflow: tuple[float, float] = (0, 0)) -> None:
        was_provisional = self.provisional
        super().follow(seen, horizon, overflow)
        if self.provisional:
            return
        rewards = seen.reward_span.with_zero if seen.terminations else seen.reward_span  # nothing follows an ending
        self._scale *= 1 if was_provisional else horizon / self._horizon
        self._best_reward, self._horizon = rewards.highest, horizon
        self._possible = (rewards.lowest * horizon, rewards.highest * horizon)
        if not seen.terminations and seen.rewards.count:  # running returns start at zero, and take long to get there
            usual, margin = float(seen.rewards.mean[0]) * horizon, _MARGIN * (self.bounds[1] - self.bounds[0])
            if not self.bounds[0] + margin / 4 < usual < self.bounds[1] - margin / 4:
                self.bounds = min(self.bounds[0], usual - margin), max(self.bounds[1], usual + margin)
        if was_provisional:
            regret = (rewards.highest - float(seen.rewards.mean[0])) * horizon
            self._edges, self._scale = self.bounds, _FOCUS**2 * regret or self.bounds[1] - self.bounds[0]

    def refine(self, values: np.ndarray, updates: int) -> None:
        if self.provisional:
            return
        typical = np.exp(np.log(np.abs(values.astype(np.float64)) + 1e-3 * self._scale).mean())
        self._scale *= float(_FOCUS * typical / self._scale) ** min(1, updates / _SCALE_UPDATES)
        self._scale = max(self._scale, _FINEST * (self.bounds[1] - self.bounds[0]))
        share = min(1, updates / _EDGE_UPDATES)
        self._edges = tuple(edge + share * (to - edge) for edge, to in zip(self._edges, self.bounds, strict=True))  # type: ignore[assignment]

    def prior(self) -> np.ndarray:
        """Logits for a new critic. Even chances would start it at the far atoms' size, which takes long to unlearn."""
        grid = self.grid()
        places = grid.first + grid.step * np.arange(self._atoms)
        likeliest = 0.0 if self._possible[0] > 0 or self._possible[1] < 0 else np.arcsinh(-grid.centre / grid.scale)
        return (-_PRIOR_SLOPE * np.abs(places - likeliest)).astype(np.float32)

    def state(self) -> Json:
        return super().state() | {"focus": [self._best_reward, self._scale, self._horizon, self._edges, self._possible]}

    def restore(self, state: Json) -> None:
        super().restore(state)
        self._best_reward, self._scale, self._horizon, edges, possible = state["focus"]
        self._edges, self._possible = tuple(edges), tuple(possible)


def carry_over(old: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A matrix and an offset that turn logits over old atoms into like ones over new atoms."""
    places = np.interp(old, new, np.arange(len(new)))
    closeness = np.maximum(0, 1 - np.abs(places[:, None] - np.arange(len(new))))
    # A new atom that no old one is near takes after its nearest.
    lone = closeness.sum(0) < 1e-6
    outside = lone & ((new < old[0]) | (new > old[-1]))
    closeness[np.abs(old[:, None] - new[lone]).argmin(0), np.flatnonzero(lone)] = 1
    shares = closeness.sum(0)
    offset = np.where(outside, _FAINT, np.maximum(np.log(shares / shares.max()), _FAINT))
    return (closeness / shares).astype(np.float32), offset.astype(np.float32)
