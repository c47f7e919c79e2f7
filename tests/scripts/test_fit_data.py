"""The batches of a call of `fit`, against those that Keras's own `fit` gives the model."""

import itertools
from dataclasses import replace

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from runner.core.batch import flatten
from runner.core.source import Context, ModelNeeds
from runner.datasets.reseeding import OpSeeds
from runner.errors import ConfigError, DataError
from runner.keras_fit.fit_call import FitCall
from tests.harness import slow_except

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

X = np.random.default_rng(0).normal(size=(22, 3))
Y = np.arange(22) % 3
W = np.linspace(0.5, 2, 22)


def dataset(rows=4):
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(rows)


def uncounted():
    return dataset().filter(lambda x, y: True)


def endless(start=0):
    for number in itertools.count(start):
        x = np.full((4, 3), float(number))
        yield x, Y[:4]


class Shifting(keras.utils.PyDataset):
    """Each of its hooks shows in its batches."""

    def __init__(self, length=6):
        super().__init__()
        self.length, self.shift = length, 0

    @property
    def num_batches(self):
        return self.length

    def __getitem__(self, index):
        rows = slice(index % 6 * 4, index % 6 * 4 + 4)
        return X[rows] + self.shift, Y[rows]

    def on_epoch_begin(self):
        self.shift += 1

    def on_epoch_end(self):
        self.shift += 100


class Recorder(keras.Model):
    def __init__(self):
        super().__init__()
        self.compile(run_eagerly=True)
        object.__setattr__(self, "note", {"train": [], "val": []}.__getitem__)

    def train_step(self, data, split="train"):
        parts = zip(
            ("inputs", "targets", "weights"),
            keras.utils.unpack_x_y_sample_weight(data),
            strict=True,
        )
        leaves = {key: leaf for name, part in parts for key, leaf in flatten(name, part).items()}
        self.note(split).append({key: leaf.numpy() for key, leaf in leaves.items()})
        return {}

    def test_step(self, data):
        return self.train_step(data, "val")


def opened(call, seed=0):
    source = call.open_source(Context(seed=seed, batch_size=call.batch_size or 32), OpSeeds())
    return source.for_model(ModelNeeds(is_compiled=True))


def fed(call, first=0, seed=0):
    """The training and the validation batches from step `first` on, as a stage takes them."""
    source = opened(call, seed)
    size, train, val = source.batch_size, [], []
    epoch = source.steps_per_epoch(size)
    source.stream(step=0, batch_size=size, seed=seed).take(1)
    stream = source.stream(step=first, batch_size=size, seed=seed)
    for step in range(first + 1, call.epochs_to_train * epoch + 1):
        train.append({key: values[0] for key, values in stream.take(1).items()})
        source.set_step(step)
        if step % epoch == 0:
            val += source.batches("val", size)
    call.leave_data(seed, call.epochs_to_train, epoch)
    return train, val


def assert_same(ours, theirs):
    assert len(ours) == len(theirs)
    for batch, expected in zip(ours, theirs, strict=True):
        for key in batch.keys() - expected.keys() - {"index"}:
            assert key.startswith("weights")
            assert (batch[key] == 1).all()
        for key, values in expected.items():
            assert batch[key].shape == values.shape
            if values.dtype == object:
                assert batch[key].tolist() == values.tolist()
            else:
                np.testing.assert_allclose(batch[key], values, rtol=1e-6)


