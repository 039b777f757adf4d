import contextlib
import errno
import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import filelock
import numpy as np
import psutil
import pytest
from helpers import ALGOS, ENVIRONMENT, cli, command, gone, quick, read_json, rows, scalars, start, wait_for
from numpy.lib.recfunctions import structured_to_unstructured

import d4pg
from d4pg.algorithms.d4pg.learner import D4PG
from d4pg.runs import checkpoints
from d4pg.runs.events import EventLog
from d4pg.runs.lock import refuse_if_held


def faulty(algo, faults, once=True, **settings):
    kwargs = {"faults": faults, "discrete": algo == "ACER", "once": once}
    return quick(algo, ENV="simulators:faulty", ENV_KWARGS=kwargs, RUN_DIR="run", **settings)


def saved():
    return checkpoints.listed(Path("run/checkpoints"))


def arrays_in(path):
    with np.load(path) as archive:
        return dict(archive)


@pytest.mark.parametrize("algo", ALGOS)
def test_faulty_workers_are_replaced_and_the_run_resumes(algo, capsys):
    faults = [(0, "step", 400, "kill"), (1, "reset", 45, "hang"), (2, "step", 8, "raise")]
    faults += [(0, "step", 20, "observation"), (1, "step", 30, "reward")]
    if algo == "D4PG":
        faults += [(0, "step", 2, "exit"), (2, "step", 15, "hang")]
    settings = faulty(algo, faults, NUM_AGENTS=2, AGENT_TIMEOUT=3, EVAL_EVERY=500, REPRODUCIBLE=True)
    first = d4pg.train(**settings, MAX_ENV_STEPS=2000)
    said = capsys.readouterr().err
    assert (first.status, first.env_steps, first.agent_restarts) == ("finished", 2000, len(faults) - 2)
    for words in (
        "agent 0, which was killed by signal 9",
        "agent 1, which hung",
        "the gearbox broke",
        "is nan",
        "is inf",
    ):
        assert words in said
    for array in arrays_in(saved()[-1]).values():
        assert np.isfinite(structured_to_unstructured(array) if array.dtype.names else array).all()

    second = d4pg.train(**settings | {"NUM_AGENTS": 1, "ACTOR_LEARNING_RATE": 5e-4}, MAX_ENV_STEPS=3000, RESUME=True)
    assert second.env_steps == 3000 and second.updates > first.updates and second.seconds > first.seconds
    assert second.agent_restarts == first.agent_restarts
    assert second.replay_size > first.replay_size or algo in ("PPO", "A3C")
    marks = list(range(500, 3001, 500))
    assert [int(row["env_steps"]) for row in rows("run/eval.csv")] == marks
    assert [step for step, _ in scalars("run/eval", "eval/return")] == marks


def test_a_recurring_fault_ends_the_run_saved_with_the_simulators_traceback():
    result = cli("train", **faulty("D4PG", [(0, "step", 15, "raise")], once=False, NUM_AGENTS=1))
    assert result.returncode == 1 and "keeps recurring" in result.stderr
    assert 'raise ValueError("the gearbox broke")' in result.stderr.rpartition("Error: A fault")[2]
    assert read_json("run/result.json")["status"] == "failed" and saved()


@pytest.mark.parametrize(
    ("number", "moment"),
    [(signal.SIGINT, "start"), (signal.SIGTERM, "import"), (signal.SIGHUP, "training"), (signal.SIGUSR1, "saving")],
)
def test_a_signal_at_any_moment_saves_and_exits(number, moment):
    process = start("train", **quick(RUN_DIR="run", SAVE_CKPT_STEP=32 if moment == "saving" else 10**6))
    main = psutil.Process(process.pid)
    arrived = {
        "start": main.children,
        "import": Path("run/config.json").exists,
        "training": lambda: rows("run/eval.csv"),
        "saving": lambda: len(saved()) > 1,
    }
    wait_for(arrived[moment])
    family = main.children()
    os.killpg(process.pid, number)  # as a terminal does
    assert process.wait(60) == 128 + number
    result = read_json("run/result.json")
    assert result["status"] == "interrupted" and "Traceback" not in Path("log").read_text()
    if moment in ("training", "saving"):
        assert checkpoints.open_checkpoint(saved()[-1]).header.counters["updates"] == result["updates"] > 0
    wait_for(lambda: all(map(gone, family)))


def test_a_second_ctrl_c_exits_at_once():
    process = start("train", **faulty("D4PG", [(0, "step", 1, "hang")], LAUNCHER="inline"))
    wait_for(Path("fault0").exists)
    for _ in range(2):
        process.send_signal(signal.SIGINT)
        time.sleep(0.3)
    assert process.wait(60) == 130


