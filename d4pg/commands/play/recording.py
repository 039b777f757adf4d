"""What is kept of a played episode: a video, the critic's chart beside it, a table of steps and a snapshot."""

import contextlib
import csv
import itertools
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from d4pg.acting.jobs import Trace
from d4pg.acting.runner import Step
from d4pg.config.settings import PlaySettings
from d4pg.policy.stored import StoredPolicy
from d4pg.storage.video import Gif, Mp4, writer_for

_TRACED_EPISODES = 5  # more would hide each other in one chart
_SNAPSHOT_SIDE = 240
_PANEL_WIDTH = 440
_LEAST_HEIGHT = 320
_DPI = 80
_MARKS = {"Critic's mean": "#14468c", "Return that followed": "#d55e00"}
_QUANTILE_BINS = 60


class Estimate(NamedTuple):
    """What the critic expects of an action. A policy file may hold no critic, or one without a distribution."""

    value: float | None = None
    distribution: tuple[np.ndarray, np.ndarray] | None = None  # returns and their probabilities, both [1, atoms]


class Recording:
    """All the episodes of one play go into one video, under a name that no file has yet."""

    def __init__(self, settings: PlaySettings, stored: StoredPolicy, folder: Path, name: str, fps: float) -> None:
        self._settings = settings
        self._stored = stored
        self._fps = fps
        self._video_class = None if settings.RECORD_DIR is None else writer_for(settings.RECORD_FORMAT)
        names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        taken = {path.name.partition(".")[0] for path in folder.glob("*")}
        self._stem = folder / next(name for name in names if name not in taken)
        self._open = contextlib.ExitStack()
        self._video: Gif | Mp4 | None = None
        self._table: Any = None
        self._spool = _Spool()
        self._distributions: list[Any] = []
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
        features = self._stored.task.observer.latest(step.observations)[0]
        reward = float(step.rewards[0])
        if frame is None and self.wants_frames and len(self._traces) < _TRACED_EPISODES:
            self._steps.append((features, numbers, reward))
        if self._settings.SHOW_CRITIC and self.wants_frames:
            self._spool.add(frame)
            self._distributions.append(estimate.distribution)
            self._rewards.append(reward)
        elif frame is not None and self.wants_frames:
            self._add_frame(frame)
        if self._settings.RECORD_CSV:
            terminated = any(episode.ending == "terminated" for episode in step.episodes.values())
            value = {} if estimate.value is None else {"value": estimate.value}
            self._add_row(place, features, numbers, {"reward": reward, **value, "terminated": int(terminated)})

    def snapshot(self, place: tuple[int, int], observation: np.ndarray) -> None:
        """At SNAPSHOT_STEP, saves what each of the policy's cameras sees."""
        if place[1] == self._settings.SNAPSHOT_STEP:
            for index, name in enumerate(self._stored.task.observer.cameras):
                picture = _side_by_side(observation[name], self._stored.task.preprocessing.frame_stack)
                ending = ".episode{}_step{}".format(*place) + (f"_{name}" if index else "")
                Image.fromarray(picture).save(self._new_file(f"{ending}.png"))

    def end_episode(self, beyond: float) -> None:
        """`beyond` is the critic's value of what a time limit cut off."""
        if self._steps:
            features, actions, rewards = map(np.array, zip(*self._steps, strict=True))
            self._traces[f"Episode {len(self._traces) + 1}"] = Trace(features, actions, rewards)
            self._steps = []
        if self._rewards:
            realised = realised_returns(self._rewards, self._stored.discount, beyond)
            atoms, probabilities = np.concatenate(self._distributions, axis=1)
            panel = _CriticPanel(atoms, probabilities, realised)
            for step, frame in enumerate(self._spool.drain()):
                self._add_frame(panel.beside(frame, step))
            self._spool = _Spool()
            self._distributions = []
            self._rewards = []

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

    def _add_row(self, place: tuple[int, int], features: np.ndarray, numbers: np.ndarray, outcome: dict) -> None:
        """A row of a log that DEMONSTRATIONS takes."""
        action = [int(number) if number.is_integer() else number for number in numbers.astype(float).tolist()]
        if self._table is None:
            self._table = csv.writer(self._open.enter_context(self._new_file(".csv").open("w", newline="")))
            columns = [f"observation_{i}" for i in range(len(features))] + [f"action_{i}" for i in range(len(action))]
            self._table.writerow(["episode", "step", *columns, *outcome])
        self._table.writerow([*place, *features[self._log_order], *action, *outcome.values()])

    def _new_file(self, ending: str) -> Path:
        self._stem.parent.mkdir(parents=True, exist_ok=True)
        self.files.append(self._stem.with_name(self._stem.name + ending))
        return self.files[-1]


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


