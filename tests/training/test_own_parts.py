"""The seams: a user's losses, exploration, callbacks, critics and algorithms, and looking into an agent."""

import functools
import io
from pathlib import Path

import numpy as np
import parts
import pytest
import tensorflow as tf
from helpers import ROOT, TESTS, Rig, cli, quick, read_json, rows, scalars
from PIL import Image
from simulators import Reaching, Tracking

import d4pg
from d4pg.policy.stored import StoredPolicy
from utils.benchmarks.loop_plants import heater

INLINE = {"LAUNCHER": "inline", "MEMORY": False, "RUN_DIR": "run"}


def towards_seven(batch, networks):
    return 100 * tf.reduce_mean(tf.square(networks.q(batch.observations, batch.actions) - 7))


def test_losses_steer_the_actor_and_the_critic_and_are_logged_by_name():
    unnamed = [lambda batch, networks: 2.0, functools.partial(lambda batch, networks, value: value, value=3.0)]
    losses = {"ACTOR_LOSSES": [parts.towards_a_half, *unnamed], "CRITIC_LOSSES": towards_seven}
    rig = Rig(**quick(CRITIC="scalar", REWARD_SCALE=0.5, NUM_CRITICS=2, DISCOUNT_RATE=0, **losses))
    rig.train(12)
    logged, network = rig.learner.metrics(), rig.learner.policy_network()
    assert d4pg.load_policy(rig.save())([-0.7])[0] == pytest.approx(0.5, abs=0.05)
    assert network.greedy_value(rig.task.observer.blank(1), network.blank_memory(1)) == pytest.approx(7, abs=0.4)
    assert (logged["loss/lambda"], logged["loss/lambda_2"]) == (2, 3)
    assert logged["loss/towards_a_half"] > 0 and logged["loss/towards_seven"] > 0


def test_a_loss_may_take_gradients_of_the_networks():
    def slope(batch, networks):
        with tf.GradientTape() as tape:
            tape.watch([batch.observations, batch.actions])
            total = networks.q(batch.observations, batch.actions) + networks.actor(batch.observations)[:, 0]
        return sum(
            tf.reduce_mean(tf.square(part)) for part in tape.gradient(total, [batch.observations, batch.actions])
        )

    rig = Rig(**quick(ACTOR_LOSSES=slope, CRITIC_LOSSES=slope))
    rig.train(1)
    logged = rig.learner.metrics()
    assert logged["loss/slope"] > 0 and logged["loss/slope_2"] > 0


def test_a_loss_of_many_numbers_is_refused():
    rig = Rig(**quick(ACTOR_LOSSES=lambda batch, networks: networks.actor(batch.observations)))
    with pytest.raises(d4pg.Refusal, match=r"returned a tensor of shape \(32, 1\)"):
        rig.train(1)


@pytest.mark.slow
def test_parts_named_by_file_run_in_worker_processes_and_a_resume_asks_for_them_again(no_learning):
    own = {"EXPLORATION": f"{TESTS}/parts.py:Steady", "CALLBACKS": ["parts:counting"]}
    settings = quick(RUN_DIR="run", RESUME=True, MEMORY=False, EVAL_EVERY=500)
    d4pg.train(**settings, **own, MAX_ENV_STEPS=1000)
    actions = d4pg.load_agent("run").replay["actions"]
    assert np.ptp(actions[:200]) > 1 and (actions[200:] == 0.25).all()
    assert parts.counting.calls[:2] == ["start", "update"] and parts.counting.calls[-2:] == ["evaluation", "finished"]
    assert [value for _, value in scalars("run/train", "own/steps")] == [500, 1000]
    with pytest.raises(d4pg.Refusal, match="give EXPLORATION again"):
        d4pg.train(**settings, MAX_ENV_STEPS=1100)
    again = parts.Counting()
    d4pg.train(**settings, **own | {"CALLBACKS": again}, MAX_ENV_STEPS=1100, LAUNCHER="inline")
    assert again.launches == 2


