"""Bringing a checkpoint of any release up to today's format, one version at a time."""

import functools
import itertools

import numpy as np

from d4pg.config.values import REMOVED_SETTINGS
from d4pg.files import Arrays, Json
from d4pg.policy import format_1
from d4pg.policy.task import Task
from d4pg.replay.frames import FRAMES, frame_type, stored_type
from d4pg.replay.sequences import sequence_type
from d4pg.replay.transitions import transition_type

# For stored settings that lack one of these: the value with which the run goes on as it was trained.
ADDED_SETTINGS: dict[str, object] = {"QUADRATIC_UNITS": 0, "MEMORY": False, "NOISE_BURSTS": False}
# Settings that format 2 added, with the values that keep a run as it was trained.
_ADDED_IN_FORMAT_2 = {
    "ATOM_SPACING": "even",
    "OPTIMISER": "adam",
    "SMOOTHNESS": 0.0,
    "SATURATION_MARGIN": 0.0,
    "HINDSIGHT": False,
    "N_STEP_WINDOW": None,
    "NOISE_END": 1.0,
    "WEIGHT_DECAY": 0.0,
    "CRITIC_ACTIVATION": "relu",
    "ACTOR_LAYER_NORM": False,
}


def _from_format_1(header: Json, arrays: Arrays) -> tuple[Json, Arrays]:
    """In format 1 observations were plain arrays, and transitions held discounted sums."""
    upgraded = _upgrade_header(header)
    return upgraded, _Format1Arrays(arrays, upgraded)


def _upgrade_header(old: Json) -> Json:
    images = format_1.images(old["task"]["observation_space"])
    settings, counters = {**_ADDED_IN_FORMAT_2, "IMAGES": images, **old["settings"]}, old["counters"]
    limits = {"env_steps": "MAX_ENV_STEPS", "updates": "NUM_STEPS_TRAIN", "seconds": "MAX_SECONDS"}
    progress = max(counters[counter] / settings[limit] for counter, limit in limits.items() if settings[limit])
    old_statistics = old["learner"]["statistics"]
    spans = [
        {"lowest": low, "highest": high}
        for low, high in zip(old_statistics["lowest"], old_statistics["highest"], strict=True)
    ]
    statistics = {
        "observations": {"vector": old_statistics["observations"]} if old_statistics["observations"][1] else {},
        "rewards": [counters["env_steps"], [0.0], [0.0]],  # which the even support does not look at
        "returns": old_statistics["returns"],
        **dict(zip(("reward_span", "return_span"), spans, strict=True)),
        "terminations": 0,
    }
    learner = old["learner"] | {"statistics": statistics, "discount": settings["DISCOUNT_RATE"]}
    changed = {"settings": settings, "task": format_1.task(old["task"]), "learner": learner}
    return old | changed | {"progress": min(1.0, progress), "evidence": {}}


