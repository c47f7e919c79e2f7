"""A config's section `script`: making it from the source, and checking what is typed into it."""

import difflib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.config.given import given_in
from runner.config.overrides import Override, for_the_shell, key_of, spell
from runner.config.problems import defaults
from runner.config.tree import ABSENT, Tree, assign, differences, flatten, is_under, merge, select
from runner.errors import ConfigError, did_you_mean, raise_all
from runner.scripts.settings import convert
from runner.scripts.source import Script
from runner.usercode import from_python
from runner.usercode.script_files import SUFFIXES, ScriptFile

SCRIPT = "script"
PREFIX = f"{SCRIPT}."
_PINS = "pinned.script"
_OWN_PARTS = ("model", "data")
_OURS = tuple(f"{PREFIX}_{name}_" for name in ("file", "folder", "args", "groups"))


def take_script(words: Sequence[str]) -> tuple[Script | None, list[str]]:
    """The script that a command names, with what follows `--`, and the command's other words."""
    end = words.index("--") if "--" in words else len(words)
    files = [word for word in words[:end] if _is_script(word)]
    others = [word for word in words[:end] if word not in files]
    if len(files) > 1:
        raise ConfigError(f"{' and '.join(files)} are both scripts. Put its arguments after --.")
    if not files:
        return None, list(words)
    path = Path(os.path.abspath(Path(files[0]).expanduser()))
    file = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    if not path.exists():
        near = (str(file.with_name(one.name)) for one in path.parent.glob(f"*{path.suffix}"))
        hint = did_you_mean(str(file), near, otherwise="Check the path.")
        raise ConfigError(f"There is no script {files[0]}. {hint}")
    script = Script(ScriptFile(str(file), os.getcwd()), words[end + 1 :])
    given = {name for name, one in script.find_settings({}).items() if one.is_in_arguments}
    given |= set(map(key_of, script.hydra.overrides if script.hydra else ()))
    raise_all(
        f"{key} is also given after the --. Leave out one of the two."
        for key in map(key_of, others)
        if key.startswith(PREFIX) and key.removeprefix(PREFIX) in given
    )
    return script, others


def _is_script(word: str) -> bool:
    return word.endswith(SUFFIXES) and ("=" not in word or os.path.isfile(word))


def script_of(tree: Tree) -> Script | None:
    """A stored config's script, as the user's file is now."""
    place = ScriptFile.named_in(tree)
    return Script(place, tree[SCRIPT]["_args_"]) if place else None


def refuse_own_parts(overrides: Sequence[Override]) -> None:
    raise_all(
        f"{override} does not apply to a script, which makes its own {key}. Its settings are "
        "script.NAME, and --cfg job lists them."
        for override in overrides
        for key in _OWN_PARTS
        if is_under(override.key, key)
    )


def with_script(tree: Tree, script: Script, choices: Sequence[Override]) -> Tree:
    """A composed tree as that of a script's run. `choices` are of the script's own groups."""
    own = _compose(script, {one.key.removeprefix(PREFIX): one.value for one in choices})
    for part in _OWN_PARTS:
        tree = assign(tree, part, {"_target_": f"{from_python.MODULE}.fitted_{part}"})
        tree = assign(tree, f"choices.{part}", SCRIPT)
    preset = {SCRIPT: tree.get(SCRIPT, {})}  # A preset may set the script's settings too.
    return dict(merge(merge(tree, own), preset))


def with_other_choices(tree: Tree, script: Script, choices: Sequence[Override]) -> Tree:
    """A stored tree with whatever these options of the script's groups change."""
    before = tree[SCRIPT].get("_groups_", {})
    new = _compose(script, before | {one.key.removeprefix(PREFIX): one.value for one in choices})
    for key, _, value in differences({SCRIPT: _compose(script, before)[SCRIPT]}, new):
        if is_under(key, SCRIPT, _PINS):
            tree = assign(tree, key, value)
    return tree | {"choices": tree["choices"] | new["choices"]}