CALLS = {
    "short last batch": lambda: {"x": X, "y": Y, "batch_size": 8},
    "less than a batch": lambda: {"x": X, "y": Y},
    "no targets": lambda: {"x": tf.constant(X), "batch_size": 11},
    "tail": lambda: {"x": X, "y": Y, "batch_size": 4, "validation_split": 0.3, "sample_weight": W},
    "validation list": lambda: {
        "x": X,
        "y": Y,
        "validation_data": [X[:15], Y[:15], W[:15]],
        "validation_batch_size": 4,
        "validation_steps": 3,
        "validation_split": 0.5,
    },
    "sizes from steps": lambda: {
        "x": X,
        "y": Y,
        "steps_per_epoch": 3,
        "validation_data": (X, Y),
        "validation_steps": 4,
    },
    "half a pass": lambda: {"x": X, "y": Y, "batch_size": 4, "steps_per_epoch": 3},
    "more than a pass": lambda: {"x": X, "y": Y, "batch_size": 4, "steps_per_epoch": 9},
    "class weights": lambda: {
        "x": X,
        "y": np.eye(3)[Y],
        "class_weight": {0: 2, "2": 0.5},
        "validation_split": 0.2,
    },
    "nested": lambda: {"x": {"a": [X, X[:, 0]], "b": Y}, "y": [Y, X], "sample_weight": W},
    "by output": lambda: {"x": X, "y": {"a": Y, "b": X}, "sample_weight": {"a": W, "b": 2 * W}},
    "pandas": lambda: {"x": pd.DataFrame(X), "y": pd.Series(Y), "validation_split": 0.25},
    "text": lambda: {"x": Y.astype(str).astype(object), "y": tf.constant(Y.astype(str))},
    "longer validation": lambda: {"x": X, "y": Y, "validation_data": (np.c_[X, X], Y)},
    "arrays and dataset": lambda: {"x": X, "y": Y, "batch_size": 5, "validation_data": dataset()},
    "dataset and arrays": lambda: {"x": dataset(), "validation_data": (X, Y), "batch_size": 5},
    "dataset as batched": lambda: {"x": tf.data.Dataset.from_tensor_slices(X.reshape(2, 11, 3))},
    "weighted dataset": lambda: {"x": dataset(), "class_weight": {1: 3}, "steps_per_epoch": 2},
    "repeated": lambda: {
        "x": dataset().repeat(),
        "steps_per_epoch": 4,
        "validation_data": dataset().repeat(),
        "validation_steps": 2,
    },
    "uncounted": lambda: {"x": uncounted(), "validation_data": uncounted()},
    "uncounted and short": lambda: {"x": uncounted(), "steps_per_epoch": 8},
    "PyDataset": lambda: {"x": Shifting(), "validation_data": Shifting(), "class_weight": {0: 2}},
    "half a PyDataset": lambda: {
        "x": Shifting(),
        "steps_per_epoch": 3,
        "validation_data": Shifting(None),
        "validation_steps": 2,
    },
    "generator": lambda: {"x": endless(), "steps_per_epoch": 25},
    "finite generator": lambda: {"x": (each for each in list(dataset())), "epochs": 1},
}


def make_call(name):
    return FitCall(**{"epochs": 3, "shuffle": False, "verbose": 0} | CALLS[name]())


@pytest.mark.parametrize(
    "name", slow_except(CALLS, "tail", "class weights", "nested", "weighted dataset", "generator")
)
def test_the_batches_are_those_of_keras_and_the_same_on_a_resume(name):
    model = Recorder()
    model.fit(**vars(make_call(name)))
    train, val = fed(make_call(name))
    assert_same(val, model.note("val"))
    if name == "half a PyDataset":  # Keras reads ahead, past the hooks at an epoch's end.
        shifts = [
            round(batch["inputs"][0, 0] - X[4 * at % 24, 0]) for at, batch in enumerate(train)
        ]
        assert shifts == [101] * 3 + [202] * 3 + [303] * 3
    else:
        assert_same(train, model.note("train"))
    first = len(train) * 2 // 3
    assert_same(fed(make_call(name), first)[0], train[first:])


def test_a_generator_that_runs_out_late_is_not_repeated():
    def call(count):
        batches = ((X[:4], np.arange(4)) for _ in range(count))
        return FitCall(batches, steps_per_epoch=10, epochs=9)

    assert len(fed(call(90))[0]) == 90
    with pytest.raises(DataError, match="ran out of data"):
        fed(call(80))


