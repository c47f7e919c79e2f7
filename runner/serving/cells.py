"""The names of columns and the cells in them, as people write them."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\u200b\ufeff]")


def as_text(value: Any) -> str:
    # A data frame turns whole numbers into floats as soon as one is missing.
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value)


def clean_text(text: str) -> str:
    """Text without the differences that nobody sees."""
    return " ".join(unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).split())


def fold_name(name: str) -> str:
    """Equal for names that differ only in letter case and in how their words are joined."""
    return re.sub(r"[\s_.-]+", "", clean_text(name).casefold()) or name


def find_name(wanted: str, names: Iterable[str]) -> str | None:
    """That name or, failing that, the only one that is spelt much like it."""
    # On a command line, the name [x] cannot be told from a list that holds x.
    if wanted in names:
        return wanted
    alike = [
        name for name in names if fold_name(name) in (fold_name(wanted), fold_name(f"[{wanted}]"))
    ]
    plain = [name for name in alike if fold_name(name) == fold_name(wanted)] or alike
    return plain[0] if len(plain) == 1 else None
