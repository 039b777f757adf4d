import random
from fractions import Fraction
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import Stepper, cli, python, simulator_of, skip_without_its_extra, source_of
from simulators import Scripted, Tracking

from d4pg import Refusal
from d4pg.envs import naming
from d4pg.envs.simulator import UNDECLARED_LIMIT, numbers_in
from d4pg.envs.snake import Snake
from d4pg.policy.preprocessing import Preprocessing

NOTHING = np.zeros(1, np.float32)


def ending(simulator):
    simulator.reset(0)
    for count in range(1, 20_000):
        step = simulator.step(NOTHING)
        if step.terminated or step.truncated:
            return count, "terminated" if step.terminated else "cut"


class OldGym:
    observation_space, action_space = Tracking.observation_space, Tracking.action_space

    def __init__(self, info):
        self.info = info

    def seed(self, seed):
        self.rng = np.random.default_rng(seed)

    def reset(self):
        self.steps = 0
        return self.rng.random(1)

    def step(self, action):
        self.steps += 1
        return [0], 1, self.steps == 3, self.info if self.steps == 3 else {}


class OldWrapper:
    def get_state_bounds(self):
        return [-1, -1], [1, 1]

    def get_action_bounds(self):
        return [-2.0], [2.0]

    def set_random_seed(self, seed):
        self.seed_given = seed

    def reset(self):
        return [self.seed_given, 0]

    def step(self, action):
        return [0, 0], -50.0, True

    def normalise_reward(self, reward):
        return reward / 100


def test_the_old_gym_api():
    assert ending(simulator_of(OldGym, info={})) == (3, "terminated")
    assert ending(simulator_of(OldGym, info={"TimeLimit.truncated": True})) == (3, "cut")
    simulator = simulator_of(OldGym, info={})
    assert simulator.reset(1) == simulator.reset(1) != simulator.reset(2)


def test_the_wrappers_of_older_scripts():
    simulator = simulator_of(OldWrapper)
    assert simulator.reset(7)["vector"].tolist() == [7, 0]
    step = simulator.step(NOTHING)
    assert (step.reward, step.learning_reward, step.terminated) == (-50, -0.5, True)
    assert simulator.task.reward_gain == 0.01 and simulator.task.action_space.high == (2,)


@pytest.mark.slow
def test_the_real_gym_package():
    Path("old.py").write_text(
        "import gym\n"
        "def make(): return gym.make('Pendulum-v1', disable_env_checker=True)\n"
        "gym.register('Mine-v0', 'gym.envs.classic_control:PendulumEnv', max_episode_steps=50)\n"
    )
    assert "of 200 steps on average; 0 terminated" in cli("check", ENV="old:make").stdout
    assert "of 50 steps on average; 0 terminated" in cli("check", ENV="old:Mine-v0").stdout


@pytest.mark.parametrize("reward", [2, 2.0, np.float32(2), np.int64(2), np.array([2.0]), [2]])
def test_rewards_in_any_form(reward):
    simulator = simulator_of(Scripted, reward=reward)
    simulator.reset(0)
    assert simulator.step(NOTHING).reward == 2


@pytest.mark.parametrize("reward", [np.zeros(2), None, "1"])
def test_what_is_not_one_number_is_refused(reward):
    with pytest.raises(Refusal, match="Return one number"):
        ending(simulator_of(Scripted, reward=reward))


def test_time_limits():
    assert ending(simulator_of(Scripted)) == (UNDECLARED_LIMIT, "cut")
    assert ending(simulator_of("Pendulum-v1")) == (200, "cut")
    assert ending(simulator_of("Pendulum-v1", Preprocessing(max_episode_steps=7))) == (7, "cut")


def test_a_repeated_action_sums_its_rewards_and_stops_at_the_end():
    simulator = simulator_of("simulators:Counting", Preprocessing(action_repeat=3))
    simulator.reset(0)
    assert [simulator.step(NOTHING)[1::3] for _ in range(3)] == [(6, False), (15, False), (7, True)]


def test_the_global_generators_are_seeded():
    class Global(Scripted):
        def reset(self):
            return [np.random.rand() + random.random()]

    simulator = simulator_of(Global)
    assert simulator.reset(1) == simulator.reset(1) != simulator.reset(2)


def test_numbers_in_info():
    info = {"a": np.float32(1), "is_success": np.True_, "b": {"c": 2}, "text": "x", "many": np.ones(3), "bad": np.nan}
    info |= {"huge": 10**400, "share": Fraction(1, 4)}
    assert numbers_in(info) == {"a": 1, "is_success": 1, "b/c": 2, "share": 0.25}


class NoDefaults(Tracking):
    def reset(self, seed, options):
        return [7 if seed is None else seed], None


def test_a_reset_without_defaults_or_info():
    simulator = simulator_of(NoDefaults)
    assert [simulator.reset(seed)["vector"].item() for seed in (3, None)] == [3, 7]


class Wrapped(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("Pendulum-v1"))


class WrappedWithOptions(gymnasium.ActionWrapper):
    def __init__(self, **options):
        super().__init__(gymnasium.make("Pendulum-v1", **options))

    def action(self, action):
        return -action


@pytest.mark.parametrize("factory", [Wrapped, WrappedWithOptions, lambda: gymnasium.make("Pendulum-v1")])
def test_wrappers_and_factories_draw_only_when_asked_though_they_take_no_render_mode(factory):
    assert simulator_of(factory).env.env.render_mode is None
    simulator = Stepper(source_of(factory).make(Preprocessing(), render_mode="rgb_array"))
    assert simulator.reset(0)["vector"].shape == (3,)
    assert simulator.env.picture().shape == (500, 500, 3)


