"""What a resume may change, and what a rerun must work out again."""

from typing import Any

from runner.config.config import Config
from runner.config.given import given_in, require_same_given, used_in
from runner.config.marks import Decides, Mark, NamesWeights
from runner.config.overrides import spell
from runner.config.settings import keys_with
from runner.config.tree import ABSENT, Tree, differences, is_under
from runner.errors import ConfigError
from runner.utils.redaction import MASK, redact_values

LENGTHS = ("train.steps", "train.epochs")
FREE = keys_with(Mark.RESUMABLE)
"""The settings that a resume may change."""


def changed_keys(stored: Config, wanted: Config) -> list[str]:
    """The settings that a resume changes. Raises if one would make it another run."""
    if forbidden := forbidden_changes(stored, wanted):
        lines = "".join(f"  {line}\n" for line in forbidden)
        raise ConfigError(
            f"{stored.tree['id']} cannot be continued with other settings:\n{lines}"
            "A resume may change lengths, logging, diagnostics, checkpoints, the backend and "
            "tracking. For a new run with these settings, use rerun or another id."
        )
    require_same_given(stored.tree, wanted.tree, used_in(stored.tree))
    return [key for key, _, _ in _changes(stored, wanted)]


def forbidden_changes(stored: Config, wanted: Config) -> list[str]:
    """`KEY: OLD -> NEW` for each change that would make it another run."""
    free = set(FREE)
    if "train/" in str(stored.tree["objective"]["metric"]):  # It is a mean over that interval.
        free.remove("train.log_every")
    forbidden = [change for change in _changes(stored, wanted) if not is_under(change[0], *free)]
    # A changed choice is reported alone, without the settings that come with it.
    groups = [key.removeprefix("choices.") for key, _, _ in forbidden if is_under(key, "choices")]
    return [
        f"{key.removeprefix('choices.')}: {spell(old)} -> {spell(new)}"
        for key, old, new in forbidden
        if not is_under(key, *groups)
    ]


def _changes(stored: Config, wanted: Config) -> list[tuple[str, Any, Any]]:
    return [
        (key, old, new)
        for key, old, new in differences(redact_values(stored.tree), redact_values(wanted.tree))
        if old != MASK or new is ABSENT  # Of a masked value, nothing is known to compare with.
    ]


def stale_under_new_defaults(tree: Tree) -> tuple[str, ...]:
    """The pins that followed from an earlier release's defaults. A new run has today's."""
    if "earlier_defaults" not in tree.get("pinned", {}):
        return ()
    return "earlier_defaults", "corrected", "data_digest", "data", "schedule_steps", "plan"


def without_stale_pins(stored: Config, wanted: Config) -> Config:
    """A rerun's config, without the pins that follow from settings that it changes."""
    changed = [key for key, _, _ in differences(stored.tree, wanted.tree)]
    changed += set(given_in(stored.tree)) ^ set(given_in(wanted.tree))
    stale = {"used", *stale_under_new_defaults(stored.tree)}
    pinned = {
        name: value
        for name, value in wanted.tree.get("pinned", {}).items()
        if name not in stale
        and not any(is_under(key, *keys_with(Decides(name), NamesWeights(name))) for key in changed)
    }
    return wanted.with_values({"pinned": pinned})
