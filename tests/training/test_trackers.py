"""The real clients, on local files and with their telemetry off."""

import os
import socket
from pathlib import Path

import pytest
import simulators
from helpers import ROOT, TESTS, quick, read_json, rows, wait_for

import d4pg
from d4pg.config.settings import Settings
from d4pg.files import to_json
from d4pg.storage.folder import RunFolder
from d4pg.training.trackers import clients, feed

pytestmark = pytest.mark.slow

TOKEN = "made0up1abc2def3"
HOST = socket.gethostname()
SETTINGS = to_json({"TAU": 0.5, "ENV_KWARGS": {"api_key": TOKEN, "gains": (1, 2), "model": Path.home() / "a.xml"}})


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


def fed(tool, group=None):
    folder = RunFolder(Path("run").resolve(), Settings())
    folder.best.parent.mkdir(parents=True, exist_ok=True)
    folder.best.write_bytes((TESTS / "fixtures/format_2/D4PG_limited/policies/best.npz").read_bytes())
    return feed.TrackerFeed(tool, folder, SETTINGS, group)


def test_mlflow_gets_a_run_and_its_resume_as_one_with_no_credential(monkeypatch, capsys):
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


def test_mlflow_keeps_alike_names_apart_and_follows_a_setting_that_is_put_back():
    run_id = None
    for every in (500, 250, 500):
        tracker = clients.MLflow()
        run_id = tracker.open(run_id, "run", None, {"EVAL_EVERY": every}, Path())
    tracker.log_metrics([clients.Point(1, 0.0, {"cost $": 1.0, "cost %": 2.0})])

    from mlflow import MlflowClient

    data = MlflowClient().get_run(run_id).data
    assert data.tags["resumed.EVAL_EVERY"] == "500" and data.metrics == {"cost _": 1.0, "cost _2": 2.0}


def test_wandb_gets_both_launches_under_one_id_and_group_with_no_credential(capsys):
    for step in (10, 20):
        tracker = fed("wandb", group="sweep-1")
        tracker.log(step, {"eval/return": step + 0.25})
        tracker.close("finished", lambda: False)
    assert "Warning" not in capsys.readouterr().err
    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert [file.name for file in files] == [f"run-{read_json('run/tracker.json')['wandb']}.wandb"] * 2
    for file, value in zip(files, (b"10.25", b"20.25"), strict=True):
        sent = file.read_bytes()
        assert all(part in sent for part in (value, b"eval/return", b"sweep-1", b"TAU", b"best.npz", b"<home>/a.xml"))
        assert TOKEN.encode() not in sent and str(ROOT).encode() not in sent
        assert b"requirements.txt" not in sent
        assert f"{chr(len(HOST))}{HOST}".encode() not in sent, "a record holds each text after its length"


@pytest.mark.parametrize("trouble", ["refuses", "never answers"])
def test_a_tracker_that_is_down_is_reported_once_and_raises_nothing(trouble, monkeypatch, capsys):
    monkeypatch.setattr(feed, "_RETRY_SECONDS", 0)
    monkeypatch.setattr(feed, "_CLOSING_SILENCE_SECONDS", 1)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:{TOKEN}@127.0.0.1:{port.getsockname()[1]}")
        if trouble == "never answers":
            port.listen()
        tracker = fed("mlflow")
        if trouble == "refuses":
            wait_for(lambda: tracker.log(0, {"x": 0.0}) or tracker._warned)
        for step in range(50):
            tracker.log(step, {"x": 1.0})
        tracker.close("finished", lambda: False)
    said = capsys.readouterr().err
    assert said.count("\n") == 1 and "TRACKER=mlflow" in said and TOKEN not in said


def test_a_missing_extra_is_refused(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(d4pg.Refusal, match=r'pip install ".\[wandb\]"'):
        d4pg.train(ENV="Pendulum-v1", TRACKER="wandb")
