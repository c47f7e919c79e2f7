"""The functions by which Python and native libraries reach files, sent through a trial's view."""

import atexit
import errno
import importlib
import inspect
import os
import re
import shutil
import stat
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial, reduce, wraps
from pathlib import Path
from typing import Any, Self
from unittest.mock import patch

from runner.errors import ConfigError
from runner.scripts.view import NATIVE_WRITE, VIEW, Use, View
from runner.utils.import_hooks import after_import

folders_asked_for: set[str] = set()
"""Those that the running script has called `mkdir` for."""

_TF = "tensorflow.python"
# Each function's first parameters, with the use of those that are paths. `open` goes by the mode.
_FUNCTIONS = {
    "builtins": {"open": "file=open mode"},
    "io": {"open": "file=open mode"},
    "os": {
        "open": "path=open flags",
        **dict.fromkeys(("stat", "lstat", "readlink", "access", "statvfs"), "path=inspect"),
        **dict.fromkeys(("listxattr", "getxattr"), "path=inspect"),
        **dict.fromkeys(("listdir", "scandir"), "path=list"),
        **dict.fromkeys(("chmod", "chown", "utime", "truncate", "setxattr"), "path=change"),
        **dict.fromkeys(("remove", "unlink"), "path=entry"),
        **dict.fromkeys(("mkdir", "rmdir", "chdir"), "path=folder"),
        **dict.fromkeys(("rename", "replace"), "src=entry dst=entry"),
        "link": "src=change dst=entry",
        "symlink": "src dst=entry",
        "system": "command=command",
    },
    "subprocess": {"Popen.__init__": "self args=command _ _ _ _ _ _ _ _ cwd=folder"},
    "sqlite3": dict.fromkeys(("connect", "dbapi2.connect"), "database=change"),
    # These keep a function of the above from when they were imported.
    "tarfile": {"bltn_open": "file=open mode"},
    "bz2": {"_builtin_open": "file=open mode"},
    "glob": {"_StringGlobber.scandir": "path=list", "_StringGlobber.lstat": "path=inspect"},
    "tempfile": {"NamedTemporaryFile": "_ _ _ _ _ _ dir=folder"},
    "numpy.lib._datasource": {"open": "path=open mode"},
    "h5py": {"File.__init__": "self name=open mode"},
    "cv2": {"imread": "filename=read", "imwrite": "filename=create"},
    "pyarrow": {"OSFile": "path=open mode"},  # pandas writes Parquet with it.
    "pyarrow.parquet": {
        "ParquetWriter.__init__": "self where=create",
        "ParquetFile.__init__": "self source=read",
        "read_table": "source=list",
    },
    "ai_edge_litert.interpreter": {"Interpreter.__init__": "self model_path=read"},
    "tensorflow": {
        "io.write_file": "filename=create",
        "io.matching_files": "pattern=read",
        "io.TFRecordWriter.__init__": "self path=create",
        "data.Dataset.cache": "self filename=entry",
        "data.Dataset.save": "self path=folder",
        "data.Dataset.load": "path=list",
        "lookup.TextFileInitializer.__init__": "self filename=read",
        "lite.Interpreter.__init__": "self model_path=read",
        "lite.TFLiteConverter.from_saved_model": "saved_model_dir=list",
        "profiler.experimental.start": "logdir=folder",
    },
    f"{_TF}.lib.io._pywrap_file_io": {
        **dict.fromkeys(("FileExists", "IsDirectory", "Stat", "GetMatchingFiles"), "path=read"),
        **dict.fromkeys(("CreateDir", "RecursivelyCreateDir"), "path=folder"),
        "BufferedInputStream": "filename=read",
        "WritableFile": "filename=open mode",
        "GetChildren": "path=list",
        "CopyFile": "src=read dst=create",
        "RenameFile": "src=entry dst=entry",
        "DeleteFile": "path=entry",
        "DeleteRecursively": "path=empty",
    },
    f"{_TF}.ops.io_ops": {"save_v2": "prefix=prefix", "restore_v2": "prefix=read"},
    f"{_TF}.ops.gen_io_ops": {
        "merge_v2_checkpoints": "checkpoint_prefixes=entry destination_prefix=prefix",
        "matching_files": "pattern=read",
        "read_file": "filename=stream",
    },
    f"{_TF}.ops.gen_dataset_ops": dict.fromkeys(
        ("tf_record_dataset", "text_line_dataset", "fixed_length_record_dataset_v2"),
        "filenames=stream",
    ),
    f"{_TF}.ops.gen_experimental_dataset_ops": {"csv_dataset_v2": "filenames=stream"},
    f"{_TF}.ops.gen_summary_ops": {"create_summary_file_writer": "writer logdir=folder"},
    f"{_TF}.training.py_checkpoint_reader": {"NewCheckpointReader": "filepattern=read"},
    f"{_TF}.saved_model.save": {"save_and_return_nodes": "obj export_dir=folder"},
    f"{_TF}.saved_model.load": {"load_partial": "export_dir=list"},
}
_NATIVE_WRITERS = (
    *("h5py", "cv2", "pyarrow", "pyarrow.parquet", "tensorflow"),
    *(f"{_TF}.lib.io._pywrap_file_io", f"{_TF}.ops.io_ops", f"{_TF}.ops.gen_io_ops"),
)
_MODES: dict[str, Use] = {"x": "entry", "-": "entry", "w": "create", "a": "append", "+": "change"}
_NO_FILE = re.compile(r"$|:memory:|file:|[\w+.-]+://")
_WORD = re.compile(r"""[^\s'"=<>|;&()]+""")
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT

