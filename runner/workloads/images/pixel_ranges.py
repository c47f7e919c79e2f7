"""Choosing black and white for images of more than 8 bits, and checking images against them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from PIL import Image

from runner.workloads.images.image_files import Decoded
from runner.workloads.images.images import Ranges, pixel_type, range_for

_OUTLIER_FRACTION = 0.001
_USUAL_WHITES = (1, 255, 1023, 4095, 16_383, 65_535)
_MOST_CLIPPED = 0.25
_FEWEST_LEVELS = 20


class Extent(NamedTuple):
    """The values in one image. `low` and `high` leave out its outlying pixels."""

    kind: str
    least: float
    low: float
    high: float
    most: float


def extent_of(image: Decoded) -> Extent | None:
    """None for an 8-bit image, and for one with no finite pixel."""
    if isinstance(image, Image.Image):
        return None
    values = image[..., :3][np.isfinite(image[..., :3])]
    if not len(values):
        return None
    last = len(values) - 1
    outliers = min(1 + int(last * _OUTLIER_FRACTION), last // 2)
    ranks = [0, outliers, last - outliers, last]
    return Extent(pixel_type(image), *np.partition(values, ranks)[ranks].astype(float).tolist())


def learn_ranges(extents: Iterable[Extent]) -> dict[str, list[float]]:
    by_kind: dict[str, list[tuple[float, ...]]] = {}
    for extent in extents:
        by_kind.setdefault(extent.kind, []).append(extent[1:])
    return {kind: _range(by_kind[kind]) for kind in sorted(by_kind)}


def _range(extents: list[tuple[float, ...]]) -> list[float]:
    black, low = np.min(extents, 0)[:2].tolist()
    high, white = np.max(extents, 0)[2:].tolist()
    if spread := high - low:  # A few hot pixels must not flatten all the others.
        black, white = max(black, low - spread), min(white, high + spread)
    usual = next((usual for usual in _USUAL_WHITES if white <= usual), None)
    # A bit depth's own range keeps an image as bright as its 8-bit copy.
    if usual and black >= 0 and (2 * (white - black) >= usual or white == black):
        return [0, usual]
    return [black, white if white > black else black + max(1, abs(black))]


def misfit(extent: Extent, ranges: Ranges | None) -> str | None:
    """Why the image loses its contrast under these ranges, if it does."""
    black, white = range_for(extent.kind, ranges)
    spread = extent.high - extent.low
    kept = min(extent.high, white) - max(extent.low, black)
    is_clipped = kept < (1 - _MOST_CLIPPED) * spread
    levels = (65_535 if ranges else 255) * (extent.most - extent.least) / (white - black)
    is_flattened = 0 < levels < _FEWEST_LEVELS
    if not (is_clipped or is_flattened):
        return None
    return (
        f"has values from {extent.least:g} to {extent.most:g}, but {black:g} is black and "
        f"{white:g} is white"
    )
