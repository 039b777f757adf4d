"""What a learner and a stored policy know of an environment."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from d4pg.policy.actions import Actions
from d4pg.policy.features import TrackedSignal
from d4pg.policy.observations import Observer
from d4pg.policy.preprocessing import Preprocessing
from d4pg.policy.spaces import Box, Leaf, Place, Space, leaves, space_from_json, whole_numbers

_PREPROCESSING_KEY = "wiring"  # its name in policy files and checkpoints


@dataclass(frozen=True)
class Task:
    """A simulator's spaces and traits, and how a policy is connected to it."""

    observation_space: Space
    action_space: Space
    preprocessing: Preprocessing
    reward_gain: float = 1.0  # what an older wrapper's normalise_reward() multiplies by
    masked: bool = False  # the simulator gives action masks
    has_goals: bool = False  # it has the goals that hindsight replay needs
    vector_size: int = 0  # the number of environments in a vector environment
    step_seconds: float | None = None  # the simulated time between two decisions, so with ACTION_REPEAT
    action_names: tuple[str, ...] = ()  # of a flat action's numbers, where the simulator names them

    @functools.cached_property
    def actions(self) -> Actions:
        return Actions(self.action_space, self.preprocessing)

    @functools.cached_property
    def observer(self) -> Observer:
        return Observer(self.observation_space, self.preprocessing, self.actions)

    @property
    def tracked(self) -> list[TrackedSignal]:
        """Each measured number of TRACKING, with its set-point."""
        return self.observer.tracked

    @property
    def period(self) -> float | None:
        """The seconds between two calls of a deployed policy, which is one simulator step; None if that is unknown."""
        return self.step_seconds and self.step_seconds / self.preprocessing.action_repeat

    def with_preprocessing(self, **changes: Any) -> "Task":
        """A copy in which these fields of the preprocessing are changed."""
        return dataclasses.replace(self, preprocessing=dataclasses.replace(self.preprocessing, **changes))

    def fits(self, other: "Task") -> bool:
        """Whether a network made for one can run on the other, with every signal in the same column."""
        names, others = self.action_names, other.action_names
        is_reordered = any(name in others and others.index(name) != column for column, name in enumerate(names))
        return self._layout() == other._layout() and not is_reordered

    def period_warnings(self, trained: "Task") -> list[str]:
        """A sentence, if this simulator steps at another period than the one that a policy was `trained` on."""
        if not (self.period and trained.period) or math.isclose(self.period, trained.period, rel_tol=1e-3):
            return []
        return [
            f"The policy was trained at a period of {trained.period:g} s, but this simulator steps every "
            f"{self.period:g} s, so its law runs at another speed. Restore the period, or train a new policy."
        ]

    def _layout(self) -> tuple:
        observer = self.observer
        vector = observer.vectors["vector"].parts if "vector" in observer.vectors else ()
        cameras = [camera.place for camera in observer.cameras.values()]
        tracked = [(signal.measurement, signal.set_point) for signal in observer.tracked]
        return _forms(vector), cameras, tracked, observer.shapes(observer.for_actor), _forms(leaves(self.action_space))

    def __str__(self) -> str:
        names = f" ({', '.join(self.action_names)})" if self.action_names else ""
        return f"observations {self.observation_space} and actions {self.action_space}{names}"

    def to_json(self) -> dict:
        stored = dataclasses.asdict(self)
        stored[_PREPROCESSING_KEY] = stored.pop("preprocessing")
        return stored

    @classmethod
    def from_json(cls, stored: dict) -> "Task":
        """Raises ValueError or TypeError for what no environment would give."""
        others = {name: value for name, value in stored.items() if name != _PREPROCESSING_KEY}
        others["action_names"] = tuple(map(str, stored.get("action_names", ())))
        others |= {name: space_from_json(stored[name]) for name in ("observation_space", "action_space")}
        task = cls(**others, preprocessing=Preprocessing.from_json(stored[_PREPROCESSING_KEY]))
        whole_numbers([task.vector_size], 0)
        boxes = [leaf for _, leaf in leaves(task.action_space) if isinstance(leaf, Box)]
        numbers = (abs(task.reward_gain), 1 if task.step_seconds is None else task.step_seconds)
        if any(len(box.low) != box.width for box in boxes) or not all(0 < number < 1e300 for number in numbers):
            raise ValueError("its task is out of range")
        return task


def _forms(parts: Iterable[tuple[Place, Leaf]]) -> list[tuple]:
    """What must agree between two spaces' leaves: their keys, and their options or their sides longer than 1."""
    return [
        (place, [side for side in leaf.shape if side != 1] if isinstance(leaf, Box) else leaf.counts)
        for place, leaf in parts
    ]
