"""What is found on the simulator before the networks are built. Only the last test trains."""

import os

import gymnasium
import numpy as np
import pytest
import simulators
from helpers import quick, read_json, rows

import d4pg
from d4pg.control.pi import TunePi
from d4pg.control.training import ProcessControl
from d4pg.policy.stored import StoredPolicy
from d4pg.training.budget import Counters
from d4pg.training.plan import make_plan
from d4pg.training.preparation import Preparation


class Heater(gymnasium.Env):
    """A lag behind two steps of dead time, which declares its loop and a limit."""

    observation_space, action_space = gymnasium.spaces.Box(-9, 9, (2,)), gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, gain=2.0):
        self.gain, self.tracking, self.limits = gain, {0: 1}, {0: (None, 1.5)}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.target, self.pipe, self.steps = 0.0, self.np_random.uniform(0.3, 1), [0.0, 0.0], 0
        return np.float32([self.level, self.target]), {}

    def step(self, action):
        self.pipe.append(float(action[0]))
        self.level, self.steps = self.level + 0.2 * (self.gain * self.pipe.pop(0) - self.level), self.steps + 1
        return np.float32([self.level, self.target]), -abs(self.level - self.target), False, self.steps >= 60, {}


class Alternating:
    def __init__(self):
        self.action = 0.05

    def __call__(self, observation):
        self.action = -self.action
        return [self.action]


def probed(**settings):
    control = ProcessControl()
    with Preparation(make_plan(quick(**{"LAUNCHER": "inline", **settings})), control, Counters(), bool) as preparation:
        preparation.describe()
        preparation.finish()
    preparation.pi = control.pi
    return preparation


def test_a_plain_task_gets_no_memory_no_loops_and_no_budget():
    found = probed(ENV="Pendulum-v1")
    s = found.plan.settings
    assert (s.MEMORY, s.TRACKING, s.MAX_TRAVEL, found.pi) == (False, None, None, None)


def test_the_budget_is_twice_the_controllers_travel_unless_it_is_given():
    settings = {"ENV": Heater, "CONTROLLER": Alternating, "MEMORY": False}
    assert pytest.approx(0.2, rel=0.02) == probed(**settings).plan.settings.MAX_TRAVEL
    assert probed(**settings, MAX_TRAVEL=0.7).plan.settings.MAX_TRAVEL == 0.7
    assert probed(**settings | {"CONTROLLER": lambda seen: [0.0]}).plan.settings.MAX_TRAVEL is None


@pytest.mark.slow
def test_a_declared_loop_gets_memory_and_twice_the_travel_of_a_tuned_pi(capsys):
    found = probed(ENV=Heater)
    s = found.plan.settings
    assert (dict(s.TRACKING), dict(s.LIMITS), s.MEMORY) == ({0: 1}, {0: (None, 1.5)}, True)
    assert pytest.approx(2 * found.pi.travel, rel=0.01) == s.MAX_TRAVEL > 0
    assert found.task.preprocessing.memory and "integral time" in capsys.readouterr().err


class UnlimitedHeater(Heater):
    """With this much dead time."""

    def __init__(self, dead_time=2):
        super().__init__()
        self.limits, self.dead_time = None, dead_time

    def reset(self, seed=None, options=None):
        first = super().reset(seed)
        self.pipe, self.steps = [0.0] * self.dead_time, -15 * self.dead_time  # which lengthens the episode
        return first


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "lowest", "highest"),
    [
        ({}, 0.95, 0.95),
        # No loop can answer sooner than its dead time, and a robust one takes about twice as long.
        ({"ENV_KWARGS": {"dead_time": 12}}, 1 - 1 / (2.5 * 13), 1 - 1 / (2.5 * 30)),
        ({"ENV_KWARGS": {"dead_time": 45}}, 0.99, 0.99),
        ({"DISCOUNT_RATE": 0.99}, 0.99, 0.99),
        ({"PRESET": "far-sighted"}, 0.999, 0.999),
        ({"ENV": Heater}, 0.99, 0.99),
    ],
)
def test_a_quick_loop_gets_a_shorter_horizon_unless_one_is_given_or_it_has_a_limit(given, lowest, highest):
    assert lowest <= probed(**{"ENV": UnlimitedHeater} | given).plan.settings.DISCOUNT_RATE <= highest


