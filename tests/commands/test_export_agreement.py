"""Training's rollout loop, load_policy and every export act alike over whole episodes, whatever the control law."""

import tempfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import finish, source_of
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from policies import random_policy

import d4pg
from d4pg.acting.actors import PolicyActor
from d4pg.acting.evaluator import play
from d4pg.commands.export import export, to_c, to_fmu
from d4pg.commands.export.model import ExportedLaw, TensorModel
from d4pg.envs.simulator import Scenario
from d4pg.policy.preprocessing import Preprocessing
from d4pg.policy.tracking import PidGains

STEPS = 13
WITHOUT_SHRINKING = [Phase.explicit, Phase.generate]  # which would export hundreds of times
VALVES = spaces.Box(np.float32([0, -2]), np.float32([100, 6]))
CHOICES = spaces.MultiDiscrete([2, 3], start=[1, -1])
# The camera comes first, so that a flat input is not in the network's order.
SENSORS = spaces.Dict(
    camera=spaces.Box(0, 255, (8, 8, 1), np.uint8), level=spaces.Box(-9, 9, (2,)), wanted=spaces.Box(-2, 2, (2,))
)
TRACKING, GAINS = (("level", "wanted"),), PidGains((1,), (0,), (0.3,), (0.05,), (0.2,), (0.5,))


class Tanks(gymnasium.Env):
    """It keeps every observation that it gave, with its mask and the action that it then got."""

    observation_space, dt = SENSORS, 0.1

    def __init__(self, masked):
        self.masked, self.action_space, self.episodes = masked, CHOICES if masked else VALVES, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.wanted = self.np_random.uniform(-1, 1, (2, 2)).astype(np.float32)
        self.episodes.append([])
        return self.observe()

    def observe(self):
        camera = self.np_random.integers(256, size=(8, 8, 1), dtype=np.uint8)
        self.observation = {"camera": camera, "level": self.level, "wanted": self.wanted}
        self.mask = np.concatenate([self.np_random.permutation(n) != self.np_random.integers(2 * n) for n in (2, 3)])
        return self.observation, {"action_mask": self.mask} if self.masked else {}

    def step(self, action):
        self.episodes[-1].append((self.observation, self.mask if self.masked else None, np.array(action)))
        self.level = np.float32(0.8 * self.level + 0.5 * np.sin(action))
        observation, info = self.observe()
        return observation, 0.0, False, len(self.episodes[-1]) == STEPS, info


def controller(observation):
    return [50 + 90 * observation["level"][0], observation["wanted"][1]]


@st.composite
def laws(draw):
    """Whether the actions are masked choices, and the fields of Preprocessing."""
    options = {
        "frame_stack": draw(st.sampled_from([1, 3])),
        "action_repeat": draw(st.sampled_from([1, 3])),
        "memory": draw(st.sampled_from([(), (0.0, 0.8)])),
        "tracking": draw(st.sampled_from([None, TRACKING])),
    }
    if draw(st.integers(0, 3)) == 3:
        return True, options
    options["max_action_change"] = draw(st.sampled_from([None, (7.0, 1.0)]))
    if draw(st.booleans()):
        options |= {"residual": 0.3, "has_controller": True}
        options["pid"] = draw(st.sampled_from([None, GAINS])) if options["tracking"] else None
    return False, options


def flat_actions(kind, path, law, episode):
    rows = []
    for observation, mask, _ in episode:
        extras = [mask] if law.task.masked else [controller(observation)] * law.takes_controller_action
        rows.append(np.concatenate([spaces.flatten(SENSORS, observation), *extras]))
    return (to_c.run(path, "law", np.array([rows])) if kind == "c" else to_fmu.run(path, np.array([rows])))[0]


