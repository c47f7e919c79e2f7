"""Bringing a config that an earlier release stored up to this one's settings."""

from functools import cache

from runner.config.problems import OUR_CONF, defaults
from runner.config.tree import ABSENT, Tree, assign, from_yaml, merge

# The groups whose options have gained settings. Every such setting's default changes nothing.
_GROWN = ("data", "task")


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
