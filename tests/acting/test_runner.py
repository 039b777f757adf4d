"""The one rollout loop: scenarios, rivals, failures, limits and traces."""

import itertools

import gymnasium
import numpy as np
import pytest
from helpers import Rig, finish, raw_rollouts, simulators_of, source_of
from simulators import Tank

from d4pg import Refusal
from d4pg.acting.actors import ChoosingActor, ControllerActor
from d4pg.acting.evaluator import Evaluator, play, summarise
from d4pg.acting.jobs import Describe, Evaluate, LimitResult
from d4pg.control.training import Travel
from d4pg.envs.simulator import Scenario
from d4pg.policy.preprocessing import Preprocessing


def commanding(*flows):
    """An actor that asks the tank for these flows in turn."""
    cycle = itertools.cycle(flows)
    return ChoosingActor(lambda observations: np.full((len(observations), 1), next(cycle) / 10, np.float32))


def episode_of(actor, preprocessing=None, plant=None, **kwargs):
    simulators = simulators_of(Tank, preprocessing, **kwargs)
    (episode,) = finish(play(simulators, actor, [Scenario(0, plant or {})], traced=True))
    return episode


def halving():
    return lambda level: -level / 2


def test_a_rival_acts_at_every_simulator_step_whatever_holds_the_policy_back():
    held_back = Preprocessing(action_repeat=3, max_action_change=(0.1,), frame_stack=2)
    episode = episode_of(ControllerActor(halving), held_back)
    assert episode.trace.actions[:, 0] == pytest.approx([-4, -2, -1, -0.5, -0.25, -0.125])
    assert episode.total_reward == pytest.approx(-7.875) and episode.rewards == pytest.approx([-7, -0.875])
    assert episode.steps == 2 and episode.action_change == pytest.approx(0.3875), "all its travel, per policy step"


def test_a_trace_has_a_row_for_each_simulator_step():
    episode = episode_of(commanding(-1, 2), Preprocessing(action_repeat=3))
    trace = episode.trace
    assert trace.observations[:, 0] == pytest.approx([8, 7, 6, 5, 7, 9]) and trace.seconds == 0.5
    assert trace.actions[:, 0] == pytest.approx([-1, -1, -1, 2, 2, 2])
    assert trace.rewards == pytest.approx([-7, -6, -5, -7, -9, -11])
    assert trace.info["pump/heat"] == pytest.approx(2 * trace.actions[:, 0])
    assert episode.action_change == pytest.approx(0.3)


@pytest.mark.parametrize("step", [0, 1, 3])
def test_an_episode_that_turns_non_finite_is_a_failure_and_is_not_played_again(step):
    episode = episode_of(commanding(0), blows_up_at=step)
    assert episode.failed and episode.steps == step and len(episode.rewards) == max(0, step - 1)


def test_the_policy_and_a_controller_take_over_from_where_the_actuators_stand():
    episode = episode_of(commanding(10), Preprocessing(max_action_change=(1.0,)), position=-7)
    assert episode.trace.actions[:2, 0] == pytest.approx([-6, -5], abs=1e-4)

    class Holding:
        def reset(self, action=None):
            self.action = action

        def __call__(self, level):
            return self.action

    assert episode_of(ControllerActor(Holding), position=-7).trace.actions == pytest.approx(-7)


@pytest.mark.parametrize(
    ("plant", "position", "received"),
    [
        ({"actuator_gain": 1.5}, None, [1.5, 3, 10, 1.5, 3, 10]),
        ({"dead_time": 2}, None, [0, 0, 1, 2, 8, 1]),
        ({"actuator_gain": 0.5, "dead_time": 1}, 4, [4, 2.5, 3, 6, 2.5, 3]),
    ],
)
def test_gain_and_dead_time_lie_between_the_command_and_the_plant(plant, position, received):
    trace = episode_of(commanding(1, 2, 8), plant=plant, position=position).trace
    assert trace.info["flow"] == pytest.approx(received)
    assert trace.actions[:, 0] == pytest.approx([1, 2, 8, 1, 2, 8])


