"""A training loop without `fit`, which logs to MLflow."""

import keras
import mlflow
import tensorflow as tf
from sklearn.datasets import load_digits

RATE = 0.1
EPOCHS = 10

x, y = load_digits(return_X_y=True)
x = (x / 16).astype("float32")
batches = tf.data.Dataset.from_tensor_slices((x[:1400], y[:1400])).shuffle(1400).batch(50)
model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(10)])
loss_of = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
optimizer = keras.optimizers.SGD(RATE, momentum=0.9)


@tf.function
def train_step(inputs, targets):
    with tf.GradientTape() as tape:
        loss = loss_of(targets, model(inputs, training=True))
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)


with mlflow.start_run():
    for epoch in range(EPOCHS):
        for inputs, targets in batches:
            train_step(inputs, targets)
        val_loss = float(loss_of(y[1400:], model(x[1400:])))
        mlflow.log_metric("val_loss", val_loss, step=epoch)
        print(f"epoch {epoch + 1}: validation loss {val_loss:.3f}")
