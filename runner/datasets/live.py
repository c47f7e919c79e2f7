"""A source that streams a user's pipelines while training, with fresh draws in each epoch."""

import hashlib
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from runner.core.batch import row_count
from runner.core.source import SPLITS, Array, Batch, Context, Split, Stream
from runner.core.spec import GIVEN, Field, Spec
from runner.datasets.forms import describe, made_alike
from runner.datasets.input_plan import InputPlan
from runner.datasets.pipelines import MOST_BATCHES, OneShot, Pipeline
from runner.datasets.planned import Options, Planned, SourceBuilder
from runner.datasets.prefetching import Prefetcher
from runner.datasets.reading import Survey, merged, require_batch
from runner.datasets.target_plan import TargetPlan, is_plain
from runner.errors import ConfigError, DataError
from runner.utils.digests import digest_of

_SAMPLED_EXAMPLES, _SAMPLED_BYTES = 2048, 1 << 26
_MOST_BYTES_WORTH_READING = 1 << 30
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
    codes: Array | None = None
    """The split of each batch, if the splits were drawn."""
    _epoch: int = 0

    @property
    def split_codes(self) -> Array | None:
        return self.codes

    def set_step(self, step: int) -> None:
        self._epoch = max(0, step - 1) // self.lengths.epoch

    def size(self, split: Split) -> int:
        return self.sizes.get(split, 0)

    def steps_per_epoch(self, batch_size: int) -> int:
        return self.lengths.epoch

    def stream(self, *, step: int, batch_size: int, seed: int) -> Stream:
        batches = self._training(step, batch_size, seed)
        epoch, train = self.lengths.epoch, self.pipelines["train"]

        def room(taken: int) -> int:
            """A callback may change the data between epochs, or a variable of it at any step."""
            if train.is_self_contained:
                return sys.maxsize
            return -(step + taken) % epoch if train.may_read_ahead else 0

        return Prefetcher(
            batches, has_varying_shapes=self.has_varying_shapes, reader=self.reader, room=room
        )

    def batches(self, split: Split, batch_size: int) -> Iterator[Batch]:
        if split not in self.pipelines:
            return
        number, start = self._epoch if split == "val" else 0, 0
        pipeline = self.pipelines[split]
        batches = pipeline.held_out(number, batch_size)
        if split == "train":
            batches = itertools.islice(batches, self.lengths.one_pass or self.lengths.epoch)
        while batch := self.reader.submit(next, batches, {}).result():
            batch = self.convert(split, batch)
            batch["index"] = np.arange(start, start + row_count(batch))
            start += row_count(batch)
            if self.spec.target == GIVEN:  # A loss of the model's own may compare a batch's rows.
                yield batch
                continue
            for first in range(0, row_count(batch), batch_size):
                yield {key: array[first : first + batch_size] for key, array in batch.items()}

    def _training(self, step: int, rows: int, seed: int) -> Iterator[Batch]:
        """A resume reads its pass again up to its step, since each draw follows the one before."""
        pipeline, length = self.pipelines["train"], self.lengths.one_pass
        if pipeline.never_restarts or isinstance(pipeline, OneShot):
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
    pipelines: Mapping[Split, Pipeline],
    context: Context,
    options: Options,
    stated: int | None,
    codes: Array | None = None,
) -> LiveSource:
    """`stated` is `data.steps_per_epoch`, and `codes` are the source's `split_codes`."""
    surveys: dict[Split, Survey] = {
        split: _held_out(split, pipeline, context.batch_size, is_sample=options.is_fit)
        for split, pipeline in pipelines.items()
        if split != "train"
    }
    sizes = {
        split: survey.examples * (pipelines[split].length or survey.batches) // survey.batches
        if survey.contents is None
        else survey.examples
        for split, survey in surveys.items()
    }
    lengths, own_size, pins = _Lengths(1, 1), None, dict(options.pins)
    if train := pipelines.get("train"):
        sample, lengths = _survey_training(train, context, stated, is_sample=options.is_fit)
        own_size = (options.batch_size or sample.largest_batch) if train.is_batched else None
        rows = own_size or context.batch_size
        is_whole = sample.batches == lengths.one_pass
        sizes["train"] = sample.examples if is_whole else (lengths.one_pass or lengths.epoch) * rows
        surveys = {"train": sample, **surveys}
    reasons = {
        split: _why_inexact(split, pipeline, surveys[split], context.batch_size)
        for split, pipeline in pipelines.items()
    }
    inexact = list(dict.fromkeys(itertools.chain(reasons.get("train", ()), reasons.get("val", ()))))
    if train and not inexact:  # A resume is inexact if this differs, as for files listed at random.
        pins["first_batch"] = digest_of(*surveys["train"].first.values())[:16]
    found = _fields(surveys)
    covered = [_digested(pipelines[split], surveys[split], reasons[split]) for split in pipelines]
    if not all(isinstance(part, int) for part in covered):
        pins["is_sampled"] = True  # The run then keeps track of the folders that the code names.
    if options.is_fit:
        covered += [_sample_digest(pipelines[one], surveys[one], reasons[one]) for one in pipelines]
    digest = hashlib.sha256(repr([sorted(found.items()), lengths.one_pass, covered]).encode())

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

        source = LiveSource(
            spec, digest.hexdigest(), pipelines, sizes, lengths, convert, reader, codes
        )
        is_fixed = not any(None in field.shape for field in found.values())
        source.has_varying_shapes = not (is_fixed and train and train.has_full_batches)
        source.only_rows_vary = is_fixed
        source.batch_size, source.inexact = own_size, inexact
        if train:
            source.notes = [*train.notes]
            others = (
                f"{pipelines[split].length:,} batches of {split}"
                if split in surveys and surveys[split].contents is None
                else f"{source.size(split):,} {split}"
                for split in SPLITS[1:]
            )
            source.sizes_note = ", ".join([f"{lengths.epoch:,} batches of train", *others])
        return source

    pins |= {"lengths": [lengths.epoch, lengths.one_pass]}
    return SourceBuilder(
        new_source,
        partial(InputPlan.of, found, context, options.scale),
        first_targets,
        learned,
        context,
        replace(options, pins=pins),
    ).build()


