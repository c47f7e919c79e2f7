"""Optimizers, schedules and the weight average, against values worked out independently."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from runner.backends import local
from runner.config.compose import Composer
from runner.config.config import Config
from runner.config.overrides import parse_overrides
from runner.config.targets import instantiate
from runner.training.engine import Engine
from runner.training.schedules import Timeline, with_warmup
from runner.training.state import StepConfig
from runner.training.trainer import Hyperparams

COMPOSER = Composer()


def settings(words):
    return Config.new(COMPOSER.compose(parse_overrides(words.split()))).settings


class Linear:
    """A loss whose gradient with respect to the one weight is the input."""

    terms = ("linear",)

    def losses(self, batch, outputs):
        return {"linear": tf.reduce_sum(outputs, axis=1)}


def descend(optimizer, gradients, rates, ema=None):
    """From w = 1, yield the engine after each step."""
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input([1]), layer])
    step_config = StepConfig(ema=ema is not None)
    engine = Engine(local.cpu(), model, model.weights, Linear(), optimizer, step_config)
    hyperparams = Hyperparams(0, 1, 1.0, rates.__getitem__, l2=0, clip_norm=None, ema=ema)
    for step, gradient in enumerate(gradients):
        engine.run(
            {"inputs": np.full((1, 1, 1), gradient, np.float32)}, hyperparams.step_inputs(step, 1)
        )
        yield engine


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("optimizer=adagrad", [0.915485, 0.947510, 0.943180]),
        (
            "optimizer=adadelta optimizer.rho=0.9 optimizer.epsilon=1e-6",
            [0.999684, 0.999858, 0.999833],
        ),
        ("optimizer=adam optimizer.epsilon=0.1", [0.986347, 0.981320, 0.980433]),
        (
            "optimizer=rmsprop optimizer.momentum=0.9 optimizer.epsilon=1.0",
            [0.950613, 0.925906, 0.900717],
        ),
        ("optimizer=nesterov", [0.905000, 0.902500, 0.876550]),
        ("optimizer=momentum", [0.950000, 0.925000, 0.899500]),
        ("optimizer=sgd", [0.95, 0.97, 0.967]),
        (
            "optimizer=adamw optimizer.epsilon=0.1 optimizer.weight_decay=0.5",
            [0.936347, 0.884503, 0.879193],
        ),
    ],
)
def test_optimizer(words, expected):
    optimizer = instantiate("optimizer", settings(words).optimizer)
    steps = descend(optimizer, [0.5, -0.2, 0.3], [0.1, 0.1, 0.01])
    assert [engine.model.get_weights()[0].item() for engine in steps] == pytest.approx(
        expected, abs=2e-6
    )


def test_weight_average_warms_up():
    steps = descend(keras.optimizers.SGD(), [1, 1, 1], [0.1] * 3, ema=0.9999)
    shadows = [engine.eval_weights[0].numpy().item() for engine in steps]
    assert shadows == pytest.approx([0.918182, 0.829545, 0.739860], abs=2e-6)


def rates(words, steps, warmup=0):
    timeline = Timeline(total=40, steps_per_epoch=5, warmup=warmup)
    schedule = with_warmup(instantiate("decay", settings(words).decay, timeline=timeline), warmup)
    return [0.1 * schedule(step) for step in steps]


@pytest.mark.parametrize("period", ["decay.steps=10", "decay.epochs=2"])
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("decay=exponential decay.rate=0.5", [0.1, 0.070711, 0.05, 0.046652, 0.035355]),
        ("decay=exponential decay.rate=0.5 decay.staircase=true", [0.1, 0.1, 0.05, 0.05, 0.05]),
        ("decay=polynomial decay.end_factor=0.1", [0.1, 0.055, 0.01, 0.01, 0.01]),
        (
            "decay=polynomial decay.end_factor=0.1 decay.cycle=true",
            [0.1, 0.055, 0.01, 0.0505, 0.0325],
        ),
        ("decay=cosine decay.end_factor=0.1", [0.1, 0.055, 0.01, 0.01, 0.01]),
    ],
)
def test_schedule(words, period, expected):
    assert rates(f"{words} {period}", [0, 5, 10, 11, 15]) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("warmup", [0, 4])
@pytest.mark.parametrize("where", ["decay.boundaries=[10,20]", "decay.boundary_epochs=[2,4]"])
def test_a_boundary_step_keeps_the_earlier_rate(where, warmup):
    found = rates(f"decay=piecewise {where}", [10, 11, 20, 21], warmup)
    assert found == pytest.approx([0.1, 0.01, 0.01, 0.001])


def test_lengths_follow_the_run():
    assert rates("decay=cosine", [0, 20, 40]) == pytest.approx([0.1, 0.05, 0])
    assert rates("decay=exponential", [40]) == pytest.approx([0.01])
    assert rates("decay=piecewise", [20, 21, 30, 31]) == pytest.approx([0.1, 0.01, 0.01, 0.001])


def test_warm_up_comes_before_the_decay():
    found = rates("decay=cosine", [0, 1, 3, 4, 22, 40], warmup=4)
    assert found == pytest.approx([0.025, 0.05, 0.1, 0.1, 0.05, 0])