def _compose(script: Script, choices: Mapping[str, Any]) -> Tree:
    place, composed = script.place, script.compose(choices)
    section: Tree = {"_file_": place.file, "_folder_": place.folder, "_args_": [*script.arguments]}
    if composed.choices:
        section["_groups_"] = composed.choices
    settings = script.find_settings(choices).values()
    for setting in settings:
        value = setting.value if setting.is_in_arguments else setting.recorded
        value = _as_interpolation(setting.follows) if setting.follows else value
        section = assign(section, setting.name, "???" if setting.is_required else value)
    pins: Tree = {"settings": [setting.describe() for setting in settings]}
    if script.hydra:
        pins |= {"hydra_folder": script.hydra.path, "hydra_files": composed.files}
    chosen = {PREFIX + group: option for group, option in composed.choices.items()}
    return {SCRIPT: section, "choices": chosen, "pinned": {SCRIPT: pins}}


def _as_interpolation(follows: str) -> str:
    return follows.replace("{", f"${{{PREFIX}")


def declared_in(tree: Tree) -> dict[str, Tree]:
    """The type and the choices of each of the script's settings, by its key."""
    found = select(tree, f"{_PINS}.settings")
    return {} if found is ABSENT else {PREFIX + one["name"]: one for one in found}


def with_defaults_following(tree: Tree) -> Tree:
    """The tree in which each default that comes from other settings is to be worked out again."""
    for key, declared in declared_in(tree).items():
        if "follows" in declared and not is_under(key, *given_in(tree)):
            tree = assign(tree, key, _as_interpolation(declared["follows"]))
    return tree


def with_checked_values(tree: Tree) -> Tree:
    """The tree with each of the script's settings as its type. Raises if one cannot be."""
    if not ScriptFile.named_in(tree):
        return tree
    declared, problems = declared_in(tree), []
    for key, facts in declared.items():
        if (value := select(tree, key)) is ABSENT:
            problems.append(f"{key} is missing. Give it a value.")
        elif not re.search(r"\$\{|\*\*\*", str(value)):  # From the environment, or a secret.
            try:
                tree = assign(tree, key, _check(value, facts))
            except ValueError as error:
                is_unquoted = facts["type"].startswith("str") and isinstance(value, int | float)
                quoted = for_the_shell(f"{key}='{spell(value)}'")
                fix = f" For that text, write {quoted}." if is_unquoted else ""
                problems.append(f"{key}={spell(value)} is not allowed: it should be {error}.{fix}")
    if select(tree, f"{_PINS}.hydra_files") is ABSENT:  # Only a Hydra config takes new keys.
        problems += (
            describe_unknown(tree, key)
            for key in flatten(tree[SCRIPT], PREFIX)
            if not is_under(key, *_OURS, *declared)
        )
    raise_all(problems)
    return tree


def _check(value: Any, declared: Tree) -> Any:
    value = convert(value, declared["type"])
    choices = declared.get("choices")
    items = value if isinstance(value, list) else [value]
    if choices and value is not None and any(item not in choices for item in items):
        raise ValueError(f"one of {', '.join(map(spell, choices))}")
    return value


def describe_unknown(tree: Tree, key: str) -> str:
    names = [name.removeprefix(PREFIX) for name in (*declared_in(tree), *tree["choices"])]
    names = [name for name in names if name not in tree["choices"]]
    typed = key.removeprefix(PREFIX)
    by_lower = {name.lower(): name for name in names}
    if nearest := difflib.get_close_matches(typed.lower(), by_lower, n=1):
        hint = f"Did you mean {PREFIX}{by_lower[nearest[0]]}?"
    else:
        hint = (
            "Its settings are its flags, its Hydra config, and the top-level names that are only "
            f"ever given a literal: {', '.join(names) or 'it has none'}."
        )
    return f"{tree[SCRIPT]['_file_']} has no setting {key}. {hint}"


def parameters_that_apply(parameters: Tree, tree: Tree) -> Tree:
    """Flat settings, less those of our defaults that a script's own arguments stand in for."""
    given, ours = given_in(tree), flatten(defaults())

    def applies(key: str, value: Any) -> bool:
        if is_under(key, "optimizer", "decay", "task", "train.batch_size"):
            return is_under(key, *given)
        if is_under(key, "train", "distill"):
            return value is not None and (value != ours.get(key) or key == "train.epochs")
        return not is_under(key, *_OWN_PARTS, *_OURS[1:]) or (key == _OURS[2] and bool(value))

    return {key: value for key, value in parameters.items() if applies(key, value)}
