from pathlib import Path

import numpy as np
import pytest
import simulators
from helpers import Rig, quick, read_json, rows, scalars

import d4pg
from d4pg.algorithms.terms import Cloning
from d4pg.cli import main
from d4pg.storage import checkpoints
from d4pg.training import callbacks, launch

pytestmark = pytest.mark.slow

INLINE = {"LAUNCHER": "inline", "RUN_DIR": "run", "NUM_EPS_EVAL": 10, "EVAL_EVERY": 1000}


def returns(name="eval", column="mean_return"):
    return [float(row[column]) for row in rows(f"run/{name}.csv")]


@pytest.mark.parametrize(("algo", "calls"), [("D4PG", 35), ("PPO", 30), ("A3C", 500), ("ACER", 25)])
def test_a_run_that_starts_from_a_policy_does_not_first_get_worse(algo, calls):
    rig = Rig(**quick(algo, DISCOUNT_RATE=0.5, **({"REPLAY_START": 200} if algo == "ACER" else {})))
    rig.train(calls)
    before = rig.mean_return(100)
    result = d4pg.train(
        ENV=rig.settings.ENV, ENV_KWARGS={"gain": 2}, START_FROM=rig.save(), MAX_ENV_STEPS=5000, **INLINE
    )
    config = read_json("run/config.json")
    padding = config["SEQUENCE_LENGTH"] - 1 if algo == "ACER" else 0  # its replay holds whole sequences
    assert config["ALGO"] == algo and result.replay_size <= 5000 + padding and result.updates
    assert min(returns()) / 2 > before - 0.6 > -2.2
    assert np.mean(returns("episodes", "return")[:20]) / 2 > -4, "random actions give less than -5"


def test_a_policy_for_other_spaces_or_networks_is_refused():
    Rig(**quick()).save()
    with pytest.raises(d4pg.Refusal, match=r"(?s)policy has.*\(1,\).*environment has.*\(3,\)"):
        d4pg.train(ENV="Pendulum-v1", START_FROM="policy.npz", **INLINE)
    with pytest.raises(d4pg.Refusal, match="DENSE1_SIZE=32"):
        d4pg.train(**quick(START_FROM="policy.npz", DENSE1_SIZE=8))
    assert not Path("run").exists()


@pytest.mark.xla
def test_a_controller_replaces_the_warm_up_is_scored_and_is_beaten():
    result = d4pg.train(**quick(**INLINE, CONTROLLER=simulators.Half, MAX_ENV_STEPS=12_000, SMOOTHNESS=0))
    (controllers,) = set(returns(column="controller_return"))
    assert controllers == pytest.approx(-2, abs=0.3) and scalars("run/eval", "eval/controller_return")
    assert np.mean(returns("episodes", "return")[:15]) > -3.5
    assert returns()[1] > controllers - 0.5 and returns()[-1] > controllers + 0.7 and result.findings == []
    assert d4pg.load_policy("run")([0.5])[0] > 0.33, "and it stands alone"


def test_a_residual_starts_as_the_controller_stays_near_it_and_needs_it():
    d4pg.train(**quick(**INLINE, CONTROLLER=simulators.Half, RESIDUAL=0.1, MAX_ENV_STEPS=8000))
    controllers = returns(column="controller_return")[0]
    assert min(returns()) > 1.05 * controllers and returns()[-1] > controllers + 0.5
    assert 0.43 < d4pg.load_policy("run", controller=simulators.Half)(np.float32([0.8]))[0] <= 0.5 + 1e-6
    for use in (d4pg.load_policy, d4pg.evaluate):
        with pytest.raises(d4pg.Refusal, match="correction to the controller Half"):
            use("run")
    assert d4pg.evaluate("run", 5, against=simulators.Half, CONTROLLER=simulators.Half).difference.mean > 0.4
    assert main(["play", "RUN_DIR=run"]) == 2 and main(["play", "RUN_DIR=run", "CONTROLLER=simulators:Half"]) == 0


def test_logs_are_learnt_from_never_overwritten_and_survive_a_resume(monkeypatch):
    for module in (callbacks, launch):  # for speed: the tests above run the real schedule
        monkeypatch.setattr(module, "SETTLING_UPDATES", 600)
    seen = np.random.default_rng(0).uniform(-0.8, 0.8, 300)
    lines = [f"{index // 10},{x},{x},0" for index, x in enumerate(seen)]
    Path("log.csv").write_text("\n".join(["episode,observation_0,action_0,reward", *lines]))
    settings = quick(**INLINE, DEMONSTRATIONS="log.csv", REPLAY_MEM_SIZE=100, RESUME=True)
    kept = []
    for steps in (400, 800):
        d4pg.train(**settings, MAX_ENV_STEPS=steps)
        Path("log.csv").unlink(missing_ok=True)
        kept.append(checkpoints.open_checkpoint(checkpoints.listed(Path("run/checkpoints"))[-1]).arrays)
    assert returns()[0] > -1
    first, second = (arrays["demonstrations/rows/0"] for arrays in kept)
    assert len(first) == 270 and (first == second).all()


class Limited(simulators.Tracking):
    """The target holds still for an episode, and a move of more than 0.25 breaks the actuator."""

    def draw(self):
        if self.steps == 0:
            self.last = 0.0
            return super().draw()
        return self.observe()

    def miss(self, action):
        assert abs(action[0] - self.last) <= 0.25 + 1e-6
        self.last = float(action[0])
        return super().miss(action)


@pytest.mark.parametrize(("algo", "calls"), [("D4PG", 25), ("PPO", 40)])
def test_a_rate_limit_is_never_broken_and_is_learnt_with(algo, calls):
    rig = Rig(**quick(algo, ENV=Limited, MAX_ACTION_CHANGE=0.25, DISCOUNT_RATE=0.8))
    rig.train(calls)
    assert rig.mean_return() > -1.5


def test_a_controller_at_rest_is_imitated_too():
    rig = Rig(**quick(CONTROLLER=lambda seen: [0.0]))
    rig.feed(50, warm_up=True)
    cloning = Cloning()
    cloning.weight = 1
    assert cloning.extras(rig.learner.sample(beta=1), rig.learner)["cloning_weights"].all()


def test_a_controller_takes_no_masked_action():
    assert Rig(**quick(ENV="simulators:Masked", CONTROLLER=lambda seen: 3)).collect(100, warm_up=True).steps == 100


def test_resume_does_not_turn_a_head_start_into_more_training_of_its_source():
    settings = quick("PPO", LAUNCHER="inline", MAX_ENV_STEPS=100)
    source = d4pg.train(**settings).run_dir
    with pytest.raises(d4pg.Refusal, match="START_FROM begins a new run"):
        d4pg.train(**settings, START_FROM=source, RESUME=True)