@pytest.mark.slow
def test_exploration_that_raises_gives_one_traceback_into_its_own_line_and_the_run_is_saved():
    done = cli("train", **quick(EXPLORATION="parts:Broken", RUN_DIR="run", MAX_ENV_STEPS=1000, MEMORY=False))
    assert done.returncode == 1 and done.stderr.count("Traceback") == 1
    assert "actions + self.mistyped" in done.stderr and Path("run/policies/last.npz").exists()


class Failing(d4pg.Callback):
    def on_update(self, run):
        raise OSError("my own")


@pytest.mark.parametrize("own", [{"CALLBACKS": Failing}, {"CRITIC_LOSSES": lambda batch, _: Failing().on_update(0)}])
def test_a_callback_or_a_loss_that_raises_keeps_its_error_and_the_run_is_saved(own):
    with pytest.raises(OSError, match="my own"):
        d4pg.train(**quick(**INLINE, MAX_ENV_STEPS=1000, **own))
    assert read_json("run/result.json")["status"] == "failed" and list(Path("run/checkpoints").iterdir())


class Curriculum(d4pg.Callback):
    def on_start(self, run):
        if not run.env_steps:
            run.set_attr("gain", 3.0)

    def on_evaluation(self, run, row):
        if row["env_steps"] == 400:
            run.stop()


def test_an_attribute_reaches_the_training_simulators_alone_and_outlasts_a_resume(no_learning):
    settings = quick(**INLINE, ENV="simulators:Constant", CALLBACKS=[Curriculum], EVAL_EVERY=400, RESUME=True)
    first = d4pg.train(**settings, MAX_ENV_STEPS=100_000)
    assert first.status == "interrupted"
    d4pg.train(**settings, MAX_ENV_STEPS=first.env_steps + 100)
    assert {float(row["return"]) for row in rows("run/episodes.csv")} == {30}
    assert {float(row["mean_return"]) for row in rows("run/eval.csv")} == {10}


class Promoting(d4pg.Callback):
    def __init__(self, name):
        self.name, self.level = name, np.float32(1)

    def on_evaluation(self, run, row):
        self.level += 1
        run.set_attr(self.name, float(self.level))

    def on_log(self, run, step, scalars):
        run.log("own/level", self.level)

    def state(self):
        return {"level": self.level}

    def restore(self, state):
        self.level = state["level"]


def test_what_a_callback_does_at_the_last_evaluation_is_saved(no_learning):
    settings = quick(**INLINE, ENV="simulators:Constant", EVAL_EVERY=300, RESUME=True)
    d4pg.train(**settings, CALLBACKS=Promoting("gain"), MAX_ENV_STEPS=300)
    d4pg.train(**settings, CALLBACKS=(again := Promoting("gain")), MAX_ENV_STEPS=400)
    assert again.level == 3 and float(rows("run/episodes.csv")[-1]["return"]) == 20
    assert {level for _, level in scalars("run/train", "own/level")} >= {1, 2}


def test_a_mistyped_attribute_is_refused_and_the_run_can_still_be_resumed(no_learning):
    settings = quick(**INLINE, ENV="simulators:Constant", EVAL_EVERY=100, RESUME=True, REPRODUCIBLE=True)
    with pytest.raises(d4pg.Refusal, match="Cannot set 'gian'"):
        d4pg.train(**settings, CALLBACKS=Promoting("gian"), MAX_ENV_STEPS=20_000)
    steps = read_json("run/result.json")["env_steps"] + 100
    assert d4pg.train(**settings, CALLBACKS=Promoting("gain"), MAX_ENV_STEPS=steps).status == "finished"


@pytest.mark.parametrize("baseline", [{"PRESET": "paper"}, {"ALGO": "TD3"}])
def test_a_baseline_gets_no_head_start_and_no_budget_on_a_loop(baseline, no_learning):
    d4pg.train(**quick(**INLINE, ENV=heater, MAX_ENV_STEPS=20, **baseline) | {"MEMORY": None})
    config = read_json("run/config.json")
    assert config["TRACKING"] and config["CONTROLLER"] is None and config["MAX_TRAVEL"] is None


