import random
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Unpack
from unittest.mock import patch

import numpy as np

from runner.core.constraints import Count, Fraction, Name, Paths, Size
from runner.core.source import Array, Batch, Context
from runner.core.spec import Spec
from runner.datasets.arrays import ArraySource, Joined
from runner.datasets.cache import Facts, cached
from runner.datasets.paths import data_files
from runner.datasets.related import Inputs
from runner.datasets.splits import Splitting, read_parts, sizes_within, split_examples
from runner.errors import ConfigError, DataError
from runner.utils.digests import digest_of
from runner.utils.importing import optional
from runner.utils.terminal import say
from runner.workloads.images import images
from runner.workloads.images.augmentation import Augmentation
from runner.workloads.images.decoded import PixelRange, decode_images, image_encoding, range_notes
from runner.workloads.images.image_files import is_image
from runner.workloads.images.listing import skipped_warnings


def captcha(
    context: Context,
    *,
    path: Paths | None,
    alphabet: Name,
    length: Count,
    count: Count,
    size: Size,
    skip_bad: bool,
    crop: Fraction,
    brightness: Fraction,
    contrast: Fraction,
    val_path: Paths | None,
    test_path: Paths | None,
    pixel_range: PixelRange | None = None,
    **splitting: Unpack[Splitting],
) -> ArraySource:
    """Grey images of a few characters, which each file's name gives up to its first `_` or dot."""
    shape, decoded, skipped = (size[0], size[-1], 1), None, list[str]()
    if path:
        parts = context.parts(
            read_parts(lambda paths: _images_in(paths, context, skipped), path, val_path, test_path)
        )
        files = [file for part in parts.values() for file in part]
        decoded, texts = decode_images(files, shape), _labels(files, context.spec)
        valid = decoded.valid(skip_bad=skip_bad)
        sizes = sizes_within({split: len(part) for split, part in parts.items()}, valid)
        pixels = decoded.pixels
    elif val_path or test_path:
        raise ConfigError("data.val_path and data.test_path need data.path too.")
    else:
        pixels, texts, digest = _drawn(alphabet, length, count, shape)
        valid, sizes = np.arange(count), {"train": count}
    inputs = partial(Inputs.of_arrays, [Joined([pixels])], valid)
    splits = split_examples(context, sizes, splitting, inputs)
    rows = splits.rows
    if decoded:
        decoded = decoded.rescale(context, pixel_range, valid[rows["train"]])
        pixels, digest = decoded.pixels, decoded.digest
    letters = context.spec.classes if context.spec else tuple(sorted(set("".join(texts))))
    labels = np.array([list(map(letters.index, texts[index])) for index in valid], np.int32)

    def fetch(rows: Array) -> Batch:
        return {"inputs": images.as_inputs(pixels[valid[rows]]), "targets": labels[rows]}

    spec = Spec(
        input_shape=shape,
        outputs=len(letters),
        target="characters",
        classes=letters,
        target_shape=labels.shape[1:],
    )
    source = ArraySource(
        spec, digest_of(np.array([digest, *letters]), labels, *rows.values()), rows, fetch
    )
    ranges = decoded.ranges if decoded else {}
    source.encoding = image_encoding(ranges)
    source.notes = [
        f"target: {labels.shape[1]} characters of {''.join(letters)}",
        *range_notes(ranges),
    ]
    source.warnings = [*decoded.warnings, *skipped_warnings(skipped)] if decoded else []
    source.augment = Augmentation(crop=crop, brightness=brightness, contrast=contrast)
    splits.report_in(source)
    return source


def _images_in(paths: Sequence[Path], context: Context, skipped: list[str]) -> list[Path]:
    """A file that a path or a glob names is always read. One in a folder must be an image."""
    found = []
    for file in data_files(paths):
        if is_image(file) or not any(path in file.parents for path in paths):
            found.append(file)
        else:
            skipped.append(f"{file} is not in an image format that this run reads.")
    if not found:
        raise DataError(f"There are no images in {', '.join(map(str, paths))}.")
    return found


def _labels(files: Sequence[Path], known: Spec | None) -> list[str]:
    texts = [file.name.partition(".")[0].partition("_")[0] for file in files]
    length = known.target_shape[0] if known else int(np.median(list(map(len, texts))))
    for file, text in zip(files, texts, strict=True):
        if len(text) != length or not text or (known and not set(text) <= set(known.classes)):
            raise DataError(
                f"The name of {file} says {text}, which is not {length} characters like the "
                "others. Name each file TEXT.png or TEXT_ANYTHING.png."
            )
    return texts


def _drawn(
    alphabet: str, length: int, count: int, shape: Sequence[int]
) -> tuple[Array, list[str], str]:
    def make(folder: Path) -> Facts:
        module, draws = optional("captcha.image", "captcha"), random.Random(0)
        say(f"Drawing {count:,} captchas, once…")
        texts = ["".join(draws.choices(alphabet, k=length)) for _ in range(count)]
        painter = module.ImageCaptcha(max(160, 40 * length))
        # It draws from `secrets`. Seeded, a lost cache can be made again, and its runs resumed.
        seeded = SimpleNamespace(
            randbelow=draws.randrange, randbits=draws.getrandbits, choice=draws.choice
        )
        with patch.object(module, "secrets", seeded, create=True):
            pixels = np.stack(
                [images.fit_image(painter.generate_image(text), shape) for text in texts]
            )
        np.save(folder / "pixels.npy", pixels)
        return {"texts": texts, "digest": digest_of(pixels)}

    if len(set(alphabet)) < 2:
        raise ConfigError("data.alphabet needs two characters or more. Put digits in quotes.")
    folder, facts = cached("captcha", [alphabet, length, count, shape], make)
    return np.load(folder / "pixels.npy", mmap_mode="r"), facts["texts"], facts["digest"]
