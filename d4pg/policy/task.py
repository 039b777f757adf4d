"""What a learner and a stored policy know of an environment, and how its observations become a network's inputs.

A *frame* is one step's observation, encoded. The control law's features make an *observation* of it. Both are NumPy
records, so that batches of them index and join as any array does. A frame's fields are:

    vector       all that is no image, flattened
    image_<i>    each camera
    privileged   what only the critic sees
    suggestion   the controller's action
    mask         the options that are allowed, where there are choices

An observation has these, stacked for FRAME_STACK, and the fields of the other features.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from d4pg.errors import Refusal
from d4pg.policy import encoding, tracking
from d4pg.policy.actions import Actions
from d4pg.policy.encoding import Vector, label
from d4pg.policy.parts import Feature, Field, FrameStack, LastAction, Memory
from d4pg.policy.preprocessing import Preprocessing
from d4pg.policy.spaces import (
    Box,
    Composite,
    Key,
    Leaf,
    Place,
    Space,
    leaves,
    signal_names,
    space_from_json,
    whole_numbers,
)

_PREPROCESSING_KEY = "wiring"  # its name in policy files and checkpoints
_MOST_CAMERAS = 16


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
    def observer(self) -> "Observer":
        return Observer(self.observation_space, self.preprocessing, self.actions)

    @property
    def tracked(self) -> list[tracking.TrackedSignal]:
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


class Observer:
    """The layout of a task's frames and observations, and the encoding of frames.

    Attributes:
        vectors, cameras, encoders: By field, what encodes the simulator's observation. `encoders` has them all.
        tracked: Each measured number of TRACKING, with its set-point.
        features: What the control law computes from frames.
        frame_width: The length of a frame's vector, or 0 if it has none.
        frame_fields, frame_dtype: The fields of a frame.
        fields, dtype: The fields of an observation.
        for_actor: The fields that the actor takes, in its order.
        for_critic: Those that only the critic takes.
        measured: Those that are in the simulator's units, and so need a normaliser made from statistics.
        zero_at_rest: Those of `measured` whose normaliser must scale them without a shift.
    """

    def __init__(self, space: Space, preprocessing: Preprocessing, actions: Actions) -> None:
        self._space = space
        self.vectors, self.cameras = _encoders(space, preprocessing)
        self.encoders: dict[str, Vector | encoding.Image] = {**self.vectors, **self.cameras}
        sensors = {
            name: Field(encode.shape, encode.dtype, "critic" if name == "privileged" else "actor")
            for name, encode in self.encoders.items()
        }
        others: dict[str, Field] = {}
        if preprocessing.has_controller:
            # Under RESIDUAL the controller's action shows the critic the controller's hidden state.
            others["suggestion"] = Field((actions.size,), seen_by="critic" if preprocessing.residual else "neither")
        if actions.choices:
            others["mask"] = Field((actions.size,), np.bool_, "neither")
        self.frame_width = sensors["vector"].shape[0] if "vector" in sensors else 0
        self.tracked = tracking.pair(preprocessing.tracking or (), self)
        self.features = self._choose_features(preprocessing, sensors, actions)
        computed = {name: field for feature in self.features for name, field in feature.fields.items()}
        self.frame_fields = sensors | others
        self.frame_dtype = _record_type(self.frame_fields)
        self.fields = sensors | computed | others
        self.dtype = _record_type(self.fields)
        self.for_actor = [name for name, field in self.fields.items() if field.seen_by == "actor"]
        self.for_critic = [name for name, field in self.fields.items() if field.seen_by == "critic"]
        self.zero_at_rest = [name for name, field in self.fields.items() if field.zero_at_rest]
        self.measured = [*self.vectors, *self.zero_at_rest]

    def _choose_features(self, settings: Preprocessing, sensors: dict[str, Field], actions: Actions) -> list[Feature]:
        """Their order is that of the network's inputs, which policy files rely on."""
        features: list[Feature] = []
        poles = settings.memory or (tracking.LEAST_MEMORY if self.tracked else ())
        if settings.frame_stack > 1:
            features += [FrameStack(name, field, settings.frame_stack) for name, field in sensors.items()]
        if actions.map.uses_position or poles:
            features.append(LastAction(actions.size))
        if self.tracked:
            features += tracking.features(self.tracked, settings.pid, self.frame_width, actions.size)
        if poles:
            features.append(Memory(poles, {"vector": self.frame_width, "position": actions.size}))
        return features

    def shapes(self, names: Iterable[str]) -> dict[str, tuple[int, ...]]:
        """The shapes of these fields of an observation, without the batch axis."""
        return {name: self.fields[name].shape for name in names}

    def width(self, names: Iterable[str]) -> int:
        """How many numbers these fields of an observation hold together."""
        return sum(math.prod(shape) for shape in self.shapes(names).values())

    def blank(self, *lead: int) -> np.ndarray:
        """Observations of zeros, with masks that allow everything. `lead` is the batch's shape."""
        return _blank(lead, self.dtype)

    def blank_frames(self, *lead: int) -> np.ndarray:
        """Frames of zeros, with masks that allow everything. `lead` is the batch's shape."""
        return _blank(lead, self.frame_dtype)

    def encode(self, observation: object, lead: tuple[int, ...] = ()) -> np.ndarray:
        """The frame of the simulator's observation, or frames if that is a batch of shape `lead`.

        The mask and the suggestion are left blank. Raises NonFinite for a lone observation, but not for a batch.
        """
        frames = _blank(lead, self.frame_dtype)
        for name, encode in self.encoders.items():
            frames[name] = encode(observation, lead)
        return frames

    def latest(self, observations: np.ndarray) -> np.ndarray:
        """The newest vector of frames or observations, and then the privileged one: the columns of a trace."""
        parts = [observations[name][..., -encode.shape[0] :] for name, encode in self.vectors.items()]
        return np.concatenate([np.zeros((*observations.shape, 0), np.float32), *parts], -1)

    def flatten_order(self) -> np.ndarray:
        """The columns of `latest` in the space's order, which is that of `gymnasium.spaces.flatten` and of a log."""
        ranks = {place: rank for rank, (place, _) in enumerate(leaves(self._space))}
        return np.argsort([ranks[place] for place in self._column_places()], kind="stable")

    def column_names(self) -> list[str]:
        """For each column of `latest`, a name to show: its key within a Dict, or `observation_<i>`."""
        names: list[str] = []
        for encode in self.vectors.values():
            for place, leaf in encode.parts:
                names += signal_names("observation", place, leaf.width, len(names))
        return names

    def columns(self, signal: Key, setting: str = "A setting") -> np.ndarray:
        """The columns of `latest` that hold a signal: a key of a Dict observation, or an index into a flat one.

        Refuses a signal that there is not, in the name of `setting`.
        """
        places = self._column_places()
        if isinstance(self._space, Composite) and self._space.kind == "Dict":
            found = [column for column, place in enumerate(places) if place[0] == signal]
            remedy = f"Give one of its keys: {', '.join(dict.fromkeys(repr(place[0]) for place in places))}."
        else:
            found = [signal % len(places)] if isinstance(signal, int) and -len(places) <= signal < len(places) else []
            remedy = f"Give an index from 0 to {len(places) - 1}."
        if not found:
            remedy = remedy if places else "It has only images, so remove it."
            raise Refusal(f"{setting} names {signal!r}, which the observation does not have. {remedy}")
        return np.array(found)

    def _column_places(self) -> list[Place]:
        """For each column of `latest`, the leaf that it comes from."""
        return [place for encode in self.vectors.values() for place, leaf in encode.parts for _ in range(leaf.width)]

    def __str__(self) -> str:
        words = {"vector": "{0[0]} features", "privileged": "{0[0]} features for the critic alone"}
        shapes = self.shapes(self.encoders)
        return " and ".join(words.get(name, "an image of {0}").format(shape) for name, shape in shapes.items())