def test_a_resume_whose_time_was_spent_says_so(no_learning, capsys):
    d4pg.train(**quick(**INLINE, MAX_ENV_STEPS=100))
    d4pg.train(**quick(**INLINE, MAX_ENV_STEPS=1000, MAX_SECONDS=0.001, RESUME=True))
    assert "Nothing was trained: MAX_SECONDS=0.001" in capsys.readouterr().err


@pytest.mark.slow
def test_a_users_learner_takes_a_users_exploration_and_new_rates_on_a_resume():
    class Rates(d4pg.Callback):
        def on_start(self, run):
            optimisers = [value for value in vars(run.learner).values() if hasattr(value, "learning_rate")]
            self.rates = [float(optimiser.learning_rate) for optimiser in optimisers]

    settings = quick(**INLINE, ALGO=f"{ROOT}/utils/examples/sac.py:SAC", RESUME=True, CALLBACKS=(seen := Rates()))
    d4pg.train(**settings, EXPLORATION=Unchanged, MAX_ENV_STEPS=600)
    with pytest.raises(d4pg.Refusal, match="give EXPLORATION again"):
        d4pg.train(**settings, MAX_ENV_STEPS=600)
    d4pg.train(**settings | {"ACTOR_LEARNING_RATE": 1e-5}, EXPLORATION=Unchanged, MAX_ENV_STEPS=600)
    assert min(seen.rates) == pytest.approx(1e-5)


class Unchanged:
    def __init__(self, rng):
        pass

    def explore(self, actions, progress):
        return actions


def test_a_row_that_a_callback_was_given_stays_when_a_later_policy_is_scored_at_the_same_step(no_learning):
    seen = []
    settings = quick(**INLINE, NUM_STEPS_TRAIN=40, EVAL_EVERY=200, REPRODUCIBLE=True, ENV_STEPS_PER_UPDATE=0.25)
    d4pg.train(**settings, on_evaluation=seen.append)
    assert [(row["env_steps"], row["updates"]) for row in seen] == [(200, 0), (200, 40)]
    assert [int(row["updates"]) for row in rows("run/eval.csv")] == [0, 40]


def test_videos_and_sums_of_info_reach_the_logs(no_learning):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    d4pg.train(**quick(**INLINE, MAX_ENV_STEPS=600, VIDEO_EVERY=500, SUMMED_INFO=["miss"]))
    (video,) = EventAccumulator("run/eval").Reload().Images("eval/video")
    assert Image.open(io.BytesIO(video.encoded_image_string)).n_frames > 5
    last = rows("run/eval.csv")[-1]
    assert float(last["info/miss_sum"]) == pytest.approx(-float(last["mean_return"]))
    assert scalars("run/train", "train/info/miss_sum")


def test_success_counts_as_is_success_does_and_hindsight_is_announced(no_learning, capsys):
    class Succeeding(Reaching):
        def step(self, action):
            return *super().step(action)[:4], {"success": 1.0}

    d4pg.train(**quick(**INLINE, ENV=Succeeding, MAX_ENV_STEPS=50, PRESET="paper", HINDSIGHT=True))
    said = capsys.readouterr().err
    assert float(rows("run/eval.csv")[-1]["success_rate"]) == 1 and "Hindsight replay is on" in said
    assert "The recipe is the paper's, but for HINDSIGHT" in said


class Doubled(d4pg.Critic):
    """It says half of each value, which no policy file can know."""

    def value(self, outputs):
        return 2 * outputs[:, 0]

    def target(self, rewards, discounts, next_outputs):
        return rewards + discounts * self.value(next_outputs)

    def loss(self, outputs, target):
        return tf.square(self.value(outputs) - target)


def attending(features):
    import keras

    tokens = keras.layers.Reshape((4, 8))(keras.layers.Dense(32, activation="relu")(features))
    return keras.layers.MultiHeadAttention(1, 8)(tokens, tokens) + tokens


