import shutil
from pathlib import Path

import pytest
from helpers import TESTS, cli, python, quick, read_json, rows, scalars

import d4pg
from d4pg.cli import main
from d4pg.policy.stored import StoredPolicy

pytestmark = pytest.mark.slow


@pytest.mark.xla
def test_a_disguised_task_is_learnt_with_env_as_the_only_setting():
    seen = []

    def good_enough(row):
        seen.append(row)
        return row["mean_return"] < -0.0007 and row["env_steps"] < 60_000

    result = d4pg.train(ENV="simulators:Disguised", on_evaluation=good_enough)
    assert result.status == "interrupted" and result.run_dir == Path("data/simulators.Disguised/D4PG_1").resolve()
    assert d4pg.evaluate(result.run_dir, 30).mean > -0.001
    assert [row["mean_return"] for row in seen] == [
        float(row["mean_return"]) for row in rows(result.run_dir / "eval.csv")
    ]


def test_a_runs_files_and_workers():
    settings = {"NUM_AGENTS": 2, "MAX_ENV_STEPS": 1201, "SAVE_CKPT_STEP": 75, "EVAL_EVERY": 400}
    finished = cli("train", **quick(ENV="simulators:Jealous", EVAL_ENV_KWARGS={"note": "eval"}, **settings))
    run = Path("data/simulators.Jealous/D4PG_1")
    assert finished.returncode == 0 and finished.stdout == ""
    said = [line for line in finished.stderr.replace("chatter", "").splitlines() if line and "steps/s" not in line]
    said = [line for line in said if not line.startswith("Finding: ")]  # so short a run may well have one
    assert len(said) == 6 and f"tensorboard --logdir {run}" in said[4], "no noise from TensorFlow"

    result, evaluations = read_json(run / "result.json"), rows(run / "eval.csv")
    assert result | {"status": "finished", "env_steps": 1201, "updates": 300, "agent_restarts": 0} == result
    assert 1190 <= result["replay_size"] <= 1201 and result["episodes"] == len(rows(run / "episodes.csv"))
    assert [int(row["env_steps"]) for row in evaluations] == [400, 800, 1200, 1201]
    assert evaluations[-1]["updates"] == "300" and {"success_rate", "info/miss", "info/=cmd"} <= set(evaluations[0])
    assert [step for step, _ in scalars(run / "eval", "eval/return")] == [400, 800, 1200, 1201]
    for tag in ("train/return", "train/info/miss", "loss/critic", "priority/mean", "workers/policy_lag"):
        assert scalars(run / "train", tag)
    best = max(reversed(evaluations), key=lambda row: float(row["mean_return"]))
    origin = StoredPolicy.read(run).origin
    assert (origin["updates"], origin["mean_return"]) == (int(best["updates"]), result["best_return"])
    assert {path.stem for path in (run / "policies").iterdir()} == {"75", "150", "225", "300", "best", "last"}
    assert len(list((run / "checkpoints").iterdir())) == 3
    assert read_json(run / "config.json")["NUM_AGENTS"] == 2

    notes = {path.name: path.read_text().split() for path in Path().glob("instance-*")}
    assert sorted(notes) == ["instance-eval-2", "instance-train-0", "instance-train-1"]
    assert len({pid for pid, _ in notes.values()}) == 3 and {loaded for _, loaded in notes.values()} == {"False"}


def test_an_older_params_file_trains_and_plays(capsys):
    shutil.copy(TESTS / "fixtures" / "older_params.py", "params.py")
    assert main(["train"]) == 0
    assert read_json("data/Pendulum-v1/D4PG_1/result.json")["updates"] == 250
    assert list(Path("ckpts/Pendulum-v0").glob("*/ckpt_*")) and list(Path("logs/train/Pendulum-v0").glob("*/eval/*"))
    assert main(["play"]) == 0 and "20 steps" in capsys.readouterr().out and Path("video/200.gif").exists()


def test_a_target_stops_the_run_and_a_new_run_never_overwrites_an_old_one():
    Path("data/simulators.Tracking/D4PG_7").mkdir(parents=True)
    result = d4pg.train(**quick(TARGET_RETURN=-3, LOG_DIR=None, LAUNCHER="inline"))
    assert (result.status, result.run_dir.name) == ("target_reached", "D4PG_8") and result.best_return >= -3
    assert not (result.run_dir / "train").exists()
    with pytest.raises(d4pg.Refusal, match="already holds a run"):
        d4pg.train(**quick(RUN_DIR=result.run_dir))


