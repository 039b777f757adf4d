"""Whatever a release stored must open. Each folder of fixtures was written by the first release of its format."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import TESTS, read_json, rows, simulator_of, skip_without_its_extra

import d4pg
from d4pg.cli import main
from d4pg.replay.transitions import discounted
from d4pg.storage import checkpoints

FIXTURES = TESTS / "fixtures"
RUNS = sorted(str(path.parent.relative_to(FIXTURES)) for path in FIXTURES.glob("format_*/*/config.json"))


def numbers(action):
    parts = action.values() if isinstance(action, dict) else action if isinstance(action, tuple) else None
    return np.ravel(action) if parts is None else np.concatenate([numbers(part) for part in parts])


@pytest.mark.parametrize("algo", ["D4PG", "PPO", "A3C", "ACER"])
def test_a_policy_of_format_1_gives_the_action_that_it_gave(algo):
    expected = read_json(FIXTURES / "format_1/actions.json")[algo]
    assert d4pg.load_policy(FIXTURES / "format_1" / algo)([0.5]) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("run", [run for run in RUNS if run.split("/")[1] not in ("D4PG", "PPO", "A3C", "ACER")])
def test_a_policy_gives_the_first_actions_that_it_gave(run):
    folder = FIXTURES / run
    config = read_json(folder / "config.json")
    skip_without_its_extra(config["ENV"])
    policy, env = d4pg.load_policy(folder / "policies/last.npz"), simulator_of(config["ENV"]).env
    found = [numbers(policy(env.reset(seed)[0])) for seed in range(3)]
    expected = np.reshape(read_json(folder.parent / "first_actions.json")[folder.name], (3, -1))
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("run", RUNS)
def test_a_run_resumes_whole(run):
    shutil.copytree(FIXTURES / run, "run")
    config, before, scores = read_json("run/config.json"), read_json("run/result.json"), rows("run/eval.csv")
    skip_without_its_extra(config["ENV"])
    (old,) = checkpoints.listed(Path("run/checkpoints"))
    settings = {"ENV": config["ENV"], "RESUME": True, "RUN_DIR": "run", "LAUNCHER": "inline"}
    if run == "format_1/D4PG_window":
        d4pg.train(**settings, MAX_ENV_STEPS=before["env_steps"])  # nothing is left to do, and nothing may change
        assert read_json("run/result.json")["replay_size"] == before["replay_size"]
    after = d4pg.train(**settings, MAX_ENV_STEPS=2 * before["env_steps"])
    assert after.status == "finished" and after.updates > before["updates"]
    full = config["ALGO"] in ("PPO", "A3C") or after.replay_size == config["REPLAY_MEM_SIZE"]
    assert after.replay_size > before["replay_size"] or full
    assert [{name: row[name] for name in own} for row, own in zip(rows("run/eval.csv"), scores, strict=False)] == scores
    assert read_json("run/config.json")["TAU"] == config["TAU"] and old.exists()
    assert d4pg.load_policy("run")


@pytest.mark.slow
def test_every_run_can_be_plotted():
    assert main(["plot", *(str(FIXTURES / run) for run in RUNS), "--output", "a.png"]) == 0


def test_every_transition_of_format_1_keeps_both_of_its_forms():
    (path,) = checkpoints.listed(FIXTURES / "format_1/D4PG_window/checkpoints")
    checkpoint = checkpoints.open_checkpoint(path)
    new, near = checkpoint.arrays["replay/rows/0"], checkpoint.archive["replay/rows/0"]
    window, added = checkpoint.archive["replay/window/0"], int(checkpoint.archive["replay/window/added"])
    assert len(window) < len(near) < added, "both rings have wrapped"
    newest = np.arange(added - len(window), added)
    discount = checkpoint.header.settings["DISCOUNT_RATE"]
    was_n_step = ~np.isclose(near["discounts"], discount) & (new["rewards"][:, 1] == 0)
    for own, old, far in ((new, near, was_n_step), (new[newest % len(new)], window[newest % len(window)], True)):
        far = np.broadcast_to(far, own.shape)
        rewards, discounts = discounted(own, far, discount)
        ends = np.where(far[:, None], own["last_observations"]["vector"], own["next_observations"]["vector"])
        np.testing.assert_allclose(rewards, old["rewards"], rtol=1e-4, atol=1e-4)
        np.testing.assert_allclose(discounts, old["discounts"], rtol=1e-5)
        assert (ends == old["next_observations"]).all() and (own["actions"] == old["actions"]).all()
