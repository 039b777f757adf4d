"""From a simulator's observation to the one array that a network takes."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from d4pg.envs.spaces import Space
from d4pg.errors import Refusal

_MOST_FEATURES = 20_000
_SMALLEST_SIDE = 8  # anything smaller is a table of numbers, not a picture
_LARGEST_UNRESIZED_SIDE = 96
_DEFAULT_SIDE = 64
_CHANNELS = (1, 3, 4)


class NonFinite(ValueError):
    """A number from the simulator is NaN, infinite, or too large to square in float32."""


def _leaves(space: Space, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Space]]:
    if "parts" not in space:
        yield path, space
    for key, part in space.get("parts", ()):
        yield from _leaves(part, (*path, key))


def _label(path: tuple[Any, ...]) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in path)


def _width(space: Space) -> int:
    return sum(space["counts"]) if space["kind"] == "Discrete" else math.prod(space["shape"])


class Vectors:
    """Flattens in the space's order, with discrete values one-hot, as `gymnasium.spaces.flatten` does."""

    dtype: type = np.float32

    def __init__(self, space: Space) -> None:
        self._leaves = list(_leaves(space))
        size = sum(_width(leaf) for _, leaf in self._leaves)
        if not 0 < size <= _MOST_FEATURES:
            raise Refusal(
                f"The observation has {size:,} features, and must have from 1 to {_MOST_FEATURES:,}. An image "
                "must be the whole observation: a Box of uint8, or of floats from 0 to 1, with 1, 3 or 4 channels."
            )
        self.shape: tuple[int, ...] = (size,)

    def names(self) -> list[str]:
        return [f"{_label(path)}[{index}]" for path, leaf in self._leaves for index in range(_width(leaf))]

    def __call__(self, observation: Any) -> np.ndarray:
        parts = [self._flatten(observation, path, leaf) for path, leaf in self._leaves]
        vector = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if not math.isfinite(np.vdot(vector, vector)):
            worst = int(np.argmax(np.abs(vector)))
            raise NonFinite(f"{self.names()[worst]} (feature {worst}) is {vector[worst]}")
        return vector

    @staticmethod
    def _flatten(observation: Any, path: tuple[Any, ...], leaf: Space) -> np.ndarray:
        try:
            for key in path:
                observation = observation[key]
            if observation is None:
                raise TypeError("it is None")
            if leaf["kind"] == "Discrete":
                return _one_hot(observation, leaf)
            if isinstance(observation, list | tuple) and any(isinstance(part, np.ndarray) for part in observation):
                observation = np.concatenate(observation, axis=None)  # state that an action has turned into arrays
            # A copy, because simulators reuse their buffers.
            return np.array(observation, np.float32).reshape(math.prod(leaf["shape"]))
        except (LookupError, TypeError, ValueError) as error:
            raise Refusal(
                f"{_label(path)} does not fit observation_space ({type(error).__name__}: {error}). "
                "Make the space describe what reset() and step() return."
            ) from None


def _one_hot(observation: Any, leaf: Space) -> np.ndarray:
    counts = np.array(leaf["counts"])
    indices = np.array(observation, np.float64).reshape(counts.shape) - leaf["starts"]
    if not np.isfinite(indices).all():
        return np.full(counts.sum(), np.nan, np.float32)
    if ((indices < 0) | (indices >= counts)).any():
        raise ValueError(f"{observation} is out of range")
    vector = np.zeros(counts.sum(), np.float32)
    vector[np.cumsum(counts) - counts + indices.astype(int)] = 1
    return vector


def _channel_axis(space: Space) -> int | None:
    """Where a picture keeps its channels: 0, 2, or -1 for nowhere. None if the space is no picture."""
    if space["kind"] != "Box" or space["range"] is None:
        return None
    shape, (low, high) = space["shape"], space["range"]
    whole_numbers = np.dtype(space["dtype"]).kind != "f"
    if low != 0 or not (0 < high <= 255 if whole_numbers else high in (1, 255)):
        return None
    if len(shape) == 2 and min(shape) >= _SMALLEST_SIDE:
        return -1 if whole_numbers or max(shape) <= 2 * min(shape) else None  # a long strip of floats is a table
    if len(shape) == 3 and shape[2] in _CHANNELS and min(shape[:2]) >= _SMALLEST_SIDE:
        return 2
    if len(shape) == 3 and shape[0] in _CHANNELS and min(shape[1:]) >= _SMALLEST_SIDE:
        return 0
    return None


class Images:
    """Gives uint8 of [height, width, channels], over the whole range 0 to 255."""

    dtype: type = np.uint8

    def __init__(self, space: Space, side: int | None, greyscale: bool) -> None:
        self._raw_shape = tuple(space["shape"])
        self._axis = _channel_axis(space)
        self._gain = 255 / space["range"][1]
        height, width, channels = self._channels_last(np.empty(self._raw_shape, np.uint8)).shape
        if side is None and max(height, width) > _LARGEST_UNRESIZED_SIDE:
            side = _DEFAULT_SIDE
        # A fourth channel is kept: it may be alpha, but it may as well be depth or a stacked frame.
        self.shape: tuple[int, ...] = (side or height, side or width, 1 if greyscale else channels)

    def _channels_last(self, image: np.ndarray) -> np.ndarray:
        if self._axis == -1:
            return image[..., None]
        return np.moveaxis(image, 0, -1) if self._axis == 0 else image

    def __call__(self, observation: Any) -> np.ndarray:
        image = np.asarray(observation)
        if image.shape != self._raw_shape:
            raise Refusal(
                f"The image has shape {image.shape}, but observation_space has {self._raw_shape}. Make them agree."
            )
        if image.dtype != np.uint8 or self._gain != 1:
            if not np.isfinite(image).all():
                raise NonFinite(f"observation{np.argwhere(~np.isfinite(image))[0].tolist()} is not finite")
            image = np.clip(np.rint(image * self._gain), 0, 255).astype(np.uint8)
        image = np.array(self._channels_last(image), order="C")
        if image.shape == self.shape:
            return image
        import cv2  # only those who resize pay for it

        if image.shape[2] != self.shape[2]:
            image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY if image.shape[2] == 3 else cv2.COLOR_RGBA2GRAY)
        return cv2.resize(image, self.shape[1::-1], interpolation=cv2.INTER_AREA).reshape(self.shape)


class Observer:
    """Encodes one episode's observations and stacks the latest along the last axis, oldest first."""

    def __init__(self, space: Space, stack: int = 1, side: int | None = None, greyscale: bool = False) -> None:
        self.is_image = _channel_axis(space) is not None
        if not self.is_image and (side is not None or greyscale):
            raise Refusal(
                "FRAME_SIZE and GREYSCALE need an image: a Box of uint8, or of floats from 0 to 1, at least "
                f"{_SMALLEST_SIDE} pixels a side, with 1, 3 or 4 channels. Remove them, or set FROM_PIXELS=True."
            )
        self.encode = Images(space, side, greyscale) if self.is_image else Vectors(space)
        self.shape = (*self.encode.shape[:-1], self.encode.shape[-1] * stack)
        self.dtype = self.encode.dtype
        self._stack = stack
        self._stacked: np.ndarray | None = None

    def reset(self) -> None:
        self._stacked = None

    def __call__(self, observation: Any) -> np.ndarray:
        frame = self.encode(observation)
        if self._stack == 1:
            return frame
        if self._stacked is None:
            self._stacked = np.concatenate([frame] * self._stack, -1)
        else:
            self._stacked = np.concatenate([self._stacked[..., frame.shape[-1] :], frame], -1)
        return self._stacked
