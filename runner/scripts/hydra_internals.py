"""The config of a script's own `@hydra.main`: composing it, with a Hydra apart from ours."""

import ast
import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from unittest.mock import patch

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException
from hydra.types import RunMode
from hydra.version import VersionBase, setbase
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.errors import ConfigError
from runner.scripts.settings import NAME, UNKNOWN, Setting, evaluate, is_plain, name_of, type_of

_REFERENCE = re.compile(r"\$\{([\w.]+)\}")
_LIGHT = ("dataclasses", "enum", "typing", "pathlib", "hydra", "omegaconf", "__future__")


@dataclass(frozen=True)
class Composed:
    settings: list[Setting]
    choices: dict[str, str | None]
    options: dict[str, list[str]]
    files: list[str]
    """The YAML that went into it, in the config's folder."""
    words: list[str]
    """The overrides that make its choices."""


@dataclass(frozen=True)
class HydraMain:
    """What the decorator and the words after `--` say."""

    path: str | None
    """The config's folder, relative to the script's."""
    name: str | None
    version: str | None
    overrides: list[str]
    schemas: list[ast.stmt]
    """The statements that may put dataclasses in the `ConfigStore`."""

    @classmethod
    def find(cls, module: ast.Module, arguments: Sequence[str]) -> Self | None:
        imports = (node for node in ast.walk(module) if isinstance(node, ast.ImportFrom))
        own = (name for node in imports if node.module == "hydra" for name in node.names)
        names = {"hydra.main", *(name.asname or name.name for name in own if name.name == "main")}
        calls = (node for node in ast.walk(module) if isinstance(node, ast.Call))
        if not (call := next((one for one in calls if ast.unparse(one.func) in names), None)):
            return None
        nodes = dict(zip(("config_path", "config_name", "version_base"), call.args, strict=False))
        nodes |= {str(keyword.arg): keyword.value for keyword in call.keywords}
        assigned = {
            name_of(node.targets[0]): node.value
            for node in module.body
            if isinstance(node, ast.Assign)
        }
        given = {key: evaluate(assigned.get(name_of(node), node)) for key, node in nodes.items()}
        if UNKNOWN in given.values():  # It still runs, and takes overrides after `--`.
            return None
        flags = get_args_parser().parse_intermixed_args(arguments)
        if flags.multirun:
            raise ConfigError("To sweep, put -m before the --, and give the values as script.KEY.")
        version = given.get("version_base", "1.1")
        path = flags.config_path or given.get("config_path", "." if version == "1.1" else None)
        name = flags.config_name or given.get("config_name")
        has_store = "ConfigStore" in ast.unparse(module)
        schemas = list(filter(_may_define_schema, module.body)) if has_store else []
        return cls(path, name, version, flags.overrides, schemas)

    def compose(self, folders: Sequence[Path], choices: Mapping[str, str | None]) -> Composed:
        """`folders` hold the YAML, and the first one counts."""
        search_path = create_config_search_path(str(folders[0]) if folders else None)
        for folder in filter(Path.is_dir, folders[1:]):
            search_path.prepend("main", str(folder), SearchPathQuery("schema"))
        with apart(), warnings.catch_warnings(action="ignore"):
            setbase(self.version)
            names = {"__name__": __name__}
            for statement in self.schemas:
                with suppress(Exception):  # It needs the rest of the script, so it is no schema.
                    exec(compile(ast.Module([statement], []), "<schema>", "exec"), names)
            loader = ConfigLoaderImpl(search_path)
            try:
                choosing = self._choose(loader, choices)
                words = [*self.overrides, *choosing]
                tree: Any = OmegaConf.to_container(
                    loader.load_configuration(self.name, words, RunMode.RUN), enum_to_str=True
                )
                parts = loader.compute_defaults_list(self.name, words, RunMode.RUN).defaults
            except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
                cause = str(error).partition("Config search path")[0].strip() or error.__cause__
                raise ConfigError(f"The script's own config cannot be composed: {cause}") from error
            chosen = tree.pop("hydra")["runtime"]["choices"]
            chosen = {key: one for key, one in chosen.items() if not key.startswith("hydra/")}
            options = {key: loader.get_group_options(key.partition("@")[0]) for key in chosen}
        files = {f"{str(part.config_path).removesuffix('.yaml')}.yaml" for part in parts}
        found = [file for file in sorted(files) if any((at / file).is_file() for at in folders)]
        leaves = dict(flatten(tree))
        typed = {word.partition("=")[0].lstrip("+~") for word in self.overrides}
        settings = [_as_setting(name, leaves, typed) for name in leaves]
        return Composed(settings, chosen, options, found, choosing)

    def _choose(self, loader: ConfigLoaderImpl, choices: Mapping[str, str | None]) -> list[str]:
        """Overrides for the choices that differ from the script's own."""
        if not choices:
            return []
        own = loader.compute_defaults_list(self.name, self.overrides, RunMode.RUN)
        known = own.overrides.known_choices
        return [
            f"{'+' * (group not in known)}{group}={option}" if option else f"~{group}"
            for group, option in choices.items()
            if option != known.get(group)
        ]


