"""The worker that calls a tracker's client, so that the main process never waits for it."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from d4pg.acting.jobs import Work
from d4pg.envs.simulator import SET_UP_SECONDS
from d4pg.files import Json, write_json
from d4pg.policy.stored import StoredPolicy
from d4pg.storage.folder import TRACKED_RUNS, read_json
from d4pg.storage.opening import without_private_values
from d4pg.training.trackers.clients import TRACKERS, Point, Tracker

_NICENESS = 5  # training has the first claim on the cores


@dataclass(frozen=True)
class Upload:
    """A job. Its result is None, or the text of the tracker's error."""

    points: list[Point]
    policy: Path | None = None  # best.npz, if it has changed
    status: str | None = None  # once the run has ended


class Uploader:
    def __init__(self, tool: str, folder: Path, name: str, group: str | None, settings: Json) -> None:
        """`tool` is the value of TRACKER and `folder` the run's. The rest is sent as it is, so it must be redacted."""
        self._tool, self._folder, self._name, self._group, self._settings = tool, folder, name, group, settings
        self._tracker: Tracker | None = None
        if hasattr(os, "nice"):
            os.nice(_NICENESS)

    def run(self, job: Upload, shared: None) -> Work:
        try:
            tracker = self._tracker or (yield from self._open())
            tracker.log_metrics(job.points)
            yield None
            if job.policy:
                with tempfile.TemporaryDirectory() as scratch:  # a policy of an earlier release may hold credentials
                    copy = Path(scratch, job.policy.name)
                    without_private_values(StoredPolicy.read(job.policy)).write(copy)
                    tracker.log_policy(copy)
                yield None
            if job.status:
                tracker.close(job.status)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None

    def close(self) -> None:
        """The last job has closed the tracked run, where that was possible."""

    def _open(self) -> Work:
        """Continues the tracked run whose id is in the run's folder, or starts one and stores its id there."""
        yield SET_UP_SECONDS
        tracker = TRACKERS[self._tool]()
        yield None
        run_ids = read_json(self._folder / TRACKED_RUNS)
        run_id = tracker.open(run_ids.get(self._tool), self._name, self._group, self._settings, self._folder)
        write_json(self._folder / TRACKED_RUNS, run_ids | {self._tool: run_id})
        self._tracker = tracker
        yield None
        return tracker
