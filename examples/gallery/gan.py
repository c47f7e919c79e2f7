"""A GAN: two networks, two optimizers, its own `train_step`, and no `call`."""

import keras
import tensorflow as tf
from keras import layers, ops
from sklearn.datasets import load_digits


def data():
    images = (load_digits().data[:1280] / 8 - 1).astype("float32")
    return {"train": tf.data.Dataset.from_tensor_slices(images).shuffle(1280).batch(64)}


class GAN(keras.Model):
    def __init__(self, generator, discriminator, latent):
        super().__init__()
        self.generator, self.discriminator, self.latent = generator, discriminator, latent
        self.seed_generator = keras.random.SeedGenerator()
        self.g_loss = keras.metrics.Mean(name="g_loss")
        self.d_loss = keras.metrics.Mean(name="d_loss")

    def compile(self, g_optimizer, d_optimizer, loss_fn):
        super().compile()
        self.g_optimizer, self.d_optimizer, self.loss_fn = g_optimizer, d_optimizer, loss_fn

    @property
    def metrics(self):
        return [self.g_loss, self.d_loss]

    def train_step(self, real):
        noise = keras.random.normal((ops.shape(real)[0], self.latent), seed=self.seed_generator)
        with tf.GradientTape(persistent=True) as tape:
            on_real = self.discriminator(real, training=True)
            on_fake = self.discriminator(self.generator(noise, training=True), training=True)
            yes, no = ops.ones_like(on_real), ops.zeros_like(on_real)
            d_loss = self.loss_fn(yes, on_real) + self.loss_fn(no, on_fake)
            g_loss = self.loss_fn(yes, on_fake)
        d_weights = self.discriminator.trainable_weights
        g_weights = self.generator.trainable_weights
        d_gradients = tape.gradient(d_loss, d_weights)
        g_gradients = tape.gradient(g_loss, g_weights)
        self.d_optimizer.apply(d_gradients, d_weights)
        self.g_optimizer.apply(g_gradients, g_weights)
        self.d_loss.update_state(d_loss)
        self.g_loss.update_state(g_loss)
        return {"d_loss": self.d_loss.result(), "g_loss": self.g_loss.result()}


def model(latent=16, width=64):
    generator = keras.Sequential(
        [keras.Input((latent,)), layers.Dense(width, "leaky_relu"), layers.Dense(64, "tanh")]
    )
    discriminator = keras.Sequential(
        [keras.Input((64,)), layers.Dense(width, "leaky_relu"), layers.Dense(1)]
    )
    gan = GAN(generator, discriminator, latent)
    gan.compile(
        g_optimizer=keras.optimizers.Adam(1e-3, beta_1=0.5),
        d_optimizer=keras.optimizers.Adam(2e-3, beta_1=0.5),
        loss_fn=keras.losses.BinaryCrossentropy(from_logits=True),
    )
    return gan
