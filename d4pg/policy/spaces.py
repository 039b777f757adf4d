"""Spaces as plain values, so that a policy can carry them and needs neither Gymnasium nor gym."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from d4pg.errors import Refusal

_KINDS = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict", "Tuple")
_UNBOUNDED = 1e30  # simulators write "no limit" as float32's maximum, too
MOST_ACTIONS = 10_000
MOST_FEATURES = 20_000

Key = str | int
Place = tuple[Key, ...]  # of a leaf, within nested Dicts and Tuples


@dataclass(frozen=True)
class Box:
    """An array of numbers.

    An action has `low` and `high` for every number. An observation has one of each if all its numbers share finite
    bounds, as a picture's do. Otherwise its bounds are in `bounds`, with None for an infinite one.
    """

    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    bounds: tuple[tuple[float | None, float | None], ...] = field(default=(), compare=False)

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    def ranges(self) -> list[tuple[float, float]]:
        """The lowest and highest value of each number, infinite where there is no bound."""
        pairs = self.bounds or tuple(zip(self.low, self.high, strict=True)) or ((None, None),)
        ranges = [(-math.inf if low is None else low, math.inf if high is None else high) for low, high in pairs]
        return ranges * (self.width // len(ranges))

    def __str__(self) -> str:
        bounds = f" from {_short(self.low)} to {_short(self.high)}" if self.low else ""
        return f"Box{self.shape} of {self.dtype}{bounds}"


@dataclass(frozen=True)
class Discrete:
    """One choice, or an array of them. Choice i has `counts[i]` options, numbered from `starts[i]`."""

    counts: tuple[int, ...]
    starts: tuple[int, ...]
    shape: tuple[int, ...] = ()
    dtype: str = "int64"

    @property
    def width(self) -> int:
        return sum(self.counts)

    def __str__(self) -> str:
        return f"{'Multi' * bool(self.shape)}Discrete({', '.join(map(str, self.counts))})"


@dataclass(frozen=True)
class Composite:
    """Spaces within a space, each under its key or index."""

    kind: str  # "Dict" or "Tuple"
    parts: tuple[tuple[Key, "Space"], ...]

    def __str__(self) -> str:
        return f"{self.kind}({', '.join(f'{key}: {part}' for key, part in self.parts)})"


Leaf = Box | Discrete
Space = Box | Discrete | Composite


def _short(values: tuple[float, ...]) -> str:
    return f"{values[0]:g}" if len(set(values)) == 1 else "[" + ", ".join(f"{value:g}" for value in values) + "]"


def leaves(space: Space, place: Place = ()) -> Iterator[tuple[Place, Leaf]]:
    """Each Box and Discrete within a space, in its order, with the keys that lead to it."""
    if isinstance(space, Composite):
        for key, part in space.parts:
            yield from leaves(part, (*place, key))
    else:
        yield place, space


def signal_names(noun: str, place: Place, count: int, first_index: int) -> list[str]:
    """Names the `count` numbers of the leaf at `place`: by its keys within a Dict, or else `<noun>_<index>`."""
    if not any(isinstance(key, str) for key in place):
        return [f"{noun}_{first_index + index}" for index in range(count)]
    name = "_".join(map(str, place))
    return [name] if count == 1 else [f"{name}_{index}" for index in range(count)]


def part_at(value: Any, place: Place) -> Any:
    """The part of an observation or action that these keys lead to."""
    for key in place:
        value = value[key]
    return value


def assemble(space: Space, values: Iterator[object]) -> object:
    """A value of the space, from one value for each leaf."""
    if not isinstance(space, Composite):
        return next(values)
    parts = {key: assemble(part, values) for key, part in space.parts}
    return parts if space.kind == "Dict" else tuple(parts.values())


def describe(space: Any, acting: bool) -> Space:
    """A Gymnasium or gym space as plain values. `acting` says that it is the action space."""
    names = [base.__name__ for base in type(space).__mro__]
    kind = next((name for name in names if name in _KINDS), names[0])
    if kind == "Box":
        return (action_box if acting else observation_box)(space.low, space.high, space.dtype)
    if kind == "MultiBinary":
        shape, bits = tuple(map(int, space.shape)), math.prod(space.shape)
        return Discrete((2,) * bits, (0,) * bits, shape, "int8") if acting else Box(shape, "int8")
    if kind in ("Discrete", "MultiDiscrete"):
        counts = np.asarray(space.n if kind == "Discrete" else space.nvec)
        starts = np.broadcast_to(getattr(space, "start", 0), counts.shape)
        dtype = np.dtype(getattr(space, "dtype", np.int64)).name
        return Discrete(tuple(counts.ravel().tolist()), tuple(starts.ravel().tolist()), counts.shape, dtype)
    if kind in ("Dict", "Tuple"):
        parts = space.spaces.items() if kind == "Dict" else enumerate(space.spaces)
        return Composite(kind, tuple((key, describe(part, acting)) for key, part in parts))
    noun = "action" if acting else "observation"
    raise Refusal(f"{kind} {noun}s are not supported. Give {noun}_space as one of {', '.join(_KINDS)}.")


def observation_box(low: ArrayLike, high: ArrayLike, dtype: DTypeLike) -> Box:
    """Keeps the bounds in the most compact of the forms that `Box` describes."""
    low, high = np.broadcast_arrays(np.asarray(low), np.asarray(high))
    shared = low.size and low.min() == low.max() and high.min() == high.max() and np.isfinite([low, high]).all()
    if shared:
        return Box(low.shape, np.dtype(dtype).name, (float(low.min()),), (float(high.max()),))
    if low.size > MOST_FEATURES:  # no vector is so wide, and only a vector's bounds are stated in an export
        return Box(low.shape, np.dtype(dtype).name)
    bounds = tuple((_finite(a), _finite(b)) for a, b in zip(low.ravel().tolist(), high.ravel().tolist(), strict=True))
    return Box(low.shape, np.dtype(dtype).name, bounds=bounds if set(bounds) - {(None, None)} else ())


def _finite(bound: float | None) -> float | None:
    return float(bound) if bound is not None and abs(bound) < _UNBOUNDED else None


def action_box(low: ArrayLike, high: ArrayLike, dtype: DTypeLike) -> Box:
    """Refuses bounds that a network's output cannot be scaled to."""
    low, high = np.broadcast_arrays(np.asarray(low, dtype), np.asarray(high, dtype))
    refuse_too_many_actions(low.size)
    if not (np.abs(np.array([low, high], np.float64)) < _UNBOUNDED).all():
        raise Refusal(
            f"The action space has infinite bounds (low {low}, high {high}). Give action_space the limits "
            "of your actuators, such as Box(-10, 10): the policy's output is scaled to them."
        )
    if (low > high).any():
        raise Refusal(f"The action space's low {low} is above its high {high}. Swap them.")
    return Box(low.shape, np.dtype(dtype).name, tuple(low.ravel().tolist()), tuple(high.ravel().tolist()))