def _record_type(fields: dict[str, Field]) -> np.dtype:
    return np.dtype([(name, field.dtype, field.shape) for name, field in fields.items()], align=True)


def _blank(lead: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    records = np.zeros(lead, dtype)
    if "mask" in (dtype.names or ()):
        records["mask"] = True
    return records


def _encoders(space: Space, preprocessing: Preprocessing) -> tuple[dict[str, Vector], dict[str, encoding.Image]]:
    """Sorts the leaves of the space into the actor's vector, the critic's, and cameras."""
    parts = [(place, leaf) for place, leaf in leaves(space) if leaf.width]
    keys = list(dict.fromkeys(str(place[0]) for place, _ in parts if place))
    named_images = preprocessing.images if isinstance(preprocessing.images, tuple) else ()
    for setting, names in (("IMAGES", named_images), ("CRITIC_ONLY", preprocessing.critic_only)):
        if unknown := [name for name in names if name not in keys]:
            remedy = f"Its keys are {', '.join(keys)}." if keys else "Only a Dict observation has keys."
            raise Refusal(f"{setting} names {unknown[0]!r}, which the observation does not have. {remedy}")
    vectors: dict[str, list[tuple[Place, Leaf]]] = {"vector": [], "privileged": []}
    cameras: dict[str, encoding.Image] = {}
    for place, leaf in parts:
        key = str(place[0]) if place else None
        named = key in named_images or (preprocessing.images is True and not place)
        if named and encoding.image_layout(leaf) is None:
            raise Refusal(f"IMAGES names {label(place)}, which is {leaf}. An image is {encoding.FORMS}.")
        found = preprocessing.images in (None, True) and encoding.looks_like_a_picture(leaf, preprocessing)
        if key in preprocessing.critic_only:
            vectors["privileged"].append((place, leaf))
        elif isinstance(leaf, Box) and (named or found):
            cameras[f"image_{len(cameras)}"] = encoding.Image(place, leaf, preprocessing)
        else:
            vectors["vector"].append((place, leaf))
    if len(cameras) > _MOST_CAMERAS:
        raise Refusal(f"The observation has {len(cameras)} images. Give at most {_MOST_CAMERAS}.")
    if not (cameras or vectors["vector"]):
        raise Refusal("The policy would have nothing to observe. Give it a feature that is not in CRITIC_ONLY.")
    if not cameras and (preprocessing.frame_size is not None or preprocessing.greyscale):
        raise Refusal(
            f"FRAME_SIZE and GREYSCALE need an image: {encoding.FORMS}. Remove them, name it in IMAGES, or set "
            "FROM_PIXELS=True."
        )
    return {name: Vector(parts) for name, parts in vectors.items() if parts}, cameras
