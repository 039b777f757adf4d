"""Ray only ever starts inside the sandbox's namespaces, which have no route out."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import TESTS, command, gone, python, quick, read_json, rows, wait_for

from utils import ray_sandbox

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]

STARTED = []
PLANT = """
import os, time
import gymnasium, simulators
from beside import PAUSE

def make():
    assert sorted(name for name in os.listdir() if name in ("data", ".venv", "run")) == []
    return gymnasium.wrappers.TransformReward(simulators.Tracking(), lambda r: time.sleep(PAUSE) or r)
"""
PARTS = """
class Still:
    def __init__(self, rng):
        print("exploring with a part of my own")

    def explore(self, actions, progress):
        return actions
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "plant.py").write_text(PLANT)
    (folder / "beside.py").write_text("PAUSE = 0.002")
    (folder / "parts.py").write_text(PARTS)
    (folder / "simulators.py").write_text((TESTS / "simulators.py").read_text())
    for name in ("data", ".venv"):
        (folder / name).mkdir()
        (folder / name / "file").write_text("stays here")
    return folder


@pytest.fixture(scope="module")
def cluster(project):
    if reason := ray_sandbox.unavailable():
        (pytest.fail if os.environ.get("D4PG_REQUIRE_NAMESPACES") else pytest.skip)(reason)
    with ray_sandbox.Cluster() as made:
        made.environment |= {"RAY_health_check_period_ms": "1000", "RAY_health_check_timeout_ms": "3000"}
        made.environment["RAY_worker_niceness"] = "0"  # at Ray's 15, other tests starve the actors
        made.add_node(1)
        for _ in range(2):
            made.add_node(2, hidden=project)
        yield made


@pytest.fixture(autouse=True)
def no_run_outlives_its_test():
    """Or its actors would hold the cluster's processors during the next."""
    yield
    while STARTED:
        if (process := STARTED.pop()).poll() is None:
            for child in psutil.Process(process.pid).children():
                child.kill()
            process.wait()


def train(cluster, project, environment=None, **settings):
    words = command("train", **{"LAUNCHER": "ray", "RAY_ADDRESS": cluster.address, **settings})
    with open("log", "w") as log:
        environment = cluster.environment | (environment or {})
        inside = cluster.head.command(*words, cwd=project)
        STARTED.append(subprocess.Popen(inside, env=environment, stdout=log, stderr=log))
    return STARTED[-1]


def actors(node):
    found = []
    for process in node.processes():
        with contextlib.suppress(psutil.Error):
            found += [process] if "".join(process.cmdline()).startswith("ray::Host") else []
    return found


def test_the_sandbox_has_no_route_out(cluster):
    for node in cluster.nodes:
        routes = subprocess.check_output(node.command("ip", "route"), text=True).splitlines()
        assert [route.split()[0] for route in routes] == ["10.77.0.0/24"]


def test_the_contract(cluster):
    words = cluster.head.command(sys.executable, TESTS / "contract.py", cluster.address)
    result = subprocess.run(words, env=cluster.environment, capture_output=True, text=True, timeout=200)
    assert "kept" in result.stdout, result.stderr


@pytest.mark.parametrize(
    ("environment", "settings", "words"),
    [
        ({}, {"RAY_ADDRESS": "local"}, "host:port"),
        ({"RAY_ADDRESS": "local"}, {"RAY_ADDRESS": None}, "host:port"),
        ({"RAY_AUTH_TOKEN": "wrong"}, {}, "Token authentication failed"),
    ],
)
def test_refusals(cluster, project, environment, settings, words):
    assert train(cluster, project, environment, ENV="Pendulum-v1", **settings).wait(120) == 2
    assert words in Path("log").read_text() and "Traceback" not in Path("log").read_text()


