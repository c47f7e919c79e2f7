"""The small files that the user's code reads, such as a vocabulary: keeping and finding them."""

import ast
import filecmp
import glob
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, chdir, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import BaseModel, ValidationError

from runner.errors import ConfigError, DataError
from runner.utils.files import file_sha256, replacing
from runner.utils.redaction import has_secrets, masked_lines, screen

LARGEST_FILE = 1 << 20
MOST_BYTES = 10 << 20
WITHHELD = "withheld.json"

Names = dict[str, list[Path]]
"""Relative paths, by their first part."""

_MOST_JOINED = 3
_LONGEST_PATH = 1000
_PATH = re.compile(r"[\w./ +-]{1,200}")
_CODE = (".py", ".pyc")
_DOES_NOT_READ = re.compile(
    r"exists|is_?file|touch|unlink|remove|(write|save|dump|to_)\w*|export|CSVLogger|ModelCheckpoint"
)

_snapshots: list[tuple[Path, ExitStack]] = []


class Withheld(BaseModel):
    """What the snapshot of a run's code lacks. It is stored beside the snapshot."""

    is_copy: bool = False
    """Whether this is MLflow's copy, or comes from that."""
    files: dict[str, str | None] = {}
    """The files that the code reads, each with its SHA-256 unless it is secret or large."""
    secrets: dict[str, list[int]] = {}
    """The files in which secrets are masked, each with the lines."""
    records: list[str] = []
    """The run's own files that can show its data."""

    @classmethod
    def read(cls, snapshot: Path) -> Self:
        if not (file := snapshot.with_name(WITHHELD)).is_file():
            return cls()
        try:
            found = cls.model_validate_json(file.read_bytes())
        except ValidationError as error:
            raise DataError(f"{file} is damaged. Restore it from MLflow, or remove it.") from error
        for name in map(Path, (*found.files, *found.secrets)):
            if name.is_absolute() or is_hidden(name):
                raise DataError(f"{file} names {name}, which is no file of a run.")
        return found


def digest(file: Path) -> str | None:
    """None for a file with a secret, which could be guessed from it."""
    return None if has_secrets(file) else file_sha256(file)


class Scanned(NamedTuple):
    """What a module's source names."""

    imports: list[str]
    """The top-level packages."""
    paths: list[str]
    """Its strings, except those that name a file only to write it or to look for it."""


def parse(file: Path) -> ast.Module:
    return _parse(file.read_bytes())


def _parse(source: str | bytes) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # Importing it will say so, if it is ever imported.
        return ast.parse("")