@pytest.mark.parametrize("shuffle", [True, "batch"])
def test_each_epoch_has_every_example_once_in_a_new_order(shuffle):
    call = FitCall(X, np.arange(22), batch_size=8, epochs=2, shuffle=shuffle)
    batches = [batch["targets"].tolist() for batch in fed(call)[0]]
    assert list(map(len, batches)) == [8, 8, 6] * 2
    assert batches[:3] != batches[3:]
    for epoch in (batches[:3], batches[3:]):
        assert sorted(itertools.chain(*epoch)) == list(range(22))
        assert (sorted(epoch[0]) == list(range(8))) == (shuffle == "batch")
    assert [batch["targets"].tolist() for batch in fed(call, 4)[0]] == batches[4:]


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: {"x": X, "y": Y, "batch_size": 4, "steps_per_epoch": 4},
        lambda: {"x": uncounted(), "steps_per_epoch": 6},
        lambda: {"x": (each for each in list(dataset()))},
        lambda: {"x": (each for each in list(dataset())), "steps_per_epoch": 6},
        lambda: {"x": dataset().repeat()},
        lambda: {"x": dataset(), "validation_split": 0.2},
        lambda: {"x": dataset(), "y": Y},
        lambda: {"x": X.tolist(), "y": Y},
        lambda: {"x": X, "y": Y[1:], "validation_split": 0.2},
        lambda: {"x": X, "y": Y, "sample_weight": W, "class_weight": {0: 2}},
    ],
)
def test_uneven_epochs_and_mistakes_are_left_to_keras(arguments):
    with pytest.raises((ConfigError, DataError)):
        opened(FitCall(**arguments(), epochs=3))


@pytest.mark.parametrize("first", [0, 70, 80])
def test_a_generator_goes_on_where_the_last_call_left_it(first):
    def numbers(batches):
        return [int(batch["inputs"][0, 0]) for batch in batches]

    call = FitCall(
        endless(), epochs=2, steps_per_epoch=40, validation_data=endless(500), validation_steps=2
    )
    train, _ = fed(call, first)
    assert numbers(train) == list(range(first, 80))
    train, val = fed(replace(call, steps_per_epoch=2))
    assert (numbers(train), numbers(val)) == ([80, 81, 82, 83], [500, 501] * 2)
    opened(call)
    for_keras = call.for_keras()
    assert [x[0, 0] for x, _ in itertools.islice(for_keras.x, 100)] == list(range(84, 184))
    assert next(for_keras.validation_data[0])[0][0, 0] == 500


def test_a_generator_may_fill_the_same_array_again():
    def refilling():
        x = np.zeros((2, 1))
        while True:
            x += 1
            yield (x,)

    source = opened(FitCall(refilling(), steps_per_epoch=10, epochs=8))
    taken = source.stream(step=0, batch_size=2, seed=0).take(80)
    assert [batch[0, 0] for batch in taken["inputs"]] == list(range(1, 81))


@pytest.mark.parametrize("first", slow_except([0, 8, 18], 8))
def test_a_py_dataset_is_left_as_keras_leaves_it(first):
    ours, theirs = make_call("PyDataset"), make_call("PyDataset")
    for _ in range(2):
        Recorder().fit(**vars(theirs))
        fed(ours, first)
        assert ours.x.shift == theirs.x.shift
        assert ours.validation_data.shift == theirs.validation_data.shift


def test_a_long_pipeline_is_only_sampled_and_changed_data_has_another_digest():
    class Long(keras.utils.PyDataset):
        def __init__(self, changed=None):
            super().__init__()
            self.changed, self.reads = changed, 0

        def __len__(self):
            return 1000

        def __getitem__(self, index):
            self.reads += 1
            return np.full((512, 1), index + (index == self.changed)), np.zeros(512)

    calls = [FitCall(Long(), validation_data=Long(changed)) for changed in (None, None, 2)]
    first, same, other = (opened(call).digest for call in calls)
    assert first == same != other
    assert calls[0].x.reads + calls[0].validation_data.reads < 20


@pytest.mark.parametrize(("typed", "sizes"), [(9, [9, 9, 4]), (50, [22])])
@pytest.mark.parametrize("name", ["short last batch", "arrays and dataset", "dataset and arrays"])
def test_a_typed_batch_size_applies_to_arrays_and_datasets(name, typed, sizes):
    context = Context(batch_size=typed, is_batch_size_given=True)
    source = make_call(name).open_source(context, OpSeeds())
    stream = source.stream(step=0, batch_size=typed, seed=0)
    assert (source.batch_size, source.steps_per_epoch(typed)) == (typed, len(sizes))
    assert [len(stream.take(1)["inputs"][0]) for _ in sizes] == sizes
