"""The user's own Python: importing it, and keeping it as it was when a run began."""

import ast
import filecmp
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import psutil

from runner.errors import ConfigError
from runner.usercode import from_python, user_files
from runner.usercode.bytecode import functions_in, has_code, has_constants
from runner.usercode.imports import SeededImports
from runner.usercode.script_files import HYDRA_FOLDER, ScriptFile
from runner.utils.files import file_sha256

_OURS = ("runner", "trialrun", "hydra_plugins")
_INSTALLED = ("site-packages", "dist-packages")
_OUR_FOLDERS = [
    Path(__file__).parents[1],
    *(Path(__file__).parents[2] / name for name in ("models", "data", "conf", "hydra_plugins")),
]

_imported: dict[str, tuple[Path, int]] = {}
"""The user's modules that earlier runs in this process imported, with each file's time."""
_imported_from: list[str] = []
_entered: list[tuple[float, set[str]]] = []
"""When each open `importable` was entered, and the modules that had been imported by then."""
_unedited: set[tuple[str, float]] = set()
"""The files that matched their imported modules, each with its time."""


@contextmanager
def importable(snapshot: Path | None = None) -> Iterator[None]:
    """Put the working folder on the import path, behind a run's `snapshot` of it."""
    folders = [str(folder) for folder in (snapshot, Path.cwd()) if folder]
    _forget_if_stale(folders)
    before = set(sys.modules)
    sys.path[:0] = folders
    sys.meta_path.insert(sys.meta_path.index(PathFinder), seeded_imports)
    # Only for these folders: `importlib.invalidate_caches` takes longer than a prediction does.
    for path in [path for path in sys.path_importer_cache if path.startswith(tuple(folders))]:
        del sys.path_importer_cache[path]
    dont_write_bytecode = sys.dont_write_bytecode
    if snapshot:
        sys.dont_write_bytecode = True  # Reading a run changes nothing.
    _entered.append((time.time(), before))
    try:
        with user_files.using(snapshot):
            yield
    finally:
        _entered.pop()
        sys.meta_path.remove(seeded_imports)
        sys.dont_write_bytecode = dont_write_bytecode
        for folder in folders:
            sys.path.remove(folder)
        for name in sys.modules.keys() - before:
            if (file := _file_of(name)) and file.startswith(tuple(folders)) and is_user_file(file):
                with suppress(OSError):
                    _imported[name] = Path(file), Path(file).stat().st_mtime_ns


def _forget_if_stale(folders: list[str]) -> None:
    """Forget what an earlier run in a notebook imported, if this run would store other code."""
    is_edited = any(
        not file.exists() or file.stat().st_mtime_ns != then for file, then in _imported.values()
    )
    if is_edited or folders != _imported_from:
        for name in _imported:
            if not (name == from_python.MODULE and from_python.is_live()):
                sys.modules.pop(name, None)
        _imported.clear()
    _imported_from[:] = folders


def hand_over(module: str) -> None:
    """Keep a module as it was imported, since the caller has passed in something from it."""
    _imported.pop(module, None)


def is_bypassed(snapshot: Path) -> bool:
    """Whether the caller has imported its own copy of a stored module, which would be what runs."""
    names = {entry.stem for entry in snapshot.glob("*") if entry.is_dir() or entry.suffix == ".py"}
    ours = _imported.keys() - {from_python.MODULE}
    return from_python.is_live() or any(
        is_user_file(_file_of(name) or "<none>")
        for name in list(sys.modules)
        if name.partition(".")[0] in names and name not in ours
    )


def _file_of(module: str) -> str | None:
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else None


def edited_since(config: Any, stored: Path) -> list[str]:
    """The stored files, and the objects passed from Python, that differ from the present ones."""
    with tempfile.TemporaryDirectory() as scratch, _on_path(str(Path.cwd())):
        present = Path(scratch)
        with user_files.using(present):  # Not an earlier run's copy, if one is in use.
            snapshot(config, present)
        files = [file.relative_to(present) for file in present.rglob("*") if file.is_file()]
        edited = sorted(
            str(file)
            for file in files
            if (stored / file).is_file()
            and file.parts[0] != from_python.FOLDER
            and not filecmp.cmp(present / file, stored / file, False)
        )
    record = from_python.current_record()
    return [*edited, *record.changes_since(stored)] if record else edited


