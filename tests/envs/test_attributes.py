"""Setting a simulator's attributes from outside, as a curriculum does."""

import contextlib

import gymnasium
import numpy as np
import pytest
from helpers import finish, simulators_of

from d4pg import Refusal
from d4pg.envs.simulator import Scenario
from d4pg.envs.vector import LockstepSimulators


class Shop(gymnasium.Env):
    """Its reward is its price, and it shows the price that it had at the reset."""

    observation_space = action_space = gymnasium.spaces.Box(-9, 9, (1,))

    def __init__(self, length=2):
        self.price, self.length = 1.0, length

    @property
    def fixed(self):
        return 0

    def reset(self, seed=None, options=None):
        self.steps, self.shown = 0, np.float32([self.price])
        return self.shown, {}

    def step(self, action):
        self.steps += 1
        return self.shown, self.price, False, self.steps == self.length, {}


class Forwarding:
    """A wrapper in the old gym's manner."""

    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        return getattr(self.env, name)


def wrapped_shop(length=2):
    return Forwarding(gymnasium.Wrapper(Shop(length)))


def rewards(batch):
    return finish(batch.step(np.zeros((batch.count, 1)), np.arange(batch.count))).rewards.tolist()


def test_attributes_hold_from_the_next_reset_and_on_simulators_that_are_made_later():
    batch = simulators_of(wrapped_shop)
    finish(batch.start({0: Scenario()}))
    batch.set_attributes({"price": 3.0})
    assert rewards(batch) == [1]
    finish(batch.grow(3))
    finish(batch.start({0: Scenario(), 1: Scenario(), 2: Scenario(plant={"length": 5})}))
    assert batch.frames["vector"].ravel().tolist() == rewards(batch) == [3, 3, 3]
    batch.set_attributes({"price": 3.0})
    assert not any(env._pending for env in batch.envs)


@pytest.mark.parametrize(("name", "cause"), [("prize", "neither the simulator nor a wrapper"), ("fixed", "setter")])
def test_an_attribute_that_cannot_be_set_is_refused(name, cause):
    batch = simulators_of(wrapped_shop)
    with pytest.raises(Refusal, match=f"{name}.*{cause}"):
        batch.set_attributes({name: 3.0})
        finish(batch.start({0: Scenario()}))


@pytest.mark.parametrize(
    ("kind", "mode"), [("Sync", "NextStep"), ("Sync", "SameStep"), ("Sync", "Disabled"), ("Async", "SameStep")]
)
def test_each_row_of_a_vector_changes_as_its_own_episode_ends(kind, mode):
    def shops():
        makers = [lambda length=length: gymnasium.Wrapper(Shop(length)) for length in (1, 3)]
        return getattr(gymnasium.vector, f"{kind}VectorEnv")(makers, autoreset_mode=mode)

    with contextlib.closing(LockstepSimulators(simulators_of(shops))) as batch:
        finish(batch.start({0: Scenario(), 1: Scenario()}))
        batch.set_attributes({"price": 3.0})
        first, second = zip(*[rewards(batch) for _ in range(5)], strict=True)
        assert first[0] == 1 and first[2] == 3
        assert second[:3] == (1, 1, 1) and second[4] == 3
        with pytest.raises(Refusal, match="prize"):
            batch.set_attributes({"prize": 3.0})
