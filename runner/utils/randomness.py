"""Every random draw is a function of the seed, a stream's name and a position in that stream.

Nothing here has state, so a restart or an extra evaluation changes no draw.
"""

import zlib

import numpy as np
from numpy.typing import NDArray

_WORDS_PER_PHILOX_COUNT = 4


def generator(seed: int, stream: str, *position: int) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(stream.encode()), *position])


def step_keys(seed: int, first_step: int, count: int) -> NDArray[np.int64]:
    """A pair of 30-bit numbers for each step, which seed the model's layers in the graph."""
    words = np.random.Philox(key=seed, counter=first_step).random_raw(
        (count, _WORDS_PER_PHILOX_COUNT)
    )
    return (words[:, :2] >> np.uint64(34)).astype(np.int64)