_views: list[View] = []
"""Looked up at each call, since a module that is imported during one trial outlives it."""
_open_folders: dict[int, str] = {}
_thread, _for_good = threading.local(), ExitStack()


@contextmanager
def redirecting(view: View) -> Iterator[None]:
    with ExitStack() as stack:
        for module in _FUNCTIONS:
            stack.enter_context(
                after_import(module, partial(_patch_module, module, stack, _redirect))
            )
        _views.append(view)
        stack.callback(_views.pop)
        stack.callback(_open_folders.clear)
        yield


@contextmanager
def announcing_writes() -> Iterator[None]:
    """Have the libraries that are in use raise `NATIVE_WRITE`."""
    with ExitStack() as stack:
        for module in sys.modules.keys() & _NATIVE_WRITERS:
            _patch_module(module, stack, _announce)
        yield


def spell(path: str) -> str:
    """The absolute path as the script would give it, also in a trial."""
    return _views[-1].spell(path) if _views else os.path.abspath(path)


def join_view(arguments: tuple[str, str, str, list[str]]) -> None:
    """The `sitecustomize` of a Python that a trial starts. It goes on to the one that it hides."""
    ours = sys.modules.pop("sitecustomize")
    sys.path.remove(os.path.dirname(ours.__file__ or ""))
    if os.path.isdir(arguments[0]):  # A child may outlive the trial.
        _for_good.enter_context(redirecting(View(*arguments, is_child=True)))
    importlib.import_module("sitecustomize")  # Python expects that there may be none.


@cache
def make_scratch() -> str:
    """The process's own temporary folder. The common one may hold the user's files."""
    atexit.register(shutil.rmtree, scratch := tempfile.mkdtemp(), ignore_errors=True)
    return scratch


@contextmanager
def using_scratch() -> Iterator[None]:
    """Temporary files go there. `gettempdir` stays, since a script may have its data in that."""
    stock, common, scratch = (
        vars(tempfile)["_sanitize_params"],
        tempfile.gettempdir(),
        make_scratch(),
    )

    def choose(*given: Any) -> tuple[Any, ...]:
        prefix, suffix, folder, kind = stock(*given)
        return prefix, suffix, scratch if folder == common else folder, kind

    with patch.dict(os.environ, TMPDIR=scratch), patch("tempfile._sanitize_params", choose):
        yield


@contextmanager
def making_again(run: Path) -> Iterator[None]:
    """Let a resume get past `mkdir` and `open(..., "x")`, once, for what the run itself made."""
    record, stock_mkdir, stock_open = run.resolve() / ".made", os.mkdir, open
    earlier = set(os.fsdecode(record.read_bytes()).split("\0")) if record.exists() else set()

    def make(name: Any, anew: Callable[[], Any], again: Callable[[], Any]) -> Any:
        path = os.path.abspath(os.fsdecode(name))
        result = again() if path in earlier and os.path.exists(path) else anew()
        earlier.discard(path)
        if VIEW in path or not path.startswith((f"{record.parent}/", f"{tempfile.tempdir}/tmp")):
            with suppress(OSError), stock_open(record, "ab") as file:
                file.write(os.fsencode(path) + b"\0")
        return result

    def mkdir(path: Any, *rest: Any, **options: Any) -> None:
        folders_asked_for.add(spell(os.fsdecode(path)))
        make(path, partial(stock_mkdir, path, *rest, **options), lambda: None)

    @wraps(stock_open)
    def open_file(file: Any, mode: str = "r", *rest: Any, **options: Any) -> Any:
        def open_as(letter: str) -> Any:
            return stock_open(file, mode.replace("x", letter), *rest, **options)

        if "x" not in mode or isinstance(file, int):
            return open_as("x")
        return make(file, partial(open_as, "x"), partial(open_as, "w"))

    vars(open_file)["autograph_info__"] = None
    folders_asked_for.clear()
    with patch("os.mkdir", mkdir), patch("builtins.open", open_file), patch("io.open", open_file):
        yield


