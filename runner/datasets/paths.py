"""The files that `data.path` stands for."""

import glob
from collections.abc import Sequence
from pathlib import Path

from runner.errors import ConfigError, DataError
from runner.serving.files import files_in, natural_order


def data_files(paths: Sequence[Path], suffixes: Sequence[str] | None = None) -> list[Path]:
    """Each path is a file, a glob, or a folder, whose files count if they have a suffix given."""
    found: list[Path] = []
    for path in paths:
        matches = [str(path)] if path.exists() else glob.glob(str(path), recursive=True)
        if not matches:
            raise ConfigError(f"There is no {path}. Check the path.")
        for match in map(Path, sorted(matches, key=natural_order)):
            found += files_in(match, suffixes) if match.is_dir() else [match]
    if not found:
        kinds = f" that end in {', '.join(suffixes)}" if suffixes else ""
        raise DataError(f"There are no files{kinds} in {', '.join(map(str, paths))}.")
    return list(dict.fromkeys(found))


def require_folder(path: Path, holding: str) -> Path:
    if not path.is_dir():
        raise ConfigError(f"{path} is not a folder. data.path must name one that holds {holding}.")
    return path
