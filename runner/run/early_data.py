"""Opening the data before TensorFlow is imported, so that a bad file is reported at once."""

from pathlib import Path

from runner.config.settings import Settings
from runner.config.targets import instantiate
from runner.core.source import Context
from runner.core.spec import TargetKind

# These need no TensorFlow, and cache what they read, so that opening them again is quick.
_SOURCES = ("runner.data.csv.csv", "runner.data.series.series")
# These need none either, but would be read twice by a run that trains.
_UNCACHED_SOURCES = ("runner.data.digits.digits", "runner.data.fashion_mnist.fashion_mnist")
# The `target` of each of these tasks, which takes TensorFlow to look up.
_WANTED: dict[str, TargetKind | None] = {
    "runner.tasks.auto.auto": None,
    "runner.tasks.classification.Classification": "class",
    "runner.tasks.regression.Regression": "value",
    "runner.tasks.multilabel.Multilabel": "labels",
    "runner.tasks.forecast.Forecast": "future",
}


def check_data_early(settings: Settings) -> str | None:
    """The data's digest, if it is of a kind that can be opened now, and quickly again."""
    return early_digest(settings) if settings.data.target in _SOURCES else None


def early_digest(settings: Settings) -> str | None:
    """The data's digest, if it can be had without TensorFlow."""
    data, task, pinned = settings.data, settings.task.target, settings.pinned
    is_adjusted = {"scale", "augment", "live", "steps_per_epoch"} & data.arguments.keys()
    is_plain = data.target in _UNCACHED_SOURCES and not is_adjusted
    if not (data.target in _SOURCES or is_plain) or task not in _WANTED:
        return None
    paths = (value for key, value in data.arguments.items() if key.endswith("path"))
    if not any(Path(path).is_fifo() for path in paths if isinstance(path, str)):  # Read only once.
        context = Context(
            _WANTED[task],
            pinned=pinned.data or {},
            rules=pinned.rules,
            embeds_columns=settings.model.embeds_columns,
        )
        return str(instantiate("data", data, context=context).digest)
    return None
