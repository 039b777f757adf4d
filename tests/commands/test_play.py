import dataclasses
import functools
import os
import pty
import select
import shutil
import subprocess
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
from helpers import ENVIRONMENT, ROOT, Rig, cli, command, python, quick, rows, skip_without_its_extra
from PIL import Image, ImageSequence

from d4pg.cli import main
from d4pg.commands.play.recording import histograms, realised_returns
from d4pg.storage.video import write_gif


def frames_of(path):
    with Image.open(path) as gif:
        return [(np.array(frame.convert("RGB")), frame.info["duration"]) for frame in ImageSequence.Iterator(gif)]


@functools.cache
def untrained():
    return Rig(**quick()).stored()


@functools.cache
def undecided():
    return Rig(**quick("PPO", ENV="simulators:Choosing", FINAL_LAYER_INIT=0.0)).stored()


def play(*settings):
    return main(["play", "ACTOR_MODEL_DIR=policy.npz", *settings])


@pytest.mark.parametrize("fps", [7, 30, 50, 125])
def test_a_gif_has_true_colours_and_true_speed(fps):
    rng = np.random.default_rng(0)
    frames = [np.full((20, 30, 3), (250, 120, 10), np.uint8) for _ in range(100)]
    for index, frame in enumerate(frames):
        frame[3:9, index % 20 : index % 20 + 9] = rng.integers(256, size=(6, 9, 3))
    write_gif(Path("a.gif"), frames, fps)
    found = frames_of("a.gif")
    assert sum(duration for _, duration in found) == pytest.approx(100_000 / fps, abs=20)
    assert min(duration for _, duration in found) >= 20 and (len(found) == 100 or fps > 50)
    assert all(any(np.array_equal(picture, frame) for frame in frames) for picture, _ in found)


def test_playing_needs_no_tensorflow_and_never_overwrites():
    untrained().write(Path("policy.npz"))
    result = python(
        "import sys\nfrom d4pg.cli import main\n"
        "for _ in 'ab': main(['play', 'ACTOR_MODEL_DIR=policy.npz', 'NUM_EPS_PLAY=2', 'RECORD_CSV=True'])\n"
        "print('tensorflow' in sys.modules)"
    )
    assert result.stdout.count("Episode 2: return") == 2 and result.stdout.endswith("False\n")
    assert sorted(os.listdir("videos")) == ["policy.csv", "policy.gif", "policy_2.csv", "policy_2.gif"]
    frames, table = frames_of("videos/policy.gif"), rows("videos/policy.csv")
    assert len(frames) == len(table) == 20 and frames[0][1] == 50 and frames[0][0][0, 0].tolist() == [250, 120, 10]
    for row in table:
        assert float(row["reward"]) == pytest.approx(
            -abs(float(row["action_0"]) - float(row["observation_0"])), abs=1e-6
        )


def test_play_goes_on_when_drawing_fails(capsys):
    untrained().write(Path("policy.npz"))
    Path("dark.py").write_text("from simulators import Tracking\nclass Dark(Tracking):\n  def render(self): 1 / 0")
    assert play("ENV=dark.py:Dark") == 0
    printed = capsys.readouterr()
    assert "10 steps" in printed.out and printed.err.count("ZeroDivisionError") == 1
    assert os.listdir("videos") == ["policy.png"], "its signals are drawn instead"


def test_mp4_the_critic_and_a_changed_environment(capsys):
    Rig(**quick()).shake().save()
    untrained().write(Path("other.npz"))
    assert play("RECORD_FORMAT=mp4", "ENV_KWARGS={'length': 3}") == 0
    assert "3 steps" in capsys.readouterr().out
    assert imageio.get_reader("videos/policy.mp4").count_frames() == 3
    assert play("SHOW_CRITIC=True", "CRITIC_MODEL_DIR=other.npz", "RECORD_DIR=critic") == 0
    frames = frames_of("critic/policy.gif")
    assert len(frames) == 10 and frames[0][0].shape == (320, 500, 3)


def test_the_return_that_followed():
    assert realised_returns([1, 2, 4], 0.5, beyond=8).tolist() == [4, 6, 8]


def test_atoms_and_quantiles_become_bars():
    edges, heights = histograms(np.array([[0.0, 2, 3]] * 2), np.eye(3)[:2])
    assert edges.tolist() == [-1, 1, 2.5, 3.5] and (heights == np.eye(3)[:2]).all()
    edges, heights = histograms(np.array([[0, 0.5], [30.5, 60]]), np.full((2, 2), 0.5))
    assert edges.tolist() == list(range(61)) and heights[0, 0] == 1 and heights[1, [30, 59]].tolist() == [0.5, 0.5]


def test_a_policy_without_a_critic_plays_and_has_no_distribution_to_show(capsys):
    stored = untrained()
    network = dataclasses.replace(stored.network, critic=None, support=None)
    dataclasses.replace(stored, network=network).write(Path("policy.npz"))
    assert play("PRINT_STEPS=True", "RECORD_CSV=True") == 0 and "step 9: action" in capsys.readouterr().out
    assert list(rows("videos/policy.csv")[0])[-2:] == ["reward", "terminated"]
    assert play("SHOW_CRITIC=True") == 2 and "needs a categorical or quantile critic" in capsys.readouterr().err


