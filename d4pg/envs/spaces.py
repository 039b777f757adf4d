"""Spaces as plain JSON, so that a policy can carry them and needs neither Gymnasium nor gym."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from d4pg.errors import Refusal

Space = dict[str, Any]

_KINDS = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict", "Tuple")
_UNBOUNDED = 1e30  # simulators write "no limit" as float32's maximum, too
_MOST_ACTIONS = 10_000


def _kind(space: Any) -> str:
    names = [base.__name__ for base in type(space).__mro__]
    return next((name for name in names if name in _KINDS), names[0])


def describe_observations(space: Any) -> Space:
    kind = _kind(space)
    if kind == "Box":
        return observation_box(space.low, space.high, space.dtype)
    if kind == "MultiBinary":
        return {**observation_box(np.zeros(space.shape), np.ones(space.shape), np.int8), "range": None}
    if kind in ("Discrete", "MultiDiscrete"):
        counts = np.ravel(space.n if kind == "Discrete" else space.nvec)
        starts = np.broadcast_to(np.ravel(getattr(space, "start", 0)), counts.shape)
        return {"kind": "Discrete", "counts": counts.tolist(), "starts": starts.tolist()}
    if kind in ("Dict", "Tuple"):
        parts = space.spaces.items() if kind == "Dict" else enumerate(space.spaces)
        return {"kind": kind, "parts": [[key, describe_observations(part)] for key, part in parts]}
    raise Refusal(f"{kind} observations are not supported. Give observation_space as one of {', '.join(_KINDS)}.")


def observation_box(low: Any, high: Any, dtype: Any) -> Space:
    low, high = np.broadcast_arrays(np.asarray(low), np.asarray(high))
    # Only pictures use bounds, and theirs are the same for every pixel.
    same = low.size and low.min() == low.max() and high.min() == high.max()
    bounds = [float(low.min()), float(high.max())] if same else [np.inf]
    return {
        "kind": "Box",
        "shape": list(low.shape),
        "dtype": np.dtype(dtype).name,
        "range": bounds if np.isfinite(bounds).all() else None,
    }


def describe_actions(space: Any) -> Space:
    kind = _kind(space)
    if kind == "Box":
        return action_box(space.low, space.high, space.dtype)
    if kind != "Discrete":
        raise Refusal(
            f"{kind} actions are not supported. Give action_space as one Box or one Discrete, "
            "and unpack the action in step()."
        )
    _refuse_too_many(int(space.n))
    return {"kind": "Discrete", "count": int(space.n), "start": int(getattr(space, "start", 0))}


def action_box(low: Any, high: Any, dtype: Any) -> Space:
    low, high = np.broadcast_arrays(np.asarray(low, dtype), np.asarray(high, dtype))
    _refuse_too_many(low.size)
    if not (np.abs(np.array([low, high], np.float64)) < _UNBOUNDED).all():
        raise Refusal(
            f"The action space has infinite bounds (low {low}, high {high}). Give action_space the limits "
            "of your actuators, such as Box(-10, 10): the policy's output is scaled to them."
        )
    if (low > high).any():
        raise Refusal(f"The action space's low {low} is above its high {high}. Swap them.")
    bounds = {"low": low.ravel().tolist(), "high": high.ravel().tolist()}
    return {"kind": "Box", "shape": list(low.shape), "dtype": np.dtype(dtype).name, **bounds}


def _refuse_too_many(count: int) -> None:
    if not 0 < count <= _MOST_ACTIONS:
        raise Refusal(f"The action space has {count:,} actions. Give it from 1 to {_MOST_ACTIONS:,}.")


def in_words(space: Space) -> str:
    if "parts" in space:
        return f"{space['kind']}({', '.join(f'{key}: {in_words(part)}' for key, part in space['parts'])})"
    if space["kind"] == "Discrete":
        return f"Discrete({', '.join(map(str, space.get('counts') or [space['count']]))})"
    bounds = f" from {_short(space['low'])} to {_short(space['high'])}" if "low" in space else ""
    return f"Box{tuple(space['shape'])} of {space['dtype']}{bounds}"


def _short(values: list[float]) -> str:
    return f"{values[0]:g}" if len(set(values)) == 1 else "[" + ", ".join(f"{value:g}" for value in values) + "]"


class Actions:
    """Turns a policy's actions, indices or values in [-1, 1], into the simulator's own."""

    def __init__(self, space: Space, trained_for: Space | None = None) -> None:
        """A policy trained for other bounds asks for the same physical action, and saturates at these."""
        self.space = space
        self.discrete = space["kind"] == "Discrete"
        self.size: int = space["count"] if self.discrete else len(space["low"])
        if not self.discrete:
            self.low, self.high = np.array(space["low"], np.float64), np.array(space["high"], np.float64)
            low, high = (np.array((trained_for or space)[name], np.float64) for name in ("low", "high"))
            self.middle, self.half_range = (high + low) / 2, (high - low) / 2
            self.dtype = np.dtype(space["dtype"])

    def to_simulator(self, batch: np.ndarray) -> Sequence[Any]:
        if self.discrete:
            return list(batch.astype(np.int64) + self.space["start"])
        values = np.minimum(np.maximum(self.middle + self.half_range * batch, self.low), self.high)
        if self.dtype.kind != "f":
            values = np.rint(values)
        return [row.reshape(self.space["shape"]) for row in values.astype(self.dtype)]

    def from_simulator(self, action: Any) -> np.ndarray:
        """The reverse, for one action. Raises ValueError if it is outside the space."""
        if self.discrete:
            (index,) = np.ravel(action) - self.space["start"]
            if index not in range(self.size):
                raise ValueError("no such action")
            return np.array(int(index))
        values = np.asarray(action, np.float64).reshape(self.size)
        if not ((self.low <= values) & (values <= self.high)).all():
            raise ValueError("outside the bounds")
        return ((values - self.middle) / np.where(self.half_range > 0, self.half_range, 1)).astype(np.float32)

    def random(self, count: int, rng: np.random.Generator) -> np.ndarray:
        if self.discrete:
            return rng.integers(self.size, size=count)
        return rng.uniform(-1, 1, (count, self.size)).astype(np.float32)
