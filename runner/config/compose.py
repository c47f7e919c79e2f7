"""Composing the YAML groups with Hydra, and applying overrides by trialrun's rules."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import cast

import yaml
from hydra.core.config_loader import ConfigLoader
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config.given import with_given, without_given
from runner.config.hydra_internals import composed_files, config_loader, version_base
from runner.config.marks import Mark, OtherUnit
from runner.config.overrides import Override, plain, spell
from runner.config.problems import OUR_CONF, defaults
from runner.config.script import (
    PREFIX,
    describe_unknown,
    refuse_own_parts,
    script_of,
    with_other_choices,
    with_script,
)
from runner.config.settings import Settings, keys_with, marks_of_type
from runner.config.tree import (
    ABSENT,
    SPACE,
    Tree,
    assign,
    flatten,
    is_under,
    merge,
    select,
    without_spaces,
)
from runner.config.user_yaml import ProjectYaml, UserYaml
from runner.errors import ConfigError, did_you_mean, raise_all
from runner.scripts.source import Script
from runner.usercode.script_files import ScriptFile
from runner.utils.terminal import say

CONFIG_PATH = "pkg://runner.conf"
CONFIG_NAME = "trialrun"
HYDRA_VERSION = "1.3"
PRESET = "experiment"

_EXTRA_FOR = {
    "hydra/launcher=ray": "ray",
    "hydra/launcher=joblib": "joblib",
    "hydra/launcher=submitit_slurm": "slurm",
    "hydra/launcher=submitit_local": "slurm",
}
_UNIT_PAIRS = [
    (key, f"{key.rpartition('.')[0]}.{other.name}") for key, other in marks_of_type(OtherUnit)
]
OTHER_UNIT = dict(_UNIT_PAIRS) | {second: first for first, second in _UNIT_PAIRS}


class Composer:
    """Turns overrides into a tree of settings. Its section `choices` has each group's option."""

    config_name = CONFIG_NAME

    def __init__(self, config_dir: str | Path | None = None, script: Script | None = None) -> None:
        self.script = script
        self.user_sources = _user_sources(config_dir, script.hydra_folders if script else [])
        self._keys_by_file: dict[Path, list[str]] = {}
        self._passed_over: set[str] = set()
        self._loaded: dict[tuple[str, ...], Tree] = {}
        self._given: dict[tuple[str, ...], list[str]] = {}

    @cached_property
    def loader(self) -> ConfigLoader:
        for source in self.user_sources:
            Plugins.instance().register(type(source))
        return config_loader(CONFIG_PATH, [source.full_path() for source in self.user_sources])

    @contextmanager
    def naming_files(self) -> Iterator[None]:
        """Add to a `ConfigError` the user's files that set what it is about."""
        try:
            yield
        except ConfigError as error:
            named = set(re.findall(r"\w+(?:\.\w+)*", str(error)))
            for file, keys in self._keys_by_file.items():
                unknown = {key.partition(".")[0] for key in keys} - Settings.model_fields.keys()
                is_cause = any(is_under(name, *keys, *unknown) for name in named)
                if is_cause and str(file) not in str(error):
                    error.args = (f"{error}\nSee your file {file}.",)
            raise

    @cached_property
    def groups(self) -> list[str]:
        found = self.loader.get_group_options("", results_filter=ObjectType.GROUP)
        ours = [group for group in found if not group.startswith(("hydra", "_"))]
        return [*ours, *self._script_groups]

    @cached_property
    def _script_groups(self) -> dict[str, list[str]]:
        options = self.script.compose({}).options if self.script else {}
        return {PREFIX + group: names for group, names in options.items()}

    def options(self, group: str) -> list[str]:
        return self._script_groups.get(group) or list(self.loader.get_group_options(group))

    def adopt_script(self, tree: Tree, overrides: Sequence[Override]) -> None:
        """Get ready to amend a stored tree. Its script is read only for another group's option."""
        if not ScriptFile.named_in(tree):
            return
        refuse_own_parts(overrides)
        typed = (one.key for one in overrides if one.key.startswith(PREFIX))
        if not self.script and any(key in tree["choices"] for key in typed):
            self.script = script_of(tree)
            for cached in ("groups", "_script_groups"):
                vars(self).pop(cached, None)

    def compose(self, overrides: Sequence[Override]) -> Tree:
        choices, values = self.partition(overrides)
        return apply_values(self.base(choices), values)

    def amend(self, tree: Tree, overrides: Sequence[Override]) -> Tree:
        """Apply overrides to a stored tree. Only a group whose choice changes is read from YAML."""
        self.adopt_script(tree, overrides)
        choices, values = self.partition(overrides)
        for choice in choices:
            if self.script and choice.key in self._script_groups:
                raise_all(self.unknown_options([choice]))
                tree = with_other_choices(tree, self.script, [choice])
                continue
            if choice.value == tree["choices"].get(choice.key):
                tree = with_given(tree, [choice.key])
                continue
            node = without_spaces(self.as_hydra_composes([choice])).get(choice.key, ABSENT)
            if node is ABSENT and choice.key not in tree:  # A preset, which could change anything.
                raise ConfigError(f"{choice} cannot be laid over a stored config. Start a new run.")
            tree = assign(without_given(tree, choice.key), choice.key, node)
            tree = with_given(tree, self._given_for(choice))
            tree = assign(tree, f"choices.{choice.key}", choice.value)
        return apply_values(tree, values)

    def partition(self, overrides: Sequence[Override]) -> tuple[list[Override], list[Override]]:
        """Split overrides into choices of groups and values of settings, leaving out Hydra's."""
        ours = [override for override in overrides if not is_for_hydra(override)]
        if self.script:
            refuse_own_parts(ours)
        choices = [override for override in ours if override.key in self.groups]
        return choices, [override for override in ours if override.key not in self.groups]

    def base(self, choices: list[Override]) -> Tree:
        return without_spaces(self._with_spaces(choices))

    def default_space(self, choices: list[Override]) -> Tree:
        """What the chosen options offer to a search that is given no ranges, by dotted key."""
        space: Tree = {}
        for section, node in self._with_spaces(choices).items():
            own = select(node, SPACE)
            if isinstance(own, dict):
                space |= flatten(own, f"{section}.")
            elif own not in (ABSENT, None):
                raise ConfigError(f"{section}.{SPACE} should map each setting to its values.")
        return {key: values for key, values in space.items() if values is not None}

    def _with_spaces(self, choices: list[Override]) -> Tree:
        ours = [choice for choice in choices if choice.key not in self._script_groups]
        tree = self._compose_ours(ours)
        if not self.script:
            return tree
        raise_all(self.unknown_options(choices))
        given = self.given_by(ours)
        refuse_own_parts(
            [Override(key, tree["choices"][key]) for key in ("model", "data") if key in given]
        )
        if "train.epochs" not in given and tree["train"]["epochs"] == defaults()["train"]["epochs"]:
            tree = assign(tree, "train.epochs", None)  # Each `fit` has its own.
        return with_script(tree, self.script, [one for one in choices if one not in ours])

    def _compose_ours(self, choices: list[Override]) -> Tree:
        tree = with_given(self.as_hydra_composes(choices), self.given_by(choices))
        presets = [choice for choice in choices if choice.key == PRESET]
        if not presets:
            return tree
        # Hydra would keep a preset's settings for a group whose choice has since been changed.
        preset_choices = self.as_hydra_composes(presets)["choices"]
        without_preset = self.as_hydra_composes(
            [override for override in choices if override.key != PRESET]
        )
        for choice in choices:
            if choice.key in without_preset and choice.value != preset_choices.get(choice.key):
                tree = assign(tree, choice.key, without_preset[choice.key])
                tree = with_given(without_given(tree, choice.key), self._given_for(choice))
        for key in ("sweep.space", "sweep.when"):
            tree = assign(tree, key, select(self.as_hydra_composes(choices), key))
        if None not in (tree["train"]["steps"], tree["train"]["epochs"]) and (
            tree["train"]["epochs"] == without_preset["train"]["epochs"]
        ):
            tree = assign(tree, "train.epochs", None)  # The preset gave its length in steps.
        return tree

    def given_by(self, choices: Sequence[Override]) -> list[str]:
        """The groups and keys that are set by these choices, by a preset or by the user's YAML."""
        choices = [choice for choice in choices if choice.key not in self._script_groups]
        keys = [choice.key for choice in choices]
        if not (self.user_sources or PRESET in keys):
            return keys
        words = tuple(map(str, choices))
        if words not in self._given:
            with version_base(HYDRA_VERSION):
                files = list(composed_files(self.loader, self.config_name, words))
            for place, file in files:
                if file.provider == "user" or str(place.config_path).startswith(f"{PRESET}/"):
                    content = cast(Tree, OmegaConf.to_container(file.config))
                    own = list(flatten(content, f"{place.package}." if place.package else ""))
                    keys += own
                    for source in self.user_sources:
                        if file.path == f"file://{source.path}":
                            path = source.file(str(place.config_path))
                            self._keys_by_file[path] = [place.package] if place.package else own
                    keys += [str(getattr(item, "group", "")) for item in file.defaults_list or []]
            self._given[words] = [key.lstrip("/") for key in keys if SPACE not in key.split(".")]
        return self._given[words]

    def _given_for(self, choice: Override) -> list[str]:
        return [key for key in self.given_by([choice]) if is_under(key, choice.key)]

    def as_hydra_composes(self, choices: Sequence[Override]) -> Tree:
        tree = self._load(choices, checked=choices)
        chosen = tree["hydra"]["runtime"]["choices"]
        ours = {key: option for key, option in chosen.items() if key in self.groups}
        for path in (f"{group}/{option}" for group, option in ours.items()):
            self._note_if_passed_over(path)
        return assign(tree, "hydra", ABSENT) | {"choices": ours}

    def _note_if_passed_over(self, path: str) -> None:
        source = self.user_sources[0] if self.user_sources else None
        is_new = isinstance(source, ProjectYaml) and path not in self._passed_over
        if is_new and (reason := cast(ProjectYaml, source).why_passed_over(path)):
            self._passed_over.add(path)
            say(f"Your conf/{path} is not used, since {reason}. To use it, add --config-dir conf.")

    def unknown_options(self, choices: Iterable[Override]) -> Iterable[str]:
        for choice in choices:
            options = self.options(choice.key)
            may_be_null = choice.key in (PRESET, "debug") or choice.prefix
            if choice.value not in options and not (choice.value is None and may_be_null):
                known = did_you_mean(plain(choice.value), options)
                if extra := _EXTRA_FOR.get(str(choice)):
                    known = f"Install it with trialrun's extra: pip install '.[{extra}]'"
                yield f"{choice.key} has no option {plain(choice.value)}. {known}"

    def hydras_own(self, overrides: Sequence[Override]) -> Tree:
        """The `hydra` section."""
        groups = [override for override in overrides if override.key.startswith("hydra/")]
        hydra: Tree = self._load(overrides, checked=groups)["hydra"]
        return hydra

    def _load(self, overrides: Sequence[Override], *, checked: Sequence[Override]) -> Tree:
        """Compose with Hydra. That takes a tenth of a second, so the result is cached."""
        words = tuple(str(one) for one in overrides if one.key not in self._script_groups)
        if words not in self._loaded:
            raise_all(self.unknown_options(checked))
            try:
                with version_base(HYDRA_VERSION):
                    loaded = self.loader.load_configuration(
                        self.config_name, list(words), RunMode.RUN
                    )
            except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
                cause = str(error) or str(error.__cause__)
                raise ConfigError(f"The config cannot be composed: {cause}") from error
            self._loaded[words] = cast(Tree, OmegaConf.to_container(loaded))
        return self._loaded[words]