@pytest.mark.slow
def test_a_loop_starts_from_its_pi_resumes_so_and_gives_a_policy_that_stands_alone(no_learning):
    settings = quick(
        ENV=UnlimitedHeater, LAUNCHER="inline", RUN_DIR="run", RESUME=True, CONTROLLER=None, ENVS_PER_AGENT=2
    )
    for steps in (800, 900):
        d4pg.train(**settings, MAX_ENV_STEPS=steps)
        config = read_json("run/config.json")
        assert (config["CONTROLLER"], config["DISCOUNT_RATE"]) == ("pi", 0.95)
    assert all(float(row["return"]) > -20 for row in rows("run/episodes.csv")[:2]), "doing nothing costs about 40"
    assert d4pg.load_policy("run")([0.0, 0.0]) == 0
    assert probed(ENV=UnlimitedHeater, START_FROM="run").plan.settings.CONTROLLER is None


def test_another_algorithm_refuses_limits_that_are_given_and_not_those_that_are_declared(capsys):
    assert probed(algo="PPO", ENV=Heater, MEMORY=False, CONTROLLER=None).plan.settings.LIMITS is None
    assert "PPO does not learn to keep" in capsys.readouterr().err
    with pytest.raises(d4pg.Refusal, match="LIMITS is not supported with PPO"):
        make_plan(quick("PPO", LIMITS={0: (None, 1)}))


@pytest.mark.slow
def test_a_loop_that_cannot_be_tuned_is_refused_only_as_the_controller(capsys):
    settings = {"ENV": Heater, "ENV_KWARGS": {"gain": 0}, "MEMORY": False}
    assert probed(**settings).plan.settings.MAX_TRAVEL is None and "No PI could be tuned" in capsys.readouterr().err
    for given, words in ((settings, "(?i)actuator"), ({}, "Set TRACKING")):
        with pytest.raises(d4pg.Refusal, match=words):
            d4pg.train(**quick(**given, CONTROLLER="pi", LAUNCHER="inline"))
    assert not os.path.exists("data")


def test_a_simulator_that_keeps_failing_in_the_probe_goes_on_without_memory(capsys):
    found = probed(
        ENV=simulators.faulty, ENV_KWARGS={"faults": [(1, "step", 50, "raise")], "once": False}, NUM_AGENTS=1
    )
    assert found.plan.settings.MEMORY is False and "kept failing while MEMORY" in capsys.readouterr().err


@pytest.mark.slow
def test_a_correction_to_pi_is_trained_resumed_and_started_from_with_one_tuning(monkeypatch, request):
    settings = {"ENV": Heater, "LAUNCHER": "inline", "NUM_EPS_EVAL": 2}
    d4pg.train(**quick(**settings), CONTROLLER="pi", RESIDUAL=0.1, RUN_DIR="run", MAX_ENV_STEPS=300)
    config, pi, law = (
        read_json("run/config.json"),
        read_json("run/pi.json"),
        StoredPolicy.read("run").task.preprocessing,
    )
    assert config["MEMORY"] and list(law.pid.proportional) == pi["gains"]["proportional"]
    assert float(rows("run/eval.csv")[-1]["controller_return"]) > -8, "doing nothing costs about 40"

    monkeypatch.delattr(TunePi, "run")
    request.getfixturevalue("no_learning")
    d4pg.train(**settings, RUN_DIR="run", RESUME=True, MAX_ENV_STEPS=400, MAX_TRAVEL=None, MEMORY=None)
    d4pg.train(**settings, RUN_DIR="next", START_FROM="run", MAX_ENV_STEPS=20)
    assert read_json("run/config.json")["MAX_TRAVEL"] == config["MAX_TRAVEL"] and read_json("run/pi.json") == pi
    assert StoredPolicy.read("run/policies/last.npz").task.preprocessing == law
    assert StoredPolicy.read("next").task.preprocessing == law
