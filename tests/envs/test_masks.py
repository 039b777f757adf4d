import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import Rig, quick, raw_rollouts, simulators_of
from simulators import Scripted

from d4pg import Refusal
from d4pg.policy.actions import mask_in, read_mask

TWO, VALVE = spaces.Discrete(2), spaces.Box(0, 1, (1,))


@pytest.mark.parametrize(
    ("space", "given", "flags"),
    [
        (spaces.Tuple([TWO, TWO]), (None, [1, 0]), "1110"),
        (spaces.Tuple([TWO, VALVE, TWO]), ([0, 1], None, None), "01111"),
        (spaces.Tuple([TWO, VALVE, TWO]), ([0, 1], [1, 0]), "01110"),
        (spaces.Dict(a=TWO, b=VALVE, c=TWO), {"c": np.int8([1, 0]), "a": None}, "11110"),
        (spaces.MultiDiscrete([2, 3]), (None, np.int8([0, 1, 0])), "11010"),
        (spaces.MultiDiscrete([2, 3]), [True, False, False, True, True], "10011"),
        (spaces.MultiBinary(3), np.int8([0, 1, 2]), "100111"),
        (spaces.MultiBinary(2), [0, 1, 1, 1], "0111"),
        (spaces.Tuple([spaces.MultiBinary(2), TWO]), (np.int8([2, 0]), [0, 1]), "111001"),
    ],
)
def test_masks_in_every_form(space, given, flags):
    actions = simulators_of(Scripted, action_space=space).actions
    assert read_mask(actions, given).tolist() == [flag == "1" for flag in flags]


@pytest.mark.parametrize("given", [[1, 0, 1], {"a": [1, 1]}, "all", ([1, 0, 1], [1]), [0, -np.inf, 0, 0], [0, 1, 2, 3]])
def test_a_mask_of_another_size_or_of_logits_or_indices_is_refused(given):
    with pytest.raises(Refusal, match="each of its 4 options"):
        read_mask(simulators_of(Scripted, action_space=spaces.Tuple([TWO, TWO])).actions, given)


def test_the_keys_that_hold_a_mask():
    holders = [{"action_mask": 1}, {"action_masks": 1}, {"obs": 0, "mask": 1}, {"image": 0, "mask": 1}, None]
    assert [mask_in(holder) for holder in holders] == [1, 1, 1, None, None]


def test_a_vector_takes_masks_that_are_tuples_in_the_observation():
    class Pair(gymnasium.Env):
        action_space = spaces.Tuple([TWO, TWO])
        observation_space = spaces.Dict(action_mask=spaces.Tuple([spaces.MultiBinary(2)] * 2))
        shown = {"action_mask": (np.int8([0, 1]), np.int8([1, 0]))}  # noqa: RUF012

        def reset(self, *, seed=None, options=None):
            return self.shown, {}

        def step(self, action):
            return self.shown, 0.0, False, False, {}

    rig = Rig(raw_rollouts, ENV=lambda: gymnasium.vector.SyncVectorEnv([Pair] * 2), ALGO="PPO")
    assert (rig.collect(20, warm_up=True).experience.actions == [0, 1, 1, 0]).all()


class Gate(gymnasium.Env):
    """Allows one option of three at a time. Its last info has no mask."""

    action_space = spaces.Discrete(3)
    observation_space = spaces.Dict(observation=VALVE, action_mask=spaces.MultiBinary(3))

    def __init__(self, where="info", length=4):
        self.where, self.length = where, length
        if where != "observation":
            self.observation_space = VALVE

    def show(self):
        self.open = self.np_random.integers(3)
        mask, level = np.int8(np.arange(3) == self.open), np.float32([self.steps / 9])
        if self.where == "observation":
            return {"observation": level, "action_mask": mask}, {}
        return level, {"action_mask": mask} if self.where == "info" and self.steps < self.length else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show()

    def step(self, action):
        assert action == self.open or self.where == "nowhere", "a masked action was taken"
        self.steps += 1
        observation, info = self.show()
        return observation, 1.0, self.steps == self.length, False, info


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize("where", ["info", "observation"])
@pytest.mark.parametrize("repeat", [1, 3])
def test_no_masked_action_is_taken_after_a_reset_or_within_a_repeat(mode, where, repeat):
    def make():
        makers = [lambda length=length: Gate(where, length) for length in (4, 4, 5)]
        return gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode) if mode else Gate(where)

    report = Rig(**quick(ENV=make, ACTION_REPEAT=repeat)).collect(150, warm_up=True)
    assert len(report.episodes) > 20


def test_a_row_that_gives_no_mask_may_take_any_action():
    rig = Rig(raw_rollouts, ENV=lambda: gymnasium.vector.SyncVectorEnv([lambda: Gate("nowhere"), Gate]))
    rollout = rig.collect(80, warm_up=True).experience
    allowed = rollout.observations["mask"].sum(-1)
    assert set(allowed[rollout.valid[:, 0], 0]) == {3} and set(allowed[rollout.valid[:, 1], 1]) == {1}