def refuse_too_many_actions(count: int) -> None:
    if not 0 < count <= MOST_ACTIONS:
        raise Refusal(f"The action space has {count:,} actions. Give it from 1 to {MOST_ACTIONS:,}.")


def space_from_json(stored: dict) -> Space:
    """The reverse of `dataclasses.asdict`. Raises ValueError or TypeError for what no space would give."""
    if "parts" in stored:
        parts = tuple((key, space_from_json(part)) for key, part in stored["parts"])
        if stored["kind"] not in ("Dict", "Tuple") or not all(isinstance(key, Key) for key, _ in parts):
            raise ValueError("a space is of no known kind")
        return Composite(stored["kind"], parts)
    shape, dtype = whole_numbers(stored["shape"], 0), np.dtype(str(stored["dtype"]))
    if dtype.kind not in "biuf":
        raise ValueError("a space is not of numbers")
    if "counts" in stored:
        counts, starts = whole_numbers(stored["counts"], 1), whole_numbers(stored["starts"], -(2**62))
        if not len(counts) == len(starts) == math.prod(shape):
            raise ValueError("a space's sizes disagree")
        return Discrete(counts, starts, shape, dtype.name)
    low, high = (tuple(map(float, stored[name])) for name in ("low", "high"))
    bounds = tuple((_finite(a), _finite(b)) for a, b in stored.get("bounds", ()))
    are_ordered = all(-math.inf < a <= b < math.inf for a, b in zip(low, high, strict=True))
    if not (are_ordered and len(low) in (0, 1, math.prod(shape)) and len(bounds) in (0, math.prod(shape))):
        raise ValueError("a space's bounds disagree")
    return Box(shape, dtype.name, low, high, bounds)


def whole_numbers(values: list, least: int, most: int = 2**62) -> tuple[int, ...]:
    """Values from a stored file, checked. Raises ValueError unless all are integers in this range."""
    if not all(type(value) is int and least <= value <= most for value in values):
        raise ValueError(f"{values!r:.60} is not whole numbers from {least:,} to {most:,}")
    return tuple(values)
