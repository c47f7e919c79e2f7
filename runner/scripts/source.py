"""Reading a script's settings from its source, without running it."""

import ast
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from runner.errors import ConfigError
from runner.scripts.constants import find_constants
from runner.scripts.flags import find_flags
from runner.scripts.hydra_internals import Composed, HydraMain
from runner.scripts.settings import Setting, evaluate, is_main_guard, name_of
from runner.usercode import user_files
from runner.usercode.script_files import HYDRA_FOLDER, ScriptFile


@dataclass(frozen=True)
class Script:
    place: ScriptFile
    arguments: Sequence[str] = ()
    code: Path | None = None
    """A run's code, to read in place of the user's files."""
    _composed: dict[str, Composed] = field(default_factory=dict)

    @cached_property
    def text(self) -> bytes:
        if not self.code:
            return self.place.read()
        if not (stored := self.code / self.place.stored_name).is_file():
            raise ConfigError(f"{stored} is missing. To run your own file, add --current-code.")
        return stored.read_bytes()

    @cached_property
    def module(self) -> ast.Module:
        try:
            with warnings.catch_warnings(action="ignore"):  # They come when it is run.
                compile(self.text, self.place.file, "exec", dont_inherit=True)
                return ast.parse(self.text)
        except (SyntaxError, ValueError) as error:
            line = getattr(error, "lineno", None) or 0
            text = b"".join(self.text.splitlines()[line - 1 : line]).decode(errors="replace")
            where = f", line {line}" if line and not self.place.is_notebook else ""
            cause = getattr(error, "msg", error)
            raise ConfigError(
                f"{self.place.file}{where} is not valid Python: {cause}\n  {text.strip()}".strip()
            ) from None

    @cached_property
    def constants(self) -> dict[str, Setting]:
        found = find_constants(self.module)
        if self.hydra:  # What names its config, or is the schema of that, is no setting beside it.
            names = (self.hydra.path or "", self.hydra.name or "")
            classes = {getattr(node, "name", None) for node in self.hydra.schemas}
            found = [one for one in found if not (one.value and one.value in names)]
            found = [one for one in found if one.name.partition(".")[0] not in classes]
        return {setting.name: setting for setting in found}

    @cached_property
    def flags(self) -> dict[str, Setting]:
        calls = [node for module in self._modules() for node in _calls_in(module)]
        return {flag.name: flag for flag in find_flags(calls, self.constants, self.arguments)}

    @cached_property
    def hydra(self) -> HydraMain | None:
        return HydraMain.find(self.module, self.arguments)

    @property
    def hydra_folders(self) -> list[Path]:
        if not (self.hydra and self.hydra.path):
            return []
        own = (self.place.beside / self.hydra.path.removeprefix("pkg://")).resolve()
        return [self.code / HYDRA_FOLDER, own] if self.code else [own]

    def compose(self, choices: Mapping[str, str | None]) -> Composed:
        """Its Hydra config, with these options of its groups."""
        if not self.hydra:
            return Composed([], {}, {}, [], [])
        if (key := repr(choices)) not in self._composed:
            self._composed[key] = self.hydra.compose(self.hydra_folders, choices)
        return self._composed[key]

    def find_settings(self, choices: Mapping[str, str | None]) -> dict[str, Setting]:
        """Where a constant and a flag or a config share a name, it means the latter."""
        named = self.flags | {setting.name: setting for setting in self.compose(choices).settings}
        taken = {name.partition(".")[0] for name in named}
        constants = self.constants.items()
        return {name: one for name, one in constants if name.partition(".")[0] not in taken} | named

    @property
    def backend_note(self) -> str:
        """A line for the header, if the script asks Keras for another backend."""
        for node in ast.walk(self.module):
            if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Subscript):
                pair = [node.targets[0].slice, node.value]
            elif isinstance(node, ast.Call) and name_of(node.func) in ("setdefault", "putenv"):
                pair = node.args
            else:
                continue
            match list(map(evaluate, pair)):
                case ["KERAS_BACKEND", str(backend)] if backend != "tensorflow":
                    return f"The script sets KERAS_BACKEND={backend}, but runs on TensorFlow."
        return ""

    def _modules(self) -> Iterator[ast.Module]:
        """The script and the user's modules that it imports, any of which may declare flags."""
        root, modules, seen = self.code or self.place.beside, [self.module], {self.place.path.stem}
        for module in modules:
            yield module
            for name in _imports_in(module):
                path = root.joinpath(*name.split("."))
                for file in (path.parent / f"{path.name}.py", path / "__init__.py"):
                    if name not in seen and file.is_file():
                        seen.add(name)
                        modules.append(_used_part(user_files.parse(file), module))


def _used_part(module: ast.Module, importer: ast.Module) -> ast.Module:
    """A module less its own command line: without what is named only under its `__main__`."""
    rest = [node for node in module.body if not is_main_guard(node)]
    functions = {node.name: node for node in rest if isinstance(node, ast.FunctionDef)}
    body = [node for node in rest if not isinstance(node, ast.FunctionDef)]
    trees: list[ast.AST] = [importer, *body]
    importers_own = {getattr(node, "name", "") for node in importer.body}  # Such as its `main`.
    for tree in trees:
        for node in ast.walk(tree):
            name = node.name if isinstance(node, ast.alias) else name_of(node)
            is_another = tree is importer and isinstance(node, ast.Name) and name in importers_own
            if name in functions and not is_another:
                body.append(functions.pop(name))
                trees.append(body[-1])
    return ast.Module(body, [])


def _imports_in(module: ast.Module) -> Iterator[str]:
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def _calls_in(tree: ast.AST) -> list[ast.Call]:
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return sorted(calls, key=lambda call: (call.lineno, call.col_offset))
