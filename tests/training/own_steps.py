"""Models with their own steps, written as for `fit`. Runs name them as targets too."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops


def rows(count=48):
    return np.random.default_rng(0).normal(size=(count, 4)).astype(np.float32)


def unlabelled():
    return {"train": rows(), "val": rows(60)[48:]}


def labelled():
    inputs = rows(60)
    targets = (inputs[:, 0] > 0).astype(np.int32)
    return {"train": (inputs[:48], targets[:48]), "val": (inputs[48:], targets[48:])}


def update(optimizer, tape, loss, part):
    optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)


class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator = keras.Sequential([keras.Input((2,)), layers.Dense(4)])
        self.critic = keras.Sequential([keras.Input((4,)), layers.Dropout(0.2), layers.Dense(1)])
        self.noise = keras.random.SeedGenerator(7)
        self.d_loss, self.g_loss = keras.metrics.Mean("d_loss"), keras.metrics.Mean("g_loss")

    def compile(self, optimizers):
        super().compile()
        self.by_part = optimizers

    def train_step(self, real):
        noise = keras.random.normal((ops.shape(real)[0], 2), seed=self.noise)
        with tf.GradientTape(persistent=True) as tape:
            fake = self.critic(self.generator(noise), training=True)
            d_loss = ops.mean(ops.softplus(fake) + ops.softplus(-self.critic(real, training=True)))
            g_loss = ops.mean(ops.softplus(-fake))
        update(self.by_part["d"], tape, d_loss, self.critic)
        update(self.by_part["g"], tape, g_loss, self.generator)
        self.d_loss.update_state(d_loss)
        self.g_loss.update_state(g_loss)
        return {"d_loss": self.d_loss.result(), "g_loss": self.g_loss.result()}


def gan():
    model = Gan()
    model.compile({"d": keras.optimizers.Adam(0.01), "g": keras.optimizers.RMSprop(0.02)})
    return model


class Vae(keras.Model):
    """Its layers are built by the first step, and its noise has no seed."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = layers.Dense(2), layers.Dense(4)
        self.tracker = keras.metrics.Mean("loss")

    def error(self, inputs):
        code = self.encoder(inputs)
        return ops.mean(
            (self.decoder(code + 0.1 * keras.random.normal(ops.shape(code))) - inputs) ** 2
        )

    def train_step(self, inputs):
        with tf.GradientTape() as tape:
            loss = self.error(inputs)
        update(self.optimizer, tape, loss, self)
        self.tracker.update_state(loss)
        return {"loss": self.tracker.result(), "batch_loss": loss}

    def test_step(self, inputs):
        self.tracker.update_state(self.error(inputs))
        return {"loss": self.tracker.result(), "first": ops.mean(inputs[:, 0])}


def vae():
    model = Vae()
    model.compile(keras.optimizers.SGD(0.05, momentum=0.5))
    return model


class Spoiling(Vae):
    """Its fourth step returns a finite loss, and leaves NaN in the weights."""

    def train_step(self, inputs):
        logs = super().train_step(inputs)
        self.decoder.bias.assign_add(
            ops.where(self.optimizer.iterations == 4, np.nan, ops.zeros(4))
        )
        return logs


def spoiling():
    model = Spoiling()
    model.compile(keras.optimizers.Adam(0.05))
    return model