def test_an_address_with_no_cluster_is_refused(cluster):
    Path("hasty.py").write_text(
        "import d4pg.cli, d4pg.runtime.cluster\nd4pg.runtime.cluster._CONNECT_SECONDS = 2\nd4pg.cli.run()"
    )
    words = ["train", "ENV=Pendulum-v1", "LAUNCHER=ray", "RAY_ADDRESS=10.77.0.1:7"]
    inside = cluster.head.command(sys.executable, "hasty.py", *words, cwd=Path.cwd())
    result = subprocess.run(inside, env=cluster.environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 2 and "no Ray cluster at RAY_ADDRESS=10.77.0.1:7" in result.stderr


def test_another_package_version_is_refused(cluster):
    Path("other.py").write_text("import d4pg.cli\nd4pg.__version__ = '0.0.1'\nd4pg.cli.run()")
    words = ["train", "ENV=Pendulum-v1", "LAUNCHER=ray", f"RAY_ADDRESS={cluster.address}"]
    inside = cluster.head.command(sys.executable, "other.py", *words, cwd=Path.cwd())
    result = subprocess.run(inside, env=cluster.environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 2 and "version differs between nodes: d4pg is 0.0.1 here" in result.stderr


def test_a_missing_extra_is_refused():
    result = python(
        "import sys; sys.modules['ray'] = None\n"
        "from d4pg.cli import run\n"
        "run(['train', 'ENV=Pendulum-v1', 'LAUNCHER=ray'])"
    )
    assert result.returncode == 2 and 'pip install ".[ray]"' in result.stderr


def test_actors_get_ranges_and_parts_and_end_when_the_main_process_is_killed(cluster, project):
    run, ranges = Path("run").resolve(), {"length": (2, 30), "dead_time": (0, 2)}
    settings = quick(ENV="simulators:Tank", RANDOMISE=ranges, EXPLORATION="parts.py:Still", NUM_AGENTS=2)
    process = train(cluster, project, **settings, RUN_DIR=str(run))
    wait_for(lambda: "a part of my own" in Path("log").read_text() or process.poll())
    wait_for(lambda: len({row["steps"] for row in rows(run / "episodes.csv")}) > 5 or process.poll())
    workers = [actor for node in cluster.nodes for actor in actors(node)]
    assert len(workers) == 3, Path("log").read_text()
    psutil.Process(process.pid).children()[0].kill()
    process.wait(60)
    wait_for(lambda: all(map(gone, workers)))


def test_a_task_is_learnt_although_one_node_is_killed_and_one_cut_off(cluster, project):
    run = project / "run"
    settings = quick(ENV="plant.py:make", NUM_AGENTS=4, AGENT_TIMEOUT=10, EVAL_EVERY=500)
    process = train(cluster, project, **settings, RUN_DIR=str(run))

    def goes_on():
        steps = int(([{"env_steps": 0}, *rows(run / "episodes.csv")])[-1]["env_steps"])
        wait_for(
            lambda: process.poll() or any(int(row["env_steps"]) > steps + 700 for row in rows(run / "episodes.csv"))
        )
        assert process.poll() is None, Path("log").read_text()

    goes_on()
    assert all(actors(node) for node in cluster.nodes[1:]), "agents spread across nodes"
    for actor in (actor for node in cluster.nodes for actor in actors(node)):
        assert "tensorflow" not in Path(f"/proc/{actor.pid}/maps").read_text()
    cluster.nodes[1].kill()
    goes_on()
    cluster.cut_off(cluster.nodes[2])
    goes_on()
    newcomer = cluster.add_node(3, hidden=project)
    wait_for(lambda: len(actors(newcomer)) >= 3)
    before = len(rows(run / "eval.csv"))
    wait_for(lambda: any(float(row["mean_return"]) > -1 for row in rows(run / "eval.csv")[before:]))  # untrained: -3
    psutil.Process(process.pid).children()[0].send_signal(signal.SIGTERM)  # which Ray's native code would take
    assert process.wait(60) == 143
    assert read_json(run / "result.json")["agent_restarts"] >= 3
