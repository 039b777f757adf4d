import copy
import dataclasses
import functools
import json
import operator
import random
import shutil
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import simulators
from gymnasium import spaces
from helpers import TESTS, python, read_json, rewritten
from policies import random_policy, task_of

import d4pg
from d4pg.commands.export.model import ExportedLaw
from d4pg.policy import controller
from d4pg.policy.stored import StoredPolicy
from d4pg.policy.tracking import PidGains

TRACKED = {"tracking": ((0, 1),), "memory": (0.0, 0.9)}
WITH_PID = TRACKED | {"residual": 0.2, "pid": PidGains((0,), (0,), (0.3,), (0.05,), (0.2,), (0.5,))}


def saved(stored):
    stored.write(Path("policy.npz"))
    return Path("policy.npz")


def loaded(*args, **kwargs):
    return d4pg.load_policy(saved(random_policy(task_of(*args, **kwargs))))


@pytest.mark.slow
def test_loading_imports_neither_tensorflow_nor_a_simulator():
    saved(random_policy(task_of(**WITH_PID)))
    result = python(
        "import sys, d4pg\n"
        "print(d4pg.load_policy('policy.npz')([1, 0, 0]).shape, {'tensorflow', 'gymnasium'} & set(sys.modules))"
    )
    assert result.stdout == "(1,) set()\n", result.stderr


def test_a_policy_of_format_3_gives_the_actions_that_it_gave():
    for name, episode in read_json(TESTS / "fixtures/policy_3/episodes.json").items():
        policy = d4pg.load_policy(TESTS / f"fixtures/policy_3/{name}.npz")
        policy.reset(action=episode["start"])
        actions = [policy(observation) for observation in episode["observations"]]
        np.testing.assert_allclose(actions, episode["actions"], atol=1e-4)


@pytest.mark.parametrize(
    ("observed", "acted", "settings"),
    [
        (spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(-1, 1, (2, 2))), spaces.Discrete(4, start=2), {}),
        (spaces.Box(-1, 1, (2,)), spaces.Dict(x=spaces.Box(0.1, 0.3, (2,), np.float64), y=spaces.MultiBinary(2)), {}),
        (spaces.Box(0, 255, (20, 20, 3), np.uint8), spaces.Box(0, 9, (1,), int), {"frame_size": 8, "greyscale": True}),
    ],
)
def test_a_policy_takes_and_gives_the_simulators_own_forms_and_reset_clears_it(observed, acted, settings):
    policy = d4pg.load_policy(saved(random_policy(task_of(observed, acted, frame_stack=2, **settings), lstm=True)))
    episodes = []
    for _ in range(2):
        policy.reset()
        observed.seed(0)
        episodes.append([policy(observed.sample()) for _ in range(8)])
    assert all(action in acted for action in episodes[0]) and repr(episodes[0]) == repr(episodes[1])


def test_an_action_is_held_for_action_repeat_and_moves_from_where_it_was_taken_over():
    policy = loaded(action_repeat=3, max_action_change=(10.0,))
    policy.reset(action=[19])
    actions = [policy([step / 3, 1, 0]).item() for step in range(6)]
    assert actions == [actions[0]] * 3 + [actions[3]] * 3
    assert 0 < abs(actions[0] - 19) <= 10 and 0 < abs(actions[3] - actions[0]) <= 10
    for junk in ([np.nan], [1, 2], "open"):
        with pytest.raises(d4pg.Refusal, match="action to take over from"):
            policy.reset(action=junk)


@pytest.mark.parametrize("bad", [np.nan, -np.inf, 1e30])
def test_a_bad_input_holds_the_action_and_the_state(bad):
    policy, twin = loaded(frame_stack=2, **TRACKED), d4pg.load_policy("policy.npz")
    with pytest.raises(d4pg.Refusal, match="an action to hold"):
        policy([0, bad, 0])
    before = policy([1, 2, 3])
    with pytest.warns(UserWarning, match=r"observation\[1\].*holds its action") as warned:
        assert policy([0, bad, 0]) == policy([0, bad, 0]) == before == twin([1, 2, 3])
    assert policy.bad_input and len(warned) == 1
    assert policy([2, 2, 1]) == twin([2, 2, 1]) != before and not policy.bad_input