def _may_define_schema(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Import):
        return statement.names[0].name.partition(".")[0] in _LIGHT
    if isinstance(statement, ast.ImportFrom):
        return str(statement.module).partition(".")[0] in _LIGHT
    calls = {name_of(node.func) for node in ast.walk(statement) if isinstance(node, ast.Call)}
    is_simple = isinstance(statement, ast.Assign | ast.Expr) and calls <= {"instance", "store"}
    return is_simple or isinstance(statement, ast.ClassDef)


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict) and NAME.fullmatch(str(key)):
            yield from flatten(value, f"{prefix}{key}.")
        elif NAME.fullmatch(str(key)):
            yield f"{prefix}{key}", value


def _as_setting(name: str, leaves: Mapping[str, Any], typed: set[str]) -> Setting:
    value = leaves[name] if is_plain(leaves[name]) else UNKNOWN
    setting = Setting(name, value, is_in_arguments=name in typed)
    if setting.recorded is not None:
        setting.type = f"{type_of(value)}?"
    elif isinstance(value, str) and (keys := _REFERENCE.findall(value)):
        is_simple = not set(_REFERENCE.sub("", value)) & set("{}")
        if is_simple and all(Setting(key, leaves.get(key)).recorded is not None for key in keys):
            setting.follows = _REFERENCE.sub(r"{\1}", value)
    return setting


def spell(value: Any) -> str:
    """A value in Hydra's grammar."""
    if isinstance(value, list):
        return f"[{','.join(map(spell, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{spell(item)}' for key, item in value.items())}}}"
    if isinstance(value, str):
        return QuotedString(value, Quote.single).with_quotes()
    return "null" if value is None else str(value)


@contextmanager
def apart() -> Iterator[None]:
    """A Hydra that has not been started, as in a new process. Ours is put back afterwards."""

    def copy(node: Any) -> Any:
        return {key: copy(item) for key, item in node.items()} if isinstance(node, dict) else node

    store = ConfigStore.instance()
    with patch.dict(Singleton._instances), patch.object(store, "repo", copy(store.repo)):
        for state in (GlobalHydra, HydraConfig, JobRuntime, VersionBase):
            Singleton._instances.pop(state, None)
        yield


@contextmanager
def overriding(folders: Sequence[Path], words: Sequence[str]) -> Iterator[None]:
    """Have `@hydra.main` read its YAML from these folders, and apply these overrides."""
    module: Any = sys.modules["hydra.main"]
    run = module._run_hydra

    def run_with_ours(*, args: Any, **rest: Any) -> None:
        keys = {word.partition("=")[0].lstrip("+~") for word in words}
        own = [word for word in args.overrides if word.partition("=")[0].lstrip("+~") not in keys]
        args.overrides = [*own, *words]
        if found := [str(folder) for folder in folders if folder.is_dir()]:
            args.config_path, args.config_dir = found[0], args.config_dir or found[-1]
        run(args=args, **rest)

    os.environ["HYDRA_FULL_ERROR"] = (
        "1"  # Or it would print an error and exit, in place of raising.
    )
    with patch.object(module, "_run_hydra", run_with_ours):
        yield
