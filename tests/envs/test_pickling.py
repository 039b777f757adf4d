"""Workers step the simulator that the user's process would, or the difference is named."""

import importlib
import os
import sys
from pathlib import Path

import gymnasium
import pytest
from helpers import python, source_of

import d4pg
from d4pg.envs.source import EnvSource
from d4pg.policy.preprocessing import Preprocessing
from d4pg.user_code import import_file

SHOP = """
import os, time
import gymnasium, numpy as np

TARIFF = 1.0
COSTS = {"rent": 0.0}
WEIGHTS = np.zeros(2)
RNG = np.random.default_rng()
STARTED = time.time()

class Shop(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))
    tip = 0.0

    def __init__(self):
        import shop_taxes
        self.tax = shop_taxes.RATE

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return RNG.random(1, np.float32), {}

    def step(self, action):
        return np.float32([0]), TARIFF + COSTS["rent"] + WEIGHTS.sum() + self.tip + self.tax, True, False, {}
"""


@pytest.fixture
def shop():
    Path("shop.py").write_text(SHOP)
    Path("shop_taxes.py").write_text("RATE = 0.0")
    sys.path.insert(0, os.getcwd())
    importlib.invalidate_caches()
    yield importlib.import_module("shop")
    for name in ("shop", "shop_taxes"):
        sys.modules.pop(name, None)


def score(env, agents=1):
    return d4pg.evaluate(lambda seen: [0.0], agents, ENV=env, NUM_AGENTS=agents).mean


@pytest.mark.parametrize("env", ["class", "shop.py:Shop", "Shop-v0"])
def test_constants_that_a_cell_changed_reach_the_workers(shop, env, monkeypatch, capsys):
    monkeypatch.setitem(gymnasium.registry, "Shop-v0", gymnasium.envs.registration.EnvSpec("Shop-v0", "shop:Shop"))
    shop.Shop().reset()
    shop.TARIFF = 500.0
    shop.COSTS["rent"] = 40.0
    shop.Shop.tip = 3.0
    sys.modules["shop_taxes"].RATE = 0.25
    assert score(shop.Shop if env == "class" else env) == 543.25
    said = capsys.readouterr().err
    assert "TARIFF, COSTS, Shop.tip" in said and "Warning" not in said


def test_any_other_difference_is_named_once(shop, capsys):
    shop.WEIGHTS[0] = 7
    shop.Shop.max_episode_steps = 5
    Path("shop.py").write_text(SHOP.replace("True, False", "False, not False"))
    assert score(shop.Shop, agents=2) == 1
    assert capsys.readouterr().err.count("another WEIGHTS, Shop.step, Shop.max_episode_steps than") == 1


def test_a_file_that_is_named_again_after_an_edit_is_run_as_it_is_now(shop):
    Path("shop_named.py").write_text(SHOP)
    import_file(Path("shop_named.py"))
    Path("shop_named.py").write_text(SHOP.replace("TARIFF = 1.0", "TARIFF = 2.0"))
    os.utime("shop_named.py", (1, 1))
    assert score("shop_named.py:Shop") == 2


def test_a_file_that_is_edited_during_the_work_is_named(shop, capsys):
    Path("shop_edited.py").write_text(SHOP)
    source = source_of("shop_edited.py:Shop")
    os.utime("shop_edited.py", (source.packed_at + 1,) * 2)
    source.make(Preprocessing())
    assert "shop_edited.py was edited" in capsys.readouterr().err


def test_a_scripts_main_guard_and_a_patch_of_an_installed_simulator_reach_the_workers():
    Path("shop_taxes.py").write_text("RATE = 0.0")
    result = python(
        SHOP + "class Swinging(Shop):\n"
        "    def __init__(self):\n"
        "        from gymnasium.envs.classic_control import pendulum\n"
        "        self.tax = pendulum.DEFAULT_Y\n"
        "if __name__ == '__main__':\n"
        "    import d4pg\n"
        "    from gymnasium.envs.classic_control import pendulum\n"
        "    TARIFF, pendulum.DEFAULT_Y = 500.0, 20.0\n"
        "    print(d4pg.evaluate(lambda seen: [0.0], 1, ENV=Swinging, NUM_AGENTS=1).mean)\n"
    )
    assert result.stdout.split()[-1:] == ["520.0"] and "another" not in result.stderr, result.stderr


def test_further_parts_travel_as_the_controller_does(shop):
    source = EnvSource.pack("Pendulum-v1", "Pendulum-v1", {}, parts={"exploration": shop.Shop, "gain": lambda: 3})
    assert source.root() == Path.cwd() and source_of("Pendulum-v1").open_parts() is None
    parts = source.relative_to(Path.cwd()).open_parts()
    assert parts["exploration"] is shop.Shop and parts["gain"]() == 3
