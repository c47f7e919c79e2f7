"""Failures that the user can fix. Each has an exit code and is shown without a traceback."""

import difflib
from collections.abc import Iterable, Mapping
from enum import StrEnum


class ReasonCode(StrEnum):
    """Why a run ended, where its sweep acts on that. It is stored beside the words."""

    DATA_CHANGED = "data_changed"
    """The data differs from the pinned digest, or can no longer be read."""
    DISK_FULL = "disk_full"
    NOT_PROMOTED = "not_promoted"
    """It stopped at a rung, from which ASHA may yet promote it."""
    NO_OBJECTIVE = "no_objective"
    """A script ended without the metric that it is to be ranked by."""


class TrialrunError(Exception):
    """A failure whose message names the cause and the fix."""

    exit_code = 1

    def __init__(self, *problems: object, reason_code: ReasonCode | None = None) -> None:
        super().__init__(*problems)
        self.reason_code = reason_code

    @property
    def problems(self) -> tuple[str, ...]:
        return tuple(map(str, self.args))

    def __str__(self) -> str:
        heading = [f"{len(self.args)} problems:"] if len(self.args) > 1 else []
        return "\n  - ".join([*heading, *self.problems])


class ConfigError(TrialrunError):
    """A bad setting or path."""

    exit_code = 2


class DataError(TrialrunError):
    """Data that is corrupt, empty or too small."""

    exit_code = 3


class WeightsError(TrialrunError):
    """Weights or a checkpoint that do not fit the model."""

    exit_code = 4


class TemporaryError(TrialrunError):
    """A failure that may pass, so that the same command is worth repeating."""

    exit_code = 75


def did_you_mean(word: str, known: Iterable[str], prefix: str = "", otherwise: str = "") -> str:
    """A sentence that offers the nearest of the `known` words, or else lists them."""
    known = sorted(known)
    if nearest := difflib.get_close_matches(word, known, n=1):
        return f"Did you mean {prefix}{nearest[0]}?"
    return otherwise or (f"Choose from: {', '.join(known)}." if known else "")


def describe_data(target: str, arguments: Mapping[str, object]) -> str:
    """The paths among the `data` settings, or else the function that gives the data."""
    paths = [str(value) for key, value in arguments.items() if key.endswith("path") and value]
    return ", ".join(paths) or target


def raise_all(problems: Iterable[str], kind: type[TrialrunError] = ConfigError) -> None:
    """Raise one error that lists every distinct problem, if there are any."""
    if distinct := dict.fromkeys(problems):
        raise kind(*distinct)