def is_for_hydra(override: Override) -> bool:
    return override.key.startswith(("hydra.", "hydra/"))


def apply_values(tree: Tree, overrides: Sequence[Override]) -> Tree:
    given = {override.key for override in overrides if override.value is not None}
    problems = [
        f"{first} and {second} are one length in two units. Give only one of them."
        for first, second in _UNIT_PAIRS
        if {first, second} <= given
    ]
    for override in overrides:
        if not accepts(tree, override):
            problems.append(unknown_key(tree, override.key))
            continue
        removes = override.prefix == "~"
        value = ABSENT if removes else merge(select(tree, override.key), override.value)
        tree = assign(tree, override.key, value)
        tree = without_given(tree, override.key) if removes else with_given(tree, [override.key])
        other = OTHER_UNIT.get(override.key)
        if other and override.key in given and select(tree, other) is not ABSENT:
            tree = assign(tree, other, None)
    raise_all(problems)
    return tree


def accepts(tree: Tree, override: Override) -> bool:
    if is_under(override.key, "choices", "pinned"):
        return False
    is_open = is_under(override.key, *keys_with(Mark.OPEN_MAPPING))
    if not is_open and _is_missing_element(tree, override.key):
        return False
    adds = is_open or override.prefix.startswith("+")
    is_custom = (
        "." in override.key and tree["choices"].get(override.key.partition(".")[0]) == "custom"
    )
    return adds or is_custom or select(tree, override.key) is not ABSENT


