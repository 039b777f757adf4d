import dataclasses
import json
import shutil
import subprocess
import sys
from pathlib import Path

import control
import gymnasium
import numpy as np
import pytest
import scored
from helpers import ENVIRONMENT
from scored import (
    Lag,
    LinearLoop,
    Pi,
    Pid,
    Unseeded,
    UnseededInTurns,
    in_this_process,
    random_loop,
    return_of,
    save_idle_policy,
)

import d4pg
from d4pg.cli import main
from d4pg.control.signoff.margins import Performance, find_margins
from d4pg.control.signoff.scores import half_width
from d4pg.control.signoff.summary import with_interval
from d4pg.policy.stored import StoredPolicy

ON_LAG = {"ENV": Lag, "NUM_AGENTS": 1}
TRACKING = {"level": "target"}


@pytest.mark.parametrize(("freedom", "tabled"), [(1, 12.706), (2, 4.303), (3, 3.182), (9, 2.262), (99, 1.984)])
def test_students_t(freedom, tabled):
    samples = np.arange(freedom + 1.0)
    assert half_width(samples) == pytest.approx(tabled * samples.std(ddof=1) / np.sqrt(len(samples)), rel=0.001)


@pytest.mark.parametrize(
    ("mean", "width", "text"),
    [
        (-10.2096, 5.831, "-10.21 +/- 5.83"),
        (-1234.5, 210.4, "-1234 +/- 210"),
        (2.5, 0, "2.5 +/- 0"),
        (2.5, None, "2.5"),
    ],
)
def test_a_mean_has_the_digits_that_its_interval_allows(mean, width, text):
    assert with_interval({"mean": mean, "ci95": width}) == text


def test_margins_end_where_the_cost_doubles_or_the_loop_is_unsafe():
    def play(plant):
        return Performance(
            cost=1 / plant.get("actuator_gain", 1) + plant.get("dead_time", 0) / 11.5,
            safe=plant.get("actuator_gain", 1) < 3,
        )

    margins = find_margins(play, play({}), longest_dead_time=100)
    assert margins.gain == pytest.approx((0.5, 2.97), rel=0.015) and margins.dead_time == 11 and margins.are_ample
    widest = find_margins(lambda plant: play({}), play({}), 100)
    assert (widest.gain, widest.dead_time) == ((0.125, 8), 100)
    unsafe = find_margins(play, Performance(1, safe=False), 100)
    unsafe.fill_in(play)
    assert unsafe.gain is unsafe.dead_time is None and unsafe.by_gain[0.5].cost == 2


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        (["pi"], "Give ENV="),
        (["policy.npz", "--vary", "dead_time=3"], "as a list"),
        (["policy.npz", "--vary", "dead_time=[0.5]"], "whole number of steps"),
        (["policy.npz", "--vary", "size=[1]", "--vary", "size=[2]"], "twice"),
        (["policy.npz", "--vary", f"size={list(range(201))}"], "the limit is 200"),
        (["policy.npz", "TAU=0.1"], "cannot be set here"),
    ],
)
def test_bad_requests_are_refused(words, remedy, capsys):
    assert main(["evaluate", *words]) == 2 and remedy in capsys.readouterr().err


@pytest.mark.slow
def test_each_candidate_scores_what_it_scores_in_its_owners_loop(capsys):
    """The policy's repeat and rate limit would cripple the controller."""
    save_idle_policy(action_repeat=6, max_action_change=(0.01,))
    words = ["evaluate", "policy.npz", "--against", "scored:Pi", "--episodes", "5", "--seed", "3", "--json"]
    assert main([*words, "ENV=scored:Lag", "ENV_KWARGS={'size': 2}"]) == 0
    scores = json.loads(capsys.readouterr().out)
    ours, theirs = (np.array([return_of(each, seed, size=2) for seed in range(3, 8)]) for each in (scored.idle, Pi()))
    for found, returns in ((scores, ours), (scores["against"], theirs), (scores["difference"], ours - theirs)):
        expected = returns.mean(), 2.776 * returns.std(ddof=1) / np.sqrt(5)
        assert (found["mean"], found["ci95"]) == pytest.approx(expected, rel=1e-3)
    assert scores["action_change"] == 0 < scores["against"]["action_change"]


