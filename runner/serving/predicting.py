"""Raw input in, predictions out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from . import inputs, outputs
from .examples import Array
from .signature import Signature
from .table_inputs import Warn

Network = Callable[[Array], Array]


def predict(
    network: Network,
    signature: Signature,
    raw: Any,
    keep: Sequence[str],
    warn: Warn,
    stated: Mapping[str, Any] | None = None,
) -> Iterator[pd.DataFrame]:
    """The predictions in the input's order, a batch at a time."""
    for batch in inputs.batches(raw, signature, keep, warn, stated):
        frame = outputs.predictions(network(batch.values), signature)
        if signature.decoding["kind"] == "pixels" and batch.sizes:
            masks = map(_resized, frame["prediction"], batch.sizes)
            frame = pd.DataFrame({"prediction": list(masks)})
        yield pd.concat([batch.beside.reset_index(drop=True), frame], axis=1)


def _resized(mask: Array, size: tuple[int, int]) -> Array:
    return np.asarray(Image.fromarray(mask.astype(np.uint8)).resize(size, Image.Resampling.NEAREST))
