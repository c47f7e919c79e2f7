import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, Unpack

import numpy as np
from pydantic import Field

from runner.core.constraints import Fraction, Names, Paths, Size
from runner.core.source import Array, Batch, Context, Split
from runner.core.spec import Spec
from runner.datasets.arrays import ArraySource, Joined
from runner.datasets.related import Inputs
from runner.datasets.splits import Splitting, sizes_within, split_examples
from runner.errors import ConfigError, DataError
from runner.serving.files import format_list
from runner.utils.digests import digest_of
from runner.workloads.images import image_files, images
from runner.workloads.images.augmentation import Augmentation, Flip
from runner.workloads.images.decoded import (
    PixelRange,
    decode,
    decode_images,
    image_encoding,
    input_shape,
)
from runner.workloads.images.listing import ListedFile, Listing
from runner.workloads.segmentation.masks import read_mask

_WHITE = 255


def masks(
    context: Context,
    *,
    path: Paths,
    size: Size | None,
    channels: Literal[1, 3] | None,
    classes: Names,
    void: Annotated[int, Field(ge=0, le=_WHITE)] | None,
    skip_bad: bool,
    flip: Flip | None,
    crop: Fraction,
    brightness: Fraction,
    contrast: Fraction,
    val_path: Paths | None,
    test_path: Paths | None,
    pixel_range: PixelRange | None = None,
    **splitting: Unpack[Splitting],
) -> ArraySource:
    """`images/` paired by name with `masks/`. A void pixel has the target -1."""
    listing = Listing(context, (path, val_path, test_path), holding="images/ and masks/")
    parts, unpaired = _pairs(listing, path[0], skip_bad)
    image_of = {mask: image for part in parts.values() for image, mask in part}
    files = list(image_of.values())
    shape = input_shape(files, size, channels, context)

    def load_mask(file: Path) -> tuple[Array, None]:
        image, mask = image_files.read(image_of[file]), image_files.read(file)
        return read_mask(mask, file, shape, image.size), None

    decoded = decode_images(files, shape)
    key = ["masks", decoded.digest, sorted(decoded.bad)]
    labels = decode(list(image_of), shape[:2], load_mask, key)
    decoded = replace(decoded, bad=labels.bad | decoded.bad)
    valid = decoded.valid(skip_bad=skip_bad)
    counts = np.stack(
        [np.bincount(labels.pixels[index].ravel(), minlength=_WHITE + 1) for index in valid]
    )
    numbers, names = _classes(
        counts.sum(0), void, context.spec.classes if context.spec else classes
    )
    sizes = sizes_within({split: len(part) for split, part in parts.items()}, valid)
    pixels = partial(Inputs.of_arrays, [Joined([decoded.pixels])], valid)
    splits = split_examples(context, sizes, splitting, pixels)
    rows = splits.rows
    decoded = decoded.rescale(context, pixel_range, valid[rows["train"]])

    def fetch(rows: Array) -> Batch:
        chosen = valid[rows]
        return {
            "inputs": images.as_inputs(decoded.pixels[chosen]),
            "targets": numbers[labels.pixels[chosen]],
        }

    by_class = counts[rows["train"]] @ (numbers[:, None] == np.arange(len(names)))
    spec = Spec(
        input_shape=shape,
        outputs=len(names),
        target="pixels",
        classes=names,
        target_shape=shape[:2],
        # Each class's share of the pixels of those images that it is in.
        frequencies=tuple(
            (by_class.sum(0) / np.maximum(1, (by_class > 0).sum(0) * shape[0] * shape[1])).tolist()
        ),
    )
    digest = digest_of(np.array([decoded.digest, labels.digest]), numbers, *rows.values())
    source = ArraySource(spec, digest, rows, fetch)
    source.encoding = image_encoding(decoded.ranges)
    source.notes = [f"classes: {', '.join(names)}", *decoded.notes, *listing.notes]
    source.warnings = [*unpaired, *decoded.warnings, *listing.warnings]
    splits.report_in(source)
    source.augment = Augmentation(
        flip=flip, crop=crop, brightness=brightness, contrast=contrast, with_masks=True
    )
    return source


def _pairs(
    listing: Listing, root: Path, skip_bad: bool
) -> tuple[dict[Split, list[tuple[Path, Path]]], list[str]]:
    """Each split's images with their masks, and a warning if any files are unpaired."""
    listing.keep(lambda entry: entry.parts[0] in ("images", "masks"), "is not in images/ or masks/")
    if len({entry.parts[0] for entry in listing.entries}) < 2:
        raise ConfigError(f"data.path must hold images in images/ and masks/, and {root} does not.")
    masked = {entry.split for entry in listing.entries if entry.parts[0] == "masks"}
    listing.keep(lambda entry: entry.split in masked, "is in a split that has no masks")
    unpaired: list[str] = []
    parts = {split: _pair_files(entries, unpaired) for split, entries in listing.by_split().items()}
    if not all(parts.values()) or (unpaired and not skip_bad):
        heading = (
            f"{sum(map(len, parts.values())):,} pairs were found, and {len(unpaired):,} files are "
            "unpaired. Give each mask its image's name, or leave these out with data.skip_bad=true."
        )
        raise DataError(format_list(heading, unpaired))
    heading = f"{len(unpaired):,} unpaired files are left out."
    return parts, [format_list(heading, unpaired)] if unpaired else []


def _pair_files(entries: list[ListedFile], unpaired: list[str]) -> list[tuple[Path, Path]]:
    inputs, labels = (_by_name(entries, folder, unpaired) for folder in ("images", "masks"))
    labels = {
        name if name in inputs else re.sub(r"[_-](mask|label|seg)$", "", name): file
        for name, file in labels.items()
    }
    unpaired += [f"{file} has no mask." for name, file in inputs.items() if name not in labels]
    unpaired += [f"{file} has no image." for name, file in labels.items() if name not in inputs]
    return [(file, labels[name]) for name, file in inputs.items() if name in labels]


def _by_name(entries: list[ListedFile], folder: str, unpaired: list[str]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for file, root, (top, *rest), _ in entries:
        name = str(root.joinpath(*rest).with_suffix(""))
        if top == folder and (first := found.setdefault(name, file)) != file:
            unpaired.append(f"{file} has the same name as {first.name}.")
    return found


def _classes(
    counts: Array, void: int | None, names: Sequence[str]
) -> tuple[Array, tuple[str, ...]]:
    """The class of each value in a mask, and the classes' names."""
    numbers = np.arange(_WHITE + 1, dtype=np.int32)
    if void != _WHITE and counts[_WHITE] and not np.delete(counts, [0, _WHITE, void or 0]).any():
        numbers[_WHITE] = 1
    if void is not None:
        numbers[void] = -1
    highest = int(numbers[counts > 0].max())
    if highest == _WHITE or (names and highest >= len(names)):
        raise DataError(
            f"The masks have the value {highest}, which is not a class. If it marks pixels to "
            f"ignore, add data.void={highest}. If their edges are blurred, save them as PNG."
        )
    return numbers, tuple(names or map(str, range(max(2, highest + 1))))
