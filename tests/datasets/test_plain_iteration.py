"""Whatever a `tf.data` pipeline is made of, we read it as plain iteration does."""

import random

import numpy as np
import pytest
import tensorflow as tf

from runner.core.source import Context, ModelNeeds
from runner.datasets.users import Returned, as_source
from runner.nn.tensorflow_internals import disable_op_determinism

Dataset = tf.data.Dataset
COUNT, EPOCHS = 96, 3
unconverted = tf.autograph.experimental.do_not_convert


def shuffle(data, choose):
    return data.shuffle(COUNT, choose([None, 3]), choose([True, False]))


def tag_by_stream(data, choose):
    draws = Dataset.random(choose([None, 4]), choose([None, True]))
    return Dataset.zip(data, draws).map(unconverted(lambda pair, tag: (pair[0], tag % 1000)))


def tag_by_op(data, choose):
    seed = choose([None, 5])
    tag = lambda: tf.random.uniform([], 0, 1000, tf.int64, seed)  # noqa: E731
    return data.map(unconverted(lambda id, _: (id, tag())))


def cache(data, choose):
    return data.cache()


def take(data, choose):
    return data.take(20)


def keep_most(data, choose):
    return data.filter(unconverted(lambda _, tag: tag % 7 > 0))


def splits_of(case):
    """Examples are an id and a tag, which some steps draw, and by which the splits may be made."""
    draws = random.Random(case)
    data = Dataset.range(COUNT).map(unconverted(lambda id: (id, id * 37 % 1000)))
    for step in draws.sample([shuffle, tag_by_stream, tag_by_op, cache], draws.randint(1, 3)):
        data = step(data, draws.choice)
    parts = {"train": data.skip(32), "val": data.take(32)}
    if draws.random() < 0.5:
        parts = {
            "train": data.filter(unconverted(lambda _, tag: tag % 3 > 0)),
            "val": data.filter(unconverted(lambda _, tag: tag % 3 == 0)),
        }
    for split, part in parts.items():
        steps = draws.sample([shuffle, tag_by_op, cache, take, keep_most], draws.randint(0, 2))
        for step in steps:
            part = step(part, draws.choice)
        parts[split] = part.map(unconverted(lambda *pair: (tf.stack(pair), 0.5))).batch(4)
    return parts


def views(batches):
    """Which examples an epoch has, with which values, and in which batches."""
    batches = [[tuple(row) for row in np.asarray(batch).tolist()] for batch in batches]
    rows = sorted(row for batch in batches for row in batch)
    return {"ids": [id for id, _ in rows], "values": rows, "batches": batches}


def plain_epochs(parts):
    return {
        split: [views(inputs for inputs, _ in part) for _ in range(EPOCHS)]
        for split, part in parts.items()
    }


def open_source(returned, pins=None):
    source = as_source(returned, Context(batch_size=4, pinned=pins or {}), {})
    return source.for_model(ModelNeeds(is_compiled=True))


def our_epochs(source):
    steps, stream = source.steps_per_epoch(4), source.stream(step=0, batch_size=4, seed=1)
    epochs = {"train": [], "val": []}
    for epoch in range(1, EPOCHS + 1):
        epochs["train"].append(views(stream.take(steps)["inputs"]))
        source.set_step(epoch * steps)
        epochs["val"].append(views(batch["inputs"] for batch in source.batches("val", 4)))
    return epochs


def is_fixed(epochs, view):
    return all(epoch[view] == epochs[0][view] for epoch in epochs)


def are_apart(epochs):
    trained, held_out = ({id for one in epochs[s] for id in one["ids"]} for s in ("train", "val"))
    return trained.isdisjoint(held_out)


@pytest.fixture(autouse=True)
def unseeded():
    disable_op_determinism()  # A run in this process may have left it on.
    tf.random.set_seed(None)
    yield
    tf.random.set_seed(None)


@pytest.mark.slow
@pytest.mark.parametrize("is_in_a_function", [False, True], ids=["script", "function"])
@pytest.mark.parametrize("case", range(16))
def test_each_split_is_as_under_plain_iteration_and_an_exact_resume_is_exact(
    case, is_in_a_function
):
    def made():
        tf.random.set_seed(None)
        return (
            Returned.by(lambda: splits_of(case), 0)
            if is_in_a_function
            else Returned(splits_of(case))
        )

    plain_parts, returned = splits_of(case), made()
    source = open_source(returned)
    ours = our_epochs(source)
    # A cache changes what is drawn while it is filled, so both are compared after that.
    plain_parts = plain_parts if is_in_a_function else returned.value
    plain_epochs(plain_parts)
    plain = plain_epochs(plain_parts)

    assert source.size("test") == 0
    assert are_apart(ours) or not are_apart(plain)
    for split, epochs in plain.items():
        for view in ("ids", "values", "batches"):
            assert is_fixed(ours[split], view) == is_fixed(epochs, view), (split, view)
            if is_fixed(epochs, view) and not is_in_a_function:
                assert ours[split][0][view] == epochs[0][view], (split, view)

    resumed = open_source(made(), source.pins)
    is_exact = not resumed.inexact and (resumed.digest, resumed.pins) == (
        source.digest,
        source.pins,
    )
    assert is_exact or not is_in_a_function
    if is_exact:
        step = source.steps_per_epoch(4) + 1
        tails = (
            one.stream(step=step, batch_size=4, seed=1).take(step) for one in (source, resumed)
        )
        assert views(next(tails)["inputs"]) == views(next(tails)["inputs"])
