"""The generator of a call of `fit`, which is its caller's and goes on from call to call."""

import itertools
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

from runner.core.source import Batch
from runner.datasets.forms import arrays_of, batch_of
from runner.datasets.pipelines import Pipeline, draw_seed
from runner.errors import DataError
from runner.utils.global_draws import GlobalDraws
from runner.utils.spool import Spool

_FEWEST_KEPT, _MOST_KEPT_BYTES = 64, 1 << 30


class _Progress:
    """What has been taken from a generator, and not yet been used up by a call."""

    def __init__(self, seed: int) -> None:
        self.draws = GlobalDraws(draw_seed(seed, "generator"))
        self.kept: Spool[Any] = Spool(())
        self.beyond = 0
        """The number of batches that were read after those."""


_PROGRESS: "weakref.WeakKeyDictionary[Iterator[Any], _Progress]" = weakref.WeakKeyDictionary()


class FitGenerator(Pipeline):
    """Its first batches are kept, so that looking at them loses none.

    A resume is exact, since the script makes the generator again and it is read up to its step.
    """

    is_fixed, checksum = True, ""
    has_repeatable_examples = False

    def __init__(self, items: Iterator[Any], seed: int, wanted: int, *, is_all: bool) -> None:
        """It keeps `wanted` batches. If they are all that is used, it does so at any size."""
        self._items = items
        self._progress = progress = _PROGRESS.setdefault(items, _Progress(seed))
        wanted, has_ended = wanted if is_all else max(wanted, _FEWEST_KEPT), False

        def first() -> Iterator[Any]:
            nonlocal has_ended
            size = 0
            for count, item in enumerate(itertools.chain(progress.kept, self._unread()), 1):
                yield item
                size += 0 if is_all else sum(array.nbytes for array in arrays_of(item).values())
                is_full = size > _MOST_KEPT_BYTES and count >= _FEWEST_KEPT
                if count >= len(progress.kept) and (count >= wanted or is_full):
                    return
            has_ended = True

        self._kept = progress.kept = Spool(first())
        if is_all or has_ended:
            self.length = min(len(self._kept), wanted) if is_all else len(self._kept)
        else:
            self.look_ahead = len(self._kept)

    def _unread(self) -> Iterator[Any]:
        return self._progress.draws.over(self._items)

    def held_out(self, number: int, rows: int) -> Iterator[Batch]:
        return map(arrays_of, itertools.islice(self._kept, self.length))

    def batches(self, seed: int, number: int, rows: int) -> Iterator[Batch]:
        if number:  # Its kept batches are only a few, and must not be learned by heart.
            raise DataError(
                "The generator ran out of data before the last epoch. Make it yield at least "
                "steps_per_epoch * epochs batches, or train for fewer epochs."
            )
        yield from self.held_out(0, rows)
        if self.length is None:
            for item in self._unread():
                self._progress.beyond += 1
                yield batch_of(item)


def use_up(items: Iterator[Any], count: int) -> None:
    """Leave a generator so many batches on, whether or not this process has trained on them."""
    progress = _PROGRESS[items]
    unread = max(0, count - len(progress.kept) - progress.beyond)
    deque(itertools.islice(progress.draws.over(items), unread), maxlen=0)
    progress.kept, progress.beyond = Spool(itertools.islice(progress.kept, count, None)), 0


def with_kept_batches(items: Iterator[Any]) -> Iterator[Any]:
    """The generator from its first batch that no call has used, for Keras to read."""
    progress = _PROGRESS.pop(items, None)
    return (item for item in itertools.chain(progress.kept, items)) if progress else items
