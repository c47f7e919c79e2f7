"""`sweep.when`: sweeping a setting only where another one has certain values."""

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

from runner.config.dimensions import Choice, Dimension
from runner.config.tree import ABSENT, Tree, flatten, is_under, select
from runner.errors import ConfigError, did_you_mean
from runner.sweep.space import REPEATED, from_preset

Conditions = dict[str, dict[str, Dimension]]
"""For a swept key, the values that each of some other settings must have for it to apply."""

_FORM = "Write sweep.when as {KEY: {OTHER_KEY: [VALUES]}}, where KEY is swept."


def setting_in(tree: Tree, key: str) -> Any:
    """A group's choice or a setting's value, or else `ABSENT`."""
    return tree["choices"].get(key, select(tree, key))


def read_conditions(swept: Sequence[str], trees: Sequence[Tree]) -> Conditions:
    """`trees` are the sweep's settings under each combination of its groups' options."""
    when = trees[0]["sweep"]["when"]
    if not isinstance(when, dict):
        raise ConfigError(_FORM)
    conditions: Conditions = {}
    for path, values in flatten(when).items():
        # Dots and nesting mean the same, so only the swept keys tell where the first key ends.
        key = max((key for key in swept if is_under(path, key)), key=len, default=None)
        if key is None or key == path:
            raise ConfigError(
                f"sweep.when has {path}. {_FORM} Swept: {', '.join(swept) or 'none'}."
            )
        other = path.removeprefix(f"{key}.")
        if other in REPEATED:
            raise ConfigError(f"{key} cannot depend on {other}: every config runs with each one.")
        if other not in swept and all(setting_in(tree, other) is ABSENT for tree in trees):
            hint = did_you_mean(other, [*swept, *flatten(trees[0])], otherwise=_FORM)
            raise ConfigError(f"sweep.when makes {key} depend on {other}, which is not set. {hint}")
        conditions.setdefault(key, {})[other] = _wanted(other, values)
    try:
        TopologicalSorter(conditions).prepare()
    except CycleError as error:
        circle = " on ".join(reversed(error.args[1]))
        raise ConfigError(f"sweep.when goes in a circle: {circle}. Remove a condition.") from None
    return conditions


def _wanted(key: str, values: Any) -> Dimension:
    """A list, one value, or text such as `range(2,5)`."""
    if isinstance(values, str):
        values = from_preset({key: values})[0].value
    if isinstance(values, Dimension):
        return values
    return Choice(values if isinstance(values, list) else [values])
