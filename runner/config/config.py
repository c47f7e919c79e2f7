"""A complete config: the tree that is stored, and the checked settings that it stands for."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Self, cast
from urllib.parse import quote

from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from pydantic import ValidationError

from runner.config.compose import Composer
from runner.config.given import as_used, without_undecided
from runner.config.marks import Mark
from runner.config.overrides import parse_overrides
from runner.config.problems import describe
from runner.config.script import parameters_that_apply, with_checked_values, with_defaults_following
from runner.config.settings import RESERVED_NAMES, Settings, keys_with, tracking_uri
from runner.config.stored import shipped_option
from runner.config.tree import ABSENT, Tree, assign, flatten, is_under, select
from runner.core.workload import default_objective
from runner.errors import ConfigError, raise_all
from runner.usercode.script_files import ScriptFile
from runner.usercode.user_code import is_named_in
from runner.utils.environment import default_home, url_problem
from runner.utils.redaction import is_masked, redact, remember_secrets
from runner.utils.terminal import say, warn

_ENVIRONMENT = "${oc.env:"
_RELATIVE_SQLITE = re.compile(r"sqlite:///([^/].*)")
# By its name alone, so that it holds for the arguments of a user's own data source too.
_DATA_PATH_KEY = re.compile(r"data\.\w+_path")
_INTERPOLATION = re.compile(r"\$\{(?:(?P<key>[\w.]+)\}|(?P<resolver>[\w.]+):)?")
_NO_INTERPOLATION = "$\0{"


@dataclass(frozen=True)
class Config:
    tree: Tree
    """The settings, with every interpolation resolved except `${oc.env:…}`, which may be secret."""

    @classmethod
    def new(cls, composed: Tree) -> Self:
        """Fix whatever depends on where and when a tree was composed, and check it."""
        tree = with_checked_values(_resolve(_escape_environment(with_defaults_following(composed))))
        choices = tree["choices"]
        own_name = _script_name(tree) or file_name(tree)
        implied = {
            "name": choices.get("experiment") or own_name or choices.get("data"),
            "home": str(default_home()),
            "objective.metric": default_objective(choices.get("data")),
        }
        if select(tree, "tracking.uri") is None:
            is_offline = select(tree, "tracking.mode") == "offline"
            implied["tracking.uri"] = ambient_tracking_uri(is_needed=not is_offline)
        for key, value in implied.items():
            if select(tree, key) is None:
                tree = assign(tree, key, value)
        config = cls(with_anchored_paths(tree))
        raise_all(_find_conflicts(config.settings))
        return config

    @cached_property
    def in_effect(self) -> Tree:
        """The tree, with `pinned.earlier_defaults` laid over it."""
        earlier = self.tree.get("pinned", {}).get("earlier_defaults")
        return self.with_values(earlier).tree if earlier else self.tree

    @cached_property
    def settings(self) -> Settings:
        resolved = _resolve(self.in_effect)
        remember_secrets(resolved)
        try:
            return Settings.model_validate(resolved)
        except ValidationError as error:
            raise_all(describe(error, resolved))
            raise

    def value(self, key: str) -> Any:
        """One setting. Unlike `settings`, it needs no environment variable but its own."""
        return select(_resolve(assign({}, key, select(self.tree, key))), key)

    def with_values(self, values: Mapping[str, Any]) -> Self:
        tree = self.tree
        for key, value in values.items():
            tree = assign(tree, key, value)
        return type(self)(tree)

    def on_backend(self, target: str, **arguments: Any) -> Self:
        """The config on other hardware. The settings that every backend has stay as they are."""
        own = self.settings.backend.arguments
        common = {key: value for key, value in self.tree["backend"].items() if key not in own}
        return self.with_values({"backend": common | {"_target_": target} | arguments})

    @property
    def awaits_users_code(self) -> bool:
        """Whether the user's code, not yet run, may still supply some of the settings."""
        is_built = "steps_per_epoch" in self.tree.get("pinned", {})
        return not is_built and is_named_in(self.tree)

    def parameters(self) -> Tree:
        """Each group's choice under the group's name, and each setting under its dotted name.

        For a sweep, what varies is given as it was typed. What the user's code supplied, such as
        a compiled optimizer, stands in place of the settings that it replaced.
        """
        chosen = {group: option for group, option in self.tree["choices"].items() if option}
        space: Tree = self.tree.get("sweep", {}).get("space", {})
        left_out = ("choices", "pinned", "id", "home", "tracking", "sweep.space", *space)
        settings = flatten(self.tree).items()
        typed = chosen | {key: value for key, value in settings if not is_under(key, *left_out)}
        if self.is_ensemble:  # How its first member was trained does not describe it.
            shared = ("name", "data", "task", "objective")
            typed = {key: value for key, value in typed.items() if is_under(key, *shared)}
            return typed | {"model": chosen["model"]}
        if ScriptFile.named_in(self.tree):
            return parameters_that_apply(typed, self.tree) | space
        if self.awaits_users_code:  # MLflow's parameters can be added to, but never changed.
            return without_undecided(typed, self.tree) | space
        return as_used(typed, self.tree) | space

    @property
    def is_ensemble(self) -> bool:
        return "members" in self.tree.get("pinned", {})

    def require_trainable(self) -> None:
        if self.is_ensemble:
            raise ConfigError(
                "This run is an ensemble, which is not trained. Resume, rerun or refit its sweep, "
                "or make another with the ensemble command."
            )

    def require_secrets(self) -> None:
        """Raise if a setting holds the mask that replaced a secret when the config was stored."""
        fix = "Type it again, or better, keep it in"
        if "sweep" in self.tree:
            fix = "A trial reads its settings from its folder, so keep it in"
        raise_all(
            f"{key} holds a secret, which is never stored. {fix} the environment: "
            f"'{key}=${{oc.env:NAME}}'."
            for key, value in flatten(self.tree).items()
            if is_masked(key, value) and not is_under(key, "tracking")
        )


