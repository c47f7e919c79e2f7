"""The space that a search takes from its options' YAML when it is given no ranges."""

from collections.abc import Mapping, Sequence

from runner.config.compose import OTHER_UNIT, Composer, unknown_key
from runner.config.dimensions import Swept
from runner.config.overrides import Override
from runner.config.tree import ABSENT, SPACE, is_under, select
from runner.errors import raise_all
from runner.sweep.space import REPEATED, Axis, from_preset, one_value, split

AUTO = "auto"
"""The option of `sweep` that is a search, unless values to sweep are typed."""


def default_axes(
    composer: Composer, choices: list[Override], values: Sequence[Override]
) -> dict[str, Axis]:
    """The default space of these choices, without the settings that `values` fix."""
    base, space = composer.base(choices), composer.default_space(choices)
    raise_all(
        f"A {SPACE} in the YAML lists {key}. {unknown_key(base, key)}"
        for key in space
        # A preset may have shortened a list, which is no mistake.
        if select(base, key) is ABSENT and not key.rpartition(".")[2].isdigit()
    )
    typed = {override.key: override.value for override in values}
    # The weights of a warm start fit only the model as it is.
    is_warm = typed.get("train.init_from", base["train"]["init_from"])
    free = {
        key: dimension
        for key, dimension in space.items()
        if select(base, key) is not ABSENT
        and not _is_fixed(key, values)
        and not (is_warm and is_under(key, "model"))
    }
    words = from_preset(free)
    swept = [word if isinstance(word.value, Swept) else one_value(word) for word in words]
    return split(composer, swept)[1]


def amended_axes(
    composer: Composer,
    axes: Mapping[str, Axis],
    changed: list[Override],
    values: Sequence[Override],
) -> dict[str, Axis]:
    """A stored default space, once these choices have changed and these values are fixed."""
    groups = [choice.key for choice in changed]
    new = default_axes(composer, changed, values) if changed else {}
    return {
        key: axis
        for key, axis in axes.items()
        if not is_under(key, *groups, *REPEATED) and not _is_fixed(key, values)
    } | {key: axis for key, axis in new.items() if is_under(key, *groups)}


def with_budget(
    composer: Composer, choices: list[Override], values: list[Override]
) -> list[Override]:
    """The values, with time as the search's whole budget if no number of trials is given."""
    typed = {override.key: override.value for override in values}
    minutes = typed.get("sweep.max_minutes", composer.base(choices)["sweep"]["max_minutes"])
    if not minutes or "sweep.trials" in (*typed, *composer.given_by(choices)):
        return values
    return [*values, Override("sweep.trials", None)]


def _is_fixed(key: str, values: Sequence[Override]) -> bool:
    """Whether one of the values sets this key, a part of it, or its length in another unit."""
    return any(
        is_under(key, value.key) or is_under(value.key, key) or OTHER_UNIT.get(key) == value.key
        for value in values
    )
