"""The encoder and the decoder that a forecaster's signature names."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from runner.serving.inputs import Encoder, Network, Request
from runner.serving.outputs import Array, Decoder
from runner.workloads.forecasts.predicting import forecast
from runner.workloads.tables.encoder import TableEncoder


class SeriesEncoder(Encoder):
    reads_columns = True
    keeps_rows = False

    def predict(self, network: Network, raw: Any, request: Request) -> Iterator[pd.DataFrame]:
        yield forecast(network, self.signature, raw, request.keep, request.warn, request.stated)

    def column_widths(self) -> Iterator[tuple[str, str, int | None]]:
        """The targets' own history comes first."""
        yield from ((name, "inputs", 1) for name in self.signature.encoding["layout"]["targets"])
        yield from TableEncoder(self.signature).column_widths()


class FutureDecoder(Decoder):
    averaged_as = "outputs"

    def pair_numbers(self, batch: Mapping[str, Array]) -> tuple[Array, Array]:
        scale, mean = batch["scale"][:, None].astype(float), batch["mean"][:, None]
        y_true, y_pred = (batch[part] * scale + mean for part in ("targets", "outputs"))
        has_floor = self.signature.decoding.get("non_negative", False)
        return y_true, np.where(has_floor, np.maximum(y_pred, 0), y_pred)
