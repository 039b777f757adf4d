import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import simulator_of
from simulators import Mixed, Scripted

from d4pg import Refusal
from d4pg.policy.actions import Actions
from d4pg.policy.preprocessing import Preprocessing


def observed(space, observation, **controls):
    seen = simulator_of(Scripted, Preprocessing(**controls), observation_space=space, observation=observation).reset(0)
    (field,) = seen.dtype.names
    return seen[field]


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-np.inf, np.inf, (2, 3), np.float64),
        spaces.Box(0, 1, ()),
        spaces.Box(-5, 5, (4,), np.int16),
        spaces.Discrete(4, start=-2),
        spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [0, -1]]),
        spaces.MultiBinary([2, 2]),
        spaces.Dict(b=spaces.Tuple([spaces.Discrete(2), spaces.Dict(x=spaces.Box(0, 1, (2,)))]), a=spaces.Discrete(3)),
        spaces.Tuple([spaces.Box(0, 1, (1,)), spaces.Dict(x=spaces.Discrete(2))]),
    ],
)
def test_observations_flatten_as_gymnasium_flattens_them(space):
    space.seed(0)
    sample = space.sample()
    np.testing.assert_allclose(observed(space, sample), gymnasium.spaces.flatten(space, sample), rtol=1e-6)


@pytest.mark.parametrize("observation", [0.5, [0.5], (0.5,), np.float64(0.5), np.array([[0.5]])])
def test_lists_and_scalars_stand_for_arrays(observation):
    assert observed(spaces.Box(0, 1, (1,)), observation).tolist() == [0.5]


def test_a_list_may_mix_numbers_and_arrays():
    assert observed(spaces.Box(0, 9, (4,)), [np.ones(1), 2.0, np.array([3, 4])]).tolist() == [1, 2, 3, 4]


def test_a_reused_buffer_is_copied():
    buffer = np.ones(1, np.float32)
    simulator = simulator_of(lambda: Scripted(observation=buffer))
    first = simulator.reset(0)
    simulator.env.env.observation[:] = 2
    assert first["vector"].tolist() == [1]


@pytest.mark.parametrize(
    ("space", "observation", "words"),
    [
        (spaces.Box(0, 1, (2,)), [1, 2, 3], "does not fit observation_space"),
        (spaces.Dict(a=spaces.Discrete(2)), {"b": 1}, r"observation\['a'\]"),
        (spaces.Discrete(2), 2, "out of range"),
        (spaces.Text(3), "abc", "Text observations"),
        (spaces.Box(-1, 1, (96, 96, 3)), None, "name it in IMAGES"),
    ],
)
def test_unfit_observations_are_refused(space, observation, words):
    with pytest.raises(Refusal, match=words):
        observed(space, observation)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.float32([0.1, -3, 2]), np.float32([0.7, 1e4, 2])),
        spaces.Box(-0.1, 0.3, (2, 2), np.float64),
        spaces.Box(0, 5, ()),
        spaces.Box(-3, 4, (2,), np.int32),
    ],
)
def test_actions_are_inside_the_space_and_reach_its_bounds(space):
    actions = simulator_of(Scripted, action_space=space).task.actions
    given = actions.to_simulator(np.float32([-1, 1, -7, 7, 0.3])[:, None].repeat(actions.size, 1))
    assert all(space.contains(action) and action.dtype == space.dtype for action in given)
    np.testing.assert_allclose(given[:2], [space.low, space.high], rtol=1e-6)


@pytest.mark.parametrize(
    ("space", "words"),
    [
        (spaces.Box(-np.inf, np.inf, (1,)), "limits of your actuators"),
        (spaces.Box(0, np.finfo(np.float32).max, (1,)), "infinite bounds"),
        (spaces.Text(3), "Text actions"),
    ],
)
def test_unfit_actions_are_refused(space, words):
    with pytest.raises(Refusal, match=words):
        simulator_of(Scripted, action_space=space)


def test_a_policy_for_other_bounds_asks_for_the_same_action_and_saturates():
    trained_for = simulator_of(Scripted, action_space=spaces.Box(-4, 4, (1,))).task.action_space
    actions = Actions(
        simulator_of(Scripted, action_space=spaces.Box(-1, 10, (1,))).task.action_space, Preprocessing(), trained_for
    )
    assert np.ravel(actions.to_simulator(np.float32([[-1], [0.5], [1]]))).tolist() == [-1, 2, 4]


@pytest.mark.parametrize(
    ("shape", "images", "seen"),
    [
        ((100, 30), None, (3000,)),
        ((10, 8), None, (80,)),
        ((10, 8), True, (10, 8, 1)),
        ((32, 32), None, (32, 32, 1)),
        ((32, 32), False, (1024,)),
    ],
)
def test_a_plane_of_floats_is_a_table_unless_it_looks_like_a_picture_or_is_said_to_be(shape, images, seen):
    assert observed(spaces.Box(0, 1, shape), np.zeros(shape), images=images).shape == seen


def test_images_and_critic_only_pick_a_dicts_keys():
    def shapes(**preprocessing):
        observer = simulator_of("simulators:TwoSenses", Preprocessing(**preprocessing)).task.observer
        return observer.shapes(observer.encoders)

    assert shapes() == {"vector": (1,), "image_0": (8, 8, 3), "image_1": (9, 8, 1)}
    assert shapes(images=("camera",), critic_only=("sensor",)) == {
        "vector": (72,),
        "privileged": (1,),
        "image_0": (8, 8, 3),
    }
    with pytest.raises(Refusal, match="Its keys are camera, sensor, spare"):
        shapes(critic_only=("truth",))


