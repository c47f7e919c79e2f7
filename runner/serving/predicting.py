"""Raw input in, predictions out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from runner.core.batch import Nested
from runner.serving import fields, inputs, outputs
from runner.serving.examples import Array, Inputs
from runner.serving.signature import Signature
from runner.workloads.forecasts import predicting as forecasts
from runner.workloads.tables.inputs import Warn

Network = Callable[[Nested], Nested]


def predict(
    network: Network,
    signature: Signature,
    raw: Any,
    keep: Sequence[str],
    warn: Warn,
    stated: Mapping[str, Any] | None = None,
) -> Iterator[pd.DataFrame]:
    """The predictions in the input's order, a batch at a time."""
    stated = {key: value for key, value in (stated or {}).items() if value is not None}

    def predicted(batch: Inputs) -> pd.DataFrame:
        frame = outputs.predictions(network(batch.values), signature)
        if signature.decoding["kind"] == "pixels" and batch.sizes:
            masks = map(_resized, frame["prediction"], batch.sizes)
            frame = pd.DataFrame({"prediction": list(masks)})
        return pd.concat([batch.beside, frame.set_axis(batch.beside.index)], axis=1)

    kind = signature.encoding["kind"]
    if kind == "series":
        yield forecasts.forecast(network, signature, raw, keep, warn, stated)
    elif "fields" in signature.inputs and kind != "table" and not signature.views:
        for batches in fields.batches(raw, signature, keep, warn, stated):
            yield pd.concat(map(predicted, batches)).sort_index().reset_index(drop=True)
    else:
        for batch in inputs.batches(raw, signature, keep, warn, stated):
            yield predicted(batch).reset_index(drop=True)


def _resized(mask: Array, size: tuple[int, int]) -> Array:
    return np.asarray(Image.fromarray(mask.astype(np.uint8)).resize(size, Image.Resampling.NEAREST))
