import json
import subprocess
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from helpers import ENVIRONMENT, command, gone, read_json, start, wait_for

from d4pg.cli import main
from d4pg.commands import sweep as sweeping
from d4pg.commands.sweep import Sweep, in_words
from d4pg.commands.sweep_sources import Sources, files_of_simulator
from d4pg.pickling import Pickled
from d4pg.training.plan import make_plan
from d4pg.user_code import import_file

pytestmark = pytest.mark.slow

PLANT = """
import time
import simulators

class Plant(simulators.Tracking):
    def __init__(self, price=1, pause=0, model=None, log="plant.log"):
        super().__init__()
        import costs
        self.price, self.pause = price * costs.FACTOR * float(open("scale.txt").read()), pause
        open(log, "a").write("made")

    def step(self, action):
        time.sleep(self.pause)
        observation, reward, *rest = super().step(action)
        return observation, self.price * (reward - 100), *rest
"""
PARAMS = """
import gymnasium
gymnasium.register("Plant-v0", "plant:Plant")

class train_params:
    ENV, ENV_KWARGS = "Plant-v0", {{"price": {price}}}
    MAX_ENV_STEPS, NUM_AGENTS, NUM_EPS_EVAL, LAUNCHER, LOG_DIR, MEMORY = 20, 1, 1, "inline", None, False
    ENV_STEPS_PER_UPDATE = 100  # so that no update is traced
"""


@pytest.fixture(autouse=True)
def plant():
    for name, text in {"plant.py": PLANT, "costs.py": "FACTOR = 1", "scale.txt": "1", "model.xml": "<a/>"}.items():
        Path(name).write_text(text)


def test_a_sweep_keeps_the_settings_that_it_began_with_and_repeats_nothing():
    words = command("sweep", "--seeds=2", "--jobs=1", "--episodes=2", "--output=out", "--score=last", "--json")
    Path("params.py").write_text(PARAMS.format(price=1))
    sweep = subprocess.Popen(words, stdout=subprocess.PIPE, env=ENVIRONMENT)
    wait_for(lambda: list(Path().glob("out/*/train.log")) or sweep.poll())
    Path("params.py").write_text(PARAMS.format(price=100))
    (result,) = json.loads(sweep.communicate()[0])
    assert result["scores"] == pytest.approx([-1000, -1000], abs=20) and len(set(result["scores"])) == 2
    assert result["ci95"] == pytest.approx(12.706 * np.ptp(result["scores"]) / 2, rel=1e-3)
    assert [read_json(Path(run, "config.json"))["RANDOM_SEED"] for run in result["runs"]] == [0, 1]
    assert Path("out/curves.png").exists() and read_json("out/sweep.json")["score"] == "last"

    Path("params.py").write_text(PARAMS.format(price=1))
    again = subprocess.run(words, capture_output=True, text=True, env=ENVIRONMENT)
    assert json.loads(again.stdout) == [result] and "2 are done" in again.stderr


def test_a_simulators_sources_are_the_modules_and_files_that_it_reads_and_not_its_log():
    Path("plant.log").touch()
    plan = make_plan({"ENV": "plant.py:Plant", "ENV_KWARGS": {"model": "model.xml", "log": "plant.log"}})
    sources = Sources(files_of_simulator(plan))
    assert {path.name for path in sources.digests} == {
        "plant.py",
        "costs.py",
        "simulators.py",
        "scale.txt",
        "model.xml",
    }
    Path("costs.py").write_text("FACTOR = 1")
    Path("scale.txt").write_text("2")
    assert [path.name for path in sources.changed()] == ["scale.txt"]


def test_the_users_parts_count_among_the_sources(monkeypatch):
    Path("net.py").write_text("def layers(x): return x")
    Path("law.py").write_text("def act(observation): return [0.0]")
    settings = {"ENV": "plant.py:Plant", "ACTOR_NETWORK": "net.py:layers", "CRITIC_NETWORK": [8]}
    (run,) = planned(monkeypatch, settings, ["CONTROLLER=[law.py:act]"])
    assert {"net.py", "law.py"} < {path.name for path in run.sources.digests}


def test_the_policy_that_is_asked_for_is_scored(monkeypatch):
    folder = Path("run")
    (folder / "policies").mkdir(parents=True)
    for name in ("best", "last"):
        (folder / "policies" / f"{name}.npz").write_text(name)
    monkeypatch.setattr(sweeping, "launch", lambda *_, **__: None)
    monkeypatch.setattr(sweeping, "evaluate", lambda file, *_, **__: {"mean": file.read_text()})
    packed = Pickled.of(({"ENV": "plant.py:Plant"}, None), "")
    best, last = (sweeping.SweepRun({}, 0, folder, packed, Sources([]), name, 2, None) for name in ("best", "last"))
    assert [run._train_and_score("")["mean"] for run in (best, last)] == ["best", "last"]
    (folder / "score.json").write_text(json.dumps({"mean": 1} | best._scoring()))
    assert best.scores() and not last.scores()


