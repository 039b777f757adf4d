"""What is kept of a played episode: a video, a table of steps and a snapshot."""

import contextlib
import csv
import itertools
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from d4pg.acting.jobs import Trace
from d4pg.acting.runner import Step
from d4pg.commands.play import pictures
from d4pg.commands.play.steering import Estimate
from d4pg.config.settings import PlaySettings
from d4pg.policy.stored import StoredPolicy
from d4pg.storage.video import Gif, Mp4, writer_for

_MOST_TRACED_EPISODES = 5


class _Spool:
    """Frames waiting on the disk, since the return that follows each is known only at the episode's end."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._entries: list[tuple[int, tuple[int, ...]] | None] = []

    def add(self, frame: np.ndarray | None) -> None:
        self._entries.append(None if frame is None else (self._file.write(zlib.compress(frame.data, 1)), frame.shape))

    def drain(self) -> Iterator[np.ndarray | None]:
        with self._file:
            self._file.seek(0)
            for entry in self._entries:
                yield entry and np.frombuffer(zlib.decompress(self._file.read(entry[0])), np.uint8).reshape(entry[1])


class Recording:
    """All the episodes of one play go into one video, under a name that no file has yet."""

    def __init__(self, settings: PlaySettings, stored: StoredPolicy, folder: Path, name: str, fps: float) -> None:
        self._settings, self._stored, self._fps = settings, stored, fps
        self._video_class = None if settings.RECORD_DIR is None else writer_for(settings.RECORD_FORMAT)
        names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        taken = {path.name.partition(".")[0] for path in folder.glob("*")}
        self._stem = folder / next(name for name in names if name not in taken)
        self._open = contextlib.ExitStack()
        self._video: Gif | Mp4 | None = None
        self._table: Any = None
        self._spool = _Spool()
        self._distributions: list[np.ndarray | None] = []
        self._rewards: list[float] = []
        self._steps: list[tuple] = []  # of an episode that has no picture
        self._traces: dict[str, Trace] = {}
        self._log_order = stored.task.observer.flatten_order()
        self.files: list[Path] = []

    @property
    def wants_frames(self) -> bool:
        return self._video_class is not None

    def add(
        self, place: tuple[int, int], frame: np.ndarray | None, step: Step, numbers: np.ndarray, estimate: Estimate
    ) -> None:
        """Keeps one policy step.

        Args:
            place: the number of the episode, and of the step.
            frame: what was rendered before the action, if anything.
            numbers: the action, in the simulator's units.
        """
        features, reward = self._stored.task.observer.latest(step.observations)[0], float(step.rewards[0])
        if frame is None and self.wants_frames and len(self._traces) < _MOST_TRACED_EPISODES:
            self._steps.append((features, numbers, reward))
        if self._settings.SHOW_CRITIC and self.wants_frames:
            self._spool.add(frame)
            self._distributions.append(estimate.distribution)
            self._rewards.append(reward)
        elif frame is not None and self.wants_frames:
            self._add_frame(frame)
        if self._settings.RECORD_CSV:
            terminated = any(episode.ending == "terminated" for episode in step.episodes.values())
            self._add_row(place, features, numbers, [reward, estimate.value, int(terminated)])

    def snapshot(self, place: tuple[int, int], observation: np.ndarray) -> None:
        """At SNAPSHOT_STEP, saves what each of the policy's cameras sees."""
        if place[1] == self._settings.SNAPSHOT_STEP:
            for index, name in enumerate(self._stored.task.observer.cameras):
                picture = pictures.snapshot(observation[name], self._stored.task.preprocessing.frame_stack)
                ending = ".episode{}_step{}".format(*place) + (f"_{name}" if index else "")
                Image.fromarray(picture).save(self._new_file(f"{ending}.png"))

    def end_episode(self, support: np.ndarray | None, beyond: float) -> None:
        """`support` is the critic's, and `beyond` its value of what a time limit cut off."""
        if self._steps:
            features, actions, rewards = map(np.array, zip(*self._steps, strict=True))
            self._traces[f"Episode {len(self._traces) + 1}"] = Trace(features, actions, rewards)
            self._steps = []
        if support is not None and self._rewards:
            realised = pictures.realised_returns(self._rewards, self._stored.discount, beyond)
            panel = pictures.CriticPanel(support, np.array(self._distributions), realised)
            for step, frame in enumerate(self._spool.drain()):
                self._add_frame(panel.beside(frame, step))
            self._spool, self._distributions, self._rewards = _Spool(), [], []

    def close(self) -> None:
        self._open.close()
        if self._traces:
            from d4pg.commands.traces import draw_traces

            draw_traces(self._stored.task, self._traces).savefig(self._new_file(".png"), dpi=130)

    def _add_frame(self, frame: np.ndarray) -> None:
        if self._video is None and self._video_class is not None:
            self._video = self._video_class(self._new_file(f".{self._settings.RECORD_FORMAT}"), self._fps)
            self._open.callback(self._video.close)
        assert self._video is not None
        self._video.add(frame)

    def _add_row(self, place: tuple[int, int], features: np.ndarray, numbers: np.ndarray, outcome: list) -> None:
        """A row of a log that DEMONSTRATIONS takes."""
        action = [int(number) if number.is_integer() else number for number in numbers.astype(float).tolist()]
        if self._table is None:
            self._table = csv.writer(self._open.enter_context(self._new_file(".csv").open("w", newline="")))
            columns = [f"observation_{i}" for i in range(len(features))] + [f"action_{i}" for i in range(len(action))]
            self._table.writerow(["episode", "step", *columns, "reward", "value", "terminated"])
        self._table.writerow([*place, *features[self._log_order], *action, *outcome])

    def _new_file(self, ending: str) -> Path:
        self._stem.parent.mkdir(parents=True, exist_ok=True)
        self.files.append(self._stem.with_name(self._stem.name + ending))
        return self.files[-1]
