"""The one redactor. Whatever is stored or printed passes through it."""

import itertools
import os
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

MASK = "***"

# A tokenizer's special tokens are settings, not secrets.
_SPECIAL = (
    *("pad", "padding", "unk", "unknown", "oov", "mask", "blank", "empty", "null", "missing"),
    *("bos", "sos", "start", "begin", "go", "eos", "eot", "eod", "end", "stop", "cls", "class"),
    *("sep", "separator", "split", "delimiter", "newline", "special", "reserved"),
    *("placeholder", "prefix", "suffix", "prompt", "first", "last", "per"),
)
_TOKEN = "".join(rf"(?<!(?<![a-z]){word}_)" for word in _SPECIAL) + "token"
_BRACKETED = re.compile(r"<[^<>]*>|\[[A-Z_]+\]")
_KEY = r"(?:api|access|secret|private)_?keys?"
_NAME = rf"(?:passwords?|passwd|secrets?|credentials?|authorization|{_KEY}|{_TOKEN})"
_SECRET_NAME = re.compile(rf"{_NAME}($|\.)", re.IGNORECASE)
_QUOTED = r"""(?:"[^"\n]*"|'[^'\n]*')"""
_BEFORE_A_VALUE = rf"""({_NAME}["']?(?: = |: ?|=))(?!["']?\$\{{)"""
# In a web address, digits and a slash after the colon are a port and a path.
_URL_PASSWORD = re.compile(r"((?!https?://[^\s/:]*:\d+/)\b[\w+]+://[^\s/:]*:)(?!\$\{)(\S+)(?=@)")
_IN_URLS = (
    _URL_PASSWORD,
    re.compile(r"(https?://)[^\s/:@]+(?=@[^\s@]*(?!\S))"),
    re.compile(r"([?&][\w-]*(?:sig|signature)=)[^\s&'\"]+", re.IGNORECASE),
)
_LITERAL = re.compile(_BEFORE_A_VALUE + _QUOTED, re.IGNORECASE)
_ASSIGNMENT = re.compile(
    _BEFORE_A_VALUE + rf"""(?:{_QUOTED}|(?:Bearer |Basic )?[^\s'"]+)""", re.IGNORECASE
)
_MEASUREMENT = re.compile(rf"{_TOKEN}\W+-?[\d.e+-]+\W*$", re.IGNORECASE)
_SHORTEST_SECRET = 6

_known_secrets: set[str] = set()


def redact(text: str, *, is_code: bool = False) -> str:
    """Mask credentials in URLs, and the values of `name=value` pairs whose name is a secret's.

    In code, only a quoted value can be one.
    """
    if "=" not in text and ":" not in text:
        return text
    for pattern in _IN_URLS:
        text = pattern.sub(rf"\1{MASK}", text)
    return (_LITERAL if is_code else _ASSIGNMENT).sub(
        lambda found: found[0] if _MEASUREMENT.match(found[0]) else found[1] + MASK, text
    )


@lru_cache(4096)
def redact_override(word: str) -> str:
    key, _, value = word.partition("=")
    is_secret = _is_secrets_name(key) and "${" not in value and redact(word) != word
    return f"{key}={MASK}" if is_secret else redact(word)


def redact_values(value: Any, key: str = "") -> Any:
    """A copy of nested settings without their secrets. References such as `${oc.env:…}` stay."""
    if isinstance(value, dict):
        return {name: redact_values(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_values(item, key) for item in value]
    if _is_secret(key, value):
        return MASK
    return redact(value) if isinstance(value, str) else value


def _is_secret(key: str, value: Any) -> bool:
    if value is None or isinstance(value, bool) or str(value).startswith("${"):
        return False
    is_from_a_vocabulary = not isinstance(value, str) or _BRACKETED.fullmatch(value)
    return _is_secrets_name(key) and not (is_from_a_vocabulary and key.lower().endswith("token"))


def is_masked(key: str, value: Any) -> bool:
    """Whether any part of a stored setting has the mask where a secret was."""
    if isinstance(value, dict):
        return any(is_masked(f"{key}.{name}", item) for name, item in value.items())
    if isinstance(value, list):
        return any(is_masked(key, item) for item in value)
    if not isinstance(value, str) or MASK not in value:
        return False
    # Earlier releases took more tokens for secrets. Elsewhere, three stars are just text.
    return _is_secrets_name(key) or "token" in key.lower() or bool(set(value) & set(":="))


def holds_credentials(text: str) -> bool:
    """Whether a file's text has a private key, or a password or the like that is not a number."""
    values = (found[0].removeprefix(found[1]).strip("'\",") for found in _ASSIGNMENT.finditer(text))
    return (
        "PRIVATE KEY" in text
        or bool(_URL_PASSWORD.search(text))
        or any(len(value) >= _SHORTEST_SECRET and not _is_word_id(value) for value in values)
    )


def _is_word_id(value: str) -> bool:
    return bool(_BRACKETED.fullmatch(value) or re.match(r"\d+[,}]", f"{value},"))


@lru_cache(4096)
def _is_secrets_name(key: str) -> bool:
    return bool(_SECRET_NAME.search(key))


def remember_secrets(settings: Any) -> None:
    """Note the secrets in resolved settings, so that they are known wherever they turn up."""
    _known_secrets.update(_secrets_in(settings, ""))


def redact_message(text: str) -> str:
    """Mask secrets in text that is printed or logged, even where it does not name them."""
    secrets = _known_secrets.union(*itertools.starmap(_secrets_of_variable, os.environ.items()))
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return redact(text)


@lru_cache(4096)
def _secrets_of_variable(name: str, value: str) -> list[str]:
    return list(_secrets_in(value, name))


def _secrets_in(value: Any, key: str) -> Iterator[str]:
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _secrets_in(item, f"{key}.{name}")
    elif isinstance(value, str) and len(value) >= _SHORTEST_SECRET:
        found = (
            [value]
            if _is_secret(key, value)
            else [match[1] for match in _URL_PASSWORD.findall(value)]
        )
        yield from (secret for secret in found if len(secret) >= _SHORTEST_SECRET)
