import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import simulators
from helpers import ENVIRONMENT, ROOT, Rig, cli, quick

import d4pg
from d4pg.cli import main
from d4pg.commands import plot
from d4pg.commands.evaluate import half_width
from d4pg.commands.report import report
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


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ("Mixed", "action_2, action_4 had no effect"),
        ("Delayed", "return it as truncated"),
        ("Tripping", "ending early can pay"),
    ],
)
def test_check_finds_faults_of_design(env, words, capsys):
    assert main(["check", f"ENV=simulators:{env}"]) == 0
    assert words in capsys.readouterr().out


def test_a_comparison_is_paired_by_seed():
    Rig(**quick(FINAL_LAYER_INIT=0.0)).save()  # it does nothing, and so misses by twice as much as the controller
    scores = d4pg.evaluate("policy.npz", 12, against=simulators.Half, NUM_AGENTS=1)
    assert scores.against.mean == pytest.approx(scores.mean / 2) == pytest.approx(scores.difference.mean)
    assert scores.difference.ci95 == pytest.approx(scores.ci95 / 2)
    assert (scores.action_change, scores.terminated) == (0, 0) and 0.2 < scores.against.action_change < 0.33
    assert scores.against.info["miss"] == pytest.approx(scores.info["miss"] / 2)
    assert d4pg.evaluate("policy.npz", 3, against="policy.npz", NUM_AGENTS=1).difference == {"mean": 0, "ci95": 0}


def test_a_notebooks_class_trains_is_evaluated_and_is_exported():
    cell = (
        "import d4pg, simulators\nclass Plant(simulators.Tracking): pass\n"
        "result = d4pg.train(ENV=Plant, ALGO='PPO', MAX_ENV_STEPS=100, NUM_AGENTS=1)\n"
        "scores = d4pg.evaluate(result.run_dir, 2, against=lambda seen: seen)\n"
        "d4pg.export(result.run_dir, 'c', 'a.h')\nprint(isinstance(result, d4pg.Result), round(scores.against.mean, 4))"
    )
    result = subprocess.run([sys.executable, "-"], input=cell, env=ENVIRONMENT, capture_output=True, text=True)
    assert result.stdout.split()[-2:] in (["True", "0.0"], ["True", "-0.0"]) and Path("a.h").exists(), result.stderr


class Marked(simulators.Tracking):
    observation_space = gymnasium.spaces.Dict({"<script>$\\frac{$": simulators.Tracking.observation_space})

    def __init__(self, note):
        super().__init__()

    def observe(self):
        return dict.fromkeys(self.observation_space, super().observe())

    def step(self, action):
        return *super().step(action)[:4], {"<img src=x>": 1}


def test_a_report_stands_alone_and_keeps_the_users_text_as_text():
    settings = quick("PPO", ENV=Marked, ENV_KWARGS={"note": "</td><script>alert(1)</script>"}, LAUNCHER="inline")
    d4pg.train(**settings, MAX_ENV_STEPS=300, RUN_DIR="run")
    report(Path("run"), Path("a.html"), range(3), None, {"ENV": Marked, "NUM_AGENTS": 1}, {})
    tags, parser, page = [], HTMLParser(), Path("a.html").read_text()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page)
    assert not {"script", "link"} & {tag for tag, _ in tags}
    assert [attributes["src"][:14] for _, attributes in tags if "src" in attributes] == ["data:image/png"] * 2
    assert "&lt;script&gt;alert(1)" in page and "info/&lt;img src=x&gt;" in page and "Verdict" in page
    Path("mine.html").write_text("mine")
    assert main(["report", "run", "--output", "mine.html"]) == 2 and Path("mine.html").read_text() == "mine"


def test_a_sweep_scores_each_combination_and_repeats_nothing(capsys):
    words = [
        "sweep",
        "--seeds=2",
        "--episodes=4",
        "--output=out",
        "--json",
        "--vary",
        "ENV_KWARGS=[{'gain':1},{'gain':9}]",
    ]
    words += ["ENV=simulators:Tracking", "ALGO=PPO", "MAX_ENV_STEPS=50", "LAUNCHER=inline", "NUM_AGENTS=1"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])
        assert main(words) == 0
    usual, ninefold = results = json.loads(capsys.readouterr().out)
    assert ninefold["settings"] == {"ENV_KWARGS": {"gain": 9}} and Path("out/curves.png").exists()
    assert ninefold["mean"] == pytest.approx(9 * usual["mean"], rel=0.2) and len(set(usual["scores"])) == 2
    assert usual["ci95"] == pytest.approx(12.706 * np.ptp(usual["scores"]) / 2, rel=1e-3)
    assert main(words) == 0
    said = capsys.readouterr()
    assert json.loads(said.out) == results and "4 are done" in said.err
    assert main([*words, "--vary", "TAU=[0.1,7]"]) == 2
