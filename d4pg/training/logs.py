"""What a run shows and writes down as it goes: the progress bar, the CSV files and TensorBoard's events."""

import struct
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from d4pg.acting.evaluator import summarise
from d4pg.acting.jobs import Episode
from d4pg.console import progress_bar, say, warn
from d4pg.files import atomic_write
from d4pg.storage.folder import EPISODES, EVALUATIONS, RunFolder
from d4pg.storage.tables import Row, Table, storable_name
from d4pg.training.budget import Counters

_PATTERN = "events.out.tfevents.*.d4pg"
_EVENT_SECONDS = (1.0, 30.0)  # at the start, and in a long run
_PLAIN_LINE_SECONDS = 10.0
_WARNINGS_IN_FULL = 10
_EVALUATION_COLUMNS = ("seconds", "env_steps", "updates", "mean_return", "std_return")
_EPISODE_COLUMNS = ("env_steps", "agent", "steps", "return", "score", "top_probability", "ending")


class EventLog:
    """Writes scalars. Unlike TensorFlow's writer it can delete later steps, as a resume from a checkpoint must."""

    def __init__(self, folder: Path, keep_until: int) -> None:
        """Events past the step `keep_until` are dropped from the files that are already in `folder`."""
        self._folder = folder
        self.rewind(keep_until)

    def rewind(self, step: int) -> None:
        """Drops what is past `step`, and starts a new file, which a running TensorBoard picks up."""
        self.last_step = -1
        paths = sorted(self._folder.glob(_PATTERN))
        for path in paths:
            events = list(LegacyEventFileLoader(str(path)).Load())
            kept = [event for event in events if event.step <= step or event.file_version]
            self.last_step = max([self.last_step, *(event.step for event in kept if event.summary.value)])
            if len(kept) < len(events):
                with atomic_write(path) as file:
                    for event in kept:
                        RecordWriter(file).write(event.SerializeToString())
        self._folder.mkdir(parents=True, exist_ok=True)
        self._path = self._folder / _PATTERN.replace("*", f"{int(time.time())}.{len(paths):04}")
        self._append(Event(wall_time=time.time(), file_version="brain.Event:2"))
        # A TensorBoard that is open has the dropped steps in memory, until it reads this.
        self._append(Event(wall_time=time.time(), step=step + 1, session_log=SessionLog(status=SessionLog.START)))

    def write(self, step: int, scalars: dict[str, float]) -> None:
        values = [Summary.Value(tag=storable_name(tag), simple_value=value) for tag, value in scalars.items()]
        self._append(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))
        self.last_step = step

    def write_gif(self, step: int, tag: str, gif: bytes) -> None:
        """TensorBoard plays a GIF among its images."""
        width, height = struct.unpack("<HH", gif[6:10])
        image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=gif)
        self._append(
            Event(wall_time=time.time(), step=step, summary=Summary(value=[Summary.Value(tag=tag, image=image)]))
        )

    def _append(self, event: Event) -> None:
        with self._path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())


