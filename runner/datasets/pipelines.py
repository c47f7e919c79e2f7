"""A user's data as passes over batches under a seed: the interface, and its simple kinds."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from runner.core.batch import row_count
from runner.core.source import Array, Batch
from runner.datasets.arrays import Batching
from runner.datasets.forms import batch_of
from runner.errors import ConfigError
from runner.utils.digests import digest_of
from runner.utils.global_draws import GlobalDraws
from runner.utils.randomness import generator
from runner.utils.spool import Spool

Reopen = Callable[[], Any]
"""Calls the user's function again, and returns the same split of its result."""

MOST_BATCHES = 100_000
"""A pipeline of unknown length that is any longer is taken not to end."""
EXAMPLES_AT_A_TIME = 256
_REMEMBERED_BATCHES = 64


class Pipeline:
    length: int | None = None
    """The number of batches in a pass, if that is known without reading them."""
    is_endless = False
    never_restarts = False
    """If so, `batches` goes on from pass to pass by itself."""
    is_batched = True
    is_random = False
    """Whether it is known, without reading it, that its examples change from pass to pass."""
    is_fixed = False
    """Whether it is known, without reading it, that every pass is the same."""
    has_repeatable_examples = True
    has_repeatable_order = True
    """Whether every process gets the same examples in the first pass, and in the same order."""
    shuffles_batches = False
    """Whether training takes the batches of `held_out` in another order."""
    repeats = False
    drops_a_remainder = False
    """Whether its passes differ only in their order, and so in the examples that fill no batch."""
    has_epoch_hooks = False
    """Whether code of the user's changes it between passes."""
    may_read_ahead = True
    """False if a callback may change what it gives at any step, and not only between epochs."""
    is_self_contained = False
    """Whether it is known that nothing else can change what it gives."""
    has_full_batches = False
    look_ahead: int | None = None
    """The number of batches that can be read again, if there is a limit."""
    checksum: str | None = None
    """Of the data that it starts from, if that can be had without reading it."""
    notes: Sequence[str] = ()
    inexact: Sequence[str] = ()

    def batches(self, seed: int, number: int, rows: int) -> Iterator[Batch]:
        """Pass `number` of a run. `rows` is the batch size, unless it has batches of its own."""
        raise NotImplementedError

    def held_out(self, number: int, rows: int) -> Iterator[Batch]:
        """Pass `number` for an evaluation, which shuffles nothing and depends on no run's seed."""
        return self.batches(0, number, rows)

    def once(self) -> Iterator[Batch]:
        """The pass that `data.live=false` copies."""
        return self.held_out(0, EXAMPLES_AT_A_TIME)

    def may_vary(self, key: str, axis: int) -> bool:
        """Whether an example's size along this axis is declared to vary."""
        return False


def draw_seed(seed: int, stream: str, *position: int) -> int:
    return int(generator(seed, stream, *position).integers(1, 2**31))


class Generated(Pipeline):
    def __init__(self, start: Callable[[], Iterable[Any]]) -> None:
        self._start = start

    def batches(self, seed: int, number: int, rows: int) -> Iterator[Batch]:
        def items() -> Iterator[Batch]:
            yield from map(batch_of, self._start())

        return GlobalDraws(draw_seed(seed, "pass", number)).over(items())


class OneShot(Generated):
    """A generator that cannot be started again. Its first batches are kept, to be looked at."""

    look_ahead = _REMEMBERED_BATCHES
    is_fixed = True
    copy: Spool[Batch] | None = None
    """All its batches, once they have been read."""
    checksum = ""
    inexact = ("the generator cannot be started again; give the function that makes it",)

    def __init__(self, items: Iterator[Any]) -> None:
        self._rest = map(batch_of, items)
        self._head = list(itertools.islice(self._rest, _REMEMBERED_BATCHES))

    def batches(self, seed: int, number: int, rows: int) -> Iterator[Batch]:
        if number and len(self._head) == _REMEMBERED_BATCHES:
            raise ConfigError("The generator has ended. Give the function that makes it instead.")
        return itertools.chain(self._head, self._rest)


