"""Types for settings. On a function's parameters they are checked before it is called."""

from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field


def _reject_booleans(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _as_text(value: object) -> object:
    return str(value) if isinstance(value, int | float) else value


_Whole = Annotated[int, BeforeValidator(_reject_booleans)]
_Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_reject_booleans)]

Count = Annotated[_Whole, Field(ge=1)]
CountOrZero = Annotated[_Whole, Field(ge=0)]
Seed = Annotated[_Whole, Field(ge=0, lt=2**32)]
Positive = Annotated[_Real, Field(gt=0)]
NonNegative = Annotated[_Real, Field(ge=0)]
Fraction = Annotated[_Real, Field(ge=0, lt=1)]
Factor = Annotated[_Real, Field(gt=0, le=1)]

Name = Annotated[str, BeforeValidator(_as_text)]
# Each of these may also be given as a single value.
Names = Annotated[list[Name], BeforeValidator(_as_list)]
Paths = Annotated[list[Path], BeforeValidator(_as_list), Field(min_length=1)]
Size = Annotated[list[Count], BeforeValidator(_as_list), Field(min_length=1, max_length=2)]