def test_a_snapshot_shows_each_stacked_frame():
    Rig(**quick("PPO", ENV="simulators:PicturedChoice", FRAME_STACK=3)).save()
    assert play("SNAPSHOT_STEP=0", "RECORD_DIR=None") == 0
    first, second, third = np.split(np.array(Image.open("videos/policy.episode1_step0.png")), 3, axis=1)
    assert (first == second).all() and (second == third).all() and first.std() > 0


def test_a_live_window(monkeypatch):
    untrained().write(Path("policy.npz"))
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr("d4pg.commands.play.play.has_display", lambda: True)
    assert play("RENDER=True", "RECORD_DIR=None", "MAX_EP_LENGTH=2") == 0
    import pygame

    assert pygame.display.get_surface().get_at((0, 0))[:3] == (250, 120, 10)


def test_action_modes(capsys):
    undecided().write(Path("policy.npz"))
    chosen = {}
    for mode in ("greedy", "sample", "epsilon-greedy"):
        play(f"ACTION_MODE={mode}", "EPSILON=1", "PRINT_STEPS=True", "RECORD_DIR=None")
        lines = [line for line in capsys.readouterr().out.splitlines() if "probabilities [0.5 0.5]" in line]
        chosen[mode] = {line.split("action ")[1][0] for line in lines}
    assert chosen == {"greedy": {"5"}, "sample": {"5", "6"}, "epsilon-greedy": {"5", "6"}}


def test_step_by_step_through_a_real_terminal():
    undecided().write(Path("policy.npz"))
    ours, theirs = pty.openpty()
    words = command("play", ACTOR_MODEL_DIR="policy.npz", STEP_BY_STEP=True, RECORD_CSV=True)
    process = subprocess.Popen(words, stdin=theirs, stdout=theirs, stderr=theirs, env=ENVIRONMENT)
    shown = ""
    for prompts, answer in enumerate(["", "9", "left", "6", "q"], 1):
        while shown.count("q quits") < prompts:
            assert select.select([ours], [], [], 60)[0], shown
            shown += os.read(ours, 1000).decode()
        os.write(ours, f"{answer}\n".encode())
    assert process.wait(60) == 0
    assert shown.count("a whole number from 5 to 6") == 2
    assert [row["action_0"] for row in rows("videos/policy.csv")] == ["5", "6"]


def test_which_policy_is_played(capsys):
    def played(*settings):
        status = main(["play", "ENV=Pendulum-v1", "MAX_EP_LENGTH=1", "RECORD_DIR=None", *settings])
        said = capsys.readouterr().err
        return said.split("Playing ")[1].strip() if status == 0 else said

    assert "Train first" in played()
    shutil.copytree(ROOT / "data" / "pretrained", "data/pretrained")
    assert played() == "data/pretrained/Pendulum-v1.npz"
    for name in ("D4PG_2/policies/best", "D4PG_2/policies/500", "D4PG_10/policies/best"):
        Path("data/Pendulum-v1", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy("data/pretrained/Pendulum-v1.npz", f"data/Pendulum-v1/{name}.npz")
    assert played("ALGO=d4pg") == "data/Pendulum-v1/D4PG_10/policies/best.npz"
    assert played("ALGO=D4PG_2", "CKPT=500") == "data/Pendulum-v1/D4PG_2/policies/500.npz"
    assert "one of: 500, best" in played("ALGO=D4PG_2", "CKPT=7")
    assert "Set ALGO to one of" in played("ALGO=../x") and "CKPT must be" in played("CKPT=../x")
    shutil.copytree("data/Pendulum-v1/D4PG_2", "data/Pendulum-v1/Soft_AC_1")
    os.utime("data/Pendulum-v1/D4PG_2/policies", (2**32, 2**32))
    assert "D4PG_2" in played() and "Soft_AC_1" in played("ALGO=soft_ac") and "AC_1" in played("ALGO=my.py:Soft_AC")
    Path("params.py").write_text("class Soft_AC: ...\nclass train_params:\n    ALGO = Soft_AC")
    assert played() == "data/Pendulum-v1/Soft_AC_1/policies/best.npz"


@pytest.mark.parametrize("env", ["Pendulum-v1", "LunarLanderContinuous-v3", "BipedalWalker-v3", "d4pg/Snake-v0"])
def test_the_shipped_policies_play_well(env, capsys):
    skip_without_its_extra(env)
    shutil.copytree(ROOT / "data" / "pretrained", "data/pretrained")
    assert main(["play", f"ENV={env}", "RECORD_DIR=None", "NUM_EPS_PLAY=5"]) == 0
    least = {"Pendulum-v1": -250, "d4pg/Snake-v0": 8}.get(env, 200)
    assert float(capsys.readouterr().out.split("Mean return ")[1].split()[0]) > least


def test_mujoco_records_without_a_screen():
    Rig(**quick(ENV="InvertedPendulum-v5")).save()
    result = cli("play", ACTOR_MODEL_DIR="policy.npz", MAX_EP_LENGTH=2)
    assert result.returncode == 0, result.stderr
    assert frames_of("videos/policy.gif")[0][0].std() > 0


def test_an_older_files_test_params_get_a_notice(capsys):
    untrained().write(Path("policy.npz"))
    Path("params.py").write_text("class play_params:\n    RECORD_DIR = None\nclass test_params:\n    NUM_EPS = 9")
    assert play() == 0 and "test_params in params.py is ignored" in capsys.readouterr().err
