"""What a script draws, under `seed` and under seeds of its own."""

import os
import random
import tempfile
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import pytest
import tensorflow as tf

from runner.nn.tensorflow_internals import disable_op_determinism
from runner.run.stages.seeding import Seeds
from runner.usercode.framework_internals import keeping_keras_state, keeping_tensorflow_state


@pytest.fixture(autouse=True)
def as_in_a_new_process() -> Any:
    with keeping_keras_state(), keeping_tensorflow_state():
        disable_op_determinism()
        tf.random.set_seed(None)
        yield


def under(seed: int, script: Callable[[], Any]) -> Any:
    with Seeds(seed).entered():
        return script()


def weights() -> list[float]:
    return list(keras.initializers.GlorotUniform()((4,)).numpy())


def noise() -> tf.data.Dataset:
    return tf.data.Dataset.range(3).map(lambda _: tf.random.uniform([]))


def one_pass(dataset: tf.data.Dataset) -> tuple[Any, ...]:
    return tuple(dataset.as_numpy_iterator())


def in_a_function() -> Callable[[], float]:
    traced = tf.function(lambda: tf.random.normal([]), autograph=False)
    return lambda: float(traced())


def passes_of(dataset: tf.data.Dataset) -> Callable[[], Any]:
    return lambda: one_pass(dataset)


UNSEEDED: dict[str, Callable[[], Callable[[], Any]]] = {
    "random": lambda: random.random,
    "np.random": lambda: np.random.rand,
    "default_rng": lambda: lambda: np.random.default_rng().random(),
    "RandomState": lambda: lambda: np.random.RandomState().rand(),
    "Random": lambda: lambda: random.Random().random(),
    "seed(None)": lambda: lambda: (np.random.seed(), random.seed(), np.random.rand()),
    "weights": lambda: lambda: tuple(weights()),
    "keras.random": lambda: lambda: float(keras.random.normal(())),
    "eager": lambda: lambda: float(tf.random.uniform([])),
    "clear_session": lambda: (
        lambda: (
            keras.backend.clear_session(free_memory=False),
            float(tf.random.uniform([])),
        )
    ),
    "tf.function": in_a_function,
    "Generator": lambda: lambda: float(tf.random.get_global_generator().normal([])),
    "shuffle": lambda: passes_of(tf.data.Dataset.range(20).shuffle(20)),
    "new shuffles": lambda: lambda: one_pass(tf.data.Dataset.range(20).shuffle(20)),
    "map": lambda: passes_of(noise()),
    "map and take": lambda: (lambda data: lambda: one_pass(data.take(2)))(noise()),
}


@pytest.mark.parametrize("kind", UNSEEDED)
def test_an_unseeded_draw_follows_seed_and_never_repeats(kind: str) -> None:
    def script() -> list[Any]:
        draw = UNSEEDED[kind]()
        return [draw() for _ in range(3)]

    first = under(0, script)
    assert under(0, script) == first
    assert len({*first, *under(1, script)}) == 6


@pytest.mark.slow
def test_keras_own_fit_gets_fresh_draws_in_each_epoch_under_determinism() -> None:
    def script() -> list[float]:
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.0), "mse", run_eagerly=True)
        data = noise().map(lambda x: ([x], [x + 1])).batch(3)
        tf.config.experimental.enable_op_determinism()
        return list(model.fit(data, epochs=3, verbose=0, shuffle=False).history["loss"])

    losses = under(0, script)
    assert len(set(losses)) == 3
    assert under(0, script) == losses


def test_a_map_that_reads_a_variable_draws_afresh_and_sees_it_change() -> None:
    with Seeds(0).entered():
        offset = tf.Variable(0.0)
        data = noise().map(lambda x: x + offset)
        tf.config.experimental.enable_op_determinism()
        assert one_pass(data) != one_pass(data)
        offset.assign(5.0)
        assert min(one_pass(data)) >= 5


def test_temporary_names_and_forked_workers_stay_unpredictable() -> None:
    def in_a_child() -> bytes:
        reader, writer = os.pipe()
        if not (child := os.fork()):
            os.write(writer, np.random.default_rng().bytes(8))
            os._exit(0)
        os.waitpid(child, 0)
        with open(reader, "rb") as stream, open(writer, "wb"):
            return stream.read(8)

    for script in (lambda: next(tempfile._RandomNameSequence()), in_a_child):
        assert under(0, script) != under(0, script)


def fixed_by_arguments() -> list[Any]:
    return [
        np.random.default_rng(0).random(),
        random.Random(3).random(),
        one_pass(tf.data.Dataset.range(20).shuffle(20, seed=1)),
        float(keras.random.normal((), seed=1)),
    ]


def test_a_seed_that_is_an_argument_means_what_it_does_under_python() -> None:
    assert under(0, fixed_by_arguments) == under(1, fixed_by_arguments) == fixed_by_arguments()


def test_the_scripts_seed_keeps_its_data_and_seed_moves_its_weights() -> None:
    def script() -> tuple[Any, ...]:
        keras.utils.set_random_seed(42)
        data = [random.random(), np.random.rand(), float(tf.random.normal([]))]
        return [*data, float(keras.random.normal(())), one_pass(noise())], weights()

    plain = script()
    assert under(0, script) == plain
    with (seeds := Seeds(1)).entered():
        assert (seeds.own, seeds.note) == (None, "")
        data, moved = script()
    assert data == plain[0]
    assert moved != plain[1]
    assert seeds.own == 42
    assert "seed=1" in seeds.note


def test_seed_moves_the_weights_of_plain_tensorflow_but_not_its_split() -> None:
    def script() -> tuple[Any, ...]:
        tf.random.set_seed(7)
        order = one_pass(tf.data.Dataset.range(20).shuffle(20, reshuffle_each_iteration=False))
        return (order, list(tf.random.shuffle(tf.range(20)).numpy())), float(tf.random.normal([]))

    plain = script()
    assert under(0, script) == plain
    split, moved = under(1, script)
    assert split == plain[0]
    assert moved != plain[1]


@pytest.mark.parametrize("kind", ["np.random", "default_rng", "eager", "tf.function", "map"])
def test_a_loop_of_stages_repeats_no_draw(kind: str) -> None:
    between, inside = set(), set()
    with (seeds := Seeds(0)).entered():
        draw = UNSEEDED[kind]()
        for _ in range(3):
            between.add(draw())
            with seeds.in_stage():
                inside.add(random.random())
    assert len(between) == len(inside) == 3


@pytest.mark.parametrize("kind", ["random", "np.random", "default_rng", "weights", "eager", "map"])
def test_later_draws_do_not_show_whether_a_stage_was_skipped(kind: str) -> None:
    def run(*, trains: bool) -> Any:
        with (seeds := Seeds(0)).entered():
            draw = UNSEEDED[kind]()
            draw()
            with seeds.in_stage():
                if trains:
                    draw()
                    keras.utils.set_random_seed(5)
            assert seeds.own is None
            return draw()

    assert run(trains=True) == run(trains=False)
