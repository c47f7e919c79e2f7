"""The source of a forecast: batches of windows, with the targets that follow them."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from functools import partial

import numpy as np

from runner.core.source import Array, Batch, ModelNeeds, Source, Split, Stream
from runner.core.spec import Spec
from runner.datasets.arrays import ArraySource
from runner.errors import DataError
from runner.utils.randomness import generator
from runner.workloads.forecasts.series import Series
from runner.workloads.forecasts.windows import WindowLayout, Windows

WHOLE_HORIZONS = "has_whole_horizons"


@dataclass(frozen=True, kw_only=True)
class Examples:
    """Makes batches for the steps at which windows end.

    `model=forecaster` has two networks. A batch's `networks` says which of them count at each step
    ahead: the first learns only from the training period, and is scored; the second learns from
    the whole file, and forecasts what comes after it.
    """

    series: Series
    windows: Windows
    layout: WindowLayout
    by_series: Mapping[str, Array]
    """The `mean` and the `scale` of each series' targets, and their `mase_unit`."""
    cuts: Array
    """The first steps of the validation and the test period."""
    last_step: int
    """Of the file that the model was trained on."""

    def for_training(self, ends: Array) -> Batch:
        batch = self._batch(ends)
        if self.layout.is_named:
            is_early = self._steps_ahead(ends) < self.cuts[0]
            batch["networks"] = np.stack([is_early, np.ones_like(is_early)], -2, dtype=np.float32)
        return batch

    def for_scoring(self, ends: Array) -> Batch:
        batch = self._batch(ends) | {"naive": self.windows.seasonal_naive(ends)}
        if self.layout.is_named:
            is_new = self._steps_ahead(ends) > self.last_step
            batch["networks"] = np.stack([~is_new, is_new], -2, dtype=np.float32)
        return batch

    def _batch(self, ends: Array) -> Batch:
        series = self.series.series[ends]
        scales = {key: one[series].astype(np.float32) for key, one in self.by_series.items()}
        return self.windows.inputs(ends) | self.windows.targets(ends) | scales

    def _steps_ahead(self, ends: Array) -> Array:
        return np.asarray(self.series.steps[ends][..., None] + 1 + np.arange(self.layout.horizon))


class SeriesSource(ArraySource):
    def __init__(
        self, spec: Spec, digest: str, ends: Mapping[Split, Array], made: Examples, drawn: Array
    ) -> None:
        """`drawn` are the windows of the whole file that `model=forecaster` trains on."""
        super().__init__(spec, digest, ends, made.for_scoring)
        self._made, self._drawn = made, drawn

    @property
    def split_codes(self) -> Array:
        """One for each time, since the examples move when a window changes or a file grows."""
        times = np.unique(self._made.series.steps)
        return np.asarray(self._made.cuts.searchsorted(times, "right"), np.uint8)

    def stream(self, *, step: int, batch_size: int, seed: int) -> Stream:
        if self._made.layout.is_named:
            return _EvenStream(self._made, self._drawn, step, batch_size, seed)
        training = ArraySource(self.spec, self.digest, self.rows, self._made.for_training)
        return training.stream(step=step, batch_size=batch_size, seed=seed)

    def for_model(self, needs: ModelNeeds) -> Source:
        return self.with_whole_horizons() if needs.has_own_step else self

    def with_whole_horizons(self) -> "SeriesSource":
        """Without the examples that lack a target, for a `train_step` that knows of no mask."""
        source, observed = copy(self), self._made.windows.targets
        source.rows = {
            split: ends[observed(ends)["observed"].all((1, 2))] for split, ends in self.rows.items()
        }
        if any(self.size(split) and not source.size(split) for split in self.rows):
            raise DataError(
                "A model with its own train_step needs horizons without a missing value, and a "
                "split has none. Lower data.horizon, or leave the step to trialrun."
            )
        source.pins = (self.pins or {}) | {WHOLE_HORIZONS: True}
        source.encoding = (self.encoding or {}) | {WHOLE_HORIZONS: True}
        return source


class _EvenStream:
    """Draws windows so that each series comes equally often, however long it is."""

    def __init__(self, made: Examples, ends: Array, step: int, batch_size: int, seed: int) -> None:
        self._made, self._ends, self._step, self._batch_size = made, ends, step, batch_size
        self._generator = partial(generator, seed, "order")
        _, self._firsts, self._counts = np.unique(
            made.series.series[ends], return_index=True, return_counts=True
        )

    def take(self, count: int) -> Batch:
        steps, self._step = range(self._step, self._step + count), self._step + count
        draws = np.stack([self._generator(step).random((2, self._batch_size)) for step in steps], 1)
        series = (draws[0] * len(self._counts)).astype(int)
        ends = self._ends[self._firsts[series] + (draws[1] * self._counts[series]).astype(int)]
        return self._made.for_training(ends) | {"index": ends}
