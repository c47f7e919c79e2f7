"""Image files as one array on disk. Making it is also the check that every file can be read."""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runner.core.source import Array
from runner.datasets.arrays import digest_of
from runner.datasets.cache import Facts, cached, stamps
from runner.errors import DataError
from runner.serving import images
from runner.utils.environment import available_cores
from runner.utils.terminal import say

_FILES_TO_LOOK_AT = 200
_FILES_AT_A_TIME = 256
_LONGEST_SIDE_UNASKED = 224
_MOST_FILES_NAMED = 10
_WORTH_A_WORD = 2000


class Decoded(NamedTuple):
    pixels: Array
    """Those of a bad file are zero."""
    bad: dict[int, str]
    digest: str

    def sound(self, *, skip_bad: bool) -> Array:
        """The places of the files that could be read."""
        if self.bad and not skip_bad:
            heading = (
                f"{len(self.bad)} of {len(self.pixels):,} images cannot be used. Replace them, or "
                "leave them out with data.skip_bad=true."
            )
            raise DataError("\n  ".join([heading, *list(self.bad.values())[:_MOST_FILES_NAMED]]))
        return np.setdiff1d(np.arange(len(self.pixels)), list(self.bad))

    @property
    def warnings(self) -> list[str]:
        first = next(iter(self.bad.values()), None)
        return [f"{len(self.bad)} bad images are left out. The first: {first}"] if first else []


def usual_shape(
    files: Sequence[Path], size: Sequence[int] | None, channels: int | None
) -> tuple[int, int, int]:
    """What is not given is taken from a sample: its commonest size, and grey if all are."""
    sizes: Counter[tuple[int, int]] = Counter()
    has_colour = False
    for file in files[:: 1 + len(files) // _FILES_TO_LOOK_AT] if not (size and channels) else ():
        with suppress(DataError), images.opened(file) as image:
            sizes[image.height, image.width] += 1
            has_colour |= not image.mode.startswith(("1", "L", "I", "F"))
    if not size:
        usual = max(sizes, key=sizes.__getitem__, default=(1, 1))
        size = [max(1, round(side * min(1, _LONGEST_SIDE_UNASKED / max(usual)))) for side in usual]
    return size[0], size[-1], channels or (3 if has_colour else 1)


def decoded(
    files: Sequence[Path],
    shape: Sequence[int],
    load: Callable[[Path, Sequence[int]], Array] = images.load,
    also_by: object = None,
) -> Decoded:
    """`also_by` is whatever else the result depends on."""

    def make(folder: Path) -> Facts:
        if len(files) > _WORTH_A_WORD:
            say(f"Checking and decoding {len(files):,} images, once…")
        bad: dict[int, str] = {}

        def read(place: int) -> Array:
            try:
                return load(files[place], shape)
            except DataError as error:
                bad[place] = str(error)
                return np.zeros(shape, np.uint8)

        with (
            (folder / "pixels").open("wb") as output,
            ThreadPoolExecutor(available_cores()) as pool,
        ):
            for start in range(0, len(files), _FILES_AT_A_TIME):
                places = range(start, min(len(files), start + _FILES_AT_A_TIME))
                output.writelines(each.tobytes() for each in pool.map(read, places))
        return {"bad": sorted(bad.items()), "digest": digest_of(mapped(folder))}

    def mapped(folder: Path) -> Array:
        return np.memmap(folder / "pixels", np.uint8, "r", shape=(len(files), *shape))

    folder, facts = cached("images", [stamps(files), shape, load.__name__, also_by], make)
    return Decoded(mapped(folder), dict(facts["bad"]), facts["digest"])
