import random
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Unpack
from unittest.mock import patch

import numpy as np

from runner.core.constraints import Count, Fraction, Name, Paths, Size
from runner.core.source import Array, Batch, Context, Split
from runner.core.spec import Spec
from runner.datasets.arrays import ArraySource, digest_of
from runner.datasets.augmentation import Augmentation
from runner.datasets.cache import Facts, cached
from runner.datasets.images import decoded
from runner.datasets.paths import data_files
from runner.datasets.splits import Splitting, read_parts, sizes_within, split_rows
from runner.errors import ConfigError, DataError
from runner.serving import images
from runner.utils.importing import optional
from runner.utils.terminal import say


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
    **splitting: Unpack[Splitting],
) -> ArraySource:
    """Grey images of a few characters, which each file's name gives up to its first `_` or dot."""
    shape, warnings = (size[0], size[-1], 1), []
    sizes: dict[Split, int] = {"train": count}
    if path:
        parts = context.parts(
            read_parts(lambda paths: data_files(paths, images.SUFFIXES), path, val_path, test_path)
        )
        files = [file for part in parts.values() for file in part]
        store, texts = decoded(files, shape), _labels(files, context.spec)
        pixels, digest, warnings = store.pixels, store.digest, store.warnings
        sound = store.sound(skip_bad=skip_bad)
        sizes = sizes_within({split: len(part) for split, part in parts.items()}, sound)
    elif val_path or test_path:
        raise ConfigError("data.val_path and data.test_path need data.path too.")
    else:
        pixels, texts, digest = _drawn(alphabet, length, count, shape)
        sound = np.arange(count)
    letters = context.spec.classes if context.spec else tuple(sorted(set("".join(texts))))
    labels = np.array([[letters.index(each) for each in texts[place]] for place in sound], np.int32)
    rows = split_rows(sizes, splitting)

    def fetch(rows: Array) -> Batch:
        return {"inputs": images.as_inputs(pixels[sound[rows]]), "targets": labels[rows]}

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
    source.encoding, source.warnings = {"kind": "images"}, warnings
    source.notes = [f"target: {labels.shape[1]} characters of {''.join(letters)}"]
    source.augment = Augmentation(crop=crop, brightness=brightness, contrast=contrast)
    return source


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
                [images.fitted(painter.generate_image(each), shape) for each in texts]
            )
        np.save(folder / "pixels.npy", pixels)
        return {"texts": texts, "digest": digest_of(pixels)}

    if len(set(alphabet)) < 2:
        raise ConfigError("data.alphabet needs two characters or more. Put digits in quotes.")
    folder, facts = cached("captcha", [alphabet, length, count, shape], make)
    return np.load(folder / "pixels.npy", mmap_mode="r"), facts["texts"], facts["digest"]
