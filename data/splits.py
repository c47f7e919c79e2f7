"""Dividing examples into training, validation and test."""

import numpy as np

from runner.errors import ConfigError
from runner.randomness import generator
from runner.source import Array, Split


def stratified_split(
    labels: Array, *, val_fraction: float, test_fraction: float, seed: int
) -> dict[Split, Array]:
    """Row numbers for each split, with every class in its overall proportion.

    The test rows do not depend on `val_fraction`.
    """
    if val_fraction + test_fraction >= 1:
        raise ConfigError(
            f"data.val_fraction={val_fraction} and data.test_fraction={test_fraction} leave "
            "nothing to train on. Make their sum less than 1."
        )
    shuffled = generator(seed, "split").permutation(len(labels))
    # Spread each class evenly from 0 to 1, so that any stretch of the order is a fair sample.
    position = np.empty(len(labels))
    for label in np.unique(labels):
        members = shuffled[labels[shuffled] == label]
        position[members] = (np.arange(len(members)) + 0.5) / len(members)
    order = shuffled[np.argsort(position[shuffled], kind="stable")]
    sizes = [round(len(labels) * fraction) for fraction in (test_fraction, val_fraction)]
    test, val, train = map(np.sort, np.split(order, np.cumsum(sizes)))
    return {"train": train, "val": val, "test": test}
