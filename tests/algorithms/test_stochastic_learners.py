"""PPO, A3C and ACER, with one agent and no processes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Rig, python, quick, rows

import d4pg
from d4pg.control.training import Travel, TravelCharge
from d4pg.replay.buffer import fields_of

BRANCHING = dict.fromkeys(("ACTOR_NETWORK", "CRITIC_NETWORK"), "simulators:branching")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "calls", "settings"),
    [
        ("PPO", 30, BRANCHING),
        ("PPO", 30, {"PPO_OBJECTIVE": "kl", "ENV": "simulators:Choosing"}),
        ("PPO", 10, {"ENV": "simulators:Masked", "ENV_KWARGS": {"by_info": True}}),
        ("PPO", 60, {"ENV": "simulators:Mixed", "ACTOR_LEARNING_RATE": 3e-3}),
        ("PPO", 12, {"ENV": "simulators:PicturedChoice"}),
        ("A3C", 100, {"ENV": "simulators:PicturedChoice"}),
        ("A3C", 300, {"ACTOR_NETWORK": [16, 16, 16], "CRITIC_NETWORK": "simulators:branching"}),
        ("ACER", 60, {"REPLAY_RATIO": 0.0, **BRANCHING}),
        ("ACER", 20, {"ENV": "simulators:PicturedChoice", "REPLAY_START": 200}),
    ],
)
def test_each_algorithm_learns(algo, calls, settings):
    rig = Rig(**quick(algo, DISCOUNT_RATE=0.5, **settings))
    rig.train(calls)
    assert rig.mean_return() > -1.5


@pytest.mark.slow
@pytest.mark.xla
@pytest.mark.parametrize(
    ("algo", "calls", "settings"),
    [
        ("PPO", 30, {"ENV": "simulators:Delayed", "GAE_LAMBDA": 0}),
        ("A3C", 400, {"ENV": "simulators:DelayedChoice", "GAE_LAMBDA": 0}),
        ("ACER", 40, {"ENV": "simulators:DelayedChoice", "SEQUENCE_LENGTH": 1, "REPLAY_START": 200}),
    ],
)
def test_each_algorithm_learns_a_delayed_reward_that_only_bootstrapping_can_carry(algo, calls, settings):
    rig = Rig(**quick(algo, DISCOUNT_RATE=0.9, **settings))
    rig.train(calls)
    assert rig.mean_return(100) > -0.15


@pytest.mark.slow
@pytest.mark.parametrize("glitch", [{"reward": -1e30}, {"observation": 1e30}])
def test_ppo_learns_through_an_absurd_number_in_the_warmup_and_another_in_a_rollout(glitch):
    rig = Rig(**quick("PPO", ENV="simulators:Glitch", ENV_KWARGS={"at": [5, 900], **glitch}, DISCOUNT_RATE=0.5))
    rig.train(30)
    rig.settings.ENV_KWARGS["at"] = []
    assert rig.mean_return() > -1.5


def test_travel_is_charged_from_its_mean_over_valid_steps():
    charges = TravelCharge(budget=0.1, weight=1)({"travel": np.array([0.5, 0.1, 9.0])}, np.arange(3) < 2, 1.0)
    np.testing.assert_allclose(charges, [-2, 2, 0])


def test_acer_charges_stored_steps_at_the_present_price():
    rig = Rig(monitors=[Travel], **quick("ACER"))
    rig.feed()
    learner, stored = rig.learner, rig.learner.replay.rows(np.arange(4))
    assert set(stored["travel"].ravel()) == {0, 1} and set(stored["rewards"].ravel()) == {0, -1}
    learner.reward_terms.append(TravelCharge(0.1, 3 * 0.1 / learner.statistics.reward_unit()))  # a price of 3
    expected = stored["rewards"] - 3 * (stored["travel"] - stored["travel"].mean())
    np.testing.assert_allclose(learner._read(np.arange(4)).rewards, expected.T, atol=1e-5)


@pytest.mark.slow
def test_ppo_gives_up_return_to_meet_max_travel():
    """Following this target would take 0.48 half ranges a step, and standing still returns -4."""
    settings = quick("PPO", MAX_TRAVEL=0.25, MAX_ENV_STEPS=30_000, DISCOUNT_RATE=0.5, NUM_EPS_EVAL=20)
    result = d4pg.train(**settings, LAUNCHER="inline", REPRODUCIBLE=True, ENVS_PER_AGENT=16, EVAL_EVERY=15_000)
    scores = rows(result.run_dir / "eval.csv")
    assert float(scores[-1]["action_change"]) < 0.25 and float(scores[-1]["mean_return"]) > -3.3


def constrained_and_regularised(features):
    start = keras.initializers.Constant([[-0.5, 0.5]])
    features = keras.layers.Dense(2, kernel_initializer=start, kernel_constraint="non_neg")(features)
    return keras.layers.Dense(3, kernel_initializer="ones", kernel_regularizer=keras.regularizers.L2(1e4))(features)


@pytest.mark.parametrize("algo", ["PPO", "A3C"])
def test_an_update_applies_a_users_constraints_and_regularisers(algo):
    one_step = {"NUM_EPOCHS": 1, "BATCH_SIZE": 256} if algo == "PPO" else {}
    rig = Rig(**quick(algo, CRITIC_NETWORK=constrained_and_regularised, CRITIC_LEARNING_RATE=0.01, **one_step))
    rig.train(1)
    constrained, _, regularised, *_ = rig.learner.policy_network().critic.weights
    assert constrained[0, 0] == 0 < constrained[0, 1]
    np.testing.assert_allclose(regularised, 1 - 0.01, atol=1e-4)  # Adam's first step is the rate itself


@pytest.mark.slow
def test_only_these_algorithms_learners_import_tensorflow_probability():
    script = """
