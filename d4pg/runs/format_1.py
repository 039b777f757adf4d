"""Reading checkpoint format 1, whose observations were plain arrays and whose transitions held discounted sums."""

import functools
import itertools

import numpy as np

from d4pg.config.presets import PLAIN_D4PG
from d4pg.envs.task import Task
from d4pg.experience.frames import FRAMES, frame_type, stored_type
from d4pg.experience.nstep import transition_type
from d4pg.experience.sequences import sequence_type
from d4pg.files import Archive, Json
from d4pg.policy import format_1


def header(old: Json) -> Json:
    images = format_1.images(old["task"]["observation_space"])
    settings, counters = {**PLAIN_D4PG, "IMAGES": images, **old["settings"]}, old["counters"]
    limits = {"env_steps": "MAX_ENV_STEPS", "updates": "NUM_STEPS_TRAIN", "seconds": "MAX_SECONDS"}
    progress = max(counters[counter] / settings[limit] for counter, limit in limits.items() if settings[limit])
    seen = old["learner"]["statistics"]
    spans = [{"lowest": low, "highest": high} for low, high in zip(seen["lowest"], seen["highest"], strict=True)]
    statistics = {
        "observations": {"vector": seen["observations"]} if seen["observations"][1] else {},
        "rewards": [counters["env_steps"], [0.0], [0.0]],  # which the even support does not look at
        "returns": seen["returns"],
        **dict(zip(("reward_span", "return_span"), spans, strict=True)),
        "terminations": 0,
    }
    learner = old["learner"] | {"statistics": statistics, "discount": settings["DISCOUNT_RATE"]}
    changed = {"settings": settings, "task": format_1.task(old["task"]), "learner": learner}
    return old | changed | {"progress": min(1.0, progress), "evidence": {}}


class Arrays:
    """Gives the replay's chunks in today's form, and every other array as it is."""

    def __init__(self, archive: Archive, new_header: Json) -> None:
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
        rows = np.zeros(len(old), sequence_type(self._task, self._settings["SEQUENCE_LENGTH"]))
        for name in old.dtype.names or ():
            rows[name] = self._observations(old[name]) if name.endswith("observations") else old[name]
        return rows

    def _transitions(self, near: np.ndarray, chunk: int) -> np.ndarray:
        """`near` is each as it is learnt from once old. The window held the newest ones' longer form."""
        far, discount, most = (
            self._longer_forms(near, chunk),
            self._settings["DISCOUNT_RATE"],
            self._settings["N_STEP_RETURNS"],
        )
        rows = np.zeros(len(near), transition_type(stored_type(self._task), self._task.actions.size, most))
        rows["observations"], rows["actions"] = self._observations(near["observations"]), near["actions"]
        rows["next_observations"] = self._observations(near["next_observations"])
        rows["cautious"], rows["terminated"] = far == near, far["discounts"] == 0
        rows["rewards"][:, 0] = near["rewards"]
        steps = np.abs(far["discounts"][:, None] - discount ** np.arange(1, most + 1)).argmin(1) + 1
        rows["steps"] = np.where(rows["cautious"], steps, np.maximum(steps, 2))
        if most > 1:
            rows["last_observations"] = self._observations(far["next_observations"])
            rows["rewards"][:, 1] = (far["rewards"] - near["rewards"]) / (discount or 1)  # all the rest, as one
        return rows

    def _longer_forms(self, near: np.ndarray, chunk: int) -> np.ndarray:
        far = near.copy()
        if self._settings["N_STEP_WINDOW"] is not None:
            (window, added), start = self._window, chunk * self._chunk_length
            ages = (added - 1 - start - np.arange(len(near))) % self._settings["REPLAY_MEM_SIZE"]
            recent = ages < len(window)
            far[recent] = window[(added - 1 - ages[recent]) % len(window)]
        return far

    @functools.cached_property
    def _chunk_length(self) -> int:
        return len(self._archive["replay/rows/0"])

    @functools.cached_property
    def _window(self) -> tuple[np.ndarray, int]:
        added, chunks = int(self._archive["replay/window/added"]), list[np.ndarray]()
        size = min(added, self._settings["N_STEP_WINDOW"], self._settings["REPLAY_MEM_SIZE"])
        for number in itertools.takewhile(lambda _: sum(map(len, chunks)) < size, itertools.count()):
            chunks.append(self._archive[f"replay/window/{number}"])
        return np.concatenate(chunks), added
