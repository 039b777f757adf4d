"""d4pg/Snake-v0: a small game to learn from pixels."""

from collections import deque
from typing import Any

import gymnasium
import numpy as np

_HEADINGS = ((-1, 0), (0, 1), (1, 0), (0, -1))  # up, right, down, left
_EMPTY, _WALL, _APPLE, _BODY, _HEAD = range(5)
_COLOURS = np.array([(0, 0, 0), (90, 90, 90), (255, 40, 40), (0, 255, 0), (80, 160, 255)], np.uint8)
_TAIL_GREEN = 110
_PICTURE_SIDE = 320


class Snake(gymnasium.Env):
    """The reward is 1 for an apple and -1 for a crash; `info["score"]` counts the apples.

    size: cells a side, inside a wall one cell thick.
    actions: "absolute" (up, right, down, left; reversing goes straight on) or "relative" (left, on, right).
    observation: "pixels" (RGB, `cell_pixels` a cell) or "grid" (planes for wall, apple, body and head).
    starvation_limit: steps without an apple after which the game is cut; by default twice the cells.
    """

    metadata = {"render_modes": ["rgb_array", "ansi"], "render_fps": 10}  # noqa: RUF012

    def __init__(
        self,
        size: int = 8,
        actions: str = "absolute",
        observation: str = "pixels",
        cell_pixels: int = 1,
        starvation_limit: int | None = None,
        render_mode: str | None = None,
    ) -> None:
        if not 4 <= size <= 64 or not 1 <= cell_pixels <= 32:
            raise ValueError("Snake's size must be from 4 to 64, and cell_pixels from 1 to 32.")
        if actions not in ("absolute", "relative") or observation not in ("pixels", "grid"):
            raise ValueError('Snake takes actions "absolute" or "relative", and observation "pixels" or "grid".')
        self.render_mode = render_mode
        self._size, self._relative, self._grid = size, actions == "relative", observation == "grid"
        self._cell_pixels = cell_pixels
        self._starvation_limit = starvation_limit or 2 * size * size
        side = (size + 2) * (1 if self._grid else cell_pixels)
        self.observation_space = gymnasium.spaces.Box(0, 255, (side, side, 4 if self._grid else 3), np.uint8)
        self.action_space = gymnasium.spaces.Discrete(3 if self._relative else 4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._board = np.full((self._size + 2, self._size + 2), _WALL, np.uint8)
        self._board[1:-1, 1:-1] = _EMPTY
        self._heading = int(self.np_random.integers(4))
        row, column = (int(value) for value in self.np_random.integers(2, self._size, 2))
        down, right = _HEADINGS[self._heading]
        self._body = deque([(row, column), (row - down, column - right)])  # head first
        self._board[self._body[0]], self._board[self._body[1]] = _HEAD, _BODY
        self._score = self._hungry_steps = 0
        self._place_apple()
        return self._observe(), {"score": 0}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self._relative:
            self._heading = (self._heading + int(action) - 1) % 4
        elif int(action) != (self._heading + 2) % 4:
            self._heading = int(action)
        (row, column), (down, right) = self._body[0], _HEADINGS[self._heading]
        head = (row + down, column + right)
        found = self._board[head]
        if found == _WALL or (found == _BODY and head != self._body[-1]):  # the tail moves out of the way
            return self._observe(), -1.0, True, False, {"score": self._score}
        ate = bool(found == _APPLE)
        if not ate:
            self._board[self._body.pop()] = _EMPTY
        self._board[self._body[0]], self._board[head] = _BODY, _HEAD
        self._body.appendleft(head)
        self._score += ate
        self._hungry_steps = 0 if ate else self._hungry_steps + 1
        won = ate and not self._place_apple()
        starved = self._hungry_steps >= self._starvation_limit
        return self._observe(), float(ate), won, starved, {"score": self._score}

    def render(self) -> Any:
        if self.render_mode == "ansi":
            return "\n".join("".join(" #@oO"[cell] for cell in row) for row in self._board)
        return self._picture(max(1, _PICTURE_SIDE // len(self._board))) if self.render_mode else None

    def _place_apple(self) -> bool:
        free = np.flatnonzero(self._board == _EMPTY)
        if len(free):
            self._board.flat[free[self.np_random.integers(len(free))]] = _APPLE
        return len(free) > 0

    def _observe(self) -> np.ndarray:
        if not self._grid:
            return self._picture(self._cell_pixels)
        planes = (self._board[..., None] == np.arange(_WALL, _HEAD + 1)).astype(np.uint8) * np.uint8(255)
        self._shade_body(planes[..., _BODY - _WALL])
        return planes

    def _picture(self, cell_pixels: int) -> np.ndarray:
        picture = _COLOURS.take(self._board, axis=0)
        self._shade_body(picture[..., 1])
        return picture if cell_pixels == 1 else picture.repeat(cell_pixels, 0).repeat(cell_pixels, 1)

    def _shade_body(self, plane: np.ndarray) -> None:
        """The body fades towards the tail, so that one frame shows which way the snake moves."""
        fade = (255 - _TAIL_GREEN) / max(1, len(self._body) - 2)
        for index, cell in enumerate(list(self._body)[1:]):
            plane[cell] = round(255 - fade * index)


gymnasium.register("d4pg/Snake-v0", f"{__name__}:Snake")
