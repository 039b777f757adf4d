"""Encoding the parts of an observation: each picture in one form, and all the rest as one flat vector."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from d4pg.errors import NonFinite, Refusal
from d4pg.policy.preprocessing import Preprocessing
from d4pg.policy.spaces import MOST_FEATURES, Box, Discrete, Leaf, Place, part_at

LARGEST_NUMBER = 1e19  # its square still fits float32
_SMALLEST_SIDE = 8  # anything smaller is a table of numbers, not a picture
_SMALLEST_FLOAT_PLANE = 24  # rounding to 256 levels would spoil a table of floats, so those must be larger
_LARGEST_UNRESIZED_SIDE = 96
_DEFAULT_SIDE = 64
_CHANNELS = (1, 3, 4)
# The orders of a picture's axes: height, width, channels, and N for frames that a wrapper has stacked.
_LAYOUTS = ("HW", "HWC", "CHW", "NHWC", "NCHW", "NHW", "HWN")
_ROUNDING = 1e-4  # the share of a bound's size by which a number may pass it
FORMS = (
    f"a Box of at least {_SMALLEST_SIDE} pixels a side, with 1, 3 or 4 channels and the same finite bounds throughout, "
    "or a stack of them"
)


class Misfit(NamedTuple):
    """How an observation contradicts observation_space."""

    text: str  # the cause and the remedy
    is_ruinous: bool = False  # encoding loses most of what it shows


def image_layout(space: Leaf) -> str | None:
    """The order of a picture's axes, such as "HWC". None if the space cannot be a picture."""
    if not isinstance(space, Box) or not space.low or space.low == space.high:
        return None
    for layout in _LAYOUTS:
        if len(layout) == len(space.shape):
            sides = dict(zip(layout, space.shape, strict=True))
            shortest = min(sides["H"], sides["W"])
            if shortest >= _SMALLEST_SIDE and (
                sides["C"] in _CHANNELS if "C" in sides else sides.get("N", 1) < shortest
            ):
                return layout
    return None


def looks_like_a_picture(space: Leaf, preprocessing: Preprocessing) -> bool:
    """The guess where IMAGES does not say: whole numbers from 0 to at most 255, or floats from 0 to 1 or 255."""
    if not isinstance(space, Box) or (layout := image_layout(space)) is None or space.low != (0,):
        return False
    if "N" in layout and not preprocessing.stacked_images:
        return False
    if np.dtype(space.dtype).kind != "f":
        return space.high[0] <= 255
    shorter, longer = sorted(space.shape[layout.index(axis)] for axis in "HW")
    large = shorter >= _SMALLEST_FLOAT_PLANE or preprocessing.frame_size is not None or preprocessing.greyscale
    return space.high[0] in (1, 255) and ("C" in layout or (large and longer <= 2 * shorter))


