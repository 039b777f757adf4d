import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import simulators_of, skip_without_its_extra
from policies import task_of

from d4pg.acting.evaluator import finish
from d4pg.acting.memory_probe import MemoryProbe, is_worth_probing, poles_for
from d4pg.policy.preprocessing import Preprocessing
from utils import blind_cartpole
from utils.benchmarks.linear_plants import Balance


class Lag(gymnasium.Env):
    """A first-order lag in odd units, with a set-point that steps now and then."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(0, 100, (1,))
    max_episode_steps = 300

    def __init__(self, delay=0, lag=20):
        self.delay, self.lag = delay, lag

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.pipe = self.np_random.uniform(0, 100, 2), [50.0] * self.delay
        return 1e3 * self.level, {}

    def step(self, action):
        self.pipe.append(float(action[0]))
        self.level[0] += (self.pipe.pop(0) - self.level[0]) / self.lag
        if self.np_random.random() < 0.02:
            self.level[1] = self.np_random.uniform(0, 100)
        return 1e3 * self.level, 0.0, False, False, {}


def probe(env, forced=False, **preprocessing):
    return finish(MemoryProbe(forced).run(simulators_of(env, Preprocessing(**preprocessing))))


def test_the_time_constants_rise_in_equal_ratios():
    assert poles_for(32) == (0, 0.5, 0.75, 0.875, 0.9375, 0.9688)


@pytest.mark.parametrize(
    ("env", "is_needed"),
    [(Lag, False), (lambda: Lag(5), True), ("Pendulum-v1", False), ("CartPole-v1", False), (blind_cartpole.make, True)],
)
def test_memory_is_on_only_where_the_observation_is_not_the_whole_state(env, is_needed):
    assert bool(probe(env)) == is_needed


@pytest.mark.parametrize("env", [Balance, "dm_control/cartpole-swingup-v0", "dm_control/acrobot-swingup-v0"])
def test_a_smooth_plant_that_is_fully_observed_needs_none_though_its_last_change_predicts_well(env):
    skip_without_its_extra(str(env))
    assert probe(env) == ()


def test_a_frame_stack_that_shows_the_speeds_needs_no_memory():
    assert probe(blind_cartpole.make, frame_stack=2) == ()


def test_tracking_or_the_setting_turns_it_on_and_a_slow_plant_gets_slower_poles():
    assert probe(Lag, forced=True) == probe(Lag, tracking=((0, 1),)) == poles_for(32)
    assert probe(lambda: Lag(40, 60), forced=True)[-1] > poles_for(32)[-1]


def test_pictures_and_wide_observations_are_not_probed():
    assert is_worth_probing(task_of())
    assert not is_worth_probing(task_of(spaces.Box(0, 1, (100,))))
    assert not is_worth_probing(task_of(spaces.Box(0, 255, (8, 8, 3), np.uint8)))
