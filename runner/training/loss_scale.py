"""Dynamic loss scaling, which keeps small float16 gradients from rounding to zero.

Keras's own wraps the optimizer, and so would unscale only after the engine has clipped.
"""

import tensorflow as tf

_FIRST_SCALE = 2.0**15
_STEPS_BEFORE_DOUBLING = 2000.0


class LossScale:
    def __init__(self) -> None:
        self.scale = tf.Variable(_FIRST_SCALE, trainable=False)
        self._sound_steps = tf.Variable(0.0, trainable=False)
        self.variables = [self.scale, self._sound_steps]

    def excuses(self, losses_are_finite: tf.Tensor) -> tf.Tensor:
        """Whether a gradient that overflowed is put down to the scale, and not to the model."""
        return tf.logical_and(losses_are_finite, self.scale > 1)

    def update(self, committed: tf.Tensor, skipped: tf.Tensor) -> None:
        sound = tf.where(skipped, 0.0, self._sound_steps + tf.cast(committed, tf.float32))
        doubles = sound >= _STEPS_BEFORE_DOUBLING
        self.scale.assign(self.scale * tf.where(skipped, 0.5, tf.where(doubles, 2.0, 1.0)))
        self._sound_steps.assign(tf.where(doubles, 0.0, sound))