class Logs:
    """Gathers episodes and evaluations, and writes them to each of those places."""

    def __init__(self, folder: RunFolder, counters: Counters, on_log: Callable[[int, dict[str, float]], None]) -> None:
        """Drops whatever an earlier launch logged past the counters, so that steps never go back.

        `on_log` is given each step and its scalars, as TensorBoard is.
        """
        self._counters = counters
        self._on_log = on_log
        kept = counters.env_steps or -1  # the last step that is kept; a fresh start keeps not even step 0
        self.evaluations = Table(folder.path / EVALUATIONS, _EVALUATION_COLUMNS, kept)
        self._episode_table = Table(folder.path / EPISODES, _EPISODE_COLUMNS, kept)
        self._train_events = EventLog(folder.logs / "train", kept) if folder.logs else None
        self._eval_events = EventLog(folder.logs / "eval", kept) if folder.logs else None
        self._episodes: list[Episode] = []
        self._episode_rows: list[Row] = []
        self._lags: list[int] = []
        self._warnings = 0
        self._training_return: float | None = None  # the mean of the latest training episodes
        self._flushed_steps = self._train_events.last_step if self._train_events else -1
        self._last_flush = (time.monotonic(), counters.env_steps, counters.updates)
        self._last_line = time.monotonic()
        self._bar = progress_bar(total=1.0, bar_format="{percentage:3.0f}%|{bar}| {elapsed} {desc}")

    def add_report(self, agent: int, episodes: list[Episode], lag: int) -> None:
        """`lag` is the number of updates by which the agent's weights were behind the learner's."""
        self._lags.append(lag)
        for episode in episodes:
            values = (episode.steps, episode.total_reward, episode.info.get("score"), episode.top_probability)
            cells = (self._counters.env_steps, agent, *values, episode.ending)
            self._episode_rows.append(dict(zip(_EPISODE_COLUMNS, cells, strict=True)))
            if episode.ending != "non_finite":
                self._episodes.append(episode)

    def add_warnings(self, warnings: list[str]) -> None:
        """Prints warnings of non-finite steps. After the first few, only the 16th, the 32nd and so on."""
        for text in warnings:
            self._warnings += 1
            if self._warnings <= _WARNINGS_IN_FULL:
                warn(text)
            elif self._warnings.bit_count() == 1:
                warn(f"{text} ({self._warnings:,} such steps so far.)")

    def add_evaluation(self, row: Row) -> None:
        """Writes a row of eval.csv, and its scores as metrics."""
        step = row["env_steps"]
        self.evaluations.append([row])
        scores = row.keys() - {"seconds", "env_steps", "updates"}
        scalars = {f"eval/{name.removeprefix('mean_')}": row[name] for name in scores}
        if self._eval_events:
            self._eval_events.write(step, scalars)
        self._on_log(step, scalars)

    def add_scalars(self, scalars: dict[str, float]) -> None:
        """Writes these numbers at the present step."""
        if self._train_events:
            self._train_events.write(self._counters.env_steps, scalars)
        self._on_log(self._counters.env_steps, scalars)

    def add_video(self, step: int, gif: bytes) -> None:
        if self._eval_events:
            self._eval_events.write_gif(step, "eval/video", gif)

    def is_due(self) -> bool:
        """Whether it is time to flush: every second under a progress bar, else less often as the run grows long."""
        shortest, longest = _EVENT_SECONDS
        interval = shortest if not self._bar.disable else min(max(shortest, self._counters.seconds / 300), longest)
        return time.monotonic() - self._last_flush[0] >= interval

    def flush(self, learner_metrics: Callable[[], dict[str, float]], progress: float, best: float | None) -> None:
        """Writes out the episodes and rates since the last flush. `progress` is the share of the budget used."""
        counters, now = self._counters, time.monotonic()
        then, steps_then, updates_then = self._last_flush
        self._last_flush = (now, counters.env_steps, counters.updates)
        seconds = max(now - then, 1e-3)  # Windows's clock may not have ticked
        step_rate, update_rate = (
            (counters.env_steps - steps_then) / seconds,
            (counters.updates - updates_then) / seconds,
        )
        self._episode_table.append(self._episode_rows)
        self._episode_rows = []
        scalars = {f"train/{name}": value for name, value in summarise(self._episodes).items()} | learner_metrics()
        scalars |= {"speed/steps_per_second": step_rate, "speed/updates_per_second": update_rate}
        scalars |= {"workers/restarts": counters.agent_restarts, "workers/non_finite_steps": self._warnings}
        if self._lags:
            scalars["workers/policy_lag"] = float(np.mean(self._lags))
        if counters.env_steps > self._flushed_steps:
            self._flushed_steps = counters.env_steps
            self.add_scalars(scalars)
        self._training_return = scalars.get("train/return", self._training_return)
        self._episodes, self._lags = [], []
        text = f"{counters.env_steps:,} steps, {step_rate:,.0f} steps/s, {update_rate:,.4g} updates/s"
        if self._training_return is not None:
            text += f", training return {self._training_return:.5g}"
        if (last := self.evaluations.last) and best is not None:
            text += f", return {last['mean_return']:.5g}, best {best:.5g}"
            text += f", episode length {last.get('episode_steps', 0):,.0f}"
            text += f", controller {last['controller_return']:.5g}" if "controller_return" in last else ""
        self._show(text, progress)

    def close(self) -> None:
        self._bar.close()

    def _show(self, text: str, progress: float) -> None:
        if not self._bar.disable:
            self._bar.n = progress
            self._bar.set_description_str(text)
        elif time.monotonic() - self._last_line >= _PLAIN_LINE_SECONDS:
            self._last_line = time.monotonic()
            say(f"{progress:4.0%} {self._counters.seconds:,.0f} s, {text}")