def test_an_installed_simulator_counts_and_the_libraries_that_it_uses_do_not(monkeypatch):
    package = Path("site-packages/vendor").resolve()
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("from vendor.model import make")
    (package / "model.py").write_text("import gymnasium\ndef make(): return gymnasium.make('Pendulum-v1')")
    monkeypatch.syspath_prepend(package.parent)
    assert set(files_of_simulator(make_plan({"ENV": "vendor:make"}))) == {package / "__init__.py", package / "model.py"}


def test_runs_of_another_simulator_or_another_object_are_not_reused(monkeypatch, capsys):
    def folders(vary=(), **kwargs):
        return [trial.folder for trial in planned(monkeypatch, {"ENV": "plant.py:Plant", "ENV_KWARGS": kwargs}, vary)]

    first = folders(["TAU=[0.1,0.2]"])
    Path("costs.py").write_text("FACTOR = 100")
    assert len({*first, *folders(["TAU=[0.1,0.2]"])}) == 4 and "costs.py changed" in capsys.readouterr().err
    assert folders(model=range(1)) != folders(model=range(2))
    assert main(["sweep", "ENV=plant.py:Plant", "--vary", "TAU=[0.1,7]"]) == 2
    assert main(["sweep", "ENV=plant.py:Plant", "--vary", "TAU=[0.1]", "--vary", "TAU=[0.2]"]) == 2


def planned(monkeypatch, settings, vary=()):
    started = []
    monkeypatch.setattr(Sweep, "_train", lambda self, trials, jobs: started.extend(trials) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Sweep(settings, {}, vary, Path("out"), 2).run(1, 1)
    return started


def test_runs_of_another_registration_are_not_reused(monkeypatch):
    def folder(gain):
        spec = gymnasium.envs.registration.EnvSpec("Swept-v0", "simulators:Tracking", kwargs={"gain": gain})
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
        return planned(monkeypatch, {"ENV": spec.id})[0].folder

    assert folder(1) == folder(1) != folder(5)


def test_a_constant_that_the_params_file_changes_reaches_the_runs_and_sets_them_apart(monkeypatch):
    Path("geared.py").write_text("import simulators\nGAIN = 1\ndef make(): return simulators.Tracking(GAIN)")
    module = import_file(Path("geared.py"))
    (before,) = planned(monkeypatch, {"ENV": "geared.py:make"})
    module.GAIN = 5
    (after,) = planned(monkeypatch, {"ENV": "geared.py:make"})
    assert before.folder != after.folder
    assert [name for state in after.packed.modules for name in state.changed_constants] == ["GAIN"]


def test_files_that_are_read_from_a_named_folder_count(tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("data")
    (elsewhere / "gain.txt").write_text("2")
    Path("filed.py").write_text(
        "import simulators\ndef make(folder): return simulators.Tracking(int(open(folder + '/gain.txt').read()))"
    )
    plan = make_plan({"ENV": "filed.py:make", "ENV_KWARGS": {"folder": str(elsewhere)}})
    assert elsewhere / "gain.txt" in files_of_simulator(plan)


def test_a_run_ends_saved_when_its_sweep_is_killed_and_an_edit_stops_the_sweep():
    settings = {"ENV": "plant.py:Plant", "ENV_KWARGS": {"pause": 0.01}, "LAUNCHER": "inline", "MEMORY": False}
    sweep = start("sweep", "--seeds=1", "--output=out", **settings)
    (table,) = wait_for(lambda: list(Path().glob("out/*/eval.csv")))
    family = psutil.Process(sweep.pid).children(recursive=True)
    sweep.kill()
    sweep.wait()
    wait_for(lambda: all(map(gone, family)), seconds=60)
    assert read_json(table.with_name("result.json"))["status"] == "interrupted"

    sweep = start("sweep", "--seeds=1", "--output=out", **settings)
    wait_for(lambda: "Sweeping" in Path("log").read_text())
    Path("costs.py").write_text("FACTOR = 100")
    assert sweep.wait(60) == 2 and "costs.py changed during the sweep" in Path("log").read_text()
    assert not table.with_name("score.json").exists()


def test_every_run_is_scored_on_episodes_of_one_length():
    settings = {"ENV": "simulators:Tank", "ENV_KWARGS": {"length": 99}, "MAX_EP_LENGTH": 3, "MAX_ENV_STEPS": 20}
    settings |= {"LAUNCHER": "inline", "MEMORY": False, "ENV_STEPS_PER_UPDATE": 100, "NUM_EPS_EVAL": 1}
    results = Sweep(settings, {}, ["ACTION_REPEAT=[1,4]"], Path("out"), 1).run(1, 2)
    assert [read_json(Path(result["runs"][0], "score.json"))["episode_steps"] for result in results] == [12, 3]


def test_a_setting_that_trips_the_plant_is_listed_last():
    def result(tau, mean, tripped):
        faults = {"violated": 0, "non_finite": 0, "tripped": tripped}
        return {"settings": {"TAU": tau}, "scores": [mean], "mean": mean, "ci95": None, **faults}

    header, best, last = in_words([result(0.1, -1, 0.5), result(0.2, -9, 0)]).splitlines()
    assert "Trip" in header and "Blow up" not in header and "TAU=0.2" in best and "50%" in last