@in_this_process
def test_a_rival_policy_plays_as_long_whatever_its_repeat():
    slow = save_idle_policy("slow.npz", action_repeat=4)
    tracking = save_idle_policy(tracking=tuple(TRACKING.items()))
    scores = d4pg.evaluate(tracking, 2, against=slow, MAX_EP_LENGTH=12, **ON_LAG)
    assert scores.against.tracking.level.iae == pytest.approx(scores.tracking.level.iae)
    assert (scores.episode_steps, scores.against.episode_steps) == (12, 3)
    assert scores.difference.mean == pytest.approx(0, abs=1e-5) and scores.stable and scores.against.stable


@in_this_process
def test_an_episode_that_blows_up_never_wins(capsys):
    words = ["evaluate", save_idle_policy(), "--against", "scored:Pi", "--episodes", "3", "ENV=scored:Lag"]
    assert main([*words, "ENV_KWARGS={'blow_up_below': 0.01}", "NUM_AGENTS=1"]) == 0
    said = capsys.readouterr()
    assert "The policy fails: it blows up" in said.out and "3 of the policy's 3 episodes blew up" in said.err
    alone = d4pg.evaluate("policy.npz", 3, ENV_KWARGS={"blow_up_below": 0.01}, MAX_EP_LENGTH=30, **ON_LAG)
    assert alone.non_finite == 1
    assert alone.mean == pytest.approx(np.mean([return_of(scored.idle, seed) for seed in range(3)]))


@in_this_process
def test_a_controller_alone_gets_control_figures_limits_and_varied_plants():
    vary = {"actuator_gain": [1, 0], "size": [3]}
    scores = d4pg.evaluate(Pi, 4, vary=vary, TRACKING=TRACKING, LIMITS={"level": (None, 1.0)}, **ON_LAG)
    targets = np.array([Lag().reset(seed=seed)[0]["target"][0] for seed in range(4)])
    loop = control.feedback(pi_loop())
    response = np.array(control.step_response(loop, np.arange(30) * 2.0).outputs)
    figures = scores.tracking.level
    assert figures.overshoot.worst == pytest.approx(targets.max() * (response.max() - 1), rel=1e-4)
    assert figures.iae.mean == pytest.approx(targets.mean() * 2 * np.abs(1 - response).sum(), rel=1e-4)
    peaks = targets * response.max()
    assert 0 < np.mean(peaks > 1) < 1
    assert scores.limits.level == pytest.approx({"violated": np.mean(peaks > 1), "worst": peaks.max()}, rel=1e-4)
    assert [row.plant for row in scores.varied] == [{"actuator_gain": 1, "size": 3}, {"actuator_gain": 0, "size": 3}]
    assert [row.mean for row in scores.varied] == pytest.approx([3 * scores.mean, -90 * targets.mean()], rel=1e-4)


def pi_loop():
    """The open loop of `Pi` on `Lag`."""
    z = control.tf([1, 0], [1], dt=Lag.dt)
    return (scored.KP + scored.KI * z / (z - 1)) * (1 - scored.POLE) / (z - scored.POLE) / z**3


