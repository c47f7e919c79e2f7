"""Configs that were written earlier or elsewhere: upgrading them, and telling if they run code."""

import re
from functools import cache
from typing import Any

from runner.config.problems import OUR_CONF, defaults
from runner.config.tree import ABSENT, Tree, assign, from_yaml, merge
from runner.utils.user_code import targets_in

# The groups whose options have gained settings. Every such setting's default changes nothing.
_GROWN = ("data", "task")

_PLAIN_REFERENCE = re.compile(r"\$\{([\w.]+|oc\.env:\w+(,[^${}]*)?)\}")
_KERAS_PART = re.compile(r"keras\.(losses|metrics)\.[A-Z]\w+")
# Gymnasium imports the module before the colon.
_IMPORTING_ENVIRONMENT = re.compile(r"'env': '[^']*:")


def upgraded(tree: Tree) -> Tree:
    """Settings that are newer than the config take their defaults."""
    known = defaults() if "sweep" in tree else assign(defaults(), "sweep", ABSENT)
    tree = merge(known | {"choices": {}}, tree)
    if "learner" not in tree:
        tree = assign(tree, "choices.learner", "plain") | {"learner": _shipped("learner", "plain")}
    if "libraries" in tree.get("pinned", {}):  # It has begun, and must go on as it did.
        tree = merge(tree, {"pinned": {"lanes": tree["pinned"].get("lanes", 1)}})
    for group in _GROWN:
        shipped = _shipped(group, str(tree["choices"].get(group)))
        if shipped and shipped["_target_"] == tree[group].get("_target_"):
            tree = tree | {group: shipped | tree[group]}
    return tree


@cache
def _shipped(group: str, option: str) -> Tree:
    file = OUR_CONF / group / f"{option}.yaml"
    is_shipped = option.isidentifier() and file.is_file()
    return dict(from_yaml(file.read_text("utf-8"))) if is_shipped else {}


def foreign_code(stored: list[Any]) -> list[str]:
    """A config is code: its targets are imported and called."""
    shipped = [from_yaml(file.read_text("utf-8")) for file in OUR_CONF.rglob("*.yaml")]
    unknown = set(targets_in(stored)) - set(targets_in(shipped))
    foreign = sorted(each for each in unknown if not _KERAS_PART.fullmatch(each))
    if any("._target_" in str(each) for each in stored):
        foreign.append("a _target_ given as an override")
    if "${" in _PLAIN_REFERENCE.sub("", str(stored)):  # A resolver could spell out a target.
        foreign.append("a resolver")
    if _IMPORTING_ENVIRONMENT.search(str(stored)):
        foreign.append("an environment's module")
    return foreign
