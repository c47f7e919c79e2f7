"""Ranges around the values that settings have now, for `sweep.around` and the default space."""

import re
from typing import Any

from runner.config.dimensions import is_number
from runner.config.overrides import parse_overrides, spell
from runner.errors import ConfigError
from runner.sweep.space import Axis

_MAY_BE_ZERO = re.compile(r"drop|smooth", re.IGNORECASE)
_LEARNING_RATE = re.compile(r"([._]lr|learning_?rate)$", re.IGNORECASE)
_SCALES = (0.25, 0.5, 1, 2, 4)


def axis_around(key: str, value: Any, choices: list[Any] | None = None) -> Axis:
    """`choices` are the values that a script allows, if it lists them."""
    text = _choice(choices) if choices else _range_around(key, value)
    if text is None:
        raise ConfigError(
            f"{key} is {spell(value)}, which gives sweep.around nothing to go by. Leave it out "
            f"there, and type its values: {key}=A,B or '{key}=interval(LOW,HIGH)'."
        )
    (override,) = parse_overrides([f"{key}={text}"], sweeping=True)
    return Axis(key, override.value, text, "++")  # A compiled optimizer has settings of its own.


def _range_around(key: str, value: Any) -> str | None:
    if isinstance(value, bool):
        return "true,false"
    if value and isinstance(value, list) and all(type(item) is int and item > 0 for item in value):
        return _choice([[max(1, round(item * scale)) for item in value] for scale in _SCALES])
    if not is_number(value) or value < 0:
        return None
    if _MAY_BE_ZERO.search(key) and value < 1:
        return _interval(max(0, value - 0.3), min(value + 0.3, (1 + value) / 2))
    if value == 0:
        return None
    if isinstance(value, int) and not _LEARNING_RATE.search(key):
        factor = 4 if value > 8 else 2
        return f"tag(log,int(interval({max(1, value // factor)},{value * factor})))"
    if _LEARNING_RATE.search(key) or value < 0.05:
        return f"tag(log,{_interval(value / 10, value * 10)})"
    if 0.5 < value < 1:  # Such as a momentum, where what counts is the distance from 1.
        return _interval(max(value / 3, 1 - 3 * (1 - value)), 1 - (1 - value) / 3)
    high = min(value * 3, (1 + value) / 2) if value < 1 else value * 3
    return f"tag(log,{_interval(value / 3, high)})"


def _interval(low: float, high: float) -> str:
    # More digits near 1, or both bounds would round to it.
    digits = 8 if 0.99 < high < 1 else 3
    return f"interval({low:.{digits}g},{high:.{digits}g})"


def _choice(values: list[Any]) -> str:
    return f"choice({','.join(dict.fromkeys(map(spell, values)))})"
