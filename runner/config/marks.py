"""The properties that a setting can declare on its field in `settings.py`, and how to find them.

A mark goes in the field's `Annotated[...]`. A mark on a section covers every setting in it, except
for the marks that say how a value is read. A setting without marks gets the safe treatment: it
cannot change on resume, and a sweep builds and compiles a model for each of its values.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, get_args, get_origin

from pydantic import BaseModel


class Mark(Enum):
    RESUMABLE = auto()
    """It may change when a run or a sweep is resumed."""
    YIELDS_TO_USERS_CODE = auto()
    """Unless it is given, the user's model or data may supply it. `pinned.given` tells which."""

    OUTSIDE_GRAPH = auto()
    """The compiled training step never sees it, so trials that differ in it share one graph."""
    GRAPH_INPUT = auto()
    """It reaches the step as a tensor, so trials that differ in it share one graph."""
    OPTIONAL_GRAPH_INPUT = auto()
    """A graph input, except that a graph has no ops for it when it is zero or null."""

    TEXT = auto()
    """It is read exactly as typed, never as a number. On an open mapping: its values are."""
    TEXT_OR_LIST = auto()
    """It is read as typed, but `[a,b]` is a list, and in a sweep `a,b` is two values."""
    PATH = auto()
    """It is made absolute, so that a stored config means the same from any working folder."""
    OPEN_MAPPING = auto()
    """It takes keys that the YAML does not list, without a `+`."""
    NAMES_A_MODULE = auto()
    """A value of the form `MODULE:NAME` imports that module, so a fetched one needs `--trust`."""

    SWEEP_WIDE = auto()
    """It belongs to the sweep as a whole, and cannot be swept."""
    CHECKED_WITHOUT_BUILD = auto()
    """A sweep's preflight need not build a model to check its values."""
    AFFECTS_EVERY_CHECK = auto()
    """When it changes, a sweep's preflight checks all the other settings again."""


@dataclass(frozen=True)
class CheckedWith:
    """In a sweep's preflight, it is checked with this part of a run, and not with the model."""

    part: str


@dataclass(frozen=True)
class OtherUnit:
    """This sibling setting is the same length in another unit. Setting one clears the other."""

    name: str


@dataclass(frozen=True)
class Decides:
    """`pinned.<pin>` follows from it, so a rerun that changes it works that pin out again."""

    pin: str


@dataclass(frozen=True)
class NamesWeights:
    """It names other weights, and `pinned.<pin>` records which ones that meant at the start."""

    pin: str


@dataclass(frozen=True)
class Arguments:
    """This class declares the marks of the arguments that the group's options take."""

    declared_in: type


def declared_marks(section: type, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Each mark in a class of settings or below it, with the dotted key of its setting."""
    if issubclass(section, BaseModel):
        fields = {
            field.alias or name: (field.annotation, *field.metadata)
            for name, field in section.model_fields.items()
        }
    else:
        fields = {name: get_args(hint) for name, hint in section.__annotations__.items()}
    for name, (hint, *marks) in fields.items():
        key = prefix + name
        for mark in marks:
            yield key, mark
            if isinstance(mark, Arguments):
                yield from declared_marks(mark.declared_in, f"{key}.")
        for member in (hint, *get_args(hint)):
            if get_origin(member) is Annotated and Mark in map(type, get_args(member)):
                raise TypeError(f"{key} must be Annotated[X | None, mark], with the mark outside.")
            if isinstance(member, type) and issubclass(member, BaseModel):
                yield from declared_marks(member, f"{key}.")
