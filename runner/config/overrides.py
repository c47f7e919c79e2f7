"""Reading and writing `key=value` words in Hydra's grammar."""

import itertools
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from runner.config.dimensions import Choice, from_hydra, make_parser
from runner.config.marks import Mark
from runner.config.settings import keys_with
from runner.config.tree import ABSENT, DEEPEST_NESTING
from runner.errors import ConfigError

_WORD = re.compile(r"(?P<prefix>~|\+{0,2})(?P<key>[^=]+)(?:=(?P<value>.*))?", re.DOTALL)
_DEPTH_CHANGE = dict.fromkeys("[{(", 1) | dict.fromkeys("]})", -1)
_PLAIN_KEY = re.compile(r"[\w./@-]+")
# By its name alone, so that it holds for the arguments of a user's own functions too.
# A script's settings have types instead: its `drop_path` is a rate.
_PATH_LIKE_KEY = re.compile(r"(?!script\.).*[._]path")
_BARE_TEXT = re.compile(r"(?!(null|true|false|inf|nan)$)[a-z_/][\w./-]*", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True)
class Override:
    key: str
    value: Any
    prefix: str = ""
    """`+` adds a key, `++` adds or changes it, and `~` removes it."""
    typed: str | None = None

    def __str__(self) -> str:
        if self.typed:
            return self.typed
        if self.prefix == "~":
            return f"~{self.key}"
        return f"{self.prefix}{self.key}={spell(self.value)}"


def parse_overrides(words: Iterable[str], *, sweeping: bool = False) -> list[Override]:
    """Parse command-line words. With `sweeping`, a value may be a `Swept` set of values."""
    return [_parse(word, sweeping) for word in words]


def _parse(word: str, sweeping: bool) -> Override:
    match = _WORD.fullmatch(word)
    if (
        not match
        or not _is_key(match["key"])
        or (match["value"] is None and match["prefix"] != "~")
    ):
        raise ConfigError(f"{word} is not an override. Write KEY=VALUE, such as train.epochs=10.")
    prefix, key, text = match.groups()
    if prefix == "~":
        return Override(key, None, prefix, word)
    if _is_literal_text(key, text):
        is_several = sweeping and _is_text_or_list(key) and "," in text
        several = [None if item == "null" else item for item in text.split(",")]
        return Override(key, Choice(several) if is_several else text, prefix, word)
    steps = (_DEPTH_CHANGE.get(character, 0) for character in text)
    if max(itertools.accumulate(steps, initial=key.count("."))) > DEEPEST_NESTING:
        raise ConfigError(f"{key:.100} is nested more than {DEEPEST_NESTING} deep, the limit.")
    try:
        parsed = make_parser().parse_override(f"key={text}")
    except HydraException:
        if _is_text_or_list(key) and text.startswith("[") and not set(text) & set("'\""):
            return Override(key, [item.strip() for item in text[1:-1].split(",")], prefix, word)
        raise ConfigError(
            f"Hydra cannot read the value in {word}. If it is text, quote it so that the quotes "
            f"get past the shell: {for_the_shell(f'{key}={_quote(text)}')}"
        ) from None
    if not parsed.is_sweep_override():
        return Override(key, parsed.value(), prefix, word)
    if not sweeping:
        raise ConfigError(
            f"{word} gives several values. To sweep over them, start a sweep with -m. For a list, "
            f"write {shlex.quote(f'{key}=[{text}]')}."
        )
    return Override(key, from_hydra(parsed, word), prefix, word)


def _is_key(key: str) -> bool:
    """A tag, a column or a class in an open mapping may have any name."""
    is_named = key.startswith(tuple(f"{mapping}." for mapping in keys_with(Mark.OPEN_MAPPING)))
    return is_named or bool(_PLAIN_KEY.fullmatch(key))


def _is_literal_text(key: str, text: str) -> bool:
    """Names and paths are text as typed, which Hydra would read as numbers or refuse."""
    may_be_list = _is_text_or_list(key)
    is_list = may_be_list and text.startswith("[") and text.endswith("]")
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return (may_be_list or _is_text(key)) and not (is_list or is_quoted or text == "null")


def _is_text(key: str) -> bool:
    return any(
        key.startswith(f"{marked}.") if marked in keys_with(Mark.OPEN_MAPPING) else key == marked
        for marked in keys_with(Mark.TEXT)
    )


def _is_text_or_list(key: str) -> bool:
    return key in keys_with(Mark.TEXT_OR_LIST) or bool(_PATH_LIKE_KEY.fullmatch(key))


def _quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def for_the_shell(word: str) -> str:
    """Double quotes read better around Hydra's single ones, where the shell expands nothing."""
    is_safe_in_double_quotes = "'" in word and not set(word) & set('"$`\\!')
    return f'"{word}"' if is_safe_in_double_quotes else shlex.quote(word)


def spell(value: Any) -> str:
    """A value as it would be typed."""
    if value is ABSENT:
        return "(not set)"
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str | Path):
        value = str(value)
        is_bare = _BARE_TEXT.fullmatch(value)
        return value if is_bare else _quote(value)
    if isinstance(value, list | tuple):
        return f"[{','.join(map(spell, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{spell(item)}' for key, item in value.items())}}}"
    return str(value)


def plain(value: Any) -> str:
    """A value for reading rather than typing: text has no quotes."""
    return value if isinstance(value, str) else spell(value)


def key_of(word: str) -> str:
    return word.partition("=")[0].lstrip("+~")


def merged_words(earlier: Sequence[str], later: Sequence[str]) -> list[str]:
    """Both lists of overrides as one, with only the last word on each key."""
    return list({key_of(word): word for word in (*earlier, *later)}.values())
