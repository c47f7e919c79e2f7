"""Refusing to score a run on examples that its warm start or its teacher has trained on."""

from contextlib import suppress

import numpy as np

from runner.artifacts.references import InRun, locate_weights
from runner.config.overrides import spell
from runner.config.settings import Settings, Target
from runner.core.source import SPLITS, Array, Source, Split, source_extras
from runner.datasets.splits import Splitting
from runner.errors import ConfigError, TrialrunError
from runner.factory.parts import context_of, open_source
from runner.store import migrate
from runner.store.folder import ENSEMBLE, MODEL, Folder
from runner.store.members import read_members
from runner.usercode.user_code import is_ours

_SPLIT_KEYS = (*Splitting.__annotations__, "group", "time", "val_path", "test_path")


def require_unseen(settings: Settings, source: Source) -> None:
    """Only a run has a record of its split, so weights from a file are taken on trust."""
    ours = source_extras(source).split_codes
    refs = {
        "train.init_from": settings.train.init_from,
        "distill.teacher": settings.distill.teacher,
    }
    for key in filter(refs.get, refs):
        if ours is not None and isinstance(run := locate_weights(settings, key), InRun):
            _require_held_out(key, run.folder, settings, ours)


def _require_held_out(key: str, run: Folder, settings: Settings, ours: Array) -> None:
    other = run.config().settings
    if other.data.target != settings.data.target or (theirs := _split_codes(run, other)) is None:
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
    if not seen or not (
        _origin(other.data) == _origin(settings.data) or _is_copy(other, settings, theirs)
    ):
        return
    words = [
        f"data.{one}={spell(before.get(one))}"
        for one in _SPLIT_KEYS
        if before.get(one) != now.get(one)
    ]
    fix = (
        f"Split as it did, with {' '.join(words)}"
        if words
        else "Its data or its target was another"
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
