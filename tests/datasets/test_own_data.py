"""Arrays in the forms that Keras's `fit` takes, and what is done to them on the way."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from numpy.lib.stride_tricks import sliding_window_view
from scipy import sparse

from runner.config.settings import Target
from runner.core.source import Context, ModelNeeds, source_extras
from runner.core.spec import Field
from runner.datasets.users import Returned, as_source
from runner.errors import ConfigError, DataError
from runner.factory.parts import open_source

WHOLE = {"val_fraction": 0, "test_fraction": 0}
COMPILED = ModelNeeds(is_compiled=True)
X = np.random.default_rng(0).random((40, 3))
Y = np.arange(40) % 4
PIXELS = np.random.default_rng(0).integers(0, 256, (40, 4, 4), np.uint8)


def opened(given, needs=None, context=None, **reading):
    source = as_source(Returned(given), context or Context(), WHOLE, reading)
    return source.for_model(needs or ModelNeeds())


def everything(source, split="train"):
    return next(source.batches(split, 1000))


def named(function, context=None, **settings):
    target = Target(_target_=f"{__name__}.{function.__name__}", **WHOLE | settings)
    return open_source(target, context or Context(batch_size=8))


def test_named_inputs_keep_their_dtypes_and_stay_in_step():
    ids = 2**40 + np.arange(40)
    inputs = {"id": ids, "title": [f"é{row}" for row in range(40)], "size": pd.Series(X[:, 0])}
    source = opened((inputs, {"kind": Y, "price": X}, {"price": np.arange(40)}))
    assert source.spec.target == "given"
    assert source.spec.input_fields == {
        "inputs/id": Field((), "int64"),
        "inputs/title": Field((), "string"),
        "inputs/size": Field((), "float32"),
    }
    batch = source.stream(step=3, batch_size=8, seed=0).take(2)
    rows = batch["index"]
    assert (batch["inputs/id"] == ids[rows]).all()
    assert batch["inputs/title"][1, 2] == f"é{rows[1, 2]}".encode()
    assert (batch["targets/price"] == X[rows].astype("float32")).all()
    assert (batch["weights/price"] == rows).all()


@pytest.mark.parametrize(
    ("given", "shapes"),
    [
        (([X, X[:, :2]], Y), {"inputs/0": (3,), "inputs/1": (2,), "targets": ()}),
        (((X, X), Y), {"inputs/0": (3,), "inputs/1": (3,), "targets": ()}),
        (
            ([X, X], [Y, X]),
            {"inputs/0": (3,), "inputs/1": (3,), "targets/0": (), "targets/1": (3,)},
        ),
        ((list(X), Y.tolist()), {"inputs": (3,), "targets": ()}),
        ((X.tolist(), X.tolist()), {"inputs": (3,), "targets": (3,)}),
        ((pd.DataFrame(X).assign(n=1), pd.Series(Y)), {"inputs": (4,), "targets": ()}),
        ((pd.DataFrame({"a": Y, "b": "x"}), Y), {"inputs/a": (), "inputs/b": (), "targets": ()}),
        ((sparse.csr_matrix(X), tf.constant(Y)), {"inputs": (3,), "targets": ()}),
        ((X, X.reshape(40, 3, 1)), {"inputs": (3,), "targets": (3, 1)}),
        (X, {"inputs": (3,)}),
        ((X, None), {"inputs": (3,)}),
    ],
)
def test_each_form_is_read_as_fit_reads_it(given, shapes):
    source = opened(given)
    assert {key: field.shape for key, field in source.spec.fields.items()} == shapes
    batch = everything(source)
    assert {key: batch[key].shape for key in shapes} == {k: (40, *s) for k, s in shapes.items()}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (([[1], [1, 2]], [0, 1]), "differ in shape. Pad them"),
        ((pd.Series(["a", None]), [0, 1]), "Example 1 of the inputs is"),
        (({"a": X, "b": X[:5]}, Y), r"inputs b of shape \(5, 3\)"),
        ({"train": (X, Y), "val": (X,)}, "val split has no targets"),
        (((X, X), (Y, Y)), r'\{"train": \(\(a, b\), \(c, d\)\)\}'),
    ],
)
def test_unusable_data_is_refused_with_the_fix(given, message):
    with pytest.raises((ConfigError, DataError), match=message):
        opened(given)


def test_two_pairs_are_train_and_test_unless_the_model_takes_two_inputs():
    pairs = (X, Y), (X[:8], Y[:8])
    assert opened(pairs).size("test") == 8
    with pytest.raises(ConfigError, match=r'takes 2 inputs.*\{"train"'):
        opened(pairs, ModelNeeds(True, inputs=(Field((3,), "float32"),) * 2))


@pytest.mark.parametrize(
    ("needs", "scale", "divisor", "shape", "said"),
    [
        (ModelNeeds(), "auto", 255, (4, 4, 1), "divided by 255"),
        (ModelNeeds(), False, 1, (4, 4, 1), "not scaled and given a last axis"),
        (COMPILED, "auto", 1, (4, 4), "not scaled"),
        (COMPILED, True, 255, (4, 4), "divided by 255"),
        (ModelNeeds(raw_inputs=frozenset(["inputs"])), "auto", 1, (4, 4), "not scaled"),
        (ModelNeeds(True, inputs=(Field((4, 4, 1), "float32"),)), "auto", 1, (4, 4, 1), "axis"),
    ],
)
def test_pixels_are_scaled_only_as_the_header_says(needs, scale, divisor, shape, said):
    source = opened((PIXELS, Y), needs, Context(), scale=scale)
    expected = (PIXELS.astype("float32") / divisor).reshape(40, *shape)
    assert (everything(source)["inputs"] == expected).all()
    assert said in " ".join(source.notes)
    assert source.encoding["scale"] == divisor
    # Without the model, as `evaluate` opens it, and as other data is opened to score the model.
    pinned = Context(pinned=source.pins or {})
    again = as_source(Returned((PIXELS, Y)), pinned, WHOLE, {"scale": scale})
    assert (again.spec, again.first_spec) == (source.spec, source.first_spec)
    other = as_source(
        Returned((PIXELS, Y)), Context(spec=source.spec, encoding=source.encoding), {}
    )
    assert (everything(other, "test")["inputs"] == expected).all()


def test_float64_reaches_a_model_that_declares_it():
    given, needs = (1.7e9 + X, Y), ModelNeeds(True, inputs=(Field((3,), "float64"),))
    source = opened(given, needs)
    assert (everything(source)["inputs"] == given[0]).all()
    assert opened(given, needs, Context(pinned=source.pins)).spec == source.spec


def test_class_numbers_are_renumbered_aloud_and_never_for_a_compiled_model():
    plain, compiled = opened((X, Y + 1)), opened((X, Y + 1), COMPILED)
    assert (everything(plain)["targets"] == Y).all()
    assert "numbered 0 to 3" in plain.notes[0]
    assert (everything(compiled)["targets"] == Y + 1).all()
    assert (compiled.spec.target, compiled.spec.classes) == ("given", ())
    assert compiled.digest == plain.digest
    assert opened((X, Y), COMPILED).spec.frequencies == (0.25,) * 4


def test_soft_labels_are_classes():
    soft = 0.8 * np.eye(4)[Y] + 0.05
    source = opened({"train": (X, soft), "val": (X, Y)})
    assert (source.spec.target, source.spec.outputs) == ("class", 4)
    assert np.allclose(everything(source)["targets"], soft)
    assert (everything(source, "val")["targets"] == np.eye(4)[Y]).all()


def test_training_weights_are_kept_when_validation_has_none():
    source = opened({"train": (X, Y, X[:, 0]), "val": (X, Y)})
    assert np.allclose(everything(source)["weights"], X[:, 0])
    assert (everything(source, "val")["weights"] == 1).all()


def test_beside_a_given_validation_split_a_test_split_is_drawn_only_if_asked_for():
    given = Returned({"train": (X, Y), "val": (X[:8], Y[:8])})
    source = as_source(given, Context(), {})
    assert (source.size("train"), source.size("test"), source.used) == (
        40,
        0,
        {"data.test_fraction": 0},
    )
    assert as_source(given, Context(is_test_asked=True), {}).size("test") == 6


def test_nothing_is_held_out_from_a_model_that_cannot_be_scored():
    source = as_source(Returned((X, Y)), Context(), {}).for_model(ModelNeeds(True, is_scored=False))
    assert [source.size(split) for split in ("train", "val", "test")] == [40, 0, 0]
    assert as_source(Returned((X, Y)), Context(pinned=source.pins), {}).digest == source.digest


@pytest.mark.parametrize(
    ("inputs", "are_windows"),
    [
        (lambda series: sliding_window_view(series, 8), True),
        (lambda series: sliding_window_view(series, 8)[::3, ::-1], True),
        (lambda series: sliding_window_view((series * 30).astype(int), 12)[::4], True),
        (lambda series: series.reshape(-1, 8), False),
        (lambda series: np.pad((series.reshape(-1, 4) > 0.5), [(0, 0), (4, 4)]), False),
    ],
    ids=["windows", "lags", "tokens", "apart", "padded"],
)
def test_the_tail_is_held_out_only_from_overlapping_windows(inputs, are_windows):
    x = inputs(np.random.default_rng(0).random(400))
    source = as_source(Returned((x, np.arange(len(x)) % 2)), Context(), {})
    assert (np.diff(source.split_codes.astype(int)) >= 0).all() == are_windows


def classes():
    return X, Y


def scaled_by(scale=1.0):
    return X * scale, Y


def mixup(inputs, targets, rng, alpha=0.4):
    share, order = rng.beta(alpha, alpha), rng.permutation(len(inputs))
    return (
        share * inputs + (1 - share) * inputs[order],
        share * targets + (1 - share) * targets[order],
    )


def unseeded(inputs):
    return inputs + np.random.default_rng().random()


def cropped(inputs):
    return inputs[:, :2]


def augmented(function, **arguments):
    augment = {"_target_": f"{__name__}.{function.__name__}", **arguments}
    return named(classes, augment=augment).for_model(ModelNeeds())


def test_a_function_receives_a_setting_of_its_own_name():
    assert np.allclose(everything(named(scaled_by, scale=2.0))["inputs"], 2 * X)
    assert np.allclose(everything(named(scaled_by))["inputs"], X)


def test_mixup_mixes_class_numbers_by_the_step_and_only_in_training():
    source = augmented(mixup, alpha=5.0)
    whole = source.stream(step=0, batch_size=8, seed=1).take(7)
    tail = source.stream(step=4, batch_size=8, seed=1).take(3)
    assert all((whole[key][4:] == tail[key]).all() for key in whole)
    assert np.allclose(whole["targets"].sum(-1), 1)
    assert len({batch.max(-1).min() for batch in whole["targets"]}) == 7
    assert (everything(source)["targets"] == Y).all()
    assert not source_extras(source).inexact


def test_an_augmentation_that_cannot_be_repeated_or_fed_says_so():
    assert "neither its rng nor its seed" in augmented(unseeded).inexact[0]
    with pytest.raises(ConfigError, match="keep the shape"):
        augmented(cropped)
    with pytest.raises(ConfigError, match="beta"):
        augmented(mixup, beta=1)


def test_extras_count_on_a_class_that_only_defines_them():
    class Mine:
        notes = ("mine",)

        def size(self, split):
            return 10

    extras = source_extras(mine := Mine())
    assert (extras.notes, extras.warnings, extras.steps_per_epoch(4)) == (("mine",), (), 3)
    assert extras.for_model(COMPILED) is mine


def test_a_folder_of_images_is_left_unscaled_for_a_compiled_model(tmp_path):
    for row, image in enumerate(PIXELS):
        file = tmp_path / str(row % 2) / f"{row:02}.png"
        tf.io.write_file(str(file), tf.io.encode_png(image[..., None]))
    settings = {"path": str(tmp_path), "flip": "horizontal", **WHOLE}
    target = Target(_target_="runner.data.image_folder.image_folder", **settings)
    plain = open_source(target, Context()).for_model(ModelNeeds())
    raw = plain.for_model(COMPILED)
    batch = everything(raw)
    assert everything(plain)["inputs"].max() == 1
    assert (np.sort(batch["inputs"], None) == np.sort(PIXELS, None)).all()
    flipped = raw.augment({"inputs": tf.constant(batch["inputs"])}, tf.constant([1, 2]))
    assert np.allclose(np.sort(flipped["inputs"], None), np.sort(PIXELS, None), atol=1e-3)
    assert open_source(target, Context(pinned=raw.pins)).encoding["scale"] == 1
