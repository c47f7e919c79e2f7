"""The version and the checksum that stored files carry.

The checksum is in a text file's first line, so that a changed byte cannot pass for a setting. It
is a comment in YAML and one more key in JSON. A file without one is taken as it is.
"""

import re
import zlib
from pathlib import Path

from runner.errors import ConfigError

FORMAT = 2

_KEY = "crc32"
_CHECKSUM_LINE = re.compile(rf'# {_KEY}: ([0-9a-f]{{8}})\n|\{{"{_KEY}": "([0-9a-f]{{8}})",\n')


def require_known_format(version: object, file: Path | str) -> None:
    if isinstance(version, int) and version > FORMAT:
        raise ConfigError(
            f"{file} has format {version}, and this trialrun reads up to {FORMAT}. Upgrade "
            "trialrun."
        )


def with_checksum(text: str) -> str:
    """`text` is YAML, or an indented JSON object."""
    if text.startswith("{\n"):
        return f'{{"{_KEY}": "{_checksum(text[2:])}",\n{text[2:]}'
    return f"# {_KEY}: {_checksum(text)}\n{text}"


def without_checksum(text: str) -> str:
    if not (header := _CHECKSUM_LINE.match(text)):
        return text
    rest = text[header.end() :]
    if _checksum(rest) != (header[1] or header[2]):
        raise ValueError(f"it does not match the {_KEY} in its first line (remove that to edit it)")
    return rest if header[1] else "{\n" + rest


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='backslashreplace')):08x}"