@lru_cache(4096)  # Both the snapshot and the record of inputs go through every module.
def scan(source: str | bytes) -> Scanned:
    found = Scanned([], [])
    nodes: list[ast.AST] = [_parse(source)]
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            found.paths.append(node.value)
        elif isinstance(node, ast.Import):
            found.imports.extend(alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            found.imports.append(node.module.partition(".")[0])
        elif not (
            isinstance(node, ast.Name) or (isinstance(node, ast.Call) and _does_not_read(node))
        ):
            nodes += ast.iter_child_nodes(node)
    return found


def _does_not_read(call: ast.Call) -> bool:
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
    if name != "open":
        return bool(_DOES_NOT_READ.fullmatch(name)) and name not in ("to_numpy", "to_list")
    modes = [*call.args, *(keyword.value for keyword in call.keywords)]
    return any(re.fullmatch(r"'[wax][bt+]*'", ast.unparse(mode)) for mode in modes)


def named_in(strings: Iterable[str]) -> Names:
    names: Names = {}
    for part in {Path(text.lstrip("/")) for text in strings if _PATH.fullmatch(text)}:
        if part.parts and not is_hidden(part):
            names.setdefault(part.parts[0], []).append(part)
    return names


def find(strings: set[str], with_folders: bool = False) -> list[str]:
    """The files anywhere that these strings name, alone or joined as in `Path("a") / "b.csv"`.

    `with_folders` adds patterns, and each folder in which the strings name nothing.
    """
    texts = {
        os.path.expanduser(text)
        for text in strings
        if text.isprintable() and text.strip("./*~") and len(text) <= _LONGEST_PATH
    }
    names, places = named_in(strings), set(map(Path, filter(os.path.exists, texts)))
    for folder in {Path(), *filter(os.path.isdir, places)}:
        places |= {folder / path for path in _join(names, folder)}
    found = {str(place) for place in places if _is_data_file(place)}
    if with_folders:
        parents = {parent for place in places if os.path.exists(place) for parent in place.parents}
        found |= {str(place) for place in places - parents if os.path.isdir(place)}
        found |= set(filter(_is_pattern, texts))
    return sorted(found)


def _is_pattern(text: str) -> bool:
    is_in_a_folder = "/" in text.strip("/") and not text.startswith(("/*", "*"))
    return "*" in text and is_in_a_folder and any(glob.iglob(text, recursive=True))


def _is_data_file(file: Path) -> bool:
    return file.suffix not in ("", *_CODE) and os.path.isfile(file) and os.access(file, os.R_OK)


def keep(names: Names, source: Path, into: Path, snapshot: Path, *, overwrite: bool) -> None:
    """Copy the small files in `source` that are named to `into`."""
    found = [path for path in sorted(_join(names, source)) if _is_data_file(source / path)]
    if not found:
        return
    room = MOST_BYTES - sum(file.stat().st_size for file in kept_in(snapshot))
    for relative in found:
        file, kept = source / relative, into / relative
        fits = 0 < file.stat().st_size <= min(LARGEST_FILE, room)
        if (overwrite or not kept.exists()) and fits and not has_secrets(file):
            copy(file, kept)
            room -= kept.stat().st_size


def copy(source: Path, path: Path, content: bytes | None = None) -> None:
    """Copy a file, or `content` from it, for nobody to read who cannot read the original."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as scratch:
        scratch.touch()
        facts, own = source.stat(), scratch.stat()
        mode = own.st_mode & (facts.st_mode | stat.S_IRWXU)
        folders = [folder.stat().st_mode for folder in source.resolve().parents]
        if not all(folder & stat.S_IXOTH for folder in folders):
            mode &= ~stat.S_IRWXO
        is_same_group = own.st_gid == facts.st_gid and all(one & stat.S_IXGRP for one in folders)
        if not (is_same_group or mode & stat.S_IROTH):
            mode &= ~stat.S_IRWXG
        scratch.chmod(stat.S_IMODE(mode))
        if content is None:
            shutil.copyfile(source, scratch)
        else:
            scratch.write_bytes(content)


def matching(folder: Path, pattern: str) -> list[Path]:
    """The files that a pattern names, or that are in the folders it names. None is hidden."""
    found = (
        file
        for place in folder.glob(pattern)
        for file in (place.rglob("*") if place.is_dir() else [place])
    )
    return [file for file in found if file.is_file() and not is_hidden(file.relative_to(folder))]


def _join(names: Names, source: Path) -> set[Path]:
    """The paths below `source` that may exist, each made of one name or of several."""
    found: set[Path] = set()
    folders = {Path()}
    for _ in range(_MOST_JOINED):
        # By listing, since a package has thousands of strings to try in each of its folders.
        paths = {
            at / part
            for at in folders
            for entry in _list_folder(source / at)
            for part in names.get(entry, ())
        }
        folders, found = paths - found, found | paths
    return found


def _list_folder(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:  # Mostly, it is no folder.
        return []


def is_hidden(path: Path) -> bool:
    """This also rules out `..`."""
    return any(part.startswith(".") for part in path.parts)


def kept_in(snapshot: Path) -> list[Path]:
    files = (
        Path(folder, name)
        for folder, _, names in os.walk(snapshot)
        for name in names
        if not name.endswith(_CODE)
    )
    return sorted(file for file in files if not is_hidden(file.relative_to(snapshot)))


def require_whole(snapshot: Path) -> None:
    """Complete MLflow's copy of a snapshot from the working folder, or say what it needs."""
    _raise_for_needed(_complete(snapshot))


def _complete(snapshot: Path) -> dict[Path, str]:
    """Take what was withheld from the working folder. Returns what is not there, and why."""
    if not (withheld := Withheld.read(snapshot)).is_copy:
        return {}
    needed = {}
    for name, sha256 in withheld.files.items():
        if (kept := snapshot / name).is_file():
            continue
        if not (file := Path(name)).is_file():
            needed[file] = f"{name} (SHA-256 {sha256[:12]})" if sha256 else name
        elif sha256 and sha256 != digest(file):
            needed[file] = f"{name} (SHA-256 {sha256[:12]}; the one here differs)"
        elif sha256 and file.stat().st_size <= LARGEST_FILE:
            copy(file, kept)
    for name, lines in withheld.secrets.items():
        kept, file = snapshot / name, Path(name)
        masked = kept.read_bytes() if kept.is_file() else b""
        if masked_lines(masked) != lines:
            continue
        own = file.read_bytes() if file.is_file() else masked
        if own != masked and screen(own, name) == masked:
            copy(file, kept)
        else:
            needed[kept] = f"{name} (a secret is masked in line {', '.join(map(str, lines))})"
    return needed


def _raise_for_needed(needed: dict[Path, str]) -> None:
    if needed:
        raise ConfigError(
            f"This run came from MLflow, which was not sent all that its code uses. It needs "
            f"{', '.join(needed.values())}. Put the originals in the working folder, or use your "
            "own code and files with --current-code."
        )


@contextmanager
def using(snapshot: Path | None) -> Iterator[None]:
    """While it is entered, `in_view` shows this snapshot's files."""
    with ExitStack() as stack:
        if snapshot:
            _snapshots.append((snapshot.absolute(), stack))
            stack.callback(_snapshots.pop)
        yield


def snapshot_in_use() -> Path | None:
    return _snapshots[-1][0] if _snapshots else None


@contextmanager
def in_view(*, only_missing: bool = False) -> Iterator[None]:
    """Let relative paths find the kept files, where the working folder has others or none.

    TensorFlow opens files past Python, so it takes another working folder: one with the kept files,
    and links to everything else.
    """
    with ExitStack() as stack:
        if _snapshots:
            snapshot, lasting = _snapshots[-1]
            stack.enter_context(_completing(snapshot, is_data=only_missing))
            files = [
                relative
                for relative in (file.relative_to(snapshot) for file in kept_in(snapshot))
                if not relative.is_file()
                or not (only_missing or filecmp.cmp(relative, snapshot / relative, shallow=False))
            ]
            if files:
                view = Path(lasting.enter_context(tempfile.TemporaryDirectory()))
                for relative in files:
                    (view / relative).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(snapshot / relative, view / relative)
                _link(Path.cwd(), view)
                stack.enter_context(chdir(view))
        yield


@contextmanager
def _completing(snapshot: Path, *, is_data: bool) -> Iterator[None]:
    """A model may be built without the files that only its data needs, and data may be newer."""
    needed = _complete(snapshot)
    masked = {file: why for file, why in needed.items() if file.is_relative_to(snapshot)}
    _raise_for_needed(
        masked if is_data else {file: why for file, why in needed.items() if file.exists()}
    )
    try:
        yield
    except Exception:
        _raise_for_needed({file: why for file, why in needed.items() if not file.exists()})
        raise


def _link(source: Path, view: Path) -> None:
    for entry in source.iterdir():
        if not (place := view / entry.name).exists():
            place.symlink_to(entry)
        elif place.is_dir() and entry.is_dir():
            _link(entry, place)
