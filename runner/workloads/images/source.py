import re
import shlex
import unicodedata
from functools import partial
from pathlib import Path
from typing import Literal, Unpack

import numpy as np

from runner.core.constraints import Fraction, Names, Paths, Size
from runner.core.source import Array, Batch, Context
from runner.datasets.arrays import ArraySource, Joined
from runner.datasets.related import Inputs
from runner.datasets.splits import Splitting, sizes_within, split_examples
from runner.datasets.targets import Targets
from runner.errors import ConfigError
from runner.utils.digests import digest_of
from runner.workloads.images import images
from runner.workloads.images.augmentation import Augmentation, Flip
from runner.workloads.images.decoded import PixelRange, decode_images, image_encoding, input_shape
from runner.workloads.images.labels import Labels, label_files, read_labels
from runner.workloads.images.listing import Listing


def image_folder(
    context: Context,
    *,
    path: Paths,
    labels: Paths | None = None,
    target: Names | None = None,
    size: Size | None = None,
    channels: Literal[1, 3] | None = None,
    pixel_range: PixelRange | None = None,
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
    """Images labelled by their folders, or by a table. Pixels run from 0 to 1."""
    listing = Listing(
        context,
        (path, val_path, test_path),
        holding="a folder of images for each class, or images and a table of labels",
        may_be_flat=bool(labels),
    )
    if tables := label_files(labels, listing, context):
        known = read_labels(tables, target, listing, context, skip_bad=skip_bad)
    elif target:
        raise ConfigError("data.target names a column of data.labels. Set that too, or neither.")
    else:
        known = _labels_from_folders(listing, path[0])
    parts = listing.by_split()
    files = [entry.file for part in parts.values() for entry in part]
    sizes = {split: len(part) for split, part in parts.items()}
    shape = input_shape(files[: next(iter(sizes.values()))], size, channels, context)
    decoded = decode_images(files, shape)
    valid = decoded.valid(skip_bad=skip_bad)
    raw = np.array([known.by_file[files[index]] for index in valid])
    targets = Targets.of(raw, context.wanted or known.kind, names=known.names, known=context.spec)
    groups = np.array([_group_of(files[index], group) for index in valid]) if group else None
    pixels = partial(Inputs.of_arrays, [Joined([decoded.pixels])], valid)
    sizes = sizes_within(sizes, valid)
    splits = split_examples(context, sizes, splitting, pixels, targets, groups=groups)
    rows = splits.rows
    decoded = decoded.rescale(context, pixel_range, valid[rows["train"]])

    def fetch(rows: Array) -> Batch:
        return {
            "inputs": images.as_inputs(decoded.pixels[valid[rows]]),
            "targets": targets.values[rows],
        }

    digest = digest_of(np.array([decoded.digest, *targets.names]), targets.values, *rows.values())
    source = ArraySource(targets.spec(shape, rows["train"]), digest, rows, fetch)
    source.encoding = image_encoding(decoded.ranges)
    source.notes = [f"target: {targets}", *known.notes, *decoded.notes, *listing.notes]
    source.warnings = [*decoded.warnings, *known.warnings, *listing.warnings]
    splits.report_in(source)
    source.augment = Augmentation(
        flip=flip, crop=crop, brightness=brightness, contrast=contrast, saturation=saturation
    )
    return source


def _labels_from_folders(listing: Listing, root: Path) -> Labels:
    listing.keep(lambda entry: len(entry.parts) > 1, "is in no class's folder")
    if not listing.entries:
        raise listing.error(
            f"{root} has no folders with images. Give each class a folder in it, or name a table "
            "of file names and labels with data.labels=FILE."
        )
    # Data digests depend on this order.
    roots = list(dict.fromkeys(entry.root for entry in listing.entries))
    listing.entries.sort(key=lambda entry: (roots.index(entry.root), entry.parts[0]))
    # macOS stores accents apart from their letters.
    return Labels(
        {entry.file: unicodedata.normalize("NFC", entry.parts[0]) for entry in listing.entries}
    )


def _group_of(file: Path, pattern: re.Pattern[str]) -> str:
    if not (match := pattern.search(file.name)):
        setting = shlex.quote(f"data.group={pattern.pattern}")
        raise ConfigError(f"{setting} does not match the name of {file}.")
    return match[match.lastindex or 0]