@pytest.mark.slow
@pytest.mark.parametrize(
    ("own", "is_stored"),
    [
        ({"NUM_CRITICS": 2}, True),
        ({"CRITIC": "scalar"}, True),
        ({"CRITIC": "quantile", "NUM_CRITICS": 2}, True),
        ({"CRITIC": Doubled}, False),
        ({"CRITIC_NETWORK": attending}, False),
    ],
)
def test_each_critic_learns_the_policy_and_its_values(own, is_stored):
    settings = quick(**INLINE, ENV=Tracking, ENV_KWARGS={"gain": 50.0}, DISCOUNT_RATE=0.1, REPRODUCIBLE=True, **own)
    d4pg.train(**settings, MAX_ENV_STEPS=1200, ENV_STEPS_PER_UPDATE=1, EVAL_EVERY=1200, SMOOTHNESS=0, N_STEP_RETURNS=1)
    agent = d4pg.load_agent("run", **{name: value for name, value in own.items() if callable(value)})
    seen, tried = np.array([[0.5], [-0.5]]), np.array([[0.0], [-0.3]])
    np.testing.assert_allclose(agent.act(seen), seen, atol=0.15)
    np.testing.assert_allclose(agent.act(seen)[0], d4pg.load_policy("run/policies/last.npz")(seen[0]), atol=1e-6)
    np.testing.assert_allclose(agent.q(seen, tried), [-25, -10], rtol=0.25)
    assert (StoredPolicy.read("run").network.critic is not None) == is_stored
    if own.get("CRITIC", "quantile") == "quantile":
        atoms, probabilities = agent.distribution(seen, tried)
        np.testing.assert_allclose(probabilities @ atoms, agent.q(seen, tried), rtol=1e-3)
        np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-5)


def test_an_agents_replay_is_in_the_simulators_own_form_and_units(no_learning):
    d4pg.train(**quick(**INLINE, ENV=Reaching, HINDSIGHT=False, FRAME_STACK=2, MAX_ENV_STEPS=120))
    agent = d4pg.load_agent(next(Path("run/checkpoints").iterdir()))
    steps = agent.replay
    moves = steps["next_observations"]["observation"] - steps["observations"]["observation"]
    np.testing.assert_allclose(moves, 0.3 * steps["actions"], atol=1e-5)
    assert set(steps["rewards"]) <= {-1, 0} and not steps["terminated"].any()
    assert agent.q(steps["observations"], steps["actions"]).shape == (120,)
    with pytest.raises(d4pg.Refusal, match="batch of observations"):
        agent.act({key: value[0] for key, value in steps["observations"].items()})


@pytest.mark.slow
@pytest.mark.xla
def test_the_sac_example_learns_resumes_plays_and_exports():
    algo = f"{ROOT}/utils/examples/sac.py:SAC"
    settings = quick(ALGO=algo, LAUNCHER="inline", REPRODUCIBLE=True, RESUME=True, DISCOUNT_RATE=0.5, MEMORY=False)
    settings |= {"ACTOR_LEARNING_RATE": 3e-3, "CRITIC_LEARNING_RATE": 3e-3, "EVAL_EVERY": 2000}
    run = d4pg.train(**settings, MAX_ENV_STEPS=2000).run_dir
    assert run.name == "SAC_1" and d4pg.train(**settings, MAX_ENV_STEPS=2100).best_return > -1
    assert float(rows(run / "eval.csv")[-1]["mean_return"]) > -1
    assert cli("play", RUN_DIR=str(run)).returncode == 0 and list(run.glob("videos/*.gif"))
    assert d4pg.export(run, "c", "policy.h").exists()
    with pytest.raises(d4pg.Refusal, match="give ALGO again"):
        d4pg.load_agent(run)
    with pytest.raises(d4pg.Refusal, match="ACTOR_LOSSES is not supported with SAC"):
        d4pg.train(**settings, ACTOR_LOSSES=parts.towards_a_half)
