from pathlib import Path

import pytest
from helpers import quick, read_json, rows

import d4pg
from d4pg.policy.stored import StoredPolicy
from d4pg.training.evaluation import rank
from d4pg.training.findings import Evidence, findings

INLINE = {"LAUNCHER": "inline", "RUN_DIR": "run", "NUM_EPS_EVAL": 10, "EVAL_EVERY": 1000, "REPRODUCIBLE": True}
ROUGH = {"SMOOTHNESS": 0, "DISCOUNT_RATE": 0.5}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (None, {}),
        ("no_progress", {"ENV": "simulators:Constant", "MAX_ENV_STEPS": 1000}),
        ("ends_early", {"ENV": "simulators:Tripping", "DISCOUNT_RATE": 0.95}),
        ("chatter", {"ENV": "simulators:Flipping", **ROUGH}),
        ("saturation", {"ENV": "simulators:Unreachable", "ALGO": "PPO", "ROLLOUT_STEPS": 64, "MAX_ENV_STEPS": 8000}),
        ("outliers", {"ENV": "simulators:Glitch", "ENV_KWARGS": {"at": [700], "reward": -1e6}}),
        ("below_controller", {"CONTROLLER": "numpy:array", "MAX_ENV_STEPS": 1000}),
        ("overestimation", {"ENV": "simulators:Constant", "EVAL_ENV_KWARGS": {"gain": -5}, **ROUGH}),
        ("last_below_best", {"ENV": "simulators:Tracking", "EVAL_ENV_KWARGS": {"gain": -1}, "EVAL_EVERY": 100}),
    ],
)
def test_a_run_earns_its_finding_and_a_healthy_one_has_none(kind, settings, capsys):
    result = d4pg.train(**quick(MAX_ENV_STEPS=5000, **INLINE) | settings)
    kinds, said = [finding["kind"] for finding in result.findings], capsys.readouterr().err
    assert kind in kinds if kind else not kinds
    assert read_json("run/result.json")["findings"] == result.findings
    assert all(finding["text"] in said for finding in result.findings)


def test_noise_is_no_progress_and_no_fall():
    returns = [-12.0, -8.0] * 5
    row = {"mean_return": -10.5, "std_return": 2.0}
    assert [own["kind"] for own in findings([row], Evidence(returns, [-7.0, -12.0] * 5))] == ["no_progress"]
    assert not findings([row | {"mean_return": -5.5}], Evidence(returns, [own + 5 for own in returns]))


def test_a_policy_that_trips_never_beats_one_that_does_not():
    tripping, whole = {"mean_return": -3, "tripped": 1.0}, {"mean_return": -50, "tripped": 0.0}
    assert rank(whole, None) > rank(tripping, None) and rank(tripping, "mean_return") > rank(whole, "mean_return")


def test_best_by_picks_the_best_policy():
    settings = quick(**INLINE | {"EVAL_EVERY": 500}, MAX_ENV_STEPS=2500)
    d4pg.train(**settings, BEST_BY="-mean_return")
    worst = min(rows("run/eval.csv"), key=lambda row: float(row["mean_return"]))
    assert StoredPolicy.read(Path("run")).origin["updates"] == int(worst["updates"]) < 500
    with pytest.raises(d4pg.Refusal, match="Did you mean mean_return"):
        d4pg.train(**settings | {"RUN_DIR": "other"}, BEST_BY="mean_retrun")
