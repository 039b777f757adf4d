"""From a simulator's observation to the named arrays that a network takes.

A *frame* is one step's observation, encoded. The control law's features make an *observation* of it. Both are NumPy
records, so that batches of them index and join as any array does. A frame's fields are:

    vector       all that is no image, flattened
    image_<i>    each camera
    privileged   what only the critic sees
    suggestion   the controller's action
    mask         the options that are allowed, where there are choices

An observation has these, stacked for FRAME_STACK, and the fields of the other features in `envs.features`.
"""

import math
from collections.abc import Iterable

import numpy as np

from d4pg.config.fields import SignalPairs
from d4pg.errors import Refusal
from d4pg.policy import encoding
from d4pg.policy.actions import Actions
from d4pg.policy.encoding import Vector, label
from d4pg.policy.features import Field, TrackedSignal, features_for
from d4pg.policy.preprocessing import Preprocessing
from d4pg.policy.spaces import Box, Composite, Key, Leaf, Place, Space, leaves, signal_names

_MOST_CAMERAS = 16


class Observer:
    """The layout of a task's frames and observations, and the encoding of frames.

    Attributes:
        vectors, cameras, encoders: By field, what encodes the simulator's observation. `encoders` has them all.
        tracked: Each measured number of TRACKING, with its set-point.
        features: What the control law computes from frames.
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
        self.tracked = self.pair(preprocessing.tracking or ())
        self.features = features_for(preprocessing, sensors, actions, self.tracked)
        computed = {name: field for feature in self.features for name, field in feature.fields.items()}
        self.frame_fields, self.fields = sensors | others, sensors | computed | others
        self.frame_dtype, self.dtype = _record_type(self.frame_fields), _record_type(self.fields)
        self.for_actor = [name for name, field in self.fields.items() if field.seen_by == "actor"]
        self.for_critic = [name for name, field in self.fields.items() if field.seen_by == "critic"]
        self.zero_at_rest = [name for name, field in self.fields.items() if field.zero_at_rest]
        self.measured = [*self.vectors, *self.zero_at_rest]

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

    def pair(self, tracking: SignalPairs) -> list[TrackedSignal]:
        """Each measured number of a TRACKING setting, with its set-point. A vector may share one set-point."""
        tracked: list[TrackedSignal] = []
        names = self.column_names() if tracking else []
        visible = self.vectors["vector"].shape[0] if "vector" in self.vectors else 0
        for measurement, set_point in tracking:
            measured, wanted = self.columns(measurement, "TRACKING"), self.columns(set_point, "TRACKING")
            pairing = f"TRACKING pairs {measurement!r} with {set_point!r}"
            if len(wanted) not in (1, len(measured)):
                raise Refusal(f"{pairing}, of {len(measured)} and {len(wanted)} numbers. Pair signals of one size.")
            if measured[0] == wanted[0]:
                raise Refusal(f"{pairing}, which is itself. Pair each measurement with its set-point.")
            if max(measured.max(), wanted.max()) >= visible:
                raise Refusal(f"{pairing}, which the policy must see. Take them out of CRITIC_ONLY.")
            pairs = zip(measured.tolist(), np.broadcast_to(wanted, measured.shape).tolist(), strict=True)
            tracked += [TrackedSignal(names[column], column, target) for column, target in pairs]
        return tracked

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
        if named and encoding.channel_axis(leaf) is None:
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