def named_actions(kind, path, law, episode):
    task, memory_size = law.task, TensorModel(law).inputs.get("memory")
    run, actions = export.backend(kind)[1](path), []
    stack = task.preprocessing.frame_stack if task.preprocessing.action_repeat == 1 else 1
    state = {"memory": np.zeros((1, *memory_size), np.float32)} if memory_size else {}
    for step, (observation, mask, _) in enumerate(episode):
        frames = [episode[max(0, step - age)][0] for age in reversed(range(stack))]
        inputs = {
            "observations": np.concatenate([[*frame["level"], *frame["wanted"]] for frame in frames]),
            "image_0": np.concatenate([frame["camera"] for frame in frames], -1),
        }
        inputs |= {"mask": mask} if task.masked else {}
        inputs |= {"controller_action": controller(observation)} if law.takes_controller_action else {}
        results = run(**{name: np.float32([value]) for name, value in inputs.items()}, **state)
        state = {"memory": results["next_memory"]} if state else {}
        actions.append(results["actions"][0].copy())
    return np.array(actions)


def assert_alike(law, seed, kinds):
    masked, options = law
    simulators = source_of(Tanks, masked=masked).with_controller(None if masked else controller)
    simulators = simulators.make(Preprocessing(**options))
    plant = simulators.envs[0].env.unwrapped
    finish(simulators.start({0: Scenario(seed)}))  # which shows whether it has masks
    task = simulators.task
    stored = random_policy(task, seed, lstm=seed % 3 == 0, deterministic=seed % 2 == 0)
    finish(play(simulators, PolicyActor(stored.network), [Scenario(seed), Scenario(seed + 1)]))
    episode = plant.episodes[-1]  # the second, so that a state left over from the first would show
    trained = np.array([action for *_, action in episode])
    assert len(trained) == STEPS

    with tempfile.TemporaryDirectory() as folder:
        stored.write(file := Path(folder, "policy.npz"))
        policy = d4pg.load_policy(file, controller)
        assert np.array([policy(observation, mask) for observation, mask, _ in episode]) == pytest.approx(
            trained, abs=2e-3
        )
        exported = ExportedLaw(stored)
        for kind in kinds:
            path = d4pg.export(file, kind, Path(folder, f"law.{kind}"))
            if kind in ("c", "fmu"):
                actions = flat_actions(kind, path, exported, episode)
            else:
                actions = named_actions(kind, path, exported, episode)
            if exported.gives_correction:
                repeat = task.preprocessing.action_repeat
                base = [controller(episode[step - step % repeat][0]) for step in range(STEPS)]
                actions = np.clip(np.clip(base, VALVES.low, VALVES.high) + actions, VALVES.low, VALVES.high)
            assert actions == pytest.approx(trained, abs=2e-3), kind


EVERYTHING = {"frame_stack": 3, "action_repeat": 3, "memory": (0.0, 0.8), "tracking": TRACKING}
RATE_LIMITED_RESIDUAL = {"max_action_change": (7.0, 1.0), "residual": 0.3, "has_controller": True}


@settings(max_examples=16, phases=WITHOUT_SHRINKING)
@given(laws(), st.integers(0, 1000))
def test_onnx_acts_as_training_does(law, seed):
    assert_alike(law, seed, ["onnx"])


@pytest.mark.slow
@settings(max_examples=4, phases=WITHOUT_SHRINKING)
@given(laws(), st.integers(0, 1000))
def test_c_acts_as_training_does(law, seed):
    assert_alike(law, seed, ["c"])


@pytest.mark.slow
@pytest.mark.parametrize("law", [(True, EVERYTHING), (False, EVERYTHING | RATE_LIMITED_RESIDUAL | {"pid": GAINS})])
def test_the_fmu_and_the_header_in_it_act_as_training_does(law):
    assert_alike(law, 0, ["fmu"])


@pytest.mark.slow
@pytest.mark.parametrize("law", [(True, EVERYTHING), (False, EVERYTHING | RATE_LIMITED_RESIDUAL)])
def test_tensorflows_formats_act_as_training_does(law):
    assert_alike(law, 3, ["savedmodel", "litert", "keras"])
