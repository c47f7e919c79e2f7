"""Bytes for a served model: the end of a file in, and the next byte out."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from runner.errors import DataError
from runner.serving.signature import Signature
from runner.workloads.images.image_files import File

_BYTES_OF_CONTEXT = 1024


def last_bytes(content: bytes, signature: Signature, file: File) -> NDArray[Any]:
    if not content:
        raise DataError(f"{file!s} is empty, so there is nothing to continue from.")
    return np.frombuffer(content[-_BYTES_OF_CONTEXT:], np.uint8)


def next_bytes(probs: NDArray[Any]) -> pd.DataFrame:
    return pd.DataFrame({"prediction": probs.argmax(-1), "prob": probs.max(-1)})
