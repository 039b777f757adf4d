from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from helpers import quick, read_json, rows
from simulators import Tripping

import d4pg
from d4pg.acting.actors import ControllerActor
from d4pg.acting.evaluator import finish, play
from d4pg.acting.jobs import Episode
from d4pg.acting.measures import chatter
from d4pg.config.settings import Settings
from d4pg.control.training import ProcessControl
from d4pg.envs.simulator import Scenario
from d4pg.envs.source import EnvSource
from d4pg.policy.preprocessing import Preprocessing
from d4pg.policy.stored import StoredPolicy
from d4pg.training.outcome import CHECKS_OF_CHOICES, History, findings
from d4pg.training.ranking import runaway_share, score
from utils.benchmarks import loop_plants
from utils.benchmarks.linear_plants import Balance, Tanks

STEPS = np.arange(100)
UNTRAINED = np.array([-6.0, -28, -21, -8, -16, -2, -1, -7, -16, -3])  # some starts are far harder than others
TRAINED = UNTRAINED / 4
# Each pair restates the same rewards.
restated = pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e-3, 0), (1, 3000), (50, -1e6)])


def plan_with(budget=None, best_by=None):
    return SimpleNamespace(settings=Settings(MAX_TRAVEL=budget, BEST_BY=best_by))


def rank(row, best_by, travel_budget=None):
    return ProcessControl().ranking(plan_with(travel_budget, best_by)).rank(row)


def kinds(
    unit=1,
    offset=0,
    before=UNTRAINED,
    best=TRAINED,
    last=None,
    training=(),
    error=0,
    columns=None,
    budget=None,
    **evidence,
):
    """The findings of a run whose returns rise from `before` to `best`, and whose critic is off by `error`."""
    before, best, last, training = (
        unit * np.array(each) + offset for each in (before, best, best if last is None else last, training)
    )
    table = [
        {"mean_return": each.mean(), "std_return": each.std(), "realised_value": each.mean()}
        | {"predicted_value": each.mean() + unit * error, **(columns or {})}
        for each in (before, best, best, best, last)
    ]
    known = History(list(before), list(best), training_returns=list(training), **evidence)
    return [
        finding["kind"]
        for finding in findings(table, known, ProcessControl().checks(plan_with(budget)) | CHECKS_OF_CHOICES)
    ]


@restated
@pytest.mark.parametrize(
    ("expected", "run"),
    [
        ([], {}),
        ([], {"best": UNTRAINED + np.r_[-0.01, -0.01, -0.01, 3, 4, 2, 1, 3, 4, 2]}),  # little to gain on easy starts
        ([], {"training": [*TRAINED - 1] * 5}),
        (["no_progress"], {"best": UNTRAINED + np.resize([5, -4], 10)}),
        (["no_progress"], {"before": [-9] * 10, "best": [-8.99] * 10, "training": [-12, -9] * 5}),
        (["greedy_stuck", "no_progress"], {"before": [-100] * 3, "best": [-100] * 3, "training": [-4, -18] * 25}),
        (["last_below_best"], {"last": UNTRAINED}),
        (["overestimation"], {"error": 30}),
    ],
)
def test_findings_about_returns_do_not_depend_on_the_rewards_unit_or_offset(unit, offset, expected, run):
    assert kinds(unit, offset, **run) == expected


@pytest.mark.parametrize(
    ("expected", "run"),
    [
        (["below_controller"], {"controllers_return": -1.0}),
        ([], {"controllers_return": -5.0}),
        (["limits_broken"], {"best_row": {"violated": 0.1}}),
        (["runaway"], {"columns": {"runaway": 0.1}}),
        (["ends_early"], {"columns": {"tripped": 0.8}}),
        (["saturation"], {"columns": {"saturated": 0.95}}),
        (["outliers"], {"outliers": 2}),
        (["chatter"], {"columns": {"action_change": 0.018}, "budget": 0.004}),
        ([], {"columns": {"action_change": 0.21, "chatter": 0.1}, "budget": 0.2}),
    ],
)
def test_each_finding_fires_on_its_own_evidence(expected, run):
    assert kinds(**run) == expected