def ambient_tracking_uri(*, is_needed: bool = True) -> str | None:
    """`$MLFLOW_TRACKING_URI`, which may have been set for other programs."""
    return _usable_uri(os.environ.get("MLFLOW_TRACKING_URI") or None, is_needed)


@cache  # A sweep makes many configs, and warns once.
def _usable_uri(uri: str | None, is_needed: bool) -> str | None:
    try:
        return uri and tracking_uri(uri)
    except ValueError as error:
        problem = f"$MLFLOW_TRACKING_URI={redact(str(uri))} cannot be used: {error}."
        if is_needed:
            raise ConfigError(f"{problem} Unset it, or override it with tracking.uri=.") from None
        warn(f"{problem} An offline run does not need it.")
        return None


def data_path(tree: Tree) -> Path | None:
    """The data's first file or folder, without any part that is a pattern or a variable."""
    path = select(tree, "data.path")
    path = path[0] if isinstance(path, list) and path else path
    if not isinstance(path, str):
        return None
    return Path(*(part for part in Path(os.path.abspath(path)).parts if not set(part) & set("*?$")))


def as_name(text: str) -> str:
    """The text as the name of an experiment's folder."""
    return re.sub(r"[^\w .()-]", "_", text).lstrip(".- ")[:60].strip()


def file_name(tree: Tree) -> str | None:
    """The name that the data's file gives a run, if the data's option requires a path."""
    option, path = shipped_option("data", str(tree["choices"].get("data"))), data_path(tree)
    if option.get("path") != "???" or path is None:
        return None
    name = as_name(path.name).partition(".")[0].strip()
    return None if name in ("", *RESERVED_NAMES) else name


def _script_name(tree: Tree) -> str | None:
    script = ScriptFile.named_in(tree)
    name = as_name(script.path.stem) if script else ""
    return None if name in ("", *RESERVED_NAMES) else name


def without_sweep(tree: Tree) -> Tree:
    """The settings of one run."""
    return assign(assign(tree, "sweep", ABSENT), "choices.sweep", ABSENT)


