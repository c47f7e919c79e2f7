"""A source from whatever a user's function returns, and the choice to copy it or to stream it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypedDict, cast

import keras
import numpy as np
import tensorflow as tf

from runner.config.settings import Switch
from runner.core.batch import is_composite, row_count, select
from runner.core.constraints import Count
from runner.core.source import Batch, Context, Source, Split
from runner.datasets.forms import (
    TWO_PAIRS,
    arrays_of,
    by_split,
    column_names,
    is_pipeline,
    is_train_and_test,
    largest_sparse_matrix,
)
from runner.datasets.labelled import Labelled, from_arrays, require_valid
from runner.datasets.live import live_source, most_batches
from runner.datasets.pipelines import (
    Chained,
    Consecutive,
    Generated,
    InMemory,
    OneShot,
    Pipeline,
    StoredBatches,
)
from runner.datasets.planned import Options, Planned
from runner.datasets.py_dataset import PyDatasetPipeline
from runner.datasets.reading import (
    EndlessError,
    NotCopiedError,
    Passes,
    RandomError,
    compare_passes,
    copy_batches,
    example_hashes,
    join_batches,
)
from runner.datasets.records import membership_of
from runner.datasets.reseeding import OpSeeds
from runner.datasets.splits import (
    Splitting,
    drawable_splits,
    drawing_only,
    drawn_splits,
    split_rows,
)
from runner.datasets.tf_data import DatasetPipeline
from runner.datasets.windows import window_order
from runner.errors import ConfigError, DataError
from runner.usercode import from_python
from runner.utils.global_draws import GlobalDraws
from runner.utils.spool import Spool

_MOST_DENSE_VALUES = 1 << 29


class ReadOptions(TypedDict, total=False):
    """The settings that say how a user's data is read."""

    live: Switch
    scale: Switch
    steps_per_epoch: Count | None


@dataclass(frozen=True)
class Returned:
    """What a user's data function returned."""

    value: Any
    call_again: Callable[[], Any] | None = None
    op_seeds: OpSeeds = field(default_factory=OpSeeds)
    one_shots: dict[Split, OneShot] = field(default_factory=dict)
    """Its generators that cannot be started again, in case the data is opened a second time."""

    @classmethod
    def by(cls, function: Callable[[], Any], seed: int) -> "Returned":
        op_seeds = OpSeeds()
        # Keras's random layers would put their state on a GPU, where no pipeline can read it.
        with op_seeds.seeding(seed, is_users=from_python.has_global_seed()), tf.device("CPU"):
            return cls(function(), function, op_seeds)

    @property
    def are_arrays(self) -> bool:
        """Whether reading it leaves it as it was, so that it can be used again."""
        return not (
            isinstance(self.value, Source) or any(map(is_pipeline, by_split(self.value).values()))
        )


def as_source(
    returned: Returned, context: Context, splitting: Splitting, reading: ReadOptions | None = None
) -> Source:
    reading = reading or {}
    if not isinstance(returned.value, Source):
        return cast(Source, _open(returned, splitting, reading, context))
    if unused := [key for key, value in reading.items() if value not in ("auto", None)]:
        raise ConfigError(f"data.{unused[0]} does not apply to a trialrun.Source. Leave it out.")
    return returned.value


def options_for(named: Mapping[Split, Any], context: Context) -> Options:
    """What follows from the forms of the splits, and from the model if that is known."""
    names = column_names(next(iter(named.values())))
    known = {**context.encoding, **context.pinned}
    pins: dict[str, Any] = {key: known[key] for key in ("sparse", "state_rows") if key in known}
    largest = largest_sparse_matrix(named)
    if (
        any(map(is_composite, context.spec.fields))
        if context.spec
        else largest > _MOST_DENSE_VALUES
    ):
        pins["sparse"] = True
    return Options(pins=pins, has_scipy=largest > 0, encoding={"names": names} if names else {})