def played(env, controller, episodes=10, **arguments):
    simulators = EnvSource.pack("tests:plant", env, arguments, controller).make(Preprocessing())
    return finish(play(simulators, ControllerActor(), [Scenario(seed) for seed in range(episodes)]))


def kinds_after(*stages):
    """The findings of a run whose evaluations played these episodes, the first of them with the untrained policy."""
    longest = max(episode.steps for stage in stages for episode in stage)
    table = [score(stage, longest) for stage in stages]
    untrained, *others = ([episode.total_reward for episode in stage] for stage in stages)
    return [finding["kind"] for finding in findings(table, History(untrained, max(others, key=np.mean)), {})]


class NervousPi:
    """A PI that suits both loops below, and adds a wobble of `size` to the valve."""

    def __init__(self, size=0.0, period=None):
        self.size, self.period = size, period

    def reset(self, action):
        self.integral, self.steps, self.rng = action[0], 0, np.random.default_rng(0)

    def __call__(self, observation):
        measurement, set_point = (value[0] for value in observation.values())
        self.integral, self.steps = self.integral + 0.04 * (set_point - measurement), self.steps + 1
        wobble = np.sin(2 * np.pi * self.steps / self.period) if self.period else self.rng.normal()
        return [self.integral + 0.5 * (set_point - measurement) + self.size * wobble]


@pytest.mark.parametrize("loop", [loop_plants.heater, loop_plants.delay_dominant])  # the second follows every wobble
@pytest.mark.parametrize("period", [None, 4, 12])
def test_chatter_is_found_at_nine_times_a_pis_travel_with_no_budget(loop, period):
    calm, trial = (score(played(loop, NervousPi(size, period), 2), 100) for size in (0, 5))
    size = 5 * 9 * calm["action_change"] / trial["action_change"]
    nervous = score(played(loop, NervousPi(size, period), 2), 100)
    assert 8 < nervous["action_change"] / calm["action_change"] < 10
    assert [kinds(columns={"chatter": row["chatter"]}) for row in (calm, nervous)] == [[], ["chatter"]]


def test_a_gait_is_not_chatter():
    joints = np.sin(STEPS[:, None] * 0.7 + np.arange(4))
    assert chatter(joints, np.c_[3 * joints, STEPS, STEPS % 20 < 10]) == 0


def test_following_a_jumpy_set_point_is_not_chatter():
    targets = np.random.default_rng(0).uniform(-1, 1, (100, 1))
    assert chatter(targets, 300 + 5 * targets) == 0 < chatter(targets, STEPS[:, None] * 1.0)


@restated
@pytest.mark.parametrize(
    ("costs", "share"),
    [
        (1.1**STEPS, 1),
        (np.minimum(2.0**STEPS, 5000), 1),  # until the plant hits its stops
        (np.where(STEPS > 20, 1.1**STEPS, 0), 1),  # from rest
        (0.9**STEPS, 0),
        (1 + STEPS / 50, 0),
        (np.where(STEPS > 85, 1000, 0.9**STEPS), 0),  # a late disturbance
        (np.where(STEPS > 85, 1000, 0), 0),
        (np.where(STEPS > 50, 1e4 * 0.97**STEPS, 1), 0),  # a slow recovery
    ],
)
def test_a_runaway_is_told_from_a_disturbance(unit, offset, costs, share):
    episodes = [Episode(100, ending="time_limit", rewards=offset - unit * size * costs) for size in (1, 2)]
    assert runaway_share(episodes) == share


def test_one_lucky_start_does_not_make_a_bounded_cost_a_runaway():
    env, rng = gymnasium.make("Pendulum-v1"), np.random.default_rng(0)
    for seed in range(60):
        gains, (seen, _), rewards = rng.normal(size=3), env.reset(seed=seed, options={"x_init": 0.3}), []
        for _ in range(200):
            seen, reward, *_ = env.step([gains @ seen])
            rewards.append(reward)
        assert runaway_share([Episode(200, ending="time_limit", rewards=np.array(rewards))]) == 0
    assert runaway_share([Episode(100, ending="time_limit", rewards=-(1.1**STEPS))]) == 1


