import errno
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import ENVIRONMENT, command, gone, quick, read_json, rows, scalars, start, wait_for
from numpy.lib.recfunctions import structured_to_unstructured

import d4pg
from d4pg.algorithms.d4pg import D4PGLearner
from d4pg.cli import main
from d4pg.policy.stored import StoredPolicy
from d4pg.storage import checkpoints

pytestmark = pytest.mark.slow


def faulty(faults, once=True, **settings):
    """Faults are handled in the same way for every algorithm, so one is tested."""
    kwargs = {"faults": faults, "once": once}
    return quick(ENV="simulators:faulty", ENV_KWARGS=kwargs, RUN_DIR="run", MEMORY=False, **settings)


def saved():
    return checkpoints.listed(Path("run/checkpoints"))


def arrays_in(path):
    with np.load(path) as archive:
        return dict(archive)


def test_faulty_workers_are_replaced_and_the_run_resumes(capsys):
    faults = [(0, "step", 200, "kill"), (1, "reset", 15, "hang"), (2, "step", 8, "raise"), (0, "step", 2, "exit")]
    faults += [(2, "step", 15, "hang"), (0, "step", 20, "observation"), (1, "step", 30, "reward")]
    settings = faulty(faults, NUM_AGENTS=2, AGENT_TIMEOUT=2, EVAL_EVERY=500, REPRODUCIBLE=True)
    first = d4pg.train(**settings, MAX_ENV_STEPS=1000)
    said = capsys.readouterr().err
    assert (first.status, first.env_steps, first.agent_restarts) == ("finished", 1000, len(faults) - 2)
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

    settings |= {"NUM_AGENTS": 1, "ACTOR_LEARNING_RATE": 5e-4, "LAUNCHER": "inline"}
    # The evaluator's last fault may come after the last checkpoint.
    restarts = checkpoints.open_checkpoint(saved()[-1]).header.counters["agent_restarts"]
    second = d4pg.train(**settings, MAX_ENV_STEPS=1500, RESUME=True)
    assert second.env_steps == 1500 and second.updates > first.updates and second.seconds > first.seconds
    assert second.agent_restarts == restarts >= 3
    assert second.replay_size > first.replay_size
    marks = [500, 1000, 1500]
    assert [int(row["env_steps"]) for row in rows("run/eval.csv")] == marks
    assert [step for step, _ in scalars("run/eval", "eval/return")] == marks


@pytest.mark.parametrize("method", ["__init__", "reset", "step"])
def test_a_typo_in_the_simulator_gives_one_traceback_that_starts_in_it(method, capsys):
    name = f"typo_in_{method}.py"
    Path(name).write_text(f"import simulators\nclass Plant(simulators.Tracking):\n def {method}(self, *_, **__): slef")
    assert main(["train", f"ENV={name}:Plant", "LAUNCHER=inline"]) == 1
    said = capsys.readouterr().err
    assert said.count("Traceback") == said.count('  File "') == 1 and f"({name}, line 3)" in said
    assert "RESUME" not in said


def test_a_recurring_fault_ends_the_run_saved_with_the_simulators_traceback(capsys, no_learning):
    assert main(command("train", **faulty([(0, "step", 15, "raise")], once=False, LAUNCHER="inline"))[3:]) == 1
    assert 'raise ValueError("the gearbox broke")' in capsys.readouterr().err.rpartition("Error: A fault keeps")[2]
    result = read_json("run/result.json")
    assert result["status"] == "failed" and "the gearbox broke" in result["error"] and saved()


@pytest.mark.parametrize(("number", "moment"), [(signal.SIGINT, "start"), (signal.SIGHUP, "import")])
def test_a_signal_before_training_ends_the_run_cleanly(number, moment):
    process = start("train", **quick(RUN_DIR="run"))
    main_process = psutil.Process(process.pid)
    wait_for(main_process.children if moment == "start" else Path("run/config.json").exists)
    family = main_process.children()
    os.killpg(process.pid, number)  # as a terminal does
    assert process.wait(60) == 128 + number
    assert read_json("run/result.json")["status"] == "interrupted" and "Traceback" not in Path("log").read_text()
    wait_for(lambda: all(map(gone, family)))


