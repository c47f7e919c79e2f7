"""The options that trialrun ships, and whether a stored config would run any other code."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from runner.config.marks import Mark
from runner.config.problems import OUR_CONF
from runner.config.settings import keys_with
from runner.config.tree import ABSENT, SPACE, Tree, assign, from_yaml
from runner.usercode.user_code import targets_in

# A loss or a metric may name a function without a `_target_`. A swept `task` has keys in between.
_LOSS_KEY = re.compile(r"\btask\.(.*\.)?(loss|metrics)\b")
# A fetched config and a fetched plan get this machine's values for these.
_REPLACED_KEY = re.compile(r"(bases\.)?(home|tracking\.uri)")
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
    settings = list(_find_settings(stored))
    losses = (text for key, text in settings if _LOSS_KEY.search(key))
    if any(_DOTTED_NAME.search(_KERAS_PART.sub("", text)) for text in losses):
        foreign.append("a function given as task.loss or task.metrics")
    # One could spell out a target, or put a secret into a URL.
    if any("${" in text for key, text in settings if not _REPLACED_KEY.fullmatch(key)):
        foreign.append("an interpolation, which can read environment variables")
    for marked in keys_with(Mark.NAMES_A_MODULE):
        if any(
            marked.rpartition(".")[2] in key.split(".") for key, text in settings if ":" in text
        ):
            foreign.append(f"the module in {marked}")
    return foreign


def _find_settings(node: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each value as text, with its dotted key. What a plan fixes or sweeps has the setting's."""
    if isinstance(node, dict):
        if key == "axes":
            yield from _find_settings(node.get("dimension"), str(node.get("key")).lstrip("+"))
        above = f"{key}." if key not in ("", "fixed") else ""
        for name, value in node.items():
            yield from _find_settings(value, above + str(name).lstrip("+"))
    elif isinstance(node, list):
        for item in node:
            yield from _find_settings(item, key)
    else:
        yield key, str(node)
