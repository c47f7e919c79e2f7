import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runner.core.constraints import Count, Fraction, Paths
from runner.core.source import SPLITS, Array, Batch, Context, SourceExtras, Split, Stream
from runner.core.spec import Spec
from runner.datasets.paths import data_files
from runner.datasets.splits import read_parts
from runner.errors import DataError
from runner.utils.digests import digest_of

_ROW_TO_SCORE = 1024
_FILES_FOR_ONE_HELD_OUT = 5
_MOST_FILES_REMEMBERED = 1000


@dataclass
class Corpus(SourceExtras):
    spec: Spec
    digest: str
    parts: dict[Split, Array]
    batch_size: int

    def size(self, split: Split) -> int:
        """In rows. The bytes that fill no whole batch, or no whole row to score, are left over."""
        if split == "train":
            return self._strips(self.batch_size).size
        return len(self._rows_to_score(split))

    def stream(self, *, step: int, batch_size: int, seed: int) -> Stream:
        return _Sequencer(
            self.parts["train"], self._strips(batch_size), self.spec.input_shape[0], step
        )

    def batches(self, split: Split, batch_size: int) -> Iterator[Batch]:
        starts, length = self._rows_to_score(split), self._row_length(split)
        for first in range(0, len(starts), batch_size):
            yield _rows(self.parts[split], starts[first : first + batch_size], length)

    def _strips(self, count: int) -> Array:
        """Where each of an epoch's batches starts, in each of the strips."""
        length = self.spec.input_shape[0]
        batches = max(0, len(self.parts["train"]) - 1) // (count * length)
        return np.arange(count * batches).reshape(count, batches) * length

    def _row_length(self, split: Split) -> int:
        return max(1, min(_ROW_TO_SCORE, len(self.parts[split]) - 1))

    def _rows_to_score(self, split: Split) -> Array:
        length = self._row_length(split)
        return np.arange(max(0, len(self.parts[split]) - 1) // length) * length


@dataclass
class _Sequencer:
    """Each row goes on where it stopped. With each epoch it moves on into the next strip."""

    content: Array
    strips: Array
    length: int
    step: int

    def take(self, count: int) -> Batch:
        rows, batches = self.strips.shape
        epochs, offsets = np.divmod(self.step + np.arange(count)[:, None], batches)
        self.step += count
        return _rows(
            self.content, self.strips[(np.arange(rows) + epochs) % rows, offsets], self.length
        )


def _rows(content: Array, starts: Array, length: int) -> Batch:
    window = content[starts[..., None] + np.arange(length + 1)].astype(np.int32)
    return {"inputs": window[..., :-1], "targets": window[..., 1:], "index": starts}


def text(
    context: Context,
    *,
    path: Paths,
    length: Count,
    val_fraction: Fraction,
    test_fraction: Fraction,
    most_held_out: Count,
    val_path: Paths | None,
    test_path: Paths | None,
) -> Corpus:
    """The bytes of any files, joined in the order of their names."""
    files = context.parts(read_parts(_contents, path, val_path, test_path))
    whole = files.get("train", [])
    remembered = [
        [content[0], len(content)] for content in whole[:: 1 + len(whole) // _MOST_FILES_REMEMBERED]
    ]
    fractions: dict[Split, float] = {"test": test_fraction, "val": val_fraction}
    total = sum(map(len, whole))
    for split, fraction in fractions.items():
        if split not in files:
            files["train"], files[split] = _held_out(
                files.get("train", []), min(most_held_out, int(fraction * total))
            )
    parts = {
        split: np.frombuffer(b"".join(contents), np.uint8) for split, contents in files.items()
    }
    needed = context.batch_size * length + 1
    if not context.spec and (found := len(parts["train"])) < needed:
        raise DataError(
            f"The corpus is too small: {found:,} bytes are left to train on, and one batch of "
            f"{context.batch_size} rows of {length} needs {needed:,}. Add files, or lower "
            "train.batch_size or data.length."
        )
    spec = Spec(
        input_shape=(length,),
        input_dtype="int32",
        outputs=256,
        target="bytes",
        target_shape=(length,),
    )
    corpus = Corpus(
        spec, digest_of(*(parts[split] for split in sorted(parts))), parts, context.batch_size
    )
    corpus.encoding = {"kind": "bytes", "files": remembered, "any_length": True}
    corpus.notes = [", ".join(f"{len(parts[split]):,} {split}" for split in SPLITS) + " bytes"]
    return corpus


def _contents(paths: Sequence[Path]) -> list[bytes]:
    try:
        return list(filter(None, (file.read_bytes() for file in data_files(paths))))
    except OSError as error:
        raise DataError(f"{error.filename} cannot be read: {error.strerror}.") from error


def _held_out(files: list[bytes], wanted: int) -> tuple[list[bytes], list[bytes]]:
    """The last files, up to a fifth of them, or else the last bytes."""
    if not wanted:
        return files, []
    sizes = itertools.accumulate(map(len, reversed(files)))
    needed = next((count for count, size in enumerate(sizes, 1) if size > wanted), len(files))
    count = min(needed, len(files) // _FILES_FOR_ONE_HELD_OUT)
    if count and 2 * sum(map(len, files[-count:])) <= sum(map(len, files)):
        return files[:-count], files[-count:]
    joined = b"".join(files)
    return [joined[:-wanted]], [joined[-wanted:]]
