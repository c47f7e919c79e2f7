"""Telling whether settings from elsewhere would run code that is not trialrun's."""

import re
from typing import Any

from runner.config.problems import OUR_CONF
from runner.config.tree import from_yaml
from runner.utils.user_code import targets_in

_PLAIN_REFERENCE = re.compile(r"\$\{([\w.]+|oc\.env:\w+(,[^${}]*)?)\}")
_KERAS_PART = re.compile(r"keras\.(losses|metrics)\.[A-Z]\w+")
# Gymnasium imports the module before the colon.
_IMPORTING_ENVIRONMENT = re.compile(r"'env': '[^']*:")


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