def _open(
    returned: Returned, splitting: Splitting, reading: ReadOptions, context: Context
) -> Planned:
    given = returned.value
    named = context.parts(by_split(given))
    are_pairs = is_train_and_test(given) and not any(map(is_pipeline, given))
    options = replace(
        options_for(named, context),
        scale=reading.get("scale", "auto"),
        hint=TWO_PAIRS if are_pairs else None,
        reopen=partial(_open, returned, splitting, reading),
    )
    pins = options.pins
    if not returned.are_arrays or reading.get("live") is True or "state_rows" in pins:
        return _Pipelines(returned, context, splitting, reading, options).source()
    if reading.get("steps_per_epoch"):
        raise ConfigError(
            "data.steps_per_epoch is for a live pipeline, and this data is arrays. Use train.steps "
            "and train.eval_every, or add data.live=true."
        )
    try:
        arrays = {
            split: arrays_of(part, keeps_sparse="sparse" in pins) for split, part in named.items()
        }
        return _array_source(arrays, context, splitting, options)
    except DataError as error:
        if not are_pairs:
            raise
        raise DataError(f"{error} {TWO_PAIRS}") from error


def _array_source(
    arrays: Mapping[Split, Batch], context: Context, splitting: Splitting, options: Options
) -> Planned:
    # Data that is only to be scored has been named the test split, which `from_arrays` does too.
    named: Mapping[Split, Batch] = {"train": arrays["test"]} if context.spec else arrays
    parts = {split: Labelled(part) for split, part in named.items()}
    return from_arrays(parts, context, splitting, options)


