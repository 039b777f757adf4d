"""The range of returns that the distributional critic can hold."""

import numpy as np

from d4pg.experience.statistics import Statistics

_MARGIN = 0.15  # of the range seen, on each side
_PRESSED = 0.05  # the share of target mass beyond an edge at which that edge gives way
_GROWTH = 0.25
_FAINT = -6.0  # added to the logits of atoms outside the old range


class Support:
    """A bound that the user gave stays. The others follow the returns seen, and only ever widen."""

    def __init__(self, low: float | None, high: float | None, discount: float) -> None:
        self.given = (low, high)
        self._horizon = 1 / max(1 - discount, 1e-6)
        self.provisional = True  # until a reward other than zero shows the scale
        self.bounds = self._with_given(-1.0, 1.0)

    def follow(self, seen: Statistics, overflow: tuple[float, float] = (0, 0)) -> None:
        """`overflow` is the share of recent target mass that fell below and above the support."""
        lowest, highest = float(seen.lowest[1]), float(seen.highest[1])
        if lowest == highest:
            return
        margin = _MARGIN * (highest - lowest)
        low, high = self.bounds
        if self.provisional or lowest < low + margin / 4:
            low = lowest - margin
        if self.provisional or highest > high - margin / 4:
            high = highest + margin
        # No return exceeds the largest reward for ever, so a critic that overestimates cannot run away.
        step = _GROWTH * (high - low)
        if overflow[0] > _PRESSED:
            low = min(low, max(low - step, float(seen.lowest[0]) * self._horizon))
        if overflow[1] > _PRESSED:
            high = max(high, min(high + step, float(seen.highest[0]) * self._horizon))
        self.bounds, self.provisional = self._with_given(low, high), False

    def _with_given(self, low: float, high: float) -> tuple[float, float]:
        given_low, given_high = self.given
        if given_low is not None:
            return given_low, given_high if given_high is not None else max(high, given_low + abs(given_low) / 10)
        return (low, high) if given_high is None else (min(low, given_high - abs(given_high) / 10), given_high)


def carry_over(old: tuple[float, float], new: tuple[float, float], atoms: int) -> tuple[np.ndarray, np.ndarray]:
    """A matrix and an offset that turn logits over the old support into like ones over the wider new one."""
    old_atoms, new_atoms = np.linspace(*old, atoms), np.linspace(*new, atoms)
    spacing = new_atoms[1] - new_atoms[0]
    closeness = np.maximum(0, 1 - np.abs(old_atoms[:, None] - new_atoms) / spacing)
    outside = closeness.sum(0) < 1e-6
    closeness[0, outside & (new_atoms < old[0])] = closeness[-1, outside & (new_atoms >= old[0])] = 1
    shares = closeness.sum(0)
    offset = np.where(outside, _FAINT, np.maximum(np.log(shares / shares.max()), _FAINT))
    return (closeness / shares).astype(np.float32), offset.astype(np.float32)