class Image:
    """Encodes one camera as uint8 of [height, width, channels], over the whole range 0 to 255.

    The channels of stacked frames follow one another, in the stack's order.
    """

    dtype: type = np.uint8

    def __init__(self, place: Place, space: Box, preprocessing: Preprocessing) -> None:
        self.place = place
        self._space = space
        self._gain = 255 / (space.high[0] - space.low[0])
        layout = image_layout(space) or ""
        sides = dict(zip(layout, space.shape, strict=True))
        self._axes = [layout.index(axis) for axis in "HWNC" if axis in layout]
        self._sides = [sides.get(axis, 1) for axis in "HWNC"]
        height, width, frames, channels = self._sides
        side = preprocessing.frame_size or (_DEFAULT_SIDE if max(height, width) > _LARGEST_UNRESIZED_SIDE else None)
        # A fourth channel is kept: it may be alpha, but it may as well be depth or a stacked frame.
        self._drops_colour = preprocessing.greyscale and channels > 1
        self.shape: tuple[int, ...] = (side or height, side or width, frames * (1 if self._drops_colour else channels))

    def __call__(self, observation: object, lead: tuple[int, ...] = ()) -> np.ndarray:
        """This camera's image in an observation, or its images in a batch of shape `lead`."""
        image = self._image_in(observation, lead)
        return np.stack([self._encode(one) for one in image]) if lead else self._encode(image)

    def misfit(self, observation: object) -> Misfit | None:
        """Pixels are scaled by the space's bounds, so those must be true."""
        image = self._image_in(observation)
        least, most = float(image.min()), float(image.max())
        low, high = self._space.low[0], self._space.high[0]
        excess = max(low - least, most - high) / (high - low)
        # As after a wrapper has divided the frames by 255, or standardised them.
        is_squashed = high - low >= 255 and 0 < most - least < 8 and bool((image % 1).any())
        if not (is_squashed or _ROUNDING < excess < math.inf):
            return None
        return Misfit(
            f"The pixels of {label(self.place)} go from {least:.4g} to {most:.4g}, but observation_space is "
            f"{self._space}, so they are {'rounded to a few levels' if is_squashed else 'clipped'}. "
            "Remove the wrapper that rescales them, or have it set observation_space to match.",
            is_ruinous=is_squashed or excess > 1,
        )

    def _image_in(self, observation: object, lead: tuple[int, ...] = ()) -> np.ndarray:
        try:
            image = np.asarray(part_at(observation, self.place))
        except (LookupError, TypeError):
            raise Refusal(f"The observation has no image at {self.place}. Make it fit observation_space.") from None
        if image.shape != (*lead, *self._space.shape):
            raise Refusal(
                f"The image has shape {image.shape}, but observation_space has {self._space.shape}. Make them agree."
            )
        return image

    def _encode(self, image: np.ndarray) -> np.ndarray:
        if image.dtype != np.uint8 or self._gain != 1:
            if not np.isfinite(image).all():
                raise NonFinite(f"observation{np.argwhere(~np.isfinite(image))[0].tolist()} is not finite")
            image = np.clip(np.rint((image - self._space.low[0]) * self._gain), 0, 255).astype(np.uint8)
        image = image.transpose(self._axes).reshape(self._sides)
        if self._drops_colour or image.shape[:2] != self.shape[:2]:
            return np.dstack([self._shrink(image[:, :, frame]) for frame in range(image.shape[2])])
        return np.ascontiguousarray(image.reshape(self.shape))

    def _shrink(self, frame: np.ndarray) -> np.ndarray:
        import cv2  # slow to import, and needed only to resize or to drop colour

        frame = np.ascontiguousarray(frame)
        if self._drops_colour:
            frame = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY if frame.shape[2] == 3 else cv2.COLOR_RGBA2GRAY)
        return cv2.resize(frame, self.shape[1::-1], interpolation=cv2.INTER_AREA)


def label(place: Place) -> str:
    """The Python that indexes a part of the observation."""
    return "observation" + "".join(f"[{key!r}]" for key in place)


