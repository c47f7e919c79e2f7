"""A trial's own view of the file system, which is a folder inside the trial's.

It has real folders along each path that was written to, and links to everything else, so even
native code finds its files by relative paths. Before a write, a link gives way to a folder of links
or to a copy.
"""

import fcntl
import os
import re
import shutil
import sysconfig
from contextlib import suppress
from glob import escape, glob
from importlib.util import find_spec
from os.path import basename, dirname, expanduser, isdir, isfile, islink, join, lexists
from pathlib import Path
from typing import Literal

VIEW = ".trialrun-view"
"""No listing shows it, or a walk through the working folder would never end."""
Use = Literal[
    "read",
    "stream",  # Read, perhaps by a path that a graph computes.
    "inspect",  # Look at it, but not at our link.
    "list",
    "create",
    "change",  # Write, keeping the content.
    "append",
    "entry",  # Add, move or remove the name.
    "folder",  # Write in it.
    "empty",  # Remove all below it, following links.
    "prefix",  # Write a checkpoint.
]

NATIVE_WRITE = "trialrun.write"
"""The audit event for a path that a library writes past Python's `open`."""
OUTSIDE = "_outside"
"""The outputs whose paths are not in the working folder."""

_MARK = "/./."
"""Starts the target of each of our links, which tells them from the script's."""
_CACHES = ("/dev", "/proc", "/sys", "/tmp/.keras", "~/Library/Caches", "~/scikit_learn_data")
_LIBRARY_CACHES = {
    "tensorflow_datasets": "~/tensorflow_datasets",
    "tensorflow_hub": "/tmp/tfhub_modules",
    "nltk": "~/nltk_data",
    "gensim": "~/gensim-data",
}
_CACHE_VARIABLES = (
    *("KERAS_HOME", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE"),
    *("TFDS_DATA_DIR", "TFHUB_CACHE_DIR", "KAGGLEHUB_CACHE", "MPLCONFIGDIR"),
)
_LINKED_PARENTS = 2  # For native code that reads `../../data`.
_MOST_NAMED = 200


def find_caches(*, may_make: bool = True) -> list[str]:
    """The folders that all trials write in place. The guard can only allow those that exist."""
    wanted = ["~/.cache", *filter(None, map(os.environ.get, _CACHE_VARIABLES))]
    wanted += [cache for library, cache in _LIBRARY_CACHES.items() if find_spec(library)]
    for cache in wanted if may_make else ():
        with suppress(OSError):
            os.makedirs(expanduser(cache))
    found = [os.path.abspath(expanduser(cache)) for cache in (*wanted, *_CACHES)]
    found += glob(f"{escape(expanduser('~'))}/.*")
    found += map(sysconfig.get_path, ("purelib", "scripts"))  # A script may run pip.
    large = (cache for cache in found if basename(cache) in (".cache", ".keras", "huggingface"))
    found += [link for cache in large for link in glob(f"{escape(cache)}/*") if islink(link)]
    return list(filter(isdir, found))


def set_up_view(outputs: Path, working: Path) -> str:
    """Make a trial's view, with the outputs that it has so far, and return its root."""
    collect_outputs(outputs, working)
    root, inside = _places(outputs, working)
    if (outputs / OUTSIDE).exists():
        (outputs / OUTSIDE).rename(root)
    inside.parent.mkdir(parents=True, exist_ok=True)
    outputs.mkdir(exist_ok=True)
    outputs.rename(inside)
    return str(root)


def collect_outputs(outputs: Path, working: Path) -> None:
    """Take down a view, even one that a killed process left, and keep only what was written."""
    root, inside = _places(outputs, working)
    for folder, folders, files in os.walk(root, topdown=False):
        for path in (join(folder, name) for name in (*folders, *files)):
            original = path.removeprefix(str(root))
            if _source_of(path) or _is_unchanged_copy(path, original):
                os.unlink(path)
            elif isdir(original):
                with suppress(OSError):  # It holds outputs.
                    os.rmdir(path)
    if inside.exists():
        inside.rename(outputs)
    for parent in inside.parents[: len(inside.parts) - len(root.parts)]:
        with suppress(OSError):
            parent.rmdir()
    if root.exists():
        outputs.mkdir(exist_ok=True)
        root.rename(outputs / OUTSIDE)


def _places(outputs: Path, working: Path) -> tuple[Path, Path]:
    root = outputs.parent.resolve() / VIEW
    return root, root.joinpath(*working.resolve().parts[1:])


def _is_unchanged_copy(path: str, original: str) -> bool:
    if islink(path) or not (isfile(path) and isfile(original)):
        return False
    return len({(each.st_size, each.st_mtime_ns) for each in map(os.stat, (path, original))}) == 1


def _source_of(path: str) -> str | None:
    """What `path` stands in for, if it is a link of ours."""
    with suppress(OSError):
        if (target := os.readlink(path)).startswith(_MARK):
            return target.removeprefix(_MARK)
    return None


class View:
    """The file system as one trial sees it. Paths are absolute, as the script would spell them."""

    def __init__(
        self, root: str, working: str, scratch: str, shared: list[str], *, is_child: bool = False
    ) -> None:
        self.root, self._working, self._scratch = root, working, scratch
        self._shared = {dirname(root), scratch, *shared}
        self._sources: dict[str, str] = {}
        """For each folder of the view, the folder whose entries it shows."""
        self._filled: set[str] = set()
        self._shown: set[str] = set()
        """No entry is linked twice, so what the script has removed stays away."""
        self._made: set[str] = set()
        near = {working, *map(str, Path(working).parents[:_LINKED_PARENTS])}
        for place, _, files in list(os.walk(root)):
            self._shown.add(folder := self.spell(place))
            is_whole = files or folder in near or Path(folder).is_relative_to(working)
            if not (is_whole and is_child):  # What its parent has removed stays away.
                self._sources[folder] = folder
            if is_whole:
                self._fill(folder)

    def spell(self, path: str) -> str:
        path = os.path.abspath(path)
        is_in_view = f"{path}/".startswith(f"{self.root}/")
        return (path.removeprefix(self.root) or "/") if is_in_view else path

    def is_shared(self, path: str) -> bool:
        while path != self._working and path != (parent := dirname(path)):
            if path in self._shared:
                return True
            path = parent
        return False

    def locate(self, path: str, use: Use) -> str:
        """Where `path` really is, having made it safe for this use."""
        lock = os.open(self._scratch, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Against the trial's other threads and processes.
            if use in ("read", "stream", "inspect", "list"):
                return self._find(path, use)
            if use == "prefix":  # Its other files are put in place by renaming.
                return self.root + self._prepare(f"{path}.index", "create").removesuffix(".index")
            return self.root + self._prepare(path, use)
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # A fork may keep it open.
            os.close(lock)

    def is_made_again(self, path: str) -> bool:
        """Whether a `mkdir` meets a folder of the user's, or one from before a resume."""
        is_first = path not in self._made
        self._made.add(path)
        return is_first and isdir(self.root + path)

    def written_pattern(self) -> str | None:
        """Matches the absolute paths that lead elsewhere in the view than outside of it."""
        paths = set()
        for place, folders, files in os.walk(self.root):
            names = (name for name in (*folders, *files) if not _source_of(join(place, name)))
            paths |= {path for name in names if not isdir(path := self.spell(join(place, name)))}
            folders[:] = [name for name in folders if self.spell(join(place, name)) not in paths]
        if len(paths) > _MOST_NAMED:
            paths = set(map(dirname, paths))
        return f"(?:{'|'.join(map(re.escape, sorted(paths)))})(?:/|$)" if paths else None

    def prepare_word(self, word: str) -> str:
        """A word of a command, which may name a file that the command changes."""
        path, is_absolute = self.spell(word), os.path.isabs(word)
        # `/^a/` is a pattern, and `/bin:/usr/bin` a list.
        is_path = path != "/" and ":" not in word and lexists(Path(*Path(path).parts[:2]))
        if self.is_shared(path) or not is_path:
            return word
        found = self.locate(path, "inspect")
        is_users = isfile(found) and not found.startswith(self.root)
        if is_users and (os.access(found, os.X_OK) or not os.access(found, os.W_OK)):
            return word  # A program may look for its parts beside itself.
        place = self.locate(path, "change" if isfile(found) else "folder")
        return place + "/" * word.endswith("/") if is_absolute else word

    def _find(self, path: str, use: Use) -> str:
        part = "/"
        for name in filter(None, path.split("/")):
            parent, part = part, join(part, name)
            if parent in self._filled:
                self._show(part)  # It may be new since then.
            if source := _source_of(self.root + part):
                if use == "inspect" and part == path:
                    return source
                return path if source == part else self.root + path
            if not lexists(self.root + part):
                if parent in self._sources and parent not in self._filled:
                    return path  # Nothing was written there.
                break
        if use == "list":
            self._filled.discard(path)
            self._fill(path)
        return self.root + path

    def _prepare(self, path: str, use: Use) -> str:
        path = join(self._own(dirname(path)), basename(path))
        self._fill(dirname(path))
        self._show(path)
        place = self.root + path
        source = _source_of(place)
        if use == "entry":
            self._fill(path)
        elif islink(place) and not source:
            return self._prepare(self._follow(path), use)
        elif isdir(place):
            self._fill(self._own(path))
            if use == "empty":
                _remove_links(place)
        elif source and use not in ("folder", "empty") and (isfile(source) or not lexists(source)):
            os.unlink(place)
            if use in ("change", "append") and isfile(source):
                # A copy with the old time is dropped in the end. An append may still be buffered.
                (shutil.copy if use == "append" else shutil.copy2)(source, place)
        return path

    def _own(self, folder: str) -> str:
        """Make a folder real in the view, if it exists. Returns it with its own links followed."""
        if folder == "/":
            return folder
        self._show(folder := join(self._own(dirname(folder)), basename(folder)))
        place = self.root + folder
        if not (islink(place) and isdir(place)):
            return folder
        if not (source := _source_of(place)):
            return self._own(self._follow(folder))
        # It is filled under another name, since a pipeline may be reading through the link.
        os.mkdir(draft := f"{place}{VIEW}")
        for name in _list(source):
            os.symlink(_MARK + join(source, name), join(draft, name))
            self._shown.add(join(folder, name))
        os.unlink(place)
        os.rename(draft, place)
        self._sources[folder] = source
        self._filled.add(folder)
        return folder

    def _follow(self, link: str) -> str:
        return self.spell(join(dirname(link), os.readlink(self.root + link)))

    def _fill(self, folder: str) -> None:
        if folder in self._sources and folder not in self._filled:
            self._filled.add(folder)
            for name in _list(self._sources[folder]):
                self._show(join(folder, name))

    def _show(self, path: str) -> None:
        if path in self._shown or not (folder := self._sources.get(dirname(path))):
            return
        if lexists(source := join(folder, basename(path))):
            self._shown.add(path)
            with suppress(FileExistsError, FileNotFoundError):  # It is replaced, or removed.
                os.symlink(_MARK + source, self.root + path)


def _list(folder: str) -> list[str]:
    with suppress(OSError):  # There is none, or it may only be passed through.
        return [name for name in os.listdir(folder) if name != VIEW]
    return []


def _remove_links(folder: str) -> None:
    for parent, folders, files in os.walk(folder):
        for path in (join(parent, name) for name in (*folders, *files)):
            if islink(path):
                os.unlink(path)
