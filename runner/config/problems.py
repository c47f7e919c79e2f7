"""Pydantic's errors, reworded to name the setting as it is typed and to suggest a fix."""

from collections.abc import Iterator
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from runner.config.overrides import for_the_shell, spell
from runner.config.tree import ABSENT, Tree, from_yaml, select
from runner.errors import did_you_mean

OUR_CONF = Path(str(resources.files("runner.conf"))).resolve()


@cache
def defaults() -> Tree:
    """The settings outside the groups, as we ship them."""
    tree = from_yaml((OUR_CONF / "trialrun.yaml").read_text("utf-8"))
    return {key: value for key, value in tree.items() if key not in ("defaults", "hydra")}


def describe(error: ValidationError, checked: Any, prefix: str = "") -> Iterator[str]:
    """One sentence for each value in `checked` that is invalid."""
    seen = set()
    for detail in error.errors():
        # A location also names the branch of a union that was tried, which is not part of the key.
        parts: list[str] = []
        for part in map(str, detail["loc"]):
            if (
                detail["type"] == "missing"
                or select(checked, ".".join([*parts, part])) is not ABSENT
            ):
                parts.append(part)
        key = ".".join(filter(None, [prefix, *parts]))
        if key not in seen:
            seen.add(key)
            yield _describe_one(key, detail["type"], detail["msg"], detail["input"])


def _describe_one(key: str, kind: str, message: str, value: Any) -> str:
    if kind == "missing":
        return f"{key} is missing. Give it a value."
    if kind == "extra_forbidden":
        section, _, leaf = key.rpartition(".")
        siblings = select(defaults(), section) if section else defaults()
        known = siblings if isinstance(siblings, dict) else ()
        return f"There is no setting {key}. {did_you_mean(leaf, known)}"
    demand = message.removeprefix("Value error, ").replace("Input should", "it should")
    demand = demand.partition(", unable to")[0].partition(", got a")[0]
    if kind == "model_type":
        return (
            f"{key} is a section, and cannot be {spell(value)}. Set a key in it: {key}.KEY=VALUE."
        )
    if kind == "list_type":
        fix = f" Try {for_the_shell(f'{key}=[{spell(value)}]')}."
    elif kind in ("int_type", "int_from_float") and isinstance(value, float):
        fix = " Give a whole number. To search whole numbers, write int(interval(LOW,HIGH))."
    elif kind == "string_type":
        fix = " Put it in quotes."
    elif (default := select(defaults(), key)) not in (ABSENT, None):
        fix = f" Try {for_the_shell(f'{key}={spell(default)}')}."
    else:
        fix = ""
    return f"{key}={spell(value)} is not allowed: {demand}.{fix}"
