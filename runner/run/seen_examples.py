"""Refusing to score a run on examples that its warm start or its teacher has trained on."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from runner.artifacts.references import InRun, locate_weights
from runner.config.overrides import spell
from runner.config.settings import Settings, Target
from runner.core.batch import select
from runner.core.source import SPLITS, Array, Source, Split, source_extras
from runner.datasets.splits import Splitting
from runner.errors import ConfigError, TrialrunError
from runner.factory.parts import context_of, open_source
from runner.store import migrate
from runner.store.folder import ENSEMBLE, MODEL, Folder
from runner.store.members import read_members
from runner.usercode.user_code import is_ours

_SPLIT_KEYS = (*Splitting.__annotations__, "group", "time", "val_path", "test_path")
# A warm start should not wait for a pass over all that its source was pretrained on.
_MOST_VALUES_TO_COMPARE = 1 << 28


def require_unseen(settings: Settings, source: Source) -> None:
    """Only a run has a record of its split, so weights from a file are taken on trust."""
    refs = {
        "train.init_from": settings.train.init_from,
        "distill.teacher": settings.distill.teacher,
    }
    for key in filter(refs.get, refs):
        if isinstance(run := locate_weights(settings, key), InRun):
            _require_held_out(key, run.folder, settings, source)


def _require_held_out(key: str, run: Folder, settings: Settings, source: Source) -> None:
    other, ours = run.config().settings, source_extras(source).split_codes
    if ours is None or other.data.target != settings.data.target:
        return
    if (theirs := _split_codes(run, other)) is None:
        return
    before, now = other.data.arguments, settings.data.arguments
    is_trained_on = theirs == SPLITS.index("train")
    if _is_ensemble_of_folds(run):  # It stores one member's split.
        before, is_trained_on = before | {"train_on_val": True}, theirs != SPLITS.index("test")
    # Rows that were added to a file come after those that both runs have.
    trained_on = ours[: len(theirs)][is_trained_on[: len(ours)]]
    drawn: list[Split] = [
        one for one in SPLITS[1:] if not settings.data.arguments.get(f"{one}_path")
    ]
    seen = np.isin(trained_on, list(map(SPLITS.index, drawn))).sum()
    is_same = _origin(other.data) == _origin(settings.data) or _is_copy(other, settings, theirs)
    if not is_same:
        seen = _count_shared(other, is_trained_on, settings, source)
    if not seen:
        return
    words = [
        f"data.{one}={spell(before.get(one))}"
        for one in _SPLIT_KEYS
        if before.get(one) != now.get(one)
    ]
    fix = (
        f"Split as it did, with {' '.join(words)}"
        if words and is_same
        else "Its data was not quite this data, so train without it"
    )
    raise ConfigError(
        f"{key}={run.ref} has trained on {seen:,} of the examples that this run holds out, so the "
        f"scores would be too good. {fix}. Or hold out new examples, with data.val_path and "
        f"data.test_path. If it has never seen these, name its file: {run.path / MODEL}"
    )


def _is_ensemble_of_folds(run: Folder) -> bool:
    members = read_members(run) if (run.path / ENSEMBLE).exists() else []
    return len({member.config.tree["data"].get("fold") for member in members}) > 1


def _split_codes(run: Folder, other: Settings) -> Array | None:
    if (stored := run.split_codes()) is not None:
        return stored
    with suppress(TrialrunError):  # Its data may be gone.
        source = open_source(other.data, context_of(other, other.pinned.data))
        return source_extras(source).split_codes
    return None


def _origin(data: Target) -> object:
    """The settings that say where the examples come from."""
    if is_ours(data.target) and data.arguments.get("path"):
        return data.arguments["path"]
    return {key: value for key, value in data.arguments.items() if key not in _SPLIT_KEYS}


def _is_copy(other: Settings, settings: Settings, codes: Array) -> bool:
    """Whether this run's files give the other run's examples, if read as it read its own."""
    if not (path := settings.data.arguments.get("path")):
        return False
    moved = Target(_target_=other.data.target, **other.data.arguments | {"path": path})
    with suppress(TrialrunError):  # They may have other columns.
        source = open_source(moved, context_of(other, other.pinned.data, codes))
        return migrate.is_same_data(other.pinned.data_digest, source)
    return False


def _count_shared(other: Settings, is_trained_on: Array, settings: Settings, source: Source) -> int:
    """How many held-out examples are in other files too, where that run has trained on them."""
    path, theirs = other.data.arguments.get("path"), list[int]()
    values = len(is_trained_on) * np.prod([size or 1 for size in source.spec.input_shape])
    if not (path and is_ours(other.data.target)) or values > _MOST_VALUES_TO_COMPARE:
        return 0
    unsplit = dict.fromkeys(settings.data.arguments.keys() & {"val_path", "test_path"})
    files = Target(_target_=other.data.target, **settings.data.arguments | unsplit | {"path": path})
    encoding = source_extras(source).encoding or {}
    context = replace(context_of(settings, None), spec=source.spec, encoding=encoding)
    with suppress(TrialrunError):  # They may be gone, or have other columns.
        theirs = list(_hash_inputs(open_source(files, context), "test"))
    if not (count := min(len(theirs), len(is_trained_on))):
        return 0
    hashes, is_trained_on = np.array(theirs[:count]), is_trained_on[:count]
    ours = [*_hash_inputs(source, "val"), *_hash_inputs(source, "test")]
    seen, by_chance = (np.isin(x, hashes[is_trained_on]) for x in (ours, hashes[~is_trained_on]))
    # In a table of a few categories, that run's own held-out rows recur as well.
    rate = (by_chance.sum() + 1) / (len(by_chance) + 1) if by_chance.any() else 0
    return int(seen.sum()) if seen.sum() > (2 * rate + 0.01) * len(ours) else 0


def _hash_inputs(source: Source, split: Split) -> Iterator[int]:
    for batch in source.batches(split, 256) if source.size(split) else ():
        for row in zip(*select(batch, "inputs").values(), strict=True):
            # A text is padded to the longest one in its batch.
            yield hash(tuple(np.asarray(part).tobytes().rstrip(b"\0") for part in row))
