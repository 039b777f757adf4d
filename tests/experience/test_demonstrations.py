from pathlib import Path

import gymnasium
import numpy as np
import pytest
import simulators
from helpers import Rig, quick, rows

import d4pg
from d4pg.cli import main
from d4pg.experience import demonstrations
from d4pg.experience.demonstrations import read_demonstrations

CLEAN = """episode,step,observation_0,action_0,reward,terminated
1,0,0.5,0.25,-0.25,0
1,1,-0.5,-1,-0.5,1
2,0,0.125,0,-0.125,0
2,1,0.75,1,-0.25,0
"""


def read(*names, **settings):
    rig = Rig(**quick(DEMONSTRATIONS=list(names), **settings))
    return read_demonstrations(rig.settings, rig.task)


def read_text(text, **settings):
    Path("log.csv").write_bytes(text.encode())
    return read("log.csv", **settings)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n") + "\r\n,,,,,\r\n",
        CLEAN.upper().replace(",", ", ").replace("0.125", "1.25E-01"),
        CLEAN.replace(",0\n", ",FALSE\n").replace(",1\n", ",TRUE\n"),
        "\n".join('"a, note",' + ",".join(f'"{cell}"' for cell in line.split(",")[::-1]) for line in CLEAN.split()),
    ],
)
def test_a_log_as_people_save_it(text):
    log = read_text(text)
    assert log.valid[:, 0].tolist() == [True, True, True, False], "a last row that goes on has no successor"
    assert log.terminated[:, 0].tolist() == [False, True, False, False]
    assert log.next_observations["vector"][[0, 2], 0, 0].tolist() == [-0.5, 0.75]
    assert log.actions[:, 0, 0].tolist() == [0.25, -1, 0, 1] and log.rewards[:3, 0].tolist() == [-0.25, -0.5, -0.125]


def test_frames_are_stacked_within_an_episode():
    stacks = read_text(CLEAN, FRAME_STACK=2).observations["vector"][:, 0].tolist()
    assert stacks == [[0.5, 0.5], [0.5, -0.5], [0.125, 0.125], [0.125, 0.75]]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("0.75", "nan", "row 5, column observation_0: nan is not finite"),
        ("0.75", "", "row 5, column observation_0: '' is not a number"),
        ("0.75", '"0,75"', "row 5, column observation_0: '0,75' is not a number"),
        ("0.75,1", "0.75,1.5", "row 5, column action_0: 1.5 is outside"),
        ("2,1,", "2,2,", "row 5, column step: 2 does not follow"),
        ("2,1,", "1,2,", "row 5, column episode: '1' comes again"),
        ("-0.25,0\n1", "-0.25,1\n1", "row 2, column terminated"),
        ("0.75,", "", "row 5: it has 5 cells"),
        ("terminated", "observation_1", "row 1, column observation_1: this simulator has 1"),
        ("action_0", "force", "column action_0 is missing"),
        (",", ";", "with commas"),
    ],
)
def test_a_fault_is_named_by_file_row_and_column(old, new, words):
    with pytest.raises(d4pg.Refusal, match=f"log.csv.*{words}"):
        read_text(CLEAN.replace(old, new))


def test_too_many_rows_are_refused(monkeypatch):
    monkeypatch.setattr(demonstrations, "MOST_ROWS", 3)
    with pytest.raises(d4pg.Refusal, match="over 3 rows"):
        read_text(CLEAN)


@pytest.mark.parametrize("env", ["simulators:Disguised", "simulators:Mixed"])
def test_what_play_records_is_a_log(env):
    Rig(**quick(ENV=env)).shake().save()
    for _ in range(2):
        assert main(["play", "ACTOR_MODEL_DIR=policy.npz", "RECORD_CSV=True", "NUM_EPS_PLAY=2"]) == 0
    log = read("videos", ENV=env)
    assert log.first.sum() == 4 and log.valid.sum() == 36
    assert log.rewards[:20, 0] == pytest.approx([float(row["reward"]) for row in rows("videos/policy.csv")])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset(monkeypatch):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("minari").resolve()))
    seen, acted = np.float32([[0.5], [-0.5], [0.25]]), np.float32([[0.25], [-1]])
    flags = {"terminations": [False, False], "truncations": [False, True]}
    episodes = [EpisodeBuffer(0, observations=seen, actions=acted, rewards=[-1.0, -2.0], infos={}, **flags)]
    spaces = {"observation_space": simulators.Tracking.observation_space, "action_space": gymnasium.spaces.Box(-1, 1)}
    minari.create_dataset_from_buffers("mine/logs-v0", episodes, **spaces)
    log = read("mine/logs-v0")
    assert log.next_observations["vector"][log.valid].ravel().tolist() == [-0.5, 0.25]
    assert log.rewards[log.valid].tolist() == [-1, -2] and not log.terminated.any()
    with pytest.raises(d4pg.Refusal, match="Give a dataset of it"):
        read("mine/logs-v0", ENV="Pendulum-v1")
    with pytest.raises(d4pg.Refusal, match="no local dataset"):
        read("mine/other-v0")
