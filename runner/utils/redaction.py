"""The one redactor. Whatever is stored, printed or sent passes through it."""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from runner.utils import secret_patterns
from runner.utils.secret_patterns import SHORTEST_SECRET, Span, is_secret, kind_of_name

MASK = "***"

_LARGEST_SEARCHED = 1 << 20
_WAS_SECRET = "(a secret)"  # Where neither the name nor the rest of a setting shows that.
_SCRIPT_ARGUMENTS = "script._args_"
_PLAIN_WORD = re.compile(r"[a-z]{,11}|[\d.]{,9}|True|False")

_known_secrets: set[str] = set()


def redact(text: str, *, is_code: bool = False) -> str:
    """Mask what has the form of a secret, and the values that are given a secret's name."""
    find = secret_patterns.in_python if is_code else secret_patterns.in_text
    return _mask_spans(text, find(text))


def screen(content: bytes, name: str) -> bytes:
    """A user's file as it may leave the machine: also without the environment's secrets."""
    return _screen(content, name.endswith(".py"), tuple(_environment()))


@lru_cache(4096)  # More than the files of a large project, which are screened in turn.
def _screen(content: bytes, is_code: bool, secrets: tuple[str, ...]) -> bytes:
    try:
        text, encoding = content.decode("utf-8"), "utf-8"
    except UnicodeError:
        text, encoding = content.decode("latin-1"), "latin-1"
    spans = [found.span() for one in secrets for found in re.finditer(re.escape(one), text)]
    spans += (secret_patterns.in_python if is_code else secret_patterns.in_text)(text)
    return _mask_spans(text, spans).encode(encoding)


def _mask_spans(text: str, spans: Iterable[Span]) -> str:
    """The text keeps its line numbers."""
    parts, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            parts += [text[done:start], MASK]
        parts.append("\n" * text.count("\n", max(start, done), end))
        done = max(done, end)
    return "".join(parts) + text[done:]


def redact_overrides(words: Sequence[str]) -> list[str]:
    environment = _environment()
    return [_with_references(_redact_override(word), environment) for word in words]


@lru_cache(4096)
def _redact_override(word: str) -> str:
    key, _, value = word.partition("=")
    if "${" not in value and _is_secret(key.lstrip("+"), value) and redact(word) != word:
        return f"{key}={MASK}"
    return word if _names_a_column(key) else redact(word)


def redact_command(words: Sequence[str]) -> list[str]:
    """A command line, in which `--password` may be followed by its value."""
    return [
        MASK
        if re.fullmatch(r"--[\w-]+", flag) and word[:1] != "-" and is_secret(flag, word)
        else clean
        for flag, word, clean in zip(["", *words], words, redact_overrides(words), strict=False)
    ]


def redact_values(value: Any, key: str = "") -> Any:
    """A copy of nested settings without their secrets.

    References such as `${oc.env:…}` stay, and the value of a secret variable becomes one.
    """
    environment = _environment()

    def copy(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: copy(item, f"{key}.{name}") for name, item in value.items()}
        if isinstance(value, list | tuple):
            is_command = key.endswith(_SCRIPT_ARGUMENTS) and set(map(type, value)) == {str}
            return redact_command(value) if is_command else [copy(item, key) for item in value]
        if _is_secret(key, value):
            return MASK
        if not isinstance(value, str):
            return value
        clean = _with_references(_redact_value(value), environment)
        if clean == value:
            return value
        return clean if MASK not in clean or is_masked(key, clean) else f"{clean} {_WAS_SECRET}"

    return copy(value, key)


_redact_value = lru_cache(4096)(redact)


def _with_references(text: str, environment: dict[str, str]) -> str:
    for secret, name in environment.items():
        text = text.replace(secret, f"${{oc.env:{name}}}" if name else MASK)
    return text


def _is_secret(key: str, value: Any) -> bool:
    if value is None or isinstance(value, bool) or not (name := _secret_name(key)):
        return False
    return (isinstance(value, str) or kind_of_name(name) == "password") and is_secret(
        name, str(value)
    )


@lru_cache(4096)
def _secret_name(key: str) -> str:
    """The part of a dotted key that suggests a secret. All that is under `credentials` is one."""
    *groups, last = key.split(".")
    names = [*(name for name in groups if kind_of_name(name) in ("password", "token")), last]
    return "" if _names_a_column(key) else next(filter(kind_of_name, names), "")


def _names_a_column(key: str) -> bool:
    return ".data.types." in f".{key.lstrip('+')}."