def test_a_run_under_nohup_outlives_its_terminal_and_its_reader_and_a_signal_while_saving_saves():
    words = ["nohup", *command("train", **quick(ENV="simulators:Jealous", RUN_DIR="run", SAVE_CKPT_STEP=32))]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.Popen(words, **pipes, env=ENVIRONMENT, start_new_session=True)
    process.stdout.readline()
    process.stdout.close()
    wait_for(Path("run/config.json").exists)
    os.killpg(process.pid, signal.SIGHUP)
    wait_for(lambda: len(saved()) > 1 or process.poll())
    family = psutil.Process(process.pid).children()
    os.killpg(process.pid, signal.SIGUSR1)
    assert process.wait(60) == 128 + signal.SIGUSR1
    result = read_json("run/result.json")
    assert (result["status"], result["agent_restarts"]) == ("interrupted", 0)
    assert checkpoints.open_checkpoint(saved()[-1]).header.counters["updates"] == result["updates"] > 0
    wait_for(lambda: all(map(gone, family)))


def test_a_second_ctrl_c_exits_at_once():
    process = start("train", **faulty([(0, "step", 1, "hang")], LAUNCHER="inline"))
    wait_for(Path("fault0").exists)
    for _ in range(2):
        process.send_signal(signal.SIGINT)
        time.sleep(0.3)
    assert process.wait(60) == 130


def test_after_sigkill_nothing_is_left_and_the_run_resumes_from_its_checkpoint(no_learning):
    settings = faulty([(1, "step", 300, "hang")], NUM_AGENTS=2, SAVE_CKPT_STEP=200, EVAL_EVERY=100, RESUME=True)
    process = start("train", **settings)

    def is_past_a_checkpoint():
        assert process.poll() is None, Path("log").read_text()
        return saved() and Path("fault0").exists() and int(rows("run/eval.csv")[-1]["updates"]) % 200 > 80

    wait_for(is_past_a_checkpoint)
    assert "starts afresh" in Path("log").read_text()
    with pytest.raises(d4pg.Refusal, match="Another process is training"):
        d4pg.train(**settings)
    family = psutil.Process(process.pid).children(recursive=True)
    shared_memory = [area.path for area in psutil.Process(process.pid).memory_maps() if "/dev/shm" in area.path]
    process.kill()
    process.wait()
    wait_for(lambda: all(map(gone, family)), seconds=30)
    assert not shared_memory
    steps = checkpoints.open_checkpoint(saved()[-1]).header.counters["env_steps"]
    d4pg.train(**settings, MAX_ENV_STEPS=steps + 600, LAUNCHER="inline")
    for logged in (
        [int(row["env_steps"]) for row in rows("run/eval.csv")],
        [s for s, _ in scalars("run/eval", "eval/return")],
    ):
        assert logged == sorted(set(logged)) and logged[-1] == steps + 600
    trained = [step for step, _ in scalars("run/train", "speed/steps_per_second")]
    assert trained == sorted(set(trained))