@pytest.mark.parametrize(
    "space",
    [spaces.MultiDiscrete([[2, 3]], np.int16, start=[[-1, 4]]), spaces.MultiBinary([2, 2]), Mixed.action_space],
)
def test_every_kind_of_action_is_inside_its_space_and_comes_back(space):
    task = simulator_of(Scripted, action_space=space).task
    drawn = task.actions.random(task.observer.blank(20), np.random.default_rng(0))
    given = task.actions.to_simulator(drawn)
    assert all(space.contains(action) for action in given)
    np.testing.assert_allclose(
        task.actions.from_numbers(np.array(list(map(task.actions.numbers_in, given)))), drawn, atol=1e-6
    )


PICTURE = np.random.default_rng(0).integers(256, size=(10, 12, 4)).astype(np.uint8)


@pytest.mark.parametrize(
    ("given", "high", "expected"),
    [
        (PICTURE[..., :3], 255, PICTURE[..., :3]),
        (PICTURE[..., :3].transpose(2, 0, 1), 255, PICTURE[..., :3]),
        (PICTURE[..., 0], 255, PICTURE[..., :1]),
        (PICTURE, 255, PICTURE),
        (PICTURE[..., :3] / np.float32(255), 1, PICTURE[..., :3]),
        (PICTURE[..., :3].astype(np.float64), 255, PICTURE[..., :3]),
    ],
)
def test_images_come_out_as_uint8_with_channels_last(given, high, expected):
    found = observed(spaces.Box(0, high, given.shape, given.dtype), given)
    assert found.dtype == np.uint8
    np.testing.assert_array_equal(found, expected)


def test_resizing_and_greyscale_take_frames_as_rgb():
    red = np.full((20, 30, 3), (255, 0, 0), np.uint8)
    found = observed(spaces.Box(0, 255, red.shape, np.uint8), red, frame_size=8, greyscale=True, frame_stack=2)
    assert found.shape == (8, 8, 2) and (found == 76).all()
    with pytest.raises(Refusal, match="GREYSCALE need an image"):
        observed(spaces.Box(0, 1, (3,)), [0, 0, 0], greyscale=True)


def test_a_stack_starts_as_the_first_frame_repeated():
    simulator = simulator_of("simulators:Counting", Preprocessing(frame_stack=3))
    action = np.zeros(1, np.float32)
    assert simulator.reset(0)["vector"][1::2].tolist() == [0, 0, 0]
    assert [simulator.step(action).observation["vector"][1::2].tolist() for _ in range(2)] == [[0, 0, 1], [0, 1, 2]]
    assert simulator.reset()["vector"][1::2].tolist() == [2, 2, 2]


STACK = np.random.default_rng(0).integers(256, size=(5, 10, 12, 3)).astype(np.uint8)


@pytest.mark.parametrize(
    ("given", "frames"),
    [
        (STACK, STACK),
        (STACK.transpose(0, 3, 1, 2), STACK),
        (STACK[..., 0], STACK[..., :1]),
        (STACK[..., 0].transpose(1, 2, 0), STACK[..., :1]),
    ],
)
def test_frames_that_a_wrapper_has_stacked_are_one_image(given, frames):
    space = spaces.Box(0, 255, given.shape, np.uint8)
    np.testing.assert_array_equal(observed(space, given), np.dstack(list(frames)))
    small = {"frame_size": 8, "greyscale": True}
    one_by_one = [observed(spaces.Box(0, 255, frame.shape, np.uint8), frame, **small) for frame in frames]
    np.testing.assert_array_equal(observed(space, given, **small), np.dstack(one_by_one))
    assert observed(space, given, stacked_images=False).shape == (given.size,), "as in a policy of an earlier release"


@pytest.mark.parametrize(
    ("high", "dtype", "given"),
    [(255, np.uint8, PICTURE / 255), (255, np.float32, PICTURE / 64 - 2), (1, np.float32, PICTURE)],
)
def test_pixels_on_another_scale_than_their_space_are_refused(high, dtype, given):
    with pytest.raises(Refusal, match=r"pixels of observation go from.*set observation_space to match"):
        observed(spaces.Box(0, high, PICTURE.shape, dtype), given)


@pytest.mark.parametrize(
    ("space", "observation", "words"),
    [
        (spaces.Dict(a=spaces.Discrete(2), b=spaces.Box(300, 320)), {"a": 1, "b": [0]}, "['b'][0] lies outside"),
        (spaces.Box(np.float32([0, 0]), np.float32([np.inf, 1])), [9, 2], "observation[1] lies outside"),
        (spaces.Box(0, 1, PICTURE.shape), PICTURE / 200, "so they are clipped"),
        (spaces.Box(-np.pi, np.pi, (1,), np.float64), [np.pi], None),
        (spaces.Box(0, 255, PICTURE.shape, np.uint8), PICTURE * 0.9, None),
        (spaces.Box(0, 255, PICTURE.shape, np.uint8), PICTURE % 2, None),
    ],
)
def test_an_observation_outside_its_space_is_reported_once(space, observation, words, capsys):
    simulator = simulator_of(Scripted, observation_space=space, observation=observation)
    for seed in range(2):
        simulator.reset(seed)
    said = capsys.readouterr().err
    assert said.count(words) == 1 if words else not said


def test_the_placeholders_of_a_delay_are_reported_though_they_lie_in_the_space(capsys):
    simulator_of(lambda: gymnasium.wrappers.DelayObservation(gymnasium.make("Pendulum-v1"), 2)).reset(0)
    assert "DelayObservation begins each episode with zeros" in capsys.readouterr().err
