"""Checking that a finished run or sweep still matches the code and data that its command names.

The code is compared with the stored copy. Whoever opens the data compares its pinned digest. For
the rest (starting weights, large files, a streamed pipeline's files), the folder has `inputs.json`.
"""

import ast
import glob
import hashlib
import importlib
import json
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import gettempdir

from runner.artifacts.references import InRun, located
from runner.config.config import Config
from runner.config.settings import REFERENCES
from runner.config.tree import flatten
from runner.datasets.cache import stamps
from runner.errors import ConfigError, TrialrunError
from runner.run.exactness import environment_digest
from runner.serving.files import files_in
from runner.store.folder import Folder
from runner.usercode import from_python, user_code, user_files
from runner.utils.downloads import file_sha256
from runner.utils.redaction import redact

_INPUTS = "inputs.json"
_MOST_NESTED = 3

Digests = dict[str, str | None]
"""By a path or a setting. None marks a path that the run writes to, and so is no input."""


def stale_error(folder: Folder, change: str) -> ConfigError:
    return ConfigError(
        f"{folder.ref} has already ended, and its result is out of date: {change.rstrip('.')}. "
        f"To train again, choose another id. To see the old result: trialrun show {folder.ref}"
    )


def require_same_inputs(folder: Folder, configs: Sequence[Config], runs: Sequence[Folder]) -> None:
    """Raise if the code, a file that it reads or the starting weights have changed.

    `runs` are the folder itself, or a sweep's trials.
    """
    recorded, result = _recorded(folder), folder.result()
    changed = [
        name
        for name in user_code.edited_since([config.tree for config in configs], folder.code)
        # Such as a callback's log. Without a record, only its time tells that the run wrote it.
        if recorded.get(name, "") is not None
        and (recorded or not _is_written(name, result.created, result.updated))
    ]
    weights = _weights_digests(configs)
    for name, digest in recorded.items():
        if digest and _has_changed(name, digest, weights):
            changed.append(name)
    if user_code.is_named_in([config.tree for config in configs]):
        changed += _changed_packages(folder, runs)
    for config in (run.config() for run in runs[:1]):
        if config.settings.pinned.environment not in (None, environment_digest(config)):
            changed.append("a setting that comes from the environment")
    if names := list(dict.fromkeys(changed)):
        verb = "has" if len(names) == 1 else "have"
        raise stale_error(folder, f"{', '.join(names)} {verb} changed")


def _changed_packages(folder: Folder, runs: Sequence[Folder]) -> Iterator[str]:
    """The installed modules that a `_target_` names, of which a run keeps only a digest."""
    kept = {entry.stem for entry in folder.code.glob("*")}
    for module, digest in {item for run in runs for item in run.provenance().modules.items()}:
        if module.partition(".")[0] not in kept:
            with suppress(ImportError):
                importlib.import_module(module)
                now = user_code.installed_digests({"_target_": f"{module}._"})
                if now.get(module, digest) != digest:
                    yield module


def begin_inputs(folder: Folder, configs: Iterable[Config]) -> None:
    """Start the record. Digests take time, so only a run that was given its `id` has one."""
    folder.write_checksummed(_INPUTS, json.dumps(_weights_digests(configs)))


@contextmanager
def recording_inputs(folder: Folder, configs: Iterable[Config]) -> Iterator[None]:
    """Enter around training. Only afterwards is it known which files the code wrote itself."""
    started = time.time()
    yield
    if not (folder.path / _INPUTS).exists():
        return
    recorded = _recorded(folder)
    kept = {str(file.relative_to(folder.code)) for file in user_files.kept_in(folder.code)}
    named = _named_paths(folder, list(configs)) if folder.result().status.is_final else set()
    for name in sorted(kept | named):
        if _is_written(name, started, time.time()):
            recorded[name] = None
        elif name not in kept and name not in recorded:
            recorded[name] = _digest(name)
    folder.write_checksummed(_INPUTS, json.dumps(recorded))


def _has_changed(name: str, recorded: str, weights: Digests) -> bool:
    """What is gone cannot be compared. If the data needs it, opening the data says so."""
    present = weights.get(name) or (_digest(name, recorded) if _files(name) else recorded)
    return present.rpartition(":")[2] != recorded.rpartition(":")[2]


