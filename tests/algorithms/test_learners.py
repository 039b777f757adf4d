import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from helpers import ALGOS, Rig, quick

import d4pg
from d4pg.algorithms.support import EvenSupport
from d4pg.files import Archive, write_archive
from d4pg.networks.builder import normalise
from d4pg.networks.optimiser import Adam

BRANCHING = dict.fromkeys(("ACTOR_NETWORK", "CRITIC_NETWORK"), "simulators:branching")


@pytest.mark.parametrize(
    ("algo", "calls", "settings"),
    [
        ("D4PG", 40, {"USE_BATCH_NORM": True, "CRITIC_L2_LAMBDA": 1e-5, "USE_TARGET_ACTOR": True, "ACTOR_DELAY": 1}),
        ("D4PG", 25, BRANCHING),
        ("D4PG", 40, {"ENV": "simulators:TwoSenses", "FRAME_STACK": 2}),
        ("D4PG", 15, {"ENV": "simulators:Masked"}),
        ("D4PG", 40, {"ENV": "simulators:Mixed"}),
    ],
)
@pytest.mark.xla
def test_each_algorithm_learns(algo, calls, settings):
    rig = Rig(**quick(algo, DISCOUNT_RATE=0.5, **settings))
    rig.train(calls)
    assert rig.mean_return() > -1.5


@pytest.mark.parametrize(
    ("algo", "calls", "settings"),
    [
        ("D4PG", 50, {"N_STEP_RETURNS": 1}),
        ("D4PG", 30, {"N_STEP_RETURNS": 1, "ENV": "simulators:DelayedChoice"}),
    ],
)
@pytest.mark.xla
def test_each_algorithm_learns_a_delayed_reward_that_only_bootstrapping_can_carry(algo, calls, settings):
    env = "simulators:DelayedChoice" if algo in ("A3C", "ACER") else "simulators:Delayed"
    rig = Rig(**quick(algo, **{"ENV": env, "DISCOUNT_RATE": 0.9} | settings))
    rig.train(calls)
    assert rig.mean_return(100) > -0.15


@pytest.mark.slow
@pytest.mark.parametrize("chosen", [{"ALGO": "DDPG"}, {"ALGO": "TD3"}, {"PRESET": "paper"}, {"PRESET": "classic"}])
def test_each_published_recipe_learns(chosen):
    quicker = {"ACTOR_LEARNING_RATE": 2e-3, "CRITIC_LEARNING_RATE": 3e-3, "ENV_KWARGS": {"gain": 5.0}}
    rig = Rig(**quick(DISCOUNT_RATE=0.3, **quicker | chosen))
    rig.train(25)
    assert rig.mean_return() > -7, "doing nothing gives -20"


def test_the_target_is_the_lower_twins_and_target_networks_are_copied_at_their_period():
    rig = Rig(**quick(CRITIC="scalar", NUM_CRITICS=2, TARGET_UPDATE_PERIOD=5, FINAL_LAYER_INIT=0, REWARD_SCALE=1))
    learner, targets = rig.learner, []
    for critic, bias in zip(learner.target.critics, (8.0, -2.0), strict=True):
        critic.variables[-1].assign([bias])
    learner.critic.diagnostics = lambda rewards, discounts, outputs: {"next": tf.reduce_mean(outputs)}
    rig.feed(200, warm_up=True)
    for updates in (4, 1):
        learner.update(updates, 0)
        targets.append((learner.metrics()["next"], learner.target.critics[0].variables[-1].numpy()[0]))
    assert targets == [(-2, 8), (-2, learner.online.critics[0].variables[-1].numpy()[0])]


@pytest.mark.parametrize(("algo", "calls"), [("D4PG", 30), ("PPO", 30)])
def test_a_privileged_critic_explains_what_the_policy_cannot_see(algo, calls):
    rig = Rig(**quick(algo, ENV="simulators:Privileged", CRITIC_ONLY=["truth"], DISCOUNT_RATE=0.1))
    rig.train(calls)
    policy, network = d4pg.load_policy(rig.save()), rig.learner.policy_network()
    assert np.mean([abs(policy({"sensor": [x]})[0] - x) for x in np.linspace(-0.8, 0.8, 9)]) < 0.2
    seen = rig.task.observer.blank(2)
    seen["privileged"] = [[-5], [5]]
    assert -np.diff(network.greedy_value(seen, network.blank_memory(2))) == pytest.approx(10, abs=1.5)


