"""`pinned.given`: which settings were set on purpose, as opposed to left at their defaults.

A compiled model brings its own optimizer and loss, and a pipeline its own batch size. They are used
unless the setting is given, even at its default value, so the values alone cannot decide.
"""

from collections.abc import Iterable

from runner.config.marks import Mark
from runner.config.settings import keys_with
from runner.config.tree import ABSENT, Tree, assign, flatten, is_under
from runner.errors import ConfigError

GIVEN = "pinned.given"


def given_in(tree: Tree) -> list[str]:
    return list(tree.get("pinned", {}).get("given", []))


def used_in(tree: Tree) -> Tree:
    return dict(tree.get("pinned", {}).get("used", {}))


def as_used(parameters: Tree, tree: Tree) -> Tree:
    """Flat settings, with what the user's code supplied in place of those that it replaced."""
    used, given = used_in(tree), given_in(tree)
    kept = {
        key: value
        for key, value in parameters.items()
        if key in given or not is_under(key, *used) or key.startswith("decay.warmup")
    }
    return kept | {key: value for key, value in used.items() if key not in given}


def without_undecided(parameters: Tree, tree: Tree) -> Tree:
    """Flat settings, less those that the user's code may yet supply."""
    undecided = keys_with(Mark.YIELDS_TO_USERS_CODE)
    given = given_in(tree)
    return {
        key: value
        for key, value in parameters.items()
        if key in given or not is_under(key, *undecided)
    }


def only_given(tree: Tree) -> Tree:
    """The tree without the defaults that, in a preset, would replace what the code supplied."""
    if not used_in(tree):
        return tree
    given, bare = given_in(tree), tree
    for key in keys_with(Mark.YIELDS_TO_USERS_CODE):
        if key.removeprefix("choices.") not in given:
            bare = assign(bare, key, ABSENT)
    for key, value in flatten(tree).items():
        if is_under(key, *given):
            bare = assign(bare, key, value)
    return bare


def with_given(tree: Tree, keys: Iterable[str]) -> Tree:
    """The tree with these keys noted as given. A group's name stands for its choice."""
    noted = [key for key in keys if is_under(key, "script", *keys_with(Mark.YIELDS_TO_USERS_CODE))]
    return assign(tree, GIVEN, sorted({*given_in(tree), *noted})) if noted else tree


def without_given(tree: Tree, section: str) -> Tree:
    kept = [key for key in given_in(tree) if not is_under(key, section)]
    return tree if kept == given_in(tree) else assign(tree, GIVEN, kept or ABSENT)


def require_same_given(stored: Tree, wanted: Tree, used: Iterable[str]) -> None:
    """Raise if a resume newly gives a setting in place of one that the user's code supplied."""
    for key in sorted(set(given_in(wanted)) - set(given_in(stored))):
        if any(is_under(name, key) or is_under(key, name) for name in used):
            raise ConfigError(
                f"{stored['id']} began with the {key} that your code sets, so it cannot be "
                f"continued with another. Leave out {key}, or use rerun or another id."
            )