def _survey_training(
    pipeline: Pipeline, context: Context, stated: int | None, *, is_sample: bool
) -> tuple[Survey, _Lengths]:
    """A sample of the first pass. It is all read to count it, or if its examples never change."""
    survey, pinned = Survey(), context.pinned.get("lengths")
    is_finite = bool(pinned[1]) if pinned else not (pipeline.is_endless or pipeline.look_ahead)
    may_read_all = is_finite and not stated
    must_count = may_read_all and pipeline.length is None and not (pinned and pipeline.is_random)

    def is_enough() -> bool:
        if must_count:
            return not pinned and survey.batches > most_batches(context)
        is_small = survey.expected_size(pipeline) <= _MOST_BYTES_WORTH_READING
        if may_read_all and is_small and not (pipeline.is_random or is_sample):
            return False
        if is_sample and survey.batches == stated:  # The next batch would end its first epoch.
            return True
        return _has_sample(survey) or survey.batches == pipeline.look_ahead

    rows = context.batch_size
    one_pass = (
        pipeline.held_out(0, rows) if pipeline.never_restarts else pipeline.batches(0, 0, rows)
    )
    survey.take_in("train", pipeline, one_pass, is_enough)
    length = pipeline.length
    if pinned:
        return survey, _Lengths(pinned[0], length or pinned[1])
    if must_count and survey.contents is not None:
        length = survey.batches
    if not (epoch := stated or length or context.steps):
        raise ConfigError(_NEVER_ENDS)
    return survey, _Lengths(epoch, length)


def _has_sample(survey: Survey) -> bool:
    is_large = survey.examples >= _SAMPLED_EXAMPLES or survey.size >= _SAMPLED_BYTES
    return is_large and survey.batches > 1


def _held_out(split: Split, pipeline: Pipeline, rows: int, *, is_sample: bool) -> Survey:
    """All of it, unless a sample will do and its length is known."""
    survey, is_sample = Survey(), is_sample and pipeline.length is not None

    def is_enough() -> bool:
        if is_sample:
            return _has_sample(survey)
        if survey.batches == pipeline.look_ahead:
            raise ConfigError(f"The {split} generator can be read only once. Give its function.")
        return pipeline.length is None and survey.batches > MOST_BATCHES

    if not pipeline.is_endless:
        survey.take_in(split, pipeline, pipeline.held_out(0, rows), is_enough)
    if survey.contents is None and not is_sample:
        raise ConfigError(
            f"The {split} data never ends. Leave out repeat(), or end it with take(N) or "
            "itertools.islice."
        )
    return survey


def most_batches(context: Context) -> int:
    """A run whose length is given in steps need not wait so long to learn that data is endless."""
    return MOST_BATCHES // 10 if context.steps else MOST_BATCHES


def _why_inexact(split: Split, pipeline: Pipeline, survey: Survey, rows: int) -> list[str]:
    if pipeline.inexact or pipeline.is_fixed:
        return list(pipeline.inexact)
    again = next(pipeline.batches(0, 0, rows) if split == "train" else pipeline.held_out(0, rows))
    if digest_of(*again.values()) == digest_of(*survey.first.values()):
        return []
    return [
        f"the {split} data draws random numbers that cannot be seeded for each epoch, as from a "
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


def _sample_digest(pipeline: Pipeline, survey: Survey, inexact: list[str]) -> int | None:
    """Of all the examples that were read, if every process reads the same ones."""
    is_repeatable = pipeline.has_repeatable_examples and pipeline.has_repeatable_order
    return survey.hashes if is_repeatable and not inexact else None


def _digested(pipeline: Pipeline, survey: Survey, inexact: list[str]) -> object:
    """As much of a split as is the same in every process: all its examples, or a sample."""
    if pipeline.is_random or not pipeline.has_repeatable_examples:
        return pipeline.checksum
    if survey.contents is not None and (pipeline.is_fixed or not inexact):
        return survey.contents
    if pipeline.has_repeatable_order and not inexact:
        return pipeline.checksum, digest_of(*survey.first.values())
    return pipeline.checksum
