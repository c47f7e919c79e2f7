"""Image files as one array on disk. Making it is also the check that every file can be read."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, Field, FiniteFloat

from runner.core.source import Array, Context
from runner.datasets.cache import Facts, cached, stamps
from runner.errors import DataError
from runner.serving.files import format_list
from runner.utils.digests import digest_of
from runner.utils.machine import available_cores
from runner.utils.terminal import say
from runner.workloads.images import image_files, images
from runner.workloads.images.images import Ranges
from runner.workloads.images.pixel_ranges import Extent, extent_of, learn_ranges, misfit

_FILES_TO_SAMPLE = 200
_FILES_AT_A_TIME = 256
_LONGEST_DEFAULT_SIDE = 224
_FILES_WORTH_A_MESSAGE = 2000


def _require_rising(values: list[float]) -> list[float]:
    if values[0] >= values[1]:
        raise ValueError("Input should be [BLACK,WHITE], with the smaller number first")
    return values


PixelRange = Annotated[
    list[FiniteFloat], Field(min_length=2, max_length=2), AfterValidator(_require_rising)
]
Load = Callable[[Path], tuple[Array, Extent | None]]


def choose_ranges(context: Context, given: PixelRange | None, train: Iterable[Extent]) -> Ranges:
    """A trained model's ranges, else `data.pixel_range`, else those of the training images."""
    if context.spec:
        return dict(context.encoding.get("ranges", {}))
    if given:
        return {"float": given, "integer": given}
    return learn_ranges(train)


def image_encoding(ranges: Ranges) -> dict[str, Any]:
    return {"kind": "images", "ranges": ranges} if ranges else {"kind": "images"}


def range_notes(ranges: Ranges) -> list[str]:
    spans = {kind: f"{black:g} to {white:g}" for kind, (black, white) in ranges.items()}
    if len(set(spans.values())) == 1:
        return [f"pixel range: {spans.popitem()[1]}, for images of more than 8 bits"]
    return [f"pixel range: {span}, for {kind} images" for kind, span in spans.items()]


def range_warnings(extents: Mapping[Any, Extent], ranges: Ranges) -> list[str]:
    """`extents` has an entry for each image of more than 8 bits, by its name."""
    if ranges and not extents:
        return ["the pixel range is not used here, because every image has 8 bits."]
    problems = [
        f"{name} {problem}."
        for name, extent in extents.items()
        if (problem := misfit(extent, ranges))
    ]
    heading = (
        f"{len(problems):,} images lose their contrast. Scale them like the others, or train with "
        "'data.pixel_range=[BLACK,WHITE]'."
    )
    return [format_list(heading, problems)] if problems else []


@dataclass(frozen=True)
class Decoded:
    files: Sequence[Path]
    pixels: Array
    """A bad file's pixels are zero."""
    bad: dict[int, str]
    """What is wrong with each bad file, by its index."""
    extents: dict[int, Extent]
    """The values in each image of more than 8 bits."""
    digest: str
    ranges: Ranges

    def valid(self, *, skip_bad: bool) -> Array:
        """The indices of the files that could be read."""
        if self.bad and (not skip_bad or len(self.bad) == len(self.files)):
            heading = (
                f"{len(self.bad):,} of {len(self.files):,} images cannot be used. Replace them"
            )
            heading += "." if skip_bad else ", or leave them out with data.skip_bad=true."
            raise DataError(format_list(heading, list(self.bad.values())))
        return np.setdiff1d(np.arange(len(self.files)), list(self.bad))

    def rescale(self, context: Context, given: PixelRange | None, train: Array) -> "Decoded":
        """The images decoded with their pixel ranges, once the training files are known."""
        extents = (self.extents[index] for index in train.tolist() if index in self.extents)
        if not (ranges := choose_ranges(context, given, extents)):
            return self
        scaled = decode_images(self.files, self.pixels.shape[1:], ranges)
        return replace(scaled, bad=self.bad)

    @property
    def notes(self) -> list[str]:
        return [f"images: {'x'.join(map(str, self.pixels.shape[1:]))}", *range_notes(self.ranges)]

    @property
    def warnings(self) -> list[str]:
        extents = {self.files[index]: extent for index, extent in self.extents.items()}
        warnings = range_warnings(extents, self.ranges)
        if self.bad:
            heading = f"{len(self.bad):,} bad images are left out:"
            warnings.insert(0, format_list(heading, list(self.bad.values())))
        return warnings


def input_shape(
    files: Sequence[Path], size: Sequence[int] | None, channels: int | None, context: Context
) -> tuple[int, ...]:
    """What is not given is taken from a sample: its most common size, and grey if all are."""
    if context.spec:
        return context.spec.input_shape
    if size and channels:
        return size[0], size[-1], channels
    sizes: Counter[tuple[int, int]] = Counter()
    has_colour = False
    for file in files[:: 1 + len(files) // _FILES_TO_SAMPLE]:
        with suppress(DataError):
            image = image_files.read(file)
            sizes[image.height, image.width] += 1
            has_colour |= image.mode == "LAB" or not image.mode.startswith(("1", "L", "I", "F"))
    if not size:
        usual = max(sizes, key=sizes.__getitem__, default=(1, 1))
        size = [max(1, round(side * min(1, _LONGEST_DEFAULT_SIDE / max(usual)))) for side in usual]
    return size[0], size[-1], channels or (3 if has_colour else 1)


def decode_images(
    files: Sequence[Path], shape: Sequence[int], ranges: Ranges | None = None
) -> Decoded:
    def load(file: Path) -> tuple[Array, Extent | None]:
        image = image_files.read_full_depth(file)
        return images.to_pixels(image, shape, ranges), extent_of(image)

    return decode(files, shape, load, ["images"], ranges)


def decode(
    files: Sequence[Path],
    shape: Sequence[int],
    load: Load,
    key: object,
    ranges: Ranges | None = None,
) -> Decoded:
    """`key` is whatever else the result of `load` depends on."""
    dtype = np.uint16 if ranges else np.uint8

    def make(folder: Path) -> Facts:
        if len(files) > _FILES_WORTH_A_MESSAGE:
            say(f"Checking and decoding {len(files):,} images, once…")
        bad: dict[int, str] = {}
        extents: dict[int, Extent] = {}

        def read(index: int) -> bytes:
            try:
                pixels, extent = load(files[index])
            except DataError as error:
                pixels, extent, bad[index] = np.zeros(shape, dtype), None, str(error)
            if extent:
                extents[index] = extent
            return pixels.tobytes()

        with (
            (folder / "pixels").open("wb") as output,
            ThreadPoolExecutor(available_cores()) as pool,
        ):
            for start in range(0, len(files), _FILES_AT_A_TIME):
                indices = range(start, min(len(files), start + _FILES_AT_A_TIME))
                output.writelines(pool.map(read, indices))
        return {
            "bad": sorted(bad.items()),
            "extents": sorted(extents.items()),
            "digest": digest_of(map_pixels(folder)),
        }

    def map_pixels(folder: Path) -> Array:
        return np.memmap(folder / "pixels", dtype, "r", shape=(len(files), *shape))

    folder, facts = cached("images", [stamps(files), shape, key, ranges], make)
    extents = {index: Extent(*extent) for index, extent in facts["extents"]}
    return Decoded(
        files, map_pixels(folder), dict(facts["bad"]), extents, facts["digest"], ranges or {}
    )
