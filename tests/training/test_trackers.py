"""The real clients, on local files and with their telemetry off, and stand-ins for trackers in trouble."""

import dataclasses
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import simulators
from helpers import ROOT, TESTS, quick, read_json, rows, wait_for
from PIL import Image

import d4pg
from d4pg.config.settings import Settings
from d4pg.files import to_json
from d4pg.policy.stored import StoredPolicy
from d4pg.storage.folder import RunFolder
from d4pg.training import trackers
from d4pg.training.trackers import Point, Tracker, tracker_for

TOKEN = "made0up1abc2def3"
HOST = socket.gethostname()
ARGUMENTS = to_json({"server": TOKEN, "gains": (1, 2), "model": Path.home() / "a.xml"})


@pytest.fixture(autouse=True)
def local_and_silent(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    for name, value in {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "1",
        "MLFLOW_TRACKING_URI": f"sqlite:///{Path('mlflow.db').resolve()}",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{kind}_DIR": str(Path("wandb_own").resolve()) for kind in ("CONFIG", "CACHE", "DATA")},
    }.items():
        monkeypatch.setenv(name, value)


def licensed(licence):
    return simulators.Tracking()


@pytest.fixture
def run():
    """What a callback sees of a run whose best policy, as one of an earlier release may, holds a secret."""
    folder = RunFolder(Path("run").resolve(), Settings())
    policy = StoredPolicy.read(TESTS / "fixtures/format_2/D4PG_limited/policies/best.npz")
    dataclasses.replace(policy, env_kwargs=ARGUMENTS).write(folder.best)
    Image.new("RGB", (4, 4)).save("run/video.gif")
    config = {"TAU": 0.5, "ENV_KWARGS": ARGUMENTS, "SHARED_KWARGS": ["model"]}
    return SimpleNamespace(folder=folder, config=config, group="sweep-1", status="finished")


def launch(tracker, run, step):
    tracker.on_start(run)
    tracker.on_log(run, step, {"eval/return": step + 0.25})
    tracker.on_video(run, step, Path("run/video.gif").resolve())
    tracker.on_end(run)


OPEN_A_RUN = """
import os, pathlib, sys, sqlalchemy
from d4pg.training.trackers import tracker_for

@sqlalchemy.event.listens_for(sqlalchemy.Engine, "after_cursor_execute")
def die_in_a_migration(connection, cursor, statement, *rest):
    if sys.argv[1] == "killed" and statement.startswith("UPDATE alembic_version"):
        os._exit(9)

tracker_for("mlflow").open(None, sys.argv[1], None, {}, pathlib.Path())
"""


@pytest.fixture(scope="module")
def made_databases():
    return []


@pytest.fixture
def database(made_databases, monkeypatch):
    """A first run is killed while it makes mlflow.db, and then two start at once. Later tests get a copy."""
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "together")
    if not made_databases:
        environment = os.environ | {"TMPDIR": os.getcwd()}
        killed = subprocess.run([sys.executable, "-c", OPEN_A_RUN, "killed"], env=environment, check=False)
        assert killed.returncode == 9 and not Path("mlflow.db").exists()
        processes = [subprocess.Popen([sys.executable, "-c", OPEN_A_RUN, name]) for name in "ab"]
        assert [process.wait() for process in processes] == [0, 0]
        made_databases.append(Path("mlflow.db").read_bytes())
    Path("mlflow.db").write_bytes(made_databases[0])


@pytest.mark.slow
@pytest.mark.xdist_group("mlflow")
def test_mlflow_has_one_sound_database_after_a_killed_run_and_two_at_once(database):
    from mlflow import MlflowClient

    client = MlflowClient()
    runs = client.search_runs([client.get_experiment_by_name("together").experiment_id])
    assert sorted(run.info.run_name for run in runs) == ["a", "b"]


@pytest.mark.slow
@pytest.mark.xdist_group("mlflow")
def test_mlflow_gets_a_run_and_its_resume_as_one_with_no_credential(database, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "plants")
    settings = quick(ENV=licensed, ENV_KWARGS={"licence": TOKEN}, EVAL_EVERY=100, LAUNCHER="inline", MEMORY=False)
    for steps in (200, 300):
        d4pg.train(**settings, TRACKER="mlflow", RUN_DIR="run", RESUME=True, MAX_ENV_STEPS=steps)
    assert "Warning" not in capsys.readouterr().err

    from mlflow import MlflowClient

    client = MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("plants").experiment_id])
    assert (run.info.status, run.info.run_name, run.data.params["MAX_ENV_STEPS"]) == ("FINISHED", "run", "200")
    assert run.data.tags["resumed.MAX_ENV_STEPS"] == "300" and {"loss/critic", "eval/info/_cmd"} <= set(
        run.data.metrics
    )
    history = sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, "eval/return"))
    assert history == [(int(row["env_steps"]), float(row["mean_return"])) for row in rows("run/eval.csv")]
    (policy,) = Path("mlruns").rglob("best.npz")
    assert policy.read_bytes() == Path("run/policies/best.npz").read_bytes()
    assert TOKEN.encode() not in policy.read_bytes() + Path("mlflow.db").read_bytes()
    assert TOKEN in Path("run/config.json").read_text()