@in_this_process
def test_margins_agree_with_python_controls():
    margins = d4pg.evaluate(Pi, 1, margins=True, ENV_KWARGS={"length": 300}, **ON_LAG).margins
    loop, z = pi_loop(), control.tf([1, 0], [1], dt=Lag.dt)
    gain_margin, phase_margin, _, crossover = control.margin(loop.frequency_response(np.linspace(0.005, 0.5, 400)))
    delay_margin = np.radians(phase_margin) / crossover / Lag.dt
    # A doubled cost comes before instability.
    assert 0.6 * gain_margin < margins.gain[1] < gain_margin and 0.25 * delay_margin < margins.dead_time < delay_margin

    def cost(changed):
        return np.abs(1 - control.step_response(control.feedback(changed), np.arange(301) * Lag.dt).outputs[1:]).sum()

    (low, high), delay = margins.gain, margins.dead_time
    assert max(cost(low * loop), cost(high * loop), cost(loop / z**delay)) <= 2 * cost(loop)
    assert min(cost(low / 1.025 * loop), cost(high * 1.025 * loop), cost(loop / z ** (delay + 1))) > 2 * cost(loop)


def on_linear_loop(controller, plant, env=LinearLoop, **options):
    return d4pg.evaluate(controller, 1, ENV=env, ENV_KWARGS=plant, NUM_AGENTS=1, **options)


