import time

import gymnasium
import numpy as np
import pytest
from helpers import Rig, finish, quick, raw_rollouts, rows
from simulators import Tank

import d4pg
from d4pg import Refusal
from d4pg.acting.jobs import Describe


def episodes_of(steps, env=Tank, **settings):
    return Rig(ENV=env, **settings).collect(steps, warm_up=True).episodes


def test_each_episode_has_a_gain_and_a_dead_time_of_its_own():
    ranges = {"actuator_gain": (0.5, 0.9), "dead_time": (0, 2)}
    rollout = Rig(raw_rollouts, ENV=Tank, RANDOMISE=ranges).collect(6 * 40, warm_up=True).experience
    moves = (rollout.next_observations["vector"] - rollout.observations["vector"]).reshape(40, 6)
    commands, dead_times = 10 * rollout.actions.reshape(40, 6), (moves == 0).sum(1)
    gains = moves[np.arange(40), dead_times] / commands[:, 0]
    assert set(dead_times) == {0, 1, 2} and 0.5 <= gains.min() < 0.6 and 0.8 < gains.max() <= 0.9
    for move, command, dead_time, gain in zip(moves, commands, dead_times, gains, strict=True):
        assert move[dead_time:] == pytest.approx(gain * command[: 6 - dead_time], abs=1e-2)


def test_arguments_follow_the_seed_and_are_whole_only_where_the_simulator_has_them_whole(capsys):
    settings = {"RANDOMISE": {"mass": (1, 2), "length": (2, 3)}, "REPRODUCIBLE": True, "NUM_AGENTS": 2}
    once, again, other = (episodes_of(30, index=index, **settings)[:10] for index in (0, 0, 1))
    masses = [episode.info["mass"] for episode in once]
    assert once == again != other and len(set(masses)) == 10 and 1 < min(masses) < max(masses) < 2
    assert {episode.steps for episode in once} == {2, 3}
    finish(Rig(ENV=Tank, **settings).agent.run(Describe(), None))
    assert "whole numbers for length" in capsys.readouterr().err


class Dear(Tank):
    def __init__(self, mass=1.0):
        super().__init__(mass, length=2)
        time.sleep(0.03)


class DearAtFirstReset(Tank):
    def __init__(self, mass=1.0):
        super().__init__(mass, length=2)

    def reset(self, *, seed=None, options=None):
        time.sleep(0 if hasattr(self, "level") else 0.03)
        return super().reset(seed=seed)


@pytest.mark.parametrize(("env", "reproducible"), [(Dear, False), (DearAtFirstReset, False), (Dear, True)])
def test_a_simulator_that_is_dear_to_make_keeps_its_arguments_for_a_while(env, reproducible):
    episodes = episodes_of(200, env, RANDOMISE={"mass": (1.0, 2.0)}, REPRODUCIBLE=reproducible)
    assert len(episodes) == 100 and len({episode.info["mass"] for episode in episodes}) <= 40


def test_a_dear_simulator_is_made_again_once_it_has_been_used_for_long_enough():
    rig = Rig(ENV=Dear, RANDOMISE={"mass": (1.0, 2.0)})
    before = rig.collect(2, warm_up=True).episodes[0].info["mass"]
    time.sleep(6 * rig.agent._simulators.seconds_to_make)
    assert rig.collect(2, warm_up=True).episodes[0].info["mass"] != before


def test_a_registered_id_takes_its_creators_arguments():
    rig = Rig(ENV="Pendulum-v1", RANDOMISE={"g": (3, 4)})
    rig.collect(1, warm_up=True)
    assert 3 < rig.agent._simulators.envs[0].env.unwrapped.g < 4


def tanks(mass=1.0):
    return gymnasium.vector.SyncVectorEnv([lambda: Tank(mass)] * 3)


def test_the_rows_of_a_vector_have_dead_times_of_their_own():
    rig = Rig(raw_rollouts, ENV=tanks, RANDOMISE={"dead_time": (0, 3)})
    rollout = rig.collect(3 * 7 * 10, warm_up=True).experience
    still = ((rollout.next_observations["vector"][..., 0] == 8) & rollout.valid).reshape(10, 7, 3).sum(1)
    assert set(still.ravel()) == {0, 1, 2, 3} and np.ptp(still, axis=1).any()


def widening(width=1):
    tank = Tank()
    tank.action_space = gymnasium.spaces.Box(-width, width, (1,))
    return tank


@pytest.mark.parametrize(
    ("env", "ranges", "words"),
    [
        (Tank, {"mas": (1, 2)}, "no argument 'mas'.*mass"),
        (Tank, {"dead_time": (0, 1.5)}, "whole number"),
        (Tank, {"actuator_gain": (-1, 1)}, "0 or more"),
        ("simulators:Choosing", {"dead_time": (0, 1)}, "needs continuous actions"),
        (tanks, {"mass": (1, 2)}, "for a vector"),
        (widening, {"width": (2, 3)}, "leave its spaces as they are"),
    ],
)
def test_what_cannot_be_drawn_is_refused_with_the_cause(env, ranges, words):
    with pytest.raises(Refusal, match=words):
        episodes_of(3, env, RANDOMISE=ranges)


@pytest.mark.slow
def test_a_resumed_run_draws_new_plants():
    settings = quick(ENV="simulators:Tank", RANDOMISE={"length": (2, 30)}, NUM_AGENTS=1, LAUNCHER="inline")
    settings["REPRODUCIBLE"] = True  # or one pause of a busy machine makes the simulator look slow to make

    def lengths(steps, **more):
        d4pg.train(**settings, RUN_DIR="run", MAX_ENV_STEPS=steps, **more)
        return [int(row["steps"]) for row in rows("run/episodes.csv")]

    first = lengths(90)
    resumed = lengths(180, RESUME=True)[len(first) :]
    assert len(set(first)) > 1 and len(set(resumed)) > 1 and resumed[:2] != first[:2]
    assert {float(row["episode_steps"]) for row in rows("run/eval.csv")} == {6}, "scores are of the nominal plant"
