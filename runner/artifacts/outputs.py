"""The files that no command's output may replace. Nothing here imports TensorFlow."""

import glob
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from runner.artifacts.references import InRun, Location
from runner.config.config import Config
from runner.config.settings import REFERENCES
from runner.config.tree import flatten, select
from runner.core.workload import find_declared
from runner.errors import ConfigError, TrialrunError
from runner.store import inputs
from runner.store.folder import MODEL, PROVENANCE, SAVED_MODEL, Folder, folder_at
from runner.store.home import ARTIFACTS, DATABASE

# No command writes these, and a run cannot tell where its script or its presets are by now.
_SOURCE_SUFFIXES = (".py", ".ipynb", ".yaml", ".yml")


def require_harmless(
    outputs: Iterable[Path], used: Iterable[Location | Folder | Config], *, force: bool = True
) -> None:
    """Raise if writing the outputs would spoil what the command uses, or any run's own files.

    A path in `used` is an input. A run or a config stands for its training data and the weights
    that it began from. Without `force`, no other file may be replaced either.
    """
    outputs, used = list(outputs), list(used)
    places = {output: Path(os.path.realpath(output)) for output in outputs}
    existing = {_identity(place): output for output, place in places.items() if place.is_file()}
    for output, place in places.items():
        if problem := _problem_with(place):
            raise _refusal(output, problem)
    given = [source for source in used if isinstance(source, Path)]
    data = [path for source in used if not isinstance(source, Path) for path in _read_by(source)]
    if existing:
        for what, paths in (("the input", given), ("a file that the run is trained from,", data)):
            for file in _files(paths):
                if found := existing.get(_identity(file)):
                    raise _refusal(found, f"it would overwrite {what} {file}")
    folders = [Path(match).resolve() for match in _matches(data) if os.path.isdir(match)]
    for parent, suffix in {(place.parent, place.suffix) for place in places.values()}:
        if suffix and any(map(parent.is_relative_to, folders)) and any(parent.glob(f"*{suffix}")):
            raise _refusal(parent, f"new {suffix} files there would join the run's training data")
    if existing and not force:
        first, *others = existing.values()
        more = f" and {len(others):,} more" if others else ""
        raise ConfigError(f"This would replace {first}{more}. Add --force, or name a new folder.")


def _refusal(output: Path, problem: str) -> ConfigError:
    return ConfigError(f"Nothing is written to {output}, since {problem}. Choose another path.")


def _problem_with(place: Path) -> str | None:
    exists = os.path.exists(place)
    if exists and not (place.is_file() or place.is_dir()):
        return "it is a device or a pipe"
    for parent in place.parents:
        top = place.relative_to(parent).parts[0]
        is_run = folder_at(parent) and os.path.exists(parent / PROVENANCE)
        if is_run and (exists or top in (MODEL, SAVED_MODEL)):
            return f"it is one of the files of the run in {parent}"
        if exists and top in (DATABASE, ARTIFACTS) and _is_in_store(place, parent):
            return f"it is part of the MLflow store in {parent}"
    if exists and place.suffix.lower() in _SOURCE_SUFFIXES:
        return "it is a file of code or of settings"
    return None


def _is_in_store(place: Path, home: Path) -> bool:
    """MLflow keeps files at least two folders down, in a run's or a model's own `artifacts`."""
    parts = place.relative_to(home).parts
    return os.path.isfile(home / DATABASE) and (parts == (DATABASE,) or ARTIFACTS in parts[2:])


def _identity(file: Path) -> tuple[int, int] | None:
    """The same for every link to a file, and every spelling of its path."""
    try:
        stat = file.stat()
    except (OSError, ValueError):
        return None
    return stat.st_dev, stat.st_ino


def _matches(paths: Iterable[Path]) -> Iterator[str]:
    """Each path is a file, a folder or a glob."""
    for path in map(str, paths):
        yield from [path] if os.path.exists(path) else glob.iglob(path, recursive=True)


def _files(paths: Iterable[Path]) -> Iterator[Path]:
    for match in _matches(paths):
        yield Path(match)
        yield from map(Path, glob.iglob(f"{glob.escape(match)}/**/*", recursive=True))


def _read_by(source: InRun | Folder | Config) -> Iterator[Path]:
    run = source.folder if isinstance(source, InRun) else source
    config = run.config() if isinstance(run, Folder) else run
    data = config.tree.get("data", {})  # A model that trialrun did not train has none.
    parts = find_declared("parts_read").get(data.get("_target_"), [""])
    for key in flatten({"data": data}):
        with suppress(TrialrunError):  # It may need a variable that is not set here.
            value = config.value(key)
            for text in value if isinstance(value, list) else [value]:
                is_path = key.endswith(("path", ".labels"))
                if isinstance(text, str) and text and (is_path or os.path.isfile(text)):
                    yield from (Path(text, part) for part in parts)
    for key in (*REFERENCES, *REFERENCES.values()):
        ref = select(config.tree, key)
        if isinstance(ref, str) and ref:
            yield Path(ref)
    if isinstance(run, Folder):
        yield from inputs.paths(run)