class _Format1Arrays:
    """Converts the replay's chunks as they are read, and gives every other array as it is."""

    def __init__(self, archive: Arrays, new_header: Json) -> None:
        self._archive, self._settings = archive, new_header["settings"]
        self._task = Task.from_json(new_header["task"])

    def __getitem__(self, name: str) -> np.ndarray:
        array, (ring, _, number) = self._archive[name], name.rpartition("/")
        if ring == "replay/frames" and number.isdigit():
            frames = np.zeros(len(array), frame_type(self._task))
            frames["image_0"] = array
            return frames
        if ring == "replay/rows" and number.isdigit():
            return (
                self._sequences(array)
                if "stops" in (array.dtype.names or ())
                else self._transitions(array, int(number))
            )
        return array

    def _observations(self, old: np.ndarray) -> np.ndarray:
        observations = np.zeros(old.shape[:-1], stored_type(self._task))
        observations[FRAMES if self._task.observer.cameras else "vector"] = old
        if self._task.actions.choices:
            observations["mask"] = True
        return observations

    def _sequences(self, old: np.ndarray) -> np.ndarray:
        length = self._settings["SEQUENCE_LENGTH"]
        rows = np.zeros(len(old), sequence_type(stored_type(self._task), self._task.actions.size, length, {}))
        for name in old.dtype.names or ():
            rows[name] = self._observations(old[name]) if name.endswith("observations") else old[name]
        return rows

    def _transitions(self, aged: np.ndarray, chunk: int) -> np.ndarray:
        """Format 1 stored the newest transitions twice: in the replay as they would be read once old (`aged`, mostly
        over one step), and in a separate window over n steps. Format 2 holds both forms in one row."""
        n_step = self._n_step_forms(aged, chunk)
        discount, most = self._settings["DISCOUNT_RATE"], self._settings["N_STEP_RETURNS"]
        rows = np.zeros(len(aged), transition_type(stored_type(self._task), self._task.actions.size, most, {}))
        rows["observations"], rows["actions"] = self._observations(aged["observations"]), aged["actions"]
        rows["next_observations"] = self._observations(aged["next_observations"])
        rows["terminated"] = n_step["discounts"] == 0
        rows["rewards"][:, 0] = aged["rewards"]
        steps = np.abs(n_step["discounts"][:, None] - discount ** np.arange(1, most + 1)).argmin(1) + 1
        rows["steps"] = np.where(n_step == aged, steps, np.maximum(steps, 2))
        if most > 1:
            rows["last_observations"] = self._observations(n_step["next_observations"])
            # Only the sum of the later rewards is known, so the second step gets all of it.
            rows["rewards"][:, 1] = (n_step["rewards"] - aged["rewards"]) / (discount or 1)
        return rows

    def _n_step_forms(self, aged: np.ndarray, chunk: int) -> np.ndarray:
        """A chunk of the replay, with the window's row in place of each that is still in the window."""
        n_step = aged.copy()
        if self._settings["N_STEP_WINDOW"] is not None:
            (window, added), start = self._window, chunk * self._chunk_length
            ages = (added - 1 - start - np.arange(len(aged))) % self._settings["REPLAY_MEM_SIZE"]
            recent = ages < len(window)
            n_step[recent] = window[(added - 1 - ages[recent]) % len(window)]
        return n_step

    @functools.cached_property
    def _chunk_length(self) -> int:
        return len(self._archive["replay/rows/0"])

    @functools.cached_property
    def _window(self) -> tuple[np.ndarray, int]:
        """The window's ring of rows, and how many were ever added to it."""
        added, chunks = int(self._archive["replay/window/added"]), list[np.ndarray]()
        size = min(added, self._settings["N_STEP_WINDOW"], self._settings["REPLAY_MEM_SIZE"])
        for number in itertools.takewhile(lambda _: sum(map(len, chunks)) < size, itertools.count()):
            chunks.append(self._archive[f"replay/window/{number}"])
        return np.concatenate(chunks), added


def _from_format_2(header: Json, arrays: Arrays) -> tuple[Json, Arrays]:
    """Format 2 had no tuned PI controller, price of travel or action gap, and its learner adapted SMOOTHNESS."""
    learner, settings = header["learner"], header["settings"]
    if settings["ALGO"] == "D4PG" and settings.get("SMOOTHNESS") is None:
        settings = settings | {"SMOOTHNESS": learner.get("smoothness")}
    learner = learner | {"travel_weight": None, "action_gap": 0.0}
    return header | {"pi": None, "learner": learner, "settings": settings}, arrays


def _from_format_3(header: Json, arrays: Arrays) -> tuple[Json, Arrays]:
    """Format 3 had no callbacks, so the learner held their state. It fitted the discount, and D4PG never clipped."""
    header, learner, history = dict(header), header["learner"], dict(header["evidence"])
    settings = header["settings"] | {"DISCOUNT_RATE": learner["discount"]}
    if settings["ALGO"] == "D4PG":
        settings["MAX_GRAD_NORM"] = None
    history["best_row"] = {"violated": history.pop("best_violated", 0.0)}
    history.pop("travel_budget", None)
    callbacks = {
        "ProcessControl": header.pop("pi"),
        "TravelPrice": learner["travel_weight"],
        "LimitPenalty": learner.get("excess"),
    }
    del header["evidence"]
    header["steps_ahead"] = header.pop("credit")
    return header | {"settings": settings, "history": history, "callbacks": callbacks, "attributes": {}}, arrays


# For each earlier version: the function from its header and arrays to those of the next version.
_UPGRADES = {1: _from_format_1, 2: _from_format_2, 3: _from_format_3}
CHECKPOINT_VERSION = max(_UPGRADES) + 1


def upgrade_checkpoint(version: int, header: Json, arrays: Arrays) -> tuple[Json, Arrays]:
    """Settings are migrated last, so each upgrade can still read those that have since been removed."""
    for earlier in range(version, CHECKPOINT_VERSION):
        header, arrays = _UPGRADES[earlier](header, arrays)
    return header | {"settings": upgrade_settings(header["settings"])}, arrays


def upgrade_settings(stored: Json) -> Json:
    """A run's stored settings, with today's names."""
    return ADDED_SETTINGS | {name: value for name, value in stored.items() if name not in REMOVED_SETTINGS}