def test_an_observation_of_the_right_size_and_another_form_is_refused():
    policy = loaded(spaces.Dict(gear=spaces.MultiDiscrete([3, 3]), cells=spaces.Box(-9, 9, (2, 4))))
    cells = np.arange(8.0).reshape(2, 4)
    action = policy({"gear": [1, 2], "cells": cells})
    for same in (cells.ravel(), cells[None], list(cells)):
        assert policy({"cells": same, "gear": [1.0, 2.0]}) == action
    for gear, other in [
        ([1, 2], cells.T),
        ([1, 2], list(cells.T)),
        ([1, 2], cells.reshape(2, 2, 2)),
        ([0.5, 2], cells),
    ]:
        with pytest.raises(d4pg.Refusal, match="does not fit"):
            policy({"gear": gear, "cells": other})


def test_a_simulator_whose_signals_lie_in_other_columns_does_not_fit():
    def pair(*keys):
        return spaces.Dict([(key, spaces.Box(0, 1, (1,))) for key in keys])

    stored = random_policy(task_of(pair("a", "b"), pair("x", "y")))
    stored.refuse_unfit(task_of(pair("a", "b", "c"), pair("x", "y"), critic_only=("c",)))
    for observed, acted in [("ba", "xy"), ("ab", "yx"), ("ac", "xy")]:
        with pytest.raises(d4pg.Refusal, match="same keys in the same order"):
            stored.refuse_unfit(task_of(pair(*observed), pair(*acted)))
    assert not task_of(spaces.Box(-9, 9, (2, 3))).fits(task_of(spaces.Box(-9, 9, (3, 2))))


def test_an_input_that_the_policy_cannot_see_is_reported_once():
    stored = random_policy(task_of(spaces.Dict(level=spaces.Box(0, 9, (1,)), wanted=spaces.Box(0, 9, (1,)))))
    stored.network.normalisers["vector"].mean[:], stored.network.normalisers["vector"].scale[:] = [4, 0.1], [2, 0]
    policy = d4pg.load_policy(saved(stored))
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for level, wanted in [(8.9, 0.1), (4, 6), (4, 7), (30, 0.1)]:
            policy({"level": level, "wanted": wanted})
    constant, clipped = (str(warning.message) for warning in warned)
    assert constant.startswith("wanted is 6, but was always 0.1 in training")
    assert clipped.startswith("level is 30") and "clips it to 9." in clipped
    assert ExportedLaw(stored).inputs[0] == ("level", 0, 9, -1, 9)


def test_signals_have_their_names_bounds_and_period():
    observed = spaces.Box(np.float32([-1, -np.inf]), np.float32([8, 2]))
    task = task_of(observed, spaces.Dict(fan=spaces.Discrete(3, start=1)), step_seconds=0.2, action_repeat=4)
    stored = StoredPolicy.read(saved(random_policy(task)))
    assert [signal[:3] for signal in ExportedLaw(stored).inputs] == [
        ("observation_0", -1, 8),
        ("observation_1", -np.inf, 2),
    ]
    assert [signal[:3] for signal in ExportedLaw(stored).outputs] == [("fan", 1, 3)] and task.period == 0.05


class Proportional:
    def __init__(self, gain=2.0):
        self.gain, self.calls = gain, 0

    def __call__(self, observation):
        self.calls += 1
        return [self.gain * observation[0]]


def scaled(observation, gain):
    return [gain * observation[0]]


class Integral:
    total = 0.0

    def reset(self):
        self.total = 0.0

    def __call__(self, observation):
        self.total += observation[0]
        return [50 + self.total]


def load_correction(description, given):
    stored = random_policy(task_of(residual=0.2))
    return d4pg.load_policy(saved(dataclasses.replace(stored, controller=description)), given)