def _recorded(folder: Folder) -> Digests:
    with suppress(TrialrunError), folder.reading(_INPUTS) as text:
        return dict(json.loads(text))
    return {}


def _weights_digests(configs: Iterable[Config]) -> Digests:
    """Of the teachers and the starting weights that can be found."""
    named = {(key, config.value(key)): config for config in configs for key in REFERENCES}
    digests: Digests = {}
    for (key, ref), config in named.items():
        with suppress(TrialrunError):
            if ref:
                found, name = located(config.settings, key), redact(f"{key}={ref}")
                if isinstance(found, InRun):
                    digests[name] = found.folder.result().weights_sha256
                else:
                    digests[name] = _digest(str(found))
    return digests


def _named_paths(folder: Folder, configs: Sequence[Config]) -> set[str]:
    """The paths that the user's code and its arguments name."""
    texts: set[str] = set()
    for module in folder.code.rglob("*.py"):
        with suppress(SyntaxError, ValueError):
            named = set(user_files.paths_in(ast.parse(module.read_bytes())))
            # A calling script also names its own outputs. Those are seldom large.
            if from_python.is_source(module.relative_to(folder.code).as_posix()):
                named = {text for text in named if not _is_small_file(text)}
            texts |= named - {str(config.value("train.export_to")) for config in configs}
    for config in configs:
        for part in (config.settings.data, config.settings.model, config.settings.task):
            if not user_code.is_stock(part.target):
                for value in flatten(part.arguments).values():
                    texts.update(map(str, value if isinstance(value, list) else [value]))
    texts = {text for text in texts if text.isprintable() and text.strip("./*~")}
    texts = {os.path.expanduser(text) for text in texts if not _is_code_or_secret(Path(text))}
    # A streamed pipeline's digest covers only a sample. Any other data's covers all of it.
    if not any("why_live" in (config.settings.pinned.data or {}) for config in configs):
        return set(filter(os.path.isfile, texts))
    around = {*folder.path.resolve().parents, Path.cwd(), *Path.cwd().parents, Path(gettempdir())}
    return {
        path
        for text in texts
        for path in _narrowed(text, texts, _MOST_NESTED)
        if Path(path).resolve() not in around and _files(path)
    }


def _is_small_file(path: str | Path) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) <= user_files.LARGEST_FILE


def _is_code_or_secret(file: Path) -> bool:
    """Modules are compared with their copies, and a new password changes no result."""
    with suppress(OSError):
        return file.suffix == ".py" or (_is_small_file(file) and user_files.digest(file) is None)
    return False


def _narrowed(path: str, texts: set[str], depth: int) -> list[str]:
    """For a folder, what the code names in it, as in `Path("/data") / "cats"`, or else itself."""
    entries: set[str] = set()
    with suppress(OSError):
        entries = texts.intersection(os.listdir(path) if depth else ())
    inside = (_narrowed(os.path.join(path, entry), texts, depth - 1) for entry in entries)
    return [found for paths in inside for found in paths] or [path]


def _files(path: str) -> list[Path]:
    """The files that a path or a pattern names."""
    is_pattern = "*" in path and "/" in path.strip("/") and not path.startswith(("/*", "*"))
    matches = map(Path, sorted(glob.glob(path, recursive=True)) if is_pattern else [path])
    with suppress(OSError):
        files = (file for at in matches for file in (files_in(at) if at.is_dir() else [at]))
        return [file for file in files if file.is_file() and file.suffix != ".pyc"]
    return []


def _digest(path: str, earlier: str = "") -> str:
    """`STAMP:CONTENTS`. Files whose sizes and times are those of `earlier` are not read again."""
    files, contents = _files(path), hashlib.sha256()
    stamp = hashlib.sha256(json.dumps(stamps(files)).encode()).hexdigest()[:16]
    if earlier.startswith(stamp):
        return earlier
    for file in files:
        with suppress(OSError):
            contents.update(os.fsencode(os.path.relpath(file, path)) + file_sha256(file).encode())
    return f"{stamp}:{contents.hexdigest()}"


def _is_written(path: str, start: float, end: float) -> bool:
    is_code = path.endswith(".py")
    return not is_code and any(start <= file.stat().st_mtime <= end for file in _files(path))