def _side_by_side(stacked: np.ndarray, stack: int) -> np.ndarray:
    """The stacked frames side by side, oldest first. Channels that are not RGB each get a row."""
    zoom = max(1, _SNAPSHOT_SIDE // max(stacked.shape[:2]))
    pictures = []
    for frame in np.split(stacked.repeat(zoom, 0).repeat(zoom, 1), stack, -1):
        planes = [frame] if frame.shape[2] == 3 else [frame[..., [plane] * 3] for plane in range(frame.shape[2])]
        pictures.append(np.vstack([np.pad(plane, [(4, 4), (4, 4), (0, 0)], constant_values=255) for plane in planes]))
    return np.hstack(pictures)


def realised_returns(rewards: Sequence[float], discount: float, beyond: float) -> np.ndarray:
    """The discounted return from each step on. `beyond` stands for what a time limit cut off."""
    returns = np.zeros(len(rewards))
    for step in reversed(range(len(rewards))):
        returns[step] = beyond = rewards[step] + discount * beyond
    return returns


def histograms(atoms: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The edges of bins that all steps share, and the [steps, bins] probability of each."""
    if (atoms == atoms[0]).all():  # a categorical critic's atoms stay put, so each gets a bin
        edges = np.convolve(np.pad(atoms[0], 1, "reflect", reflect_type="odd"), [0.5, 0.5], "valid")
        return edges, probabilities
    edges = np.histogram_bin_edges(atoms, _QUANTILE_BINS)
    steps = zip(atoms, probabilities, strict=True)
    return edges, np.array([np.histogram(returns, edges, weights=weights)[0] for returns, weights in steps])


class _CriticPanel:
    """Draws one episode's return distributions on fixed axes, so that frames can be compared.

    Args:
        atoms, probabilities: [steps, atoms], for the action taken at each step.
        realised: [steps], the discounted return that followed.
    """

    def __init__(self, atoms: np.ndarray, probabilities: np.ndarray, realised: np.ndarray) -> None:
        self._edges, self._heights = histograms(atoms, probabilities)
        self._means = (atoms * probabilities).sum(1)
        self._realised = realised
        self._canvas: Any = None

    def beside(self, frame: np.ndarray | None, step: int) -> np.ndarray:
        """The frame with this step's chart to its right, as RGB."""
        if frame is None:
            return self._draw(step, _LEAST_HEIGHT)
        panel = self._draw(step, max(len(frame), _LEAST_HEIGHT))
        height = max(len(frame), len(panel))
        return np.hstack([_centred(frame, height), _centred(panel, height)])

    def _draw(self, step: int, height: int) -> np.ndarray:
        """Only what changes is drawn again, which is many times quicker than drawing the axes."""
        if self._canvas is None:
            self._canvas = self._lay_out(height)
        mean = self._means[step]
        realised = self._realised[step]
        self._bars.set_data(self._heights[step])
        for line, value in zip(self._lines, (mean, realised), strict=True):
            line.set_xdata([value, value])
        self._numbers.set_text(f"Step {step + 1}:  mean {mean:.4g},  followed {realised:.4g}")
        self._canvas.restore_region(self._background)
        for artist in (self._bars, *self._lines, self._numbers):
            self._canvas.figure.draw_artist(artist)
        return np.array(self._canvas.buffer_rgba())[..., :3]

    def _lay_out(self, height: int) -> Any:
        from matplotlib.backends.backend_agg import FigureCanvasAgg
        from matplotlib.figure import Figure

        edges = self._edges
        is_used = self._heights.max(0) > min(0.005, 0.5 / len(edges))
        shown = np.concatenate([edges[:-1][is_used], edges[1:][is_used], self._realised])
        margin = 0.04 * np.ptp(shown)
        figure = Figure((_PANEL_WIDTH / _DPI, height / _DPI), _DPI, layout="constrained")
        canvas = FigureCanvasAgg(figure)
        axes = figure.add_subplot()
        figure.suptitle("Predicted return of the action taken")
        axes.set(xlim=(shown.min() - margin, shown.max() + margin), ylim=(0, 1.05 * self._heights.max()))
        axes.set(xlabel="Discounted return", ylabel="Probability")
        axes.spines[["top", "right"]].set_visible(False)
        self._bars = axes.stairs(self._heights[0], edges, fill=True, color="#78aadc")
        self._lines = [axes.axvline(edges[0], color=colour, label=label) for label, colour in _MARKS.items()]
        self._numbers = axes.set_title("Step 1", loc="left", fontsize="medium")
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
        for artist in (self._bars, *self._lines, self._numbers):
            artist.set_animated(True)
        canvas.draw()
        self._background = canvas.copy_from_bbox(figure.bbox)
        return canvas


def _centred(picture: np.ndarray, height: int) -> np.ndarray:
    above = (height - len(picture)) // 2
    return np.pad(picture, [(above, height - len(picture) - above), (0, 0), (0, 0)], constant_values=255)
