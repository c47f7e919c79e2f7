"""The learners' arithmetic, and the layers that channel pruning follows."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from models.dual_net import dual_net
from models.resnet import resnet
from models.unet import unet
from runner.core.spec import Spec
from runner.errors import ConfigError
from runner.learners.channel_prune import ChannelPrune
from runner.learners.channels import Channels
from runner.learners.cluster import refit_codebook
from runner.learners.learner import Sample
from runner.learners.prune import Prune
from runner.learners.quantize import Quantize
from runner.nn.flops import flops
from runner.tasks.classification import Classification
from runner.training.replica import Distillation
from runner.workloads.go.examples import spec_for

IMAGES = Spec(input_shape=(8, 8, 3), outputs=5)


def test_distillation_is_a_weighted_cross_entropy_of_softened_logits():
    distillation = Distillation(lambda inputs: inputs, lambda outputs: outputs, 4, 4)
    loss = distillation.loss(
        distillation.soft_targets(tf.constant([[2.0, 0]])), tf.constant([[1.0, 0]])
    )
    assert float(loss[0]) == pytest.approx(2.681298)


def prune(**changes):
    settings = {"sparsity": 0.75, "ratios": "equal", "shares": [1], "begin": 0.1, "end": 0.5}
    return Prune(10_000, every=500, spare_ends=False, **settings | changes)


def test_sparsity_rises_on_the_cubic_schedule():
    sparsities = [0.75 * prune().progress(step) for step in (0, 1000, 3000, 5000, 10_000)]
    assert sparsities == pytest.approx([0, 0, 0.65625, 0.75, 0.75])


def dense():
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [keras.Input([100]), layers.Dense(40, name="wide"), layers.Dense(10, name="narrow")]
    )


def zeros_after(learner, model):
    learner.attach(model)
    learner.update(learner.ready_at)
    kernels = learner.constrain([each.value for each in model.weights])[::2]
    return [float(np.mean(each.numpy() == 0)) for each in kernels]


@pytest.mark.parametrize(
    ("settings", "narrow"),
    [
        ({}, (0.75, 0.75)),
        ({"ratios": "size"}, (0.55, 0.56)),
        ({"ratios": "global"}, (0.3, 0.55)),  # Its initial weights are larger.
        ({"shares": [1, 2]}, (0.54, 0.55)),
    ],
)
def test_ratios_share_out_one_sparsity(settings, narrow):
    first, second = zeros_after(prune(**settings), dense())
    assert (10 * first + second) / 11 == pytest.approx(0.75, abs=1e-3)
    assert narrow[0] <= second <= narrow[1]


def test_ratios_by_place_and_by_name():
    assert zeros_after(prune(ratios=[0.5, 0.1]), dense()) == [0.5, 0.1]
    assert zeros_after(prune(ratios={"narrow": 0.2}), dense()) == [0, 0.2]
    for ratios in ([0.5], {"other": 0.5}):
        with pytest.raises(ConfigError, match="wide/kernel"):
            prune(ratios=ratios).attach(dense())


def test_quantisation_to_even_levels_with_a_straight_through_gradient():
    weights = tf.constant([[-1, -0.2], [0.1, 0.5]])
    learner = Quantize(bits=2, activation_bits=None, per="tensor", bucket_size=1, spare_ends=False)
    learner.attach(keras.Sequential([keras.Input([2]), layers.Dense(2)]))
    with tf.GradientTape() as tape:
        tape.watch(weights)
        (rounded,) = learner.constrain([weights])
    np.testing.assert_allclose(rounded, [[-1, 0], [0, 0.5]], atol=1e-6)
    np.testing.assert_array_equal(tape.gradient(rounded, weights), np.ones((2, 2)))


def quantized(layer, shape, per):
    model = keras.Sequential([keras.Input(shape), layer])
    learner = Quantize(bits=2, activation_bits=None, per=per, bucket_size=64, spare_ends=False)
    learner.attach(model)
    return learner.constrain([layer.kernel.value])[0].numpy()


def test_channels_and_buckets_have_ranges_of_their_own():
    by_output = quantized(layers.Dense(3), [50], "channel").T
    transposed = quantized(layers.Conv2DTranspose(3, 2), [2, 2, 20], "channel").swapaxes(0, 2)
    buckets = np.split(quantized(layers.Dense(3), [50], "bucket").ravel(), [64, 128])
    for parts in (by_output, transposed, buckets):
        assert (
            max(len(np.unique(each)) for each in parts) == 4 < len(np.unique(np.concatenate(parts)))
        )


def test_a_codebook_moves_to_the_means_of_its_weights():
    weights = np.array([0, 1, 2, 10, 14], np.float32)
    assert refit_codebook(np.array([0.0, 1, 99]), weights).tolist() == [1, 12, 99]


def tangled():
    inputs = keras.Input(IMAGES.input_shape)
    x = layers.Conv2D(8, 3, padding="same")(inputs)
    x = layers.Concatenate()([x, layers.DepthwiseConv2D(3, padding="same")(layers.Conv2D(8, 1)(x))])
    x = layers.Add()([x, layers.Conv2D(16, 1)(x)])
    x = keras.ops.relu(x + layers.Conv2D(16, 1)(x))
    x = layers.LayerNormalization(name="odd")(layers.Conv2D(4, 1, name="before_odd")(x))
    x = layers.Dense(8)(layers.Flatten()(layers.Conv2D(8, 3)(x)))
    return keras.Model(inputs, layers.Dense(5, "softmax")(x)), IMAGES


PIXELS = Spec(input_shape=(8, 8, 3), outputs=2, target="pixels", target_shape=(8, 8))
NETWORKS = {
    "tangled": tangled,
    "sequential": lambda: (dense(), Spec(input_shape=(100,), outputs=10)),
    "resnet": lambda: (resnet(IMAGES, depth=8, width=8, dropout=0.1), IMAGES),
    "unet": lambda: (unet(PIXELS, filters=[8, 16], convolutions=1), PIXELS),
    "dual_net": lambda: (dual_net(spec_for(5), width=16, blocks=1, value_width=8), spec_for(5)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_removing_channels_computes_what_ignoring_them_does(name):
    model, spec = NETWORKS[name]()
    for vector in (each for each in model.weights if len(each.shape) == 1):
        vector.assign(np.random.default_rng(0).uniform(0.2, 1, vector.shape))
    learner = ChannelPrune(flops=0.5, by="magnitude", shares=[1], multiple=1)
    plan = learner.plan(model, Sample(spec, None, [], True))
    smaller = learner.prepare(model, plan)
    assert 0.42 < flops(smaller, spec) / flops(model, spec) <= 0.5
    assert f"{flops(smaller, spec) / flops(model, spec):.1%}" in plan["notes"][0]

    channels = Channels(keras.Model(model.inputs[0], model.outputs[0]))
    kept = np.ones(len(channels))
    for call, mask in zip(channels.producers, plan["kept"], strict=True):
        kept[channels.of(call.outputs[0])] = np.array(list(mask)) == "x"
    for layer, inputs, _ in channels.producers:  # Nothing reads the channels that are gone.
        read = kept[channels.of(inputs[0])]
        layer.kernel.assign(
            layer.kernel * (read if isinstance(layer, layers.Conv2DTranspose) else read[:, None])
        )
    inputs = np.random.default_rng(0).normal(size=(3, *spec.input_shape))
    np.testing.assert_allclose(smaller(inputs), model(inputs), rtol=1e-3, atol=1e-4)
    assert plan["notes"][1:] == ["left whole: odd (LayerNormalization)"] * (name == "tangled")


def test_the_smallest_filters_go_and_an_impossible_budget_is_refused():
    model, spec = NETWORKS["sequential"]()
    model.layers[0].kernel.assign(np.ones((100, 1)) * np.arange(40))
    sample, settings = (
        Sample(spec, None, [], True),
        {"by": "magnitude", "shares": [1], "multiple": 1},
    )
    assert ChannelPrune(flops=0.5, **settings).plan(model, sample)["kept"][0] == "-" * 20 + "x" * 20
    with pytest.raises(ConfigError, match=r"2\.50% of the FLOPs must stay"):
        ChannelPrune(flops=0.01, **settings).plan(model, sample)


def test_by_loss_the_units_that_the_output_ignores_go():
    model, spec = NETWORKS["sequential"]()
    model.layers[1].kernel.assign(model.layers[1].kernel * (np.arange(40) % 2)[:, None])
    batch = {"inputs": np.ones((4, 100), np.float32), "targets": np.arange(4)}
    learner = ChannelPrune(flops=0.5, by="loss", shares=[1], multiple=1)
    assert (
        learner.plan(model, Sample(spec, Classification(spec), [batch], True))["kept"][0]
        == "-x" * 20
    )
