"""A source from whatever a user's function returns, and the choice to copy it or to stream it."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypedDict

from runner.config.settings import Switch
from runner.core.constraints import Count
from runner.core.source import Batch, Context, Source, Split
from runner.datasets.forms import (
    TWO_PAIRS,
    arrays_of,
    by_split,
    column_names,
    is_pipeline,
    is_train_and_test,
)
from runner.datasets.labelled import Labelled, from_arrays, require_valid
from runner.datasets.live import live_source, most_batches
from runner.datasets.pipelines import GlobalDraws, Pipeline, pipeline_of
from runner.datasets.planned import Options
from runner.datasets.reading import EndlessError, NotCopiedError, copied, gives_other_examples
from runner.datasets.splits import Splitting, drawn_splits
from runner.errors import ConfigError, DataError

_MOST_BYTES_WORTH_COPYING = 1 << 30
_RANDOM = "its examples change from one epoch to the next"


class Reading(TypedDict, total=False):
    """The settings that say how a user's data is read."""

    live: Switch
    scale: Switch
    steps_per_epoch: Count | None


def as_source(
    given: Any,
    context: Context,
    splitting: Splitting,
    reading: Reading | None = None,
    call_again: Callable[[], Any] | None = None,
) -> Source:
    """`call_again` calls the function that returned `given`."""
    reading = reading or {}
    if isinstance(given, Source):
        if unused := [key for key, value in reading.items() if value not in ("auto", None)]:
            raise ConfigError(
                f"data.{unused[0]} does not apply to a trialrun.Source. Leave it out."
            )
        return given
    named = context.parts(by_split(given))
    names = column_names(next(iter(named.values())))
    are_pairs = is_train_and_test(given) and not any(map(is_pipeline, given))
    options = Options(
        reading.get("scale", "auto"),
        encoding={"names": names} if names else {},
        hint=TWO_PAIRS if are_pairs else None,
    )
    stated = reading.get("steps_per_epoch")
    if any(map(is_pipeline, named.values())) or reading.get("live") is True:

        def reopen(split: Split) -> Any:
            with GlobalDraws(splitting.get("split_seed", 0)).entered():
                return context.parts(by_split(call_again() if call_again else given))[split]

        pipelines = {
            split: pipeline_of(part, partial(reopen, split), context.batch_size)
            for split, part in named.items()
        }
        return _from_pipelines(named, pipelines, context, splitting, reading, options)
    if stated:
        raise ConfigError(
            "data.steps_per_epoch is for a live pipeline, and this data is arrays. Use train.steps "
            "and train.eval_every, or add data.live=true."
        )
    try:
        parts = {split: Labelled(arrays_of(part)) for split, part in named.items()}
        return _copied_source(parts, context, splitting, options)
    except DataError as error:
        if not are_pairs:
            raise
        raise DataError(f"{error} {TWO_PAIRS}") from error


def are_arrays(given: Any) -> bool:
    """Whether `as_source` leaves what it was given as it was, so that it can be used again."""
    return not (isinstance(given, Source) or any(map(is_pipeline, by_split(given).values())))


def _copied_source(
    parts: Mapping[Split, Labelled], context: Context, splitting: Splitting, options: Options
) -> Source:
    # Data that is only to be scored has been named the test split, which `from_arrays` does too.
    named: Mapping[Split, Labelled] = {"train": parts["test"]} if context.spec else parts
    return from_arrays(named, context, splitting, options)


