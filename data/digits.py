import numpy as np
from sklearn.datasets import load_digits

from runner.constraints import Fraction, Seed
from runner.spec import Spec

from .arrays import ArraySource, digest_of
from .splits import stratified_split

_WHITE = 16


def digits(*, val_fraction: Fraction, test_fraction: Fraction, split_seed: Seed) -> ArraySource:
    """scikit-learn's handwritten digits, as 8x8x1 images with values from 0 to 1."""
    loaded = load_digits()
    images = (loaded.images[..., None] / _WHITE).astype(np.float32)
    labels = loaded.target.astype(np.int32)
    return ArraySource(
        spec=Spec(input_shape=(8, 8, 1), outputs=10, classes=tuple("0123456789")),
        digest=digest_of(images, labels),
        rows=stratified_split(
            labels, val_fraction=val_fraction, test_fraction=test_fraction, seed=split_seed
        ),
        fetch=lambda rows: {"inputs": images[rows], "targets": labels[rows]},
    )
