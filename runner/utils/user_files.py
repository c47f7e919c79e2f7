"""The small files that the user's code reads, such as a vocabulary: keeping and finding them."""

import ast
import filecmp
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path

from runner.utils.files import replacing
from runner.utils.redaction import holds_credentials

LARGEST_FILE = 1 << 20
MOST_BYTES = 10 << 20

Names = dict[str, list[Path]]
"""Relative paths, by their first part."""

_MOST_JOINED = 3
_PATH = re.compile(r"[\w./ +-]{1,200}")
_CODE = (".py", ".pyc")
_SECRET_FILE = re.compile(
    r"\.(env|pem|key|p12|pfx|jks|keystore|gpg|asc|ppk)\b|secret|credential|passw|kaggle\.json"
    r"|(?<![a-z])(token|(api_?)?keys?|auth|id_(rsa|dsa|ecdsa|ed25519))(?![a-z])",
    re.IGNORECASE,
)
_DOES_NOT_READ = re.compile(r"exists|is_?file|touch|unlink|remove|(write|save|dump|to_)\w*")

_snapshots: list[tuple[Path, ExitStack]] = []


def paths_in(module: ast.AST) -> Iterator[str]:
    """The strings in a module, except those that name a file only to write it or to look for it."""
    if isinstance(module, ast.Constant) and isinstance(module.value, str):
        yield module.value
    elif not (isinstance(module, ast.Call) and _does_not_read(module)):
        for child in ast.iter_child_nodes(module):
            yield from paths_in(child)


def _does_not_read(call: ast.Call) -> bool:
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
    if name != "open":
        return bool(_DOES_NOT_READ.fullmatch(name)) and name not in ("to_numpy", "to_list")
    modes = [*call.args, *(keyword.value for keyword in call.keywords)]
    return any(re.fullmatch(r"'[wax][bt+]*'", ast.unparse(mode)) for mode in modes)


def named_in(strings: Iterable[str]) -> Names:
    names: Names = {}
    for part in {Path(text.lstrip("/")) for text in strings if _PATH.fullmatch(text)}:
        if part.parts and not _is_hidden(part):
            names.setdefault(part.parts[0], []).append(part)
    return names


def keep(names: Names, source: Path, into: Path, snapshot: Path, *, overwrite: bool) -> None:
    """Copy the files in `source` that are named, alone or by several names joined, to `into`."""
    found: set[Path] = set()
    folders = {Path()}
    for _ in range(_MOST_JOINED):
        # By listing, since a package has thousands of strings to try in each of its folders.
        paths = {
            at / part
            for at in folders
            for entry in _entries(source / at)
            for part in names.get(entry, ())
        }
        folders, found = paths - found, found | paths
    room = MOST_BYTES - sum(file.stat().st_size for file in kept_in(snapshot)) if found else 0
    for relative in sorted(found):
        file, copy = source / relative, into / relative
        if (overwrite or not copy.exists()) and _may_be_kept(file, room):
            copy.parent.mkdir(parents=True, exist_ok=True)
            with replacing(copy) as scratch:
                shutil.copyfile(file, scratch)
            room -= copy.stat().st_size


def _entries(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:  # Mostly, it is no folder.
        return []


def _is_hidden(path: Path) -> bool:
    """This also rules out `..`."""
    return any(part.startswith(".") for part in path.parts)


def _may_be_kept(file: Path, room: int) -> bool:
    if not (os.path.isfile(file) and os.access(file, os.R_OK)) or file.suffix in ("", *_CODE):
        return False
    names = file.name, file.parent.name if "secret" in file.parent.name else "", file.resolve().name
    if any(name.startswith(".") or _SECRET_FILE.search(name) for name in names):
        return False
    fits = 0 < file.stat().st_size <= min(LARGEST_FILE, room)
    return fits and not holds_credentials(file.read_bytes().decode(errors="replace"))


def kept_in(snapshot: Path) -> list[Path]:
    files = (
        Path(folder, name)
        for folder, _, names in os.walk(snapshot)
        for name in names
        if not name.endswith(_CODE)
    )
    return sorted(file for file in files if not _is_hidden(file.relative_to(snapshot)))


@contextmanager
def using(snapshot: Path | None) -> Iterator[None]:
    """While it is entered, `in_view` shows this snapshot's files."""
    with ExitStack() as stack:
        if snapshot:
            _snapshots.append((snapshot.absolute(), stack))
            stack.callback(_snapshots.pop)
        yield


@contextmanager
def in_view(*, only_missing: bool = False) -> Iterator[None]:
    """Let relative paths find the kept files, where the working folder has others or none.

    TensorFlow opens files past Python, so it takes another working folder: one with the kept files,
    and links to everything else.
    """
    with ExitStack() as stack:
        if _snapshots:
            snapshot, lasting = _snapshots[-1]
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


def _link(source: Path, view: Path) -> None:
    for entry in source.iterdir():
        if not (place := view / entry.name).exists():
            place.symlink_to(entry)
        elif place.is_dir() and entry.is_dir():
            _link(entry, place)