@pytest.mark.slow
@pytest.mark.xdist_group("mlflow")
def test_mlflow_takes_alike_names_a_setting_that_is_put_back_and_a_video(database, run, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "names")
    run_id = None
    for every in (500, 250, 500):
        tracker = tracker_for("mlflow")
        run_id = tracker.open(run_id, "run", None, {"EVAL_EVERY": every}, Path())
    tracker.log_metrics([Point(1, 0.0, {"cost $": 1.0, "cost %": 2.0})] * 600)  # more than one call may hold
    tracker.log_video(100, Path("run/video.gif"))

    from mlflow import MlflowClient

    data = MlflowClient().get_run(run_id).data
    assert data.tags["resumed.EVAL_EVERY"] == "500" and data.metrics == {"cost _": 1.0, "cost _2": 2.0}
    assert [each.path for each in MlflowClient().list_artifacts(run_id, "videos/100")] == ["videos/100/video.gif"]


@pytest.mark.slow
def test_an_offline_wandb_run_has_both_launches_no_secret_and_nothing_outside_its_folder(run, capsys):
    import wandb

    for step in (10, 20):
        launch(tracker_for("wandb"), run, step)
    wandb.teardown()
    assert "Warning" not in capsys.readouterr().err
    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{read_json('run/tracker.json')['wandb']}.wandb"}
    for file, value in zip(files, (b"10.25", b"20.25"), strict=True):
        sent = file.read_bytes()
        assert all(part in sent for part in (value, b"eval/return", b"sweep-1", b"TAU", b"best.npz", b"<home>/a.xml"))
        assert not any(str(text).encode() in sent for text in (TOKEN, ROOT, Path.cwd(), "requirements.txt"))
        assert f"{chr(len(HOST))}{HOST}".encode() not in sent, "a record holds each text after its length"
        policy, (video,) = file.parent / "files/best.npz", file.parent.rglob("*.gif")
        assert StoredPolicy.read(policy).env_kwargs["server"] == "<withheld>"
        assert not policy.is_symlink() and not video.is_symlink()


class StandIn(Tracker):
    """Calls `trouble` before it takes any metrics."""

    def __init__(self, trouble):
        super().__init__("stand-in")
        self.trouble = trouble
        self.received = []

    def open(self, *arguments):
        return "id"

    def log_metrics(self, points):
        self.trouble()
        self.received += [point.env_steps for point in points]

    def log_video(self, step, file):
        self.received.append(file.name)

    log_policy = close = lambda self, what: self.received.append(Path(what).name)


def test_a_tracker_that_fails_is_reported_once_and_gets_everything_when_it_is_back(run, monkeypatch, capsys):
    monkeypatch.setattr(trackers, "_RETRY_SECONDS", 0)
    failures = [OSError(f"{TOKEN} was refused by http://me:another@server")] * 3

    def fail():
        if failures:
            raise failures.pop()

    tracker = StandIn(fail)
    tracker.on_log(run, 1, {"x": 1.0})
    tracker.on_start(run)
    wait_for(lambda: "best.npz" in tracker.received)
    tracker.on_log(run, 2, {"x": 1.0})
    tracker.on_end(run)
    assert tracker.received == [1, "best.npz", 2, "finished"]
    said = capsys.readouterr().err
    assert said.count("\n") == 1 and "OSError: <withheld> was refused by <withheld>" in said


def test_a_tracker_that_never_answers_is_left_behind(run, monkeypatch, capsys):
    monkeypatch.setattr(trackers, "_CLOSING_SECONDS", 0.01)
    answer = threading.Event()
    tracker = StandIn(answer.wait)
    launch(tracker, run, 1)
    assert "finished" not in tracker.received and "too slow to wait for" in capsys.readouterr().err
    answer.set()
    wait_for(lambda: "finished" in tracker.received)


def test_a_missing_extra_is_refused(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(d4pg.Refusal, match=r'pip install ".\[wandb\]"'):
        d4pg.train(ENV="Pendulum-v1", TRACKER="wandb")
