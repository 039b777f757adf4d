import contextlib
import json
import os
import socket
import time
from pathlib import Path

import filelock
import pytest

import d4pg
from d4pg.config.settings import Settings
from d4pg.storage.folder import RunFolder, checkpoint_folders, refuse_if_held
from d4pg.training.logs import EventLog


def test_runs_that_share_ckpt_dir_stay_apart_even_when_moved():
    settings = Settings(CKPT_DIR="ckpts")
    first = RunFolder(Path("run").resolve(), settings)
    first.write_config({})
    Path("run").rename("kept")
    second = RunFolder(Path("run").resolve(), settings)
    assert second.checkpoints != first.checkpoints == RunFolder(Path("kept").resolve(), settings).checkpoints
    assert checkpoint_folders(Path("kept"))[0] == first.checkpoints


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
