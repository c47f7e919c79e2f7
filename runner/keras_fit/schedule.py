"""A Keras `LearningRateSchedule` as one of our schedules. It gives the rate, and not a multiple."""

from functools import lru_cache

import keras
import tensorflow as tf

from runner.core.source import Array
from runner.errors import ConfigError
from runner.training.schedules import Schedule

_BLOCK = 1024


class KerasSchedule:
    """Works out a block of steps at a time, since one eager call takes as long as several steps."""

    def __init__(self, schedule: keras.optimizers.schedules.LearningRateSchedule, lr: float):
        self.name, self._lr = type(schedule).__name__, lr

        def rate(step: tf.Tensor) -> tf.Tensor:
            return tf.reshape(tf.cast(schedule(step), tf.float32), [])

        graph = tf.function(lambda steps: tf.map_fn(rate, steps, fn_output_signature=tf.float32))

        @lru_cache(maxsize=2)
        def block(number: int) -> Array:
            steps = tf.range(number * _BLOCK, (number + 1) * _BLOCK, dtype=tf.int64)
            rates: Array = graph(steps).numpy()
            return rates

        self._block = block

    def __call__(self, step: int) -> float:
        return float(self._block(step // _BLOCK)[step % _BLOCK]) / self._lr


def to_schedule(decay: Schedule, *, lr: float, is_lr_given: bool) -> Schedule:
    """What `decay._target_` returned, as a multiple of `optimizer.lr`."""
    if not isinstance(decay, keras.optimizers.schedules.LearningRateSchedule):
        return decay
    if is_lr_given:
        raise ConfigError(
            f"optimizer.lr={lr:g} would have no effect, because decay is a Keras "
            f"{type(decay).__name__}, which gives the rate itself. Leave optimizer.lr out, and set "
            "the schedule's own rate, such as decay.initial_learning_rate."
        )
    return KerasSchedule(decay, lr)
