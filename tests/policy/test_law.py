import numpy as np
import pytest
from gymnasium import spaces
from policies import random_policy, task_of

from d4pg.commands.export.model import ExportedLaw, TensorModel
from d4pg.errors import Refusal
from d4pg.policy.controller import Controller
from d4pg.policy.deployed import Policy, needs_controller
from d4pg.policy.graph import NUMPY
from d4pg.policy.law import ControlLaw, replay_log
from d4pg.policy.tracking import PidGains

VALVES = spaces.Box(np.float32([0, -2]), np.float32([100, 6]))
CHOICES = spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[1, -1]), spaces.Box(0, 5, (1,))])
SENSORS = spaces.Dict(
    camera=spaces.Box(0, 255, (8, 8, 1), np.uint8), level=spaces.Box(-3, 3, (2,)), wanted=spaces.Box(-3, 3, (2,))
)
GAINS = PidGains((1,), (0,), (0.3,), (0.05,), (0.2,), (0.5,))


def frames_of(task, rows):
    return np.stack([task.observer.encode(row) for row in rows])


def test_memory_is_each_signals_distance_from_its_leaky_averages():
    task = task_of(spaces.Box(-99, 99, (1,)), memory=(0.0, 0.5))
    law = ControlLaw(task, 1)
    law.reset(position=np.array([[25.0]]))
    seen = []
    for level, action in [(10, 0.5), (14, 0.5), (14, 0.5)]:
        seen.append(law.observe(frames_of(task, [[level]])))
        law.apply(np.float32([[action]]), seen[-1])
    # The level's averages with a pole of 0.5 are 10, 10 and 12. The valve goes from -0.5 to 0.5.
    assert [row["memory"][0].tolist() for row in seen] == [[0, 0, 0, 0], [4, 1, 4, 1], [0, 0, 2, 0.5]]


def test_tracking_shows_errors_and_moves_from_where_the_actuator_stands():
    task = task_of(tracking=((0, 2),))
    law = ControlLaw(task, 3)
    law.reset(position=np.array([[20.0], [20.0], [np.nan]]))
    seen = law.observe(frames_of(task, [[40, 7, 45]] * 3))
    assert seen["errors"].tolist() == [[5]] * 3
    asked = np.float32([[0], [1], [0.5]])
    applied = law.apply(asked, seen)
    assert task.actions.to_numbers(applied)[:, 0] == pytest.approx([20, 45, 50 + 25 * 1.17520 / 3.62686])
    assert task.actions.asking_for(applied, seen) == pytest.approx(asked, abs=1e-6)


def test_the_pid_follows_its_equations_and_leaves_an_unpaired_actuator():
    task = task_of(action_space=VALVES, tracking=((0, 2), (1, 2)), residual=0.1, pid=GAINS)
    law = ControlLaw(task, 1)
    law.reset(position=np.array([[60.0, 0.0]]))
    suggested = [law.observe(frames_of(task, [[0, level, 3]]))["suggestion"][0] for level in (2, 3, -7, 3)]
    # The integral goes 0.2, 0.25, 0.25, 0.75, and the filtered rate 0, 0.5, -4.75, 2.625.
    unwound = 0.75 + (1 - (3 + 0.75 + 0.95)) * 0.05 / 0.35  # the third step saturates
    assert np.array(suggested)[:, 0] == pytest.approx([0.3 + 0.25, 0.25 - 0.1, 1, unwound - 0.525], abs=1e-6)
    assert np.array(suggested)[:, 1] == pytest.approx([-0.5] * 4)


def test_plants_keep_their_own_state_and_a_log_gives_the_same_observations():
    task, rng = task_of(frame_stack=3, memory=(0.5, 0.9), max_action_change=(10.0,)), np.random.default_rng(0)
    frames, applied = frames_of(task, rng.normal(size=(9, 3))), np.float32(rng.uniform(-1, 1, (9, 1)))
    law, seen = ControlLaw(task, 2), task.observer.blank(9)
    for row, column in [(0, 0), (1, 0), (4, 1), (2, 0), (5, 1), (3, 0), (7, 0), (6, 1), (8, 0)]:
        if row in (0, 4, 7):
            law.reset([column], task.actions.to_numbers(applied[[row]]))
        seen[row] = law.observe(frames[[row]], [column])[0]
        law.override(applied[[row]], [column])
    replayed = replay_log(task, frames, applied, np.isin(np.arange(9), (0, 4, 7)))
    for name in task.observer.fields:
        assert replayed[name] == pytest.approx(seen[name], abs=1e-6)
    assert seen["vector"][8].tolist() == frames["vector"][[7, 7, 8]].ravel().tolist()


