"""A source that streams a user's pipelines while training, with fresh draws in each epoch."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from runner.core.batch import row_count
from runner.core.source import SPLITS, Batch, Context, Split, Stream
from runner.core.spec import Field, Spec
from runner.datasets.forms import describe, made_alike
from runner.datasets.input_plan import InputPlan
from runner.datasets.pipelines import Pipeline
from runner.datasets.planned import Options, Planned, SourceBuilder
from runner.datasets.prefetching import Prefetcher
from runner.datasets.reading import Survey, merged, require_batch
from runner.datasets.target_plan import TargetPlan, is_plain
from runner.errors import ConfigError, DataError
from runner.utils.digests import digest_of

MOST_BATCHES = 100_000
"""A pipeline of unknown length that is any longer is taken not to end."""
_SAMPLED_EXAMPLES, _SAMPLED_BYTES = 2048, 1 << 26
_NEVER_ENDS = (
    "The training data never ends. Say how many steps make an epoch, with data.steps_per_epoch=N, "
    "or how long to train, with train.steps=N."
)


@dataclass(frozen=True)
class _Lengths:
    epoch: int
    """In steps."""
    one_pass: int | None
    """None if the pipeline never ends, or has not been read to its end."""


@dataclass
class LiveSource(Planned):
    spec: Spec
    digest: str
    pipelines: Mapping[Split, Pipeline]
    sizes: Mapping[Split, int]
    lengths: _Lengths
    convert: Callable[[Split, Batch], Batch]
    reader: ThreadPoolExecutor
    """One thread runs all of the user's Python, which may draw from `np.random`, in turn."""

    def size(self, split: Split) -> int:
        return self.sizes.get(split, 0)

    def steps_per_epoch(self, batch_size: int) -> int:
        return self.lengths.epoch

    def stream(self, *, step: int, batch_size: int, seed: int) -> Stream:
        batches = self._training(step, batch_size, seed)
        return Prefetcher(batches, has_varying_shapes=self.has_varying_shapes, reader=self.reader)

    def batches(self, split: Split, batch_size: int) -> Iterator[Batch]:
        if split not in self.pipelines:
            return
        batches, start = self.pipelines[split].fixed(batch_size), 0
        if split == "train":
            batches = itertools.islice(batches, self.lengths.one_pass or self.lengths.epoch)
        while batch := self.reader.submit(next, batches, {}).result():
            batch = self.convert(split, batch)
            batch["index"] = np.arange(start, start + row_count(batch))
            start += row_count(batch)
            for first in range(0, row_count(batch), batch_size):
                yield {key: array[first : first + batch_size] for key, array in batch.items()}

    def _training(self, step: int, rows: int, seed: int) -> Iterator[Batch]:
        """A resume reads its pass again up to its step, since each draw follows the one before."""
        pipeline, length = self.pipelines["train"], self.lengths.one_pass
        if pipeline.never_restarts or pipeline.look_ahead:
            first, done, length = 0, 0, None
        else:
            first, done = divmod(step, length) if length else (0, step)
        passes = (self._pass(seed, number, rows, length) for number in itertools.count(first))
        batches = itertools.islice(itertools.chain.from_iterable(passes), done, None)
        for position, batch in enumerate(batches, step):
            batch, start = self.convert("train", batch), position % self.lengths.epoch * rows
            yield batch | {"index": np.arange(start, start + row_count(batch))}

    def _pass(self, seed: int, number: int, rows: int, length: int | None) -> Iterator[Batch]:
        """Exactly `length` batches, even after a random filter, or a step would have no place."""
        count = 0
        for attempt in itertools.count():
            before, batches = count, self.pipelines["train"].batches(seed + attempt, number, rows)
            for batch in itertools.islice(batches, length and length - count):
                count += 1
                yield batch
            if count == before:
                raise DataError("The training data has become empty. Restore it, and resume.")
            if length in (None, count):
                return


def live_source(
    pipelines: Mapping[Split, Pipeline], context: Context, options: Options, stated: int | None
) -> LiveSource:
    """`stated` is `data.steps_per_epoch`."""
    surveys: dict[Split, Survey] = {
        split: _held_out(split, pipeline, context.batch_size)
        for split, pipeline in pipelines.items()
        if split != "train"
    }
    sizes = {split: survey.examples for split, survey in surveys.items()}
    lengths, inexact, own_size = _Lengths(1, 1), [], None
    if train := pipelines.get("train"):
        sample = _sample(train, context.batch_size)
        lengths = _lengths(train, context, stated)
        own_size = sample.largest_batch if train.is_batched else None
        rows = own_size or context.batch_size
        is_whole = sample.batches == lengths.one_pass
        sizes["train"] = sample.examples if is_whole else (lengths.one_pass or lengths.epoch) * rows
        inexact = list(train.inexact) or _why_inexact(train, sample, context.batch_size)
        surveys = {"train": sample, **surveys}
    found = _fields(surveys)
    digest = _digest(pipelines, surveys, found, lengths, is_repeatable=not inexact)

    raw, learned = None, np.arange(0)
    if is_plain(found):
        only = {"targets": found["targets"]}
        parts = {
            split: made_alike(split, {"targets": np.concatenate(survey.targets)}, only)["targets"]
            for split, survey in surveys.items()
            if survey.targets
        }
        raw, learned = np.concatenate([*parts.values()]), np.arange(len(parts.get("train", ())))
    first_targets = TargetPlan.of(raw, context, found, is_sample=True)
    reader = ThreadPoolExecutor(1, "trialrun-data")

    def new_source(spec: Spec, inputs: InputPlan, targets: TargetPlan) -> LiveSource:
        def convert(split: Split, batch: Batch) -> Batch:
            batch = _fitted(split, batch, found)
            return inputs(batch) | targets.batch(batch)

        source = LiveSource(spec, digest, pipelines, sizes, lengths, convert, reader)
        is_fixed = not any(None in field.shape for field in found.values())
        source.has_varying_shapes = not (is_fixed and train and train.has_full_batches)
        source.batch_size, source.inexact = own_size, inexact
        if train:
            source.notes = [*train.notes]
            others = (f"{source.size(split):,} {split}" for split in SPLITS[1:])
            source.sizes_note = ", ".join([f"{lengths.epoch:,} batches of train", *others])
        return source

    pins = {"live": True, "lengths": [lengths.epoch, lengths.one_pass]}
    return SourceBuilder(
        new_source,
        partial(InputPlan.of, found, context, options.scale),
        first_targets,
        learned,
        context,
        replace(options, pins={**options.pins, **pins}),
    ).build()