def test_plants_side_by_side_do_not_disturb_each_other():
    plants = [{"dead_time": 1, "length": 9}, {"length": 4}, {"dead_time": 3, "mass": 2.0}, {}]
    simulators = simulators_of(Tank)
    finish(simulators.grow(2))
    episodes = finish(play(simulators, ControllerActor(halving), [Scenario(0, plant) for plant in plants]))
    alone = [episode_of(ControllerActor(halving), plant=plant).total_reward for plant in plants]
    assert [episode.total_reward for episode in episodes] == alone and len(set(alone)) == 4


def test_the_evaluator_makes_a_simulator_again_only_for_other_arguments():
    made = []
    evaluator = Evaluator(source_of(Tank).with_controller(halving()), Preprocessing(), 0)
    for plant in ({}, {"dead_time": 1}, {"mass": 2.0}, {"mass": 2.0, "actuator_gain": 2}, {}):
        (episode,) = finish(evaluator.run(Evaluate((0,), plant=plant), None)).episodes
        assert episode.info["mass"] == plant.get("mass", 1)
        made.append(evaluator._simulators.envs[0])
    assert [env is before for before, env in itertools.pairwise(made)] == [True, False, True, False]


@pytest.mark.parametrize(
    ("plant", "words"),
    [
        ({"weight": 2}, "no argument 'weight'.* actuator_gain, dead_time, blows_up_at, length, mass"),
        ({"dead_time": 0.5}, "whole number of steps"),
        ({"dead_time": -1}, "whole number of steps"),
        ({"actuator_gain": "high"}, "factor"),
    ],
)
def test_a_plant_that_cannot_be_made_is_refused(plant, words):
    with pytest.raises(Refusal, match=words):
        episode_of(commanding(0), plant=plant)


def test_limits_are_measured_on_signals_and_on_info_within_a_repeat():
    limits = ((0, (5.5, 12.0)), ("flow", (None, 3.0)), ("pump/heat", (-9.0, 1.0)))
    episode = episode_of(ControllerActor(halving), Preprocessing(limits=limits, action_repeat=3), length=2)
    assert episode.limits == {
        "0": pytest.approx(LimitResult(True, 2, 3.5)),
        "flow": pytest.approx(LimitResult(False, -2, -5)),
        "pump/heat": pytest.approx(LimitResult(False, -8, -1)),
    }
    calm = episode_of(commanding(0), Preprocessing(limits=limits))
    summary = summarise([episode, calm, calm, calm])
    assert (summary["violated"], summary["limits/0/violated"], summary["limits/flow/violated"]) == (0.25, 0.25, 0)
    assert (summary["limits/0/worst"], summary["limits/flow/worst"]) == pytest.approx((2, 0))


@pytest.mark.parametrize("signal", ["wall", 1])
def test_a_limit_on_nothing_lists_what_there_is(signal):
    with pytest.raises(Refusal, match=r"indices 0 to 0, and this step's info has 'mass', 'flow'"):
        episode_of(commanding(0), Preprocessing(limits=((signal, (0.0, 1.0)),)))


def test_a_simulator_may_declare_its_limits_and_the_settings_win_on_the_same_signal():
    declaring = type("Declaring", (Tank,), {"limits": {"flow": (None, 3)}})
    assert simulators_of(declaring).task.preprocessing.limits == (("flow", (None, 3.0)),)
    given = (("flow", (0.0, 4.0)),)
    assert simulators_of(declaring, Preprocessing(limits=given)).task.preprocessing.limits == given
    assert simulators_of(type("Other", (Tank,), {"limits": (0, 1)})).task.preprocessing.limits is None


