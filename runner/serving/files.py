"""Listing the files in a folder, in the same order on every machine."""

import re
from collections.abc import Sequence
from pathlib import Path

_MOST_FILES_NAMED = 10


def files_in(folder: Path, suffixes: Sequence[str] | None = None) -> list[Path]:
    """The files at any depth, without hidden ones."""
    found = []
    for entry in sorted(folder.iterdir(), key=lambda entry: natural_order(entry.name)):
        if is_hidden(entry):
            continue
        if entry.is_dir():
            found += files_in(entry, suffixes)
        elif suffixes is None or entry.name.lower().endswith(tuple(suffixes)):
            found.append(entry)
    return found


def is_hidden(path: Path) -> bool:
    return path.name.startswith(".") or path.name in ("__MACOSX", "Thumbs.db", "desktop.ini")


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key by which 2 comes before 10."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def format_list(heading: str, items: Sequence[object]) -> str:
    """A message with the first few items below its heading, and a count of the rest."""
    lines = [heading, *map(str, items[:_MOST_FILES_NAMED])]
    if len(items) > _MOST_FILES_NAMED:
        lines.append(f"and {len(items) - _MOST_FILES_NAMED:,} more")
    return "\n  ".join(lines)