@contextmanager
def _on_path(folder: str) -> Iterator[None]:
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)


def _require_as_imported(relative: Path, source: Path) -> None:
    """Raise if this process has imported the module, and its file has been edited since."""
    name = ".".join(relative.with_suffix("").parts).removesuffix(".__init__")
    file = _file_of(name)
    if not (file and Path(file).is_file()) or name in _imported:  # Those are imported anew.
        return
    module, edited_at = sys.modules[name], Path(file).stat().st_mtime
    entries = (entered for entered, before in _entered if name not in before)
    earliest_import = max(entries, default=psutil.Process().create_time())
    if edited_at <= earliest_import or (file, edited_at) in _unedited:
        return
    text, cached = source.read_bytes(), Path(vars(module).get("__cached__") or "")
    codes = [one.__code__ for one in functions_in(module) if one.__code__.co_filename == file]
    # After an import of the present text, a constant that differs was set by the caller.
    is_compiled = cached.is_file() and cached.stat().st_mtime >= edited_at
    if not (has_code(text, codes) and (is_compiled or has_constants(text, module))):
        raise ConfigError(
            f"{name} was edited after it was imported, so the run would store other code than it "
            f"trains. Start again, or in a notebook call importlib.reload({name})."
        )
    _unedited.add((file, edited_at))


def installed_digests(config: Any) -> dict[str, str]:
    """A digest of each imported module that a config names. An installed one is not copied."""
    modules = {target.rpartition(".")[0] for target in targets_in(config) if not is_stock(target)}
    return {module: digest for module in sorted(modules) if (digest := module_digest(module))}


def module_digest(module: str) -> str | None:
    """None unless it has been imported from a file."""
    file = _file_of(module)
    return file_sha256(Path(file))[:16] if file and Path(file).is_file() else None


def is_user_file(filename: str) -> bool:
    path = Path(filename)
    is_installed = any(part in _INSTALLED for part in path.parts)
    is_ours = any(path.is_relative_to(folder) for folder in _OUR_FOLDERS)
    is_python = path.is_relative_to(Path(ast.__file__).parent) or filename.startswith("<")
    return not (is_installed or is_ours or is_python)


seeded_imports = SeededImports(is_user_file)


def is_user_module(name: str) -> bool:
    """Whether a module is the user's own. A script and a notebook count too."""
    if name == "__main__" or name not in sys.modules:
        return True
    return is_user_file(_file_of(name) or "<built in>")


def is_ours(target: str) -> bool:
    return target.startswith("runner.")


def is_stock(target: str) -> bool:
    return is_ours(target) or target.startswith("keras.")


def is_named_in(config: Any) -> bool:
    return not all(map(is_stock, targets_in(config)))


def targets_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("_target_"), str):
        yield value["_target_"]
        # In a task of ours, a loss with a dot in its name is not one of Keras's.
        if value["_target_"].startswith(("runner.tasks.", "runner.workloads.")):
            names = _strings_in([value.get("loss"), value.get("metrics")], "_target_")
            yield from (name for name in names if "." in name)
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from targets_in(item)


def _strings_in(value: Any, unless: str = "") -> Iterator[str]:
    """Every string, except those in a dictionary that has the key `unless`."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list) or (isinstance(value, dict) and unless not in value):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(item, unless)


def arguments_in(value: Any, without: tuple[str, ...] = ()) -> Iterator[str]:
    """The strings that a config passes to the user's code, other than under the keys `without`."""
    if "script" not in without and ScriptFile.named_in(value):
        words = _strings_in(value["script"] | {"_file_": None, "_folder_": None})
        yield from (word.partition("=")[2] or word for word in words)
    if isinstance(value, dict) and not is_stock(str(value.get("_target_", "runner."))):
        yield from _strings_in(value)
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if key not in ("pinned", *without):
                yield from arguments_in(item, without)


