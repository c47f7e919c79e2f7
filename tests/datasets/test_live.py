"""Pipelines that are read once, and those that stream with fresh draws and an exact resume."""

import contextlib
import itertools
import random
import threading
from functools import partial
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf

from runner.core.source import Context, ModelNeeds
from runner.core.spec import Field
from runner.datasets import users
from runner.datasets.live import LiveSource
from runner.datasets.reseeding import DatasetGraph, OpSeeds
from runner.datasets.windows import window_order
from runner.errors import ConfigError, DataError
from runner.nn.tensorflow_internals import disable_op_determinism
from runner.usercode import from_python

WHOLE = {"val_fraction": 0, "test_fraction": 0}
X = np.arange(20, dtype="float32")[:, None].repeat(2, 1)
Y = np.arange(20) % 2


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)
    tf.config.experimental.enable_op_determinism()  # As in a run.
    yield
    disable_op_determinism()


def opened(function, splitting=WHOLE, context=None, **reading):
    context = context or Context(batch_size=8)
    return users.as_source(users.Returned.by(function, 0), context, splitting, reading).for_model(
        ModelNeeds()
    )


def inputs_of(source, step, count, seed=0):
    batches = source.stream(step=step, batch_size=8, seed=seed).take(count)["inputs"]
    return np.concatenate(list(batches))


def examples():
    return tf.data.Dataset.from_tensor_slices((X, Y))


def with_tf_random():
    noisy = examples().cache().shuffle(20).map(lambda x, y: (x + tf.random.uniform([], 0, 0.5), y))
    return noisy.batch(8).prefetch(2)


def with_keras_layer():
    noise = keras.layers.GaussianNoise(0.01)
    return examples().shuffle(20).map(lambda x, y: (noise(x + 0.25, training=True), y))


def with_tf_generator():
    draws = tf.random.Generator.from_seed(1)
    return examples().shuffle(20).map(lambda x, y: (x + draws.uniform([], 0, 0.5), y))


def with_numpy_in_a_dataset():
    def rows():
        return ((x + np.random.rand() / 2, y) for x, y in zip(X, Y, strict=True))

    specs = tf.TensorSpec([2]), tf.TensorSpec([], tf.int64)
    return tf.data.Dataset.from_generator(rows, output_signature=specs).batch(8).prefetch(2)


def generated():
    for start in range(0, 20, 8):
        yield X[start : start + 8] + random.random() / 2, Y[start : start + 8]


