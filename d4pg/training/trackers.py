"""TRACKER: callbacks that send a run's settings, metrics, videos and best policy to MLflow or Weights & Biases.

Both clients block while they open a run or upload a file, and MLflow's own asynchronous logging holds up the program's
exit while its server is silent. So all calls to a client are made in one thread, which the run can leave behind.
"""

import contextlib
import itertools
import json
import os
import re
import secrets
import shutil
import tempfile
import threading
import time
from collections import deque
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from d4pg.console import warn
from d4pg.files import Json, atomic_write, from_json, write_json
from d4pg.policy.stored import StoredPolicy
from d4pg.redaction import WITHHELD, hide_homes, redact_message, redact_settings
from d4pg.storage.folder import TRACKED_RUNS, read_json
from d4pg.storage.opening import without_private_values
from d4pg.training.callbacks import Callback, Run

_RETRY_SECONDS = 30.0
_POLICY_SECONDS = 60.0  # between uploads of the best policy
_CLOSING_SECONDS = 60.0
_HURRIED_CLOSING_SECONDS = 10.0  # after a signal
_UNSENT_POINTS = 20_000  # that are kept while the tracker is down


class Point(NamedTuple):
    """Metrics that were measured together."""

    env_steps: int
    timestamp: float  # seconds since the epoch
    metrics: dict[str, float]


def tracker_for(name: str) -> Callback:
    """The callback for a value of TRACKER."""
    return {"mlflow": MLflow, "wandb": WeightsAndBiases}[name](name)


