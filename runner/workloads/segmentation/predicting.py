"""Segmentation for a served model: masks out, each of the size of its image."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from PIL import Image

from runner.serving.outputs import Array, Decoder


class MaskDecoder(Decoder):
    def decode(self, outputs: Array, sizes: Sequence[tuple[int, int]]) -> pd.DataFrame:
        frame = super().decode(outputs, sizes)
        if not sizes:
            return frame
        return pd.DataFrame({"prediction": list(map(_resize, frame["prediction"], sizes))})


def _resize(mask: Array, size: tuple[int, int]) -> Array:
    return np.asarray(Image.fromarray(mask.astype(np.uint8)).resize(size, Image.Resampling.NEAREST))