def snapshot(config: Any, into: Path, *, overwrite: bool = False) -> None:
    """Copy the user's modules that a config names, those they import, and the small files that
    they name. Nothing is run."""
    trees = config if isinstance(config, list) else [config]
    if script := ScriptFile.named_in(trees[0] if trees else None):
        _snapshot_script(script, trees, into, overwrite=overwrite)
    wanted = [target.partition(".")[0] for target in targets_in(config)]
    named = set(arguments_in(config, without=("data", "script")))
    folders: dict[Path, Path] = {}
    seen = set(_OURS)
    if record := from_python.current_record():
        record.write(into, overwrite=overwrite)
        wanted += [module.partition(".")[0] for module in sorted(record.modules)]
        named |= record.paths
        seen.add(from_python.MODULE)
    while wanted:
        name = wanted.pop()
        if name in seen:
            continue
        seen.add(name)
        # A package without __init__.py can span folders. As in an import, the first one counts.
        for relative, source in dict(reversed(list(_files_of(name)))).items():
            copy = into / relative
            if overwrite or not copy.exists():
                _require_as_imported(relative, source)
                user_files.copy(source, copy)
            module = user_files.scan(copy.read_bytes())
            wanted += module.imports
            named.update(module.paths)
            folders |= {source.parent: copy.parent, source.parents[len(relative.parts) - 1]: into}
    names = user_files.named_in(named)
    # Where a rerun takes its modules from an earlier run's copy, that has the right files too.
    for source, copy in [*folders.items(), (Path.cwd(), into)]:
        user_files.keep(names, source, copy, into, overwrite=overwrite)


def _snapshot_script(script: ScriptFile, trees: list[Any], into: Path, *, overwrite: bool) -> None:
    """A script reads its data where that is, so only its code and its Hydra config are kept."""
    earlier = user_files.snapshot_in_use()
    files = {Path(script.stored_name): script.path}
    for pins in (tree.get("pinned", {}).get("script", {}) for tree in trees):
        for name in pins.get("hydra_files", ()):
            if not user_files.is_hidden(Path(HYDRA_FOLDER, name)) and not Path(name).is_absolute():
                folder = script.beside / pins["hydra_folder"].removeprefix("pkg://")
                files[Path(HYDRA_FOLDER, name)] = folder / name
    # The working folder too, since a script in a subfolder may put that on the path.
    folders = [str(one) for one in (earlier, script.beside, script.working_folder) if one]
    pending, seen = list(files.items()), set(_OURS)
    named = {target.partition(".")[0] for tree in trees for target in targets_in(tree["script"])}
    for relative, source in pending:
        copy = into / relative
        if earlier and (earlier / relative).is_file():
            source = earlier / relative
        if (overwrite or not copy.exists()) and source.is_file():
            user_files.copy(source, copy, script.read() if source.suffix == ".ipynb" else None)
        if relative.suffix == ".py" and copy.exists():
            names = {*named, *user_files.scan(copy.read_bytes()).imports} - seen
            seen |= names
            for name in sorted(names):
                # A folder of data may have the name of an installed package, which comes first.
                spec = PathFinder.find_spec(name, [*folders, *sys.path])
                is_installed = spec and spec.origin and not is_user_file(spec.origin)
                pending += () if is_installed else _files_of(name, folders)


def _files_of(name: str, folders: list[str] | None = None) -> Iterator[tuple[Path, Path]]:
    spec = PathFinder.find_spec(name, folders) if name.isidentifier() else None
    if spec is None:
        return
    for place in map(Path, spec.submodule_search_locations or [spec.origin or ""]):
        if is_user_file(str(place)):
            for file in place.rglob("*.py") if place.is_dir() else [place]:
                if file.suffix == ".py":
                    yield file.relative_to(place.parent), file
