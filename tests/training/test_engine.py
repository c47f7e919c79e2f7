"""The training step, on small models whose right answer can be computed another way."""

from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf

from runner.backends import local
from runner.core.spec import Spec
from runner.errors import WeightsError
from runner.nn.variables import select_trainable, values_of
from runner.tasks.classification import Classification
from runner.training.engine import Engine
from runner.training.state import StepConfig
from runner.training.trainer import Hyperparams

STEPS, BATCH = 6, 8


def batches():
    random = np.random.default_rng(0)
    return {
        "inputs": random.normal(size=(STEPS, BATCH, 4)).astype(np.float32),
        "targets": random.integers(3, size=(STEPS, BATCH)),
    }


def make_engine(middle=list, trainable=None, optimizer=keras.optimizers.SGD, **step_config):
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    layers = [
        keras.Input([4]),
        keras.layers.Dense(5),
        *middle(),
        keras.layers.Dense(3, name="logits"),
    ]
    model = keras.Sequential(layers)
    task = Classification(Spec(input_shape=(4,), outputs=3))
    variables = select_trainable(model, trainable)
    return Engine(local.cpu(), model, variables, task, optimizer(), StepConfig(**step_config))


def noisy():
    return [keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)]


def run(engine, data=None, start=0, stop=STEPS, lr=0.1, l2=0, clip=None, seed=0):
    hyperparams = Hyperparams(seed, BATCH, lr, lambda step: 1, l2, clip, ema=0.9)
    part = {name: values[start:stop] for name, values in (data or batches()).items()}
    return engine.run(part, hyperparams.step_inputs(start, stop - start))


def flat(arrays):
    return np.concatenate([each.ravel() for each in arrays])


def everything(engine):
    state = engine.get_state()
    return flat([*state["weights"], *state["optimizer"], *state["average"]])


@pytest.mark.parametrize(
    "optimizer",
    [
        pytest.param(keras.optimizers.SGD, marks=pytest.mark.slow),
        partial(keras.optimizers.AdamW, epsilon=0.01, weight_decay=0.1),
    ],
)
def test_steps_equal_keras_own(optimizer):
    engine, data = make_engine(lambda: noisy()[:1], optimizer=optimizer), batches()
    steps = run(engine)
    peer = make_engine(lambda: noisy()[:1]).model
    peer.compile(optimizer(0.1), keras.losses.SparseCategoricalCrossentropy(True))
    for inputs, targets in zip(data["inputs"], data["targets"], strict=True):
        peer.reset_metrics()
        loss = peer.train_on_batch(inputs, targets)
    assert steps.values["cross_entropy"][-1] == pytest.approx(loss, rel=1e-5)
    assert flat(engine.model.get_weights()) == pytest.approx(flat(peer.get_weights()), abs=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"xla": True}, marks=pytest.mark.slow),
        pytest.param({"micro_batches": 2}, marks=pytest.mark.slow),
    ],
)
def test_grouping_of_steps_changes_no_bit(options):
    whole, pieces = (make_engine(noisy, ema=True, **options) for _ in range(2))
    run(whole)
    for start, stop in [(0, 1), (1, 4), (4, STEPS)]:
        run(pieces, start=start, stop=stop)
    assert np.array_equal(everything(whole), everything(pieces))


def test_dropout_follows_seed_and_step():
    engine = make_engine(lambda: noisy()[1:])
    same = {name: values[:1].repeat(STEPS, axis=0) for name, values in batches().items()}
    first, again, other = (
        run(engine, same, lr=0, seed=seed).values["cross_entropy"] for seed in (0, 0, 1)
    )
    assert np.array_equal(first, again)
    assert len({*first, *other}) == 2 * STEPS