class Levitator(Balance):
    """A ball under a magnet, which falls or sticks unless it is held."""

    a, b = ((0, 1), (400, 0)), ((0,), (-20,))
    seconds, action_cost, most_action, stops, steps = 0.005, 1e-4, 1.0, np.inf, 100
    state_costs, start = (1, 0), (0.005, 0.02)


def test_a_last_policy_that_lets_go_of_an_unstable_plant_is_a_runaway():
    idle, held = played(Levitator, lambda seen: [0.0]), played(Levitator, Levitator().lqr)
    assert kinds_after(idle, held, held) == []
    assert kinds_after(idle, held, idle) == ["runaway", "last_below_best"]
    assert kinds_after(idle, held, held[:-1] + idle[-1:]) == ["runaway", "last_below_best"]
    assert [finding["kind"] for finding in findings([], History(last_blew_up=True), {})] == ["runaway"]


def test_a_rare_bonus_does_not_hide_a_runaway():
    episodes = [Episode(100, ending="time_limit", rewards=-(1.1**STEPS)) for _ in range(10)]
    episodes[0].rewards[3] = 5000
    assert runaway_share(episodes) == 1


@pytest.mark.parametrize("offset", [0, 100])
def test_the_optimum_of_a_plant_that_settles_by_itself_has_no_findings(offset):
    idle, best = (played(Tanks, law, reward_offset=offset) for law in (lambda seen: [0.0, 0.0], Tanks().lqr))
    assert kinds_after(idle, best) == [] and kinds_after(idle, idle) == ["no_progress"]


class Fused(Tripping):
    """Its fuse can blow at the first step, and it declares no time limit."""

    def step(self, action):
        self.steps += 1
        return super().step(action)


def test_a_policy_that_always_trips_at_once_ends_early():
    assert "ends_early" in kinds_after(played(Fused, lambda seen: [0.0]), played(Fused, lambda seen: [1.0]))


def test_tripping_at_the_first_step_ends_early_unless_every_episode_has_one_step():
    episodes = [Episode(1, -3.0, "terminated", tripped=False)] * 4
    assert kinds(columns={"tripped": score(episodes, longest_episode=40)["tripped"]}) == ["ends_early"]
    assert score(episodes, longest_episode=1)["tripped"] == 0


def test_the_best_policy_keeps_the_limits_then_the_travel_budget_and_then_earns_most():
    best_first = [
        {"mean_return": -50, "action_change": 0.09},
        {"mean_return": -60, "action_change": 0.01},
        {"mean_return": -40, "action_change": 0.11},
        {"mean_return": -30, "action_change": 0.5},
        {"mean_return": -20, "tripped": 1.0},
        {"mean_return": -10, "non_finite_episodes": 1},
        {"mean_return": -5, "violated": 0.1},
        {"mean_return": -1, "violated": 0.2},
    ]
    assert sorted(best_first, key=lambda row: rank(row, None, travel_budget=0.1), reverse=True) == best_first
    assert max(best_first, key=lambda row: rank(row, None)) == best_first[3]
    assert max(best_first, key=lambda row: rank(row, "mean_return", 0.1)) == best_first[4]


@pytest.mark.slow
def test_a_run_states_its_findings_and_picks_its_best_policy_by_best_by(capsys):
    settings = quick(LAUNCHER="inline", RUN_DIR="run", EVAL_EVERY=400, MAX_ENV_STEPS=1200, REPRODUCIBLE=True)
    result = d4pg.train(**settings, BEST_BY="-mean_return", CONTROLLER="numpy:array")
    worst = min(rows("run/eval.csv"), key=lambda row: float(row["mean_return"]))
    assert StoredPolicy.read(Path("run")).origin["updates"] == int(worst["updates"])
    said = capsys.readouterr().err
    assert "below_controller" in [finding["kind"] for finding in result.findings]
    assert read_json("run/result.json")["findings"] == result.findings
    assert all(finding["text"] in said for finding in result.findings)
    with pytest.raises(d4pg.Refusal, match="Did you mean mean_return"):
        d4pg.train(**settings | {"RUN_DIR": "other"}, BEST_BY="mean_retrun")