def test_policies_are_compared_on_the_same_episodes_unless_there_is_a_target(no_learning):
    frozen = {"NORMALISE_OBSERVATIONS": False, "MEMORY": False}
    settings = quick(**frozen, EVAL_EVERY=200, LAUNCHER="inline", RUN_DIR="run", RESUME=True)
    for more in ({"MAX_ENV_STEPS": 400}, {"MAX_ENV_STEPS": 800}, {"MAX_ENV_STEPS": 1200, "TARGET_RETURN": 1}):
        d4pg.train(**settings, **more)
    scores = [round(float(row["mean_return"]), 4) for row in rows("run/eval.csv")]
    assert len(scores) == 6 and len(set(scores[:4])) == 1 and len(set(scores)) == 3


def test_a_class_in_params_py_beside_the_users_own_utils():
    Path("utils.py").write_text("LENGTH = 4")
    Path("params.py").write_text(
        "import simulators, utils\n"
        "class Plant(simulators.Tracking):\n"
        "    def __init__(self, render_mode=None): super().__init__(length=utils.LENGTH)\n"
        "class train_params:\n"
        "    ENV, MAX_ENV_STEPS, ENV_STEPS_PER_UPDATE = Plant, 20, 100\n"
    )
    assert cli("train").returncode == 0
    assert "4 steps" in cli("play").stdout


SCRIPT = """
import d4pg, simulators
class Plant(simulators.Tracking): pass
if {guard}:
    print(d4pg.train(ENV=Plant, MAX_ENV_STEPS=3, ENV_STEPS_PER_UPDATE=100).env_steps)
"""


def test_a_class_in_the_calling_script():
    assert python(SCRIPT.format(guard="__name__ == '__main__'")).stdout == "3\n"


def test_a_script_without_a_main_guard_is_told_so():
    assert 'if __name__ == "__main__"' in python(SCRIPT.format(guard="True")).stderr
    assert not Path("data").exists()


@pytest.mark.parametrize("algo", ["D4PG", "PPO", "A3C", "ACER"])
def test_reproducible_runs_agree_bit_for_bit_whatever_the_timing(algo):
    """The rounds that take timing out are the same for every algorithm, so only one is run in processes."""
    settings = quick(algo, ENV="simulators:jittery", ENV_KWARGS={"discrete": algo == "ACER"}, REPLAY_START=200)
    settings |= {"REPRODUCIBLE": True, "NUM_AGENTS": 2, "MAX_ENV_STEPS": 800}
    settings |= {"LAUNCHER": "processes" if algo == "D4PG" else "inline"}
    first, second = (d4pg.train(**settings).run_dir / "policies" / "last.npz" for _ in range(2))
    assert first.read_bytes() == second.read_bytes() and StoredPolicy.read(first).origin["updates"] > 1
    if algo == "A3C":
        other = d4pg.train(**settings, RANDOM_SEED=1).run_dir / "policies" / "last.npz"
        assert other.read_bytes() != first.read_bytes()


LICENSED = """
import simulators

class Plant(simulators.Tracking):
    def __init__(self, licence_token, server, model):
        assert (licence_token, server) == ("made-up-1", "tcp://me:made-up-2@plant") and open(model).read() == "model"
        super().__init__()
"""


def test_what_is_handed_over_holds_no_credential_and_the_run_still_plays(monkeypatch, tmp_path, no_learning):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("licensed.py").write_text(LICENSED)
    Path("model.txt").write_text("model")
    secrets = {"licence_token": "made-up-1", "server": "tcp://me:made-up-2@plant"}
    settings = quick(ENV="licensed.py:Plant", ENV_KWARGS=secrets | {"model": str(tmp_path / "model.txt")})
    d4pg.train(**settings, RUN_DIR="run", MAX_ENV_STEPS=20, LAUNCHER="inline", SHARED_KWARGS=["model"])
    assert main(["report", "run", "--output=report.html", "--episodes=1"]) == main(["play", "RUN_DIR=run"]) == 0
    d4pg.export("run", "c", "policy.h")
    for file in ("report.html", "policy.h", *Path("run/policies").iterdir()):
        assert b"made-up" not in (content := Path(file).read_bytes()) and bytes(tmp_path) not in content, file

    shutil.copy("run/policies/best.npz", "alone.npz")
    with pytest.raises(d4pg.Refusal, match="lacks the simulator's licence_token, server"):
        d4pg.evaluate("alone.npz", 1)
    assert d4pg.evaluate("alone.npz", 1, ENV_KWARGS=secrets).mean < 0