@pytest.mark.parametrize(
    ("space", "tracking", "words"),
    [
        (SENSORS, ("level", "set_point"), "Give one of its keys: 'level', 'wanted'"),
        (SENSORS, (0, 1), "Give one of its keys"),
        (None, (0, 3), "an index from 0 to 2"),
        (None, (2, -1), "which is itself"),
        (spaces.Dict(a=spaces.Box(0, 1, (3,)), b=spaces.Box(0, 1, (2,))), ("a", "b"), "of 3 and 2 numbers"),
    ],
)
def test_tracking_of_what_is_not_there_is_refused(space, tracking, words):
    with pytest.raises(Refusal, match=words):
        task_of(space, tracking=(tracking,)).observer  # noqa: B018


def random_task(rng):
    def one_of(*options):
        return options[rng.integers(len(options))]

    options = {"frame_stack": one_of(1, 3), "action_repeat": one_of(1, 3), "memory": one_of((), (), (0.0, 0.8))}
    options["tracking"] = one_of(None, (("level", "wanted"),))
    if one_of(True, False, False):
        return task_of(SENSORS, CHOICES, masked=one_of(True, False), **options)
    options |= {"max_action_change": one_of(None, (7.0, 1.0)), "residual": one_of(None, 0.3)}
    options["pid"] = one_of(None, GAINS) if options["residual"] and options["tracking"] else None
    return task_of(SENSORS, VALVES, **options)


def hand_written(observation):
    return [50 + 40 * observation["level"][0], observation["wanted"][1]]


def as_in_training(stored, observations, masks, start):
    """One decision for ACTION_REPEAT steps, or until the mask forbids it."""
    task, actions = stored.task, stored.task.actions
    law, memory, held, numbers = ControlLaw(task, 1), stored.network.blank_memory(1), 0, []
    law.reset(position=actions.numbers_in(start)[None])
    applied = np.zeros((1, actions.size))
    for observation, mask in zip(observations, masks, strict=True):
        if not held or applied[0, ~mask].any():
            frames = task.observer.encode(observation)[None]
            if task.masked:
                frames["mask"] = mask
            if needs_controller(stored):
                frames["suggestion"] = Controller(hand_written)(observation, actions)
            seen = law.observe(frames)
            chosen, memory = stored.network.act(seen, memory)
            applied, held = law.apply(chosen, seen), task.preprocessing.action_repeat
        held -= 1
        numbers.append(actions.to_numbers(applied)[0])
    return np.array(numbers)


@pytest.mark.parametrize("seed", range(48))
def test_training_load_policy_and_the_exported_graph_act_alike(seed):
    rng = np.random.default_rng(seed)
    task = random_task(rng)
    stored, actions = random_policy(task, seed, lstm=seed % 3 == 0, deterministic=seed % 2 == 0), task.actions
    space = CHOICES if actions.choices else VALVES
    SENSORS.seed(seed), space.seed(seed)
    observations, start = [SENSORS.sample() for _ in range(12)], space.sample()
    masks = np.ones((12, actions.size), bool)
    if task.masked:
        masks = (actions.random(task.observer.blank(12), rng) != 0) | (rng.random(masks.shape) < 0.6)
    expected = as_in_training(stored, observations, masks, start)

    policy = Policy(stored, Controller(hand_written) if needs_controller(stored) else None)
    policy.reset(action=start)
    exported = ExportedLaw(stored)
    graph = exported.step_graph()
    _, state = exported.take_over_graph().run(NUMPY, [np.float32(actions.numbers_in(start)[None])])
    assert graph.inputs["observation"] == (len(exported.inputs),)
    for step, (observation, mask) in enumerate(zip(observations, masks, strict=True)):
        options = mask[~actions.is_continuous] if task.masked else None
        assert actions.numbers_in(policy(observation, options)) == pytest.approx(expected[step], abs=1e-3)
        flat = [spaces.flatten(SENSORS, observation), *([options] if task.masked else [])]
        flat += [hand_written(observation)] if exported.takes_controller_action else []
        action, state = graph.run(NUMPY, [np.float32(np.concatenate(flat))[None], state])
        if exported.gives_correction:
            base = hand_written(observations[step - step % task.preprocessing.action_repeat])
            action = np.clip(np.clip(base, VALVES.low, VALVES.high) + action, VALVES.low, VALVES.high)
        assert action[0] == pytest.approx(expected[step], abs=1e-3)


def test_named_tensors_have_memory_only_where_the_law_keeps_more_than_a_stack():
    def inputs(lstm=False, **options):
        return TensorModel(ExportedLaw(random_policy(task_of(**options), lstm=lstm))).inputs

    assert inputs(frame_stack=4) == {"observations": (12,)}
    assert inputs(True, frame_stack=2, max_action_change=(5.0,)) == {"observations": (6,), "memory": (9,)}