class Indifferent(LinearLoop):
    """Its cost says nothing of the loop, so that only instability can end a margin."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, -1.0, *rest


@in_this_process
@pytest.mark.parametrize("seed", range(4))
def test_margins_lie_inside_the_classical_ones_whatever_the_cost(seed):
    plant, controller = random_loop(np.random.default_rng(seed))
    margins = on_linear_loop(controller, plant | {"length": 100}, Indifferent, margins=True).margins
    assert max(controller.spectral_radius(plant, factor) for factor in np.geomspace(*margins.gain, 20)) < 1
    assert max(controller.spectral_radius(plant, 1, steps) for steps in range(margins.dead_time + 1)) < 1
    # Nor are they needlessly narrow.
    assert margins.gain[1] == 8 or controller.spectral_radius(plant, 1.25 * margins.gain[1]) > 1


@in_this_process
@pytest.mark.parametrize("seed", range(4, 12))
def test_an_unstable_loop_has_no_margins(seed):
    plant, tuned = random_loop(np.random.default_rng(seed))
    ultimate = next(factor for factor in np.geomspace(1, 100, 200) if tuned.spectral_radius(plant, factor) > 1)
    assert on_linear_loop(tuned, plant).stable is True
    for excess in (1.1, 4):
        scores = on_linear_loop(Pid(tuned.gain * ultimate * excess, tuned.integral), plant, margins=True)
        assert scores.stable is False and scores.margins == {"gain": None, "dead_time": None}
        assert "does not come to rest in the episode whose seed is" in scores.warnings[0]


@in_this_process
@pytest.mark.parametrize(
    ("plant", "controller", "stable"),
    [
        ({"wave": 15, "noise": 0.3}, Pid(2, 0.1), True),  # the valve swings, but because the load does
        ({"wave": 15}, Pid(8, 0.1), False),  # the load holds the loop's own swing to its beat
        ({"quantum": 0.5}, Pid(2, 0.1), True),
        ({"quantum": 1, "length": 60}, Pid(9, 0.1), False),  # the sensor is too coarse to see a small bump
        ({"noise": 3}, Pid(2, 0.1), True),
        ({}, Pid(0.1, 0.05), True),  # too slow to settle in an episode
        ({}, Pid(-0.2, 0.1), False),
        ({}, Pid(-2, 0.1), None),  # the valve soon sticks at a bound
    ],
)
def test_only_the_loops_own_movement_makes_it_unstable(plant, controller, stable):
    assert on_linear_loop(controller, plant).stable is stable


class Pair(gymnasium.Env):
    """Two loops side by side, of which the second has `rate` times the gain."""

    dt, tracking = 1.0, {0: 1, 2: 3}
    observation_space, action_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,)), gymnasium.spaces.Box(0, 100, (2,))

    def __init__(self, rate):
        self.loops = [LinearLoop(noise=0.1), LinearLoop(noise=0.1, rate=0.1 * rate)]

    def reset(self, *, seed=None, options=None):
        return np.concatenate([loop.reset(seed=seed)[0] for loop in self.loops]), {}

    def step(self, action):
        first, second = (loop.step([valve]) for loop, valve in zip(self.loops, action, strict=True))
        return np.r_[first[0], second[0]], first[1] + second[1], *first[2:]


@in_this_process
@pytest.mark.parametrize(("rate", "stable"), [(1, True), (3.5, False)])
def test_one_unstable_loop_of_two_is_found(rate, stable):
    assert on_linear_loop(lambda seen: 50 + 2 * (seen[1::2] - seen[::2]), {"rate": rate}, Pair).stable is stable


@in_this_process
def test_a_vector_environments_stability_is_tested():
    def vector():
        return gymnasium.vector.SyncVectorEnv([lambda: LinearLoop(noise=0.1)] * 2)

    assert d4pg.evaluate(Pid(2, 0.1), 1, ENV=vector, TRACKING={0: 1}, NUM_AGENTS=1).stable is True


@in_this_process
def test_a_loop_whose_noise_ignores_the_seed_has_no_margins():
    class Wild(LinearLoop):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=None if self._np_random else 7)

    scores = on_linear_loop(Pid(2, 0.1), {"noise": 0.1}, Wild, margins=True)
    assert scores.stable is scores.margins.gain is None and "stability could not be shown" in scores.warnings[0]


@in_this_process
def test_a_fast_oscillation_is_not_taken_for_noise_and_noise_is_not_taken_for_one():
    flow = {"pole": 0.1, "rate": 0.9, "delay": 0, "noise": 0.1}
    scores = on_linear_loop(Pid(0.5, 0.5), flow, vary={"actuator_gain": [5]})
    assert (scores.stable, scores.unsettled["0"]) == (True, 0) and scores.tracking["0"].settling_time.worst < 30
    (hot,) = scores.varied
    assert (hot.stable, hot.unsettled["0"]) == (False, 1) and hot.tracking["0"].overshoot.worst > 20


def heater(gain=1.0, noise=0.0):
    model = control.tf([gain], [900, 75, 1], inputs="valve", outputs="heat")
    return d4pg.Loop(model, 4, 1200, {"valve": (0, 100)}, {"heat": (30, 55)}, noise={"heat": noise})


@in_this_process
def test_a_loops_figures_are_those_of_its_true_output_and_a_weak_one_is_scored():
    vary = {"gain": [1, 0.25], "noise": [2]}
    scores = d4pg.evaluate(lambda seen: seen["heat_set_point"], 2, vary=vary, ENV=heater, NUM_AGENTS=1)
    noisy, weak = scores.varied
    assert noisy.tracking == scores.tracking and scores.unsettled.heat == 0
    assert weak.unsettled.heat == 1 and weak.tracking.heat.offset.mean > 20


@pytest.mark.slow
def test_a_margin_ends_where_the_simulator_crashes():
    scores = d4pg.evaluate(lambda seen: seen["target"] * 0.9, 3, margins=True, ENV=scored.Brittle, NUM_AGENTS=1)
    assert scores.margins.gain[1] == pytest.approx(1.4, rel=0.023)


@pytest.mark.slow
def test_the_user_is_told_what_makes_a_score_doubtful(capsys):
    settings = {"ENV": UnseededInTurns, "ENV_KWARGS": {"size": 100}, "MAX_EP_LENGTH": 3000, "NUM_AGENTS": 2}
    scores = d4pg.evaluate(save_idle_policy(), 40, **settings)
    said = capsys.readouterr().err
    for words in ("ends them itself after 30 steps", "ignores the seed", "far outside what it was in training"):
        assert words in said and words in "".join(scores.warnings)
    assert d4pg.evaluate("policy.npz", 4, MAX_EP_LENGTH=20, **ON_LAG).warnings == []
    plant = Unseeded(size=100)  # its targets, of which the first few went to trial episodes
    stream = [-30 * plant.reset()[0]["target"][0] for _ in range(200)]
    assert any(scores.mean == pytest.approx(np.mean(stream[start : start + 40])) for start in range(100))


@in_this_process
def test_the_user_is_told_of_a_set_point_that_was_constant_in_training():
    stored = StoredPolicy.read(save_idle_policy())
    stored.network.normalisers["vector"].mean[1], stored.network.normalisers["vector"].scale[1] = 0.5, 0
    stored.write(Path("policy.npz"))
    (warning,) = d4pg.evaluate("policy.npz", 1, **ON_LAG).warnings
    assert warning.startswith("target is") and "always 0.5 in training" in warning


@pytest.mark.slow
@in_this_process
def test_pi_is_scored_alone_with_the_published_keys(capsys):
    words = ["pi", "ENV=scored:Lag", f"TRACKING={TRACKING}", "LIMITS={'level': (None, 9)}", "NUM_AGENTS=1"]
    assert main(["evaluate", *words, "--episodes=1", "--margins", "--vary", "dead_time=[0,1]", "--json"]) == 0
    said = capsys.readouterr()
    scores, figures = json.loads(said.out), ("iae", "overshoot", "settling_time", "offset")
    keys = {name: set(figure) for name, figure in scores["tracking"]["level"].items()}
    assert keys == {name: {"mean", "worst"} for name in figures} and "from level to action_0: gain" in said.err
    assert set(scores["limits"]["level"]) == {"violated", "worst"} and set(scores["margins"]) == {"gain", "dead_time"}
    assert [row["dead_time"] for row in scores["varied"]] == [0, 1]
    assert scores["varied"][1]["mean"] < scores["varied"][0]["mean"] == scores["mean"]


@pytest.mark.slow
def test_a_policy_needs_a_simulator_that_is_there_and_fits(capsys):
    Path("old").mkdir()
    Path("old/moving.py").write_text("import scored\nclass Plant(scored.Lag): pass")
    stored = StoredPolicy.read(save_idle_policy(arguments={"length": 3}))
    dataclasses.replace(stored, env=f"{Path('old/moving.py').resolve()}:Plant").write(Path("policy.npz"))
    shutil.move("old", "new")
    assert main(["evaluate", "policy.npz"]) == 2 and "Give it as ENV=" in capsys.readouterr().err
    assert d4pg.evaluate("policy.npz", 1, ENV="new/moving.py:Plant").episode_steps == 3
    with pytest.raises(d4pg.Refusal, match="The policy takes"):
        d4pg.evaluate("policy.npz", 1, ENV="Pendulum-v1")
    with pytest.raises(d4pg.Refusal, match="same keys in the same order"):
        d4pg.evaluate("policy.npz", 1, ENV=scored.Reordered)


@pytest.mark.slow
def test_a_notebooks_class_trains_is_evaluated_and_is_exported():
    cell = (
        "import d4pg, simulators\nclass Plant(simulators.Tracking): pass\n"
        "result = d4pg.train(ENV=Plant, ALGO='PPO', MAX_ENV_STEPS=100, NUM_AGENTS=1)\n"
        "scores = d4pg.evaluate(result.run_dir, 2, against=lambda seen: seen)\n"
        "d4pg.export(result.run_dir, 'c', 'a.h')\nprint(isinstance(result, d4pg.Result), round(scores.against.mean, 4))"
    )
    result = subprocess.run([sys.executable, "-"], input=cell, env=ENVIRONMENT, capture_output=True, text=True)
    assert result.stdout.split()[-2:] in (["True", "0.0"], ["True", "-0.0"]) and Path("a.h").exists(), result.stderr


@pytest.mark.parametrize(("lowest", "highest", "are_ample"), [(0.7, 1.3, True), (0.7, 1.299, False), (0.701, 2, False)])
def test_margins_are_ample_from_exactly_30_percent(lowest, highest, are_ample):
    def play(plant):
        return Performance(1, safe=lowest <= plant.get("actuator_gain", 1) <= highest)

    assert find_margins(play, Performance(1, True), 8).are_ample == are_ample