def with_anchored_paths(tree: Tree) -> Tree:
    for key, value in flatten(tree).items():
        if (fixed := anchor_paths(key, value)) is not value:
            tree = assign(tree, key, fixed)
    return tree


def anchor_paths(key: str, value: Any) -> Any:
    """A setting's value, with any path in it made to mean the same from every working folder."""
    if key == "tracking.uri" and (relative := _RELATIVE_SQLITE.fullmatch(str(value))):
        return f"sqlite:///{quote(os.getcwd())}/{relative[1]}"
    is_path = key in keys_with(Mark.PATH) or _DATA_PATH_KEY.fullmatch(key)
    return _make_absolute(value) if is_path else value


def _find_conflicts(settings: Settings) -> Iterator[str]:
    train = settings.train
    for key, path in {"home": settings.home, "train.export_to": train.export_to}.items():
        if problem := url_problem(key, path):
            yield problem
    if train.steps and train.epochs:
        yield "train.steps and train.epochs are both set. Set one of them to null."
    if spare := train.batch_size % train.micro_batches:
        yield (
            f"train.batch_size={train.batch_size} does not split evenly into "
            f"train.micro_batches={train.micro_batches}. "
            f"Try train.batch_size={train.batch_size + train.micro_batches - spare}."
        )
    try:
        _ = settings.objective.first
    except ConfigError as error:
        yield str(error)


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _escape_environment(tree: Tree) -> Any:
    return _map_text(tree, lambda text: text.replace(_ENVIRONMENT, f"\\{_ENVIRONMENT}"))


def _resolve(tree: Tree) -> Tree:
    # OmegaConf takes milliseconds over a tree, which a large grid would feel.
    if not re.search(r"\$\{|'\?\?\?'", repr(tree)):
        return tree
    try:
        resolved = OmegaConf.to_container(
            OmegaConf.create(_protect_names(tree)), resolve=True, throw_on_missing=True
        )
    except OmegaConfBaseException as error:
        if isinstance(error, MissingMandatoryValue):
            raise ConfigError(f"{error.full_key} is needed. Add {error.full_key}=….") from error
        cause = str(error).splitlines()[0]
        raise ConfigError(f"{error.full_key} has no value: {cause}. Give it one.") from error
    return cast(Tree, _map_text(resolved, lambda text: text.replace(_NO_INTERPOLATION, "${")))


def _protect_names(tree: Tree) -> Tree:
    """In a tag or a column's name, a `${…}` that refers to no setting or resolver is plain text."""

    def protect(match: re.Match[str]) -> str:
        key, resolver = match["key"], match["resolver"]
        is_setting = key and (key.startswith(".") or select(tree, key) is not ABSENT)
        if is_setting or (resolver and OmegaConf.has_resolver(resolver)):
            return match[0]
        return match[0].replace("${", _NO_INTERPOLATION)

    names = set(keys_with(Mark.TEXT_OR_LIST)) - set(keys_with(Mark.PATH))
    columns = [key for key in names if is_under(key, "data")]
    for key in ("tracking.tags", "pinned.data", "sweep.space", "script._args_", *columns):
        if (value := select(tree, key)) is not ABSENT:
            tree = assign(tree, key, _map_text(value, partial(_INTERPOLATION.sub, protect)))
    return tree


def _make_absolute(path: Any) -> Any:
    if isinstance(path, list):
        return [_make_absolute(item) for item in path]
    if isinstance(path, str) and path != "???" and not path.startswith("${") and "://" not in path:
        return os.path.abspath(Path(path).expanduser())
    return path


def single_run(composer: Composer, words: Sequence[str]) -> Config:
    overrides = parse_overrides(words)
    composed = composer.compose(overrides)
    if typed := [override for override in overrides if is_under(override.key, "sweep")]:
        raise ConfigError(f"{typed[0]} has no effect on a single run. Start a sweep with -m.")
    if composed["sweep"]["space"]:
        say("This preset has a space to sweep. Without -m, only its fixed settings are trained.")
    return Config.new(without_sweep(composed))