def _patch_module(module: str, stack: ExitStack, wrap: Callable[..., Any]) -> None:
    for path, parameters in _FUNCTIONS[module].items():
        *owners, name = path.split(".")
        root: Any = sys.modules[module]
        owner = reduce(lambda one, part: getattr(one, part, None), owners, root)
        if not (stock := getattr(owner, name, None)) and module.startswith(_TF):
            raise ConfigError(f"trialrun needs {module}.{path}, which this TensorFlow lacks.")
        # The others differ by system and by version.
        if stock and (ours := wrap(stock, name, parameters.split())):
            if inspect.ismodule(owner):  # Pickle finds a function by these.
                ours.__module__, ours.__qualname__ = owner.__name__, name
            elif isinstance(inspect.getattr_static(owner, name), classmethod | staticmethod):
                ours = staticmethod(ours)
            stack.enter_context(patch.object(owner, name, ours))
            if stock in os.supports_follow_symlinks:
                os.supports_follow_symlinks.add(ours)


def _announce(stock: Callable[..., Any], function: str, parameters: list[str]) -> Any:
    """None if the function writes no file."""
    names, uses = zip(*(parameter.partition("=")[::2] for parameter in parameters), strict=True)
    written = {
        name: (".index", ".data-00000-of-00001") if use == "prefix" else ("",)
        for name, use in zip(names, uses, strict=True)
        if use in ("open", "create", "prefix") or name == "dst"
    }

    @wraps(stock, updated=())
    def call(*arguments: Any, **options: Any) -> Any:
        given = dict(zip(names, arguments, strict=False)) | options
        for name, suffixes in written.items():
            path: Any = given.get(name)
            path = path.numpy() if hasattr(path, "numpy") else path
            is_read = "open" in uses and _use_of(given.get("mode")) == "read"
            if isinstance(path, str | bytes | os.PathLike) and not is_read:
                for suffix in suffixes:
                    sys.audit(NATIVE_WRITE, os.fsdecode(path) + suffix)
        return stock(*arguments, **options)

    vars(call)["autograph_info__"] = None
    return call if written else None


def _redirect(stock: Callable[..., Any], function: str, parameters: list[str]) -> Any:
    names, uses = zip(*(parameter.partition("=")[::2] for parameter in parameters), strict=True)

    @wraps(stock, updated=())
    def call(*arguments: Any, **options: Any) -> Any:
        if not _views or hasattr(_thread, "is_unredirected"):
            return stock(*arguments, **options)
        given, placed = dict(zip(names, arguments, strict=False)) | options, list(arguments)
        with _unredirected() as view:
            path = None
            for position, (name, use) in enumerate(zip(names, uses, strict=True)):
                if use and name in given:
                    use = _use_of(given.get("mode", given.get("flags"))) if use == "open" else use
                    value, path = _translate_argument(view, name, given[name], use, options)
                    if name in options:
                        options[name] = value
                    else:
                        placed[position] = value
            if function == "mkdir" and path and view.is_made_again(path):
                return None
        try:
            result = stock(*placed, **options)
        except OSError as error:  # The view may be on another disk than the script's path.
            if error.errno != errno.EXDEV or function not in ("rename", "replace"):
                raise
            with _unredirected():
                shutil.move(error.filename, error.filename2)
            return None
        if "flags" in names:
            _open_folders[result] = path or ""
        elif function == "scandir":
            return _Scan(result, given.get("path") or ".")
        elif function in ("listdir", "GetChildren"):
            return [name for name in result if os.fsdecode(name) != VIEW]
        return result

    vars(call)["autograph_info__"] = None  # AutoGraph leaves alone what has this.
    return call


