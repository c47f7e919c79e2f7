"""Choosing among a home's runs, fast enough for thousands of them."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from runner.config.dimensions import Choice, Swept
from runner.config.objective import Objective, mode_of
from runner.config.overrides import Override, plain
from runner.config.resuming import FREE
from runner.config.tree import ABSENT, Tree, from_yaml, is_under, select
from runner.errors import ConfigError, DataError, did_you_mean
from runner.store.folder import CONFIG, Folder, SweepFolder
from runner.store.result import Result, SweepState
from runner.store.scores import score_of
from runner.utils.terminal import warn

Listed = Sequence[tuple[Folder, Result]]

_IN_THE_RESULT = ("id", "name", "status")
_TAGS = "tracking.tags"


def where(
    listed: Listed, conditions: Sequence[Override], read_tags: Callable[[Folder], Mapping[str, str]]
) -> Listed:
    """The runs that meet every condition. A condition with several values takes any of them.

    A key that is no setting is a tag. Only then are the tags read, which takes longer.
    """
    wanted = [(condition.key, _alternatives(condition)) for condition in conditions]
    keys, found = [key for key, _ in wanted], []
    for folder, result in listed:
        try:
            found.append((folder, result, _settings(folder, result, keys)))
        except DataError as error:
            warn(str(error))
    seen = {key for _, _, values in found for key in values if not is_under(key, _TAGS)}
    names = {key: re.sub(r"^(tracking\.)?tags\.", "", key) for key in keys if key not in seen}
    if names:
        for folder, _, values in found:
            seen.update(tags := read_tags(folder))
            values |= {key: tags.get(name, ABSENT) for key, name in names.items()}
    if found and (unknown := [key for key, name in names.items() if name not in seen]):
        hint = did_you_mean(unknown[0], seen, otherwise="show REF --json has a run's settings.")
        raise ConfigError(f"None of these runs has the setting or tag {unknown[0]}. {hint}")
    return [
        (folder, result)
        for folder, result, values in found
        if all(_is_among(values.get(key, ABSENT), allowed) for key, allowed in wanted)
    ]


def _alternatives(condition: Override) -> list[Any]:
    if isinstance(condition.value, Choice):
        return list(condition.value)
    if condition.prefix or isinstance(condition.value, Swept):
        raise ConfigError(f"--where takes KEY=VALUE or KEY=A,B, and not {condition}.")
    return [condition.value]


def _is_among(value: Any, allowed: list[Any]) -> bool:
    """By its text too, since a tag or a name may be a number on the command line."""
    return value is not ABSENT and (value in allowed or plain(value) in map(plain, allowed))


def _settings(folder: Folder, result: Result, keys: Sequence[str]) -> Tree:
    """A run's settings by dotted name. A sweep has those of its winner."""
    values: Tree = {key: getattr(result, key) for key in _IN_THE_RESULT}
    for key in set(keys) - values.keys():
        place = key if "." in key else f"choices.{key}"
        may_have_changed = is_under(place, *FREE)
        if may_have_changed and (value := _present_value(folder, place)) is not ABSENT:
            values[key] = value
    winner = result.winner if isinstance(result, SweepState) else None
    if not set(keys) <= values.keys():
        stored = _parameters(folder)
        # Only a trial knows the defaults of its model, and what that was compiled with.
        if winner and (trial := SweepFolder(folder.path).trial(winner.trial)).exists:
            stored |= _parameters(trial)
        values = stored | values
    return values | (winner.settings if winner else {})


def _parameters(folder: Folder) -> Tree:
    """These are JSON, which is read twenty times as fast as the config's YAML."""
    return dict(folder.provenance().parameters or folder.config().parameters())


def _present_value(folder: Folder, key: str) -> Any:
    """Parses only the setting's section of the config, which many runs have word for word."""
    section = re.escape(key.partition(".")[0])
    with folder.reading(CONFIG) as text:
        found = re.search(rf"\n{section}:.*\n(?: .*\n|\n)*", f"\n{text}")
        return select(_parsed(found[0]), key) if found else ABSENT


_parsed = lru_cache(256)(from_yaml)


def best_first(listed: Listed, metric: str) -> list[tuple[Folder, Result, float | None]]:
    """The runs with their scores. Those that have none come last."""
    scored = [(folder, result, score_of(folder, result, metric)) for folder, result in listed]
    if scored and all(score is None for _, _, score in scored):
        known = {name for _, result in listed for name in result.metrics}
        hint = did_you_mean(metric, known - {metric}, otherwise="show REF lists a run's metrics.")
        raise ConfigError(f"None of these runs has a value for {metric}. {hint}")
    modes = {result.objective.metric: result.objective.mode for _, result in listed}
    order = Objective(metric, modes.get(metric) or mode_of(metric) or "max")
    return sorted(scored, key=lambda row: order.cost(row[2]))
