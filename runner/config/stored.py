"""The options that trialrun ships, and whether a stored config would run any other code."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from runner.config.marks import Mark
from runner.config.problems import OUR_CONF
from runner.config.settings import keys_with
from runner.config.tree import ABSENT, SPACE, Tree, assign, from_yaml, is_under
from runner.usercode.user_code import targets_in

_PLAIN_REFERENCE = re.compile(r"\$\{([\w.]+|oc\.env:\w+(,[^${}]*)?)\}")
_DOTTED_NAME = re.compile(r"\w\.[^\W\d]")
_KERAS_PART = re.compile(r"keras\.(losses|metrics)\.[A-Z]\w+")


@cache
def shipped_option(group: str, option: str) -> Tree:
    """The YAML of one of our own options, or an empty tree if we have none of that name."""
    file = OUR_CONF / group / f"{option}.yaml"
    is_shipped = option.isidentifier() and file.is_file()
    return assign(from_yaml(file.read_text("utf-8")), SPACE, ABSENT) if is_shipped else {}


def foreign_code(stored: list[Any]) -> list[str]:
    """What stored configs would import or call that is not part of trialrun."""
    shipped = [from_yaml(file.read_text("utf-8")) for file in OUR_CONF.rglob("*.yaml")]
    unknown = set(targets_in(stored)) - set(targets_in(shipped))
    foreign = sorted(target for target in unknown if not _KERAS_PART.fullmatch(target))
    if any("._target_" in str(node) for node in stored):
        foreign.append("a _target_ given as an override")
    if any(map(_DOTTED_NAME.search, _loss_overrides(stored))):
        foreign.append("a function given as task.loss or task.metrics")
    if "${" in _PLAIN_REFERENCE.sub("", str(stored)):  # A resolver could spell out a target.
        foreign.append("a resolver")
    for key in keys_with(Mark.NAMES_A_MODULE):
        if re.search(rf"['.]{key.rpartition('.')[2]}': '[^']*:", str(stored)):
            foreign.append(f"the module in {key}")
    return foreign


def _loss_overrides(stored: list[Any]) -> Iterator[str]:
    """What a sweep's plan lays over `task.loss`, which may name a function without `_target_`."""
    for plan in (node for node in stored if isinstance(node, dict)):
        values = [item for fixed in plan.get("fixed", []) for item in fixed.items()]
        values += [(axis["key"], axis["dimension"]) for axis in plan.get("axes", [])]
        for key, value in values:
            if (name := key.lstrip("+")) == "task" or is_under(name, "task.loss", "task.metrics"):
                yield _KERAS_PART.sub("", str(value))
