"""Writing frames to a file as they come, so that a long episode needs no more memory than a short one."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import GifImagePlugin, Image

from d4pg.errors import require

_SHORTEST_DELAY = 2  # hundredths of a second: viewers slow anything shorter right down


def write_gif(path: Path, frames: Iterable[np.ndarray], fps: float) -> None:
    """Writes RGB frames, each [height, width, 3] of uint8, as a GIF that plays at the true speed and loops."""
    with contextlib.closing(Gif(path, fps)) as gif:
        for frame in frames:
            gif.add(frame)


class Gif:
    """Each frame has a palette of its own, and covers only what changed.

    Pillow's and imageio's writers hold every frame until the end, so this uses Pillow's encoder frame by frame.
    """

    def __init__(self, path: Path, fps: float) -> None:
        self._file = path.open("wb")
        self._fps = fps
        self._shown: np.ndarray | None = None
        self._frames = self._hundredths = 0

    def add(self, frame: np.ndarray) -> None:
        self._frames += 1
        if self._shown is not None:
            frame = _at_size(frame, self._shown.shape)
        # Rounding is carried forward, so that the whole plays at the true speed.
        delay = round(self._frames * 100 / self._fps) - self._hundredths
        if delay < _SHORTEST_DELAY and self._shown is not None:
            return
        delay = min(max(delay, _SHORTEST_DELAY), 65_535)
        self._hundredths += delay
        left, top, right, bottom = self._changed(frame)
        image = _with_palette(Image.fromarray(frame[top:bottom, left:right]))
        if self._shown is None:
            self._file.writelines(GifImagePlugin.getheader(image.copy(), info={"loop": 0})[0])
        options = {"duration": delay * 10, "include_color_table": True, "disposal": 1}
        self._file.writelines(GifImagePlugin.getdata(image, (left, top), **options))
        self._shown = frame.copy()  # a simulator may draw into the same array again

    def close(self) -> None:
        self._file.write(b";")
        self._file.close()

    def _changed(self, frame: np.ndarray) -> tuple[int, int, int, int]:
        height, width = frame.shape[:2]
        if self._shown is None:
            return 0, 0, width, height
        differs = (frame != self._shown).reshape(height, -1)
        rows = np.flatnonzero(differs.any(1))
        columns = np.flatnonzero(differs.any(0)) // 3
        return (int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1) if len(rows) else (0, 0, 1, 1)


def _with_palette(image: Image.Image) -> Image.Image:
    """The image with a palette of 256 colours, which is exact if it has no more than that."""
    return image.quantize(256, Image.Quantize.MEDIANCUT, dither=Image.Dither.NONE)


class Mp4:
    """Pipes frames to FFmpeg."""

    def __init__(self, path: Path, fps: float) -> None:
        import imageio.v2

        self._writer: Any = imageio.v2.get_writer(path.resolve(), format="FFMPEG", fps=fps, macro_block_size=2)  # type: ignore[arg-type]
        self._shape: tuple[int, ...] = ()

    def add(self, frame: np.ndarray) -> None:
        self._shape = self._shape or frame.shape
        self._writer.append_data(_at_size(frame, self._shape))

    def close(self) -> None:
        self._writer.close()


def writer_for(kind: str) -> type[Gif] | type[Mp4]:
    if kind == "mp4":
        require("imageio_ffmpeg", "Recording MP4", "video")
    return Mp4 if kind == "mp4" else Gif


def _at_size(frame: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A video has one size, whatever the simulator draws later."""
    return frame if frame.shape == shape else np.asarray(Image.fromarray(frame).resize((shape[1], shape[0])))
