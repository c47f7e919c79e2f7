"""The data of an ensemble, whose members may each have been given it in their own way."""

from collections.abc import Iterator, Sequence
from typing import Any

from runner.core.batch import flatten, nest, select
from runner.core.source import Array, Batch, Source, Split
from runner.core.spec import Spec
from runner.datasets.arrays import ArraySource
from runner.errors import ConfigError


def side_by_side(sources: Sequence[Source], spec: Spec) -> ArraySource:
    """The first source, whose inputs are a tuple of what each of them has for the same rows."""
    views = [source for source in sources if isinstance(source, ArraySource)]
    if len(views) < len(sources):
        raise ConfigError("This data is streamed, so it cannot be read in several ways at once.")

    def fetch(rows: Array) -> Batch:
        batches = [view.fetch(rows) for view in views]
        own = select(batches[0], "inputs")
        rest = {key: array for key, array in batches[0].items() if key not in own}
        return flatten("inputs", [nest(batch, "inputs") for batch in batches]) | rest

    return ArraySource(spec, views[0].digest, views[0].rows, fetch)


class WithoutValidation:
    """For models of several folds, some of which trained on any one fold's validation examples."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def size(self, split: Split) -> int:
        return 0 if split == "val" else self._source.size(split)

    def batches(self, split: Split, batch_size: int) -> Iterator[Batch]:
        return iter(()) if split == "val" else self._source.batches(split, batch_size)
