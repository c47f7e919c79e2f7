"""Finding the images in a data set's folders, the split of each, and the files that are skipped."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from runner.core.constraints import Paths
from runner.core.source import SPLITS, Context, Split
from runner.datasets.paths import require_folder
from runner.datasets.splits import read_parts
from runner.errors import DataError
from runner.serving.files import files_in, format_list, is_hidden
from runner.utils.terminal import log
from runner.workloads.images import image_files

_SPELLINGS: dict[Split, str] = {
    "train": "train training trn",
    "val": "val valid validation validate validating dev eval evaluation",
    "test": "test testing tests tst holdout",
}
_SPLIT_FOR = {word: split for split, words in _SPELLINGS.items() for word in words.split()}
_FILLER = re.compile(r"(datasets?|data|sets?|split|images?|imgs?)$")


class ListedFile(NamedTuple):
    file: Path
    root: Path
    parts: tuple[str, ...]
    """The path below the root, without any folder that is named for a split."""
    split: Split


class Listing:
    """The images under `data.path`, `data.val_path` and `data.test_path`."""

    def __init__(
        self,
        context: Context,
        paths: tuple[Paths, Paths | None, Paths | None],
        *,
        holding: str,
        may_be_flat: bool = False,
    ) -> None:
        """`holding` says what a root should hold. A flat split has no subfolders of its own."""
        self.entries: list[ListedFile] = []
        self.other_files: list[Path] = []
        """The files that are not images."""
        self._context, self._skipped = context, dict[Path, str]()
        self._split_folders: dict[Path, Split] = {}
        roots = read_parts(lambda roots: [require_folder(root, holding) for root in roots], *paths)
        for split, folders in roots.items():
            for root in folders:
                inner = {}
                if split == "train":
                    classes = context.spec.classes if context.spec else ()
                    inner = _split_folders(root, classes, may_be_flat)
                self._add(root, split, inner, replaced=roots.keys() - {"train"})

    def _add(
        self, root: Path, split: Split, inner: dict[Path, Split], replaced: set[Split]
    ) -> None:
        self._split_folders |= inner
        for file in files_in(root):
            folders = [folder for folder in file.parents if folder in inner] if inner else []
            if not image_files.is_image(file):
                self.other_files.append(file)
                self.skip(file, "is not in an image format that this run reads")
            elif inner and not folders:
                self.skip(file, "is in no split's folder")
            elif folders and inner[folders[0]] in replaced:
                self.skip(file, f"is replaced by data.{inner[folders[0]]}_path")
            else:
                names = {folder.name for folder in folders}
                parts = tuple(part for part in file.relative_to(root).parts if part not in names)
                self.entries.append(
                    ListedFile(file, root, parts, inner[folders[0]] if inner else split)
                )

    def skip(self, file: Path, reason: str) -> None:
        self._skipped[file] = reason

    def mark_used(self, file: Path) -> None:
        """Note that a file was read after all, though not as an image."""
        self._skipped = {
            other: why for other, why in self._skipped.items() if not _is_same(other, file)
        }

    def keep(self, is_wanted: Callable[[ListedFile], bool], otherwise: str) -> None:
        for entry in self.entries:
            if not is_wanted(entry):
                self.skip(entry.file, otherwise)
        self.entries = [entry for entry in self.entries if entry.file not in self._skipped]

    def by_split(self) -> dict[Split, list[ListedFile]]:
        """A trained model is scored on one split: the test folder, or the nearest there is."""
        found = {
            split: entries
            for split in SPLITS
            if (entries := [entry for entry in self.entries if entry.split == split])
        }
        if self._context.spec:
            *_, scored = found
            self.keep(lambda entry: entry.split == scored, f"is not in the {scored} split")
            return {"test": found[scored]}
        if "train" not in found:
            raise self.error("data.path has no labelled images to train on. Add a folder train/.")
        return found

    def _skipped_lines(self) -> list[str]:
        return [f"{file} {reason}." for file, reason in self._skipped.items()]

    def error(self, problem: str) -> DataError:
        return DataError(format_list(problem, self._skipped_lines()))

    @property
    def notes(self) -> list[str]:
        splits = {entry.split for entry in self.entries}
        names = {
            folder.name: None for folder, split in self._split_folders.items() if split in splits
        }
        return [f"split by folder: {', '.join(names)}"] if names else []

    @property
    def warnings(self) -> list[str]:
        return skipped_warnings(self._skipped_lines())


def skipped_warnings(lines: Sequence[str]) -> list[str]:
    """The warning names the first few files, and the log all of them."""
    if not lines:
        return []
    log("\n  ".join(["Skipped files:", *lines]))
    return [format_list(f"files that are skipped: {len(lines):,}", lines)]


def _is_same(first: Path, second: Path) -> bool:
    return first.name == second.name and first.resolve() == second.resolve()


def _subfolders(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if entry.is_dir() and not is_hidden(entry))


def _split_folders(root: Path, classes: Sequence[str], may_be_flat: bool) -> dict[Path, Split]:
    """The splits' folders: in the root, as in train/cat, or one level down, as in cat/train."""
    folders = [folder for folder in _subfolders(root) if folder.name not in classes]
    found = _named_for_splits(folders)
    train = [folder for folder, split in found.items() if split == "train"]
    # Beside `car` and `plane`, `train` is a class.
    has_examples = train and (may_be_flat or _subfolders(train[0]))
    if found and (len(found) == len(_subfolders(root)) or (has_examples and len(found) > 1)):
        # An archive often unpacks to train/train.
        return found | {folder / folder.name: split for folder, split in found.items()}
    found = {}
    for folder in _subfolders(root):
        inner = _subfolders(folder)
        if len(named := _named_for_splits(inner)) == len(inner):
            found |= named
    return found if {"train"} < set(found.values()) else {}


def _named_for_splits(folders: Sequence[Path]) -> dict[Path, Split]:
    """The rest of their names must agree: seg_train and seg_test, but not train and test_tube."""
    parsed = {folder: words for folder in folders if (words := _parse(folder.name))}
    rests = [rest for split, rest in parsed.values() if split == "train"]
    rest = min(rests, key=len, default=[])
    found = {folder: split for folder, (split, other) in parsed.items() if other == rest}
    return found if not rest or len(set(found.values())) > 1 else {}


def _parse(name: str) -> tuple[Split, list[str]] | None:
    """The split that a name speaks of, and its other words."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()
    words = [_FILLER.sub("", word) for word in re.findall(r"[^\W\d_]+", spaced)]
    splits = {_SPLIT_FOR[word] for word in words if word in _SPLIT_FOR}
    rest = [word for word in words if word and word not in _SPLIT_FOR]
    return (splits.pop(), rest) if len(splits) == 1 else None
