"""Bytes for a served model: the end of a file in, and the next byte out."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from runner.errors import DataError
from runner.serving.examples import ArrayEncoder, File, list_files, name_files
from runner.serving.inputs import Inputs, Warn
from runner.serving.outputs import Array, Decoder, probabilities

_BYTES_OF_CONTEXT = 1024


class ByteEncoder(ArrayEncoder):
    serves_tensors = True

    def encode_files(self, files: Sequence[File], warn: Warn) -> Iterator[Inputs]:
        for file in list_files(files, lambda path: True, warn):
            content = file.read_bytes() if isinstance(file, Path) else file
            if not content:
                raise DataError(f"{file!s} is empty, so there is nothing to continue from.")
            ending = np.frombuffer(content[-_BYTES_OF_CONTEXT:], np.uint8)
            yield Inputs(ending[None].astype(self.signature.inputs["dtype"]), name_files([file]))

    def takes_shape_of(self, array: Array) -> bool:
        return array.ndim == 2


class ByteDecoder(Decoder):
    def decode(self, outputs: Array, sizes: Sequence[tuple[int, int]]) -> pd.DataFrame:
        probs = probabilities(outputs[:, -1], self.signature.decoding)
        return pd.DataFrame({"prediction": probs.argmax(-1), "prob": probs.max(-1)})
