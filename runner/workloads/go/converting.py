"""From SGF files to Minigo's `.tfrecord.zz` files."""

import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from runner.datasets.tfrecords import framed
from runner.errors import DataError
from runner.utils.terminal import format_count
from runner.workloads.go import sgf
from runner.workloads.go.examples import serialise_game

SUFFIX = ".tfrecord.zz"

_POSITIONS_IN_A_FILE = 4096
_FILES_TO_LOOK_AT = 500


@dataclass
class Tally:
    size: int
    games: int = 0
    positions: int = 0
    without_result: int = 0
    skipped: list[str] = field(default_factory=list)
    """The name of each game that was left out, with the reason."""

    def __str__(self) -> str:
        unknown = f", {self.without_result:,} without a result and so as ties"
        unknown = unknown if self.without_result else ""
        return (
            f"{format_count(self.games, 'game')} of {self.size}x{self.size}{unknown}, "
            f"{self.positions:,} positions, {len(self.skipped):,} skipped"
        )


def convert(files: Sequence[Path], folder: Path, size: int | None) -> Tally:
    """Without a `size`, the games are those on the commonest board. No game spans two files."""
    sample = files[:: 1 + len(files) // _FILES_TO_LOOK_AT]
    sizes = Counter(size for file in sample for size in sgf.sizes_in(_content(file) or b""))
    tally, waiting, written = Tally(size or sizes.most_common(1)[0][0]), list[bytes](), 0

    def write() -> None:
        (folder / f"{written:05}{SUFFIX}").write_bytes(zlib.compress(b"".join(waiting), 3))

    for game in _valid_games(files, tally):
        waiting += map(framed, serialise_game(game))
        if len(waiting) >= _POSITIONS_IN_A_FILE:
            write()
            waiting, written = [], written + 1
    if waiting:
        write()
    if not tally.games:
        raise DataError("\n  ".join(["None of the games can be used.", *tally.skipped[:10]]))
    return tally


def _content(file: Path) -> bytes | None:
    try:
        return file.read_bytes() if file.stat().st_size <= sgf.LARGEST_FILE else None
    except OSError:
        return None


def _valid_games(files: Sequence[Path], tally: Tally) -> Iterator[sgf.Game]:
    unreadable = [f"it cannot be read, or is larger than {sgf.LARGEST_FILE >> 20} MB"]
    for file in files:
        content = _content(file)
        games = unreadable if content is None else sgf.games(content, tally.size)
        for number, game in enumerate(games, 1):
            if isinstance(game, str) or not game.moves:
                where = f"{file}, game {number}" if number > 1 else file
                reason = game if isinstance(game, str) else "it has no moves"
                tally.skipped.append(f"{where}: {reason}.")
                continue
            tally.games += 1
            tally.positions += len(game.moves)
            tally.without_result += not game.has_result
            yield game
