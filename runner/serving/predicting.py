"""Raw input in, predictions out."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from . import inputs, outputs
from .columns import Warn
from .inputs import Array
from .signature import Signature

Network = Callable[[Array], Array]


def predict(
    network: Network, signature: Signature, raw: Any, keep: Sequence[str], warn: Warn
) -> Iterator[pd.DataFrame]:
    """The predictions in the input's order, a batch at a time."""
    for batch in inputs.batches(raw, signature, keep, warn):
        frame = outputs.predictions(network(batch.values), signature)
        if signature.decoding["kind"] == "pixels" and batch.sizes:
            masks = map(_resized, frame["prediction"], batch.sizes)
            frame = pd.DataFrame({"prediction": list(masks)})
        yield pd.concat([batch.beside.reset_index(drop=True), frame], axis=1)


def _resized(mask: Array, size: tuple[int, int]) -> Array:
    return np.asarray(Image.fromarray(mask.astype(np.uint8)).resize(size, Image.Resampling.NEAREST))
