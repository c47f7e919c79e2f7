from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf

from runner.backends.backend import Backend
from runner.keras_fit.own_step import OwnStepEngine
from runner.keras_fit.own_test_step import OwnStepScorer
from runner.nn.dropout import HashedMasks
from runner.training.evaluation import Evaluation
from runner.training.interface import StepInputs
from runner.training.replica import Method
from runner.training.state import StepConfig
from runner.utils.randomness import step_keys
from tests.training import own_steps

BATCHES = own_steps.rows().reshape(6, 8, 4)


def made(build):
    keras.utils.set_random_seed(0)
    return build()


def engine_of(build, **options):
    backend = Backend(tf.distribute.get_strategy(), "CPU", "CPU")
    sample = {"inputs": BATCHES[:1]}
    return OwnStepEngine(backend, made(build), None, StepConfig(), Method(), sample, {}, **options)


def run(engine, first, last, lr=1.0):
    rates = np.full(last - first, lr, np.float32)
    inputs = StepInputs(rates, rates, rates, rates, step_keys(0, first, last - first))
    return engine.run({"inputs": BATCHES[first:last]}, inputs)


def assert_same(state, other):
    np.testing.assert_equal(state | {"names": None}, other | {"names": None})


@pytest.mark.parametrize("eager", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_gan_trains_as_under_fit(eager):
    model = made(own_steps.gan)
    with HashedMasks(is_on=True).in_place():
        history = model.fit(own_steps.rows(), batch_size=8, shuffle=False, verbose=0).history
    engine = engine_of(own_steps.gan, eager=eager)
    results = run(engine, 0, 6)
    assert list(engine.named_optimizers) == ["by_part.d", "by_part.g"]
    for name, (value,) in history.items():
        assert results.metrics[name][-1] == pytest.approx(value, rel=1e-6)
    for ours, theirs in zip(engine.model.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_a_bad_step_is_undone_wherever_the_graph_call_ends():
    engine = engine_of(own_steps.spoiling)
    start = engine.get_state()
    assert run(engine, 0, 3).non_finite is None
    good = engine.get_state()
    for last in (4, 6):
        engine.set_state(start)
        results = run(engine, 0, last)
        assert results.steps == 3
        assert np.isnan(results.non_finite["weights"])
        assert_same(engine.get_state(), good)


def test_decay_scales_each_optimizers_own_rate():
    engine = engine_of(own_steps.gan)
    engine.scale_rates(2.0)
    rates = run(engine, 0, 2, lr=1.0).values
    assert rates["lr/by_part.d"].tolist() == pytest.approx([0.005, 0.005])
    assert rates["lr/by_part.g"].tolist() == pytest.approx([0.01, 0.01])
    assert float(engine.optimizers[0].learning_rate) == pytest.approx(0.01)


@pytest.mark.parametrize("eager", [False, True])
def test_an_evaluation_covers_the_split_and_leaves_training_alone(eager):
    engine, held_out = engine_of(own_steps.vae), own_steps.rows(12)
    batches = [{"inputs": held_out[:8]}, {"inputs": held_out[8:]}]
    source = SimpleNamespace(size=lambda split: 12, batches=lambda split, size: iter(batches))
    scorer = OwnStepScorer(engine.model, source, 8, eager=eager)
    evaluation = Evaluation(source, engine.task, 8, scorer)
    run(engine, 0, 2)
    before = engine.get_state()
    scores = evaluation.scores("val")
    assert scores["first"] == pytest.approx(held_out[:, 0].mean())
    assert evaluation.scores("val") == scores
    assert_same(engine.get_state(), before)
