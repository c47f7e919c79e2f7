"""A training script as people write them. It knows nothing of trialrun or of Optuna."""

import argparse

import keras
import mlflow
from sklearn.datasets import load_digits

parser = argparse.ArgumentParser()
parser.add_argument("--units", type=int, default=64)
parser.add_argument("--lr", type=float, default=0.001)
parser.add_argument("--no-model", action="store_true", help="have MLflow log no model")
arguments = parser.parse_args()

mlflow.autolog(log_models=not arguments.no_model)
x, y = load_digits(return_X_y=True)
layers = [keras.layers.Dense(arguments.units, "relu"), keras.layers.Dense(10, "softmax")]
model = keras.Sequential([keras.Input((64,)), *layers])
model.compile(
    keras.optimizers.Adam(arguments.lr), "sparse_categorical_crossentropy", metrics=["accuracy"]
)
history = model.fit(x / 16, y, epochs=10, validation_split=0.2, verbose=0)
print(history.history["val_loss"][-1])