class Batches(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.order = np.arange(20)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        rows = self.order[8 * index : 8 * index + 8]
        return X[rows] + np.random.rand() / 2, Y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


@pytest.mark.parametrize(
    "function",
    [
        with_tf_random,
        with_keras_layer,
        with_tf_generator,
        with_numpy_in_a_dataset,
        generated,
        Batches,
    ],
)
def test_a_random_pipeline_draws_afresh_each_epoch_and_resumes_exactly(function):
    source = opened(function)
    assert (source.steps_per_epoch(8), source.size("train"), source.inexact) == (3, 20, [])
    states = random.getstate(), np.random.get_state()[1].tolist()
    whole = inputs_of(source, 0, 9)
    assert states == (random.getstate(), np.random.get_state()[1].tolist())
    epochs = np.sort(whole[:, 0].reshape(3, 20))
    assert (epochs.astype(int) == np.arange(20)).all()
    assert (epochs[0] != epochs[1]).all()
    assert (epochs[1] != epochs[2]).all()
    assert (inputs_of(source, 0, 3, seed=1) != whole[:20]).any()
    assert (inputs_of(source, 0, 9) == whole).all()

    keras.utils.set_random_seed(0)
    resumed = opened(function, context=Context(batch_size=8, pinned=source.pins))
    tail = inputs_of(resumed, 4, 5)
    assert (tail == whole[-len(tail) :]).all()
    assert resumed.digest == source.digest


def test_a_split_made_by_a_fixed_shuffle_stays_apart_in_every_epoch():
    def parts():
        mixed = examples().shuffle(20, reshuffle_each_iteration=False)
        train = mixed.skip(4).shuffle(16).map(lambda x, y: (x + tf.random.uniform([], 0, 0.5), y))
        return {"train": train.batch(8), "val": mixed.take(4)}

    source = opened(parts)
    held_out = set(next(source.batches("val", 8))["inputs"][:, 0])
    assert len(held_out) == 4
    assert set(inputs_of(source, 0, 8)[:, 0].astype(int)) == set(range(20)) - held_out


def test_draws_with_the_same_seed_stay_in_step():
    def twins():
        noisy = lambda x: x + tf.random.uniform([], seed=7)  # noqa: E731
        each = [examples().shuffle(20, seed=3).map(lambda x, y: noisy(x)) for _ in range(2)]
        return tf.data.Dataset.zip(*each).batch(8)

    batches = opened(twins).stream(step=0, batch_size=8, seed=0).take(6)
    assert (np.concatenate(batches["inputs"]) == np.concatenate(batches["targets"])).all()


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_variable_of_two_integers_is_not_taken_for_a_seed(dtype):
    def function():
        shift, noise = tf.Variable([100, 200], dtype=dtype), keras.layers.GaussianNoise(0.01)
        shifted = examples().map(lambda x, y: (x + tf.cast(shift, tf.float32), y))
        return shifted.map(lambda x, y: (noise(x, training=True), y))

    first, second = np.split(inputs_of(opened(function), 0, 6), 2)
    np.testing.assert_allclose(first, X + np.array([100, 200]), atol=0.1)
    assert not np.array_equal(first, second)


def test_large_arrays_and_lookup_tables_survive_being_made_afresh():
    wide = np.arange(20, dtype="float32")[:, None].repeat(2000, 1)
    lookup = keras.layers.StringLookup(vocabulary=["a", "b"], num_oov_indices=0)
    data = tf.data.Dataset.from_tensor_slices((wide, ["a", "b"] * 10)).shuffle(20)
    source = opened(lambda: data.map(lambda x, y: (x, lookup(y))).batch(4, True), live=True)
    assert (source.batch_size, source.has_varying_shapes) == (4, False)
    batches = source.stream(step=3, batch_size=4, seed=0).take(7)
    assert (batches["inputs"][..., -1] % 2 == batches["targets"]).all()


def test_a_long_list_of_paths_is_made_afresh_too():
    paths = [f"recordings/speaker/{number:06}.wav" for number in range(4000)]
    data = tf.data.Dataset.from_tensor_slices((paths, np.arange(4000) % 2))
    noisy = data.map(lambda path, y: (tf.random.uniform([2]), y)).batch(8)
    source = opened(lambda: noisy.prefetch(tf.data.AUTOTUNE))
    assert not source.inexact
    np.testing.assert_array_equal(inputs_of(source, 1, 2), inputs_of(source, 0, 3)[8:])


def test_a_pipeline_that_is_dropped_during_a_trace_adds_no_op_to_it():
    held = [
        DatasetGraph(tf.data.Dataset.from_tensor_slices(np.zeros(20_000, "float32")), OpSeeds())
    ]
    traced = tf.function(held.clear, autograph=False).get_concrete_function()
    assert not held
    assert "DestroyResourceOp" not in {op.type for op in traced.graph.get_operations()}


@pytest.mark.parametrize("function", [with_tf_random, with_numpy_in_a_dataset, generated, Batches])
def test_a_random_pipeline_is_never_frozen_to_be_split(function):
    source = opened(function, {})
    assert (source.size("train"), source.size("val"), source.size("test")) == (20, 0, 0)
    assert "its examples change" in source.warnings[0]
    first, second = np.split(np.sort(inputs_of(source, 0, 6)[:, 0].reshape(2, 20)), 2)
    assert (first != second).all()
    with pytest.raises(ConfigError, match=r"data\.folds"):
        opened(function, {"folds": 2})


def test_a_pipeline_is_read_once_on_request():
    assert not isinstance(opened(with_tf_random, live=False), LiveSource)


def test_a_pipeline_that_is_too_large_to_copy_streams(monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=400))
    assert "too large" in " ".join(opened(lambda: examples().batch(4), {}).notes)


def ids(batches):
    return [batch[:, 0].astype(int).tolist() for batch in batches]


def held_out(source, split):
    return ids(batch["inputs"] for batch in source.batches(split, 4))


