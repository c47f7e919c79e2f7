import gzip
import hashlib
import math
import struct
import zlib
from pathlib import Path
from typing import Unpack

import numpy as np

from runner.core.source import Array, Context
from runner.datasets.arrays import ArraySource
from runner.datasets.splits import Splitting, split_rows
from runner.datasets.targets import Targets
from runner.errors import ConfigError, DataError
from runner.utils.digests import digest_of
from runner.utils.downloads import cache_folder, download

URL = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/"
# The hashes are of the unpacked contents, because distributors compress them differently.
SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
CLASSES = (
    *("T-shirt", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_FIX = (
    "Get the four files from https://github.com/zalandoresearch/fashion-mnist or Debian's package "
    "dataset-fashion-mnist, and name their folder with data.path=FOLDER."
)


def fashion_mnist(
    context: Context, *, path: Path | None, **splitting: Unpack[Splitting]
) -> ArraySource:
    """Fashion-MNIST, as 28x28x1 images with values from 0 to 1."""
    folder = path or _download()
    train_images, train_labels = _read_pair(folder, "train")
    test_images, test_labels = _read_pair(folder, "t10k")
    images = np.concatenate([train_images, test_images])[..., None]
    labels = np.concatenate([train_labels, test_labels]).astype(np.int32)
    rows = split_rows(
        context, {"train": len(train_labels), "test": len(test_labels)}, splitting, strata=labels
    )
    return ArraySource(
        spec=Targets("class", labels, CLASSES).spec((28, 28, 1), rows["train"]),
        digest=digest_of(images, labels),
        rows=rows,
        fetch=lambda rows: {"inputs": images[rows] / np.float32(255), "targets": labels[rows]},
    )


def _download() -> Path:
    folder = cache_folder() / "fashion_mnist"
    for name, sha256 in SHA256.items():
        try:
            download(f"{URL}{name}.gz", folder / f"{name}.gz", sha256, digest=_unpacked_sha256)
        except DataError as error:
            raise DataError(f"{error} {_FIX}") from error
    return folder


def _unpacked_sha256(file: Path) -> str:
    return hashlib.sha256(_unpack(file)).hexdigest()


def _read_pair(folder: Path, part: str) -> tuple[Array, Array]:
    images = _read_idx(folder, f"{part}-images-idx3-ubyte", dimensions=3)
    labels = _read_idx(folder, f"{part}-labels-idx1-ubyte", dimensions=1)
    if images.shape != (len(labels), 28, 28) or labels.max(initial=0) >= len(CLASSES):
        raise DataError(f"The {part} files in {folder} are not Fashion-MNIST's. {_FIX}")
    return images, labels


def _read_idx(folder: Path, name: str, dimensions: int) -> Array:
    file = next((path for path in (folder / f"{name}.gz", folder / name) if path.is_file()), None)
    if file is None:
        raise ConfigError(f"data.path={folder} is not a folder that holds {name}.gz. {_FIX}")
    content = _unpack(file)
    header = struct.Struct(f">I{dimensions}I")
    magic, *shape = header.unpack_from(content.ljust(header.size))
    if magic != 0x800 + dimensions or len(content) != header.size + math.prod(shape):
        raise DataError(f"{file} is cut short, or is not an IDX file of bytes. {_FIX}")
    return np.frombuffer(content, np.uint8, offset=header.size).reshape(shape)


def _unpack(file: Path) -> bytes:
    try:
        content = file.read_bytes()
        # By content, since browsers unpack a download and keep its name.
        return gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{file} cannot be read: {error}. Replace or delete it.") from error