@pytest.mark.filterwarnings("error")
def test_a_correction_knows_its_controller_by_what_it_does():
    def load(trained_with, given):
        return load_correction(controller.identify(trained_with, task_of(residual=0.2)), given)

    by_two, used = functools.partial(scaled, gain=2), Integral()
    load(Proportional, by_two)  # which is the same law in other words
    load(Integral, used)([1, 0, 0])
    load(Integral, used)  # its state is no part of what it is
    for trained_with, given, words in [
        (Proportional, Integral, "controller Proportional, but is given Integral"),
        (Proportional, Proportional(2.02), "Proportional, but it acts otherwise"),
        (by_two, functools.partial(scaled, gain=3), "scaled, but it acts otherwise"),
        (by_two, lambda observation: 1 / 0, "is given <lambda>"),
    ]:
        with pytest.warns(UserWarning, match=words):
            load(trained_with, given)
    with pytest.raises(d4pg.Refusal, match="correction to the controller Proportional"):
        load(Proportional, None)


@pytest.mark.filterwarnings("error")
def test_recognising_a_controller_leaves_its_state_alone():
    task, counting, shared = task_of(residual=0.2), Proportional(), Integral()
    load_correction(controller.identify(counting, task), counting.__call__)
    assert counting.calls == 0

    def through_a_closure(observation):
        return shared(observation)

    description = controller.identify(through_a_closure, task)
    shared.total = 7
    load_correction(description, through_a_closure)
    assert shared.total == 7


@pytest.mark.filterwarnings("error")
def test_a_file_with_the_older_digests_opens_and_knows_its_controller_by_name():
    older = {"name": "Proportional", "code": "0123456789abcdef", "constants": "fedcba9876543210"}
    for description in (older, {}):
        assert load_correction(description, Proportional(2))([1, 0, 0]).shape == (1,)
    with pytest.warns(UserWarning, match="is given Integral"):
        load_correction(older, Integral)
    with pytest.warns(UserWarning, match="acts otherwise"):
        load_correction({"name": "Proportional", "inputs": [[1, 2, 3]], "outputs": [{}]}, Proportional)


def test_a_controller_that_answers_no_made_up_input_is_known_by_its_name():
    pictures = task_of(spaces.Box(0, 255, (8, 8, 1), np.uint8), residual=0.2)
    assert controller.identify(lambda image: [image.mean()], pictures) == {"name": "<lambda>"}
    assert controller.identify(lambda x: {0: [1]}[x[0]], task_of(residual=0.2)) == {"name": "<lambda>"}


def test_a_retuned_loop_is_noticed_although_a_large_error_saturates_it():
    sensors = {"level": spaces.Box(-np.inf, np.inf, (1,)), "wanted": spaces.Box(300, 400, (1,))}
    others = {"camera": spaces.Box(0, 255, (8, 8, 1), np.uint8), "gear": spaces.Discrete(2, start=1)}
    task = task_of(spaces.Dict(sensors | others), residual=0.2, tracking=(("level", "wanted"),))

    def law(gain):
        return lambda x: np.clip(
            gain * {1: 1, 2: 2}[x["gear"]] * (x["wanted"] - x["level"]) + x["camera"].max(), 0, 100
        )

    description = controller.identify(law(5), task)
    assert controller.difference(description, law(5), task) is None
    assert "acts otherwise" in controller.difference(description, law(5.1), task)


def test_bad_files_are_refused_and_nothing_is_unpickled():
    path = saved(random_policy(task_of()))
    Path("cut.npz").write_bytes(path.read_bytes()[:-100])
    Path("text.npz").write_text("hello")
    zipfile.ZipFile("empty.npz", "w").close()
    for name in ("cut.npz", "text.npz", "empty.npz"):
        with pytest.raises(d4pg.Refusal, match="not a whole d4pg policy"):
            d4pg.load_policy(name)
    for changes, words in [
        ({"support": np.array([print], object)}, "not a whole"),
        ({"actor/0": np.zeros((3, 3), np.float32)}, "not a whole"),
        ({"critic/0": np.zeros((3, 3), np.float32)}, "not a whole"),
        ({"support": np.zeros(7)}, "not a whole"),
        ({"header": {"format_version": 99}}, "Upgrade d4pg"),
        ({"header": {"format": "checkpoint"}}, "holds a checkpoint"),
    ]:
        with pytest.raises(d4pg.Refusal, match=words):
            d4pg.load_policy(rewritten(path, **changes))
    with pytest.raises(d4pg.Refusal, match="no policy"):
        d4pg.load_policy(".")