class Vector:
    """Flattens in the space's order, with discrete values one-hot, as `gymnasium.spaces.flatten` does."""

    dtype: type = np.float32

    def __init__(self, parts: Sequence[tuple[Place, Leaf]]) -> None:
        self.parts = parts
        size = sum(leaf.width for _, leaf in parts)
        if size > MOST_FEATURES:
            raise Refusal(
                f"The observation has {size:,} features, and may have at most {MOST_FEATURES:,}. If some are a "
                f"picture, make it {FORMS}, and name it in IMAGES."
            )
        self.shape: tuple[int, ...] = (size,)
        self._is_one_box = parts[0][0] == () and not isinstance(parts[0][1], Discrete)

    def names(self) -> list[str]:
        """The Python expression that indexes each column in the observation."""
        return [f"{label(place)}[{index}]" for place, leaf in self.parts for index in range(leaf.width)]

    def columns(self, key: str) -> np.ndarray:
        """The columns that come from one key of a Dict."""
        return np.flatnonzero(np.concatenate([[place[:1] == (key,)] * leaf.width for place, leaf in self.parts]))

    def __call__(self, observation: Any, lead: tuple[int, ...] = ()) -> np.ndarray:
        """[*lead, columns] from an observation, or from a batch of shape `lead`.

        Raises NonFinite only for a single observation: one bad row must not spoil a batch.
        """
        is_floats = type(observation) is np.ndarray and observation.dtype.kind == "f"
        if self._is_one_box and is_floats and observation.shape == (*lead, *self.shape):
            vector = np.asarray(observation, np.float32)  # the usual case, which is worth a short cut
        else:
            vector = np.concatenate([self._flatten(observation, place, leaf, lead) for place, leaf in self.parts], -1)
        # The sum of squares is the quick way out.
        if not lead and not np.vdot(vector, vector) < 1e37 and not np.abs(vector).max() < np.float32(LARGEST_NUMBER):
            raise NonFinite(self.worst_in(vector))
        return vector

    def misfit(self, observation: object) -> Misfit | None:
        """Numbers are standardised whatever their bounds, but one outside them is often no reading at all."""
        vector = self(observation)
        low, high = self._bounds
        slack = _ROUNDING * np.abs(vector)
        outside = np.flatnonzero((vector + slack < low) | (vector - slack > high))
        if not len(outside):
            return None
        column = outside[0]
        return Misfit(
            f"{self.names()[column]} lies outside observation_space, which gives it {low[column]:g} to "
            f"{high[column]:g}. It is used as it comes. If it is a placeholder and no true reading, correct the "
            "simulator. Otherwise widen the space."
        )

    @functools.cached_property
    def _bounds(self) -> np.ndarray:
        """[2, columns]: the lowest and the highest values."""
        ranges = [leaf.ranges() if isinstance(leaf, Box) else [(0.0, 1.0)] * leaf.width for _, leaf in self.parts]
        return np.concatenate(ranges).T

    def worst_in(self, vector: np.ndarray) -> str:
        """Names a vector's NaN, or else its largest number."""
        worst = int(np.argmax(np.abs(vector)))
        return f"{self.names()[worst]} (feature {worst}) is {vector[worst]}"

    @staticmethod
    def _flatten(observation: object, place: Place, leaf: Leaf, lead: tuple[int, ...]) -> np.ndarray:
        try:
            value = part_at(observation, place)
            if value is None:
                raise TypeError("it is None")
            if isinstance(leaf, Discrete):
                return _one_hot(value, leaf, lead)
            has_arrays = isinstance(value, list | tuple) and any(isinstance(part, np.ndarray) for part in value)
            if has_arrays and len(leaf.shape) == 1:  # such as [x, v], where adding an action has made v an array
                value = np.concatenate(value, axis=None)
            return _rows(np.asarray(value, np.float32), leaf, lead)
        except (LookupError, TypeError, ValueError) as error:
            raise Refusal(
                f"{label(place)} does not fit observation_space ({type(error).__name__}: {error}). "
                "Make the space describe what reset() and step() return."
            ) from None


def _rows(values: np.ndarray, leaf: Leaf, lead: tuple[int, ...]) -> np.ndarray:
    """[*lead, numbers]. The numbers may come flat, but a table of another shape than the space's would be misread."""
    if values.ndim > len(lead) + 1 and values.shape[len(lead) :] != leaf.shape:
        sides = [side for side in values.shape[len(lead) :] if side != 1]
        if len(sides) > 1 and sides != [side for side in leaf.shape if side != 1]:
            raise ValueError(f"its shape is {values.shape[len(lead) :]}, not {leaf.shape}")
    return values.reshape(*lead, math.prod(leaf.shape))


def _one_hot(value: object, leaf: Discrete, lead: tuple[int, ...]) -> np.ndarray:
    counts = np.array(leaf.counts)
    indices = _rows(np.array(value, np.float64), leaf, lead) - leaf.starts
    if not np.isfinite(indices).all():
        return np.full((*lead, leaf.width), np.nan, np.float32)
    if (indices != np.rint(indices)).any():
        raise ValueError(f"{value} is not a whole number")
    if ((indices < 0) | (indices >= counts)).any():
        raise ValueError(f"{value} is out of range")
    vector = np.zeros((*lead, leaf.width), np.float32)
    np.put_along_axis(vector, np.cumsum(counts) - counts + indices.astype(int), 1, -1)
    return vector