class _Pipelines:
    """Streams the user's pipelines as `fit` would, unless they must be split or batched first.

    That takes a copy, which is true to a pipeline only if every pass has the same examples.
    """

    def __init__(
        self,
        returned: Returned,
        context: Context,
        splitting: Splitting,
        reading: ReadOptions,
        options: Options,
    ) -> None:
        self._returned, self._context, self._reading = returned, context, reading
        self._given = context.parts(by_split(returned.value))
        may_draw = drawable_splits(context, self._given)
        self._splitting = drawing_only(may_draw, splitting)
        self._drawn = drawn_splits(self._given, self._splitting) if "train" in self._given else []
        self._is_stateful, self._notes = "state_rows" in options.pins, list[str]()
        self._pipelines = {split: self._pipeline(split, options.pins) for split in self._given}
        self._first = next(iter(self._pipelines.values()))
        pins = {"may_draw": may_draw} | ({"batched": True} if "batched" in context.pinned else {})
        may_be_batches = not self._first.is_batched and not isinstance(self._first, InMemory)
        self._options = replace(
            options, pins={**options.pins, **pins}, may_be_batches=may_be_batches
        )

    def _pipeline(self, split: Split, pins: Mapping[str, Any]) -> Pipeline:
        given, context = self._given[split], self._context
        rows = pins.get("state_rows") or context.batch_size
        whole = ["kept in order for the stateful RNN; rows that fill no last batch are left out"]

        def reopen() -> Any:
            call = self._returned.call_again
            with GlobalDraws(self._splitting.get("split_seed", 0)).entered():
                return context.parts(by_split(call()))[split] if call else given

        if isinstance(given, tf.data.Dataset):
            op_seeds, is_batched = self._returned.op_seeds, "batched" in context.pinned
            pipeline = DatasetPipeline(given, op_seeds, rows, is_batched=is_batched)
            if pipeline.is_batched or not self._is_stateful:
                return pipeline
            self._notes, batched = whole, given.batch(rows, drop_remainder=True)
            return DatasetPipeline(batched, op_seeds, rows, is_batched=True)
        if isinstance(given, keras.utils.PyDataset):
            return PyDatasetPipeline(given, reopen, shuffles=not self._is_stateful)
        if isinstance(given, Iterator):
            if split not in self._returned.one_shots and reopen() is given:
                self._returned.one_shots[split] = OneShot(given)
            return self._returned.one_shots.get(split) or Generated(reopen)
        if callable(given):
            return Generated(given)
        require_valid(split, Labelled(arrays := arrays_of(given, keeps_sparse="sparse" in pins)))
        if not self._is_stateful:
            return InMemory(arrays, rows)
        self._notes = whole
        return Consecutive(arrays, rows)

    def source(self) -> Planned:
        context, asked = self._context, self._reading.get("live", "auto")
        stated = self._reading.get("steps_per_epoch")
        if (asked is False or context.pinned.get("live") is False) and not self._is_stateful:
            if stated:
                raise ConfigError(
                    "data.steps_per_epoch needs a live pipeline. Leave out data.live=false."
                )
            return self._read_once()
        if context.steps and isinstance(self._pipelines.get("train"), Generated):
            self._first.is_endless = True  # If it does end, it is started again.
        if asked is True or stated:
            return self._live("data.live=true" if asked is True else "data.steps_per_epoch is set")
        is_read_only_once = isinstance(self._first, OneShot)
        if "why_live" in context.pinned or not (
            self._drawn or is_read_only_once or self._must_batch()
        ):
            return self._live(context.pinned.get("why_live", ""))
        try:
            return self._copied()
        except NotCopiedError as error:
            self._first.is_endless |= isinstance(error, EndlessError)
            return self._live(str(error))

    def _must_batch(self) -> bool:
        if not self._first.is_batched:
            return True
        wanted = self._context.batch_size
        is_asked = self._context.is_batch_size_given and "train" in self._given
        is_asked &= not self._is_stateful
        return is_asked and row_count(next(self._first.held_out(0, wanted))) != wanted

    def _read_once(self) -> Planned:
        """`data.live=false`: whatever one pass gives is the data."""
        try:
            copies = {split: self._copy(split, one.once()) for split, one in self._to_copy()}
            arrays = {split: join_batches(split, copy) for split, copy in copies.items()}
        except NotCopiedError as error:
            raise ConfigError(
                f"The data cannot be read once, since {error}. Leave out data.live=false."
            ) from error
        return self._as_examples(copies, arrays, {"live": False})

    def _copied(self) -> Planned:
        rows, copies, passes = self._context.batch_size, {}, {}
        if any(pipeline.is_random for pipeline in self._pipelines.values()):
            raise RandomError
        if self._drawn and self._first.repeats:
            raise NotCopiedError("it repeats its examples, and so would have them in every split")
        for split, pipeline in self._to_copy():
            copies[split] = self._copy(split, pipeline.held_out(0, rows))
            known = self._context.pinned.get("passes", {}).get(split)
            passes[split] = known or compare_passes(pipeline, copies[split], rows).value
        if self._must_batch() or passes["train"] == Passes.EXAMPLES_SHUFFLED:
            arrays = {
                split: _examples_in(split, copy, is_shuffled=passes[split] != Passes.SAME)
                for split, copy in copies.items()
            }
            return self._as_examples(copies, arrays, {"passes": passes})
        return self._split_by_batch(copies["train"], passes)

    def _to_copy(self) -> Iterator[tuple[Split, Pipeline]]:
        return (item for item in self._pipelines.items() if not isinstance(item[1], InMemory))

    def _copy(self, split: Split, batches: Iterator[Batch]) -> Spool[Batch]:
        pipeline, most = self._pipelines[split], most_batches(self._context)
        if not isinstance(pipeline, OneShot):
            return copy_batches(split, pipeline, batches, most)
        pipeline.copy = pipeline.copy or copy_batches(split, pipeline, batches, most)
        return pipeline.copy

    def _as_examples(
        self,
        copies: Mapping[Split, Spool[Batch]],
        arrays: Mapping[Split, Batch],
        pins: dict[str, Any],
    ) -> Planned:
        context, notes, own_size = self._context, [], None
        if "train" in copies:
            if self._first.is_batched and not context.is_batch_size_given:
                own_size = context.pinned.get("batch_size", max(map(row_count, copies["train"])))
            size = "its own size" if own_size else "train.batch_size"
            notes.append(f"read once, and shuffled into batches of {size} in each epoch")
        pins = {**self._options.pins, **pins, "batch_size": own_size}
        options = replace(self._options, notes=notes, pins=pins, batch_size=own_size)
        parts = {
            split: pipeline.arrays if isinstance(pipeline, InMemory) else arrays[split]
            for split, pipeline in self._pipelines.items()
        }
        return _array_source(parts, context, self._splitting, options)

    def _split_by_batch(self, batches: Spool[Batch], passes: dict[Split, str]) -> Planned:
        """Its last batches are held out, whole, since their rows may belong together."""
        if len(batches) <= max(len(self._drawn), self._splitting.get("folds") or 0):
            raise NotCopiedError("it has too few batches to hold some out")
        splitting = drawing_only(self._drawn, self._splitting) | {"train_on_val": False}
        chosen = split_rows(self._context, {"train": len(batches)}, splitting, is_ordered=True)
        shuffles = passes["train"] == Passes.BATCHES_SHUFFLED
        stored = partial(StoredBatches, batches, original=self._first, shuffles=shuffles)
        pipelines = self._pipelines | {
            split: stored(chosen[split]) for split in ("train", *self._drawn)
        }
        note = "read once, in its own batches"
        if self._drawn:
            note += f", of which the last are held out for {' and '.join(self._drawn)}"
        pins = {**self._options.pins, "passes": passes}
        is_uneven = len(set(map(len, batches[0].values()))) > 1
        options = replace(
            self._options, notes=[note, *self._notes], pins=pins, has_uneven_parts=is_uneven
        )
        return live_source(
            self._for_refit(pipelines), self._context, options, None, membership_of(chosen)
        )

    def _for_refit(self, pipelines: dict[Split, Pipeline]) -> dict[Split, Pipeline]:
        if not (self._splitting.get("train_on_val") and "val" in pipelines):
            return pipelines
        if pipelines["train"].is_endless or pipelines["train"].never_restarts:
            raise ConfigError(
                "The training data goes on without end, so the validation examples cannot follow "
                "it. Have your function return them as training data, and start a new run."
            )
        pipelines["train"] = Chained(pipelines["train"], pipelines.pop("val"))
        return pipelines

    def _live(self, reason: str) -> Planned:
        """`reason` is why it is not copied, if a copy was of any use."""
        if self._splitting.get("folds"):
            cause = f"it cannot be split, since {reason}" if reason else "it has a validation split"
            raise ConfigError(f"data.folds does not apply to this data: {cause}. Leave it out.")
        notes = ["live, in its own batches" if self._first.is_batched else "live"]
        if self._drawn:
            notes.append(f"no {' or '.join(self._drawn)} split is drawn, since {reason}")
        warnings = []
        if "val" in self._drawn:
            warnings.append(
                f"There is no validation: none can be split off the data, since {reason}. Return "
                "{'train': ..., 'val': ...}, or set data.val_fraction=0 to do without."
            )
        pins = {**self._options.pins, "why_live": reason}
        options = replace(self._options, notes=notes + self._notes, warnings=warnings, pins=pins)
        stated = self._reading.get("steps_per_epoch")
        return live_source(self._for_refit(self._pipelines), self._context, options, stated)


def _examples_in(split: Split, batches: Spool[Batch], *, is_shuffled: bool) -> Batch:
    """Shuffled ones are sorted by their contents, so that every process draws the same split."""
    if not is_shuffled:
        return join_batches(split, batches)
    hashes = np.concatenate(list(map(example_hashes, batches)))
    places = np.argsort(np.argsort(hashes, kind="stable"))
    arrays = join_batches(split, batches, places)
    order = window_order(next(iter(select(arrays, "inputs").values())))
    return arrays if order is None else join_batches(split, batches, np.argsort(order)[places])