def paths_in(value, path=()):
    yield path
    for key, part in (
        value.items() if isinstance(value, dict) else enumerate(value[:3]) if isinstance(value, list) else ()
    ):
        yield from paths_in(part, (*path, key))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("old", [False, True])
def test_no_damage_to_a_header_gives_a_traceback(old):
    path = TESTS / "fixtures/format_1/PPO_recurrent/policies/last.npz"
    path = path if old else saved(random_policy(task_of(frame_stack=2, **WITH_PID)))
    header, rng = json.loads(np.load(path)["header"].tobytes()), random.Random(0)
    observation = simulators.Disguised().reset(seed=0)[0] if old else [0.5, 0, 0]
    junk = [None, "x", "", -1, 0, 5, 500_000_000, 10**30, 1.5, float("nan"), True, [], [[]], [10**9] * 2, {}, {"a": 1}]
    places, refused = list(paths_in(header))[1:], 0
    with zipfile.ZipFile(path) as original, zipfile.ZipFile("arrays.npz", "w") as arrays:  # so that a copy is quick
        for name in set(original.namelist()) - {"header.npy"}:
            arrays.writestr(name, original.read(name))
    for _ in range(400):
        damaged, (*parents, key) = copy.deepcopy(header), rng.choice(places)
        functools.reduce(operator.getitem, parents, damaged)[key] = rng.choice(junk)
        with zipfile.ZipFile(shutil.copy("arrays.npz", "bad.npz"), "a") as file, file.open("header.npy", "w") as entry:
            np.save(entry, np.frombuffer(json.dumps(damaged).encode(), np.uint8))
        try:
            d4pg.load_policy("bad.npz")(observation)
        except d4pg.Refusal:
            refused += 1
    assert 200 < refused < 400


@pytest.mark.parametrize(
    "change",
    [
        {"discount": "x"},
        {"env": 5},
        {"action_repeat": 0},
        {"frame_stack": 500_000_000},
        {"origin": {"mean_return": "x"}},
    ],
)
def test_a_header_out_of_range_is_refused_on_opening(change):
    path = saved(random_policy(task_of()))
    header = json.loads(np.load(path)["header"].tobytes())
    (header if change.keys() <= header.keys() else header["task"]["wiring"]).update(change)
    with pytest.raises(d4pg.Refusal, match="not a whole d4pg policy"):
        d4pg.load_policy(rewritten(path, header=header))


def test_a_mask_is_obeyed_and_missed():
    policy = loaded(spaces.Box(0, 1, (4,)), spaces.Discrete(4), masked=True)
    assert [policy(np.ones(4), mask=mask) for mask in np.eye(4, dtype=bool)] == [0, 1, 2, 3]
    with pytest.warns(UserWarning, match="trained with action masks"):
        policy(np.ones(4))
    for mask, words in (([0, 0, 0, 0], "allows nothing"), ([1, 1], "one True or False for each of its 4")):
        with pytest.raises(d4pg.Refusal, match=words):
            policy(np.ones(4), mask=mask)


def test_actuators_in_another_order_do_not_fit_and_another_period_is_named():
    trained = dataclasses.replace(
        task_of(action_space=spaces.Box(0, 1, (2,)), step_seconds=4.0), action_names=("heat", "fan")
    )
    assert not dataclasses.replace(trained, action_names=("fan", "heat")).fits(trained)
    assert dataclasses.replace(trained, action_names=("burner", "fan")).fits(trained)
    assert task_of(step_seconds=8.0, action_repeat=2).period_warnings(trained) == []
    assert (
        "period of 4 s, but this simulator steps every 0.5 s" in task_of(step_seconds=0.5).period_warnings(trained)[0]
    )


def test_a_name_that_begins_with_a_tilde_is_a_name_unless_it_is_a_home():
    random_policy(task_of()).write(Path("~no-such-user.npz"))
    assert d4pg.load_policy("~no-such-user.npz")([0, 0, 0]).shape == (1,)
    with pytest.raises(d4pg.Refusal):
        d4pg.load_policy("~no-such-user/best.npz")
