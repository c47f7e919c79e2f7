import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Unpack

import numpy as np

from runner.core.constraints import Fraction, Paths, Size
from runner.core.source import SPLITS, Array, Batch, Context
from runner.datasets.arrays import ArraySource, digest_of
from runner.datasets.augmentation import Augmentation, Flip
from runner.datasets.images import decoded, usual_shape
from runner.datasets.paths import require_folder
from runner.datasets.splits import Splitting, read_parts, sizes_within, split_rows
from runner.datasets.targets import Targets
from runner.errors import ConfigError, DataError
from runner.serving import images


def image_folder(
    context: Context,
    *,
    path: Paths,
    size: Size | None = None,
    channels: Literal[1, 3] | None = None,
    skip_bad: bool = False,
    group: re.Pattern[str] | None = None,
    flip: Flip | None = None,
    crop: Fraction = 0.0,
    brightness: Fraction = 0.0,
    contrast: Fraction = 0.0,
    saturation: Fraction = 0.0,
    val_path: Paths | None = None,
    test_path: Paths | None = None,
    **splitting: Unpack[Splitting],
) -> ArraySource:
    """A folder of images for each class. Pixels run from 0 to 1."""
    parts = context.parts(read_parts(_labelled_files, path, val_path, test_path))
    files, labels = zip(*(pair for part in parts.values() for pair in part), strict=True)
    first = [file for file, _ in next(iter(parts.values()))]
    shape = context.spec.input_shape if context.spec else usual_shape(first, size, channels)
    store = decoded(files, shape)
    sound = store.sound(skip_bad=skip_bad)
    targets = Targets.of(np.array(labels)[sound], context.wanted, known=context.spec)
    sizes = sizes_within({split: len(part) for split, part in parts.items()}, sound)
    groups = np.array([_group_of(files[each], group) for each in sound]) if group else None
    rows = split_rows(sizes, splitting, strata=targets.values, groups=groups)

    def fetch(rows: Array) -> Batch:
        return {
            "inputs": images.as_inputs(store.pixels[sound[rows]]),
            "targets": targets.values[rows],
        }

    digest = digest_of(np.array([store.digest, *targets.names]), targets.values, *rows.values())
    source = ArraySource(targets.spec(shape, rows["train"]), digest, rows, fetch)
    source.encoding, source.warnings = {"kind": "images"}, store.warnings
    source.notes = [f"target: {targets}", f"images: {'x'.join(map(str, shape))}"]
    source.augment = Augmentation(
        flip=flip, crop=crop, brightness=brightness, contrast=contrast, saturation=saturation
    )
    return source


def _labelled_files(roots: Sequence[Path]) -> list[tuple[Path, str]]:
    found = []
    for root in roots:
        entries = require_folder(root, "a folder of images for each class").iterdir()
        folders = sorted(each for each in entries if each.is_dir() and not images.is_hidden(each))
        names = {each.name for each in folders}
        if "train" in names and names <= {*SPLITS, "valid", "validation"}:
            raise ConfigError(
                f"{root} holds splits, not classes. Name each: data.path={root / 'train'}, with "
                "data.val_path and data.test_path."
            )
        for folder in folders:
            label = unicodedata.normalize("NFC", folder.name)  # macOS stores accents apart.
            found += [(file, label) for file in images.files_in(folder, images.SUFFIXES)]
    if not found:
        raise DataError(f"{roots[0]} has no folders with images. Give each class a folder in it.")
    return found


def _group_of(file: Path, pattern: re.Pattern[str]) -> str:
    if not (match := pattern.search(file.name)):
        raise ConfigError(f"data.group={pattern.pattern} does not match the name of {file}.")
    return match[match.lastindex or 0]
