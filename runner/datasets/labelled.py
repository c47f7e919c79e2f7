"""A source from arrays of inputs and targets, in memory or mapped from disk."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from runner.core.batch import select
from runner.core.source import Array, Batch, Context, ModelNeeds, Split, Stream
from runner.core.spec import Spec
from runner.datasets.arrays import ArraySource, BatchedStream, Joined
from runner.datasets.forms import describe, field_of, made_alike
from runner.datasets.input_plan import InputPlan
from runner.datasets.planned import Options, Planned, SourceBuilder
from runner.datasets.related import Inputs
from runner.datasets.splits import (
    Splitting,
    drawable_splits,
    drawing_only,
    is_split_open,
    split_examples,
    strata_of,
)
from runner.datasets.target_plan import TargetPlan, is_plain
from runner.datasets.windows import are_consecutive_windows
from runner.errors import ConfigError, DataError
from runner.utils.digests import chunks, digest_of


class Labelled(NamedTuple):
    arrays: Batch
    """By the keys of a batch."""
    groups: Array | None = None
    times: Array | None = None


class LabelledSource(Planned, ArraySource):
    pass


class _BatchedSource(LabelledSource):
    """The arrays of a call of `fit`, in the batches that it would make."""

    def stream(self, *, step: int, batch_size: int, seed: int) -> Stream:
        return BatchedStream(self, self.builder.options.batchings["train"], step, seed)

    def batches(self, split: Split, batch_size: int) -> Iterator[Batch]:
        batching = self.builder.options.batchings.get(split)
        return super().batches(split, batching.size if batching else batch_size)

    def steps_per_epoch(self, batch_size: int) -> int:
        return self.builder.options.epoch or super().steps_per_epoch(batch_size)


def from_arrays(
    parts: Mapping[Split, Labelled], context: Context, splitting: Splitting, options: Options
) -> LabelledSource:
    reopen = partial(from_arrays, parts, splitting=splitting, options=options)
    parts = context.parts(parts)
    for split, part in parts.items():
        require_valid(split, part)
    arrays = _with_same_keys({split: part.arrays for split, part in parts.items()})
    joined = {key: Joined([part[key] for part in arrays]) for key in arrays[0]}
    found = {key: field_of(np.empty((0, *each.shape), each.dtype)) for key, each in joined.items()}
    raw = np.concatenate(joined["targets"].parts) if is_plain(found) else None
    first_targets = TargetPlan.of(raw, context, found, options.classes)

    groups, times = (
        None if any(array is None for array in column) else np.concatenate(column)
        for column in list(zip(*parts.values(), strict=True))[1:]
    )
    sizes = {split: len(next(iter(part.arrays.values()))) for split, part in parts.items()}
    strata = None if first_targets.strata is None else strata_of(first_targets.strata)
    may_draw = drawable_splits(context, sizes)
    splitting = drawing_only(may_draw, splitting)
    is_open, is_ordered = is_split_open(sizes, splitting), context.pinned.get("windows")
    if is_ordered is None:
        first_input = next(iter(select(arrays[0], "inputs").values()))
        is_ordered = is_open and groups is None and times is None
        is_ordered = is_ordered and are_consecutive_windows(first_input)
    splits = split_examples(
        context,
        sizes,
        splitting,
        lambda: Inputs.of_arrays(select(joined, "inputs").values()) if is_open else Inputs(),
        first_targets.read if is_open else None,
        strata=strata,
        groups=groups,
        times=np.arange(sum(sizes.values())) if is_ordered else times,
    )
    rows = splits.rows
    digest = digest_of(*_digested_arrays(joined, first_targets, rows))

    @cache
    def moments() -> tuple[Array, Array]:
        return _moments(joined["inputs"], rows["train"])

    def plan_inputs(needs: ModelNeeds) -> InputPlan:
        if options.standardize and not context.spec:
            if found["inputs"].dtype == "string":
                raise ConfigError("data.standardize=true needs numbers as inputs. Leave it out.")
            return InputPlan.of(found, context, "auto", ModelNeeds()).standardized(*moments())
        return InputPlan.of(found, context, options.scale, needs)

    def new_source(spec: Spec, inputs: InputPlan, targets: TargetPlan) -> LabelledSource:
        def fetch(rows: Array) -> Batch:
            batch = inputs({key: joined[key][rows] for key in inputs.inputs})
            return batch | targets.at(joined, rows)

        source = (_BatchedSource if batching else LabelledSource)(spec, digest, rows, fetch)
        source.batch_size, source.short_every = own_size, short_every
        splits.report_in(source)
        return source

    own_size = min(options.batch_size or 0, len(rows["train"])) or None
    short_every = None
    if batching := options.batchings.get("train"):
        own_size = batching.size
        full, left = divmod(len(rows["train"]), own_size)
        short_every = full + 1 if full and left else None
    elif spare := -len(rows["train"]) % (own_size or context.batch_size):
        note = f"each epoch's last batch is filled up with {spare} of its first examples"
        options = replace(options, notes=[*options.notes, note])
    if is_ordered:
        note = "the examples are overlapping windows, so the last ones are held out"
        options = replace(options, notes=[*options.notes, note])
    options = replace(
        options,
        pins={**options.pins, "may_draw": may_draw, "windows": is_ordered},
        reopen=options.reopen or reopen,
    )
    builder = SourceBuilder(new_source, plan_inputs, first_targets, rows["train"], context, options)
    return builder.build()


def require_valid(split: Split, part: Labelled) -> None:
    first, inputs = next(iter(select(part.arrays, "inputs").items()), ("inputs", np.zeros(0)))
    if not inputs.ndim or not inputs.size:
        raise DataError(
            f"The {split} {describe(first)} have the shape {inputs.shape}, and no examples."
        )
    for key, values in (part.arrays | {"groups": part.groups, "times": part.times}).items():
        if values is not None and values.shape[:1] != inputs.shape[:1]:
            raise DataError(
                f"There are {len(inputs):,} {split} {describe(first)}, but {describe(key)} of "
                f"shape {values.shape}."
            )
    for values in select(part.arrays, "weights").values():
        if values.dtype == object or not (np.isfinite(values) & (values >= 0)).all():
            raise DataError(f"The {split} weights must be numbers of 0 or more.")
    for key, values in select(part.arrays, "inputs").items():
        if values.dtype.kind != "f":
            continue
        for start, chunk in chunks(values):
            if not (finite := np.isfinite(chunk).reshape(len(chunk), -1).all(1)).all():
                raise DataError(
                    f"Example {start + finite.argmin()} of the {split} {describe(key)} holds NaN "
                    "or infinity. Fix it. For a table with missing values, use data=csv."
                )


def _with_same_keys(parts: Mapping[Split, Batch]) -> list[Batch]:
    fields = {
        key: field_of(array) for part in reversed([*parts.values()]) for key, array in part.items()
    }
    fields = {key: fields[key] for key in (*next(iter(parts.values())), *fields)}
    alike = [made_alike(split, part, fields) for split, part in parts.items()]
    for split, part in zip(parts, alike, strict=True):
        for key, array in part.items():
            if array.shape[1:] != fields[key].shape:
                raise DataError(
                    f"The {split} {describe(key)} are {array.shape}, unlike the others' "
                    f"{alike[0][key].shape}. For lengths that vary, give padded batches."
                )
    return alike


def _digested_arrays(
    joined: Mapping[str, Joined], targets: TargetPlan, rows: Mapping[Split, Array]
) -> list[Array]:
    """What the digest covers. Stored runs hold digests of these very shapes, in this order."""

    def arrays(part: str) -> list[Array]:
        return [array for each in select(joined, part).values() for array in each.parts]

    inputs = list(map(_with_last_axis, arrays("inputs")))
    weights = [np.concatenate(each.parts) for each in select(joined, "weights").values()]
    read = [targets.read.values] if targets.read else arrays("targets")
    return [*inputs, *read, *rows.values(), *weights]


def _with_last_axis(inputs: Array) -> Array:
    lacks_it = inputs.ndim == 1 or (inputs.ndim == 3 and inputs.dtype == np.uint8)
    return inputs[..., None] if lacks_it else inputs


def _moments(inputs: Joined, train: Array) -> tuple[Array, Array]:
    """The mean and the spread along the last axis."""
    sums, count = np.zeros(()), 0
    for rows in np.array_split(train, 1 + len(train) // 1024):
        chunk = _with_last_axis(inputs[rows])
        flat = chunk.reshape(-1, chunk.shape[-1]).astype(np.float64)
        sums, count = sums + np.array([flat.sum(0), np.square(flat).sum(0)]), count + len(flat)
    mean = sums[0] / count
    spread = np.sqrt(np.maximum(sums[1] / count - mean**2, 0))
    return mean, np.where(spread > 1e-6 * np.abs(mean), spread, 1)
