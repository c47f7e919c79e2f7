"""Captchas for a served model: the likeliest text out."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from runner.serving.outputs import Array, Decoder, probabilities


class TextDecoder(Decoder):
    averaged_as = "class"

    def decode(self, outputs: Array, sizes: Sequence[tuple[int, int]]) -> pd.DataFrame:
        probs = probabilities(outputs, self.signature.decoding)
        characters = np.array(self.signature.classes, object)[probs.argmax(-1)]
        texts = list(map("".join, characters))
        return pd.DataFrame({"prediction": texts, "prob": probs.max(-1).prod(-1)})