def test_every_form_of_env():
    Path("my plants").mkdir()
    Path("my plants/plant.py").write_text("from simulators import Tracking\nclass Plant(Tracking): pass")
    Path("registers.py").write_text("import gymnasium\ngymnasium.register('Own-v0', 'simulators:Tracking')")
    for env in (
        "my plants/plant.py:Plant",
        "simulators:Tracking",
        "registers:Own-v0",
        Tracking,
        lambda **k: Tracking(**k),
    ):
        assert ending(simulator_of(env, length=4)) == (4, "cut")


@pytest.mark.parametrize(
    ("env", "kwargs", "words"),
    [
        ("Pendullum-v1", {}, "Did you mean Pendulum-v1"),
        ("nowhere:Thing", {}, "no module 'nowhere'"),
        ("nowhere.py:Thing", {}, "does not exist"),
        ("simulators:Nothing", {}, "has no 'Nothing'"),
        (Tracking(), {}, "without calling it"),
        (Tracking, {"lenght": 3}, "It takes gain, length"),
        (dict, {}, r"has no reset\(\)"),
        ("parking-v0", {}, 'ENV="package:parking-v0"'),
        (lambda: gymnasium.wrappers.NormalizeObservation(Tracking()), {}, "wrapped in NormalizeObservation"),
        (lambda: gymnasium.wrappers.vector.NormalizeReward(gymnasium.make_vec("Pendulum-v1")), {}, "NormalizeReward"),
    ],
)
def test_a_wrong_env_is_refused(env, kwargs, words):
    with pytest.raises(Refusal, match=words):
        simulator_of(env, **kwargs)


def test_ids_as_people_type_them(capsys):
    assert naming.canonical_name("  pendulum-V1 ") == "Pendulum-v1"
    assert [naming.canonical_name(old) for old in ("Pendulum-v0", "BipedalWalker-v2", "Hopper-v2")] == [
        "Pendulum-v1",
        "BipedalWalker-v3",
        "Hopper-v5",
    ]
    assert "Hopper-v2 is retired" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["../../etc", "a/../..", "..", "x:../../y", "/abs/file.py:Plant", "a b\n"])
def test_a_name_is_one_harmless_folder(name):
    folder = naming.folder_name(name)
    assert Path(folder).name == folder and not folder.startswith(".")


def test_a_missing_extra_is_named_with_its_command():
    result = python(
        "import sys; sys.modules['Box2D'] = None\n"
        "from d4pg.cli import main\n"
        "sys.exit(main(['train', 'ENV=BipedalWalker-v3', 'LAUNCHER=inline']))"
    )
    assert result.returncode == 2 and 'pip install ".[box2d]"' in result.stderr


@pytest.mark.parametrize(
    "env",
    [
        *("LunarLanderContinuous-v3", "BipedalWalker-v3", "BipedalWalkerHardcore-v3", "MountainCarContinuous-v0"),
        *(f"{name}-v5" for name in ("InvertedPendulum", "Reacher", "Swimmer", "Hopper", "HalfCheetah", "Walker2d")),
        *("Ant-v5", "Humanoid-v5", "dm_control/walker-walk-v0"),
    ],
)
def test_public_tasks_run_by_name_without_a_render_mode(env):
    skip_without_its_extra(env)
    simulator = simulator_of(env)
    actions = simulator.task.actions
    step = simulator.step(actions.to_simulator(actions.random(simulator.reset(0)[None], np.random.default_rng(0)))[0])
    assert step.observation["vector"].any()
    assert simulator.env.env.render_mode is None


@pytest.mark.parametrize("kwargs", [{}, {"size": 5, "actions": "relative", "observation": "grid"}, {"cell_pixels": 3}])
def test_snake_passes_gymnasiums_checker(kwargs):
    check_env(simulator_of("d4pg/Snake-v0", **kwargs).env.env.unwrapped)


def test_snake_starves_crashes_and_eats():
    circling = Snake(actions="relative", starvation_limit=8)
    circling.reset(seed=3)
    assert [circling.step(2)[1:4] for _ in range(8)][-2:] == [(0, False, False), (0, False, True)]
    game = Snake()
    picture, reward = game.reset(seed=3)[0], 0
    while not reward:
        head, apple = (np.argwhere(picture[..., channel] == 255)[0] for channel in (2, 0))
        down, right = apple - head
        wanted = [action for action, good in enumerate([down < 0, right > 0, down > 0, right < 0]) if good]
        picture, reward, _, _, info = game.step(next(a for a in [*wanted, 0, 1] if a != (game._heading + 2) % 4))
    assert (reward, info["score"], len(game._body)) == (1, 1, 3)
    while not (step := game.step(game._heading))[2]:
        pass
    assert step[1] == -1 and step[4]["score"] >= 1


@pytest.mark.parametrize(("dt", "repeats", "seconds"), [(60, 1, 60), (np.float32(0.5), 4, 2), (True, 1, None)])
def test_the_period_is_any_number_times_the_steps_that_wrappers_repeat(dt, repeats, seconds):
    def make():
        return gymnasium.wrappers.RepeatAction(type("Timed", (Tracking,), {"dt": dt})(), repeats)

    assert simulator_of(make).task.step_seconds == seconds