def test_batches_stay_whole_and_in_order_and_the_last_are_held_out():
    source = opened(lambda: examples().batch(4), {})
    assert (held_out(source, "val"), held_out(source, "test")) == (
        [[12, 13, 14, 15]],
        [[16, 17, 18, 19]],
    )
    first = np.arange(12).reshape(3, 4).tolist()
    assert ids(source.stream(step=0, batch_size=4, seed=0).take(6)["inputs"]) == 2 * first
    assert list(source.split_codes) == [0, 0, 0, 1, 2]

    refit = opened(lambda: examples().batch(4), {"train_on_val": True})
    assert (refit.size("train"), refit.size("val")) == (16, 0)
    assert held_out(refit, "test") == held_out(source, "test")


def test_batches_that_are_shuffled_whole_stay_whole():
    source = opened(lambda: examples().batch(2).shuffle(10), {})
    epochs = np.reshape(
        ids(source.stream(step=0, batch_size=2, seed=0).take(12)["inputs"]), (2, 6, 2)
    )
    assert (epochs[..., 1] == epochs[..., 0] + 1).all()
    assert sorted(epochs[0].flat) == sorted(epochs[1].flat)
    assert (epochs[0] != epochs[1]).any()
    assert not set(epochs.flat) & set(np.ravel(held_out(source, "val") + held_out(source, "test")))


def test_shuffled_examples_are_split_alike_in_whatever_order_they_are_listed():
    def listed(order):
        rows = tf.data.Dataset.from_tensor_slices((X[order], Y[order]))
        return opened(lambda: rows.shuffle(4).batch(5), {})

    first, second = listed(np.arange(20)), listed(np.arange(20)[::-1])
    assert (first.size("train"), first.batch_size, first.digest) == (14, 5, second.digest)
    assert held_out(first, "val") == held_out(second, "val")


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_last_of_overlapping_windows_are_held_out(shuffle):
    series = np.column_stack([np.arange(205), np.random.default_rng(0).random(205)])
    windows = partial(keras.utils.timeseries_dataset_from_array, series, series[6:, 1], 6, 2)
    source = opened(lambda: windows(shuffle=shuffle, batch_size=5), {})
    starts = {
        split: np.concatenate([batch["inputs"][:, 0, 0] for batch in source.batches(split, 8)])
        for split in ("train", "val", "test")
    }
    assert starts["train"].max() < starts["val"].min() <= starts["val"].max() < starts["test"].min()
    assert list(map(len, starts.values())) == [70, 15, 15]


def test_elements_are_batches_if_the_model_takes_one_axis_fewer():
    queries = tf.data.Dataset.from_tensor_slices((X.reshape(5, 4, 2), Y.reshape(5, 4)))
    needs = ModelNeeds(True, inputs=(Field((2,), "float32"),))
    source = users.as_source(users.Returned(queries), Context(), WHOLE).for_model(needs)
    assert (source.batch_size, source.spec.input_shape) == (4, (2,))
    assert ids(source.stream(step=1, batch_size=4, seed=0).take(1)["inputs"]) == [[4, 5, 6, 7]]


def test_a_variable_that_the_dataset_reads_is_read_as_it_changes():
    def function():
        function.shift = shift = tf.Variable(0.0)
        return examples().map(lambda x, y: (x + shift + tf.random.uniform([], 0, 0.5), y)).batch(10)

    source = opened(function)
    stream, epochs = source.stream(step=0, batch_size=10, seed=0), []
    for shift in (0, 100, 200):
        function.shift.assign(shift)
        epochs.append(np.concatenate(stream.take(2)["inputs"]) - shift)
    assert (np.array(epochs).astype(int) == X).all()
    assert not np.allclose(epochs[0], epochs[1], atol=1e-3)
    assert "reads variables" in source.inexact[0]


def test_a_file_cache_is_written_and_keeps_its_draws(tmp_path):
    noisy = lambda x, y: (x + tf.random.uniform([]), y)  # noqa: E731
    source = opened(lambda: examples().map(noisy).cache(str(tmp_path / "cache")).batch(10))
    first, second = np.split(inputs_of(source, 0, 4), 2)
    assert (first == second).all()
    assert (tmp_path / "cache.index").is_file()


