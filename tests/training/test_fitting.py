"""What a run works out for itself: the pace, and what the machine holds."""

import resource
import subprocess
from pathlib import Path

import pytest
import simulators
from helpers import ENVIRONMENT, Rig, command, quick

import d4pg
from d4pg import machine
from d4pg.acting.jobs import Description
from d4pg.training import preparation
from d4pg.training.budget import Budget, Counters
from d4pg.training.plan import make_plan


@pytest.mark.parametrize(
    ("seconds", "busy", "given", "expected"),
    [
        (1e-4, 1e-4, {}, (1, 4000)),
        (0.05, 0.05, {}, (2, 4000)),
        (0.05, 0.05, {"MAX_SECONDS": 60}, (2, 239)),
        (0.004, 1e-4, {}, (8, 4000)),
        (0.05, 0.0, {"NUM_AGENTS": 3, "WARMUP_STEPS": 7}, (3, 7)),
    ],
)
def test_a_run_is_fitted_to_its_simulators_speed(seconds, busy, given, expected, monkeypatch):
    for module in ("preparation", "resolve"):
        monkeypatch.setattr(f"d4pg.training.{module}.available_cores", lambda: 2)
    monkeypatch.setattr("d4pg.training.memory.available_memory", lambda: 16e9)
    found = Description(Rig(**quick()).task, None, seconds, busy)
    s = preparation.fit_to_task(make_plan({"ENV": "simulators:Tracking", **given}), found, found).settings
    assert expected == (s.NUM_AGENTS, s.WARMUP_STEPS)
    assert s.ENV_STEPS_PER_UPDATE == 4, "whatever the speed"


@pytest.mark.parametrize(("steps", "progress"), [(1000, 1), (1150, 0.64375), (1300, 0.325), (2000, 0.5), (4000, 1)])
def test_the_schedules_of_an_extended_run_rejoin_those_of_its_new_budget_without_a_jump(steps, progress):
    counters = Counters(env_steps=1000)
    budget = Budget(make_plan(quick(MAX_ENV_STEPS=4000)).settings, counters, 0, progress=1.0)
    counters.env_steps = steps
    assert budget.progress() == pytest.approx(progress)


@pytest.mark.parametrize(
    ("files", "membership"),
    [
        ({"a/memory.max": "3000000", "a/b/memory.max": "max", "a/cpu.max": "100000 100000"}, "0::/a/b"),
        (
            {"memory/a/memory.limit_in_bytes": "3000000", "cpu,cpuacct/a/b/cpu.cfs_quota_us": "50000"}
            | {"cpu,cpuacct/a/b/cpu.cfs_period_us": "50000"},
            "5:memory:/a/b\n4:cpu,cpuacct:/a/b",
        ),
    ],
)
def test_nested_cgroups_of_both_versions_are_respected(files, membership, monkeypatch):
    for name, text in {**files, "membership": membership}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUPS", Path())
    monkeypatch.setattr(machine, "_MEMBERSHIP", Path("membership"))
    assert (machine.available_cores(), machine.available_memory()) == (1, 3_000_000)


class Wide:
    def __init__(self):
        import simulators
        from gymnasium.spaces import Box

        self.observation_space, self.action_space = Box(-1, 1, (20_000,)), simulators.Tracking.action_space

    def reset(self):
        return self.observation_space.sample()

    def step(self, action):
        return self.reset(), 0, False, False, {}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"BATCH_SIZE": 65536, "NUM_ATOMS": 2001}, "BATCH_SIZE, NUM_ATOMS"),
        ({"ENV": Wide, "FRAME_STACK": 64, "DENSE1_SIZE": 128, "BATCH_SIZE": 128}, "FRAME_STACK"),
        ({"NUM_AGENTS": 500, "LAUNCHER": "processes"}, "NUM_AGENTS=500"),
    ],
)
def test_sizes_that_do_not_fit_together_are_refused(settings, words, monkeypatch):
    monkeypatch.setattr("d4pg.training.memory.available_memory", lambda: 16e9)
    with pytest.raises(d4pg.Refusal, match=words):
        d4pg.train(**quick(LAUNCHER="inline") | settings)
    assert not Path("data").exists()


@pytest.mark.slow
def test_ulimit_is_respected():
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2)

    result = subprocess.run(command("train", **quick()), env=ENVIRONMENT, preexec_fn=limit, capture_output=True)
    assert result.returncode == 2 and b"ulimit -v" in result.stderr


def test_start_from_keeps_the_policys_limits_unless_others_are_given():
    start = {"ENV": "simulators:Tracking", "START_FROM": Rig(**quick(LIMITS={"miss": (None, 1)})).save()}
    assert dict(make_plan(start).settings.LIMITS) == {"miss": (None, 1)}
    assert dict(make_plan(start | {"LIMITS": {"miss": (None, 2)}}).settings.LIMITS) == {"miss": (None, 2)}


class Limited(simulators.Tracking):
    def __init__(self, most=1.0):
        super().__init__()
        self.limits = {"miss": (None, most)}


def test_a_run_with_given_and_declared_limits_resumes_and_a_tightened_one_is_named(no_learning, capsys):
    settings = quick(ENV=Limited, LAUNCHER="inline", MEMORY=False, MAX_ENV_STEPS=40)
    for steps in (40, 80):
        d4pg.train(**settings | {"MAX_ENV_STEPS": steps}, LIMITS={0: (-1, 1)}, RUN_DIR="run", RESUME=True)
    d4pg.train(**settings, ENV_KWARGS={"most": 0.5}, START_FROM="run")
    assert "(None, 1.0), but the simulator now declares (None, 0.5)" in capsys.readouterr().err
