"""Pictures of what a policy sees and thinks."""

from collections.abc import Sequence

import cv2
import numpy as np

_INK, _FAINT, _GRID = (35, 35, 35), (110, 110, 110), (228, 228, 228)
_BLUE, _NAVY, _ORANGE = (120, 170, 220), (20, 70, 140), (213, 94, 0)
_PANEL_WIDTH, _LEAST_HEIGHT = 440, 320
_SNAPSHOT_SIDE = 240


def snapshot(stacked: np.ndarray, stack: int) -> np.ndarray:
    """The stacked frames side by side, oldest first. Channels that are not RGB each get a row."""
    zoom = max(1, _SNAPSHOT_SIDE // max(stacked.shape[:2]))
    columns = []
    for frame in np.split(stacked.repeat(zoom, 0).repeat(zoom, 1), stack, -1):
        planes = [frame] if frame.shape[2] == 3 else [frame[..., [plane] * 3] for plane in range(frame.shape[2])]
        columns.append(np.vstack([np.pad(plane, [(4, 4), (4, 4), (0, 0)], constant_values=255) for plane in planes]))
    return np.hstack(columns)


def realised_returns(rewards: Sequence[float], discount: float, beyond: float) -> np.ndarray:
    """From each step on. `beyond` stands for what a time limit cut off."""
    returns = np.zeros(len(rewards))
    for step in reversed(range(len(rewards))):
        returns[step] = beyond = rewards[step] + discount * beyond
    return returns


class CriticPanel:
    """Draws one episode's return distributions on fixed axes, so that frames can be compared."""

    def __init__(self, support: np.ndarray, probabilities: np.ndarray, realised: np.ndarray) -> None:
        self._support, self._probabilities, self._realised = support, probabilities, realised
        self._spacings = np.abs(np.gradient(support))
        used = probabilities.max(0) > min(0.005, 0.5 / len(support))
        ends = np.concatenate([support[used] + side * self._spacings[used] for side in (-1.5, 1.5)] + [realised])
        self._low, self._high = ends.min(), ends.max()
        self._tallest = float(probabilities.max())

    def beside(self, frame: np.ndarray | None, step: int) -> np.ndarray:
        if frame is None:
            return self._draw(step, _LEAST_HEIGHT)
        height = max(len(frame), _LEAST_HEIGHT)
        above = (height - len(frame)) // 2
        frame = np.pad(frame, [(above, height - len(frame) - above), (0, 0), (0, 0)], constant_values=255)
        return np.hstack([frame, self._draw(step, height)])

    def _draw(self, step: int, height: int) -> np.ndarray:
        panel = np.full((height, _PANEL_WIDTH, 3), 255, np.uint8)
        left, right, top, bottom = 56, _PANEL_WIDTH - 24, 104, height - 56

        def x(value: float) -> int:
            return round(np.interp(value, (self._low, self._high), (left, right)))

        def y(probability: float) -> int:
            return round(np.interp(probability, (0, self._tallest), (bottom, top)))

        for tick in _ticks(0, self._tallest):
            cv2.line(panel, (left, y(tick)), (right, y(tick)), _GRID)
            _write(panel, f"{tick:g}", left - 6, y(tick) + 4, _FAINT, align=1)
        for tick in _ticks(self._low, self._high):
            cv2.line(panel, (x(tick), bottom), (x(tick), bottom + 4), _INK)
            _write(panel, f"{tick:g}", x(tick), bottom + 20, _FAINT, align=0.5)
        for atom, half, probability in zip(
            self._support, 0.42 * self._spacings, self._probabilities[step], strict=True
        ):
            cv2.rectangle(panel, (x(atom - half), y(probability)), (x(atom + half), bottom), _BLUE, cv2.FILLED)
        cv2.line(panel, (left, bottom), (right, bottom), _INK)
        mean = float(self._probabilities[step] @ self._support)
        marks = [("Critic's mean", mean, _NAVY), ("Return that followed", self._realised[step], _ORANGE)]
        for row, (label, value, colour) in enumerate(marks):
            cv2.line(panel, (x(value), top - 4), (x(value), bottom), colour, 2)
            cv2.line(panel, (right - 230, 50 + 20 * row), (right - 212, 50 + 20 * row), colour, 2)
            _write(panel, label, right - 204, 55 + 20 * row, _INK)
            _write(panel, f"{value:.4g}", right, 55 + 20 * row, _INK, align=1)
        _write(panel, "Predicted return of the action taken", 14, 26, _INK, size=0.56)
        _write(panel, f"Step {step + 1}", 14, 55, _FAINT)
        _write(panel, "Probability", 14, top - 14, _FAINT)
        _write(panel, "Discounted return", (left + right) // 2, bottom + 42, _INK, align=0.5)
        return panel


def _ticks(low: float, high: float) -> np.ndarray:
    rough = (high - low) / 6
    power = 10 ** np.floor(np.log10(rough))
    step = power * next(factor for factor in (1, 2, 5, 10) if factor * power >= rough)
    return np.arange(np.ceil(low / step), np.floor(high / step) + 1) * step + 0.0


def _write(image: np.ndarray, text: str, x: int, y: int, colour: tuple, align: float = 0, size: float = 0.45) -> None:
    width = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, size, 1)[0][0]
    cv2.putText(image, text, (round(x - align * width), y), cv2.FONT_HERSHEY_SIMPLEX, size, colour, 1, cv2.LINE_AA)