def test_damage_changes_a_full_disk_and_divergence_all_leave_a_good_checkpoint(monkeypatch, capsys):
    settings = quick(RUN_DIR="run", LAUNCHER="inline", SAVE_CKPT_STEP=20, RESUME=True, MEMORY=False)
    d4pg.train(**settings, NUM_STEPS_TRAIN=50)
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
            d4pg.train(**settings, NUM_STEPS_TRAIN=80)
    assert {path: path.read_bytes() for path in before} == before and saved() == [oldest, flipped, cut]
    said = capsys.readouterr().err
    assert said.count("damaged checkpoint") == 2 and f"Resumed from {oldest}" in said

    update = D4PGLearner.update

    def poisoned(learner, *arguments):
        kernel = learner.online.critics[0].variables[0]
        kernel.assign(kernel * np.nan)
        update(learner, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(D4PGLearner, "update", poisoned)
        with pytest.raises(d4pg.RunFailed, match="diverged"):
            d4pg.train(**settings, NUM_STEPS_TRAIN=80)
    assert read_json("run/result.json")["status"] == "failed"
    assert np.isfinite(arrays_in(saved()[-1])["online/6"]).all() and d4pg.load_policy("run/policies/last.npz")

    monkeypatch.setattr(D4PGLearner, "update", lambda *arguments: None)
    branch = d4pg.train(ENV=settings["ENV"], CKPT_FILE=saved()[-1], NUM_STEPS_TRAIN=55, LAUNCHER="inline")
    assert branch.updates == 55 and read_json(branch.run_dir / "config.json")["DENSE1_SIZE"] == 32
    assert Path("run/checkpoints/notes.txt").exists()
    for path in saved():
        path.write_bytes(b"")
    with pytest.raises(d4pg.Refusal, match="Every checkpoint"):
        d4pg.train(**settings)


def test_a_run_ends_although_no_evaluation_is_finite(capsys, no_learning):
    settings = quick(ENV="simulators:Scripted", EVAL_ENV_KWARGS={"reward": np.nan}, LAUNCHER="inline")
    result = d4pg.train(**settings, MAX_SECONDS=0.01)
    assert (result.status, result.best_return) == ("finished", None)
    assert "gets no score" in capsys.readouterr().err


def test_an_error_in_the_callback_is_the_users_own_and_the_run_is_saved(no_learning):
    def upload(row):
        raise ConnectionError("no logger")

    settings = quick(RUN_DIR="run", LAUNCHER="inline", RESUME=True)
    with pytest.raises(ConnectionError):
        d4pg.train(**settings, on_evaluation=upload)
    assert saved() and read_json("run/result.json")["status"] == "failed"
    steps = read_json("run/result.json")["env_steps"]
    result = d4pg.train(**settings, TARGET_RETURN=-1000)
    assert (result.status, result.env_steps) == ("target_reached", steps), "the restored best already meets it"


def test_a_launch_that_was_killed_before_its_first_checkpoint_keeps_its_best_policy(capsys, request):
    def kill():
        for path in [*saved(), Path("run/policies/last.npz")]:
            path.unlink()

    settings = quick(RUN_DIR="run", LAUNCHER="inline", RESUME=True, MEMORY=False, REPRODUCIBLE=True)
    good = d4pg.train(**settings, MAX_ENV_STEPS=1500).best_return
    request.getfixturevalue("no_learning")
    kill()
    assert d4pg.train(**settings, MAX_ENV_STEPS=20).best_return == good > float(rows("run/eval.csv")[-1]["mean_return"])
    kill()
    assert d4pg.train(**settings, MAX_ENV_STEPS=20, ENV_KWARGS={"gain": 100}).best_return < -100
    assert StoredPolicy.read("run/policies/earlier_best_1.npz").origin["mean_return"] == good
    assert "earlier_best_1.npz" in capsys.readouterr().err


@pytest.mark.parametrize("mishap", ["moved", "unwritable"])
def test_a_run_whose_folder_is_lost_is_saved_where_it_can_be(mishap, monkeypatch, no_learning):
    def refuse(source, target, replace=os.replace):
        if Path("run").resolve() in Path(target).resolve().parents:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(target))
        replace(source, target)

    def spoil(row):
        if mishap == "unwritable":
            monkeypatch.setattr("d4pg.files._REPLACE_TRIES", 0)
            monkeypatch.setattr(os, "replace", refuse)  # permissions would not stop root
        elif Path("run").exists():
            Path("run").rename("elsewhere")

    settings = quick(LAUNCHER="inline", EVAL_EVERY=300, MAX_ENV_STEPS=1000, MEMORY=False)
    with pytest.raises(d4pg.RunFailed, match="The run is saved") as failure:
        d4pg.train(**settings, RUN_DIR="run", on_evaluation=spoil)
    home = Path(str(failure.value).rpartition("RUN_DIR=")[2])
    assert home.name.startswith("elsewhere" if mishap == "moved" else "d4pg-rescue-")
    assert read_json(home / "result.json")["updates"] > 0
    assert d4pg.train(**settings, RUN_DIR=home, RESUME=True).replay_size > 900


def test_a_simulator_that_crashes_every_100_steps_still_fills_the_replay(no_learning):
    result = d4pg.train(**faulty([(0, "step", 100, "raise")], False, LAUNCHER="inline", MAX_ENV_STEPS=800))
    assert (result.status, result.env_steps) == ("finished", 800)
    assert result.agent_restarts >= 7 and result.replay_size > 740
