"""A variational autoencoder, with its own `train_step` and `test_step` and no targets."""

import keras
import tensorflow as tf
from keras import layers, ops
from sklearn.datasets import load_digits


def data():
    x = (load_digits().data / 16).astype("float32")
    return {"train": x[:1280], "val": x[1280:1536], "test": x[1536:]}


class VAE(keras.Model):
    def __init__(self, encoder, decoder, **kwargs):
        super().__init__(**kwargs)
        self.encoder, self.decoder = encoder, decoder
        self.seed_generator = keras.random.SeedGenerator()
        self.trackers = [keras.metrics.Mean(name=name) for name in ("loss", "pixels", "kl")]

    @property
    def metrics(self):
        return self.trackers

    def call(self, x):
        return self.decoder(self.encoder(x)[0])

    def terms(self, x):
        mean, log_variance = self.encoder(x)
        noise = keras.random.normal(ops.shape(mean), seed=self.seed_generator)
        decoded = self.decoder(mean + ops.exp(log_variance / 2) * noise)
        pixels = ops.mean(ops.sum(ops.binary_crossentropy(x, decoded), axis=1))
        kl = ops.mean(ops.sum(mean**2 + ops.exp(log_variance) - 1 - log_variance, axis=1)) / 2
        return pixels + kl, pixels, kl

    def track(self, terms):
        for tracker, term in zip(self.trackers, terms, strict=True):
            tracker.update_state(term)
        return {tracker.name: tracker.result() for tracker in self.trackers}

    def train_step(self, x):
        with tf.GradientTape() as tape:
            terms = self.terms(x)
        gradients = tape.gradient(terms[0], self.trainable_weights)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        return self.track(terms)

    def test_step(self, x):
        return self.track(self.terms(x))


def model(latent=4):
    pixels = keras.Input((64,))
    hidden = layers.Dense(64, "relu")(pixels)
    encoder = keras.Model(pixels, [layers.Dense(latent)(hidden), layers.Dense(latent)(hidden)])
    decoder = keras.Sequential(
        [keras.Input((latent,)), layers.Dense(64, "relu"), layers.Dense(64, "sigmoid")]
    )
    vae = VAE(encoder, decoder)
    vae.compile(optimizer=keras.optimizers.Adam(3e-3))
    return vae
