"""What users' simulators and scripts really do."""

import multiprocessing
import re
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import simulators
from helpers import Rig, cli, quick, simulator_of
from PIL import Image

import d4pg
from d4pg.cli import main

HEADER = "import gymnasium, numpy as np, os, sys\nfrom simulators import Tracking\n"


def plant(code, name="plant.py"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(HEADER + code)
    return f"{name}:Plant"


def episode_length(env):
    simulator = simulator_of(env)
    simulator.reset(0)
    steps = (simulator.step(np.zeros(1, np.float32)) for _ in range(100))
    return next((count, step.terminated) for count, step in enumerate(steps, 1) if step.terminated or step.truncated)


@pytest.mark.parametrize("name", ["max_episode_steps", "_max_episode_steps", "spec"])
def test_a_declared_limit_is_enforced(name):
    limit = gymnasium.envs.registration.EnvSpec("Own-v0", max_episode_steps=7) if name == "spec" else 7
    assert episode_length(type("Endless", (simulators.Scripted,), {name: limit})) == (7, False)


@pytest.mark.parametrize(
    ("form", "terminated"),
    [
        (lambda over: ((over,), {}), True),
        (lambda over: ([over], [False], {}), True),
        (lambda over: (False, over), False),
    ],
)
def test_an_ending_in_any_form(form, terminated):
    class Plant(simulators.Tracking):
        def step(self, action):
            observation, reward, _, over, _ = super().step(action)
            return observation, reward, *form(over)

    assert episode_length(Plant) == (10, terminated)


@pytest.mark.slow
def test_a_simulator_that_imports_relatively_parses_arguments_and_starts_a_child():
    env = plant(
        "import argparse, multiprocessing\nfrom .lengths import LENGTH\n"
        "argparse.ArgumentParser().parse_args()\n"
        "class Plant(Tracking):\n"
        "    def __init__(self):\n"
        "        super().__init__(length=LENGTH)\n"
        "        if sys.version_info < (3, 14):\n"
        "            (child := multiprocessing.Process(target=lambda: None)).start(); child.join()\n",
        "package/plant.py",
    )
    Path("package/__init__.py").touch()
    Path("package/lengths.py").write_text("LENGTH = 6")
    assert "of 6 steps" in cli("check", ENV=env).stdout


@pytest.mark.slow
def test_what_a_params_file_registers_reaches_the_workers():
    Path("params.py").write_text(
        "import gymnasium, socket\nsocket.setdefaulttimeout(5)\n"
        "gymnasium.register('Pendulum-v1', 'gymnasium.envs.classic_control:PendulumEnv', max_episode_steps=9)\n"
        "class train_params:\n    ENV = 'Pendulum-v1'\n"
    )
    assert "of 9 steps" in cli("check").stdout


@pytest.mark.slow
def test_play_outlives_a_simulator_that_changes_folder_leaves_a_thread_and_draws_channels_first():
    Rig(**quick()).save()
    env = plant(
        "import tempfile, threading, time\n"
        "class Plant(Tracking):\n"
        "    def __init__(self, render_mode=None):\n"
        "        super().__init__()\n"
        "        os.chdir(tempfile.mkdtemp(dir='.'))\n"
        "        threading.Thread(target=time.sleep, args=[1000]).start()\n"
        "    def render(self): return super().render().transpose(2, 0, 1)\n"
    )
    assert cli("play", ACTOR_MODEL_DIR="policy.npz", ENV=env).returncode == 0
    assert Image.open("videos/policy.gif").size == (60, 40)


@pytest.mark.slow
@pytest.mark.parametrize("argument", [type("Config", (dict,), {})(), np.eye(2).view(np.matrix)])
def test_an_argument_that_a_file_cannot_hold_is_asked_for_again(argument):
    Rig(**quick(ENV_KWARGS={"gain": argument})).save()
    with pytest.raises(d4pg.Refusal, match="ENV_KWARGS"):
        d4pg.evaluate("policy.npz", 1)
    assert d4pg.evaluate("policy.npz", 1, ENV_KWARGS={"gain": 0}).mean == 0


@pytest.mark.slow
def test_code_that_arrived_with_a_policy_does_not_run_unasked(capsys):
    env = plant("open('ran', 'w').close()\nclass Plant(Tracking): pass", "theirs/plant.py")
    Rig(**quick(ENV=env, ALGO="PPO")).save("theirs/policy.npz")
    assert main(["evaluate", "theirs/policy.npz", "--episodes=1"]) == 0
    assert f"Importing {Path('theirs/plant.py').resolve()}" in capsys.readouterr().err
    Path("ran").unlink()
    for name in ("plant.py", "policy.npz"):
        shutil.copy(f"theirs/{name}", name)
    shutil.rmtree("theirs")
    for words in (["evaluate", "policy.npz"], ["play", "ACTOR_MODEL_DIR=policy.npz"]):
        assert main(words) == 2
        assert re.search(r"ENV=\S*plant\.py:Plant", capsys.readouterr().err)
    assert not Path("ran").exists()
    assert main(["evaluate", "policy.npz", "--episodes=1", "ENV=plant.py:Plant"]) == 0 and Path("ran").exists()


@pytest.mark.slow
def test_training_works_inside_a_pool():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(d4pg.train, kwds=quick("PPO", MAX_ENV_STEPS=100, NUM_AGENTS=1)).status == "finished"
