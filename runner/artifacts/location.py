"""Where some weights are. Nothing here imports TensorFlow."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from runner.artifacts.packages import require_known_kind
from runner.errors import ConfigError, DataError
from runner.store.folder import Folder, SweepFolder
from runner.utils.downloads import cache_folder, download, file_sha256

_CHECKSUM = re.compile(r"(.*)#sha256=(\w*)", re.DOTALL)
_MOMENT = re.compile(r"(.+)@(best|last|\d+)", re.DOTALL)
_ENDINGS_OF_FILES = (".keras", ".h5", ".npz", ".tflite", ".gz", ".tgz")


@dataclass(frozen=True)
class InRun:
    folder: Folder
    moment: str = "best"
    """`best`, `last` or a step."""

    def __str__(self) -> str:
        return self.folder.ref + f"@{self.moment}" * (self.moment != "best")


Location = InRun | Path


def archive_name(model: str, data: str) -> str:
    return f"models_{model}_at_{data}.tar.gz"


def is_url(ref: str) -> bool:
    return ref.lower().startswith(("http://", "https://"))


def locate(ref: str, find_folder: Callable[[str], Folder], archive: str | None = None) -> Location:
    """`archive` is the name to ask for at a URL that ends in a slash."""
    ref, sha256 = found.groups() if (found := _CHECKSUM.fullmatch(ref)) else (ref, None)
    if sha256 is not None and len(sha256 := sha256.lower()) != 64:
        raise ConfigError(f"#sha256={sha256} is not a checksum, which has 64 hexadecimal digits.")
    if is_url(ref):
        return _downloaded(ref, sha256, archive)
    path = Path(ref).expanduser().absolute()
    if path.is_file():
        if sha256 and (actual := file_sha256(path)) != sha256:
            raise DataError(f"{path} has the SHA-256 {actual}, not {sha256}.")
        return path
    if sha256 or (ref.lower().endswith(_ENDINGS_OF_FILES) and not path.exists()):
        raise ConfigError(f"There is no file {path}. Check the path.")
    if (path / "saved_model.pb").is_file():
        return path
    ref, moment = found.groups() if (found := _MOMENT.fullmatch(ref)) else (ref, "best")
    return InRun(_best_run(find_folder(ref)), moment)


def _best_run(folder: Folder) -> Folder:
    if not isinstance(folder, SweepFolder):
        return folder
    if winner := folder.state().winner:
        return folder.trial(winner.trial)
    raise ConfigError(f"The sweep {folder.ref} has no best trial yet. Name one: {folder.ref}/0.")


def _downloaded(url: str, sha256: str | None, archive: str | None) -> Path:
    if url.endswith("/") and archive is None:
        raise ConfigError(f"{url} is a folder. Add the file's name.")
    url += archive if archive and url.endswith("/") else ""
    name = Path(unquote(urlsplit(url).path)).name or "model"
    key = hashlib.sha256((sha256 or url).encode()).hexdigest()[:24]
    download(url, file := cache_folder() / "models" / key / name, sha256, check=require_known_kind)
    return file
