import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from d4pg.algorithms import losses
from d4pg.networks.optimiser import Adam, Soap


def floats(*arrays):
    return [tf.constant(array, tf.float32) for array in arrays]


def project(probabilities, reward, discount, low=None, high=None, atoms=None):
    atoms = np.linspace(low, high, len(probabilities)) if atoms is None else atoms
    return losses.project(*floats([reward + discount * atoms], [probabilities], atoms)).numpy()[0]


@pytest.mark.parametrize(
    ("reward", "discount", "expected"),
    [
        (0, 1, [0.2, 0.3, 0.5]),  # every target lands exactly on an atom
        (1, 1, [0, 0.2, 0.8]),
        (0, 0.5, [0.1, 0.65, 0.25]),
        (0.25, 0, [0, 0.75, 0.25]),
        (1e9, 0.9, [0, 0, 1]),
        (-1e9, 0.9, [1, 0, 0]),
    ],
)
def test_projection_by_hand(reward, discount, expected):
    np.testing.assert_allclose(project([0.2, 0.3, 0.5], reward, discount, -1, 1), expected, atol=1e-6)


@pytest.mark.parametrize("compile_it", [False, True])
def test_rows_sum_to_one_for_51_atoms_on_0_to_53(compile_it):
    rewards = [0, 53, 1000, -1000, *np.linspace(0, 53, 51)]
    run = tf.function(losses.project, jit_compile=compile_it, autograph=False)
    for discount in (0, 0.99, 1):
        atoms = np.linspace(0, 53, 51)
        target = run(*floats(np.c_[rewards] + discount * atoms, np.full((55, 51), 1 / 51), atoms))
        np.testing.assert_allclose(target.numpy().sum(1), 1, atol=1e-5)
        assert target.numpy().min() >= 0


@given(st.floats(-30, 30), st.floats(0, 1), st.integers(2, 21))
def test_projection_is_the_papers_sum_of_triangles(reward, discount, count):
    probabilities, atoms = np.random.default_rng(count).dirichlet(np.ones(count)), np.linspace(-7, 12, count)
    landed = np.clip(reward + discount * atoms, -7, 12)
    expected = probabilities @ np.maximum(0, 1 - np.abs(landed[:, None] - atoms) / (atoms[1] - atoms[0]))
    np.testing.assert_allclose(project(probabilities, reward, discount, -7, 12), expected, atol=1e-5)


@given(st.floats(-300, 30), st.floats(0, 1))
def test_projection_on_focused_atoms_is_linear_in_value(reward, discount):
    probabilities, atoms = np.random.default_rng(0).dirichlet(np.ones(21)), 0.1 * np.sinh(-9 + 0.5 * np.arange(21))
    expected = [probabilities @ np.interp(reward + discount * atoms, atoms, one) for one in np.eye(21)]
    found = project(probabilities, reward, discount, atoms=atoms)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_divergence_by_hand_and_no_gradient_reaches_its_target():
    target, logits = floats([[1, 0], [0.5, 0.5]], np.zeros((2, 2)))
    with tf.GradientTape() as tape:
        tape.watch([target, logits])
        errors = losses.categorical_loss(target, logits)
    np.testing.assert_allclose(errors, [np.log(2), 0], atol=1e-6)
    to_target, to_logits = tape.gradient(errors, [target, logits])
    assert to_target is None
    np.testing.assert_allclose(to_logits, [[-0.5, 0.5], [0, 0]], atol=1e-6)


def test_the_quantile_loss_by_hand():
    # The levels are 1/4 and 3/4. Errors above a quantile weigh its level, and those below it the rest.
    loss = losses.quantile_loss(*floats([[0, 2]], [[1, 4]]))
    np.testing.assert_allclose(loss, [(0.25 * 1 + 0.25 * 4 + 0.25 * 1 + 0.75 * 2) / 4])


def test_gradients_are_clipped_to_their_joint_norm():
    weights = [tf.Variable([0.0]), tf.Variable([0.0])]
    adam = Adam(weights, max_norm=1.0)
    adam.apply(floats([3], [4]), tf.constant(0.1))
    np.testing.assert_allclose([mean.numpy()[0] for mean in adam.means], [0.06, 0.08], rtol=1e-5)


def test_the_actors_penalties_by_hand():
    (changes,) = floats([[0.3, -0.3], [0, 0.6]])
    assert float(losses.smoothness_loss(changes)) == pytest.approx(0.09 * (2 * np.log(2) + np.log(5)) / 4)
    assert float(losses.saturation_loss(*floats([[3, -2], [0.5, -1]]), margin=1.0)) == (4 + 1) / 4


def test_ranking_and_cloning_by_hand():
    ranking = losses.ranking_loss(*floats([1, 5], [np.sinh(3), 0]), tf.constant([True, False]))
    assert float(ranking) == pytest.approx((3 - 1) ** 2 / 2)
    # One continuous column, and a choice of two.
    actions, log_probabilities, targets = floats([[0.5, 1, 0]], [[0, np.log(0.75), np.log(0.25)]], [[-0.1, 0, 1]])
    cloning = losses.cloning_loss(actions, log_probabilities, targets, *floats([1, 0, 0]))
    np.testing.assert_allclose(cloning, [0.36 / 3 + np.log(4)], rtol=1e-6)


def test_adam_agrees_with_keras():
    import keras

    ours, theirs = tf.Variable([1.0, -2.0]), keras.Variable([1.0, -2.0])
    adam, reference = Adam([ours]), keras.optimizers.Adam(0.1, epsilon=1e-8)
    for gradient in floats([1, 2], [-3, 0.5], [0.1, 0.1]):
        adam.apply([gradient], 0.1)
        reference.apply([gradient], [theirs])
    np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-5)


def test_soap_steps_equally_along_a_strong_and_a_faint_axis_which_adam_cannot_tell_apart():
    together, apart, sizes = np.float32([[1], [1]]), np.float32([[1], [-1]]), {}
    gradient = together * np.float32([1, 1, 1, 1]) + 0.01 * apart * np.float32([1, -1, 1, -1])
    for kind in (Soap, Adam):
        kernel = tf.Variable(np.zeros((2, 4), np.float32))
        optimiser = kind([kernel])
        for step in range(800):
            before = kernel.numpy()
            optimiser.apply([tf.constant(gradient)], 0.1)
            if step < 100:
                optimiser.maintain()
        sizes[kind] = [np.abs(axis.T @ (kernel.numpy() - before)).mean() / np.sqrt(2) for axis in (together, apart)]
    # A steady gradient makes each step as long as the rate, along each axis that has a step size of its own.
    assert sizes[Soap] == pytest.approx([0.1, 0.1], rel=0.1)
    assert sizes[Adam] == pytest.approx([0.1 * np.sqrt(2), 0], abs=1e-3)
