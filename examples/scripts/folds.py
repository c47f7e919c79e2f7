"""Cross-validation of a regression, with flags."""

import argparse

import keras
import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.model_selection import KFold

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--units", type=int, default=32)
parser.add_argument("--folds", type=int, default=3)
parser.add_argument("--learning-rate", type=float, default=0.03)
args = parser.parse_args()

x, y = load_diabetes(return_X_y=True)
errors = []
for train, held_out in KFold(args.folds, shuffle=True, random_state=0).split(x):
    scale = keras.layers.Normalization()
    scale.adapt(x[train])
    model = keras.Sequential([scale, keras.layers.Dense(args.units, "relu"), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(args.learning_rate), "mae")
    model.fit(x[train], y[train], epochs=30, validation_data=(x[held_out], y[held_out]), verbose=0)
    errors.append(model.evaluate(x[held_out], y[held_out], verbose=0))

mean_error = np.mean(errors)
print(f"mean absolute error {mean_error:.1f}")
