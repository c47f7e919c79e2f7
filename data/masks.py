import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Unpack

import numpy as np
from pydantic import Field

from runner.core.constraints import Fraction, Names, Paths, Size
from runner.core.source import Array, Batch, Context
from runner.core.spec import Spec
from runner.datasets.arrays import ArraySource, digest_of
from runner.datasets.augmentation import Augmentation, Flip
from runner.datasets.images import decoded, usual_shape
from runner.datasets.masks import read_mask
from runner.datasets.paths import require_folder
from runner.datasets.splits import Splitting, read_parts, sizes_within, split_rows
from runner.errors import DataError
from runner.serving import images

_MOST_FILES_NAMED = 10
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
    **splitting: Unpack[Splitting],
) -> ArraySource:
    """`images/` paired by name with `masks/`. A void pixel has the target -1."""
    warnings: list[str] = []
    parts = context.parts(
        read_parts(lambda roots: _pairs(roots, skip_bad, warnings), path, val_path, test_path)
    )
    image_of = {mask: image for part in parts.values() for image, mask in part}
    files = list(image_of.values())
    shape = context.spec.input_shape if context.spec else usual_shape(files, size, channels)

    def load_mask(file: Path, shape: Sequence[int]) -> Array:
        with images.opened(image_of[file]) as image:
            return read_mask(file, shape, image.size)

    pictures = decoded(files, shape)
    labels = decoded(list(image_of), shape[:2], load_mask, [pictures.digest, sorted(pictures.bad)])
    labels = labels._replace(bad=labels.bad | pictures.bad)
    sound = labels.sound(skip_bad=skip_bad)
    counts = np.stack(
        [np.bincount(labels.pixels[each].ravel(), minlength=_WHITE + 1) for each in sound]
    )
    numbers, names = _classes(
        counts.sum(0), void, context.spec.classes if context.spec else classes
    )
    rows = split_rows(
        sizes_within({split: len(part) for split, part in parts.items()}, sound), splitting
    )

    def fetch(rows: Array) -> Batch:
        chosen = sound[rows]
        return {
            "inputs": images.as_inputs(pictures.pixels[chosen]),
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
    digest = digest_of(np.array([pictures.digest, labels.digest]), numbers, *rows.values())
    source = ArraySource(spec, digest, rows, fetch)
    source.encoding, source.warnings = {"kind": "images"}, warnings + labels.warnings
    source.notes = [f"classes: {', '.join(names)}", f"images: {'x'.join(map(str, shape))}"]
    source.augment = Augmentation(
        flip=flip, crop=crop, brightness=brightness, contrast=contrast, with_masks=True
    )
    return source


def _pairs(roots: Sequence[Path], skip_bad: bool, warnings: list[str]) -> list[tuple[Path, Path]]:
    pairs, unpaired = [], list[str]()
    for root in roots:
        pictures, labels = (_by_name(root / each, unpaired) for each in ("images", "masks"))
        labels = {
            name if name in pictures else re.sub(r"[_-](mask|label|seg)$", "", name): file
            for name, file in labels.items()
        }
        pairs += [(file, labels[name]) for name, file in pictures.items() if name in labels]
        unpaired += [
            f"{file} has no mask." for name, file in pictures.items() if name not in labels
        ]
        unpaired += [
            f"{file} has no image." for name, file in labels.items() if name not in pictures
        ]
    listed = "".join(f"\n  {each}" for each in unpaired[:_MOST_FILES_NAMED])
    if not pairs or (unpaired and not skip_bad):
        raise DataError(
            f"{len(pairs):,} pairs were found, and {len(unpaired):,} files are unpaired. Give each "
            f"mask its image's name, or leave these out with data.skip_bad=true.{listed}"
        )
    warnings += [f"{len(unpaired):,} unpaired files are left out.{listed}"] * bool(unpaired)
    return pairs


def _by_name(folder: Path, unpaired: list[str]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for file in images.files_in(require_folder(folder, "images/ and masks/"), images.SUFFIXES):
        if (first := found.setdefault(str(file.relative_to(folder).with_suffix("")), file)) != file:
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