def test_unseeded_shuffles_are_independent_also_inside_a_function():
    def function():
        picks = lambda _: examples().shuffle(20).take(1)  # noqa: E731
        return tf.data.Dataset.range(20).flat_map(picks).batch(20)

    source = opened(function)
    first, second = np.split(inputs_of(source, 0, 2)[:, 0], 2)
    assert len(set(first)) > 5
    assert (first != second).any()
    assert (inputs_of(source, 1, 1)[:, 0] == second).all()


def test_a_layer_that_was_made_without_a_seed_draws_by_the_runs():
    def with_layer(seed):
        noise = keras.layers.GaussianNoise(1, seed=seed)
        return opened(lambda: examples().map(lambda x, y: (noise(x, training=True), y)).batch(8))

    assert (inputs_of(with_layer(1), 0, 3) == inputs_of(with_layer(2), 0, 3)).all()


class Shared(Batches):
    def __init__(self, **workers):
        keras.utils.PyDataset.__init__(self, **workers)
        self.order = np.arange(20)

    def __getitem__(self, index):
        inputs, _ = super().__getitem__(index)
        return inputs, np.full(len(inputs), threading.get_native_id() + 0.5)


@pytest.mark.parametrize("processes", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_py_dataset_uses_its_workers(processes):
    source = opened(partial(Shared, workers=2, use_multiprocessing=processes))
    batches = source.stream(step=0, batch_size=8, seed=0).take(6)
    reader = source.reader.submit(threading.get_native_id).result()
    assert not {threading.get_native_id(), reader} & set(
        np.concatenate(batches["targets"]).astype(int).flat
    )
    epochs = np.concatenate(batches["inputs"])[:, 0].reshape(2, 20)
    assert (np.sort(epochs).astype(int) == np.arange(20)).all()
    if processes:
        assert (inputs_of(source, 3, 3)[:, 0] == epochs[1]).all()
    else:
        assert "threads share np.random" in source.inexact[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda: examples().repeat().batch(8),
        lambda: examples().repeat().filter(lambda x, y: y >= 0).batch(8),
    ],
)
def test_an_endless_pipeline_needs_a_length_and_goes_on_across_epochs(function):
    with pytest.raises(ConfigError, match=r"data\.steps_per_epoch=N.*train\.steps=N"):
        opened(function)
    assert opened(function, context=Context(steps=7)).steps_per_epoch(8) == 7
    source = opened(function, steps_per_epoch=2)
    assert (inputs_of(source, 3, 3)[:, 0] == np.arange(24, 48) % 20).all()


def test_an_endless_generator_resumes_exactly_unless_it_cannot_be_started_again():
    def endless():
        while True:
            yield from generated()

    source = opened(endless, context=Context(steps=6))
    assert (inputs_of(source, 0, 6)[-12:] == inputs_of(source, 4, 2)).all()
    same = endless()
    assert "cannot be started again" in opened(lambda: same, steps_per_epoch=3).inexact[0]


def test_draws_that_cannot_be_seeded_are_called_inexact():
    class Unseeded(Batches):
        def __getitem__(self, index):
            return X + np.random.default_rng().random(), Y

    source = opened(Unseeded)
    assert "cannot be seeded" in source.inexact[0]
    assert opened(Unseeded).digest == source.digest


def test_padded_batches_keep_their_own_lengths():
    def padded():
        rows = tf.data.Dataset.range(1, 13).map(lambda n: (tf.range(n), n % 2))
        return {"train": rows.padded_batch(4), "val": rows.padded_batch(6)}

    source = opened(padded)
    assert (source.spec.input_shape, source.spec.input_dtype) == ((None,), "int64")
    batches = source.stream(step=0, batch_size=4, seed=0).take(3)
    assert [batch.shape for batch in batches["inputs"]] == [(4, 4), (4, 8), (4, 12)]
    assert [batch["inputs"].shape for batch in source.batches("val", 16)] == [(6, 6), (6, 12)]
    with pytest.raises(DataError, match="padded_batch"):
        opened(lambda: padded()["val"].unbatch().map(lambda x, y: (x[x > 0], y)))


def test_validation_is_the_same_throughout_an_epoch_and_must_end():
    source = opened(lambda: {"train": with_tf_random(), "val": with_tf_random(), "test": (X, Y)})
    first, second = ([batch["inputs"] for batch in source.batches("val", 8)] for _ in range(2))
    assert all(itertools.starmap(np.array_equal, zip(first, second, strict=True)))
    assert (next(source.batches("test", 20))["inputs"] == X).all()
    with pytest.raises(ConfigError, match="val data never ends"):
        opened(lambda: {"train": with_tf_random(), "val": examples().repeat()})


