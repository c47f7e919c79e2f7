"""Q-learning for a served model: the best action out, and the value of each."""

from collections.abc import Sequence

import pandas as pd

from runner.serving.outputs import Array, Decoder, with_prediction


class ActionDecoder(Decoder):
    def decode(self, outputs: Array, sizes: Sequence[tuple[int, int]]) -> pd.DataFrame:
        return with_prediction(outputs.argmax(-1), "q", self.signature.classes, outputs)