def _from_pipelines(
    named: Mapping[Split, Any],
    pipelines: Mapping[Split, Pipeline],
    context: Context,
    splitting: Splitting,
    reading: Reading,
    options: Options,
) -> Source:
    asked, stated = reading.get("live", "auto"), reading.get("steps_per_epoch")
    if stated and asked is False:
        raise ConfigError("data.steps_per_epoch needs a live pipeline. Leave out data.live=false.")
    drawn = drawn_splits(named.keys(), splitting) if "train" in named else []
    train = pipelines.get("train")
    if train and context.steps and asked is not False and _is_generator(named["train"]):
        train.is_endless = True  # If it does end, it is started again.
    reason = _why_live(train, context, asked, stated, must_split=bool(drawn))
    if reason is None:
        is_settled = asked is False or context.pinned.get("live") is False
        try:
            copies = dict(_copies(named, pipelines, context, is_settled or bool(drawn)))
            is_random = bool(train and (train.is_random or _draws_in_python(train, copies)))
            if is_random and not (is_settled or drawn):
                raise NotCopiedError(_RANDOM)
        except NotCopiedError as error:
            if is_settled:
                raise ConfigError(
                    f"The data cannot be read once, since {error}. Leave out data.live=false."
                ) from error
            reason = str(error)
            if train and isinstance(error, EndlessError):
                train.is_endless = True
        else:
            options = _as_read_once(
                options, named, train, context, drawn, is_random and asked == "auto"
            )
            parts = {split: Labelled(arrays) for split, arrays in copies.items()}
            return _copied_source(parts, context, splitting, options)
    if splitting.get("folds"):
        raise ConfigError(
            f"data.folds needs data that can be split, and this is a live pipeline, since {reason}."
        )
    for split, part in named.items():
        if not is_pipeline(part):
            require_valid(split, Labelled(arrays_of(part)))
    return live_source(pipelines, context, _as_live(options, reason, drawn, train), stated)


def _why_live(
    train: Pipeline | None, context: Context, asked: Switch, stated: int | None, *, must_split: bool
) -> str | None:
    """The reason, if there is one before anything has been read."""
    if asked is True or (train and stated):
        return "data.live=true" if asked is True else "data.steps_per_epoch is set"
    if train is None or asked is False or context.pinned.get("live") is False:
        return None
    if train.is_endless:
        return str(EndlessError())
    if train.is_random and not must_split:
        return _RANDOM
    return context.pinned.get("why_live")


def _copies(
    named: Mapping[Split, Any], pipelines: Mapping[Split, Pipeline], context: Context, must: bool
) -> Iterator[tuple[Split, Batch]]:
    room = shutil.disk_usage(tempfile.gettempdir()).free // 2
    room = room if must else min(room, _MOST_BYTES_WORTH_COPYING)
    for split, pipeline in pipelines.items():
        if pipeline.is_endless:
            raise EndlessError if split == "train" else NotCopiedError(f"its {split} never ends")
        if not is_pipeline(named[split]):
            yield split, arrays_of(named[split])
        else:
            longest = None if pipeline.length is not None else most_batches(context)
            yield split, copied(split, pipeline, room, longest)


def _is_generator(part: Any) -> bool:
    return isinstance(part, Iterator) or callable(part)


def _draws_in_python(train: Pipeline, copies: Mapping[Split, Batch]) -> bool:
    may_draw = train.runs_python and not train.look_ahead
    return may_draw and gives_other_examples(train, copies["train"])


def _as_read_once(
    options: Options,
    named: Mapping[Split, Any],
    train: Pipeline | None,
    context: Context,
    drawn: list[Split],
    is_frozen: bool,
) -> Options:
    notes, warnings, own_size = [], [], None
    if train and is_pipeline(named["train"]):
        if train.is_batched and not context.is_batch_size_given:
            own_size = context.pinned.get("batch_size", train.largest_batch)
        size = "its own size" if own_size else "train.batch_size"
        notes.append(f"read once, and shuffled into batches of {size} (data.live=true streams it)")
    if is_frozen and drawn:
        settings = " ".join(f"data.{split}_fraction=0" for split in drawn)
        warnings.append(
            f"The training data is random, but it is read only once, so that {' and '.join(drawn)} "
            "can be split off it. Its augmentation is frozen after that pass. To make it live, "
            f"return those splits as well, in a dictionary, or set {settings} or data.live=true."
        )
    pins = {"live": False, "batch_size": own_size}
    return replace(options, notes=notes, warnings=warnings, pins=pins, batch_size=own_size)


def _as_live(options: Options, reason: str, drawn: list[Split], train: Pipeline | None) -> Options:
    batches = ", in its own batches" if train and train.is_batched else ""
    notes = [f"live{batches}, since {reason}"]
    warnings = []
    if "val" in drawn:
        warnings.append(
            "A live pipeline is never split, so there is no validation. Return "
            "{'train': ..., 'val': ...}, or set data.val_fraction=0 to do without."
        )
    elif drawn:
        notes.append("a live pipeline is never split, so there is no test")
    return replace(options, notes=notes, warnings=warnings, pins={"why_live": reason})