class Tracker(Callback):
    """Its hooks never raise, and only `on_end` waits. A subclass's methods run in the thread, and may do both."""

    def __init__(self, tool: str) -> None:
        self._tool = tool
        self._points: deque[Point] = deque(maxlen=_UNSENT_POINTS)
        self._videos: deque[tuple[int, Path]] = deque()
        self._ended = threading.Event()
        self._thread: threading.Thread | None = None
        self._is_open = self._warned = False
        self._policy_written: int | None = None  # the modification time of the last one that was sent
        self._policy_due = 0.0  # by time.monotonic()

    def open(self, run_id: str | None, name: str, group: str | None, settings: Json, folder: Path) -> str:
        """Continues the tracked run `run_id`, or starts one, and returns its id. `folder` is the run's own."""
        raise NotImplementedError

    def log_metrics(self, points: list[Point]) -> None:
        raise NotImplementedError

    def log_video(self, step: int, file: Path) -> None:
        raise NotImplementedError

    def log_policy(self, file: Path) -> None:
        raise NotImplementedError

    def close(self, status: str) -> None:
        """`status` is that of result.json."""
        raise NotImplementedError

    def on_start(self, run: Run) -> None:
        self._thread = threading.Thread(target=self._keep_sending, args=(run,), daemon=True)
        self._thread.start()

    def on_log(self, run: Run, step: int, scalars: dict[str, float]) -> None:
        metrics = {hide_homes(name): float(value) for name, value in scalars.items() if isinstance(value, Real)}
        self._points.append(Point(step, time.time(), metrics))

    def on_video(self, run: Run, step: int, path: Path) -> None:
        self._videos.append((step, path))

    def on_end(self, run: Run) -> None:
        self._ended.set()
        if self._thread:
            self._thread.join(_HURRIED_CLOSING_SECONDS if run.status == "interrupted" else _CLOSING_SECONDS)
            if self._thread.is_alive():
                self._warn_once("it is too slow to wait for")

    def _keep_sending(self, run: Run) -> None:
        is_last = False
        while not is_last:
            is_last = self._ended.is_set()
            try:
                self._send(run, is_last)
                self._ended.wait(1)
            except Exception as error:
                self._warn_once(redact_message(f"{type(error).__name__}: {error}", run.config))
                self._ended.wait(_RETRY_SECONDS)

    def _send(self, run: Run, is_last: bool) -> None:
        """Sends whatever is waiting. Metrics or a policy that fail are tried again, and a video is not."""
        if not self._is_open:
            self._open(run)
        with contextlib.ExitStack() as afterwards:
            if is_last:
                afterwards.callback(self.close, run.status)
            if points := list(self._points):
                self.log_metrics(points)
                for _ in points:
                    self._points.popleft()
            if run.folder.best.exists() and (is_last or time.monotonic() >= self._policy_due):
                self._send_policy(run)
            while self._videos:
                self.log_video(*self._videos.popleft())

    def _open(self, run: Run) -> None:
        """Continues the tracked run whose id is in the run's folder, or starts one and stores its id there."""
        folder = run.folder.path
        readable = from_json(redact_settings(run.config), lost=lambda type_name: f"<{type_name}>")
        settings = json.loads(json.dumps(readable, default=str))
        run_ids = read_json(folder / TRACKED_RUNS)
        run_id = self.open(run_ids.get(self._tool), folder.name, run.group, settings, folder)
        self._is_open = True
        write_json(folder / TRACKED_RUNS, run_ids | {self._tool: run_id})

    def _send_policy(self, run: Run) -> None:
        if (written := run.folder.best.stat().st_mtime_ns) == self._policy_written:
            return
        with tempfile.TemporaryDirectory() as scratch:  # a policy of an earlier release may hold credentials
            copy = Path(scratch, run.folder.best.name)
            without_private_values(StoredPolicy.read(run.folder.best), run.config.get("SHARED_KWARGS")).write(copy)
            self.log_policy(copy)
        self._policy_written = written
        self._policy_due = time.monotonic() + _POLICY_SECONDS

    def _warn_once(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            cause = " ".join(cause.split())
            warn(f"TRACKER={self._tool} is not keeping up ({cause:.300}). The run's own folder has everything.")


class MLflow(Tracker):
    _LONGEST_NAME, _LONGEST_VALUE = 245, 6000  # within the server's limits

    def open(self, run_id: str | None, name: str, group: str | None, settings: Json, folder: Path) -> str:
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # or a server that is down shows after minutes
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        import mlflow

        self._mlflow = mlflow
        self._allowed_names: dict[str, str] = {}
        self._create_database(mlflow.get_tracking_uri())
        self._client: Any = mlflow.MlflowClient()
        run = self._existing_run(run_id) if run_id else None
        if run is None:
            run = self._client.create_run(self._experiment_id(), run_name=name, tags={"group": group} if group else {})
        self._run_id = run.info.run_id
        self._client.update_run(self._run_id, status="RUNNING")
        # A parameter cannot be overwritten, so a setting that a resume changes becomes a tag.
        texts = {key: str(value)[: self._LONGEST_VALUE] for key, value in settings.items()}
        params = [mlflow.entities.Param(key, text) for key, text in texts.items() if key not in run.data.params]
        tags = [
            mlflow.entities.RunTag(f"resumed.{key}", text)
            for key, text in texts.items()
            if run.data.params.get(key, text) != text or f"resumed.{key}" in run.data.tags  # which a resume may undo
        ]
        self._client.log_batch(self._run_id, params=params, tags=tags, synchronous=True)
        return self._run_id

    def log_metrics(self, points: list[Point]) -> None:
        batch = [
            self._mlflow.entities.Metric(self._allowed_name(name), value, int(1000 * timestamp), step)
            for step, timestamp, metrics in points
            for name, value in metrics.items()
        ]
        self._client.log_batch(self._run_id, metrics=batch, synchronous=True)

    def log_video(self, step: int, file: Path) -> None:
        self._client.log_artifact(self._run_id, str(file), f"videos/{step}")

    def log_policy(self, file: Path) -> None:
        self._client.log_artifact(self._run_id, str(file))

    def close(self, status: str) -> None:
        self._client.set_terminated(self._run_id, {"failed": "FAILED", "interrupted": "KILLED"}.get(status, "FINISHED"))

    def _create_database(self, uri: str) -> None:
        """MLflow builds a new SQLite file in place, in many steps, which a second run or a kill would spoil."""
        if not uri.startswith("sqlite:///"):
            return
        import sqlalchemy

        file = Path(sqlalchemy.make_url(uri).database or "")
        if file.exists() and file.stat().st_size:
            return
        file.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{file}.lock"), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            if not (file.exists() and file.stat().st_size):  # another run may have made it meanwhile
                self._mlflow.MlflowClient(f"sqlite:///{scratch}/new.db").search_experiments()
                with atomic_write(file) as database:
                    database.write(Path(scratch, "new.db").read_bytes())

    def _existing_run(self, run_id: str) -> Any:
        """The MLflow run with this id, or None if it has been deleted or was on another server."""
        try:
            run = self._client.get_run(run_id)
        except self._mlflow.MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        return run if run.info.lifecycle_stage == "active" else None

    def _experiment_id(self) -> str:
        """The one that MLflow's environment variables name, else its default."""
        if not (name := os.environ.get("MLFLOW_EXPERIMENT_NAME")):
            return os.environ.get("MLFLOW_EXPERIMENT_ID", "0")
        try:
            if self._client.get_experiment_by_name(name) is None:
                self._client.create_experiment(name)
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another run has just created it
                raise
        return self._client.get_experiment_by_name(name).experiment_id

    def _allowed_name(self, name: str) -> str:
        """An info key may be any text, but a metric's name must be usable as a relative path."""
        if name not in self._allowed_names:
            parts = [re.sub(r"[^\w. -]|^\.", "_", part) or "_" for part in name.split("/")]
            plain = "/".join(parts)[: self._LONGEST_NAME].rstrip("/")
            # Keys such as "cost $" and "cost %" must not share a metric.
            candidates = itertools.chain([plain], (f"{plain}{number}" for number in itertools.count(2)))
            self._allowed_names[name] = next(each for each in candidates if each not in self._allowed_names.values())
        return self._allowed_names[name]


class WeightsAndBiases(Tracker):
    def open(self, run_id: str | None, name: str, group: str | None, settings: Json, folder: Path) -> str:
        import wandb

        self._wandb = wandb
        # The client would ask for a key at the terminal, under the progress bar.
        if wandb.setup().settings.mode == "online" and not wandb.login(prompt=False, verify=False):
            raise PermissionError("Nobody is logged in. Run `wandb login`, or set WANDB_MODE=offline")
        # The client would otherwise send the command line, paths, the git remote and the console, all unredacted.
        client_settings = wandb.Settings(
            console="off",
            disable_git=True,
            host=WITHHELD,
            save_code=False,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
            silent=True,
            finish_timeout=_CLOSING_SECONDS,  # or the program's exit waits for as long as the server is down
        )
        self._run = wandb.init(
            id=run_id or secrets.token_hex(8),
            resume="allow",
            reinit="create_new",  # the user's program may have a run of its own
            name=name,
            group=group or os.environ.get("WANDB_RUN_GROUP"),
            dir=os.environ.get("WANDB_DIR", folder),
            settings=client_settings,
        )
        self._run.config.update(settings, allow_val_change=True)
        # The tool's own step may never go back, but an evaluation is of an earlier policy, and a resume repeats steps.
        self._run.define_metric("*", step_metric="env_steps")
        return self._run.id

    def log_metrics(self, points: list[Point]) -> None:
        for point in points:
            self._run.log({**point.metrics, "env_steps": point.env_steps})

    def log_video(self, step: int, file: Path) -> None:
        self._run.log({"eval/video": self._wandb.Video(str(file), format="gif"), "env_steps": step})

    def log_policy(self, file: Path) -> None:
        if self._run.offline:  # an artifact is recorded by its absolute path, so the folder could not be moved
            self._run.save(shutil.copy(file, self._run.dir), base_path=self._run.dir, policy="end", glob=False)
        else:
            self._run.log_artifact(file, name=f"policy-{self._run.id}", type="model")

    def close(self, status: str) -> None:
        self._run.summary["status"] = status
        self._run.finish(exit_code=1 if status == "failed" else 0)
