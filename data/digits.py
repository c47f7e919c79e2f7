import importlib.util
from pathlib import Path
from typing import Unpack

import numpy as np

from runner.core.source import Context
from runner.datasets.arrays import ArraySource
from runner.datasets.splits import Splitting, split_rows
from runner.datasets.targets import Targets
from runner.utils.buffers import take_aligned
from runner.utils.digests import digest_of

_WHITE = 16


def digits(context: Context, **splitting: Unpack[Splitting]) -> ArraySource:
    """scikit-learn's handwritten digits, as 8x8x1 images with values from 0 to 1."""
    table = _table()
    images = (table[:, :-1].reshape(-1, 8, 8, 1) / _WHITE).astype(np.float32)
    labels = table[:, -1].astype(np.int32)
    rows = split_rows(context, {"train": len(labels)}, splitting, strata=labels)
    return ArraySource(
        spec=Targets("class", labels, tuple("0123456789")).spec((8, 8, 1), rows["train"]),
        digest=digest_of(images, labels),
        rows=rows,
        fetch=lambda rows: {"inputs": take_aligned(images, rows), "targets": labels[rows]},
    )


def _table() -> np.ndarray:
    """Read from the package's file if it is there, since importing the package takes a second."""
    package = importlib.util.find_spec("sklearn")
    file = Path((package and package.origin) or "").parent / "datasets/data/digits.csv.gz"
    if file.is_file():
        return np.loadtxt(file, delimiter=",")
    from sklearn.datasets import load_digits

    return np.column_stack(load_digits(return_X_y=True))
