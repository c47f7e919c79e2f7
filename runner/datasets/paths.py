"""The files that `data.path` stands for."""

import glob
from collections.abc import Iterator, Sequence
from pathlib import Path

from runner.errors import ConfigError, DataError
from runner.serving.files import files_in, natural_order


def matches(paths: Sequence[Path]) -> Iterator[Path]:
    """The files and folders that the paths name, each of which may be a glob."""
    for path in paths:
        found = [str(path)] if path.exists() else glob.glob(str(path), recursive=True)
        if not found:
            raise ConfigError(f"There is no {path}. Check the path.")
        yield from map(Path, sorted(found, key=natural_order))


def data_files(paths: Sequence[Path], suffixes: Sequence[str] | None = None) -> list[Path]:
    """Each path is a file, a glob, or a folder, whose files count if they have a suffix given."""
    found: list[Path] = []
    for match in matches(paths):
        found += files_in(match, suffixes) if match.is_dir() else [match]
    if not found:
        kinds = f" that end in {', '.join(suffixes)}" if suffixes else ""
        raise DataError(f"There are no files{kinds} in {', '.join(map(str, paths))}.")
    return list(dict.fromkeys(found))


def require_folder(path: Path, holding: str) -> Path:
    if not path.is_dir():
        raise ConfigError(f"{path} is not a folder. data.path must name one that holds {holding}.")
    return path
