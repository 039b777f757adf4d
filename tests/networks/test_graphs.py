"""NumPy and every export must equal Keras, on random networks of every layer that is taken."""

import random
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import Rig, quick
from keras import layers

import d4pg
from d4pg.networks.builder import Builder
from d4pg.networks.translation import _LAYERS, translate, walk
from d4pg.policy.graph import ACTIVATIONS


def flat_steps(rng):
    """Each keeps a width of 12."""

    def dense(x):
        return layers.Dense(12, rng.choice(list(ACTIVATIONS)), use_bias=rng.random() < 0.7)(x)

    merges = (layers.Add, layers.Subtract, layers.Multiply, layers.Maximum, layers.Minimum, layers.Average)
    plain = [layers.BatchNormalization(), layers.LayerNormalization(), layers.LayerNormalization(center=False)]
    plain += [layers.Dropout(0.5), layers.GaussianNoise(1.0), layers.Identity(), layers.Activation("swish")]
    plain += [layers.ReLU(1.5, 0.1), layers.LeakyReLU(0.1), layers.PReLU(), layers.ELU(0.5), layers.Softmax()]
    return [
        *plain,
        *(lambda x, merge=merge: merge()([dense(x), dense(x)]) for merge in merges),
        lambda x: 0.5 * x + dense(x) / 3 - 1,
        lambda x: layers.Concatenate()([x[:, 7:], keras.activations.relu(x)[..., :4], keras.ops.tanh(x)[:, :3]]),
        lambda x: keras.Sequential([layers.Dense(5), layers.Dense(12, "elu")])(x),
        lambda x: (lambda shared: shared(shared(x)))(layers.Dense(12, "tanh")),
        lambda x: keras.activations.gelu(x) + keras.activations.gelu(x, approximate=True) * keras.ops.square(-x),
    ]


def spatial_steps(rng):
    def through(rank, layer):
        def step(x):
            grid = layers.Reshape((5, 6, 2) if rank == 2 else (-1, 3))(layers.Dense(60)(x))
            return layers.Dense(12)(layers.Flatten()(layer(grid)))

        return step

    def padding():
        return rng.choice(["same", "valid"])

    steps = [through(1, layers.Conv1D(3, 3, padding="causal", dilation_rate=2))]
    steps += [through(2, layers.LayerNormalization(axis=[2, 3])), through(1, layers.Dense(2, "softmax"))]
    for rank in (1, 2):
        kinds = [getattr(layers, f"{kind}{rank}D") for kind in ("Conv", "MaxPooling", "AveragePooling")]
        made = [kinds[0](5, rng.choice([2, 3]), rng.choice([1, 2]), padding(), activation="relu")]
        made += [kind(rng.choice([2, 3]), rng.choice([1, 2]), pad) for kind in kinds[1:] for pad in ("same", "valid")]
        made += [
            getattr(layers, f"Global{kind}Pooling{rank}D")(keepdims=rng.random() < 0.5) for kind in ("Max", "Average")
        ]
        steps += [through(rank, layer) for layer in (*made, getattr(layers, f"SpatialDropout{rank}D")(0.5))]
    return steps


def random_network(seed, part, parts):
    """Together, the parts of one seed use every step."""

    def network(x):
        rng = random.Random(seed)
        steps = flat_steps(rng) + spatial_steps(rng)
        rng.shuffle(steps)
        x = layers.Dense(12)(x)
        for step in steps[part::parts]:
            x = x + step(x)
        return x

    return network


def shaken(block):
    rng = np.random.default_rng(0)
    for variable in block.variables:
        variable.assign_add(rng.uniform(-0.1, 0.1, variable.shape).astype(np.float32))
    return block


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_numpy_equals_keras(seed):
    inputs, used = np.random.default_rng(seed).normal(size=(7, 5)).astype(np.float32), set()
    for part in range(5):
        builder = Builder(np.random.default_rng(seed), 0.5, orthogonal=False)
        block = shaken(builder.head("ACTOR_NETWORK", random_network(seed, part, 5), 5, 3, "relu"))
        expected = block.model(inputs)
        np.testing.assert_allclose(block.to_graph()(inputs), expected, rtol=2e-4, atol=2e-5)
        np.testing.assert_allclose(block(keras.ops.convert_to_tensor(inputs)), expected, rtol=1e-5, atol=1e-6)
        used |= {type(layer).__name__ for layer in block.model.layers}
    assert used >= _LAYERS.keys()


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_equals_keras(name):
    inputs = np.float32([[-60, -4, -1, -1e-3, 0, 0.5, 2, 7, 60]])
    block = Builder(np.random.default_rng(0), 1, False).head("", layers.Activation(name), 9, 20, "relu")
    np.testing.assert_allclose(block.to_graph()(inputs), block.model(inputs), atol=3e-5)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(3))
