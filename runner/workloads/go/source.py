import hashlib
import itertools
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Unpack

import numpy as np

from runner.core.constraints import Count, Factor, Paths
from runner.core.source import Context
from runner.datasets.cache import Facts, cached, stamps
from runner.datasets.paths import data_files
from runner.datasets.records import RecordSource
from runner.datasets.splits import Splitting, is_split_open, read_parts, refuse_to_guess
from runner.datasets.tfrecords import read_records, shards_of
from runner.errors import DataError
from runner.utils.terminal import format_count, log, say
from runner.workloads.go import examples
from runner.workloads.go.converting import SUFFIX, Tally, convert
from runner.workloads.go.games import Sampling, go_source, split_by_game

_RECORDS_AT_A_TIME = 1024
_SKIPPED_GAMES_SHOWN = 5
_FILES_ENOUGH_TO_SPLIT_BY = 20


def go(
    context: Context,
    *,
    path: Paths,
    size: Count | None = None,
    shuffle_buffer: Count = 1,
    keep: Factor = 1.0,
    symmetries: bool = False,
    val_path: Paths | None = None,
    test_path: Paths | None = None,
    **splitting: Unpack[Splitting],
) -> RecordSource:
    """Positions from Minigo's records, or from SGF files, which are converted once."""
    size, warnings = context.spec.input_shape[0] if context.spec else size, list[str]()
    parts = context.parts(
        read_parts(lambda paths: _records(paths, size, warnings), path, val_path, test_path)
    )
    files = [file for part in parts.values() for file in part]
    _, facts = cached("go", [stamps(files), "checksums"], lambda folder: _scan(files))
    if size not in (None, facts["size"]):
        raise DataError(f"The records are of a board of {facts['size']}, not of {size}.")
    by_file = facts["games"]
    counts = list(map(sum, by_file))
    checksums = facts["checksums"]
    if 2 * len(checksums) > sum(counts):
        if is_split_open(parts, splitting):
            refuse_to_guess(
                "The positions are not in the order of their games, so no game can be kept whole.",
                {"data.val_path=FILES data.test_fraction=0": "to validate on other games"},
            )
        if len(files) >= _FILES_ENOUGH_TO_SPLIT_BY:
            by_file, checksums = [[count] for count in counts], []
    each_file = iter(by_file)
    games = {
        split: sum(map(len, itertools.islice(each_file, len(part))))
        for split, part in parts.items()
    }
    lengths = list(itertools.chain(*by_file))
    membership = np.repeat(split_by_game(context, games, lengths, splitting, checksums), lengths)
    size, sampling = facts["size"], Sampling(shuffle_buffer, keep, symmetries)
    source = go_source(size, facts["digest"], shards_of(files, counts), membership, sampling)
    source.notes = [f"{format_count(sum(games.values()), 'game')} of {size}x{size}"]
    source.warnings = warnings
    return source


def _records(paths: Sequence[Path], size: int | None, warnings: list[str]) -> list[Path]:
    files = data_files(paths, (".sgf", SUFFIX, ".tfrecord"))
    if not (games := [file for file in files if file.suffix.lower() == ".sgf"]):
        return files

    def make(folder: Path) -> Facts:
        say(f"Converting {len(games):,} SGF files, once…")
        return asdict(convert(games, folder, size))

    folder, facts = cached("sgf", [stamps(games), size], make)
    if skipped := (tally := Tally(**facts)).skipped:
        log("\n".join(skipped))
        lines = [f"of the SGF files, {tally}.", *skipped[:_SKIPPED_GAMES_SHOWN]]
        warnings.append("\n  ".join(lines))
    records = [file for file in files if file.suffix.lower() != ".sgf"]
    return [*sorted(folder.glob(f"*{SUFFIX}")), *records]


def _scan(files: Sequence[Path]) -> Facts:
    """Check every record, and find the length and the checksum of each game in each file."""
    digest, sizes, games, checksums = hashlib.sha256(), set[int](), [], []
    for file in files:
        records, is_first, last = read_records(file), list[bool](), None
        sums: list[int] = []
        while chunk := list(itertools.islice(records, _RECORDS_AT_A_TIME)):
            digest.update(b"".join(chunk))
            sums += map(zlib.crc32, chunk)
            try:
                planes = examples.parse_records(chunk)["inputs"].astype(np.uint8)
            except DataError as error:
                raise DataError(f"{file}, from record {len(is_first)} on: {error}.") from error
            sizes.add(planes.shape[1])
            if len(sizes) > 1:
                raise DataError(
                    f"{file} mixes boards of {min(sizes)} and {max(sizes)} into the data."
                )
            if last is None:
                is_first.append(True)
            planes, last = planes if last is None else np.concatenate([last, planes]), planes[-1:]
            is_first += (~examples.continues(planes[:-1], planes[1:])).tolist()
        games.append(np.diff(np.flatnonzero([*is_first, True])).tolist())
        checksums += np.add.reduceat(sums, np.flatnonzero(is_first)).tolist()
    if not sizes:
        raise DataError(f"There are no positions in {files[0].parent}.")
    return {
        "size": sizes.pop(),
        "games": games,
        "checksums": checksums,
        "digest": digest.hexdigest(),
    }
