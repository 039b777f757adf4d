from pathlib import Path

import gymnasium
import numpy as np
import pytest
import simulators
from helpers import Rig, quick

import d4pg
from d4pg.cli import main
from d4pg.results import export, to_onnx


@pytest.mark.parametrize(
    "settings",
    [
        quick(ENV="simulators:Disguised", USE_BATCH_NORM=True),
        quick(ENV="simulators:Pictured"),
        quick("PPO", RECURRENT=True),
        quick("PPO", ENV="simulators:PicturedChoice", RECURRENT=True),
        quick("A3C"),
        quick("ACER"),
    ],
)
def test_exports_agree_with_load_policy_in_their_own_runtimes(settings):
    policy = d4pg.load_policy(Rig(**settings).shake().save())
    env = getattr(simulators, settings["ENV"].split(":")[1])()
    space = env.action_space
    span = np.max(space.high - space.low) if isinstance(space, gymnasium.spaces.Box) else 1
    for kind in ("onnx", "litert", "savedmodel"):
        assert main(["export", "policy.npz", "--format", kind, "--output", f"out/{kind}"]) == 0
        run = export._format(kind)[1](Path("out", kind))
        policy.reset()
        state = {"memory": np.zeros((1, 128), np.float32)} if settings.get("RECURRENT") else {}
        observation, _ = env.reset(seed=0)
        for _ in range(10):
            flat = (
                observation
                if np.ndim(observation) == 3
                else gymnasium.spaces.flatten(env.observation_space, observation)
            )
            got, action = run(observations=flat[None].astype(np.float32), **state), policy(observation)
            state = {"memory": got["next_memory"]} if state else {}
            assert got["actions"].shape == (1, *np.shape(action))
            assert np.abs(got["actions"][0] - action).max() <= 1e-5 * span
            observation = env.step(action)[0]


def test_an_export_that_differs_is_not_kept_and_nothing_is_overwritten(monkeypatch, capsys):
    Rig(**quick()).shake().save()
    Path("mine").write_text("mine")
    assert main(["export", "policy.npz", "--format", "onnx", "--output", "mine"]) == 2
    monkeypatch.setattr(to_onnx, "load", lambda path: lambda observations: {"actions": observations * 0})
    assert main(["export", "policy.npz", "--format", "onnx", "--output", "new"]) == 1
    assert "differs from the policy" in capsys.readouterr().err
    assert sorted(path.name for path in Path().iterdir()) == ["mine", "policy.npz"]
