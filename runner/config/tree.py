"""Nested settings as plain dictionaries, addressed by dotted keys."""

from collections.abc import Iterator
from copy import deepcopy
from functools import lru_cache
from typing import Any

import yaml

Tree = dict[str, Any]
ABSENT: Any = object()
DEEPEST_NESTING = 50
SPACE = "_space_"
"""The key under which a section of the YAML gives its default search space."""


def flatten(tree: Tree, prefix: str = "") -> Tree:
    """Every leaf under its dotted key. Lists are leaves, and empty sections have none."""
    leaves: Tree = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            leaves |= flatten(value, f"{prefix}{key}.")
        else:
            leaves[f"{prefix}{key}"] = value
    return leaves


def select(tree: Any, key: str) -> Any:
    """The value at a dotted key, or `ABSENT`."""
    for part in key.split("."):
        if isinstance(tree, dict) and part in tree:
            tree = tree[part]
        elif isinstance(tree, list) and part.isdigit() and int(part) < len(tree):
            tree = tree[int(part)]
        else:
            return ABSENT
    return tree


def assign(tree: Tree, key: str, value: Any) -> Tree:
    """A copy with `value` at a dotted key, or without that key if `value` is `ABSENT`."""
    return dict(_assign(tree, key, value))


def _assign(node: Any, key: str, value: Any) -> Any:
    head, _, rest = key.partition(".")
    copy: Any
    place: Any
    if isinstance(node, list) and select(node, head) is not ABSENT:
        copy, place = list(node), int(head)
    else:
        copy, place = dict(node) if isinstance(node, dict) else {}, head
    copy[place] = _assign(select(node, head), rest, value) if rest else value
    if copy[place] is ABSENT:
        del copy[place]
    return copy


def merge(base: Any, overlay: Any) -> Any:
    if isinstance(base, dict) and isinstance(overlay, dict):
        return base | {key: merge(base.get(key), value) for key, value in overlay.items()}
    return overlay


def without_spaces(tree: Tree) -> Tree:
    """The settings alone. A default search space is not one, and is never stored."""
    for section, node in tree.items():
        if select(node, SPACE) is not ABSENT:
            tree = assign(tree, f"{section}.{SPACE}", ABSENT)
    return tree


def differences(old: Tree, new: Tree) -> Iterator[tuple[str, Any, Any]]:
    """The key and both values of each leaf that differs."""
    before, after = flatten(old), flatten(new)
    for key in before | after:
        if before.get(key, ABSENT) != after.get(key, ABSENT):
            yield key, before.get(key, ABSENT), after.get(key, ABSENT)


def is_under(key: str, *sections: str) -> bool:
    return f"{key}.".startswith(_add_dots(sections))


@lru_cache(256)
def _add_dots(sections: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"{section}." for section in sections)


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        # OmegaConf reads more forms as numbers than PyYAML does, such as 1e3.
        style = "'" if text.lstrip("+-.")[:1].isdigit() else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(tree: Tree) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def from_yaml(text: str) -> Any:
    """Read what `to_yaml` wrote. People's YAML goes through Hydra instead."""
    return deepcopy(_parse_yaml(text))


@lru_cache(256)  # A folder's config is read again for each thing that is asked of it.
def _parse_yaml(text: str) -> Any:
    depth = 0
    for event in yaml.parse(text, yaml.CSafeLoader):  # It may have been fetched from a server.
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if isinstance(event, yaml.AliasEvent) or depth > 2 * DEEPEST_NESTING:
            raise yaml.YAMLError("it has aliases, or is nested too deep, for a stored config")
    return yaml.load(text, yaml.CSafeLoader)
