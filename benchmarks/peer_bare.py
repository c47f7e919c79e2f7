"""The MLP as one hand-written XLA loop: as fast as TensorFlow goes, with nothing else to do.

Its batches are tensors from the start. It checks nothing, records nothing, and has no Keras.
"""

import json
import sys
import time

import numpy as np
import tensorflow as tf

from benchmarks.works import PARTS, WORKS


def main() -> None:
    tf.config.threading.set_intra_op_parallelism_threads(1)
    data = np.load(sys.argv[1])
    inputs, targets = tf.reshape(data["inputs"], [-1, 64, 64]), tf.one_hot(data["targets"], 10)
    start = tf.initializers.GlorotUniform(0)
    weights = list(map(tf.Variable, [start([64, 64]), tf.zeros(64), start([64, 10]), tf.zeros(10)]))
    means, squares = ([tf.Variable(tf.zeros_like(each)) for each in weights] for _ in range(2))

    def loss_of(images: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
        logits = tf.nn.relu(images @ weights[0] + weights[1]) @ weights[2] + weights[3]
        return tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(wanted, logits))

    def step(done: tf.Tensor) -> list[tf.Tensor]:
        place, count = done % len(inputs), tf.cast(done + 1, tf.float32)
        with tf.GradientTape() as tape:
            loss = loss_of(tf.gather(inputs, place), tf.gather(targets, place))
        rate = 1e-3 * tf.sqrt(1 - 0.999**count) / (1 - 0.9**count)
        for weight, mean, square, gradient in zip(
            weights, means, squares, tape.gradient(loss, weights), strict=True
        ):
            mean.assign_add(0.1 * (gradient - mean))
            square.assign_add(0.001 * (gradient * gradient - square))
            weight.assign_sub(rate * mean / (tf.sqrt(square) + 1e-7))
        return [done + 1]

    train = tf.function(
        lambda first, end: tf.while_loop(lambda done: done < end, step, [first]),
        jit_compile=True,
        autograph=False,
    )
    steps = WORKS["mlp"].steps
    train(tf.constant(0), tf.constant(steps // PARTS))
    started = time.time()
    train(tf.constant(steps // PARTS), tf.constant(steps))
    rate = (steps - steps // PARTS) / (time.time() - started)
    loss = loss_of(tf.reshape(data["val_inputs"], [-1, 64]), tf.one_hot(data["val_targets"], 10))
    print(json.dumps({"figure": rate, "loss": float(loss)}))


if __name__ == "__main__":
    main()