def _sample(pipeline: Pipeline, rows: int) -> Survey:
    survey, limit = Survey(), pipeline.look_ahead or pipeline.length
    for _ in survey.over("train", pipeline, itertools.islice(pipeline.batches(0, 0, rows), limit)):
        is_enough = survey.examples >= _SAMPLED_EXAMPLES or survey.size >= _SAMPLED_BYTES
        if is_enough and survey.batches > 1:
            break
    return survey


def _held_out(split: Split, pipeline: Pipeline, rows: int) -> Survey:
    survey = Survey()
    if not pipeline.is_endless:
        for _ in survey.over(split, pipeline, pipeline.fixed(rows)):
            if survey.batches == pipeline.look_ahead:
                raise ConfigError(
                    f"The {split} generator can be read only once. Give its function."
                )
            if pipeline.length is None and survey.batches > MOST_BATCHES:
                break
        else:
            return survey
    raise ConfigError(
        f"The {split} data never ends. Leave out repeat(), or end it with take(N) or "
        "itertools.islice."
    )


def _lengths(pipeline: Pipeline, context: Context, stated: int | None) -> _Lengths:
    if pinned := context.pinned.get("lengths"):
        return _Lengths(pinned[0], pipeline.length or pinned[1])
    length = pipeline.length
    if length is None and not (pipeline.is_endless or stated or pipeline.look_ahead):
        batches = itertools.islice(pipeline.fixed(context.batch_size), most_batches(context) + 1)
        length = sum(1 for _ in Survey().over("train", pipeline, batches))
        length = length if length <= most_batches(context) else None
    if not (epoch := stated or length or context.steps):
        raise ConfigError(_NEVER_ENDS)
    return _Lengths(epoch, length)


def most_batches(context: Context) -> int:
    """A run whose length is given in steps need not wait so long to learn that data is endless."""
    return MOST_BATCHES // 10 if context.steps else MOST_BATCHES


def _why_inexact(pipeline: Pipeline, sample: Survey, rows: int) -> list[str]:
    again = next(pipeline.batches(0, 0, rows))
    if digest_of(*again.values()) == digest_of(*sample.first.values()):
        return []
    return [
        "the training data draws random numbers that cannot be seeded for each epoch, as from a "
        "generator object of its own (np.random's functions, tf.random and Keras layers can be)"
    ]


def _fields(surveys: Mapping[Split, Survey]) -> dict[str, Field]:
    fields = next(iter(surveys.values())).fields
    for split, survey in surveys.items():
        weights = {key: each for key, each in survey.fields.items() if key.startswith("weights")}
        fields = merged(split, fields | (weights | fields), survey.fields)
    for split, survey in surveys.items():
        _fitted(split, survey.first, fields)
    return fields


def _fitted(split: Split, batch: Batch, fields: Mapping[str, Field]) -> Batch:
    require_batch(split, batch)
    batch = made_alike(split, batch, fields)
    for key, (shape, dtype) in fields.items():
        array, sizes = batch[key], batch[key].shape[1:]
        if len(sizes) != len(shape) or any(
            a not in (None, b) for a, b in zip(shape, sizes, strict=True)
        ):
            raise DataError(
                f"The {describe(key)} had the shape {shape} at first, and {sizes} in a {split} "
                "batch. Declare a size that varies as None, in tf.data.Dataset.from_generator."
            )
        if dtype != "string" and array.dtype != dtype:
            if not np.can_cast(array.dtype, dtype, "same_kind"):
                raise DataError(
                    f"The {describe(key)} were {dtype} at first, and {array.dtype} in a {split} "
                    "batch. Cast them alike."
                )
            batch[key] = array.astype(dtype)
    return batch


def _digest(
    pipelines: Mapping[Split, Pipeline],
    surveys: Mapping[Split, Survey],
    fields: Mapping[str, Field],
    lengths: _Lengths,
    *,
    is_repeatable: bool,
) -> str:
    """Reading it all would take an epoch, so it covers the shapes, the lengths and a sample."""
    covered: list[Any] = [sorted(fields.items()), lengths.one_pass]
    for split, pipeline in pipelines.items():
        first = surveys[split].first.values()
        is_sampled = pipeline.checksum is None and is_repeatable
        is_sampled &= split == "train" or not pipeline.runs_python
        covered.append(digest_of(*first) if is_sampled else pipeline.checksum)
    return hashlib.sha256(repr(covered).encode()).hexdigest()
