"""What a resume may change, and what a rerun must work out again."""

from runner.config.config import Config
from runner.config.overrides import spell
from runner.config.tree import differences, is_under
from runner.errors import ConfigError
from runner.utils.redaction import redact_values

LENGTHS = ("train.steps", "train.epochs")
FREE = (
    *LENGTHS,
    "train.stop_at",
    "train.max_minutes",
    "train.log_every",
    "train.export_to",
    "train.export_format",
    "checkpoint",
    "diagnostics",
    "backend",
    "choices.backend",
    "tracking",
    *(f"data.{key}" for key in ("path", "val_path", "test_path")),  # The digest is compared.
    "home",
    "pinned",
    *(f"sweep.{key}" for key in ("trials", "max_minutes", "space", "zip", "dry_run")),
    *(f"sweep.{key}" for key in ("workers", "trial_minutes", "max_failures", "keep_top")),
)
_SHAPE_THE_STEP = ("backend", "model", "learner", "distill", "task")
_PINNED_FROM = {
    "data_digest": ("data", "task._target_"),
    "data": ("data",),
    "plan": ("learner", "model", "data", "train", "seed"),
    "init_from": ("train.init_from",),
    "teacher": ("distill.teacher",),
    "schedule_steps": (*LENGTHS, "train.batch_size", "data"),
    "threads": ("backend",),
    "lanes": (*_SHAPE_THE_STEP, "train.batch_size", "train.micro_batches"),
    "xla": (*_SHAPE_THE_STEP, *LENGTHS),
}


def changed_keys(stored: Config, wanted: Config) -> list[str]:
    """The settings that a resume changes. One that would make it another run is refused."""
    changes = list(differences(stored.tree, redact_values(wanted.tree)))
    free = set(FREE)
    if "train/" in str(stored.tree["objective"]["metric"]):  # It is a mean over that interval.
        free.remove("train.log_every")
    refused = [change for change in changes if not is_under(change[0], *free)]
    if not refused:
        return [key for key, _, _ in changes]
    # A changed choice says it all: the settings that come with it would only be noise.
    groups = [key.removeprefix("choices.") for key, _, _ in refused if is_under(key, "choices")]
    lines = [
        f"  {key.removeprefix('choices.')}: {spell(old)} -> {spell(new)}"
        for key, old, new in refused
        if not is_under(key, *groups)
    ]
    raise ConfigError(
        "\n".join(
            [
                f"{stored.tree['id']} cannot be continued with other settings:",
                *lines,
                "A resume may change lengths, logging, diagnostics, checkpoints, the backend and "
                "tracking. For a new run with these settings, use rerun or another id.",
            ]
        )
    )


def without_stale_pins(stored: Config, wanted: Config) -> Config:
    """For a rerun: drop what was worked out from settings that have since been changed."""
    changed = [key for key, _, _ in differences(stored.tree, wanted.tree)]
    pinned = {
        name: value
        for name, value in wanted.tree.get("pinned", {}).items()
        if not any(is_under(key, *_PINNED_FROM.get(name, ())) for key in changed)
    }
    return wanted.updated({"pinned": pinned})