def test_micro_batches_add_up_to_the_batch():
    whole, parts = make_engine(l2=True, clip=True), make_engine(l2=True, clip=True, micro_batches=4)
    losses = [run(engine, l2=0.1, clip=0.5).values["cross_entropy"] for engine in (whole, parts)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert everything(whole) == pytest.approx(everything(parts), abs=1e-6)


def test_micro_batches_each_update_the_statistics():
    whole = make_engine(lambda: noisy()[:1], micro_batches=2)
    halves = make_engine(lambda: noisy()[:1])
    run(whole, stop=1, lr=0)
    split = {
        name: values[0].reshape(2, BATCH // 2, *values.shape[2:])
        for name, values in batches().items()
    }
    run(halves, split, stop=2, lr=0)
    assert flat(whole.model.get_weights()) == pytest.approx(flat(halves.model.get_weights()))


def test_clipping_bounds_the_whole_step():
    engine = make_engine(clip=True)
    before = flat(engine.model.get_weights())
    steps = run(engine, stop=1, lr=1, clip=0.01)
    assert steps.values["gradient_norm"][0] > 0.1
    assert np.linalg.norm(flat(engine.model.get_weights()) - before) == pytest.approx(
        0.01, rel=1e-3
    )


def test_l2_takes_kernels_and_scales_and_adds_the_models_own_losses():
    def middle():
        penalised = keras.layers.Dense(
            5, bias_initializer="ones", bias_regularizer=keras.regularizers.L1(2)
        )
        return [keras.layers.BatchNormalization(beta_initializer="ones"), penalised]

    engine, plain = make_engine(middle, l2=True), make_engine(middle)
    before = {each.path: each.numpy() for each in engine.trainable}
    taken = {path: values for path, values in before.items() if path.endswith(("kernel", "gamma"))}
    steps = run(engine, stop=1, l2=0.5)
    run(plain, stop=1)
    assert steps.values["reg_loss"][0] == pytest.approx(
        0.25 * np.sum(flat(taken.values()) ** 2) + 2 * 5
    )
    for ours, theirs in zip(engine.trainable, plain.trainable, strict=True):
        shrinkage = 0.1 * 0.5 * taken.get(ours.path, 0)
        assert ours.numpy() == pytest.approx(theirs.numpy() - shrinkage, abs=1e-6)


def test_what_is_not_trainable_stays_put_with_its_statistics():
    engine = make_engine(noisy, trainable=["logits"], ema=True)
    before = engine.model.get_weights()
    run(engine)
    for after in (engine.model.get_weights(), values_of(engine.eval_weights)):
        moved = [not np.array_equal(*pair) for pair in zip(before, after, strict=True)]
        assert moved == [False] * 6 + [True] * 2


def test_the_average_covers_batch_norm_statistics():
    engine = make_engine(noisy, ema=True)
    before = flat(engine.model.get_weights())
    run(engine, stop=1)
    after = flat(engine.model.get_weights())
    assert not np.array_equal(engine.model.layers[1].moving_mean.numpy(), np.zeros(5))
    assert flat(values_of(engine.eval_weights)) == pytest.approx(
        2 / 11 * before + 9 / 11 * after, abs=1e-6
    )


@pytest.mark.parametrize("options", [{}, pytest.param({"xla": True}, marks=pytest.mark.slow)])
def test_a_bad_batch_spoils_nothing(options):
    spoiled, intact = (make_engine(noisy, ema=True, **options) for _ in range(2))
    data = batches()
    data["inputs"][3, 0, 0] = np.nan
    steps = run(spoiled, data)
    run(intact, stop=3)
    assert len(steps.values["cross_entropy"]) == 3
    assert np.isnan(steps.non_finite["cross_entropy"])
    assert np.array_equal(everything(spoiled), everything(intact))


def test_a_bad_gradient_under_a_finite_loss_is_refused():
    engine = make_engine(lambda: [keras.layers.Lambda(lambda x: tf.sqrt(x - x))])
    refused = run(engine).non_finite
    assert np.isfinite(refused["cross_entropy"])
    assert not np.isfinite(refused["gradient_norm"])


def test_a_state_of_another_model_is_refused():
    with pytest.raises(WeightsError, match="4 tensors of weights"):
        make_engine(noisy).set_state(make_engine().get_state())


def test_label_smoothing_and_class_weights():
    task = Classification(
        Spec(input_shape=(1,), outputs=3), label_smoothing=0.3, class_weights=[1, 2, 0]
    )
    logits, targets = np.array([[2, 0, -1]] * 3, np.float32), np.arange(3)
    plain = keras.losses.categorical_crossentropy(
        np.eye(3), logits, from_logits=True, label_smoothing=0.3
    )
    found = task.losses({"targets": targets}, logits)["cross_entropy"]
    assert found.numpy() == pytest.approx(plain.numpy() * [1, 2, 0], rel=1e-6)
