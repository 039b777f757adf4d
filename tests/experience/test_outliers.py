import numpy as np
import pytest
from helpers import Rig, quick, rollout_of

from d4pg.experience.outliers import Fence, Screen


def outliers_in(values, episodes=None, prizes=()):
    """After a thousand usual values, from -1 to 0."""
    fence, found = Fence(), []
    fence(np.linspace(-1, 0, 1000)[:, None], np.zeros(1000, int), np.zeros(1000, bool))
    for index, value in enumerate(values):
        episode = np.array([1 + index if episodes is None else episodes[index]])
        found.append(bool(fence(np.array([[value]], float), episode, np.array([index in prizes])).any()))
    return found


def test_what_stands_apart_is_an_outlier_and_a_runaway_is_not():
    assert outliers_in([-1e9, -0.5, 1e4, -20]) == [True, False, True, False]
    assert not any(outliers_in(-(3.0 ** np.arange(30))))


def test_what_recurs_in_other_episodes_is_believed():
    assert outliers_in([-1e4] * 6) == [True] * 4 + [False] * 2
    assert all(outliers_in([-1e4] * 20, episodes=[1] * 20))


def test_a_first_success_is_no_outlier():
    assert outliers_in([1000], prizes=[0]) == [False]


@pytest.mark.parametrize("rounding", [0, 1e-15])
def test_a_features_first_movement_is_no_outlier(rounding):
    fence = Fence()
    for value in (0.0, 1e6):  # a feature that has not moved yet may have any unit
        samples = value + np.linspace(-rounding, rounding, 300)[:, None]
        assert not fence(samples, np.zeros(300, int), np.zeros(300, bool)).any()


@pytest.mark.parametrize(
    ("glitch", "words"),
    [
        ({"reward": -1e9}, "step 35: the reward is -1e+09"),
        ({"reward": 1e4}, "step 35: the reward is 1e+04"),
        ({"observation": 1e6}, "(feature 0) is 1e+06"),
    ],
)
def test_a_glitch_is_named_and_kept_out_of_the_statistics(glitch, words):
    report = Rig(**quick(ENV="simulators:Glitch", ENV_KWARGS={"at": [35], **glitch})).collect(300, warm_up=True)
    (warning,) = report.outliers
    assert words in warning
    assert -1.8 <= report.statistics.reward_span.lowest < report.statistics.reward_span.highest <= 0
    assert report.statistics.observations["vector"].normaliser().scale[0] == pytest.approx(1 / 0.46, rel=0.15)


@pytest.mark.parametrize(
    ("algo", "calls", "glitch"),
    [("D4PG", 20, {"reward": -1e9}), ("D4PG", 20, {"observation": 1e6}), ("PPO", 30, {"reward": 1e9})],
)
def test_learning_goes_on_after_a_glitch(algo, calls, glitch):
    rig = Rig(**quick(algo, ENV="simulators:Glitch", ENV_KWARGS={"at": [5, 900], **glitch}, DISCOUNT_RATE=0.5))
    rig.train(calls)
    rig.settings.ENV_KWARGS["at"] = []
    assert rig.mean_return() > -1.5


@pytest.mark.parametrize(
    ("usual", "rare", "kept", "counted"), [(1, -1e9, -299, 1), (0, 100, 100, 100), (0, 1e6, 300, 300)]
)
def test_a_reward_that_never_varied_has_a_fence_too(usual, rare, kept, counted):
    rollout = rollout_of([usual] * 700 + [rare])
    screen = Screen(Rig(**quick()).task.observer, "agent")
    _, warnings = screen(rollout)
    assert screen.believed(rollout).rewards[-1, 0] == counted
    assert rollout.rewards[-1, 0] == kept and bool(warnings) == (kept != rare)
