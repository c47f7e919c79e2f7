"""Giving values to the flags of argparse and Abseil, whichever words the script has them parse."""

import argparse
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from absl import flags

from runner.scripts.settings import with_tuples


@contextmanager
def setting_flags(values: Mapping[str, Any]) -> Iterator[None]:
    parse_argparse: Any = argparse.ArgumentParser._parse_known_args
    parse_abseil = flags.FlagValues.__call__

    def for_argparse(parser: argparse.ArgumentParser, *words: Any, **more: Any) -> Any:
        actions = [action for action in parser._actions if action.dest in values]
        for action in actions:
            action.required = False
        for group in parser._mutually_exclusive_groups:
            group.required &= not any(action in actions for action in group._group_actions)
        parsed, rest = parse_argparse(parser, *words, **more)
        for action in actions:
            setattr(parsed, action.dest, _as_parsed(action, values[action.dest]))
        return parsed, rest

    def for_abseil(defined: flags.FlagValues, *words: Any, **more: Any) -> Any:
        names = [name for name in values if name in defined]
        for name in names:  # First, so that a required flag counts as given.
            value = values[name]
            is_list = defined[name].flag_type().endswith("list of strings") and value
            defined[name]._set_default(list(map(str, value)) if is_list else value)
        rest = parse_abseil(defined, *words, **more)
        for name in names:
            defined[name].value = defined[name].default
        return rest

    with (
        patch.object(argparse.ArgumentParser, "_parse_known_args", for_argparse),
        patch.object(flags.FlagValues, "__call__", for_abseil),
    ):
        yield


def forget_abseil_flags(modules: set[str]) -> None:
    """Remove the flags that these modules defined, which a later run would define again."""
    for module in modules:
        for flag in flags.FLAGS.get_flags_for_module(module):
            for name in set(flags.FLAGS) & {flag.name, flag.short_name}:
                delattr(flags.FLAGS, name)


def _as_parsed(action: argparse.Action, value: Any) -> Any:
    """What the flag's own `type` makes of the value, had it been typed."""
    convert = action.type
    if value is None or not callable(convert) or convert in (int, float, bool, str):
        return with_tuples(value, action.default)
    if not isinstance(value, list):
        return convert(str(value))
    if action.nargs not in (None, "?") or isinstance(action, argparse._AppendAction):
        return [convert(str(item)) for item in value]
    if isinstance(action.default, str):
        return convert(",".join(map(str, value)))
    return with_tuples(value, action.default)