def is_masked(key: str, value: Any) -> bool:
    """Whether any part of a stored setting has the mask where a secret was."""
    if isinstance(value, dict):
        return any(is_masked(f"{key}.{name}", item) for name, item in value.items())
    if isinstance(value, list):
        return any(is_masked(key, item) for item in value)
    if not isinstance(value, str) or MASK not in value:
        return False
    # Under any other name, three stars are just text.
    is_named = bool(_secret_name(key)) or "token" in key.lower() or key == _SCRIPT_ARGUMENTS
    return is_named or bool(set(value) & set(":=")) or value.endswith(_WAS_SECRET)


def masked_lines(content: bytes) -> list[int]:
    return [at for at, line in enumerate(content.split(b"\n"), 1) if MASK.encode() in line]


def redact_layers(config: Any) -> Any:
    """A Keras config without its secrets. A user's layer keeps whatever arguments it was given.

    A changed argument changes the model, so a vague name such as `output_key` does not count.
    """
    mask_known = masking_known()

    def copy(value: Any, name: str) -> Any:
        if name == "vocabulary":
            return value
        if isinstance(value, dict):
            return {key: copy(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [copy(item, name) for item in value]
        if not isinstance(value, str):
            return value
        if kind_of_name(name) != "vague" and is_secret(name, value, is_code=True):
            return MASK
        return _redact_value(mask_known(value))

    return copy(config, "")


def has_secrets(file: Path) -> bool:
    """Whether a file's name or text shows one. A vocabulary may give `password` a number."""
    names = [file.name, file.resolve().name]
    if "secret" in file.parent.name or any(map(secret_patterns.SECRET_FILE_NAME.search, names)):
        return True
    if any(name.startswith(".") for name in names):
        return True
    if file.stat().st_size > _LARGEST_SEARCHED:
        return False
    return _shows_a_secret(file.read_bytes().decode(errors="replace"))


@lru_cache(64)  # A file is looked at when it is kept, when it is recorded and at each upload.
def _shows_a_secret(text: str) -> bool:
    values = (text[start:end].strip("'\",}") for start, end in secret_patterns.in_text(text))
    return any(len(value) >= SHORTEST_SECRET and not value.isdecimal() for value in values)


def remember_secrets(settings: Any) -> None:
    """Note the secrets in resolved settings, so that they are known wherever they turn up."""
    _known_secrets.update(_secrets_in(settings, ""))


def redact_message(text: str) -> str:
    """Mask secrets in text that is printed or logged, even where it does not name them."""
    return redact(_masking({*_known_secrets, *_secrets_of_variables()})(text))


def masking_known() -> Callable[[str], str]:
    """A function that masks the secrets of the environment and the settings, in any format."""
    return _masking(
        {*itertools.filterfalse(_PLAIN_WORD.fullmatch, _known_secrets), *_environment()}
    )


def _masking(known: set[str]) -> Callable[[str], str]:
    secrets = sorted(known, key=len, reverse=True)

    def mask(text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, MASK)
        return text

    return mask


def _environment() -> dict[str, str]:
    """The secrets in environment variables, the longest first, each with its variable's name.

    The name is empty for one that is only a part of its variable, such as the password in a URL.
    """
    found = _secrets_of_variables()
    # In code and settings, a password such as `postgres` cannot be told from the word.
    secrets = itertools.filterfalse(_PLAIN_WORD.fullmatch, sorted(found, key=len, reverse=True))
    return {secret: found[secret] for secret in secrets}


def _secrets_of_variables() -> dict[str, str]:
    return dict(pair for item in os.environ.items() for pair in _secrets_of_variable(*item))


@lru_cache(4096)
def _secrets_of_variable(name: str, value: str) -> list[tuple[str, str]]:
    if name == "PWD" or (value.startswith("/") and os.path.exists(value)):
        return []
    is_named = kind_of_name(name) == "vague" and name.upper().endswith(("_PASS", "_PW"))
    secrets = [value] if is_named and len(value) >= SHORTEST_SECRET else _secrets_in(value, name)
    return [(one, name if one == value and name.isidentifier() else "") for one in secrets]


def _secrets_in(value: Any, key: str) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _secrets_in(item, f"{key}.{name}")
    elif isinstance(value, list):
        for item in value:
            yield from _secrets_in(item, key)
    elif isinstance(value, str) and len(value) >= SHORTEST_SECRET:
        spans = secret_patterns.in_text(value, is_code=True)
        parts = (value[start:end].strip("'\";") for start, end in spans)
        found = [value] if _is_secret(key, value) else parts
        yield from (secret for secret in found if len(secret) >= SHORTEST_SECRET)
