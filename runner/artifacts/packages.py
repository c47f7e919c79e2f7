"""The file formats of a stored model, each with its signature. Nothing here needs TensorFlow."""

import gzip
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Literal

from runner.datasets.cache import Facts, cached
from runner.errors import DataError
from runner.serving.signature import NAME, Signature
from runner.store import migrate
from runner.store.outgoing import screen_model
from runner.utils.downloads import cache_folder
from runner.utils.files import PARTIAL, file_sha256

Kind = Literal["keras", "weights", "checkpoint", "saved_model", "litert", "archive"]

LARGEST_UNPACKED = 8 << 30
MOST_MEMBERS = 1000
IN_A_SAVED_MODEL = f"assets.extra/{NAME}"

_ZIP_TIME = (1980, 1, 1, 0, 0, 0)
_LONGEST_HEADER = 1 << 20


def kind_of(path: Path) -> Kind:
    """The file's kind, judged by its content, since a URL's name may not say."""
    if path.is_dir():
        return "saved_model"
    with path.open("rb") as stream:
        head = stream.read(8)
    if head.startswith(b"\x1f\x8b"):
        return "archive"
    if head.startswith(b"\x89HDF"):
        return "weights"
    if head.endswith(b"TFL3"):
        return "litert"
    with reading(path), zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > LARGEST_UNPACKED:
            raise _too_large(path)
        return "checkpoint" if "state.json" in archive.namelist() else "keras"


def require_known_kind(file: Path) -> None:
    """Check that a download is an intact model file, before it is kept."""
    if (kind := kind_of(file)) == "archive":
        unpack_to_cache(file)
    elif kind == "keras":
        with reading(file), zipfile.ZipFile(file) as archive:
            if archive.testzip():
                raise zipfile.BadZipFile("a checksum does not match")


@contextmanager
def reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (
        OSError,
        EOFError,
        KeyError,
        ValueError,
        NotImplementedError,
        RuntimeError,
        zlib.error,
        zipfile.BadZipFile,
        tarfile.TarError,
    ) as error:
        raise DataError(
            f"{_shown(file)} is damaged, or is not a model or weights ({error}). Get it again."
        ) from error


def _shown(file: Path) -> str:
    is_arriving = file.is_relative_to(cache_folder()) and file.name.startswith(PARTIAL)
    return "The download" if is_arriving else str(file)


def _too_large(file: Path) -> DataError:
    return DataError(
        f"{_shown(file)} would unpack to more than {LARGEST_UNPACKED >> 30} GB or "
        f"{MOST_MEMBERS:,} files, which is the limit."
    )


def signature_in(path: Path) -> Signature | None:
    """The signature in a Keras file, a SavedModel or a LiteRT file, if trialrun wrote it."""
    with reading(path):
        if path.is_dir():
            file = path / IN_A_SAVED_MODEL
            return migrate.signature(file.read_bytes(), path) if file.is_file() else None
        if not zipfile.is_zipfile(path):
            return None
        with zipfile.ZipFile(path) as archive:
            is_signed = NAME in archive.namelist()
            return migrate.signature(archive.read(NAME), path) if is_signed else None


def sign(path: Path, signature: Signature) -> None:
    """Store the signature in a model. A LiteRT file gets a zip appended, as its tools do."""
    if path.is_dir():
        file = path / IN_A_SAVED_MODEL
        file.parent.mkdir(exist_ok=True)
        file.write_text(signature.to_json(), "utf-8")
        return
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(
            zipfile.ZipInfo(NAME, _ZIP_TIME), signature.to_json(), zipfile.ZIP_DEFLATED
        )


def pack(folder: Path, file: Path, only: Container[str] | None = None) -> None:
    with tarfile.open(file, "w:gz") as archive, tempfile.TemporaryDirectory() as scratch:
        for member in sorted(folder.iterdir()):
            if only is None or member.name in only:
                archive.add(screen_model(member, Path(scratch)), member.name, filter=_anonymous)


def _anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


class _Bounded(gzip.GzipFile):
    """`tarfile` reads a header of any stated length into memory, and all else in small pieces."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= _LONGEST_HEADER:
            raise tarfile.TarError("a header is too long")
        return super().read(size)


def unpack_to_cache(file: Path) -> Path:
    """Unpack an archive into the cache, and return the folder."""

    def unpack(into: Path) -> Facts:
        with (
            reading(file),
            _Bounded(file) as stream,
            tarfile.open(fileobj=stream, mode="r:") as archive,
        ):
            size = 0
            for count, member in enumerate(archive, 1):
                _require_inside(member, file)
                size += member.size
                if size > LARGEST_UNPACKED or count > MOST_MEMBERS:
                    raise _too_large(file)
                archive.extract(member, into, filter="data")
            while stream.read(_LONGEST_HEADER):  # The checksum is at the very end.
                if stream.tell() > 2 * LARGEST_UNPACKED:
                    raise _too_large(file)
        if not ((into / NAME).is_file() and (into / "model.keras").is_file()):
            raise DataError(f"{_shown(file)} was not made by trialrun export --format archive.")
        return {}

    return cached("archives", file_sha256(file), unpack)[0]


def _require_inside(member: tarfile.TarInfo, file: Path) -> None:
    name = PurePosixPath(member.name)
    if name.is_absolute() or ".." in name.parts or not (member.isfile() or member.isdir()):
        raise DataError(
            f"{_shown(file)} is refused: its member {member.name} is a link, a device, or outside "
            "its folder."
        )