def test_smoothness_calms_the_actions(monkeypatch):
    monkeypatch.setattr("d4pg.algorithms.terms._SMOOTHNESS_RAMP_UPDATES", 10)

    def change(smoothness):
        rig = Rig(**quick(DISCOUNT_RATE=0.5, SMOOTHNESS=smoothness))
        rig.train(15)
        policy = d4pg.load_policy(rig.save())
        return float(policy([0.6])[0] - policy([-0.6])[0])

    assert change(0) > 0.9 and abs(change(100)) < 0.3


def test_weight_decay_shrinks_kernels_and_leaves_biases():
    kernel, bias = tf.Variable([[2.0]]), tf.Variable([2.0])
    Adam([kernel, bias], decay=0.5).apply([tf.ones((1, 1)), tf.ones(1)], tf.constant(0.1))
    # Adam's first step is the rate itself.
    assert [kernel.numpy().item(), bias.numpy().item()] == pytest.approx([2 * 0.95 - 0.1, 2 - 0.1], abs=1e-5)


def value_at_start(rig):
    network = rig.learner.policy_network()
    return network.greedy_value(rig.task.observer.blank(1), network.blank_memory(1))[0]


@pytest.mark.parametrize("spacing", ["even", "focused"])
def test_reward_1_for_ever_under_a_time_limit_is_worth_10(spacing):
    rig = Rig(**quick(ENV="simulators:Constant", DISCOUNT_RATE=0.9, ATOM_SPACING=spacing))
    rig.train(40)
    rig.learner.update(3, 1)
    assert value_at_start(rig) == pytest.approx(10, abs=0.3)
    rig.learner.critic.move_atoms(rig.learner.critic.atoms(), np.linspace(-20, 40, 32))
    rig.learner.critic.support = EvenSupport(32, -20, 40)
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
    observations = rig.learner.replay.unpack(rig.learner.replay.rows(np.arange(5))["observations"])
    features, _ = network.features(observations, network.blank_memory(5))
    twin_features = twin.encode(normalise(observations, network.normalisers))
    np.testing.assert_allclose(network.actor(features), twin.actor(twin_features), atol=1e-5)
    inputs = np.hstack([features, np.ones((5, 1), np.float32)])
    np.testing.assert_allclose(network.critic(inputs), twin.critics[0](tf.constant(inputs)), atol=1e-5)


@pytest.mark.parametrize("algo", [*ALGOS, "TD3"])
def test_the_first_update_after_a_resume_is_the_uninterrupted_one(algo):
    own = {"TD3": {"REWARD_SCALE": None}, "PPO": {"PPO_OBJECTIVE": "kl"}, "ACER": {"REPLAY_START": 100}}.get(algo, {})
    rig = Rig(**quick(algo, REPLAY_MEM_SIZE=400, **own))
    rig.train(4)
    state, arrays = rig.learner.snapshot()
    write_archive(Path("a.npz"), {"format": "test", "format_version": 1}, arrays)
    resumed = Rig(**quick(algo, REPLAY_MEM_SIZE=400, RANDOM_SEED=9, **own)).learner
    resumed.restore(json.loads(json.dumps(state)), Archive(Path("a.npz"), "test", 1))
    report, results = rig.collect(), []
    for learner in (rig.learner, resumed):
        learner.take(0, report)
        learner.update(learner.schedule.updates_per_call, 0.5)
        state, arrays = learner.snapshot()
        results.append((state, dict(arrays)))
    (state, arrays), (other_state, others) = results
    assert state == other_state and arrays.keys() == others.keys()
    assert all(np.array_equal(array, others[name]) for name, array in arrays.items())
