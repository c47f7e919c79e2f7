"""Where a script's writes go: a trial's to its own folder, and never to the user's files."""

import ctypes
import os
import shutil
import struct
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

from runner.errors import DataError, ReasonCode
from runner.scripts.path_internals import make_scratch, redirecting, using_scratch
from runner.scripts.view import View, collect_outputs, find_caches, set_up_view

# Linux's numbers for Landlock. The rights are all those to write, make, move and remove.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF, _NO_NEW_PRIVILEGES = 444, 445, 446, 38
_WRITING, _TRUNCATING, _REMOVING_EMPTY_FOLDERS = 0x3FF2, 0x4000, 0x10

_START_OF_A_CHILD = """\
import sys
if sys.version_info >= (3, 11):
    sys.path.insert(0, {package!r})
    from runner.scripts.path_internals import join_view
    del sys.path[0]
    join_view({arguments!r})
"""


@contextmanager
def writing_into(outputs: Path, working: Path) -> Iterator[None]:
    """Run as if in `working`, but leave all that is written in `outputs`, and read it back."""
    try:
        root, here, scratch = set_up_view(outputs, working), str(working.resolve()), make_scratch()
        arguments = root, here, scratch, [*find_caches(), str(outputs.parent.absolute())]
        start = _START_OF_A_CHILD.format(
            package=str(Path(__file__).parents[2]), arguments=arguments
        )
        Path(site := tempfile.mkdtemp(dir=scratch), "sitecustomize.py").write_text(start, "utf-8")
        path = os.pathsep.join(filter(None, (site, os.environ.get("PYTHONPATH"))))
        with (
            patch.dict(os.environ, PYTHONPATH=path),
            using_scratch(),
            chdir(root + here),
            redirecting(View(*arguments)),
        ):
            yield
    finally:
        collect_outputs(outputs, working)


@contextmanager
def guarding(own: Path, named: Iterable[Path]) -> Iterator[None]:
    """Catch the writes that a view misses. This holds for the rest of the process's life.

    Only `own` and the caches can be written. Where the system cannot see to that, a change to one
    of the `named` paths is an error afterwards.
    """
    rights = dict.fromkeys((str(own), make_scratch(), *find_caches()), _WRITING | _TRUNCATING)
    is_safe = _restrict_writes({tempfile.gettempdir(): _REMOVING_EMPTY_FOLDERS} | rights)
    watched = [] if is_safe else [path.absolute() for path in named]
    before = _stamp_files(watched)
    try:
        with using_scratch():
            yield
    finally:
        shutil.rmtree(make_scratch(), ignore_errors=True)
        after = _stamp_files(watched)
        if changed := [file for file in before if before[file] != after.get(file)]:
            raise DataError(
                f"{changed[0]} was changed during a trial. If native code of the script's writes "
                "it, give that a name that no file has, in the working folder.",
                reason_code=ReasonCode.DATA_CHANGED,
            )


def _stamp_files(paths: list[Path]) -> dict[Path, int]:
    files = (file for path in paths for file in (path, *path.rglob("*")) if file.is_file())
    return {file: file.stat().st_mtime_ns for file in files if file.suffix != ".py"}


def _restrict_writes(rights: dict[str, int]) -> bool:
    """Leave this thread and all that it starts only these rights, by folder, if Landlock can."""
    libc = ctypes.CDLL(None)
    version = libc.syscall(_CREATE_RULESET, None, 0, 1) if sys.platform == "linux" else 0
    if version < 2:  # The first forbids every move to another folder.
        return False
    known = _WRITING | (_TRUNCATING if version > 2 else 0)
    rules = libc.syscall(_CREATE_RULESET, struct.pack("Q", known), 8, 0)
    for folder, allowed in rights.items():
        with suppress(OSError):
            handle = os.open(folder, os.O_PATH)
            libc.syscall(_ADD_RULE, rules, 1, struct.pack("=Qi", allowed & known, handle), 0)
            os.close(handle)
    libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    return bool(libc.syscall(_RESTRICT_SELF, rules, 0) == 0)