def test_every_export_equals_keras(part):
    """An export is kept only if it equals the NumPy policy, and that must equal Keras."""
    rig = Rig(**quick("PPO", ACTOR_NETWORK=random_network(7, part, 3), NORMALISE_OBSERVATIONS=False))
    actor, inputs = shaken(rig.learner.model.actor), np.float32([[-0.7], [0.1], [0.6]])
    for variable in actor.variables[-2:]:  # so that it does not saturate
        variable.assign(variable * 0.5 / np.abs(actor.model(inputs)).max())
    policy = d4pg.load_policy(rig.save())
    np.testing.assert_allclose([policy(row) for row in inputs], np.clip(actor.model(inputs), -1, 1), atol=2e-5)
    for kind in ("c", "onnx", "keras", "litert", "savedmodel"):  # an FMU holds the C header
        assert d4pg.export("policy.npz", kind, f"exported.{kind}") == Path(f"exported.{kind}")


class Doubling(layers.Dense):
    def call(self, x):
        return 2 * super().call(x)


class Halving(keras.Sequential):
    def call(self, x, **options):
        return super().call(x) / 2


def patched(x):
    """A difference that no rule foresees, and that a zero bias would hide."""
    layer = layers.Dense(3)
    result = layer(x)
    layer.call = lambda inputs, training=None: inputs @ layer.kernel - layer.bias
    return result


def head(network, inputs=6):
    return Builder(np.random.default_rng(0), 0.5, orthogonal=False).head("ACTOR_NETWORK", network, inputs, 2, "relu")


SHARED, MASK = layers.Dense(3), np.arange(6)[None] < 2