class InMemory(Pipeline):
    """A split that is given as arrays, beside one that is live."""

    is_fixed = True

    def __init__(self, arrays: Batch, batch_size: int) -> None:
        self.arrays, self._count = arrays, len(next(iter(arrays.values())))
        self.length, self.is_batched = -(-self._count // batch_size), False
        self.has_full_batches = self._count % batch_size == 0
        self.checksum = digest_of(*arrays.values())

    def batches(self, seed: int, number: int, rows: int) -> Iterator[Batch]:
        return self._in(generator(seed, "order", number).permutation(self._count), rows)

    def held_out(self, number: int, rows: int) -> Iterator[Batch]:
        return self._in(np.arange(self._count), rows)

    def _in(self, order: Any, rows: int) -> Iterator[Batch]:
        for start in range(0, self._count, rows):
            chosen = order[start : start + rows]
            yield {key: np.asarray(array[chosen]) for key, array in self.arrays.items()}


class Batched(InMemory):
    """Arrays in the batches that `fit` would make."""

    def __init__(self, arrays: Batch, batching: Batching) -> None:
        super().__init__(arrays, batching.size)
        self._batching, self.is_batched = batching, True

    def batches(self, seed: int, number: int, rows: int) -> Iterator[Batch]:
        return self._in(self._batching.order(self._count, seed, number), self._batching.size)

    def held_out(self, number: int, rows: int) -> Iterator[Batch]:
        return super().held_out(number, self._batching.size)


class Consecutive(Pipeline):
    """Arrays for a stateful RNN: in their order, and in whole batches, since it takes no other."""

    is_fixed = has_full_batches = True

    def __init__(self, arrays: Batch, rows: int) -> None:
        self._arrays, self._rows, self.checksum = arrays, rows, digest_of(*arrays.values())
        self.length = row_count(arrays) // rows

    def batches(self, seed: int, number: int, rows: int) -> Iterator[Batch]:
        for index in range(self.length or 0):
            chosen = slice(index * self._rows, (index + 1) * self._rows)
            yield {key: np.asarray(array[chosen]) for key, array in self._arrays.items()}


class StoredBatches(Pipeline):
    """Some of the batches that one pass gave, when every pass gives the same ones."""

    is_self_contained = True

    def __init__(
        self, batches: Spool[Batch], chosen: Array, original: Pipeline, *, shuffles: bool
    ) -> None:
        self._batches, self._chosen, self._shuffles = batches, chosen, shuffles
        self.length, self.has_full_batches = len(chosen), original.has_full_batches
        self._original = original

    def batches(self, seed: int, number: int, rows: int) -> Iterator[Batch]:
        if not self._shuffles:
            return self.held_out(number, rows)
        order = generator(seed, "order", number).permutation(self._chosen)
        return map(self._batches.__getitem__, order)

    def held_out(self, number: int, rows: int) -> Iterator[Batch]:
        return map(self._batches.__getitem__, self._chosen)

    def may_vary(self, key: str, axis: int) -> bool:
        return self._original.may_vary(key, axis)


class Weighted(Pipeline):
    """Another pipeline, with a function that gives each of its batches weights."""

    def __init__(self, original: Pipeline, change: Callable[[Batch], Batch]) -> None:
        for name, default in vars(Pipeline).items():
            if not (name.startswith("_") or callable(default)):
                setattr(self, name, getattr(original, name))
        self._original, self._change = original, change

    def batches(self, seed: int, number: int, rows: int) -> Iterator[Batch]:
        return map(self._change, self._original.batches(seed, number, rows))

    def held_out(self, number: int, rows: int) -> Iterator[Batch]:
        return map(self._change, self._original.held_out(number, rows))

    def may_vary(self, key: str, axis: int) -> bool:
        return self._original.may_vary("targets" if key == "weights" else key, axis)


class Chained(Pipeline):
    """One pipeline and then another, for a refit that trains on the validation data too."""

    def __init__(self, first: Pipeline, second: Pipeline) -> None:
        self._first, self._second = first, second
        if first.length is not None and second.length is not None:
            self.length = first.length + second.length
        self.is_batched, self.is_random = first.is_batched, first.is_random or second.is_random
        self.has_repeatable_examples = self.has_repeatable_order = False
        self.may_read_ahead = first.may_read_ahead and second.may_read_ahead
        self.checksum = f"{first.checksum} {second.checksum}"
        self.inexact = [*first.inexact, *second.inexact]

    def batches(self, seed: int, number: int, rows: int) -> Iterator[Batch]:
        yield from self._first.batches(seed, number, rows)
        yield from self._second.batches(seed, number, rows)

    def may_vary(self, key: str, axis: int) -> bool:
        return self._first.may_vary(key, axis)