@contextmanager
def _unredirected() -> Iterator[View]:
    _thread.is_unredirected = True
    try:
        yield _views[-1]
    finally:
        del _thread.is_unredirected


def _use_of(mode: Any) -> Use:
    if isinstance(mode, int):
        if not mode & _WRITING:
            return "list"  # It may be a folder, to be listed by its descriptor.
        flags = {"x": os.O_EXCL, "w": os.O_TRUNC, "a": os.O_APPEND, "+": _WRITING}
        mode = "".join(letter for letter, flag in flags.items() if mode & flag)
    letters = os.fsdecode(mode) if isinstance(mode, str | bytes) else "r"
    return next((use for letter, use in _MODES.items() if letter in letters), "read")


def _translate_argument(
    view: View, name: str, value: Any, use: Any, options: dict[str, Any]
) -> tuple[Any, str | None]:
    """The argument's new value, and its path in the view if it is one."""
    if isinstance(value, list | tuple):
        return [_translate_argument(view, name, one, use, options)[0] for one in value], None
    if type(value).__module__.startswith(_TF) and sys.modules["tensorflow"].is_tensor(value):
        return _translate_tensor(view, value, use), None
    if not isinstance(value, str | bytes | os.PathLike) or _NO_FILE.match(
        text := os.fsdecode(value)
    ):
        return value, None
    if use == "command":
        return _WORD.sub(lambda word: view.prepare_word(word[0]), text), None
    key = f"{name}_dir_fd" if name in ("src", "dst") and "dir_fd" not in options else "dir_fd"
    if options.get(key) is not None and not os.path.isabs(text):
        if not (folder := _open_folders.get(options[key])):
            return value, None
        del options[key]
        path = value = text = os.path.normpath(os.path.join(folder, text))
    elif view.is_shared(path := view.spell(text)):
        return value if os.path.isabs(text) else path, None
    is_folder = text.endswith("/")
    place = view.locate(path, "folder" if is_folder and use == "entry" else use)
    is_plain = not os.path.isabs(text) and ".." not in text.lstrip("./").split("/")
    # A relative path stays as it is wherever it can, since it shows in messages and results.
    if place == text or (is_plain and place == os.path.abspath(text)):
        return value, path
    if is_plain and use != "inspect" and place == path and os.getcwd().startswith(view.root):
        return value, path
    place += "/" * is_folder
    return os.fsencode(place) if isinstance(value, bytes) else place, path


def _translate_tensor(view: View, tensor: Any, use: Use) -> Any:
    import numpy as np
    import tensorflow as tf  # Late, since every Python that a trial starts imports this module.

    def translate(paths: Any) -> Any:
        places = _translate_argument(view, "", np.ravel(paths).tolist(), use, {})[0]
        return np.array(places, object).reshape(np.shape(paths))

    def translate_later(paths: Any) -> Any:
        with _unredirected():
            return translate(paths)

    if (paths := tf.get_static_value(tensor)) is not None:
        return tf.constant(translate(paths), tf.string)
    if use == "create":
        return tf.numpy_function(translate_later, [tensor], tf.string)
    if use == "stream" and (written := view.written_pattern()):
        pattern = f"^(?:{re.escape(view.root)})?({written})"
        return tf.strings.regex_replace(tensor, pattern, rf"{view.root}\1")
    return tensor  # A SavedModel's own functions, which must not hold this trial's paths.


class _Scan:
    """`os.scandir`'s iterator, with the paths that the script spelt and without our links."""

    def __init__(self, entries: Any, folder: Any) -> None:
        self._entries, self._folder, self.close = entries, folder, entries.close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        while os.fsdecode((entry := next(self._entries)).name) == VIEW:
            pass
        if isinstance(self._folder, int):
            return entry
        path = os.path.join(self._folder, entry.name)
        return entry if path == entry.path and not entry.is_symlink() else _Entry(entry.name, path)


class _Entry:
    """An `os.DirEntry` that asks the view."""

    def __init__(self, name: str, path: str) -> None:
        self.name, self.path = name, path

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def _is(self, kind: Callable[[int], bool], follow_symlinks: bool) -> bool:
        with suppress(FileNotFoundError):
            return kind(self.stat(follow_symlinks=follow_symlinks).st_mode)
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, follow_symlinks=False)

    def is_junction(self) -> bool:
        return False
