import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from helpers import ALGOS, Rig, quick

import d4pg
from d4pg.acting.layers import apply
from d4pg.files import Archive, write_archive
from d4pg.learning.networks import normalise
from d4pg.learning.optimiser import Adam
from d4pg.learning.stochastic import weights_in


def mean_return(rig, episodes=30):
    policy, env = d4pg.load_policy(rig.save()), rig.agent._players[0].simulator.env.env
    total = 0.0
    for seed in range(episodes):
        (observation, _), over = env.reset(seed=seed), False
        policy.reset()
        while not over:
            observation, reward, _, over, _ = env.step(policy(observation))
            total += reward
    return total / episodes


@pytest.mark.parametrize(
    ("algo", "calls", "settings"),
    [
        ("D4PG", 40, {"USE_BATCH_NORM": True, "CRITIC_L2_LAMBDA": 1e-5, "USE_TARGET_ACTOR": True, "ACTOR_DELAY": 1}),
        ("PPO", 30, {}),
        ("PPO", 30, {"PPO_OBJECTIVE": "kl", "ENV": "simulators:Choosing"}),
        ("A3C", 600, {}),
        ("ACER", 60, {"REPLAY_RATIO": 0.0}),
        ("ACER", 25, {"REPLAY_START": 200}),
        ("D4PG", 40, {"ENV": "simulators:Pictured", "FRAME_STACK": 2}),
        ("PPO", 12, {"ENV": "simulators:PicturedChoice"}),
        ("A3C", 100, {"ENV": "simulators:PicturedChoice"}),
        ("ACER", 20, {"ENV": "simulators:PicturedChoice", "REPLAY_START": 200}),
    ],
)
def test_each_algorithm_learns(algo, calls, settings):
    rig = Rig(**quick(algo, DISCOUNT_RATE=0.5, **settings))
    rig.train(calls)
    assert mean_return(rig) > -1.5


def test_an_lstm_learns_what_needs_memory_and_its_ratio_starts_at_1():
    rig = Rig(**quick("PPO", ENV="simulators:Remembering", RECURRENT=True, SEQUENCE_LENGTH=4, ENVS_PER_AGENT=2))
    rig.train(25)
    assert rig.learner.metrics()["policy/first_ratio_error"] < 1e-4
    assert mean_return(rig) > -0.15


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
        penalties.append(learner.penalty.numpy())
    assert penalties == [1, 2, 4, 4, 2]


def test_ppos_epochs_stop_early_when_the_kl_is_far_over():
    rig = Rig(**quick("PPO", PPO_OBJECTIVE="kl", KL_TARGET=1e-9))
    rig.train(1)
    assert rig.learner.variables()["actor_adam"][-1].numpy() == 256 / 64  # the steps of one epoch


def test_weight_decay_shrinks_kernels_and_leaves_biases():
    kernel, bias = tf.Variable([[2.0]]), tf.Variable([2.0])
    Adam([kernel, bias], decay=0.5).apply([tf.ones((1, 1)), tf.ones(1)], tf.constant(0.1))
    # Adam's first step is the rate itself.
    assert [kernel.numpy().item(), bias.numpy().item()] == pytest.approx([2 * 0.95 - 0.1, 2 - 0.1], abs=1e-5)


def value_at_start(rig):
    network = rig.learner.policy_network()
    features, _ = network.features(np.zeros((1, 1), np.float32), network.blank_memory(1))
    return network.value(features, network.greedy(network.outputs(features)))[0]


def test_reward_1_for_ever_under_a_time_limit_is_worth_10_and_nothing_is_traced_twice():
    rig = Rig(**quick(ENV="simulators:Constant", DISCOUNT_RATE=0.9))
    rig.train(70)
    rig.learner.update(3, 1)
    assert value_at_start(rig) == pytest.approx(10, abs=0.3)
    assert rig.learner.run_updates.experimental_get_tracing_count() == 1
    rig.learner._move_atoms(rig.learner.support.bounds, (-20, 40))
    rig.learner.support.bounds = (-20, 40)
    assert value_at_start(rig) == pytest.approx(10, abs=1)


def test_given_bounds_are_after_the_reward_scale_and_clipping_is_warned_of(capsys):
    rig = Rig(**quick(ENV="simulators:Constant", DISCOUNT_RATE=0.9, V_MIN=0.0, V_MAX=0.05, REWARD_SCALE=0.01))
    rig.train(20)
    assert rig.learner.policy_network().support[[0, -1]].tolist() == [0, 5]
    assert capsys.readouterr().err.count("V_MAX is clipping") == 1


@pytest.mark.parametrize("settings", [{}, {"USE_BATCH_NORM": True}, {"ENV": "Pendulum-v1", "FROM_PIXELS": True}])
def test_d4pgs_numpy_networks_agree_with_keras(settings):
    rig = Rig(**quick(**settings)).shake()
    network, twin = rig.learner.policy_network(), rig.learner.target
    observations = rig.learner.replay.fetch(np.arange(5))["observations"]
    features, _ = network.features(observations, network.blank_memory(5))
    twin_features = twin.trunk(normalise(observations, network.normaliser))
    np.testing.assert_allclose(network.outputs(features), twin.actor(twin_features), atol=1e-5)
    inputs = np.hstack([features, np.ones((5, 1), np.float32)])
    np.testing.assert_allclose(apply(network.critic, inputs), twin.critic(tf.constant(inputs)), atol=1e-5)


@pytest.mark.parametrize("env", ["simulators:Tracking", "simulators:PicturedChoice"])
def test_the_numpy_lstm_agrees_with_keras_across_resets(env):
    rig = Rig(**quick("PPO", ENV=env, RECURRENT=True, ENVS_PER_AGENT=2)).shake()
    rig.feed(6)
    network, steps = rig.learner.acting_network(), rig.collect(40).experience.steps
    assert steps["first"].any() and steps["memory"][0].any()
    outputs, _ = rig.learner.model({name: tf.constant(array) for name, array in steps.items()}, network.normaliser)
    np.testing.assert_allclose(steps["outputs"], outputs, atol=1e-5)
    for array, variable in zip(weights_in(network), rig.learner.model.variables, strict=True):
        np.testing.assert_array_equal(array, variable)


@pytest.mark.parametrize("algo", ALGOS)
def test_the_first_update_after_a_resume_is_the_uninterrupted_one(algo):
    own = {"D4PG": {"N_STEP_WINDOW": 150}, "PPO": {"PPO_OBJECTIVE": "kl"}, "ACER": {"REPLAY_START": 100}}.get(algo, {})
    rig = Rig(**quick(algo, REPLAY_MEM_SIZE=400, **own))
    rig.train(4)
    state, arrays = rig.learner.snapshot()
    write_archive(Path("a.npz"), {"format": "test", "format_version": 1}, arrays)
    resumed = Rig(**quick(algo, REPLAY_MEM_SIZE=400, RANDOM_SEED=9, **own)).learner
    resumed.restore(json.loads(json.dumps(state)), Archive(Path("a.npz"), "test", 1))
    report, results = rig.collect(), []
    for learner in (rig.learner, resumed):
        learner.take(0, report)
        learner.update(learner.pace.updates_per_call, 0.5)
        state, arrays = learner.snapshot()
        results.append((state, {name: array.tobytes() for name, array in arrays}))
    assert results[0] == results[1]