def test_after_sigkill_nothing_is_left_and_the_run_resumes_from_its_checkpoint():
    settings = faulty("D4PG", [(1, "step", 300, "hang")], NUM_AGENTS=2, SAVE_CKPT_STEP=500, EVAL_EVERY=300, RESUME=True)
    process = start("train", **settings)
    wait_for(lambda: saved() and int(rows("run/eval.csv")[-1]["updates"]) % 500 > 200)
    assert "starts afresh" in Path("log").read_text() and Path("fault0").exists()
    with pytest.raises(d4pg.Refusal, match="Another process is training"):
        d4pg.train(**settings)
    family = psutil.Process(process.pid).children(recursive=True)
    shared_memory = [area.path for area in psutil.Process(process.pid).memory_maps() if "/dev/shm" in area.path]
    process.kill()
    process.wait()
    wait_for(lambda: all(map(gone, family)), seconds=30)
    assert not shared_memory
    steps = checkpoints.open_checkpoint(saved()[-1]).header.counters["env_steps"]
    d4pg.train(**settings, MAX_ENV_STEPS=steps + 1500)
    for logged in (
        [int(row["env_steps"]) for row in rows("run/eval.csv")],
        [s for s, _ in scalars("run/eval", "eval/return")],
    ):
        assert logged == sorted(set(logged)) and logged[-1] == steps + 1500
    trained = [step for step, _ in scalars("run/train", "speed/steps_per_second")]
    assert trained == sorted(set(trained))