@pytest.mark.parametrize(
    ("network", "words"),
    [
        (lambda x: layers.Lambda(lambda y: y)(x), "uses Lambda.*Add, Average.*Conv1D.*Dense"),
        (lambda x: layers.LSTM(3)(layers.Reshape((6, 1))(x)), "uses LSTM"),
        (lambda x: Doubling(3)(x), "uses Doubling"),
        (lambda x: layers.Dense(3, lambda y: y)(x), "its activation is <lambda>"),
        (lambda x: keras.ops.sin(x), "uses Sin"),
        (lambda x: None, "Return one Keras tensor"),
        (lambda x: keras.Input((3,)), "from the tensor that it is given"),
        (lambda x: layers.Conv2D(3, 3)(x), "raised ValueError on a Keras tensor"),
        (lambda x: SHARED(x), "Make them inside the function"),
        (lambda x: Halving([layers.Dense(3)])(x), "uses Halving"),
        (lambda x: layers.Flatten("channels_first")(layers.Reshape((2, 3))(x)), "Flatten.*channels come first"),
        (lambda x: layers.Dense(3, lora_rank=1)(x), "lora_rank"),
        (lambda x: layers.Dense(3, dtype="mixed_bfloat16")(x), "its dtype is mixed_bfloat16"),
        (lambda x: layers.Softmax()(x, mask=MASK), "Softmax.*mask"),
        (lambda x: keras.Sequential([layers.Softmax()])(x, mask=MASK), "Sequential.*mask"),
        (lambda x: keras.Sequential([layers.Dropout(0.5)])(x, training=True), "training=True"),
        (lambda x: layers.Activation(keras.ops.gelu)(x), "differs from Keras's own gelu"),
        (lambda x: keras.ops.softmax(x, axis=None), "spans the batch"),
        (lambda x: layers.Dense(3, activity_regularizer="l1")(x), "activity_regularizer"),
        (lambda x: layers.Dense(3, kernel_constraint=keras.constraints.MaxNorm(axis=5))(x), "on a trial batch"),
        (patched, "other outputs in a policy file"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_what_a_file_cannot_hold_is_refused_by_name(network, words):
    with pytest.raises(d4pg.Refusal, match=f"ACTOR_NETWORK.*{words}"):
        head(network), head(network)


def nested_with_two_inputs_and_outputs(x):
    left, right = keras.Input((2,), name="b"), keras.Input((4,), name="a")
    inner = keras.Model({"b": left, "a": right}, {"z": layers.Dense(3)(left), "y": layers.Dense(3)(right)})
    outputs = inner({"b": x[:, :2], "a": x[:, 2:]})
    return outputs["z"] - outputs["y"]


@pytest.mark.parametrize(
    "network",
    [
        nested_with_two_inputs_and_outputs,
        lambda x: layers.Dense(4, keras.ops.silu)(inputs=x),
        lambda x: layers.BatchNormalization()(x, training=False),
        lambda x: keras.Sequential([layers.Dropout(0.5), layers.BatchNormalization()])(x, training=False),
    ],
)
def test_calling_conventions_hold_in_acting_and_in_learning(network):
    block, inputs = shaken(head(network)), np.random.default_rng(0).standard_normal((7, 6), np.float32)
    np.testing.assert_allclose(block.to_graph()(inputs), block.model(inputs), atol=1e-5)
    learning = block(keras.ops.convert_to_tensor(inputs), training=True)
    np.testing.assert_allclose(learning, block.model(inputs, training=True), atol=1e-5)


class Halves(layers.Layer):
    def call(self, x, scale=1.0):
        return {"left": x[..., :2] * scale, "right": x[..., 2:]}


def test_any_layer_can_be_walked_although_a_file_cannot_hold_it():
    features = keras.Input((6,))
    tokens = layers.Reshape((3, 2))(features)
    attended, scores = layers.MultiHeadAttention(2, 4)(tokens, value=tokens, return_attention_scores=True)
    sequence, *states = layers.LSTM(4, return_sequences=True, return_state=True)(attended)
    halves = Halves()(x=layers.GRU(4)(sequence, initial_state=states[1:]), scale=2.0)
    model = keras.Model(features, keras.ops.sin(halves["left"]) - halves["right"] * keras.ops.max(scores))
    inputs = keras.ops.convert_to_tensor(np.random.default_rng(0).standard_normal((5, 6), np.float32))
    (walked,) = walk(model, [inputs], lambda layer, args, kwargs: layer(*args, **kwargs), training=False)
    np.testing.assert_allclose(walked, model(inputs), atol=1e-6)
    with pytest.raises(d4pg.Refusal, match="CRITIC_NETWORK uses MultiHeadAttention, which a policy file cannot hold"):
        translate(model, ["features"], "CRITIC_NETWORK")


def test_regularisers_and_constraints_by_hand():
    start = keras.initializers.Constant([[3.0, -4.0]])
    options = {"kernel_regularizer": keras.regularizers.L2(0.1), "kernel_constraint": "non_neg"}
    block = head(layers.Dense(2, kernel_initializer=start, **options), inputs=1)
    assert float(block.penalty()) == pytest.approx(0.1 * (9 + 16))
    block.constrain()
    assert block.variables[0].numpy().tolist() == [[3, 0]]


def test_keras_global_settings_do_not_change_our_networks():
    def weights():
        learner = Rig(**quick("PPO", ENV="simulators:Pictured")).learner
        return [variable.numpy() for variable in learner.variables()["online"]]

    usual = weights()
    keras.config.set_floatx("float64"), keras.config.set_image_data_format("channels_first")
    keras.config.set_dtype_policy("mixed_float16")
    try:
        for ours, theirs in zip(usual, weights(), strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)
        assert (keras.config.floatx(), keras.config.dtype_policy().name) == ("float64", "mixed_float16")
    finally:
        keras.config.set_floatx("float32"), keras.config.set_image_data_format("channels_last")
        keras.config.set_dtype_policy("float32")
