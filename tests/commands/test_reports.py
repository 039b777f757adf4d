import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import simulators
from helpers import ROOT, Rig, cli, quick

import d4pg
from d4pg.cli import main
from d4pg.commands import plot
from d4pg.commands.evaluate import half_width
from d4pg.runs.tables import Table, read_rows


@pytest.mark.parametrize(("freedom", "tabled"), [(1, 12.706), (2, 4.303), (3, 3.182), (9, 2.262), (99, 1.984)])
def test_students_t(freedom, tabled):
    samples = np.arange(freedom + 1.0)
    assert half_width(samples) == pytest.approx(tabled * samples.std(ddof=1) / np.sqrt(len(samples)), rel=0.001)


def test_evaluate_gives_what_a_plain_loop_gives(capsys):
    policy, env, returns = d4pg.load_policy(Rig(**quick()).shake().save()), simulators.Tracking(), []
    for seed in range(3, 13):
        observation, total = env.reset(seed=seed)[0], 0
        for _ in range(10):
            observation, reward, *_ = env.step(policy(observation))
            total += reward
        returns.append(total)
    assert main(["evaluate", "policy.npz", "--episodes", "10", "--seed", "3", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    spread = np.std(returns, ddof=1)
    expected = {"mean": np.mean(returns), "std": spread, "ci95": 2.262 * spread / np.sqrt(10), "episodes": 10}
    assert {name: result[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert d4pg.evaluate("policy.npz", 10, 3, ENV_KWARGS={"gain": 2}).mean == pytest.approx(2 * result["mean"])
    with pytest.raises(d4pg.Refusal, match="The policy takes"):
        d4pg.evaluate("policy.npz", 1, ENV="Pendulum-v1")


def test_a_policy_whose_simulator_has_moved_asks_for_env():
    Path("old").mkdir()
    Path("old/moving.py").write_text("from simulators import Tracking\nclass Plant(Tracking): pass")
    Rig(**quick(ENV="old/moving.py:Plant", ENV_KWARGS={"length": 3})).save()
    shutil.move("old", "new")
    result = cli("evaluate", "policy.npz")
    assert result.returncode == 2 and "Give it as ENV=" in result.stderr
    result = cli("evaluate", "policy.npz", "--json", "ENV=new/moving.py:Plant", "--episodes", 2)
    assert json.loads(result.stdout)["episode_steps"] == 3


def write_run(name, returns, **settings):
    Path(name).mkdir(parents=True)
    Path(name, "config.json").write_text(
        json.dumps({"ENV": "Pendulum-v1", "ALGO": "D4PG", "RUN_DIR": name, **settings})
    )
    lines = [f"{index},{index * 100},{value}" for index, value in enumerate(returns)]
    Path(name, "eval.csv").write_text("\n".join(["seconds,env_steps,mean_return", *lines]))
    return plot._read(Path(name), "env_steps")


def test_runs_that_differ_only_by_seed_are_one_band():
    runs = [write_run(f"runs/{seed}", [0, value], RANDOM_SEED=seed, TAU=1) for seed, value in enumerate([1, 2, 9])]
    groups = plot.grouped([*runs, write_run("runs/other", [0, 5], TAU=2), write_run("runs/ppo", [3], ALGO="PPO")])
    assert {label: len(group) for label, group in groups.items()} == {"D4PG, TAU=1": 3, "D4PG, TAU=2": 1, "PPO": 1}
    assert plot.band(runs)[1][:, 1].tolist() == [1, 2, 9]
    assert main(["plot", "runs", "--output", "a.png", "--x", "seconds"]) == 0
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    assert main(["plot", "runs", "--output", "a.txt"]) == main(["plot", "nothing", "--output", "a.png"]) == 2


@pytest.mark.parametrize("text", ["\ufeffenv_steps,x\r\n1,0.5\r\n\r\n", "env_steps,x\n1,0.5\n2"])
def test_a_table_as_a_spreadsheet_or_a_crash_leaves_it(text):
    Path("a.csv").write_text(text, newline="")
    Table(Path("a.csv"), ["env_steps"], keep_until=5).append([{"env_steps": 3, "new, odd": 1}])
    assert list(read_rows(Path("a.csv"))) == [{"env_steps": 1, "x": 0.5}, {"env_steps": 3, "new, odd": 1}]


@pytest.mark.parametrize(
    "text",
    [
        "env_steps;x\n1;0,5\n",
        'env_steps,x\n1,2\n"1,000",3\n',
        "env_steps,x\n1\n2,3\n",
        "env_steps,mean_return\n1,1,5\n",
    ],
)
def test_a_table_that_cannot_be_read_is_refused_and_left_alone(text):
    Path("a.csv").write_text(text)
    with pytest.raises(d4pg.Refusal, match="Restore the file"):
        Table(Path("a.csv"), ["env_steps"], keep_until=5)
    assert Path("a.csv").read_text() == text


def test_a_users_key_stays_one_column():
    Table(Path("a.csv"), ["env_steps"], keep_until=0).append([{"env_steps": 3, "info/a;b;c;d;e\t": 1}])
    assert list(read_rows(Path("a.csv"))) == [{"env_steps": 3, "info/a;b;c;d;e\t": 1}]


def test_check_describes_the_worked_example(capsys):
    assert main(["check", f"ENV={ROOT / 'utils' / 'env_wrapper.py'}:Crane"]) == 0
    said = capsys.readouterr().out
    for words in ("from -3000 to 3000", "steps per second", "different seeds give different", "560x200 at 10"):
        assert words in said
    assert "Advice" not in said


def test_check_says_how_to_mend_what_it_finds(capsys):
    assert main(["check", "ENV=simulators:Scripted"]) == 0
    said = capsys.readouterr().out
    for words in ("reward never changed", "observation never changed", "MAX_EP_LENGTH", "starting state", "rgb_array"):
        assert words in said
    assert main(["check", "ENV=simulators:faulty", "ENV_KWARGS={'faults': [(0, 'step', 5, 'reward')]}"]) == 2
    assert main(["check", "ENV=simulators:faulty", "ENV_KWARGS={'faults': [(0, 'step', 5, 'raise')], 'once': 0}"]) == 1
    assert main(["check", "ENV=Pendulum-v1", "ALGO=ACER"]) == 2
    said = capsys.readouterr().err
    assert "the reward is inf" in said and "the gearbox broke" in said and "Set ALGO to one of D4PG, PPO" in said
