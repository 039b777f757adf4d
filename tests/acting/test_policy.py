import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import simulators
from helpers import Rig, python, quick

import d4pg
from d4pg.acting.policy import StoredPolicy


def test_loading_imports_neither_tensorflow_nor_a_simulator():
    Rig(**quick(ENV="Pendulum-v1")).save()
    result = python(
        "import sys, d4pg\n"
        "print(d4pg.load_policy('policy.npz')([1, 0, 0]).shape, {'tensorflow', 'gymnasium'} & set(sys.modules))"
    )
    assert result.stdout == "(1,) set()\n", result.stderr


@pytest.mark.parametrize(
    "settings",
    [
        quick(ENV="simulators:Disguised", FRAME_STACK=2),
        quick("PPO", ENV="simulators:Choosing", RECURRENT=True),
        quick("A3C", ENV="simulators:Pictured", FRAME_STACK=3, FRAME_SIZE=16, GREYSCALE=True),
    ],
)
def test_a_policy_takes_and_gives_the_simulators_own_forms_and_reset_clears_it(settings):
    policy = d4pg.load_policy(Rig(**settings).shake().save())
    env, episodes = getattr(simulators, settings["ENV"].split(":")[1])(), []
    for _ in range(2):
        policy.reset()
        observation, _ = env.reset(seed=0)
        episodes.append([])
        for _ in range(5):
            action = policy(observation)
            episodes[-1].append((np.asarray(action).tolist(), policy._memory.tolist()))
            observation = env.step(action)[0]  # which checks the action against its space
    assert episodes[0] == episodes[1]


def rewritten(path, **changes):
    with np.load(path) as original:
        arrays = dict(original)
    header = json.loads(arrays["header"].tobytes()) | changes.pop("header", {})
    np.savez("changed.npz", **arrays | changes | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    return "changed.npz"


def test_bad_files_are_refused_and_nothing_is_unpickled():
    path = Rig(**quick()).save()
    Path("cut.npz").write_bytes(path.read_bytes()[:-100])
    Path("text.npz").write_text("hello")
    zipfile.ZipFile("empty.npz", "w").close()
    for name in ("cut.npz", "text.npz", "empty.npz"):
        with pytest.raises(d4pg.Refusal, match="not a whole d4pg policy"):
            d4pg.load_policy(name)
    for changes, words in [
        ({"support": np.array([print], object)}, "not a whole"),
        ({"actor/0/0": np.zeros((3, 3))}, "not a whole"),
        ({"header": {"format_version": 99}}, "Upgrade d4pg"),
        ({"header": {"format": "checkpoint"}}, "holds a checkpoint"),
    ]:
        with pytest.raises(d4pg.Refusal, match=words):
            d4pg.load_policy(rewritten(path, **changes))
    with pytest.raises(d4pg.Refusal, match="no policy"):
        d4pg.load_policy(".")


def test_a_file_cannot_name_just_any_function_as_its_environment():
    header = {"env": "os:makedirs", "env_kwargs": {"name": "made"}}
    stored = StoredPolicy.read(rewritten(Rig(**quick()).save(), header=header))
    with pytest.raises(d4pg.Refusal, match="If you trust it"):
        stored.source().make(stored.task.controls)
    assert not Path("made").exists()