@pytest.mark.parametrize(
    ("context", "size"),
    [
        (Context(), 5),
        (Context(batch_size=5, is_batch_size_given=True), 5),
        (Context(is_batch_size_given=True), None),
    ],
    ids=["by default", "if the same is given", "unless another is given"],
)
def test_a_dataset_keeps_its_batch_size(context, size):
    assert opened(lambda: examples().batch(5), context=context).batch_size == size


def test_a_shuffle_that_drops_a_remainder_can_be_split_but_a_repeat_cannot():
    source = opened(lambda: examples().shuffle(20).batch(3, drop_remainder=True), {})
    assert [source.size(split) for split in ("train", "val", "test")] == [12, 3, 3]
    source = opened(lambda: examples().repeat(3).batch(4), {})
    assert source.size("val") == 0
    assert "repeats its examples" in source.warnings[0]


def test_the_last_of_shuffled_windows_of_tokens_are_held_out():
    tokens = np.random.default_rng(0).integers(0, 3, 640)
    places = np.random.default_rng(1).permutation(600)
    windows = np.lib.stride_tricks.sliding_window_view(tokens, 40)[places]
    assert (places[window_order(windows)] == np.arange(600)).all()


def test_a_generator_that_cannot_be_started_again_survives_a_second_opening():
    given = users.Returned(
        (X[row : row + 2], Y[row : row + 2]) for row in list(range(0, 20, 2)) * 7
    )
    source = users.as_source(given, Context(), {}).for_model(ModelNeeds(True, is_scored=False))
    assert (source.steps_per_epoch(2), source.size("val")) == (70, 0)


def test_a_change_between_epochs_applies_from_the_next_batch():
    class Curriculum(Batches):
        level = 0

        def __getitem__(self, index):
            return np.full((2, 1), self.level, "float32"), Y[:2]

    data = Curriculum()
    source = opened(lambda: data)
    stream = source.stream(step=0, batch_size=2, seed=0)
    for data.level in range(4):
        assert {*np.ravel([stream.take(1)["inputs"] for _ in range(3)])} == {data.level}
        stream.wait()


def test_a_py_dataset_ends_an_epoch_before_its_first_as_under_fit():
    class Counting(Batches):
        ended = 0

        def __getitem__(self, index):
            return np.full((8, 1), self.ended, "float32"), Y[:8]

        def on_epoch_end(self):
            self.ended += 1

    assert inputs_of(opened(Counting), 0, 6)[:, 0].tolist() == [1] * 24 + [2] * 24


def test_a_filtered_dataset_that_reads_a_variable_is_counted():
    def function():
        scale = tf.Variable(1.0)
        noisy = examples().map(lambda x, y: (x + scale * tf.random.uniform([]), y))
        return noisy.filter(lambda x, y: tf.reduce_min(x) < 1e9).batch(4)

    assert opened(function).steps_per_epoch(4) == 5


def test_under_a_global_seed_of_the_users_a_random_filter_keeps_its_examples(monkeypatch):
    monkeypatch.setattr("runner.usercode.from_python.has_global_seed", lambda: True)
    source = opened(lambda: examples().filter(lambda x, y: tf.random.uniform([]) < 0.5).batch(20))
    first, second = source.stream(step=0, batch_size=20, seed=0).take(2)["inputs"]
    assert np.array_equal(first, second)


@pytest.mark.parametrize(
    ("mixed", "is_refused"),
    [
        (lambda rows: rows.shuffle(20, reshuffle_each_iteration=False), True),
        (lambda rows: rows.shuffle(20, seed=1).cache(), True),
        (lambda rows: rows.shuffle(20, seed=1, reshuffle_each_iteration=False), False),
        (lambda rows: rows.cache().shuffle(20), False),
    ],
)
def test_a_split_that_a_worker_would_draw_otherwise_is_not_sent_to_it(mixed, is_refused):
    disable_op_determinism()
    tf.random.set_seed(None)
    refusal = pytest.raises(ValueError, match="mix up") if is_refused else contextlib.nullcontext()
    with refusal:
        assert from_python._serialize_dataset(mixed(examples()).skip(5))