def _is_missing_element(tree: Tree, key: str) -> bool:
    """Whether a key is an index that its list lacks. Adding it would make a mapping of the list."""
    section, _, leaf = key.rpartition(".")
    parent = select(tree, section)
    is_element = isinstance(parent, list) or (leaf.isdigit() and parent is ABSENT)
    return is_element and select(tree, key) is ABSENT


def unknown_key(tree: Tree, key: str) -> str:
    section, _, leaf = key.rpartition(".")
    if isinstance(items := select(tree, section), list):
        return (
            f"{section}={spell(items)} has no element {leaf}. Elements are counted from 0, and "
            f"for more of them, give a longer {section}."
        )
    if key.startswith(PREFIX) and ScriptFile.named_in(tree):
        return describe_unknown(tree, key)
    if _is_missing_element(tree, key):
        return f"There is no list {section} for {key} to change. Give it too: '{section}=[…]'."
    known = [name for name in flatten(tree) if not is_under(name, "choices", "pinned")]
    if elsewhere := [name for name in known if name.endswith(f".{leaf}")]:
        return f"There is no setting {key}. Did you mean {' or '.join(elsewhere)}?"
    if isinstance(siblings := select(tree, section), dict):
        choice = tree["choices"].get(section)
        owner = f"{section}={choice}" if choice else section
        names = [name for name in siblings if name != "_target_"]
        return f"{owner} has no setting {key}. {did_you_mean(leaf, names, f'{section}.')}"
    hint = did_you_mean(key, [*tree["choices"], *known], otherwise="--help lists the settings.")
    return f"There is no setting {key}. {hint}"


def _user_sources(config_dir: str | Path | None, scripts_own: Sequence[Path]) -> list[UserYaml]:
    """Folders of YAML that come before ours: the one named, then the working folder's conf/."""
    sources = []
    if config_dir is not None:
        if not Path(config_dir).is_dir():
            raise ConfigError(f"--config-dir {config_dir} is not a folder. Check the path.")
        sources.append(UserYaml("user", f"user://{Path(config_dir).resolve()}"))
    local = Path("conf").resolve()
    if local.is_dir() and local not in (OUR_CONF, *scripts_own):
        sources.append(ProjectYaml("user", f"project://{local}"))
    return sources
