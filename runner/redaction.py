"""The one redactor. Whatever is stored or printed passes through it."""

import re
from typing import Any

MASK = "***"

# A tokenizer's special tokens are settings, not secrets.
_TOKEN = r"(?<!pad_)(?<!unk_)(?<!bos_)(?<!eos_)(?<!sep_)(?<!cls_)(?<!mask_)token"
_SECRET_NAME = (
    rf"(?:password|passwd|secret|credentials?|(?:api|access|secret|private)_?key|{_TOKEN})"
)
_SECRET_KEY = re.compile(rf"{_SECRET_NAME}$", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(://[^\s/:@]*:)(?!\$\{)[^\s/]+(?=@)")
_URL_TOKEN = re.compile(r"(https?://)[^\s/:@]+(?=@)")
_URL_SIGNATURE = re.compile(r"([?&][\w-]*(?:sig|signature)=)[^\s&'\"]+", re.IGNORECASE)
_ASSIGNMENT = re.compile(
    rf"""({_SECRET_NAME}["']?(?:=|: | = ))(?!["']?\$\{{)("[^"\n]*"|'[^'\n]*'|[^\s&,'"}}]+)""",
    re.IGNORECASE,
)


def redact(text: str) -> str:
    """Mask credentials in URLs, and the values of `name=value` pairs whose name is a secret's."""
    for pattern in (_URL_PASSWORD, _URL_TOKEN, _URL_SIGNATURE, _ASSIGNMENT):
        text = pattern.sub(rf"\1{MASK}", text)
    return text


def redact_values(value: Any, key: str = "") -> Any:
    """A copy of nested settings without their secrets. References such as `${oc.env:…}` stay."""
    if isinstance(value, dict):
        return {name: redact_values(item, str(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_values(item, key) for item in value]
    if _SECRET_KEY.search(key) and not isinstance(value, bool | None):
        return value if str(value).startswith("${") else MASK
    return redact(value) if isinstance(value, str) else value
