"""TensorBoard's event files."""

import struct
import time
from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from d4pg.files import atomic_write
from d4pg.storage.tables import storable_name

_PATTERN = "events.out.tfevents.*.d4pg"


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