def test_damage_changes_a_full_disk_and_divergence_all_leave_a_good_checkpoint(monkeypatch, capsys):
    settings = quick(RUN_DIR="run", LAUNCHER="inline", SAVE_CKPT_STEP=100, RESUME=True)
    d4pg.train(**settings, NUM_STEPS_TRAIN=250)
    for name, value in {"NUM_ATOMS": 11, "ENV": "simulators:Constant", "ENV_KWARGS": {"gain": 2}}.items():
        with pytest.raises(d4pg.Refusal, match=f"(?=.*cannot change)(?=.*{name})"):
            d4pg.train(**settings | {name: value})

    oldest, flipped, cut = saved()
    cut.write_bytes(cut.read_bytes()[:-1000])
    content = bytearray(flipped.read_bytes())
    content[len(content) // 2] ^= 1
    flipped.write_bytes(content)
    Path("run/checkpoints/notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in [*saved(), Path("run/policies/last.npz")]}

    with monkeypatch.context() as patch:

        def no_room(*arguments):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        patch.setattr("d4pg.files._add", no_room)
        with pytest.raises(d4pg.RunFailed, match=r"No space left.*RESUME=True"):
            d4pg.train(**settings, NUM_STEPS_TRAIN=400)
    assert {path: path.read_bytes() for path in before} == before and saved() == [oldest, flipped, cut]
    said = capsys.readouterr().err
    assert said.count("damaged checkpoint") == 2 and f"Resumed from {oldest}" in said

    update = D4PG.update

    def poisoned(learner, *arguments):
        learner.online.critic.variables[0].assign(learner.online.critic.variables[0] * np.nan)
        update(learner, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(D4PG, "update", poisoned)
        with pytest.raises(d4pg.RunFailed, match="diverged"):
            d4pg.train(**settings, NUM_STEPS_TRAIN=400)
    assert read_json("run/result.json")["status"] == "failed"
    assert np.isfinite(arrays_in(saved()[-1])["online/6"]).all() and d4pg.load_policy("run/policies/last.npz")

    branch = d4pg.train(ENV=settings["ENV"], CKPT_FILE=saved()[-1], NUM_STEPS_TRAIN=150, LAUNCHER="inline")
    assert branch.updates == 150 and read_json(branch.run_dir / "config.json")["DENSE1_SIZE"] == 32
    assert Path("run/checkpoints/notes.txt").exists()
    for path in saved():
        path.write_bytes(b"")
    with pytest.raises(d4pg.Refusal, match="Every checkpoint"):
        d4pg.train(**settings)


def test_a_run_ends_although_no_evaluation_is_finite(capsys):
    settings = quick("PPO", ENV="simulators:Scripted", EVAL_ENV_KWARGS={"reward": np.nan}, LAUNCHER="inline")
    result = d4pg.train(**settings, MAX_SECONDS=0.01)
    assert (result.status, result.best_return) == ("finished", None)
    assert "gets no score" in capsys.readouterr().err


def test_runs_that_share_ckpt_dir_stay_apart_even_when_moved():
    settings = quick(CKPT_DIR="ckpts", LAUNCHER="inline", MAX_SECONDS=0.01)
    d4pg.train(**settings, RANDOM_SEED=1).run_dir.rename("kept")
    d4pg.train(**settings, RANDOM_SEED=2)
    for _ in range(2):
        d4pg.train(ENV=settings["ENV"], RUN_DIR="kept", RESUME=True, LAUNCHER="inline")
        assert read_json("kept/config.json")["RANDOM_SEED"] == 1


def test_an_error_in_the_callback_is_the_users_own_and_the_run_is_saved():
    def upload(row):
        raise ConnectionError("no logger")

    settings = quick(RUN_DIR="run", LAUNCHER="inline", RESUME=True)
    with pytest.raises(ConnectionError):
        d4pg.train(**settings, on_evaluation=upload)
    assert saved() and read_json("run/result.json")["status"] == "failed"
    steps = read_json("run/result.json")["env_steps"]
    result = d4pg.train(**settings, TARGET_RETURN=-1000)
    assert (result.status, result.env_steps) == ("target_reached", steps), "the restored best already meets it"
    for path in [*saved(), Path("run/policies/last.npz")]:
        path.unlink()
    afresh = d4pg.train(**settings, ENV_KWARGS={"gain": 100}, MAX_SECONDS=0.01)
    assert afresh.best_return < -100, "a fresh start forgets the dead run's best"


def test_a_run_under_nohup_outlives_its_terminal_and_its_reader():
    words = ["nohup", *command("train", **quick("PPO", ENV="simulators:Jealous", RUN_DIR="run", MAX_ENV_STEPS=3000))]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.Popen(words, **pipes, env=ENVIRONMENT, start_new_session=True)
    process.stdout.readline()
    process.stdout.close()
    wait_for(Path("run/config.json").exists)
    os.killpg(process.pid, signal.SIGHUP)
    assert process.wait(200) == 0
    assert read_json("run/result.json") | {"status": "finished", "agent_restarts": 0} == read_json("run/result.json")


@pytest.mark.parametrize("mishap", ["moved", "unwritable"])
def test_a_run_whose_folder_is_lost_is_saved_where_it_can_be(mishap, monkeypatch):
    def refuse(source, target, replace=os.replace):
        if Path("run").resolve() in Path(target).resolve().parents:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(target))
        replace(source, target)

    def spoil(row):
        if mishap == "unwritable":
            monkeypatch.setattr(os, "replace", refuse)  # permissions would not stop root
        elif Path("run").exists():
            Path("run").rename("elsewhere")

    settings = quick(LAUNCHER="inline", EVAL_EVERY=300, MAX_ENV_STEPS=2000)
    with pytest.raises(d4pg.RunFailed, match="The run is saved") as failure:
        d4pg.train(**settings, RUN_DIR="run", on_evaluation=spoil)
    home = Path(str(failure.value).rpartition("RUN_DIR=")[2])
    assert home.name.startswith("elsewhere" if mishap == "moved" else "d4pg-rescue-")
    assert read_json(home / "result.json")["updates"] > 0
    assert d4pg.train(**settings, RUN_DIR=home, RESUME=True).replay_size > 1900


def test_a_simulator_that_crashes_every_100_steps_still_trains():
    result = d4pg.train(**faulty("D4PG", [(0, "step", 100, "raise")], False, LAUNCHER="inline", MAX_ENV_STEPS=1500))
    assert (result.status, result.env_steps) == ("finished", 1500)
    assert result.agent_restarts >= 14 and result.replay_size > 1400


@pytest.mark.parametrize(("host", "age", "is_dead"), [(None, 0, True), ("far", 0, False), ("far", 3600, True)])
def test_a_lock_that_outlives_its_holder_is_taken_over(host, age, is_dead):
    with filelock.FileLock(".lock"):  # as a cluster's file system keeps it
        Path(".holder").write_text(json.dumps([host or socket.gethostname(), os.getpid(), 0]))
        os.utime(".holder", (time.time() - age,) * 2)
        with contextlib.nullcontext() if is_dead else pytest.raises(d4pg.Refusal, match="Another process"):
            refuse_if_held(Path())


def test_an_open_tensorboard_drops_what_a_resume_took_back():
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    log = EventLog(Path("events"), -1)
    for step in (10, 20, 30):
        log.write(step, {"x": step})
    board = EventAccumulator("events").Reload()
    EventLog(Path("events"), 10).write(15, {"x": 0})
    assert [event.step for event in board.Reload().Tensors("x")] == [10, 15]