def test_a_rollout_carries_the_travel_and_the_worst_excess_of_each_step():
    rig = Rig(
        raw_rollouts, monitors=[Travel], ENV=Tank, ENV_KWARGS={"length": 8}, ACTION_REPEAT=2, LIMITS={0: (None, 9)}
    )
    first, second = (rig.collect(steps, warm_up=True).experience for steps in (3, 5))
    actions, travel, excess, before = (
        np.concatenate([read(first), read(second)]).ravel()
        for read in (
            lambda r: r.actions,
            lambda r: r.extras["travel"],
            lambda r: r.extras["excess"],
            lambda r: r.observations["vector"],
        )
    )
    assert travel == pytest.approx(np.abs(np.diff(actions, prepend=0)) * (np.arange(8) % 4 > 0))
    assert excess == pytest.approx(np.maximum(before + 10 * actions, before + 20 * actions) - 9, abs=1e-4)


def test_any_job_can_run_on_the_evaluators_simulators():
    class Levels:
        count = 3

        def run(self, simulators, network):
            yield from simulators.start(dict.fromkeys(range(3), Scenario(0)))
            return simulators.frames["vector"].ravel().tolist(), network

    assert finish(Evaluator(source_of(Tank), Preprocessing(), 0).run(Levels(), "weights")) == ([8, 8, 8], "weights")


def test_limits_add_to_those_that_the_simulator_declares():
    class Limited(Tank):
        limits = {"flow": (None, 5), "mass": (0, None)}  # noqa: RUF012

    task = simulators_of(Limited, Preprocessing(limits=(("mass", (1.0, 2.0)), (0, (None, 9.0))))).task
    assert dict(task.preprocessing.limits) == {"flow": (None, 5), "mass": (1, 2), 0: (None, 9)}


def test_an_argument_that_dead_time_hides_is_named(capsys):
    simulators = simulators_of(lambda dead_time=20.0: Tank())
    finish(play(simulators, commanding(1), [Scenario(0, {"dead_time": 1})]))
    assert "on top of the simulator's own argument" in capsys.readouterr().err


def test_a_range_that_the_simulator_cannot_take_is_refused_before_training():
    def tank(mass=1.0):
        if mass < 0.501:
            raise Refusal("It is too light.")
        return Tank(mass)

    rig = Rig(ENV=tank, RANDOMISE={"mass": (0.5, 2.0)})
    with pytest.raises(Refusal, match=r"cannot be varied to \{'mass': 0.5\}. It is too light"):
        finish(rig.agent.run(Describe(), None))


class Overheating(gymnasium.Env):
    """Full power trips it after 7 steps, while its error is still falling."""

    observation_space, action_space = gymnasium.spaces.Box(-9, 9, (2,)), gymnasium.spaces.Box(0, 2, (1,))
    max_episode_steps = 50

    def __init__(self, set_point=1.0):
        self.set_point = set_point

    def reset(self, *, seed=None, options=None):
        self.charge = self.wall = 0.0
        return np.float32([0, self.set_point]), {}

    def step(self, action):
        self.charge, self.wall = self.charge + (action[0] - self.charge) / 40, self.wall + (action[0] - self.wall) / 5
        return np.float32([self.charge, self.set_point]), -abs(self.set_point - self.charge), self.wall > 1.5, False, {}


@pytest.mark.parametrize(
    ("preprocessing", "set_point", "tripped"),
    [
        (Preprocessing(tracking=((0, 1),)), 1.0, True),
        (Preprocessing(), 1.0, False),  # it may have reached a goal
        (Preprocessing(action_repeat=6), -1.0, True),  # the last policy step is short, and so costs less
    ],
)
def test_a_trip_is_found_while_the_error_falls_and_under_action_repeat(preprocessing, set_point, tripped):
    simulators = simulators_of(Overheating, preprocessing, set_point=set_point)
    (episode,) = finish(play(simulators, ControllerActor(lambda: lambda observation: [2.0]), [Scenario(0)]))
    assert (episode.ending, episode.tripped) == ("terminated", tripped)