import sys, d4pg, helpers
for algo in ("PPO", "ACER"):
    helpers.Rig(**helpers.quick(algo)).collect(16, warm_up=True)
print("tensorflow" in sys.modules)
run = d4pg.train(**helpers.quick(NUM_STEPS_TRAIN=1, LAUNCHER="inline")).run_dir
d4pg.load_policy(run)
print("tensorflow_probability" in sys.modules)
helpers.Rig(**helpers.quick("PPO")).learner
print("tensorflow_probability" in sys.modules)
"""
    assert python(script).stdout.split() == ["False", "False", "True"]


@pytest.mark.slow
def test_an_lstm_learns_what_needs_memory_and_its_ratio_starts_at_1():
    rig = Rig(**quick("PPO", ENV="simulators:Remembering", RECURRENT=True, SEQUENCE_LENGTH=4, ENVS_PER_AGENT=2))
    rig.train(25)
    assert rig.learner.metrics()["policy/first_ratio_error"] < 1e-4
    assert rig.mean_return() > -0.15


def test_ppos_ratio_starts_at_1_with_padding_and_a_moved_normaliser():
    rig = Rig(**quick("PPO", ENVS_PER_AGENT=4)).shake()
    rig.feed(101)
    rig.learner.update(1, 0)
    metrics = rig.learner.metrics()
    assert metrics["policy/first_ratio_error"] < 1e-4 < metrics["policy/kl"]


def test_the_kl_penalty_adapts_outside_its_band():
    learner, penalties = Rig(**quick("PPO", PPO_OBJECTIVE="kl")).learner, []
    for kl in (0.014, 0.016, 0.016, 0.007, 0.006):
        learner.adapt_penalty(kl)
        penalties.append(learner.kl_penalty.numpy())
    assert penalties == [1, 2, 4, 4, 2]


def test_ppos_epochs_stop_early_when_the_kl_is_far_over():
    rig = Rig(**quick("PPO", PPO_OBJECTIVE="kl", KL_TARGET=1e-9))
    rig.train(1)
    assert rig.learner.variables()["actor_adam"][-1].numpy() == 256 / 64  # the steps of one epoch


@pytest.mark.parametrize("env", ["simulators:Tracking", "simulators:PicturedChoice"])
def test_the_numpy_lstm_agrees_with_keras_across_resets(env):
    rig = Rig(**quick("PPO", ENV=env, RECURRENT=True, ENVS_PER_AGENT=2)).shake()
    rig.feed(6)
    network, steps = rig.learner.acting_network(), rig.collect(40).experience.steps
    assert steps.first.any() and steps.memory[0].any()
    observations, memory, first = tf.nest.map_structure(
        tf.constant, (fields_of(steps.observations), steps.memory[0], steps.first)
    )
    outputs, _ = rig.learner.model.forward(observations, network.normalisers, memory, first)
    np.testing.assert_allclose(steps.outputs, outputs, atol=1e-5)
